//! The period that each table with `reset` is in, by the calendar of its time zone.

use std::{collections::HashMap, sync::Arc};

use coalescer_model::{
    Change, Config, Error, Millis, Name, Patch, Period, Record, Result, Value,
    config::{Every, Kind, Reset, Table},
    no_other, timestamp,
};
use jiff::{ToSpan, civil::Date, tz::TimeZone};
use parking_lot::RwLock;

/// A clock that is set back by up to this does not return to the last period.
const SETBACK: Millis = 30_000;

struct Calendar {
    every: Every,
    zone: TimeZone,
    current: RwLock<Arc<Period>>,
}

#[derive(Default)]
pub struct Periods(HashMap<String, Calendar, foldhash::fast::RandomState>);

impl Calendar {
    fn new(table: &Table, reset: &Reset) -> Result<Self, String> {
        let is_split = |field: &String| table.split.contains_key(field);
        let mistakes = [
            (reset.fields.is_empty(), "fields is empty"),
            (reset.fields.contains(&reset.since), "since cannot be one of the fields"),
            (reset.fields.iter().chain([&reset.since]).any(is_split), "its fields cannot be split"),
            (
                table.kind.is_some_and(|it| it != Kind::Hash),
                "it needs a hash, which has room for since",
            ),
        ];
        if let Some((_, why)) = mistakes.iter().find(|(is_made, _)| *is_made) {
            return Err(why.to_string());
        }
        let zone = reset.time_zone.as_deref().map_or(Ok(TimeZone::UTC), TimeZone::get);
        let zone = zone.map_err(
            |_| "time_zone: expected a zone that this machine knows, such as Europe/Paris",
        )?;
        let mut fields = Vec::from_iter(reset.fields.iter().map(Name::from));
        fields.sort();
        fields.dedup();
        let none = Period {
            start: 0,
            end: 0,
            since: (&reset.since).into(),
            fields,
            follows_another: false,
        };
        Ok(Self { every: reset.every, zone, current: Arc::new(none).into() })
    }

    /// The start and the end of the period that this time lies in.
    #[deny(clippy::wildcard_enum_match_arm)]
    fn bounds(&self, time: Millis) -> Result<[Millis; 2], jiff::Error> {
        let local = timestamp(time).to_zoned_datetime(self.zone.clone());
        // By the offset at that time, so an hour that the clock shows twice is two.
        let fixed = |length: Millis| {
            let start =
                time - (time + Millis::from(local.offset().seconds()) * 1000).rem_euclid(length);
            Ok([start, start + length])
        };
        let midnight = |day: Date| {
            day.to_zoned_datetime(self.zone.clone()).map(|it| it.timestamp().as_millisecond())
        };
        let days =
            |first: Date, length| Ok([midnight(first)?, midnight(first.checked_add(length)?)?]);
        let today = local.date();
        match self.every {
            Every::Minute => fixed(60_000),
            Every::Hour => fixed(3_600_000),
            Every::Day => days(today, 1.day()),
            Every::Week => {
                days(today.checked_sub(today.weekday().to_monday_zero_offset().days())?, 1.week())
            }
            Every::Month => days(today.first_of_month(), 1.month()),
            _ => no_other(),
        }
    }

    fn at(&self, time: Millis) -> Arc<Period> {
        let current = self.current.read().clone();
        if (current.start..current.end).contains(&time) {
            return current;
        }
        let [start, end] = self.bounds(time).unwrap_or([current.start, current.end]);
        Arc::new(Period { start, end, ..Period::clone(&current) })
    }

    fn now(&self, now: Millis) -> Arc<Period> {
        let current = self.current.read().clone();
        if (current.start - SETBACK..current.end).contains(&now) {
            return current;
        }
        let period = self.at(now);
        *self.current.write() = period.clone();
        period
    }
}

impl Periods {
    pub fn new(config: &Config) -> Result<Self> {
        let mut periods = Self::default();
        for (name, table) in &config.tables {
            let Some(reset) = &table.reset else { continue };
            let counts = |it: &coalescer_model::config::Counter| {
                it.table == *name
                    && it.count.iter().chain(it.incr.keys()).any(|it| reset.fields.contains(it))
            };
            let calendar = match config.counters.iter().any(counts) {
                true => Err("a counter's column follows its rows, and cannot be reset".into()),
                false => Calendar::new(table, reset),
            };
            let wrong = |why| Error::config(format_args!("tables.{name}: reset: {why}"));
            periods.0.insert(name.clone(), calendar.map_err(wrong)?);
        }
        Ok(periods)
    }

