//! Users' keys and values stay out of the log, and out of other users' reach.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use coalescer::{Ack, RecordId};

use crate::common::{command, service::Service, *};

const KEY: &str = "sk-live-4f9a81c2";

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

fn assert_private(path: &Path) {
    assert_eq!(mode(path), if path.is_dir() { 0o700 } else { 0o600 }, "{}", path.display());
    fs::read_dir(path).into_iter().flatten().for_each(|it| assert_private(&it.unwrap().path()));
}

#[test]
async fn the_data_directory_is_closed_to_other_users() {
    let home = tempfile::tempdir().unwrap();
    let data = home.path().join("new/data");
    let coalescer = coalescer::Coalescer::builder(&data).open().await.unwrap();
    coalescer.with_ack(Ack::Stored).write(incr(KEY, 1)).await.unwrap();
    assert!(data.join("store.db-wal").exists());
    assert_private(&data);
}

#[test]
fn an_open_data_directory_is_closed_unless_it_is_shared_on_purpose() {
    let home = tempfile::tempdir().unwrap();
    let (data, line) = (home.path(), r#"{"key":1,"incr":{"n":1}}"#);
    let load_with = |directories, store| {
        for (name, mode) in [("", directories), ("journal", directories), ("store.db", store)] {
            fs::set_permissions(data.join(name), fs::Permissions::from_mode(mode)).unwrap();
        }
        assert_eq!(command::load(data, line).status, 0);
        ["", "journal", "store.db"].map(|name| mode(&data.join(name)))
    };
    command::load(data, line);
    assert_eq!(load_with(0o755, 0o644), [0o700, 0o700, 0o600]);
    assert_eq!(load_with(0o750, 0o640), [0o750, 0o750, 0o640]);
    fs::write(data.join("notes.txt"), "").unwrap();
    assert_eq!(load_with(0o755, 0o644), [0o755, 0o700, 0o600]);
}

#[test]
async fn a_hot_key_is_whole_in_top_and_masked_in_the_log() {
    for (setting, is_logged) in [("", false), ("log_keys = true", true)] {
        let service = Service::start(&format!("{setting}\nmonitor.period = '200ms'"));
        let client = service.client();
        until("it is hot in the log and in top", async || {
            client.write_batch((0..1000).map(|_| incr(KEY, 1))).await;
            let is_in_top = async { client.top().await.unwrap().writes.len() == 1 };
            service.log().contains("a record is hot") && is_in_top.await
        })
        .await;
        let log = service.log();
        assert_eq!((log.contains(KEY), log.contains("sk-l…")), (is_logged, !is_logged), "{log}");
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn a_key_that_is_locked_or_refused_is_masked_in_the_log() {
    let postgres = servers::Postgres::start(&[]);
    let session = postgres.session().await;
    let tables = format!(
        "CREATE TABLE keys (id text PRIMARY KEY, n int DEFAULT 0); INSERT INTO keys VALUES ('{KEY}');
         CREATE TABLE devices (id uuid PRIMARY KEY, n int DEFAULT 0)"
    );
    session.batch_execute(&tables).await.unwrap();
    let mapping = "tables.keys.key = ['id']\ntables.devices.key = ['id']";
    let service = Service::start(&format!("sink = '{}'\n{mapping}", postgres.url()));
    session.batch_execute("BEGIN; SELECT FROM keys FOR UPDATE").await.unwrap();
    let updates = ["keys", "devices"].map(|table| incr(RecordId::new(table, KEY), 1));
    until("both are in the log", async || {
        service.client().write_batch(updates.clone()).await;
        ["key_busy", "expected a uuid"].iter().all(|words| service.log().contains(words))
    })
    .await;
    assert!(!service.log().contains(KEY), "{}", service.log());
    assert!(service.fetch("/status.json").1.contains(KEY));
}
