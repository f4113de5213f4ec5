//! Protobuf, with a count before the decoding.
//!
//! An empty entry of a list takes two bytes on the wire and a hundred in memory, so a limit on a
//! message's bytes alone bounds too little.

use std::marker::PhantomData;

use prost::{Message, bytes::Buf};
use tonic::{
    Status,
    codec::{BufferSettings, Codec, DecodeBuf, Decoder},
};
use tonic_prost::{ProstCodec, ProstEncoder};

use super::MAX_UPDATES;

const MAX_OPS: usize = 1_000_000;
/// A message below this size cannot hold too many of anything.
const SMALL: usize = 2 * MAX_UPDATES;

#[derive(Message)]
struct Skipped {}

/// Any message's main list, which the contract keeps in field 1.
#[derive(Message)]
struct Entries {
    #[prost(message, repeated, tag = "1")]
    entries: Vec<Skipped>,
}

#[derive(Message)]
struct Updates {
    #[prost(message, repeated, tag = "1")]
    updates: Vec<Ops>,
}

#[derive(Message)]
struct Ops {
    #[prost(message, repeated, tag = "15")]
    ops: Vec<Skipped>,
}

fn has_too_many(bytes: &[u8]) -> bool {
    let ops = |all: Updates| all.updates.iter().map(|update| update.ops.len()).sum::<usize>();
    bytes.len() > SMALL && Entries::decode(bytes).is_ok_and(|all| all.entries.len() > MAX_UPDATES)
        || bytes.len() > 2 * MAX_OPS && Updates::decode(bytes).map_or(0, ops) > MAX_OPS
}

pub struct Counting<Out, In>(PhantomData<(Out, In)>);

impl<Out, In> Default for Counting<Out, In> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<Out: Message + 'static, In: Message + Default + 'static> Codec for Counting<Out, In> {
    type Encode = Out;
    type Decode = In;
    type Encoder = ProstEncoder<Out>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        ProstCodec::<Out, In>::raw_encoder(BufferSettings::default())
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<Out, In: Message + Default> Decoder for Counting<Out, In> {
    type Item = In;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<In>, Status> {
        let bytes = buffer.copy_to_bytes(buffer.remaining());
        if has_too_many(&bytes) {
            let limits =
                format!("a request holds at most {MAX_UPDATES} updates and {MAX_OPS} operations");
            return Err(Status::invalid_argument(limits));
        }
        In::decode(&bytes[..])
            .map(Some)
            .map_err(|error| Status::invalid_argument(error.to_string()))
    }
}
