//! Which values of its type a column holds, and how it spells them.

use coalescer_model::{Name, Rejection, Value, sink::names};
use jiff::{Timestamp, civil::Date};
use rust_decimal::Decimal;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Limit {
    #[default]
    None,
    /// A signed integer of so many bits.
    Bits(u32),
    /// An integer from the first to the second.
    Range(i64, i64),
    /// An integer of 64 bits with no sign. The upper half is opaque.
    Unsigned,
    /// From 1901 to 2155, or zero.
    Year,
    /// A decimal's digits before the point and after it. Either can be negative.
    Digits {
        whole: i32,
        scale: i32,
    },
    /// A float of 32 bits.
    Single,
    /// The digits that a time keeps of a second.
    Fraction(u32),
    /// Likewise, in a time after the start of 1970 and up to this second.
    Stamp(u32, i64),
    /// The most characters.
    Length(usize),
    /// Likewise, and trailing spaces mean nothing.
    Padded(usize),
    /// The most bytes.
    Size(usize),
    /// The store would pad fewer bytes.
    ExactSize(usize),
    Labels(Vec<String>),
    Uuid,
    Date {
        has_infinity: bool,
    },
    /// SQLite turns what looks like a number into an integer or a float.
    NumericAffinity,
}

/// From the year 1 on, every dialect reads a time as we write it.
const FIRST_SECOND: i64 = -62_135_596_800;

impl Limit {
    /// Takes a value of the column's type, and gives it as the column would give it back.
    pub fn hold(&self, value: Value) -> Result<Value, Rejection> {
        match value {
            Value::Int(number) => match *self {
                Self::Bits(bits) if !matches!(number >> (bits - 1), 0 | -1) => {
                    Err(out_of_range(number))
                }
                Self::Range(low, high) if !(low..=high).contains(&number) => {
                    Err(out_of_range(number))
                }
                Self::Unsigned if number < 0 => Err(out_of_range(number)),
                Self::Year if !matches!(number, 0 | 1901..=2155) => Err(out_of_range(number)),
                _ => Ok(value),
            },
            Value::Float(number) if *self == Self::Single => {
                let single = number as f32;
                if !single.is_finite() || single == 0.0 && number != 0.0 {
                    return Err(out_of_range(format_args!("{number:e}")));
                }
                // The store prints the fewest digits that tell one such float from the next. It
                // breaks ties as this printer does, and not as `Display` does.
                let printed = serde_json::to_string(&single).unwrap_or_default();
                Ok(Value::Float(printed.parse().unwrap_or(number)))
            }
            Value::Decimal(number) => self.decimal(number).map(Value::Decimal),
            Value::Time(time) => self.time(time).map(Value::Time),
            Value::Text(text) => self.size(text.len()).and(self.text(text)).map(Value::Text),
            Value::Bytes(ref bytes) => self.size(bytes.len()).map(|()| value),
            other => Ok(other),
        }
    }

    /// No number that the column holds is further from zero.
    pub fn reach(&self) -> Option<f64> {
        match *self {
            Self::Bits(bits) => Some(2f64.powi(bits as i32 - 1)),
            Self::Range(low, high) => Some((low as f64).abs().max(high as f64)),
            Self::Unsigned => Some(u64::MAX as f64),
            Self::Year => Some(2155.0),
            Self::Digits { whole, .. } => Some(10f64.powi(whole)),
            Self::Single => Some(f32::MAX.into()),
            _ => None,
        }
    }

    fn size(&self, bytes: usize) -> Result<(), Rejection> {
        match *self {
            Self::Size(most) if bytes > most => {
                Err(Rejection::new(format_args!("too long: the column holds {most} bytes")))
            }
            Self::ExactSize(size) if bytes != size => {
                Err(Rejection::new(format_args!("the column holds exactly {size} bytes")))
            }
            _ => Ok(()),
        }
    }

