//! Reads what a replay has left in the log, a piece at a time as room appears.

use coalescer_model::{Error, Millis, Result};

use super::replay::{PART_BYTES, Replay};
use crate::{
    account::{Holder, Reserved},
    budgets::Cap,
    duplicates::Ids,
    journal::{Content, Entry, History, Part, Slice},
    rebuilt::Rebuilt,
    records::{Records, Slot},
    settings::Settings,
    time::Now,
};

/// Bounds how long writers wait for the lock.
const TAKEN_AT_ONCE: usize = 1024;

/// One pass over the log.
pub struct Reread {
    part: Part,
    settings: Settings,
    room: Reserved,
}

/// What a pass has read, until the core has taken all of it.
pub struct Found {
    part: Part,
    room: Reserved,
    rebuilt: Rebuilt,
    /// The highest hash first.
    records: Vec<(u64, Slot)>,
    ids: Ids,
}

impl Reread {
    /// It blocks, and needs no lock.
    pub fn run(self, history: &dyn History, now: Now) -> Result<Found> {
        let Self { part, settings, mut room } = self;
        let (mut ids, most) = (Ids::new(&settings), room.bytes());
        let wanted = if let Content::Records(it) = &part.content { Some(it.clone()) } else { None };
        let (wants_ids, mut allowed) = (wanted.is_none(), most);
        let mut rebuilt = Rebuilt::new(Records::new(0), wanted);
        history.replay(part.log, &mut |entry| match entry {
            Some(entry) if wants_ids => ids.replay(entry, now),
            Some(Entry::Clock { now, .. }) => rebuilt.clock = now,
            Some(Entry::Unread(parts)) => rebuilt.follow(&parts),
            Some(entry) => {
                rebuilt.take(entry);
                if rebuilt.weight > allowed {
                    // The first record stays however large it is, or no pass would get on.
                    let first = rebuilt.by_hash(None).first().map_or(0, |(hash, _)| hash + 1);
                    let cut = rebuilt.cut(None, most / 4 * 3);
                    cut.into_iter().for_each(|cut| rebuilt.leave(None, cut.max(first)));
                    allowed = most.max(rebuilt.weight + most / 4);
                }
            }
            None => {}
        })?;
        room.resize(rebuilt.weight + ids.weight());
        let mut records = rebuilt.by_hash(None);
        records.reverse();
        Ok(Found { part, room, rebuilt, records, ids })
    }
}

impl Replay<'_> {
    /// A pass for which there is room now. Only one may be under way.
    pub fn reread(&mut self, now: Now) -> Option<Reread> {
        let (account, max) = (&self.settings.account, self.settings.max_memory);
        let horizon = 1000 * Millis::from(self.settings.id_horizon_seconds);
        let is_over =
            |it: &Part| matches!(it.content, Content::Ids(at, _) if now.wall > at + horizon);
        for part in self.records.unread.list().iter().filter(|part| is_over(part)) {
            self.replace(part, None, now);
        }
        let (common, entitlement) = self.budgets.ledger().room_for_log();
        let room_for = |part: &Part| match &part.content {
            Content::Ids(_, bytes) => {
                let bytes = (*bytes).min(account.cap(Holder::Ids) / 2);
                account.has_room(Holder::Ids, bytes).then_some(bytes)
            }
            Content::Records(_) if common >= max / 4 => Some(max / 4),
            Content::Records(_) if common >= max / 16 => Some(common),
            // A table that the store takes goes on beside one that is stuck.
            Content::Records(Slice { table, .. }) => {
                let own = account.of_table(table.as_ref()?);
                (own < entitlement / 4).then_some(entitlement / 2)
            }
        };
        let mut parts = self.records.unread.parts.iter();
        let (part, bytes) = parts.find_map(|(part, _)| Some((part.clone(), room_for(part)?)))?;
        let mut room = account.open(Holder::Pending);
        room.resize(bytes);
        Some(Reread { part, settings: self.settings.clone(), room })
    }

    /// Takes some of what a pass has read, and says whether more is left.
    pub fn take_found(&mut self, found: &mut Found, now: Now) -> bool {
        let Found { part, room, rebuilt, records, ids } = found;
        self.records.unread.failure = None;
        let Content::Records(slice) = &part.content else {
            self.duplicates.ids.absorb(std::mem::take(ids), &mut self.staging.tail, now);
            self.replace(part, None, now);
            return false;
        };
        let (mut count, mut last) = (0, None);
        while let Some((hash, slot)) = records.pop_if(|(hash, _)| {
            count == 0 || count < TAKEN_AT_ONCE && !self.staging.is_behind() || last == Some(*hash)
        }) {
            (count, last) = (count + 1, Some(hash));
            let pending = rebuilt.records.remove(slot);
            room.resize(room.bytes().saturating_sub(pending.weight()));
            self.staging.tail.push(now.wall, &pending.carried(now.wall));
            let slot = self.records.insert(pending);
            self.resume(slot);
        }
        let end = rebuilt.left.first().map_or(slice.to, |left| left.from);
        let from = records.last().map_or(end, |(hash, _)| *hash);
        let content = Content::Records(Slice { from, ..slice.clone() });
        let rest = (from < slice.to).then(|| Part { log: part.log, content });
        self.replace(part, rest.clone(), now);
        rest.into_iter().for_each(|rest| *part = rest);
        !records.is_empty()
    }

    pub fn fail_reread(&mut self, error: Error) {
        self.records.unread.failure = Some(error);
    }

    /// Gives up what cannot be read, as a salvage does.
    pub fn abandon_unread(&mut self, now: Now) {
        self.records.unread.list().iter().for_each(|part| self.replace(part, None, now));
    }

    fn replace(&mut self, part: &Part, rest: Option<Part>, now: Now) {
        let unread = &mut self.records.unread;
        let Some(place) = unread.parts.iter().position(|(it, _)| it == part) else { return };
        match rest {
            Some(rest) => unread.parts[place].0 = rest,
            None => {
                if let (Part { content: Content::Records(_), .. }, share) =
                    unread.parts.remove(place)
                {
                    self.budgets.charge(share, -PART_BYTES);
                    self.schedule.ages.remove(share, unread.since);
                    self.totals.pending_records -= 1;
                    // Others may have waited for it alone, so the driver is to look again.
                    self.schedule.timers.set_window(0, Slot::MAX);
                }
            }
        }
        self.staging.tail.push(now.wall, &Entry::Unread(unread.list()));
        self.budgets.set_has_unread(!unread.is_empty());
        self.budgets.line.call(|cap, _, _| cap == Cap::Unread);
    }
}
