//! One instance's part of a batch, and what has become of each update in it.

use std::ops::Range;

use coalescer_engine::Receipt;
use coalescer_model::{Error, ErrorKind, PushWith, Result, Update};

use crate::grpc::request::write_update;

/// One instance's portion of a call's updates.
pub struct Portion {
    pub(super) bytes: Vec<u8>,
    pub(super) open: Vec<Open>,
    /// In a cluster: the shard whose owner takes it if its own instance fails.
    pub place: usize,
    /// Its records' owners cannot be reached, so it must not hold back the others' calls.
    pub(super) is_detour: bool,
    /// It is an atomic batch with other instances' records.
    pub(super) spans_instances: bool,
}

/// An update without a definite result.
pub struct Open {
    /// In its caller's batch.
    pub(super) place: usize,
    /// In its portion.
    pub(super) bytes: Range<usize>,
    /// Its caller can have sent it before.
    pub(super) has_id: bool,
    pub(super) asks: bool,
    pub(super) sequence: u64,
    /// Some copy of it may have been accepted, or may yet be.
    pub(super) is_in_doubt: bool,
    pub(super) cause: Option<Error>,
}

impl Portion {
    pub fn new(updates: usize) -> Self {
        let (bytes, open) = (Vec::with_capacity(32 * updates), Vec::with_capacity(updates));
        Self { bytes, open, place: 0, is_detour: false, spans_instances: false }
    }

    pub fn detour() -> Self {
        Self { is_detour: true, ..Self::new(0) }
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Takes a valid update.
    #[inline]
    pub fn push(&mut self, place: usize, update: &Update) {
        let start = self.bytes.len();
        write_update(update, &mut self.bytes);
        self.open.push_with(|| Open {
            place,
            bytes: start..self.bytes.len(),
            has_id: update.id.is_some() || update.hold_step().is_some(),
            asks: update.is_returning || update.patch.asks(),
            sequence: 0,
            is_in_doubt: false,
            cause: None,
        });
    }
}

impl Open {
    pub fn given_up(mut self) -> (usize, Result<Receipt>) {
        let cause = self.cause.take().unwrap_or_else(Error::closed);
        (self.place, Err(self.last_word(cause)))
    }
    /// Takes what one try gave, and returns it if it is final.
    pub fn judge(&mut self, result: Result<Receipt>, is_cluster: bool) -> Option<Result<Receipt>> {
        let error = match result {
            // The client's own resend is no duplicate to its caller.
            Ok(receipt) => {
                let mut receipt = receipt;
                receipt.duplicate &= self.has_id;
                return Some(Ok(receipt));
            }
            Err(error) => error,
        };
        match error.kind() {
            ErrorKind::RecordFull | ErrorKind::BufferFull | ErrorKind::Closed => {}
            ErrorKind::InDoubt | ErrorKind::TimedOut => self.is_in_doubt = true,
            // A shard is unavailable while it moves.
            ErrorKind::Unavailable if self.is_in_doubt || is_cluster => {}
            ErrorKind::Invalid | ErrorKind::Rejected => return Some(Err(error)),
            _ => return Some(Err(self.last_word(error))),
        }
        self.cause = Some(error);
        None
    }

    pub fn last_word(&self, cause: Error) -> Error {
        if !self.is_in_doubt {
            return cause;
        }
        Error::new(
            ErrorKind::InDoubt,
            format_args!("not acknowledged, but may still be stored: {cause}"),
        )
    }
}
