//! Runs statements that come as text, and gives their cells as text.

use rusqlite::{Connection, types::ValueRef};

use crate::outbox::Reply;

pub fn run(db: &Connection, statements: &[String]) -> rusqlite::Result<Reply> {
    let (mut reply, before) = (Reply::default(), db.total_changes());
    for sql in statements {
        let mut statement = db.prepare(sql)?;
        let (width, mut rows) = (statement.column_count(), statement.query([])?);
        while let Some(row) = rows.next()? {
            reply.push((0..width).map(|place| match row.get_ref(place).ok()? {
                ValueRef::Null => None,
                ValueRef::Integer(number) => Some(number.to_string()),
                ValueRef::Real(number) => Some(number.to_string()),
                ValueRef::Text(bytes) | ValueRef::Blob(bytes) => {
                    String::from_utf8(bytes.into()).ok()
                }
            }));
        }
    }
    reply.changed = db.total_changes() - before;
    Ok(reply)
}
