//! The words for a store that has gone back.

use coalescer_core::facts::Setback;
use coalescer_model::timestamp;

const WIPE: &str = "lost coalescer's fences without a restart, as after FLUSHALL or TRUNCATE. \
                    Nothing is stored again for that.";
const AFTER_WIPE: &str = "Unless somebody meant that, find out what else it has lost.";

/// What has happened, and the next step.
pub fn describe(setback: &Setback) -> (String, &'static str) {
    let Setback { is_over, span, repeated, letters, gone, doubt, is_wiped, .. } = *setback;
    if is_wiped && span.is_none() && !setback.needs_person() {
        return (format!("The store has {WIPE}"), AFTER_WIPE);
    }
    let mut what = match span {
        Some((first, last)) => {
            let [first, last] = [first, last].map(timestamp);
            format!("The store has lost what was written to it from {first:.3} to {last:.3}.")
        }
        None => "The store has lost writes that are older than the history.".into(),
    };
    let so_far = if is_over { "" } else { " so far" };
    what += &format!(" Flushes stored again{so_far}: {repeated}.");
    what.extend(is_wiped.then(|| format!(" At another time, it has {WIPE}")));
    if !setback.needs_person() {
        let nothing = "Nothing. Other programs' writes of that time may be lost.";
        return (what, if is_wiped { AFTER_WIPE } else { nothing });
    }
    what += &format!(" Kept as dead letters: {letters}. Lost for good: {gone}.");
    what.extend(doubt.map(|why| format!(" They were not repeated, as {why}.")));
    let next = "Compare the store with `coalescer history` of that time. Retry the dead letters \
                that it lacks, and drop the others.";
    (what, next)
}
