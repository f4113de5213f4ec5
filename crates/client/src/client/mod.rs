//! The client, with the embedded handle's methods.

mod api;
mod call;
mod fleet;
mod instance;
mod link;
mod portion;
mod position;
pub mod status;
mod wire;
mod write;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use coalescer_engine::{Ack, Api, Origin, Read, Receipt, Stats, hotkeys::Top, only};
use coalescer_model::{
    DeadLetter, Error, ErrorKind, PushWith, Record, RecordId, Result, Update, Value, config,
};
use futures::future::{OptionFuture, join_all, try_join_all};

pub use self::wire::{SPARE_TOKEN, Stub, Wire, connect};
use self::{
    fleet::{Fleet, Map},
    instance::Instance,
    portion::Portion,
};
use crate::grpc::{limits::MAX_UPDATES, value};

/// A client of one or more running services. Clones are cheap and share its connections.
///
/// Concurrent calls travel together. After a lost connection it reconnects and resends, and each
/// update still counts once. With several instances, each record has one that it always goes to.
/// If they are a cluster, it finds the others, sends each record to its owner, and fails over.
///
/// ```no_run
/// # mod coalescer { pub use coalescer_client::*; pub use coalescer_model::*; }
/// # async fn example() -> coalescer::Result<()> {
/// use coalescer::{Client, Update};
///
/// let client = Client::to(["127.0.0.1:7420"])?;
/// client.write(Update::new("post:42").incr("likes", 1)).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Client {
    /// The servers as they were named, which hold until a cluster is found behind them.
    listed: Arc<Map>,
    /// A client of one chosen instance has none.
    fleet: Option<Arc<Fleet>>,
    is_closed: Arc<AtomicBool>,
    ack: Ack,
    max_wait: Option<Duration>,
    answer_wait: Option<Duration>,
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Client")
            .field("servers", &Vec::from_iter(self.addresses()))
            .field("ack", &self.ack)
            .finish()
    }
}

impl Client {
    /// A client of these instances, each as `HOST:PORT`, with the default settings.
    pub fn to<S: Into<String>>(servers: impl IntoIterator<Item = S>) -> Result<Self> {
        let mut settings = config::Client::default();
        settings.servers = servers.into_iter().map(Into::into).collect();
        Self::new(&settings)
    }

    /// A client on the current Tokio runtime. It connects on first use.
    pub fn new(settings: &config::Client) -> Result<Self> {
        tokio::runtime::Handle::try_current().map_err(Error::config)?;
        if settings.servers.is_empty() {
            return Err(Error::config("client: name at least one server"));
        }
        let instances =
            settings.servers.iter().map(|server| Instance::new(server, settings).map(Arc::new));
        let instances = instances.collect::<Result<Arc<[_]>>>()?;
        if instances
            .iter()
            .enumerate()
            .any(|(n, it)| instances[..n].iter().any(|other| other.address == it.address))
        {
            return Err(Error::config("client: a server is named twice"));
        }
        let fleet = Some(Fleet::new(instances.clone(), settings));
        Ok(Self {
            listed: Map::listed(instances),
            fleet,
            is_closed: Arc::default(),
            ack: Ack::default(),
            max_wait: None,
            answer_wait: None,
        })
    }

    /// A client whose writes are acknowledged at this level.
    #[must_use]
    pub fn with_ack(&self, ack: Ack) -> Self {
        Self { ack, ..self.clone() }
    }

    /// A client whose writes wait at most this long for room, and then get `RecordFull` or `BufferFull`.
    ///
    /// Unless it is zero, it also bounds the wait for the store's answer to a limit. That update is
    /// then withdrawn and gets `Unavailable`, once the store is certain not to have applied it.
    #[must_use]
    pub fn with_max_wait(&self, max_wait: Duration) -> Self {
        let answer_wait = Some(max_wait).filter(|&it| it < Duration::from_secs(u32::MAX.into()));
        Self { max_wait: Some(max_wait), answer_wait, ..self.clone() }
    }

    /// For an input, which must keep its order.
    pub(crate) fn without_withdrawals(&self) -> Self {
        Self { answer_wait: None, ..self.clone() }
    }

    /// Each instance's address, with a client of that instance alone.
    pub fn instances(&self) -> impl Iterator<Item = (&str, Self)> {
        self.listed.instances.iter().map(|it| {
            (
                &*it.address,
                Self { listed: Map::listed([it.clone()].into()), fleet: None, ..self.clone() },
            )
        })
    }

    fn addresses(&self) -> impl Iterator<Item = &str> {
        self.listed.instances.iter().map(|instance| &*instance.address)
    }

