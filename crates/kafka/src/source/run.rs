//! Reads the partitions that the group gives this instance.

use std::sync::Arc;

use coalescer_engine::diagnosis::condition::SOURCE_STOPPED;
use coalescer_model::{ErrorKind, Result};
use coalescer_support::blocking;

use super::{LONG_PAUSE, PAUSE, Source, partition};
use crate::{Release, needs_person, stoppage::report};

impl Source {
    /// Reads the partitions that it is given, until `stop` or until it must not.
    pub async fn run(self: &Arc<Self>, stop: impl Future<Output = ()>) -> Result<()> {
        let mut refusal = self.refusal.subscribe();
        let watch = async {
            loop {
                let troubles = self.troubles.lock().clone().into_values();
                let causes = self.group.absence().into_iter().chain(troubles);
                report(self.backend.host(), SOURCE_STOPPED, causes);
                tokio::time::sleep(PAUSE).await;
            }
        };
        let stop = async {
            tokio::select! { () = stop => {}, () = watch => {}, () = self.follow_ends() => {}, _ = refusal.wait_for(Option::is_some) => {} }
        };
        self.group.run(|number, release| self.clone().follow(number, release), stop).await?;
        self.refusal.borrow().clone().map_or(Ok(()), Err)
    }

    /// One request serves all partitions, and none of them waits for it.
    async fn follow_ends(&self) {
        loop {
            tokio::time::sleep(2 * PAUSE).await;
            self.readers.close_idle();
            let partitions = Vec::from_iter(self.ends.lock().keys().copied());
            let feed = self.feed.lock().upgrade().filter(|_| !partitions.is_empty());
            let Some(reader) = feed.map(|feed| feed.reader.clone()) else { continue };
            let found = blocking(move || reader.ends(partitions)).await;
            for (partition, end) in &mut *self.ends.lock() {
                let found = found.as_ref().map(|ends| ends.get(partition).copied()).transpose();
                found.into_iter().for_each(|found| *end = found.map_err(Clone::clone));
            }
        }
    }

    /// After any error it starts again from the position in the journal.
    async fn follow(self: Arc<Self>, number: u32, mut release: Release) {
        let mut progress = partition::Progress::new(&self, number);
        while !release.is_due() {
            let Err(error) = partition::read(&self, number, &release, &mut progress).await else {
                return;
            };
            if error.kind() == ErrorKind::Locked {
                self.refusal.send_replace(Some(error));
                return;
            }
            tracing::debug!(partition = number, %error, "the source is not being read");
            let pause = if needs_person(&error) { LONG_PAUSE } else { PAUSE };
            progress.set_trouble(Some(error));
            let _ = tokio::time::timeout(pause, release.comes()).await;
        }
    }
}
