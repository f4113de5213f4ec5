//! Reads from a replica that has all of this instance's flushes.

use std::{sync::Arc, time::Instant};

use coalescer_model::sink::Snapshot;

use crate::{
    RedisSink,
    node::{Lane, Node},
    read::{Reading, Stop},
    replicas::{PAUSE, Replicas, Status, Survey},
};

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
