//! How a flush fares against its record's expiry, which is judged when an update is accepted.

use crate::{Expiry, Millis, Patch, layouts};

#[derive(Clone, Debug)]
pub struct Timing {
    /// When the first update that replaces the expiry was accepted, or else the last update. A
    /// record that was alive then takes them all.
    pub accepted: Millis,
    pub ending: Option<Box<Ending>>,
    /// No pending update needs a record that has expired before this.
    pub sweeps_before: Millis,
}

impl Default for Timing {
    /// Judged on arrival.
    fn default() -> Self {
        Self::at(Millis::MAX)
    }
}

impl Timing {
    #[inline]
    pub fn at(accepted: Millis) -> Self {
        Self { accepted, ending: None, sweeps_before: Millis::MIN }
    }
}

/// The record was known to expire after some of the updates, and none of those renews it.
#[derive(Clone, Debug)]
pub struct Ending {
    pub deadline: Millis,
    /// The updates from the deadline on.
    pub after: Patch,
}

impl Ending {
    pub fn weight(&self) -> u64 {
        (size_of::<Self>() + self.after.weight()) as u64
    }
}

impl Patch {
    /// Whether the record's earlier expiry stops mattering with it.
    #[inline]
    #[doc(hidden)]
    pub fn replaces_expiry(&self) -> bool {
        self.delete
            || matches!(self.expiry, Expiry::At(_) | Expiry::Never)
            || self.asked.as_ref().is_some_and(|it| it.renews)
    }
}

layouts! {
    struct Ending { deadline, after }
}

crate::forms! {
    [] Timing: |Timing { accepted, ending, sweeps_before: _ }, out| {
        crate::bytes::Stored::put(accepted, out);
        crate::bytes::Stored::put(ending, out)
    }, |input| {
        let (accepted, ending) = crate::bytes::Stored::take(input)?;
        Ok(Timing { ending, ..Timing::at(accepted) })
    };
}
