//! What a start and `coalescer check` say of the server and of the sink's own tables.

use coalescer_model::sink::{Finding, Severity};

pub fn version(version: String, is_recent: bool, oldest: &str) -> Finding {
    match is_recent {
        true => Finding::new(Severity::Fine, "version", version),
        false => {
            let message = format_args!("{version} is too old; upgrade to {oldest} or later");
            Finding::new(Severity::Failure, "version", message)
        }
    }
}

const OWN: &str = "coalescer's tables";

/// A fault of one of the sink's own tables. Beside mapped tables, documents may not be in use.
pub fn own(table: &str, stops_flushes: bool, has_mapped_tables: bool, message: String) -> Finding {
    let is_needed = table != "coalescer_records" || !has_mapped_tables;
    let severity = if stops_flushes && is_needed { Severity::Failure } else { Severity::Risk };
    Finding::new(severity, OWN, message)
}

/// The sink's own tables are not there yet.
pub fn absent(may_create: bool, remedy: String) -> Finding {
    match may_create {
        true => Finding::new(Severity::Fine, OWN, "the first start will create them"),
        false => Finding::new(Severity::Failure, OWN, remedy),
    }
}

pub fn or_fine(mut findings: Vec<Finding>) -> Vec<Finding> {
    if findings.is_empty() {
        findings.push(Finding::new(Severity::Fine, OWN, "they are there, with the rights needed"));
    }
    findings
}
