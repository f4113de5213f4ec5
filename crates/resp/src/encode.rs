//! The bytes of the protocol.

use std::fmt::Write;

use bytes::BytesMut;
use redis_protocol::{
    resp2::{encode::extend_encode_borrowed as encode_2, types::BorrowedFrame as Frame2},
    resp3::{encode::complete::extend_encode_borrowed as encode_3, types::BorrowedFrame as Frame3},
};

// The crate makes room by an estimate that can be too large, and fails only for lack of room.
#[inline]
pub fn add_2(frame: &Frame2<'_>, out: &mut BytesMut) {
    encode_2(out, frame, false).into_iter().for_each(|end| out.truncate(end));
}

pub fn add_3(frame: &Frame3<'_>, out: &mut BytesMut) {
    encode_3(out, frame, false).into_iter().for_each(|end| out.truncate(end));
}

pub fn add_bulk(bytes: &[u8], out: &mut BytesMut) {
    add_2(&Frame2::BulkString(bytes), out);
}

/// The crate's own maps and sets would lose their order.
pub fn add_head(mark: u8, count: usize, out: &mut BytesMut) {
    let _ = write!(out, "{}{count}\r\n", char::from(mark));
}
