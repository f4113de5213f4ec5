//! A start leaves updates in a log that was never synced, and then the power fails. The random
//! runs meet that too seldom.

use coalescer_engine::journal::Segments;
use coalescer_model::{Config, Update};

use crate::{
    disk::SimulatedDisk,
    instance::{Instance, at},
    sabotage::{Sabotage, Sabotaged},
};

fn keeps_all(seed: u64, sabotage: Option<Sabotage>) -> bool {
    let (disk, mut config) = (SimulatedDisk::default(), Config::default());
    (disk.0.lock().rng, config.max_memory) = (fastrand::Rng::with_seed(seed), 1 << 20);
    let start = |others, seed| {
        disk.0.lock().dies_after = None;
        let log = Sabotaged(Segments::new(disk.clone(), seed), sabotage);
        Instance::beside(others, log, &config, seed, at(0))
    };
    let mut first = start(0, 1).unwrap();
    (0..9).for_each(|_| drop(first.journal(at(0))));
    (0..500).for_each(|key| drop(first.write(Update::new(key).incr("n", 1), at(0))));
    // The append goes through, and the sync does not.
    disk.0.lock().dies_after = Some(2);
    assert!((0..9).find_map(|_| first.journal(at(0))).unwrap().0.is_err());

    assert!(start(2 << 20, 2).unwrap().core.view().has_unread());
    disk.0.lock().lose_power();
    start(0, 3).is_ok_and(|mut last| {
        (0..99).all(|_| last.reread(at(0)).is_ok())
            && last.core.view().stats(at(0)).pending_records == 500
    })
}

#[test]
fn what_a_start_has_left_in_the_log_outlasts_a_power_cut() {
    assert!((0..10).all(|seed| keeps_all(seed, None)));
    assert!(!(0..10).all(|seed| keeps_all(seed, Some(Sabotage::KeptReplay))));
}
