//! A transaction is held here until its `EXEC`, which is when its keys are known.

use super::{Behind, Session};
use crate::{json, reply::Reply, request::Command, rows, step::Step, wire::Flow};

#[derive(Default)]
pub struct Transaction {
    commands: Vec<Command>,
    pub bytes: usize,
    /// A command was refused, so `EXEC` will be too.
    is_doomed: bool,
    /// What `EXEC` is told instead, where there was no room for the commands.
    refusal: Option<Reply>,
}

impl Transaction {
    pub fn doomed(refusal: Option<Reply>) -> Self {
        Self { is_doomed: true, refusal, ..Self::default() }
    }
}

impl Session<'_> {
    /// Takes a command that comes while one is open.
    pub(super) async fn queue(&mut self, command: Command) -> Flow<Step> {
        let mut transaction = self.transaction.take().unwrap_or_default();
        let ending = match (&*command.name, command.len()) {
            ("exec", 1) if !transaction.is_doomed => return Ok(Step::Exec(transaction.commands)),
            ("exec", 1) => transaction.refusal.take().or(Some(Reply::Error(
                "EXECABORT Transaction discarded because of previous errors.".into(),
            ))),
            ("discard", 1) => Some(Reply::OK),
            _ => None,
        };
        if let Some(reply) = ending {
            self.run().await?;
            if let Behind::Redis(upstream) = &mut self.behind {
                upstream.unwatch(&mut self.client).await?;
            }
            return Ok(Step::Ready(reply));
        }
        let vetted = match self.screen(command).await? {
            Ok(command) => self.vet(&command, transaction.bytes).await.map(|()| command),
            refused => refused,
        };
        let reply = match vetted {
            Err(refusal) => {
                transaction = Transaction::doomed(None);
                refusal
            }
            Ok(command) if &*command.name == "multi" => {
                Reply::error("MULTI calls can not be nested")
            }
            Ok(command) if &*command.name == "watch" => {
                Reply::error("WATCH inside MULTI is not allowed")
            }
            Ok(_) if transaction.is_doomed => Reply::Status("QUEUED"),
            Ok(command) => {
                transaction.bytes += command.weight();
                transaction.commands.push(command);
                Reply::Status("QUEUED")
            }
        };
        self.transaction = Some(transaction);
        Ok(Step::Ready(reply))
    }

    /// Refuses a command that may not join a transaction of this size.
    async fn vet(&mut self, command: &Command, bytes: usize) -> Result<(), Reply> {
        match (&*command.name, &self.front.redis) {
            ("multi" | "exec" | "discard", _) if command.len() > 1 => {
                Err(Reply::wrong_arity(&command.name))
            }
            // `queue` refuses these alone. Only Valkey's table has them fail the transaction.
            ("multi", None) => Ok(()),
            ("watch", None) if command.len() > 1 => Ok(()),
            (name, _)
                if matches!(name, "auth" | "hello" | json::NAME)
                    || command.is("client", "reply") =>
            {
                Err(Reply::error("Command not allowed inside a transaction"))
            }
            _ if bytes + command.weight() > self.limit() => {
                Err(Reply::error("coalescer: the transaction is over max_message"))
            }
            (_, Some(redis)) => redis.vet(self.front, command, self.client.is_admin).await,
            (_, None) => rows::commands::vet(self.front, command),
        }
    }
}
