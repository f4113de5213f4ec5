//! The form of everything that the journal holds. Released journals are read by it, so a tag
//! keeps its meaning for good, and anything new needs a new format version.

use std::{borrow::Cow, sync::Arc};

use jiff::Timestamp;
use rust_decimal::Decimal;

use super::{Stored, Unreadable, put_counted};
use crate::{
    Answer, DeadLetter, Edge, Entries, Expectation, Expiry, FlushId, Key, Limit, Member, Name,
    Number, Patch, Premise, Question, Ranges, RecordId, Refusal, Rejection, Reply, Side, Text,
    Value, forms, layouts,
};

layouts! {
    struct FlushId { writer, sequence }
    struct DeadLetter { id, time, record, field, patch, reason }
    struct RecordId { table, key }
    enum Key { 0 => Int(it), 1 => Text(it), 2 => Bytes(it), 3 => Composite(it), }
    enum Name { 0 => Int(it), 1 => Text(it), }
    enum Value {
        0 => Null,
        1 => Bool(it),
        2 => Int(it),
        3 => Float(it),
        4 => Decimal(it),
        5 => Time(it),
        6 => Text(it),
        7 => Bytes(it),
        8 => List(it),
        9 => Set(it),
        10 => Map(it),
        11 => Opaque(it),
        12 => Sketch(it),
    }
    enum Expiry { 0 => Keep, 1 => Never, 2 => At(it), 3 => IfNone(it), }
    struct Expectation { field, may_be_absent, range }
    struct Limit { field, side, edge }
    enum Side { 0 => AtLeast, 1 => AtMost, }
    enum Refusal { 0 => Locked, 1 => TooManyHolds, }
    enum Edge { 0 => Number(it), 1 => Field(it), }
    enum Number { 0 => Int(it), 1 => Float(it), 2 => Decimal(it), 3 => Time(it), }
}

const DELETES: u8 = 1;
const HAS_DEFAULTS: u8 = 2;
const ASKS: u8 = 4;
const HAS_PERIOD: u8 = 8;
const NEEDS_CASE: u8 = 16;
/// No questions, no change of the expiry, and no branch for a lapse.
const NOTHING_ELSE: [u8; 3] = [0; 3];
const NAMES_ITS_LIMIT: u8 = 2;
const OF_A_CASE: u8 = 3;

fn missing() -> (Text, Value) {
    (Text::fixed(Answer::MISSING), Value::Bool(true))
}

/// A premise stands among its question's expectations, as one that no value meets: its range starts
/// with the largest integer less its tag. A release that knows no premises thus gives a no.
fn as_expectation(premise: &Premise) -> Expectation {
    let (tag, detail) = match *premise {
        Premise::Any(_) => (0, 0),
        Premise::Lacks(_) => (1, 0),
        Premise::Has(_) => (2, 0),
        Premise::Holds(_, digest) => (3, digest.into()),
        Premise::Counts(count) => (4, count.into()),
        Premise::Expires(None) => (5, 0),
        Premise::Expires(Some(deadline)) => (6, deadline.into()),
    };
    let range = Some((Number::Int(i128::MAX - tag), Number::Int(detail)));
    Expectation {
        field: premise.field().cloned().unwrap_or("".into()),
        may_be_absent: false,
        range,
    }
}

fn as_premise(expected: &Expectation) -> Option<Premise> {
    let (Number::Int(low), Number::Int(detail)) = expected.range? else { return None };
    let field = || expected.field.clone();
    Some(match i128::MAX.checked_sub(low)? {
        0 => Premise::Any(field()),
        1 => Premise::Lacks(field()),
        2 => Premise::Has(field()),
        3 => Premise::Holds(field(), detail.try_into().ok()?),
        4 => Premise::Counts(detail.try_into().ok()?),
        5 => Premise::Expires(None),
        6 => Premise::Expires(Some(detail.try_into().ok()?)),
        _ => return None,
    })
}

