//! A flush with holds or batches. The script first sends what the decision needs, and then writes
//! all of its records on condition that none of that has changed.

use coalescer_model::{
    Answer, Fence, Flush, Key, Millis, Outcome, Patch, Record, RecordId, Rejection, Result,
    book::{Book, Edits, Hold, pack, unpack},
    config::Kind,
    copy::Terms,
    sink::{
        Snapshot, async_trait,
        case::{Case, Evidence, Party, Verdict},
        holds::Holds,
    },
};
use redis::Value;

use crate::{
    RedisSink,
    keys::{self, Place, Shape},
    node::Lane,
    program::{self, Program},
    read::Stop,
    reply,
    seen::Knowledge,
};

type Strings = Vec<Vec<u8>>;

/// A case, with what the script has said of its records so far.
pub struct Inquiry<'a> {
    case: Case<'a>,
    sides: Vec<Side<'a>>,
    terms: Terms,
    /// `None` while something is unknown.
    decided: Option<(Vec<Verdict>, Answer)>,
}

struct Side<'a> {
    place: Place,
    shape: &'a Shape,
    kind: Kind,
    known: Knowledge,
    /// A digest, and what `lua/holds.lua` found.
    holds: (Vec<u8>, Strings),
    /// The time that it is on the agenda for.
    listed: Option<Millis>,
}

fn key(place: &Place, ending: &str) -> Vec<u8> {
    [&place.base[..], ending.as_bytes()].concat()
}

fn settled_key(place: &Place, id: &str) -> Vec<u8> {
    key(place, &format!("~settled:{id}"))
}

impl Side<'_> {
    fn book(&self, party: &Party<'_>, now: Millis) -> Result<Option<Evidence>> {
        let [exists, deadline, head, rest @ ..] = &self.holds.1[..] else { return Ok(None) };
        let holds = |all: &[Vec<u8>]| {
            all.iter()
                .filter(|it| !it.is_empty())
                .map(|it| unpack(it))
                .collect::<Result<Vec<Hold>>>()
        };
        let head = if head.is_empty() { Default::default() } else { unpack(head)? };
        let (mut book, (named, earliest)) =
            (Book::of(head), rest.split_at(party.ids.len().min(rest.len())));
        holds(named)?.into_iter().for_each(|hold| book.load(hold));
        if head.is_due(now) {
            book.load_earliest(holds(earliest)?, now);
        }
        let deadline = String::from_utf8_lossy(deadline).parse().ok().filter(|&at| at >= 0);
        let mut record = Record { deadline, ..Record::default() };
        // It may have other fields than those that are read.
        record.insert("", if exists.is_empty() { Default::default() } else { true.into() });
        Ok(Some(Evidence { snapshot: Snapshot::new(record, Fence::default()), head, book }))
    }

    fn evidence(&self, party: &Party<'_>, now: Millis) -> Result<Option<Evidence>> {
        let Some(mut evidence) = self.book(party, now)? else { return Ok(None) };
        for field in party.fields(&evidence.book) {
            let changes = party.changes(&field, &evidence.book);
            let value = self.known.value(&field, self.kind, &Vec::from_iter(&changes));
            let Some(value) = value else { return Ok(None) };
            evidence.snapshot.record.insert(field.to_text(), value);
        }
        Ok(Some(evidence))
    }

    fn plan_edits(
        &self,
        Edits { clears, removed, added, heads }: &Edits,
        program: &mut Program<'_>,
    ) {
        let [open, due] = ["~holds", "~due"].map(|ending| key(&self.place, ending));
        let (is_open, id) = (|it: &&Hold| it.charge.is_some(), |it: &Hold| Vec::from(&*it.id));
        if *clears || heads.is_some_and(|[_, new]| new.open == 0) {
            [&open, &due].into_iter().for_each(|key| program.unlink(key));
        } else {
            program.run("HDEL", &open, removed.iter().filter(is_open).map(id));
            program.run("ZREM", &due, removed.iter().filter(is_open).map(id));
        }
        let head = heads
            .iter()
            .filter(|[_, new]| new.open > 0)
            .flat_map(|[_, new]| [Vec::new(), pack(new)]);
        program.run(
            "HSET",
            &open,
            added.iter().filter(is_open).flat_map(|it| [id(it), pack(it)]).chain(head),
        );
        program.run(
            "ZADD",
            &due,
            added.iter().filter(is_open).flat_map(|it| [it.until.to_string().into(), id(it)]),
        );
        for hold in added.iter().filter(|it| !is_open(it)) {
            let operands = [pack(hold), b"PXAT".into(), hold.until.to_string().into()];
            program.run("SET", &settled_key(&self.place, &hold.id), operands);
        }
    }

    /// Takes what the script said of it. Without an outcome, the case goes another round.
    fn learn(&mut self, party: &Party<'_>, remark: &[Value]) -> Option<Outcome> {
        if let Some([digest, found]) = remark.get(2).map(reply::items) {
            self.holds = (reply::bytes(digest).into(), reply::strings(found));
        }
        let error = reply::text(remark.get(1).filter(|_| !self.known.learn(remark, self.shape))?);
        let Some(("WRONGTYPE", why)) = error.split_once(' ') else {
            let keys = self.place.base.escape_ascii();
            return Some(Outcome::Unavailable(format!(
                "Redis: {error}; holds need +@read +@write on {keys}*"
            )));
        };
        let changed = party.pieces().flat_map(|piece| piece.fields.iter()).map(|it| it.0.clone());
        let is_one_field =
            changed.chain(party.fields(&Book::default())).all(|it| it == self.shape.field);
        let Some(kind) = program::plain_kind(why).filter(|_| self.shape.is_open && is_one_field)
        else {
            return Some(Outcome::Rejected(Rejection::new(why)));
        };
        (self.kind, self.known, self.holds) = (kind, Knowledge::default(), Default::default());
        None
    }
}

