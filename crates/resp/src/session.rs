//! One connection: its login, and its commands in order.

use std::{future::poll_fn, net::SocketAddr, pin::pin, sync::Arc};

use bytes::Buf;
use coalescer_engine::{Holder, Reserved};
use coalescer_front::{
    Stopping,
    access::{Caller, Pass, Role},
    backend::Backend,
    cluster::Commands,
    connections::GREETING,
};
use futures::{FutureExt, future::OptionFuture};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::{Instant, sleep_until},
};

use crate::{
    client::Client,
    forward::{Forwarder, RESP3},
    front::{Front, Sender},
    json, login, merge,
    multi::Transaction,
    redis::{Upstream, is_scripting},
    reply::Reply,
    request::{Command, Parser, WORD_BYTES, lower},
    rows::Rows,
    script,
    step::{Permit, Step},
    wire::{Flow, Gone, MUCH, PATIENCE, Wire},
};

/// Commands that are taken together.
const BATCH: usize = 1024;
/// What one takes until it is answered, and what a connection's may take without the account.
const COMMAND_BYTES: usize = 1024;
const FIRST_COMMANDS: u64 = 2048;
/// The longest command before a login.
const STRANGER_BYTES: usize = 16 << 10;
/// Each wait for the store takes a millisecond or so. After this many in one pipeline, a few
/// increments among other commands pass through with those.
const FREE_WAITS: usize = 2;

enum Behind<'a> {
    Redis(Box<Upstream<'a>>),
    Rows(Rows),
}

struct Session<'a> {
    front: &'a Front,
    client: Client,
    behind: Behind<'a>,
    address: SocketAddr,
    /// Who the client is, unless its token has a name.
    unnamed: Caller,
    /// Until it has logged in: by when it must.
    login_deadline: Option<Instant>,
    /// Once it has: what a reload may take away.
    pass: Option<Pass>,
    transaction: Option<Transaction>,
    /// The next command's reply is not wanted.
    skips_one: bool,
    steps: Vec<Step>,
}

/// A pipeline with an `allowance` for its replies comes from a client that has logged in elsewhere.
pub async fn converse(
    front: &Front,
    (wire, caller): (Wire, Caller),
    address: SocketAddr,
    stopping: Stopping,
    allowance: Option<usize>,
) {
    let sender = Sender { caller: caller.clone(), unsynced: Default::default() };
    let client = Client { wire, sender, is_admin: false, allowance };
    let mut session = Session {
        front,
        client,
        behind: Behind::Rows(Rows::default()),
        address,
        unnamed: caller,
        login_deadline: None,
        pass: None,
        transaction: None,
        skips_one: false,
        steps: Vec::new(),
    };
    if allowance.is_none() {
        session.reset();
    }
    let Err(Gone) = session.converse(stopping).await;
    let Session { mut client, behind, .. } = session;
    drop(behind);
    if client.sync(front).await.is_ok() {
        client.wire.close().await;
    }
}

