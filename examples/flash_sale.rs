//! A flash sale: 10,000 buyers want one of 100 items, and exactly 100 get one.

use std::time::Duration;

use coalescer::{Coalescer, Update};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let data = tempfile::tempdir()?;
    let coalescer = Coalescer::open(data.path()).await?;
    coalescer.write(Update::new("sneakers").set("stock", 100)).await?;

    let mut buyers = tokio::task::JoinSet::new();
    for buyer in 0..10_000 {
        let coalescer = coalescer.clone();
        // With an id, a buyer who tries again gets the same answer, and never a second item.
        let order = Update::new("sneakers").take("stock", 1).id(format!("order-{buyer}"));
        buyers.spawn(async move { coalescer.write(order).await });
    }
    let receipts = buyers.join_all().await.into_iter().collect::<Result<Vec<_>, _>>()?;
    let sold = receipts.iter().filter(|receipt| receipt.granted() == Some(true)).count();

    let left = coalescer.get("sneakers").await?.and_then(|item| item.int("stock"));
    coalescer.shutdown(Duration::from_secs(5)).await?;
    println!(
        "{sold} sold, {} left, in {} store writes",
        left.unwrap_or(0),
        coalescer.stats().store_writes
    );
    Ok(())
}
