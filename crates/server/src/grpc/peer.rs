//! The call that the instances of a cluster make of each other. It is not part of the contract.

use std::sync::Arc;

use axum::{Router, extract::Request, routing::post};
use coalescer_client::grpc::error::to_status;
use coalescer_front::{backend::Backend, cluster::PEER_PATH};
use futures::{FutureExt, TryFutureExt, stream};
use tonic::Status;

use super::messages::{Message, Messages, respond_with_each};
use crate::bounds::Bounded;

pub fn add(routes: Router, bounded: &Arc<Bounded>) -> Router {
    let Backend::Cluster(cluster) = bounded.backend.clone() else { return routes };
    // A request can grow a little when it is forwarded.
    let (bounded, most) = (bounded.clone(), 2 * bounded.settings.max_message as usize);
    let take = async move |request: Request| {
        let Message { bytes, room } = Messages::new(request, bounded, most)?.next().await?;
        let result = cluster.take(bytes, room).await.map_err(to_status)?;
        Ok(respond_with_each(stream::once(result.map(Ok))))
    };
    routes.route(PEER_PATH, post(move |request| take(request).unwrap_or_else(Status::into_http)))
}
