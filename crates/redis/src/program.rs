//! A patch as steps for `lua/plan.lua`.
//!
//! The script plans counters, bounds and changes to containers by itself. For the rest, such as
//! decimals and limits, it sends back the stored value. The result is then worked out here, and
//! written on condition that the value is still the same.

use std::collections::BTreeSet;

use coalescer_model::{
    Answer, Arithmetic, Change, Expiry, Flush, Millis, Name, Number, Patch, Rejection, Value,
    config::Kind, no_other,
};

use crate::{
    keys::{Place, Shape},
    seen::{Knowledge, Seen, Unit},
    value,
};

/// Lua passes at most 8,000 values to one call.
pub const CHUNK: usize = 1000;

pub struct Program<'a> {
    pub args: Vec<Vec<u8>>,
    pub answer: Answer,
    /// The fields that it names, each of which may have a key of its own.
    fields: BTreeSet<Name>,
    kind: Kind,
    may_be_plain: bool,
    key: &'a [u8],
    place: &'a Place,
    known: &'a Knowledge,
}

#[deny(clippy::wildcard_enum_match_arm)]
pub fn type_name(kind: Kind) -> &'static str {
    match kind {
        Kind::Hash => "hash",
        Kind::Counter => "string",
        Kind::Zset => "zset",
        Kind::Set => "set",
        Kind::List => "list",
        _ => no_other(),
    }
}

/// The plain key that a script's error says was found in place of a hash.
pub fn plain_kind(error: &str) -> Option<Kind> {
    let (found, _) = error.strip_prefix("the key holds a ")?.split_once(", not a hash")?;
    [Kind::Counter, Kind::Set, Kind::List].into_iter().find(|&kind| type_name(kind) == found)
}

/// The plain key that could take this patch, if it changes their one field and no other.
fn fitting_kind(patch: &Patch, field: &Name) -> Option<Kind> {
    let changes = patch.pieces().flat_map(|piece| piece.fields.iter());
    if changes.clone().map(|(name, _)| name).chain(patch.asked_fields()).any(|it| it != field) {
        return None;
    }
    let steps = changes.flat_map(|(_, change)| change.steps()).filter(|step| !step.is_unset());
    let fits = |kind, step: &Change| match step {
        Change::Put(value) | Change::Default(value) => value::check(kind, value).is_ok(),
        step => fits_key(kind, step),
    };
    steps.clone().next()?;
    let mut kinds = [Kind::Counter, Kind::Set, Kind::List].into_iter();
    kinds.find(|&kind| steps.clone().all(|step| fits(kind, step)))
}

fn fits_key(kind: Kind, step: &Change) -> bool {
    match (kind, step) {
        (Kind::Hash, _) | (_, Change::Put(_) | Change::Default(_)) => true,
        (Kind::Set, step) => matches!(step, Change::Members(_)),
        (Kind::List, step) => matches!(step, Change::Append(_)),
        (Kind::Counter, Change::Distinct(_)) => true,
        (Kind::Counter | Kind::Zset, step) => step.arithmetic().is_some(),
        _ => no_other(),
    }
}

fn bytes(name: &Name) -> Vec<u8> {
    name.to_text().as_bytes().into()
}

