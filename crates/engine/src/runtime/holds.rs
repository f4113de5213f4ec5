//! Has holds undone when they are due, and reads a record together with its holds.

use std::{convert::Infallible, sync::Arc, time::Duration};

use coalescer_model::{Error, RecordId, Result, book::Book, sink::Snapshot};
use tokio::time::{Instant, sleep};

use super::{Engine, Host};

/// Less than the time for which a store goes by its last look for holds.
const PAUSE: Duration = Duration::from_millis(750);
const WARNING_PAUSE: Duration = Duration::from_secs(60);
const READS: usize = 20;

impl Host {
    /// Says whether there is more to do.
    pub(super) async fn sweep_holds(&self) -> Result<bool> {
        let sink = self.sink();
        let Some(holds) = sink.holds().filter(|_| !self.pauses().hold_all()) else {
            return Ok(false);
        };
        holds.sweep().await
    }

    /// Each engine calls it, and one at a time does the work for all.
    pub(super) async fn keep_sweeping(&self) -> Infallible {
        let (_turn, mut was_well) = (self.sweeping.lock().await, Instant::now());
        loop {
            sleep(PAUSE).await;
            let swept = loop {
                match self.in_time(self.sweep_holds()).await {
                    Ok(true) => {}
                    other => break other,
                }
            };
            match swept {
                Err(_) if was_well.elapsed() < WARNING_PAUSE => continue,
                // The diagnosis tells of a store that is down.
                Err(error) if !self.signs.lock().needs_check() => {
                    tracing::warn!(%error, "cannot look for holds that are due")
                }
                _ => {}
            }
            was_well = Instant::now();
        }
    }
}

impl Engine {
    /// The stored record and its open holds, as of one moment.
    pub(super) async fn read_with_holds(
        self: &Arc<Self>,
        id: &RecordId,
        writers: &[u64],
    ) -> Result<(Snapshot, Book)> {
        let sink = self.host.sink();
        let Some(holds) = sink.holds().filter(|_| !id.is_raw()) else {
            return Ok((self.read_witnessed(id, writers, true).await?, Book::default()));
        };
        let book = async |wants_holds| {
            let stored = sink.as_stored(id);
            let read = holds.book(stored.as_ref().unwrap_or(id), wants_holds);
            self.host.in_time(read).await
        };
        for _ in 0..READS {
            let before = book(false).await?.head;
            let (snapshot, book) =
                (self.read_witnessed(id, writers, true).await?, book(before.open > 0).await?);
            if book.head == before {
                return Ok((snapshot, book));
            }
        }
        Err(Error::unavailable("the record's holds keep changing as it is read"))
    }

    /// How much of each of the record's numbers is held.
    pub(crate) async fn read_held(
        self: &Arc<Self>,
        id: &RecordId,
    ) -> Result<coalescer_model::Record> {
        let sink = self.host.sink();
        let read = async {
            self.settle(std::slice::from_ref(id)).await?;
            // The holds alone make the sums, so the two reads need not be of one moment.
            let mut snapshot = self.read_witnessed(id, &[], true).await?;
            let (stored, now) = (sink.as_stored(id), self.host.clock.now().wall);
            snapshot.record.expire(now);
            self.host.intake().periods.show(&id.table, &mut snapshot.record, now);
            let mut copy = coalescer_model::copy::RecordCopy::new(&snapshot, false);
            if let Some(holds) = sink.holds() {
                copy.book = holds.book(stored.as_ref().unwrap_or(id), true).await?;
            }
            Ok(copy.held(now))
        };
        self.host.in_time(read).await
    }
}
