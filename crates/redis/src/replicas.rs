//! Reads from replicas that are not behind.
//!
//! The fence that is read with a record keeps a pending flush from counting twice, but says nothing
//! of the flushes that the engine has forgotten. For those, the master tells its offset in the
//! replication stream after each write, and a replica answers only once it has come that far.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use coalescer_model::{Text, config::ReadFrom, sink::Snapshot};
use parking_lot::Mutex;
use redis::{Cmd, Value};
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    RedisSink,
    node::{Host, Lane, Node},
    read::{Reading, Stop},
    reply,
};

/// How late other writers' changes may show.
pub const MOST_LAG: Duration = Duration::from_secs(1);
/// How long a replica that has failed is left alone.
const PAUSE: Duration = Duration::from_secs(5);
/// Keys share this many offsets, so the memory is fixed. Sharing can only send a read to the master.
const BUCKETS: u64 = 4096;
const MOST_RUNS: usize = 4096;

pub struct Replicas {
    pub read_from: ReadFrom,
    masters: Mutex<HashMap<Host, Master>>,
    failed: Mutex<HashMap<Host, Instant>>,
}

/// A point in a master's replication stream. Offsets compare only within one history.
#[derive(Clone)]
pub struct Position {
    pub history: Text,
    pub offset: u64,
}

/// What `INFO replication` says.
pub struct Status {
    pub position: Position,
    pub replicas: Vec<Host>,
}

/// A master's status, which has all that was stored before it was asked for.
struct Survey {
    status: Status,
    asked: Instant,
    /// The [`Nodes::version`](super::nodes::Nodes::version) then.
    version: u64,
}

#[derive(Default)]
struct Master {
    history: Option<Text>,
    /// By bucket, the offset after the last flush.
    written: HashMap<u64, u64>,
    survey: Option<Survey>,
    asked: Option<Instant>,
    /// When each engine first read. What its predecessor stored did not pass through here.
    runs: HashMap<u64, Instant>,
    /// By slot, an offset up to which none of its keys had been moved away.
    whole: HashMap<u16, u64>,
    turn: usize,
}

impl Status {
    pub fn command() -> Cmd {
        redis::cmd("INFO").arg("replication").clone()
    }

    pub fn parse(answer: &Value) -> Option<Self> {
        let info = reply::text(answer);
        let lines = reply::info(&info);
        let offset = lines.get("master_repl_offset")?.parse().ok()?;
        let position = Position { history: (*lines.get("master_replid")?).into(), offset };
        let online = |line: &&str| {
            let parts: HashMap<_, _> =
                line.split(',').filter_map(|it| it.split_once('=')).collect();
            let host = (parts.get("ip")?.to_string(), parts.get("port")?.parse().ok()?);
            (parts.get("state") == Some(&"online")).then_some(host)
        };
        let replicas = (0..).map_while(|n| lines.get(&*format!("slave{n}"))).filter_map(online);
        Some(Self { position, replicas: replicas.collect() })
    }
}

fn bucket(key: &[u8]) -> u64 {
    xxh3_64(key) % BUCKETS
}

impl Master {
    /// Says whether what is known so far still holds.
    fn enter(&mut self, history: &Text) -> bool {
        let goes_on = self.history.replace(history.clone()).is_none_or(|old| old == *history);
        if !goes_on {
            (self.written, self.survey, self.whole) = Default::default();
        }
        goes_on
    }

    /// Gives the time, if the caller is to make the next survey.
    fn begin_survey(&mut self, run: u64) -> Option<Instant> {
        if self.runs.len() > MOST_RUNS {
            self.runs.clear();
        }
        self.runs.entry(run).or_insert_with(Instant::now);
        let is_due = self.asked.is_none_or(|asked| asked.elapsed() >= MOST_LAG / 2);
        is_due.then(|| *self.asked.insert(Instant::now()))
    }
}

impl Replicas {
    /// `None` if reads go to masters alone.
    pub fn new(read_from: ReadFrom) -> Option<Self> {
        let (masters, failed) = Default::default();
        (read_from != ReadFrom::Master).then_some(Self { read_from, masters, failed })
    }

