//! Finds nodes that are up, but advertise an address that does not lead to them from here.
//!
//! The client passes over those in silence, and their records are never stored.

use std::{sync::Arc, time::Duration};

use aerospike::{ClientPolicy, Host, Node};
use coalescer_model::{Error, Result};
use futures::future::{join, join_all};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    cluster::Connected,
    info::{info, pairs},
    settings::Settings,
};

/// Ten heartbeats at the default interval. The start waits five seconds for the whole check.
const LISTENING: Duration = Duration::from_millis(1500);

#[derive(Debug, PartialEq)]
struct Peer {
    name: String,
    hosts: Vec<Host>,
}

/// Says so of each node that cannot be reached. It fails only where it is sure that one is up,
/// since a node that is merely down must not stop the start.
pub async fn silent(settings: &Settings) -> Result<Vec<String>> {
    let Some(seeds) = reach(settings, &settings.hosts).await else { return Ok(Vec::new()) };
    let seeds = seeds.nodes();
    let Some(seed) = seeds.first() else { return Ok(Vec::new()) };
    let command = format!(
        "peers-{}-{}",
        if settings.section.tls_name.is_some() { "tls" } else { "clear" },
        if settings.section.use_alternate_addresses { "alt" } else { "std" }
    );
    let peers = parse(&info(seed, &command).await.unwrap_or_default());
    let others = peers.iter().filter(|peer| !is_among(peer, &seeds));
    let missing = unreachable(settings, others.collect()).await;
    if missing.is_empty() {
        return Ok(Vec::new());
    }
    let reached = peers.len() - missing.len();
    let (is_up, missing) =
        join(hears_more_than(seed, reached), unreachable(settings, missing)).await;
    let why = |peer: &Peer| {
        let addresses = Vec::from_iter(peer.hosts.iter().map(Host::address)).join(" and ");
        format!(
            "Aerospike's node {} cannot be reached at {addresses}, which it advertises; set its \
             access-address, or its alternate-access-address and aerospike.use_alternate_addresses",
            peer.name
        )
    };
    match missing.first() {
        Some(peer) if is_up == Some(true) => Err(Error::config(why(peer))),
        _ => Ok(missing.iter().map(|peer| format!("{}, unless it is down", why(peer))).collect()),
    }
}

/// A client of these hosts alone, which does not wait for their peers.
async fn reach(settings: &Settings, hosts: &Vec<Host>) -> Option<Connected> {
    let policy = ClientPolicy {
        seed_only_cluster: true,
        fail_if_not_connected: false,
        min_conns_per_node: 0,
        ..settings.client.clone()
    };
    let patience = settings.section.connect_timeout * hosts.len() as u32 + LISTENING / 3;
    timeout(patience, Connected::to(&policy, hosts)).await.ok()?.ok()
}

fn is_among(peer: &Peer, nodes: &[Arc<Node>]) -> bool {
    nodes.iter().any(|node| node.name() == peer.name)
}

/// An address such as 127.0.0.1 may well lead to a node, but to another.
async fn unreachable<'a>(settings: &Settings, peers: Vec<&'a Peer>) -> Vec<&'a Peer> {
    let missing = peers.into_iter().map(async |peer| {
        let client = reach(settings, &peer.hosts).await;
        client.is_none_or(|client| !is_among(peer, &client.nodes())).then_some(peer)
    });
    join_all(missing).await.into_iter().flatten().collect()
}

/// Whether more heartbeats come in than this many peers can send. A node that has just died is
/// still listed as a peer, but sends none.
async fn hears_more_than(node: &Node, peers: usize) -> Option<bool> {
    let number = async |command: &str, wanted: &str| {
        let reply = info(node, command).await.ok()?;
        pairs(&reply).find(|(name, _)| *name == wanted)?.1.parse::<u64>().ok()
    };
    let interval_ms = number("get-config:context=network", "heartbeat.interval").await?;
    let started = Instant::now();
    let before = number("statistics", "heartbeat_received_foreign").await?;
    sleep(LISTENING).await;
    let after = number("statistics", "heartbeat_received_foreign").await?;
    let most_each = (started.elapsed().as_millis() as u64).checked_div(interval_ms)? + 1;
    Some(after.saturating_sub(before) > peers as u64 * most_each + 2)
}

/// Reads `generation,port,[[name,TLS name,[host,host:port]],…]`.
fn parse(reply: &str) -> Vec<Peer> {
    let [_, port, list] = reply.splitn(3, ',').collect::<Vec<_>>()[..] else { return Vec::new() };
    let peer = |entry: &str| {
        let [name, tls_name, addresses] = entry.splitn(3, ',').collect::<Vec<_>>()[..] else {
            return None;
        };
        let host = |address: &str| {
            let with_port = address.rsplit_once(':').filter(|_| !address.ends_with(']'));
            let (host, port) = with_port.unwrap_or((address, port));
            Some(Host::new_tls(host.trim_matches(['[', ']']), tls_name, port.parse().ok()?))
        };
        let hosts = addresses.split(',').map(host).collect::<Option<_>>()?;
        Some(Peer { name: name.into(), hosts })
    };
    let entries = list.strip_prefix("[[").and_then(|list| list.strip_suffix("]]]"));
    entries.unwrap_or_default().split("]],[").filter_map(peer).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peers_are_read_with_default_ports_and_ipv6() {
        let peers =
            parse("7,3000,[[A1,,[10.0.0.1,db:3100]],[B2,tls,[[::1]:4333,[::2]]],[C3,,[c]]]");
        let hosts = |peer: &Peer| {
            Vec::from_iter(peer.hosts.iter().map(|host| format!("{} {}", host.name, host.port)))
        };
        assert_eq!(
            Vec::from_iter(peers.iter().map(|peer| (&*peer.name, hosts(peer).join(",")))),
            [
                ("A1", "10.0.0.1 3000,db 3100".into()),
                ("B2", "::1 4333,::2 3000".into()),
                ("C3", "c 3000".into())
            ]
        );
        assert_eq!(parse("1,3000,[]"), []);
    }
}
