//! Durable throughput into SQLite, beside a bare log of the same bytes.

mod support;

use support::{Outcome, ROUNDS, bare_log, embedded, report};

#[tokio::main]
async fn main() -> Outcome {
    let bytes = support::bytes_per_update().await?;
    println!("an update takes {bytes} bytes in the journal");
    let cases = [
        ("1,000 records, 1 task, batches of 1,024", 1, 1024, 1024, 0.4),
        ("1,000 records, 4 tasks, batches of 1,024", 4, 1024, 1024, 0.6),
        ("1,000 records, 64 tasks, single updates", 64, 1, 64, 0.4),
    ];
    for (name, tasks, batch, per_sync, target) in cases {
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            rounds.push((embedded(1000, tasks, batch).await?, bare_log(bytes, per_sync)?.0));
        }
        report(name, rounds, &format!("the bare log at {per_sync} a sync"), target);
    }
    Ok(())
}
