//! Updates around their record's expiry, whose flushes come late. The store must end up with what the
//! naive interpreter gives at the times of acceptance.

use std::time::Duration;

use coalescer_conformance::naive::{Operation, Script, Ttl};
use coalescer_core::{Batch, Micros};
use coalescer_model::{Config, Record, RecordId};
use fastrand::Rng;

use crate::{
    disk::SimulatedDisk,
    instance::{Instance, at},
    store::Store,
};

const STEP: Micros = 10_000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    /// As the SQL stores do.
    KeepsExpired,
    /// As Redis does. It gets no renewal that would have to be there in time.
    Removes,
    /// As a sink does that takes no notice of the timing.
    JudgesOnArrival,
}

fn script(rng: &mut Rng, kind: Kind, expected: &Record, now: i64) -> Script {
    let may_renew = kind != Kind::Removes || expected.deadline.is_some_and(|it| it <= now);
    let ttl = match rng.u8(..12) {
        0 | 1 if may_renew || expected.is_empty() => Some(Ttl::For(rng.i64(50..900))),
        _ => None,
    };
    let field = ["a", "b", "c"][rng.usize(..3)];
    let operations = vec![(vec![field.into()], Operation::Incr(1.into()))];
    Script { ttl, operations, ..Script::default() }
}

/// Says whether the store was right each time that nothing was pending.
fn run(seed: u64, kind: Kind) -> bool {
    let (rng, id, mut config) = (&mut Rng::with_seed(seed), RecordId::from("r"), Config::default());
    config.window = Duration::from_millis(rng.u64(20..400));
    let mut instance = Instance::start(&SimulatedDisk::default(), &config, seed, at(0)).unwrap();
    let (mut store, mut expected) = (Store::default(), Record::default());
    let (mut sent, is_window) = (None::<(Batch, Micros)>, seed.is_multiple_of(3));
    for steady in (0..600).map(|step| step * STEP) {
        let now = at(steady);
        if rng.u8(..12) == 0 {
            let mut script = script(rng, kind, &expected, now.wall);
            script.ttl = if is_window { Some(Ttl::IfNone(500)) } else { script.ttl };
            instance.write(script.to_update(&id), now).results.remove(0).unwrap();
            expected = script.run(&expected, now.wall).unwrap();
        }
        instance.with(|core| core.tick(now));
        (0..4).for_each(|_| _ = instance.journal(now));
        sent = sent.or_else(|| Some((instance.poll(now)?, steady + rng.u64(..400_000))));
        store.now = now.wall;
        let expire =
            |store: &mut Store| store.records.values_mut().for_each(|it| it.expire(now.wall));
        if kind != Kind::KeepsExpired {
            expire(&mut store);
        }
        if let Some((batch, _)) = sent.take_if(|(_, arrival)| *arrival <= steady) {
            let flush = &batch.flushes[0];
            let plain = coalescer_model::Flush::new(flush.id(), id.clone(), flush.patch().clone());
            let outcome =
                store.apply(if kind == Kind::JudgesOnArrival { &plain } else { flush }, rng);
            instance.settle(&batch, vec![outcome], 0, now);
        }
        let mut both = [store.snapshot(&id).record, expected.clone()];
        both.iter_mut().for_each(|record| record.expire(now.wall));
        if !instance.core.view().has_pending(&id) && both[0] != both[1] {
            return false;
        }
    }
    true
}

#[test]
fn expiry_is_judged_when_an_update_is_accepted() {
    let wrong = |kind| Vec::from_iter((0..300).filter(|&seed| !run(seed, kind)));
    assert_eq!([Kind::KeepsExpired, Kind::Removes].map(wrong), [[0; 0]; 2]);
    assert!(wrong(Kind::JudgesOnArrival).len() > 30);
}
