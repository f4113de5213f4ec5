//! In a cluster in front of another store than Redis: commands run at their key's owner, since
//! only there can a read and its update be kept together.

use std::collections::BTreeMap;

use coalescer_front::cluster::Cluster;
use coalescer_model::ErrorKind;
use futures::future::join_all;

use crate::{
    client::Client,
    front::Front,
    merge,
    redis::{self, frame_end},
    reply::Reply,
    rows::{self, commands},
    step::Step,
    wire::{Flow, Gone},
};

/// The first byte of a pipeline that is forwarded.
pub const RESP3: u8 = 3;
/// A round's replies are held whole, so it has only this many steps that may have large ones.
const LARGE_REPLIES: usize = 16;

/// Puts replies in place of the steps at the start that lie in one shard each, and gives how many
/// steps it looked at.
pub async fn forward(
    (front, cluster): (&Front, &Cluster),
    client: &mut Client,
    steps: &mut [Step],
) -> Flow<usize> {
    let mut pipelines = BTreeMap::<u16, (Vec<usize>, Vec<u8>)>::new();
    let (mut taken, mut large) = (0, 0);
    for (place, step) in steps.iter_mut().enumerate() {
        let commands = step.commands();
        let keys =
            commands.iter().filter(|it| commands::vet(front, it).is_ok()).flat_map(commands::keys);
        let mut shards = keys.map(|key| cluster.shard_of(&rows::keys::record(key, front.config())));
        let first = shards.next();
        let spans = shards.any(|shard| Some(shard) != first);
        drop(shards);
        match first {
            _ if matches!(step, Step::Write(_)) || large == LARGE_REPLIES => break,
            _ if spans && commands::writes(commands) => {
                let why = "CROSSSLOT coalescer: keys that change together must lie in one shard";
                *step = Step::Ready(Reply::Error(why.into()));
            }
            // It is read from here, once all before it is done.
            _ if spans => break,
            Some(shard) => {
                let version = if client.wire.is_resp3 { RESP3 } else { 2 };
                let (places, bytes) = pipelines.entry(shard).or_insert((Vec::new(), vec![version]));
                places.push(place);
                large += usize::from(!merge::begins(step, front.layout()));
                redis::frames(step).for_each(|frame| bytes.extend_from_slice(frame));
            }
            None => {}
        }
        taken = place + 1;
    }
    let caller = &client.sender.caller.0;
    let run = async |(shard, (places, bytes))| {
        (places, cluster.commands(shard, caller.clone(), bytes).await)
    };
    for (places, replies) in join_all(pipelines.into_iter().map(run)).await {
        let mut rest = match &replies {
            Ok(bytes) => &bytes[..],
            // The client sees what a crash would show.
            Err(error) if error.kind() == ErrorKind::InDoubt => return Err(Gone),
            Err(error) => {
                places
                    .into_iter()
                    .for_each(|place| steps[place] = Step::Ready(error.clone().into()));
                continue;
            }
        };
        for place in places {
            let mut next = || rest.split_off(..frame_end(rest, usize::MAX)?);
            let reply = std::iter::from_fn(&mut next).nth(redis::hidden(&steps[place]));
            steps[place] = Step::Ready(Reply::Encoded(reply.ok_or(Gone)?.into()));
        }
    }
    Ok(taken)
}
