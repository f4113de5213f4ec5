//! The messages of a call, in and out.
//!
//! A request reserves its memory before it is read, and until then flow control keeps it with its
//! sender. tonic's framing would read first, and keep a buffer as large as a stream's largest message.

use std::{convert::Infallible, io::Read, sync::Arc};

use axum::{
    body::{Body, BodyDataStream},
    extract::Request,
    http::{HeaderMap, HeaderValue, header::CONTENT_TYPE},
    response::Response,
};
use coalescer_client::grpc::error::to_status;
use coalescer_engine::Reserved;
use coalescer_front::lack_of_room;
use coalescer_model::Error;
use futures::{Stream, StreamExt, stream};
use http_body_util::StreamBody;
use hyper::body::Frame;
use prost::bytes::Bytes;
use tokio::time::timeout;
use tonic::Status;

use crate::bounds::{ARRIVAL, Bounded};

/// Before each message: whether it is compressed, and its length.
const HEADER: usize = 5;
/// How many responses of a stream leave in one piece.
const JOINED: usize = 256;

pub struct Message {
    pub bytes: Bytes,
    pub room: Reserved,
}

pub struct Messages {
    bounded: Arc<Bounded>,
    data: BodyDataStream,
    /// Received, and not taken yet.
    rest: Bytes,
    is_gzip: bool,
    most: usize,
}

impl Messages {
    pub fn new(request: Request, bounded: Arc<Bounded>, most: usize) -> Result<Self, Status> {
        let is_gzip = match request.headers().get("grpc-encoding").map(HeaderValue::as_bytes) {
            None | Some(b"identity") => false,
            Some(b"gzip") => true,
            Some(_) => {
                let mut status = Status::unimplemented("only gzip is known as a compression");
                let known = tonic::metadata::MetadataValue::from_static("gzip,identity");
                status.metadata_mut().insert("grpc-accept-encoding", known);
                return Err(status);
            }
        };
        let data = request.into_body().into_data_stream();
        Ok(Self { bounded, data, rest: Bytes::new(), is_gzip, most })
    }

    /// Ends when more has come, or the caller has no more. It may be dropped and called again.
    pub async fn has_more(&mut self) -> Result<bool, Status> {
        while self.rest.is_empty() {
            let Some(data) = self.data.next().await else { return Ok(false) };
            let cut = |why| Error::unavailable(format_args!("the request is cut short: {why}"));
            self.rest =
                data.map_err(|why| to_status(lack_of_room(&why).unwrap_or_else(|| cut(why))))?;
        }
        Ok(true)
    }

    /// The next one, which must come.
    pub async fn next(&mut self) -> Result<Message, Status> {
        self.has_more().await?;
        let header = self.take(HEADER).await?;
        let len = header[1..].iter().fold(0, |len, &byte| len << 8 | usize::from(byte));
        self.check_len(len)?;
        let mut room = self.bounded.admit(len).await.map_err(to_status)?;
        let mut bytes = self.take(len).await?;
        match header[0] {
            0 => {}
            1 if self.is_gzip => bytes = Box::pin(self.inflate(bytes, &mut room)).await?,
            _ => return Err(Status::internal("a message is compressed in no way that was named")),
        }
        Ok(Message { bytes, room })
    }

    fn check_len(&self, len: usize) -> Result<(), Status> {
        let over = || format!("the request is over max_message, {} bytes", self.most);
        if len > self.most { Err(Status::out_of_range(over())) } else { Ok(()) }
    }

    async fn take(&mut self, len: usize) -> Result<Bytes, Status> {
        if len <= self.rest.len() {
            return Ok(self.rest.split_to(len));
        }
        let mut bytes = Vec::with_capacity(len);
        let fill = async {
            while bytes.len() < len {
                if !self.has_more().await? {
                    return Err(Status::internal("the request ends before its message does"));
                }
                bytes
                    .extend_from_slice(&self.rest.split_to(self.rest.len().min(len - bytes.len())));
            }
            Ok(())
        };
        let late = |_| Status::deadline_exceeded("the request took too long to arrive");
        timeout(ARRIVAL, fill).await.map_err(late)??;
        Ok(bytes.into())
    }

    async fn inflate(&mut self, bytes: Bytes, room: &mut Reserved) -> Result<Bytes, Status> {
        let inflated = || flate2::read::GzDecoder::new(&bytes[..]).take(self.most as u64 + 1);
        let broken = |why| Status::internal(format!("the request cannot be decompressed: {why}"));
        // Measured first, so that it holds nothing while it waits for room.
        let len = std::io::copy(&mut inflated(), &mut std::io::sink()).map_err(broken)? as usize;
        self.check_len(len)?;
        self.bounded.extend(room, len).await.map_err(to_status)?;
        let mut plain = Vec::with_capacity(len);
        inflated().read_to_end(&mut plain).map_err(broken)?;
        Ok(plain.into())
    }
}

pub fn header(len: usize) -> [u8; HEADER] {
    let [a, b, c, d] = (len as u32).to_be_bytes();
    [0, a, b, c, d]
}

pub fn framed(messages: &[Vec<u8>]) -> Bytes {
    let mut bytes = Vec::with_capacity(messages.iter().map(|it| HEADER + it.len()).sum());
    for message in messages {
        bytes.extend(header(message.len()));
        bytes.extend_from_slice(message);
    }
    bytes.into()
}

/// These bytes, which are whole messages together, up to the first error.
pub fn respond(pieces: impl Stream<Item = Result<Bytes, Status>> + Send + 'static) -> Response {
    let frames = stream::unfold(Some(Box::pin(pieces)), async |pieces| {
        let mut pieces = pieces?;
        let status = match pieces.next().await {
            Some(Ok(bytes)) => {
                return Some((Ok::<_, Infallible>(Frame::data(bytes)), Some(pieces)));
            }
            Some(Err(status)) => status,
            None => Status::ok(""),
        };
        let mut trailers = HeaderMap::new();
        // It fails only for a message that no header can hold, and has the code by then.
        let _ = status.add_header(&mut trailers);
        Some((Ok(Frame::trailers(trailers)), None))
    });
    let mut response = Response::new(Body::new(StreamBody::new(frames.fuse())));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    response
}

pub fn respond_once(message: Vec<u8>) -> Response {
    respond(stream::iter([Ok(framed(&[message]))]))
}

/// Those that are ready together leave together.
pub fn joined(
    messages: impl Stream<Item = Result<Vec<u8>, Status>>,
) -> impl Stream<Item = Result<Bytes, Status>> {
    messages.ready_chunks(JOINED).flat_map(|ready| {
        let mut end = None;
        let keep = |message: Result<_, _>| message.map_err(|status| end = Some(status)).ok();
        let messages = Vec::from_iter(ready.into_iter().map_while(keep));
        let bytes = (!messages.is_empty()).then(|| Ok(framed(&messages)));
        stream::iter(bytes.into_iter().chain(end.map(Err)))
    })
}