forms! {
    [] Member: |Member { record, question }, out| {
        record.put(out);
        question.put(out);
        question.hold.put(out)
    }, |input| {
        let (record, (question, hold)) = Stored::take(input)?;
        Ok(Member { record, question: Question { hold, ..question } })
    };
    // Its hold and its members follow in its patch, where a flag tells of them.
    [] Question: |Question { asker, limits, expects, premises, shows, change, after, hold: _, members: _ }, out| {
        asker.put(out);
        limits.put(out);
        ((expects.len() + premises.len()) as u64).put(out);
        expects.iter().for_each(|expected| expected.put(out));
        premises.iter().for_each(|premise| as_expectation(premise).put(out));
        shows.put(out);
        change.put(out);
        after.put(out)
    }, |input| {
        let (asker, limits) = Stored::take(input)?;
        let (mut expects, mut premises) = (Vec::<Expectation>::take(input)?, Vec::new());
        expects.retain(|expected| as_premise(expected).map(|it| premises.push(it)).is_none());
        let (shows, (change, after)) = Stored::take(input)?;
        Ok(Question { asker, limits, expects, premises, shows, change, after, hold: None, members: Vec::new() })
    };
    [] Text: |text, out| put_counted(text.as_bytes(), out), |input| input.text().map(Into::into);
    [] Patch: |patch @ Patch { delete, fields, asked, expiry, lapsed, has_defaults, period }, out| {
        let flag = |is_set: bool, flag| if is_set { flag } else { 0 };
        if patch.only_changes_fields() {
            out.push(flag(*has_defaults, HAS_DEFAULTS));
            fields.put(out);
            return out.extend_from_slice(&NOTHING_ELSE);
        }
        let needs_case = patch.needs_case();
        out.push(
            flag(*delete, DELETES) | flag(*has_defaults, HAS_DEFAULTS) | flag(asked.is_some(), ASKS)
                | flag(period.is_some(), HAS_PERIOD) | flag(needs_case, NEEDS_CASE)
        );
        fields.put(out);
        Cow::Borrowed(patch.questions()).put(out);
        expiry.put(out);
        lapsed.put(out);
        period.iter().for_each(|period| period.put(out));
        for question in patch.questions().iter().filter(|_| needs_case) {
            question.hold.put(out);
            question.members.put(out);
        }
    }, |input| {
        let flags = u8::take(input)?;
        if flags & !(DELETES | HAS_DEFAULTS | ASKS | HAS_PERIOD | NEEDS_CASE) != 0 {
            return Err(Unreadable::UnknownTag);
        }
        let start = input.bytes;
        let mut patch = match Entries::take(input) {
            Err(Unreadable::UnknownTag) if flags & ASKS == 0 => {
                input.bytes = start;
                super::takes::read(input)?
            }
            Ok(fields)
                if flags & !HAS_DEFAULTS == 0
                    && let Some(rest) = input.bytes.strip_prefix(&NOTHING_ELSE) =>
            {
                input.bytes = rest;
                return Ok(Patch { has_defaults: flags != 0, ..Patch::changing(fields) });
            }
            fields => {
                let mut patch = Patch { fields: fields?, ..Patch::default() };
                Vec::take(input)?.into_iter().for_each(|question| patch.push_question(question));
                patch
            }
        };
        (patch.delete, patch.has_defaults) = (flags & DELETES != 0, flags & HAS_DEFAULTS != 0);
        (patch.expiry, patch.lapsed) = Stored::take(input)?;
        if flags & HAS_PERIOD != 0 {
            patch.period = Some(Arc::new(Stored::take(input)?));
        }
        if flags & NEEDS_CASE != 0 {
            for question in patch.take_questions() {
                let (hold, members) = Stored::take(input)?;
                patch.push_question(Question { hold, members, ..question });
            }
        }
        Ok(patch)
    };
    [] Reply: |Reply { granted, failed, values, rejection, is_missing, is_repeat, refusal, parts }, out| {
        if *is_repeat || refusal.is_some() || !parts.is_empty() {
            (OF_A_CASE, (*is_repeat, *refusal)).put(out);
            parts.put(out);
        }
        match failed {
            Some(failed) => {
                out.push(NAMES_ITS_LIMIT);
                failed.put(out)
            }
            None => granted.put(out),
        }
        match is_missing {
            true => vec![missing()].put(out),
            false => values.put(out),
        }
        rejection.put(out)
    }, |input| {
        let (_, ((is_repeat, refusal), parts)): (u8, _) = match input.bytes.first() {
            Some(&OF_A_CASE) => Stored::take(input)?,
            _ => Default::default(),
        };
        let (granted, failed) = match u8::take(input)? {
            0 => (None, None),
            1 => (Some(bool::take(input)?), None),
            NAMES_ITS_LIMIT => (Some(false), Some(Stored::take(input)?)),
            _ => return Err(Unreadable::UnknownTag),
        };
        let mut values = Vec::take(input)?;
        let is_missing = values.pop_if(|last| *last == missing()).is_some();
        Ok(Reply { granted, failed, values, rejection: Stored::take(input)?, is_missing, is_repeat, refusal, parts })
    };
    [] Decimal: |number, out| (number.mantissa(), number.scale()).put(out), |input| {
        let (mantissa, scale) = Stored::take(input)?;
        Decimal::try_from_i128_with_scale(mantissa, scale).map_err(|_| Unreadable::Malformed)
    };
    [] Timestamp: |time, out| (time.as_second(), time.subsec_nanosecond()).put(out), |input| {
        let (second, nanosecond) = Stored::take(input)?;
        Timestamp::new(second, nanosecond).map_err(|_| Unreadable::Malformed)
    };
    [] Ranges: |ranges, out| Cow::Borrowed(ranges.as_slice()).put(out), |input| {
        let mut ranges = Ranges::default();
        Vec::take(input)?.into_iter().for_each(|(first, last)| ranges.insert(first, last));
        Ok(ranges)
    };
    [] Rejection: |why, out| (why.path().to_vec(), why.cause().to_owned()).put(out), |input| {
        let (path, cause): (Vec<Name>, String) = Stored::take(input)?;
        Ok(path.into_iter().rfold(Rejection::new(cause), Rejection::at))
    };
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bytes::Input;

    #[test]
    fn premises_come_back_and_no_value_meets_the_expectations_that_stand_for_them() {
        let premises = vec![
            Premise::Any("a".into()),
            Premise::Lacks("b".into()),
            Premise::Has("c".into()),
            Premise::Holds("d".into(), u64::MAX),
            Premise::Counts(3),
            Premise::Expires(None),
            Premise::Expires(Some(-5)),
        ];
        let values = [Value::Null, Value::Int(0), Value::Int(i64::MAX), Value::Float(1e38)];
        assert!(
            premises.iter().all(|it| !values.iter().any(|value| as_expectation(it).holds(value)))
        );
        let range = Some((Number::Int(-1), Number::Int(1)));
        let expects = vec![Expectation { field: "n".into(), may_be_absent: true, range }];
        let (question, mut bytes) =
            (Question { premises, expects, ..Question::default() }, Vec::new());
        question.put(&mut bytes);
        assert_eq!(Question::take(&mut Input::new(&bytes)), Ok(question));
    }

    #[test]
    fn nesting_without_end_is_refused() {
        let lists = [8, 1].repeat(100_000);
        assert_eq!(Value::take(&mut Input::new(&lists)), Err(Unreadable::Malformed));
    }
}
