//! Writes, by the batch and by the stream.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};
use tonic::{Status, Streaming};

use super::Stopping;
use crate::{
    Coalescer, Error, Receipt, Result,
    config::Service,
    engine::Origin,
    grpc::{
        error::to_status,
        pb,
        update::{from_result, to_ack, to_update},
        value::to_duration,
    },
};

const UNANSWERED_REQUESTS: usize = 16_384;
const UNANSWERED_UPDATES: usize = 65_536;

pub struct Writes {
    coalescer: Coalescer,
    max_wait: Duration,
    idle_timeout: Duration,
    stopping: Stopping,
}

fn respond(request_id: u64, results: &[Result<Receipt>]) -> pb::WriteResponse {
    pb::WriteResponse { results: results.iter().map(from_result).collect(), request_id }
}

fn origin(producer: Option<pb::Producer>, updates: &[pb::Update]) -> Result<Option<Origin>> {
    let sequences = || updates.iter().map(|update| update.sequence);
    let Some(pb::Producer { name, floor, resent_after }) = producer else {
        // Its caller would think that a resend is safe.
        return sequences()
            .all(|sequence| sequence == 0)
            .then_some(None)
            .ok_or_else(|| Error::invalid("sequence: it needs a producer"));
    };
    if !(1..=255).contains(&name.len()) {
        return Err(Error::invalid("producer: a name has 1 to 255 bytes"));
    }
    if ![0].into_iter().chain(sequences()).is_sorted_by(|a, b| a < b) {
        return Err(Error::invalid("sequence: the numbers start at 1, and rise within a request"));
    }
    let age = resent_after.map(to_duration).transpose()?.unwrap_or_default();
    Ok(Some(Origin { producer: name.into(), sequences: sequences().collect(), floor, age }))
}

impl Writes {
    pub fn new(coalescer: &Coalescer, settings: &Service, stopping: &Stopping) -> Self {
        Self {
            coalescer: coalescer.with_waiting_room(32 << 20),
            max_wait: settings.max_wait,
            idle_timeout: settings.idle_timeout,
            stopping: stopping.clone(),
        }
    }

    /// Ends when the updates are judged, and gives the wait for their acknowledgement. `left` is
    /// the time until the caller's deadline.
    async fn admit(&self, request: pb::WriteRequest, left: Option<Duration>) -> Result<impl Future<Output = Vec<Result<Receipt>>> + use<>> {
        // The answer has to arrive before the deadline.
        let allowed =
            left.map_or(self.max_wait, |left| left - (left / 5).min(Duration::from_millis(500)));
        let max_wait = request
            .max_wait
            .map(to_duration)
            .transpose()?
            .map_or(allowed, |asked| asked.min(allowed));
        let origin = origin(request.producer, &request.updates)?;
        let coalescer = self.coalescer.with_ack(to_ack(request.ack)?).with_max_wait(max_wait);
        let checked = coalescer.check(request.updates.into_iter().map(to_update), request.atomic, origin);
        let admitted = coalescer.admit(checked).await;
        Ok(async move { coalescer.acknowledge(admitted).await })
    }

    pub async fn batch(
        &self,
        request: pb::WriteRequest,
        deadline: Option<Duration>,
    ) -> Result<pb::WriteResponse> {
        let request_id = request.request_id;
        let results = self.admit(request, deadline).await?.await;
        // The call itself fails if it did nothing and can be sent again, which gRPC's own retries need.
        let is_retryable = |error: &Error| {
            error.retry_after().is_some() || error.kind() == crate::ErrorKind::Closed
        };
        match results.last() {
            Some(Err(error))
                if results.iter().all(|result| result.as_ref().is_err_and(is_retryable)) =>
            {
                Err(error.clone())
            }
            _ => Ok(respond(request_id, &results)),
        }
    }

    pub fn stream(
        self: Arc<Self>,
        requests: Streaming<pb::WriteRequest>,
        deadline: Option<Duration>,
    ) -> Result<BoxStream<'static, Result<pb::WriteResponse, Status>>> {
        if self.stopping.has_begun() {
            return Err(Error::closed());
        }
        let (opened, window) = (Instant::now(), Arc::new(Semaphore::new(UNANSWERED_UPDATES)));
        let failure = Arc::new(OnceLock::new());
        let noted = failure.clone();
        let admitted = stream::unfold(requests, move |mut requests| {
            let (this, window, noted) = (self.clone(), window.clone(), noted.clone());
            async move {
                let request = this
                    .next(&mut requests, &window)
                    .await
                    .map_err(|status| noted.set(status))
                    .ok()??;
                let (request_id, count) = (request.request_id, request.updates.len());
                let room = window.acquire_many_owned(count as u32).await;
                let left = deadline
                    .map(|deadline| deadline.saturating_sub(opened.elapsed()).min(this.max_wait));
                let admitted = this.admit(request, left).await;
                let response = async move {
                    let results = match admitted {
                        Ok(admitted) => admitted.await,
                        Err(error) => vec![Err(error); count],
                    };
                    drop(room);
                    Ok(respond(request_id, &results))
                };
                Some((response, requests))
            }
        });
        // A bad request ends the stream only once those before it are answered.
        let end =
            stream::once(async move { stream::iter(failure.get().cloned().map(Err)) }).flatten();
        Ok(admitted.buffer_unordered(UNANSWERED_REQUESTS).chain(end).boxed())
    }

    async fn next(
        &self,
        requests: &mut Streaming<pb::WriteRequest>,
        window: &Semaphore,
    ) -> Result<Option<pb::WriteRequest>, Status> {
        loop {
            match timeout(self.idle_timeout, requests.message()).await {
                Ok(request) => return request,
                Err(_) if window.available_permits() < UNANSWERED_UPDATES => {}
                Err(_) => {
                    return Err(to_status(Error::unavailable("the stream was idle for too long")));
                }
            }
        }
    }
}
