//! An instance without a table's layout gives the whole value, or refuses.

use coalescer::{Ack, Coalescer, ErrorKind, RecordId, Update, Value};
use serde_json::json;

use crate::{
    common::{
        servers::{mysql::Mysql, *},
        *,
    },
    earlier::{connect, open},
    shared::{self, events, fresh},
};

fn assert_names_the_split(error: &coalescer::Error) {
    assert!(error.to_string().contains("split = { \"fans\" = 4 }"), "{error}");
}

/// One instance has been running all along, unless the data is an earlier release's.
async fn splits_are_refused_and_compression_is_undone(url: &str, is_earlier: bool) {
    let (store, table, text) = (connect(url, ""), fresh("t"), events(20_000));
    let (id, packed) = (RecordId::new(&table, 7), RecordId::new(format!("{table}z"), 7));
    let mut lacking = Vec::new();
    for _ in 0..if is_earlier { 0 } else { 2 } {
        lacking.push(open(&store, "", false).await);
        assert_eq!(lacking[0].0.get(&id).await, Ok(None));
    }
    let toml = format!("tables.{table}.split.fans = 4\ntables.{table}z.compress_above = '1KiB'");
    let (writer, _data) = open(&store, &toml, is_earlier).await;
    writer
        .write(Update::new(&id).add("fans", ["ann", "bob", "cy"]).set("title", "a"))
        .await
        .unwrap();
    writer.write(Update::new(&packed).set("log", &text).append("logs", [&text])).await.unwrap();
    lacking.push(open(&store, "", false).await);

    for (place, (other, _)) in lacking.iter().enumerate() {
        if place == 0 {
            assert_names_the_split(&other.get(&id).await.unwrap_err());
        }
        let it = || Update::new(&id);
        for update in
            [it().delete(), it().remove("fans", ["ann"]), it().set("fans", 1), it().unset("fans")]
        {
            assert_names_the_split(&other.write(update).await.unwrap_err());
        }
        // By now it knows, so nothing is accepted.
        let refused = other.with_ack(Ack::Durable).write(it().add("fans", ["di"])).await;
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::Invalid);
        other.write(it().set("title", "b")).await.unwrap();
        assert!(fields(other, &packed).await == json!({"log": text, "logs": [text]}));
    }
    assert_eq!(fields(&writer, &id).await, json!({"fans": ["ann", "bob", "cy"], "title": "b"}));

    // Bytes that are themselves a compressed value come back as they went in.
    let mut spelled = packed.clone();
    store.prepare(&mut spelled, &mut Default::default()).unwrap();
    let frames = store.read(&spelled, &[]).await.unwrap().record.get("log").cloned().unwrap();
    assert!(matches!(frames, Value::Bytes(_)));
    let (other, copy) = (&lacking[0].0, fresh("copy"));
    other.write(Update::new(&copy).set("log", frames.clone())).await.unwrap();
    assert_eq!(other.get(&copy).await.unwrap().unwrap().get("log"), Some(&frames));
}

async fn on_new_and_earlier_data(url: &str) {
    for is_earlier in [true, false] {
        splits_are_refused_and_compression_is_undone(url, is_earlier).await;
    }
}

#[test]
async fn on_sqlite() {
    let data = scratch();
    on_new_and_earlier_data(&format!("sqlite://{}/db", data.path().display())).await;
}

#[test]
async fn on_sled() {
    for is_earlier in [true, false] {
        let data = scratch();
        let url = format!("sled://{}", data.path().display());
        splits_are_refused_and_compression_is_undone(&url, is_earlier).await;
    }
}

#[test]
#[ignore = "needs PostgreSQL and MySQL"]
async fn on_sql_servers() {
    on_new_and_earlier_data(&Postgres::start(&[]).url()).await;
    on_new_and_earlier_data(&Mysql::start(&[]).url()).await;
}

#[test]
#[ignore = "needs Redis"]
async fn on_redis() {
    on_new_and_earlier_data(&Redis::start(&[]).url()).await;
    on_new_and_earlier_data(&RedisCluster::start().url()).await;
}

#[test]
#[ignore = "needs Aerospike"]
async fn on_aerospike() {
    splits_are_refused_and_compression_is_undone(&aerospike_url(), false).await;
}

