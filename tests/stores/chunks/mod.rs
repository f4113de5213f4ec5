//! Large values, stored in parts.

mod steps;
mod store;

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
};

use coalescer::{Ack, ErrorKind, RecordId, Timestamp, Update, Value};
use futures::future::{join, join_all};

use self::{
    steps::*,
    store::{PART, Store, TOML, Witness, cell_key, record, text},
};
use crate::{
    common::*,
    sender::{Sender, assert_no_start},
    shared::{config, events, open},
};

macro_rules! on_every_store {
    ($($test:ident),* $(,)?) => {
        on_every_store!(redis, "needs Redis": $($test),*);
        on_every_store!(redis_cluster, "needs Redis": $($test),*);
        on_every_store!(aerospike, "needs Aerospike": $($test),*);
    };
    ($store:ident, $needs:literal: $($test:ident),*) => {
        mod $store {$(
            #[test]
            #[ignore = $needs]
            async fn $test() {
                super::$test(super::Store::$store().await).await
            }
        )*}
    };
}

on_every_store!(
    parts_come_and_go_with_their_value,
    parts_expire_with_their_record,
    what_is_denied_or_rejected_leaves_no_parts,
    the_setting_may_change,
    many_records_go_in_one_batch,
    readers_see_whole_versions_while_two_instances_write,
    a_resend_finishes_what_a_crash_left,
    a_late_copy_changes_nothing,
    two_instances_may_meet_at_any_step,
    version_1_still_reads_and_is_tidied,
);

fn noise(bytes: usize) -> Value {
    let mut noise = vec![0; bytes];
    fastrand::fill(&mut noise);
    noise.into()
}

async fn parts_come_and_go_with_their_value(store: Store) {
    let ((coalescer, _data), id) = (open(&store.url(), TOML).await, record());
    let (first, second, forged) = (text(1, 5_000_000), noise(PART + 1), "coalescer1:parts:1-1-1:9");
    let new = || Update::new(&id);
    let steps = [
        (new().set("body", first.clone()).incr("n", 1), Some(first.clone()), 40 + 1),
        (new().set("other", noise(PART)), Some(first.clone()), 40 + 1 + 1),
        (new().set_if_absent("body", second.clone()).unset("other"), Some(first), 40 + 1),
        (new().set("body", second.clone()), Some(second.clone()), 2 + 1),
        (new().set("body", text(2, 4096)), Some(text(2, 4096)), 0),
        (new().set("body", forged), Some(forged.into()), 1 + 1),
        (new().set("body", forged.as_bytes()), Some(forged.as_bytes().into()), 1 + 1),
        (new().unset("body"), None, 0),
        (new().set_if_absent("body", second.clone()), Some(second.clone()), 2 + 1),
        (new().delete().set("body", text(3, 5000)), Some(text(3, 5000)), 1 + 1),
        (new().delete(), None, 0),
    ];
    for (step, (update, body, cells)) in steps.into_iter().enumerate() {
        coalescer.write(update).await.unwrap();
        let record = coalescer.get(&id).await.unwrap().unwrap_or_default();
        assert!(record.get("body") == body.as_ref(), "step {step}");
        assert_eq!(store.cells().await, vec![i64::MAX; cells], "step {step}");
    }

    let error = coalescer.write(new().set("body", noise(50_000_000))).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains("16 MiB"), "{error}");
    let largest = text(4, Update::MAX_BYTES - 1000);
    coalescer.write(new().set("body", largest.clone())).await.unwrap();
    assert!(coalescer.get(&id).await.unwrap().unwrap().get("body") == Some(&largest));
    Witness::new(&store).delete(&id).await;
}

async fn parts_expire_with_their_record(store: Store) {
    let ((coalescer, _data), id) = (open(&store.url(), TOML).await, record());
    let (witness, new) = (Witness::new(&store), || Update::new(&id));
    let updates = [
        new().incr("n", 1).ttl(HOUR),
        new().set("body", text(1, 2 * PART)),
        new().ttl(3 * HOUR),
        new().ttl(HOUR / 2),
        new().never_expire(),
        new().ttl_if_none(2 * HOUR),
        new().expire_at(Timestamp::UNIX_EPOCH),
        new().set("body", text(2, 2 * PART)).expire_at(Timestamp::UNIX_EPOCH),
        new().set("body", text(3, 2 * PART)),
    ];
    for update in updates {
        coalescer.write(update).await.unwrap();
        witness.assert_tidy(&id).await;
    }
    assert_eq!(store.cells().await.len(), 3);
    coalescer.write(new().ttl(ms(1000))).await.unwrap();
    drop(coalescer);
    until("the parts expire", async || store.cells().await.is_empty()).await;
    assert_eq!(witness.body(&id).await, None);
}

