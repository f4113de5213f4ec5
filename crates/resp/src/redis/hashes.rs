//! The hashes under which Redis knows the guarded scripts.

use std::collections::HashMap;

use parking_lot::Mutex;

pub const MOST_SCRIPTS: usize = 10_000;

/// The SHA-1 of each guarded script, by that of the script itself.
#[derive(Default)]
pub struct Hashes(pub Mutex<HashMap<String, String>>);
