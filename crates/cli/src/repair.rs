//! `coalescer journal`.

use coalescer_engine::repair;
use coalescer_model::{Config, Error, ErrorKind, Result};

use crate::{
    args::Journal,
    output::{Success, print},
};

pub fn run(config: &Config, command: Journal) -> Result<Success> {
    if !config.client.servers.is_empty() {
        return Err(Error::new(
            ErrorKind::Config,
            "journal works on a stopped instance's directory: give --data, not --server",
        ));
    }
    let report = match command {
        Journal::Verify => repair::verify(&config.data)?,
        Journal::Salvage => repair::salvage(&config.data)?,
    };
    for gap in &report.gaps {
        print(format_args!("gap: {gap}"))?;
    }
    let verdict = match command {
        _ if report.gaps.is_empty() => "sound",
        Journal::Verify => "damaged",
        Journal::Salvage => {
            "salvaged; what the gaps held is lost, and the old segments are kept as *.damaged"
        }
    };
    let repair::Report { bytes, pending_records, dead_letters, torn_bytes, .. } = report;
    if torn_bytes > 0 {
        print(format_args!(
            "the last {torn_bytes} bytes are an unfinished write, which the next start cuts"
        ))?;
    }
    print(format_args!(
        "{bytes} bytes, {pending_records} pending records, {dead_letters} dead letters: {verdict}"
    ))?;
    Ok(report.gaps.is_empty() || matches!(command, Journal::Salvage))
}
