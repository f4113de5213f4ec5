//! Has a large request reserve its memory before it is read. Until then, flow control keeps it
//! with its sender.

use axum::body::{Body, BodyDataStream};
use coalescer_engine::{Reserved, Room};
use futures::{StreamExt, stream};
use prost::bytes::Bytes;
use tokio::time::{Instant, timeout_at};
use tonic::Status;

use crate::bounds::{ARRIVAL, SMALL_REQUEST};

/// Before each message: whether it is compressed, and its length.
const HEADER: usize = 5;

struct Incoming {
    data: BodyDataStream,
    room: Room,
    max_message: usize,
    /// Read, and not passed on yet.
    rest: Bytes,
    header: Vec<u8>,
    /// What is still to come of the current message.
    left: usize,
    needs_room: bool,
    reserved: Option<(Reserved, Instant)>,
}

pub fn reserving(body: Body, room: Room, max_message: usize) -> Body {
    let data = body.into_data_stream();
    let incoming = Incoming {
        data,
        room,
        max_message,
        rest: Bytes::new(),
        header: Vec::new(),
        left: 0,
        needs_room: false,
        reserved: None,
    };
    Body::from_stream(
        stream::unfold(incoming, |mut incoming| async { Some((incoming.next().await?, incoming)) })
            .fuse(),
    )
}

impl Incoming {
    async fn next(&mut self) -> Option<Result<Bytes, axum::BoxError>> {
        // More is asked for only once the last message has been taken.
        if self.left == 0 {
            self.reserved = None;
        }
        if std::mem::take(&mut self.needs_room) {
            self.reserved = self
                .room
                .take(self.left)
                .await
                .map(|reserved| (reserved, Instant::now() + ARRIVAL));
        }
        if self.rest.is_empty() {
            let read = match &self.reserved {
                Some((_, deadline)) => timeout_at(*deadline, self.data.next()).await,
                None => Ok(self.data.next().await),
            };
            self.rest = match read {
                Ok(data) => match data? {
                    Ok(data) => data,
                    Err(error) => return Some(Err(error.into_inner())),
                },
                Err(_) => {
                    return Some(Err(Status::deadline_exceeded(
                        "the request took too long to arrive",
                    )
                    .into()));
                }
            };
        }
        let len = self.scan();
        Some(Ok(self.rest.split_to(len)))
    }

    /// How much of the rest can be passed on: up to the start or the end of a large message.
    fn scan(&mut self) -> usize {
        let mut len = 0;
        while len < self.rest.len() {
            let part = self.left.min(self.rest.len() - len);
            self.left -= part;
            len += part;
            if self.reserved.is_some() || len == self.rest.len() {
                break;
            }
            let part = (HEADER - self.header.len()).min(self.rest.len() - len);
            self.header.extend(&self.rest[len..len + part]);
            len += part;
            if let [_, a, b, c, d] = self.header[..] {
                self.header.clear();
                self.left = u32::from_be_bytes([a, b, c, d]) as usize;
                self.needs_room = self.left > SMALL_REQUEST && self.left <= self.max_message;
                if self.needs_room {
                    break;
                }
            }
        }
        len
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(len: usize) -> Vec<u8> {
        [&[0][..], &(len as u32).to_be_bytes(), &vec![7; len]].concat()
    }

    #[test(start_paused = true)]
    async fn a_large_message_waits_for_room_however_it_is_cut_and_small_ones_before_it_do_not() {
        let bytes = [message(3), message(0), message(SMALL_REQUEST + 1), message(9)].concat();
        for size in [1, 4, 7, 5000, bytes.len()] {
            let room = Room::new(SMALL_REQUEST);
            let chunks =
                Vec::from_iter(bytes.chunks(size).map(|chunk| Ok::<_, Status>(chunk.to_vec())));
            let mut body =
                reserving(Body::from_stream(stream::iter(chunks)), room.clone(), 2 * SMALL_REQUEST)
                    .into_data_stream();
            let mut passed = Vec::new();
            let mut read = async || {
                while let Ok(Some(chunk)) = tokio::time::timeout(ARRIVAL / 2, body.next()).await {
                    passed.extend(chunk.unwrap());
                }
                passed.clone()
            };
            let taken = room.try_take(1);
            assert_eq!(read().await.len(), 3 + 3 * HEADER);
            drop(taken);
            assert!(read().await == bytes && room.try_take(SMALL_REQUEST).is_some());
        }
    }
}