impl<'a> Program<'a> {
    pub fn new(
        flush: &Flush,
        (kind, shape): (Kind, &Shape),
        place: &'a Place,
        known: &'a Knowledge,
        now: Millis,
    ) -> Result<Self, Rejection> {
        let patch = flush.patch_for(known.is_gone, now);
        // In a table without a kind, the plain key that this one is, or could be.
        let plain = match kind {
            _ if !shape.is_open => None,
            Kind::Hash => fitting_kind(patch, &shape.field),
            found => (found == Kind::Counter).then_some(found),
        };
        let decided = known.decide(patch, kind)?;
        let (given, nothing) = (patch, Patch::default());
        let patch = match &decided {
            Some((plain, _)) => plain,
            // The script is to send the asked fields first.
            None if given.is_judged() => &nothing,
            None => given,
        };
        let guess = match (patch.has_lapsed(now), known.has_no_expiry) {
            (false, _) => "",
            (true, false) => "some",
            (true, true) => "none",
        };
        let patch = patch.lapsed.as_deref().filter(|_| known.has_no_expiry).unwrap_or(patch);
        let is_over = patch.is_expired(now)
            || known.has_no_expiry && matches!(patch.expiry, Expiry::IfNone(at) if at <= now);
        let (expiry, deadline) = match patch.expiry {
            _ if is_over => ("set", String::new()),
            Expiry::Keep => ("keep", String::new()),
            Expiry::Never => ("set", String::new()),
            Expiry::At(deadline) => ("set", deadline.to_string()),
            Expiry::IfNone(deadline) => ("keep", deadline.to_string()),
        };
        let (key, deletes) = (&place.key[..], if patch.delete || is_over { "1" } else { "0" });
        let mut args = vec![type_name(kind).into(), key.into(), place.base.clone()];
        args.extend([deletes, guess, expiry, &deadline].map(Vec::from));
        args.extend((flush.may_come_late(now) && !known.is_gone).then(|| b"lives".into()));
        args.extend(plain.into_iter().flat_map(|kind| ["plain", type_name(kind)]).map(Vec::from));
        let answer = decided.as_ref().map(|(_, answer)| answer.clone()).unwrap_or_default();
        let changed = patch.fields.iter().map(|(field, _)| field);
        let fields = changed.chain(given.asked_fields()).cloned().collect();
        let mut program =
            Self { args, answer, fields, kind, may_be_plain: plain.is_some(), key, place, known };
        for field in given.asked_fields().filter(|_| !given.starts_anew()) {
            program.expect(&(field.clone(), None));
        }
        for (field, change) in patch.fields.iter() {
            let unit = (field.clone(), None);
            let planned = match (patch.delete, is_over) {
                (_, true) => Ok(()),
                (true, false) => program.put_result(&unit, change, Value::Null),
                (false, false) => program.change(&unit, change),
            };
            planned.map_err(|why| why.at(field.clone()))?;
        }
        Ok(program)
    }

    /// Every key that the script may touch for it.
    pub fn keys(&self) -> Vec<Vec<u8>> {
        let mark = self.may_be_plain.then(|| self.place.was_string());
        if self.kind != Kind::Hash {
            return [self.key.into()].into_iter().chain(mark).collect();
        }
        let fields = self.fields.iter().map(bytes).chain(self.known.containers.iter().cloned());
        self.place.keys(&Vec::from_iter(fields)).into_iter().chain(mark).collect()
    }

    /// Has the script go on only if the field is as it was sent.
    pub fn expect_field(&mut self, field: Name) {
        self.expect(&(field.clone(), None));
        self.fields.insert(field);
    }

    fn step(&mut self, name: &str, (field, entry): &Unit, rest: impl IntoIterator<Item = Vec<u8>>) {
        self.args.extend([
            format!("{name}{}", if entry.is_some() { "." } else { "" }).into(),
            bytes(field),
        ]);
        self.args.extend(entry.iter().map(bytes).chain(rest));
    }

    /// Plans a command, or several if its operands are many, or none if it has none.
    pub fn run(&mut self, command: &str, key: &[u8], operands: impl IntoIterator<Item = Vec<u8>>) {
        let mut operands = operands.into_iter().peekable();
        while operands.peek().is_some() {
            let chunk = Vec::from_iter(operands.by_ref().take(CHUNK));
            self.args.extend([
                "run".into(),
                (chunk.len() + 2).to_string().into(),
                command.into(),
                key.into(),
            ]);
            self.args.extend(chunk);
        }
    }

    pub fn unlink(&mut self, key: &[u8]) {
        self.args.extend([&b"run"[..], b"2", b"UNLINK", key].map(Vec::from));
    }

    fn sibling(&self, field: &Name) -> Vec<u8> {
        self.place.container(self.kind, field.to_text().as_bytes())
    }

    fn speller(&self) -> fn(&Value) -> Vec<u8> {
        if self.kind == Kind::Hash { value::to_element } else { value::to_plain }
    }

    /// Has the script send the stored value, or go on if that is still the one that it sent.
    fn expect(&mut self, unit: &Unit) {
        let seen = self.known.seen.get(unit);
        let is_container = seen.and_then(Seen::sample).is_some();
        let digest = seen.map(|seen| seen.digest.clone()).unwrap_or_default();
        self.step(if is_container { "whole" } else { "expect" }, unit, [digest]);
    }

