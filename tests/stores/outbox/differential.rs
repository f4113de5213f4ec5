//! Random transactions from many connections, while instances die and the store restarts.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use fastrand::Rng;

use super::counters::{self, SETTINGS, WRONG};
use crate::sql_store::{Session, Store};
use crate::{
    common::{
        servers::{Postgres, mysql::Mysql},
        service::Service,
        *,
    },
    postgres_access::logins::pgbouncer,
};

fn statement(rng: &mut Rng) -> String {
    let (like, post, amount) = (rng.u32(..400), rng.u32(1..12), rng.i32(-50..50));
    match rng.u8(..24) {
        0..9 => format!(
            "INSERT INTO likes (id, post_id, amount) SELECT {like}, id, {amount} FROM posts WHERE id = {post}"
        ),
        9..12 => format!("DELETE FROM likes WHERE id BETWEEN {like} AND {like} + 9"),
        12..14 => format!("UPDATE likes SET post_id = nullif({post}, 5) WHERE id = {like}"),
        14..16 => format!(
            "UPDATE likes SET amount = amount + {amount} WHERE id BETWEEN {like} AND {like} + 30"
        ),
        16..18 => {
            format!("UPDATE likes SET hidden = 1 - hidden WHERE id BETWEEN {like} AND {like} + 5")
        }
        18 => format!("UPDATE posts SET likes = {like}, title = 'saved' WHERE id = {post}"),
        // A post that is made anew in the same transaction, and so is never seen to be missing.
        19 if like < 80 => {
            format!("DELETE FROM posts WHERE id = {post};INSERT INTO posts (id) VALUES ({post})")
        }
        19..22 => "SAVEPOINT part".into(),
        _ => "ROLLBACK TO SAVEPOINT part".into(),
    }
}

/// Ends when its connection is lost.
async fn work(db: Session, mut rng: Rng, is_over: Arc<AtomicBool>, commits: Arc<AtomicU64>) {
    while !is_over.load(Relaxed) && db.rows("BEGIN").await.is_ok() {
        let statements = Vec::from_iter((0..rng.u8(1..6)).map(|_| statement(&mut rng))).join(";");
        let mut is_good = rng.u8(..6) > 0;
        for statement in format!("SAVEPOINT part;{statements}").split(';') {
            if db.rows(statement).await.is_err() {
                is_good = false;
                break;
            }
        }
        // Others commit in between, with later ids.
        tokio::time::sleep(ms(if rng.u8(..40) == 0 { 300 } else { 1 })).await;
        let ended = db.rows(if is_good { "COMMIT" } else { "ROLLBACK" }).await;
        commits.fetch_add(u64::from(is_good && ended.is_ok()), Relaxed);
    }
}

/// `COALESCER_SEED` and `COALESCER_ROUNDS` vary it.
async fn counters_equal_their_rows(mut store: Store) {
    let number = |name, usual| std::env::var(name).map_or(usual, |it| it.parse().unwrap());
    let (mut rng, commits) =
        (Rng::with_seed(number("COALESCER_SEED", 1)), Arc::<AtomicU64>::default());
    let db = counters::begin(&store).await;
    db.run("INSERT INTO posts (id) VALUES (4), (5), (6), (7), (8), (9), (10), (11)").await;
    store.migrate(SETTINGS, &[]).await;
    let settings = store.settings(SETTINGS);
    let mut instances = [(); 2].map(|()| Service::start(&settings));
    for round in 0..number("COALESCER_ROUNDS", 3) {
        let (is_over, mut workers) = (Arc::<AtomicBool>::default(), Vec::new());
        for _ in 0..if let Store::Sqlite(_) = store { 1 } else { 8 } {
            workers.push(tokio::spawn(work(
                store.session().await,
                rng.fork(),
                is_over.clone(),
                commits.clone(),
            )));
        }
        outlast(ms(rng.u64(500..1200))).await;
        // Under load, a recount must find nothing.
        assert_eq!(store.ok(SETTINGS, &["recount", "--dry-run"]), "", "round {round}");
        // It loses its directory too.
        instances[round as usize % 2] = Service::start(&settings);
        match &mut store {
            Store::Postgres(it, _) if round % 3 == 1 => it.restart(),
            Store::Mysql(it) if round % 3 == 1 => it.restart(),
            _ => assert_eq!(store.ok(SETTINGS, &["recount"]), "", "round {round}"),
        }
        is_over.store(true, Relaxed);
        futures::future::try_join_all(workers).await.unwrap();
        let db = store.session().await;
        until("it is drained", async || {
            db.run("SELECT count(*) FROM coalescer_outbox").await == "0"
        })
        .await;
        assert_eq!(db.run(WRONG).await, "", "round {round}");
    }
    assert!(commits.load(Relaxed) > 20);
    assert_eq!(store.ok(SETTINGS, &["dead-letters", "list"]), "");
}

#[test(flavor = "multi_thread")]
async fn on_sqlite() {
    counters_equal_their_rows(Store::sqlite()).await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and PgBouncer"]
async fn on_postgres_through_a_pooler() {
    let postgres = Postgres::start(&["deadlock_timeout=20"]);
    postgres
        .session()
        .await
        .batch_execute("ALTER ROLE app SUPERUSER PASSWORD 'right'")
        .await
        .unwrap();
    let (_pooler, port) = pgbouncer(&postgres, "md5", 60);
    counters_equal_their_rows(Store::Postgres(postgres, Some(port))).await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs MariaDB or MySQL"]
async fn on_mysql() {
    counters_equal_their_rows(Store::Mysql(Mysql::start(&[]))).await;
}
