//! Writes, by the batch and by the stream.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use coalescer_client::grpc::{
    error::to_status,
    limits::{self, Shape},
    pb,
    request::{Header, Request, Updates, read_request},
    response::write_response,
    update::to_ack,
    value::to_duration,
};
use coalescer_engine::{Feed, Origin, Terms};
use coalescer_front::{
    Stopping, Traffic,
    access::{Caller, Pass},
    backend::{Checked, Order},
};
use coalescer_model::{Error, ErrorKind, Result, Update};
use futures::{Stream, StreamExt, stream};
use prost::bytes::Bytes;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};
use tonic::Status;

use super::{
    messages::{Message, Messages, joined},
    turns::responses_first,
    unread::Unread,
};
use crate::bounds::Bounded;

const UNANSWERED_REQUESTS: usize = 16_384;
const POSITION_BYTES: usize = 512;
const LARGE_REQUEST: usize = 128;
const UNANSWERED_UPDATES: usize = 65_536;

pub struct Writes {
    bounded: Arc<Bounded>,
    max_wait: Duration,
    idle_timeout: Duration,
    stopping: Stopping,
}

fn origin(producer: Option<pb::Producer>, sequences: Vec<u64>) -> Result<Option<Origin>> {
    let Some(pb::Producer { name, floor, resent_after, position }) = producer else {
        // Its caller would think that a resend is safe.
        return sequences
            .iter()
            .all(|&sequence| sequence == 0)
            .then_some(None)
            .ok_or_else(|| Error::invalid("sequence: it needs a producer"));
    };
    if !(1..=255).contains(&name.len()) {
        return Err(Error::invalid("producer: a name has 1 to 255 bytes"));
    }
    if sequences.first() == Some(&0) || !sequences.is_sorted_by(|a, b| a < b) {
        return Err(Error::invalid("sequence: the numbers start at 1, and rise within a request"));
    }
    if position.len() > POSITION_BYTES {
        return Err(Error::invalid(format_args!("position: at most {POSITION_BYTES} bytes")));
    }
    let position = (!position.is_empty()).then(|| position.into());
    let age = resent_after.map(to_duration).transpose()?.unwrap_or_default();
    Ok(Some(Origin { producer: name.into(), sequences, floor, age, position }))
}

impl Writes {
    pub fn new(bounded: &Arc<Bounded>, stopping: &Stopping) -> Self {
        let settings = &bounded.settings;
        Self {
            bounded: bounded.clone(),
            max_wait: settings.max_wait,
            idle_timeout: settings.idle_timeout,
            stopping: stopping.clone(),
        }
    }

    /// `left` is the time until the caller's deadline.
    fn check(
        &self,
        (header, sequences): (Header, Vec<u64>),
        updates: &mut Updates<'_>,
        caller: &Caller,
        left: Option<Duration>,
    ) -> Result<Checked> {
        // The answer has to arrive before the deadline.
        let allowed =
            left.map_or(self.max_wait, |left| left - (left / 5).min(Duration::from_millis(500)));
        let max_wait = header
            .max_wait
            .map(to_duration)
            .transpose()?
            .map_or(allowed, |asked| asked.min(allowed));
        let answer_wait = header.answer_wait.map(to_duration).transpose()?.unwrap_or(max_wait);
        let answer_wait = Some(answer_wait).filter(|it| !it.is_zero());
        let origin = origin(header.producer, sequences)?;
        let (is_atomic, caller) = (header.atomic, caller.0.clone());
        let terms = Terms { is_atomic, answer_wait, origin, caller, ..Terms::default() };
        let (backend, ack) = (&self.bounded.backend, (to_ack(header.ack)?, max_wait));
        if is_atomic && header.spans_instances {
            let for_store = |it| Update { is_local: Some(false), ..it };
            return Ok(backend.check(updates.rest().map(|it| it.map(for_store)), terms, ack));
        }
        Ok(backend.check(updates, terms, ack))
    }

    async fn counted(&self, mut request: Message) -> Result<Message> {
        let (len, values) = (request.bytes.len(), limits::count(Shape::Write, &request.bytes)?);
        self.bounded.add_values(&mut request.room, len, values).await.map(|()| request)
    }

