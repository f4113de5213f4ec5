//! The columns and keys that tables are made of. Lists are parted by `|`.

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    Integer,
    Float,
    /// Like an integer, but SQL compares it as bytes unless it is told not to.
    Bits,
    /// A number that is not added to.
    Year,
    Decimal,
    Time,
    /// Can only be set.
    Plain,
    List,
    Json,
}

pub struct Kind {
    pub family: Family,
    pub types: &'static str,
    /// In SQL.
    pub defaults: &'static str,
    /// With `@` for the column.
    pub checks: &'static str,
    /// What rows hold at first, in SQL.
    pub edges: &'static str,
    /// Operands as text. Some types refuse some. A `!` marks one that we may refuse though SQL
    /// takes it: SQL would change it in silence, or it fits only a NaN.
    pub operands: &'static str,
}

const fn kind(
    family: Family,
    [types, defaults, checks, edges, operands]: [&'static str; 5],
) -> Kind {
    Kind { family, types, defaults, checks, edges, operands }
}

const UUID: &str = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11|{B0EEBC999C0B4EF8BB6D6BB9BD380A11}|nope";
const TIMES: &str = "2026-01-31T10:00:00Z|2026-01-31T10:00:00.500Z|2026-07-01T23:59:59.999Z|1999-12-31T00:00:01.123456Z";
const DOCUMENTS: &str = r#"'{"big":123456789012345678901234567890,"fine":0.1234567890123456789012345,"n":1}'|'{"a":[1.10,null,{}],"b":{"$time":1}}'"#;

pub const POSTGRES_TYPES: &str = "CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('a', 'it''s');
    CREATE DOMAIN credit AS bigint DEFAULT 50 CHECK (VALUE > -10);
    CREATE FUNCTION gift() RETURNS int LANGUAGE sql AS 'SELECT 7'";

#[rustfmt::skip]
pub const POSTGRES: &[Kind] = &[
    kind(Family::Integer, ["smallint|int|bigint|credit", "5|100::bigint|'3'|2 * 3|gift()|abs(-4)", "@ >= 0|@ BETWEEN -5 AND 32767", "0|32767|12", "1|-1|7|-20|70000"]),
    kind(Family::Float, ["real|float8", "1.5|'2'|1e2|'Infinity'", "@ > -2", "1234561|0.125|'NaN'|'Infinity'", "1.0|0.25|-3.5"]),
    kind(Family::Decimal, ["numeric|numeric(8, 2)|numeric(65, 30)|numeric(38, 18)", "0|1.5|'2.25'::numeric|10 / 4.0", "@ >= -1", "999999.99|0.1|'NaN'|1 / 3.00000000000000000000000000000000", "1.5|0.01|-2|150.10|!3000000"]),
    kind(Family::Time, ["timestamptz|timestamp|timestamptz(0)|timestamp(2)", "'epoch'|'-infinity'|'2026-03-01 00:00Z'", "", "'infinity'|'0001-01-01 00:00Z'|'9999-12-31 23:59:59Z'|'2026-02-01 00:00Z'", TIMES]),
    kind(Family::Plain, ["text|varchar(4)|char(4)|citext|mood|text COLLATE \"C\"", "'a'|'it''s'", "@ <> 'it''s'|@ IN ('a', 'it''s')", "'a'", "a|it's|é\\\"|too long|"]),
    kind(Family::Plain, ["date", "'2026-02-01'|make_date(2026, 2, 1)", "", "'infinity'|'0044-03-15 BC'", "2026-01-02|2026-02-30|!2026-1-2"]),
    kind(Family::Plain, ["uuid", "'c0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'", "", "md5('a')::uuid", UUID]),
    kind(Family::List, ["int[]|smallint[]", "'{}'|ARRAY[1, 2]|'{1,NULL}'", "", "'{NULL,3}'|'{}'", "1|2|70000"]),
    kind(Family::Json, ["jsonb", "'{}'|jsonb_build_object('n', 5)", "", DOCUMENTS, "1|-2"]),
];

#[rustfmt::skip]
pub const SQLITE: &[Kind] = &[
    kind(Family::Integer, ["INTEGER|BIGINT|INT", "5|'3'|(2 * 3)|+4|0x10|(abs(-4))|TRUE", "@ >= 0|@ BETWEEN -5 AND 1e19", "0|4611686018427387905", "1|-1|7|-20|70000"]),
    kind(Family::Float, ["REAL|DOUBLE", "1.5|'2'|1e2|7", "@ > -2", "1234561|0.125|9e999", "1.0|0.25|-3.5"]),
    kind(Family::Decimal, ["DECIMAL(12, 2)|NUMERIC", "0|1.5|'2.25'|(10 / 4.0)", "@ >= -1", "999999.99|0.1|7", "1.5|0.01|-2|150.10"]),
    kind(Family::Time, ["DATETIME|TIMESTAMP", "'1970-01-01 00:00:00'|(datetime('2026-03-01'))", "", "'0001-01-01 00:00:00'|'9999-12-31 23:59:59'", TIMES]),
    kind(Family::Plain, ["TEXT|VARCHAR(4)|TEXT COLLATE NOCASE", "'a'|a|\"a\"|(lower('IT''S'))", "@ <> 'it''s'|@ IN ('a', 'it''s')|length(@) < 5", "'a'", "a|A|it's|é\\\"|too long|007|"]),
    kind(Family::Plain, ["STRING|UUID", "'a'|12", "", "'a'|5", "a|42|!007|!1e3"]),
    kind(Family::Json, ["JSON", "'{}'|(json_object('n', 5))", "", DOCUMENTS, "1|-2"]),
];

#[rustfmt::skip]
pub const MYSQL: &[Kind] = &[
    kind(Family::Integer, ["smallint|int|bigint|mediumint|int unsigned|bigint unsigned|smallint(7) zerofill", "5|'3'|(2 * 3)|(abs(-4))", "@ >= 0|@ BETWEEN -5 AND 32767", "0|32767|12", "1|-1|7|-20|70000"]),
    kind(Family::Integer, ["bigint unsigned", "0|9223372036854775807|18446744073709551615", "@ <> 7", "9223372036854775807|9223372036854775808|18446744073709551610", "1|-1|7|-20|576460752303423488"]),
    kind(Family::Integer, ["boolean|tinyint(1) unsigned|tinyint|int INVISIBLE", "false|true|5", "@ >= 0", "0|1|2|127", "1|-1|0|7|300"]),
    kind(Family::Bits, ["bit(1)|bit(9)|bit(64)", "b'0'|1", "", "0|1|511|9223372036854775808", "1|0|7|600"]),
    kind(Family::Year, ["year", "2026|0", "", "0|1901|2155", "2000|2155|0|!26|3000"]),
    kind(Family::Float, ["float|double|double unsigned|float zerofill", "1.5|'2'|1e2", "@ > -2", "1234561|0.125", "1.0|0.25|-3.5"]),
    kind(Family::Float, ["double(9, 2)", "1.5|0", "@ > -2", "1234.56|0.25", "1.0|0.25|-3.5"]),
    kind(Family::Decimal, ["decimal(65, 0)|decimal(40, 0) unsigned|decimal(35, 0) zerofill", "0|1000000000000000000000000000000000", "@ >= 0", "79228162514264337593543950335|99999999999999999999999999999999999|5", "1|-2|700000000000000000000|!0.5"]),
    kind(Family::Decimal, ["decimal(8, 2)|decimal(65, 30)|decimal(38, 18)", "0|1.5|'2.25'|(10 / 4)", "@ >= -1", "999999.99|0.1|0.333333333333333333333333333333", "1.5|0.01|-2|150.10|!3000000"]),
    kind(Family::Time, ["datetime|datetime(6)|timestamp(2) NULL|timestamp NULL", "'1970-01-02'|'2026-03-01 00:00:00'", "", "'0000-00-00 00:00:00'|'1000-01-01'|'9999-12-31 23:59:59'|'2026-02-01'", TIMES]),
    kind(Family::Plain, ["varchar(4)|char(4)|varchar(9) CHARACTER SET latin1|varchar(9) COLLATE utf8mb4_bin|enum('a', 'it''s')", "'a'|'it''s'|(lower('A'))", "@ <> ''|@ IN ('a', '')", "'a'", "a|it's|é\\\"|too long|"]),
    kind(Family::Plain, ["varchar(9) CHARACTER SET utf8mb4|char(9) CHARACTER SET utf16|enum('a', '😀', 'é?') CHARACTER SET utf8mb4", "'a'|'é?'", "", "'😀'", "a|😀|é?"]),
    kind(Family::Plain, ["enum('on', 'off', '1', '0')|enum('on', 'off', '0', '1') COLLATE utf8mb4_general_ci", "'off'|'0'", "", "'on'", "on|ON|off |0|1|nope"]),
    kind(Family::Plain, ["tinytext|text CHARACTER SET utf8mb4|mediumtext CHARACTER SET cp1251|text CHARACTER SET utf8mb3", "('a')|('b c')|(lower('A'))", "", "'a'|repeat('a', 255)", "a|it's|ж|a\\b|"]),
    kind(Family::Plain, ["varbinary(4)|varbinary(90)", "'a'|0x6100", "", "0xff00|''", "a|é|too long|a |"]),
    kind(Family::Plain, ["set('a', 'b', 'c')", "'a,b'|''", "", "'c'", "a|a,c|"]),
    kind(Family::Plain, ["time", "'10:00:00'", "", "'-838:59:59'", "00:11:12|100:00:00"]),
    kind(Family::Plain, ["date", "'2026-02-01'|(makedate(2026, 32))", "", "'0000-00-00'|'1000-01-01'", "2026-01-02|2026-02-30|!2026-1-2"]),
    kind(Family::Json, ["json", "('{}')|(json_object('n', 5))", "", DOCUMENTS, "1|-2"]),
];

/// A key's type, and spellings of a few keys.
pub type KeyKind = (&'static str, &'static str);

pub const POSTGRES_KEYS: &[KeyKind] = &[
    ("bigint", "1|2|3"),
    ("numeric(8, 2)", "1|1.0|1.5|1.50|2"),
    ("text", "a|A|it's|7"),
    ("citext", "Ann|ANN|ann|Bob|bob"),
    ("char(3)", "a|a |7|7  "),
    ("date", "2026-01-02|20260102|2026-02-01"),
    (
        "uuid",
        "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11|A0EEBC999C0B4EF8BB6D6BB9BD380A11|b0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
    ),
    ("timestamptz(0)", "2026-01-31T10:00:00Z|2026-01-31T11:00:00.2+01:00|2026-01-31T10:00:00.7Z"),
];

pub const SQLITE_KEYS: &[KeyKind] = &[
    ("INTEGER", "1|2|3"),
    ("TEXT", "a|A|it's|7"),
    ("TEXT COLLATE NOCASE", "Ann|ANN|ann|É|é"),
    ("TEXT COLLATE RTRIM", "a|a |7|7  "),
];

pub const MYSQL_KEYS: &[KeyKind] = &[
    ("bigint unsigned", "1|2|9223372036854775808|18446744073709551615|18446744073709551614"),
    ("boolean", "0|1|2"),
    ("year", "0|2026|2155"),
    ("int(5) zerofill", "1|2|3"),
    (
        "decimal(30, 2)",
        "1|1.0|1.5|1.50|12345678901234567890123456.01|12345678901234567890123456.02",
    ),
    ("varbinary(9)", "a|A|a |é|7"),
    ("enum('on', 'off', '7')", "on|ON|off|7"),
    ("varchar(9) CHARACTER SET utf16", "Ann|ANN|😀|7"),
    ("time", "10:00:00|-01:00:00|100:00:00"),
    ("varchar(9) COLLATE utf8mb4_bin", "a|A|a |it's|7|7 "),
    ("varchar(9) COLLATE utf8mb4_unicode_ci", "Ann|ANN|ann |Bob|bob"),
    ("varchar(9) CHARACTER SET latin1", "Ann|ANN|é|7"),
    ("char(3)", "a|a |A|7  "),
    ("date", "2026-01-02|20260102|2026-02-01"),
];

/// What else a table can declare. It closes the list of columns.
pub const MYSQL_EXTRAS: &str = ")|)|) ROW_FORMAT = COMPRESSED|) PARTITION BY HASH (part) PARTITIONS 2|\
    , twice bigint AS (untouched * 2) VIRTUAL, KEY (twice))|, KEY (part DESC, untouched))|\
    , place point DEFAULT (point(1, 2)))|) /*M! WITH SYSTEM VERSIONING */|\
    /*M! , since timestamp(6) AS ROW START INVISIBLE, till timestamp(6) AS ROW END INVISIBLE, \
    PERIOD FOR SYSTEM_TIME (since, till) */) /*M! WITH SYSTEM VERSIONING */|\
    /*M! , packed text COMPRESSED DEFAULT 'a', address inet6 DEFAULT '::1', tag uuid */)";

pub const SERVER_SETTINGS: &str = "extra_float_digits=-2|DateStyle=SQL,DMY|TimeZone=Asia/Kolkata|\
    TimeZone=America/New_York|array_nulls=off|standard_conforming_strings=off|\
    quote_all_identifiers=on|default_transaction_isolation=serializable";
