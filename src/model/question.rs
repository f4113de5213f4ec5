//! Updates that need an answer: a `take`, or a look at a number's new value.
//!
//! Questions stay in order among a field's steps. The store gives back only what each such field
//! held before the flush, and replaying the steps from there gives every caller's reply.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use super::{Change, Name, Number, Patch, Record, Rejection, Text, Value, json};

/// Names the update that asked: the hash of its id, or a random stand-in.
pub type Asker = [u8; 16];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Question {
    pub asker: Asker,
    /// Subtracted if that much is left.
    pub take: Option<Number>,
    /// The reply includes the value after this step.
    pub shows: bool,
}

impl Question {
    /// What a granted take leaves, or `None` if nothing is taken.
    pub fn left(&self, value: &Value) -> Result<Option<Value>, Rejection> {
        match self.take {
            Some(amount) if !value.is_absent() => amount.take_from(Number::of(value)?),
            _ => Ok(None),
        }
    }
}

/// What one caller is told.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    pub granted: Option<bool>,
    pub values: Vec<(Text, Value)>,
    /// Why the store refused the update for good.
    pub rejection: Option<String>,
}

impl Reply {
    /// Adds what another part of a divided patch had to say.
    pub fn absorb(&mut self, other: Self) {
        self.granted = self.granted.or(other.granted);
        self.rejection = self.rejection.take().or(other.rejection);
        self.values.retain(|(field, _)| other.values.iter().all(|(newer, _)| newer != field));
        self.values.extend(other.values);
    }
}

/// What the store must tell, and remember, for a flush's takes to be answered.
///
/// [`Patch::apply`] gives it and [`Fence::insert`](super::Fence::insert) keeps it. It is empty
/// for most flushes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Answer(pub(crate) Record);

impl Answer {
    /// Notes what a field that is asked about held before the flush.
    pub(crate) fn note(&mut self, field: &Name, value: &Value) {
        // Anything else is replaced or rejected before a question meets it.
        if Number::of(value).is_ok() {
            self.0.fields.insert(field.clone(), value.clone());
        }
    }

    /// Reads the form that `Display` gives.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let field = |(name, json)| Some((Name::Text(name), json::read::value(json, 1).ok()?));
        let fields = json::read::document(text).ok()?.into_iter().map(field);
        Some(Self(Record { fields: fields.collect::<Option<_>>()?, deadline: None }))
    }
}

/// As a JSON object.
impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&json::to_string(&self.0))
    }
}

impl Change {
    pub fn questions(&self) -> impl DoubleEndedIterator<Item = &Question> {
        self.steps().iter().filter_map(|step| match step {
            Self::Ask(question) => Some(&**question),
            _ => None,
        })
    }

    pub fn asks(&self) -> bool {
        self.questions().next_back().is_some()
    }
}

impl Patch {
    pub(crate) fn asks(&self) -> bool {
        self.questions > 0
    }

    /// The fields whose value before the patch the store must tell, for takes and `returning`.
    pub fn asked_fields(&self) -> impl Iterator<Item = &Name> {
        self.fields.iter().filter(|(_, change)| change.asks()).map(|(name, _)| name)
    }

    pub(crate) fn askers(&self) -> impl Iterator<Item = Asker> {
        self.fields.iter().flat_map(|(_, change)| change.questions()).map(|asked| asked.asker)
    }

    /// Visits the questions of a patch that is one update.
    pub(crate) fn each_question(&mut self, mut visit: impl FnMut(&mut Question)) {
        self.fields.each_mut(|_, change| {
            let Change::Steps(steps) = change else { return };
            for step in steps {
                if let Change::Ask(question) = step {
                    visit(question);
                }
            }
        });
    }

    /// What to give [`Fence::insert`](super::Fence::insert), from the record as it was before the
    /// patch. Only the [asked fields](Self::asked_fields) need be there.
    pub fn answer(&self, record: &Record) -> Answer {
        let mut answer = Answer::default();
        if self.asks() && !self.delete {
            for (field, _) in self.fields.iter().filter(|(_, change)| change.asks()) {
                answer.note(field, record.fields.get(field).unwrap_or(&Value::Null));
            }
        }
        answer
    }

    pub(crate) fn replies(&self, answer: &Answer) -> BTreeMap<Asker, Reply> {
        let mut replies = BTreeMap::<_, Reply>::new();
        for (field, change) in self.fields.iter().filter(|(_, change)| change.asks()) {
            let mut value = answer.0.fields.get(field).cloned().unwrap_or_default();
            for step in change.steps() {
                let Change::Ask(question) = step else {
                    step.apply(&mut value);
                    continue;
                };
                let (reply, left) =
                    (replies.entry(question.asker).or_default(), question.left(&value));
                reply.granted = question.take.map(|_| matches!(left, Ok(Some(_))));
                value = left.ok().flatten().unwrap_or(value);
                if question.shows {
                    reply.values.push((field.to_text(), value.clone()));
                }
            }
        }
        replies
    }

    /// The patch without its questions, for when their callers have been told of a rejection.
    pub(crate) fn unasked(mut self) -> Self {
        let mut fields = Vec::new();
        self.fields.drain(|name, mut change| {
            if let Change::Steps(steps) = &mut change {
                steps.retain(|step| !matches!(step, Change::Ask(_)));
            }
            fields.extend((!change.steps().is_empty()).then_some((name, change)));
        });
        (self.fields, self.questions) = (fields.into_iter().collect(), 0);
        self
    }
}
