//! What a row of `information_schema.columns` means.

use super::{cells, pool::Server};
use crate::shared::{
    Column, ColumnType, Folding, Initial, Limit, Origin, Rights, backtick,
    check::{self, Token},
};

pub const SELECT: &str =
    "SELECT column_name, data_type, column_type, is_nullable, extra, privileges,
    collation_name, character_maximum_length, character_octet_length, numeric_precision,
    coalesce(numeric_scale, datetime_precision), column_default IS NOT NULL, column_default
    FROM information_schema.columns";

/// The functions whose results vary. A default can call none but the server's own.
const VARYING: [&str; 18] = [
    "connection_id",
    "curdate",
    "current_",
    "curtime",
    "lastval",
    "localtime",
    "next",
    "now",
    "previous",
    "rand",
    "session_user",
    "sys_guid",
    "sysdate",
    "system_user",
    "unix_timestamp",
    "user",
    "utc_",
    "uuid",
];

/// The collations that take the cases of ASCII letters for equal. A language's may not, as with
/// the Turkish I or the Czech CH.
const CASE_BLIND: [&str; 9] = [
    "general_ci",
    "general_nopad_ci",
    "unicode_ci",
    "unicode_520_ci",
    "swedish_ci",
    "0900_ai_ci",
    "0900_as_ci",
    "uca1400_ai_ci",
    "uca1400_as_ci",
];

/// The column, and its default as an expression unless that varies.
pub fn column(row: [String; 13], table: &str, server: &Server) -> (Column, Option<String>) {
    let [name, base, sql_type, nullable, extra, rights, collation, rest @ ..] = row;
    let [sizes @ .., has_default, default] = rest;
    let sizes = sizes.map(|size| size.parse().unwrap_or(0));
    let (charset, order) = collation.split_once('_').unwrap_or_default();
    let (kind, limit) = column_type(&base, &sql_type, charset, sizes, server);
    let pads = !order.contains("0900") && !order.contains("nopad");
    let folding = match (CASE_BLIND.contains(&order), pads) {
        _ if order.is_empty() || !base.ends_with("char") && base != "enum" => None,
        (true, true) => Some(Folding::CaseAndSpaces),
        (true, false) => Some(Folding::AsciiCase),
        (false, true) => Some(Folding::TrailingSpaces),
        (false, false) => None,
    };
    let last_character = match charset {
        "ascii" => Some('\x7f'),
        // It is Windows-1252, whose last is the trade mark sign.
        "latin1" => Some('\u{2122}'),
        "utf8" | "utf8mb3" | "ucs2" => Some('\u{ffff}'),
        _ => None,
    };
    let may = |right| rights.split(',').any(|it| it == right);
    let is_computed = extra.contains(" GENERATED");
    let mut column = Column {
        places: (kind == ColumnType::Float && sql_type.contains(',')).then_some(sizes[3] as usize),
        rights: Rights { select: may("select"), insert: may("insert"), update: may("update") },
        origin: if is_computed { Origin::Computed } else { Origin::Writer },
        is_required: nullable == "NO",
        collation: (!collation.is_empty()).then(|| collation.clone()),
        name,
        kind,
        sql_type,
        limit,
        folding,
        last_character,
        ..Column::default()
    };
    let default = match (&*has_default, &column.limit) {
        ("1", _) => Some(expression(&column, default, &extra, server)),
        (_, Limit::Labels(labels)) if column.is_required => {
            labels.first().map(|it| cells::quoted(it))
        }
        _ => None,
    };
    // An explicit key moves the counter on, so it cannot collide with a later one.
    if default.is_some() || extra.contains("auto_increment") || base == "enum" && column.is_required
    {
        column.initial = Initial::Varies;
    }
    // The catalogue cuts a float's digits, and garbles bytes and emoji. The table itself has them,
    // but shows those of a NOT NULL column only beside a row.
    let may_be_garbled = |sql: &str| {
        column.limit == Limit::Single || column.kind == ColumnType::Bytes || sql.contains('?')
    };
    let can_ask =
        has_default == "1" && column.rights.select && !extra.contains("DEFAULT_GENERATED");
    let default = default.filter(|sql| !varies(sql)).map(|sql| match cast(&column, &sql) {
        shown if can_ask && sql != "NULL" && may_be_garbled(&sql) => {
            let own = cells::select(&column, &format!("DEFAULT(t.{})", backtick(&column.name)));
            format!(
                "coalesce((SELECT {own} FROM {table} AS t LIMIT 1),
                     (SELECT {own} FROM (SELECT 1) AS v LEFT JOIN {table} AS t ON false), {shown})"
            )
        }
        shown => shown,
    });
    (column, default)
}

