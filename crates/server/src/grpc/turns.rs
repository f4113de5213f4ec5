//! Lets a stream's responses leave between its requests.
//!
//! If requests were read for as long as there are any, all their responses would leave together.
//! The client would then work while the service idles, and the other way round.

use std::task::Poll;

use futures::{
    Stream, StreamExt,
    stream::{self, FuturesUnordered},
};

/// After the last response, one pause has those that were ready joined, and one has them sent.
const PAUSES: u8 = 2;

/// The outputs of the futures that `admitted` gives, as they end. At most so many wait at once.
pub fn responses_first<F: Future>(
    admitted: impl Stream<Item = F>,
    most: usize,
) -> impl Stream<Item = F::Output> {
    let (mut admitted, mut waiting) = (Box::pin(admitted.fuse()), FuturesUnordered::new());
    let mut pauses = 0;
    stream::poll_fn(move |context| {
        loop {
            if let Poll::Ready(Some(response)) = waiting.poll_next_unpin(context) {
                pauses = PAUSES;
                return Poll::Ready(Some(response));
            } else if pauses > 0 {
                pauses -= 1;
                context.waker().wake_by_ref();
                return Poll::Pending;
            } else if waiting.len() == most {
                return Poll::Pending;
            }
            match admitted.poll_next_unpin(context) {
                Poll::Ready(Some(next)) => waiting.push(next),
                Poll::Ready(None) if waiting.is_empty() => return Poll::Ready(None),
                _ => return Poll::Pending,
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures::{FutureExt, channel::oneshot, executor::block_on};

    use super::*;

    #[test]
    fn a_response_leaves_before_the_next_request_is_read_and_no_more_than_the_most_wait() {
        let (senders, requests): (Vec<_>, Vec<_>) = (0..4).map(|_| oneshot::channel()).unzip();
        let read = Cell::new(0);
        let requests = stream::iter(requests).inspect(|_| read.set(read.get() + 1));
        let mut responses = responses_first(requests, 2).map(Result::unwrap).ready_chunks(8);
        assert_eq!((responses.next().now_or_never(), read.get()), (None, 2));

        let mut answer = senders.into_iter().zip(0..).map(|(it, number)| it.send(number).unwrap());
        answer.next();
        assert_eq!(responses.next().now_or_never(), Some(Some(vec![0])));
        assert_eq!((responses.next().now_or_never(), read.get()), (None, 2));
        assert_eq!((responses.next().now_or_never(), read.get()), (None, 3));
        answer.for_each(drop);
        assert_eq!(block_on(responses.concat()), [1, 2, 3]);
    }
}
