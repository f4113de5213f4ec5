//! Many instances as one service. Kafka hands out the shards, and keeps each one's journal.
//!
//! A record's shard follows from its table and key. Any instance takes any call, and asks the
//! owner of each shard that the call reaches: itself, or a peer.

mod calls;
mod message;
mod peer;
mod shard;
mod write;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use metrics::Gauge;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};

use self::{
    message::{Request, Response},
    peer::{Miss, Peers},
    shard::State,
};
pub use self::{
    peer::PATH as PEER_PATH,
    write::{Divided, Order},
};
use crate::{
    Coalescer, Config, Error, ErrorKind, RecordId, Result,
    engine::{Host, diagnosis::condition},
    handle::{Intake, Room},
    kafka::{Group, JournalTopic, Release, Topic, needs_person},
    model::route,
    sink::support::blocking,
};

/// How often the owners are looked up, and how often at most while a call waits for one.
const LOOKUP: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_millis(25);
/// Without a lookup for this long, the instance is taken to be cut off from Kafka.
const SILENCE: Duration = Duration::from_secs(15);

/// A request that is admitted. The outer error says that its answer was lost on the way.
type Pending = BoxFuture<'static, Result<Result<Response>>>;
/// Runs a pipeline of Redis commands on a shard, and gives the replies.
pub type Commands = Box<dyn Fn(Coalescer, Vec<u8>) -> BoxFuture<'static, Vec<u8>> + Send + Sync>;

pub struct Cluster {
    pub host: Arc<Host>,
    pub intake: Arc<Intake>,
    pub commands: OnceLock<Commands>,
    /// Where the others reach this instance.
    address: String,
    journal: Arc<JournalTopic>,
    group: Arc<Group>,
    peers: Peers,
    /// By shard, each with the release of the task that set it.
    states: Vec<watch::Sender<(Option<Release>, State)>>,
    /// By shard, as of a time. Empty for one that has had none.
    owners: watch::Sender<(Vec<String>, Instant)>,
    look_up: Notify,
    /// Why the last lookup failed, if it did.
    lookup_error: parking_lot::Mutex<Option<Error>>,
    /// For the writes that wait for room, or for an owner.
    waiting: Room,
    /// The shards in all, those served here, and those that wait here.
    gauges: [Gauge; 3],
}

pub fn gauges() -> [Gauge; 3] {
    let all = [
        ("coalescer_shards", "Shards of the cluster."),
        ("coalescer_served_shards", "Shards that this instance serves."),
        ("coalescer_waiting_shards", "Shards that this instance has, and cannot serve now."),
    ];
    all.map(|(name, help)| {
        metrics::describe_gauge!(name, help);
        metrics::gauge!(name)
    })
}

/// Tries again while Kafka is away, for up to `timeout`.
pub async fn patiently<T: Send + 'static>(
    limit: Duration,
    attempt: impl Fn() -> Result<T> + Clone + Send + 'static,
) -> Result<T> {
    let started = Instant::now();
    loop {
        match blocking(attempt.clone()).await {
            Err(error) if error.retry_after().is_none() => return Err(error),
            Err(error) if needs_person(&error) => return Err(Error::config(error)),
            Err(_) if started.elapsed() < limit => sleep(4 * RETRY).await,
            outcome => return outcome,
        }
    }
}

/// Tells the diagnosis the worst of what stops some work, or that nothing does.
pub fn report(host: &Host, condition: &'static str, causes: impl IntoIterator<Item = Error>) {
    let causes = causes.into_iter().map(|error| (error.to_string(), needs_person(&error)));
    host.note_stoppage(condition, causes.min_by_key(|(_, needs_person)| !needs_person));
}

/// Refuses settings that a cluster cannot run with.
pub fn validate(config: &Config) -> Result<()> {
    if config.sink.as_ref().is_none_or(|url| url.expose().starts_with("sled:")) {
        return Err(Error::config("a cluster needs a sink that all of its instances can reach"));
    }
    if !config.service.instances.is_empty() {
        return Err(Error::config("a cluster finds its own instances, so leave out instances"));
    }
    Ok(())
}

