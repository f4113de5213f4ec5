//! Protobuf's fields, read and written without building a message.

pub enum Field<'a> {
    Number(u64),
    /// A string, bytes or a message.
    Bytes(&'a [u8]),
    Fixed,
}

#[inline(always)]
fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let (mut number, mut shift) = (0, 0);
    loop {
        let byte = *bytes.split_off_first()?;
        (shift < 63 || byte < 2).then_some(())?;
        number |= u64::from(byte & 127) << shift;
        if byte < 128 {
            return Some(number);
        }
        shift += 7;
    }
}

#[inline(always)]
fn put_varint(mut number: u64, out: &mut Vec<u8>) {
    while number > 127 {
        out.push(number as u8 | 128);
        number >>= 7;
    }
    out.push(number as u8);
}

/// Takes the first field, with its tag. `None` is for one that is malformed, or a group.
#[inline(always)]
pub fn take<'a>(bytes: &mut &'a [u8]) -> Option<(u64, Field<'a>)> {
    // Most have a low tag and few bytes.
    if let [key @ ..128, len @ ..128, rest @ ..] = *bytes
        && key & 7 == 2
    {
        let content;
        (content, *bytes) = rest.split_at_checked(usize::from(*len))?;
        return Some((u64::from(key >> 3), Field::Bytes(content)));
    }
    let key = varint(bytes)?;
    if key & 7 == 0 {
        return Some((key >> 3, Field::Number(varint(bytes)?)));
    }
    let field = match key & 7 {
        1 => bytes.split_off(..8).map(|_| Field::Fixed)?,
        2 => {
            let len = varint(bytes)?.try_into().ok()?;
            Field::Bytes(bytes.split_off(..len)?)
        }
        5 => bytes.split_off(..4).map(|_| Field::Fixed)?,
        _ => return None,
    };
    Some((key >> 3, field))
}

/// The message's one field, if it has no other.
#[inline(always)]
pub fn only(mut bytes: &[u8]) -> Option<(u64, Field<'_>)> {
    take(&mut bytes).filter(|_| bytes.is_empty())
}

/// Tags are below 16.
#[inline(always)]
pub fn put_number(tag: u8, number: u64, out: &mut Vec<u8>) {
    out.push(tag << 3);
    put_varint(number, out);
}

/// Writes a field of what `content` adds.
#[inline(always)]
pub fn put_nested<T>(tag: u8, out: &mut Vec<u8>, content: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    out.extend([tag << 3 | 2, 0]);
    let start = out.len();
    let outcome = content(out);
    match out.len() - start {
        len @ ..128 => out[start - 1] = len as u8,
        len => {
            let mut long = Vec::new();
            put_varint(len as u64, &mut long);
            out.splice(start - 1..start, long);
        }
    }
    outcome
}

#[inline(always)]
pub fn put_bytes(tag: u8, bytes: &[u8], out: &mut Vec<u8>) {
    out.push(tag << 3 | 2);
    put_varint(bytes.len() as u64, out);
    out.extend_from_slice(bytes);
}

#[inline(always)]
pub fn zigzag(number: i64) -> u64 {
    (number << 1 ^ number >> 63) as u64
}

#[inline(always)]
pub fn unzigzag(number: u64) -> i64 {
    (number >> 1) as i64 ^ -((number & 1) as i64)
}
