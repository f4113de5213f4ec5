//! Times as logs and spreadsheets write them.

use coalescer_model::{Error, Name, Result, config::DateOrder, no_other};
use jiff::{
    Timestamp,
    civil::{Date, DateTime, Time},
    fmt::{rfc2822, strtime::BrokenDownTime},
    tz::{Offset, TimeZone},
};
use rust_decimal::{Decimal, prelude::ToPrimitive};

/// Dates with one meaning. The first is a web server's.
const DATES: [&str; 12] = [
    "%d/%b/%Y",
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d.%m.%y",
    "%d-%b-%Y",
    "%d-%b-%y",
    "%d %b %Y",
    "%d %B %Y",
    "%b %d, %Y",
    "%B %d, %Y",
];
const DAY_FIRST: [&str; 3] = ["%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y"];
const MONTH_FIRST: [&str; 3] = ["%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y"];
const TIMES: [&str; 4] = ["%I:%M:%S%.f %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M"];
/// Seconds since 1970 from 1973 to the year 5138. Each further three digits are a finer unit.
const SECONDS: std::ops::Range<i64> = 100_000_000..100_000_000_000;
/// From 2001 to 2033, when counts begin with a 1. These are taken for counts without asking.
const RECENT: std::ops::Range<i64> = 1_000_000_000..2_000_000_000;
/// The year 2286, when they get another digit.
const FAR: i64 = 10_000_000_000;

pub struct Calendar {
    pub order: Option<DateOrder>,
    pub epoch: Option<bool>,
    pub zone: TimeZone,
}

#[derive(Clone, Copy)]
pub enum Cut {
    Day,
    Hour,
}

impl Calendar {
    #[deny(clippy::wildcard_enum_match_arm)]
    pub fn read(&self, text: &str) -> Result<Timestamp> {
        let ordered: &[&str] = match self.order {
            Some(DateOrder::Dmy) => &DAY_FIRST,
            Some(DateOrder::Mdy) => &MONTH_FIRST,
            None => &[],
            _ => no_other(),
        };
        let time = (self.digits(text)?)
            .or_else(|| text.parse().ok())
            .or_else(|| self.spelled(&DATES, text))
            .or_else(|| self.spelled(ordered, text))
            .or_else(|| self.zone.to_timestamp(text.parse::<DateTime>().ok()?).ok())
            .or_else(|| mail(text));
        time.ok_or_else(|| {
            let found = Name::from(text);
            // Even 13/04 asks, or half of a file would load before 03/04 stopped it.
            match self.spelled(&DAY_FIRST, text).or_else(|| self.spelled(&MONTH_FIRST, text)) {
                Some(_) if self.order.is_none() => Error::config(format_args!(
                    "dates such as {found} can start with the day or the month; set date_order \
                     (--date-order) to dmy or mdy"
                )),
                Some(_) => Error::invalid(format_args!("{found} does not follow date_order")),
                None => Error::invalid(format_args!(
                    "expected a time such as 2026-01-31T10:00:00Z, found {found}"
                )),
            }
        })
    }

