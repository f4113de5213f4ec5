//! A call's updates, from an iterator or from a reader that can save work which an iterator cannot.

use coalescer_model::{Result, Update};

pub trait Feed {
    /// At least so many are left.
    fn least(&self) -> usize;

    /// Puts the next into a place that is empty. A move of an update so fresh stalls the processor.
    fn next_into(&mut self, place: &mut Option<Result<Update>>);

    /// Passes over the next update if it is known to equal the last, as a hot counter's do.
    #[inline(always)]
    fn skip_repeat(&mut self) -> bool {
        false
    }

    fn rest(self) -> impl Iterator<Item = Result<Update>>;
}

impl<I: Iterator<Item = Result<Update>>> Feed for I {
    fn least(&self) -> usize {
        self.size_hint().0
    }

    #[inline(always)]
    fn next_into(&mut self, place: &mut Option<Result<Update>>) {
        *place = self.next();
    }

    fn rest(self) -> impl Iterator<Item = Result<Update>> {
        self
    }
}
