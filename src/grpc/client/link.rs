//! One write stream, which concurrent calls share: those that arrive together go as one request.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use futures::stream;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tonic::Status;

use super::instance::{SILENCE, Stub};
use crate::{
    Ack, Error, ErrorKind, RecordId, Result,
    clock::random,
    grpc::{error::from_status, pb, update::from_ack, value::from_duration},
};

/// Calls share a request up to these sizes.
pub const REQUEST_UPDATES: usize = 4096;
pub const REQUEST_BYTES: usize = 1 << 20;

/// Whom a call can share a request with, whose response waits for its slowest update.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Company {
    Any,
    /// It waits for the store, so only with calls that wait for the same record.
    Of(RecordId),
    None,
}

/// One try at sending some updates.
pub struct Call {
    /// Numbered, in rising order.
    pub updates: Vec<pb::Update>,
    pub bytes: usize,
    pub ack: Ack,
    pub is_atomic: bool,
    pub company: Company,
    pub resent_after: Option<Duration>,
}

#[derive(Clone)]
pub enum Failure {
    /// The service did not take the request, and says why.
    Refused(Error),
    Unsent(Error),
    Unanswered(Error),
}

pub type Answer = Result<Vec<pb::Result>, Failure>;
type Queued = (Call, oneshot::Sender<Answer>);

pub struct Link {
    producer: Arc<Producer>,
    queue: mpsc::UnboundedSender<Queued>,
}

struct Producer {
    name: String,
    /// The last number given out, and the first of each call that may still be sent.
    numbers: Mutex<(u64, BTreeSet<u64>)>,
}

/// Sequence numbers, which the service remembers for as long as this lives.
pub struct Numbers<'a> {
    pub first: u64,
    producer: &'a Producer,
}

impl Drop for Numbers<'_> {
    fn drop(&mut self) {
        self.producer.numbers.lock().1.remove(&self.first);
    }
}

impl Producer {
    fn request(&self, call: Call, request_id: u64) -> pb::WriteRequest {
        let floor = self.numbers.lock().1.first().copied().unwrap_or(0);
        let producer = pb::Producer {
            name: self.name.clone(),
            floor,
            resent_after: call.resent_after.map(from_duration),
        };
        pb::WriteRequest {
            updates: call.updates,
            ack: from_ack(call.ack),
            atomic: call.is_atomic,
            producer: Some(producer),
            // Waiting for room would stall the other callers. Each waits here, by itself.
            max_wait: Some(Default::default()),
            request_id,
        }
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
    pub fn start(stub: Stub) -> Result<Self> {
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
            }
            .run(stub),
        );
        Ok(Self { producer, queue })
    }

    pub fn numbers(&self, count: usize) -> Numbers<'_> {
        let mut numbers = self.producer.numbers.lock();
        let first = numbers.0 + 1;
        numbers.0 += count as u64;
        numbers.1.insert(first);
        Numbers { first, producer: &self.producer }
    }

    pub async fn send(&self, call: Call, stub: &Stub) -> Answer {
        // Apart from the stream, which it would hold up, or end if it is over the service's limit.
        if call.bytes > REQUEST_BYTES {
            let request = self.producer.request(call, 0);
            return match stub.clone().write(request).await.map_err(|status| from_status(&status)) {
                Ok(response) => Ok(response.into_inner().results),
                Err(Ok(verdict)) => Err(Failure::Refused(verdict)),
                Err(Err(cause)) => Err(Failure::Unanswered(cause)),
            };
        }
        let (reply, answer) = oneshot::channel();
        self.queue.send((call, reply)).map_err(|_| Failure::Refused(Error::closed()))?;
        answer.await.unwrap_or_else(|_| Err(Failure::Unanswered(Error::closed())))
    }
}

struct Carrier {
    producer: Arc<Producer>,
    calls: mpsc::UnboundedReceiver<Queued>,
    queued: Vec<Queued>,
    /// By request, its callers, each with its number of updates.
    unanswered: HashMap<u64, Vec<(usize, oneshot::Sender<Answer>)>>,
}

impl Carrier {
    async fn run(mut self, mut stub: Stub) {
        while self.calls.recv_many(&mut self.queued, usize::MAX).await > 0 {
            let failure = self.carry(&mut stub).await;
            let unanswered =
                self.unanswered.drain().flat_map(|(_, callers)| callers).map(|(_, reply)| reply);
            for reply in unanswered.chain(self.queued.drain(..).map(|(_, reply)| reply)) {
                let _ = reply.send(Err(failure.clone()));
            }
        }
    }

    /// Opens a stream, and uses it until it fails.
    async fn carry(&mut self, stub: &mut Stub) -> Failure {
        let (requests, mut outgoing) = mpsc::unbounded_channel();
        let opening =
            stub.write_stream(stream::poll_fn(move |context| outgoing.poll_recv(context)));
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
                    Ok(Some(response)) => self.answer(response),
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

    fn pack(&mut self, last_id: &mut u64, mut send: impl FnMut(pb::WriteRequest)) {
        let order = |(call, _): &Queued| {
            (call.company.clone(), call.ack, call.updates.first().map(|first| first.sequence))
        };
        self.queued.sort_unstable_by_key(order);
        let mut queued = self.queued.drain(..).filter(|(_, reply)| !reply.is_closed()).peekable();
        while let Some((mut call, reply)) = queued.next() {
            let mut callers = vec![(call.updates.len(), reply)];
            while let Some((next, reply)) = queued.next_if(|(next, _)| {
                (&next.company, next.ack) == (&call.company, call.ack)
                    && call.company != Company::None
                    && call.updates.len() + next.updates.len() <= REQUEST_UPDATES
                    && call.bytes + next.bytes <= REQUEST_BYTES
            }) {
                callers.push((next.updates.len(), reply));
                call.bytes += next.bytes;
                call.updates.extend(next.updates);
            }
            *last_id += 1;
            self.unanswered.insert(*last_id, callers);
            send(self.producer.request(call, *last_id));
        }
    }

    fn answer(&mut self, response: pb::WriteResponse) {
        let mut results = response.results.into_iter();
        for (count, reply) in self.unanswered.remove(&response.request_id).unwrap_or_default() {
            let _ = reply.send(Ok(results.by_ref().take(count).collect()));
        }
    }
}
