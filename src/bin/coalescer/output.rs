//! Standard output and standard error, where users' text must not drive the terminal.

use std::{
    borrow::Cow,
    fmt::Display,
    io::{self, IsTerminal, Write},
};

use coalescer::{Error, ErrorKind, Result};
use tracing_subscriber::EnvFilter;

/// Escapes control characters the way JSON does, so a JSON line keeps its meaning.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(char::is_control) {
        return text.into();
    }
    let escape =
        |c: char| if c.is_control() { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    text.chars().map(escape).collect::<String>().into()
}

/// Prints a line on standard error.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(&line.to_string()));
}

/// Prints a line on standard output. `false` says that the reader has gone, as `head` does.
pub fn print(line: impl Display) -> Result<bool> {
    match writeln!(io::stdout(), "{}", printable(&line.to_string())) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => {
            Err(Error::new(ErrorKind::Unavailable, format_args!("standard output: {error}")))
        }
    }
}

pub fn start_logging(is_service: bool, is_json: bool) {
    let default = if is_service { "coalescer=info" } else { "coalescer=warn" };
    let filter = EnvFilter::try_from_env("COALESCER_LOG").unwrap_or_else(|_| default.into());
    let logger = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr);
    if is_json { logger.json().init() } else { logger.with_ansi(io::stderr().is_terminal()).init() }
}
