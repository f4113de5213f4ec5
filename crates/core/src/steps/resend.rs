//! What is remembered of a call, and what the caller of an update that was accepted before is told.

use std::borrow::Cow;

use coalescer_model::{DeadLetter, Error, ErrorKind, Millis, Patch, Ranges, Reply, Result, Update};

use super::pass::{Pass, Refusal};
use crate::{
    duplicates::{Duplicates, Origin},
    journal::{Entry, IdHash, Note},
    letters::Letters,
    receipt::Receipt,
    records::{self, Claim, Records},
    staging::Staging,
    stats::Stats,
    submission::{Item, Submission},
    time::Now,
};

/// What is left for a resend's time on the way.
const TRAVEL: Millis = 1000;

/// By what an update is known to be one.
#[derive(Clone, Copy, PartialEq)]
pub enum Duplicate {
    Id(IdHash),
    Number,
    Key,
}

impl Duplicate {
    fn id(self, item: &Item) -> Option<IdHash> {
        if let Self::Id(id) = self { Some(id) } else { item.ids().next() }
    }
}

/// The error is for another update under a known id, or one so old that it cannot be told.
#[inline]
pub fn find_duplicate(
    (duplicates, records): (&Duplicates, &Records),
    item: &Item,
    submission: &Submission,
    pass: &Pass,
) -> Result<Option<Duplicate>, Refusal> {
    let (found, unread) = (look_up(duplicates, item, submission, pass)?, &records.unread);
    if unread.is_empty() {
        return Ok(found);
    }
    let is_named = item.identity.as_ref().is_some_and(|it| !it.is_numbered);
    let follows_original = submission.terms.wants_stored || item.update.patch.asks();
    match found {
        None if unread.has_ids() && (is_named || submission.terms.key.is_some()) => {
            Err(Refusal::unread(ErrorKind::InDoubt, "the ids that were accepted before"))
        }
        Some(Duplicate::Number) if unread.has_ids() && item.update.patch.asks() => {
            Err(Refusal::unread(ErrorKind::InDoubt, "the answers that were given before"))
        }
        Some(_) if follows_original && item.update.pieces().any(|it| unread.holds(&it.record)) => {
            Err(Refusal::unread(ErrorKind::InDoubt, "the record's earlier updates"))
        }
        _ => Ok(found),
    }
}

#[inline]
fn look_up(
    duplicates: &Duplicates,
    item: &Item,
    submission: &Submission,
    pass: &Pass,
) -> Result<Option<Duplicate>> {
    for id in item.ids() {
        let Some((known, note)) = duplicates.ids.get(&id)? else { continue };
        if matches!(note, Some(Note::Withdrawn)) {
            return Ok(None);
        }
        let both = [known.fingerprint, item.update.fingerprint];
        if both[0] != both[1] && !both.contains(&[0; 2]) {
            return Err(Error::invalid(
                "id: this record has accepted another update under that id",
            ));
        }
        return Ok(Some(Duplicate::Id(known.hash)));
    }
    if pass.key_lacks.as_ref().is_some_and(|lacks| !lacks.contains(item.index as u64)) {
        return Ok(Some(Duplicate::Key));
    }
    let Some(origin) = submission.terms.origin.as_ref().filter(|_| !pass.has_new_numbers) else {
        return Ok(None);
    };
    Ok(duplicates.producers.has(origin, item.index)?.then_some(Duplicate::Number))
}

pub struct Resends<'a> {
    pub(crate) letters: &'a Letters,
    pub(crate) records: &'a mut Records,
    pub(crate) duplicates: &'a mut Duplicates,
    pub(crate) staging: &'a mut Staging,
    pub(crate) totals: &'a mut Stats,
}

