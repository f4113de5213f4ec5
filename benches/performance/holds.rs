//! 256 callers who each hold and then settle on one of 1,000 keys and on their one team.

use std::time::{Duration, Instant};

use coalescer::{Bound, Coalescer, Update, config::OnMissing};
use futures::future::join_all;

use crate::{
    common::servers::{Postgres, scratch},
    load::race,
    report::{Table, median},
};

const CALLERS: u64 = 256;
const TTL: Duration = Duration::from_secs(300);
const TABLES: &str = "DROP TABLE IF EXISTS keys, teams, holds, coalescer_holds;
    CREATE TABLE keys (id bigint PRIMARY KEY, spend bigint DEFAULT 0, budget bigint DEFAULT 1e15);
    CREATE TABLE teams (LIKE keys INCLUDING ALL);
    CREATE TABLE holds (id text PRIMARY KEY, key bigint, amount bigint, until timestamptz);
    CREATE INDEX ON holds (until);
    INSERT INTO keys SELECT generate_series(1, 1000); INSERT INTO teams VALUES (1); ANALYZE keys";

async fn check(postgres: &Postgres, requests: usize, held: i64) {
    let sums = "SELECT (SELECT sum(spend)::bigint FROM keys), spend FROM teams";
    let row = postgres.session().await.query_one(sums, &[]).await.unwrap();
    let spent = 4 * requests as i64;
    assert_eq!((row.get(0), row.get(1)), (spent, spent + held));
}

/// The team has so many other holds open.
async fn merged(postgres: &Postgres, open: i64) -> f64 {
    postgres.session().await.batch_execute(TABLES).await.unwrap();
    let (data, mapped) = (scratch(), |it: &mut coalescer::config::Table| {
        (it.key, it.on_missing) = (vec!["id".into()], OnMissing::Skip)
    });
    let builder = Coalescer::builder(data.path()).sink_url(postgres.url());
    let coalescer = builder.table("keys", mapped).table("teams", mapped).open().await.unwrap();
    let others = (0..open)
        .map(|id| Update::new(1).table("teams").incr("spend", 1).hold(id.to_string(), TTL));
    assert!(coalescer.write_batch(others).await.iter().all(Result::is_ok));
    let callers = (0..CALLERS).map(|caller| {
        let coalescer = coalescer.clone();
        move |end| async move {
            let mut sent = 0;
            while Instant::now() < end {
                let (key, id) = (fastrand::i64(1..=1000), format!("{caller}-{sent}"));
                let both = |by| {
                    [("keys", key), ("teams", 1)]
                        .map(|it| Update::new(it.1).table(it.0).incr("spend", by))
                };
                let holds =
                    both(10).map(|it| it.at_most("spend", Bound::field("budget")).hold(&id, TTL));
                assert_eq!(coalescer.write_atomic(holds).await.unwrap()[1].granted(), Some(true));
                coalescer.write_atomic(both(4).map(|it| it.settle(&id))).await.unwrap();
                sent += 1;
            }
            sent
        }
    });
    let (sent, rate) = race(callers).await;
    check(postgres, sent, open).await;
    rate
}

/// Each step is one prepared statement, so the team's row is locked for no round trip.
async fn direct(postgres: &Postgres) -> f64 {
    const HOLD: &str = "WITH key AS (UPDATE keys SET spend = spend + 10 WHERE id = $2 AND spend + 10 <= budget RETURNING id),
        hold AS (INSERT INTO holds SELECT $1, id, 10, now() + '300 s' FROM key RETURNING amount)
        UPDATE teams SET spend = spend + amount FROM hold WHERE id = 1 AND spend + amount <= budget";
    const SETTLE: &str = "WITH hold AS (DELETE FROM holds WHERE id = $1 AND key = $2 RETURNING key, amount),
        key AS (UPDATE keys SET spend = spend - amount + 4 FROM hold WHERE id = key RETURNING amount)
        UPDATE teams SET spend = spend - amount + 4 FROM key WHERE id = 1";
    postgres.session().await.batch_execute(TABLES).await.unwrap();
    let sessions = join_all((0..CALLERS).map(|_| postgres.session())).await;
    let callers = sessions.into_iter().enumerate().map(|(caller, session)| {
        move |end| async move {
            let steps =
                [session.prepare(HOLD).await.unwrap(), session.prepare(SETTLE).await.unwrap()];
            let mut sent = 0;
            while Instant::now() < end {
                let (key, id) = (fastrand::i64(1..=1000), format!("{caller}-{sent}"));
                for step in &steps {
                    assert_eq!(session.execute(step, &[&id, &key]).await.unwrap(), 1);
                }
                sent += 1;
            }
            sent
        }
    });
    let (sent, rate) = race(callers).await;
    check(postgres, sent, 0).await;
    rate
}

pub async fn holds() {
    let (postgres, mut table) = (Postgres::start(&["max_connections=300"]), Table::new());
    let rates = median(async || (merged(&postgres, 0).await, direct(&postgres).await)).await;
    table.row("Holds and settles", "direct transactions", rates, Some(20.0));
    let rates =
        median(async || (merged(&postgres, 100_000).await, merged(&postgres, 0).await)).await;
    table.row("Beside 100,000 open holds", "beside none", rates, Some(0.9));
}
