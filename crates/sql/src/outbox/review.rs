//! Whether the store has the tables and the triggers that the settings need.

use coalescer_model::{
    Error, ErrorKind, Result,
    sink::{Finding, Severity},
};

use super::{
    counter::Counter,
    database::{Cells, Database},
    flavor::{Flavor::*, joined},
    triggers::Trigger,
};

/// The version of the outbox's tables.
pub const FORMAT: i64 = 1;
const MIGRATE: &str = "run what `coalescer sql` prints";

pub struct Installed {
    pub name: String,
    table: String,
    pub table_sql: String,
    text: String,
    is_enabled: bool,
}

impl Installed {
    pub fn is(&self, trigger: &Trigger<'_>) -> bool {
        self.name == trigger.name && self.table.eq_ignore_ascii_case(trigger.table.own_name())
    }
}

/// The triggers that `coalescer sql` has made, for these settings or earlier ones.
pub async fn installed(db: &dyn Database, counters: &[Counter]) -> Result<Vec<Installed>> {
    let flavor = db.flavor();
    let tables = counters.iter().flat_map(|it| [&it.source.sql, &it.target.sql]);
    let tables = String::from_iter(tables.map(|it| format!("to_regclass({}), ", flavor.text(it))));
    let sql = match flavor {
        // A partition has its own copy of each, which can be disabled alone.
        Postgres => format!(
            "SELECT tgname, relname, prosrc, (SELECT bool_and(tgenabled IN ('O', 'A')) FROM pg_trigger AS copy
                 WHERE copy.tgfoid = t.tgfoid)::int, tgrelid::regclass
             FROM pg_trigger AS t JOIN pg_class ON pg_class.oid = tgrelid JOIN pg_proc ON pg_proc.oid = tgfoid
             WHERE NOT relispartition AND (pg_table_is_visible(tgrelid) OR tgrelid IN ({tables}0))
             AND tgname LIKE 'coalescer%'"
        ),
        Mysql => "SELECT trigger_name, event_object_table, action_statement, 1
                  FROM information_schema.triggers WHERE trigger_schema = database()".into(),
        Sqlite => "SELECT name, tbl_name, sql, 1 FROM sqlite_master WHERE type = 'trigger'".into(),
    };
    let is_ours = |it: &Cells| {
        let hash = it.text(0).strip_prefix("coalescer_").and_then(|rest| rest.split_once('_'));
        hash.is_some_and(|(hash, _)| hash.len() == 16 && u64::from_str_radix(hash, 16).is_ok())
    };
    let installed = |mut it: Cells| Installed {
        name: it.text(0).into(),
        table: it.text(1).into(),
        table_sql: it.take(4).unwrap_or_else(|| flavor.name(it.text(1))),
        text: it.text(2).into(),
        is_enabled: it.text(3) == "1",
    };
    Ok(db.look(sql).await?.into_iter().filter(is_ours).map(installed).collect())
}

async fn tables(db: &dyn Database) -> Result<Finding> {
    let names = "('coalescer_outbox'), ('coalescer_outbox_letters'), ('coalescer_outbox_state')";
    let sql = match db.flavor() {
        Postgres => format!(
            "SELECT name, (SELECT bool_and(has_table_privilege(to_regclass(name), it))
                 FROM unnest('{{SELECT, INSERT, UPDATE, DELETE}}'::text[]) AS it)::int, quote_ident(current_user)
             FROM (VALUES {names}) AS own (name) WHERE to_regclass(name) IS NOT NULL"
        ),
        Mysql => format!(
            "SELECT table_name, 1 FROM information_schema.tables WHERE table_schema = database() AND table_name IN ({names})"
        ),
        Sqlite => format!("SELECT name, 1 FROM sqlite_master WHERE name IN ({names})"),
    };
    let (found, failure) =
        (db.look(sql).await?, |why: String| Finding::new(Severity::Failure, "outbox", why));
    if found.len() < 3 {
        return Ok(failure(format!("its tables do not exist; {MIGRATE}")));
    }
    if let Some(table) = found.iter().find(|it| it.text(1) != "1") {
        let (tables, role) = (joined(found.iter().map(|it| it.text(0)), ", "), table.text(2));
        return Ok(failure(format!(
            "permission denied; run: GRANT SELECT, INSERT, UPDATE, DELETE ON {tables} TO {role}"
        )));
    }
    let state = db
        .look("SELECT value FROM coalescer_outbox_state ORDER BY name <> 'format'".into())
        .await?;
    Ok(match &state[..] {
        [format, _, _, _, ..] if format.number::<i64>(0)? == FORMAT => {
            Finding::new(Severity::Fine, "outbox", "its tables are there")
        }
        [format, _, _, _, ..] => failure(format!(
            "its tables have format version {}, and this release reads version {FORMAT}",
            format.text(0)
        )),
        _ => failure(format!("coalescer_outbox_state has lost rows; {MIGRATE}")),
    })
}

async fn triggers(db: &dyn Database) -> Result<Vec<Finding>> {
    let counters = Counter::all(db).await?;
    let (mut left, mut findings) = (installed(db, &counters).await?, Vec::new());
    for counter in &counters {
        let mut faults = Vec::new();
        for trigger in counter.triggers(false) {
            let fault = match left.extract_if(.., |it| it.is(&trigger)).next() {
                None => "missing",
                Some(it) if !it.is_enabled => "disabled",
                Some(it) if !it.text.contains(&trigger.version()) => "outdated",
                Some(_) => continue,
            };
            faults
                .push(format!("the trigger {} on {} is {fault}", trigger.name, trigger.table.sql));
        }
        let (from, to) = (&counter.source.sql, &counter.target.sql);
        let hidden = if db.flavor() == Mysql {
            ", unless this account cannot see it for lack of GRANT TRIGGER"
        } else {
            ""
        };
        findings.push(match faults.first() {
            Some(fault) => {
                let message =
                    format_args!("{fault}{hidden}; {MIGRATE}, and then `coalescer recount`");
                Finding::new(Severity::Failure, "counters", message)
            }
            None => Finding::new(
                Severity::Fine,
                "counters",
                format_args!("the triggers from {from} to {to} are in place"),
            ),
        });
    }
    findings.extend(left.first().map(|it| {
        let message =
            format_args!("no counter needs the trigger {} on {}; {MIGRATE}", it.name, it.table_sql);
        Finding::new(Severity::Risk, "counters", message)
    }));
    Ok(findings)
}

/// An error is something that could not be judged.
pub async fn findings(db: &dyn Database) -> Vec<Result<Finding>> {
    if !db.mappings().has_outbox {
        return Vec::new();
    }
    let tables = tables(db).await;
    let triggers = match &tables {
        Ok(Finding { severity: Severity::Fine, .. }) => triggers(db).await,
        _ => return vec![tables],
    };
    let wrong = |error: Error| match error.kind() {
        ErrorKind::Config => Ok(Finding::new(Severity::Failure, "counters", error)),
        _ => Err(error),
    };
    let triggers =
        triggers.map_or_else(|error| vec![wrong(error)], |all| all.into_iter().map(Ok).collect());
    [vec![tables], triggers].concat()
}
