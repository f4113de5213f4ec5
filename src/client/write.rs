//! Sends a caller's updates to one instance, and resends them until each has a definite result.

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

use super::{
    Client,
    instance::{Instance, Outage},
    link::{Call, Failure, REQUEST_BYTES, REQUEST_UPDATES, Sharing},
};
use crate::{Ack, Error, ErrorKind, Receipt, Result, Update, grpc::request::write_update};

pub type Results = Vec<(usize, Result<Receipt>)>;

/// An update without a definite result.
pub struct Open {
    /// In its caller's batch.
    place: usize,
    update: Update,
    sequence: u64,
    /// Some copy of it may have been accepted, or may yet be.
    is_in_doubt: bool,
    cause: Option<Error>,
}

impl Open {
    #[inline]
    pub fn new(place: usize, update: Update) -> Self {
        Self { place, update, sequence: 0, is_in_doubt: false, cause: None }
    }

    fn given_up(mut self) -> (usize, Result<Receipt>) {
        let cause = self.cause.take().unwrap_or_else(Error::closed);
        (self.place, Err(self.last_word(cause)))
    }
    /// Takes what one try gave, and returns it if it is final.
    fn judge(&mut self, result: Result<Receipt>) -> Option<Result<Receipt>> {
        let error = match result {
            // The client's own resend is no duplicate to its caller.
            Ok(receipt) => {
                return Some(Ok(Receipt {
                    duplicate: receipt.duplicate && self.update.id.is_some(),
                    ..receipt
                }));
            }
            Err(error) => error,
        };
        match error.kind() {
            ErrorKind::RecordFull | ErrorKind::BufferFull | ErrorKind::Closed => {}
            ErrorKind::InDoubt | ErrorKind::TimedOut => self.is_in_doubt = true,
            ErrorKind::Unavailable if self.is_in_doubt => {}
            ErrorKind::Invalid | ErrorKind::Rejected => return Some(Err(error)),
            _ => return Some(Err(self.last_word(error))),
        }
        self.cause = Some(error);
        None
    }

    fn last_word(&self, cause: Error) -> Error {
        if !self.is_in_doubt {
            return cause;
        }
        Error::new(
            ErrorKind::InDoubt,
            format_args!("not acknowledged, but may still be stored: {cause}"),
        )
    }
}

impl Client {
    /// The updates are valid. They go a request at a time, which keeps their order.
    pub(super) async fn deliver(
        &self,
        instance: &Instance,
        mut open: Vec<Open>,
        is_atomic: bool,
    ) -> Results {
        let (mut results, mut room) = (Vec::with_capacity(open.len()), Outage::default());

        loop {
            let (held, is_gone) = self.pass(instance, open, is_atomic, &mut results).await;
            if held.is_empty()
                || is_gone
                || !room.pause(self.max_wait.unwrap_or(Duration::MAX)).await
            {
                results.extend(held.into_iter().map(Open::given_up));
                return results;
            }
            open = held;
        }
    }

    /// Tries each update, but lets none overtake one of its record that is held back. Returns
    /// those without a result, and whether the instance is given up on.
    async fn pass(
        &self,
        instance: &Instance,
        mut rest: Vec<Open>,
        is_atomic: bool,
        results: &mut Results,
    ) -> (Vec<Open>, bool) {
        let mut held = Vec::new();
        while !rest.is_empty() {
            let mut weight = 0;
            let fits = |it: &&Open| {
                weight += it.update.record.weight() + it.update.patch.weight();
                weight < REQUEST_BYTES / 2
            };
            let count = if is_atomic {
                rest.len()
            } else {
                rest.iter().take(REQUEST_UPDATES).take_while(fits).count().max(1)
            };
            let mut open = if count == rest.len() {
                std::mem::take(&mut rest)
            } else {
                rest.drain(..count).collect()
            };
            let is_gone = !self.settle(instance, &mut open, is_atomic, results).await;
            let causes = HashMap::<_, _>::from_iter(
                open.iter().filter_map(|it| Some((&it.update.record, it.cause.as_ref()?))),
            );
            let for_all =
                causes.values().find(|cause| is_gone || cause.kind() == ErrorKind::BufferFull);
            let for_all = for_all.map(|&cause| {
                if cause.is_full() { cause.clone() } else { Error::unavailable(cause) }
            });
            if !causes.is_empty() {
                held.extend(rest.extract_if(.., |it| {
                    it.cause = for_all.as_ref().or(causes.get(&it.update.record).copied()).cloned();
                    it.cause.is_some()
                }));
            }
            held.extend(open);
            if is_gone {
                return (held, true);
            }
        }
        held.sort_unstable_by_key(|it| it.place);
        (held, false)
    }

