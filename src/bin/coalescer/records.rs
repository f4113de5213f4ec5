//! `coalescer get`, `dump` and `flush`.

use std::ops::ControlFlow;

use coalescer::{Config, Error, ErrorKind, Key, RecordId, Result, sink::SqliteSink};

use crate::{
    Success,
    output::{note, print},
    target,
};

pub async fn get(config: Config, table: &str, key: &str) -> Result<Success> {
    let coalescer = target::open_existing(config).await?;
    // A shell cannot say whether 42 is text, so the text is tried first, and then what it spells.
    let mut outcome = Ok(false);
    for key in [Some(Key::from(key)), Key::from_json(key).ok()].into_iter().flatten() {
        let id = RecordId::new(table, key);
        outcome = match coalescer.get(&id).await {
            Ok(Some(record)) => return print(record.to_json(&id)).map(|_| true),
            absent => absent.map(|_| false),
        };
    }
    outcome
}

pub async fn flush(config: Config) -> Result<Success> {
    let timeout = config.timeout;
    let coalescer = target::open_existing(config).await?;
    let drained = target::drain(&coalescer, timeout, |_| ()).await;
    let has_no_letters = target::report_letters(&coalescer);
    drained.map(|()| has_no_letters)
}

pub async fn dump(config: Config) -> Result<Success> {
    let store = match config.sink.as_ref().map(|url| url.expose().strip_prefix("sqlite://")) {
        None => SqliteSink::embedded(&config),
        Some(Some(path)) => SqliteSink::new(path, &config)?,
        Some(None) => return Err(Error::new(ErrorKind::Config, "dump reads SQLite stores only")),
    };
    let is_whole = match flush(config).await {
        Err(error) if error.kind() == ErrorKind::Locked => {
            note("coalescer: the data directory is in use, so pending updates are left out");
            true
        }
        flushed => flushed?,
    };
    let mut printed = Ok(true);
    store.dump(|id, record| {
        printed = print(record.to_json(&id));
        if printed == Ok(true) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    printed.map(|_| is_whole)
}
