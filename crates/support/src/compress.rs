//! Long text and bytes as Zstandard frames.
//!
//! A skippable frame after the data says that the coalescer compressed it, and which of the two
//! it was. Zstandard's own tools pass over that frame.

use coalescer_model::{Change, Error, Patch, Record, Result, Value};

/// Whether this build has Zstandard.
pub const IS_BUILT: bool = cfg!(feature = "compression");

const TEXT: &[u8] = b"\x50\x2a\x4d\x18\x0c\0\0\0coalescer1:t";
const BYTES: &[u8] = b"\x50\x2a\x4d\x18\x0c\0\0\0coalescer1:b";
/// What a Zstandard frame starts with.
const MAGIC: &[u8] = b"\x28\xb5\x2f\xfd";

fn looks_packed(bytes: &[u8]) -> bool {
    bytes.starts_with(MAGIC) && (bytes.ends_with(TEXT) || bytes.ends_with(BYTES))
}

#[cfg(feature = "compression")]
mod codec {
    use std::io::{Read, Result};

    /// Past this level, JSON gains little and takes several times as long.
    const LEVEL: i32 = 9;

    pub fn compress(bytes: &[u8]) -> Result<Vec<u8>> {
        zstd::bulk::compress(bytes, LEVEL)
    }

    pub fn decompress(frames: &[u8]) -> Result<Vec<u8>> {
        let (mut bytes, limit) = (Vec::new(), coalescer_model::Update::MAX_BYTES);
        zstd::Decoder::with_buffer(frames)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
        if bytes.len() > limit {
            Err(std::io::Error::other("it is over 16 MiB"))
        } else {
            Ok(bytes)
        }
    }
}

#[cfg(not(feature = "compression"))]
mod codec {
    pub use self::compress as decompress;

    pub fn compress(_: &[u8]) -> std::io::Result<Vec<u8>> {
        Err(std::io::Error::other("this build lacks the compression feature"))
    }
}

pub fn pack(patch: &mut Patch, above: u64) -> Result<()> {
    let mut outcome = Ok(());
    patch.fields.each_mut(|_, change| {
        each_value(change, &mut |value| {
            outcome = outcome.clone().and_then(|()| pack_value(value, above))
        });
    });
    outcome
}

fn each_value(change: &mut Change, visit: &mut dyn FnMut(&mut Value)) {
    match change {
        Change::Put(value) | Change::Default(value) => visit(value),
        Change::Append(append) => append.items.iter_mut().for_each(visit),
        Change::Map(entries) => entries.each_mut(|_, change| each_value(change, visit)),
        Change::Steps(steps) => steps.iter_mut().for_each(|step| each_value(step, visit)),
        _ => {}
    }
}

fn pack_value(value: &mut Value, above: u64) -> Result<()> {
    let (bytes, mark) = match value {
        Value::List(items) => return items.iter_mut().try_for_each(|item| pack_value(item, above)),
        Value::Map(map) => return map.values_mut().try_for_each(|entry| pack_value(entry, above)),
        Value::Text(text) => (text.as_bytes(), TEXT),
        Value::Bytes(bytes) => (&bytes[..], BYTES),
        _ => return Ok(()),
    };
    // Bytes that only look packed are packed too, or reading would take them apart.
    let looks_packed = looks_packed(bytes);
    if bytes.len() as u64 > above || looks_packed {
        let packed = [&codec::compress(bytes).map_err(Error::unavailable)?, mark].concat();
        if packed.len() < bytes.len() || looks_packed {
            *value = Value::Bytes(packed);
        }
    }
    Ok(())
}

fn unpack_value(value: &mut Value) -> Result<()> {
    let damaged = |cause: &dyn std::fmt::Display| {
        Error::invalid(format_args!("a compressed value cannot be restored: {cause}"))
    };
    match value {
        Value::List(items) => items.iter_mut().try_for_each(unpack_value)?,
        Value::Map(map) => map.values_mut().try_for_each(unpack_value)?,
        Value::Bytes(frames) if looks_packed(frames) => {
            let bytes = codec::decompress(frames).map_err(|error| damaged(&error))?;
            *value = if frames.ends_with(TEXT) {
                Value::Text(String::from_utf8(bytes).map_err(|error| damaged(&error))?)
            } else {
                Value::Bytes(bytes)
            };
        }
        _ => {}
    }
    Ok(())
}

/// Restores the compressed values, whichever instance has made them.
pub fn unpack(record: &mut Record) -> Result<()> {
    record.fields.values_mut().try_for_each(unpack_value)
}
