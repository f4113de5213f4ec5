//! The updates that a record has gathered since its last seal.

use std::{borrow::Cow, sync::Arc};

use coalescer_model::{Asker, Change, Entries, Millis, Name, Patch};

/// Cloning it is cheap, so a reader copies the patch only once it has let go of the lock.
#[derive(Clone, Default)]
pub enum Open {
    #[default]
    Empty,
    /// One counter alone, which is most records, and takes no allocation.
    Count(Name, i64),
    Patch(Arc<Patch>),
}

#[inline]
fn take_fields(patch: &mut Patch, next: &mut Patch) -> Option<i64> {
    let growth = patch.fields.try_merge(&mut next.fields)?;
    patch.has_defaults |= next.has_defaults;
    Some(growth as i64)
}

impl Open {
    /// A patch's own allocation.
    pub const PATCH_BYTES: u64 = size_of::<Patch>() as u64 + 16;

    #[inline]
    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Empty)
    }

    #[inline]
    pub fn asks(&self) -> bool {
        matches!(self, Self::Patch(patch) if patch.asks())
    }

    #[inline]
    pub fn is_awaited(&self) -> bool {
        matches!(self, Self::Patch(patch) if patch.is_awaited())
    }

    #[inline]
    pub fn replaces_expiry(&self) -> bool {
        matches!(self, Self::Patch(patch) if patch.replaces_expiry())
    }

    #[inline]
    pub fn boxed(&self) -> Option<&Patch> {
        if let Self::Patch(patch) = self { Some(patch) } else { None }
    }

    pub fn withdraw(&mut self, asker: Asker) -> bool {
        let Self::Patch(patch) = self else { return false };
        Arc::make_mut(patch).withdraw(asker)
    }

    #[inline]
    pub fn patch(&self) -> Cow<'_, Patch> {
        self.boxed().map_or_else(|| Cow::Owned(self.clone().into_patch()), Cow::Borrowed)
    }

    #[inline]
    pub fn into_patch(self) -> Patch {
        match self {
            Self::Empty => Patch::default(),
            Self::Count(field, by) => Patch::counting(field, by),
            Self::Patch(patch) => Arc::unwrap_or_clone(patch),
        }
    }

    pub fn weight(&self) -> u64 {
        match self {
            Self::Empty => 0,
            Self::Count(field, _) => field.weight() as u64,
            Self::Patch(patch) => Self::PATCH_BYTES + patch.weight() as u64,
        }
    }

    /// The weight that this patch has while it is open. A seal takes that over as it is.
    pub fn weight_of(patch: &Patch) -> u64 {
        let is_boxed = patch.as_count().is_none() && !patch.is_empty();
        patch.weight() as u64 + if is_boxed { Self::PATCH_BYTES } else { 0 }
    }

    /// Whether `next` only adds to a counter that is here, so that it fits and takes no memory.
    #[inline]
    pub fn has_counter_of(&self, next: &Patch) -> bool {
        let Some((field, by)) = next.as_count() else { return false };
        let total = match self {
            Self::Count(own, total) if own == field => total,
            Self::Patch(patch) if patch.is_timeless() && !patch.asks() => {
                match patch.fields.get(field) {
                    Some(Change::Add(total)) => total,
                    _ => return false,
                }
            }
            _ => return false,
        };
        total.checked_add(by).is_some()
    }

    /// About the most that merging a patch of this weight can add.
    #[inline]
    pub fn growth_limit(&self, next: &Patch, weight: u64) -> u64 {
        if self.is_empty() && next.as_count().is_some() {
            weight
        } else {
            weight + Self::PATCH_BYTES
        }
    }

    /// Takes the fields of a patch that has nothing else, if this one is as plain and they fit it.
    #[inline]
    pub fn take_fields(&mut self, next: &mut Patch) -> Option<i64> {
        match (&mut *self, &next.fields) {
            (Self::Count(own, total), Entries::One(field, Change::Add(by))) if own == field => {
                *total = total.checked_add(*by)?;
                Some(0)
            }
            (Self::Count(own, total), _) => {
                let mut patch = Patch::counting(own.clone(), *total);
                let growth = take_fields(&mut patch, next)?;
                *self = Self::Patch(Arc::new(patch));
                Some(growth + Self::PATCH_BYTES as i64)
            }
            (Self::Patch(patch), _) if patch.only_changes_fields() => {
                take_fields(Arc::make_mut(patch), next)
            }
            _ => None,
        }
    }

    /// Merges a patch that this one accepts, and returns its growth in weight.
    #[inline]
    pub fn merge(&mut self, next: Patch, now: Millis) -> i64 {
        match (&mut *self, next.as_count()) {
            (Self::Empty, Some((field, by))) => {
                *self = Self::Count(field.clone(), by);
                field.weight() as i64
            }
            (Self::Count(own, total), Some((field, by)))
                if own == field && total.checked_add(by).is_some() =>
            {
                *total += by;
                0
            }
            (Self::Patch(patch), _) => Arc::make_mut(patch).merge(next, now) as i64,
            _ => {
                let mut patch = std::mem::take(self).into_patch();
                let growth = patch.merge(next, now) as i64;
                *self = Self::Patch(Arc::new(patch));
                growth + Self::PATCH_BYTES as i64
            }
        }
    }
}

impl From<Patch> for Open {
    fn from(patch: Patch) -> Self {
        match patch.as_count() {
            Some((field, by)) => Self::Count(field.clone(), by),
            None if patch.is_empty() => Self::Empty,
            None => Self::Patch(Arc::new(patch)),
        }
    }
}
