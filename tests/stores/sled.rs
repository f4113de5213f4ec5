//! sled, by path and as an open database. It needs no server.

use std::time::Duration;

use coalescer::{Ack, Coalescer, sink::SledSink};

use crate::{
    common::{command::run, *},
    shared,
};

fn url(directory: &tempfile::TempDir) -> String {
    format!("sled://{}", directory.path().display())
}

#[test]
async fn it_conforms() {
    // An instance that is only dropped lets go of sled's lock a moment later.
    shared::conforms_but_for_expiry(&url(&tempfile::tempdir().unwrap())).await;
    shared::judges_expiry(&url(&tempfile::tempdir().unwrap())).await;
}

#[test]
#[ignore = "needs the access log"]
async fn it_gives_the_access_logs_records() {
    shared::gives_the_access_logs_records(&url(&tempfile::tempdir().unwrap())).await;
}

#[test]
fn bench_leaves_nothing_and_dump_is_ordered() {
    let (store, data) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    shared::benches(&url(&store));
    let input = "{\"key\":10,\"incr\":{\"n\":1}}\n{\"key\":9,\"incr\":{\"n\":2}}";
    command::finish(
        &mut command::command(data.path(), &["load", "-", "--sink", &url(&store)]),
        input,
    );
    let dump = run(data.path(), &["dump", "--sink", &url(&store)]);
    assert_eq!(
        Vec::from_iter(dump.out.lines().map(|line| json(line)["key"].take())),
        [9, 10],
        "{dump:?}"
    );
}

#[test]
async fn a_program_shares_its_open_database_and_expired_records_leave_it() {
    let (store, data) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let db = sled::open(&store).unwrap();
    db.insert("own", "data").unwrap();
    let builder =
        Coalescer::builder(data.path()).sink(SledSink::new(db.clone()).unwrap()).window(ms(1));
    let coalescer = builder.open().await.unwrap().with_ack(Ack::Stored);
    let tree = db.open_tree("coalescer").unwrap();
    coalescer
        .write_atomic([incr("a", 2), incr("brief", 1).ttl(Duration::from_secs(1))])
        .await
        .unwrap();
    assert_eq!(tree.get(r#"["records","a"]"#).unwrap().unwrap(), r#"{"n":2}"#);
    until("the sweep", async || {
        coalescer.write(incr("a", 1)).await.is_ok() && tree.scan_prefix("[").count() == 1
    })
    .await;
    assert_eq!(
        (tree.scan_prefix("expiry").count(), db.get("own").unwrap().unwrap()),
        (0, "data".into())
    );
}
