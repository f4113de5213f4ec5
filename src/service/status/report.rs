//! What the status page shows. Its JSON is the page's own, and may change with it.

use std::{collections::VecDeque, time::Instant};

use parking_lot::Mutex;
use serde_json::json;

use crate::{
    Coalescer, DeadLetter, RecordId, Stats,
    backend::Backend,
    hotkeys::{HotRecord, Top},
};

const SAMPLES: usize = 301;
const ROWS: usize = 10;

/// A sample a second, so that a page opened in an incident shows how it began.
#[derive(Default)]
pub struct History(Mutex<VecDeque<(Instant, Stats)>>);

impl History {
    pub fn add(&self, stats: &Stats) {
        let mut samples = self.0.lock();
        samples.push_back((
            Instant::now(),
            Stats { store_error: None, journal_error: None, ..*stats },
        ));
        if samples.len() > SAMPLES {
            samples.pop_front();
        }
    }

    fn points(&self) -> Vec<serde_json::Value> {
        let samples = self.0.lock();
        let point = |((before, old), (at, new)): (&(Instant, Stats), &(Instant, Stats))| {
            let seconds = at.duration_since(*before).as_secs_f64().max(0.001);
            let percent = |part: u64, cap: u64| 100.0 * part as f64 / cap as f64;
            json!({
                "ago": at.elapsed().as_secs_f64(),
                "updates": new.accepted.saturating_sub(old.accepted) as f64 / seconds,
                "writes": new.store_writes.saturating_sub(old.store_writes) as f64 / seconds,
                "lag": new.oldest_age.as_secs_f64(),
                "memory": percent(new.memory_bytes, new.max_memory_bytes),
                "journal": percent(new.journal_bytes, new.max_journal_bytes),
            })
        };
        samples.iter().zip(samples.iter().skip(1)).map(point).collect()
    }
}

/// As text, because a script would round a large integer key.
fn name(record: &RecordId) -> [String; 2] {
    [record.table.to_string(), record.key.to_string()]
}

pub fn report(backend: &Backend, history: &History) -> String {
    let (stats, engines, settings) =
        (backend.own_stats(), backend.engines(), &backend.host().settings);
    let top = engines.iter().map(Coalescer::top).reduce(Top::join).unwrap_or_default();
    let hot = |list: &[HotRecord]| {
        let row = |hot: &HotRecord| {
            json!({
                "record": name(&hot.record), "rate": hot.rate, "share": hot.share,
                "window": hot.window.as_secs_f64(), "lag": hot.lag.as_secs_f64(),
            })
        };
        Vec::from_iter(list.iter().take(ROWS).map(row))
    };
    let large = top.large.iter().take(ROWS).map(|it| {
        json!({"record": name(&it.record), "bytes": it.bytes, "members": it.members, "patch": it.patch_bytes})
    });
    let letter = |it: &DeadLetter| json!({"id": it.id, "time": format!("{:.0}", it.time), "record": name(&it.record), "reason": it.reason});
    let letters = engines.iter().flat_map(|it| it.newest_dead_letters(ROWS, letter));
    let letters = Vec::from_iter(letters.take(ROWS));
    // The record that waits longest may be the cause without leading any one list.
    let slowest =
        [&top.writes, &top.bytes, &top.busy].into_iter().flatten().max_by_key(|hot| hot.lag);
    let report = json!({
        "store": settings.store.name,
        "error": stats.journal_error.as_ref().or(stats.store_error.as_ref()),
        "lag": stats.oldest_age.as_secs_f64(),
        "window": settings.longest_window().as_secs_f64(),
        "pending": stats.pending_records,
        "widened": stats.widened_records,
        "letterCount": stats.dead_letters,
        "points": history.points(),
        "hot": {"writes": hot(&top.writes), "reads": hot(&top.reads), "bytes": hot(&top.bytes), "busy": hot(&top.busy)},
        "slowest": hot(slowest.map_or(&[], std::slice::from_ref)).pop(),
        "large": Vec::from_iter(large),
        "letters": letters,
    });
    report.to_string()
}
