//! Write responses, from bytes and to bytes. Most results are empty, and those are only counted.

use std::collections::VecDeque;

use coalescer_engine::Receipt;
use coalescer_model::{Error, ErrorKind, Result};
use prost::Message;

use super::{
    pb,
    update::{from_result, to_result},
    wire::{self, Field},
};

/// A result that is no plain success, and its update's place.
pub type Noted = (usize, Result<Receipt>);

pub fn write_response(request_id: u64, results: &[Result<Receipt>]) -> Vec<u8> {
    let mut out = Vec::with_capacity(2 * results.len() + 12);
    for result in results {
        match result {
            Ok(Receipt { duplicate: false, reply: None, .. }) => wire::put_bytes(1, &[], &mut out),
            _ => _ = wire::put_nested(1, &mut out, |out| from_result(result).encode(out)),
        }
    }
    wire::put_number(2, request_id, &mut out);
    out
}

#[derive(Default)]
pub struct Response {
    pub request_id: u64,
    noted: VecDeque<Noted>,
    /// Of its results.
    count: usize,
    taken: usize,
}

impl Response {
    /// `None` if it is malformed.
    pub fn read(mut bytes: &[u8]) -> Option<Self> {
        let mut this = Self::default();
        while !bytes.is_empty() {
            match wire::take(&mut bytes)? {
                (1, Field::Bytes([])) => this.count += 1,
                (1, Field::Bytes(result)) => {
                    this.noted.push_back((this.count, to_result(pb::Result::decode(result).ok()?)));
                    this.count += 1;
                }
                (2, Field::Number(id)) => this.request_id = id,
                _ => {}
            }
        }
        Some(this)
    }

    /// What is noted for the next so many updates, by their places among those.
    pub fn take(&mut self, count: usize) -> Vec<Noted> {
        let (start, end) = (self.taken, self.taken + count);
        self.taken = end;
        let own = self.noted.drain(..self.noted.partition_point(|(place, _)| *place < end));
        let none = || Err(Error::new(ErrorKind::InDoubt, "the service gave no result"));
        let lacking = (self.count.max(start)..end).map(|place| (place, none()));
        own.chain(lacking).map(|(place, result)| (place - start, result)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_caller_gets_its_own_results_and_a_missing_one_is_no_success() {
        let (fine, wrong) = (Ok(Receipt::default()), Err(Error::invalid("no")));
        let results = [fine.clone(), wrong, fine.clone(), Ok(Receipt::new(true, None)), fine];
        let mut response = Response::read(&write_response(7, &results)).unwrap();
        let kinds = [2, 1, 3, 1].map(|count| {
            let kind = |it: Result<Receipt>| it.map(|it| it.duplicate).map_err(|it| it.kind());
            Vec::from_iter(response.take(count).into_iter().map(|(place, it)| (place, kind(it))))
        });
        let (invalid, doubt) = (Err(ErrorKind::Invalid), Err(ErrorKind::InDoubt));
        assert_eq!(kinds, [&[(1, invalid)][..], &[], &[(0, Ok(true)), (2, doubt)], &[(0, doubt)]]);
        assert_eq!(response.request_id, 7);
    }
}
