//! From the URL and the `[aerospike]` section to the client's policies.

use std::time::Duration;

use aerospike::{
    AuthMode, BatchPolicy, BatchWritePolicy, ClientPolicy, Expiration, Host, ReadModeAp,
    ReadModeSc, TlsPolicy,
};
use coalescer_model::{
    Config, Error, Result,
    config::{Aerospike, CommitLevel, ReadMode, Replica, Tls},
    no_other,
};
use coalescer_support::address::Address;

pub struct Settings {
    pub name: String,
    pub hosts: Vec<Host>,
    pub namespace: String,
    pub section: Aerospike,
    pub client: ClientPolicy,
    /// For writes, and the reads that they depend on.
    pub batch: BatchPolicy,
    pub read: BatchPolicy,
    pub write: BatchWritePolicy,
}

fn millis(time: Duration) -> u32 {
    time.as_micros().div_ceil(1000).try_into().unwrap_or(u32::MAX)
}

impl Settings {
    #[deny(clippy::wildcard_enum_match_arm)]
    pub fn new(url: &str, config: &Config) -> Result<Self> {
        let (address, section) = (Address::parse(url, 3000)?, config.aerospike.clone());
        let rules = [
            (!address.path.is_empty(), "sink: expected aerospike://HOST:PORT/NAMESPACE"),
            ((1..=15).contains(&section.fence_bin.len()), "aerospike.fence_bin has 1 to 15 bytes"),
            (
                section.min_connections <= section.max_connections,
                "aerospike.min_connections is at most max_connections",
            ),
            (
                section.tls_name.is_some() || config.sink_tls == Tls::default(),
                "[sink_tls] is set, but without aerospike.tls_name the connections are plain text; \
                 set it to the name in the nodes' certificates, or remove the section",
            ),
            (section.max_connections > 0, "aerospike.max_connections is at least 1"),
            (
                section.tend_interval >= Duration::from_millis(250),
                "aerospike.tend_interval is at least 250ms",
            ),
        ];
        rules
            .iter()
            .find(|(holds, _)| !holds)
            .map_or(Ok(()), |(_, rule)| Err(Error::config(rule)))?;
        let password =
            address.password.as_ref().or(section.password.as_ref()).map(|it| it.expose().into());
        let user = address.user.clone().or(section.user.clone());
        let tls = section
            .tls_name
            .as_ref()
            .map(|_| coalescer_support::tls::client(&config.sink_tls))
            .transpose()?;

        let client = ClientPolicy {
            auth_mode: user.map_or(AuthMode::None, |user| {
                AuthMode::Internal(user, password.unwrap_or_default())
            }),
            tls_policy: tls.map(TlsPolicy::new),
            // For the client's own calls, such as for a node's partitions, which may have to connect.
            timeout: millis(section.connect_timeout + section.total_timeout),
            connect_timeout: millis(section.connect_timeout),
            idle_timeout: millis(section.idle_timeout),
            min_conns_per_node: section.min_connections as usize,
            max_conns_per_node: section.max_connections as usize,
            tend_interval: millis(section.tend_interval),
            max_error_rate: section.max_error_rate as usize,
            error_rate_window: section.error_rate_window as usize,
            use_services_alternate: section.use_alternate_addresses,
            ..ClientPolicy::default()
        };
        let mut batch = BatchPolicy::write_default();
        let base = &mut batch.base_policy;
        (base.socket_timeout, base.total_timeout) =
            (millis(section.socket_timeout), millis(section.total_timeout));
        (base.timeout_delay, base.max_retries, base.replica) =
            (millis(section.timeout_delay), 0, aerospike::Replica::Master);

        // During migrations, one copy may be stale.
        base.read_mode_ap = ReadModeAp::All;

        let mut read = batch.clone();
        let base = &mut read.base_policy;
        (base.replica, base.max_retries) = match section.replica {
            Replica::Master => (aerospike::Replica::Master, 0),
            Replica::Sequence => (aerospike::Replica::Sequence, 1),
            Replica::Any => (aerospike::Replica::MasterProles, 1),
            _ => no_other(),
        };
        (base.read_mode_ap, base.read_mode_sc) = match section.read_mode {
            ReadMode::One => (ReadModeAp::One, ReadModeSc::Session),
            ReadMode::All => (ReadModeAp::All, ReadModeSc::Linearize),
            ReadMode::AllowReplica => (ReadModeAp::One, ReadModeSc::AllowReplica),
            _ => no_other(),
        };
        let write = BatchWritePolicy {
            commit_level: match section.commit_level {
                CommitLevel::All => aerospike::CommitLevel::CommitAll,
                CommitLevel::Master => aerospike::CommitLevel::CommitMaster,
                _ => no_other(),
            },
            durable_delete: section.durable_delete,
            expiration: Expiration::DontUpdate,
            ..BatchWritePolicy::default()
        };
        let host = |(name, port): &(String, u16)| match &section.tls_name {
            Some(tls_name) => Host::new_tls(name, tls_name, *port),
            None => Host::new(name, *port),
        };
        let hosts = address.hosts.iter().map(host).collect();
        let name = format!("aerospike://{}/{}", address.spelled_hosts(), address.path);
        Ok(Self { name, hosts, namespace: address.path, section, client, batch, read, write })
    }
}

