//! A bin, or an entry in its nested maps, as operations and expressions reach it.

use std::collections::BTreeMap;

use aerospike::{
    ListReturnType, MapPolicy, MapReturnType, MapWriteFlags, Value as Stored,
    expressions::{self as exp, ExpType, Expression, lists, maps},
    operations::{
        self, Operation,
        cdt_context::{CdtContext, ctx_map_key},
        exp::{ExpReadFlags, ExpWriteFlags, read_exp, write_exp},
        maps::MapOrder,
    },
};

/// The server's numbers for the types of a bin.
pub mod particle {
    pub const NONE: i64 = 0;
    pub const INT: i64 = 1;

    pub const MAP: i64 = 19;
    pub const LIST: i64 = 20;
}

pub const SORTED: MapPolicy = MapPolicy::new(MapOrder::KeyOrdered, MapWriteFlags::DEFAULT);

pub fn equals(left: Expression, number: i64) -> Expression {
    exp::eq(left, exp::int_val(number))
}

/// `then` where the condition holds. Elsewhere the operation fails with error 26.
pub fn only_if(condition: Expression, then: Expression) -> Expression {
    exp::cond(vec![condition, then, exp::unknown()])
}

/// Stops the whole call, with nothing changed, unless the condition holds.
pub fn require(condition: Expression) -> Operation {
    read_exp("?", only_if(condition, exp::bool_val(true)), ExpReadFlags::DEFAULT)
}

pub fn literal(value: Stored) -> Expression {
    match value {
        Stored::Bool(flag) => exp::bool_val(flag),
        Stored::Int(number) => exp::int_val(number),
        Stored::Float(number) => exp::float_val(number.into()),
        Stored::String(text) => exp::string_val(text),
        Stored::Blob(bytes) => exp::blob_val(bytes),
        Stored::List(items) => exp::list_val(items),
        Stored::SortedMap(map) => exp::map_val(map),
        _ => exp::nil(),
    }
}

pub struct BinPath<'a> {
    pub bin: &'a str,
    keys: Vec<Stored>,
}

impl<'a> BinPath<'a> {
    pub fn bin(bin: &'a str) -> Self {
        Self { bin, keys: Vec::new() }
    }

    pub fn join(&self, key: Stored) -> Self {
        Self { bin: self.bin, keys: self.keys.iter().cloned().chain([key]).collect() }
    }

    pub fn is_bin(&self) -> bool {
        self.keys.is_empty()
    }

    /// The way to the list or map that is here.
    pub fn context(&self) -> Vec<CdtContext> {
        self.keys.iter().cloned().map(ctx_map_key).collect()
    }

    /// Its key, and the way to the map that holds it.
    fn entry(&self) -> Option<(Stored, Vec<CdtContext>)> {
        let (key, parents) = self.keys.split_last()?;
        Some((key.clone(), parents.iter().cloned().map(ctx_map_key).collect()))
    }

    fn root(&self) -> Expression {
        exp::map_bin(self.bin)
    }

    /// The value, or unknown if it has another type.
    pub fn get(&self, kind: ExpType) -> Expression {
        match self.entry() {
            None => exp::bin(self.bin, kind),
            Some((key, way)) => {
                maps::get_by_key(MapReturnType::VALUE, kind, literal(key), self.root(), &way)
            }
        }
    }

    /// A list of the entry's value alone. Entries have no other test of their type.
    fn listed(&self) -> Option<Expression> {
        let (key, way) = self.entry()?;
        Some(maps::get_by_key_list(
            MapReturnType::VALUE,
            exp::list_val(vec![key]),
            self.root(),
            &way,
        ))
    }

    fn has_type(&self, particle: i64) -> Expression {
        equals(exp::bin_type(self.bin), particle)
    }

    pub fn is_missing(&self) -> Expression {
        self.listed().map_or_else(
            || self.has_type(particle::NONE),
            |listed| equals(lists::size(listed, &[]), 0),
        )
    }

    fn lies_in(&self, from: Expression, to: Expression) -> Option<Expression> {
        let count = lists::get_by_value_range(
            ListReturnType::COUNT,
            Some(from),
            Some(to),
            self.listed()?,
            &[],
        );
        Some(equals(count, 1))
    }

    // Values sort by type: integers, then strings, lists, maps, blobs and floats.
    pub fn is_int(&self) -> Expression {
        self.lies_in(exp::int_val(i64::MIN), exp::string_val(""))
            .unwrap_or_else(|| self.has_type(particle::INT))
    }

    /// False where a null or an empty list or map stands, which count as no value.
    pub fn is_missing_or_filled(&self) -> Expression {
        let Some(listed) = self.listed() else {
            let is_empty =
                |particle, size| exp::and(vec![self.has_type(particle), equals(size, 0)]);
            let sizes = [(particle::LIST, self.list_size()), (particle::MAP, self.map_size())];
            return exp::not(exp::or(
                sizes.map(|(particle, size)| is_empty(particle, size)).into(),
            ));
        };
        let empties =
            vec![Stored::Nil, Stored::List(Vec::new()), Stored::SortedMap(BTreeMap::new())];
        equals(
            lists::get_by_value_list(ListReturnType::COUNT, exp::list_val(empties), listed, &[]),
            0,
        )
    }

    pub fn list_size(&self) -> Expression {
        lists::size(self.get(ExpType::List), &[])
    }

    pub fn map_size(&self) -> Expression {
        maps::size(self.root(), &self.context())
    }

    pub fn write(&self, value: Expression, flags: ExpWriteFlags) -> Operation {
        let bin = match self.entry() {
            None => value,
            Some((key, way)) => maps::put(&SORTED, literal(key), value, self.root(), &way),
        };
        write_exp(self.bin, bin, flags)
    }

    pub fn write_if_missing(&self, value: Stored) -> Operation {
        let Some((key, way)) = self.entry() else {
            return self
                .write(literal(value), ExpWriteFlags::CREATE_ONLY | ExpWriteFlags::POLICY_NO_FAIL);
        };
        let policy = MapPolicy::new(
            MapOrder::KeyOrdered,
            MapWriteFlags::CREATE_ONLY | MapWriteFlags::NO_FAIL,
        );
        operations::maps::put(&policy, self.bin, key, value).context(way)
    }

    pub fn remove_if_zero(&self, size: Expression) -> Operation {
        let without = match self.entry() {
            None => exp::nil(),
            Some((key, way)) => {
                maps::remove_by_key(MapReturnType::NONE, literal(key), self.root(), &way)
            }
        };
        write_exp(
            self.bin,
            only_if(equals(size, 0), without),
            ExpWriteFlags::ALLOW_DELETE | ExpWriteFlags::EVAL_NO_FAIL,
        )
    }
}
