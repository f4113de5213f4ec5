//! PostgreSQL's types, defaults, keys and constraints.

use coalescer::{
    Ack, Coalescer, Decimal, ErrorKind, RecordId, Timestamp, Update, Value,
    sink::{self, Outcome},
};
use serde_json::json;
use tempfile::TempDir;

use crate::{
    common::{servers::Postgres, *},
    postgres::{text, with_schema},
    postgres_locks::flushes,
    shared::{config, open},
};

/// An instance for the table `t`, which flushes only when it is told to.
async fn held(postgres: &Postgres, key: &str) -> (Coalescer, TempDir) {
    let toml =
        format!("[tables.records]\n[tables.t]\nkey = {key}\non_missing = 'create'\nwindow = '1h'");
    let (coalescer, data) = open(&postgres.url(), &toml).await;
    (coalescer.with_ack(Ack::Durable), data)
}

fn row(key: impl Into<coalescer::Key>) -> RecordId {
    RecordId::new("t", key)
}

fn on(key: impl Into<coalescer::Key>) -> Update {
    Update::new(row(key))
}

async fn store(coalescer: &Coalescer, updates: impl IntoIterator<Item = Update>) {
    coalescer.write_atomic(updates).await.unwrap();
    coalescer.flush().await.unwrap();
    assert_eq!(coalescer.dead_letters(0, 1), []);
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn the_databases_own_settings_change_no_value() {
    let schema = "CREATE TABLE t (id int PRIMARY KEY, n real, day date, span interval, at timestamptz, list text[]);
        INSERT INTO t VALUES (1, 1234561, '2026-02-01', '-1 day +2 hours', '0001-01-01 00:00Z', '{a,NULL}');
        ALTER DATABASE postgres SET extra_float_digits = 0; ALTER DATABASE postgres SET DateStyle = 'SQL, DMY';
        ALTER DATABASE postgres SET IntervalStyle = sql_standard; ALTER DATABASE postgres SET array_nulls = off;
        ALTER DATABASE postgres SET TimeZone = 'America/New_York'";
    let (postgres, _session) = with_schema(schema).await;
    let (coalescer, _data) = held(&postgres, "['id']").await;
    for _ in 0..3 {
        store(&coalescer, [incr(row(1), 1).append_capped("list", [Value::Null], 4)]).await;
    }
    let expected = json!({"n": 1234564.0, "day": "2026-02-01", "span": "-1 days +02:00:00",
        "at": {"$time": "0001-01-01T00:00:00Z"}, "list": [null, null, null, null]});
    assert_eq!(fields(&coalescer, row(1)).await, expected);
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn a_new_row_starts_from_its_defaults_however_they_are_spelled() {
    let schema = "CREATE DOMAIN credit AS bigint DEFAULT 100;
        CREATE FUNCTION gift() RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN 100; END';
        CREATE TABLE t (id int PRIMARY KEY, n bigint DEFAULT 100::bigint, a credit, b int DEFAULT 10 * 10,
            c int DEFAULT gift(), tags text[] DEFAULT ARRAY['new'], doc jsonb DEFAULT jsonb_build_object('n', 1),
            plan text DEFAULT 'free', seen timestamptz DEFAULT now(), made timestamptz DEFAULT now(), serial serial)";
    let (postgres, session) = with_schema(schema).await;
    let (coalescer, _data) = held(&postgres, "['id']").await;
    let update = || {
        let update = incr(row(1), -1).incr("a", -1).incr("b", -1).incr("c", -1).add("tags", ["x"]);
        update
            .incr(("doc", "n"), 1)
            .set_if_absent("plan", "paid")
            .max("seen", Timestamp::UNIX_EPOCH)
    };
    let expected = json!({"n": 99, "a": 99, "b": 99, "c": 99, "tags": ["new", "x"], "doc": {"n": 2},
        "plan": "free", "seen": {"$time": "1970-01-01T00:00:00Z"}});
    for (serial, updates) in [(1, vec![update()]), (2, vec![on(1).delete(), update()])] {
        coalescer.write_atomic(updates).await.unwrap();
        assert_eq!(fields(&coalescer, row(1)).await, expected);
        coalescer.flush().await.unwrap();
        let mut stored = fields(&coalescer, row(1)).await;
        let filled = ["made", "serial"].map(|name| stored.as_object_mut().unwrap().remove(name));
        assert_eq!(
            (stored, filled[0].is_some(), &filled[1]),
            (expected.clone(), true, &Some(json!(serial)))
        );
    }
    let taken = coalescer.write(on(2).take("n", 30).returning()).await.unwrap();
    assert_eq!((taken.granted(), taken.value("n")), (Some(true), Some(&Value::Int(70))));
    assert!(!coalescer.take(row(3), "n", 101).await.unwrap());
    assert_eq!(text(&session, "SELECT array_agg(n ORDER BY id) FROM t").await, "{99,70}");
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn what_a_column_takes_for_one_key_is_one_record() {
    let (postgres, session) = with_schema("CREATE EXTENSION citext").await;
    let id = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
    for (kind, [first, second], stored) in [
        ("uuid", [id, &id.to_uppercase()], id),
        ("citext", ["Ann", "ANN"], "Ann"),
        ("char(4)", ["42", "42 "], "42"),
        ("date", ["2026-01-31", "20260131"], "2026-01-31"),
        (
            "timestamp(0)",
            ["2026-01-31T10:00:00.2Z", "2026-01-31T11:00:00+01:00"],
            "2026-01-31 10:00:00",
        ),
    ] {
        let table = format!(
            "DROP TABLE IF EXISTS t; CREATE TABLE t (id {kind} PRIMARY KEY, v text, n int)"
        );
        session.batch_execute(&table).await.unwrap();
        let (coalescer, _data) = held(&postgres, "['id']").await;
        let sets = [(first, "first"), (second, "second"), (first, "third")];
        let once = [first, second].map(|key| incr(row(key), 1).id("once"));
        for update in sets.map(|(key, value)| on(key).set("v", value)).into_iter().chain(once) {
            coalescer.write(update).await.unwrap();
        }
        assert_eq!(fields(&coalescer, row(second)).await, json!({"v": "third", "n": 1}), "{kind}");
        coalescer.flush().await.unwrap();
        let rows =
            text(&session, "SELECT string_agg(concat_ws('|', id::text, v, n), ';') FROM t").await;
        assert_eq!(rows, format!("{stored}|third|1"));
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn totals_stay_exact_where_only_the_index_knows_that_keys_are_equal() {
    let schema = "CREATE COLLATION loose (provider = icu, locale = 'und-u-ks-level1', deterministic = false);
        CREATE TABLE t (id text, n int); CREATE UNIQUE INDEX ON t (id COLLATE loose)";
    let (postgres, session) = with_schema(schema).await;
    let (coalescer, _data) = held(&postgres, "['id']").await;
    for _ in 0..2 {
        store(&coalescer, ["Zoë", "zoe", "ZOE"].map(|key| incr(row(key), 1))).await;
    }
    assert_eq!(text(&session, "SELECT array_agg(n) FROM t").await, "{6}");
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn no_row_is_inserted_ahead_of_an_identity() {
    let schema = "CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, n int); INSERT INTO t DEFAULT VALUES";
    let (postgres, session) = with_schema(schema).await;
    let (coalescer, _data) = held(&postgres, "['id']").await;
    coalescer.write_atomic([incr(row(1), 1), incr(row(2), 1)]).await.unwrap();
    assert_eq!([count(&coalescer, row(1)).await, count(&coalescer, row(2)).await], [Some(1), None]);
    coalescer.flush().await.unwrap();
    assert!(coalescer.dead_letters(0, 1)[0].reason.contains("only the store may generate"));
    session.batch_execute("INSERT INTO t (n) VALUES (7)").await.unwrap();
    assert_eq!(text(&session, "SELECT array_agg(n ORDER BY id) FROM t").await, "{1,7}");
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn any_stored_value_can_be_read_and_stops_no_change_to_its_neighbours() {
    let long = "0.123456789012345678901234567891";
    let doc = format!(
        r#"{{"big": 123456789012345678901234567890, "fine": {long}, "list": [1.10], "odd": {{"$time": 1}}}}"#
    );
    let schema = format!(
        "CREATE TABLE t (id int PRIMARY KEY, n numeric(65, 30), long numeric, nan float8, seen timestamptz,
            until timestamp, grid int[], doc jsonb);
         INSERT INTO t VALUES (1, NULL, {long}, 'NaN', '-infinity', 'infinity', '{{{{1}},{{2}}}}', '{doc}')"
    );
    let (postgres, session) = with_schema(&schema).await;
    let (coalescer, _data) = held(&postgres, "['id']").await;
    let documents = format!(
        "INSERT INTO coalescer_records VALUES ('records', 'k', 'text', '{{\"doc\": {doc}}}')"
    );
    session.batch_execute(&documents).await.unwrap();
    for _ in 0..2 {
        let inside = |update: Update| update.incr(("doc", "n"), 1).append(("doc", "list"), [2]);
        let update = on(1).incr("n", Decimal::new(15, 1)).set_if_absent("long", 1).incr("nan", 1);
        let update = update.max("seen", Timestamp::UNIX_EPOCH).max("until", Timestamp::UNIX_EPOCH);
        store(&coalescer, [inside(update), inside(Update::new("k"))]).await;
    }
    let read = coalescer.get(row(1)).await.unwrap().unwrap();
    let opaque = |json: &str| Value::Opaque(json.into());
    let expected = [
        Decimal::from(3).into(),
        opaque(long),
        opaque("\"NaN\""),
        Timestamp::UNIX_EPOCH.into(),
        opaque("\"infinity\""),
    ];
    assert_eq!(
        ["n", "long", "nan", "seen", "until"].map(|it| read.get(it).unwrap().clone()),
        expected
    );
    assert_eq!(fields(&coalescer, row(1)).await["grid"], json!([[1], [2]]));
    assert_eq!(coalescer.get("k").await.unwrap().unwrap().int(("doc", "n")), Some(2));
    let doc = doc.replace("1.10]", "1.10, 2, 2], \"n\": 2");
    let doc = text(&session, &format!("SELECT '{doc}'::jsonb")).await;
    assert_eq!(text(&session, "SELECT doc FROM t").await, doc);
    assert_eq!(text(&session, "SELECT fields -> 'doc' FROM coalescer_records").await, doc);
    let error = coalescer.write(on(1).set("long", opaque(long))).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn what_the_schema_can_refuse_is_refused_alone() {
    let schema = "CREATE TYPE mood AS ENUM ('good'); CREATE DOMAIN score AS int NOT NULL DEFAULT 0 CHECK (VALUE <= 10);
        CREATE TABLE t (id int PRIMARY KEY, n int NOT NULL, small int2, code varchar(2), price numeric(4, 2), rate real,
            mood mood, device uuid, day date, score score, state varchar(9) CHECK (state IN ('on', 'off')),
            tags varchar(2)[], twice int GENERATED ALWAYS AS (2 * n) STORED, number int GENERATED ALWAYS AS IDENTITY)";
    let (postgres, session) = with_schema(schema).await;
    let (coalescer, _data) = held(&postgres, "['id']").await;
    let bad = [
        on(1).unset("n"),
        on(1).set("small", 32768),
        on(1).max("small", 32768),
        on(1).remove("small", [1]),
        on(1).set("code", "abc"),
        on(1).set("price", 100),
        on(1).set("rate", 1e39),
        on(1).set("mood", "bad"),
        on(1).set("device", "a0eebc99"),
        on(1).set("day", "2026-1-1"),
        on(1).set("day", "today"),
        on(1).set("score", 11),
        on(1).unset("score"),
        on(1).set("state", "ON"),
        on(1).append("tags", ["abc"]),
        on(1).set("twice", 2),
        on(1).set("number", 2),
        on(1).set_if_absent("id", 2),
    ];
    for update in &bad {
        let results = coalescer.write_batch([incr(row(1), 1), update.clone()]).await;
        let kinds = results.into_iter().map(|result| result.err().map(|error| error.kind()));
        assert_eq!(Vec::from_iter(kinds), [None, Some(ErrorKind::Invalid)], "{update:?}");
    }
    let price = [on(1).set("price", 1.5), on(1).incr("price", Decimal::ONE).set("state", "on")];
    store(&coalescer, price).await;
    assert_eq!(text(&session, "SELECT (n, price) FROM t").await, format!("({},2.50)", bad.len()));
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn the_letter_for_an_incomplete_row_names_the_column_that_it_lacks() {
    let (postgres, session) =
        with_schema("CREATE TABLE t (id int PRIMARY KEY, n int, provider text NOT NULL)").await;
    let trigger =
        "CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN new; END';
        CREATE TRIGGER pass BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION pass()";
    for change in ["", trigger] {
        session.batch_execute(change).await.unwrap();
        let (coalescer, _data) = held(&postgres, "['id']").await;
        coalescer.write(incr(row(1), 1)).await.unwrap();
        coalescer.flush().await.unwrap();
        assert_eq!(coalescer.dead_letters(0, 1)[0].field.as_deref(), Some("provider"));
    }
}

const FAMILY: &str = "CREATE TABLE parents (id int PRIMARY KEY, n int);
    CREATE TABLE children (id int PRIMARY KEY REFERENCES parents, n int UNIQUE)";
const FAMILY_MAPPING: &str = "[tables.children]\nkey = ['id']\non_missing = 'create'\n[tables.parents]\nkey = ['id']\non_missing = 'create'\nwindow = '300ms'";

#[test]
#[ignore = "needs PostgreSQL"]
async fn a_constraint_between_rows_is_a_conflict_with_the_linked_tables() {
    let (postgres, _session) = with_schema(FAMILY).await;
    let sink = sink::connect(&config(&postgres.url(), FAMILY_MAPPING).0).unwrap();
    let [parent, child] =
        ["parents", "children"].map(|it| move |id| incr(RecordId::new(it, id), 1));
    let outcomes = sink.write(&flushes([parent(1), parent(2), child(1), child(2), child(3)])).await;
    assert_eq!(outcomes[..3], vec![Outcome::Applied; 3]);
    for outcome in &outcomes[3..] {
        let names_parents = format!("{outcome:?}").contains("[\"parents\"]");
        assert!(matches!(outcome, Outcome::Conflict(_)) && names_parents, "{outcome:?}");
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn a_child_waits_for_the_parent_that_was_accepted_before_it() {
    let (postgres, session) = with_schema(FAMILY).await;
    let (coalescer, _data) = open(&postgres.url(), FAMILY_MAPPING).await;
    let pair = |id| ["parents", "children"].map(|table| incr(RecordId::new(table, id), id));
    let results = coalescer.write_batch((0..50).flat_map(pair)).await;
    assert_eq!(results.iter().find(|result| result.is_err()), None);
    assert_eq!(text(&session, "SELECT count(*) FROM children").await, "50");
    let orphan = coalescer.write(incr(RecordId::new("children", 99), 99)).await;
    assert_eq!(orphan.unwrap_err().kind(), ErrorKind::Rejected);
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn the_sink_learns_a_table_again_when_it_refuses_something() {
    let (postgres, session) =
        with_schema("CREATE TABLE t (id int PRIMARY KEY, n int2, old int)").await;
    let sink = sink::connect(
        &config(&postgres.url(), "[tables.t]\nkey = ['id']\non_missing = 'create'").0,
    )
    .unwrap();
    sink.check().await.unwrap();
    let mut patch = on(1).incr("shares", 1).into_patch(Timestamp::now()).unwrap();
    session.batch_execute("ALTER TABLE t ADD shares int").await.unwrap();
    assert!(sink.prepare(&mut row(1), &mut patch).is_err() && sink.relearn("t").await);
    assert_eq!(sink.prepare(&mut row(1), &mut patch), Ok(()));
    session.batch_execute("ALTER TABLE t ALTER n TYPE bigint").await.unwrap();
    assert_eq!(sink.write(&flushes([incr(row(1), 1 << 40)])).await, [Outcome::Applied]);
    session.batch_execute("ALTER TABLE t DROP old").await.unwrap();
    assert_eq!(sink.read(&row(1), &[]).await.unwrap().record.int("n"), Some(1 << 40));
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn a_column_that_is_added_while_serving_is_accepted() {
    let (postgres, session) = with_schema("CREATE TABLE t (id int PRIMARY KEY)").await;
    let (coalescer, _data) =
        open(&postgres.url(), "[tables.t]\nkey = ['id']\non_missing = 'create'").await;
    assert_eq!(coalescer.write(incr(row(1), 1)).await.unwrap_err().kind(), ErrorKind::Invalid);
    session.batch_execute("ALTER TABLE t ADD n int").await.unwrap();
    until("it is accepted", async || coalescer.write(incr(row(1), 1)).await.is_ok()).await;
    assert_eq!(text(&session, "SELECT n FROM t").await, "1");
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn rows_that_all_fail_a_simple_check_are_found_without_a_transaction_each() {
    let postgres = crate::common::servers::Postgres::start(&[]);
    let session = postgres.session().await;
    let table = "CREATE TABLE stock (id int PRIMARY KEY, n int DEFAULT 0 CHECK (n >= 0))";
    session.batch_execute(table).await.unwrap();
    let (coalescer, _data) =
        crate::shared::open(&postgres.url(), "[tables.stock]\nkey = ['id']").await;
    let transactions =
        async || session.query_one("SELECT txid_current()", &[]).await.unwrap().get::<_, i64>(0);
    let before = transactions().await;
    let update = |key: i64| {
        incr(coalescer::RecordId::new("stock", key), if key % 100 == 0 { 1 } else { -1 })
    };
    assert_eq!(coalescer.write_batch((0..2000).map(update)).await.iter().flatten().count(), 20);
    assert!(transactions().await - before < 500);
    assert_eq!(coalescer.stats().dead_letters, 1980);
    assert_eq!(
        session.query_one("SELECT sum(n) FROM stock", &[]).await.unwrap().get::<_, i64>(0),
        20
    );
}
