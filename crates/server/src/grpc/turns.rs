//! Lets a stream's responses leave between its requests.
//!
//! If requests were read for as long as there are any, all their responses would leave together.
//! The client would then work while the service idles, and the other way round.

use std::task::Poll;

use futures::{
    Stream, StreamExt,
    future::poll_immediate,
    stream::{self, FuturesUnordered},
};
use tokio::task::JoinSet;

/// Fewer bytes are not worth a pause. Clients also take many smaller frames for an attack.
const WORTH_A_FRAME: usize = 256;
/// After the last response, one pause has those that were ready joined, and one has them sent.
const PAUSES: u8 = 2;

/// The outputs of the futures that `admitted` gives, as they end. At most so many wait at once.
pub fn responses_first<F: Future<Output = Vec<u8>>>(
    admitted: impl Stream<Item = F>,
    most: usize,
) -> impl Stream<Item = Vec<u8>> {
    let (mut admitted, mut waiting) = (Box::pin(admitted.fuse()), FuturesUnordered::<F>::new());
    let (mut pauses, mut bytes) = (0, 0);
    stream::poll_fn(move |context| {
        loop {
            if let Poll::Ready(Some(response)) = waiting.poll_next_unpin(context) {
                bytes += response.len();
                if bytes >= WORTH_A_FRAME {
                    (pauses, bytes) = (PAUSES, 0);
                }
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

/// Runs the step here until it has to wait, and from then on in a task of its own.
///
/// A stream is not polled while its client reads nothing. A step that then stood in a line for room
/// would hold up all callers behind it. `None` says that the runtime is shutting down.
pub async fn unattended<T: Send + 'static>(
    step: impl Future<Output = T> + Send + 'static,
) -> Option<T> {
    let (mut step, mut task) = (Box::pin(step), JoinSet::new());
    if let Some(output) = poll_immediate(&mut step).await {
        return Some(output);
    }
    task.spawn(step);
    match task.join_next().await? {
        Ok(output) => Some(output),
        Err(error) => std::panic::resume_unwind(error.try_into_panic().ok()?),
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, pin::pin, sync::Arc};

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
        assert_eq!((frames.next().now_or_never(), read.get()), (None, 2));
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

    #[test]
    async fn a_step_that_is_polled_no_more_gives_up_its_turn() {
        let line = Arc::new(tokio::sync::Mutex::new(()));
        let first = line.lock().await;
        let mut step = pin!(unattended(line.clone().lock_owned().map(drop)));
        assert_eq!(poll_immediate(&mut step).await, None);
        drop(first);
        drop(line.lock().await);
        assert_eq!(step.await, Some(()));
    }
}