impl Cluster {
    /// Creates or checks the topic. It takes no shards until it [runs](Self::run).
    pub async fn open(
        (host, intake): (Arc<Host>, Arc<Intake>),
        url: &str,
        address: String,
        gauges: [Gauge; 3],
    ) -> Result<Arc<Self>> {
        let config = &host.config;
        validate(config)?;
        let peers = Peers::new(config)?;
        peers.wire(&address).map_err(|error| error.context("advertise"))?;
        let (topic, shards) = (Topic::journal(url, config)?, config.kafka.shards);
        host.check_store(async { Ok(()) }).await?;
        let journal = patiently(config.timeout, move || JournalTopic::open(&topic, shards)).await?;
        let count = usize::from(journal.shards);
        Ok(Arc::new(Self {
            group: Group::new(&journal.topic)?,
            journal: journal.into(),
            states: Vec::from_iter((0..count).map(|_| watch::Sender::default())),
            owners: watch::Sender::new((vec![String::new(); count], Instant::now())),
            look_up: Notify::new(),
            lookup_error: Default::default(),
            waiting: Room::new(host.part_of_memory(8)),
            commands: OnceLock::new(),
            host,
            intake,
            address,
            peers,
            gauges,
        }))
    }

    /// Serves the shards that it is given. After `stop` it hands them over, and goes on forwarding
    /// for as long as that should take.
    pub async fn run(self: &Arc<Self>, stop: impl Future<Output = ()>) -> Result<()> {
        let own = |partition: u32, release| {
            let (this, shard) = (self.clone(), u16::try_from(partition).unwrap_or(u16::MAX));
            async move {
                if shard < this.shards() {
                    this.own(shard, release).await
                }
            }
        };
        let life = async {
            self.group.run(own, stop).await?;
            let mut owners = self.owners.subscribe();
            let others = |(all, _): &(Vec<String>, _)| !all.contains(&self.address);
            let is_alone = owners.borrow().0.iter().all(|it| *it == self.address || it.is_empty());
            let _ =
                timeout(if is_alone { RETRY } else { 4 * LOOKUP }, owners.wait_for(others)).await;
            Ok(())
        };
        let reclaim = self.journal.reclaim(|it| report(&self.host, condition::JOURNAL_GROWING, it));
        let at_risk = |it| report(&self.host, condition::JOURNAL_AT_RISK, it);
        let watch = async {
            loop {
                report(&self.host, condition::SHARD_UNSERVED, self.unserved());
                sleep(LOOKUP).await;
            }
        };
        tokio::select! {
            ended = life => ended,
            () = self.follow_owners() => Ok(()),
            () = reclaim => Ok(()),
            () = self.journal.watch_settings(at_risk) => Ok(()),
            () = watch => Ok(()),
        }
    }

    async fn follow_owners(&self) {
        loop {
            let notes = self.group.notes(0..self.shards().into()).await;
            *self.lookup_error.lock() = notes.as_ref().err().cloned();
            if let Ok(notes) = notes {
                let owners = Vec::from_iter(notes.into_iter().map(|(_, owner)| owner));
                self.peers.forget_all_but(&owners);
                self.owners.send_replace((owners, Instant::now()));
            }
            let held = (0..self.shards()).filter_map(|shard| self.here(shard));
            let (served, waiting): (Vec<_>, Vec<_>) = held.partition(Result::is_ok);
            let counts = [self.shards().into(), served.len(), waiting.len()];
            self.gauges.iter().zip(counts).for_each(|(gauge, count)| gauge.set(count as f64));
            sleep(RETRY).await;
            let _ = timeout(LOOKUP, self.look_up.notified()).await;
        }
    }

    pub fn shards(&self) -> u16 {
        self.journal.shards
    }

    pub fn shard_of(&self, record: &RecordId) -> u16 {
        route::shard(record, self.shards())
    }

    pub fn owners(&self) -> Vec<String> {
        self.owners.borrow().0.clone()
    }

    pub fn topic(&self) -> &str {
        &self.journal.topic.name
    }

    pub fn is_cut_off(&self) -> bool {
        self.owners.borrow().1.elapsed() > SILENCE
    }

