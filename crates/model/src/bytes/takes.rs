//! Takes and `returning` as format version 1 holds them: as steps among their field's changes.

use crate::{Arithmetic, Change, Entries, Limit, Name, Number, Patch, Question};

use super::{Decoded, Input, Stored, Unreadable};

const STEPS: u8 = 7;
const ASK: u8 = 8;

fn skip(tag: u8, input: &mut Input<'_>) -> bool {
    input.bytes.strip_prefix(&[tag]).map(|rest| input.bytes = rest).is_some()
}

fn only(field: &Name, change: Change) -> Patch {
    Patch { fields: Entries::One(field.clone(), change), ..Patch::default() }
}

/// Reads a patch's fields and its count of questions. Fields have no order between them, so one
/// field's steps may follow another's.
pub fn read(input: &mut Input<'_>) -> Decoded<Patch> {
    let fields = match u8::take(input)? {
        1 => 1,
        2 => u64::take(input)?,
        _ => return Err(Unreadable::UnknownTag),
    };
    let mut patch = Patch::default();
    for _ in 0..fields {
        let field = Name::take(input)?;
        for _ in 0..if skip(STEPS, input) { u64::take(input)? } else { 1 } {
            if skip(ASK, input) {
                patch.push_question(question(&field, input)?);
            } else {
                patch.merge(only(&field, Change::take(input)?), i64::MIN);
            }
        }
    }
    u16::take(input).map(|_| patch)
}

fn question(field: &Name, input: &mut Input<'_>) -> Decoded<Question> {
    let (asker, (amount, shows)): (_, (Option<Number>, bool)) = Stored::take(input)?;
    let take =
        |amount: Number| only(field, Change::Number(Arithmetic::incr(amount.negated()).into()));
    Ok(Question {
        asker,
        limits: Vec::from_iter(amount.map(|_| Limit::not_negative(field.clone()))),
        shows: Vec::from_iter(shows.then(|| field.clone())),
        change: amount.map(take).unwrap_or_default(),
        ..Question::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Record, Value, timestamp};

    #[test]
    fn a_patch_of_version_1_keeps_its_effect_and_its_replies() {
        let ask = |asker: u8, rest: &[u8]| [&[ASK][..], &[asker; 16], rest].concat();
        // `a`: add 1, and show it. `n`: take 2, take 2 and show it, add 5, take 2.
        let bytes = [
            &[0, 2, 2, 1, 1, b'a', STEPS, 2, 2, 2][..],
            &ask(4, &[0, 1]),
            &[1, 1, b'n', STEPS, 4],
            &ask(1, &[1, 0, 4, 0]),
            &ask(2, &[1, 0, 4, 1]),
            &[2, 10],
            &ask(3, &[1, 0, 4, 0]),
            &[4, 0, 0],
        ]
        .concat();
        let mut input = Input::new(&bytes);
        let (patch, mut record) = (Patch::take(&mut input).unwrap(), Record::default());
        record.insert("n", Value::Int(3));
        let answer = patch.apply(&mut record, timestamp(0)).unwrap();
        assert_eq!((record.int("a"), record.int("n"), input.bytes), (Some(1), Some(4), &[][..]));
        let told = patch.replies(&answer).into_values();
        let told = told.map(|reply| (reply.granted, reply.values.first().map(|it| it.1.clone())));
        let one = Some(Value::Int(1));
        let expected =
            [(Some(true), None), (Some(false), one.clone()), (Some(true), None), (None, one)];
        assert_eq!(Vec::from_iter(told), expected);
    }
}
