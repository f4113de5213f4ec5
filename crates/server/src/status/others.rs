//! The other instances of a fleet or a cluster, as this one finds them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use coalescer_client::{Stub, connect, grpc::status::Status, status::ask};
use coalescer_engine::diagnosis::{Level, Verdict};
use coalescer_model::{Config, Result, config, route};
use futures::future::join_all;
use parking_lot::Mutex;

const PATIENCE: Duration = Duration::from_secs(2);
/// An instance whose shards have moved is shown for this long, or its death would go unseen.
const REMEMBERED: Duration = Duration::from_secs(300);

pub struct Others {
    settings: config::Client,
    scheme: &'static str,
    /// Those that are listed with `https`, as behind a proxy. No token goes to them in the clear.
    secure: BTreeSet<String>,
    /// By address, each with when it was last named.
    known: Mutex<BTreeMap<String, (Result<Stub>, Instant)>>,
}

impl Others {
    pub fn new(Config { service, client, .. }: &Config) -> Self {
        let mut settings = service.as_peer(client);
        let own = service.monitor_tokens.first().or(service.admin_tokens.first());
        settings.token = own.map(|it| it.named().1).or(settings.token);
        let secure = service.instances.iter().filter(|it| it.starts_with("https://"));
        let secure = secure.map(|it| route::split(it).1.into()).collect();
        Self { settings, secure, scheme: service.scheme(), known: Mutex::default() }
    }

    pub fn know(&self, named: BTreeSet<String>) {
        let mut known = self.known.lock();
        known.retain(|_, (_, named_at)| named_at.elapsed() < REMEMBERED);
        for address in named {
            let scheme = if self.secure.contains(&address) { "https" } else { self.scheme };
            let url = format!("{scheme}://{address}");
            let new = || (connect(&url, &self.settings).map(Stub::new), Instant::now());
            known.entry(address).or_insert_with(new).1 = Instant::now();
        }
    }

    pub async fn ask(&self, named: BTreeSet<String>) -> Vec<Status> {
        self.know(named.clone());
        let known = self.known.lock().clone();
        let one = async |(address, (stub, named_at)): (String, (Result<Stub>, Instant))| {
            let asked = async {
                ask(stub?.max_decoding_message_size(usize::MAX), &address, false, PATIENCE).await
            };
            asked.await.unwrap_or_else(|error| {
                let mut status = Status::missing(&address, &error);
                if !named.contains(&address) {
                    status.diagnosis = vec![Verdict { lasted: named_at.elapsed(), ..gone() }];
                }
                vec![status]
            })
        };
        let mut asked = Vec::new();
        for other in known {
            asked.push(one(other));
        }
        join_all(asked).await.concat()
    }
}

fn gone() -> Verdict {
    let what = "The instance does not answer, and the others have taken its shards over.".into();
    let next = "Start it again, unless it was stopped on purpose. Nothing is lost.";
    Verdict::new("instance_gone", Level::Warning, what, next)
}
