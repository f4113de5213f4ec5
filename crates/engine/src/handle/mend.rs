//! Changes to a dead letter on its way back to the store.

use coalescer_model::{
    Entries, Error, Expiry, Key, Name, Patch, RecordId, Result, Text, UNREADABLE, Update, layouts,
    timestamp,
};
use coalescer_support::clock::wall_clock;

/// What to change in a dead letter, in this order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Mend {
    /// The table that it is to go to.
    pub table: Option<Text>,
    /// The key that it is to go to.
    pub key: Option<Key>,
    /// Fields whose changes are left out.
    pub drop_fields: Vec<Text>,
    /// Fields whose changes go to another: the old name, and the new one.
    pub rename_fields: Vec<(Text, Text)>,
    /// An update as JSON, without table and key. It replaces the letter's changes to its fields.
    pub with: Option<String>,
}

impl Mend {
    /// What is to be sent in place of the record and the patch of the letter `id`.
    pub fn apply(&self, id: u64, record: RecordId, patch: Patch) -> Result<(RecordId, Patch)> {
        self.change(record, patch).map_err(|error| error.context(format_args!("dead letter {id}")))
    }

    fn change(&self, mut record: RecordId, patch: Patch) -> Result<(RecordId, Patch)> {
        let mut patch = patch.unasked()?;
        if patch.needs_case() || record.is_batch() {
            return Err(Error::invalid(
                "it is a settle or an atomic batch; retry it, or send it anew and drop the letter",
            ));
        } else if &*record.table == UNREADABLE {
            if self.table.is_none() || self.key.is_none() {
                return Err(Error::invalid(
                    "it could not be read, so give the table, the key and the whole update",
                ));
            }
            patch = Patch::default();
        }
        let original = record.clone();
        record.table = self.table.clone().unwrap_or(record.table);
        record.key = self.key.clone().unwrap_or(record.key);
        if patch.delete && record != original {
            return Err(Error::invalid(
                "it deletes its record, and would delete the other; write what you need, and drop it",
            ));
        }
        record.validate()?;
        for field in &self.drop_fields {
            take(&mut patch, field)?;
        }
        for (old, new) in &self.rename_fields {
            let changes = take(&mut patch, old)?;
            if new.is_empty() || patch.fields.iter().any(|(name, _)| name.to_text() == *new) {
                return Err(Error::invalid(format_args!("field {old:?} cannot become {new:?}")));
            }
            changes.drain(|_, change| patch.fields.insert(Name::Text(new.clone()), change));
        }
        if let Some(json) = &self.with {
            let with = read(json).map_err(|error| error.context("with"))?;
            let kept = patch.fields.iter().filter(|(name, _)| with.fields.get(name).is_none());
            patch.fields = kept.map(|(name, change)| (name.clone(), change.clone())).collect();
            patch.follow_with(with)?;
        }
        if matches!(patch.expiry, Expiry::At(at) | Expiry::IfNone(at) if at <= wall_clock()) {
            return Err(Error::invalid(
                "its expiry has passed, so it would remove the record; give it a new ttl",
            ));
        }
        if patch.is_empty() {
            return Err(Error::invalid("nothing would be left to send; drop the letter instead"));
        }
        Ok((record, patch))
    }

    /// Whether all that it leaves stays where and as it was.
    pub(super) fn only_drops(&self) -> bool {
        *self == Self { drop_fields: self.drop_fields.clone(), ..Self::default() }
    }
}

/// Removes a field's change from the patch. A field that it lacks is likely a typo.
fn take(patch: &mut Patch, field: &Text) -> Result<Entries> {
    let (mut taken, mut kept) = (Entries::None, Entries::None);
    std::mem::take(&mut patch.fields).drain(|name, change| {
        let is_it = taken.is_empty() && name.to_text() == *field;
        if is_it { &mut taken } else { &mut kept }.insert(name, change)
    });
    patch.fields = kept;
    if taken.is_empty() {
        return Err(Error::invalid(format_args!("it changes no field {field:?}")));
    }
    Ok(taken)
}

fn read(json: &str) -> Result<Patch> {
    let members = json.trim_start().strip_prefix('{').filter(|rest| rest.trim() != "}");
    let members =
        members.ok_or_else(|| Error::invalid(r#"expected an update, such as {"incr":{"n":1}}"#))?;
    // The reader then refuses a table or a key of the update's own, as given twice.
    let update = Update::from_json(&format!(r#"{{"table":"t","key":0,{members}"#))?;
    if update.id.is_some() || update.is_returning || update.patch.asks() {
        return Err(Error::invalid("an id, a limit, a take or returning has no caller here"));
    }
    update.into_patch(timestamp(wall_clock()))
}

layouts! {
    struct Mend { table, key, drop_fields, rename_fields, with }
}