impl<'a> Inquiry<'a> {
    pub fn new(sink: &'a RedisSink, flush: &'a Flush, now: Millis) -> Self {
        let case = Case::new(flush);
        let side = |party: &Party<'_>| {
            let (shape, name) =
                (sink.shapes.of(&party.record.table), sink.shapes.name(party.record));
            let (place, known) =
                (Place::of_record(name, sink.nodes.is_cluster), Knowledge::default());
            Side { place, shape, kind: shape.kind, known, holds: Default::default(), listed: None }
        };
        let sides = case.parties.iter().map(side).collect();
        Self { case, sides, terms: sink.usage.terms(now), decided: None }
    }

    /// Decides it if all is known, and gives what has to be on the agenda before it is written.
    pub fn decide(&mut self) -> Result<Vec<(RecordId, Millis)>, Outcome> {
        let found = self
            .sides
            .iter()
            .zip(&self.case.parties)
            .map(|(it, party)| it.evidence(party, self.terms.now));
        let found =
            found.collect::<Result<Vec<_>>>().map_err(|it| Outcome::Unavailable(it.to_string()))?;
        let is_known = found.iter().all(Option::is_some);
        self.decided = is_known.then(|| self.case.decide(found, self.terms)).transpose()?;
        let verdicts = self.decided.iter().flat_map(|(verdicts, _)| verdicts);
        let due = |((verdict, side), party): ((&Verdict, &mut Side<'_>), &Party<'_>)| {
            let due =
                verdict.edits.new_due().filter(|&due| side.listed.replace(due) != Some(due))?;
            Some((party.record.clone(), due))
        };
        Ok(verdicts.zip(&mut self.sides).zip(&self.case.parties).filter_map(due).collect())
    }

    /// Its steps, the keys that they may touch, and its answer.
    pub fn program(&self, now: Millis) -> Result<(Strings, Strings, Answer), Rejection> {
        let (mut args, mut keys) =
            (vec![b"case".into(), self.sides.len().to_string().into()], Vec::new());
        for (place, (side, party)) in self.sides.iter().zip(&self.case.parties).enumerate() {
            let verdict = self.decided.as_ref().map(|(verdicts, _)| &verdicts[place]);
            let patch = verdict.map_or_else(Patch::default, |it| it.patch.clone());
            let plain = self.case.flush.with(party.record.clone(), patch);
            let mut program =
                Program::new(&plain, (side.kind, side.shape), &side.place, &side.known, now)?;
            let book = side
                .book(party, self.terms.now)
                .ok()
                .flatten()
                .map(|it| it.book)
                .unwrap_or_default();
            party.fields(&book).into_iter().for_each(|field| program.expect_field(field));
            let numbers = [self.terms.now as usize, Book::PAGE, party.ids.len()];
            program.args.extend([b"holds".into(), side.holds.0.clone()]);
            program.args.extend(numbers.map(|number| number.to_string().into()));
            program.args.extend(party.ids.iter().map(|id| Vec::from(&***id)));
            verdict.into_iter().for_each(|verdict| side.plan_edits(&verdict.edits, &mut program));
            keys.extend(program.keys());
            keys.extend(["~holds", "~due"].map(|ending| key(&side.place, ending)));
            keys.extend(party.ids.iter().map(|id| settled_key(&side.place, id)));
            args.push(program.args.len().to_string().into());
            args.extend(program.args);
        }
        Ok((args, keys, self.decided.as_ref().map(|it| it.1.clone()).unwrap_or_default()))
    }

    /// Takes what the script said of its records. Without an outcome, it goes another round.
    pub fn learn(&mut self, remarks: &[Value]) -> Option<Outcome> {
        remarks.iter().find_map(|remark| {
            let [Value::Int(number), remark] = reply::items(remark) else { return None };
            let place = *number as usize - 1;
            self.sides.get_mut(place)?.learn(&self.case.parties[place], reply::items(remark))
        })
    }
}

