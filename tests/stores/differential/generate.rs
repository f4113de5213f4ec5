//! Random tables, and updates to them both as ours and as plain SQL.

use coalescer::{Decimal, Key, RecordId, Timestamp, Update, Value};
use fastrand::Rng;

use super::kinds::{self, Family, Kind};

pub fn pick(rng: &mut Rng, list: &'static str) -> &'static str {
    rng.choice(Vec::from_iter(list.split('|'))).unwrap()
}

fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    Mysql,
    Postgres,
    Sqlite,
}

struct Column {
    name: String,
    kind: &'static Kind,
    is_required: bool,
}

pub struct Table {
    dialect: Dialect,
    /// What follows the table's name in `CREATE TABLE`.
    pub definition: String,
    key_type: &'static str,
    keys: &'static str,
    columns: Vec<Column>,
}

pub struct Step {
    pub update: Update,
    /// Holds for its row.
    pub condition: String,
    /// The same, done to the table `twin`.
    pub sql: String,
    /// SQL may take it, though it would store something else or the column cannot hold its value.
    pub may_be_refused: bool,
}

impl Table {
    pub fn new(rng: &mut Rng, dialect: Dialect) -> Self {
        let (kinds, keys) = match dialect {
            Dialect::Mysql => (kinds::MYSQL, kinds::MYSQL_KEYS),
            Dialect::Postgres => (kinds::POSTGRES, kinds::POSTGRES_KEYS),
            Dialect::Sqlite => (kinds::SQLITE, kinds::SQLITE_KEYS),
        };
        let (key_type, keys) = *rng.choice(keys).unwrap();
        let mut definition = format!("(id {key_type}, part int, untouched int DEFAULT 7");
        let mut columns = Vec::new();
        for n in 0..rng.usize(2..6) {
            let (name, kind) = (format!("c{n}"), rng.choice(kinds).unwrap());
            let sql_type = pick(rng, kind.types);
            definition += &format!(", {name} {sql_type}");
            let has_default = rng.bool();
            if has_default {
                definition += &format!(" DEFAULT {}", pick(rng, kind.defaults));
            }
            let is_required = has_default && rng.bool() && !sql_type.ends_with("NULL");
            if is_required {
                definition += " NOT NULL";
            }
            if !kind.checks.is_empty() && rng.u8(..4) == 0 {
                definition += &format!(" CHECK ({})", pick(rng, kind.checks).replace('@', &name));
            }
            columns.push(Column { name, kind, is_required });
        }
        let extras = if dialect == Dialect::Mysql { pick(rng, kinds::MYSQL_EXTRAS) } else { ")" };
        Self {
            dialect,
            definition: format!("{definition}, PRIMARY KEY (part, id){extras}"),
            key_type,
            keys,
            columns,
        }
    }

    /// The columns that updates and edge values go to.
    pub fn names(&self) -> String {
        self.columns.iter().fold("id, part, untouched".into(), |names, it| names + ", " + &it.name)
    }

    /// An INSERT of edge values, after the table's name. The table may refuse it.
    pub fn edge_row(&self, rng: &mut Rng) -> String {
        let cells = Vec::from_iter(self.columns.iter().map(|it| pick(rng, it.kind.edges)));
        let key = self.key_literal(pick(rng, self.keys));
        format!("({}) VALUES ({key}, {}, 7, {})", self.names(), rng.u8(..3), cells.join(", "))
    }

    fn key_literal(&self, key: &str) -> String {
        match self.dialect {
            Dialect::Postgres => format!("{}::{}", literal(key), self.key_type),
            // As text it would be compared as a float, or be the year 2000.
            Dialect::Mysql
                if ["bigint", "decimal", "year"].iter().any(|it| self.key_type.starts_with(it)) =>
            {
                key.into()
            }
            _ => literal(key),
        }
    }

