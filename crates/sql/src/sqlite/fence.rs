//! The fence: one row for each writer.

use coalescer_model::{Fence, Mark, Millis, sink::FENCE_KEPT_SECONDS};
use rusqlite::{Connection, OptionalExtension};

use super::{Failure, unavailable};

pub fn read(db: &Connection, writers: &[u64]) -> Result<Fence, Failure> {
    let mut select = db.prepare_cached("SELECT applied FROM coalescer_fences WHERE writer = ?")?;
    let mut fence = Fence::default();
    for &writer in writers {
        if let Some(text) =
            select.query_one([writer as i64], |row| row.get::<_, String>(0)).optional()?
        {
            let mark = Mark::parse(&text)
                .ok_or_else(|| unavailable("a row of coalescer_fences is damaged"))?;
            fence.writers.insert(writer, mark);
        }
    }
    Ok(fence)
}

pub fn write(db: &Connection, fence: &Fence, now: Millis) -> rusqlite::Result<()> {
    let now = now / 1000;
    let mut replace = db.prepare_cached("REPLACE INTO coalescer_fences VALUES (?, ?, ?)")?;
    for (&writer, mark) in &fence.writers {
        replace.execute((writer as i64, mark.to_string(), now))?;
    }
    db.prepare_cached("DELETE FROM coalescer_fences WHERE seen < ?")?
        .execute([now - FENCE_KEPT_SECONDS])?;
    Ok(())
}
