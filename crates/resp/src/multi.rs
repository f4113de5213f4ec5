//! A transaction is held here until its `EXEC`, which is when its keys are known.

use crate::{front::Front, json, reply::Reply, request::Command, rows};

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

    /// If the command ends it: the commands to run, or the reply for one that is dropped.
    pub fn end(&mut self, command: &Command) -> Option<Result<Vec<Command>, Reply>> {
        let aborted = "EXECABORT Transaction discarded because of previous errors.";
        Some(match (&*command.name, command.len()) {
            ("exec", 1) if !self.is_doomed => Ok(std::mem::take(&mut self.commands)),
            ("exec", 1) => Err(self.refusal.take().unwrap_or(Reply::Error(aborted.into()))),
            ("discard", 1) => Err(Reply::OK),
            _ => return None,
        })
    }

    /// Takes any other command, or its refusal.
    pub async fn add(
        &mut self,
        command: Result<Command, Reply>,
        front: &Front,
        is_admin: bool,
    ) -> Reply {
        let vetted = match command {
            Ok(command) => self.vet(&command, front, is_admin).await.map(|()| command),
            refused => refused,
        };
        match vetted {
            Err(refusal) => {
                *self = Self::doomed(None);
                refusal
            }
            Ok(command) if &*command.name == "multi" => {
                Reply::error("MULTI calls can not be nested")
            }
            Ok(command) if &*command.name == "watch" => {
                Reply::error("WATCH inside MULTI is not allowed")
            }
            Ok(_) if self.is_doomed => Reply::Status("QUEUED"),
            Ok(command) => {
                self.bytes += command.weight();
                self.commands.push(command);
                Reply::Status("QUEUED")
            }
        }
    }

    /// Refuses a command that may not join it.
    async fn vet(&self, command: &Command, front: &Front, is_admin: bool) -> Result<(), Reply> {
        match (&*command.name, &front.redis) {
            ("multi" | "exec" | "discard", _) if command.len() > 1 => {
                Err(Reply::wrong_arity(&command.name))
            }
            // `add` refuses these alone. Only Valkey's table has them fail the transaction.
            ("multi", None) => Ok(()),
            ("watch", None) if command.len() > 1 => Ok(()),
            (name, _)
                if matches!(name, "auth" | "hello" | json::NAME)
                    || command.is("client", "reply") =>
            {
                Err(Reply::error("Command not allowed inside a transaction"))
            }
            _ if self.bytes + command.weight() > front.config().service.max_message as usize => {
                Err(Reply::error("coalescer: the transaction is over max_message"))
            }
            (_, Some(redis)) => redis.vet(front, command, is_admin).await,
            (_, None) => rows::commands::vet(front, command),
        }
    }
}
