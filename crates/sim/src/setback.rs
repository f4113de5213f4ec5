//! A store that goes back, and its repair, as the runtime does that.

use std::ops::ControlFlow;

use coalescer_core::{
    Now,
    fences::{Flushes, Purpose, add},
    history::{Remedy, Trace},
};
use coalescer_model::sink::Server;
use fastrand::Rng;

use crate::{instance::Instance, sabotage::Verdict, store::Store};

/// Whether the store's server has all that the instance expects of it.
pub fn vet(instance: &mut Instance, store: &Store, now: Now) -> bool {
    let server = Server::named(&store.server.to_le_bytes());
    instance.with(|core| {
        let mut witness = core.witnessing();
        let expected = witness.expectations((server, &|_| true), Purpose::Plain, now);
        expected
            .and_then(|it| it.map_or(Ok(()), |it| witness.compare(it, &store.fence, now)))
            .is_ok()
    })
}

/// It stores the first `most` of the lost flushes again, and then ends only if those were all.
pub fn repair(
    instance: &mut Instance,
    store: &mut Store,
    (most, is_reversed): (usize, bool),
    now: Now,
) -> Verdict {
    let Some((loss, starts)) = instance.core.witnessing().loss() else { return Ok(()) };
    let trace = Trace::find(loss, &starts, &*instance.history).map_err(|it| it.to_string())?;
    if trace.remedy() != Remedy::Repeat {
        return Err(format!("{:?} for {trace:?}", trace.remedy()));
    }
    let (mut flushes, mut done) = (Vec::new(), Flushes::new());
    let mut keep = |flush| {
        flushes.push(flush);
        ControlFlow::Continue(())
    };
    trace.flushes(&*instance.history, &mut keep).map_err(|it| it.to_string())?;
    if is_reversed {
        flushes.reverse();
    }
    store.is_repairing = true;
    for flush in flushes.iter().take(most) {
        store.apply(flush, &mut Rng::with_seed(0));
        add(&mut done, flush);
    }
    store.is_repairing = false;
    instance.with(|core| match flushes.len() <= most {
        true => core.witnessing().end(&trace, &done, now),
        false => core.witnessing().abandon(),
    });
    Ok(())
}
