//! The two Lua scripts, each joined from its parts.
//!
//! The first line makes Redis refuse a script before it starts where it could not finish, as when
//! memory is full. A call declares every key that the script may touch.

use std::sync::LazyLock;

const READ_SOURCE: &str = concat!(
    "#!lua flags=no-writes\n",
    include_str!("lua/record.lua"),
    include_str!("lua/read.lua")
);

const WRITE_SOURCE: &str = concat!(
    "#!lua\n",
    include_str!("lua/record.lua"),
    include_str!("lua/fence.lua"),
    include_str!("lua/number.lua"),
    include_str!("lua/holds.lua"),
    include_str!("lua/plan.lua"),
    include_str!("lua/raw.lua"),
    include_str!("lua/copy.lua"),
    include_str!("lua/write.lua"),
);

pub static READ: LazyLock<Script> = LazyLock::new(|| Script::new("EVALSHA_RO", READ_SOURCE));
pub static WRITE: LazyLock<Script> = LazyLock::new(|| Script::new("EVALSHA", WRITE_SOURCE));

pub struct Script {
    pub source: &'static str,
    command: &'static str,
    hash: String,
}

impl Script {
    fn new(command: &'static str, source: &'static str) -> Self {
        Self { source, command, hash: redis::Script::new(source).get_hash().into() }
    }

    /// The start of a call, up to its arguments. No fence has the bare prefix as its name.
    pub fn call<'a>(
        &self,
        fence_prefix: &str,
        writers: &[u64],
        keys: impl ExactSizeIterator<Item = &'a [u8]>,
    ) -> redis::Cmd {
        let mut call = redis::cmd(self.command);
        call.arg(&self.hash).arg(1 + writers.len() + keys.len()).arg(fence_prefix);
        writers.iter().for_each(|writer| _ = call.arg(format!("{fence_prefix}{writer}")));
        keys.for_each(|key| _ = call.arg(key));
        call
    }
}
