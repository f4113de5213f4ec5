//! An API gateway that keeps monthly budgets in PostgreSQL tables which it already has.
//!
//! `psql "$URL" -f examples/gateway.sql && cargo run --example gateway -- "$URL"`

use std::time::Duration;

use coalescer::{
    Bound, Coalescer, Decimal, Hold, RecordId, Update,
    config::{Every, OnMissing, Reset, Table},
};

/// Longer than any request takes.
const TTL: Duration = Duration::from_secs(300);

/// Reserves the most that a request can cost on its key and its team, and then charges what it did
/// cost. Gives the reason for a no.
async fn serve(
    coalescer: &Coalescer,
    key: &str,
    request: &str,
) -> coalescer::Result<Option<&'static str>> {
    let records = [RecordId::new("api_keys", key), RecordId::new("teams", "search")];
    let charges =
        |cents| records.clone().map(|it| Update::new(it).incr("spend", Decimal::new(cents, 2)));
    // A NULL budget is no limit.
    let most = charges(50).map(|charge| charge.at_most("spend", Bound::field("budget")));
    let hold = Hold::take(coalescer, request, TTL, most).await?;
    match hold.receipts() {
        [key, _] if key.missing() => return Ok(Some("an unknown key")),
        [key, _] if key.failed_limit().is_some() => return Ok(Some("the key's budget")),
        _ if !hold.granted() => return Ok(Some("the team's budget")),
        _ => {}
    }
    // The real work goes here. An early return drops the hold, which releases it.
    let cost = 30;
    hold.settle(charges(cost).map(|charge| charge.incr("requests", 1))).await?;
    Ok(None)
}

fn monthly_budgets(table: &mut Table) {
    table.key = vec!["id".into()];
    table.on_missing = OnMissing::Skip;
    table.reset = Some(Reset::new(["spend"], Every::Month));
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let url = std::env::args().nth(1).ok_or("give the database's URL")?;
    // A real gateway keeps this directory: it holds what is acknowledged and not yet stored.
    let data = tempfile::tempdir()?;
    let builder = Coalescer::builder(data.path()).sink_url(url);
    let coalescer =
        builder.table("api_keys", monthly_budgets).table("teams", monthly_budgets).open().await?;

    for key in ["guess", "trial", "unlimited"] {
        let (mut served, run) = (0, coalescer::Timestamp::now());
        let reason = loop {
            match serve(&coalescer, key, &format!("{run}-{served}")).await? {
                Some(reason) => break reason,
                None => served += 1,
            }
        };
        println!("{key}: {served} served, then stopped by {reason}");
    }
    Ok(coalescer.shutdown(Duration::from_secs(5)).await?)
}
