//! A declared counter, checked against the catalogue and with its names as SQL spells them.

use coalescer_model::{Error, ErrorKind, Result, config, sink::document::plain_json};

use super::{
    cascades::{self, Links},
    database::{Cells, Database},
    flavor::{
        Flavor::{self, *},
        joined,
    },
};

pub struct Counter {
    pub flavor: Flavor,
    /// What its triggers' names start with. It stays when the condition or the sums change.
    pub name: String,
    pub source: Table,
    pub target: Table,
    /// What each of its rows in the outbox starts with.
    pub prefix: String,
    pub fields: Vec<Field>,
    /// The condition, and the columns that it names.
    pub filter: Option<(String, Vec<String>)>,
    /// SQLite: how the first part of the target's key compares, as a clause.
    pub collate: String,
    pub creates_rows: bool,
    pub has_guard: bool,
    pub links: Links,
}

pub struct Table {
    /// Without quotes.
    pub path: Vec<String>,
    pub sql: String,
    pub key: Vec<String>,
}

pub struct Field {
    name: String,
    is_decimal: bool,
    /// The target's.
    pub column: String,
    /// The source's, or `None` for the count.
    pub amount: Option<String>,
}

#[derive(PartialEq)]
enum Family<'a> {
    Integer,
    Decimal,
    /// With its collation.
    Text(&'a str),
    Other(&'a str),
}

/// Each is a name, a type and a collation.
struct Columns(Table, Vec<Cells>);

impl Table {
    pub fn own_name(&self) -> &str {
        self.path.last().map_or("", |it| it)
    }
}

impl Columns {
    async fn of(db: &dyn Database, path: Vec<String>, key: &[String]) -> Result<Self> {
        let flavor = db.flavor();
        let sql = joined(path.iter().map(|it| flavor.name(it)), ".");
        let table = Table { key: key.iter().map(|it| flavor.name(it)).collect(), path, sql };
        let (name, whole) = (flavor.text(table.own_name()), flavor.text(&table.sql));
        let (columns, is_plain, plain) = match flavor {
            Postgres => (
                format!(
                    "SELECT attname, CASE base.typtype WHEN 'e' THEN 'enum' ELSE base.typname END, attcollation
                     FROM pg_attribute JOIN pg_type AS own ON own.oid = atttypid
                     JOIN pg_type AS base ON base.oid = coalesce(nullif(own.typbasetype, 0), own.oid)
                     WHERE attrelid = to_regclass({whole}) AND attnum > 0 AND NOT attisdropped ORDER BY 1"
                ),
                format!(
                    "SELECT 1 FROM pg_class WHERE oid = to_regclass({whole}) AND (relkind = 'p' OR relkind = 'r'
                     AND NOT relispartition AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhparent = pg_class.oid))"
                ),
                "a table that is no partition, and that no other inherits from",
            ),
            Mysql => {
                let own = format!("WHERE table_schema = database() AND table_name = {name}");
                (
                    format!("SELECT column_name, data_type, collation_name FROM information_schema.columns {own} ORDER BY 1"),
                    format!("SELECT 1 FROM information_schema.tables {own} AND engine = 'InnoDB'"),
                    "an InnoDB table in the URL's database",
                )
            }
            Sqlite => (
                format!("SELECT name, lower(type), '' FROM pragma_table_xinfo({name}) ORDER BY 1"),
                format!("SELECT 1 FROM pragma_table_list({name}) WHERE type = 'table'"),
                "a table",
            ),
        };
        if flavor != Postgres && table.path.len() > 1 || db.look(is_plain).await?.is_empty() {
            return Err(Error::config(format_args!("{} must exist, and be {plain}", table.sql)));
        }
        Ok(Self(table, db.look(columns).await?))
    }

    fn family(&self, name: &str) -> Result<Family<'_>> {
        let missing = || Error::config(format_args!("{} has no column {name:?}", self.0.sql));
        let column = self.1.iter().find(|it| it.text(0) == name).ok_or_else(missing)?;
        Ok(match column.text(1) {
            kind @ ("interval" | "point") => Family::Other(kind),
            kind if kind.contains("int") && !kind.starts_with('_') => Family::Integer,
            "numeric" | "decimal" => Family::Decimal,
            kind if kind.contains("char") || kind.contains("text") => Family::Text(column.text(2)),
            kind => Family::Other(kind),
        })
    }

    fn named_in(&self, condition: &str) -> Vec<String> {
        let (condition, is_word) =
            (condition.to_lowercase(), |c: char| c.is_alphanumeric() || c == '_');
        let is_named = |name: &&str| match name.to_lowercase() {
            name if name.chars().all(is_word) => {
                condition.split(|c| !is_word(c)).any(|it| it == name)
            }
            name => condition.contains(&name),
        };
        self.1.iter().map(|it| it.text(0)).filter(is_named).map(Into::into).collect()
    }
}