    fn map(&self) -> Arc<Map> {
        self.fleet.as_ref().and_then(Fleet::map).unwrap_or_else(|| self.listed.clone())
    }

    async fn settled_map(&self) -> Arc<Map> {
        let found = OptionFuture::from(self.fleet.as_ref().map(Fleet::settled_map)).await;
        found.flatten().unwrap_or_else(|| self.listed.clone())
    }

    async fn fresh_map(&self) -> Option<Arc<Map>> {
        self.fleet.as_ref()?.fresh_map().await
    }

    #[inline]
    fn check(&self, update: &Update) -> Result<()> {
        if self.is_closed.load(Ordering::Relaxed) {
            return Err(Error::closed());
        }
        update.validate()?;
        update.check_size()
    }

    /// Writes one update. If the future is dropped, the update is accepted whole or not at all.
    pub async fn write(&self, update: Update) -> Result<Receipt> {
        only(self.write_batch([update]).await)
    }

    /// Like [`write`](Self::write), without waiting for room.
    pub async fn try_write(&self, update: Update) -> Result<Receipt> {
        self.with_max_wait(Duration::ZERO).write(update).await
    }

    /// Each update's result so far, and each instance's portion of the valid ones. In a cluster, a
    /// last portion has those whose owner cannot be reached.
    fn divide(
        &self,
        updates: impl IntoIterator<Item = Update>,
        map: &Map,
    ) -> (Vec<Result<Receipt>>, Vec<Portion>) {
        let (mut updates, count) = (updates.into_iter(), map.instances.len());
        let mut results = Vec::with_capacity(updates.size_hint().0);
        let portion = || Portion::new(results.capacity() / count);
        let mut portions = Vec::from_iter(std::iter::repeat_with(portion).take(count));
        portions.extend(map.is_cluster().then(Portion::detour));
        // By reference, since an update is large.
        while let Some(update) = &updates.next() {
            let checked = self.check(update);
            if checked.is_ok() {
                let place = map.owners.place(&update.record);
                let portion = &mut portions[map.reached[place].unwrap_or(count)];
                portion.place = place;
                portion.push(results.len(), update);
            }
            match checked {
                Ok(()) => results.push_with(|| Ok(Receipt::default())),
                Err(error) => results.push(Err(error)),
            }
        }
        (results, portions)
    }

    /// Writes updates in order, and gives a result for each. One that is refused stops no other.
    pub async fn write_batch(
        &self,
        updates: impl IntoIterator<Item = Update>,
    ) -> Vec<Result<Receipt>> {
        self.write_from(None, updates).await
    }

    /// The updates have the numbers that `input` gives them, if there is one.
    #[doc(hidden)]
    pub async fn write_from(
        &self,
        input: Option<&Origin>,
        updates: impl IntoIterator<Item = Update>,
    ) -> Vec<Result<Receipt>> {
        let map = self.map();
        let (mut results, portions) = self.divide(updates, &map);
        let mut portions = Vec::from_iter(
            map.instances.iter().cycle().zip(portions).filter(|(_, it)| !it.is_empty()),
        );
        let noted = match portions.pop() {
            Some((only, portion)) if portions.is_empty() => {
                self.deliver(only, portion, false, input).await
            }
            last => {
                let mut deliveries = Vec::new();
                for (instance, portion) in portions.into_iter().chain(last) {
                    deliveries.push(self.deliver(instance, portion, false, input));
                }
                join_all(deliveries).await.concat()
            }
        };
        noted.into_iter().for_each(|(place, result)| results[place] = result);
        results
    }

    /// Accepts all of up to 10,000 updates or none. Unless the store judges them, their records
    /// must all go to one instance, or lie in one shard of a cluster.
    pub async fn write_atomic(
        &self,
        updates: impl IntoIterator<Item = Update>,
    ) -> Result<Vec<Receipt>> {
        let updates = Vec::from_iter(updates.into_iter().enumerate());
        let map = self.settled_map().await;
        let Some((_, first)) = updates.first() else { return Ok(Vec::new()) };
        let owner = map.owners.place(&first.record);
        for (place, update) in &updates {
            self.check(update).map_err(|error| error.of_update(*place))?;
        }
        let spans =
            !map.is_cluster() && updates.iter().any(|it| map.owners.place(&it.1.record) != owner);
        let asks = updates.iter().any(|(_, it)| it.patch.asks() || it.is_returning);
        if updates.len() > MAX_UPDATES || spans && !asks {
            return Err(Error::invalid(format_args!(
                "an atomic batch holds up to {MAX_UPDATES} updates for one instance; see Client::instances"
            )));
        }
        let mut portion = Portion::new(updates.len());
        (portion.place, portion.spans_instances) = (owner, spans);
        let mut receipts = vec![Receipt::default(); updates.len()];
        updates.into_iter().for_each(|(place, update)| portion.push(place, &update));
        for (place, result) in self.deliver(map.instance(owner), portion, true, None).await {
            receipts[place] = result?;
        }
        Ok(receipts)
    }

