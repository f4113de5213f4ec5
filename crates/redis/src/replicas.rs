//! Reads from replicas that are not behind.
//!
//! The fence that is read with a record keeps a pending flush from counting twice, but says nothing
//! of the flushes that the engine has forgotten. For those, the master tells its offset in the
//! replication stream after each write, and a replica answers only once it has come that far.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use coalescer_model::{Text, config::ReadFrom};
use parking_lot::Mutex;
use redis::{Cmd, Value};
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    node::{Host, Node},
    reply,
};

/// How late other writers' changes may show.
pub const MOST_LAG: Duration = Duration::from_secs(1);
/// How long a replica that has failed is left alone.
pub const PAUSE: Duration = Duration::from_secs(5);
/// Keys share this many offsets, so the memory is fixed. Sharing can only send a read to the master.
const BUCKETS: u64 = 4096;
const MOST_RUNS: usize = 4096;

pub struct Replicas {
    pub read_from: ReadFrom,
    pub masters: Mutex<HashMap<Host, Master>>,
    pub failed: Mutex<HashMap<Host, Instant>>,
}

/// A point in a master's replication stream. Offsets compare only within one history.
#[derive(Clone)]
pub struct StreamOffset {
    pub history: Text,
    pub offset: u64,
}

/// What `INFO replication` says.
pub struct Status {
    pub position: StreamOffset,
    pub replicas: Vec<Host>,
}

/// A master's status, which has all that was stored before it was asked for.
pub struct Survey {
    pub status: Status,
    pub asked: Instant,
    /// The [`Nodes::version`](super::nodes::Nodes::version) then.
    pub version: u64,
}

#[derive(Default)]
pub struct Master {
    pub history: Option<Text>,
    /// By bucket, the offset after the last flush.
    pub written: HashMap<u64, u64>,
    pub survey: Option<Survey>,
    pub asked: Option<Instant>,
    /// When each engine first read. What its predecessor stored did not pass through here.
    pub runs: HashMap<u64, Instant>,
    /// By slot, an offset up to which none of its keys had been moved away.
    pub whole: HashMap<u16, u64>,
    pub turn: usize,
}

impl Status {
    pub fn command() -> Cmd {
        redis::cmd("INFO").arg("replication").clone()
    }

    pub fn parse(answer: &Value) -> Option<Self> {
        let info = reply::text(answer);
        let lines = reply::info(&info);
        let offset = lines.get("master_repl_offset")?.parse().ok()?;
        let position = StreamOffset { history: (*lines.get("master_replid")?).into(), offset };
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
    pub fn enter(&mut self, history: &Text) -> bool {
        let goes_on = self.history.replace(history.clone()).is_none_or(|old| old == *history);
        if !goes_on {
            (self.written, self.survey, self.whole) = Default::default();
        }
        goes_on
    }

    /// Gives the time, if the caller is to make the next survey.
    pub fn begin_survey(&mut self, run: u64) -> Option<Instant> {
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

    pub fn with<T>(&self, master: &Node, work: impl FnOnce(&mut Master) -> T) -> T {
        work(self.masters.lock().entry(master.host.clone()).or_default())
    }

    /// Takes the status that followed writes to these keys, before the engine hears of them.
    pub fn written<'a>(&self, master: &Node, status: &Value, keys: impl Iterator<Item = &'a [u8]>) {
        // No survey agrees with an empty history, so nothing known before is relied on.
        let unknown = || StreamOffset { history: "".into(), offset: 0 };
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
    pub fn choose(
        &self,
        node: &Node,
        key: &[u8],
        run: u64,
        version: u64,
    ) -> Option<(Host, StreamOffset)> {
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
                StreamOffset { offset: written.max(position.offset), ..position.clone() },
            ))
        })
    }
}
