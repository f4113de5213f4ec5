//! The two Lua scripts, each joined from its parts.
//!
//! The first line makes Redis refuse a script before it starts where it could not finish, as when
//! memory is full.

use std::sync::LazyLock;

use redis::Script;

pub const READ_SOURCE: &str = concat!(
    "#!lua flags=no-writes\n",
    include_str!("lua/record.lua"),
    include_str!("lua/read.lua")
);

pub const WRITE_SOURCE: &str = concat!(
    "#!lua\n",
    include_str!("lua/record.lua"),
    include_str!("lua/fence.lua"),
    include_str!("lua/number.lua"),
    include_str!("lua/plan.lua"),
    include_str!("lua/raw.lua"),
    include_str!("lua/write.lua"),
);

pub static READ: LazyLock<Script> = LazyLock::new(|| Script::new(READ_SOURCE));
pub static WRITE: LazyLock<Script> = LazyLock::new(|| Script::new(WRITE_SOURCE));

/// The start of a call, up to its arguments. No fence has the bare prefix as its name.
pub fn call(script: &Script, fence_prefix: &str, writers: &[u64]) -> redis::Cmd {
    let mut call = redis::cmd("EVALSHA");
    call.arg(script.get_hash()).arg(1 + writers.len()).arg(fence_prefix);
    writers.iter().for_each(|writer| _ = call.arg(format!("{fence_prefix}{writer}")));
    call
}