    /// Sends until all that is left in `open` was refused for lack of room. `false` says that it gave up.
    async fn settle(
        &self,
        instance: &Instance,
        open: &mut Vec<Open>,
        is_atomic: bool,
        results: &mut Results,
    ) -> bool {
        let awaits_store = self.ack == Ack::Stored
            || open.iter().any(|it| it.update.is_returning || it.update.patch.asks());
        let link = &instance.links[usize::from(awaits_store)];
        let (mut numbers, mut first_sent, mut outage) = (None, Instant::now(), Outage::default());
        loop {
            let is_resend = open.iter().any(|it| it.is_in_doubt);
            // Only an update in doubt needs its old number, which the service has to keep meanwhile.
            if !is_resend {
                let first = numbers.insert(link.numbers(open.len())).first;
                open.iter_mut().zip(first..).for_each(|(it, sequence)| it.sequence = sequence);
                first_sent = Instant::now();
            }
            let mut bytes = Vec::with_capacity(64 + 40 * open.len());
            open.iter().for_each(|it| write_update(&it.update, it.sequence, &mut bytes));
            let record = &open[0].update.record;
            let sharing = match awaits_store {
                _ if is_atomic || is_resend => Sharing::None,
                false => Sharing::Any,
                true if open.iter().all(|it| it.update.record == *record) => {
                    Sharing::Of(record.clone())
                }
                true => Sharing::None,
            };
            let (count, first_sequence, resent_after) =
                (open.len(), open[0].sequence, is_resend.then(|| first_sent.elapsed()));
            let call = Call {
                bytes,
                count,
                first_sequence,
                ack: self.ack,
                is_atomic,
                sharing,
                resent_after,
            };
            let (mut answers, failure) = match link.send(call).await {
                Ok(answers) => (answers.into_iter(), None),
                Err(failure) => (Vec::new().into_iter(), Some(failure)),
            };
            open.retain_mut(|it| {
                let result = match (answers.next(), &failure) {
                    (Some(answer), _) => answer,
                    (None, Some(Failure::Refused(verdict))) => Err(verdict.clone()),
                    (None, Some(Failure::Unsent(cause) | Failure::Unanswered(cause))) => {
                        it.is_in_doubt |= matches!(failure, Some(Failure::Unanswered(_)));
                        it.cause = Some(cause.clone().context(&instance.address));
                        return true;
                    }
                    (None, None) => {
                        Err(Error::new(ErrorKind::InDoubt, "the service gave no result"))
                    }
                };
                it.judge(result).map(|result| results.push((it.place, result))).is_none()
            });
            let is_full = open.iter().all(|it| it.cause.as_ref().is_some_and(Error::is_full));
            if is_full && open.iter().all(|it| !it.is_in_doubt) {
                return true;
            }
            // A refusal would not be the truth about an update in doubt, so that goes on for longer.
            let for_room =
                if is_full { self.max_wait.unwrap_or(Duration::MAX) } else { Duration::ZERO };
            if !outage.pause(instance.retry_for.max(for_room)).await {
                return false;
            }
        }
    }
}
