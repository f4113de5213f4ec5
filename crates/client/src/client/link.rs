//! One write stream, which concurrent calls share: those that arrive together go as one request.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use coalescer_engine::Ack;
use coalescer_model::{Error, ErrorKind, Result};
use coalescer_support::clock::random;
use futures::stream;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{mpsc, oneshot};
use tonic::{Request, Status, client::Grpc, codegen::http::uri::PathAndQuery};

use super::wire::{SILENCE, Wire};
use crate::grpc::{
    codec::Raw,
    error::from_status,
    pb,
    response::{Noted, Response},
    update::from_ack,
    value::from_duration,
};

/// Calls share a request up to these sizes.
pub const REQUEST_UPDATES: usize = 1024;
pub const REQUEST_BYTES: usize = 1 << 20;

/// The service's window, and how much of it one record that is stuck in the store may take.
const UNANSWERED: usize = 16_384;
const UNANSWERED_PER_RECORD: usize = 256;

/// Whom a call can share a request with, whose response waits for its slowest update.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sharing {
    Any,
    /// It waits for the store, so only with calls that wait for the same record.
    Of(u64),
    None,
}

/// One try at sending some updates.
pub struct Call {
    /// The updates, in rising order, encoded as the start of a request. Two such join into one.
    pub bytes: Vec<u8>,
    pub count: usize,
    pub first_sequence: u64,
    pub ack: Ack,
    pub answer_wait: Option<Duration>,
    pub is_atomic: bool,
    pub spans_instances: bool,
    pub sharing: Sharing,
    pub resent_after: Option<Duration>,
    /// Whose numbers its updates have, if not the link's.
    pub producer: Option<Box<pb::Producer>>,
}

impl Call {
    fn order(&self) -> impl Ord {
        (&self.sharing, self.ack, self.answer_wait, self.first_sequence)
    }

    fn can_take(&self, next: &Self) -> bool {
        (&next.sharing, next.ack, next.answer_wait) == (&self.sharing, self.ack, self.answer_wait)
            && self.sharing != Sharing::None
            && self.count + next.count <= REQUEST_UPDATES
            && self.bytes.len() + next.bytes.len() <= REQUEST_BYTES
    }
}

#[derive(Clone)]
pub enum Failure {
    /// The service did not take the request, and says why.
    Refused(Error),
    Unsent(Error),
    Unanswered(Error),
}

pub type Answer = Result<Vec<Noted>, Failure>;
type Reply = oneshot::Sender<Answer>;
type Queued = (Call, Reply);

pub struct Link {
    grpc: Grpc<Wire>,
    producer: Arc<Producer>,
    queue: mpsc::UnboundedSender<Queued>,
}

struct Producer {
    name: String,
    /// The last number given out, and the first of each call that may still be sent.
    numbers: Mutex<(u64, BTreeSet<u64>)>,
}

/// Sequence numbers, which the service remembers for as long as this lives.
pub struct Numbers {
    pub first: u64,
    producer: Arc<Producer>,
}

impl Numbers {
    /// For a resend through another instance of a cluster.
    pub fn producer(&self, resent_after: Option<Duration>) -> pb::Producer {
        self.producer.message(resent_after)
    }
}

impl Drop for Numbers {
    fn drop(&mut self) {
        self.producer.numbers.lock().1.remove(&self.first);
    }
}

impl Producer {
    fn message(&self, resent_after: Option<Duration>) -> pb::Producer {
        pb::Producer {
            name: self.name.clone(),
            floor: self.numbers.lock().1.first().copied().unwrap_or(0),
            resent_after: resent_after.map(from_duration),
            position: String::new(),
        }
    }

    fn request(&self, mut call: Call, request_id: u64) -> Vec<u8> {
        let producer =
            call.producer.take().map_or_else(|| self.message(call.resent_after), |it| *it);
        let rest = pb::WriteRequest {
            updates: Vec::new(),
            ack: from_ack(call.ack),
            atomic: call.is_atomic,
            spans_instances: call.spans_instances,
            producer: Some(producer),
            // Waiting for room would stall the other callers. Each waits here, by itself.
            max_wait: Some(Default::default()),
            request_id,
            answer_wait: call.answer_wait.map(from_duration),
        };
        let _ = rest.encode(&mut call.bytes);
        call.bytes
    }
}

fn unsent(status: &Status) -> Failure {
    match from_status(status) {
        Ok(verdict) if verdict.kind() != ErrorKind::Closed => Failure::Refused(verdict),
        Ok(cause) | Err(cause) => Failure::Unsent(cause),
    }
}

impl Link {
    /// Its task ends when it is dropped.
    pub fn start(wire: Wire) -> Result<Self> {
        let grpc = Grpc::new(wire).max_decoding_message_size(usize::MAX);
        let producer = Arc::new(Producer {
            name: format!("{:016x}{:016x}", random()?, random()?),
            numbers: Mutex::default(),
        });
        let (queue, calls) = mpsc::unbounded_channel();
        tokio::spawn(
            Carrier {
                producer: producer.clone(),
                calls,
                queued: Vec::new(),
                unanswered: HashMap::new(),
                records: HashMap::new(),
            }
            .run(grpc.clone()),
        );
        Ok(Self { grpc, producer, queue })
    }

    pub fn numbers(&self, count: usize) -> Numbers {
        let mut numbers = self.producer.numbers.lock();
        let first = numbers.0 + 1;
        numbers.0 += count as u64;
        numbers.1.insert(first);
        Numbers { first, producer: self.producer.clone() }
    }

