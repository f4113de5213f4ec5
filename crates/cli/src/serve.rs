//! `coalescer serve`.

use coalescer_engine::Builder;
use coalescer_model::{Config, ErrorKind, Result, config::Secret};
use coalescer_server::Serving;

use crate::{args::Serve, flag::set, output::Success, target};

/// Lays the flags over the settings.
pub fn configure(config: &mut Config, flags: Serve) {
    set(&mut config.kafka.shards, flags.shards);
    set(&mut config.kafka.password, flags.kafka_password.map(Secret::from));
    config.kafka.adopt_source |= flags.adopt_source;
    let service = &mut config.service;
    let tokens = |given: Vec<String>| {
        (!given.is_empty()).then(|| Vec::from_iter(given.iter().map(Secret::from)))
    };
    set(&mut service.listen, flags.listen);
    set(&mut service.http, flags.http);
    set(&mut service.resp, flags.resp.map(Some));
    set(&mut service.instances, Some(flags.instances).filter(|all| !all.is_empty()));
    set(&mut service.advertise, flags.advertise);
    set(&mut service.journal, flags.journal);
    set(&mut service.source, flags.source);
    set(&mut service.drain_timeout, flags.drain_timeout);
    set(&mut service.write_tokens, tokens(flags.write_token));
    set(&mut service.admin_tokens, tokens(flags.admin_token));
    set(&mut service.monitor_tokens, tokens(flags.monitor_token));
    service.allow_unauthenticated |= flags.allow_unauthenticated;
}

pub async fn run(mut config: Config, flags: Serve) -> Result<Success> {
    configure(&mut config, flags);
    let mut stopped = std::pin::pin!(target::stop_signal());
    // A start can wait long for Kafka.
    let server = tokio::select! {
        biased;
        server = Serving::open(Builder::from(config)) => server?,
        () = &mut stopped => return Ok(true),
    };
    let (grpc, http) = (server.grpc_address(), server.http_address());
    #[cfg(feature = "resp")]
    if let Some(resp) = server.resp_address() {
        tracing::info!(%resp, "speaking the Redis protocol");
    }
    tracing::info!(%grpc, %http, recovered_records = server.pending_records(), "serving");
    match server.run(stopped).await {
        // Nothing is lost, and a supervisor should not take this for a crash.
        Err(error) if error.kind() == ErrorKind::TimedOut => tracing::warn!(%error, "stopped"),
        stopped => stopped?,
    }
    Ok(true)
}
