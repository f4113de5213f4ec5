//! What the detection of hot and large records reports.

use std::time::Duration;

use coalescer_model::{RecordId, config::Monitor, json::Json};
use serde_json::json;

pub const TOP: usize = 100;
/// The hottest records of a sliding period by four measures, and the largest. Each list holds at
/// most 100, the heaviest first.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Top {
    /// The time that the rates cover.
    pub period: Duration,
    /// By updates accepted.
    pub writes: Vec<HotRecord>,
    /// By reads.
    pub reads: Vec<HotRecord>,
    /// By bytes of updates.
    pub bytes: Vec<HotRecord>,
    /// By the store's busy answers.
    pub busy: Vec<HotRecord>,
    /// Those past a threshold of size.
    pub large: Vec<LargeRecord>,
}

/// A record's part in one measure of traffic.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct HotRecord {
    /// The record.
    pub record: RecordId,
    /// How much a second.
    pub rate: f64,
    /// Its part of all records' total, from 0 to 1.
    pub share: f64,
    /// Its window, as busy answers have widened it.
    pub window: Duration,
    /// The age of its oldest unstored update.
    pub lag: Duration,
}

/// A record past a threshold of size. What is not known is 0.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LargeRecord {
    /// The record.
    pub record: RecordId,
    /// Its size in the store.
    pub bytes: u64,
    /// The members of its largest list, set or map.
    pub members: u64,
    /// The size of its last patch, if that was large.
    pub patch_bytes: u64,
}

impl HotRecord {
    pub(super) fn counted(record: &RecordId, count: u64, total: u64, seconds: f64) -> Self {
        let (rate, share) = (count as f64 / seconds, count as f64 / total.max(1) as f64);
        Self { record: record.clone(), rate, share, window: Duration::ZERO, lag: Duration::ZERO }
    }
}

/// Those farthest past a threshold first.
pub(super) fn largest(mut large: Vec<LargeRecord>, limits: &Monitor) -> Vec<LargeRecord> {
    let excess = |it: &LargeRecord| {
        let by_bytes = it.bytes.max(it.patch_bytes) as f64 / limits.large_bytes as f64;
        by_bytes.max(it.members as f64 / limits.large_members as f64)
    };
    large.retain(|it| excess(it) >= 1.0);
    large.sort_by(|a, b| excess(b).total_cmp(&excess(a)).then(a.record.cmp(&b.record)));
    large.truncate(super::TOP);
    large
}

impl Top {
    /// Two instances taken as one.
    #[doc(hidden)]
    pub fn join(self, other: Self) -> Self {
        let join = |a: Vec<HotRecord>, b: Vec<HotRecord>| {
            let total: f64 =
                [&a, &b].iter().filter_map(|list| list.first()).map(|it| it.rate / it.share).sum();
            let mut all = Vec::<HotRecord>::new();
            for hot in a.into_iter().chain(b) {
                match all.iter_mut().find(|it| it.record == hot.record) {
                    Some(it) => {
                        (it.rate, it.window, it.lag) =
                            (it.rate + hot.rate, it.window.max(hot.window), it.lag.max(hot.lag))
                    }
                    None => all.push(hot),
                }
            }
            all.iter_mut().for_each(|hot| hot.share = hot.rate / total);
            all.sort_by(|a, b| b.rate.total_cmp(&a.rate));
            all.truncate(super::TOP);
            all
        };
        let mut large = [self.large, other.large].concat();
        large.sort_by_key(|it| std::cmp::Reverse(it.bytes.max(it.patch_bytes)));
        large.truncate(super::TOP);
        Self {
            period: self.period.max(other.period),
            writes: join(self.writes, other.writes),
            reads: join(self.reads, other.reads),
            bytes: join(self.bytes, other.bytes),
            busy: join(self.busy, other.busy),
            large,
        }
    }
    /// The line that `coalescer top --json` prints.
    pub fn to_json(&self) -> String {
        let hot = |records: &[HotRecord]| {
            Vec::from_iter(records.iter().map(|hot| {
                json!({
                    "table": hot.record.table, "key": Json(&hot.record.key),
                    "rate": hot.rate, "share": hot.share,
                    "window_seconds": hot.window.as_secs_f64(), "lag_seconds": hot.lag.as_secs_f64(),
                })
            }))
        };
        let large = self.large.iter().map(|large| {
            json!({
                "table": large.record.table, "key": Json(&large.record.key),
                "bytes": large.bytes, "members": large.members, "patch_bytes": large.patch_bytes,
            })
        });
        let report = json!({
            "period_seconds": self.period.as_secs_f64(), "large": large.collect::<Vec<_>>(),
            "writes": hot(&self.writes), "reads": hot(&self.reads),
            "bytes": hot(&self.bytes), "busy": hot(&self.busy),
        });
        report.to_string()
    }
}

#[doc(hidden)]
impl HotRecord {
    pub fn new(record: RecordId, rate: f64, share: f64, window: Duration, lag: Duration) -> Self {
        Self { record, rate, share, window, lag }
    }
}

#[doc(hidden)]
impl LargeRecord {
    pub fn new(record: RecordId, bytes: u64, members: u64, patch_bytes: u64) -> Self {
        Self { record, bytes, members, patch_bytes }
    }
}
