//! `7` and `"7"` are one key from every way in, and what an earlier release stored stays whole.

use std::sync::Arc;

use coalescer::{Ack, Coalescer, Key, RecordId, Update, sink::Sink};
use serde_json::json;

use crate::{
    common::{
        command,
        resp::Front,
        servers::{mysql::Mysql, *},
        *,
    },
    earlier::{connect, open, open_at},
    shared::fresh,
};

fn at(table: &str, key: impl Into<Key>) -> RecordId {
    RecordId::new(table, key)
}

async fn stored(store: &Arc<dyn Sink>, id: RecordId) -> Option<i64> {
    store.read(&id, &[]).await.unwrap().record.int("n")
}

async fn write_all(coalescer: &Coalescer, updates: impl IntoIterator<Item = Update>) {
    coalescer.write_batch(updates).await.into_iter().for_each(|result| drop(result.unwrap()));
}

/// With the real service, whose window is so long that nothing is stored unless it is flushed.
async fn every_way_in_leads_to_one_record(sink: &str) {
    let front = Front::start(&format!("{sink}\nwindow = '5s'\n[tables.posts]"));
    let (service, mut talk) = (&front.service, front.talk());
    let update = r#"{"table":"posts","key":7,"incr":{"likes":100}}"#;
    assert_eq!(http::call(service.port, "POST /v1/updates", http::JSON, update).await.status, 200);
    assert_eq!(service.run(&["flush"], "").status, 0);
    assert_eq!(talk.run("HINCRBY posts:7 likes 1"), "101");

    let load = ["load", "-", "--table", "days", "--key", "id", "--key", "day", "--count", "n"];
    for input in ["{\"id\":7,\"day\":1}\n", "id,day\n7,1\n007,1\n+7,1\n"] {
        let loaded = service.run(&load, input);
        assert_eq!(loaded.status, 0, "{loaded:?}");
    }
    let get = |table, key| json(&service.run(&["get", key, "--table", table], "").out);
    assert_eq!(get("posts", "7")["fields"], json!({"likes": 101}));
    assert_eq!(get("posts", "\"7\"")["fields"], json!({"likes": 101}));
    for (key, n) in [("[7,1]", 2), (r#"["7",1]"#, 2), (r#"["007",1]"#, 1), (r#"["+7","1"]"#, 1)] {
        assert_eq!(get("days", key)["fields"]["n"], n, "{key}");
    }
}

async fn what_an_earlier_release_left_stays_whole(url: &str) {
    let (store, split) = (connect(url, ""), "tables.sets.split.fans = 4");
    let (earlier, _data) = open(&store, split, true).await;
    // More than a page of keys.
    write_all(&earlier, (0..10_050).map(|id| incr(at("csv", id.to_string()), 1))).await;
    let counts =
        [(7.into(), 100), ("7".into(), 1), ("8".into(), 5), (Key::Int(9), 6), (10.into(), 1)];
    write_all(&earlier, counts.map(|(key, n)| incr(at("mixed", key), n))).await;
    write_all(&earlier, [incr(at("pairs", ("1", 2)), 3), incr(at("pairs", (3, "4")), 4)]).await;
    let fans = |key: Key, fan| Update::new(at("sets", key)).add("fans", [fan]);
    write_all(&earlier, [fans(1.into(), "ann"), fans("1".into(), "bob"), fans("2".into(), "cy")])
        .await;
    drop(earlier);

    // It ends with both spellings pending: of twins, of a stored key, and of a new one.
    let data = tempfile::tempdir().unwrap();
    let builder = || Coalescer::builder(data.path()).window(HOUR).with(|it| it.max_window = HOUR);
    let earlier = open_at(&store, builder(), true).await.with_ack(Ack::Durable);
    let both = |id: i64| [incr(at("mixed", id), 10), incr(at("mixed", id.to_string()), 20)];
    write_all(&earlier, [7, 8, 11].into_iter().flat_map(both)).await;
    drop(earlier);

    let (pending, (other, _data)) =
        (open_at(&store, builder(), false).await, open(&store, split, false).await);
    for coalescer in [&pending, &other] {
        for (id, integer, text) in [(7, 110, 21), (8, 35, 35), (9, 6, 6), (11, 30, 30)] {
            assert_eq!(count(coalescer, at("mixed", id)).await, Some(integer), "{id}");
            assert_eq!(count(coalescer, at("mixed", id.to_string())).await, Some(text), "{id}");
        }
    }
    let more = [
        at("csv", 9999),
        at("csv", 20_000),
        at("pairs", (1, "2")),
        at("pairs", ("3", 4)),
        at("mixed", "7"),
    ];
    write_all(&other, more.map(|id| incr(id, 1))).await;
    for (id, n) in [
        (at("csv", "9999"), Some(2)),
        (at("csv", 9999), None),
        (at("csv", "20000"), Some(1)),
        (at("pairs", ("1", 2)), Some(4)),
        (at("pairs", (3, "4")), Some(5)),
        (at("mixed", "7"), Some(22)),
        (at("mixed", 7), Some(110)),
    ] {
        assert_eq!(stored(&store, id.clone()).await, n, "{id}");
    }
    write_all(&other, [fans(2.into(), "di"), fans("1".into(), "eve")]).await;
    for (key, fans) in [
        (Key::Int(1), json!(["ann"])),
        ("1".into(), json!(["bob", "eve"])),
        (2.into(), json!(["cy", "di"])),
    ] {
        assert_eq!(fields(&other, at("sets", key)).await["fans"], fans);
    }
    other.write(Update::new(at("mixed", 8)).delete()).await.unwrap();
    assert_eq!(stored(&store, at("mixed", "8")).await, None);
    assert_eq!([pending.dead_letters(0, 1), other.dead_letters(0, 1)], [[], []]);
}

#[test]
async fn on_the_default_store() {
    every_way_in_leads_to_one_record("").await;
    let data = tempfile::tempdir().unwrap();
    what_an_earlier_release_left_stays_whole(&format!("sqlite://{}/db", data.path().display()))
        .await;
}

#[test]
async fn on_sled() {
    let [first, second] = [scratch(), scratch()];
    every_way_in_leads_to_one_record(&format!("sink = 'sled://{}'", first.path().display())).await;
    what_an_earlier_release_left_stays_whole(&format!("sled://{}", second.path().display())).await;
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn on_postgres() {
    let server = Postgres::start(&[]);
    what_an_earlier_release_left_stays_whole(&server.url()).await;
    every_way_in_leads_to_one_record(&format!("sink = '{}'", server.url())).await;
}

#[test]
#[ignore = "needs MySQL"]
async fn on_mysql() {
    let server = Mysql::start(&[]);
    what_an_earlier_release_left_stays_whole(&server.url()).await;
    every_way_in_leads_to_one_record(&format!("sink = '{}'", server.url())).await;
}

#[test]
#[ignore = "needs Redis"]
async fn on_redis() {
    let server = Redis::start(&[]);
    every_way_in_leads_to_one_record(&format!("sink = '{}'", server.url())).await;
}

#[test]
#[ignore = "needs Aerospike"]
async fn on_aerospike_no_way_in_guesses_the_type() {
    let (url, table) = (aerospike_url(), fresh("t"));
    let settings = format!("sink = '{url}'\n[tables.{table}]");
    let front = Front::start(&settings);
    let (client, service) = (front.service.client().with_ack(Ack::Stored), &front.service);
    client.write(incr(at(&table, 7), 100)).await.unwrap();
    let get = |key| service.run(&["get", key, "--table", &table], "");
    let load = |flags: &[&str], input| {
        let load = ["load", "-", "--table", &table, "--key", "id", "--count", "n"];
        service.run(&[&load, flags].concat(), input)
    };
    let refused = load(&[], "id\n7\n");
    assert!(refused.status != 0 && refused.err.contains("--types"), "{refused:?}");
    let reply = front.talk().run(&format!("HINCRBY {table}:7 n 1; HINCRBY {table}:07 n 1"));
    assert!(
        reply.starts_with("-ERR") && reply.contains("key_type") && reply.ends_with("; 1"),
        "{reply}"
    );
    assert_eq!(load(&["--types", "id=integer"], "id\n7\n").status, 0);
    assert_eq!(json(&get("7").out)["fields"]["n"], 101);

    assert_eq!(load(&[], "{\"id\":\"7\"}\n").status, 0);
    assert_eq!(json(&get("\"7\"").out)["fields"]["n"], 1);
    assert!(get("7").err.contains("key_type"));
    let path = format!("GET /v1/records/{table}/7");
    assert_eq!(http::call(service.port, &path, "", "").await.status, 400);
    client.flush().await.unwrap();

    for (key_type, reply) in [("integer", "102"), ("text", "2")] {
        let front = Front::start(&format!("{settings}\nkey_type = '{key_type}'"));
        assert_eq!(front.talk().run(&format!("HINCRBY {table}:7 n 1")), reply);
        assert_eq!(http::call(front.service.port, &path, "", "").await.status, 200);
    }
}

#[test]
async fn pending_updates_keep_their_order_and_share_ids_across_spellings() {
    let data = tempfile::tempdir().unwrap();
    let builder = Coalescer::builder(data.path()).window(HOUR).with(|it| it.max_window = HOUR);
    let coalescer = builder.open().await.unwrap();
    write_all(&coalescer, [incr(7, 5), Update::new("7").set("n", 1), incr(7, 2).id("a")]).await;
    assert!(coalescer.write(incr("7", 2).id("a")).await.unwrap().duplicate);
    assert_eq!((count(&coalescer, "7").await, count(&coalescer, "07").await), (Some(3), None));
}

#[test]
async fn the_commands_show_twins_apart_until_they_are_joined() {
    let data = tempfile::tempdir().unwrap();
    let url = format!("sqlite://{}/store.db", data.path().display());
    let (earlier, _data) = open(&connect(&url, ""), "", true).await;
    write_all(&earlier, [incr(7, 100), incr("7", 1)]).await;
    let run = |args: &[&str]| command::run(data.path(), args);
    let line =
        |key, n| format!("{{\"table\":\"records\",\"key\":{key},\"fields\":{{\"n\":{n}}}}}\n");
    let (integer, text) = (run(&["get", "7"]), run(&["get", "\"7\""]));
    assert_eq!([integer.out, text.out], [line("7", 100), line("\"7\"", 1)]);
    assert_eq!(run(&["dump"]).out, line("7", 100) + &line("\"7\"", 1));

    let join = r#"{"key":7,"incr":{"n":1}}
        {"key":"7","delete":true}
        {"table":"coalescer_layout","key":"survey","delete":true}"#;
    assert_eq!(command::load(data.path(), join).status, 0);
    assert_eq!(run(&["get", "\"7\""]).out, line("7", 101));
}