#[async_trait]
impl Holds for RedisSink {
    fn batch_key(&self, records: &[&RecordId]) -> Result<Key> {
        let mut slots = records.iter().map(|record| self.slot(&self.shapes.name(record)));
        let first = slots.next().unwrap_or(0);
        if slots.any(|slot| slot != first) {
            return Err(coalescer_model::Error::invalid(
                "Redis Cluster can judge an atomic batch only within one slot; give its keys the same \
                 {tag}, or set answers = \"local\" on their tables",
            ));
        }
        Ok(format!("{{{}}}", keys::tag(first)).into())
    }

    async fn book(&self, record: &RecordId, wants_holds: bool) -> Result<Book> {
        let mut book = Book::default();
        if !wants_holds && !self.agenda.is_used(self, &self.usage).await? {
            return Ok(book);
        }
        let place = Place::of_record(self.shapes.name(record), self.nodes.is_cluster);
        let mut call = redis::cmd(if wants_holds { "HGETALL" } else { "HMGET" });
        call.arg(key(&place, "~holds")).arg((!wants_holds).then_some(""));
        let found = match self.run(&self.nodes.master(place.slot), Lane::Reads, call).await {
            Ok(found) => reply::strings(&found),
            Err(Stop::Unreadable(error, _) | Stop::Closed(error) | Stop::Failed(error)) => {
                return Err(error);
            }
            Err(_) => {
                return Err(coalescer_model::Error::unavailable(
                    "Redis: the record's slot is being moved",
                ));
            }
        };
        let pairs = if wants_holds { found } else { [vec![Vec::new()], found].concat() };
        for [id, bytes] in pairs.as_chunks().0.iter().filter(|[_, bytes]| !bytes.is_empty()) {
            match id.is_empty() {
                true => book.head = unpack(bytes)?,
                false => book.load(unpack(bytes)?),
            }
        }
        Ok(book)
    }

    async fn sweep(&self) -> Result<bool> {
        self.agenda.sweep(self, &self.usage).await
    }
}