async fn what_is_denied_or_rejected_leaves_no_parts(store: Store) {
    let toml = format!("{TOML}\non_reject = 'record'");
    let ((coalescer, _data), id) = (open(&store.url(), &toml).await, record());
    let (mut witness, set) =
        (Witness::new(&store), |n| Update::new(&id).set("body", text(n, PART)));
    coalescer.write(set(1).set("stock", 1).set("name", "x")).await.unwrap();
    let takes = coalescer.write_batch([2, 3].map(|n| set(n).take("stock", 1))).await;
    let granted = Vec::from_iter(takes.iter().map(|receipt| receipt.as_ref().unwrap().granted()));
    assert_eq!(granted, [Some(true), Some(false)]);
    witness.assert_tidy(&id).await;

    let error = coalescer.write(set(4).incr("name", 1)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Rejected);
    assert!(witness.body(&id).await == Some(text(2, PART)));
    witness.assert_tidy(&id).await;

    // The dead letter holds the value itself.
    coalescer.write(Update::new(&id).unset("name")).await.unwrap();
    coalescer.retry_dead_letters(&[coalescer.dead_letters(0, 1)[0].id]).await.unwrap();
    coalescer.flush().await.unwrap();
    assert!(witness.body(&id).await == Some(text(4, PART)));
    witness.assert_tidy(&id).await;
    witness.delete(&id).await;
}

async fn many_records_go_in_one_batch(store: Store) {
    let (coalescer, _data) = open(&store.url(), TOML).await;
    let ids = Vec::from_iter((0..600).map(|_| record()));
    let body = |n: u32| text(n, if n.is_multiple_of(3) { 5000 } else { 50 });
    let sets = ids.iter().zip(0..).map(|(id, n)| Update::new(id).set("body", body(n)).ttl(HOUR));
    coalescer.write_atomic(sets).await.unwrap();
    assert_eq!(store.cells().await.len(), 200 * 2);
    for (record, n) in coalescer.get_many(&ids, &Default::default()).await.unwrap().iter().zip(0..)
    {
        assert!(record.as_ref().unwrap().get("body") == Some(&body(n)), "record {n}");
    }
    coalescer.write_atomic(ids.iter().map(|id| Update::new(id).delete())).await.unwrap();
    assert_eq!((store.cells().await.len(), coalescer.stats().unavailable), (0, 0));
}

async fn the_setting_may_change(store: Store) {
    let (id, log) = (record(), Value::from(events(2_000_000)));
    let with = async |toml: &str, update: Update| {
        let (coalescer, _data) = open(&store.url(), toml).await;
        coalescer.write(update.incr("n", 1)).await.unwrap();
        coalescer.get(&id).await.map(|record| record.unwrap().get("body").unwrap().clone())
    };
    let (new, raised) = (|| Update::new(&id), "[tables.docs]\nchunk_above = '16MiB'");
    let old = text(1, 2 * PART);
    assert!(with("", new().set("body", old.clone())).await.unwrap() == old);
    assert!(with(TOML, new()).await.unwrap() == old && store.cells().await.is_empty());

    let compressing = format!("{TOML}\ncompress_above = '1KiB'");
    assert!(with(&compressing, new().set("body", log.clone())).await.unwrap() == log);
    assert!((2..=4).contains(&store.cells().await.len()), "only what compression leaves");

    with(TOML, new().set("body", old.clone())).await.unwrap();
    assert!(with(raised, new()).await.unwrap() == old && store.cells().await.len() == 3);
    assert!(with(raised, new().set("body", old.clone())).await.unwrap() == old);
    assert_eq!(store.cells().await, [0; 0]);

    // Without the setting, old values are still read and removed.
    with(TOML, new().set("body", old.clone())).await.unwrap();
    assert!(with("", new()).await.unwrap() == old);
    let manifest = store.manifest(&id).await;
    let version = manifest.split(':').nth(2).unwrap();
    store.lose(&id, &format!("parts:{version}:1")).await;
    for toml in [TOML, ""] {
        let error = with(toml, new()).await.unwrap_err();
        assert!(error.to_string().contains("has lost a part"), "{error}");
    }
    with("", new().set("body", "short")).await.unwrap();
    assert_eq!(store.cells().await, [0; 0]);
}

