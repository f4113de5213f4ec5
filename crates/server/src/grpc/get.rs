//! Reads, whose replies reserve their memory.

use std::sync::Arc;

use axum::body::Body;
use coalescer_client::grpc::{
    limits::{MAX_GETS, Shape, decode},
    pb,
    value::{from_record, to_id},
};
use coalescer_engine::{Read, Reserved, Room};
use coalescer_front::backend::Backend;
use coalescer_model::{Error, RecordId, Result};
use futures::{StreamExt, stream};
use http_body_util::{BodyStream, StreamBody};
use hyper::body::Frame;
use prost::{Message, bytes::Bytes};

use crate::bounds::{SMALL_REPLY, leaving};

const READS_AT_ONCE: usize = 16;
const REPLY_BYTES: usize = 64 << 20;
/// A record is held twice while it is encoded.
const COPIES: usize = 2;

/// A large reply, record by record. It leaves as it is, since joining would copy it twice.
#[derive(Clone)]
struct Pieces(Vec<Bytes>);

pub async fn get(
    backend: &Backend,
    room: &Room,
    request: Bytes,
) -> Result<tonic::Response<Vec<u8>>> {
    let pb::GetRequest { records, fields, fresh } = decode(Shape::Get, &request)?;
    drop(request);
    if records.len() > MAX_GETS {
        return Err(Error::invalid(format_args!("a call reads at most {MAX_GETS} records")));
    }
    let ids = records.into_iter().map(to_id).collect::<Result<Vec<_>>>()?;
    let how = Read {
        is_fresh: fresh,
        fields: (!fields.is_empty()).then(|| fields.into_iter().map(Into::into).collect()),
    };
    let mut wanted = 0;
    loop {
        let mut reserved = room.take(wanted).await.ok_or_else(Error::closed)?;
        match read(backend, &ids, &how, &mut reserved).await? {
            // It waits with nothing in its hands, and reads again.
            Attempt::NeedsRoom(bytes) => wanted = bytes.max(2 * wanted),
            Attempt::Reply(records, bytes) if bytes <= SMALL_REPLY => {
                return Ok(tonic::Response::new(records.concat()));
            }
            Attempt::Reply(records, bytes) => {
                let header = [&[0][..], &(bytes as u32).to_be_bytes()].concat();
                let reserved = Arc::new(reserved);
                let piece = |bytes| leaving(bytes, reserved.clone());
                let pieces = [header].into_iter().chain(records).map(piece).collect();
                let mut response = tonic::Response::new(Vec::new());
                response.extensions_mut().insert(Pieces(pieces));
                return Ok(response);
            }
        }
    }
}

enum Attempt {
    Reply(Vec<Vec<u8>>, usize),
    NeedsRoom(usize),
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
            if bytes > SMALL_REPLY && !reserved.try_grow_to(COPIES * bytes) {
                return Ok(Attempt::NeedsRoom(COPIES * bytes.div_ceil(count) * ids.len()));
            }
        }
    }
    Ok(Attempt::Reply(replies, bytes))
}

/// Puts a large reply in the place of the empty message that stands for it.
pub fn send_pieces(mut response: axum::response::Response) -> axum::response::Response {
    let Some(Pieces(pieces)) = response.extensions_mut().remove() else { return response };
    response.map(|body| {
        let pieces = stream::iter(pieces).map(|piece| Ok(Frame::data(piece)));
        Body::new(StreamBody::new(pieces.chain(BodyStream::new(body).skip(1))))
    })
}
