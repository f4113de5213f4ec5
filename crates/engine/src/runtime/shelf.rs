//! The task that moves the oldest ids from memory to the disk, and removes those past the horizon.

use std::{sync::Arc, time::Duration};

use coalescer_core::{Bundle, Draft, journal::Shelf};
use coalescer_support::blocking;
use parking_lot::Mutex;

use super::{Engine, Vital};

const PAUSE: Duration = Duration::from_secs(1);

/// Gone once the engine has stopped, since another may have the directory by then.
pub type Held = Arc<Mutex<Option<Arc<dyn Shelf>>>>;

/// Runs until it is aborted.
pub async fn run(vital: Vital, shelf: Held) {
    let engine = &vital.0;
    loop {
        engine.wake_shelf.notified().await;
        let expired = engine.locked(|core| core.ids().take_expired());
        if !expired.is_empty() {
            let shelf = shelf.clone();
            let remove = move || {
                let held = shelf.lock();
                expired.into_iter().filter(|_| held.is_some()).for_each(Bundle::remove);
                Ok(())
            };
            let _ = blocking(remove).await;
        }
        if engine.locked(|core| core.ids().wants_shelving()) {
            let bundle = bundle(engine, &shelf).await;
            engine.locked(|core| core.ids().shelved(bundle));
        }
    }
}

/// Until it succeeds, the ids stay in memory, and writers wait once that is full.
async fn bundle(engine: &Engine, shelf: &Held) -> Bundle {
    let mut draft = Draft::default();
    while engine.locked(|core| core.ids().copy_for_shelf(&mut draft)) {
        tokio::task::yield_now().await;
    }
    let (draft, mut has_failed) = (Arc::new(Mutex::new(draft)), false);
    loop {
        let (draft, shelf, clock) = (draft.clone(), shelf.clone(), engine.host.clock);
        let write = move || match &*shelf.lock() {
            Some(shelf) => draft.lock().shelve(&**shelf, clock.now()),
            None => Err(coalescer_model::Error::closed()),
        };
        // An id must not outlast a crash that its update does not.
        match async {
            engine.journaled().await?;
            blocking(write).await
        }
        .await
        {
            Ok(bundle) => return bundle,
            Err(_) if std::mem::replace(&mut has_failed, true) => {}
            Err(error) => tracing::warn!(%error, "ids stay in memory until they can be written"),
        }
        tokio::time::sleep(PAUSE).await;
    }
}
