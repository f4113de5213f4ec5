//! Parting what the store refused from the rest of a patch.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Change, Expiry, Name, Patch, Question, Record, Rejection, Value};

/// Above this many fields, the rest of a patch goes in halves, lest each further fault resend all.
const FEW: usize = 16;

type Field<'a> = (&'a Name, &'a Change);

pub struct Division {
    /// What is at fault for certain, and why.
    pub dead: Vec<(Patch, Rejection)>,
    /// To be sent in order.
    pub parts: Vec<Patch>,
}

/// As few patches as do what these do.
fn in_order(pieces: impl IntoIterator<Item = Patch>) -> Vec<Patch> {
    let mut parts = Vec::<Patch>::new();
    for piece in pieces.into_iter().filter(|piece| !piece.is_empty()) {
        if parts.last_mut().is_none_or(|last| last.follow_with(piece.clone()).is_err()) {
            parts.push(piece);
        }
    }
    parts
}

#[doc(hidden)]
impl Patch {
    /// Whether finding its faults one rejection at a time would take long.
    pub fn is_wide(&self) -> bool {
        self.fields.len() > FEW
    }

    /// Adds to a rejection the other fields that do not fit the record, if its own does not.
    pub fn find_other_faults(&self, record: &Record, why: &mut Rejection) {
        let fault = |(name, change): Field<'_>| {
            let value = record.fields.get(name).unwrap_or(&Value::Null);
            change.fits(value).err().map(|why| why.at(name.clone()))
        };
        let faults = Vec::from_iter(self.fields.iter().filter_map(fault));
        if !self.delete && faults.iter().any(|fault| fault.field() == why.field()) {
            why.set_others(faults);
        }
    }

    /// Removals go first, because they make room. Every part repeats the expiry, so that none can
    /// bring back a record that expired between two of them.
    pub fn divide(&self, mut why: Rejection) -> Division {
        let others = why.take_others();
        if self.asks() {
            return self.divide_sequence(why);
        }
        if self.lapsed.is_some() || self.fields.is_empty() {
            return Division {
                dead: vec![(Self { lapsed: None, ..self.clone() }, why)],
                parts: Vec::new(),
            };
        }
        let mut fields: BTreeMap<_, _> = self.fields.iter().collect();
        let mut dead = Vec::new();
        for why in [why].into_iter().chain(others) {
            let culprit = self.sole_field().or(why.field()).map(Name::Text);
            if let Some(field) = culprit.and_then(|name| fields.remove_entry(&name)) {
                dead.push((self.part(false, &[field], Expiry::Keep), why));
            }
        }
        let rest = Vec::from_iter(fields);
        let mut parts = if dead.is_empty() || dead.len() == 1 && rest.len() > FEW {
            self.halves(rest)
        } else {
            vec![self.part(self.delete, &rest, self.expiry)]
        };
        parts.retain(|part| !part.is_empty());
        Division { dead, parts }
    }

    /// Plain changes to fields that no question involves go apart first. Then the questions that
    /// involve the field at fault are lost, each as a whole, and all else is tried without them.
    fn divide_sequence(&self, why: Rejection) -> Division {
        let involved = BTreeSet::from_iter(self.questions().iter().flat_map(Question::involves));
        let only = |piece: &Self, wanted: bool| {
            let fields = piece.fields.iter().filter(|(name, _)| involved.contains(name) == wanted);
            piece.part(piece.delete && !wanted, &Vec::from_iter(fields), piece.expiry)
        };
        let plain = || [self].into_iter().chain(self.questions().iter().map(|it| &it.after));
        let apart = in_order(plain().map(|piece| only(piece, false)));
        if apart.iter().any(|part| !part.fields.is_empty()) && !self.questions()[0].change.delete {
            let mut rest = only(self, true);
            for question in self.questions() {
                rest.push_question(Question {
                    after: only(&question.after, true),
                    ..question.clone()
                });
            }
            return Division { dead: Vec::new(), parts: [apart, vec![rest]].concat() };
        }
        let culprit = why.field().map(Name::Text).filter(|field| involved.contains(field));
        let (mut lost, mut pieces) = (Self::default(), vec![self.own_changes()]);
        for question in self.questions() {
            let (alone, mut kept) =
                (Question { after: Self::default(), ..question.clone() }, Self::default());
            let is_lost =
                culprit.as_ref().is_none_or(|field| alone.involves().any(|it| it == field));
            if is_lost { &mut lost } else { &mut kept }.push_question(alone);
            pieces.extend([kept, question.after.clone()]);
        }
        Division { dead: vec![(lost, why)], parts: in_order(pieces) }
    }

    fn halves(&self, fields: Vec<Field<'_>>) -> Vec<Self> {
        let (mut removals, mut rest): (Vec<_>, Vec<_>) =
            fields.into_iter().partition(|(_, change)| change.is_unset());
        if rest.is_empty() {
            rest = std::mem::take(&mut removals);
        }
        let (first, second) = rest.split_at(rest.len() / 2);
        let parts = [(self.delete, &removals[..]), (false, first), (false, second)];
        let parts = parts.into_iter().filter(|(delete, fields)| *delete || !fields.is_empty());
        parts.map(|(delete, fields)| self.part(delete, fields, self.expiry)).collect()
    }

    fn part(&self, delete: bool, fields: &[Field<'_>], expiry: Expiry) -> Self {
        Self {
            delete,
            fields: fields.iter().map(|&(name, change)| (name.clone(), change.clone())).collect(),
            asked: None,
            expiry,
            lapsed: None,
            has_defaults: self.has_defaults,
        }
    }
}
