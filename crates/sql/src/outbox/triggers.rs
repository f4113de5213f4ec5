//! A counter's triggers. They keep one sum true for each key: the target's column, plus what the
//! outbox holds, equals the source's rows. A target row that is missing counts as 0.

use super::{
    counter::{Counter, Field, Table},
    flavor::{Flavor::*, joined},
};

pub struct Trigger<'a> {
    pub name: String,
    pub table: &'a Table,
    /// Such as `AFTER INSERT`.
    pub event: &'static str,
    /// Whole statements. In SQLite, a `WHEN` clause may stand before them.
    pub steps: Vec<String>,
}

const OLD: &str = "OLD";
const NEW: &str = "NEW";

fn of(row: &str, columns: &[String]) -> Vec<String> {
    columns.iter().map(|it| format!("{row}.{it}")).collect()
}

fn has_key(columns: &[String], key: &[String]) -> String {
    joined(columns.iter().zip(key).map(|(column, part)| format!("{column} = {part}")), " AND ")
}

fn is_whole(key: &[String]) -> String {
    joined(key.iter().map(|it| format!("{it} IS NOT NULL")), " AND ")
}

fn is_some(key: &[String], amounts: &[String]) -> String {
    let amounts = joined(amounts.iter().map(|it| format!("{it} <> 0")), " OR ");
    format!("{} AND ({amounts})", is_whole(key))
}

impl Trigger<'_> {
    /// It stands in the trigger's text, and tells that from an outdated one.
    pub fn version(&self) -> String {
        let all = format!("{} {} {:?}", self.table.sql, self.event, self.steps);
        format!("version {:016x}", xxhash_rust::xxh3::xxh3_64(all.as_bytes()))
    }
}

