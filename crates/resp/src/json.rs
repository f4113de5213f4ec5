//! `COALESCER.WRITE`, which takes any update as JSON.

use coalescer_engine::{Receipt, Terms};
use coalescer_model::Update;
use coalescer_redis::raw;

use crate::{
    client::Client, front::Front, meters::Way, reply::Reply, request::Command, step::Step,
    view::to_bytes,
};

pub const NAME: &str = "coalescer.write";

pub fn read(command: &Command) -> Step {
    let update = match std::str::from_utf8(command.word(1)) {
        _ if command.len() != 2 => Err(Reply::wrong_arity(NAME)),
        Ok(json) => Update::from_json(json).map_err(Reply::from),
        Err(_) => Err(Reply::error("coalescer: the update is not UTF-8")),
    };
    match update {
        Ok(update) if update.record.is_raw() => {
            Step::Ready(coalescer_model::Error::from(raw::foreign()).into())
        }
        update => update.map_or_else(Step::Ready, |update| Step::Write(update.into())),
    }
}

fn tell(receipt: Receipt) -> Reply {
    let values =
        receipt.values().flat_map(|(name, value)| [name.into(), Reply::Bulk(to_bytes(value))]);
    let members = [
        ("granted", (receipt.granted() != Some(false)).into()),
        ("duplicate", receipt.duplicate.into()),
        ("failed_limit", receipt.failed_limit().map_or(Reply::Null, |(field, _)| field.into())),
        ("values", Reply::Map(values.collect())),
    ];
    let members = members.into_iter().chain(receipt.missing().then(|| ("missing", true.into())));
    Reply::Map(members.flat_map(|(name, value)| [name.into(), value]).collect())
}

/// Puts replies in place of the writes at the start, and gives how many those are.
pub async fn write(front: &Front, client: &mut Client, steps: &mut [Step]) -> usize {
    let take = |step: &mut Step| match step {
        Step::Write(update) => Some(std::mem::replace(&mut **update, Update::new(0))),
        _ => None,
    };
    let updates = Vec::from_iter(steps.iter_mut().map_while(take));
    let count = updates.len();
    let settled = match &front.redis {
        Some(redis) => redis.settle_raw(front, &updates).await,
        None => Ok(()),
    };
    let results = match settled {
        Ok(()) => {
            front
                .write(
                    updates.into_iter().map(Ok).collect(),
                    Terms::default(),
                    None,
                    &mut client.sender,
                )
                .await
        }
        Err(error) => vec![Err(error); count],
    };
    front.meters.count(Way::Merged, results.iter().flatten().count());
    for (step, result) in steps.iter_mut().zip(results) {
        *step = Step::Ready(result.map_or_else(Reply::from, tell));
    }
    count
}