    pub async fn batch(
        &self,
        request: Message,
        caller: &Caller,
        deadline: Option<Duration>,
    ) -> Result<Vec<u8>> {
        let Message { bytes, room } = self.counted(request).await?;
        let Request { header, sequences, mut updates } = read_request(&bytes)?;
        let request_id = header.request_id;
        let checked =
            self.check((header, sequences), &mut updates, caller, deadline)?.holding(room);
        updates.malformed.take().map_or(Ok(()), Err)?;
        drop(updates);
        drop(bytes);
        let results = checked.run().await;
        // The call itself fails if it did nothing and can be sent again, which gRPC's own retries need.
        match results.last() {
            Some(Err(error))
                if results.iter().all(|result| result.as_ref().is_err_and(Error::may_resend)) =>
            {
                Err(error.clone())
            }
            _ => Ok(write_response(request_id, &results)),
        }
    }

    pub fn stream(
        self: Arc<Self>,
        requests: Messages,
        (caller, pass): (Caller, Option<Pass>),
        traffic: Arc<Traffic>,
        deadline: Option<Duration>,
    ) -> Result<impl Stream<Item = Result<Bytes, Status>> + use<>> {
        if self.stopping.has_begun() {
            return Err(Error::closed());
        }
        let failure = Arc::new(OnceLock::new());
        let unread = Unread::default();
        let reader = Reader {
            writes: self,
            requests,
            caller,
            pass,
            deadline,
            opened: Instant::now(),
            window: Arc::new(Semaphore::new(UNANSWERED_UPDATES)),
            order: Order::default(),
            unread: unread.clone(),
            last_count: 0,
        };
        let admitted = stream::unfold((reader, failure.clone()), async |(mut reader, failure)| {
            let response = reader.next().await.map_err(|it| failure.set(it)).ok()??;
            Some((response, (reader, failure)))
        });
        // A bad request ends the stream only once those before it are answered.
        let end =
            stream::once(async move { stream::iter(failure.get().cloned().map(Err)) }).flatten();
        let responses = responses_first(admitted, UNANSWERED_REQUESTS).map(Ok).chain(end);
        Ok(unread.ahead(joined(responses), traffic))
    }
}

/// Admits a stream's requests in order.
struct Reader {
    writes: Arc<Writes>,
    requests: Messages,
    caller: Caller,
    pass: Option<Pass>,
    deadline: Option<Duration>,
    opened: Instant,
    window: Arc<Semaphore>,
    order: Order,
    unread: Unread,
    /// The updates of the last request.
    last_count: usize,
}

impl Reader {
    /// The next request's response, unless the stream has ended.
    async fn next(&mut self) -> Result<Option<impl Future<Output = Vec<u8>> + use<>>, Status> {
        // A task that this one has woken can run on no other thread.
        if self.last_count >= LARGE_REQUEST {
            tokio::task::yield_now().await;
        }
        self.unread.taken().await;
        if self.has_more().await? { self.admit().await.map(Some) } else { Ok(None) }
    }

    async fn has_more(&mut self) -> Result<bool, Status> {
        loop {
            match timeout(self.writes.idle_timeout, self.requests.has_more()).await {
                Ok(has_more) => return has_more,
                Err(_) if self.window.available_permits() < UNANSWERED_UPDATES => {}
                Err(_) => {
                    return Err(to_status(Error::unavailable("the stream was idle for too long")));
                }
            }
        }
    }

    async fn admit(&mut self) -> Result<impl Future<Output = Vec<u8>> + use<>, Status> {
        let (writes, message) = (&self.writes, self.requests.next().await?);
        let Message { bytes, room } = writes.counted(message).await.map_err(to_status)?;
        let Request { header, sequences, mut updates } = read_request(&bytes).map_err(to_status)?;
        let (request_id, count) = (header.request_id, sequences.len());
        self.last_count = count;
        let place = self.window.clone().acquire_many_owned(count as u32).await;
        let left = self.deadline.map(|it| it.saturating_sub(self.opened.elapsed()));
        let left = left.map(|left| left.min(writes.max_wait));
        // To end the stream would leave the client in doubt about what it has sent.
        let checked = match self.pass.as_mut().is_none_or(Pass::holds) {
            true => writes.check((header, sequences), &mut updates, &self.caller, left),
            false => Err(Error::new(ErrorKind::Denied, "the token is no longer valid")),
        };
        updates.malformed.take().map_or(Ok(()), Err).map_err(to_status)?;
        drop(updates);
        drop(bytes);
        let admitted = match checked {
            Ok(checked) => Ok(checked.holding(room).admit(&mut self.order).await),
            Err(error) => Err(error),
        };
        Ok(async move {
            let results = match admitted {
                Ok(admitted) => admitted.acknowledge().await,
                Err(error) => vec![Err(error); count],
            };
            drop(place);
            write_response(request_id, &results)
        })
    }
}
