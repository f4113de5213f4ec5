//! Refuses the records that routing gives to another instance.

use std::collections::BTreeSet;

use crate::{Error, RecordId, Result, config::Service, model::route};

pub enum Routing {
    /// Their addresses, and which is its own.
    Instances(Vec<String>, usize),
    /// Its own, and how many there are.
    #[cfg_attr(not(feature = "kafka"), expect(dead_code, reason = "only a cluster has shards"))]
    Shard(u16, u16),
}

impl Routing {
    /// `None` if any record is welcome.
    pub fn new(Service { instances, advertise, .. }: &Service) -> Result<Option<Self>> {
        if instances.is_empty() {
            return Ok(None);
        }
        let addresses = Vec::from_iter(instances.iter().map(|it| route::split(it).1.to_owned()));
        let is_plain = |it: &String| {
            let port = it.rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok());
            port.is_some() && !it.contains(['@', '/'])
        };
        if !addresses.iter().all(is_plain)
            || BTreeSet::from_iter(&addresses).len() < addresses.len()
        {
            return Err(Error::config("service.instances: expected each HOST:PORT once"));
        }
        let own = advertise.as_deref().map(|own| route::split(own).1);
        let own =
            addresses.iter().position(|address| Some(&**address) == own).ok_or_else(|| {
                Error::config(
                    "service.advertise: say which of service.instances this one is, spelled alike",
                )
            })?;
        Ok(Some(Self::Instances(addresses, own)))
    }

    pub fn check(&self, record: &RecordId) -> Result<()> {
        let (addresses, own) = match *self {
            Self::Instances(ref addresses, own) => (addresses, own),
            Self::Shard(own, shards) if route::shard(record, shards) == own => return Ok(()),
            Self::Shard(..) => return Err(Error::invalid("this record belongs to another shard")),
        };
        let owner = route::choose(addresses.iter().map(|it| &**it), record);
        if owner == own {
            return Ok(());
        }
        Err(Error::config(format_args!(
            "this record belongs to the instance {}, not {}; give the client these servers, spelled alike: {}",
            addresses[owner],
            addresses[own],
            addresses.join(",")
        )))
    }
}