async fn readers_see_whole_versions_while_two_instances_write(store: Store) {
    const BYTES: usize = 8 * PART;
    let (id, mut witness) = (record(), Witness::new(&store));
    let versions = BTreeMap::from_iter((0..=40).map(|n| (i64::from(n), text(n, BYTES))));
    let set = |n: i64| Update::new(&id).set("body", versions[&n].clone()).set("version", n);
    witness.send(set(0)).await;
    let (is_over, (reader, _data)) = (Cell::new(false), open(&store.url(), TOML).await);
    let write = async |first: i64| {
        let (coalescer, _data) = open(&store.url(), TOML).await;
        for n in (first..=40).step_by(2) {
            let update = if n % 3 == 0 { set(n).ttl(HOUR) } else { set(n).never_expire() };
            coalescer.write(update.incr("writes", 1)).await.unwrap();
        }
    };
    let read = async |_| {
        let mut seen = BTreeSet::new();
        while !is_over.get() {
            let record = reader.get(&id).await.unwrap().unwrap();
            let version = record.int("version").unwrap();
            assert!(record.get("body") == Some(&versions[&version]), "version {version}");
            seen.insert(version);
        }
        seen
    };
    let writes = async {
        join(write(1), write(2)).await;
        is_over.set(true);
    };
    let (seen, ()) = join(join_all((0..3).map(read)), writes).await;
    assert!(seen.iter().all(|seen| seen.len() > 1), "{seen:?}");
    assert_eq!(reader.get(&id).await.unwrap().unwrap().int("writes"), Some(40));
    witness.assert_tidy(&id).await;
    witness.delete(&id).await;
}

/// Puts the fixture into the store by the documented names.
async fn version_1_still_reads_and_is_tidied(store: Store) {
    let fixture = json(include_str!("../../fixtures/v1/chunks.json"));
    let (id, manifest) = (record(), fixture["manifest"].as_str().unwrap());
    let mut plain = Sender::new(&store.url(), "");
    plain.send(Update::new(&id).set("body", manifest)).await;
    let mut whole = String::new();
    for (name, cell) in fixture["cells"].as_object().unwrap() {
        let data = cell["data"].as_str().unwrap().repeat(cell["times"].as_u64().unwrap() as usize);
        whole += if name == "parts" { "" } else { &data };
        let stamp = cell["stamp"].as_i64().unwrap();
        let coalescer::Key::Text(key) = &id.key else { panic!() };
        let (name_in_redis, digits) = (format!("{{docs:{key}}}~{name}"), format!("{stamp:019}"));
        let words = ["HSET", &name_in_redis, "stamp", &digits, "data", &data];
        match &store {
            Store::Redis(redis) => redis.try_run::<()>(&words).unwrap(),
            Store::Cluster(it) => {
                assert!(it.0.iter().any(|node| node.try_run::<()>(&words).is_ok()))
            }
            Store::Aerospike(outsider, ..) => {
                let bins = [("stamp", stamp.into()), ("data", data.into_bytes().into())];
                let bins = bins.map(|(name, value)| ::aerospike::Bin::new(name, value));
                let key = cell_key(outsider, key, name);
                outsider.client.put(&Default::default(), &key, &bins).await.unwrap();
            }
        }
    }
    let mut witness = Witness::new(&store);
    assert!(whole.len() == PART + 5 && witness.body(&id).await == Some(whole.into()));
    witness.send(Update::new(&id).ttl(HOUR)).await;
    witness.assert_tidy(&id).await;
    witness.delete(&id).await;
}