    fn put_result(
        &mut self,
        unit: &Unit,
        change: &Change,
        mut value: Value,
    ) -> Result<(), Rejection> {
        change.fits(&value)?;
        change.apply(&mut value);
        self.put(unit, &value)
    }

    fn put(&mut self, unit @ (field, entry): &Unit, value: &Value) -> Result<(), Rejection> {
        value::check(self.kind, value)?;
        let (key, name, sibling) = (self.key, bytes(field), self.sibling(field));
        match (self.kind, entry, value) {
            (_, Some(entry), Value::Null) => self.run("HDEL", &sibling, [bytes(entry)]),
            (_, Some(entry), _) => {
                self.run("HSET", &sibling, [bytes(entry), value::to_element(value)])
            }
            (Kind::Counter, _, Value::Null) => self.unlink(key),
            (Kind::Set | Kind::List, ..) => {
                self.unlink(key);
                self.fill(unit, value);
            }
            (Kind::Counter, ..) => self.run("SET", key, [value::to_cell(value).0]),
            (Kind::Zset, _, Value::Null) => self.run("ZREM", key, [name]),
            (Kind::Zset, ..) => self.run("ZADD", key, [value::to_cell(value).0, name]),
            (Kind::Hash, None, _) => self.put_field(unit, value),
            _ => no_other(),
        }
        Ok(())
    }

    fn put_field(&mut self, unit: &Unit, value: &Value) {
        let (key, name, sibling) = (self.key, bytes(&unit.0), self.sibling(&unit.0));
        let [index, texts] = [b"~types", b"~texts"].map(|end| [&self.place.base[..], end].concat());
        self.unlink(&sibling);
        match value {
            Value::List(_) | Value::Set(_) | Value::Map(_) | Value::Sketch(_) => {
                [key, &texts].into_iter().for_each(|key| self.run("HDEL", key, [name.clone()]));
                self.fill(unit, value);
            }
            Value::Null => [key, &index, &texts]
                .into_iter()
                .for_each(|key| self.run("HDEL", key, [name.clone()])),
            scalar => {
                let (text, tag) = value::to_cell(scalar);
                match tag {
                    Some("text" | "bytes") => self.step("text", unit, [text]),
                    _ => self.run("HSET", key, [name.clone(), text]),
                }
                let note = [name].into_iter().chain(tag.map(Vec::from));
                self.run(tag.map_or("HDEL", |_| "HSET"), &index, note);
            }
        }
    }

    /// Writes a list, a set, a map or a sketch to its key, which is empty.
    fn fill(&mut self, unit: &Unit, value: &Value) {
        let spell = self.speller();
        let (kind, command, elements): (_, _, Vec<_>) = match value {
            Value::List(items) => ("list", "RPUSH", items.iter().map(spell).collect()),
            Value::Set(members) => {
                ("set", "SADD", members.iter().map(|it| spell(&it.into())).collect())
            }
            Value::Map(map) => (
                "hash",
                "HSET",
                map.iter().flat_map(|(name, it)| [bytes(name), spell(it)]).collect(),
            ),
            Value::Sketch(sketch) => ("string", "SET", vec![sketch.to_bytes()]),
            _ => return,
        };
        self.step("replace", unit, [kind.into()]);
        self.run(command, &self.sibling(&unit.0), elements);
    }

    fn change(&mut self, unit: &Unit, change: &Change) -> Result<(), Rejection> {
        if let Some(step) = change.steps().iter().find(|step| !fits_key(self.kind, step)) {
            return Err(value::misfit(self.kind, step.kind()));
        }
        let seen = self.known.seen.get(unit);
        let number = change.arithmetic().and_then(|step| operands(&step, self.kind));
        match (change, number, seen) {
            (Change::Put(value), ..) => return self.put(unit, value),
            (Change::Default(value), ..) => {
                self.step("default", unit, [Vec::new()]);
                let start = self.args.len();
                self.put(unit, value)?;
                self.args[start - 1] = (self.args.len() - start).to_string().into();
            }
            (_, Some(operands), None) => self.step("number", unit, operands.map(Vec::from)),
            (
                Change::Append(_) | Change::Members(_) | Change::Map(_) | Change::Distinct(_),
                _,
                None,
            ) if unit.1.is_none() => {
                return self.change_in_place(unit, change);
            }
            (_, _, Some(seen)) if let Some(sample) = seen.sample() => {
                return self.change_container(unit, change, seen, &sample);
            }
            _ => return self.rewrite(unit, change),
        }
        Ok(())
    }