    /// Subtracts `amount` from a field if at least that much is left, and says whether it did.
    pub async fn take(
        &self,
        record: impl Into<RecordId>,
        field: &str,
        amount: impl Into<Value>,
    ) -> Result<bool> {
        Ok(self.write(Update::new(record).take(field, amount)).await?.granted() == Some(true))
    }

    /// The record with its instance's pending updates laid over it, or `None` if it has no fields.
    pub async fn get(&self, record: impl Into<RecordId>) -> Result<Option<Record>> {
        self.get_with(record, &Read::default()).await
    }

    /// Like [`get`](Self::get), but fresh, or of some fields only.
    pub async fn get_with(
        &self,
        record: impl Into<RecordId>,
        how: &Read,
    ) -> Result<Option<Record>> {
        Ok(self.get_many([record], how).await?.pop().flatten())
    }

    /// Reads several records at once, each as of its own moment, and gives them in order.
    pub async fn get_many<R: Into<RecordId>>(
        &self,
        records: impl IntoIterator<Item = R>,
        how: &Read,
    ) -> Result<Vec<Option<Record>>> {
        let records: Vec<RecordId> = records.into_iter().map(Into::into).collect();
        let (map, mut portions, mut found) =
            (self.map(), Vec::<(&Arc<Instance>, _, Vec<_>)>::new(), Vec::new());
        for id in records {
            id.validate()?;
            let place = map.owners.place(&id);
            let instance = map.instance(place);
            match portions.iter_mut().find(|(other, ..)| Arc::ptr_eq(other, instance)) {
                Some((.., portion)) => portion.push((found.len(), id)),
                None => portions.push((instance, place, vec![(found.len(), id)])),
            }
            found.push(None);
        }
        // To the service, no fields means all of them.
        if how.fields.as_ref().is_some_and(|fields| fields.is_empty()) {
            return Ok(found);
        }
        let mut reads = Vec::new();
        for (instance, place, portion) in &portions {
            reads.push(self.read(instance, *place, portion, how));
        }
        for ((.., portion), records) in portions.iter().zip(try_join_all(reads).await?) {
            for ((place, _), record) in portion.iter().zip(records) {
                found[*place] = value::to_record(record)?;
            }
        }
        Ok(found)
    }

    /// Estimates the members that a distinct count has in any of these records. A member of several
    /// counts once, whichever instances have them.
    pub async fn count_distinct<R: Into<RecordId>>(
        &self,
        records: impl IntoIterator<Item = R>,
        field: &str,
    ) -> Result<u64> {
        Api::count_distinct(self, records.into_iter().map(Into::into).collect(), field).await
    }

    /// Ends when everything that the instances have accepted so far is stored or a dead letter.
    pub async fn flush(&self) -> Result<()> {
        Api::flush(self).await
    }

    /// Refuses new writes on this client, and [flushes](Self::flush). The services go on.
    pub async fn shutdown(&self, deadline: Duration) -> Result<()> {
        self.is_closed.store(true, Ordering::Relaxed);
        let late = |_| {
            Err(Error::new(
                ErrorKind::TimedOut,
                "not all is stored yet; the service keeps the rest",
            ))
        };
        tokio::time::timeout(deadline, self.flush()).await.unwrap_or_else(late)
    }

    /// The statistics of all instances, taken together.
    pub async fn stats(&self) -> Result<Stats> {
        Api::stats(self).await
    }

    /// The hottest and the largest records of all instances.
    pub async fn top(&self) -> Result<Top> {
        Api::top(self).await
    }

    /// Up to `limit` dead letters with an id above `after`, oldest first.
    ///
    /// Like the two methods below, it needs a cluster, or a client of [one instance](Self::instances).
    pub async fn dead_letters(&self, after: u64, limit: usize) -> Result<Vec<DeadLetter>> {
        Api::dead_letters(self, after, limit).await
    }

    /// Sends each of these dead letters again, as a new update.
    pub async fn retry_dead_letters(&self, ids: &[u64]) -> Result<()> {
        Api::retry_dead_letters(self, ids).await
    }

    /// Whether it has several servers that are not known to be a cluster.
    #[doc(hidden)]
    pub async fn is_fleet(&self) -> bool {
        self.sole_instance().await.is_err()
    }

    /// Discards these dead letters.
    pub async fn drop_dead_letters(&self, ids: &[u64]) -> Result<()> {
        Api::drop_dead_letters(self, ids).await
    }
}
