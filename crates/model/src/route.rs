//! Which instance or shard a record goes to, as `docs/instances.md` and `docs/cluster.md` specify it.

use std::sync::Arc;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{Key, RecordId};

/// A server's scheme, and the `HOST:PORT` that routing goes by.
pub fn split(server: &str) -> (&str, &str) {
    let server = server.trim();
    server.trim_end_matches('/').split_once("://").unwrap_or(("http", server))
}

/// Which instance owns each record. A record has a place, and each place has an address.
#[derive(Clone, Debug)]
pub enum Owners {
    /// From a list: each instance is a place.
    Listed(Arc<[String]>),
    /// From Kafka: each shard is a place. Its address is empty while it has no owner.
    Shards(Arc<[String]>),
}

impl Owners {
    /// The owners' addresses, by place.
    pub fn addresses(&self) -> &[String] {
        let (Self::Listed(addresses) | Self::Shards(addresses)) = self;
        addresses
    }

    #[inline]
    pub fn place(&self, record: &RecordId) -> usize {
        match self {
            _ if self.addresses().len() == 1 => 0,
            Self::Listed(addresses) => choose(addresses.iter().map(|it| &**it), record),
            Self::Shards(owners) => shard(record, owners.len() as u16).into(),
        }
    }
}

/// The index of the address with the highest score.
fn choose<'a>(addresses: impl Iterator<Item = &'a str>, record: &RecordId) -> usize {
    let mut bytes = Vec::with_capacity(64);
    bytes.extend(record.table.as_bytes());
    for part in record.key.parts() {
        bytes.push(0);
        match part {
            // As text, because some stores take 42 and "42" for one key.
            Key::Int(number) => bytes.extend(number.to_string().as_bytes()),
            Key::Text(text) => bytes.extend(text.as_bytes()),
            Key::Bytes(raw) => bytes.extend(raw),
            Key::Composite(_) => {}
        }
    }
    let seed = xxh3_64(&bytes);
    let scores = addresses
        .enumerate()
        .map(|(index, address)| (xxh3_64_with_seed(address.as_bytes(), seed), address, index));
    scores.max().map_or(0, |(.., index)| index)
}

/// A dead letter's id ends in its shard, in three digits.
pub const MOST_SHARDS: u16 = 1000;

/// Letter case, spaces and punctuation make no difference, since stores take many such spellings
/// for one key. Pending updates are found by it, so it must never change.
#[inline]
pub fn shard(record: &RecordId, shards: u16) -> u16 {
    let mut hash = 0xcbf2_9ce4_8422_2325_u64;
    let mut add = |bytes: &[u8]| {
        for byte in bytes.iter().filter(|it| it.is_ascii_alphanumeric() || !it.is_ascii()) {
            hash = (hash ^ u64::from(byte.to_ascii_lowercase())).wrapping_mul(0x100_0000_01b3);
        }
    };
    add(record.table.as_bytes());
    for part in record.key.parts() {
        match part {
            Key::Int(number) => add(crate::Name::Int(*number).to_text().as_bytes()),
            Key::Text(text) => add(text.as_bytes()),
            Key::Bytes(raw) => add(raw),
            Key::Composite(_) => {}
        }
    }
    (xxh3_64(&hash.to_le_bytes()) % u64::from(shards)) as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADDRESSES: [&str; 3] = ["a:7420", "b:7420", "c:7420"];

    #[test]
    fn the_documented_examples_hold() {
        let records =
            ["post:1".into(), "post:2".into(), 42.into(), RecordId::new("spend", ("ann", 7))];
        assert_eq!(
            records.map(|record| ADDRESSES[choose(ADDRESSES.into_iter(), &record)]),
            ["b:7420", "a:7420", "b:7420", "c:7420"]
        );
    }

    #[test]
    fn shards_stay_as_they_are_spread_evenly_and_join_spellings() {
        let records =
            ["post:1".into(), "post:2".into(), 42.into(), RecordId::new("spend", ("ann", 7))];
        assert_eq!(records.map(|record| shard(&record, 12)), [9, 3, 7, 11]);
        let mut counts = [0; 12];
        (0..120_000).for_each(|key| counts[usize::from(shard(&key.into(), 12))] += 1);
        assert!(counts.iter().all(|count| (9500..10_500).contains(count)), "{counts:?}");
        let spellings = ["A0EEBC99-9C0B", "{a0eebc999c0b}"].map(|key| shard(&key.into(), 1000));
        assert_eq!(
            (spellings[0], shard(&42.into(), 1000)),
            (spellings[1], shard(&"42".into(), 1000))
        );
    }

    #[test]
    fn records_spread_evenly_and_only_those_of_a_retired_instance_move() {
        let mut counts = [0; 3];
        for record in (0..30_000).map(RecordId::from) {
            let chosen = choose(ADDRESSES.into_iter(), &record);
            counts[chosen] += 1;
            assert!(chosen == 2 || choose(ADDRESSES[..2].iter().copied(), &record) == chosen);
        }
        assert!(counts.iter().all(|count| (9500..10_500).contains(count)), "{counts:?}");
    }
}