impl Resends<'_> {
    /// Counts an update, and remembers its id.
    #[inline]
    pub fn note_accepted(&mut self, item: &Item, pass: &mut Pass) {
        pass.is_called = false;
        pass.accepted += 1;
        self.totals.accepted += u64::from(item.updates);
        for id in item.ids() {
            let is_numbered = item.identity.as_ref().is_some_and(|it| it.is_numbered);
            let fingerprint = (!is_numbered).then_some(item.update.fingerprint);
            self.duplicates.ids.add(id, fingerprint, &mut self.staging.tail, pass.now);
        }
    }

    /// Counts the reply to an update that was just accepted, and keeps it for a resend.
    #[inline]
    pub fn tell(&mut self, item: &Item, reply: Reply, pass: &mut Pass) -> Receipt {
        if item.local_question().is_some_and(|question| question.expects.is_empty()) {
            self.totals.count_reply(&reply);
        }
        self.totals.missing_rows += u64::from(reply.is_missing);
        // A hold that still stands can be settled in another way.
        let is_open =
            reply.is_denial() && item.local_question().is_some_and(|it| it.only_settles());
        for id in item.ids() {
            let (ids, tail) = (&mut self.duplicates.ids, &mut self.staging.tail);
            match is_open {
                true => ids.note(id, Note::Withdrawn, tail, pass.now),
                false => ids.keep_reply(id, &reply, tail, pass.now),
            }
        }
        pass.told.push(item.index);
        Receipt { duplicate: reply.is_repeat, reply: Some(Box::new(reply)) }
    }

    /// Journals and remembers a producer's accepted numbers, and its position if that is news.
    pub fn note_numbers(&mut self, origin: &Origin, accepted: &Ranges, now: Now) {
        let (producers, tail) = (&mut self.duplicates.producers, &mut self.staging.tail);
        let (name, floor, seen) = (&origin.producer, origin.floor, now.wall);
        if let Some(position) = origin.position.as_ref().filter(|_| producers.is_further(origin)) {
            producers.keep_position(name, position.clone());
            tail.push(seen, &Entry::Position(name.clone(), position.clone()));
        }
        producers.add(name, floor, accepted, now.age_clock());
        let (producer, accepted) = (name.clone(), Cow::Borrowed(accepted));
        tail.push(seen, &Entry::Sequences { producer, floor, accepted, seen });
    }

    pub fn note_sequences(&mut self, submission: &Submission, pass: &Pass, is_open: bool) {
        let Some(origin) = &submission.terms.origin else { return };
        let (producers, name) = (&mut self.duplicates.producers, &origin.producer);
        if pass.accepted > 0 || pass.rest.is_none() && producers.is_further(origin) {
            self.note_numbers(origin, &submission.numbers(), pass.now);
        } else if origin.position.is_none() && is_open && producers.knows(name) {
            // An input's floor moves only with its position.
            producers.add(name, origin.floor, &Ranges::default(), pass.now.age_clock());
        }
        if !pass.told.is_empty() {
            let reply = |&index: &usize| {
                let reply = submission.results[index].as_ref().ok()?.reply.as_deref()?;
                Some((origin.sequences[index], reply.clone()))
            };
            let replies = Vec::from_iter(pass.told.iter().filter_map(reply));
            self.duplicates.producers.keep_replies(name, &replies);
            self.staging.tail.push(pass.now.wall, &Entry::Replies(name.clone(), replies));
        }
    }

    /// For a call whose key is known, the places of its updates that are not accepted.
    pub fn check_key(&self, submission: &Submission) -> Result<Option<Ranges>> {
        let (Some(key), ids) = (&submission.terms.key, &self.duplicates.ids) else {
            return Ok(None);
        };
        match ids.get(&key.content)?.map(|(_, note)| note) {
            Some(Some(Note::Lacks(places))) => Ok(Some(places)),
            Some(_) => Ok(Some(Ranges::default())),
            None if ids.get(&key.name)?.is_none() => Ok(None),
            None => Err(Error::invalid("the idempotency key was used for another request")),
        }
    }

    pub fn note_key(&mut self, submission: &Submission, pass: &Pass) {
        let Some(key) = submission.terms.key.filter(|_| pass.accepted > 0) else { return };
        let (ids, tail) = (&mut self.duplicates.ids, &mut self.staging.tail);
        if pass.key_lacks.is_none() {
            [key.name, key.content]
                .into_iter()
                .for_each(|id| ids.add(id, Some([0; 2]), tail, pass.now));
        }
        let mut lacks = Ranges::default();
        for (place, _) in (0..).zip(&submission.results).filter(|(_, result)| result.is_err()) {
            if pass.key_lacks.as_ref().is_none_or(|before| before.contains(place)) {
                lacks.insert(place, place);
            }
        }
        if !lacks.is_empty() || pass.key_lacks.is_some() {
            ids.note(key.content, Note::Lacks(lacks), tail, pass.now);
        }
    }

    /// What the original was told, if that is remembered.
    pub fn earlier_reply(
        &self,
        item: &Item,
        duplicate: Duplicate,
        submission: &Submission,
    ) -> Option<Reply> {
        let origin =
            submission.terms.origin.as_ref().filter(|_| matches!(duplicate, Duplicate::Number));
        let numbered = origin.and_then(|it| self.duplicates.producers.reply(it, item.index));
        numbered.or_else(|| self.duplicates.ids.reply(&duplicate.id(item)?))
    }

    pub fn skip(
        &mut self,
        item: &Item,
        duplicate: Duplicate,
        submission: &mut Submission,
        now: Now,
    ) -> Result<Receipt> {
        self.totals.duplicates += 1;
        let (id, reply) = (duplicate.id(item), self.earlier_reply(item, duplicate, submission));
        let mut receipt = Receipt { duplicate: true, reply: reply.map(Box::new) };
        if item.update.patch.asks() || item.local_question().is_some() {
            if let Some(claim) = id.and_then(|asker| self.follow_question(item, asker)) {
                submission.terms.answer_wait.take_if(|_| item.update.parts.is_some());
                submission.claims.push(claim);
                return Ok(receipt);
            }
            // An input is read again long after its answers are gone, and nobody waits for them.
            let is_input = submission.terms.origin.as_ref().is_some_and(|it| it.position.is_some());
            if receipt.reply.is_some() || !is_input {
                receipt = receipt.answered()?;
            }
        }
        let may_be_pending = !item.update.patch.asks() && receipt.granted() != Some(false);
        if submission.terms.wants_stored && may_be_pending {
            let known = id.or(submission.terms.key.map(|key| key.content));
            let known = known.and_then(|id| self.duplicates.ids.get(&id).ok()?);
            let born = known.map(|(id, _)| id.accepted(now) - 1000);
            let age =
                submission.terms.origin.as_ref().map(|origin| origin.age.as_millis() as Millis);
            let sent = age.filter(|&age| age > 0).map(|age| now.wall - age - TRAVEL);
            let since = born.or(sent).unwrap_or(Millis::MIN);
            item.update
                .pieces()
                .try_for_each(|it| self.follow(it, (item, id), submission, since))?;
        }
        Ok(receipt)
    }

    /// A duplicate is `stored` only once all that may hold its original is, which came after `since`.
    fn follow(
        &mut self,
        update: &Update,
        (item, id): (&Item, Option<IdHash>),
        submission: &mut Submission,
        since: Millis,
    ) -> Result<()> {
        let (index, tag, may_lack_tag) = (item.index, id.or(item.tag()), id.is_none());
        let fields = records::fields(&update.patch);
        let may_hold_it = |letter: &Cow<'_, DeadLetter>| match self.letters.sender(letter.id) {
            Some(sender) => sender == tag,
            None => {
                letter.time.as_millisecond() >= since
                    && fields.iter().any(|name| letter.patch.fields.get(name).is_some())
            }
        };
        if let Some(letter) = self.letters.of(&update.record).find(may_hold_it) {
            return Err(records::rejected(&letter));
        }
        let is_like_it = |letter: Cow<'_, DeadLetter>| {
            self.letters.sender(letter.id) == Some(None)
                && letter.time.as_millisecond() >= since
                && letter.patch.fields == update.patch.fields
        };
        if may_lack_tag && self.letters.of(&update.record).any(is_like_it) {
            return Err(records::unsure());
        }
        if let Some(slot) = self.records.find(&update.record) {
            let pending = &mut self.records[slot];
            let tickets = [pending.underway_ticket(), pending.open_ticket()].into_iter().flatten();
            let claim = |ticket| Claim {
                index,
                slot,
                ticket,
                version: 0,
                fields: fields.clone(),
                tag,
                may_lack_tag,
                asker: None,
            };
            submission.claims.extend(tickets.map(claim));
        }
        Ok(())
    }

    /// A claim on the patch in which the original still waits for its answer, if it does.
    fn follow_question(&mut self, item: &Item, asker: IdHash) -> Option<Claim> {
        let slot = self.records.find_hashed(item.hash, &item.update.record)?;
        let pending = &mut self.records[slot];
        let holds_it = |patch: &Patch| patch.askers().any(|other| other == asker);
        let ticket = if holds_it(&pending.open.patch()) {
            pending.open_ticket()
        } else {
            let underway = pending.underway()?;
            let mut unsent = underway.division.iter().flat_map(|it| it.unsent());
            let is_underway =
                holds_it(underway.original().patch()) || unsent.any(|it| holds_it(&it.patch));
            pending.underway_ticket().filter(|_| is_underway)
        };
        Some(Claim {
            index: item.index,
            slot,
            version: ticket.as_ref()?.version(),
            ticket: ticket?,
            fields: records::fields(&item.update.patch),
            tag: Some(asker),
            may_lack_tag: false,
            asker: Some(asker),
        })
    }
}
