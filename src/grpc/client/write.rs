//! Sends a caller's updates to one instance, and resends them until each has a definite result.

use std::time::Duration;

use prost::Message;
use tokio::time::Instant;

use super::{
    Client,
    instance::{Instance, Outage},
    link::{Call, Company, Failure, REQUEST_BYTES, REQUEST_UPDATES},
};
use crate::{
    Ack, Error, ErrorKind, Receipt, Result, Update,
    grpc::update::{from_update, to_result},
};

/// An update with its place in the caller's batch.
pub type Placed = (usize, Update);
pub type Results = Vec<(usize, Result<Receipt>)>;

/// An update without a definite result.
struct Open {
    place: usize,
    update: Update,
    sequence: u64,
    /// Some copy of it may have been accepted, or may yet be.
    is_in_doubt: bool,
    cause: Option<Error>,
}

impl Open {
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
        updates: Vec<Placed>,
        is_atomic: bool,
    ) -> Results {
        let (mut results, mut updates) =
            (Vec::with_capacity(updates.len()), updates.into_iter().peekable());
        let mut room = Outage::default();
        while updates.peek().is_some() {
            let (mut open, mut weight) =
                (Vec::with_capacity(updates.len().min(REQUEST_UPDATES)), 0);
            while let Some((place, update)) = updates.next_if(|(_, update)| {
                weight += update.record.weight() + update.patch.weight();
                is_atomic
                    || open.is_empty()
                    || open.len() < REQUEST_UPDATES && weight < REQUEST_BYTES / 2
            }) {
                open.push(Open { place, update, sequence: 0, is_in_doubt: false, cause: None });
            }
            if let Some(cause) =
                self.settle(instance, open, is_atomic, &mut room, &mut results).await
            {
                // They must not overtake those that were given up on.
                results.extend(updates.by_ref().map(|(place, _)| (place, Err(cause.clone()))));
            }
        }
        results
    }

    /// Gives each update a result. If it gives up on any, it returns why, as an error that says "not accepted".
    async fn settle(
        &self,
        instance: &Instance,
        mut open: Vec<Open>,
        is_atomic: bool,
        room: &mut Outage,
        results: &mut Results,
    ) -> Option<Error> {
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
            let updates = Vec::from_iter(open.iter().map(|it| crate::grpc::pb::Update {
                sequence: it.sequence,
                ..from_update(&it.update)
            }));
            let record = &open.first()?.update.record;
            let company = match awaits_store {
                _ if is_atomic || is_resend => Company::None,
                false => Company::Any,
                true if open.iter().all(|it| it.update.record == *record) => {
                    Company::Of(record.clone())
                }
                true => Company::None,
            };
            let (bytes, resent_after) = (
                updates.iter().map(|it| 4 + it.encoded_len()).sum(),
                is_resend.then(|| first_sent.elapsed()),
            );
            let call = Call { updates, bytes, ack: self.ack, is_atomic, company, resent_after };
            let (mut answers, failure) = match link.send(call, &instance.stub).await {
                Ok(answers) => (answers.into_iter(), None),
                Err(failure) => (Vec::new().into_iter(), Some(failure)),
            };
            open.retain_mut(|it| {
                let result = match (answers.next(), &failure) {
                    (Some(answer), _) => to_result(answer),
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
            let cause = open.first()?.cause.clone()?;
            let goes_on = if open.iter().all(|it| it.cause.as_ref().is_some_and(Error::is_full)) {
                outage = Outage::default();
                // A refusal would not be the truth about an update in doubt.
                let floor = if is_resend { instance.retry_for } else { Duration::ZERO };
                room.pause(self.max_wait.unwrap_or(Duration::MAX).max(floor)).await
            } else {
                outage.pause(instance.retry_for).await
            };
            if !goes_on {
                results.extend(open.iter().map(|it| {
                    (it.place, Err(it.last_word(it.cause.clone().unwrap_or(cause.clone()))))
                }));
                return Some(if cause.is_full() { cause } else { Error::unavailable(cause) });
            }
        }
    }
}
