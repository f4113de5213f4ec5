//! A like counter: 64 tasks like one post 500 times each, and the store sees a few writes.

use std::time::Duration;

use coalescer::{Coalescer, Update};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let data = tempfile::tempdir()?;
    let coalescer =
        Coalescer::builder(data.path()).window(Duration::from_millis(100)).open().await?;

    let mut fans = tokio::task::JoinSet::new();
    for fan in 0..64 {
        let coalescer = coalescer.clone();
        fans.spawn(async move {
            for _ in 0..500 {
                // Once this returns, the like survives a crash.
                coalescer.write(Update::new("post:42").incr("likes", 1).add("fans", [fan])).await?;
            }
            coalescer::Result::<()>::Ok(())
        });
    }
    fans.join_all().await.into_iter().collect::<Result<(), _>>()?;

    let post = coalescer.get("post:42").await?.unwrap_or_default();
    coalescer.shutdown(Duration::from_secs(5)).await?;
    println!(
        "{} likes in {} store writes",
        post.int("likes").unwrap_or(0),
        coalescer.stats().store_writes
    );
    Ok(())
}