    pub async fn send(&self, call: Call) -> Answer {
        // Apart from the stream, which it would hold up, or end if it is over the service's limit.
        if call.bytes.len() > REQUEST_BYTES || call.producer.is_some() {
            return Box::pin(self.send_alone(call)).await;
        }
        let (reply, answer) = oneshot::channel();
        self.queue.send((call, reply)).map_err(|_| Failure::Refused(Error::closed()))?;
        answer.await.unwrap_or_else(|_| Err(Failure::Unanswered(Error::closed())))
    }

    async fn send_alone(&self, call: Call) -> Answer {
        let count = call.count;
        let (mut grpc, request) = (self.grpc.clone(), Request::new(self.producer.request(call, 0)));
        grpc.ready().await.map_err(|error| Failure::Unsent(Error::unavailable(error)))?;
        let path = PathAndQuery::from_static("/coalescer.v1.Coalescer/Write");
        match grpc.unary(request, path, Raw).await.map_err(|status| from_status(&status)) {
            Ok(response) => Ok(Response::read(response.get_ref()).unwrap_or_default().take(count)),
            Err(Ok(verdict)) => Err(Failure::Refused(verdict)),
            Err(Err(cause)) => Err(Failure::Unanswered(cause)),
        }
    }
}

struct Carrier {
    producer: Arc<Producer>,
    calls: mpsc::UnboundedReceiver<Queued>,
    queued: Vec<Queued>,
    /// By request, whom it is shared with, and its callers with their numbers of updates.
    unanswered: HashMap<u64, (Sharing, Vec<(usize, Reply)>)>,
    /// For each record, its unanswered requests, and the calls that wait behind them.
    records: HashMap<u64, (usize, Vec<Queued>)>,
}

impl Carrier {
    async fn run(mut self, mut grpc: Grpc<Wire>) {
        while self.calls.recv_many(&mut self.queued, usize::MAX).await > 0 {
            let failure = self.carry(&mut grpc).await;
            let sent = self
                .unanswered
                .drain()
                .flat_map(|(_, (_, callers))| callers)
                .map(|(_, reply)| reply);
            let unsent =
                self.records.drain().flat_map(|(_, (_, calls))| calls).chain(self.queued.drain(..));
            for reply in sent.chain(unsent.map(|(_, reply)| reply)) {
                let _ = reply.send(Err(failure.clone()));
            }
        }
    }

    /// Opens a stream, and uses it until it fails.
    async fn carry(&mut self, grpc: &mut Grpc<Wire>) -> Failure {
        let (requests, mut outgoing) = mpsc::unbounded_channel();
        let opening = async {
            grpc.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
            let outgoing =
                Request::new(stream::poll_fn(move |context| outgoing.poll_recv(context)));
            grpc.streaming(
                outgoing,
                PathAndQuery::from_static("/coalescer.v1.Coalescer/WriteStream"),
                Raw,
            )
            .await
        };
        let mut responses = match tokio::time::timeout(SILENCE, opening).await {
            Ok(Ok(responses)) => responses.into_inner(),
            Ok(Err(status)) => return unsent(&status),
            Err(_) => return Failure::Unsent(Error::unavailable("no answer")),
        };
        let mut last_id = 0;
        loop {
            self.pack(&mut last_id, |request| _ = requests.send(request));
            tokio::select! {
                biased;
                response = responses.message() => match response {
                    Ok(Some(response)) => match Response::read(&response) {
                        Some(response) => self.answer(response),
                        None => return Failure::Unanswered(Error::unavailable("a response is malformed")),
                    },
                    Ok(None) => return Failure::Unanswered(Error::unavailable("the stream has ended")),
                    Err(status) => return Failure::Unanswered(from_status(&status).unwrap_or_else(|cause| cause)),
                },
                count = self.calls.recv_many(&mut self.queued, usize::MAX) => {
                    if count == 0 {
                        return Failure::Unanswered(Error::closed());
                    }
                    // Callers that one response has woken get to join the same request.
                    tokio::task::yield_now().await;
                    self.queued.extend(std::iter::from_fn(|| self.calls.try_recv().ok()));
                }
            }
        }
    }

    fn pack(&mut self, last_id: &mut u64, mut send: impl FnMut(Vec<u8>)) {
        self.queued.retain(|(_, reply)| !reply.is_closed());
        if self.unanswered.len() >= UNANSWERED {
            return;
        }
        self.queued.sort_unstable_by(|(a, _), (b, _)| a.order().cmp(&b.order()));
        let mut queued = self.queued.drain(..).peekable();
        while let Some((mut call, reply)) = queued.next() {
            if let Sharing::Of(record) = &call.sharing {
                let (unanswered, behind) = self.records.entry(*record).or_default();
                if *unanswered >= UNANSWERED_PER_RECORD {
                    if behind.len() == behind.capacity() {
                        behind.retain(|(_, reply)| !reply.is_closed());
                    }
                    behind.push((call, reply));
                    continue;
                }
                *unanswered += 1;
            }
            let mut callers = vec![(call.count, reply)];
            while let Some((next, reply)) = queued.next_if(|(next, _)| call.can_take(next)) {
                callers.push((next.count, reply));
                call.count += next.count;
                call.bytes.extend_from_slice(&next.bytes);
            }
            *last_id += 1;
            self.unanswered.insert(*last_id, (call.sharing.clone(), callers));
            send(self.producer.request(call, *last_id));
        }
    }

    fn answer(&mut self, mut response: Response) {
        let Some((sharing, callers)) = self.unanswered.remove(&response.request_id) else { return };
        for (count, reply) in callers {
            let _ = reply.send(Ok(response.take(count)));
        }
        if let Sharing::Of(record) = sharing
            && let Some((unanswered, behind)) = self.records.remove(&record)
        {
            self.queued.extend(behind);
            self.records.extend((unanswered > 1).then(|| (record, (unanswered - 1, Vec::new()))));
        }
    }
}
