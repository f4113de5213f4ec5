//! The table `coalescer_holds`, once for all SQL stores. A store only runs the statements.
//!
//! A row is a record's head, an open hold or a settled one. Its `list` and `due` put it in line: a
//! head among its table's, an open hold among its record's, and a settled one among all others.

use std::collections::{BTreeSet, HashMap};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use coalescer_model::{
    Error, Key, Millis, RecordId, Result, Text,
    book::{Book, Edits, Head, Hold, pack, unpack},
    bytes::Stored,
    sink::{Sink, case::Party},
};
use coalescer_support::{clock::wall_clock, expiry::expire};
use xxhash_rust::xxh3::xxh3_128;

use crate::{
    outbox::{Database, Flavor, Mode, Reply, joined},
    shared::Mappings,
};

const SELECT: &str = "SELECT name, body FROM coalescer_holds WHERE";
const SETTLED: &str = "settled";
/// The length of a hash, with which the names of a record's rows start.
const PREFIX: usize = 22;
const ROWS_AT_ONCE: usize = 2000;
const RECORDS_AT_ONCE: usize = 2000;

pub fn create(flavor: Flavor) -> Vec<String> {
    let table = |name, list, rest| {
        format!(
            "CREATE TABLE IF NOT EXISTS coalescer_holds (name {name} PRIMARY KEY, list {list} NOT NULL,
                due bigint NOT NULL, body {rest}"
        )
    };
    let index =
        "CREATE INDEX IF NOT EXISTS coalescer_holds_due ON coalescer_holds (list, due)".into();
    match flavor {
        Flavor::Postgres => vec![
            "SELECT pg_advisory_xact_lock(hashtext('coalescer_format'))".into(),
            table("text COLLATE \"C\"", "text COLLATE \"C\"", "text NOT NULL)"),
            index,
        ],
        Flavor::Mysql => vec![table(
            "varbinary(400)",
            "varbinary(32)",
            "mediumblob NOT NULL, KEY coalescer_holds_due (list, due)) ENGINE = InnoDB",
        )],
        Flavor::Sqlite => vec![table("TEXT", "TEXT", "TEXT NOT NULL) WITHOUT ROWID"), index],
    }
}

/// It gives a row if the table is there for this login.
pub fn probe(flavor: Flavor) -> String {
    match flavor {
        Flavor::Postgres => "SELECT 1 WHERE has_table_privilege(to_regclass('coalescer_holds'), 'SELECT')",
        Flavor::Mysql => {
            "SELECT 1 FROM information_schema.tables WHERE table_schema = database() AND table_name = 'coalescer_holds'"
        }
        Flavor::Sqlite => "SELECT 1 FROM sqlite_master WHERE name = 'coalescer_holds'",
    }
    .into()
}

fn hash(it: &impl Stored) -> String {
    BASE64.encode(xxh3_128(&pack(it)).to_le_bytes())
}

/// Only instances that map a table alike see each other's holds on it.
fn list_of_heads(mappings: &Mappings, table: &str) -> String {
    let mapped = mappings.get(table).map(|it| (it.name.clone(), it.path.clone()));
    mapped.map_or("@".into(), |mapped| format!("@{}", hash(&mapped)))
}

fn body<T: Stored>(text: &str) -> Result<T> {
    unpack(&BASE64.decode(text).unwrap_or_default())
}

/// PostgreSQL would scan the whole table for a long list that it can see, so a subquery hides it.
fn in_lists(flavor: Flavor, start: &str, names: &[String]) -> Vec<String> {
    let statement = |names: &[String]| match flavor {
        Flavor::Postgres => {
            format!("{start} name = ANY((SELECT '{{{}}}'::text[])::text[])", names.join(","))
        }
        Flavor::Mysql | Flavor::Sqlite => format!("{start} name IN ('{}')", names.join("','")),
    };
    names.chunks(ROWS_AT_ONCE).map(statement).collect()
}

/// A row's name, list, due and body. No cell needs quoting in an array, or escaping in a string.
type Cells = [String; 4];

