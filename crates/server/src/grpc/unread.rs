//! Keeps a stream's work going while its client reads nothing.
//!
//! The connection does not poll such a stream. A request that stood in a line for room, or was due
//! to be withdrawn, would then stay as it is and hold up other callers.

use std::sync::Arc;

use coalescer_front::Traffic;
use futures::{Stream, StreamExt, stream};
use prost::bytes::Bytes;
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
};
use tonic::Status;

type Piece = Result<Bytes, Status>;

/// How many pieces of a stream's responses the connection has yet to take.
#[derive(Clone, Default)]
pub struct Unread(watch::Sender<usize>);

impl Unread {
    /// Ends when there are none. A reader that waits for this bounds them.
    pub async fn taken(&self) {
        _ = self.0.subscribe().wait_for(|&count| count == 0).await;
    }

    /// The same pieces, made in a task of their own, which ends when they are dropped.
    pub fn ahead(
        self,
        pieces: impl Stream<Item = Piece> + Send + 'static,
        traffic: Arc<Traffic>,
    ) -> impl Stream<Item = Piece> {
        let ((sender, made), unread) = (mpsc::unbounded_channel(), self.0.clone());
        let mut task = JoinSet::new();
        task.spawn(pieces.for_each(move |piece| {
            // It counts as unsent already, so a connection that has too much of that is closed.
            let counted = piece.as_ref().ok().map(|bytes| traffic.leaving(bytes.clone()));
            unread.send_modify(|count| *count += 1);
            _ = sender.send((piece, counted));
            std::future::ready(())
        }));
        stream::unfold((self, made, task), async |(this, mut made, mut task)| {
            let piece = match made.recv().await {
                Some((piece, _counted)) => {
                    this.0.send_modify(|count| *count -= 1);
                    piece
                }
                None => Err(Status::internal(task.join_next().await?.err()?.to_string())),
            };
            Some((piece, (this, made, task)))
        })
    }
}

#[cfg(test)]
mod tests {
    use coalescer_engine::{Coalescer, Holder};
    use coalescer_model::Result;
    use futures::FutureExt;

    use super::*;

    #[test]
    async fn responses_that_nobody_takes_close_the_connection_once_they_have_no_room() -> Result<()>
    {
        let account = Coalescer::in_memory().await?.host().memory.account.clone();
        let (piece, cap) = (Bytes::from(vec![0; 1 << 20]), account.cap(Holder::Replies) >> 20);
        for (count, is_closed) in [(cap / 2, false), (cap + 1, true)] {
            let (traffic, unread) = (Traffic::new(&account), Unread::default());
            let pieces = stream::repeat(Ok(piece.clone())).take(count as usize);
            let _responses = unread.clone().ahead(pieces, traffic.clone());
            _ = unread.0.subscribe().wait_for(|&made| made == count as usize).await;
            assert_eq!(traffic.must_close.notified().now_or_never().is_some(), is_closed);
        }
        Ok(())
    }
}
