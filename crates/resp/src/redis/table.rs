//! What Redis's own `COMMAND` says of each command: where its keys are, and what it may do.

use std::collections::{BTreeSet, HashMap};

use coalescer_model::Text;
use coalescer_redis::reply::{bytes, items, text};
use redis::Value;

use crate::{
    reply::Reply,
    request::{Command, integer, lower},
};

/// Without keys and flags that say so, these can still see or change any key.
const SEE_ALL: [&str; 8] =
    ["save", "bgsave", "bgrewriteaof", "wait", "waitaof", "failover", "shutdown", "debug"];
/// These take over their connection.
const REPLICATE: [&str; 3] = ["sync", "psync", "replconf"];
/// Redis does not mark these as administrative. But they destroy or carry off what all clients have
/// stored, or run commands unseen.
const DRASTIC: [&str; 7] = [
    "flushall",
    "flushdb",
    "swapdb",
    "migrate",
    "function|flush",
    "function|restore",
    "script|debug",
];

enum Start {
    At(i64),
    /// After this word, which is looked for from this place on, or back from the end if negative.
    After(Text, i64),
    Unknown,
}

enum Extent {
    /// To this place after the start, or from the end if negative. There, a `share` above 1 says
    /// that only the first such part of the words are keys.
    Range { last: i64, share: i64 },
    /// A word says how many there are. Both places count from the start.
    Counted { count: i64, first: i64 },
}

struct Keys {
    start: Start,
    extent: Extent,
    step: usize,
}

#[derive(Default)]
pub struct Entry {
    name: Text,
    arity: i64,
    keys: Vec<Keys>,
    subcommands: Entries,
    writes: bool,
    touches_data: bool,
    blocks: bool,
    needs_admin: bool,
    forbids_multi: bool,
    forbids_scripts: bool,
    is_script: bool,
}

type Entries = HashMap<Text, Entry, foldhash::fast::RandomState>;

pub struct Table {
    entries: Entries,
    /// What needs an admin token and Redis would let a script run. Each name stands between spaces.
    pub forbidden_in_scripts: String,
}

/// What some commands can get at.
#[derive(Default)]
pub struct Reach<'a> {
    pub keys: Vec<&'a [u8]>,
    pub sees_all: bool,
    pub writes: bool,
    pub writes_all: bool,
    pub blocks: bool,
}

pub fn needs_admin(what: impl std::fmt::Display) -> Reply {
    Reply::Error(format!("NOPERM coalescer: {what} needs an admin token"))
}

/// Of a list of names and values in turn.
pub fn member<'a>(map: &'a Value, name: &str) -> &'a Value {
    let mut pairs = items(map).as_chunks().0.iter();
    pairs.find(|[own, _]| bytes(own) == name.as_bytes()).map_or(&Value::Nil, |[_, value]| value)
}

fn int(value: &Value) -> i64 {
    if let Value::Int(number) = value { *number } else { 0 }
}

fn has(flags: &Value, wanted: &str) -> bool {
    items(flags).iter().any(|flag| matches!(flag, Value::SimpleString(flag) if flag == wanted))
}

impl Keys {
    fn new(spec: &Value) -> Self {
        let [begin, find] = ["begin_search", "find_keys"].map(|name| member(spec, name));
        let number = |part, name| int(member(member(part, "spec"), name));
        let start = match (bytes(member(begin, "type")), bytes(member(find, "type"))) {
            (_, b"unknown") => Start::Unknown,
            _ if has(member(spec, "flags"), "incomplete") => Start::Unknown,
            (b"index", _) => Start::At(number(begin, "index")),
            (b"keyword", _) => Start::After(
                text(member(member(begin, "spec"), "keyword")),
                number(begin, "startfrom"),
            ),
            _ => Start::Unknown,
        };
        let extent = match bytes(member(find, "type")) {
            b"keynum" => Extent::Counted {
                count: number(find, "keynumidx"),
                first: number(find, "firstkey"),
            },
            _ => Extent::Range { last: number(find, "lastkey"), share: number(find, "limit") },
        };
        Self { start, extent, step: number(find, "keystep").max(1) as usize }
    }

    /// The first and the last place. `None` where Redis would find no keys.
    fn find(&self, command: &Command) -> Option<(i64, i64)> {
        let (len, word) = (command.len() as i64, |place: i64| command.word(place as usize));
        let start = match &self.start {
            Start::At(place) => *place,
            Start::After(keyword, from) => {
                let is_it = |place: &i64| word(*place).eq_ignore_ascii_case(keyword.as_bytes());
                1 + if *from < 0 {
                    (1..=len + from).rfind(is_it)
                } else {
                    (*from..len).find(is_it)
                }?
            }
            Start::Unknown => return None,
        };
        let (first, last) = match self.extent {
            Extent::Range { last: last @ 0.., .. } => (start, start + last),
            Extent::Range { last, share: ..=1 } => (start, len + last),
            Extent::Range { last, share } => (start, start + (len - start) / share + last),
            Extent::Counted { count, first } => {
                let count = integer(word(start + count))?.clamp(0, len);
                (start + first, start + first + count * self.step as i64 - 1)
            }
        };
        Some((first, last.min(len - 1)))
    }
}

