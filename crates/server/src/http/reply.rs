//! What the routes share.

use std::sync::Arc;

use axum::{
    extract::{Query, State},
    http::Uri,
    response::Response,
};
use coalescer_model::Error;
use serde::de::DeserializeOwned;

use super::failure::Failure;
use crate::bounds::Bounded;

pub type Api = State<Arc<Bounded>>;

pub type Reply = Result<Response, Failure>;

pub fn options<T: DeserializeOwned>(uri: &Uri) -> Result<T, Error> {
    Query::try_from_uri(uri).map(|query| query.0).map_err(|why| Error::invalid(why.body_text()))
}
