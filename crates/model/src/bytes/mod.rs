//! The bytes of numbers, text and containers, and a way to lay out a type from them.
//!
//! Integers are LEB128, and signed ones zigzag first. A container is its length and then its
//! items, an option is a byte and then its value, and an enum is its tag and then its members.

mod layout;
mod takes;
mod travel;

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet, VecDeque},
};

/// Bytes that no release up to this one has written.
#[derive(Debug, PartialEq, Eq)]
pub enum Unreadable {
    /// A kind of entry, change or value that this release does not have.
    UnknownTag,
    Malformed,
}

pub type Decoded<T> = Result<T, Unreadable>;

pub struct Input<'a> {
    pub bytes: &'a [u8],
    depth: u16,
}

impl<'a> Input<'a> {
    /// Above what the limit on nesting lets a patch reach, and far below what the stack holds.
    const DEEPEST: u16 = 400;

    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, depth: 0 }
    }

    #[inline]
    fn split(&mut self, len: usize) -> Decoded<&'a [u8]> {
        self.bytes.split_off(..len).ok_or(Unreadable::Malformed)
    }

    #[inline]
    pub fn counted(&mut self) -> Decoded<&'a [u8]> {
        let len = u64::take(self)?;
        self.split(len.try_into().map_err(|_| Unreadable::Malformed)?)
    }

    #[inline]
    pub fn text(&mut self) -> Decoded<&'a str> {
        str::from_utf8(self.counted()?).map_err(|_| Unreadable::Malformed)
    }

    fn nested<T>(&mut self, take: impl FnOnce(&mut Self) -> Decoded<T>) -> Decoded<T> {
        self.depth += 1;
        let taken =
            if self.depth > Self::DEEPEST { Err(Unreadable::Malformed) } else { take(self) };
        self.depth -= 1;
        taken
    }

    pub(crate) fn items<T: Stored, All: FromIterator<T>>(&mut self) -> Decoded<All> {
        self.nested(|input| (0..u64::take(input)?).map(|_| T::take(input)).collect())
    }
}

