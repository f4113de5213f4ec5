//! A flush that its record's fields alone cannot decide: it has holds, or batches over several records.
//!
//! The store reads what each party needs, the case gives a plain flush and the edits of its holds
//! for each, and the store writes all of that with the fence in one atomic step.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    Answer, Change, Flush, HoldStep, Member, Name, Outcome, Patch, Question, RecordId, Refusal,
    Rejection, Reply, Text,
    book::{Book, Edits, Head},
    copy::{RecordCopy, Step, Terms},
    sink::Snapshot,
};

pub struct Case<'a> {
    pub flush: &'a Flush,
    pub parties: Vec<Party<'a>>,
    /// The party of each batch's each member.
    places: Vec<usize>,
}

/// One of a case's records.
pub struct Party<'a> {
    pub record: &'a RecordId,
    /// The holds that are named.
    pub ids: BTreeSet<&'a Text>,
    questions: Vec<&'a Question>,
    own: Option<&'a Patch>,
}

/// What the store has of a party.
pub struct Evidence {
    pub snapshot: Snapshot,
    /// As it was stored.
    pub head: Head,
    /// The holds that are named, and the earliest if the head is due.
    pub book: Book,
}

/// What the store is to write for a party.
#[derive(Default)]
pub struct Verdict {
    pub patch: Patch,
    pub edits: Edits,
}

/// A party while the case is decided.
struct State {
    copy: RecordCopy,
    plain: Patch,
    head: Head,
    read: Book,
}

impl Party<'_> {
    /// How many of the flush's updates ask of it.
    pub fn uses(&self) -> usize {
        self.questions.len()
    }

    pub fn pieces(&self) -> impl Iterator<Item = &Patch> {
        self.own.into_iter().chain(self.questions.iter().flat_map(|it| [&it.change, &it.after]))
    }

    /// The fields whose values the decision needs, for a store that reads no others.
    pub fn fields(&self, book: &Book) -> BTreeSet<Name> {
        let asked = self.questions.iter().flat_map(|it| it.reads());
        let since = self.pieces().filter_map(|it| Some(&it.period.as_ref()?.since));
        let held = book.holds().flat_map(|hold| &hold.charge).flat_map(|it| it.fields());
        let holding = self.questions.iter().filter(|it| it.hold.is_some());
        let changed = holding.flat_map(|it| it.change.fields.iter());
        let changed = changed.filter(|(_, it)| it.arithmetic().is_some()).map(|(name, _)| name);
        BTreeSet::from_iter(asked.chain(since).chain(held).chain(changed))
            .into_iter()
            .cloned()
            .collect()
    }

    /// The changes that a field may undergo.
    pub fn changes(&self, field: &Name, book: &Book) -> Vec<Change> {
        let charges = book.holds().flat_map(|hold| &hold.charge);
        let amounts = charges.flat_map(|it| it.amounts.iter().chain(&it.periodic));
        let undone = amounts.filter(|(name, _)| name == field).map(|&(_, by)| Change::adding(by));
        self.pieces().filter_map(|it| it.fields.get(field).cloned()).chain(undone).collect()
    }
}

impl State {
    fn new(Evidence { snapshot, head, book }: Evidence, terms: Terms) -> Self {
        let (mut copy, read) = (RecordCopy::new(&snapshot, true), book.clone());
        copy.book = book;
        let plain = copy.catch_up(terms).unwrap_or_default();
        Self { copy, plain, head, read }
    }

    fn take(&mut self, step: Step, terms: Terms) -> Result<Reply, Rejection> {
        self.copy.take(&step, terms);
        if step.plain.delete || self.plain.is_empty() {
            self.plain = step.plain;
        } else {
            self.plain.follow_with(step.plain)?;
        }
        Ok(step.reply)
    }

    fn ask(
        &mut self,
        question: &Question,
        change: &Patch,
        terms: Terms,
    ) -> Result<Reply, Rejection> {
        self.take(self.copy.plan(question, change, terms)?, terms)
    }

    fn verdict(self) -> Verdict {
        Verdict { patch: self.plain, edits: self.copy.book.edits(&self.read, self.head) }
    }
}

impl<'a> Case<'a> {
    /// Whether holds would matter to a patch that has none, if its record had some.
    pub fn may_concern(flush: &Flush) -> bool {
        let (patch, has_limits) = (flush.patch(), |it: &Question| !it.limits.is_empty());
        !flush.record().is_raw()
            && !patch.questions().iter().any(Question::presumes)
            && (patch.starts_anew() || patch.questions().iter().any(has_limits))
    }

    pub fn new(flush: &'a Flush) -> Self {
        let party =
            |record, own| Party { record, ids: BTreeSet::new(), questions: Vec::new(), own };
        let (mut parties, mut places, mut known) = (Vec::new(), Vec::new(), BTreeMap::new());
        if !flush.record().is_batch() {
            parties.push(party(flush.record(), Some(flush.patch())));
            parties[0].questions.extend(flush.patch().questions());
        }
        for Member { record, question } in flush.patch().members() {
            let place = *known.entry(record).or_insert(parties.len());
            if place == parties.len() {
                parties.push(party(record, None));
            }
            parties[place].questions.push(question);
            places.push(place);
        }
        for party in &mut parties {
            party.ids.extend(party.questions.iter().filter_map(|it| it.hold.as_ref()?.id()));
        }
        Self { flush, parties, places }
    }

