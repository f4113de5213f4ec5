//! The bundles on the shelf, with their filters laid out for looking in all of them at once.
//!
//! Each new id is looked for in every filter. Apart, each would cost a miss of the processor's
//! caches, so eight filters lie interleaved in one *rack*.

use coalescer_model::Result;

use super::{
    bundle::{Block, Bundle, part},
    queue::Id,
};
use crate::journal::{IdHash, Note};

const WIDTH: usize = 8;

struct Rack {
    rows: Vec<[Block; WIDTH]>,
    /// Oldest first. One that has expired leaves its place empty.
    bundles: Vec<Option<Bundle>>,
}

impl Rack {
    #[inline]
    fn row(&self, hash: &IdHash) -> &[Block; WIDTH] {
        &self.rows[part(hash, self.rows.len())]
    }
}

#[derive(Default)]
pub struct Racks {
    racks: Vec<Rack>,
    load: usize,
    weight: usize,
}

impl Racks {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.racks.is_empty()
    }

    #[inline]
    pub fn load(&self) -> usize {
        self.load
    }

    #[inline]
    pub fn weight(&self) -> usize {
        self.weight
    }

    fn weigh(&self) -> usize {
        let bundles =
            |rack: &Rack| rack.bundles.iter().flatten().map(Bundle::weight).sum::<usize>();
        self.racks.iter().map(|rack| size_of_val(&rack.rows[..]) + bundles(rack)).sum()
    }

    pub fn add(&mut self, mut bundle: Bundle) {
        let filter = std::mem::take(&mut bundle.filter);
        let has_room =
            |rack: &mut Rack| rack.bundles.len() < WIDTH && rack.rows.len() == filter.len();
        let new = || Rack { rows: vec![Default::default(); filter.len()], bundles: Vec::new() };
        let mut rack = self.racks.pop_if(has_room).unwrap_or_else(new);
        rack.rows.iter_mut().zip(&filter).for_each(|(row, block)| row[rack.bundles.len()] = *block);
        self.load += bundle.load;
        rack.bundles.push(Some(bundle));
        self.racks.push(rack);
        self.weight = self.weigh();
    }

    /// The newest copy.
    pub fn find(&self, hash: &IdHash) -> Result<Option<(Id, Option<Note>)>> {
        // In a loop this short, the processor fetches all of the rows at once.
        let touch =
            |rack: &Rack| rack.row(hash).iter().fold(0, |all, block| all ^ block.first_word());
        std::hint::black_box(self.racks.iter().fold(0, |all, rack| all ^ touch(rack)));
        let bits = Block::of(hash);
        for rack in self.racks.iter().rev() {
            let likely = rack
                .row(hash)
                .iter()
                .zip(&rack.bundles)
                .rev()
                .filter(|(block, _)| block.has(&bits));
            for bundle in likely.filter_map(|(_, bundle)| bundle.as_ref()) {
                if let found @ Some(_) = bundle.find(hash)? {
                    return Ok(found);
                }
            }
        }
        Ok(None)
    }

    /// Takes out those whose newest id was born before this second.
    pub fn take_older(&mut self, second: u32) -> Vec<Bundle> {
        let all = self.racks.iter_mut().flat_map(|rack| &mut rack.bundles);
        let older = Vec::from_iter(all.filter_map(|it| it.take_if(|it| it.newest < second)));
        self.racks.retain(|rack| rack.bundles.iter().any(Option::is_some));
        self.load -= older.iter().map(|it| it.load).sum::<usize>();
        self.weight = self.weigh();
        older
    }
}