#[test]
#[ignore = "needs Redis"]
async fn chunks_are_read_renewed_and_removed_without_the_setting() {
    for is_earlier in [true, false] {
        let (redis, text) = (Redis::start(&[]), events(300_000));
        let (url, toml) = (redis.url(), "tables.docs.chunk_above = '1KiB'");
        let running = shared::open(&url, "").await;
        let (writer, _data) = open(&connect(&url, toml), toml, is_earlier).await;
        let doc = |key| Update::new(RecordId::new("docs", key));
        for key in ["set", "unset", "delete", "renew"] {
            writer.write(doc(key).set("body", &text).ttl(HOUR)).await.unwrap();
        }
        let (other, _data) = if is_earlier { shared::open(&url, "").await } else { running };
        let parts = |key| redis.run::<Vec<String>>(&format!("KEYS {{docs:{key}}}~parts*"));
        for update in
            [doc("delete").delete(), doc("set").set("body", "a"), doc("unset").unset("body")]
        {
            other.write(update).await.unwrap();
        }
        other.write(doc("renew").never_expire()).await.unwrap();
        assert_eq!(["set", "unset", "delete", "renew"].map(|key| parts(key).len()), [0, 0, 0, 4]);
        assert!(parts("renew").iter().all(|key| redis.run::<i64>(&format!("TTL {key}")) == -1));
        assert!(fields(&other, RecordId::new("docs", "renew")).await == json!({"body": text}));

        let lookalike = "coalescer1:parts:1-1-1:5";
        other.write(Update::new(RecordId::new("plain", 1)).set("body", lookalike)).await.unwrap();
        assert_eq!(fields(&other, RecordId::new("plain", 1)).await["body"], lookalike);
    }
}

#[test]
async fn what_was_accepted_without_a_split_is_not_stored_beside_it() {
    let (store, data) = (scratch(), scratch());
    let url = format!("sqlite://{}/db", store.path().display());
    let builder = || Coalescer::builder(data.path()).sink_url(&url).window(ms(1));
    let lacking = builder().open().await.unwrap().with_ack(Ack::Stored);
    let (writer, _data) = shared::open(&url, "tables.records.split.fans = 4").await;
    writer.write(Update::new("k").add("fans", ["ann"])).await.unwrap();
    lacking.write(Update::new("k").delete()).await.unwrap_err();
    drop(lacking);

    let split = |table: &mut coalescer::config::Table| _ = table.split.insert("fans".into(), 4);
    let builder = builder().table("records", split).with(|it| it.change_store = true);
    let mended = builder.open().await.unwrap();
    let refused = mended.retry_dead_letters(&[mended.dead_letters(0, 1)[0].id]).await.unwrap_err();
    assert!(refused.to_string().contains("send it anew"), "{refused}");
    assert_eq!(fields(&mended, "k").await, json!({"fans": ["ann"]}));
}

#[test]
async fn a_dump_has_no_compressed_value_and_no_note() {
    let (store, data, text) = (scratch(), scratch(), events(20_000));
    let path = store.path().display();
    for url in [format!("sqlite://{path}/db"), format!("sled://{path}/sled")] {
        let toml = "tables = { records.compress_above = '1KiB', sets.split.fans = 4 }";
        let (writer, _data) = shared::open(&url, toml).await;
        writer.write(Update::new("k").set("log", &text)).await.unwrap();
        writer.shutdown(HOUR).await.unwrap();
        drop(writer);
        let dump = command::run(data.path(), &["dump", "--sink", &url]);
        assert!(json(&dump.out)["fields"] == json!({"log": text}), "{}", dump.err);
    }
}

#[test]
async fn a_split_is_forgotten_with_its_note() {
    let store = scratch();
    let url = format!("sqlite://{}/db", store.path().display());
    drop(shared::open(&url, "tables.records.split.fans = 4").await);
    let (other, _data) = shared::open(&url, "").await;
    assert_names_the_split(&other.get("k").await.unwrap_err());
    let note = RecordId::new("coalescer_layout", ("records", "fans"));
    other.write(Update::new(note).delete()).await.unwrap();
    until("it may", async || other.write(Update::new("k").add("fans", [1])).await.is_ok()).await;
    assert_eq!(fields(&other, "k").await, json!({"fans": [1]}));
}
