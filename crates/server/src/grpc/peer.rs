//! The call that the instances of a cluster make of each other. It is not part of the contract.

use std::sync::Arc;

use axum::{Router, extract::Request, routing::post};
use coalescer_client::grpc::error::to_status;
use coalescer_front::{Prepaid, backend::Backend, cluster::PEER_PATH};
use futures::{FutureExt, StreamExt, TryFutureExt, stream};
use tonic::Status;

use super::messages::{Message, Messages, framed, header, respond};
use crate::bounds::Bounded;

pub fn add(routes: Router, bounded: &Arc<Bounded>) -> Router {
    let Backend::Cluster(cluster) = bounded.backend.clone() else { return routes };
    // A request can grow a little when it is forwarded.
    let most = 2 * bounded.settings.max_message as usize;
    let bounded = Arc::new(Bounded::for_peers(&bounded.backend));
    let take = async move |request: Request| {
        let Message { bytes, room } = Messages::new(request, bounded, most)?.next().await?;
        let (result, prepaid) = cluster.take(bytes, room).await.map_err(to_status)?;
        let Some(room) = prepaid.map(Arc::new) else {
            return Ok(respond(stream::once(result.map(|it| Ok(framed(&[it]))))));
        };
        let pieces =
            stream::once(result).flat_map(|it| stream::iter([header(it.len()).into(), it]));
        let mut response = respond(pieces.map(|bytes| Ok(bytes.into())));
        response.extensions_mut().insert(Prepaid(room));
        Ok(response)
    };
    routes.route(PEER_PATH, post(move |request| take(request).unwrap_or_else(Status::into_http)))
}