impl Table {
    pub fn new(commands: &Value) -> Self {
        let entries = Self::entries(commands);
        let all = entries.values().flat_map(|entry| entry.subcommands.values().chain([entry]));
        let forbidden = all.filter(|entry| entry.needs_admin && !entry.forbids_scripts);
        let names = BTreeSet::from_iter(forbidden.map(|entry| &*entry.name));
        Self { forbidden_in_scripts: format!(" {} ", Vec::from_iter(names).join(" ")), entries }
    }

    fn entries(commands: &Value) -> Entries {
        let entry = |command| {
            let [name, arity, flags, _, _, _, groups, _, keys, subcommands, ..] = items(command)
            else {
                return None;
            };
            let name = lower(bytes(name));
            let is_script = name.starts_with("eval") || name.starts_with("fcall");
            let writes =
                has(flags, "write") || is_script && !name.ends_with("_ro") || &*name == "debug";
            let entry = Entry {
                arity: int(arity),
                keys: items(keys).iter().map(Keys::new).collect(),
                subcommands: Self::entries(subcommands),
                writes,
                touches_data: writes
                    || is_script
                    || has(flags, "readonly")
                    || SEE_ALL.contains(&&*name),
                blocks: has(flags, "blocking")
                    || has(groups, "@blocking")
                    || name.starts_with("wait"),
                needs_admin: has(flags, "admin") || DRASTIC.contains(&&*name),
                forbids_scripts: has(flags, "noscript"),
                is_script,
                forbids_multi: has(flags, "no_multi"),
                name: name.clone(),
            };
            Some((name.rsplit('|').next()?.into(), entry))
        };
        items(commands).iter().filter_map(entry).collect()
    }

    /// The error is the one that Redis would give.
    #[inline]
    pub fn find(&self, command: &Command) -> Result<&Entry, Reply> {
        let entry = self.entries.get(&command.name).ok_or_else(|| Reply::unknown(command))?;
        if entry.subcommands.is_empty() || command.len() == 1 {
            return Ok(entry);
        }
        entry
            .subcommands
            .get(&lower(command.word(1)))
            .ok_or_else(|| Reply::unknown_subcommand(command))
    }

    /// Adds what the command can get at, or refuses it.
    #[inline]
    pub fn reach<'a>(
        &self,
        admit: impl Fn(&[u8]) -> Result<(), Reply>,
        keeps_copies: bool,
        command: &'a Command,
        is_admin: bool,
        reach: &mut Reach<'a>,
    ) -> Result<(), Reply> {
        let entry = match self.find(command) {
            Ok(entry) => entry,
            Err(_) if self.entries.contains_key(&command.name) && is_admin => return Ok(()),
            // A module may have added it since, and then it can do anything.
            Err(_) if is_admin && command.name.contains('.') => {
                (reach.sees_all, reach.writes_all) = (true, true);
                return Ok(());
            }
            Err(unknown) => return Err(unknown),
        };
        entry.permit(is_admin)?;
        if !command.has_arity(entry.arity) {
            return Ok(());
        }
        let known = reach.keys.len();
        for keys in &entry.keys {
            let (first, last) = keys.find(command).unwrap_or((1, 0));
            reach
                .keys
                .extend((first..=last).step_by(keys.step).map(|it| command.word(it as usize)));
        }
        if entry.writes {
            reach.keys[known..].iter().try_for_each(|key| admit(key))?;
        }
        // A script can use keys that it has not declared, and no copy may outlive what it does.
        let is_vague = entry.is_script && keeps_copies
            || entry.keys.iter().any(|keys| matches!(keys.start, Start::Unknown));
        let is_all = entry.touches_data && (is_vague || reach.keys.len() == known);
        reach.sees_all |= is_all;
        reach.writes |= entry.writes;
        reach.writes_all |= is_all && entry.writes;
        reach.blocks |= entry.blocks;
        Ok(())
    }
}

impl Entry {
    fn permit(&self, is_admin: bool) -> Result<(), Reply> {
        match &*self.name {
            name if self.needs_admin && REPLICATE.contains(&name) => {
                Err(Reply::error("coalescer: a replica must connect to Redis itself"))
            }
            name if self.needs_admin && !is_admin => {
                Err(needs_admin(format_args!("the '{name}' command")))
            }
            _ => Ok(()),
        }
    }

    /// Refuses a command that a transaction could not queue.
    pub fn vet(&self, command: &Command) -> Result<(), Reply> {
        if !command.has_arity(self.arity) {
            return Err(Reply::wrong_arity(&self.name));
        }
        if self.forbids_multi {
            return Err(Reply::error("Command not allowed inside a transaction"));
        }
        Ok(())
    }
}
