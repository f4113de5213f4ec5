//! Standard output and standard error, where users' text must not drive the terminal.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
};

use coalescer_model::{Error, ErrorKind, Result, text::printable};
use tracing_subscriber::EnvFilter;

/// Whether all went well. If not, the command has said why.
pub type Success = bool;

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

/// Escapes each line of the log, whoever has put a key into it.
struct LogLine {
    has_colours: bool,
}

impl LogLine {
    fn escape(&self, text: &str) -> String {
        let mut line = printable(text.strip_suffix('\n').unwrap_or(text)).into_owned();
        if self.has_colours {
            // Only the logger's own styles come back: plain, bold, dim, italic and five colours.
            for style in [0, 1, 2, 3, 31, 32, 33, 34, 35] {
                line = line.replace(&format!("\\u001b[{style}m"), &format!("\x1b[{style}m"));
            }
        }
        line + "\n"
    }
}

impl Write for LogLine {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let line = self.escape(&String::from_utf8_lossy(bytes));
        io::stderr().write_all(line.as_bytes()).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn start_logging(is_service: bool, is_json: bool) {
    // A command that fills the buffer as fast as it can needs no warning of that.
    let default =
        if is_service { "coalescer=info" } else { "coalescer=warn,coalescer::diagnosis=error" };
    let has_colours = !is_json && io::stderr().is_terminal();
    let filter = EnvFilter::try_from_env("COALESCER_LOG").unwrap_or_else(|_| default.into());
    let logger = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(move || LogLine { has_colours });
    if is_json { logger.json().init() } else { logger.with_ansi(has_colours).init() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_of_the_log_keeps_only_its_end_and_its_own_colours() {
        let escape = |has_colours| LogLine { has_colours }.escape("\x1b[31ma\u{202e}\n\x1b[2J\n");
        assert_eq!(escape(true), "\x1b[31ma\\u202e\\u000a\\u001b[2J\n");
        assert_eq!(escape(false), "\\u001b[31ma\\u202e\\u000a\\u001b[2J\n");
    }
}
