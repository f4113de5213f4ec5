//! Users' text and lengths of time, as people are to read them.

use std::{borrow::Cow, time::Duration};

/// A key or a store's message is cut to this many bytes, so that a verdict stays a few lines.
const LONGEST: usize = 300;

/// Whether it drives a terminal, turns the text around it, or cannot be seen.
fn misleads(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{feff}')
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}')
}

/// Escapes control and bidi characters the way JSON does, so a JSON line keeps its meaning.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(misleads) {
        return text.into();
    }
    let escape = |c: char| if misleads(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    text.chars().map(escape).collect::<String>().into()
}

pub fn excerpt(text: &str) -> String {
    let end = text.floor_char_boundary(LONGEST);
    format!("{}{}", printable(&text[..end]), if end < text.len() { "…" } else { "" })
}

/// Such as `0.25 s`, `28 s` or `3 min`.
pub fn span(time: Duration) -> String {
    match time.as_secs() {
        0..2 => format!("{:.2} s", time.as_secs_f64()),
        seconds @ 2..120 => format!("{seconds} s"),
        seconds @ 120..7200 => format!("{} min", seconds / 60),
        seconds @ 7200..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

/// Such as `1 record` or `2 records`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