    /// Why some shards take no writes, as far as this instance knows. Root causes come first.
    fn unserved(&self) -> Vec<Error> {
        let lookup_error = self.lookup_error.lock().clone().filter(|_| self.is_cut_off());
        let cut_off = lookup_error.map(|error| match needs_person(&error) {
            true => error,
            false => error.context("Kafka does not answer"),
        });
        let why = |(shard, owner): (u16, String)| match self.here(shard) {
            Some(here) => here.err().map(|why| why.context(format_args!("shard {shard}"))),
            None => (owner.is_empty() || owner == self.address)
                .then(|| Error::unavailable(format_args!("shard {shard} has no owner"))),
        };
        let shards = (0..self.shards()).zip(self.owners()).filter_map(why);
        cut_off.into_iter().chain(self.group.absence()).chain(shards).collect()
    }

    /// The engines that run here.
    pub fn engines(&self) -> Vec<Coalescer> {
        (0..self.shards()).filter_map(|shard| self.here(shard)?.ok()).collect()
    }

    /// `None` for a shard that this instance has not been given.
    fn here(&self, shard: u16) -> Option<Result<Coalescer>> {
        match &self.states.get(usize::from(shard))?.borrow().1 {
            State::Elsewhere => None,
            State::Waiting(why) => Some(Err(why.clone())),
            State::Serving(_, stall) if stall.is_long() => {
                Some(Err(Error::unavailable("Kafka does not answer")))
            }
            State::Serving(coalescer, _) => Some(Ok(coalescer.clone())),
        }
    }

    /// Has the shard's owner admit a request, and waits up to `patience` for there to be one.
    async fn admit(&self, shard: u16, request: Request, patience: Duration) -> Result<Pending> {
        let (started, changes_records) = (Instant::now(), request.changes_records());
        let request = (shard, request);
        loop {
            let cause = match self.here(shard) {
                Some(Ok(here)) => return Ok(self.serve(here, request.1).await.map(Ok).boxed()),
                Some(Err(cause)) => cause,
                None => {
                    let owner = self.owners.borrow().0[usize::from(shard)].clone();
                    let asked = match owner.is_empty() || owner == self.address {
                        true => Err(Miss::Unsent(Error::unavailable("it has no owner now"))),
                        false => self.peers.ask(&owner, message::encode(&request)).await,
                    };
                    self.look_up_if(asked.is_err());
                    match asked {
                        Ok(pending) => return Ok(pending),
                        Err(Miss::Unanswered(cause)) if changes_records => {
                            return Err(doubt(cause));
                        }
                        Err(Miss::Unsent(cause) | Miss::Unanswered(cause)) => cause,
                    }
                }
            };
            match cause.kind() {
                ErrorKind::Unavailable if started.elapsed() < patience => {}
                ErrorKind::Unavailable | ErrorKind::Invalid => {
                    return Err(cause.context(format_args!("shard {shard}")));
                }
                // A peer's token or a damaged journal is for the operator to mend, not the caller.
                _ => return Err(Error::config(format_args!("shard {shard}: {cause}"))),
            }
            sleep(RETRY).await;
        }
    }

    fn look_up_if(&self, is_needed: bool) {
        if is_needed {
            self.look_up.notify_one();
        }
    }

    /// Takes a peer's request, and never passes it on.
    pub async fn take(
        &self,
        bytes: prost::bytes::Bytes,
    ) -> Result<impl Future<Output = Vec<u8>> + use<>> {
        let newer = || Error::unavailable("its owner runs an older release");
        let (shard, request): (u16, Request) = message::decode(&bytes).ok_or_else(newer)?;
        drop(bytes);
        let here = self.here(shard).unwrap_or_else(|| Err(Error::unavailable("it is moving")));
        let here =
            here.map_err(|why| if why.retry_after().is_some() { why } else { Error::config(why) })?;
        Ok(self.serve(here, request).await.map(|result| message::encode(&result)))
    }
}

fn doubt(cause: Error) -> Error {
    Error::new(
        ErrorKind::InDoubt,
        format_args!("not acknowledged, but may still be stored: {cause}"),
    )
}
