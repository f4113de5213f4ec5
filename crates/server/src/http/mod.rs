//! The HTTP API, beside gRPC. `openapi.json` describes it.

mod body;
mod failure;
mod reply;
mod write;

use std::sync::Arc;

use axum::{
    Router,
    extract::{Path, Request, State, rejection::PathRejection},
    http::{StatusCode, Uri},
    middleware::{Next, from_fn_with_state},
    routing::{MethodRouter, get, post},
};
use coalescer_client::grpc::limits::check_gets;
use coalescer_engine::{
    Read, Request as Call, ask, count_distinct, find,
    history::{Cursor, Line, Page, Query, parse_time},
};
use coalescer_front::{
    Prepaid,
    access::{Access, Role},
    backend::Backend,
    reply_room::{ReplyRoom, SMALL_REPLY},
};
use coalescer_model::{DeadLetter, Error, Record, RecordId, Text};
use futures::future::try_join_all;
use serde::Deserialize;

use self::{
    failure::{Failure, json},
    reply::{Api, Reply, options},
};
use crate::bounds::{Bounded, PAGE_LETTERS};

pub fn routes(api: &Arc<Bounded>, access: &Arc<Access>) -> Router {
    let only = |roles: &'static [Role], route: MethodRouter<Arc<Bounded>>| {
        route.route_layer(from_fn_with_state((access.clone(), roles), guard))
    };
    let description = async || json(include_str!("openapi.json"));
    let no_call = async || {
        Failure::new(StatusCode::NOT_FOUND, "no_such_call", "see /v1/openapi.json for the calls")
    };
    let no_method = async || {
        Failure::new(StatusCode::METHOD_NOT_ALLOWED, "no_such_call", "this path has another method")
    };
    Router::new()
        .route("/v1/updates", only(&[Role::Write], post(write::write)))
        .route("/v1/records/{table}/{*key}", only(&[Role::Write], get(record)))
        .route("/v1/distinct/{table}/{field}", only(&[Role::Write], get(distinct)))
        .route("/v1/flush", only(&[Role::Write], post(flush)))
        .route("/v1/dead-letters", only(&[], get(letters)))
        .route("/v1/dead-letters/retry", only(&[], post(retry_letters)))
        .route("/v1/dead-letters/drop", only(&[], post(drop_letters)))
        .route("/v1/history", only(&[], get(history)))
        .route("/v1/openapi.json", get(description))
        .fallback(no_call)
        .method_not_allowed_fallback(no_method)
        .with_state(api.clone())
}