/// PostgreSQL parses four arrays much faster than as many rows.
fn insert(flavor: Flavor, rows: &[Cells]) -> String {
    let column = |(place, kind): (usize, &str)| {
        format!("'{{{}}}'::{kind}[]", joined(rows.iter().map(|row| &*row[place]), ","))
    };
    let row = |[name, list, due, body]: &Cells| format!("('{name}','{list}',{due},'{body}')");
    match flavor {
        Flavor::Postgres => {
            let columns = ["text", "text", "bigint", "text"].into_iter().enumerate().map(column);
            format!("INSERT INTO coalescer_holds SELECT * FROM unnest({})", joined(columns, ","))
        }
        Flavor::Mysql | Flavor::Sqlite => {
            format!("INSERT INTO coalescer_holds VALUES {}", joined(rows.iter().map(row), ","))
        }
    }
}

/// The books of the records of one transaction.
pub struct Books<'a> {
    pub books: Vec<Book>,
    pub heads: Vec<Head>,
    records: Vec<(&'a RecordId, String, String)>,
    places: HashMap<String, usize>,
    flavor: Flavor,
}

impl<'a> Books<'a> {
    pub fn new(
        flavor: Flavor,
        mappings: &Mappings,
        records: impl Iterator<Item = &'a RecordId>,
    ) -> Self {
        let named = |record: &'a RecordId| {
            let list = list_of_heads(mappings, &record.table);
            (record, hash(&(list.clone(), record.clone())), list)
        };
        let records = Vec::from_iter(records.map(named));
        let places = records.iter().enumerate().map(|(place, it)| (it.1.clone(), place)).collect();
        let (books, heads) =
            (vec![Book::default(); records.len()], vec![Head::default(); records.len()]);
        Self { books, heads, records, places, flavor }
    }

    fn name(&self, place: usize, id: &Text) -> String {
        self.records[place].1.clone() + &BASE64.encode(id.as_bytes())
    }

    /// Reads the heads, and the holds that the parties name.
    pub fn select<'b>(&self, parties: impl Iterator<Item = &'b Party<'b>>) -> Vec<String> {
        let ids =
            parties.enumerate().flat_map(|(place, it)| it.ids.iter().map(move |id| (place, id)));
        let heads = self.records.iter().map(|it| it.1.clone());
        in_lists(
            self.flavor,
            SELECT,
            &Vec::from_iter(heads.chain(ids.map(|(place, id)| self.name(place, id)))),
        )
    }

    fn rows<'b>(&self, reply: &'b Reply) -> Vec<(usize, bool, &'b str)> {
        let row = |name: &str, body| {
            Some((*self.places.get(name.get(..PREFIX)?)?, name.len() == PREFIX, body))
        };
        reply.rows.iter().filter_map(|it| row(it.text(0), it.text(1))).collect()
    }

    /// Takes what [`select`](Self::select) gave.
    pub fn load(&mut self, reply: &Reply) -> Result<()> {
        for (place, is_head, text) in self.rows(reply) {
            if is_head {
                self.heads[place] = body::<(Head, RecordId)>(text)?.0;
                self.books[place].head = self.heads[place];
            } else {
                self.books[place].load(body(text)?);
            }
        }
        Ok(())
    }

    /// Reads the earliest holds of the heads that are due. Starting at a head's time passes over dead rows.
    pub fn select_due(&self, now: Millis) -> Vec<String> {
        let due = self.records.iter().zip(&self.heads).filter(|(_, head)| head.is_due(now));
        let select = |((_, list, _), Head { due, .. }): (&(_, String, _), &Head)| {
            let (start, page) = (format!("{SELECT} list = '{list}' AND due"), Book::PAGE);
            [
                format!("{start} BETWEEN {due} AND {now} ORDER BY due LIMIT {page}"),
                format!("{start} > {now} ORDER BY due LIMIT 1"),
            ]
        };
        due.flat_map(select).collect()
    }

    pub fn load_due(&mut self, reply: &Reply, now: Millis) -> Result<()> {
        let mut earliest = vec![Vec::new(); self.books.len()];
        for (place, _, text) in self.rows(reply) {
            earliest[place].push(body::<Hold>(text)?);
        }
        for (book, earliest) in
            self.books.iter_mut().zip(earliest).filter(|it| it.0.head.is_due(now))
        {
            book.load_earliest(earliest, now);
        }
        Ok(())
    }

    /// The insert fails where another instance has made a row since it was found missing.
    pub fn write<'b>(&self, edits: impl Iterator<Item = (usize, &'b Edits)>) -> Vec<String> {
        let (mut statements, mut gone, mut rows) = (Vec::new(), Vec::new(), Vec::new());
        for (place, Edits { clears, removed, added, heads }) in edits {
            let (record, own, heads_list) = &self.records[place];
            let mut add = |name: &str, list: &str, due: Millis, body: Vec<u8>| {
                rows.push([name.into(), list.into(), due.to_string(), BASE64.encode(body)])
            };
            statements.extend(
                clears.then(|| format!("DELETE FROM coalescer_holds WHERE list = '{own}'")),
            );
            gone.extend(removed.iter().map(|hold| self.name(place, &hold.id)));
            for hold in added {
                let list = if hold.charge.is_some() { own } else { SETTLED };
                add(&self.name(place, &hold.id), list, hold.until, pack(hold));
            }
            let [old, new] = heads.unwrap_or_default();
            gone.extend((old.open > 0).then(|| own.clone()));
            if new.open > 0 {
                add(own, heads_list, new.due, pack(&(new, (*record).clone())));
            }
        }
        statements.extend(in_lists(self.flavor, "DELETE FROM coalescer_holds WHERE", &gone));
        rows.sort_unstable();
        let insert = |rows| insert(self.flavor, rows);
        statements.into_iter().chain(rows.chunks(ROWS_AT_ONCE).map(insert)).collect()
    }
}

