//! The servers that a URL leads to, and which of them has each slot.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU16, Ordering::Relaxed},
    },
};

use futures::{StreamExt, stream::FuturesUnordered};
use parking_lot::RwLock;
use redis::{RedisConnectionInfo, Value};

use super::{
    keys::SLOTS,
    node::{Access, Node, certificates},
    reply,
};
use crate::{Config, Error, ErrorKind, Result, config::Tls, sink::address::Address};

pub struct Nodes {
    pub name: String,
    pub is_cluster: bool,
    pub access: Access,
    /// The seeds come first. It only grows, so a place in it names a node for good.
    all: RwLock<Vec<Arc<Node>>>,
    owners: Vec<AtomicU16>,
    is_stale: AtomicBool,
    refreshing: tokio::sync::Mutex<()>,
}

impl Nodes {
    pub fn new(scheme: &str, url: &str, config: &Config) -> Result<Self> {
        let (address, is_cluster) = (Address::parse(url, 6379)?, scheme.ends_with("+cluster"));
        let database =
            if address.path.is_empty() { Some(0) } else { address.path.parse::<u16>().ok() };
        let Some(database) = database
            .filter(|&database| if is_cluster { database == 0 } else { address.hosts.len() == 1 })
        else {
            return Err(Error::config(
                "sink: expected redis://HOST:PORT/DATABASE or redis+cluster://HOST:PORT,HOST:PORT",
            ));
        };
        let is_tls = scheme.starts_with("rediss");
        if !is_tls && config.sink_tls != Tls::default() {
            return Err(Error::config(format_args!(
                "sink: [sink_tls] is set, but {scheme}:// is plain text; use {}://, or remove the section",
                scheme.replace("redis", "rediss")
            )));
        }
        let mut login = RedisConnectionInfo::default();
        // Without a password the client would not log in, and so act as the default user.
        if address.user.is_some() || address.password.is_some() {
            login = login.set_password(address.password.as_ref().map_or("", |it| it.expose()));
        }
        let access = Access {
            login: address.user.iter().fold(login, RedisConnectionInfo::set_username),
            database,
            is_cluster,
            tls: is_tls.then(|| certificates(&config.sink_tls)).transpose()?,
            response_timeout: config.store_timeout / 3 * 2,
        };
        let name = match is_cluster {
            true => format!("redis+cluster://{}", address.spelled_hosts()),
            false => format!("redis://{}/{database}", address.spelled_hosts()),
        };
        let nodes = Self {
            name,
            is_cluster,
            access,
            all: RwLock::default(),
            owners: (0..if is_cluster { SLOTS } else { 1 }).map(|_| 0.into()).collect(),
            is_stale: is_cluster.into(),
            refreshing: Default::default(),
        };
        address.hosts.into_iter().try_for_each(|host| nodes.place(host).map(drop))?;
        Ok(nodes)
    }

    fn place(&self, host: (String, u16)) -> Result<u16> {
        let mut all = self.all.write();
        if let Some(place) = all.iter().position(|node| node.host == host) {
            return Ok(place as u16);
        }
        all.push(Arc::new(Node::new(host, self.access.clone())?));
        Ok(all.len() as u16 - 1)
    }

    /// The place of the node that has this slot. Outside a cluster, the only slot is 0.
    pub fn owner(&self, slot: u16) -> u16 {
        self.owners[usize::from(slot)].load(Relaxed)
    }

    pub fn at(&self, place: u16) -> Arc<Node> {
        self.all.read()[usize::from(place)].clone()
    }

    /// Each with one of its slots.
    pub fn masters(&self) -> Vec<(u16, Arc<Node>)> {
        let slots = (0..self.owners.len() as u16).map(|slot| (self.owner(slot), slot));
        BTreeMap::from_iter(slots).into_iter().map(|(place, slot)| (slot, self.at(place))).collect()
    }

    pub fn suspect_slots(&self) {
        self.is_stale.store(self.is_cluster, Relaxed);
    }

    /// The slot and the place that a `MOVED` or an `ASK` names, as `SLOT HOST:PORT`.
    pub fn target(&self, details: &str, from: &Node) -> Option<(usize, u16)> {
        let (slot, address) = details.split_once(' ').filter(|_| self.is_cluster)?;
        let (host, port) = address.rsplit_once(':')?;
        Some((slot.parse().ok()?, self.place(from.resolve(host, port.parse().ok()?)).ok()?))
    }

    /// Follows a `MOVED`.
    pub fn moved(&self, details: &str, from: &Node) {
        self.suspect_slots();
        if let Some((slot, place)) = self.target(details, from) {
            self.owners.get(slot).into_iter().for_each(|owner| owner.store(place, Relaxed));
        }
    }

    /// The first node to answer is believed. Of the failures, one that waiting cannot mend is told.
    async fn ask_for_slots(&self) -> Result<(Value, Arc<Node>)> {
        let ask = async |node: Arc<Node>| {
            let slots = redis::cmd("CLUSTER").arg("SLOTS").clone();
            let ranges = node.ask(&mut node.connect().await?, &slots).await?;
            Ok::<_, Error>((ranges.map_err(|error| node.refusal(&error))?, node))
        };
        let mut asks: FuturesUnordered<_> = self.all.read().iter().cloned().map(ask).collect();
        let mut failure = Error::unavailable("Redis: no node answers");
        while let Some(answer) = asks.next().await {
            match answer {
                Ok(answer) => return Ok(answer),
                Err(error) if failure.kind() != ErrorKind::Config => failure = error,
                Err(_) => {}
            }
        }
        Err(failure)
    }

    /// Asks for the slots if they are in doubt, and no other caller is asking.
    pub async fn refresh(&self) -> Result<()> {
        if !self.is_stale.load(Relaxed) {
            return Ok(());
        }
        let Ok(_turn) = self.refreshing.try_lock() else { return Ok(()) };
        let (ranges, node) = self.ask_for_slots().await?;
        self.is_stale.store(false, Relaxed);
        let mut places = BTreeMap::new();
        for range in reply::items(&ranges) {
            let [Value::Int(first), Value::Int(last), master, ..] = reply::items(range) else {
                continue;
            };
            let [host, Value::Int(port), ..] = reply::items(master) else { continue };
            let host = node.resolve(&String::from_utf8_lossy(reply::bytes(host)), *port as u16);
            let place = places.entry(host.clone()).or_insert_with(|| self.place(host)).clone()?;
            let owners = self.owners.get(*first as usize..=*last as usize).unwrap_or_default();
            owners.iter().for_each(|owner| owner.store(place, Relaxed));
        }
        Ok(())
    }
}
