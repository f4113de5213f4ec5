//! Asks the Sentinels which server is the master.

use std::{sync::Arc, time::Duration};

use coalescer_model::{Error, ErrorKind, Result};
use futures::{StreamExt, stream::FuturesUnordered};
use redis::Value;
use tokio::time::{Instant, timeout_at};

use crate::{
    node::{Host, Lane, Node},
    reply,
};

/// How long the Sentinels are waited for, and how much longer once one has answered.
const PATIENCE: Duration = Duration::from_secs(2);
const GRACE: Duration = Duration::from_millis(100);

pub struct Sentinels {
    pub nodes: Vec<Arc<Node>>,
    /// The name under which they watch it.
    pub master: String,
}

impl Sentinels {
    /// One that is cut off still names the old master, so the latest failover that any of a
    /// majority knows counts. Of the failures, one that waiting cannot mend is told.
    pub async fn find_master(&self) -> Result<Host> {
        let mut asks: FuturesUnordered<_> = self.nodes.iter().map(|node| self.ask(node)).collect();
        let mut failure = Error::unavailable("Redis: no Sentinel answers");
        let mut deadline = Instant::now() + PATIENCE;
        let mut answers = Vec::new();
        while answers.len() <= self.nodes.len() / 2
            && let Ok(Some(answer)) = timeout_at(deadline, asks.next()).await
        {
            match answer {
                Ok(answer) => {
                    answers.push(answer);
                    deadline = deadline.min(Instant::now() + GRACE);
                }
                Err(error) if failure.kind() != ErrorKind::Config => failure = error,
                Err(_) => {}
            }
        }
        answers.into_iter().max_by_key(|(epoch, _)| *epoch).map(|(_, host)| host).ok_or(failure)
    }

    /// The number of the last failover that this Sentinel knows, and the master since then.
    pub async fn ask(&self, node: &Node) -> Result<(u64, Host)> {
        let mut questions = redis::pipe();
        // Until a failover has ended, the first gives its number with the old address.
        for question in ["MASTER", "GET-MASTER-ADDR-BY-NAME"] {
            questions.cmd("SENTINEL").arg(question).arg(&self.master);
        }
        let mut sent = node.send(Lane::Reads, &questions).await;
        if sent.as_ref().is_err_and(|failure| failure.may_be_closed()) {
            sent = node.send(Lane::Reads, &questions).await;
        }
        let replies = sent.map_err(|failure| node.explain(failure))?;
        let epoch = replies.first().and_then(|it| reply::field(it, "config-epoch").parse().ok());
        if let Some(Value::ServerError(error)) = replies.last() {
            return Err(node.refusal(error));
        }
        let address = match replies.last().map(reply::items) {
            Some([host, port]) => {
                reply::text(port).parse().ok().map(|port| node.resolve(&reply::text(host), port))
            }
            _ => None,
        };
        // The name is not quoted: a URL with a misplaced password may have put that there.
        let unknown =
            "it watches no master of the name in the URL; SENTINEL MASTERS lists its names";
        Ok((epoch.unwrap_or(0), address.ok_or_else(|| node.error(ErrorKind::Config, unknown))?))
    }
}