    /// Digits alone are a count since 1970, or a date and a time such as `2026013109`.
    #[deny(clippy::wildcard_enum_match_arm)]
    fn digits(&self, text: &str) -> Result<Option<Timestamp>> {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        if whole.len() < 9 || !whole.bytes().chain(fraction.bytes()).all(|it| it.is_ascii_digit()) {
            return Ok(None);
        }
        let count = since_1970(text);
        let date = |layouts: &[&str]| layouts.iter().find_map(|it| compact(it, whole, fraction));
        let date = match self.epoch {
            Some(true) => return Ok(count),
            Some(false) => date(match self.order {
                Some(DateOrder::Dmy) => &["DDMMYYYY"],
                Some(DateOrder::Mdy) => &["MMDDYYYY"],
                None => &["YYYYMMDD"],
                _ => no_other(),
            }),
            None if count.is_some_and(|it| RECENT.contains(&it.as_second())) => return Ok(count),
            // As a count, these would be decades or centuries away.
            None if matches!(whole.len(), 12 | 14 | 17) && date(&["YYYYMMDD"]).is_some() => {
                date(&["YYYYMMDD"])
            }
            None => {
                let layouts = ["YYYYMMDD", "DDMMYYYY", "MMDDYYYY", "YYMMDD", "DDMMYY", "MMDDYY"];
                let Some((date, _)) = date(&layouts) else {
                    return believable(count, whole);
                };
                let count = count.map_or(String::new(), |it| format!(", which gives {it}"));
                return Err(Error::config(format_args!(
                    "{} can begin with a date such as {date}, or count from 1970{count}; set epoch \
                     (--epoch) to true for a count, or to false for a date",
                    Name::from(text)
                )));
            }
        };
        Ok(date.and_then(|(date, time)| self.zone.to_timestamp(date.to_datetime(time?)).ok()))
    }

    fn spelled(&self, dates: &[&str], text: &str) -> Option<Timestamp> {
        dates.iter().find_map(|format| {
            let (date, rest) = start(format, text)?;
            let date = date.to_date().ok().filter(|date| date.year() >= 1000)?;
            self.on(date, rest)
        })
    }

    /// `rest` is what follows the date.
    fn on(&self, date: Date, rest: &str) -> Option<Timestamp> {
        let (time, zone) = match rest.strip_prefix([' ', ':', 'T', ',']) {
            None if rest.is_empty() => (Time::midnight(), ""),
            rest => TIMES.iter().find_map(|format| {
                let (time, rest) = start(format, rest?.trim_start())?;
                Some((time.to_time().ok()?, rest.trim_start()))
            })?,
        };
        let offset = match zone {
            "" => return self.zone.to_timestamp(date.to_datetime(time)).ok(),
            "Z" | "UTC" | "GMT" => Offset::UTC,
            _ => BrokenDownTime::parse("%z", zone.replace(':', "")).ok()?.offset()?,
        };
        offset.to_timestamp(date.to_datetime(time)).ok()
    }

    /// A day is its date. An hour is the instant at which it began, as local hours can repeat.
    pub fn cut(&self, time: Timestamp, cut: Cut) -> Result<String> {
        let offset = self.zone.to_offset(time);
        let local = offset.to_datetime(time);
        match cut {
            Cut::Day => Ok(local.date().to_string()),
            Cut::Hour => {
                let start = offset.to_timestamp(local.date().at(local.hour(), 0, 0, 0));
                start.map(|start| start.to_string()).map_err(Error::invalid)
            }
        }
    }
}

fn start<'a>(format: &str, text: &'a str) -> Option<(BrokenDownTime, &'a str)> {
    let (parsed, len) = BrokenDownTime::parse_prefix(format, text).ok()?;
    Some((parsed, text.get(len..)?))
}

/// A count that is far from today is as likely in another unit, or from another year.
fn believable(count: Option<Timestamp>, digits: &str) -> Result<Option<Timestamp>> {
    let is_near =
        |it: &Timestamp| digits.len() <= 10 || (RECENT.start..FAR).contains(&it.as_second());
    count.filter(|it| !is_near(it)).map_or(Ok(count), |time| {
        Err(Error::invalid(format_args!(
            "{digits} would be {time}; if that is right, set epoch (--epoch) to true"
        )))
    })
}

/// The date that the digits begin with, and the time of day if the rest is one. `None` if the rest
/// is not as long as hours, minutes, seconds or milliseconds are.
fn compact(layout: &str, digits: &str, fraction: &str) -> Option<(Date, Option<Time>)> {
    let (date, time) = digits.split_at_checked(layout.len())?;
    let part = |letter| date[layout.find(letter)?..=layout.rfind(letter)?].parse::<i16>().ok();
    let year = part('Y')? + if layout.contains("YYYY") { 0 } else { 2000 };
    let date = Date::new(year, part('M')? as i8, part('D')? as i8).ok()?;
    let time = match (time.len(), fraction) {
        (2 | 4 | 6, "") => time.to_owned(),
        (6 | 9, _) => format!("{}.{}{fraction}", &time[..6], &time[6..]),
        _ => return None,
    };
    (1970..2100).contains(&year).then(|| (date, format!("T{time}").parse().ok()))
}

