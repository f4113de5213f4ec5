//! The migration that `coalescer sql` prints.

use coalescer_model::{Error, Result, sink::outbox::Script};

use super::{
    counter::Counter,
    database::Database,
    flavor::{
        Flavor::{self, *},
        joined,
    },
    review::{FORMAT, Installed, installed},
    triggers::Trigger,
};

fn tables(flavor: Flavor) -> Vec<String> {
    let (id, text, end) = match flavor {
        // Giving space back would lock the application's inserts out.
        Postgres => (
            "bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
            "text",
            " WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, vacuum_truncate = off)",
        ),
        Mysql => (
            "bigint AUTO_INCREMENT PRIMARY KEY",
            "longtext",
            " ENGINE = InnoDB COLLATE = utf8mb4_bin",
        ),
        Sqlite => ("INTEGER PRIMARY KEY AUTOINCREMENT", "TEXT", ""),
    };
    let row = format!(
        "id {id},\n  body {text} NOT NULL,\n  created_ms bigint NOT NULL DEFAULT ({})",
        flavor.now()
    );
    let state = "name varchar(20) PRIMARY KEY, value bigint NOT NULL, until_ms bigint NOT NULL";
    let (insert, unless) = match flavor {
        Mysql => ("INSERT IGNORE", ""),
        Postgres | Sqlite => ("INSERT", " ON CONFLICT DO NOTHING"),
    };
    vec![
        format!("CREATE TABLE IF NOT EXISTS coalescer_outbox (\n  {row}\n){end}"),
        format!(
            "CREATE TABLE IF NOT EXISTS coalescer_outbox_letters (\n  {row},\n  field {text},\n  reason {text} NOT NULL\n){end}"
        ),
        format!("CREATE TABLE IF NOT EXISTS coalescer_outbox_state (\n  {state}\n){end}"),
        format!(
            "{insert} INTO coalescer_outbox_state VALUES\n  \
             ('format', {FORMAT}, 0), ('drainer', 0, 0), ('recount', 0, 0), ('writing', 0, 0){unless}"
        ),
    ]
}

/// A dump such as Rails's `schema.rb` makes the tables without these.
fn identities(flavor: Flavor) -> Vec<String> {
    let mend = |table| {
        let alter = format!("ALTER TABLE {table} ALTER id ADD GENERATED ALWAYS AS IDENTITY");
        let is_lost = format!("pg_get_serial_sequence('{table}', 'id') IS NULL");
        format!("DO $$ BEGIN\n  IF {is_lost} THEN\n    {alter};\n  END IF;\nEND $$")
    };
    let tables = ["coalescer_outbox", "coalescer_outbox_letters"].into_iter();
    tables.filter(|_| flavor == Postgres).map(mend).collect()
}

/// PostgreSQL's quotes for a function's text.
fn enclosed(text: &str) -> String {
    let mut mark = String::from("$coalescer$");
    while text.contains(&mark) {
        mark.insert(1, '_');
    }
    format!("{mark}{text}{mark}")
}

fn create(flavor: Flavor, trigger: &Trigger<'_>) -> Vec<String> {
    let (Trigger { name, table, event, steps }, version) = (trigger, trigger.version());
    let each = if event.ends_with("TRUNCATE") { "STATEMENT" } else { "ROW" };
    let head = format!("CREATE TRIGGER {name} {event} ON {} FOR EACH {each}", table.sql);
    let (when, steps) =
        steps.split_at(usize::from(steps.first().is_some_and(|it| it.starts_with("WHEN"))));
    let (when, steps) =
        (String::from_iter(when.iter().map(|it| format!("\n{it}"))), steps.join("\n  "));
    if flavor != Postgres {
        // Clients drop comments.
        let idle = if flavor == Mysql { "DO" } else { "SELECT" };
        let create = format!("{head}{when}\nBEGIN\n  {idle} '{version}';\n  {steps}\nEND");
        return vec![format!("DROP TRIGGER IF EXISTS {name}"), create];
    }
    let body = format!(
        "\n#variable_conflict use_column\nBEGIN -- {version}\n  {steps}\n  RETURN NEW;\nEND "
    );
    // In one statement, so that no row passes between the two.
    let replace = format!(
        " BEGIN\n  DROP TRIGGER IF EXISTS {name} ON {};\n  {head} EXECUTE FUNCTION {name}();\nEND ",
        table.sql
    );
    vec![
        format!(
            "CREATE OR REPLACE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql\nSET search_path FROM CURRENT AS {}",
            enclosed(&body)
        ),
        format!("DO {}", enclosed(&replace)),
    ]
}

pub async fn write(db: &dyn Database, is_direct: bool) -> Result<Script> {
    let (flavor, counters) = (db.flavor(), Counter::all(db).await?);
    // A trigger with a wrong condition would fail the application's own statements.
    for counter in &counters {
        let tried = db.look(format!("SELECT 1 {} LIMIT 0", counter.counted_rows())).await;
        tried.map_err(|error| {
            Error::config(error).context(format_args!("the rows of {}", counter.source.sql))
        })?;
    }
    let triggers = Vec::from_iter(counters.iter().flat_map(|it| it.triggers(is_direct)));
    let mut old = installed(db, &counters).await?;
    old.retain(|old| !triggers.iter().any(|it| old.is(it)));
    let drop = |Installed { name, table_sql, .. }: &Installed| match flavor {
        Postgres => format!("DROP TRIGGER IF EXISTS {} ON {table_sql}", flavor.name(name)),
        Mysql | Sqlite => format!("DROP TRIGGER IF EXISTS {}", flavor.name(name)),
    };
    let changes = Vec::from_iter(
        old.iter().map(drop).chain(triggers.iter().flat_map(|it| create(flavor, it))),
    );
    let locked = triggers.iter().map(|it| &it.table.sql).chain(old.iter().map(|it| &it.table_sql));
    let locked =
        joined(std::collections::BTreeSet::from_iter(locked.map(|it| format!("{it} WRITE"))), ", ");
    // No row may pass while a trigger is being replaced.
    let (before, after) = match flavor {
        Mysql if !changes.is_empty() => (
            vec!["SET NAMES utf8mb4".into(), format!("LOCK TABLES {locked}")],
            vec!["UNLOCK TABLES".into()],
        ),
        Sqlite => (vec!["SAVEPOINT coalescer".into()], vec!["RELEASE coalescer".into()]),
        Postgres | Mysql => Default::default(),
    };
    let statements = [tables(flavor), identities(flavor), before, changes, after].concat();
    let spell = |it: &String| match flavor {
        Mysql if it.starts_with("CREATE TRIGGER") => format!("DELIMITER //\n{it}//\nDELIMITER ;\n"),
        _ => format!("{it};\n"),
    };
    Ok(Script { text: joined(statements.iter().map(spell), "\n"), statements })
}
