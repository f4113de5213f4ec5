//! Arithmetic that the server's own SQL can do, and an update's numbers cannot: on a decimal of
//! more than 28 digits, on the upper half of `BIGINT UNSIGNED`, and on MySQL's booleans.
//!
//! It is tried only once the usual way has failed, which keeps it off the path of other rows.

use std::sync::Arc;

use bigdecimal::BigDecimal;
use coalescer_model::{
    Answer, Arithmetic, Change, Name, Number, Patch, Record, Rejection, Start, Value,
    sink::snapshot::Columns,
};

use super::cells::from_json;
use crate::shared::{Column, ColumnType, Limit, RowChange, Schema};

fn big(number: Number) -> Option<BigDecimal> {
    match number {
        Number::Int(number) => Some(number.into()),
        Number::Decimal(number) => {
            Some(BigDecimal::new(number.mantissa().into(), number.scale().into()))
        }
        _ => None,
    }
}

fn compute(column: &Column, arithmetic: &Arithmetic, value: &Value) -> Option<Value> {
    let mut number = match value {
        Value::Null if arithmetic.start == Start::Zero => BigDecimal::default(),
        Value::Opaque(digits) => digits.parse().ok()?,
        value => big(Number::of(value).ok()?)?,
    };
    number += big(arithmetic.add?)?;
    if let Some(low) = arithmetic.low {
        number = number.max(big(low)?);
    }
    if let Some(high) = arithmetic.high {
        number = number.min(big(high)?);
    }
    let scale = match column.kind {
        ColumnType::Decimal(scale) => scale.map_or(number.fractional_digit_count(), i64::from),
        _ if column.limit == Limit::Unsigned => 0,
        _ => return None,
    };
    // Whether it is in range, the server says.
    let held = Some(number.with_scale(scale)).filter(|held| *held == number)?;
    Some(from_json(&column.kind, Some(&held.to_plain_string())))
}

fn result(column: &Column, change: &Change, mut value: Value) -> Option<Value> {
    for step in change.steps() {
        value = column.as_operand(value);
        match step.fits(&value) {
            Ok(()) => _ = step.apply(&mut value),
            Err(_) => value = compute(column, &step.arithmetic()?, &value)?,
        }
    }
    Some(value)
}

/// A patch with the results of such arithmetic in place of it.
struct WorkedOut {
    patch: Patch,
    answer: Answer,
    /// The results that no update can hold. The patch has a zero for each.
    opaque: Vec<(Name, Value)>,
}

/// `None` if the patch has no such arithmetic.
fn work_out(schema: &Schema, stored: Option<&Record>, given: &Patch) -> Option<WorkedOut> {
    let blank = schema.blank();
    let start = |is_new: bool, field: &Name| {
        let row = stored.filter(|_| !is_new).or(blank.as_ref());
        row.and_then(|row| row.fields.get(field)).cloned().unwrap_or_default()
    };
    let (mut patch, answer) =
        given.decide_from(|field| Ok(start(given.starts_anew(), field))).ok()?;
    let (is_new, mut opaque, mut has_any) = (patch.delete, Vec::new(), false);
    patch.fields.each_mut(|field, change| {
        let (Ok(column), value) = (schema.column(field), start(is_new, field)) else { return };
        if change.fits(&value).is_err()
            && let Some(mut value) = result(column, change, value)
        {
            if matches!(value, Value::Opaque(_)) {
                opaque.push((field.clone(), std::mem::replace(&mut value, Value::Int(0))));
            }
            (*change, has_any) = (Change::Put(value), true);
        }
    });
    has_any.then_some(WorkedOut { patch, answer, opaque })
}

/// Like [`Schema::change`].
pub fn change<'a>(
    schema: &'a Schema,
    stored: impl Fn() -> Option<Record>,
    patch: &Patch,
) -> Result<RowChange<'a>, Rejection> {
    schema.change(stored(), patch).or_else(|why| {
        let WorkedOut { patch, answer, opaque } =
            work_out(schema, stored().as_ref(), patch).ok_or(why)?;
        let mut change = schema.change(stored(), &patch)?;
        for (field, value) in opaque {
            let name = &schema.column(&field)?.name;
            let cell = change.cells.iter_mut().find(|cell| cell.column.name == *name);
            cell.into_iter().zip([value]).for_each(|(cell, value)| cell.value = value);
        }
        Ok(RowChange { answer, ..change })
    })
}

/// A schema for reads, so that they show what a flush will store.
#[derive(Debug)]
pub struct Wide(pub Arc<Schema>);

impl Columns for Wide {
    fn apply(&self, row: &mut Record, exists: bool, patch: &Patch) -> Result<bool, Rejection> {
        self.0.apply(row, exists, patch).or_else(|why| {
            let worked_out = work_out(&self.0, exists.then_some(&*row), patch).ok_or(why)?;
            let exists = self.0.apply(row, exists, &worked_out.patch)?;
            for (field, value) in worked_out.opaque.into_iter().filter(|_| exists) {
                row.insert(field.to_text(), value);
            }
            Ok(exists)
        })
    }

    fn blank(&self) -> Option<Record> {
        self.0.blank()
    }
}
