//! Finds the layouts that an earlier release has left: its notes, and its lists of chunks.

use std::time::Duration;

use coalescer_model::{
    Error, Key, RecordId, Result,
    config::Kind,
    sink::{Inventory, async_trait},
};
use coalescer_support::notes;
use futures::future::join_all;
use redis::Value;

use crate::{
    RedisSink,
    keys::RAW_TABLE,
    node::{Lane, Node},
    reply,
};

/// Redis can only search all of its keys. A node with more than these is not searched.
const MOST_KEYS: i64 = 100_000;
/// About a millisecond of the server's time.
const PAGE_KEYS: u32 = 1000;
/// How long one node of a cluster may keep the others' records waiting.
const PATIENCE: Duration = Duration::from_millis(400);

/// A user who may not run it gets nothing.
async fn ask(node: &Node, command: &redis::Cmd) -> Result<Option<Value>> {
    let mut commands = redis::pipe();
    commands.add_command(command.clone());
    let replies = match node.send(Lane::Reads, &commands).await {
        Err(failure) if failure.may_be_closed() => node.send(Lane::Reads, &commands).await,
        replies => replies,
    };
    match replies.map_err(|failure| node.explain(failure))?.pop() {
        // A proxy may lack the command.
        Some(Value::ServerError(error)) if ["NOPERM", "ERR"].contains(&error.code()) => Ok(None),
        Some(Value::ServerError(error)) => Err(node.refusal(&error)),
        reply => Ok(reply),
    }
}

async fn search(node: &Node) -> Result<Vec<Vec<u8>>> {
    let mut found = Vec::new();
    let Some(Value::Int(1..=MOST_KEYS)) = ask(node, &redis::cmd("DBSIZE")).await? else {
        return Ok(found);
    };
    for pattern in [&*format!("{}:*", notes::TABLE), "{*}~parts"] {
        let mut cursor = b"0".to_vec();
        loop {
            let mut scan = redis::cmd("SCAN");
            scan.arg(&cursor[..]).arg("MATCH").arg(pattern).arg("COUNT").arg(PAGE_KEYS);
            let page = ask(node, &scan).await?.unwrap_or_default();
            let [next, keys] = reply::items(&page) else { return Ok(found) };
            found.extend(reply::strings(keys));
            cursor = reply::bytes(next).into();
            if cursor == b"0" {
                break;
            }
        }
    }
    Ok(found)
}

/// The parts of a composite key, as they are joined in a name.
fn split(name: &str) -> Key {
    let (mut parts, mut part, mut letters) = (Vec::new(), String::new(), name.chars());
    while let Some(letter) = letters.next() {
        match letter {
            ':' => parts.push(std::mem::take(&mut part).into()),
            '\\' => part.extend(letters.next()),
            _ => part.push(letter),
        }
    }
    Key::Composite(parts.into_iter().chain([part.into()]).collect())
}

impl RedisSink {
    fn notes_at(&self, name: &[u8]) -> Vec<Key> {
        if let Some(record) = name.strip_prefix(b"{").and_then(|it| it.strip_suffix(b"}~parts")) {
            let note = |record: RecordId| Key::Composite([record.table.into()].into());
            return self.shapes.records_at(record).map(note).collect();
        }
        let key = String::from_utf8_lossy(name.get(notes::TABLE.len() + 1..).unwrap_or_default());
        Vec::from_iter(Some(split(&key)).filter(|key| key.parts().len() == 2))
    }
}

#[async_trait]
impl Inventory for RedisSink {
    fn may_have_layout(&self, table: &str) -> bool {
        table != RAW_TABLE && matches!(self.shapes.of(table).kind, Kind::Hash | Kind::Counter)
    }

    async fn may_read_notes(&self) -> Result<bool> {
        self.nodes.refresh().await?;
        let name = self.shapes.name(&notes::id("any"));
        let mut trial = redis::cmd("EXISTS");
        trial.arg(&name[..]).arg(crate::keys::base(&name));
        let asked = ask(&self.nodes.master(self.slot(&name)), &trial).await;
        Ok(asked.inspect_err(|_| self.nodes.suspect_slots())?.is_some())
    }

    async fn list(&self, visit: &mut (dyn FnMut(RecordId) + Send)) -> Result<()> {
        let names = if self.nodes.is_cluster {
            let masters = self.nodes.masters();
            let each = masters.iter().map(|(_, node)| tokio::time::timeout(PATIENCE, search(node)));
            join_all(each).await.into_iter().flatten().flatten().flatten().collect()
        } else {
            search(&self.nodes.master(0)).await.map_err(Error::unavailable)?
        };
        names.iter().flat_map(|name| self.notes_at(name)).for_each(|key| visit(notes::id(key)));
        Ok(())
    }
}