    /// Takes each party's evidence, or `None` for one that is locked. It gives a verdict for each.
    pub fn decide(
        &self,
        found: Vec<Option<Evidence>>,
        terms: Terms,
    ) -> Result<(Vec<Verdict>, Answer), Outcome> {
        let terms = Terms { accepted: self.flush.judged_at(terms.now), ..terms };
        let mut states = Vec::from_iter(found.into_iter().map(|it| Some(State::new(it?, terms))));
        let answer = match &mut states[..] {
            states if self.flush.record().is_batch() => self.decide_batches(states, terms),
            [Some(state)] if !state.copy.book.is_behind || self.flush.is_unfenced() => {
                self.decide_own(state, terms)
            }
            // Its limits must wait for the holds that are due to be undone.
            _ => return Err(Outcome::Busy),
        };
        let verdicts = states.into_iter().map(|it| it.map(State::verdict).unwrap_or_default());
        Ok((verdicts.collect(), answer.map_err(Outcome::Rejected)?))
    }

    /// Passes on what the sink has said of a party's plain flush.
    pub fn report(&self, plain: &Flush) {
        if !self.flush.record().is_batch() {
            self.flush.report_as(plain);
        }
    }

    /// Whether it may leave a hold in the store.
    pub fn names_holds(flush: &Flush) -> bool {
        let members = flush.patch().members().map(|member| &member.question);
        flush.patch().questions().iter().chain(members).any(|it| it.hold.is_some())
    }

    fn decide_own(&self, state: &mut State, terms: Terms) -> Result<Answer, Rejection> {
        let (patch, plain) = (self.flush.patch(), Question::default());
        if state.copy.is_unmakeable(patch.delete) {
            state.copy.book.clear();
            state.plain = if patch.delete { Patch::deletion() } else { Patch::default() };
            let is_missed = patch.asks() || !patch.fields.is_empty();
            return Ok(if is_missed { Answer::missing() } else { Answer::default() });
        }
        state.ask(&plain, patch, terms)?;
        let mut replies = Vec::with_capacity(patch.questions().len());
        for question in patch.questions() {
            if question.hold.as_deref() == Some(&HoldStep::Expire { undoes: false }) {
                state.plain = Patch::default();
            }
            replies.push(state.ask(question, &question.change, terms)?);
            if !question.after.is_empty() {
                state.ask(&plain, &question.after, terms)?;
            }
        }
        Ok(if patch.asks() { Answer::of_replies(&replies) } else { Answer::default() })
    }

    fn decide_batches(
        &self,
        states: &mut [Option<State>],
        terms: Terms,
    ) -> Result<Answer, Rejection> {
        let (mut places, mut replies) = (&self.places[..], Vec::new());
        for Question { members, .. } in self.flush.patch().questions() {
            let own = places.split_off(..members.len()).unwrap_or_default();
            replies.push(decide_batch(members, own, states, terms)?);
        }
        Ok(Answer::of_replies(&replies))
    }
}

/// All of its members apply, or none.
fn decide_batch(
    members: &[Member],
    places: &[usize],
    states: &mut [Option<State>],
    terms: Terms,
) -> Result<Reply, Rejection> {
    let mut steps = Vec::<Step>::with_capacity(members.len());
    // A record that comes twice is tried on a copy.
    let (mut first_steps, mut trials) = (BTreeMap::new(), BTreeMap::<usize, RecordCopy>::new());
    for (number, (Member { question, .. }, &place)) in members.iter().zip(places).enumerate() {
        let Some(state) = states[place].as_ref().filter(|it| !it.copy.book.is_behind) else {
            return Ok(Reply::refused(Refusal::Locked));
        };
        let mut trial = first_steps.get(&place).map(|&first: &usize| {
            trials.entry(place).or_insert_with(|| {
                let mut copy = state.copy.clone();
                copy.take(&steps[first], terms);
                copy
            })
        });
        first_steps.entry(place).or_insert(number);
        let step =
            trial.as_deref().unwrap_or(&state.copy).plan(question, &question.change, terms)?;
        trial.iter_mut().for_each(|copy| copy.take(&step, terms));
        if let Some(refusal) = step.reply.refusal {
            return Ok(Reply::refused(refusal));
        } else if step.reply.is_denial() && question.is_conditional() {
            let mut parts = vec![Reply::verdict(false); members.len()];
            // Its values would include the batch's earlier updates, which do not apply either.
            parts[number] = Reply { values: Vec::new(), ..step.reply };
            return Ok(Reply { parts, ..Reply::verdict(false) });
        }
        steps.push(step);
    }
    // Where its holds show that the batch has been here before, so have its other updates.
    let holding = members.iter().zip(&steps).filter(|(it, _)| it.question.hold.is_some());
    let mut holding = holding.filter(|(_, step)| !step.reply.is_missing).peekable();
    let is_repeat = holding.peek().is_some() && holding.all(|(_, step)| step.reply.is_repeat);
    let granted = members.iter().any(|it| it.question.is_conditional()).then_some(true);
    let mut parts = Vec::with_capacity(members.len());
    for ((mut step, &place), Member { question, .. }) in steps.into_iter().zip(places).zip(members)
    {
        let Some(state) = &mut states[place] else { continue };
        if is_repeat && question.hold.is_none() {
            let reply = state.copy.repeat(question, &question.change, terms)?;
            step = Step { reply, ..Step::default() };
        }
        step.reply.granted = step.reply.granted.filter(|_| question.is_conditional());
        parts.push(state.take(step, terms)?);
    }
    Ok(Reply { granted, is_repeat, parts, ..Reply::default() })
}
