//! Holds, periods and batches on tables that the application has.

use std::time::Duration;

use coalescer::{Bound, ErrorKind, Update};

use super::scenarios::{LONG, are_granted};
use crate::{common::*, shared::open, sql_store::Store};

pub const MAPPING: &str = "[tables.api_keys]\nkey = ['id']\non_missing = 'skip'
    reset = { fields = ['spend'], every = 'month' }
    [tables.teams]\nkey = ['id']\non_missing = 'skip'";

pub async fn create(store: &Store) -> crate::sql_store::Session {
    let session = store.session().await;
    for table in ["api_keys", "teams"] {
        let _ = session.rows(&format!("DROP TABLE {table}")).await;
        let columns = "budget bigint, spend bigint NOT NULL DEFAULT 0 CHECK (spend >= 0), since timestamp NULL";
        session.run(&format!("CREATE TABLE {table} (id bigint PRIMARY KEY, {columns})")).await;
    }
    session.run("INSERT INTO teams (id, budget) VALUES (1, 100)").await;
    session
        .run("INSERT INTO api_keys VALUES (1, 10, 10, '2020-01-01 00:00:00'), (2, NULL, 5, NULL)")
        .await;
    session
}

fn charges(key: i64, amount: i64) -> [Update; 2] {
    [("api_keys", key), ("teams", 1)]
        .map(|(table, key)| Update::new(key).table(table).incr("spend", amount))
}

fn holds(key: i64, id: &str, amount: i64, ttl: Duration) -> [Update; 2] {
    charges(key, amount).map(|it| it.at_most("spend", Bound::field("budget")).hold(id, ttl))
}

pub async fn every_scenario(store: &Store) {
    let session = create(store).await;
    let spends = async || {
        session.run("SELECT spend FROM (SELECT id, spend FROM api_keys UNION ALL SELECT 9, spend FROM teams) AS t ORDER BY id").await
    };
    let (a, _a) = open(&store.url(), MAPPING).await;
    assert!(are_granted(&a.write_atomic(holds(1, "a", 8, LONG)).await.unwrap()));
    assert!(are_granted(&a.write_atomic(holds(2, "b", 50, LONG)).await.unwrap()));
    assert_eq!(spends().await, "8, 55, 58");
    let unknown = a.write_atomic(holds(3, "c", 1, LONG)).await.unwrap();
    assert_eq!((unknown[0].missing(), unknown[1].granted()), (true, Some(false)));

    // The team still pays for a key that was removed during its request.
    session.run("DELETE FROM api_keys WHERE id = 1").await;
    let settled = a.write_atomic(charges(1, 3).map(|it| it.settle("a"))).await.unwrap();
    assert_eq!(
        (settled[0].missing(), settled[1].missing(), spends().await),
        (true, false, "55, 53".into())
    );

    // Undoing it would break the CHECK, and it must not stand in every later limit's way.
    a.write(Update::new(1).table("teams").incr("spend", 40).hold("d", ms(1000))).await.unwrap();
    session.run("UPDATE teams SET spend = 20").await;
    outlast(ms(1000)).await;
    let limit = Update::new(1).table("teams").incr("spend", 0).at_most("spend", 20);
    until("it is dropped", async || a.write(limit.clone()).await.is_ok()).await;
    session.run("UPDATE teams SET spend = 53").await;

    if !matches!(store, Store::Sqlite(_)) {
        session.run("INSERT INTO api_keys (id) VALUES (4)").await;
        let locker = store.session().await;
        locker.run("BEGIN").await;
        locker.run("SELECT id FROM api_keys WHERE id = 2 FOR UPDATE").await;
        let (hasty, mut patient) =
            (a.with_max_wait(ms(300)), Box::pin(a.write_atomic(holds(2, "e", 1, LONG))));
        let others = async {
            let refusal = hasty.write_atomic(holds(2, "f", 1, LONG)).await.unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::Unavailable);
            assert!(are_granted(&a.write_atomic(holds(4, "g", 2, LONG)).await.unwrap()));
        };
        tokio::select! {
            () = others => {}
            _ = &mut patient => panic!("it has passed the lock"),
        }
        locker.run("ROLLBACK").await;
        assert!(are_granted(&patient.await.unwrap()));
        assert_eq!(spends().await, "56, 2, 56");
    }

    let outbox = format!("outbox = true\n{MAPPING}");
    store.migrate(&outbox, &[]).await;
    session.send(&[r#"{"table":"api_keys","key":2,"settle":"b","incr":{"spend":1}}"#; 2]).await;
    store.ok(&outbox, &["flush"]);
    let expected = if matches!(store, Store::Sqlite(_)) { "6" } else { "7" };
    assert_eq!(session.run("SELECT spend FROM api_keys WHERE id = 2").await, expected);

    let refusal = store.run(&MAPPING.replace("every", "since = 'budget', every"), &["flush"]);
    assert!(refusal.status != 0 && refusal.err.contains("timestamps"), "{refusal:?}");
}
