//! The calls of the contract.

use std::{sync::Arc, time::Duration};

use futures::stream::BoxStream;
use prost::Message;
use tonic::{Request, Response, Status, Streaming};

use super::{Stopping, write::Writes};
use crate::{
    Coalescer, Error, Read, Result,
    config::Service,
    grpc::{
        MAX_GETS,
        error::to_status,
        pb::{self, coalescer_server},
        report::{from_letter, from_stats, from_top},
        value::{from_record, to_id},
    },
};

const READS_AT_ONCE: usize = 16;
const GET_BYTES: usize = 64 << 20;
const PAGE_LETTERS: usize = 1000;
/// Below the 4 MiB that most clients take by default.
const PAGE_BYTES: usize = 3 << 20;

type Answer<T> = Result<Response<T>, Status>;

pub struct Api {
    coalescer: Coalescer,
    writes: Arc<Writes>,
}

impl Api {
    pub fn new(coalescer: &Coalescer, settings: &Service, stopping: &Stopping) -> Self {
        Self {
            coalescer: coalescer.clone(),
            writes: Arc::new(Writes::new(coalescer, settings, stopping)),
        }
    }
}

fn answer<T>(result: Result<T>) -> Answer<T> {
    result.map(Response::new).map_err(to_status)
}

/// The `grpc-timeout` header: up to eight digits and a unit.
fn deadline<T>(request: &Request<T>) -> Option<Duration> {
    let text = request.metadata().get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let nanos = [
        ("H", 3_600_000_000_000),
        ("M", 60_000_000_000),
        ("S", 1_000_000_000),
        ("m", 1_000_000),
        ("u", 1000),
        ("n", 1),
    ];
    Duration::from_nanos(nanos.into_iter().find(|(name, _)| *name == unit)?.1)
        .checked_mul(count.parse().ok()?)
}

#[tonic::async_trait]
impl coalescer_server::Coalescer for Api {
    type WriteStreamStream = BoxStream<'static, Result<pb::WriteResponse, Status>>;

    async fn write(&self, request: Request<pb::WriteRequest>) -> Answer<pb::WriteResponse> {
        let deadline = deadline(&request);
        answer(self.writes.batch(request.into_inner(), deadline).await)
    }

    async fn write_stream(
        &self,
        request: Request<Streaming<pb::WriteRequest>>,
    ) -> Answer<Self::WriteStreamStream> {
        let deadline = deadline(&request);
        answer(self.writes.clone().stream(request.into_inner(), deadline))
    }

    async fn get(&self, request: Request<pb::GetRequest>) -> Answer<pb::GetResponse> {
        let pb::GetRequest { records, fields, fresh } = request.into_inner();
        if records.len() > MAX_GETS {
            return answer(Err(Error::invalid(format_args!(
                "a call reads at most {MAX_GETS} records"
            ))));
        }
        let fields = (!fields.is_empty()).then(|| fields.into_iter().map(Into::into).collect());
        let ids = records.into_iter().map(to_id).collect::<Result<Vec<_>>>().map_err(to_status)?;
        let (how, mut records, mut bytes) = (Read { is_fresh: fresh, fields }, Vec::new(), 0);
        for ids in ids.chunks(READS_AT_ONCE) {
            if bytes > GET_BYTES {
                return answer(Err(Error::invalid(
                    "these records take over 64 MiB; ask for fewer at once",
                )));
            }
            for record in self
                .coalescer
                .get_many(ids, &how)
                .await
                .map_err(to_status)?
                .into_iter()
                .map(from_record)
            {
                bytes += record.encoded_len();
                records.push(record);
            }
        }
        answer(Ok(pb::GetResponse { records }))
    }

    async fn flush(&self, _: Request<pb::FlushRequest>) -> Answer<pb::FlushResponse> {
        answer(self.coalescer.flush().await.map(|()| pb::FlushResponse {}))
    }

    async fn get_stats(&self, _: Request<pb::GetStatsRequest>) -> Answer<pb::GetStatsResponse> {
        answer(Ok(from_stats(self.coalescer.stats())))
    }

    async fn get_top(&self, _: Request<pb::GetTopRequest>) -> Answer<pb::GetTopResponse> {
        answer(Ok(from_top(&self.coalescer.top())))
    }

    async fn list_dead_letters(
        &self,
        request: Request<pb::ListDeadLettersRequest>,
    ) -> Answer<pb::ListDeadLettersResponse> {
        let pb::ListDeadLettersRequest { after, limit } = request.into_inner();
        let limit = if limit == 0 { PAGE_LETTERS } else { PAGE_LETTERS.min(limit as usize) };
        let (mut letters, mut bytes) = (Vec::new(), 0);
        for letter in self.coalescer.dead_letters_within(after, limit, PAGE_BYTES).into_iter().map(from_letter) {
            bytes += letter.encoded_len();
            if bytes > PAGE_BYTES && !letters.is_empty() {
                break;
            }
            letters.push(letter);
        }
        answer(Ok(pb::ListDeadLettersResponse { letters }))
    }

    async fn retry_dead_letters(
        &self,
        request: Request<pb::RetryDeadLettersRequest>,
    ) -> Answer<pb::RetryDeadLettersResponse> {
        let retried = self.coalescer.retry_dead_letters(&request.get_ref().ids).await;
        answer(retried.map(|()| pb::RetryDeadLettersResponse {}))
    }

    async fn drop_dead_letters(
        &self,
        request: Request<pb::DropDeadLettersRequest>,
    ) -> Answer<pb::DropDeadLettersResponse> {
        let dropped = self.coalescer.drop_dead_letters(&request.get_ref().ids).await;
        answer(dropped.map(|()| pb::DropDeadLettersResponse {}))
    }
}
