//! Reads, whose replies reserve their memory.

use axum::response::Response;
use coalescer_client::grpc::{
    limits::{Shape, check_gets, decode},
    pb,
    value::{from_record, to_id},
};
use coalescer_engine::Read;
use coalescer_front::{Prepaid, reply_room::SMALL_REPLY};
use coalescer_model::{Error, RecordId, Result};
use futures::stream;
use prost::{Message, bytes::Bytes};

use super::messages::{header, respond, respond_once};
use crate::bounds::Bounded;

const REPLY_BYTES: usize = 64 << 20;

fn to_ids(records: Vec<pb::RecordId>) -> Result<Vec<RecordId>> {
    check_gets(records.len())?;
    records.into_iter().map(to_id).collect()
}

pub async fn count_distinct(bounded: &Bounded, request: Bytes) -> Result<Vec<u8>> {
    let pb::CountDistinctRequest { records, field } = decode(Shape::Get, &request)?;
    let (ids, room) = (to_ids(records)?, &bounded.reply_room());
    let read = |ids, how| async move {
        room.clear();
        bounded.backend.get_each((ids, &how), room, |record| Ok((record, 0))).await
    };
    loop {
        match coalescer_engine::count_distinct(&ids, &field, read).await {
            Err(_) if bounded.renew(room).await? => {}
            count => return Ok(pb::CountDistinctResponse { count: count? }.encode_to_vec()),
        }
    }
}

pub async fn get(bounded: &Bounded, request: Bytes) -> Result<Response> {
    let pb::GetRequest { records, fields, fresh, held, sketches } = decode(Shape::Get, &request)?;
    drop(request);
    let ids = to_ids(records)?;
    let how = Read {
        is_fresh: fresh,
        is_held: held,
        keeps_sketches: sketches,
        fields: (!fields.is_empty()).then(|| fields.into_iter().map(Into::into).collect()),
    };
    let room = bounded.reply_room();
    let (records, bytes) = loop {
        let mut bytes = 0;
        let encode = |record| {
            if bytes > REPLY_BYTES {
                return Err(Error::invalid(
                    "these records take over 64 MiB; ask for fewer at once",
                ));
            }
            let reply = pb::GetResponse { records: vec![from_record(record)] }.encode_to_vec();
            let len = reply.len();
            bytes += len;
            Ok((reply, len))
        };
        match bounded.backend.get_each((&ids, &how), &room, encode).await {
            Err(_) if bounded.renew(&room).await? => {}
            records => break (records?, bytes),
        }
    };
    if bytes <= SMALL_REPLY {
        return Ok(respond_once(records.concat()));
    }
    // Record by record, since joining would copy it.
    let pieces = [header(bytes).into()].into_iter().chain(records);
    let mut response = respond(stream::iter(pieces.map(|it| Ok(it.into()))));
    response.extensions_mut().insert(Prepaid(room.keep()));
    Ok(response)
}
