//! Numbers as people and spreadsheets write them.

use coalescer_model::{Error, Name, Result, json::read};
use rust_decimal::Decimal;

/// Besides the point or the comma, these set thousands apart.
const SPACERS: [char; 6] = [' ', '\u{a0}', '\u{202f}', '\u{2009}', '\'', '’'];

/// Which mark stands before a fraction: as set, or as far as the input has shown.
#[derive(Default)]
pub struct Marks {
    pub set: Option<char>,
    /// The input is of a kind that uses the comma, or has used it.
    pub may_be_comma: bool,
    /// A number such as `1.234` has been read as a fraction.
    has_trusted_point: bool,
}

impl Marks {
    pub fn new(set: Option<char>) -> Self {
        Self { set, ..Self::default() }
    }

    /// The number as a program would write it, or `None` if the text is no number.
    pub fn plain(&mut self, text: &str) -> Result<Option<String>> {
        let unsigned = text.strip_prefix(['-', '−']);
        let sign = if unsigned.is_some() { "-" } else { "" };
        let unsigned = unsigned.or(text.strip_prefix('+')).unwrap_or(text);
        let (digits, exponent) =
            unsigned.split_at(unsigned.find(['e', 'E']).unwrap_or(unsigned.len()));
        if !exponent.is_empty() && exponent[1..].parse::<i16>().is_err() {
            return Ok(None);
        }
        let spelled = |mark| with_mark(digits, mark).map(|it| format!("{sign}{it}{exponent}"));
        if let Some(mark) = self.set {
            return Ok(spelled(mark));
        }
        let (with_point, with_comma) = (spelled('.'), spelled(','));
        match (&with_point, &with_comma) {
            (Some(a), Some(b)) if a != b && (digits.contains(',') || self.may_be_comma) => {
                Err(ambiguous(format_args!("{} is {a} or {b}", Name::from(text))))
            }
            (Some(a), Some(b)) => {
                self.has_trusted_point |= a != b;
                Ok(with_point)
            }
            (None, Some(_)) if self.has_trusted_point => Err(ambiguous(format_args!(
                "{} has a decimal comma, so an earlier point may have meant thousands",
                Name::from(text)
            ))),
            (None, Some(_)) => {
                self.may_be_comma = true;
                Ok(with_comma)
            }
            _ => Ok(with_point),
        }
    }
}

fn ambiguous(cause: impl std::fmt::Display) -> Error {
    Error::config(format_args!(r#"{cause}; set decimal_mark (--decimal-mark) to "." or ",""#))
}

/// The digits with a point and without spacers, if they are a number with this mark.
fn with_mark(digits: &str, mark: char) -> Option<String> {
    let (whole, fraction) = digits.split_once(mark).unwrap_or((digits, ""));
    let is_spacer = |it| it == '.' || it == ',' || SPACERS.contains(&it);
    let groups = Vec::from_iter(whole.split(is_spacer));
    // India groups all but the last three digits in twos.
    let is_grouped = match &groups[..] {
        [first, middle @ .., last] => {
            (1..=3).contains(&first.len())
                && !first.starts_with('0')
                && middle.iter().all(|it| (2..=3).contains(&it.len()))
                && last.len() == 3
        }
        _ => whole.len() + fraction.len() > 0,
    };
    let are_digits =
        groups.iter().chain([&fraction]).all(|it| it.bytes().all(|b| b.is_ascii_digit()));
    let point = if fraction.is_empty() { "" } else { "." };
    let zero = if whole.is_empty() { "0" } else { "" };
    (is_grouped && are_digits).then(|| format!("{zero}{}{point}{fraction}", groups.concat()))
}

/// Reads the form that [`Marks::plain`] gives, which is also JSON's.
pub fn decimal(plain: &str) -> Result<Decimal> {
    let exact = match plain.split_once(['e', 'E']) {
        None => read::decimal(plain).ok(),
        Some((digits, _)) => read::decimal(digits).ok().and(Decimal::from_scientific(plain).ok()),
    };
    exact.ok_or_else(|| {
        let found = Name::from(plain);
        Error::invalid(format_args!("{found} has over 28 digits; give the column the type float"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_has_one_meaning_is_read_and_the_rest_needs_the_setting() {
        let clear = [
            ("10.0", "10.0"),
            ("1.234", "1.234"),
            ("0,125", "0.125"),
            ("12,5", "12.5"),
            ("1234,567", "1234.567"),
            ("1,234.5", "1234.5"),
            ("1.234,5", "1234.5"),
            ("1,234,567", "1234567"),
            ("12,34,567", "1234567"),
            ("−1\u{a0}234", "-1234"),
            ("+1'234.50", "1234.50"),
            (".5", "0.5"),
            ("1,5E+3", "1.5E+3"),
        ];
        for (text, plain) in clear {
            assert_eq!(Marks::default().plain(text), Ok(Some(plain.into())), "{text}");
        }
        for text in ["", "-", ".", "1,2,3", "1.2.3", "$5", "5%", "1e", "NaN", "1 2", "--1", "1_0"] {
            assert_eq!(Marks::default().plain(text), Ok(None), "{text}");
        }
        assert!(Marks::default().plain("1,234").unwrap_err().to_string().contains("1234 or 1.234"));
        assert_eq!(Marks::new(Some('.')).plain("1,234"), Ok(Some("1234".into())));
        assert_eq!(Marks::new(Some(',')).plain("1,234"), Ok(Some("1.234".into())));
        assert_eq!(Marks::new(Some('.')).plain("12,5"), Ok(None));
        for [first, second] in [["12,5", "1.234"], ["1.234", "12,5"]] {
            let mut marks = Marks::default();
            assert!(marks.plain(first).is_ok() && marks.plain(second).is_err());
        }
    }
}
