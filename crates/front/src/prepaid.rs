//! Sends a large reply that has reserved its own memory, and notices a client that stops reading it.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Poll, ready},
    time::Duration,
};

use axum::body::Body;
use coalescer_engine::{Holder, Reserved};
use futures::stream;
use http_body_util::StreamBody;
use hyper::body::{Body as _, Bytes, Frame};
use tokio::{task::JoinSet, time::sleep};

use crate::Traffic;

/// A connection asks for the next piece once it has sent the last, which shows that its client reads.
const PIECE: usize = 64 << 10;
/// How long a client may take for a piece while others wait for room. They wait 10 s by default.
const PATIENCE: Duration = Duration::from_secs(5);
/// That time is counted in looks, so that a pause of this process is not held against the client.
const LOOKS: u32 = 6;

/// Marks a response with its reservation, which is kept until all of the body has been sent.
#[derive(Clone)]
pub struct Prepaid(pub Arc<Reserved>);

/// What the body and its unsent pieces share.
struct Sending {
    has_moved: Arc<AtomicBool>,
    _room: Arc<Reserved>,
    _watch: JoinSet<()>,
}

struct Piece {
    bytes: Bytes,
    _sending: Arc<Sending>,
}

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Prepaid {
    pub(crate) fn send(self, mut body: Body, traffic: Arc<Traffic>) -> Body {
        let (mut rest, mut sending) = (Bytes::new(), None);
        Body::new(StreamBody::new(stream::poll_fn(move |context| {
            if rest.is_empty() {
                match ready!(Pin::new(&mut body).poll_frame(context)) {
                    Some(Ok(frame)) if frame.is_data() => {
                        rest = frame.into_data().unwrap_or_default()
                    }
                    other => return Poll::Ready(other),
                }
            }
            // Until its first bytes, it is the store that a reply waits for.
            let sending = sending.get_or_insert_with(|| self.start(traffic.clone()));
            sending.has_moved.store(true, Relaxed);
            let bytes = rest.split_to(rest.len().min(PIECE));
            let piece = Piece { bytes, _sending: sending.clone() };
            Poll::Ready(Some(Ok(Frame::data(Bytes::from_owner(piece)))))
        })))
    }

    fn start(&self, traffic: Arc<Traffic>) -> Arc<Sending> {
        let (has_moved, mut watch) = (Arc::<AtomicBool>::default(), JoinSet::new());
        let (seen, account, mut still) = (has_moved.clone(), self.0.account().clone(), 0);
        watch.spawn(async move {
            while still < LOOKS || !account.is_awaited(Holder::Replies) {
                sleep(PATIENCE / LOOKS).await;
                still = if seen.swap(false, Relaxed) { 0 } else { LOOKS.min(still + 1) };
            }
            traffic.must_close.notify_one();
        });
        Arc::new(Sending { has_moved, _room: self.0.clone(), _watch: watch })
    }
}

#[cfg(test)]
mod tests {
    use coalescer_engine::{Account, Settings};
    use futures::{FutureExt, StreamExt};

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    /// A reply of ten pieces and a byte.
    fn reply() -> (Arc<Account>, Arc<Traffic>, axum::body::BodyDataStream) {
        let account = Settings::new(&Default::default(), String::new()).account;
        let (traffic, mut room) = (Traffic::new(&account), account.open(Holder::Replies));
        room.resize(1);
        let body = Prepaid(room.into()).send(vec![7; 10 * PIECE + 1].into(), traffic.clone());
        (account, traffic, body.into_data_stream())
    }

    async fn closes_within(time: Duration, traffic: &Traffic) -> bool {
        sleep(time).await;
        traffic.must_close.notified().now_or_never().is_some()
    }

    #[test(start_paused = true)]
    async fn a_slow_reader_gets_all_while_others_wait() -> Result<(), axum::Error> {
        let ((account, traffic, mut body), mut all) = (reply(), Vec::new());
        let _waiting = account.claim(Holder::Replies, 1);
        while let Some(piece) = body.next().await {
            assert!(!closes_within(PATIENCE * 2 / 3, &traffic).await);
            all.extend(piece?);
        }
        drop(body);
        assert!(all == [7; 10 * PIECE + 1] && !closes_within(MINUTE, &traffic).await);
        assert_eq!(account.held(Holder::Replies), 0);
        Ok(())
    }

    #[test(start_paused = true)]
    async fn one_that_stops_at_the_last_piece_is_closed_only_when_another_waits() {
        let (account, traffic, body) = reply();
        let _last = body.collect::<Vec<_>>().await.pop();
        assert!(!closes_within(MINUTE, &traffic).await);
        assert_eq!(account.held(Holder::Replies), 1);
        let _waiting = account.claim(Holder::Replies, 1);
        assert!(closes_within(PATIENCE, &traffic).await);
    }
}