    fn rewrite(&mut self, unit: &Unit, change: &Change) -> Result<(), Rejection> {
        self.expect(unit);
        let is_whole = |seen: &&Seen| seen.sample().is_none() || !seen.strings.is_empty();
        let Some(seen) = self.known.seen.get(unit).filter(is_whole) else { return Ok(()) };
        self.put_result(unit, change, seen.value(self.kind, unit, &[change]))
    }

    /// The container may be huge, or hold what another program spelled its own way. So it is
    /// fetched and rewritten only where nothing else will do.
    fn change_container(
        &mut self,
        unit: &Unit,
        change: &Change,
        seen: &Seen,
        sample: &Value,
    ) -> Result<(), Rejection> {
        let steps = change.steps().iter().skip_while(|step| matches!(step, Change::Default(_)));
        if let Some(first) = steps.clone().next().filter(|first| first.kind() != sample.kind()) {
            first.fits(sample)?;
        }
        let edits = Vec::from_iter(steps);
        let is_in_place = edits.iter().all(|edit| match (edit, sample) {
            (Change::Append(_), Value::List(_)) | (Change::Members(_), Value::Set(_)) => true,
            // Its entries are planned from what they held before the flush.
            (Change::Map(_), Value::Map(_)) => edits.len() == 1,
            _ => false,
        });
        if !is_in_place {
            return self.rewrite(unit, change);
        }
        self.step("expect", unit, [seen.digest.clone()]);
        edits.into_iter().try_for_each(|edit| self.change_in_place(unit, edit))
    }

    /// Changes a list, a set, a map or a sketch with Redis's own commands.
    fn change_in_place(&mut self, unit: &Unit, change: &Change) -> Result<(), Rejection> {
        let (sibling, spell) = (self.sibling(&unit.0), self.speller());
        match change {
            Change::Append(append) => {
                self.step("change", unit, ["list".into()]);
                self.run("RPUSH", &sibling, append.items.iter().map(spell));
                let keep = append.keep_last.and_then(|keep| i64::try_from(keep).ok());
                self.run(
                    "LTRIM",
                    &sibling,
                    keep.into_iter().flat_map(|keep| [-keep, -1]).map(|it| it.to_string().into()),
                );
            }
            Change::Members(members) => {
                self.step("change", unit, ["set".into()]);
                for (command, wanted) in [("SREM", false), ("SADD", true)] {
                    let those = members.iter().filter(|&(_, &added)| added == wanted);
                    self.run(command, &sibling, those.map(|(member, _)| spell(&member.into())));
                }
            }
            Change::Distinct(sketch) if sketch.stand_ins().next().is_some() => {
                self.step("change", unit, ["string".into()]);
                self.run("PFADD", &sibling, sketch.stand_ins().map(Vec::from));
            }
            Change::Map(entries) => {
                self.step("change", unit, ["hash".into()]);
                entries.try_for_each(|name, change| {
                    self.change(&(unit.0.clone(), Some(name.clone())), change)
                        .map_err(|why| why.at(name.clone()))
                })?;
            }
            _ => return self.rewrite(unit, change),
        }
        Ok(())
    }
}

/// The arguments of the script's `number` step, if it can be exact with them.
fn operands(step: &Arithmetic, kind: Kind) -> Option<[String; 6]> {
    let largest = if kind == Kind::Zset { 1 << 53 } else { i64::MAX as u128 };
    let spell = |number: Option<Number>| match number {
        None => Some(String::new()),
        Some(Number::Int(number)) if number.unsigned_abs() <= largest => Some(number.to_string()),
        Some(Number::Float(number)) => Some(format!("{number:?}")),
        _ => None,
    };
    let [initial, add, low, high] =
        [Some(step.initial().ok()?), Some(step.add?), step.low, step.high].map(spell);
    let threshold = |bound: Option<Number>, limit: i64| match (
        step.add,
        bound.unwrap_or(Number::Int(limit.into())),
    ) {
        (Some(Number::Int(add)), Number::Int(bound)) => bound.saturating_sub(add).to_string(),
        _ => String::new(),
    };
    Some([
        initial?,
        add?,
        low?,
        high?,
        threshold(step.low, i64::MIN),
        threshold(step.high, i64::MAX),
    ])
}
