//! A record as one JSON object, as the default table holds it.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use serde::Serialize;

use crate::{
    Answer, Flush, Millis, Name, Patch, Record, Rejection, Value,
    json::{Json, read, stored},
    timestamp,
};

#[derive(Clone, Debug)]
pub struct Document {
    pub fields: String,
    pub expires_at: Option<Millis>,
}

impl Document {
    pub fn to_record(&self) -> Result<Record, Rejection> {
        let mut record = Record { deadline: self.expires_at, ..Record::default() };
        for (name, json) in read::document(&self.fields)? {
            record.insert(name, stored::value(json, 1));
        }
        Ok(record)
    }

    fn decide(
        old: Option<&Self>,
        patch: &Patch,
        now: Millis,
    ) -> Result<(Patch, Answer), Rejection> {
        let (asked, mut record) = (BTreeSet::from_iter(patch.asked_fields()), Record::default());
        let is_live = |old: &&Self| old.expires_at.is_none_or(|deadline| deadline > now);
        if patch.has_premises() {
            record = old.filter(is_live).map(Self::to_record).transpose()?.unwrap_or_default();
            if patch.is_stale(&record) {
                return Ok((Patch::default(), Answer::stale()));
            }
        } else if let Some(old) = old.filter(is_live).filter(|_| !patch.starts_anew()) {
            for (name, json) in read::document(&old.fields)? {
                if asked.contains(&Name::Text(name.clone())) {
                    record.insert(name, stored::value(json, 1));
                }
            }
        }
        patch.decide(&record)
    }

    /// The document after a patch, or `None` if its row is to go. What the patch does not
    /// name keeps its very text. One that has expired since the updates were accepted stays, for
    /// those that follow them.
    pub fn patched(
        old: Option<&Self>,
        flush: &Flush,
        now: Millis,
    ) -> Result<(Option<Self>, Answer), Rejection> {
        #[derive(Serialize)]
        #[serde(untagged)]
        enum Field<'a> {
            Kept(&'a read::RawValue),
            Changed(Json<'a, Value>),
        }
        let judged = flush.judged_at(now);
        let is_gone = old.is_none_or(|old| old.expires_at.is_some_and(|at| at <= judged));
        let (given, now) = (flush.patch_for(is_gone, now), judged);
        let decided = given.is_judged().then(|| Self::decide(old, given, now));
        let (decided, answer) = decided.transpose()?.unzip();
        let (patch, answer) = (decided.as_ref().unwrap_or(given), answer.unwrap_or_default());
        let (mut record, mut kept) = (Record::default(), BTreeMap::new());
        if let Some(old) = old.filter(|_| !patch.delete) {
            record.deadline = old.expires_at;
            for (name, json) in read::document(&old.fields)? {
                let name = Name::Text(name);
                let change = patch.fields.get(&name);
                let value = match change.filter(|change| !change.is_constant()) {
                    Some(change) => stored::to_change(json, &[change], 1),
                    // A stand-in shows whether the field survives an expiry.
                    None => Value::Bool(true),
                };
                if change.is_none() {
                    kept.insert(name.clone(), json);
                }
                record.fields.insert(name, value);
            }
        }
        patch.apply(&mut record, timestamp(now))?;
        flush.report_record(&record, patch);
        if record.is_empty() && record.deadline.is_none() {
            flush.report_size(0, 0);
            return Ok((None, answer));
        }
        let fields = record.fields.iter().map(|(name, value)| {
            (
                name.to_text(),
                kept.get(name).map_or(Field::Changed(Json(value)), |json| Field::Kept(json)),
            )
        });
        let fields = plain_json(&fields.collect::<BTreeMap<_, _>>());
        flush.report_size(fields.len() as u64, record.most_members());
        Ok((Some(Self { fields, expires_at: record.deadline }), answer))
    }
}

/// JSON whose floats always have a point: JSONB would give `1e20` back as an integer.
pub fn plain_json(content: &impl Serialize) -> String {
    struct Pointed;
    impl serde_json::ser::Formatter for Pointed {
        fn write_f64<W: io::Write + ?Sized>(&mut self, out: &mut W, number: f64) -> io::Result<()> {
            write!(out, "{number}{}", if number.fract() == 0.0 { ".0" } else { "" })
        }
    }
    let mut bytes = Vec::with_capacity(64);
    let written =
        content.serialize(&mut serde_json::Serializer::with_formatter(&mut bytes, Pointed));
    written.ok().and_then(|()| String::from_utf8(bytes).ok()).unwrap_or_default()
}