/// A type with a form in the journal.
#[doc(hidden)]
pub trait Stored: Sized {
    fn put(&self, out: &mut Vec<u8>);
    fn take(input: &mut Input<'_>) -> Decoded<Self>;
}

#[inline]
pub fn put_counted(bytes: &[u8], out: &mut Vec<u8>) {
    (bytes.len() as u64).put(out);
    out.extend_from_slice(bytes);
}

macro_rules! unsigned {
    ($($type:ty),+) => {$(
        impl Stored for $type {
            #[inline]
            fn put(&self, out: &mut Vec<u8>) {
                let mut rest = *self;
                while rest > 127 {
                    out.push(rest as u8 | 128);
                    rest >>= 7;
                }
                out.push(rest as u8);
            }

            #[inline]
            fn take(input: &mut Input<'_>) -> Decoded<Self> {
                let mut number = 0;
                for shift in (0..Self::BITS).step_by(7) {
                    let byte = u8::take(input)?;
                    number |= Self::from(byte & 127) << shift;
                    if byte < 128 {
                        return Ok(number);
                    }
                }
                Err(Unreadable::Malformed)
            }
        }
    )+};
}
unsigned!(u16, u32, u64, u128);

macro_rules! signed {
    ($($type:ty as $unsigned:ty),+) => {$(
        impl Stored for $type {
            #[inline]
            fn put(&self, out: &mut Vec<u8>) {
                ((self << 1 ^ self >> (Self::BITS - 1)) as $unsigned).put(out);
            }

            fn take(input: &mut Input<'_>) -> Decoded<Self> {
                <$unsigned>::take(input).map(|zigzag| (zigzag >> 1) as Self ^ -((zigzag & 1) as Self))
            }
        }
    )+};
}
signed!(i32 as u32, i64 as u64, i128 as u128);

/// Each type with how it is written, and how it is read.
#[macro_export]
macro_rules! forms {
    ($([$($generics:tt)*] $type:ty: |$it:pat_param, $out:ident| $put:expr, |$input:ident| $take:expr;)+) => {$(
        impl<$($generics)*> $crate::bytes::Stored for $type {
            #[inline]
            fn put(&self, $out: &mut Vec<u8>) {
                let $it = self;
                $put
            }

            #[inline]
            fn take($input: &mut $crate::bytes::Input<'_>) -> $crate::bytes::Decoded<Self> {
                $take
            }
        }
    )+};
}

fn put_items<'a, T: Stored + 'a>(items: impl ExactSizeIterator<Item = &'a T>, out: &mut Vec<u8>) {
    (items.len() as u64).put(out);
    items.for_each(|item| item.put(out));
}

forms! {
    [] u8: |byte, out| out.push(*byte), |input| input.split(1).map(|bytes| bytes[0]);
    [] bool: |flag, out| out.push((*flag).into()), |input| u8::take(input).map(|byte| byte != 0);
    [] f64: |number, out| number.to_le_bytes().put(out), |input| Stored::take(input).map(f64::from_le_bytes);
    [] String: |text, out| put_counted(text.as_bytes(), out), |input| input.text().map(Into::into);
    [const N: usize] [u8; N]: |bytes, out| out.extend_from_slice(bytes),
        |input| input.split(N)?.try_into().map_err(|_| Unreadable::Malformed);
    [A: Stored, B: Stored] (A, B): |(a, b), out| { a.put(out); b.put(out) },
        |input| Ok((A::take(input)?, B::take(input)?));
    [T: Stored] Option<T>: |it, out| { it.is_some().put(out); it.iter().for_each(|it| it.put(out)) },
        |input| bool::take(input)?.then(|| T::take(input)).transpose();
    [T: Stored] Box<T>: |it, out| T::put(it, out), |input| input.nested(T::take).map(Box::new);
    [T: Stored + Clone] Cow<'_, T>: |it, out| T::put(it, out), |input| T::take(input).map(Cow::Owned);
    [T: Stored + Clone] Cow<'_, [T]>: |all, out| put_items(all.iter(), out), |input| input.items::<T, _>();
    [T: Stored] Box<[T]>: |all, out| put_items(all.iter(), out), |input| input.items::<T, _>();
    [T: Stored] Vec<T>: |all, out| put_items(all.iter(), out), |input| input.items::<T, _>();
    [T: Stored] VecDeque<T>: |all, out| put_items(all.iter(), out), |input| input.items::<T, _>();
    [T: Stored + Ord] BTreeSet<T>: |all, out| put_items(all.iter(), out), |input| input.items::<T, _>();
    [K: Stored + Ord, V: Stored] BTreeMap<K, V>: |map, out| {
        (map.len() as u64).put(out);
        for (key, value) in map {
            key.put(out);
            value.put(out);
        }
    }, |input| input.items::<(K, V), _>();
}

/// Lays out structs as their members in the order given, and enums under the tags given. Every
/// member and variant has to be named, so a change to a type fails to compile until it is here.
#[macro_export]
macro_rules! layouts {
    () => {};
    (struct $type:ty { $($member:ident),+ } $($rest:tt)*) => {
        $crate::forms! {
            [] $type: |Self { $($member),+ }, out| { $($crate::bytes::Stored::put($member, out);)+ },
                |input| Ok(Self { $($member: $crate::bytes::Stored::take(input)?),+ });
        }
        $crate::layouts!($($rest)*);
    };
    (enum $type:ty {
        $($tag:literal => $variant:ident $(($($part:ident),+))? $({ $($member:ident),+ })?,)+
    } $($rest:tt)*) => {
        $crate::forms! {
            [] $type: |it, out| match it {$(
                Self::$variant $(($($part),+))? $({ $($member),+ })? => {
                    out.push($tag);
                    $($($crate::bytes::Stored::put($part, out);)+)?
                    $($($crate::bytes::Stored::put($member, out);)+)?
                }
            )+}, |input| match <u8 as $crate::bytes::Stored>::take(input)? {
                $($tag => {
                    $($(let $part = $crate::bytes::Stored::take(input)?;)+)?
                    Ok(Self::$variant $(($($part),+))? $({ $($member: $crate::bytes::Stored::take(input)?),+ })?)
                })+
                _ => Err($crate::bytes::Unreadable::UnknownTag),
            };
        }
        $crate::layouts!($($rest)*);
    };
}
