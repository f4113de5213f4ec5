//! How statements find their rows.

use std::fmt::Write;

use coalescer_model::{Key, Patch};
use tokio_postgres::types::Type;

use super::{cells::Untyped, rows::Parameters};
use crate::shared::{Schema, quote};

pub struct Lookup {
    /// Holds where a row of `t` has the key of a row of `v`.
    pub condition: String,
    /// The first parameters of each statement.
    keys: Vec<Untyped>,
}

impl Lookup {
    /// The planner locks every partition that it cannot rule out, and it sees no keys in `v`. So
    /// the `known` ones are given once more, as constants.
    pub fn new<'a>(schema: &Schema, known: impl Iterator<Item = &'a Key>) -> Self {
        let known = known.filter(|_| schema.traits.is_partitioned);
        let known =
            Vec::from_iter(known.filter_map(|key| schema.key_values(key, &Patch::default()).ok()));
        let mut lookup = Self { condition: String::new(), keys: Vec::new() };
        for (n, column) in schema.key.iter().enumerate() {
            let (name, and) = (quote(&column.name), if n == 0 { "" } else { " AND " });
            let _ = write!(lookup.condition, "{and}t.{name} = v.k{n}");
            if let Some(collation) = &column.collation {
                let _ = write!(lookup.condition, " COLLATE {collation}");
            } else if !known.is_empty() && !column.is_container() {
                lookup.keys.push(Untyped::array(known.iter().filter_map(|key| key.get(n))));
                let keys = format!("${}", lookup.keys.len());
                // The idle OR keeps the list out of the index scan, which would walk it for each row.
                let _ = write!(
                    lookup.condition,
                    " AND (t.{name} = ANY ({keys}) OR t.{name} = {keys}[1])"
                );
            }
        }
        lookup
    }

    pub fn parameters(&self) -> Parameters<'_> {
        self.keys.iter().map(|keys| (keys as _, Type::UNKNOWN)).collect()
    }
}
