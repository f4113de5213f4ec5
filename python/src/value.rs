//! Python's values as the crate's, and back.

use std::collections::BTreeMap;

use coalescer::{Decimal, Error, ErrorKind, Key, Name, RecordId, Result, Text, Update, Value};
use pyo3::{
    IntoPyObjectExt,
    prelude::*,
    sync::PyOnceLock,
    types::{
        PyBool, PyBytes, PyDict, PyFloat, PyFrozenSet, PyInt, PyList, PySet, PyString, PyTuple,
    },
};

/// Above the crate's own limits, which give the better message. These end a value that holds itself.
const DEEPEST: usize = 80;
const MOST_VALUES: usize = 2_000_000;

/// A function or class of `coalescer._values`.
pub fn helper<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let module =
        MODULE.get_or_try_init(py, || py.import("coalescer._values").map(Bound::unbind))?;
    module.bind(py).getattr(name)
}

pub fn invalid(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Invalid, cause)
}

/// Why a value cannot be taken.
enum Misfit {
    Invalid(String),
    /// Such as Ctrl-C, which must reach the caller as it is.
    Raised(PyErr),
}

impl From<PyErr> for Misfit {
    fn from(error: PyErr) -> Self {
        Python::attach(|py| match error.is_instance_of::<pyo3::exceptions::PyException>(py) {
            true => Self::Invalid(error.value(py).to_string()),
            false => Self::Raised(error),
        })
    }
}

struct Reader {
    /// The member that is being read, which decides what a date or a length of time means.
    member: Text,
    values: usize,
}

impl Reader {
    fn member(&mut self, name: Text, object: &Bound<'_, PyAny>) -> PyResult<Result<(Text, Value)>> {
        self.member = name.clone();
        match self.value(object, 0) {
            Ok(value) => Ok(Ok((name, value))),
            Err(Misfit::Invalid(cause)) => Ok(Err(invalid(format_args!("{name}: {cause}")))),
            Err(Misfit::Raised(error)) => Err(error),
        }
    }

    fn value(&mut self, object: &Bound<'_, PyAny>, depth: usize) -> Result<Value, Misfit> {
        self.values += 1;
        if depth > DEEPEST || self.values > MOST_VALUES {
            return Err(Misfit::Invalid("over the limit of 64 levels or 2000000 values".into()));
        }
        Ok(if let Ok(text) = object.cast::<PyString>() {
            Value::Text(text.to_str()?.into())
        } else if let Ok(flag) = object.cast::<PyBool>() {
            Value::Bool(flag.is_true())
        } else if object.is_instance_of::<PyInt>() {
            let overflow = |_| Misfit::Invalid("the number does not fit a 64-bit integer".into());
            Value::Int(object.extract().map_err(overflow)?)
        } else if let Ok(entries) = object.cast::<PyDict>() {
            // A copy, since another thread may change the original while a helper runs.
            let entries = entries.copy()?.into_iter().map(|(name, value)| {
                Ok((self.name(&name, depth)?, self.value(&value, depth + 1)?))
            });
            Value::Map(entries.collect::<Result<BTreeMap<_, _>, Misfit>>()?)
        } else if object.is_none() {
            Value::Null
        } else if let Ok(number) = object.cast::<PyFloat>() {
            Value::Float(number.value())
        } else if let Ok(bytes) = object.cast::<PyBytes>() {
            Value::Bytes(bytes.as_bytes().into())
        } else if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
            let items = object.try_iter()?.map(|item| self.value(&item?, depth + 1));
            Value::List(items.collect::<Result<_, _>>()?)
        } else if object.is_instance_of::<PySet>() || object.is_instance_of::<PyFrozenSet>() {
            let members = object.try_iter()?.map(|member| self.name(&member?, depth));
            Value::Set(members.collect::<Result<_, _>>()?)
        } else {
            let plain = helper(object.py(), "plain")?.call1((object, &*self.member))?;
            let (kind, plain): (String, Bound<'_, PyAny>) = plain.extract()?;
            match &*kind {
                "decimal" => Value::Decimal(decimal(&plain.extract::<String>()?)?),
                "time" => Value::Time(plain.extract::<String>()?.parse().map_err(unreadable)?),
                _ => self.value(&plain, depth + 1)?,
            }
        })
    }

