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

/// What comes before any damage counts too, because the real decoding gets as far.
fn read<T: Message + Default>(bytes: &[u8]) -> T {
    let mut message = T::default();
    let _ = message.merge(bytes);
    message
}

fn has_too_many(bytes: &[u8]) -> bool {
    let ops = || {
        Updates::decode(bytes)
            .map_or(usize::MAX, |all| all.updates.iter().map(|it| it.ops.len()).sum())
    };
    bytes.len() > SMALL && read::<Entries>(bytes).entries.len() > MAX_UPDATES
        || bytes.len() > 2 * MAX_OPS && ops() > MAX_OPS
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
            let limits = format!(
                "a request is well formed, with at most {MAX_UPDATES} updates and {MAX_OPS} operations"
            );
            return Err(Status::invalid_argument(limits));
        }
        In::decode(&bytes[..])
            .map(Some)
            .map_err(|error| Status::invalid_argument(error.to_string()))
    }
}

/// Sends requests that are encoded already.
#[cfg(feature = "client")]
pub struct Encoded;

#[cfg(feature = "client")]
impl Codec for Encoded {
    type Encode = Vec<u8>;
    type Decode = super::pb::WriteResponse;
    type Encoder = Self;
    type Decoder = tonic_prost::ProstDecoder<Self::Decode>;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self::Decoder {
        Self::Decoder::new(BufferSettings::default())
    }
}

#[cfg(feature = "client")]
impl tonic::codec::Encoder for Encoded {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(
        &mut self,
        request: Vec<u8>,
        buffer: &mut tonic::codec::EncodeBuf<'_>,
    ) -> Result<(), Status> {
        prost::bytes::BufMut::put_slice(buffer, &request);
        Ok(())
    }
}
