//! Reading records, with this instance's pending updates laid over them.

use coalescer_model::{Name, Patch, Record, RecordId, Result, Sketch};
use coalescer_support::{compress, in_task};
use futures::{StreamExt, TryStreamExt, stream};

use super::{Coalescer, Read};

/// Store reads that one call has under way.
const AT_ONCE: usize = 16;

impl Coalescer {
    /// The record with this instance's pending updates laid over it, or `None` if it has no fields.
    pub async fn get(&self, record: impl Into<RecordId>) -> Result<Option<Record>> {
        self.get_with(record, &Read::default()).await
    }

    /// Like [`get`](Self::get), but fresh, or of some fields only.
    pub async fn get_with(
        &self,
        record: impl Into<RecordId>,
        how: &Read,
    ) -> Result<Option<Record>> {
        let (mut id, intake) = (record.into(), self.intake().clone());
        let intake = &*intake;
        id.validate()?;
        intake.check_owner(&id)?;
        intake.spell(&mut id, &mut Patch::default())?;
        let is_wanted =
            |name: &Name| how.fields.as_ref().is_none_or(|it| it.contains(&name.to_text()));
        if how.is_held {
            let engine = self.engine().clone();
            let read = async move { engine.read_held(&id).await };
            let mut held = Box::pin(in_task(&self.host().runtime, read)).await?;
            held.fields.retain(|name, _| is_wanted(name));
            return Ok(Some(held).filter(|held| !held.is_empty()));
        }
        let own = self.engine().read(&id, how.is_fresh).await?;
        let read_part = |mut part: RecordId| async move {
            intake.spell(&mut part, &mut Patch::default())?;
            self.engine().read(&part, how.is_fresh).await
        };
        let parts = stream::iter(intake.layouts.parts(&id, how.fields.as_ref())).map(read_part);
        let parts = parts.buffered(AT_ONCE).try_collect().await?;
        let mut record = intake.layouts.assemble(&id.table, own, parts)?;
        record.fields.retain(|name, _| is_wanted(name));
        // A mapped table's bytes are the application's own.
        if !intake.sink.has_defaults(&id.table) || intake.layouts.compresses(&id.table) {
            compress::unpack(&mut record)?;
        }
        if !how.keeps_sketches {
            record.estimate();
        }
        Ok(Some(record).filter(|record| !record.is_empty()))
    }

    /// Reads several records at once, each as of its own moment, and gives them in order.
    pub async fn get_many<R: Into<RecordId>>(
        &self,
        records: impl IntoIterator<Item = R>,
        how: &Read,
    ) -> Result<Vec<Option<Record>>> {
        let records: Vec<RecordId> = records.into_iter().map(Into::into).collect();
        stream::iter(records).map(|id| self.get_with(id, how)).buffered(AT_ONCE).try_collect().await
    }

    /// Estimates the members that a [distinct count](coalescer_model::Update::distinct) has in any of
    /// these records, such as the visitors of a week's days. A member of several counts once.
    pub async fn count_distinct<R: Into<RecordId>>(
        &self,
        records: impl IntoIterator<Item = R>,
        field: &str,
    ) -> Result<u64> {
        let records = Vec::from_iter(records.into_iter().map(Into::into));
        count_distinct(&records, field, |ids, how| async move { self.get_many(ids, &how).await })
            .await
    }
}

/// Unites a field's sketches. `read` gives the records of a few keys, so only those take memory.
pub async fn count_distinct<'a, K, F: Future<Output = Result<Vec<Option<Record>>>>>(
    keys: &'a [K],
    field: &str,
    read: impl Fn(&'a [K], Read) -> F,
) -> Result<u64> {
    let mut all = Sketch::default();
    for keys in keys.chunks(AT_ONCE) {
        for record in read(keys, Read::default().fields([field]).sketches()).await?.iter().flatten()
        {
            record.unite_into(field, &mut all)?;
        }
    }
    Ok(all.count())
}

impl super::Intake {
    /// Whether the store takes the keys `7` and `"7"` for two, both of which are its own.
    pub fn has_typed_keys(&self) -> bool {
        self.sink.name().starts_with("aerospike://")
    }

    /// The record, if the key is digits that the store takes alike as text and as a number. Then
    /// nobody has to hold one copy of it while [`find`] reads another.
    pub fn only_record(&self, table: &str, key: &str) -> Option<RecordId> {
        let number = coalescer_model::sink::names::integer(key)?;
        let spelled =
            |mut id: RecordId| self.spell(&mut id, &mut Patch::default()).ok().map(|()| id);
        let text = RecordId::new(table, key);
        (spelled(text.clone())? == spelled(RecordId::new(table, number))?).then_some(text)
    }
}

/// A shell or a URL cannot say whether 42 is text, so the text is tried first, and then the JSON
/// that it spells. A table may refuse either as a key.
///
/// Where `42` and `"42"` are two records, the quotes tell them apart. But on Aerospike either may be
/// the application's, so the bare digits are refused.
pub async fn find<F: Future<Output = Result<Option<Record>>>>(
    table: &str,
    key: &str,
    has_typed_keys: impl Future<Output = Result<bool>>,
    get: impl Fn(RecordId) -> F,
) -> Result<Option<(RecordId, Record)>> {
    use coalescer_model::{Error, ErrorKind, Key, sink::names};

    let (mut outcome, mut found) = (None, Vec::new());
    for spelled in [Some(key.into()), Key::from_json(key).ok()].into_iter().flatten() {
        let id = RecordId::new(table, spelled);
        match get(id.clone()).await {
            Ok(Some(record)) if names::integer(key).is_none() => return Ok(Some((id, record))),
            Ok(Some(record)) => found.push((id, record)),
            Err(error) if error.kind() != ErrorKind::Invalid => return Err(error),
            Err(error) => outcome = outcome.or(Some(Err(error))),
            Ok(None) => outcome = Some(Ok(None)),
        }
    }
    // One record may have changed between the two reads.
    if let [(id, text), (_, integer)] = &found[..]
        && text != integer
        && get(id.clone()).await?.as_ref() == Some(text)
    {
        if has_typed_keys.await? {
            return Err(Error::invalid(format_args!(
                "key: the table has both the integer {key} and the text \"{key}\"; write the text \
                 with its quotes, or set the table's key_type"
            )));
        }
        return Ok(found.pop());
    }
    found.into_iter().next().map_or(outcome.unwrap_or(Ok(None)), |found| Ok(Some(found)))
}