fn column_type(
    base: &str,
    sql_type: &str,
    charset: &str,
    [characters, bytes, precision, scale]: [u32; 4],
    server: &Server,
) -> (ColumnType, Limit) {
    let unsigned = |bits: u32| match bits {
        64.. => Limit::Unsigned,
        _ => Limit::Range(0, i64::MAX >> (63 - bits)),
    };
    let integer = |bits| {
        let limit = if sql_type.contains("unsigned") { unsigned(bits) } else { Limit::Bits(bits) };
        (ColumnType::Integer, limit)
    };
    let (characters, bytes) = (characters as usize, bytes as usize);
    match base {
        // BOOLEAN stands for the first.
        _ if sql_type == "tinyint(1)" => (ColumnType::Bool, Limit::Bits(8)),
        _ if sql_type == "bit(1)" => (ColumnType::Bool, unsigned(1)),
        "tinyint" => integer(8),
        "smallint" => integer(16),
        "mediumint" => integer(24),
        "int" => integer(32),
        "bigint" => integer(64),
        "bit" => (ColumnType::Integer, unsigned(precision)),
        "year" => (ColumnType::Integer, Limit::Year),
        "float" => (ColumnType::Float, Limit::Single),
        "double" => (ColumnType::Float, Limit::None),
        "decimal" => {
            let limit =
                Limit::Digits { whole: precision as i32 - scale as i32, scale: scale as i32 };
            (ColumnType::Decimal(Some(scale)), limit)
        }
        "datetime" => (ColumnType::Time, Limit::Fraction(scale)),
        "timestamp" => {
            let is_wide = server.is_mariadb && server.is_at_least([11, 5, 0]);
            let last = if is_wide { u32::MAX.into() } else { i32::MAX.into() };
            (ColumnType::Time, Limit::Stamp(scale, last))
        }
        "date" => (ColumnType::Text, Limit::Date { has_infinity: false }),
        "uuid" => (ColumnType::Text, Limit::Uuid),
        "json" => (ColumnType::Json, Limit::None),
        "char" => (ColumnType::Text, Limit::Padded(characters)),
        "varchar" => (ColumnType::Text, Limit::Length(characters)),
        // The catalogue shows a question mark for a character such as an emoji.
        "enum" if !sql_type.contains('?') => {
            let label =
                |token| if let Token::Text(text) = token { Some(unescape(&text)) } else { None };
            (
                ColumnType::Text,
                Limit::Labels(check::tokens(sql_type).into_iter().filter_map(label).collect()),
            )
        }
        "binary" => (ColumnType::Bytes, Limit::ExactSize(bytes)),
        _ if base.ends_with("blob") || base == "varbinary" => {
            (ColumnType::Bytes, Limit::Size(bytes))
        }
        _ if base.ends_with("text") && charset.starts_with("utf8") => {
            (ColumnType::Text, Limit::Size(bytes))
        }
        _ if base.ends_with("text") => (ColumnType::Text, Limit::Length(characters)),
        _ if ["geom", "point", "linestring", "polygon", "vector"]
            .iter()
            .any(|it| base.contains(it)) =>
        {
            (ColumnType::Bytes, Limit::None)
        }
        _ => (ColumnType::Text, Limit::None),
    }
}

/// Undoes one round of backslashes.
fn unescape(text: &str) -> String {
    let (mut characters, mut plain) = (text.chars(), String::new());
    while let Some(character) = characters.next() {
        plain.push(match (character == '\\').then(|| characters.next()).flatten() {
            Some('0') => '\0',
            Some('n') => '\n',
            Some('r') => '\r',
            escaped => escaped.unwrap_or(character),
        });
    }
    plain
}

/// MariaDB gives SQL. MySQL gives the value itself, or an expression with its quotes escaped.
fn expression(column: &Column, default: String, extra: &str, server: &Server) -> String {
    let is_literal = column.sql_type.starts_with("bit")
        || column.kind == ColumnType::Bytes && default.starts_with("0x");
    match default {
        _ if server.is_mariadb => default,
        _ if extra.contains("DEFAULT_GENERATED") => unescape(&default),
        _ if default == "0x" && is_literal => "''".into(),
        _ if is_literal => default,
        _ => cells::quoted(&default),
    }
}

/// Without what backslashes escape, which would end a text too early.
pub fn tokens(sql: &str) -> Vec<Token> {
    check::tokens(&sql.replace("\\\\", "").replace("\\'", ""))
}

/// Another column varies too.
fn varies(sql: &str) -> bool {
    tokens(sql).iter().any(|token| match token {
        Token::Word(word) => VARYING.iter().any(|start| word.starts_with(start)),
        other => matches!(other, Token::Quoted(_)),
    })
}

/// An expression's value as the column would give it.
fn cast(column: &Column, sql: &str) -> String {
    let cast = |to: &str| format!("CAST({sql} AS {to})");
    match column.kind {
        ColumnType::Integer | ColumnType::Bool => cast("DECIMAL(20)"),
        ColumnType::Decimal(scale) => cast(&format!("DECIMAL(65, {})", scale.unwrap_or(0))),
        ColumnType::Time => cast("DATETIME(6)"),
        ColumnType::Text if column.sql_type == "date" => cast("DATE"),
        _ => cells::select(column, &format!("({sql})")),
    }
}
