//! The stated limits on input. `docs/operations.md` lists them.

pub const KEY_BYTES: usize = 4096;
pub const KEY_PARTS: usize = 32;
pub const TABLE_BYTES: usize = 255;
pub const ID_BYTES: usize = 1024;
pub const UPDATE_BYTES: usize = 16 << 20;
/// Levels of a path and of the value at its end, together.
pub const DEPTH: usize = 64;
/// Updates with limits or `returning` that wait in one patch.
pub const QUESTIONS: usize = 4096;
pub const RETURNED_FIELDS: usize = 64;
pub const LIMITS: usize = 64;
/// Open on one record.
pub const HOLDS: u64 = 1_000_000;
pub const HOLD_ID_BYTES: usize = 255;
pub const HOLD_DAYS: i64 = 30;
pub const HELD_FIELDS: usize = 64;
/// The updates of an atomic batch that the store judges.
pub const MEMBERS: usize = 2048;
/// In one update as JSON, or one request to the service.
pub const VALUES: usize = 2_000_000;
/// A map or a set counts as this many more, for the memory that it takes.
pub const MAP_VALUES: usize = 10;
/// The least `service.max_streams`.
pub const STREAMS: u32 = 8;
