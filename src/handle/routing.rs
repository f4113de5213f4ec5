//! Refuses the records that routing gives to another instance.

use std::collections::BTreeSet;

use crate::{Error, RecordId, Result, config::Service, model::route};

pub struct Routing {
    addresses: Vec<String>,
    own: usize,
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
        Ok(Some(Self { addresses, own }))
    }

    pub fn check(&self, record: &RecordId) -> Result<()> {
        let owner = route::choose(self.addresses.iter().map(|it| &**it), record);
        if owner == self.own {
            return Ok(());
        }
        Err(Error::config(format_args!(
            "this record belongs to the instance {}, not {}; give the client these servers, spelled alike: {}",
            self.addresses[owner],
            self.addresses[self.own],
            self.addresses.join(",")
        )))
    }
}
