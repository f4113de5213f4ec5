//! A line when a trouble begins, gets worse or ends, so that no outage can flood the log.

use std::{collections::BTreeMap, time::Duration};

use coalescer_model::text::span;

use super::{Level, Verdict};

const TARGET: &str = "coalescer::diagnosis";
/// A critical trouble is repeated this often.
const REMINDER: Duration = Duration::from_secs(60);
/// One that comes back within this time has not ended.
const PAUSE: Duration = Duration::from_secs(3);

/// The troubles that hold, by condition and table.
#[derive(Default)]
pub struct Log(BTreeMap<(String, Option<String>), Logged>);

/// A verdict that is in the log. Its times are since the start.
struct Logged {
    first_seen: Duration,
    last_seen: Duration,
    /// When it was last logged, and the worst level that it has been logged at.
    line: Option<(Duration, Level)>,
}

impl Log {
    /// Also dates the troubles whose facts do not say when they began.
    pub fn follow(&mut self, diagnosis: &mut [Verdict], now: Duration) {
        for verdict in diagnosis.iter_mut().filter(|it| it.is_trouble()) {
            let new = Logged { first_seen: now, last_seen: now, line: None };
            let told =
                self.0.entry((verdict.condition.clone(), verdict.table.clone())).or_insert(new);
            told.last_seen = now;
            verdict.lasted = verdict.lasted.max(now.saturating_sub(told.first_seen));
            let Verdict { condition, level, table, key, lasted, what, next } = &*verdict;
            let is_due =
                |(at, worst)| *level < worst || *level == Level::Critical && now >= at + REMINDER;
            if told.line.is_none_or(is_due) {
                told.line = Some((now, *level));
                let (table, key, lasted) = (table.as_deref(), key.as_deref(), span(*lasted));
                match level {
                    Level::Critical => {
                        tracing::error!(target: TARGET, condition, table, key, lasted, next, "{what}")
                    }
                    _ => {
                        tracing::warn!(target: TARGET, condition, table, key, lasted, next, "{what}")
                    }
                }
            }
        }
        for ((condition, table), _) in self.0.extract_if(.., |_, it| now >= it.last_seen + PAUSE) {
            tracing::info!(target: TARGET, condition, table, "It is over: {condition}.");
        }
    }
}
