//! A call's updates, from a reader that can save work which an iterator cannot.

use coalescer_model::{Result, Update};

pub trait Feed: Iterator<Item = Result<Update>> {
    /// Like `next`, into a place that is empty. A move of an update so fresh stalls the processor.
    #[inline(always)]
    fn next_into(&mut self, place: &mut Option<Result<Update>>) {
        *place = self.next();
    }

    /// Passes over the next update if it is known to equal the last, as a hot counter's do.
    #[inline(always)]
    fn skip_repeat(&mut self) -> bool {
        false
    }
}

/// A feed that is only an iterator.
pub struct Listed<I>(pub I);

impl<I: Iterator<Item = Result<Update>>> Iterator for Listed<I> {
    type Item = Result<Update>;

    #[inline(always)]
    fn next(&mut self) -> Option<Result<Update>> {
        self.0.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

impl<I: Iterator<Item = Result<Update>>> Feed for Listed<I> {}
