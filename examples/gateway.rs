//! An API gateway that holds budgets in PostgreSQL tables which it already has.
//!
//! `psql "$URL" -f examples/gateway.sql && cargo run --example gateway -- "$URL"`

use std::time::Duration;

use coalescer::{
    Bound, Coalescer, Decimal, RecordId, Update,
    config::{Answers, OnMissing, Table},
};

/// A NULL budget is no limit.
fn charge(record: RecordId, cost: Decimal, request: &str) -> Update {
    Update::new(record)
        .incr("spend", cost)
        .incr("requests", 1)
        .at_most("spend", Bound::field("budget"))
        .id(request)
}

/// Charges the key and its team together or not at all. Gives the reason for a no.
async fn admit(
    coalescer: &Coalescer,
    key: &str,
    request: &str,
) -> coalescer::Result<Option<&'static str>> {
    let (key, team) = (RecordId::new("api_keys", key), RecordId::new("teams", "search"));
    let charges = [key, team].map(|record| charge(record, Decimal::new(30, 2), request));
    let receipts = coalescer.write_atomic(charges).await?;
    let failed = receipts.iter().position(|receipt| receipt.failed_limit().is_some());
    Ok(failed.map(|place| ["the key's budget", "the team's budget"][place]))
}

/// A charge to a key or a team that does not exist is told no.
fn existing_rows(table: &mut Table) {
    table.key = vec!["id".into()];
    table.on_missing = OnMissing::Skip;
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let url = std::env::args().nth(1).ok_or("give the database's URL")?;
    // A real gateway keeps this directory: it holds what is acknowledged and not yet stored.
    let data = tempfile::tempdir()?;
    let coalescer = Coalescer::builder(data.path())
        .sink_url(url)
        .with(|config| config.answers = Answers::Local)
        .table("api_keys", existing_rows)
        .table("teams", existing_rows)
        .open()
        .await?;

    for key in ["trial", "unlimited"] {
        let mut requests = tokio::task::JoinSet::new();
        for number in 0..1000 {
            let coalescer = coalescer.clone();
            requests.spawn(async move { admit(&coalescer, key, &format!("{key}-{number}")).await });
        }
        let answers = requests.join_all().await.into_iter().collect::<Result<Vec<_>, _>>()?;
        let served = answers.iter().filter(|answer| answer.is_none()).count();
        let reason = answers.iter().flatten().next().unwrap_or(&"nothing");
        println!("{key}: {served} of 1000 served, then stopped by {reason}");
    }
    Ok(coalescer.shutdown(Duration::from_secs(5)).await?)
}
