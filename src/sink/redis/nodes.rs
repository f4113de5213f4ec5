//! Connections to one server or to a cluster, and which node has each slot.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU16, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::future::select_ok;
use parking_lot::{Mutex, RwLock};
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, ConnectionAddr, IntoConnectionInfo,
    RedisConnectionInfo, TlsCertificates, Value, aio::MultiplexedConnection,
};

use super::{keys::SLOTS, reply, script};
use crate::{Config, Error, Result, config::Tls, sink::address::Address};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

pub fn unavailable(error: impl std::fmt::Display) -> Error {
    Error::unavailable(format_args!("Redis: {error}"))
}

pub struct Node {
    host: (String, u16),
    client: Client,
    options: AsyncConnectionConfig,
    connection: Mutex<Option<MultiplexedConnection>>,
}

impl Node {
    pub async fn connect(&self) -> Result<MultiplexedConnection> {
        self.client
            .get_multiplexed_async_connection_with_config(&self.options)
            .await
            .map_err(unavailable)
    }

    /// The shared connection, on which the scripts are loaded.
    pub async fn connection(&self) -> Result<MultiplexedConnection> {
        if let Some(connection) = &*self.connection.lock() {
            return Ok(connection.clone());
        }
        let mut connection = self.connect().await?;
        for script in [&script::READ, &script::WRITE] {
            script.load_async(&mut connection).await.map_err(unavailable)?;
        }
        Ok(self.connection.lock().insert(connection).clone())
    }

    /// Makes the next use connect anew, which also looks up the host's name again.
    pub fn disconnect(&self) {
        *self.connection.lock() = None;
    }

    /// Runs a rare command on a connection of its own, which needs no scripts.
    pub async fn query(&self, command: &redis::Cmd) -> Result<Value> {
        command.query_async(&mut self.connect().await?).await.map_err(unavailable)
    }
}

pub struct Nodes {
    pub name: String,
    pub is_cluster: bool,
    login: RedisConnectionInfo,
    tls: Option<TlsCertificates>,
    response_timeout: Duration,
    /// The seeds come first. It only grows, so a place in it names a node for good.
    all: RwLock<Vec<Arc<Node>>>,
    owners: Vec<AtomicU16>,
    is_stale: AtomicBool,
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
        let mut login = RedisConnectionInfo::default().set_db(database.into());
        login = address.user.iter().fold(login, RedisConnectionInfo::set_username);
        login = address
            .password
            .iter()
            .fold(login, |login, password| login.set_password(password.expose()));
        let name = match is_cluster {
            true => format!("redis+cluster://{}", address.spelled_hosts()),
            false => format!("redis://{}/{database}", address.spelled_hosts()),
        };
        let nodes = Self {
            name,
            is_cluster,
            login,
            tls: scheme
                .starts_with("rediss")
                .then(|| certificates(&config.sink_tls))
                .transpose()?,
            response_timeout: config.store_timeout / 3 * 2,
            all: RwLock::default(),
            owners: (0..if is_cluster { SLOTS } else { 1 }).map(|_| 0.into()).collect(),
            is_stale: is_cluster.into(),
        };
        address.hosts.into_iter().try_for_each(|host| nodes.place(host).map(drop))?;
        Ok(nodes)
    }

    fn place(&self, host: (String, u16)) -> Result<u16> {
        let mut all = self.all.write();
        if let Some(place) = all.iter().position(|node| node.host == host) {
            return Ok(place as u16);
        }
        let (name, port) = host.clone();
        let info = |address: ConnectionAddr| {
            Ok(address.into_connection_info()?.set_redis_settings(self.login.clone()))
        };
        let client = match &self.tls {
            None => info(ConnectionAddr::Tcp(name, port)).and_then(Client::open),
            Some(tls) => {
                info(ConnectionAddr::TcpTls { host: name, port, insecure: false, tls_params: None })
                    .and_then(|info| Client::build_with_tls(info, tls.clone()))
            }
        };
        let client = client.map_err(|error| Error::config(format_args!("sink: {error}")))?;
        let options = AsyncConnectionConfig::new().set_connection_timeout(Some(CONNECT_TIMEOUT));
        let options = options.set_response_timeout(Some(self.response_timeout));
        all.push(Arc::new(Node { host, client, options, connection: None.into() }));
        Ok(all.len() as u16 - 1)
    }

    /// The place of the node that has this slot. Outside a cluster, the only slot is 0.
    pub fn owner(&self, slot: u16) -> u16 {
        self.owners[usize::from(slot)].load(Relaxed)
    }

    pub fn at(&self, place: u16) -> Arc<Node> {
        self.all.read()[usize::from(place)].clone()
    }

    pub fn masters(&self) -> Vec<Arc<Node>> {
        let places = std::collections::BTreeSet::from_iter(
            self.owners.iter().map(|owner| owner.load(Relaxed)),
        );
        places.into_iter().map(|place| self.at(place)).collect()
    }

    pub fn suspect_slots(&self) {
        self.is_stale.store(self.is_cluster, Relaxed);
    }

    /// Follows a `MOVED`, whose details are `SLOT HOST:PORT`.
    pub fn moved(&self, details: &str, from: &Node) {
        self.suspect_slots();
        let target = details.split_once(' ').and_then(|(slot, address)| {
            let (host, port) = address.rsplit_once(':')?;
            let owner = self.owners.get(slot.parse::<usize>().ok().filter(|_| self.is_cluster)?)?;
            Some((owner, self.place(from.resolve(host, port.parse().ok()?)).ok()?))
        });
        target.into_iter().for_each(|(owner, place)| owner.store(place, Relaxed));
    }

    /// Asks for the slots if they are in doubt. The first node to answer is believed.
    pub async fn refresh(&self) -> Result<()> {
        if !self.is_stale.swap(false, Relaxed) {
            return Ok(());
        }
        let ask = |node: Arc<Node>| {
            Box::pin(async move {
                Ok::<_, Error>((node.query(redis::cmd("CLUSTER").arg("SLOTS")).await?, node))
            })
        };
        let asks = Vec::from_iter(self.all.read().iter().cloned().map(ask));
        let ((ranges, node), _) = select_ok(asks).await.inspect_err(|_| self.suspect_slots())?;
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

impl Node {
    /// A node that does not know a host's name means its own.
    fn resolve(&self, host: &str, port: u16) -> (String, u16) {
        (if ["", "?"].contains(&host) { &self.host.0 } else { host }.into(), port)
    }
}

fn certificates(tls: &Tls) -> Result<TlsCertificates> {
    // The client would take a file without certificates in silence.
    crate::tls::client(tls)?;
    let identity = |(cert, key)| {
        Ok::<_, Error>(ClientTlsConfig {
            client_cert: Tls::read(cert)?,
            client_key: Tls::read(key)?,
        })
    };
    let client_tls = tls.identity()?.map(identity).transpose()?;
    Ok(TlsCertificates { client_tls, root_cert: tls.ca.as_deref().map(Tls::read).transpose()? })
}
