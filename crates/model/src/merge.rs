//! How two changes to one place become one: `apply(merge(a, b), v) == apply(b, apply(a, v))`.

use crate::{
    Change, Entries, Rejection,
    ops::{distinct, set},
    value::{Growth, ITEM_BYTES},
};

impl Change {
    /// Whether `next` can follow this change.
    #[inline]
    pub fn accepts(&self, next: &Self) -> Result<(), Rejection> {
        match (self, next) {
            (Self::Add(_), Self::Add(_)) | (_, Self::Put(_) | Self::Default(_)) => Ok(()),
            (Self::Append(_), Self::Append(_)) | (Self::Members(_), Self::Members(_)) => Ok(()),
            (Self::Distinct(_), Self::Distinct(_)) => Ok(()),
            _ => self.accepts_other(next),
        }
    }

    fn accepts_other(&self, next: &Self) -> Result<(), Rejection> {
        match (self, next) {
            (Self::Put(value), _) => next.fits(value),
            (_, Self::Steps(steps)) => {
                let mut trial = self.clone();
                steps.iter().try_for_each(|step| {
                    trial.accepts(step)?;
                    trial.merge(step.clone());
                    Ok(())
                })
            }
            (Self::Default(value), _) => next.fits(value),
            (Self::Steps(steps), _) => steps.last().map_or(Ok(()), |last| last.accepts(next)),
            (Self::Map(entries), Self::Map(later)) => entries.accept(later),
            _ => match self.arithmetic().zip(next.arithmetic()) {
                Some((first, second)) => first.then(&second).map(drop),
                None => Err(Rejection::new(format_args!(
                    "used as {}, but a pending update uses it as {}",
                    next.kind(),
                    self.kind()
                ))),
            },
        }
    }

    /// Merges a change that this one [accepts](Self::accepts).
    #[inline]
    pub fn merge(&mut self, next: Self) -> Growth {
        match (&mut *self, &next) {
            (Self::Add(total), Self::Add(by)) if let Some(sum) = total.checked_add(*by) => {
                *total = sum;
                0
            }
            (Self::Number(own), Self::Number(later)) => own.merge(later).unwrap_or(0),
            _ => self.merge_other(next),
        }
    }

    fn merge_other(&mut self, next: Self) -> Growth {
        if matches!(next, Self::Default(_)) && self.leaves_value() {
            return 0;
        }
        match (&mut *self, next) {
            (_, next @ Self::Put(_)) => self.replace(next),
            (Self::Put(value), next) => next.apply(value),
            (_, Self::Steps(steps)) => steps.into_iter().map(|step| self.merge(step)).sum(),
            (Self::Steps(steps), next) => match (steps.last_mut(), next) {
                (Some(Self::Default(_)) | None, next) | (_, next @ Self::Default(_)) => {
                    let growth = ITEM_BYTES + next.weight();
                    steps.push(next);
                    growth as Growth
                }
                (Some(last), next) => last.merge(next),
            },
            (Self::Default(_), next) | (_, next @ Self::Default(_)) => {
                let growth = 2 * ITEM_BYTES + next.weight();
                *self = Self::Steps(vec![std::mem::replace(self, Self::UNSET), next]);
                growth as Growth
            }
            (Self::Append(append), Self::Append(later)) => append.merge(*later),
            (Self::Members(members), Self::Members(later)) => set::merge(members, later),
            (Self::Distinct(sketch), Self::Distinct(later)) => distinct::unite(sketch, &later),
            (Self::Map(entries), Self::Map(later)) => entries.merge(*later, false),
            (_, next) => {
                let pair = self.arithmetic().zip(next.arithmetic());
                match (pair.and_then(|(first, second)| first.then(&second).ok()), &mut *self) {
                    (Some(merged), Self::Number(own)) => own.set(merged),
                    (Some(merged), _) => self.replace(Self::Number(merged.into())),
                    (None, _) => 0,
                }
            }
        }
    }

    fn replace(&mut self, change: Self) -> Growth {
        let growth = change.weight() as Growth - self.weight() as Growth;
        *self = change;
        growth
    }
}

impl Entries {
    #[inline]
    pub fn accept(&self, later: &Self) -> Result<(), Rejection> {
        later.try_for_each(|name, next| match self.get(name) {
            Some(change) => change.accepts(next).map_err(|e| e.at(name.clone())),
            None => Ok(()),
        })
    }

    /// Merges changes that it [accepts](Self::accept), and leaves any others as they are.
    #[inline]
    pub fn try_merge(&mut self, later: &mut Self) -> Option<Growth> {
        // A number that follows a number needs one search and one sum, and is not moved.
        if let Self::One(name, next) = later {
            match (self.get_mut(name), &*next) {
                (Some(Change::Add(total)), Change::Add(by))
                    if let Some(sum) = total.checked_add(*by) =>
                {
                    *total = sum;
                    return Some(0);
                }
                (Some(Change::Number(own)), Change::Number(next)) => return own.merge(next).ok(),
                _ => {}
            }
        }
        self.accept(later).ok()?;
        Some(self.merge(std::mem::take(later), false))
    }

    /// `from_nothing` says that names not here are known to be absent, so their changes fold.
    #[inline]
    pub fn merge(&mut self, later: Self, from_nothing: bool) -> Growth {
        let mut growth = -(self.overhead() as Growth);
        later.drain(|name, next| match self.get_mut(&name) {
            Some(change) => growth += change.merge(next),
            None => {
                let next = if from_nothing { next.folded() } else { next };
                growth += (name.weight() + next.weight()) as Growth;
                self.insert(name, next);
            }
        });
        growth + self.overhead() as Growth
    }
}
