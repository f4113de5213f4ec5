//! The calls of the contract.

mod get;
mod messages;
mod peer;
mod turns;
mod unread;
mod write;

use std::{sync::Arc, time::Duration};

use axum::{Router, extract::Request, response::Response, routing::post};
use coalescer_client::grpc::{
    DESCRIPTORS, SERVICE_NAME,
    error::to_status,
    history::{from_page, to_query},
    limits::{self, Shape, decode},
    pb,
    report::{from_letter, from_stats, from_top, to_mend},
    status::{from_finding, from_instance},
};
use coalescer_engine::{Request as Call, ask};
use coalescer_front::{
    Stopping,
    access::{Caller, Pass},
};
use coalescer_model::{DeadLetter, Error, RecordId, Result, Text};
use futures::TryFutureExt;
use prost::Message as _;
use tonic::{Status, codec::CompressionEncoding::Gzip, service::Routes};
use tonic_health::server::HealthReporter;

use self::{
    messages::{Message, Messages, respond, respond_once},
    write::Writes,
};
use crate::{
    bounds::{Bounded, PAGE_BYTES, PAGE_LETTERS},
    status::Lookout,
};

struct Api {
    bounded: Arc<Bounded>,
    writes: Arc<Writes>,
    lookout: Arc<Lookout>,
}

