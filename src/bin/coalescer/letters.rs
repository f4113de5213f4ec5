//! `coalescer dead-letters`.

use coalescer::{Config, Result};

use crate::{
    Success,
    args::{Choice, Letters},
    output::print,
    target,
};

pub async fn run(config: Config, command: Letters) -> Result<Success> {
    let timeout = config.timeout;
    let coalescer = target::open_existing(config).await?;
    let all = coalescer.dead_letters(0, usize::MAX);
    let chosen = |choice: Choice| {
        if choice.all { all.iter().map(|letter| letter.id).collect() } else { choice.ids }
    };
    match command {
        Letters::List => {
            for letter in &all {
                if !print(letter.to_json())? {
                    break;
                }
            }
            Ok(true)
        }
        Letters::Drop(choice) => coalescer.drop_dead_letters(&chosen(choice)).await.map(|()| true),
        Letters::Retry(choice) => {
            let retried = coalescer.retry_dead_letters(&chosen(choice)).await;
            let drained = target::drain(&coalescer, timeout, |_| ()).await;
            let has_no_letters = target::report_letters(&coalescer);
            retried.and(drained).map(|()| has_no_letters)
        }
    }
}