    fn decimal(&self, number: Decimal) -> Result<Decimal, Rejection> {
        let plain = number.normalize();
        let units = plain.mantissa().unsigned_abs();
        let digits = units.checked_ilog10().map(|power| power as i32 + 1);
        match *self {
            Self::Digits { whole, .. } if digits > Some(whole + plain.scale() as i32) => {
                Err(out_of_range(number))
            }
            Self::Digits { scale: scale @ ..0, .. } => {
                let step = 10u128.saturating_pow(scale.unsigned_abs());
                let rounds = || Rejection::new(format_args!("the column would round {number}"));
                units.is_multiple_of(step).then_some(plain).ok_or_else(rounds)
            }
            Self::Digits { scale, .. } => {
                let padded = 10i128.checked_pow((scale as u32).saturating_sub(plain.scale()));
                let padded = padded.and_then(|factor| plain.mantissa().checked_mul(factor));
                let padded = padded.map(|it| Decimal::try_from_i128_with_scale(it, scale as u32));
                Ok(padded.and_then(Result::ok).unwrap_or(plain))
            }
            Self::NumericAffinity
                if digits > Some(15) && (plain.scale() > 0 || units > i64::MAX as u128) =>
            {
                Err(Rejection::new("the column keeps 15 digits; declare it DECIMAL TEXT for more"))
            }
            Self::NumericAffinity => Ok(plain),
            _ => Ok(number),
        }
    }

    fn time(&self, time: Timestamp) -> Result<Timestamp, Rejection> {
        let (digits, seconds) = match *self {
            Self::Fraction(digits) => (digits, FIRST_SECOND..=i64::MAX),
            Self::Stamp(digits, last) => (digits, 1..=last),
            _ => return Ok(time),
        };
        let unit = 10i128.pow(9u32.saturating_sub(digits));
        let rounded = (time.as_nanosecond() + unit / 2).div_euclid(unit) * unit;
        let rounded = Timestamp::from_nanosecond(rounded).ok();
        rounded.filter(|it| seconds.contains(&it.as_second())).ok_or_else(|| out_of_range(time))
    }

    fn text(&self, mut text: String) -> Result<String, Rejection> {
        let expected = |what: &str, text: &str| {
            Rejection::new(format_args!("expected {what}, found {}", Name::from(text)))
        };
        if matches!(self, Self::Padded(_)) {
            text.truncate(text.trim_end_matches(' ').len());
        }
        match self {
            Self::Length(most) | Self::Padded(most) if text.chars().nth(*most).is_some() => {
                Err(Rejection::new(format_args!("too long: the column holds {most} characters")))
            }
            Self::Labels(labels) if !labels.contains(&text) => {
                Err(expected("a label of the column's enum", &text))
            }
            Self::Uuid => uuid(&text).ok_or_else(|| expected("a uuid", &text)),
            Self::Date { has_infinity: true } if matches!(&*text, "infinity" | "-infinity") => {
                Ok(text)
            }
            // Other spellings mean what the session's DateStyle says, or the day of the flush.
            Self::Date { .. } => {
                let date = text.parse::<Date>().ok().filter(|date| date.year() > 0);
                let date = date.ok_or_else(|| expected("a date as YYYY-MM-DD", &text));
                date.map(|date| date.to_string())
            }
            // A type such as STRING or UUID has this affinity, so "007" would come back as 7.
            Self::NumericAffinity if is_number(&text) && names::integer(&text).is_none() => Err(
                Rejection::new("the column would turn this text into a number; declare it TEXT"),
            ),
            _ => Ok(text),
        }
    }
}

pub fn out_of_range(value: impl std::fmt::Display) -> Rejection {
    Rejection::new(format_args!("{value} is out of range for the column"))
}

fn is_number(text: &str) -> bool {
    text.trim().parse::<f64>().is_ok() && text.contains(|c: char| c.is_ascii_digit())
}

/// The usual spelling of a uuid in any case, with or without braces and hyphens.
fn uuid(text: &str) -> Option<String> {
    let bare = text.strip_prefix('{').and_then(|it| it.strip_suffix('}')).unwrap_or(text);
    let mut digits = bare.replace('-', "").to_ascii_lowercase();
    let is_uuid = digits.len() == 32 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    is_uuid.then(|| {
        [20, 16, 12, 8].into_iter().for_each(|place| digits.insert(place, '-'));
        digits
    })
}
