//! The call that the instances of a cluster make of each other. It is not part of the contract.

use std::sync::Arc;

use axum::{Router, body::Body, extract::Request, routing::post};
use coalescer_client::grpc::{codec::Raw, error::to_status};
use coalescer_front::{backend::Backend, cluster::PEER_PATH};
use futures::{FutureExt, stream};
use prost::bytes::Bytes;
use tonic::{Response, Status, server::Grpc};
use tower::service_fn;

use super::incoming;
use crate::bounds::Bounded;

pub fn add(routes: Router, bounded: &Arc<Bounded>) -> Router {
    let Backend::Cluster(cluster) = bounded.backend.clone() else { return routes };
    // A request can grow a little when it is forwarded.
    let (room, most) = (bounded.requests.clone(), 2 * bounded.settings.max_message as usize);
    let serve = move |request: Request| async move {
        let take = |request: tonic::Request<Bytes>| {
            let cluster = cluster.clone();
            async move {
                let result = cluster.take(request.into_inner()).await.map_err(to_status)?;
                Ok::<_, Status>(Response::new(stream::once(result.map(Ok))))
            }
        };
        let request = request.map(|body| incoming::reserving(body, room, most));
        let mut grpc = Grpc::new(Raw).max_decoding_message_size(most);
        grpc.server_streaming(service_fn(take), request).await.map(Body::new)
    };
    routes.route(PEER_PATH, post(serve))
}