impl Session<'_> {
    fn reset(&mut self) {
        let (is_open, wire) = (login::is_open(self.front), &mut self.client.wire);
        (wire.is_resp3, wire.is_muted, self.client.is_admin) = (false, false, is_open);
        self.login_deadline = self.login_deadline.or((!is_open).then(|| Instant::now() + GREETING));
        self.pass = is_open.then(|| self.front.access.pass(Vec::new(), Role::Admin));
        (self.transaction, self.skips_one) = (None, false);
        self.behind = match &self.front.redis {
            Some(redis) => Behind::Redis(Upstream::new(self.front, redis, self.address).into()),
            None => Behind::Rows(Rows::default()),
        };
    }

    fn limit(&self) -> usize {
        let most = self.front.config().service.max_message as usize;
        if self.login_deadline.is_some() { STRANGER_BYTES } else { most }
    }

    async fn converse(&mut self, stopping: Stopping) -> Flow<std::convert::Infallible> {
        let (mut parser, mut stop) = (Parser::default(), pin!(stopping.begins()));
        // By when the large request that is arriving must be whole.
        let mut arrival = None;
        let mut batch = self.front.memory().account.open(Holder::Pipelines);
        loop {
            let (count, has_more) = self.take_batch(&mut parser, &mut batch).await?;
            let unparsed = self.client.wire.input.len();
            self.run().await?;
            self.client.sync(self.front).await?;
            if batch.bytes() > 0 {
                self.steps = Vec::new();
                batch.resize(0);
            }
            if count > 0 && self.transaction.is_none() && self.client.wire.is_large() {
                self.client.wire.expect_little();
                arrival = None;
            }
            self.client.wire.make_room().await?;
            if !has_more {
                let deadline = arrival.unwrap_or_else(|| Instant::now() + PATIENCE);
                self.expect(&parser, deadline).await?;
                let rest = || Instant::now() + PATIENCE;
                arrival = self.client.wire.is_large().then(|| arrival.unwrap_or_else(rest));
            }
            // More may have come during a wait for Redis.
            if has_more || self.client.wire.input.len() > unparsed {
                tokio::task::yield_now().await;
                continue;
            }
            let deadline = self.login_deadline.or(arrival).map(sleep_until);
            // A subscriber may never send another command.
            let listens = matches!(&self.behind, Behind::Redis(upstream) if upstream.is_listening);
            let revoked = self.pass.as_mut().filter(|_| listens).map(|pass| Box::pin(pass.ends()));
            tokio::select! {
                biased;
                Some(()) = OptionFuture::from(revoked) => return Err(Gone),
                () = &mut stop => return Err(Gone),
                more = Self::wait(&mut self.behind, &mut self.client) => more?,
                Some(()) = OptionFuture::from(deadline) => return self.refuse("timed out").await,
            }
        }
    }

    /// Holds room for what is arriving. A transaction that finds none fails, and frees its own.
    async fn expect(&mut self, parser: &Parser, deadline: Instant) -> Flow {
        loop {
            let ((arriving, may_grow), wire) = (parser.expected(), &mut self.client.wire);
            let queued = self.transaction.as_mut().filter(|it| it.bytes > 0);
            let bytes = arriving.max(wire.input.len()) + queued.as_ref().map_or(0, |it| it.bytes);
            // On its way to its key's owner, a command is held a third time.
            let is_forwarded = self.front.backend.alone().is_none() && self.front.redis.is_none();
            let bytes = if is_forwarded { bytes + bytes / 2 } else { bytes };
            let expected = (bytes, may_grow || queued.is_some());
            let Err(error) = wire.expect(expected, self.front.memory(), deadline).await else {
                return Ok(());
            };
            let Some(queued) = queued else { return self.refuse(&error.to_string()).await };
            let refusal = Some(Reply::Error(format!("EXECABORT coalescer: {error}")));
            *queued = Transaction::doomed(refusal);
            wire.expect_little();
        }
    }

    /// Ends when the client has sent more.
    async fn wait(behind: &mut Behind<'_>, client: &mut Client) -> Flow {
        match behind {
            Behind::Redis(upstream) => upstream.wait(client).await,
            Behind::Rows(_) => poll_fn(|cx| client.wire.poll_receive(cx)).await,
        }
    }

    async fn refuse<T>(&mut self, why: &str) -> Flow<T> {
        self.steps.push(Step::Ready(Reply::error(format_args!("Protocol error: {why}"))));
        self.run().await.and(Err(Gone))
    }

    /// Gives how many commands it took, and whether the input may hold more.
    async fn take_batch(
        &mut self,
        parser: &mut Parser,
        room: &mut Reserved,
    ) -> Flow<(usize, bool)> {
        let (mut bytes, is_revoked) = (0, self.is_revoked());
        for count in 0..BATCH {
            // A large request's room is freed before a command that may block.
            let ends_large = count > 0 && self.client.wire.is_large() && self.transaction.is_none();
            if ends_large || bytes > FIRST_COMMANDS.max(room.bytes()) && !room.try_resize(2 * bytes)
            {
                return Ok((count, true));
            }
            let limit = self.limit();
            let command = match parser.next(&mut self.client.wire.input, limit) {
                Ok(Some(command)) => command,
                Ok(None) => return Ok((count, false)),
                Err(why) => return self.refuse(why).await,
            };
            bytes += (COMMAND_BYTES + 2 * WORD_BYTES * command.len()) as u64;
            let is_own = matches!(
                &*command.name,
                "auth"
                    | "hello"
                    | "quit"
                    | "reset"
                    | "multi"
                    | "exec"
                    | "discard"
                    | "client"
                    | "post"
                    | "host:"
                    | json::NAME
            );
            if is_own
                || is_revoked
                || self.screens(&command)
                || self.skips_one
                || self.login_deadline.is_some()
                || self.transaction.is_some()
            {
                Box::pin(self.take(command)).await?;
            } else {
                self.steps.push(Step::One(command));
            }
        }
        Ok((BATCH, true))
    }

    fn is_revoked(&mut self) -> bool {
        self.pass.as_mut().is_some_and(|pass| !pass.holds())
    }

    /// For a command that the session has a say in.
    async fn take(&mut self, command: Command) -> Flow {
        let is_skipped = std::mem::take(&mut self.skips_one);
        let step = match &*command.name {
            // A web page can send these lines to loopback, and commands after them.
            "post" | "host:" => return Err(Gone),
            "quit" => {
                self.steps.push(Step::Ready(Reply::OK));
                return self.run().await.and(Err(Gone));
            }
            "reset" => {
                self.run().await?;
                self.reset();
                Some(Step::Ready(Reply::Status("RESET")))
            }
            "auth" | "hello" if self.transaction.is_none() => {
                self.log_in(&command).await?.map(Step::Ready)
            }
            _ if self.is_revoked() => {
                self.steps
                    .push(Step::Ready(Reply::Error("NOAUTH The token is no longer valid.".into())));
                return self.run().await.and(Err(Gone));
            }
            _ if self.login_deadline.is_some() => {
                Some(Step::Ready(Reply::Error("NOAUTH Authentication required.".into())))
            }
            _ if self.transaction.is_some() => Some(self.queue(command).await?),
            "multi" | "exec" | "discard" if command.len() > 1 => {
                Some(Step::Ready(Reply::wrong_arity(&command.name)))
            }
            "multi" => {
                self.transaction = Some(Transaction::default());
                Some(Step::Ready(Reply::OK))
            }
            "exec" | "discard" => Some(Step::Ready(Reply::error(format_args!(
                "{} without MULTI",
                command.name.to_uppercase()
            )))),
            "client" if command.is("client", "reply") => {
                return self.mute(&command, is_skipped).await;
            }
            json::NAME => Some(json::read(&command)),
            _ => Some(self.screen(command).await?.map_or_else(Step::Ready, Step::One)),
        };
        self.steps.extend(step);
        if is_skipped {
            self.run().await?;
            self.client.wire.is_muted = false;
        }
        Ok(())
    }

    #[inline]
    fn screens(&self, command: &Command) -> bool {
        !self.front.access.is_open() && is_scripting(&command.name)
    }

    /// Gives the command as Redis is to get it from this client.
    async fn screen(&mut self, command: Command) -> Flow<Result<Command, Reply>> {
        let Some(redis) = self.front.redis.as_ref().filter(|_| self.screens(&command)) else {
            return Ok(Ok(command));
        };
        // This one goes to Redis at once, and must not overtake a `SCRIPT FLUSH`.
        if command.is("script", "load") {
            self.run().await?;
        }
        Ok(redis.screen(command, self.client.is_admin).await)
    }

    /// `CLIENT REPLY`, which never passes: coalescer has to see Redis's replies.
    async fn mute(&mut self, command: &Command, is_skipped: bool) -> Flow {
        self.run().await?;
        let wire = &mut self.client.wire;
        let is_off = wire.is_muted && !is_skipped;
        let (is_muted, reply) = match (&*lower(command.word(2)), command.len()) {
            ("on", 3) => (false, Reply::OK),
            ("off", 3) => (true, Reply::OK),
            ("skip", 3) => {
                self.skips_one = !is_off;
                (true, Reply::OK)
            }
            _ => (is_off, Reply::error("syntax error")),
        };
        wire.is_muted = is_muted;
        wire.reply(&reply);
        Ok(())
    }

    /// Gives the reply, unless Redis has.
    async fn log_in(&mut self, command: &Command) -> Flow<Option<Reply>> {
        self.run().await?;
        let read = if &*command.name == "auth" { login::auth } else { login::hello };
        let hello = match read(command) {
            Ok(hello) => hello,
            Err(refusal) => return Ok(Some(refusal)),
        };
        if let Some(login) = &hello.login {
            match login.check(self.front).await {
                Ok(is_admin) => (self.client.is_admin, self.login_deadline) = (is_admin, None),
                Err(refusal) => return Ok(Some(refusal)),
            }
            let role = if self.client.is_admin { Role::Admin } else { Role::Write };
            self.pass = Some(self.front.access.pass(login.password.into(), role));
            let named = self.front.access.name_of(login.password);
            self.client.sender.caller = named.unwrap_or_else(|| self.unnamed.clone());
        }
        let is_resp3 = hello.is_resp3.unwrap_or(self.client.wire.is_resp3);
        Ok(match &mut self.behind {
            _ if &*command.name == "auth" => Some(Reply::OK),
            _ if self.login_deadline.is_some() => Some(Reply::Error(
                "NOAUTH HELLO must be called with the client already authenticated, or with AUTH"
                    .into(),
            )),
            Behind::Redis(upstream) => {
                upstream.hello(&mut self.client, is_resp3, hello.name).await?
            }
            Behind::Rows(rows) => {
                rows.name = hello.name.or(rows.name.take());
                self.client.wire.is_resp3 = is_resp3;
                Some(login::greeting(is_resp3, false))
            }
        })
    }

    /// Takes a command that comes while a transaction is open.
    async fn queue(&mut self, command: Command) -> Flow<Step> {
        let mut transaction = self.transaction.take().unwrap_or_default();
        match transaction.end(&command) {
            Some(Ok(commands)) => Ok(Step::Exec(commands)),
            Some(Err(reply)) => {
                self.run().await?;
                if let Behind::Redis(upstream) = &mut self.behind {
                    upstream.unwatch(&mut self.client).await?;
                }
                Ok(Step::Ready(reply))
            }
            None => {
                let command = self.screen(command).await?;
                let reply = transaction.add(command, self.front, self.client.is_admin).await;
                self.transaction = Some(transaction);
                Ok(Step::Ready(reply))
            }
        }
    }

    /// Takes each step in order, as many together as can go together.
    async fn run(&mut self) -> Flow {
        let Self { front, client, behind, steps, .. } = self;
        script::note(front, steps);
        let (mut rest, mut waits, mut forwarder) = (&mut steps[..], 0, None);
        while let Some(first) = rest.first() {
            if let (
                coalescer_front::backend::Backend::Cluster(cluster),
                Behind::Rows(rows),
                false,
            ) = (&front.backend, &mut *behind, matches!(first, Step::Write(_)))
            {
                let forwarder = forwarder.get_or_insert_with(|| Forwarder::new(front, cluster));
                let (taken, _room) = Box::pin(forwarder.forward(client, rest)).await?;
                let now;
                (now, rest) = rest.split_at_mut(taken.max(1));
                rows.answer(front, client, now).await?;
                continue;
            }
            let may_wait = waits < FREE_WAITS;
            let permit = match behind {
                Behind::Redis(upstream) => upstream.permit(may_wait),
                Behind::Rows(_) => Some(Permit { transactions: true, database: 0, may_wait }),
            };
            let taken = match (first, permit) {
                (Step::Write(_), _) => json::write(front, client, rest).await,
                (_, Some(permit)) if script::begins(front, rest, permit) => {
                    script::merge(front, client, rest, permit).await?
                }
                (_, Some(permit)) => merge::merge(front, client, rest, permit).await?,
                (_, None) => 0,
            };
            waits += usize::from(taken > 0);
            let is_next = |&place: &usize| match (&rest[place - 1], &rest[place]) {
                (_, Step::Write(_)) => true,
                // What follows may have to be forwarded.
                _ if front.backend.alone().is_none() && front.redis.is_none() => true,
                (Step::One(last), _) if &*last.name == "select" => true,
                _ => permit.is_some_and(|permit| {
                    merge::begins(front, &rest[place..], permit)
                        || script::begins(front, &rest[place..], permit)
                }),
            };
            let end = (taken.max(1)..rest.len()).find(is_next);
            let now;
            (now, rest) = rest.split_at_mut(end.unwrap_or(rest.len()));
            match behind {
                Behind::Redis(upstream) => upstream.answer(client, now).await?,
                Behind::Rows(rows) => rows.answer(front, client, now).await?,
            }
        }
        steps.clear();
        Ok(())
    }
}

/// Runs a forwarded pipeline as a client of the shard's engine alone.
pub fn runner(front: &Arc<Front>, address: std::net::SocketAddr, ended: Stopping) -> Commands {
    let front = Arc::downgrade(front);
    Box::new(move |shard, caller, bytes, room| {
        let (front, ended) = (front.upgrade(), ended.clone());
        async move {
            let Some(front) = front.map(|it| it.on(Backend::Alone(shard))) else {
                return Vec::new();
            };
            let ((mut ours, theirs), mut replies) = (tokio::io::duplex(MUCH), Vec::new());
            let mut wire = Wire::new(Box::new(theirs), &front.memory().account);
            // It is whole and has its room, so the session must not wait for more.
            wire.input = bytes::Bytes::from(bytes).into();
            wire.is_resp3 = wire.input.try_get_u8() == Ok(RESP3);
            let _ = ours.shutdown().await;
            let session = converse(&front, (wire, Caller(caller)), address, ended, Some(room));
            let _ = tokio::join!(session, ours.read_to_end(&mut replies));
            replies
        }
        .boxed()
    })
}
