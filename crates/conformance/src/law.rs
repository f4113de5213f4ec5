//! The merge law, with time in it: a merged patch does what its updates do one by one.

use coalescer_model::{
    Patch, Record, RecordId,
    bytes::{Input, Stored, Unreadable},
    timestamp,
};
use fastrand::Rng;

use crate::{generate, naive::Ttl};

fn ttl(rng: &mut Rng, now: i64) -> Option<Ttl> {
    match rng.u8(..16) {
        0 => Some(Ttl::Never),
        1 => Some(Ttl::For(rng.i64(0..12))),
        2 | 3 => Some(Ttl::IfNone(rng.i64(1..8))),
        4 => Some(Ttl::Until(now + rng.i64(-2..12))),
        _ => None,
    }
}

/// Gives how many updates were compared.
fn run(seed: u64, misfits: bool, limits: bool) -> usize {
    let (rng, id) = (&mut Rng::with_seed(seed), RecordId::from("r"));
    let mut stored = Record::default();
    for _ in 0..rng.usize(..12) {
        stored = generate::script(rng, misfits).run(&stored, 0).unwrap_or(stored);
    }
    // An expiry that only the store knows is judged at landing, so it lies before or after all.
    stored.deadline = [None, None, Some(0), Some(1_000_000)][rng.usize(..4)];
    let (mut expected, mut patch, mut weight, mut now) = (stored.clone(), Patch::default(), 0, 1);
    let (mut compared, mut failures) = (0, Vec::new());
    for _ in 0..rng.usize(1..40) {
        now += rng.i64(0..3);
        let mut script = generate::script(rng, misfits);
        script.ttl = ttl(rng, now);
        if limits && rng.bool() {
            script = generate::limit(script, rng);
        }
        let mut next = script.to_update(&id).into_patch(timestamp(now)).unwrap();
        if patch.holds_back(&next, now) {
            continue;
        }
        if next.asks() {
            next.question_mut().asker = [failures.len() as u8; 16];
            failures.push(script.failed_limit(&expected, now).map(|(it, side)| (it.into(), side)));
        }
        if let Err(why) = patch.accepts(&next, now) {
            assert!(misfits, "seed {seed}: {why}");
            continue;
        }
        // The law speaks only of updates that the store would take.
        let Some(after) = script.run(&expected, now) else { break };
        expected = after;
        weight += patch.merge(next, now);
        assert_eq!(weight, patch.weight() as isize, "seed {seed}");

        let landing = now + rng.i64(0..3);
        let (mut merged, mut naive) = (stored.clone(), expected.clone());
        naive.expire(landing);
        let told =
            patch.apply(&mut merged, timestamp(landing)).map(|answer| patch.replies(&answer));
        let told = told.map(|replies| Vec::from_iter(replies.into_values().map(|it| it.failed)));
        assert_eq!(told.as_ref(), Ok(&failures), "seed {seed}: {patch:?}");
        assert_eq!(merged, naive, "seed {seed}: {patch:?}");
        compared += 1;
    }
    compared
}

#[test]
fn a_merged_patch_equals_its_updates_one_by_one() {
    assert!((0..2000).map(|seed| run(seed, false, false)).sum::<usize>() > 30_000);
}

#[test]
fn limits_are_judged_as_one_by_one() {
    assert!((0..2000).map(|seed| run(seed, false, true)).sum::<usize>() > 10_000);
}

#[test]
fn the_law_holds_among_refused_misfits() {
    assert!((0..2000).map(|seed| run(seed, true, false)).sum::<usize>() > 5_000);
}

#[test]
fn merging_is_associative_and_the_parts_of_a_patch_add_up_to_it() {
    for seed in 0..1000 {
        let (rng, id, now) = (&mut Rng::with_seed(seed), RecordId::from("r"), timestamp(0));
        let (mut expected, mut whole) = (Record::default(), Patch::default());
        for _ in 0..3 {
            let mut run = Patch::default();
            for script in std::iter::repeat_with(|| generate::script(rng, false)).take(8) {
                expected = script.run(&expected, 0).unwrap();
                run.merge(script.to_update(&id).into_patch(now).unwrap(), 0);
            }
            whole.accepts(&run, 0).unwrap();
            whole.merge(run, 0);
        }
        let (mut at_once, mut in_parts) = (Record::default(), Record::default());
        whole.apply(&mut at_once, now).unwrap();
        for part in whole.steps().into_iter().flat_map(Patch::by_field) {
            part.apply(&mut in_parts, now).unwrap();
        }
        assert_eq!((&at_once, &in_parts), (&expected, &expected), "seed {seed}");
    }
}

#[test]
fn merged_patches_come_back_whole_and_a_cut_one_is_refused() {
    let rng = &mut fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let mut patch = Patch::default();
        for now in 0..rng.i64(1..6) {
            let update = generate::script(rng, true).to_update(&"k".into());
            let next = update.into_patch(coalescer_model::timestamp(now * 1000)).unwrap();
            if patch.accepts(&next, now * 1000).is_ok() {
                patch.merge(next, now * 1000);
            }
        }
        patch.has_defaults = rng.bool();
        let mut bytes = Vec::new();
        patch.put(&mut bytes);
        assert_eq!(Patch::take(&mut Input::new(&bytes)), Ok(patch));
        let cut = &bytes[..rng.usize(..bytes.len())];
        assert_eq!(Patch::take(&mut Input::new(cut)), Err(Unreadable::Malformed));
    }
}
