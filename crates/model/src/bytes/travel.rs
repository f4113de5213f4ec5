//! The forms of what only travels between instances. Two releases may run side by side, so here
//! too a tag keeps its meaning for good.

use std::time::Duration;

use super::Stored;
use crate::{Error, ErrorKind, Lifetime, Record, Result, Update, forms, layouts};

const KINDS: [ErrorKind; 12] = {
    use ErrorKind::*;
    [
        InDoubt,
        Invalid,
        RecordFull,
        BufferFull,
        Unavailable,
        Rejected,
        TimedOut,
        Closed,
        Config,
        Denied,
        Locked,
        Corrupt,
    ]
};

layouts! {
    struct Update { record, id, fingerprint, patch, lifetime, mistake, is_returning, is_posed, is_local, parts }
    enum Lifetime { 0 => Never, 1 => For(it), 2 => ForIfNone(it), 3 => Until(it), }
    struct Record { fields, deadline }
}

forms! {
    [] Duration: |time, out| u64::try_from(time.as_micros()).unwrap_or(u64::MAX).put(out),
        |input| u64::take(input).map(Duration::from_micros);
    [T: Stored] Result<T>: |result, out| match result {
        Ok(it) => {
            out.push(0);
            it.put(out)
        }
        Err(error) => {
            out.push(1 + KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0) as u8);
            (error.to_string(), error.update().map(|place| place as u64)).put(out)
        }
    }, |input| {
        let Some(kind) = u8::take(input)?.checked_sub(1) else { return T::take(input).map(Ok) };
        let (message, place): (String, Option<u64>) = Stored::take(input)?;
        let error = Error::new(*KINDS.get(usize::from(kind)).unwrap_or(&KINDS[0]), message);
        Ok(Err(error.about_update(place.map(|place| place as usize))))
    };
}