    fn name(&mut self, object: &Bound<'_, PyAny>, depth: usize) -> Result<Name, Misfit> {
        let member = std::mem::replace(&mut self.member, "key".into());
        let name = self.value(object, depth + 1);
        self.member = member;
        match name? {
            Value::Int(number) => Ok(number.into()),
            Value::Text(text) => Ok(text.into()),
            _ => Err(Misfit::Invalid("a name, or a member of a set, is text or an integer".into())),
        }
    }
}

fn unreadable(error: impl std::fmt::Display) -> Misfit {
    Misfit::Invalid(error.to_string())
}

fn decimal(text: &str) -> Result<Decimal, Misfit> {
    let short = if text.contains('.') { text.trim_end_matches('0') } else { text };
    let exact = Decimal::from_str_exact(text).or_else(|_| Decimal::from_str_exact(short));
    exact.map_err(|_| unreadable("expected a finite decimal of at most 28 digits"))
}

pub fn update(members: &Bound<'_, PyAny>) -> PyResult<Result<Update>> {
    let Ok(members) = members.cast::<PyDict>() else {
        return Ok(Err(invalid("an update is a dict of its members")));
    };
    let (mut reader, mut read) = (Reader { member: Text::default(), values: 0 }, Vec::new());
    for (name, object) in members.copy()? {
        // None is how Python leaves a keyword out. For ttl it means never, as null does.
        let name = Text::from(name.str()?.to_str()?);
        if object.is_none() && !matches!(&*name, "ttl" | "key") {
            continue;
        }
        match reader.member(name, &object)? {
            Ok(member) => read.push(member),
            Err(error) => return Ok(Err(error)),
        }
    }
    Ok(Update::from_members(&read))
}

pub fn record_id(table: &str, key: &Bound<'_, PyAny>) -> PyResult<Result<RecordId>> {
    let key = Reader { member: Text::default(), values: 0 }.member("key".into(), key)?;
    Ok(key.and_then(|(_, key)| Key::from_value(&key)).map(|key| RecordId::new(table, key)))
}

pub fn show<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
    let name = |name: &Name| show(py, &name.into());
    match value {
        Value::Null => Ok(py.None().into_bound(py)),
        Value::Bool(flag) => flag.into_bound_py_any(py),
        Value::Int(number) => number.into_bound_py_any(py),
        Value::Float(number) => number.into_bound_py_any(py),
        Value::Decimal(number) => helper(py, "Decimal")?.call1((number.to_string(),)),
        Value::Time(time) => helper(py, "time")?.call1((time.as_microsecond(), time.to_string())),
        Value::Text(text) | Value::Opaque(text) => text.into_bound_py_any(py),
        Value::Bytes(bytes) => Ok(PyBytes::new(py, bytes).into_any()),
        Value::List(items) => {
            items.iter().map(|it| show(py, it)).collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
        }
        Value::Set(members) => {
            Ok(PySet::new(py, members.iter().map(name).collect::<PyResult<Vec<_>>>()?)?.into_any())
        }
        Value::Map(entries) => {
            let dict = PyDict::new(py);
            entries.iter().try_for_each(|(key, it)| dict.set_item(name(key)?, show(py, it)?))?;
            Ok(dict.into_any())
        }
        other => other.to_string().into_bound_py_any(py),
    }
}

pub fn show_key<'py>(py: Python<'py>, key: &Key) -> PyResult<Bound<'py, PyAny>> {
    match key {
        Key::Int(number) => number.into_bound_py_any(py),
        Key::Text(text) => (&**text).into_bound_py_any(py),
        Key::Bytes(bytes) => Ok(PyBytes::new(py, bytes).into_any()),
        Key::Composite(parts) => {
            let parts = parts.iter().map(|part| show_key(py, part));
            Ok(PyTuple::new(py, parts.collect::<PyResult<Vec<_>>>()?)?.into_any())
        }
        other => other.to_string().into_bound_py_any(py),
    }
}
