//! A shelf in memory, and the task that fills it.

use std::{fmt, io, sync::Arc};

use coalescer_core::{
    Bundle, Core, Draft, Now,
    journal::{GroupNumber, Shelf, Shelved},
};
use coalescer_model::Result;
use parking_lot::Mutex;

#[derive(Clone, Default)]
pub struct SimulatedShelf(Arc<Mutex<Vec<Arc<[u8]>>>>);

struct File(SimulatedShelf, Arc<[u8]>);

impl Shelf for SimulatedShelf {
    fn all(&self) -> Result<Vec<Box<dyn Shelved>>> {
        Ok(self.0.lock().iter().map(|it| Box::new(File(self.clone(), it.clone())) as _).collect())
    }

    fn add(&self, bytes: &[u8]) -> Result<Box<dyn Shelved>> {
        let file = File(self.clone(), bytes.into());
        self.0.lock().push(file.1.clone());
        Ok(Box::new(file))
    }
}

impl Shelved for File {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        io::Read::read_exact(&mut &self.1[offset as usize..], bytes)
    }

    fn remove(&self) {
        self.0.0.lock().retain(|it| !Arc::ptr_eq(it, &self.1));
    }
}

impl fmt::Display for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a simulated file")
    }
}

#[derive(Default)]
pub enum Shelver {
    #[default]
    Idle,
    Copied(Draft, GroupNumber),
    Written(Bundle),
}

impl Shelver {
    pub fn step(&mut self, core: &mut Core, shelf: &dyn Shelf, synced: GroupNumber, now: Now) {
        core.ids().take_expired().into_iter().for_each(Bundle::remove);
        *self = match std::mem::take(self) {
            Self::Idle if core.ids().wants_shelving() => {
                let mut draft = Draft::default();
                while core.ids().copy_for_shelf(&mut draft) {}
                Self::Copied(draft, core.view().staged())
            }
            Self::Copied(mut draft, position) if position <= synced => {
                Self::Written(draft.shelve(shelf, now).unwrap())
            }
            Self::Written(bundle) => {
                core.ids().shelved(bundle);
                Self::Idle
            }
            waiting => waiting,
        };
    }
}
