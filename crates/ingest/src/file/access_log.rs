//! The common and the combined log format of nginx and Apache. Columns have nginx's names.

use std::borrow::Cow;

use coalescer_model::{Error, Result};

use super::columns::missing_columns;
use crate::rules::{Cell, Column, folded};

/// In the order of a [`Request`]'s values.
const NAMES: [&str; 15] = [
    "host",
    "remote_addr",
    "remote_user",
    "time_local",
    "request",
    "request_method",
    "request_uri",
    "uri",
    "args",
    "server_protocol",
    "status",
    "body_bytes_sent",
    "http_referer",
    "http_user_agent",
    "http_x_forwarded_for",
];
/// What the servers write where there is no value. It stands for what a line lacks, too.
const NONE: &str = "-";

/// For each of the rules' columns, its place among the names.
pub struct Places(Vec<Option<usize>>);

impl Places {
    pub fn new(columns: &[Column]) -> Result<Self> {
        let place = |column: &Column| NAMES.iter().position(|&name| name == folded(&column.name));
        let mut missing =
            columns.iter().filter(|it| it.is_needed && place(it).is_none()).peekable();
        match missing.peek() {
            Some(_) => Err(missing_columns(missing, &NAMES.map(String::from))),
            None => Ok(Self(columns.iter().map(place).collect())),
        }
    }
}

/// One line's values, still with their escapes.
pub struct Request<'a>([&'a str; NAMES.len()]);

impl<'a> Request<'a> {
    pub fn read(line: &'a str) -> Result<Self> {
        let why = match line.contains('\r') {
            true => "lines must end in LF or CRLF, not CR",
            false => "the line is not one whole request in the common or combined log format",
        };
        Self::parse(line).ok_or_else(|| Error::invalid(why))
    }

    pub fn parse(line: &'a str) -> Option<Self> {
        let (before, rest) = line.split_once("] \"")?;
        let (client, time) = before.rsplit_once(" [")?;
        // Otherwise a torn line has run into this one.
        let is_one = |it: &(_, _, &str)| !client.contains(" [") && !it.2.contains(" - ");
        let (host, address, user) = who(client.trim_start()).filter(is_one)?;
        let (request, rest) = quoted(rest)?;
        let (status, rest) = rest.split_once(' ')?;
        let (size, mut rest) = rest.split_once(' ').unwrap_or((rest, ""));
        let size = if size == NONE { "0" } else { size };
        let is_number = |text: &str| !text.is_empty() && text.bytes().all(|it| it.is_ascii_digit());
        if status.len() != 3 || !is_number(status) || !is_number(size) {
            return None;
        }
        let mut headers = [NONE; 3];
        for header in &mut headers {
            let Some(inner) = rest.strip_prefix('"') else { break };
            (*header, rest) = quoted(inner)?;
        }
        if rest.contains("] \"") && has_time(rest) {
            return None;
        }
        let (method, target, protocol) = parts(request).unwrap_or((NONE, NONE, NONE));
        let (path, args) = target.split_once('?').unwrap_or((target, NONE));
        let [referer, agent, forwarded] = headers;
        Some(Self([
            host, address, user, time, request, method, target, path, args, protocol, status, size,
            referer, agent, forwarded,
        ]))
    }

    #[inline]
    pub fn cell(&self, places: &Places, column: usize) -> Option<Cell<'a>> {
        let text = self.0[places.0[column]?];
        Some(Cell::Text(if text.is_empty() { NONE.into() } else { unescaped(text) }))
    }
}

/// Whether the text has something like `[31/Jan/`.
fn has_time(text: &str) -> bool {
    let is_date = |it: &str| matches!(it.as_bytes(), [_, _, b'/', _, _, _, b'/', ..]);
    text.split('[').skip(1).any(is_date)
}

/// The virtual host, the address and the user, of `[HOST] ADDRESS - USER`.
fn who(text: &str) -> Option<(&str, &str, &str)> {
    match text.split_once(" - ") {
        Some((names, user)) => match names.split_once(' ') {
            // A list of proxies may stand for the address.
            Some((host, address)) if !host.ends_with(',') => {
                let is_address = !address.contains(' ') || address.contains(", ");
                is_address.then_some((host, address, user))
            }
            _ => Some((NONE, names, user)),
        },
        // Apache can put the answer of identd in place of the dash.
        None => {
            let (address, rest) = text.split_once(' ')?;
            Some((NONE, address, rest.split_once(' ')?.1))
        }
    }
}

/// The text up to the closing quote, and what follows the space after that.
fn quoted(text: &str) -> Option<(&str, &str)> {
    let mut is_escaped = false;
    let end = text.bytes().position(|byte| {
        let is_end = byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        is_end
    })?;
    let rest = &text[end + 1..];
    Some((&text[..end], if rest.is_empty() { rest } else { rest.strip_prefix(' ')? }))
}

/// The method, the target and the protocol, unless the client sent something other than HTTP.
fn parts(request: &str) -> Option<(&str, &str, &str)> {
    let (method, rest) = request.split_once(' ')?;
    let (target, protocol) =
        rest.rsplit_once(' ').filter(|it| it.1.starts_with("HTTP/")).unwrap_or((rest, NONE));
    let is_method = method.bytes().all(|it| it.is_ascii_alphabetic() || b"-_".contains(&it));
    is_method.then_some((method, target.trim(), protocol))
}

/// Undoes `\"`, `\\` and `\xHH`. What would not be printable text stays as it is written.
fn unescaped(text: &str) -> Cow<'_, str> {
    if !text.contains('\\') {
        return text.into();
    }
    let digit = |byte: &u8| char::from(*byte).to_digit(16).map(|it| it as u8);
    let (mut bytes, mut rest) = (Vec::new(), text.as_bytes());
    while let [first, others @ ..] = rest {
        let escape = match rest {
            [b'\\', byte @ (b'"' | b'\\'), rest @ ..] => Some((*byte, rest)),
            [b'\\', b'x', high, low, rest @ ..] => {
                digit(high).zip(digit(low)).map(|(high, low)| (high * 16 + low, rest))
            }
            _ => None,
        };
        let (byte, after) = escape.unwrap_or((*first, others));
        bytes.push(byte);
        rest = after;
    }
    let plain = String::from_utf8(bytes).ok().filter(|it| !it.contains(char::is_control));
    plain.map_or(text.into(), Cow::from)
}
