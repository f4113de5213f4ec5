//! Parting what the store refused from the rest of a patch.

use std::collections::BTreeMap;

use super::{Change, Expiry, Name, Patch, Record, Rejection, Value};

/// Above this many fields, the rest of a patch goes in halves, lest each further fault resend all.
const FEW: usize = 16;

type Field<'a> = (&'a Name, &'a Change);

pub struct Division {
    /// What is at fault for certain, and why.
    pub dead: Vec<(Patch, Rejection)>,
    /// To be sent in order.
    pub parts: Vec<Patch>,
}

impl Patch {
    /// Whether finding its faults one rejection at a time would take long.
    pub(crate) fn is_wide(&self) -> bool {
        self.fields.len() > FEW
    }

    /// Adds to a rejection the other fields that do not fit the record, if its own does not.
    pub(crate) fn find_other_faults(&self, record: &Record, why: &mut Rejection) {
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
    pub(crate) fn divide(&self, mut why: Rejection) -> Division {
        let others = why.take_others();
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
            questions: fields.iter().map(|(_, change)| change.questions().count() as u16).sum(),
            expiry,
            lapsed: None,
            has_defaults: self.has_defaults,
        }
    }
}
