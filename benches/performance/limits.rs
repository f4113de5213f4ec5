//! 256 callers who each charge one record against its budget.

use std::time::Instant;

use coalescer::{Bound, Coalescer, RecordId, Update, config::Answers};

use crate::{
    common::servers::{Postgres, Redis, scratch},
    load::race,
    peers::redis_benchmark,
    report::{Table, median},
};

const CALLERS: usize = 256;
const BUDGET: i64 = 1_000_000_000;
const SCRIPT: &str = "local row = redis.call('HMGET', KEYS[1], 'spend', 'budget')
    if row[2] and (tonumber(row[1]) or 0) + 1 > tonumber(row[2]) then return 0 end
    redis.call('HINCRBY', KEYS[1], 'spend', 1) return 1";

async fn rate(postgres: &Postgres, answers: Answers, is_limited: bool) -> f64 {
    let (session, data) = (postgres.session().await, scratch());
    let create = format!(
        "DROP TABLE IF EXISTS keys; CREATE TABLE keys (id bigint PRIMARY KEY, spend bigint DEFAULT 0, budget bigint DEFAULT 0);
         INSERT INTO keys VALUES (1, 0, {BUDGET})"
    );
    session.batch_execute(&create).await.unwrap();
    let builder = Coalescer::builder(data.path()).sink_url(postgres.url());
    let builder =
        builder.table("keys", |it| (it.key, it.answers) = (vec!["id".into()], Some(answers)));
    let coalescer = builder.open().await.unwrap();
    let callers = std::iter::repeat_n(coalescer.clone(), CALLERS).map(|coalescer| {
        move |end| async move {
            let mut sent = 0;
            while Instant::now() < end {
                let mut update = Update::new(RecordId::new("keys", 1)).incr("spend", 1);
                if is_limited {
                    update = update.at_most("spend", Bound::field("budget"));
                }
                assert_eq!(
                    coalescer.write(update).await.unwrap().granted(),
                    is_limited.then_some(true)
                );
                sent += 1;
            }
            sent
        }
    });
    let (sent, rate) = race(callers).await;
    coalescer.flush().await.unwrap();
    let stored = session.query_one("SELECT spend FROM keys", &[]).await.unwrap();
    assert_eq!(stored.get::<_, i64>(0), sent as i64);
    rate
}

fn lua_rate() -> f64 {
    const REQUESTS: u64 = 100_000;
    let redis = Redis::start(&[]);
    redis.run::<()>(&format!("HSET k budget {BUDGET}"));
    let script = redis.try_run::<String>(&["SCRIPT", "LOAD", SCRIPT]).unwrap();
    let rate =
        redis_benchmark(redis.port, &format!("-c {CALLERS} -n {REQUESTS} EVALSHA {script} 1 k"));
    assert!(redis.run::<u64>("HGET k spend") >= REQUESTS);
    rate
}

pub async fn limits() {
    let (postgres, mut table) = (Postgres::start(&[]), Table::new());
    let with = async |answers, is_limited| rate(&postgres, answers, is_limited).await;
    let rates =
        median(async || (with(Answers::Local, true).await, with(Answers::Store, false).await))
            .await;
    table.row("Local answers", "plain durable increments", rates, Some(0.7));
    let rates = median(async || (with(Answers::Local, true).await, lua_rate())).await;
    table.row("Local answers", "a Lua script in Redis", rates, Some(2.0));
    table.row(
        "The store's answers",
        "a Lua script in Redis",
        median(async || (with(Answers::Store, true).await, lua_rate())).await,
        Some(1.5),
    );
}
