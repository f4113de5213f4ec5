//! A few readers that all partitions of a topic share. Each is a client with threads and queues.

use std::{
    ops::Deref,
    sync::Arc,
    time::{Duration, Instant},
};

use coalescer_model::{Error, Result};
use coalescer_support::blocking;
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore},
};

use crate::{Reader, Topic};

const MOST: usize = 3;
const KEPT_FOR: Duration = Duration::from_secs(3);

pub struct Readers {
    topic: Topic,
    turns: Arc<Semaphore>,
    idle: Mutex<Vec<(Reader, Instant)>>,
    runtime: Handle,
}

/// Unless it is [given back](Self::give_back), it is closed.
pub struct Lent {
    reader: Reader,
    from: Arc<Readers>,
    _turn: OwnedSemaphorePermit,
}

impl Readers {
    pub fn new(topic: &Topic, runtime: Handle) -> Arc<Self> {
        let turns = Semaphore::new(MOST).into();
        Arc::new(Self { topic: topic.clone(), turns, idle: Mutex::default(), runtime })
    }

    async fn lend(self: &Arc<Self>, partition: u32) -> Result<Lent> {
        let _turn = self.turns.clone().acquire_owned().await.map_err(Error::unavailable)?;
        let idle = self.idle.lock().pop().map(|(reader, _)| reader.on(partition));
        let reader = idle.map_or_else(|| Reader::new(&self.topic, partition), Ok)?;
        Ok(Lent { reader, from: self.clone(), _turn })
    }

    /// It blocks.
    pub fn lend_blocking(self: &Arc<Self>, partition: u32) -> Result<Lent> {
        self.runtime.block_on(self.lend(partition))
    }

    /// Runs calls that block.
    pub async fn with<T: Send + 'static>(
        self: &Arc<Self>,
        partition: u32,
        calls: impl FnOnce(&Reader) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let reader = self.lend(partition).await?;
        blocking(move || calls(&reader).inspect(|_| reader.give_back())).await
    }

    pub fn close_idle(&self) {
        self.idle.lock().retain(|(_, since)| since.elapsed() < KEPT_FOR);
    }
}

impl Deref for Lent {
    type Target = Reader;

    fn deref(&self) -> &Reader {
        &self.reader
    }
}

impl Lent {
    pub fn give_back(self) {
        if self.reader.stop().is_ok() {
            self.from.idle.lock().push((self.reader, Instant::now()));
        }
    }
}
