//! Something that happens once, and that any number of tasks can wait for under any runtime.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use event_listener::{Event, listener};

#[derive(Default)]
pub struct Latch {
    is_open: AtomicBool,
    event: Event,
}

impl Latch {
    pub fn open(&self) {
        self.is_open.store(true, SeqCst);
        self.event.notify(usize::MAX);
    }

    pub async fn opened(&self) {
        if !self.is_open.load(SeqCst) {
            listener!(self.event => opening);
            if !self.is_open.load(SeqCst) {
                opening.await;
            }
        }
    }
}

/// Opens its latch when it is dropped.
#[derive(Default)]
pub struct Opener(pub Arc<Latch>);

impl Drop for Opener {
    fn drop(&mut self) {
        self.0.open();
    }
}
