//! The outbox and declared counters. Each scenario runs on every SQL store.

mod counters;
mod differential;
mod rows;

use crate::{
    common::servers::{Postgres, mysql::Mysql},
    sql_store::Store,
};

async fn every_scenario(store: Store) {
    rows::apply_once_and_in_order(&store).await;
    rows::bad_ones_become_letters_alone(&store).await;
    counters::follow_their_rows(&store).await;
    counters::are_filled_and_mended_by_a_recount(&store).await;
    counters::refuse_what_is_not_exact(&store).await;
    counters::survive_a_key_that_is_used_again(&store).await;
    counters::change_at_once_in_tests(&store).await;
    if !matches!(store, Store::Sqlite(_)) {
        rows::a_lock_or_an_open_transaction_delays_only_its_own(&store).await;
    }
}

#[test(flavor = "multi_thread")]
async fn on_sqlite() {
    every_scenario(Store::sqlite()).await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn on_postgres() {
    every_scenario(Store::Postgres(Postgres::start(&[]), None)).await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs MariaDB or MySQL"]
async fn on_mysql() {
    every_scenario(Store::Mysql(Mysql::start(&[]))).await;
}

#[test]
async fn tables_of_version_1_open_whole() {
    let store = Store::sqlite();
    let crate::sql_store::Session::Sqlite(db) = store.session().await else { unreachable!() };
    db.lock().unwrap().execute_batch(include_str!("../../fixtures/v1/outbox.sql")).unwrap();
    store.ok("outbox = true", &["flush"]);
    assert!(store.ok("outbox = true", &["get", "k"]).contains(r#""n":2"#));
    assert!(store.ok("outbox = true", &["dead-letters", "list"]).contains(r#"{\"key\":1}x"#));
}
