//! A call's increments of one counter become one item, and come apart where they fare differently.

use coalescer_model::{Change, Entries, Patch, PushWith, Result, Update};
use hashbrown::HashTable;

use super::Item;
use crate::{Receipt, records::RecordHash};

/// The records that a call has room to list at first.
const LISTED: usize = 1024;
/// A call's first so many items are always listed.
const UNFOLDED: usize = 32;
/// Each folded increment takes room in the journal that no cap has counted.
const MOST_FOLDED: u32 = 1024;

/// An increment that was folded into the item at `leader`.
struct Folded {
    index: usize,
    leader: usize,
    by: i64,
    /// The one before it, if that is not the leader.
    previous: u32,
}

#[derive(Default)]
pub struct Folds {
    folded: Vec<Folded>,
    /// The last item of each record, by its place among the items.
    last_items: HashTable<(u32, RecordHash)>,
    /// From then on, only neighbours fold.
    has_stopped_listing: bool,
    /// Of the item that was last folded into.
    last_place: usize,
}

/// Adds an increment to the item, if that fits and then it `is_wanted`.
#[inline(always)]
fn add(
    folded: &mut Vec<Folded>,
    item: &mut Item,
    (index, by): (usize, i64),
    is_wanted: impl FnOnce() -> bool,
) -> Option<()> {
    let Entries::One(_, Change::Add(sum)) = &mut item.update.patch.fields else { return None };
    let has_room = item.identity.is_none() && item.updates < MOST_FOLDED;
    *sum = sum.checked_add(by).filter(|_| has_room && is_wanted())?;
    item.updates += 1;
    let previous = std::mem::replace(&mut item.last_folded, folded.len() as u32);
    folded.push_with(|| Folded { index, leader: item.index, by, previous });
    Some(())
}

impl Folds {
    /// The amounts of an item's increments, in order.
    #[inline]
    pub fn amounts(&self, item: &Item, mut sum: i64, amounts: &mut Vec<i64>) {
        amounts.resize(item.updates as usize, 0);
        let mut place = item.last_folded;
        for amount in amounts[1..].iter_mut().rev() {
            let Folded { by, previous, .. } = self.folded[place as usize];
            (*amount, sum, place) = (by, sum.wrapping_sub(by), previous);
        }
        amounts[0] = sum;
    }

    /// Folds the update into its record's last item, or else gives the hash for an item of its own.
    /// It is at `index` of about `count` in its call.
    #[inline]
    pub fn fold(
        &mut self,
        update: &Update,
        (index, count): (usize, usize),
        waiting: &mut [Item],
    ) -> Option<RecordHash> {
        let neighbour = waiting.last().filter(|item| item.update.record == update.record);
        let hash = neighbour.map_or_else(|| RecordHash::of(&update.record), |item| item.hash);
        if waiting.is_empty() {
            return Some(hash);
        }
        let (last, is_neighbour) = (waiting.len() - 1, neighbour.is_some());
        // The list costs more than it saves where the first part of a call had nothing to fold.
        self.has_stopped_listing |= self.folded.is_empty() && last >= UNFOLDED.max(count / 8);
        let mut fold_into = |folded: &mut _, waiting: &mut [Item], place: usize| {
            let by = waiting[place].update.joins_count(update)?;
            add(folded, &mut waiting[place], (index, by), || true).map(|()| self.last_place = place)
        };
        if is_neighbour && fold_into(&mut self.folded, waiting, last).is_some() {
            return None;
        }
        if self.has_stopped_listing {
            return Some(hash);
        }
        let (last_items, rehash) = (&mut self.last_items, |(_, it): &(_, RecordHash)| it.spread());
        // Nothing is listed while all items are of one record.
        if last_items.is_empty() && is_neighbour {
            return Some(hash);
        } else if last_items.is_empty() {
            last_items.reserve(count.min(LISTED), rehash);
            let first = (last as u32, waiting[last].hash);
            last_items.insert_unique(rehash(&first), first, rehash);
        }
        let is_own = |&(place, own): &(u32, _)| {
            own == hash && waiting[place as usize].update.record == update.record
        };
        let next = last as u32 + 1;
        let (place, _) =
            last_items.entry(hash.spread(), is_own, rehash).or_insert((next, hash)).into_mut();
        if *place < last as u32 && fold_into(&mut self.folded, waiting, *place as usize).is_some() {
            return None;
        }
        *place = next;
        Some(hash)
    }

    /// Folds the last increment once more, if that fits and then `is_repeated`.
    #[inline(always)]
    pub fn again(
        &mut self,
        index: usize,
        waiting: &mut [Item],
        is_repeated: impl FnOnce() -> bool,
    ) -> Option<()> {
        let by = self.folded.last()?.by;
        add(&mut self.folded, waiting.get_mut(self.last_place)?, (index, by), is_repeated)
    }

    /// Gives each waiting update an item of its own again, and says whether any was folded.
    pub fn unfold(&mut self, waiting: &mut Vec<Item>) -> bool {
        if self.folded.is_empty() {
            return false;
        }
        let leaders = waiting.len();
        for Folded { index, leader, by, .. } in std::mem::take(&mut self.folded) {
            let Ok(place) = waiting[..leaders].binary_search_by_key(&leader, |item| item.index)
            else {
                continue;
            };
            let item = &mut waiting[place];
            let Some((field, sum)) =
                item.update.patch.as_count().map(|(field, sum)| (field.clone(), sum))
            else {
                continue;
            };
            // What is left in the end is the first amount, whatever the sums on the way.
            item.update.patch = Patch::counting(field.clone(), sum.wrapping_sub(by));
            item.updates = 1;
            item.entries = 0..0;
            let mut own = Item { index, ..item.clone() };
            own.update.patch = Patch::counting(field, by);
            waiting.push(own);
        }
        waiting.sort_unstable_by_key(|item| item.index);
        true
    }

    /// Folded updates fare as their leaders do.
    pub fn copy_results(&self, results: &mut [Result<Receipt>]) {
        for &Folded { index, leader, .. } in &self.folded {
            if results[leader].is_err() || results[index].is_err() {
                results[index] = results[leader].clone();
            }
        }
    }
}
