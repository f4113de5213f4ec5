//! What the caller of a write is told.

use coalescer_model::{Error, ErrorKind, Refusal, Reply, Result, Side, Value, layouts};

/// What became of an update that was not refused.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Receipt {
    /// It had been accepted before, so it was skipped. A hold that comes again is renewed.
    pub duplicate: bool,
    #[doc(hidden)]
    pub reply: Option<Box<Reply>>,
}

impl Receipt {
    #[doc(hidden)]
    pub fn new(duplicate: bool, reply: Option<Reply>) -> Self {
        Self { duplicate, reply: reply.map(Box::new) }
    }

    /// Whether its [limits](coalescer_model::Update::at_most) held, so that it applied, or `None` if it had
    /// none. In an atomic batch where a limit failed, this is `Some(false)` for every update.
    pub fn granted(&self) -> Option<bool> {
        self.reply.as_ref()?.granted
    }

    /// Whether it changed nothing because its row does not exist and [may not be
    /// made](coalescer_model::config::OnMissing). An update that asks for an answer is then not granted. Any
    /// other learns this only if it waits for `Ack::Stored`.
    pub fn missing(&self) -> bool {
        self.reply.as_ref().is_some_and(|reply| reply.is_missing)
    }

    /// The field and the side of its first limit that failed.
    pub fn failed_limit(&self) -> Option<(&str, Side)> {
        self.reply.as_ref()?.failed.as_ref().map(|(field, side)| (&**field, *side))
    }

    /// A field's value right after it, if it was [returning](coalescer_model::Update::returning).
    pub fn value(&self, field: &str) -> Option<&Value> {
        self.values().find(|(name, _)| *name == field).map(|(_, value)| value)
    }

    /// All such fields, with their values.
    pub fn values(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.reply.iter().flat_map(|reply| &reply.values).map(|(name, value)| (&**name, value))
    }

    /// The result for an update that asked, once nothing more is to come.
    #[doc(hidden)]
    pub fn answered(mut self) -> Result<Self> {
        if self.reply.as_ref().is_some_and(|it| it.refusal == Some(Refusal::TooManyHolds)) {
            return Err(Error::unavailable(
                "the record has as many holds as it may, so this one changes nothing; retry later",
            ));
        }
        self.duplicate |= self.reply.as_ref().is_some_and(|reply| reply.is_repeat);
        match self.reply.as_ref().map(|reply| &reply.rejection) {
            Some(None) => Ok(self),
            Some(Some(why)) => Err(Error::new(ErrorKind::Rejected, why)),
            None => Err(Error::new(
                ErrorKind::InDoubt,
                "it was accepted, but its answer is no longer known",
            )),
        }
    }
}

// As it travels between instances.
layouts! {
    struct Receipt { duplicate, reply }
}
