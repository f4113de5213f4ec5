//! A client's socket with its two buffers.
//!
//! It goes on reading while replies wait to leave, since many clients send a whole pipeline
//! before they read. What a connection holds beyond a small allowance comes out of a shared room.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, BytesMut};
use coalescer_engine::{Reserved, Room};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    time::{Instant, sleep, timeout},
};

use crate::reply::Reply;

pub const READ_BYTES: usize = 16 << 10;
/// What each buffer may hold without a share of the room.
pub const ALLOWANCE: usize = 64 << 10;
/// How long a large request has to arrive, and a client to read once its replies have no more room.
pub const PATIENCE: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(5);

pub trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Socket for T {}

/// The client's connection is to be closed.
#[derive(Debug)]
pub struct Gone;
pub type Flow<T = ()> = Result<T, Gone>;

/// Reads more, or fails at the end.
pub fn poll_fill(
    socket: &mut Box<dyn Socket>,
    input: &mut BytesMut,
    cx: &mut Context<'_>,
) -> Poll<Flow> {
    if input.capacity() - input.len() < READ_BYTES / 4 {
        input.reserve(READ_BYTES);
    }
    pin!(socket.read_buf(input))
        .poll(cx)
        .map(|read| matches!(read, Ok(1..)).then_some(()).ok_or(Gone))
}

/// One buffer's part of a room.
struct Reservation {
    room: Room,
    reserved: Option<Reserved>,
}

impl Reservation {
    fn covers(&mut self, bytes: usize) -> bool {
        match &mut self.reserved {
            Some(reserved) => reserved.try_grow_to(bytes),
            none => self.room.try_take(bytes).map(|reserved| *none = Some(reserved)).is_some(),
        }
    }

    /// Also frees the memory that the buffer has grown to.
    fn give_back(&mut self, buffer: &mut BytesMut) {
        if self.reserved.take().is_some() {
            *buffer = buffer[..].into();
        }
    }
}

pub struct Wire {
    pub input: BytesMut,
    pub is_resp3: bool,
    /// The client has asked for no replies.
    pub is_muted: bool,
    socket: Box<dyn Socket>,
    output: BytesMut,
    is_flushed: bool,
    input_share: Reservation,
    output_share: Reservation,
}

impl Wire {
    pub fn new(socket: Box<dyn Socket>, requests: &Room, replies: &Room) -> Self {
        let share = |room: &Room| Reservation { room: room.clone(), reserved: None };
        Self {
            input: BytesMut::new(),
            is_resp3: false,
            is_muted: false,
            socket,
            output: BytesMut::new(),
            is_flushed: true,
            input_share: share(requests),
            output_share: share(replies),
        }
    }

    #[inline]
    pub fn reply(&mut self, reply: &Reply) {
        if !self.is_muted {
            reply.encode(self.is_resp3, &mut self.output);
        }
    }

    #[inline]
    pub fn relay(&mut self, bytes: &[u8]) {
        if !self.is_muted {
            self.push(bytes);
        }
    }

    /// For what is no reply, such as a subscription's message.
    #[inline]
    pub fn push(&mut self, bytes: &[u8]) {
        self.output.extend_from_slice(bytes);
    }

    /// Ready once no more than this many bytes are left.
    fn poll_send(&mut self, cx: &mut Context<'_>, left: usize) -> Poll<Flow> {
        while self.output.len() > left {
            let sent = ready!(Pin::new(&mut self.socket).poll_write(cx, &self.output));
            self.output.advance(sent.ok().filter(|&sent| sent > 0).ok_or(Gone)?);
            self.is_flushed = false;
        }
        if self.output.is_empty() && !self.is_flushed {
            self.output_share.give_back(&mut self.output);
            ready!(Pin::new(&mut self.socket).poll_flush(cx)).map_err(|_| Gone)?;
            self.is_flushed = true;
        }
        Poll::Ready(Ok(()))
    }

    /// Sends replies until more input has come.
    pub fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<Flow> {
        let _ = self.poll_send(cx, 0)?;
        poll_fill(&mut self.socket, &mut self.input, cx)
    }

    /// Sends replies, and ends this long after the client has left.
    pub async fn is_left(&mut self, grace: Duration) {
        let end = |cx: &mut Context<'_>| {
            while self.input.len() < ALLOWANCE {
                ready!(self.poll_receive(cx))?;
            }
            let _ = self.poll_send(cx, 0)?;
            Poll::<Flow>::Pending
        };
        let _ = poll_fn(end).await;
        sleep(grace).await;
    }

    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.output.len() > ALLOWANCE
    }

    /// Ends when more replies may be added.
    pub async fn make_room(&mut self) -> Flow {
        while self.is_crowded() {
            let _ = poll_fn(|cx| Poll::Ready(self.poll_send(cx, 0))).await?;
            let bytes = self.output.len();
            // A buffer grows by doubling.
            let fits = 2 * bytes <= self.output_share.room.bytes();
            if bytes <= ALLOWANCE || fits && self.output_share.covers(2 * bytes) {
                break;
            }
            let sent = timeout(PATIENCE, poll_fn(|cx| self.poll_send(cx, bytes - 1)));
            sent.await.map_err(|_| Gone)??;
        }
        Ok(())
    }

    /// Waits for room for a large request. Says whether it came in time.
    pub async fn expect_input(&mut self, bytes: usize, deadline: Instant) -> bool {
        while !self.input_share.covers(bytes) {
            if Instant::now() > deadline {
                return false;
            }
            sleep(RETRY).await;
        }
        true
    }

    pub fn expect_little(&mut self) {
        self.input_share.give_back(&mut self.input);
    }

    /// Sends what is left, and closes.
    pub async fn close(mut self) {
        let close = async {
            poll_fn(|cx| self.poll_send(cx, 0)).await?;
            self.socket.shutdown().await.map_err(|_| Gone)
        };
        let _ = timeout(PATIENCE, close).await;
    }
}
