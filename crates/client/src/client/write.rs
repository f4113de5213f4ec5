//! Sends a caller's updates to one instance, and resends them until each has a definite result.

use std::{collections::HashMap, sync::Arc, time::Duration};

use coalescer_engine::{Ack, Origin};
use coalescer_model::{Error, ErrorKind};
use tokio::time::Instant;

use super::{
    Client,
    instance::{Instance, Outage, link_for},
    link::{Call, Failure, REQUEST_BYTES, REQUEST_UPDATES, Sharing},
    portion::{Open, Portion},
};
use crate::grpc::{
    pb,
    request::{add_update, record_of},
    response::Noted,
};

pub fn producer(input: &Origin) -> pb::Producer {
    let position = input.position.as_deref().unwrap_or_default().into();
    pb::Producer {
        name: input.producer.to_string(),
        floor: input.floor,
        resent_after: None,
        position,
    }
}

/// A portion on its way.
struct Delivery<'a> {
    client: &'a Client,
    instance: Arc<Instance>,
    place: usize,
    is_detour: bool,
    bytes: Vec<u8>,
    is_atomic: bool,
    spans_instances: bool,
    input: Option<&'a Origin>,
    results: Vec<Noted>,
}

impl Client {
    /// The updates go a request at a time, which keeps their order.
    pub(super) async fn deliver(
        &self,
        instance: &Arc<Instance>,
        portion: Portion,
        is_atomic: bool,
        input: Option<&Origin>,
    ) -> Vec<Noted> {
        let (Portion { bytes, mut open, place, is_detour, spans_instances }, mut room) =
            (portion, Outage::default());
        let mut delivery = Delivery {
            client: self,
            instance: instance.clone(),
            place,
            is_detour,
            bytes,
            is_atomic,
            spans_instances,
            input,
            results: Vec::new(),
        };
        loop {
            let (held, is_gone) = delivery.pass(open).await;
            if held.is_empty()
                || is_gone
                || !Box::pin(room.pause(self.max_wait.unwrap_or(Duration::MAX))).await
            {
                delivery.results.extend(held.into_iter().map(Open::given_up));
                return delivery.results;
            }
            open = held;
        }
    }
}

