//! Updates that give fields integers, decimals or text, which go straight between the wire and the
//! engine's types. Each function gives `None` for any other, and the generated messages take over.

use std::{collections::VecDeque, io::Write};

use coalescer_model::{
    Append, Arithmetic, Change, Key, Name, Number, Plain, RecordId, Start, Text, Update, Value,
    json,
};

use super::wire::{self, Field};

#[inline]
fn text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok()
}

#[inline]
fn read_value(bytes: &[u8]) -> Option<Value> {
    Some(match wire::only(bytes)? {
        (1, Field::Number(number)) => Value::Int(wire::unzigzag(number)),
        (3, Field::Bytes(bytes)) => text(bytes)?.into(),
        (6, Field::Bytes(bytes)) => json::read::decimal(text(bytes)?).ok()?.into(),
        _ => return None,
    })
}

fn read_append(mut bytes: &[u8]) -> Option<Change> {
    let mut append = Append { items: VecDeque::with_capacity(1), keep_last: None };
    while !bytes.is_empty() {
        match wire::take(&mut bytes)? {
            (1, Field::Bytes(item)) => append.items.push_back(read_value(item)?),
            (2, Field::Number(count)) => append.keep_last = Some(count),
            _ => return None,
        }
    }
    append.into_plain()
}

/// The names of the update before. Neighbours mostly share them, and a copy is quicker than a new one.
pub struct Names<'a>([(&'a [u8], Text); 2]);

impl<'a> Names<'a> {
    const TABLE: usize = 0;
    const FIELD: usize = 1;

    pub(super) fn new() -> Self {
        Self([(b"", RecordId::DEFAULT_TABLE.into()), (b"", Text::default())])
    }

    #[inline(always)]
    fn get(&mut self, place: usize, bytes: &'a [u8]) -> Option<&Text> {
        let (last, name) = &mut self.0[place];
        if last.len() != bytes.len() || !last.iter().zip(bytes).all(|(a, b)| a == b) {
            let is_default = place == Self::TABLE && bytes.is_empty();
            *name = if is_default { RecordId::DEFAULT_TABLE } else { text(bytes)? }.into();
            *last = bytes;
        }
        Some(name)
    }
}

/// An operation's field, its tag, and its operand.
#[inline(always)]
fn split_op(mut op: &[u8]) -> Option<(&[u8], u64, &[u8])> {
    match (wire::take(&mut op)?, wire::only(op)?) {
        ((1, Field::Bytes(field)), (tag, Field::Bytes(operand))) => Some((field, tag, operand)),
        _ => None,
    }
}

#[inline(always)]
fn read_change(tag: u64, operand: &[u8]) -> Option<Change> {
    match tag {
        3 => match wire::only(operand)? {
            (1, Field::Number(by)) => Some(Change::Add(wire::unzigzag(by))),
            _ => Plain::Incr.change(read_value(operand)?),
        },
        4 => Plain::Set.change(read_value(operand)?),
        7 => Plain::Min.change(read_value(operand)?),
        8 => Plain::Max.change(read_value(operand)?),
        9 => read_append(operand),
        _ => None,
    }
}

/// Fills a blank update where it lies, since each move of one so fresh stalls the processor. Where
/// it gives up, it may have filled a part.
#[inline(always)]
pub fn read<'a>(mut bytes: &'a [u8], names: &mut Names<'a>, update: &mut Update) -> Option<()> {
    let (Update { record, id, patch, .. }, mut has_key) = (update, false);
    while !bytes.is_empty() {
        match wire::take(&mut bytes)? {
            (1, Field::Bytes(table)) => record.table = names.get(Names::TABLE, table)?.clone(),
            (2, Field::Bytes(key)) if !std::mem::replace(&mut has_key, true) => {
                match wire::only(key)? {
                    (1, Field::Bytes(key)) => record.key = Key::from(text(key)?),
                    (2, Field::Number(key)) => record.key = Key::Int(wire::unzigzag(key)),
                    _ => return None,
                }
            }
            (3, Field::Bytes(own)) => {
                *id = Some(text(own)?).filter(|it| !it.is_empty()).map(Into::into)
            }
            (4, Field::Number(_)) => {}
            (15, Field::Bytes(op)) => {
                let (field, tag, operand) = split_op(op)?;
                let field = names.get(Names::FIELD, field)?;
                let field = Name::Text(field.clone());
                patch.fields.get(&field).is_none().then_some(())?;
                patch.fields.insert(field, read_change(tag, operand)?);
            }
            _ => return None,
        }
    }
    has_key.then_some(())
}

#[inline(always)]
fn write_value(tag: u8, value: &Value, out: &mut Vec<u8>) -> Option<()> {
    wire::put_nested(tag, out, |out| match value {
        Value::Int(number) => {
            wire::put_number(1, wire::zigzag(*number), out);
            Some(())
        }
        Value::Text(text) => {
            wire::put_bytes(3, text.as_bytes(), out);
            Some(())
        }
        Value::Decimal(number) => wire::put_nested(6, out, |out| write!(out, "{number}").ok()),
        _ => None,
    })
}

#[inline]
fn write_change(change: &Change, out: &mut Vec<u8>) -> Option<()> {
    let mut number = |tag, number: Option<Number>| write_value(tag, &number?.to_value().ok()?, out);
    match change {
        Change::Add(by) => write_value(3, &Value::Int(*by), out),
        Change::Put(value) => write_value(4, value, out),
        // One update's number has one operation, which its start tells.
        Change::Number(packed) => match packed.get() {
            Arithmetic { start: Start::Zero, add, .. } => number(3, add),
            Arithmetic { start: Start::High, high, .. } => number(7, high),
            Arithmetic { start: Start::Low, low, .. } => number(8, low),
        },
        Change::Append(append) => wire::put_nested(9, out, |out| {
            append.items.iter().try_for_each(|item| write_value(1, item, out))?;
            append.keep_last.iter().for_each(|&count| wire::put_number(2, count, out));
            Some(())
        }),
        _ => None,
    }
}

/// Without a sequence number. Where it gives up, it may have written a part.
#[inline]
pub fn write(update: &Update, out: &mut Vec<u8>) -> Option<()> {
    let RecordId { table, key, .. } = update.only_changes_fields().then_some(&update.record)?;
    if &**table != RecordId::DEFAULT_TABLE {
        wire::put_bytes(1, table.as_bytes(), out);
    }
    wire::put_nested(2, out, |out| match key {
        Key::Int(number) => {
            wire::put_number(2, wire::zigzag(*number), out);
            Some(())
        }
        Key::Text(text) => {
            wire::put_bytes(1, text.as_bytes(), out);
            Some(())
        }
        _ => None,
    })?;
    update.id.iter().for_each(|id| wire::put_bytes(3, id.as_bytes(), out));
    let written = update.patch.fields.try_for_each(|name, change| {
        let Name::Text(field) = name else { return Err(()) };
        wire::put_nested(15, out, |out| {
            wire::put_bytes(1, field.as_bytes(), out);
            write_change(change, out).ok_or(())
        })
    });
    written.ok()
}
