//! `POST /v1/updates`.

use std::{collections::BTreeMap, time::Duration};

use axum::{extract::Request, http::StatusCode};
use coalescer_client::grpc::limits::MAX_UPDATES;
use coalescer_engine::{Ack, CallKey, Receipt, Terms};
use coalescer_front::access::Caller;
use coalescer_ingest::frames::Frames;
use coalescer_model::{Error, ErrorKind, Result, Update, Value, json::Json, limits};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::{
    body,
    failure::{Failure, json},
    reply::{Api, Reply, options},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Options {
    #[serde(default)]
    ack: Ack,
    #[serde(default)]
    atomic: bool,
    /// In seconds.
    max_wait: Option<f64>,
}

pub async fn write(api: Api, request: Request) -> Reply {
    let Options { ack, atomic, max_wait } = options(request.uri())?;
    let max_wait = max_wait.map(Duration::try_from_secs_f64).transpose();
    let max_wait = max_wait.map_err(|why| Error::invalid(why).context("max_wait"))?;
    let max_wait = api.settings.max_wait.min(max_wait.unwrap_or(Duration::MAX));
    let answer_wait = [max_wait, api.settings.max_wait].into_iter().find(|it| !it.is_zero());
    let name = request.headers().get("idempotency-key").cloned();
    if name.as_ref().is_some_and(|name| !(1..=limits::ID_BYTES).contains(&name.len())) {
        let why = format_args!("Idempotency-Key: expected 1 to {} bytes", limits::ID_BYTES);
        return Err(Error::invalid(why).into());
    }

    let Caller(caller) = request.extensions().get().cloned().unwrap_or_default();
    let body = body::read(&api, request).await?;
    let key = name.map(|name| {
        let name = xxh3_128(name.as_bytes()).to_le_bytes();
        let content = xxh3_128(&[name, xxh3_128(&body.bytes).to_le_bytes()].concat());
        CallKey { name, content: content.to_le_bytes() }
    });
    let (lines, mut updates) = parse(&body)?;
    key.into_iter().for_each(|key| name_for_answers(&mut updates, key, atomic));
    // An atomic batch fails as one, and the first line at fault is what its caller needs.
    let is_invalid = |(_, update): &(_, &Result<_>)| atomic && update.is_err();
    if let Some((&line, Err(error))) = lines.iter().zip(&updates).find(is_invalid) {
        return Err(at(line, error));
    }
    let terms = Terms {
        is_atomic: atomic,
        waits_whole: true,
        answer_wait,
        key,
        caller,
        ..Terms::default()
    };
    let checked = api.backend.check(updates.into_iter(), terms, (ack, max_wait)).holding(body.room);
    drop(body.bytes);
    let results = checked.run().await;

    let error = verdict(&lines, &results, key.is_some());
    let body = report(error.as_ref(), &lines, &results);
    Ok(match error {
        Some(error) => error.respond_with(body),
        None => json(body),
    })
}

fn at(line: u64, error: &Error) -> Failure {
    let mut failure = Failure::from(error.clone());
    failure.line = Some(line);
    failure
}

/// Answers are kept by id, so an update that gets one is named by the key and its place.
fn name_for_answers(updates: &mut [Result<Update>], key: CallKey, is_atomic: bool) {
    let asks = |update: &Update| update.is_returning || update.patch.asks();
    let are_all_told = is_atomic && updates.iter().flatten().any(asks);
    for (place, update) in updates.iter_mut().enumerate() {
        if let Some(update) = update.as_mut().ok().filter(|it| are_all_told || asks(it)) {
            update.id.get_or_insert_with(|| key.name_of(place));
        }
    }
}

fn parse(body: &body::Json) -> Result<(Vec<u64>, Vec<Result<Update>>), Failure> {
    let (mut frames, mut rest) = (Frames::new(!body.is_lines), &body.bytes[..]);
    let expected = (rest.len() / 32).min(1024);
    let (mut lines, mut updates) = (Vec::with_capacity(expected), Vec::with_capacity(expected));
    let mut bytes = Vec::new();
    loop {
        let cut = |_| Error::invalid("the body ends in the middle of its JSON");
        let line = frames.next(&mut rest, &mut bytes).map_err(cut);
        let Some(line) = line.map_err(|error| at(frames.breaks + 1, &error))? else { break };
        let Some(update) = frames.parse(&bytes, Update::from_json) else { continue };
        if updates.len() == MAX_UPDATES {
            return Err(Failure::too_large(format_args!("{MAX_UPDATES} updates")));
        }
        lines.push(line);
        updates.push(update);
    }
    if body.bytes.trim_ascii().is_empty() {
        return Err(Error::invalid("the body is empty").into());
    }
    Ok((lines, updates))
}

/// The failure that says what to do with the request as a whole.
fn verdict(lines: &[u64], results: &[Result<Receipt>], has_key: bool) -> Option<Failure> {
    let errors =
        lines.iter().zip(results).filter_map(|(&line, it)| Some((line, it.as_ref().err()?)));
    let rank = |error: &Error| match error.kind() {
        ErrorKind::InDoubt | ErrorKind::TimedOut => 0,
        ErrorKind::Rejected => 1,
        _ if error.may_resend() => 3,
        _ => 2,
    };
    let (line, error) = errors.min_by_key(|(_, error)| rank(error))?;
    // Each update of an atomic batch carries the error of the one at fault.
    let mut failure =
        at(error.update().and_then(|place| lines.get(place).copied()).unwrap_or(line), error);
    // Clients resend after 429 and 503, and take 400 to mean that nothing was done.
    let is_safe = has_key && error.may_resend();
    let is_accepted =
        |result: &Result<Receipt>| result.as_ref().is_ok_and(|it| has_key || !it.duplicate);
    if rank(error) > 0 && !is_safe && results.iter().any(is_accepted) {
        failure.status = StatusCode::UNPROCESSABLE_ENTITY;
    }
    Some(failure)
}

fn report(error: Option<&Failure>, lines: &[u64], results: &[Result<Receipt>]) -> Vec<u8> {
    #[derive(Serialize)]
    struct Limit<'a> {
        field: &'a str,
        side: &'static str,
    }
    #[derive(Serialize)]
    struct Answered<'a> {
        duplicate: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        granted: Option<bool>,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        missing: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        failed_limit: Option<Limit<'a>>,
        #[serde(skip_serializing_if = "BTreeMap::is_empty")]
        values: BTreeMap<&'a str, Json<'a, Value>>,
    }
    // Writing to a vector cannot fail.
    fn put(out: &mut Vec<u8>, before: &str, content: &impl Serialize, after: &str) {
        out.extend(before.as_bytes());
        let _ = serde_json::to_writer(&mut *out, content);
        out.extend(after.as_bytes());
    }

    let mut out = Vec::with_capacity(64 + 20 * results.len());
    out.push(b'{');
    error.into_iter().for_each(|error| put(&mut out, r#""error":"#, error, ","));
    out.extend(br#""results":["#);
    for (result, &line) in results.iter().zip(lines) {
        match result {
            Ok(Receipt { duplicate: false, reply: None, .. }) => {
                out.extend(br#"{"duplicate":false},"#)
            }
            Ok(receipt) => {
                let limit =
                    |(field, side): (_, coalescer_model::Side)| Limit { field, side: side.name() };
                let told = Answered {
                    duplicate: receipt.duplicate,
                    granted: receipt.granted(),
                    missing: receipt.missing(),
                    failed_limit: receipt.failed_limit().map(limit),
                    values: receipt.values().map(|(field, value)| (field, Json(value))).collect(),
                };
                put(&mut out, "", &told, ",")
            }
            Err(error) => put(&mut out, r#"{"error":"#, &at(line, error), "},"),
        }
    }
    out.pop_if(|last| *last == b',');
    out.extend(b"]}\n");
    out
}