    fn with<T>(&self, master: &Node, work: impl FnOnce(&mut Master) -> T) -> T {
        work(self.masters.lock().entry(master.host.clone()).or_default())
    }

    /// Takes the status that followed writes to these keys, before the engine hears of them.
    pub fn written<'a>(&self, master: &Node, status: &Value, keys: impl Iterator<Item = &'a [u8]>) {
        // No survey agrees with an empty history, so nothing known before is relied on.
        let unknown = || Position { history: "".into(), offset: 0 };
        let position = Status::parse(status).map_or_else(unknown, |status| status.position);
        self.with(master, |master| {
            master.enter(&position.history);
            for key in keys {
                let offset = master.written.entry(bucket(key)).or_default();
                *offset = position.offset.max(*offset);
            }
        });
    }

    /// The replica whose turn it is, and how far it must have come.
    fn choose(&self, node: &Node, key: &[u8], run: u64, version: u64) -> Option<(Host, Position)> {
        let mut failed = self.failed.lock();
        failed.retain(|_, since| since.elapsed() < PAUSE);
        self.with(node, |master| {
            let survey = master.survey.as_ref()?;
            let is_current = survey.asked.elapsed() < MOST_LAG
                && survey.version == version
                && survey.asked >= *master.runs.get(&run)?;
            let Status { position, replicas } = is_current.then_some(&survey.status)?;
            let mut sound = replicas.iter().filter(|host| !failed.contains_key(*host));
            let turns = sound.clone().count() + usize::from(self.read_from == ReadFrom::Any);
            master.turn = master.turn.wrapping_add(1);
            let host = sound.nth(master.turn.checked_rem(turns)?)?;
            let written = master.written.get(&bucket(key)).copied().unwrap_or(0);
            Some((
                host.clone(),
                Position { offset: written.max(position.offset), ..position.clone() },
            ))
        })
    }
}

impl RedisSink {
    /// `None` if the master has to answer.
    pub(super) async fn read_replica(&self, reading: &mut Reading<'_>) -> Option<Snapshot> {
        let (replicas, slot) = (self.replicas.as_ref()?, reading.place.slot);
        // An engine has a writer for each slot.
        let run = reading.writers.first()? ^ u64::from(self.slot(&reading.name));
        self.nodes.refresh().await.ok()?;
        let (version, master) = (self.nodes.version(), self.nodes.master(slot));
        if let Some(asked) = replicas.with(&master, |master| master.begin_survey(run)) {
            let status =
                Status::parse(&self.run(&master, Lane::Reads, Status::command()).await.ok()?)?;
            replicas.with(&master, |master| {
                if master.enter(&status.position.history) {
                    master.survey = Some(Survey { status, asked, version });
                }
            });
        }
        let (host, least) = replicas.choose(&master, &reading.place.key, run, version)?;
        let replica = self.nodes.node(host).ok()?;
        match self.read_at(reading, Some((&replica, &least))).await {
            Ok((snapshot, offset)) => {
                self.is_whole(replicas, &master, slot, offset).await.then_some(snapshot)
            }
            Err(Stop::Failed(error) | Stop::Closed(error)) => {
                if replicas.failed.lock().insert(replica.host.clone(), Instant::now()).is_none() {
                    tracing::warn!(%error, "a replica failed a read, and gets none for {PAUSE:?}");
                }
                None
            }
            Err(_) => None,
        }
    }

    /// A replica may not know that its slot is being moved, and would show half a record. The
    /// master does, and then redirects a question for a key that it lacks.
    async fn is_whole(
        &self,
        all: &Replicas,
        master: &Arc<Node>,
        slot: u16,
        offset: Option<u64>,
    ) -> bool {
        let is_known = |offset| all.with(master, |it| it.whole.get(&slot) >= Some(&offset));
        if !self.nodes.is_cluster || offset.is_some_and(is_known) {
            return true;
        }
        let probe = redis::cmd("EXISTS").arg(self.fence_prefix(slot)).clone();
        let is_whole = self.run(master, Lane::Reads, probe).await.is_ok();
        if is_whole && let Some(offset) = offset {
            all.with(master, |master| master.whole.insert(slot, offset));
        }
        is_whole
    }
}