impl Counter {
    pub async fn all(db: &dyn Database) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for place in 0..db.mappings().counters.len() {
            all.push(Self::learn(db, place).await?);
        }
        Ok(all)
    }

    pub async fn learn(db: &dyn Database, place: usize) -> Result<Self> {
        let missing = || Error::config("there is no such counter");
        let declared = db.mappings().counters.get(place).ok_or_else(missing)?;
        Self::check(db, declared).await.map_err(|error| match error.kind() {
            ErrorKind::Config => {
                error.context(format_args!("the counter from {:?}", declared.from))
            }
            _ => error,
        })
    }

    async fn check(db: &dyn Database, declared: &config::Counter) -> Result<Self> {
        let (flavor, schema) = (db.flavor(), db.schema(&declared.table).await?);
        let path = db.mappings().get(&declared.table).map(|it| it.path.clone()).unwrap_or_default();
        let key = Vec::from_iter(schema.key.iter().map(|it| it.name.clone()));
        let target = Columns::of(db, path, &key).await?;
        let path = declared.from.split('.').map(Into::into).collect();
        let source = Columns::of(db, path, &declared.key).await?;

        for (own, theirs) in declared.key.iter().zip(&key) {
            let family = source.family(own)?;
            let is_key = matches!(
                family,
                Family::Integer | Family::Text(_) | Family::Other("uuid" | "date" | "enum")
            );
            if !is_key || family != target.family(theirs)? {
                return Err(Error::config(format_args!(
                    "{own:?} and {theirs:?} must both be integers, uuids, dates, enums, or text of one collation"
                )));
            }
        }
        let field = |(name, amount): (&str, Option<&str>)| {
            let column = &schema.column(&name.into()).map_err(Error::config)?.name;
            let is_decimal = match (
                target.family(column)?,
                amount.map(|it| source.family(it)).transpose()?,
            ) {
                (Family::Integer, None | Some(Family::Integer)) => false,
                (Family::Decimal, None | Some(Family::Integer | Family::Decimal))
                    if flavor != Sqlite =>
                {
                    true
                }
                _ => {
                    return Err(Error::config(format_args!(
                        "{column:?} cannot be kept exact: it and what it sums must be integers, or \
                         outside of SQLite it may be a decimal that sums either"
                    )));
                }
            };
            let (column, amount) = (flavor.name(column), amount.map(|it| flavor.name(it)));
            Ok(Field { name: name.into(), is_decimal, column, amount })
        };
        let fields = declared.fields().map(field).collect::<Result<Vec<_>>>()?;
        let named = declared.filter.as_ref().map_or(Vec::new(), |it| source.named_in(it));
        let watched =
            Vec::from_iter(named.iter().chain(&declared.key).chain(declared.incr.values()));
        let link = (joined(&declared.key, ","), target.0.own_name(), joined(&key, ","));
        let links = match flavor {
            Mysql => cascades::find(db, source.0.own_name(), link, &watched).await?,
            Postgres | Sqlite => Links::default(),
        };

        let identity = plain_json(&(&target.0.path, fields.first().map(|it| &it.column)));
        let collation =
            schema.key.first().and_then(|it| it.collation.as_ref()).filter(|_| flavor == Sqlite);
        let filter = declared.filter.as_ref().map(|it| {
            // It may end in a comment.
            let end = if it.contains("--") || it.contains('#') { "\n" } else { "" };
            (format!("({it}{end})"), named.iter().map(|it| flavor.name(it)).collect())
        });
        Ok(Self {
            flavor,
            name: format!("coalescer_{:016x}", xxhash_rust::xxh3::xxh3_64(identity.as_bytes())),
            prefix: format!(r#"{{"table":{},"key":"#, plain_json(&declared.table)),
            source: source.0,
            target: target.0,
            fields,
            filter,
            collate: collation.map_or(String::new(), |it| format!(" COLLATE {it}")),
            creates_rows: schema.creates_rows(),
            has_guard: declared.guard,
            links,
        })
    }

    /// The SQL that makes JSON of a key's parts.
    pub fn key_json(&self, key: &[String]) -> String {
        let flavor = self.flavor;
        if let [only] = key {
            return flavor.json(only);
        }
        let marks = std::iter::once("'['").chain(std::iter::repeat("','"));
        let parts = marks.zip(key).flat_map(|(mark, part)| [mark.into(), flavor.json(part)]);
        flavor.concat(parts.chain(["']'".into()]))
    }

    /// The SQL that makes the update with this operation and these amounts, one for each field.
    pub fn body(&self, operation: &str, key: &[String], amounts: &[String]) -> String {
        let flavor = self.flavor;
        let (mut parts, mut before) =
            (vec![flavor.text(&self.prefix), self.key_json(key)], format!(r#","{operation}":{{"#));
        for (field, amount) in self.fields.iter().zip(amounts) {
            let (open, close) =
                if field.is_decimal { (r#"{"$decimal":""#, r#""}"#) } else { ("", "") };
            parts.push(flavor.text(&format!("{before}{}:{open}", plain_json(&field.name))));
            parts.push(format!("({amount})"));
            before = format!("{close},");
        }
        parts.push(flavor.text(&format!("{}}}}}", before.trim_end_matches(','))));
        flavor.concat(parts)
    }

    /// Each field's value over a group of the source's rows.
    pub fn totals(&self) -> Vec<String> {
        let total = |it: &Field| {
            it.amount.as_ref().map_or("count(*)".into(), |it| format!("coalesce(sum({it}), 0)"))
        };
        self.fields.iter().map(total).collect()
    }

    /// The clauses that select the source's rows which count.
    pub fn counted_rows(&self) -> String {
        let keys = self.source.key.iter().map(|it| format!("{it} IS NOT NULL"));
        let condition = joined(keys.chain(self.filter.iter().map(|it| it.0.clone())), " AND ");
        format!("FROM {} WHERE {condition}", self.source.sql)
    }
}