    /// Gives an update the period in which it is accepted.
    #[inline]
    pub fn stamp(&self, table: &str, patch: &mut Patch, now: impl Fn() -> Millis) -> Result<()> {
        match self.0.get(table) {
            Some(calendar) => stamp(patch, calendar.now(now())),
            None => Ok(()),
        }
    }

    /// Likewise, for one that was accepted earlier.
    pub fn stamp_at(&self, table: &str, patch: &mut Patch, time: Millis) -> Result<()> {
        self.0.get(table).map_or(Ok(()), |calendar| stamp(patch, calendar.at(time)))
    }

    /// Makes a record of an earlier period read as if it had been reset.
    #[inline]
    pub fn show(&self, table: &str, record: &mut Record, now: Millis) {
        self.0.get(table).into_iter().for_each(|calendar| calendar.now(now).show(record));
    }
}

fn stamp(patch: &mut Patch, period: Arc<Period>) -> Result<()> {
    match patch.fields.get(&period.since) {
        // Its sender says itself which period the record is in.
        Some(Change::Put(Value::Time(_) | Value::Null)) => return Ok(()),
        Some(_) => {
            let why =
                "it holds the time of the last reset, so it can only be set to a $time, or unset";
            return Err(coalescer_model::Rejection::new(why).at(period.since.clone()).into());
        }
        None => {}
    }
    let touches = period.fields.iter().any(|field| patch.fields.get(field).is_some());
    if touches || patch.leaves_value() || patch.asks() {
        patch.period = Some(period);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bounds(every: Every, zone: &str, time: &str) -> [String; 2] {
        let mut calendar = Calendar::new(&Table::default(), &Reset::new(["spend"], every)).unwrap();
        calendar.zone = TimeZone::posix(zone).unwrap();
        let period = calendar.at(time.parse::<jiff::Timestamp>().unwrap().as_millisecond());
        [period.start, period.end].map(|it| timestamp(it).to_string())
    }

    #[test]
    fn periods_follow_the_calendar_through_daylight_saving() {
        let (paris, havana) = ("CET-1CEST,M3.5.0,M10.5.0/3", "CST5CDT,M3.2.0/0,M11.1.0/1");
        for (every, zone, time, expected) in [
            (
                Every::Day,
                paris,
                "2026-03-29T12:00Z",
                ["2026-03-28T23:00:00Z", "2026-03-29T22:00:00Z"],
            ),
            (
                Every::Day,
                paris,
                "2026-10-25T12:00Z",
                ["2026-10-24T22:00:00Z", "2026-10-25T23:00:00Z"],
            ),
            (
                Every::Hour,
                paris,
                "2026-10-25T00:30Z",
                ["2026-10-25T00:00:00Z", "2026-10-25T01:00:00Z"],
            ),
            (
                Every::Hour,
                paris,
                "2026-10-25T01:30Z",
                ["2026-10-25T01:00:00Z", "2026-10-25T02:00:00Z"],
            ),
            (
                Every::Week,
                paris,
                "2026-03-29T21:59Z",
                ["2026-03-22T23:00:00Z", "2026-03-29T22:00:00Z"],
            ),
            (
                Every::Month,
                paris,
                "2026-02-28T23:00Z",
                ["2026-02-28T23:00:00Z", "2026-03-31T22:00:00Z"],
            ),
            // That day has no midnight, and the next has two.
            (
                Every::Day,
                havana,
                "2026-03-08T12:00Z",
                ["2026-03-08T05:00:00Z", "2026-03-09T04:00:00Z"],
            ),
            (
                Every::Day,
                havana,
                "2026-11-01T05:30Z",
                ["2026-11-01T04:00:00Z", "2026-11-02T05:00:00Z"],
            ),
            (
                Every::Hour,
                "IST-5:30",
                "2026-01-01T00:10Z",
                ["2025-12-31T23:30:00Z", "2026-01-01T00:30:00Z"],
            ),
            (
                Every::Minute,
                "UTC0",
                "2026-01-01T00:10:59Z",
                ["2026-01-01T00:10:00Z", "2026-01-01T00:11:00Z"],
            ),
        ] {
            assert_eq!(bounds(every, zone, time), expected, "{every:?} at {time}");
        }
    }
}
