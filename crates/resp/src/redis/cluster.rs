//! Makes a cluster look like one node that has every slot, so that no client goes around coalescer.

use coalescer_redis::{
    keys::SLOTS,
    reply::{bytes, items},
};
use redis::Value;

use super::{pass::tell, upstream::Upstream};
use crate::{
    client::Client,
    meters::Way,
    reply::Reply,
    request::{Command, integer, lower},
    step::Step,
    wire::{Flow, Gone},
};

const NODE_ID: &str = "c0a1e5ce00000000000000000000000000000000";
/// A `SCAN` cursor is the node's own, times this, plus the node's place among the masters.
const MOST_NODES: i64 = 1024;
/// Of one node, where replies have to be joined here.
const REPLY_BYTES: usize = 4 << 20;

fn map(members: Vec<(&str, Reply)>) -> Reply {
    Reply::Map(members.into_iter().flat_map(|(name, value)| [name.into(), value]).collect())
}

fn strings(reply: &Value) -> impl Iterator<Item = Reply> {
    items(reply).iter().map(|item| bytes(item).into())
}

/// One reply for those of all masters. A count of replicas, or a yes, holds only if all give it.
fn join(command: &Command, replies: &[Value]) -> Reply {
    let number = |reply: &Value| if let Value::Int(number) = reply { Some(*number) } else { None };
    let least = |place: usize| {
        let numbers = replies.iter().filter_map(|reply| number(items(reply).get(place)?));
        Reply::Int(numbers.min().unwrap_or(0))
    };
    let numbers = replies.iter().filter_map(number);
    let names = Vec::from_iter(replies.iter().filter(|it| matches!(it, Value::BulkString(_))));
    match (&*command.name, replies.first(), fastrand::choice(names)) {
        ("dbsize", ..) => Reply::Int(numbers.sum()),
        ("wait", ..) => Reply::Int(numbers.min().unwrap_or(0)),
        ("keys", ..) => Reply::Array(replies.iter().flat_map(strings).collect()),
        (_, Some(Value::Array(first)), _) => Reply::Array((0..first.len()).map(least).collect()),
        (.., Some(name)) => bytes(name).into(),
        (_, Some(Value::Nil), _) => Reply::Null,
        _ => Reply::OK,
    }
}

