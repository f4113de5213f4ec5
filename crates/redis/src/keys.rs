//! The names of a record's keys. All of them lie in one slot, whatever braces the key holds.

use std::{collections::HashMap, sync::LazyLock};

use coalescer_model::{
    Config, Error, Key, Name, RecordId, Rejection, Result,
    config::{Kind, Table},
    no_other,
};
use parking_lot::Mutex;

pub use coalescer_model::RAW_TABLE;
pub const SLOTS: u16 = 16384;
const FENCE: &str = "coalescer:fence:";
const MOST_COPIES: u16 = 64;
/// How many names of lists, sets and maps a table remembers.
const LIKELY_CONTAINERS: usize = 16;

pub fn slot(key: &[u8]) -> u16 {
    let after = key.iter().position(|&byte| byte == b'{').map(|open| &key[open + 1..]);
    let tag = after.and_then(|after| Some(&after[..after.iter().position(|&byte| byte == b'}')?]));
    crc16::State::<crc16::XMODEM>::calculate(tag.filter(|tag| !tag.is_empty()).unwrap_or(key))
        % SLOTS
}

/// The smallest number that hashes to this slot.
pub fn tag(slot: u16) -> u32 {
    static TAGS: LazyLock<Vec<u32>> = LazyLock::new(|| {
        let mut tags = vec![0; SLOTS.into()];
        // Every slot has one below this.
        (0..110_000u32).rev().for_each(|number| {
            tags[usize::from(self::slot(number.to_string().as_bytes()))] = number
        });
        tags
    });
    TAGS[usize::from(slot)]
}

/// What the names of a slot's fences start with. Outside a cluster there is no slot.
pub fn fence_prefix(slot: Option<u16>) -> String {
    slot.map_or_else(|| FENCE.into(), |slot| format!("{FENCE}{{{}}}:", tag(slot)))
}

pub fn is_braceless(key: &[u8]) -> bool {
    !key.is_empty() && !key.iter().any(|byte| b"{}".contains(byte))
}

/// What the names of the record's other keys start with.
pub fn base(key: &[u8]) -> Vec<u8> {
    if is_braceless(key) {
        return [b"{", key, b"}"].concat();
    }
    [format!("{{{}}}~{}:", tag(slot(key)), key.len()).as_bytes(), key].concat()
}

/// Where a record or a copy of it lies.
pub struct Place {
    pub key: Vec<u8>,
    /// What the names of its other keys start with.
    pub base: Vec<u8>,
    pub slot: u16,
}

impl Place {
    /// Outside a cluster, the only slot is 0.
    pub fn of_record(key: Vec<u8>, is_cluster: bool) -> Self {
        Self { base: base(&key), slot: if is_cluster { slot(&key) } else { 0 }, key }
    }

    /// The slots are evenly spaced, since a cluster gives its nodes ranges of them. The record
    /// itself is number 0.
    pub fn of_copy(key: &[u8], number: u16, copies: u16) -> Self {
        let step = u32::from(number) * u32::from(SLOTS) / u32::from(copies);
        let slot = (slot(key) + step as u16) % SLOTS;
        let prefix = format!("{{{}}}~copy:", tag(slot));
        let [key, base] = [key, &base(key)].map(|name| [prefix.as_bytes(), name].concat());
        Self { key, base, slot }
    }

    /// The key of a field that is a list, a set or a map.
    pub fn container(&self, kind: Kind, field: &[u8]) -> Vec<u8> {
        if kind == Kind::Hash { [&self.base[..], b"#", field].concat() } else { self.key.clone() }
    }

    /// The key that says that this one was a plain string, until a flush removed it.
    pub fn was_string(&self) -> Vec<u8> {
        [&self.base[..], b"~string"].concat()
    }

    /// All keys of a hash whose lists, sets and maps are these.
    pub fn keys(&self, fields: &[Vec<u8>]) -> Vec<Vec<u8>> {
        let notes = [b"~types", b"~texts", b"~stamp"].map(|end| [&self.base[..], end].concat());
        let containers = fields.iter().map(|field| self.container(Kind::Hash, field));
        [self.key.clone()].into_iter().chain(notes).chain(containers).collect()
    }
}

