//! What `coalescer check` can tell of the file, without creating it or any table in it.

use std::{fmt::Display, path::Path};

use coalescer_model::sink::{
    Finding,
    Severity::{Failure, Fine, Risk},
};
use coalescer_support::scratch;
use rusqlite::{Connection, ErrorCode, MAIN_DB, OpenFlags};

use super::{
    database::{Database, learn, namesakes},
    file, mapped,
};
use crate::shared::{self, Mapped};

/// This blocks.
pub fn findings(store: &Database) -> Vec<Finding> {
    let path = std::path::absolute(&store.path).unwrap_or_else(|_| store.path.clone());
    let failure = |what: &dyn Display, remedy| {
        vec![Finding::new(Failure, "store", format_args!("{}: {what}; {remedy}", path.display()))]
    };
    // SQLite keeps its log beside the file. A start creates the data directory, but no other.
    let directory = path.parent().unwrap_or(&path);
    let directory =
        if store.is_embedded { scratch::nearest_existing(directory) } else { directory };
    if let Err(error) = scratch::file_in(directory) {
        return failure(&error, "its directory must exist, and this user must be able to write it");
    }
    if !path.exists() {
        let message = format_args!("{} is created at the first start", store.name);
        let missing = |table: &Mapped| {
            let what = "its file does not exist; give sink the file that has this table";
            Finding::new(Failure, format_args!("tables.{}", table.name), what)
        };
        let store_finding = Finding::new(Fine, "store", message);
        return std::iter::once(store_finding).chain(store.mappings.iter().map(missing)).collect();
    }
    existing(store, &path).unwrap_or_else(|error| match error.sqlite_error_code() {
        Some(ErrorCode::NotADatabase) => failure(&error, "name a SQLite file, or a new one"),
        Some(ErrorCode::DatabaseBusy) => failure(&error, "end the other program's transaction"),
        Some(ErrorCode::DatabaseCorrupt) => failure(&error, "restore it from a backup"),
        _ => failure(&error, "it must be a file that this user may read and write"),
    })
}

fn existing(store: &Database, path: &Path) -> rusqlite::Result<Vec<Finding>> {
    let db = file::connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    // A read-only connection that reads leaves the log's files behind, in this user's name.
    if db.is_readonly(MAIN_DB)? {
        let message = format_args!("{} is read-only; let this user write it", path.display());
        return Ok(vec![Finding::new(Failure, "rights", message)]);
    }
    let mode_risk = file::journal_mode_risk(&db, path)?;
    let message = format_args!("{} opens, with SQLite {}", store.name, rusqlite::version());
    let mut findings = vec![Finding::new(Fine, "store", message)];
    if db.table_exists(None, "coalescer_format")?
        && let Err(error) = shared::check_format(file::format(&db)?)
    {
        let message = format_args!("{error}; use the release that made them");
        findings.push(Finding::new(Failure, "format", message));
    }
    findings.push(rights(&db)?);
    findings.extend(mode_risk.map(|risk| Finding::new(Risk, "journal_mode", risk)));
    findings.extend(store.mappings.iter().map(|it| table(&db, it)));
    findings.extend(namesakes(&db, &store.mappings));
    Ok(findings)
}

fn rights(db: &Connection) -> rusqlite::Result<Finding> {
    match db.execute_batch("BEGIN IMMEDIATE; ROLLBACK") {
        Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) => {
            let risk = "a writer has held the file for a second, and flushes wait for it; \
                        keep other programs' transactions short";
            Ok(Finding::new(Risk, "rights", risk))
        }
        locked => locked.map(|()| Finding::new(Fine, "rights", "the file can be written")),
    }
}

fn table(db: &Connection, table: &Mapped) -> Finding {
    let subject = format!("tables.{}", table.name);
    let schema = match learn(db, table) {
        Ok(schema) => schema,
        Err(error) => {
            let error = error.to_string();
            let message = error.strip_prefix(&format!("{subject}: ")).unwrap_or(&error);
            return Finding::new(Failure, subject, message);
        }
    };
    if let Err(error) = mapped::check(db, &schema).and_then(|()| mapped::check_writes(db, &schema))
    {
        let remedy = "mend the trigger, foreign key or collation that this names";
        return Finding::new(Failure, subject, format_args!("{error}; {remedy}"));
    }
    shared::review(table, &schema)
}