impl Upstream<'_> {
    #[inline]
    pub(super) fn spans_cluster(&self, command: &Command) -> bool {
        self.redis.nodes.is_cluster
            && match &*command.name {
                "flushall" | "flushdb" | "dbsize" | "keys" | "scan" | "randomkey" => true,
                "wait" | "waitaof" => true,
                "config" => matches!(&*lower(command.word(1)), "set" | "rewrite" | "resetstat"),
                "cluster" => {
                    matches!(&*lower(command.word(1)), "slots" | "shards" | "nodes" | "myid")
                }
                "script" | "function" => {
                    matches!(
                        &*lower(command.word(1)),
                        "load" | "exists" | "flush" | "delete" | "restore"
                    )
                }
                _ => command.is("client", "tracking"),
            }
    }

    fn describe(&self, command: &Command) -> Reply {
        let (ip, port) = (self.address.ip().to_canonical().to_string(), self.address.port());
        let (slots, number) =
            (vec![Reply::Int(0), Reply::Int((SLOTS - 1).into())], Reply::Int(port.into()));
        match &*lower(command.word(1)) {
            "tracking" => {
                Reply::error("coalescer: CLIENT TRACKING does not work in front of a cluster")
            }
            "myid" => NODE_ID.into(),
            "nodes" => {
                format!("{NODE_ID} {ip}:{port}@0 myself,master - 0 0 1 connected 0-{}\n", SLOTS - 1)
                    .into()
            }
            "slots" => {
                let node = Reply::Array(vec![ip.into(), number, NODE_ID.into()]);
                Reply::Array(vec![Reply::Array([slots, vec![node]].concat())])
            }
            _ => {
                let node = map(vec![
                    ("id", NODE_ID.into()),
                    ("port", number),
                    ("ip", ip.clone().into()),
                    ("endpoint", ip.into()),
                    ("role", "master".into()),
                    ("replication-offset", Reply::Int(0)),
                    ("health", "online".into()),
                ]);
                Reply::Array(vec![map(vec![
                    ("slots", Reply::Array(slots)),
                    ("nodes", Reply::Array(vec![node])),
                ])])
            }
        }
    }

    pub(super) async fn answer_for_cluster(
        &mut self,
        client: &mut Client,
        step: &Step,
        command: &Command,
    ) -> Flow {
        if let "cluster" | "client" = &*command.name {
            client.wire.reply(&self.describe(command));
            return Ok(());
        }
        let (routes, _barrier) = self.prepare(client, std::slice::from_ref(step)).await?;
        if let [Err(reply)] = &routes[..] {
            tell(&mut client.wire, step, reply);
            return Ok(());
        }
        self.front.meters.count(Way::Passed, 1);
        let masters = self.redis.master_places();
        let reply = match &*command.name {
            "scan" => self.scan(client, command, &masters).await?,
            _ => self.ask_all(client, command, &masters).await?,
        };
        client.wire.reply(&reply.unwrap_or_else(|error| error));
        client.make_room(self.front).await
    }

    pub(super) async fn ask(
        &mut self,
        client: &mut Client,
        node: u16,
        command: &Command,
    ) -> Flow<Result<Value, Reply>> {
        match self.send_to(client, node, command).await? {
            Ok(()) => self.reply_from(client, node).await,
            Err(refusal) => Ok(Err(refusal)),
        }
    }

    async fn send_to(
        &mut self,
        client: &mut Client,
        node: u16,
        command: &Command,
    ) -> Flow<Result<(), Reply>> {
        let link = match self.link((node, false), client.wire.is_resp3).await {
            Ok(link) => link,
            Err(error) => return Ok(Err(error.into())),
        };
        link.add(&command.frame);
        link.send(&mut client.wire).await.map(Ok)
    }

    async fn reply_from(&mut self, client: &mut Client, node: u16) -> Flow<Result<Value, Reply>> {
        let (link, mut reply) = (self.links.get_mut(&(node, false)).ok_or(Gone)?, Vec::new());
        if self.is_listening && !client.wire.is_resp3 {
            link.relay_messages(&mut client.wire).await?;
        }
        link.relay_pushes(&mut client.wire).await?;
        let keep = |_: &mut _, piece: &[u8]| {
            reply.extend(if reply.len() <= REPLY_BYTES { piece } else { &[] })
        };
        let is_ok = link.read(&mut client.wire, keep).await?;
        if reply.len() > REPLY_BYTES {
            return Ok(Err(Reply::error(
                "coalescer: a node's reply is over 4 MiB; use SCAN, with a smaller COUNT",
            )));
        } else if is_ok {
            return redis::parse_redis_value(&reply).map(Ok).map_err(|_| Gone);
        }
        Ok(Err(Reply::Error(String::from_utf8_lossy(&reply[1..]).trim_end().into())))
    }

    async fn ask_all(
        &mut self,
        client: &mut Client,
        command: &Command,
        masters: &[u16],
    ) -> Flow<Result<Reply, Reply>> {
        // All get it before any is waited for, so that their timeouts run together.
        let (mut sent, mut replies) = (Vec::new(), Vec::new());
        for &node in masters {
            match self.send_to(client, node, command).await? {
                Ok(()) => sent.push(node),
                Err(refusal) => replies.push(Err(refusal)),
            }
        }
        for node in sent {
            replies.push(self.reply_from(client, node).await?);
        }
        Ok(replies.into_iter().collect::<Result<Vec<_>, _>>().map(|all| join(command, &all)))
    }

    async fn scan(
        &mut self,
        client: &mut Client,
        command: &Command,
        masters: &[u16],
    ) -> Flow<Result<Reply, Reply>> {
        let cursor = integer(command.word(1)).filter(|cursor| *cursor >= 0);
        let place = cursor.map(|cursor| (cursor / MOST_NODES, cursor % MOST_NODES));
        let Some(((own, place), &node)) =
            place.and_then(|it| Some((it, masters.get(it.1 as usize)?)))
        else {
            return Ok(Err(Reply::error("invalid cursor")));
        };
        let own = own.to_string();
        let words = Vec::from_iter([b"SCAN", own.as_bytes()].into_iter().chain(command.words(2)));
        let page = self.ask(client, node, &Command::of(&words)).await?;
        Ok(page.and_then(|page| {
            let [next, keys] = items(&page) else { return Err(Reply::error("invalid cursor")) };
            let next = match integer(bytes(next)).and_then(|next| next.checked_mul(MOST_NODES)) {
                Some(0) => (place + 1) % masters.len() as i64,
                next => next.ok_or_else(|| Reply::error("invalid cursor"))? + place,
            };
            Ok(Reply::Array(vec![next.to_string().into(), Reply::Array(strings(keys).collect())]))
        }))
    }
}