/// The combinations in `config` that are known to hurt.
pub fn warnings(config: &Config) -> Vec<&'static str> {
    let it = &config.aerospike;
    let has_total = !it.total_timeout.is_zero();
    let cases = [
        (
            has_total && it.socket_timeout > it.total_timeout,
            "socket_timeout is above total_timeout, so it never applies",
        ),
        (
            !has_total || it.total_timeout >= config.store_timeout,
            "total_timeout is not below store_timeout, so calls are dropped with their connections",
        ),
        (
            has_total && it.total_timeout < Duration::from_millis(200),
            "total_timeout is under 200ms, so full batches will time out and be sent again",
        ),
        (
            it.max_error_rate > 0,
            "max_error_rate counts key busy, so one hot record can shut off a whole node",
        ),
        (
            it.max_connections < 2 * config.max_in_flight,
            "max_connections is under twice max_in_flight, so batches and reads can find no connection",
        ),
        (
            it.commit_level == CommitLevel::Master,
            "with commit_level master, losing a node can lose stored updates",
        ),
        (
            it.commit_level == CommitLevel::Master && it.replica != Replica::Master,
            "with commit_level master, a read of a replica can miss this instance's own writes",
        ),
    ];
    cases.into_iter().filter_map(|(applies, warning)| applies.then_some(warning)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_defaults_draw_no_warning_and_a_long_socket_timeout_does() {
        assert_eq!(warnings(&Config::default()), [""; 0]);
        let config =
            Config::from_toml("[aerospike]\nsocket_timeout = '5s'\nmax_error_rate = 100").unwrap();
        let warnings = warnings(&config);
        assert!(
            matches!(warnings[..], [a, b] if a.starts_with("socket_timeout") && b.starts_with("max_error_rate"))
        );
    }

    #[test]
    fn the_section_reaches_the_policies_and_the_name_has_no_password() {
        let toml = "[aerospike]\ntotal_timeout = '9s'\nreplica = 'any'\nmax_connections = 7\ndurable_delete = true";
        let settings =
            Settings::new("ann:p%40ss@a,b:3100/ns", &Config::from_toml(toml).unwrap()).unwrap();
        assert_eq!(settings.name, "aerospike://a:3000,b:3100/ns");
        assert!(
            matches!(&settings.client.auth_mode, AuthMode::Internal(user, password) if user == "ann" && password == "p@ss")
        );
        let (write, read) = (&settings.batch.base_policy, &settings.read.base_policy);
        assert_eq!(
            (write.total_timeout, write.max_retries, read.replica),
            (9000, 0, aerospike::Replica::MasterProles)
        );
        assert_eq!((settings.client.max_conns_per_node, settings.write.durable_delete), (7, true));
    }
}
