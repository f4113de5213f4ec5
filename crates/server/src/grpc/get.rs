//! Reads, whose replies reserve their memory.

use std::sync::Arc;

use axum::response::Response;
use coalescer_client::grpc::{
    limits::{MAX_GETS, Shape, decode},
    pb,
    value::{from_record, to_id},
};
use coalescer_engine::{Read, Reserved};
use coalescer_front::{backend::Backend, connections::Prepaid};
use coalescer_model::{Error, RecordId, Result};
use futures::{StreamExt, stream};
use prost::{Message, bytes::Bytes};

use super::messages::{header, respond, respond_once};
use crate::bounds::{Bounded, SMALL_REPLY, leaving};

const READS_AT_ONCE: usize = 16;
const REPLY_BYTES: usize = 64 << 20;

pub async fn get(bounded: &Bounded, request: Bytes) -> Result<Response> {
    let pb::GetRequest { records, fields, fresh, held } = decode(Shape::Get, &request)?;
    drop(request);
    if records.len() > MAX_GETS {
        return Err(Error::invalid(format_args!("a call reads at most {MAX_GETS} records")));
    }
    let ids = records.into_iter().map(to_id).collect::<Result<Vec<_>>>()?;
    let how = Read {
        is_fresh: fresh,
        is_held: held,
        fields: (!fields.is_empty()).then(|| fields.into_iter().map(Into::into).collect()),
    };
    let mut wanted = 0;
    loop {
        let mut reserved = bounded.reply_room(wanted).await?;
        match read(&bounded.backend, &ids, &how, &mut reserved).await? {
            // It waits with nothing in its hands, and reads again.
            Attempt::NeedsRoom(bytes) => wanted = bounded.next_try(bytes, wanted),
            Attempt::Reply(records, bytes) if bytes <= SMALL_REPLY => {
                return Ok(respond_once(records.concat()));
            }
            Attempt::Reply(records, bytes) => {
                // Record by record, since joining would copy it.
                let reserved = Arc::new(reserved);
                let pieces = [header(bytes).into()].into_iter().chain(records);
                let pieces = pieces.map(move |bytes| Ok(leaving(bytes, reserved.clone())));
                let mut response = respond(stream::iter(pieces));
                response.extensions_mut().insert(Prepaid);
                return Ok(response);
            }
        }
    }
}

enum Attempt {
    Reply(Vec<Vec<u8>>, usize),
    /// At least, and likely.
    NeedsRoom((usize, usize)),
}

async fn read(
    backend: &Backend,
    ids: &[RecordId],
    how: &Read,
    reserved: &mut Reserved,
) -> Result<Attempt> {
    let encoded = |place: usize| async move {
        let records = vec![from_record(backend.get(&ids[place], how).await?)];
        Ok::<_, Error>((place, pb::GetResponse { records }.encode_to_vec()))
    };
    let mut replies = vec![Vec::new(); ids.len()];
    let mut bytes = 0;
    let mut count = 0;
    while count < ids.len() {
        // The first record goes alone, and the others side by side only while they are small.
        let at_once = if count == 0 || bytes / count > SMALL_REPLY { 1 } else { READS_AT_ONCE };
        let end = ids.len().min(count + at_once * at_once);
        let mut reads = stream::iter(count..end).map(encoded).buffer_unordered(at_once);
        while let Some((place, reply)) = reads.next().await.transpose()? {
            if bytes > REPLY_BYTES {
                return Err(Error::invalid(
                    "these records take over 64 MiB; ask for fewer at once",
                ));
            }
            bytes += reply.len();
            count += 1;
            replies[place] = reply;
            if bytes > SMALL_REPLY && !reserved.try_resize(reserved.bytes().max(bytes as u64)) {
                return Ok(Attempt::NeedsRoom((bytes, bytes.div_ceil(count) * ids.len())));
            }
        }
    }
    Ok(Attempt::Reply(replies, bytes))
}
