//! Reads the partitions that the group gives this instance.

use std::sync::Arc;

use coalescer_engine::diagnosis::condition::SOURCE_STOPPED;
use coalescer_model::{ErrorKind, Result};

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
            tokio::select! { () = stop => {}, () = watch => {}, _ = refusal.wait_for(Option::is_some) => {} }
        };
        self.group.run(|number, release| self.clone().follow(number, release), stop).await?;
        self.refusal.borrow().clone().map_or(Ok(()), Err)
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
