//! What a client has asked for, a command or a transaction at a time.

use coalescer_model::Update;

use crate::{reply::Reply, request::Command};

/// A command, or a transaction, on its way to its reply.
#[derive(Clone)]
pub enum Step {
    Ready(Reply),
    One(Command),
    Exec(Vec<Command>),
    Write(Box<Update>),
}

impl Step {
    #[inline]
    pub fn commands(&self) -> &[Command] {
        match self {
            Self::One(command) => std::slice::from_ref(command),
            Self::Exec(commands) => commands,
            Self::Ready(_) | Self::Write(_) => &[],
        }
    }
}
