//! Pushes without a copy, for the loops that each update passes through.

/// `push` builds its value on the stack and then copies it in wider pieces, for which the processor
/// must wait until all earlier stores have landed. That was a fifth of a check's time.
pub trait PushWith<T> {
    fn push_with(&mut self, make: impl FnOnce() -> T);
}

impl<T> PushWith<T> for Vec<T> {
    #[inline(always)]
    fn push_with(&mut self, make: impl FnOnce() -> T) {
        self.reserve(1);
        // Now the compiler knows that the place stays where it is.
        assert!(self.len() < self.capacity());
        self.push(make());
    }
}
