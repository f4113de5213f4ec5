//! Reads sizes such as `256MiB`.

use serde::Deserialize;

pub fn bytes<'a, D: serde::Deserializer<'a>>(input: D) -> Result<u64, D::Error> {
    bytesize::ByteSize::deserialize(input).map(|size| size.as_u64())
}

pub fn optional_bytes<'a, D: serde::Deserializer<'a>>(input: D) -> Result<Option<u64>, D::Error> {
    bytes(input).map(Some)
}
