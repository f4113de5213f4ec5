//! The short way for the commonest line, such as `{"key":"k","incr":{"n":1}}`.
//!
//! It gives up at anything else, an escape or a mistake included, and the general reader takes over.

use crate::{Key, Patch, RecordId, Update};

struct Line<'a>(&'a str);

impl<'a> Line<'a> {
    #[inline]
    fn skip(&mut self, mark: u8) -> Option<()> {
        self.0.as_bytes().first().filter(|&&first| first == mark)?;
        let spaces = self.0.as_bytes()[1..].iter().take_while(|&&byte| byte == b' ').count();
        self.0 = self.0.get(1 + spaces..)?;
        Some(())
    }

    #[inline]
    fn text(&mut self) -> Option<&'a str> {
        let [b'"', rest @ ..] = self.0.as_bytes() else { return None };
        let len = rest.iter().position(|byte| matches!(byte, b'"' | b'\\' | ..b' '))?;
        let text = self.0.get(1..1 + len).filter(|_| rest[len] == b'"')?;
        self.0 = self.0.get(2 + len..)?;
        Some(text)
    }

    #[inline]
    fn name(&mut self) -> Option<&'a str> {
        self.text().filter(|_| self.skip(b':').is_some())
    }

    #[inline]
    fn integer(&mut self) -> Option<i64> {
        let end = self.0.bytes().position(|byte| !matches!(byte, b'-' | b'0'..=b'9'))?;
        let (digits, rest) = self.0.split_at(end);
        self.0 = rest;
        match digits.as_bytes() {
            [digit @ b'0'..=b'9'] => Some((digit - b'0').into()),
            [b'0', ..] | [b'-', b'0', ..] => None,
            _ => digits.parse().ok(),
        }
    }
}

#[inline]
pub fn read(line: &str) -> Option<Update> {
    let mut line = Line(line);
    let (mut table, mut key, mut id, mut count) = (None, None, None, None);
    line.skip(b'{')?;
    loop {
        match line.name()? {
            "table" if table.is_none() => table = Some(line.text()?),
            "id" if id.is_none() => id = Some(line.text()?),
            "key" if key.is_none() && line.0.starts_with('"') => {
                key = Some(Key::from(line.text()?))
            }
            "key" if key.is_none() => key = Some(Key::Int(line.integer()?)),
            "incr" if count.is_none() => {
                line.skip(b'{')?;
                count = Some((line.name()?, line.integer()?));
                line.skip(b'}')?;
            }
            _ => return None,
        }
        if line.skip(b',').is_none() {
            break;
        }
    }
    let (key, (field, by)) = key.zip(count).filter(|_| line.0 == "}")?;
    let record = match table {
        Some(table) => RecordId::new(table, key),
        None => key.into(),
    };
    Some(Update { id: id.map(Into::into), ..Update::of(record, Patch::counting(field.into(), by)) })
}

#[cfg(test)]
mod tests {
    use super::super::update::read_any;

    #[test]
    fn it_agrees_with_the_general_reader_or_gives_up() {
        let rng = &mut fastrand::Rng::with_seed(1);
        let lines = [
            r#"{"key":"é","incr":{"n":10}}"#,
            r#"{"table": "t", "incr": {"": -9223372036854775808}, "id": "i", "key": 70}"#,
        ];
        let mut agreed = 0;
        for line in lines.into_iter().cycle().take(40_000) {
            assert!(super::read(line).is_some());
            let mut line = Vec::from_iter(line.chars());
            let (place, mark) =
                (rng.usize(..line.len()), rng.choice(b"{}\":, -+.e09\\\tk").unwrap());
            line.splice(place..place + rng.usize(..2), rng.bool().then_some(char::from(*mark)));
            let line = String::from_iter(line);
            if let Some(update) = super::read(&line).filter(|update| update.validate().is_ok()) {
                assert_eq!(read_any(&line), Ok(update), "{line}");
                agreed += 1;
            }
        }
        assert!((10_000..30_000).contains(&agreed), "{agreed}");
    }
}
