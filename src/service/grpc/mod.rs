//! The calls of the contract.

mod get;
mod incoming;
mod write;

use std::{sync::Arc, time::Duration};

use axum::{Router, body::Body, routing::post};
use prost::{Message, bytes::Bytes};
use tonic::{Request, Response, codec::CompressionEncoding::Gzip, server::Grpc, service::Routes};
use tonic_health::server::HealthReporter;
use tower::service_fn;

use self::write::Writes;
use super::{Stopping, part_of_memory};
use crate::{
    Coalescer, Error, Result,
    config::Service,
    grpc::{
        SERVICE_NAME,
        codec::Raw,
        error::to_status,
        limits::{Shape, decode},
        pb,
        report::{from_letter, from_stats, from_top},
    },
    handle::Room,
};

const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
const PAGE_LETTERS: usize = 1000;
/// Below the 4 MiB that most clients take by default.
const PAGE_BYTES: usize = 3 << 20;

struct Api {
    coalescer: Coalescer,
    writes: Arc<Writes>,
    max_message: usize,
    /// For large requests while they arrive.
    requests: Room,
    /// For large replies until they have left.
    replies: Room,
}

pub fn routes(
    coalescer: &Coalescer,
    settings: &Service,
    stopping: &Stopping,
) -> Result<(HealthReporter, Router)> {
    let part_of_memory = |parts| part_of_memory(coalescer, parts);
    let api = Arc::new(Api {
        coalescer: coalescer.clone(),
        writes: Arc::new(Writes::new(
            coalescer.with_waiting_room(part_of_memory(8)),
            settings,
            stopping,
        )),
        max_message: settings.max_message as usize,
        requests: Room::new(part_of_memory(16)),
        replies: Room::new(part_of_memory(16)),
    });
    let (health, probes) = tonic_health::server::health_reporter();
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    let routes = Routes::new(probes.max_decoding_message_size(1024).accept_compressed(Gzip))
        .add_service(reflection().build_v1().map_err(Error::config)?.accept_compressed(Gzip))
        .add_service(reflection().build_v1alpha().map_err(Error::config)?.accept_compressed(Gzip));
    let calls = [
        "Write",
        "WriteStream",
        "Get",
        "Flush",
        "GetStats",
        "GetTop",
        "ListDeadLetters",
        "RetryDeadLetters",
        "DropDeadLetters",
    ];
    let add = |routes: Router, name| {
        let api = api.clone();
        routes.route(
            &format!("/{SERVICE_NAME}/{name}"),
            post(move |request| api.serve(name, request)),
        )
    };
    Ok((health, calls.into_iter().fold(routes.into_axum_router(), add)))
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

impl Api {
    async fn serve(
        self: Arc<Self>,
        name: &'static str,
        request: axum::extract::Request,
    ) -> axum::response::Response {
        let request =
            request.map(|body| incoming::reserving(body, self.requests.clone(), self.max_message));
        let mut grpc =
            Grpc::new(Raw).accept_compressed(Gzip).max_decoding_message_size(self.max_message);
        let response = if name == "WriteStream" {
            let stream = |request: Request<_>| {
                let deadline = deadline(&request);
                std::future::ready(
                    self.writes
                        .clone()
                        .stream(request.into_inner(), deadline)
                        .map(Response::new)
                        .map_err(to_status),
                )
            };
            grpc.streaming(service_fn(stream), request).await
        } else {
            grpc.unary(
                service_fn(|request| async { self.call(name, request).await.map_err(to_status) }),
                request,
            )
            .await
        };
        get::send_pieces(response.map(Body::new))
    }

    async fn call(&self, name: &str, request: Request<Bytes>) -> Result<Response<Vec<u8>>> {
        let (deadline, bytes) = (deadline(&request), request.into_inner());
        let ids =
            || decode::<pb::RetryDeadLettersRequest>(Shape::Ids, &bytes).map(|request| request.ids);
        // A message without fields is no bytes.
        let empty = |()| Vec::new();
        let reply = match name {
            "Write" => self.writes.batch(bytes, deadline).await?,
            "Get" => return get::get(&self.coalescer, &self.replies, bytes).await,
            "Flush" => self.coalescer.flush().await.map(empty)?,
            "GetStats" => from_stats(self.coalescer.stats()).encode_to_vec(),
            "GetTop" => from_top(&self.coalescer.top()).encode_to_vec(),
            "ListDeadLetters" => {
                self.list_dead_letters(Message::decode(bytes).map_err(Error::invalid)?)
            }
            "RetryDeadLetters" => self.coalescer.retry_dead_letters(&ids()?).await.map(empty)?,
            "DropDeadLetters" => self.coalescer.drop_dead_letters(&ids()?).await.map(empty)?,
            _ => return Err(Error::invalid("there is no such call")),
        };
        Ok(Response::new(reply))
    }

    fn list_dead_letters(
        &self,
        pb::ListDeadLettersRequest { after, limit }: pb::ListDeadLettersRequest,
    ) -> Vec<u8> {
        let limit = if limit == 0 { PAGE_LETTERS } else { PAGE_LETTERS.min(limit as usize) };
        let mut letters = Vec::new();
        let mut bytes = 0;
        for letter in self
            .coalescer
            .dead_letters_within(after, limit, PAGE_BYTES)
            .into_iter()
            .map(from_letter)
        {
            bytes += letter.encoded_len();
            if bytes > PAGE_BYTES && !letters.is_empty() {
                break;
            }
            letters.push(letter);
        }
        pb::ListDeadLettersResponse { letters }.encode_to_vec()
    }
}
