//! The time zone of the statements that change a user's rows.
//!
//! A session reads in UTC, where each `TIMESTAMP` has one spelling. But `now()` in a default, an
//! `ON UPDATE` or a trigger must give what it gives the application, so changes run in its zone.

use std::collections::BTreeSet;

use coalescer_model::Value;

use crate::{
    server::Statement,
    shared::{Limit, Schema},
};

/// Clocks are changed on a quarter of an hour.
const QUARTER: i64 = 900;

const PRESENT_OFFSET: &str = "concat(IF(now() < utc_timestamp(), '', '+'), time_format(timediff(now(), utc_timestamp()), '%H:%i'))";

/// A statement to follow the switch to the application's zone, if these write a `TIMESTAMP`.
///
/// The server stores a `TIMESTAMP` by way of the zone's clock, which shows some times twice when
/// it is set back. Where one of those would be taken for its twin, the zone's present offset
/// stands in for it.
pub fn keep_timestamps(schema: &Schema, statements: &[Statement<'_>]) -> Option<String> {
    let mut quarters = BTreeSet::new();
    for statement in statements {
        let columns = schema.key.iter().chain(statement.columns.iter().copied()).enumerate();
        for (place, _) in columns.filter(|(_, column)| matches!(column.limit, Limit::Stamp(..))) {
            quarters.extend(statement.rows().filter_map(|row| match row[place] {
                Value::Time(time) => Some((time.as_second() / QUARTER * QUARTER).max(1)),
                _ => None,
            }));
        }
    }
    let survives = |second| format!("unix_timestamp(from_unixtime({second})) = {second}");
    let all = Vec::from_iter(quarters.iter().map(survives)).join(" AND ");
    (!all.is_empty()).then(|| format!("SET time_zone = IF({all}, @@time_zone, {PRESENT_OFFSET})"))
}
