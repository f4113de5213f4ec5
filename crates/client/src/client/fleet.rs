//! Finds out whether the servers are a cluster, and who owns each of its shards.
//!
//! Any instance of a cluster takes any call, so what is known here only saves a hop, and finds an
//! instance that lives.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use coalescer_model::{
    config,
    route::{self, Owners},
};
use futures::{
    FutureExt,
    future::{join_all, select_ok},
};
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use super::instance::Instance;
use crate::grpc::pb;

/// How old what is known may be while calls succeed, and once one has failed.
const FRESH: Duration = Duration::from_secs(2);
const FRESH_AFTER_FAILURE: Duration = Duration::from_millis(100);
/// How long an instance has to say that it lives.
const ANSWER: Duration = Duration::from_secs(1);

pub struct Fleet {
    servers: Arc<[Arc<Instance>]>,
    settings: config::Client,
    runtime: tokio::runtime::Handle,
    known: Mutex<Known>,
    /// Held while the instances are asked.
    asking: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Known {
    is_no_cluster: bool,
    map: Option<Arc<Map>>,
    /// When the last round of asking began, or was set off.
    asked: Option<Instant>,
}

/// The owners, each with the connection that leads to it.
pub struct Map {
    pub owners: Owners,
    /// In a cluster, those that have answered. The first takes the shards of the others.
    pub instances: Arc<[Arc<Instance>]>,
    /// By place, which of them it is. `None` if the owner cannot be reached from here.
    pub reached: Vec<Option<usize>>,
}

impl Map {
    fn new(owners: Owners, instances: Arc<[Arc<Instance>]>) -> Arc<Self> {
        let find = |address: &String| instances.iter().position(|it| it.address == *address);
        let reached = owners.addresses().iter().map(find).collect();
        Arc::new(Self { owners, instances, reached })
    }

    pub fn listed(instances: Arc<[Arc<Instance>]>) -> Arc<Self> {
        Self::new(
            Owners::Listed(instances.iter().map(|it| it.address.clone()).collect()),
            instances,
        )
    }

    pub fn is_cluster(&self) -> bool {
        matches!(self.owners, Owners::Shards(_))
    }

    /// A place of an older map may be none of this one.
    pub fn instance(&self, place: usize) -> &Arc<Instance> {
        &self.instances[self.reached.get(place).copied().flatten().unwrap_or(0)]
    }
}

impl Fleet {
    pub fn new(servers: Arc<[Arc<Instance>]>, settings: &config::Client) -> Arc<Self> {
        Arc::new(Self {
            servers,
            settings: settings.clone(),
            runtime: tokio::runtime::Handle::current(),
            known: Default::default(),
            asking: Default::default(),
        })
    }

    /// `None` outside a cluster, and until one is known. It never waits.
    #[inline]
    pub fn map(self: &Arc<Self>) -> Option<Arc<Map>> {
        let mut known = self.known.lock();
        if !known.is_no_cluster && known.asked.is_none_or(|at| at.elapsed() > FRESH) {
            let set_off = Some(Instant::now());
            known.asked = set_off;
            self.ask_if(move |known| known.asked == set_off);
        }
        known.map.clone()
    }

    /// Like [`map`](Self::map), but asks first if the kind of the servers is not known yet.
    pub async fn settled_map(self: &Arc<Self>) -> Option<Arc<Map>> {
        match self.map() {
            None if self.servers.len() > 1 => self.fresh_map().await,
            map => map,
        }
    }

    /// For a call that has failed.
    pub async fn fresh_map(self: &Arc<Self>) -> Option<Arc<Map>> {
        let began = Instant::now();
        let is_stale = move |known: &Known| {
            known.asked.is_none_or(|at| at + FRESH_AFTER_FAILURE < began)
                || known.map.is_none() && began.elapsed() < FRESH_AFTER_FAILURE
        };
        if !self.known.lock().is_no_cluster {
            _ = self.ask_if(is_stale).await;
        }
        self.known.lock().map.clone()
    }

    /// It takes its turn in a task, since a call that is polled no more, as in an event loop that
    /// has stopped, would keep that from all others.
    fn ask_if(
        self: &Arc<Self>,
        is_needed: impl FnOnce(&Known) -> bool + Send + 'static,
    ) -> JoinHandle<()> {
        let this = self.clone();
        self.runtime.spawn(async move {
            let _turn = this.asking.lock().await;
            if Some(this.known.lock()).is_some_and(|it| !it.is_no_cluster && is_needed(&it)) {
                this.ask().await;
            }
        })
    }

    async fn ask(&self) {
        let before = self.known.lock().map.clone();
        let known = before.iter().flat_map(|map| map.instances.iter());
        let mut all = Vec::from_iter(self.servers.iter().chain(known).cloned());
        let mut addresses = BTreeSet::new();
        all.retain(|it| addresses.insert(it.address.clone()));
        let first = select_ok(all.iter().map(|it| owners(it.clone()).boxed())).await;
        let map = match first.map(|(first, _)| first) {
            Err(()) => before,
            Ok((_, owners)) if owners.is_empty() => return self.known.lock().is_no_cluster = true,
            Ok((first, owners)) => Some(self.reach(first, &all, &owners).await),
        };
        *self.known.lock() = Known { is_no_cluster: false, map, asked: Some(Instant::now()) };
    }

    /// An owner may be dead, or known only behind a load balancer.
    async fn reach(
        &self,
        first: Arc<Instance>,
        known: &[Arc<Instance>],
        named: &[String],
    ) -> Arc<Map> {
        let scheme = route::split(&self.settings.servers[0]).0;
        let others = BTreeSet::from_iter(named.iter().filter(|it| **it != first.address));
        let others = others.into_iter().filter_map(|address| {
            let new = || {
                Instance::new(&format!("{scheme}://{address}"), &self.settings).ok().map(Arc::new)
            };
            known.iter().find(|it| it.address == *address).cloned().or_else(new)
        });
        // What answers at an address must be of this cluster, as `localhost` might not be.
        let answers = join_all(others.map(owners)).await.into_iter().flatten();
        let is_same =
            |its: &[String]| its.len() == named.len() && its.iter().zip(named).any(|(a, b)| a == b);
        let live = answers.filter(|(_, its)| is_same(its)).map(|(instance, _)| instance);
        Map::new(Owners::Shards(named.into()), [first.clone()].into_iter().chain(live).collect())
    }
}

/// The instance, with the owners that it knows of. Outside a cluster there are none.
async fn owners(instance: Arc<Instance>) -> Result<(Arc<Instance>, Vec<String>), ()> {
    let mut stub = instance.stub();
    match tokio::time::timeout(ANSWER, stub.get_owners(pb::GetOwnersRequest {})).await {
        Ok(Ok(response)) if response.get_ref().owners.len() <= route::MOST_SHARDS.into() => {
            Ok((instance, response.into_inner().owners))
        }
        _ => Err(()),
    }
}