/// How one table lies in Redis.
pub struct Shape {
    pub kind: Kind,
    /// No kind is set, so a plain string, set or list is taken as it is found.
    pub is_open: bool,
    /// The one field of those.
    pub field: Name,
    /// In how many slots each record lies.
    pub copies: u16,
    around: Option<(String, String)>,
    /// The lists, sets and maps that its records were last found to have.
    containers: Mutex<Vec<Vec<u8>>>,
}

impl Shape {
    /// Declaring the keys of these fields mostly spares the call that would ask for them.
    pub fn likely_containers(&self) -> Vec<Vec<u8>> {
        self.containers.lock().clone()
    }

    /// Gives the fields back.
    pub fn learn_containers(&self, fields: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
        let mut known = self.containers.lock();
        known.retain(|field| !fields.contains(field));
        known.splice(..0, fields.iter().take(LIKELY_CONTAINERS).cloned());
        known.truncate(LIKELY_CONTAINERS);
        fields
    }
}

pub struct Shapes {
    tables: HashMap<String, Shape, foldhash::fast::RandomState>,
    default: Shape,
}

impl Shapes {
    pub fn new(config: &Config) -> Result<Self> {
        let shape = |name: &str, table: &Table| {
            let around = table.key_template.as_ref().map(|template| {
                match template.split("{key}").collect::<Vec<_>>()[..] {
                    [before, after] => Ok((before.into(), after.into())),
                    _ => Err(Error::config(format_args!(
                        "tables.{name}: key_template holds {{key}} once"
                    ))),
                }
            });
            if table.copies.is_some_and(|copies| !(2..=MOST_COPIES).contains(&copies)) {
                return Err(Error::config(format_args!(
                    "tables.{name}: copies is from 2 to {MOST_COPIES}, and counts the record itself"
                )));
            }
            if table.copies.is_some() && table.chunk_above.is_some() {
                return Err(Error::config(format_args!(
                    "tables.{name}: copies cannot go with chunk_above, since a copy would lack the parts"
                )));
            }
            let field = table.field.as_deref().unwrap_or("value").into();
            Ok::<_, Error>(Shape {
                kind: table.kind.unwrap_or_default(),
                is_open: table.kind.is_none(),
                field,
                copies: table.copies.unwrap_or(1),
                around: around.transpose()?,
                containers: Mutex::default(),
            })
        };
        let tables =
            config.tables.iter().map(|(name, table)| Ok((name.clone(), shape(name, table)?)));
        let mut bare = Table::default();
        bare.key_template = Some("{key}".into());
        let raw = Ok((RAW_TABLE.into(), shape("", &bare)?));
        Ok(Self {
            tables: tables.chain([raw]).collect::<Result<_>>()?,
            default: shape("", &Table::default())?,
        })
    }

    #[inline]
    pub fn of(&self, table: &str) -> &Shape {
        self.tables.get(table).unwrap_or(&self.default)
    }

    /// The configured tables.
    pub fn tables(&self) -> impl Iterator<Item = &str> {
        self.tables.keys().map(String::as_str).filter(|table| *table != RAW_TABLE)
    }

    #[inline]
    pub fn has_copies(&self, record: &RecordId) -> bool {
        self.of(&record.table).copies > 1
    }

    /// Writes the record's key into `name`.
    pub fn spell(&self, record: &RecordId, name: &mut Vec<u8>) {
        name.clear();
        let around = self.of(&record.table).around.as_ref();
        match around {
            Some((before, _)) => name.extend(before.as_bytes()),
            None if &*record.table == RecordId::DEFAULT_TABLE => {}
            None => [record.table.as_bytes(), b":"].iter().for_each(|part| name.extend(*part)),
        }
        spell_key(&record.key, name);
        name.extend(around.map_or("", |(_, after)| after).as_bytes());
    }

    pub fn name(&self, record: &RecordId) -> Vec<u8> {
        let mut name = Vec::with_capacity(48);
        self.spell(record, &mut name);
        name
    }

