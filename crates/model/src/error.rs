//! Errors, sorted by what the caller should do next.

use std::{
    fmt,
    panic::{RefUnwindSafe, UnwindSafe},
    sync::Arc,
    time::Duration,
};

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, named for what the caller should do about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Not accepted, and it never will be in this form. Mend the request.
    Invalid,
    /// Not accepted: this record has too much pending. Retry later; other records are unaffected.
    RecordFull,
    /// Not accepted: memory, the journal or the request ids are at their cap. Retry later.
    BufferFull,
    /// Nothing was done: the disk, the store or the service cannot be used now. Retry later.
    Unavailable,
    /// The update may or may not take effect. Resend it only if it has an id.
    InDoubt,
    /// Accepted, but the store refused it for good. Look at the dead letters.
    Rejected,
    /// The wait ended first. What was accepted is still on its way, so do not resend it.
    TimedOut,
    /// Not accepted: the coalescer is shutting down. Use another instance.
    Closed,
    /// The settings are wrong. Mend them and start again.
    Config,
    /// The service does not take this token for this call. Mend the token.
    Denied,
    /// Another process uses the data directory. Stop it or choose another directory.
    Locked,
    /// The journal is damaged. Restore it or run `coalescer journal salvage`.
    Corrupt,
}

impl ErrorKind {
    /// As JSON spells it, such as `buffer_full`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Invalid => "invalid",
            Self::RecordFull => "record_full",
            Self::BufferFull => "buffer_full",
            Self::Unavailable => "unavailable",
            Self::InDoubt => "in_doubt",
            Self::Rejected => "rejected",
            Self::TimedOut => "timed_out",
            Self::Closed => "closed",
            Self::Config => "config",
            Self::Denied => "denied",
            Self::Locked => "locked",
            Self::Corrupt => "corrupt",
        }
    }
}

/// An error with a [kind](ErrorKind) for programs and a message for people.
///
/// Two errors are equal if their kinds and messages are.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: Box<str>,
    /// The place of the update at fault, in an atomic batch.
    update: Option<usize>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

// The source is only ever read.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}

impl Error {
    /// An error of this kind. Keep secrets out of the message.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let message = message.to_string().into();
        Self(Arc::new(Details { kind, message, update: None, source: None }))
    }

    /// Keeps the error behind this one as its [`source`](std::error::Error::source). The message
    /// stays as it is, so it should name the cause too.
    #[must_use]
    pub fn caused_by(
        mut self,
        source: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Self {
        Arc::make_mut(&mut self.0).source = Some(source.into().into());
        self
    }

    /// What the caller should do next.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// How long to wait before sending the same request again, or `None` if that is unsafe or useless.
    pub fn retry_after(&self) -> Option<Duration> {
        match self.kind() {
            ErrorKind::RecordFull | ErrorKind::BufferFull => Some(Duration::from_millis(100)),
            ErrorKind::Unavailable => Some(Duration::from_secs(1)),
            _ => None,
        }
    }

    /// Whether nothing was accepted, and a later try, here or elsewhere, may be.
    #[doc(hidden)]
    pub fn may_resend(&self) -> bool {
        self.retry_after().is_some() || self.kind() == ErrorKind::Closed
    }

    #[doc(hidden)]
    pub fn is_full(&self) -> bool {
        matches!(self.kind(), ErrorKind::RecordFull | ErrorKind::BufferFull)
    }

    #[doc(hidden)]
    pub fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    #[doc(hidden)]
    pub fn config(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    #[doc(hidden)]
    pub fn unavailable(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    #[doc(hidden)]
    pub fn closed() -> Self {
        Self::new(ErrorKind::Closed, "the coalescer is shutting down")
    }

    #[doc(hidden)]
    pub fn of_update(self, place: usize) -> Self {
        self.about_update(Some(place)).context(format_args!("update {place} of the batch"))
    }

    pub(crate) fn about_update(mut self, place: Option<usize>) -> Self {
        Arc::make_mut(&mut self.0).update = place;
        self
    }

    #[doc(hidden)]
    pub fn update(&self) -> Option<usize> {
        self.0.update
    }

    #[doc(hidden)]
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        Arc::make_mut(&mut self.0).message = format!("{context}: {self}").into();
        self
    }
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.kind(), &self.0.message) == (other.kind(), &other.0.message)
    }
}

impl Eq for Error {}

/// Without the source, whose own `Debug` might show a password.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error")
            .field("kind", &self.kind())
            .field("message", &self.0.message)
            .finish()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}
