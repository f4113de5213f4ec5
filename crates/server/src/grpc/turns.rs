//! Lets a stream's responses leave between its requests.
//!
//! If requests were read for as long as there are any, all their responses would leave together.
//! The client would then work while the service idles, and the other way round.

use std::task::Poll;

use futures::{
    Stream, StreamExt,
    stream::{self, FuturesUnordered},
};

/// Fewer bytes are not worth a pause. Clients also take many smaller frames for an attack.
const WORTH_A_FRAME: usize = 256;

/// The outputs of the futures that `admitted` gives, as they end. At most so many wait at once.
pub fn responses_first<F: Future<Output = Vec<u8>>>(
    admitted: impl Stream<Item = F>,
    most: usize,
) -> impl Stream<Item = Vec<u8>> {
    let (mut admitted, mut waiting) = (Box::pin(admitted.fuse()), FuturesUnordered::<F>::new());
    let mut bytes = 0;
    stream::poll_fn(move |context| {
        loop {
            if let Poll::Ready(Some(response)) = waiting.poll_next_unpin(context) {
                bytes += response.len();
                return Poll::Ready(Some(response));
            } else if bytes >= WORTH_A_FRAME {
                // This has those that were ready joined and sent.
                bytes = 0;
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

    use futures::{FutureExt, channel::oneshot, future::ready};

    use super::*;

    #[test]
    async fn a_response_leaves_before_the_next_request_is_read_and_no_more_than_the_most_wait() {
        let (senders, requests): (Vec<_>, Vec<_>) = (0..4).map(|_| oneshot::channel()).unzip();
        let (read, response) = (Cell::new(0), |number| vec![number; WORTH_A_FRAME]);
        let requests = stream::iter(requests).inspect(|_| read.set(read.get() + 1));
        let requests = requests.map(|it| it.map(Result::unwrap));
        let mut frames = responses_first(requests, 2).ready_chunks(8);
        assert_eq!((frames.next().now_or_never(), read.get()), (None, 2));

        let mut answer = senders.into_iter().zip(0..).map(|(it, n)| it.send(response(n)).unwrap());
        answer.next();
        assert_eq!(frames.next().now_or_never(), Some(Some(vec![response(0)])));
        assert_eq!(read.get(), 2);
        assert_eq!((frames.next().now_or_never(), read.get()), (None, 3));
        answer.for_each(drop);
        assert_eq!(frames.concat().await, [1, 2, 3].map(response));
    }

    #[test]
    async fn small_responses_that_are_ready_at_once_share_their_frames() {
        let requests = stream::iter(0..64).map(|_| ready(vec![0; WORTH_A_FRAME / 32]));
        let frames = responses_first(requests, 100).ready_chunks(100).map(|it| it.len());
        assert_eq!(frames.collect::<Vec<_>>().await, [32, 32]);
    }
}
