//! Looks at the first lines of JSON, so that a file of the wrong kind gets one error, not one a line.

use std::collections::BTreeSet;

use coalescer_model::{Error, Result};

use super::{
    access_log::Request,
    columns::{is_binary, missing_columns},
};
use crate::rules::{Column, Event};

/// What has not shown in this many lines is taken to be absent.
const LINES: usize = 1000;
const MOST_NAMES: usize = 100;

#[derive(Default)]
pub struct Survey {
    lines: usize,
    pub has_object: bool,
    first_line: Option<String>,
    /// The places of the columns that an event has had.
    seen: BTreeSet<usize>,
    names: BTreeSet<String>,
}

impl Survey {
    pub fn see(&mut self, line: &[u8], columns: &[Column]) {
        let line = line.trim_ascii();
        self.lines += usize::from(!line.is_empty());
        self.has_object |= line.starts_with(b"{");
        if self.first_line.is_none() && !line.is_empty() {
            self.first_line = Some(String::from_utf8_lossy(&line[..line.len().min(8192)]).into());
        }
        let text = str::from_utf8(line).ok().filter(|_| !columns.is_empty());
        if let Some(event) = text.and_then(|text| Event::read(text).ok()) {
            let has = |&place: &usize| event.find(&columns[place].name).is_some();
            self.seen.extend((0..columns.len()).filter(has));
            self.names.extend(event.names().take(MOST_NAMES.saturating_sub(self.names.len())));
        }
    }

    /// `None` until it can tell.
    pub fn verdict(&self, columns: &[Column], has_ended: bool) -> Option<Result<()>> {
        let unseen = columns.iter().enumerate().filter(|(place, _)| !self.seen.contains(place));
        let mut missing = unseen.map(|(_, it)| it).filter(|it| it.is_needed).peekable();
        match &self.first_line {
            _ if self.has_object && missing.peek().is_none() => Some(Ok(())),
            _ if self.lines < LINES && !has_ended => None,
            _ if !self.names.is_empty() => {
                Some(Err(missing_columns(missing, &Vec::from_iter(self.names.iter().cloned()))))
            }
            Some(first) if self.lines > 1 && !self.has_object => Some(Err(wrong_format(first))),
            _ => Some(Ok(())),
        }
    }
}

fn wrong_format(first: &str) -> Error {
    let (looks, rules) = if is_binary(first) {
        (", and looks compressed or binary", "")
    } else if Request::parse(first).is_some() {
        (", and looks like a web server's log", ", or a rule such as --key uri --count hits")
    } else if first.contains([',', ';', '\t']) && !first.contains(['[', '{']) {
        (", and looks like CSV", ", or a rule such as --key COLUMN --count FIELD")
    } else {
        ("", "")
    };
    let expected =
        r#"expected JSON objects such as {"key":"k","incr":{"n":1}}, one to a line or in an array"#;
    Error::invalid(format_args!("the file holds no updates{looks}; {expected}{rules}"))
}
