//! Results and errors as the classes that the Python half defines.

use coalescer::{DeadLetter, Error, Receipt, Record, Result, Side, Value};
use pyo3::{IntoPyObjectExt, prelude::*, types::PyDict};

use crate::value::{helper, show, show_key};

type Shown<'py> = PyResult<Bound<'py, PyAny>>;

fn exception<'py>(py: Python<'py>, error: &Error) -> Shown<'py> {
    let retry_after = error.retry_after().map(|delay| delay.as_secs_f64());
    let make = py.import("coalescer._errors")?.getattr("of_kind")?;
    make.call1((error.kind().name(), error.to_string(), retry_after))
}

pub fn raised(error: Error) -> PyErr {
    Python::attach(|py| exception(py, &error).map_or_else(|other| other, PyErr::from_value))
}

pub fn nothing(py: Python<'_>, (): ()) -> Shown<'_> {
    Ok(py.None().into_bound(py))
}

pub fn each<'py, T>(
    py: Python<'py>,
    all: Vec<T>,
    show: impl Fn(Python<'py>, T) -> Shown<'py>,
) -> Shown<'py> {
    all.into_iter().map(|it| show(py, it)).collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
}

pub fn receipt(py: Python<'_>, receipt: Receipt) -> Shown<'_> {
    if receipt == Receipt::default() {
        return helper(py, "ACCEPTED");
    }
    let values = PyDict::new(py);
    receipt.values().try_for_each(|(field, value)| values.set_item(field, show(py, value)?))?;
    let name = |side| if side == Side::AtMost { "at_most" } else { "at_least" };
    let limit = receipt.failed_limit().map(|(field, side)| (field, name(side)));
    helper(py, "Receipt")?.call1((
        receipt.duplicate,
        receipt.granted(),
        limit,
        values,
        receipt.missing(),
    ))
}

/// Raises if any has failed, since a list of errors is easily overlooked.
pub fn batch(py: Python<'_>, results: Vec<Result<Receipt>>) -> Shown<'_> {
    let has_failed = results.iter().any(Result::is_err);
    let all = each(py, results, |py, result| match result {
        Ok(it) => receipt(py, it),
        Err(error) => exception(py, &error),
    })?;
    if !has_failed {
        return Ok(all);
    }
    Err(PyErr::from_value(py.import("coalescer._errors")?.getattr("of_batch")?.call1((all,))?))
}

pub fn record(py: Python<'_>, record: Option<Record>) -> Shown<'_> {
    let Some(record) = record else { return nothing(py, ()) };
    let fields = helper(py, "Record")?.call0()?;
    record.fields().try_for_each(|(name, value)| fields.set_item(&*name, show(py, value)?))?;
    if let Some(time) = record.expires_at() {
        fields.setattr("expires_at", show(py, &Value::Time(time))?)?;
    }
    Ok(fields)
}

pub fn letter(py: Python<'_>, letter: DeadLetter) -> Shown<'_> {
    let DeadLetter { id, time, record, field, patch, reason, .. } = letter;
    let (time, key) = (show(py, &Value::Time(time))?, show_key(py, &record.key)?);
    let patch = json(py, patch.to_string())?;
    helper(py, "DeadLetter")?.call1((
        id,
        time,
        &*record.table,
        key,
        field.as_deref(),
        patch,
        reason,
    ))
}

pub fn json(py: Python<'_>, text: String) -> Shown<'_> {
    helper(py, "from_json")?.call1((text,))
}
