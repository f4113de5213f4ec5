//! *Add, then clamp* as expressions. Aerospike's own `add` wraps, and truncates floats in maps.

use aerospike::{
    MapReturnType,
    expressions::{self as exp, ExpType, Expression, maps},
    operations::{Operation, exp::ExpWriteFlags},
};
use coalescer_model::{Arithmetic, Number};

use crate::{
    place::{BinPath, SORTED, equals, literal, only_if, require},
    value::{DECIMAL, SCALE, TIME, encode},
};

/// A stored decimal may have this many more places than its operands.
const MORE_PLACES: u32 = 3;

/// The operands as integers, in some unit.
struct Whole {
    add: i64,
    low: Option<i64>,
    high: Option<i64>,
}

impl Whole {
    fn new(step: &Arithmetic, units: impl Fn(Number) -> Option<i128>) -> Option<Self> {
        let convert = |number: Option<Number>| match number {
            Some(number) => i64::try_from(units(number)?).ok().map(Some),
            None => Some(None),
        };
        Some(Self {
            add: convert(step.add)?.unwrap_or(0),
            low: convert(step.low)?,
            high: convert(step.high)?,
        })
    }

    fn has_room(&self, stored: Expression) -> Expression {
        if self.add < 0 {
            exp::ge(stored, exp::int_val(i64::MIN - self.add))
        } else {
            exp::le(stored, exp::int_val(i64::MAX - self.add))
        }
    }

    fn result(&self, stored: Expression) -> Expression {
        clamp(
            exp::num_add(vec![stored, exp::int_val(self.add)]),
            [self.low, self.high].map(|it| it.map(exp::int_val)),
        )
    }
}

fn clamp(sum: Expression, [low, high]: [Option<Expression>; 2]) -> Expression {
    let raised = low.into_iter().fold(sum, |sum, low| exp::max(vec![sum, low]));
    high.into_iter().fold(raised, |sum, high| exp::min(vec![sum, high]))
}

fn float(number: Option<Number>) -> Option<f64> {
    match number? {
        Number::Int(number) => Some(number as f64),
        Number::Float(number) => Some(number),
        _ => None,
    }
}

fn float_result(step: &Arithmetic, stored: Expression) -> Expression {
    let sum = exp::num_add(vec![stored, exp::float_val(float(step.add).unwrap_or(0.0))]);
    let is_finite = exp::le(exp::num_abs(sum.clone()), exp::float_val(f64::MAX));
    only_if(is_finite, clamp(sum, [step.low, step.high].map(|it| float(it).map(exp::float_val))))
}

/// The operations for a step, or `None` if its operands are past what expressions hold.
///
/// An expression has one type, so integer operands cost more where `meets_floats`.
pub fn operations(
    place: &BinPath<'_>,
    step: &Arithmetic,
    meets_floats: bool,
) -> Option<Vec<Operation>> {
    let initial = literal(encode(&step.initial().ok()?.to_value().ok()?));
    let mut cases = vec![place.is_missing(), initial];
    let tagged = |tag: &str| {
        maps::get_by_key(
            MapReturnType::VALUE,
            ExpType::Int,
            exp::string_val(tag),
            place.get(ExpType::Map),
            &[],
        )
    };
    let retagged = |tag: &str, whole: &Whole| {
        maps::put(
            &SORTED,
            exp::string_val(tag),
            whole.result(tagged(tag)),
            place.get(ExpType::Map),
            &[],
        )
    };
    match step.add {
        Some(Number::Int(_)) => {
            let whole =
                Whole::new(step, |it| if let Number::Int(it) = it { Some(it) } else { None })?;
            let fits = whole.has_room(place.get(ExpType::Int));
            cases.extend([fits.clone(), whole.result(place.get(ExpType::Int)), exp::unknown()]);
            if meets_floats {
                let is_finite =
                    exp::le(exp::num_abs(place.get(ExpType::Float)), exp::float_val(f64::MAX));
                return Some(vec![
                    require(exp::or(vec![place.is_missing(), is_finite, fits])),
                    place.write(
                        float_result(step, place.get(ExpType::Float)),
                        ExpWriteFlags::EVAL_NO_FAIL,
                    ),
                    place.write(exp::cond(cases), ExpWriteFlags::EVAL_NO_FAIL),
                ]);
            }
        }
        Some(Number::Float(_)) => {
            let promoted = float_result(step, exp::to_float(place.get(ExpType::Int)));
            cases.extend([place.is_int(), promoted, float_result(step, place.get(ExpType::Float))]);
        }
        Some(Number::Decimal(_)) => {
            let decimal = |it| if let Number::Decimal(it) = it { Some(it) } else { None };
            let operands = [step.add, step.low, step.high].into_iter().flatten();
            let least = operands.filter_map(decimal).map(|it| it.scale()).max()?;
            for scale in least..=least + MORE_PLACES {
                let units = |it| {
                    decimal(it)
                        .and_then(|it| it.mantissa().checked_mul(10i128.pow(scale - it.scale())))
                };
                let Some(whole) = Whole::new(step, units) else { break };
                let fits = exp::and(vec![
                    equals(tagged(SCALE), scale.into()),
                    whole.has_room(tagged(DECIMAL)),
                ]);
                cases.extend([fits, retagged(DECIMAL, &whole)]);
            }
            cases.push(exp::unknown());
        }
        Some(Number::Time(_)) | None => {
            let nanoseconds =
                |it| if let Number::Time(it) = it { Some(it.as_nanosecond()) } else { None };
            cases.push(retagged(TIME, &Whole::new(step, nanoseconds)?));
        }
    }
    Some(vec![place.write(exp::cond(cases), ExpWriteFlags::DEFAULT)])
}
