//! Owners that have been taken over, and go on as if they had not.

use coalescer_core::{Batch, Now, journal::GroupNumber};
use coalescer_model::Update;
use fastrand::Rng;

use crate::{
    instance::Instance,
    model::{LOCAL, Model, Request},
    sabotage::Verdict,
    store::Store,
};

const AT_ONCE: usize = 3;

struct Owner {
    instance: Instance,
    /// How far its journal had come when the next one claimed the shard.
    synced: GroupNumber,
    batches: Vec<Batch>,
}

#[derive(Default)]
pub struct Deposed(Vec<Owner>);

impl Deposed {
    pub fn add(&mut self, instance: Instance, batches: Vec<Batch>) {
        self.0.truncate(AT_ONCE - 1);
        self.0.insert(0, Owner { synced: instance.synced, instance, batches });
    }

    /// The model knows nothing of their updates, so any that reaches the store shows in the end.
    pub fn step(
        &mut self,
        (store, model): (&mut Store, &Model),
        rng: &mut Rng,
        now: Now,
    ) -> Verdict {
        let chosen = rng.usize(..self.0.len().max(1));
        let Some(Owner { instance, synced, batches }) = self.0.get_mut(chosen) else {
            return Ok(());
        };
        match rng.u8(..8) {
            0 | 1 => {
                let request = Request { number: u64::MAX / 2, ..Request::new(rng, 2, model) };
                let denied = Update::new(0).table(LOCAL).incr("n", 1).at_most("n", i64::MIN);
                let call =
                    instance.write(if rng.u8(..4) == 0 { request.update() } else { denied }, now);
                if call.results[0].is_ok() && call.position <= instance.synced {
                    return Err(format!("a deposed owner has answered {:?}", call.results));
                }
            }
            2 | 3 => _ = instance.journal(now),
            4 => batches.extend(instance.poll(now)),
            5 => instance.read_copy(store, true, rng, now).unwrap_or_default(),
            _ => {
                if let Some(batch) = batches.pop_if(|batch| batch.position <= instance.synced) {
                    let answers =
                        batch.flushes.iter().map(|flush| store.answer(flush, rng)).collect();
                    instance.settle(&batch, answers, 100, now);
                }
            }
        }
        if instance.synced > *synced {
            Err("a deposed owner has been acknowledged".into())
        } else {
            Ok(())
        }
    }
}
