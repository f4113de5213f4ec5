//! What stands in a field in place of a value that is stored in parts.

use std::fmt;

use coalescer_model::{
    Change, Flush, FlushId, Patch, Text, Update, Value,
    sink::cells::{PART_BYTES, PREFIX, content, is_chunked},
};
use serde::{Deserialize, Serialize};

/// Names one value for good: no two share a manifest, and its parts never change.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    #[serde(flatten)]
    pub flush: FlushId,
    /// Its place among the values of that flush.
    index: usize,
    pub bytes: usize,
}

/// A value that was taken out of a flush.
pub struct Large {
    pub field: Text,
    pub manifest: Manifest,
    pub data: Vec<u8>,
}

impl Manifest {
    pub fn of(value: &Value) -> Option<Self> {
        let rest = std::str::from_utf8(content(value)?.strip_prefix(PREFIX.as_bytes())?).ok()?;
        let (version, bytes) = rest.split_once(':')?;
        let [writer, sequence, index] = version.splitn(3, '-').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Self {
            flush: FlushId { writer: writer.parse().ok()?, sequence: sequence.parse().ok()? },
            index: index.parse().ok()?,
            bytes: bytes.parse().ok().filter(|&bytes| bytes <= 2 * Update::MAX_BYTES)?,
        })
    }

    fn version(&self) -> String {
        format!("{}-{}-{}", self.flush.writer, self.flush.sequence, self.index)
    }

    /// The names of its parts' cells, in order.
    pub fn parts(&self) -> Vec<String> {
        let version = self.version();
        (0..self.bytes.div_ceil(PART_BYTES)).map(|part| format!("parts:{version}:{part}")).collect()
    }
}

impl fmt::Display for Manifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}:{}", self.version(), self.bytes)
    }
}

/// Gives data the type of its manifest. A plain Redis string has no type, and reads as text.
pub fn restore(manifest: &Value, data: Vec<u8>) -> Value {
    match manifest {
        Value::Text(_) => {
            String::from_utf8(data).map_or_else(|it| Value::Bytes(it.into_bytes()), Value::Text)
        }
        _ => Value::Bytes(data),
    }
}

/// The flush with manifests in place of its large values, and those. A resend gives the same.
pub fn take_large(flush: &Flush, above: u64) -> (Flush, Vec<Large>) {
    if !holds_large(flush.patch(), above) {
        return (flush.clone(), Vec::new());
    }
    let (mut patch, mut taken, mut index) = (flush.patch().clone(), Vec::new(), 0);
    each_value(&mut patch, &mut |field, value| {
        // Small values count too, so that a change of the setting renames none.
        index += 1;
        let Some(bytes) = content(value).filter(|_| is_chunked(value, above)).map(<[u8]>::len)
        else {
            return;
        };
        let manifest = Manifest { flush: flush.id(), index, bytes };
        let stand_in = restore(value, manifest.to_string().into());
        let data = match std::mem::replace(value, stand_in) {
            Value::Text(text) => text.into(),
            Value::Bytes(bytes) => bytes,
            _ => return,
        };
        taken.push(Large { field, manifest, data });
    });
    // Without an ending, whose patch would still hold the large values.
    let (record, releases) = (flush.record().clone(), flush.releases().into());
    (Flush::sealed(flush.id(), record, patch, releases, Default::default()), taken)
}

fn holds_large(patch: &Patch, above: u64) -> bool {
    let changes = patch.pieces().flat_map(|piece| piece.fields.iter());
    let is_large = |step: &Change| matches!(step, Change::Put(value) | Change::Default(value) if is_chunked(value, above));
    changes.flat_map(|(_, change)| change.steps()).any(is_large)
        || patch.lapsed.as_ref().is_some_and(|lapsed| holds_large(lapsed, above))
}

/// Visits each value that the patch may give to a field.
fn each_value(patch: &mut Patch, visit: &mut dyn FnMut(Text, &mut Value)) {
    patch.fields.each_mut(|field, change| {
        let steps = match change {
            Change::Steps(steps) => &mut steps[..],
            change => std::slice::from_mut(change),
        };
        for step in steps {
            if let Change::Put(value) | Change::Default(value) = step {
                visit(field.to_text(), value);
            }
        }
    });
    patch.lapsed.iter_mut().for_each(|lapsed| each_value(lapsed, visit));
    for mut question in patch.take_questions() {
        each_value(&mut question.change, visit);
        each_value(&mut question.after, visit);
        patch.push_question(question);
    }
}
