//! What all connections share.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use coalescer_engine::{Ack, Coalescer, Memory, Receipt, Terms, Unsynced};
use coalescer_front::{
    access::{Access, Caller},
    backend::{Admitted, Backend, Order},
};
use coalescer_model::{
    Config, Error, ErrorKind, Millis, Patch, RecordId, Result, Update, sink::names,
};
use coalescer_redis::keys::RAW_TABLE;
use tokio::time::timeout;

use crate::{
    gate::{Gate, Hold},
    heat::Heat,
    meters::Meters,
    redis::{self, Redis},
    reply::Reply,
    rows::keys,
    script::Scripts,
    view::Layout,
};

/// What all connections share.
pub struct Front {
    pub backend: Backend,
    pub redis: Option<Arc<Redis>>,
    pub access: Arc<Access>,
    pub gate: Arc<Gate>,
    pub heat: Arc<Heat>,
    pub scripts: Arc<Scripts>,
    pub meters: Meters,
    /// Whether any table has them. In a cluster, no key of Redis has.
    pub has_local_answers: bool,
    /// Whether any table has local answers, or reads are cached.
    pub keeps_copies: bool,
    /// Whether a key must name a configured table.
    pub is_strict: Arc<AtomicBool>,
    pub has_typed_keys: bool,
}

/// A key, its share of its command's bytes, and whether that writes.
pub type Use<'a> = (&'a [u8], usize, bool);

/// A client, as its writes know it.
pub struct Sender {
    pub caller: Caller,
    /// No reply may leave before these updates are durable.
    pub unsynced: Unsynced,
}

impl Front {
    pub fn config(&self) -> &Config {
        &self.backend.host().config
    }

    /// How long a raw key's updates gather.
    pub fn window(&self) -> Millis {
        (self.backend.host().settings.rules(RAW_TABLE).window / 1000) as Millis
    }

    pub fn memory(&self) -> &Memory {
        &self.backend.host().memory
    }

    /// The engine, if it keeps copies that commands must respect. In a cluster, commands pass to
    /// Redis from any instance, so they rely on none.
    pub fn copies(&self) -> Option<&Coalescer> {
        self.backend.alone().filter(|_| self.keeps_copies)
    }

    /// The same in front of one shard.
    pub fn on(&self, backend: Backend) -> Self {
        Self {
            backend,
            redis: None,
            access: self.access.clone(),
            gate: self.gate.clone(),
            heat: self.heat.clone(),
            scripts: self.scripts.clone(),
            meters: self.meters.clone(),
            is_strict: self.is_strict.clone(),
            ..*self
        }
    }

    /// How long a command waits for the store to take what is pending.
    pub fn patience(&self) -> Duration {
        self.config().service.max_wait.max(Duration::from_secs(1))
    }

    #[inline]
    pub fn layout(&self) -> Layout {
        if self.redis.is_some() { Layout::Raw } else { Layout::Row }
    }

    /// A key's record, and whether its answers are local.
    pub fn locate(&self, key: &[u8]) -> (RecordId, bool) {
        let is_local = |table: &str| {
            self.backend.alone().is_some_and(|it| it.intake().has_local_answers(table))
        };
        match &self.redis {
            Some(redis) => (redis::raw_record(key), is_local(&redis.table_of(key, self.config()))),
            None => {
                let record = keys::record(key, self.config());
                let is_local = is_local(&record.table);
                (record, is_local)
            }
        }
    }

    /// Whether it is written often enough for a flush in each window to pay.
    #[inline]
    pub fn is_hot(&self, database: u32, key: &[u8]) -> bool {
        self.heat.is_hot(database, key)
    }

    /// For commands on keys of Redis that become no update.
    pub fn saw<'a>(&self, database: u32, uses: impl IntoIterator<Item = Use<'a>> + Clone) {
        let (now, mut count) = (Instant::now(), 0);
        let mut written = uses.clone().into_iter().filter(|it| it.2).map(|it| it.0).peekable();
        while let Some(key) = written.next() {
            count += 1;
            if written.peek() != Some(&key) {
                self.heat.warm(database, key, std::mem::take(&mut count), now);
            }
        }
        self.show_in_top(database, uses.into_iter());
    }

    pub fn show_in_top<'a>(&self, database: u32, uses: impl Iterator<Item = Use<'a>>) {
        let record = |key| match redis::raw_record(key) {
            record if self.redis.as_ref().is_some_and(|it| it.database() == database) => record,
            record => RecordId::new(format!("(redis {database})"), record.key),
        };
        let uses = uses.map(|(key, bytes, writes)| (key, writes.then_some(bytes)));
        match self.backend.alone() {
            Some(engine) => engine.count_bypassed(uses, record),
            // The reports of a cluster's shards are added up, so any of them will do.
            None => _ = self.backend.engines().first().map(|it| it.count_bypassed(uses, record)),
        }
    }

    /// Refuses a key that would fall through to a table which it does not name.
    #[inline]
    pub fn admit(&self, key: &[u8]) -> Result<(), Reply> {
        if self.has_typed_keys {
            self.check_type(key)?;
        }
        let is_named = || match &self.redis {
            Some(redis) => redis.names_table(key, self.config()),
            None => keys::names_table(key, self.config()),
        };
        if !self.is_strict.load(Relaxed) || is_named() {
            return Ok(());
        }
        Err(Reply::error(
            "coalescer: the key does not start with the name of a [tables.NAME] in the \
             configuration and a colon, and strict_tables is on",
        ))
    }

    /// A command cannot say whether its digits are an integer or text.
    pub fn check_type(&self, key: &[u8]) -> Result<(), Reply> {
        let RecordId { table, key, .. } = keys::record(key, self.config());
        let is_digits =
            matches!(&key, coalescer_model::Key::Text(text) if names::integer(text).is_some());
        if !is_digits || self.config().tables.get(&*table).is_some_and(|it| it.key_type.is_some()) {
            return Ok(());
        }
        Err(Reply::error(format_args!(
            "coalescer: in Aerospike, these digits can be an integer key or a text key; set \
             key_type = \"integer\" or \"text\" in [tables.{table}]"
        )))
    }

    pub fn is_storable(&self, record: &RecordId, patch: &Patch) -> bool {
        self.backend.intake().sink.prepare(&mut record.clone(), &mut patch.clone()).is_ok()
    }

    /// The hold ends once the updates are accepted. The results may be told once the sender's are synced.
    pub async fn write(
        &self,
        updates: Vec<Result<Update>>,
        terms: Terms,
        hold: Option<Hold<'_>>,
        Sender { caller, unsynced }: &mut Sender,
    ) -> Vec<Result<Receipt>> {
        // Redis tells best what is wrong with it, so a command that it cannot take goes there at once.
        let (answer_wait, is_impatient) = (Some(self.patience() * 9 / 10), self.redis.is_some());
        let terms = Terms { caller: caller.0.clone(), answer_wait, is_impatient, ..terms };
        let count = updates.len();
        let checked = self.backend.check(
            updates.into_iter(),
            terms,
            (Ack::Durable, self.config().service.max_wait),
        );
        let admitted = checked.admit(&mut Order::default()).await;
        drop(hold);
        let results = match admitted {
            Admitted::Alone(coalescer, admitted) => {
                timeout(self.patience(), coalescer.results(admitted, unsynced)).await
            }
            // It may also have to wait for an owner.
            Admitted::Cluster(results) => timeout(2 * self.patience(), results).await,
        };
        results.unwrap_or_else(|_| {
            let why = "the store has not answered in time, so this may or may not take effect";
            vec![Err(Error::new(ErrorKind::InDoubt, why)); count]
        })
    }
}