impl Counter {
    pub fn triggers(&self, is_direct: bool) -> Vec<Trigger<'_>> {
        let (source, target) = (&self.source, &self.target);
        let count = |row, only: &str| self.count(row, only, is_direct);
        let changed = format!(" AND ({})", self.has_changed());
        let mut all = vec![
            ("added", source, "AFTER INSERT", count(NEW, "")),
            (
                "changed",
                source,
                "AFTER UPDATE",
                [count(OLD, &changed), count(NEW, &changed)].concat(),
            ),
            ("removed", source, "AFTER DELETE", count(OLD, "")),
        ];
        if self.has_guard {
            let event = if self.flavor == Sqlite { "AFTER UPDATE" } else { "BEFORE UPDATE" };
            all.push(("guard", target, event, self.guard()));
        }
        if !is_direct {
            // First, for a row that counts for itself: MySQL fires them in this order.
            all.splice(
                ..0,
                self.of_target().map(|(name, event, steps)| (name, target, event, steps)),
            );
        }
        if !is_direct && self.flavor == Postgres {
            all.push(("emptied", source, "BEFORE TRUNCATE", self.empty_source()));
            all.push(("row_emptied", target, "BEFORE TRUNCATE", self.empty_target()));
        }
        let all = all.into_iter().filter(|(.., steps)| !steps.is_empty());
        all.map(|(end, table, event, steps)| Trigger {
            name: format!("{}_{end}", self.name),
            table,
            event,
            steps,
        })
        .collect()
    }

    fn negated(&self, amounts: Vec<String>) -> Vec<String> {
        // The smallest integer has no opposite in its own type.
        let wide = if self.flavor == Postgres { "::numeric" } else { "" };
        amounts.iter().map(|it| format!("-({it}){wide}")).collect()
    }

    fn insert(&self, condition: &str, key: &[String], amounts: &[String]) -> String {
        self.insert_body(condition, &self.body("incr", key, amounts))
    }

    /// MySQL: the key's last row may have gone by a cascade, and left changes in the outbox.
    fn restart(&self, only: &str) -> String {
        let key = of(NEW, &self.target.key);
        let totals = match self.links.leads_to_target {
            true => vec!["0".into(); self.fields.len()],
            false => self.totals_of(&key),
        };
        self.insert_body(&format!("{only}{}", is_whole(&key)), &self.body("set", &key, &totals))
    }

    fn totals_of(&self, key: &[String]) -> Vec<String> {
        let rows = format!("{} AND {}", self.counted_rows(), has_key(&self.source.key, key));
        self.totals().iter().map(|it| format!("(SELECT {it} {rows})")).collect()
    }

    fn insert_body(&self, condition: &str, body: &str) -> String {
        let insert = "INSERT INTO coalescer_outbox (body)";
        match self.flavor {
            Sqlite => format!("{insert} SELECT {body}\n    WHERE {condition};"),
            // An INSERT from a SELECT would lock MariaDB's whole table for its id.
            Postgres | Mysql => {
                format!("IF {condition} THEN\n    {insert} VALUES ({body});\n  END IF;")
            }
        }
    }

    fn passes(&self, row: &str) -> Option<String> {
        let (condition, columns) = self.filter.as_ref()?;
        let columns = columns.iter().map(|it| format!(", {row}.{it} AS {it}"));
        let (columns, name) =
            (String::from_iter(columns), self.flavor.name(self.source.own_name()));
        Some(format!(
            "EXISTS (SELECT 1 FROM (SELECT 1 AS coalescer{columns}) AS {name} WHERE {condition})"
        ))
    }

    /// Whether an update of a source row has changed anything that counts.
    fn has_changed(&self) -> String {
        let columns = self.source.key.iter().chain(self.fields.iter().flat_map(|it| &it.amount));
        let pairs = columns.map(|it| (format!("OLD.{it}"), format!("NEW.{it}")));
        let pairs = pairs.chain(self.passes(OLD).zip(self.passes(NEW)));
        joined(pairs.map(|(old, new)| self.flavor.differs(&old, &new)), " OR ")
    }

    /// Adds a new source row, or takes an old one off.
    fn count(&self, row: &str, only: &str, is_direct: bool) -> Vec<String> {
        let key = of(row, &self.source.key);
        let amount = |it: &Field| {
            it.amount.as_ref().map_or("1".into(), |it| format!("coalesce({row}.{it}, 0)"))
        };
        let amounts = Vec::from_iter(self.fields.iter().map(amount));
        let amounts = if row == OLD { self.negated(amounts) } else { amounts };
        let condition =
            joined([is_whole(&key)].into_iter().chain(self.passes(row)), " AND ") + only;
        if !is_direct {
            return vec![self.insert(&condition, &key, &amounts)];
        }
        let (Table { sql, key: columns, .. }, flavor) = (&self.target, self.flavor);
        let (is_it, dual) =
            (has_key(columns, &key), if flavor == Mysql { " FROM DUAL" } else { "" });
        let create = (self.creates_rows && row == NEW).then(|| {
            let (columns, key) = (columns.join(", "), key.join(", "));
            format!(
                "INSERT INTO {sql} ({columns}) SELECT {key}{dual}\n    \
                 WHERE {condition} AND NOT EXISTS (SELECT 1 FROM {sql} WHERE {is_it});"
            )
        });
        let changes = self
            .fields
            .iter()
            .zip(amounts)
            .map(|(it, by)| format!("{0} = coalesce({0}, 0) + {by}", it.column));
        let update = format!(
            "UPDATE {sql} SET {}\n    WHERE {is_it} AND {condition};",
            joined(changes, ", ")
        );
        [flavor.set_writing(true)]
            .into_iter()
            .chain(create)
            .chain([update, flavor.set_writing(false)])
            .collect()
    }

    fn guard(&self) -> Vec<String> {
        let (flavor, columns) = (self.flavor, self.fields.iter().map(|it| &it.column));
        let is_foreign = flavor.is_foreign();
        if flavor != Sqlite {
            let set = if flavor == Mysql { "SET " } else { "" };
            let keep = columns.map(|it| format!("{set}NEW.{it} = OLD.{it};"));
            return vec![format!("IF {is_foreign} THEN {} END IF;", joined(keep, " "))];
        }
        // SQLite cannot change NEW, so the values are written back.
        let differs =
            columns.clone().map(|it| flavor.differs(&format!("OLD.{it}"), &format!("NEW.{it}")));
        let Table { sql, key, .. } = &self.target;
        let keep = joined(columns.map(|it| format!("{it} = OLD.{it}")), ", ");
        vec![
            format!("WHEN {is_foreign} AND ({})", joined(differs, " OR ")),
            flavor.set_writing(true),
            format!("UPDATE {sql} SET {keep} WHERE {};", has_key(key, &of(NEW, key))),
            flavor.set_writing(false),
        ]
    }

    fn stored(&self, row: &str) -> Vec<String> {
        self.fields.iter().map(|it| format!("coalesce({row}.{}, 0)", it.column)).collect()
    }

    /// A target row that goes hands its counts back to the outbox, and one that comes with counts
    /// has them taken off. So a row that is made anew under the same key is right.
    fn of_target(&self) -> [(&'static str, &'static str, Vec<String>); 5] {
        let key = |row| of(row, &self.target.key);
        let insert = |only: &str, row, amounts: Vec<String>| {
            self.insert(&format!("{only}{}", is_some(&key(row), &amounts)), &key(row), &amounts)
        };
        let parts =
            key(OLD).into_iter().zip(key(NEW)).map(|(old, new)| self.flavor.differs(&old, &new));
        let moves = &format!("({}) AND ", joined(parts, " OR "));
        // Counting the source before and after shows what a cascade has done to it.
        let around = |only: &str, rows: &[&'static str], is_before: bool| {
            let step = |&row: &&'static str| {
                let totals = self.totals_of(&key(row));
                let totals = if is_before { self.negated(totals) } else { totals };
                self.insert(&format!("{only}{}", is_whole(&key(row))), &key(row), &totals)
            };
            Vec::from_iter(rows.iter().filter(|_| self.links.changes_source).map(step))
        };
        let is_foreign = format!("{} AND ", self.flavor.is_foreign());
        let moved = self.stored(if self.has_guard { OLD } else { NEW });
        let moved =
            vec![insert(moves, OLD, self.stored(OLD)), insert(moves, NEW, self.negated(moved))];
        let removed = vec![insert("", OLD, self.stored(OLD))];
        let added = match self.links.removes_target {
            true => self.restart(&is_foreign),
            false => insert(&is_foreign, NEW, self.negated(self.stored(NEW))),
        };
        [
            ("row_added", "AFTER INSERT", vec![added]),
            ("row_moves", "BEFORE UPDATE", around(moves, &[OLD, NEW], true)),
            ("row_moved", "AFTER UPDATE", [moved, around(moves, &[OLD, NEW], false)].concat()),
            ("row_goes", "BEFORE DELETE", around("", &[OLD], true)),
            ("row_removed", "AFTER DELETE", [removed, around("", &[OLD], false)].concat()),
        ]
    }

    fn empty_source(&self) -> Vec<String> {
        let key = &self.source.key;
        let body = self.body("incr", key, &self.negated(self.totals()));
        emptying(format!("{body} {} GROUP BY {}", self.counted_rows(), key.join(", ")))
    }

    fn empty_target(&self) -> Vec<String> {
        let (key, stored) = (of("t", &self.target.key), self.stored("t"));
        let (body, condition) = (self.body("incr", &key, &stored), is_some(&key, &stored));
        emptying(format!("{body} FROM {} AS t WHERE {condition}", self.target.sql))
    }
}

/// An older snapshot would miss rows that the TRUNCATE removes.
fn emptying(select: String) -> Vec<String> {
    let check = "IF current_setting('transaction_isolation') <> 'read committed' THEN\n    \
                 RAISE 'a table with a counter can be truncated only under READ COMMITTED';\n  END IF;";
    vec![check.into(), format!("INSERT INTO coalescer_outbox (body) SELECT {select};")]
}