#[test]
#[ignore = "needs Redis"]
async fn replicas_answer_only_for_other_tables() {
    let master = replicated::master(&[]);
    let replica = replicated::replica(master.port, &[]);
    let toml = format!("redis.read_from = 'replicas'\n{TOML}");
    let ((coalescer, _data), id) = (open(&master.url(), &toml).await, record());
    coalescer.write(Update::new(&id).set("body", text(1, PART))).await.unwrap();
    coalescer.write(incr("small", 1)).await.unwrap();
    until("the replica answers", async || {
        count(&coalescer, "small").await == Some(1) && replicated::reads(&replica) > 0
    })
    .await;
    let reads = replicated::reads(&replica);
    assert!(coalescer.get(&id).await.unwrap().unwrap().get("body") == Some(&text(1, PART)));
    assert_eq!(replicated::reads(&replica), reads);
}

#[test]
#[ignore = "needs Redis"]
async fn replies_may_be_cut() {
    let store = Store::redis().await;
    let Store::Redis(redis) = &store else { panic!() };
    let (proxy, id) = (proxy::Proxy::start(0, redis.port).await, record());
    let (coalescer, _data) = open(&format!("redis://127.0.0.1:{}", proxy.port), TOML).await;
    let (witness, mut writes) = (Witness::new(&store), 0);
    proxy.cut_one_in(25);
    while proxy.cuts() < 30 {
        writes += 1;
        let update = Update::new(&id).set("body", text(writes, 3 * PART)).incr("n", 1);
        coalescer.write(update.ttl(writes * HOUR)).await.unwrap();
        assert!(witness.body(&id).await == Some(text(writes, 3 * PART)));
        witness.assert_tidy(&id).await;
    }
    proxy.cut_one_in(0);
    assert_eq!(count(&coalescer, &id).await, Some(writes.into()));
}

#[test]
#[ignore = "needs Redis"]
async fn a_plain_redis_string_is_chunked_too() {
    let store = Store::redis().await;
    let toml = format!("{TOML}\nkind = 'string'\nkey_template = 'page:{{{{key}}}}'");
    let ((coalescer, _data), id) = (open(&store.url(), &toml).await, RecordId::new("docs", 7));
    for value in [text(1, 2 * PART), noise(2 * PART)] {
        coalescer.write(Update::new(&id).set("value", value.clone())).await.unwrap();
        assert!(coalescer.get(&id).await.unwrap().unwrap().get("value") == Some(&value));
        assert_eq!(store.cells().await.len(), 3);
    }
    coalescer.write(Update::new(&id).delete()).await.unwrap();
    assert_eq!(store.cells().await, [0; 0]);
}

#[test]
#[ignore = "needs Redis"]
async fn a_list_of_parts_from_a_later_release_is_left_alone_and_delays_no_other_record() {
    let store = Store::redis().await;
    let Store::Redis(redis) = &store else { panic!() };
    let fixture = json(include_str!("../../fixtures/v1/chunks.json"));
    let later = fixture["cells"]["parts"]["data"].as_str().unwrap().replace("n\":1", "n\":2");
    redis.try_run::<()>(&["HSET", "{docs:new}~parts", "data", &later]).unwrap();
    let (coalescer, _data) = open(&store.url(), TOML).await;
    let set = |key| Update::new(RecordId::new("docs", key)).set("body", text(1, 5000));
    coalescer.with_ack(Ack::Durable).write(set("new")).await.unwrap();
    until("it waits", async || {
        coalescer.stats().store_error.is_some_and(|why| why.contains("from a later release"))
    })
    .await;
    coalescer.write(set("other")).await.unwrap();
    assert_eq!(redis.run::<String>("HGET {docs:new}~parts data"), later);
}

#[test]
async fn settings_that_cannot_be_exact_stop_the_start() {
    let (port, directory) = (servers::free_port(), servers::scratch());
    let (redis, aerospike) =
        (&format!("redis://127.0.0.1:{port}"), &format!("aerospike://127.0.0.1:{port}/test"));
    let sqlite = &format!("sqlite://{}/store.db", directory.path().display());
    let cases = [
        (redis, "chunk_above = 100", "at least 1KiB"),
        (redis, "chunk_above = '4KiB'\nkind = 'list'", "a hash or a string"),
        (aerospike, "chunk_above = '4KiB'\nplain_delete = true", "plain_delete"),
        (sqlite, "chunk_above = '4KiB'", "does not apply"),
    ];
    for (url, settings, why) in cases {
        let (config, _data) = config(url, &format!("[tables.docs]\n{settings}"));
        assert_no_start(config, &["tables.docs", "chunk_above", why]).await;
    }
}
