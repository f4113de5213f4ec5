//! Counts what one HTTP connection holds in transit: bodies that nobody reads, and unsent replies.
//!
//! HTTP/2 lets each call send a window ahead of its reader, and no call can be slowed without the
//! others. So where the account has no room for that, the calls that are not being read lose their
//! bodies, and are told to retry.

use std::{
    collections::BTreeMap,
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use coalescer_engine::{Account, Holder, Reserved};
use coalescer_model::{Error, ErrorKind};
use hyper::body::{Body, Frame, Incoming};
use parking_lot::Mutex;
use prost::bytes::Bytes;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::Notify,
};

pub const STREAM_WINDOW: u32 = 256 << 10;
/// A connection lets its calls read after each this many bytes.
const ROUND: u64 = 32 << 10;
/// With no more unsent than this, a connection stays open whatever the account holds.
const SURE_UNSENT: u64 = 128 << 10;

pub struct Traffic {
    received: AtomicU64,
    bodies: Mutex<Bodies>,
    unsent: Mutex<Reserved>,
    /// Signalled when its client leaves replies unread whose room others need.
    pub must_close: Notify,
}

struct Bodies {
    all: BTreeMap<u64, Tracked>,
    count: u64,
    /// What had been received at the last review.
    reviewed: u64,
    unread: Reserved,
}

struct Tracked {
    body: Incoming,
    /// It holds at most what has been received beyond this.
    mark: u64,
    /// Its reader waits for more, or has read since the last review.
    is_awaited: bool,
    has_moved: bool,
}

impl Traffic {
    pub fn new(account: &Arc<Account>) -> Arc<Self> {
        let unread = account.open(Holder::Waiting);
        Arc::new(Self {
            received: AtomicU64::new(0),
            bodies: Mutex::new(Bodies { all: BTreeMap::new(), count: 0, reviewed: 0, unread }),
            unsent: Mutex::new(account.open(Holder::Replies)),
            must_close: Notify::new(),
        })
    }

    pub fn track(self: &Arc<Self>, body: Incoming) -> TrackedBody {
        let mut bodies = self.bodies.lock();
        let (number, mark) = (bodies.count, self.received.load(Relaxed).saturating_sub(ROUND));
        bodies.count += 1;
        bodies.all.insert(number, Tracked { body, mark, is_awaited: false, has_moved: true });
        TrackedBody(self.clone(), number)
    }

    /// The connection's own task calls it between its reads.
    pub fn review(&self) {
        let (received, bodies) = (self.received.load(Relaxed), &mut *self.bodies.lock());
        if received < bodies.reviewed + ROUND {
            return;
        }
        bodies.reviewed = received;
        let is_stalled = |it: &Tracked| !it.is_awaited && !it.has_moved;
        let held = bodies
            .all
            .values()
            .filter(|it| is_stalled(it))
            .map(|it| received.saturating_sub(it.mark));
        let each = held.clone().map(|bytes| bytes.min(STREAM_WINDOW.into()));
        if !bodies.unread.try_resize(each.sum::<u64>().min(held.max().unwrap_or(0))) {
            bodies.all.retain(|_, it| !is_stalled(it));
            bodies.unread.resize(0);
        }
        bodies.all.values_mut().for_each(|it| it.has_moved = false);
    }

    /// Counts part of a reply until it has been written.
    pub fn leaving(self: &Arc<Self>, bytes: Bytes) -> Bytes {
        let mut unsent = self.unsent.lock();
        let all = unsent.bytes() + bytes.len() as u64;
        if !unsent.try_resize(all) {
            if unsent.bytes() > SURE_UNSENT {
                self.must_close.notify_one();
            }
            unsent.resize(all);
        }
        drop(unsent);
        Bytes::from_owner(Leaving(bytes, self.clone()))
    }
}

struct Leaving(Bytes, Arc<Traffic>);

impl AsRef<[u8]> for Leaving {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Leaving {
    fn drop(&mut self) {
        let mut unsent = self.1.unsent.lock();
        let left = unsent.bytes() - self.0.len() as u64;
        unsent.resize(left);
    }
}

/// The refusal for a body that was lost for lack of room, if that is why it has failed.
pub fn lack_of_room(failure: &(dyn std::error::Error + 'static)) -> Option<Error> {
    let mut causes = std::iter::successors(Some(failure), |it| it.source());
    let is_it = |it: &io::Error| it.kind() == io::ErrorKind::OutOfMemory;
    let why = "the calls that wait have no more of max_memory; retry later";
    causes
        .any(|it| it.downcast_ref().is_some_and(is_it))
        .then(|| Error::new(ErrorKind::BufferFull, why))
}

pub struct TrackedBody(Arc<Traffic>, u64);

impl TrackedBody {
    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let (received, mut bodies) = (self.0.received.load(Relaxed), self.0.bodies.lock());
        let Some(tracked) = bodies.all.get_mut(&self.1) else {
            return Poll::Ready(Some(Err(io::ErrorKind::OutOfMemory.into())));
        };
        let frame = Pin::new(&mut tracked.body).poll_frame(cx).map_err(io::Error::other);
        (tracked.is_awaited, tracked.has_moved) = (frame.is_pending(), true);
        match &frame {
            Poll::Pending => tracked.mark = tracked.mark.max(received.saturating_sub(ROUND)),
            Poll::Ready(Some(Ok(frame))) => {
                let taken = frame.data_ref().map_or(0, Bytes::len) as u64;
                tracked.mark = (tracked.mark + taken).min(received).max(tracked.mark);
            }
            Poll::Ready(_) => {}
        }
        frame
    }
}

impl Drop for TrackedBody {
    fn drop(&mut self) {
        let mut bodies = self.0.bodies.lock();
        bodies.all.remove(&self.1);
        if bodies.all.values().all(|it| it.is_awaited) {
            bodies.unread.resize(0);
        }
    }
}

/// A socket that counts what it receives, and pauses after each round.
pub struct Paced<S> {
    socket: S,
    traffic: Arc<Traffic>,
    in_round: u64,
}

impl<S> Paced<S> {
    pub fn new(socket: S, traffic: Arc<Traffic>) -> Self {
        Self { socket, traffic, in_round: 0 }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Paced<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.in_round >= ROUND {
            self.in_round = 0;
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(cx, buffer))?;
        let count = (buffer.filled().len() - before) as u64;
        self.in_round += count;
        self.traffic.received.fetch_add(count, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Paced<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(cx, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
