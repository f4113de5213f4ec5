//! Where the stores spell the same thing differently.

use crate::shared::{backtick, quote};

#[derive(Clone, Copy, PartialEq)]
pub enum Flavor {
    Postgres,
    Mysql,
    Sqlite,
}

use Flavor::*;

pub fn joined<T: AsRef<str>>(all: impl IntoIterator<Item = T>, between: &str) -> String {
    Vec::from_iter(all.into_iter().map(|it| it.as_ref().to_owned())).join(between)
}

impl Flavor {
    pub fn name(self, name: &str) -> String {
        if self == Mysql { backtick(name) } else { quote(name) }
    }

    /// It means the same under any setting of the session.
    pub fn text(self, text: &str) -> String {
        let quoted = text.replace('\0', "\u{fffd}").replace('\'', "''");
        match self {
            Postgres if text.contains('\\') => format!("E'{}'", quoted.replace('\\', "\\\\")),
            Mysql if text.contains('\\') => format!("_utf8mb4 X'{}'", hex::encode(text)),
            _ => format!("'{quoted}'"),
        }
    }

    pub fn concat(self, parts: impl IntoIterator<Item = String>) -> String {
        match self {
            Mysql => format!("concat({})", joined(parts, ", ")),
            Postgres | Sqlite => joined(parts, " || "),
        }
    }

    /// A part of a key.
    pub fn json(self, value: &str) -> String {
        match self {
            Postgres => format!("to_json({value})::text"),
            Mysql => format!("json_quote(convert({value} USING utf8mb4))"),
            // Another function's result would be taken for JSON already.
            Sqlite => format!("json_quote({value} || '')"),
        }
    }

    pub fn differs(self, one: &str, other: &str) -> String {
        match self {
            Postgres => format!("({one}) IS DISTINCT FROM ({other})"),
            Mysql => format!("NOT (({one}) <=> ({other}))"),
            Sqlite => format!("({one}) IS NOT ({other})"),
        }
    }

    /// Milliseconds since 1970.
    pub fn now(self) -> &'static str {
        match self {
            Postgres => "(date_part('epoch', clock_timestamp()) * 1000)::bigint",
            Mysql => "timestampdiff(MICROSECOND, '1970-01-01', utc_timestamp(3)) DIV 1000",
            Sqlite => "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)",
        }
    }

    pub fn for_update(self) -> &'static str {
        if self == Sqlite { "" } else { " FOR UPDATE" }
    }

    /// Holds in a trigger if the change is another program's.
    pub fn is_foreign(self) -> &'static str {
        match self {
            Postgres => "current_setting('coalescer.writing', true) IS DISTINCT FROM '1'",
            Mysql => "NOT (@coalescer_writing <=> 1)",
            Sqlite => "(SELECT value FROM coalescer_outbox_state WHERE name = 'writing') = 0",
        }
    }

    /// The statement, as a trigger spells it, after which changes count as coalescer's, or no more.
    pub fn set_writing(self, is_writing: bool) -> String {
        let flag = u8::from(is_writing);
        match self {
            Postgres => format!("SET LOCAL coalescer.writing = {flag};"),
            Mysql => format!("SET @coalescer_writing = {flag};"),
            Sqlite => {
                format!("UPDATE coalescer_outbox_state SET value = {flag} WHERE name = 'writing';")
            }
        }
    }
}