impl Delivery<'_> {
    /// Two records that share a hash merely wait for each other.
    fn record(&self, open: &Open) -> u64 {
        record_of(&self.bytes[open.bytes.clone()])
    }

    /// Tries each update, but lets none overtake one of its record that is held back. Returns
    /// those without a result, and whether the instance is given up on.
    async fn pass(&mut self, mut rest: Vec<Open>) -> (Vec<Open>, bool) {
        let mut held = Vec::new();
        while !rest.is_empty() {
            let mut weight = 0;
            let fits = |it: &&Open| {
                weight += it.bytes.len();
                weight < REQUEST_BYTES / 2
            };
            let count = if self.is_atomic {
                rest.len()
            } else {
                rest.iter().take(REQUEST_UPDATES).take_while(fits).count().max(1)
            };
            let mut open = if count == rest.len() {
                std::mem::take(&mut rest)
            } else {
                rest.drain(..count).collect()
            };
            let is_gone = !self.settle(&mut open).await;
            if open.is_empty() {
                continue;
            }
            let causes = HashMap::<_, _>::from_iter(
                open.iter().filter_map(|it| Some((self.record(it), it.cause.as_ref()?))),
            );
            let for_all =
                causes.values().find(|cause| is_gone || cause.kind() == ErrorKind::BufferFull);
            let for_all = for_all.map(|&cause| {
                if cause.is_full() { cause.clone() } else { Error::unavailable(cause) }
            });
            if !causes.is_empty() {
                held.extend(rest.extract_if(.., |it| {
                    it.cause = for_all.as_ref().or(causes.get(&self.record(it)).copied()).cloned();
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
    async fn settle(&mut self, open: &mut Vec<Open>) -> bool {
        let Client { ack, max_wait, .. } = self.client;
        let awaits_store = *ack == Ack::Stored || open.iter().any(|it| it.asks);
        let link = link_for(open.len(), awaits_store);
        let (mut numbers, mut first_sent, mut outage) = (None, Instant::now(), Outage::default());
        let (mut has_moved, started) = (false, first_sent);
        loop {
            let instance = self.instance.clone();
            let link = &instance.links[link];
            let is_resend = open.iter().any(|it| it.is_in_doubt);
            if let Some(input) = self.input {
                open.iter_mut().for_each(|it| it.sequence = input.sequences[it.place]);
            } else if !is_resend {
                // Only an update in doubt needs its old number, which the service has to keep.
                let first = numbers.insert(link.numbers(open.len())).first;
                open.iter_mut().zip(first..).for_each(|(it, sequence)| it.sequence = sequence);
                (first_sent, has_moved) = (Instant::now(), false);
            }
            let mut bytes =
                Vec::with_capacity(64 + open.iter().map(|it| it.bytes.len() + 8).sum::<usize>());
            open.iter()
                .for_each(|it| add_update(&self.bytes[it.bytes.clone()], it.sequence, &mut bytes));
            let record = self.record(&open[0]);
            let sharing = match awaits_store {
                _ if self.is_atomic || is_resend => Sharing::None,
                false if self.is_detour => Sharing::Of(0),
                false => Sharing::Any,
                true if open.iter().all(|it| self.record(it) == record) => Sharing::Of(record),
                true => Sharing::None,
            };
            let (count, first_sequence, resent_after) =
                (open.len(), open[0].sequence, is_resend.then(|| first_sent.elapsed()));
            let call = Call {
                bytes,
                count,
                first_sequence,
                ack: *ack,
                answer_wait: self.client.answer_wait.filter(|_| awaits_store),
                is_atomic: self.is_atomic,
                spans_instances: self.spans_instances,
                sharing,
                resent_after,
                producer: (self.input.map(producer))
                    .or_else(|| {
                        numbers.as_ref().filter(|_| has_moved).map(|it| it.producer(resent_after))
                    })
                    .map(Box::new),
            };
            let (noted, failure) = match link.send(call).await {
                Ok(noted) if noted.is_empty() => {
                    open.clear();
                    return true;
                }
                Ok(noted) => (noted, None),
                Err(failure) => (Vec::new(), Some(failure)),
            };
            let is_away = |error: &Error| {
                !error.is_full() && (error.may_resend() || error.kind() == ErrorKind::InDoubt)
            };
            let has_failed =
                failure.is_some() || noted.iter().any(|(_, it)| it.as_ref().is_err_and(is_away));
            let map = if has_failed { Box::pin(self.client.fresh_map()).await } else { None };
            if let Some(map) = &map {
                self.instance = map.instance(self.place).clone();
                has_moved |= !Arc::ptr_eq(&self.instance, &instance);
                self.is_detour = true;
            }
            let (mut noted, mut places) = (noted.into_iter().peekable(), 0..);
            open.retain_mut(|it| {
                let place = places.next();
                let result = match (noted.next_if(|it| Some(it.0) == place), &failure) {
                    (None, None) => return false,
                    (Some((_, answer)), _) => answer,
                    (None, Some(Failure::Refused(verdict))) => Err(verdict.clone()),
                    (None, Some(Failure::Unsent(cause) | Failure::Unanswered(cause))) => {
                        it.is_in_doubt |= matches!(failure, Some(Failure::Unanswered(_)));
                        it.cause = Some(cause.clone().context(&instance.address));
                        return true;
                    }
                };
                it.has_id |= self.input.is_some() && !it.is_in_doubt;
                let is_over = it.asks
                    && self
                        .client
                        .answer_wait
                        .is_some_and(|wait| !wait.is_zero() && started.elapsed() >= wait);
                it.judge(result, map.is_some() && !is_over)
                    .map(|result| self.results.push((it.place, result)))
                    .is_none()
            });
            let is_full = open.iter().all(|it| it.cause.as_ref().is_some_and(Error::is_full));
            if is_full && open.iter().all(|it| !it.is_in_doubt) {
                return true;
            }
            // A refusal would not be the truth about an update in doubt, so that goes on for longer.
            let for_room = if is_full { max_wait.unwrap_or(Duration::MAX) } else { Duration::ZERO };
            if !Box::pin(outage.pause(instance.retry_for.max(for_room))).await {
                return false;
            }
        }
    }
}