/// Batches on other tables go apart, so that a table which is locked stops only its own.
pub fn batch_key(records: &[&RecordId]) -> Key {
    joined(BTreeSet::from_iter(records.iter().map(|record| &*record.table)), ",").into()
}

async fn look(db: &dyn Database) -> Result<bool> {
    let now = wall_clock();
    Ok(db
        .mappings()
        .holds
        .note(!db.run(Mode::Read, vec![probe(db.flavor())]).await?.rows.is_empty(), now))
}

/// A failure may mean that the table is gone.
async fn read(db: &dyn Database, statements: Vec<String>) -> Result<Reply> {
    db.run(Mode::Read, statements).await.inspect_err(|_| db.mappings().holds.forget())
}

pub async fn book(db: &dyn Database, record: &RecordId, wants_holds: bool) -> Result<Book> {
    let is_used = match db.mappings().holds.is_used(wall_clock()).filter(|&it| it || !wants_holds) {
        Some(is_used) => is_used,
        None => look(db).await?,
    };
    let mut books = Books::new(db.flavor(), db.mappings(), [record].into_iter());
    if is_used {
        let mut statements = books.select([].into_iter());
        statements.extend(wants_holds.then(|| format!("{SELECT} list = '{}'", books.records[0].1)));
        books.load(&read(db, statements).await?)?;
    }
    Ok(books.books.pop().unwrap_or_default())
}

pub async fn sweep(db: &dyn Database, sink: &dyn Sink) -> Result<bool> {
    let (now, mappings) = (wall_clock(), db.mappings());
    if db.mappings().holds.is_used(now) != Some(true) && !look(db).await? {
        return Ok(false);
    }
    let first = |list: &str, most| {
        format!("{SELECT} list = '{list}' AND due <= {now} ORDER BY due LIMIT {most}")
    };
    let lists = mappings.iter().map(|it| list_of_heads(mappings, &it.name)).chain(["@".into()]);
    let heads = lists.map(|list| first(&list, RECORDS_AT_ONCE));
    let reply = read(db, heads.chain([first(SETTLED, 10 * ROWS_AT_ONCE)]).collect()).await?;
    let (heads, settled): (Vec<_>, Vec<_>) =
        reply.rows.iter().partition(|it| it.text(0).len() == PREFIX);
    let due = heads.iter().map(|it| Ok::<_, Error>(body::<(Head, RecordId)>(it.text(1))?.1));
    let left = expire(sink, due.collect::<Result<_>>()?).await;
    if !settled.is_empty() {
        let names = Vec::from_iter(settled.iter().map(|it| it.text(0).to_owned()));
        // An old id may have been taken again since.
        let start = format!(
            "DELETE FROM coalescer_holds WHERE {} = '{SETTLED}' AND due + 0 <= {now} AND",
            db.flavor().concat(["list".into(), "''".into()])
        );
        db.run(Mode::Write, in_lists(db.flavor(), &start, &names)).await?;
    }
    Ok(left.len() < heads.len() || settled.len() == 10 * ROWS_AT_ONCE)
}