    /// The records of the tables that may lie at this key, the most particular first.
    pub fn records_at(&self, name: &[u8]) -> impl Iterator<Item = RecordId> {
        let configured = self.tables.iter().filter(|(table, _)| *table != RAW_TABLE);
        let configured = configured.filter_map(move |(table, shape)| {
            let key = match &shape.around {
                Some((before, after)) => {
                    name.strip_prefix(before.as_bytes())?.strip_suffix(after.as_bytes())?
                }
                None if table == RecordId::DEFAULT_TABLE => return None,
                None => name.strip_prefix(table.as_bytes())?.strip_prefix(b":")?,
            };
            Some(RecordId::new(table, to_key(key)))
        });
        let prefixed = name.iter().position(|&byte| byte == b':').and_then(|colon| {
            let table = std::str::from_utf8(&name[..colon]).ok()?;
            let is_other = table != RecordId::DEFAULT_TABLE && !self.tables.contains_key(table);
            is_other.then(|| RecordId::new(table, to_key(&name[colon + 1..])))
        });
        let bare = self.of(RecordId::DEFAULT_TABLE).around.is_none().then(|| to_key(name).into());
        configured.chain(bare).chain(prefixed)
    }

    /// Gives keys that Redis cannot tell apart one spelling, and refuses the names of our own keys.
    #[inline]
    pub fn prepare(&self, record: &mut RecordId) -> Result<(), Rejection> {
        match &record.key {
            Key::Text(_) => {}
            Key::Int(number) => record.key = Name::Int(*number).to_text().into(),
            other => {
                let mut bytes = Vec::new();
                spell_key(other, &mut bytes);
                record.key = to_key(&bytes);
            }
        }
        let start = match (&self.of(&record.table).around, &record.key) {
            (Some((before, _)), _) => before,
            (None, Key::Text(key)) if &*record.table == RecordId::DEFAULT_TABLE => &**key,
            (None, _) if &*record.table == RecordId::DEFAULT_TABLE => "",
            (None, _) => &*record.table,
        };
        let start = match &record.key {
            Key::Text(key) if start.is_empty() && record.is_raw() => &**key,
            _ => start,
        };
        if start.is_empty() || start.starts_with('{') || start.starts_with("coalescer") {
            let name = self.name(record);
            let after_tag = name
                .strip_prefix(b"{")
                .and_then(|rest| rest.splitn(2, |&byte| byte == b'}').nth(1));
            if name.starts_with(FENCE.as_bytes()) || matches!(after_tag, Some([b'#' | b'~', ..])) {
                return Err(Rejection::new(
                    "key: in Redis, names that start with coalescer:fence:, {…}# or {…}~ are reserved",
                ));
            }
        }
        Ok(())
    }
}

/// The one spelling of a key.
#[inline]
pub fn to_key(bytes: &[u8]) -> Key {
    std::str::from_utf8(bytes).map_or_else(|_| bytes.into(), Key::from)
}

#[deny(clippy::wildcard_enum_match_arm)]
fn spell_key(key: &Key, name: &mut Vec<u8>) {
    match key {
        Key::Int(number) => name.extend(Name::Int(*number).to_text().as_bytes()),
        Key::Text(text) => name.extend(text.as_bytes()),
        Key::Bytes(bytes) => name.extend(bytes),
        Key::Composite(parts) => {
            for (index, part) in parts.iter().enumerate() {
                name.extend((index > 0).then_some(b':'));
                let mut plain = Vec::new();
                spell_key(part, &mut plain);
                name.extend(plain.into_iter().flat_map(|byte| {
                    b":\\".contains(&byte).then_some(b'\\').into_iter().chain([byte])
                }));
            }
        }
        _ => no_other(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_of_a_record_and_its_fence_share_a_slot() {
        assert_eq!(slot(b"123456789"), 0x31c3);
        assert!((0..SLOTS).all(|wanted| slot(fence_prefix(Some(wanted)).as_bytes()) == wanted));
        for key in ["a", "", "{a}", "{}", "}{", "a{b", "x{a}{b}", "{}{a}", "{{a}}"] {
            assert_eq!(
                slot(&[&base(key.as_bytes())[..], b"#{f}"].concat()),
                slot(key.as_bytes()),
                "{key}"
            );
            let copy = Place::of_copy(key.as_bytes(), 2, 3);
            assert_eq!(copy.slot, (slot(key.as_bytes()) + 10922) % SLOTS);
            assert!(copy.keys(&["{f}".into()]).iter().all(|name| slot(name) == copy.slot), "{key}");
        }
    }
}