pub fn routes(
    bounded: &Arc<Bounded>,
    lookout: &Arc<Lookout>,
    stopping: &Stopping,
) -> Result<(HealthReporter, Router)> {
    let writes = Writes::new(bounded, stopping);
    let api = Arc::new(Api {
        bounded: bounded.clone(),
        writes: Arc::new(writes),
        lookout: lookout.clone(),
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
        "CountDistinct",
        "Flush",
        "GetPosition",
        "ClaimInput",
        "GetOwners",
        "GetStats",
        "GetTop",
        "GetStatus",
        "Check",
        "ListDeadLetters",
        "RetryDeadLetters",
        "MendDeadLetters",
        "DropDeadLetters",
        "ListHistory",
        "Pause",
        "Resume",
    ];
    let add = |routes: Router, name| {
        let api = api.clone();
        routes.route(
            &format!("/{SERVICE_NAME}/{name}"),
            post(move |request| api.serve(name, request).unwrap_or_else(Status::into_http)),
        )
    };
    let routes = calls.into_iter().fold(routes.into_axum_router(), add);
    let routes = peer::add(routes, bounded);
    Ok((health, routes))
}

/// The `grpc-timeout` header: up to eight digits and a unit.
fn deadline(request: &Request) -> Option<Duration> {
    let text = request.headers().get("grpc-timeout")?.to_str().ok()?;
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

fn table_name(table: Option<String>) -> Result<Option<Text>> {
    let valid = |id: RecordId| id.validate().map(|()| id.table);
    table.map(|table| valid(RecordId::new(table, 0))).transpose()
}

impl Api {
    async fn serve(
        self: Arc<Self>,
        name: &'static str,
        request: Request,
    ) -> Result<Response, Status> {
        let caller: Caller = request.extensions().get().cloned().unwrap_or_default();
        let pass = request.extensions().get::<Pass>().cloned();
        let traffic = request.extensions().get().cloned();
        let (deadline, most) = (deadline(&request), self.bounded.settings.max_message as usize);
        let mut requests = Messages::new(request, self.bounded.clone(), most)?;
        if name == "WriteStream" {
            let traffic = traffic.ok_or_else(|| Status::internal("it came by no connection"))?;
            let responses = self.writes.clone().stream(requests, (caller, pass), traffic, deadline);
            return responses.map(respond).map_err(to_status);
        }
        let request = requests.next().await?;
        // A body that is dropped before its end would reset the call.
        if requests.has_more().await? {
            return Err(Status::internal("this call takes one message"));
        }
        drop(requests);
        self.call(name, &caller, request, deadline).await.map_err(to_status)
    }

    async fn call(
        &self,
        name: &str,
        caller: &Caller,
        request: Message,
        deadline: Option<Duration>,
    ) -> Result<Response> {
        if name == "Write" {
            return self.writes.batch(request, caller, deadline).await.map(respond_once);
        }
        let Message { bytes, mut room } = request;
        let names_records = matches!(name, "Get" | "CountDistinct");
        let values = limits::count(if names_records { Shape::Get } else { Shape::Ids }, &bytes)?;
        self.bounded.add_values(&mut room, bytes.len(), values).await?;
        let ids =
            || decode::<pb::RetryDeadLettersRequest>(Shape::Ids, &bytes).map(|request| request.ids);
        let backend = &self.bounded.backend;
        // A message without fields is no bytes.
        let empty = |()| Vec::new();
        let reply = match name {
            "Get" => return get::get(&self.bounded, bytes).await,
            "CountDistinct" => get::count_distinct(&self.bounded, bytes).await?,
            "Flush" => ask(backend, Call::Flush).await.map(empty)?,
            "Pause" => {
                let pb::PauseRequest { table } =
                    prost::Message::decode(bytes).map_err(Error::invalid)?;
                ask(backend, Call::Pause(table_name(table)?)).await.map(empty)?
            }
            "Resume" => {
                let pb::ResumeRequest { table } =
                    prost::Message::decode(bytes).map_err(Error::invalid)?;
                ask(backend, Call::Resume(table_name(table)?)).await.map(empty)?
            }
            "GetPosition" => {
                let request = pb::GetPositionRequest::decode(bytes).map_err(Error::invalid)?;
                let found = backend.position(&request.producer.into()).await?;
                let (floor, position) = found.unwrap_or_default();
                pb::GetPositionResponse { floor, position: position.to_string() }.encode_to_vec()
            }
            "ClaimInput" => {
                let pb::ClaimInputRequest { input, reader } =
                    prost::Message::decode(bytes).map_err(Error::invalid)?;
                let reader =
                    coalescer_ingest::claim::claim_input(backend.host(), &input, &reader).await?;
                pb::ClaimInputResponse { reader }.encode_to_vec()
            }
            "GetOwners" => {
                let has_typed_keys = backend.intake().has_typed_keys();
                let (owners, instances) =
                    (backend.owners(), backend.host().config.service.instances.clone());
                pb::GetOwnersResponse { owners, has_typed_keys, instances }.encode_to_vec()
            }
            "GetStats" => from_stats(ask(backend, Call::Stats).await?).encode_to_vec(),
            "GetTop" => from_top(&ask(backend, Call::Top).await?).encode_to_vec(),
            "GetStatus" => {
                let request = pb::GetStatusRequest::decode(bytes).map_err(Error::invalid)?;
                let all = match request.whole_cluster && self.lookout.backend.alone().is_none() {
                    true => self.lookout.all().await,
                    false => vec![self.lookout.own()],
                };
                let instances = all.into_iter().map(from_instance).collect();
                pb::GetStatusResponse { instances }.encode_to_vec()
            }
            "Check" => {
                let findings = self.lookout.check().await.into_iter().map(from_finding).collect();
                pb::CheckResponse { findings }.encode_to_vec()
            }
            "ListDeadLetters" => {
                self.list_dead_letters(prost::Message::decode(bytes).map_err(Error::invalid)?)
                    .await?
            }
            "RetryDeadLetters" => ask(backend, Call::RetryLetters(ids()?)).await.map(empty)?,
            "MendDeadLetters" => {
                let (ids, mend) = to_mend(decode(Shape::Ids, &bytes)?)?;
                ask(backend, Call::MendLetters(ids, mend)).await.map(empty)?
            }
            "DropDeadLetters" => ask(backend, Call::DropLetters(ids()?)).await.map(empty)?,
            "ListHistory" => {
                let query = to_query(prost::Message::decode(bytes).map_err(Error::invalid)?)?;
                from_page(ask(backend, Call::History(query)).await?).encode_to_vec()
            }
            _ => return Err(Error::invalid("there is no such call")),
        };
        Ok(respond_once(reply))
    }

    async fn list_dead_letters(
        &self,
        pb::ListDeadLettersRequest { after, limit }: pb::ListDeadLettersRequest,
    ) -> Result<Vec<u8>> {
        let limit = if limit == 0 { PAGE_LETTERS } else { PAGE_LETTERS.min(limit) };
        let page: Vec<DeadLetter> =
            ask(&self.bounded.backend, Call::Letters { after, limit }).await?;
        let mut letters = Vec::new();
        let mut bytes = 0;
        for letter in page.into_iter().map(from_letter) {
            bytes += letter.encoded_len();
            if bytes > PAGE_BYTES && !letters.is_empty() {
                break;
            }
            letters.push(letter);
        }
        Ok(pb::ListDeadLettersResponse { letters }.encode_to_vec())
    }
}