    pub fn step(&self, rng: &mut Rng) -> Step {
        let (key, part) = (pick(rng, self.keys), rng.i64(0..3));
        let mut update = Update::new(RecordId::new("ours", (Key::from(key), part)));
        let key = self.key_literal(key);
        let condition = format!("id = {key} AND part = {part}");
        let (mut sql, mut changes, mut may_be_refused) = (String::new(), Vec::new(), false);
        let deletes = rng.u8(..12) == 0;
        if deletes {
            update = update.delete();
            sql += &format!("DELETE FROM twin WHERE {condition};");
        }
        let first = rng.usize(..self.columns.len());
        let count = if deletes { rng.usize(..2) } else { rng.usize(1..3) };
        for column in self.columns.iter().skip(first).take(count) {
            let operand = pick(rng, column.kind.operands);
            let (changed, expression) =
                self.change(rng, update, column, operand.trim_start_matches('!'));
            let is_if_absent = expression.starts_with("coalesce") && !expression.contains(" + ");
            may_be_refused |= operand.starts_with('!') || is_if_absent;
            changes.push(format!("{} = {expression}", column.name));
            update = changed;
        }
        if !changes.is_empty() {
            let unless_there = match self.dialect {
                Dialect::Mysql => "ON DUPLICATE KEY UPDATE part = part",
                _ => "ON CONFLICT DO NOTHING",
            };
            sql += &format!(
                "INSERT INTO twin (id, part) VALUES ({key}, {part}) {unless_there};
                 UPDATE twin SET {} WHERE {condition};",
                changes.join(", ")
            );
        }
        Step { update, condition, sql, may_be_refused }
    }

    fn change(
        &self,
        rng: &mut Rng,
        update: Update,
        column: &Column,
        operand: &str,
    ) -> (Update, String) {
        let (name, family) = (&*column.name, column.kind.family);
        let (value, sql): (Value, _) = match family {
            Family::Float => (operand.parse::<f64>().unwrap().into(), operand.into()),
            Family::Decimal => (operand.parse::<Decimal>().unwrap().into(), operand.into()),
            Family::Time if self.dialect != Dialect::Postgres => {
                let spelled = literal(&operand.replace('T', " ").replace('Z', ""));
                let mark = if self.dialect == Dialect::Mysql { "TIMESTAMP " } else { "" };
                (operand.parse::<Timestamp>().unwrap().into(), format!("{mark}{spelled}"))
            }
            Family::Time => (operand.parse::<Timestamp>().unwrap().into(), literal(operand)),
            Family::Plain => (operand.into(), literal(operand)),
            _ => (operand.parse::<i64>().unwrap().into(), operand.into()),
        };
        let cell =
            if family == Family::Bits { format!("CAST({name} AS UNSIGNED)") } else { name.into() };
        let bound = |usual, sqlite| match self.dialect {
            Dialect::Postgres => format!("{usual}({name}, {sql})"),
            Dialect::Mysql => format!("{usual}(coalesce({cell}, {sql}), {sql})"),
            Dialect::Sqlite => format!("{sqlite}(coalesce({name}, {sql}), {sql})"),
        };
        let is_container = matches!(family, Family::List | Family::Json);
        match (family, rng.u8(..10)) {
            (_, 0) if !(is_container && column.is_required) => (update.unset(name), "NULL".into()),
            (Family::List, _) => (update.append(name, [value]), format!("{name}::int[] || {sql}")),
            (Family::Json, _) => {
                let stored = match self.dialect {
                    Dialect::Mysql => format!("CAST(json_extract({name}, '$.n') AS SIGNED)"),
                    _ => format!("CAST({name} ->> 'n' AS bigint)"),
                };
                let sum = format!("coalesce({stored}, 0) + {sql}");
                let expression = match self.dialect {
                    Dialect::Postgres => {
                        format!("jsonb_set(coalesce({name}, '{{}}'), '{{n}}', to_jsonb({sum}))")
                    }
                    _ => format!("json_set(coalesce({name}, '{{}}'), '$.n', {sum})"),
                };
                (update.incr((name, "n"), value), expression)
            }
            (_, 1) => (update.set_if_absent(name, value), format!("coalesce({cell}, {sql})")),
            (Family::Plain | Family::Year, _) | (_, 2 | 3) => (update.set(name, value), sql),
            (_, 4) | (Family::Time, 5 | 6) => (update.min(name, value), bound("least", "min")),
            (_, 5) | (Family::Time, _) => (update.max(name, value), bound("greatest", "max")),
            (Family::Decimal, _) if self.dialect == Dialect::Sqlite => {
                (update.incr(name, value), format!("round(coalesce({name}, 0) + {sql}, 2)"))
            }
            _ => (update.incr(name, value), format!("coalesce({cell}, 0) + {sql}")),
        }
    }
}