async fn guard(
    State((access, roles)): State<(Arc<Access>, &'static [Role])>,
    request: Request,
    next: Next,
) -> Reply {
    let (status, why) = match access.allows(request.headers(), roles) {
        _ if access.may_be_from_a_page(&request) => (
            StatusCode::FORBIDDEN,
            "without a bearer token, a request must have no Origin header and name localhost or \
             an IP address, so that no web page can make it",
        ),
        Some(true) => return Ok(next.run(access.name_caller(request)).await),
        Some(false) => (StatusCode::FORBIDDEN, "this token may not make this call"),
        None => (StatusCode::UNAUTHORIZED, "a valid bearer token is required"),
    };
    body::skip_small(request).await;
    Err(Failure::new(status, "denied", why))
}

/// A large reply reserves its memory. It waits for that with nothing in its hands, and is made again.
async fn reserved<F>(api: &Bounded, make: impl Fn(Arc<ReplyRoom>) -> F) -> Reply
where
    F: Future<Output = Result<String, Failure>>,
{
    let room = Arc::new(api.reply_room());
    let mut reply = loop {
        let counted = |reply: String| Ok(room.add(reply.len()).map(|()| reply)?);
        match make(room.clone()).await.and_then(counted) {
            Err(_) if api.renew(&room).await? => {}
            reply => break reply? + "\n",
        }
    };
    if reply.len() <= SMALL_REPLY {
        return Ok(json(reply));
    }
    reply.shrink_to_fit();
    let mut response = json(reply);
    response.extensions_mut().insert(Prepaid(room.keep()));
    Ok(response)
}

async fn record(api: Api, path: Result<Path<(String, String)>, PathRejection>, uri: Uri) -> Reply {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Options {
        fields: Option<String>,
        #[serde(default)]
        fresh: bool,
        #[serde(default)]
        held: bool,
    }
    let Path((table, key)) = path.map_err(|why| Error::invalid(why.body_text()))?;
    let Options { fields, fresh, held } = options(&uri)?;
    let fields = fields.map(|fields| fields.split(',').map(Into::into).collect());
    let how = Read { is_fresh: fresh, fields, is_held: held, ..Read::default() };
    let absent = || Failure::new(StatusCode::NOT_FOUND, "not_found", "there is no such record");
    let (backend, how, table, key) = (&api.backend, &how, &table, &key);
    let read = |room: Arc<ReplyRoom>| async move {
        let (id, record) = look_up(backend, (table, key), how, &room).await?.ok_or_else(absent)?;
        Ok(record.to_json(&backend.intake().sink.as_stored(&id).unwrap_or(id)))
    };
    reserved(&api, read).await
}

/// The record whose key a URL spells.
async fn look_up(
    backend: &Backend,
    (table, key): (&str, &str),
    how: &Read,
    room: &ReplyRoom,
) -> Result<Option<(RecordId, Record)>, Error> {
    let (intake, get) = (backend.intake(), |id| async move { backend.get(&id, how, room).await });
    match intake.only_record(table, key) {
        Some(id) => Ok(get(id.clone()).await?.map(|record| (id, record))),
        None => find(table, key, async { Ok(intake.has_typed_keys()) }, get).await,
    }
}

async fn distinct(
    api: Api,
    path: Result<Path<(String, String)>, PathRejection>,
    uri: Uri,
) -> Reply {
    let Path((table, field)) = path.map_err(|why| Error::invalid(why.body_text()))?;
    let keys: Vec<(String, String)> = options(&uri)?;
    if keys.is_empty() || keys.iter().any(|(name, _)| name != "key") {
        return Err(Error::invalid("expected key=KEY for each record, and nothing else").into());
    }
    check_gets(keys.len())?;
    let (backend, table, field, keys) = (&api.backend, &*table, &field, &keys);
    let count = |room: Arc<ReplyRoom>| async move {
        let room = &*room;
        let read = |keys, how| async move {
            let each = <[_]>::iter(keys)
                .map(|(_, key): &(_, String)| look_up(backend, (table, key), &how, room));
            let found = try_join_all(Vec::from_iter(each)).await?;
            room.clear();
            Ok(found.into_iter().map(|found| Some(found?.1)).collect())
        };
        Ok(format!(r#"{{"count":{}}}"#, count_distinct(keys, field, read).await?))
    };
    reserved(&api, count).await
}

async fn flush(api: Api) -> Reply {
    ask::<()>(&api.backend, Call::Flush).await?;
    Ok(json("{}\n"))
}

async fn letters(api: Api, uri: Uri) -> Reply {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Options {
        #[serde(default)]
        after: u64,
        limit: Option<u64>,
    }
    let Options { after, limit } = options(&uri)?;
    let limit = limit.map_or(PAGE_LETTERS, |limit| limit.min(PAGE_LETTERS.into()) as u32);
    let list = |_| async {
        let letters: Vec<DeadLetter> = ask(&api.backend, Call::Letters { after, limit }).await?;
        let letters = Vec::from_iter(letters.iter().map(|letter| letter.to_json()));
        Ok(format!(r#"{{"dead_letters":[{}]}}"#, letters.join(",")))
    };
    reserved(&api, list).await
}

async fn history(api: Api, uri: Uri) -> Reply {
    #[derive(Default, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Options {
        table: Option<Text>,
        key: Option<Text>,
        since: Option<String>,
        until: Option<String>,
        caller: Option<Text>,
        undo: bool,
        after: String,
    }
    let Options { table, key, since, until, caller, undo, after } = options(&uri)?;
    let time = |text: Option<String>, name| {
        text.as_deref().map(parse_time).transpose().map_err(|why| why.context(name))
    };
    let (since, until) = (time(since, "since")?, time(until, "until")?);
    let query = Query { table, key, since, until, caller, undo, after: Cursor::parse(&after)? };
    let list = |_| async {
        let Page { lines, next, reached } = ask(&api.backend, Call::History(query.clone())).await?;
        let lines = Vec::from_iter(lines.iter().map(Line::to_json)).join(",");
        let next = reached.map(|_| format!(r#","next":"{}""#, next.spell())).unwrap_or_default();
        Ok(format!(r#"{{"history":[{lines}]{next}}}"#))
    };
    reserved(&api, list).await
}

async fn ids(api: &Bounded, request: Request) -> Result<Vec<u64>, Failure> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Choice {
        ids: Vec<u64>,
    }
    let body = body::read(api, request).await?;
    let expected = |why| Error::invalid(format_args!(r#"expected {{"ids":[1,2]}}: {why}"#));
    Ok(serde_json::from_slice::<Choice>(&body.bytes).map_err(expected)?.ids)
}

async fn retry_letters(api: Api, request: Request) -> Reply {
    ask::<()>(&api.backend, Call::RetryLetters(ids(&api, request).await?)).await?;
    Ok(json("{}\n"))
}

async fn drop_letters(api: Api, request: Request) -> Reply {
    ask::<()>(&api.backend, Call::DropLetters(ids(&api, request).await?)).await?;
    Ok(json("{}\n"))
}