/// RFC 2822, whose parser would take a zone that it does not know for UTC.
fn mail(text: &str) -> Option<Timestamp> {
    let zone = text.rsplit(' ').next()?;
    let is_known = zone.starts_with(['+', '-']) || ["GMT", "UT", "UTC"].contains(&zone);
    Some(rfc2822::parse(text).ok().filter(|_| is_known)?.timestamp())
}

fn since_1970(text: &str) -> Option<Timestamp> {
    let count = Decimal::from_str_exact(text).ok()?;
    let mut seconds = (0..4).map(|step| count / Decimal::from(1000_i64.pow(step)));
    let seconds = seconds.find(|it| it.to_i64().is_some_and(|it| SECONDS.contains(&it)))?;
    Timestamp::from_nanosecond((seconds * Decimal::from(1_000_000_000)).to_i128()?).ok()
}

#[cfg(test)]
mod tests {
    use coalescer_model::ErrorKind;

    use super::*;

    #[test]
    fn each_spelling_gives_its_instant() {
        let utc = Calendar { order: None, epoch: None, zone: TimeZone::UTC };
        let spellings = [
            "2026-04-03T14:05:00Z",
            "2026-04-03T16:05:00+02:00",
            "2026-04-03 14:05",
            "2026-04-03 14:05:00 UTC",
            "2026-04-03 09:05:00.000 -05:00",
            "03/Apr/2026:15:05:00 +0100",
            "2026/4/3 2:05 PM",
            "3.4.2026 14:05:00",
            "03.04.26 14:05",
            "3-Apr-26 14:05",
            "April 3, 2026 2:05:00 pm",
            "Fri, 03 Apr 2026 14:05:00 GMT",
            "20260403140500",
            "202604031405",
            "20260403140500000",
            "20260403140500.000",
            "1775225100",
            "1775225100.000",
            "1775225100000",
            "1775225100000000000",
        ];
        for text in spellings {
            assert_eq!(utc.read(text).map(|it| it.as_second()), Ok(1_775_225_100), "{text}");
        }
        let kind = |text| utc.read(text).unwrap_err().kind();
        assert_eq!(
            ["03/04/2026", "13/04/26 10:00", "03-04-2026"].map(kind),
            [ErrorKind::Config; 3]
        );
        let wrong =
            ["46115", "2026-02-30", "14:05", "2026-04-03 14:05 CET", "3 Apr 2026 14:05 JST"];
        assert_eq!(wrong.map(kind), [ErrorKind::Invalid; 5]);
        for (order, day) in [(DateOrder::Dmy, "2026-04-03"), (DateOrder::Mdy, "2026-03-04")] {
            let calendar = Calendar { order: Some(order), epoch: None, zone: TimeZone::UTC };
            assert_eq!(calendar.cut(calendar.read("03/04/2026").unwrap(), Cut::Day).unwrap(), day);
        }
    }

    #[test]
    fn a_zone_decides_local_times_and_where_days_and_hours_begin() {
        let india =
            Calendar { order: None, epoch: None, zone: TimeZone::posix("IST-5:30").unwrap() };
        let time = india.read("2026-04-03 01:10").unwrap();
        assert_eq!(time.to_string(), "2026-04-02T19:40:00Z");
        let cuts = [Cut::Day, Cut::Hour].map(|cut| india.cut(time, cut).unwrap());
        assert_eq!(cuts, ["2026-04-03", "2026-04-02T19:30:00Z"]);
    }
}
