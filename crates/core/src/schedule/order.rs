//! Puts a backlog in the order of its keys, so that a batch's records share the store's pages.

use coalescer_model::Key;

use crate::records::Slot;

/// The bytes of a key that decide, after those that all keys start with.
const DECIDING: usize = 12;

fn bytes(key: &Key) -> &[u8] {
    match key {
        Key::Text(text) => text.as_bytes(),
        Key::Bytes(bytes) => bytes,
        Key::Composite(parts) => parts.first().map_or(&[], bytes),
        _ => &[],
    }
}

/// The order is a rough one, for the sake of speed under the lock. Nothing relies on it.
pub fn sort_by_key<'a>(slots: &mut [Slot], key_of: impl Fn(Slot) -> &'a Key) {
    let sample = slots.iter().step_by(slots.len() / 16 + 1).map(|&slot| bytes(key_of(slot)));
    let common = |a: &'a [u8], b: &[u8]| &a[..a.iter().zip(b).take_while(|(a, b)| a == b).count()];
    let skipped = sample.reduce(|a, b| common(a, b)).map_or(0, <[u8]>::len);
    let rank = |&slot: &Slot| {
        let start = match key_of(slot).parts() {
            [Key::Int(number), ..] => u128::from(number.cast_unsigned() ^ 1 << 63) << 32,
            _ => {
                let rest = bytes(key_of(slot)).iter().skip(skipped).take(DECIDING);
                rest.zip(0..)
                    .fold(0, |rank, (&byte, place)| rank | u128::from(byte) << (120 - 8 * place))
            }
        };
        start | u128::from(slot)
    };
    let mut ranks = Vec::from_iter(slots.iter().map(rank));
    ranks.sort_unstable();
    slots.iter_mut().zip(ranks).for_each(|(slot, rank)| *slot = rank as Slot);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_and_texts_with_a_long_common_start_come_in_order() {
        let integers = (-500..500).map(|n: i64| Key::from(n << 40));
        let texts = (1000..2000).map(|n| format!("tenant:acme:counter:{n}").into());
        let pairs = (1000..2000).map(|n| (format!("k{n}"), 1).into());
        for keys in [Vec::from_iter(integers), texts.collect(), pairs.collect()] {
            let mut shuffled = keys.clone();
            fastrand::Rng::with_seed(1).shuffle(&mut shuffled);
            let mut slots = Vec::from_iter(0..1000);
            sort_by_key(&mut slots, |slot| &shuffled[slot as usize]);
            assert!(slots.iter().map(|&slot| &shuffled[slot as usize]).eq(&keys));
        }
    }
}
