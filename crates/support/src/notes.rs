//! What one instance must know of another, kept as records in the store that they share.
//!
//! A note goes to the sink directly and not through a journal, so it is stored before anything
//! relies on it. Each write is a new writer's, and leaves a fence: keep them rare.

use coalescer_model::{
    Error, Flush, FlushId, Key, Outcome, Patch, Record, RecordId, Result, Timestamp, Update, Value,
    sink::Sink,
};

use crate::clock::random;

/// The table of all notes. A key of two parts is a table's split field, so give other notes
/// another number of parts.
pub const TABLE: &str = "coalescer_layout";

pub fn id(key: impl Into<Key>) -> RecordId {
    RecordId::new(TABLE, key)
}

/// The note as the store's master has it now. It has no fields if there is none.
pub async fn read(sink: &dyn Sink, key: impl Into<Key>) -> Result<Record> {
    let mut id = id(key);
    sink.prepare(&mut id, &mut Patch::default())?;
    Ok(sink.read(&id, &[]).await?.record)
}

/// Gives a field this value unless it has one, and returns the one that stands. Of several
/// instances that try at once, all get the same.
pub async fn set_if_absent(
    sink: &dyn Sink,
    key: impl Into<Key>,
    field: &str,
    value: impl Into<Value>,
) -> Result<Value> {
    let key = key.into();
    if let Some(found) = read(sink, &key).await?.get(field) {
        return Ok(found.clone());
    }
    let written = write(sink, Update::new(id(&key)).set_if_absent(field, value)).await;
    // A write that is in doubt may have arrived, and so may another instance's.
    match read(sink, &key).await?.get(field) {
        Some(found) => Ok(found.clone()),
        None => written.and(Err(Error::unavailable("a note was removed as it was made"))),
    }
}

/// Applies an update to the note that [`id`] names. After an error it may have applied or not.
pub async fn write(sink: &dyn Sink, update: Update) -> Result<()> {
    let (mut id, mut patch) = (update.record.clone(), update.into_patch(Timestamp::now())?);
    sink.prepare(&mut id, &mut patch)?;
    let flush = Flush::new(FlushId { writer: random()? >> 1, sequence: 1 }, id, patch);
    match sink.write(&[flush]).await.pop() {
        Some(Outcome::Applied | Outcome::Answered(_)) => Ok(()),
        other => Err(failure(other)),
    }
}

pub(crate) fn failure(outcome: Option<Outcome>) -> Error {
    let why = match outcome {
        Some(Outcome::Unavailable(why) | Outcome::InDoubt(why)) => why,
        Some(Outcome::Rejected(why)) => why.to_string(),
        _ => "it is busy".into(),
    };
    Error::unavailable(format_args!("cannot write to the store's {TABLE}: {why}"))
}
