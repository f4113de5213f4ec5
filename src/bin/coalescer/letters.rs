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
    let target = target::open_existing(config).await?;
    let (before, all) =
        (target::letters_before(&target).await?, target.dead_letters(0, usize::MAX).await?);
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
        Letters::Drop(choice) => target.drop_dead_letters(&chosen(choice)).await.map(|()| true),
        Letters::Retry(choice) => {
            let retried = target.retry_dead_letters(&chosen(choice)).await;
            let drained = target.drain(timeout, |_| ()).await;
            retried.and(drained).and(target::report_letters(&target, before).await)
        }
    }
}
