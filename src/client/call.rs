//! The calls that are safe to repeat, and which instances they go to.

use std::sync::Arc;

use futures::future::try_join_all;
use tonic::{Response, Status};

use super::{
    Client,
    fleet::Map,
    instance::{Instance, Outage, Stub},
};
use crate::{
    Error, ErrorKind, Read, RecordId, Result,
    grpc::{error::from_status, limits::MAX_GETS, pb, value},
};

impl Client {
    /// A record's instance, and its shard if that is a cluster's.
    pub(super) fn locate(&self, record: &RecordId, map: Option<&Map>) -> (Arc<Instance>, u16) {
        match map.map(|map| (map, map.shard(record))) {
            Some((map, shard)) => (map.instance(shard), shard),
            None => (self.instances[self.route(record)].clone(), 0),
        }
    }

    /// Tries until it gets through or `retry_for` is over. In a cluster it follows the shard.
    pub(super) async fn call<T, F>(
        &self,
        instance: &Arc<Instance>,
        shard: u16,
        call: impl Fn(Stub) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let (mut instance, mut outage) = (instance.clone(), Outage::default());
        loop {
            let cause = match call(instance.stub()).await.map_err(|status| from_status(&status)) {
                Ok(response) => return Ok(response.into_inner()),
                Err(Ok(verdict)) if verdict.kind() != ErrorKind::Closed => return Err(verdict),
                Err(Ok(cause) | Err(cause)) => cause,
            };
            if !outage.pause(instance.retry_for).await {
                return Err(cause.context(&instance.address));
            }
            instance = Box::pin(self.fresh_map()).await.map_or(instance, |map| map.instance(shard));
        }
    }

    /// Any one instance of a cluster answers for all.
    async fn spokesmen(&self) -> Arc<[Arc<Instance>]> {
        self.settled_map().await.map_or(self.instances.clone(), |map| map.instances[..1].into())
    }

    pub(super) async fn ask_all<T, F>(&self, call: impl Fn(Stub) -> F) -> Result<Vec<T>>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let (instances, mut calls) = (self.spokesmen().await, Vec::new());
        for instance in instances.iter() {
            calls.push(self.call(instance, 0, &call));
        }
        try_join_all(calls).await
    }

    pub(super) async fn sole_instance(&self) -> Result<Arc<Instance>> {
        match &*self.spokesmen().await {
            [instance] => Ok(instance.clone()),
            _ => Err(Error::invalid(
                "each instance numbers its own dead letters, so name one at a time",
            )),
        }
    }

    pub(super) async fn read(
        &self,
        instance: &Arc<Instance>,
        shard: u16,
        ids: &[(usize, RecordId)],
        how: &Read,
    ) -> Result<Vec<pb::Record>> {
        let mut records = Vec::new();
        for ids in ids.chunks(MAX_GETS) {
            let request = || pb::GetRequest {
                records: ids.iter().map(|(_, id)| value::from_id(id)).collect(),
                fields: how.fields.iter().flatten().map(ToString::to_string).collect(),
                fresh: how.is_fresh,
            };
            let get = |mut stub: Stub| async move { stub.get(request()).await };
            records.extend(self.call(instance, shard, get).await?.records);
        }
        Ok(records)
    }
}
