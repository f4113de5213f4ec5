//! The CHECK constraints that are simple enough to judge a `set` by, before it merges.
//!
//! One is understood only if it is wholly made of comparisons between a column and constants,
//! joined by AND. Brackets then mean nothing. Any other is left to the store.

use std::cmp::Ordering::{self, Equal, Greater, Less};

use coalescer_model::{Value, json::read};
use rust_decimal::Decimal;

#[derive(Clone, Debug, PartialEq)]
pub enum Token {
    /// In lower case.
    Word(String),
    Quoted(String),
    Text(String),
    Number(String),
    Sign(String),
}

/// One comparison. It holds if it does with any of its constants.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub column: String,
    of_length: bool,
    /// The column is cast to text, so a number in it does not compare as one.
    as_text: bool,
    orders: &'static [Ordering],
    constants: Vec<Token>,
}

pub fn tokens(mut sql: &str) -> Vec<Token> {
    type Make = fn(&str) -> Token;
    let mut tokens = Vec::new();
    while let Some(first) = sql.chars().next() {
        let run = |holds: fn(char) -> bool| sql.find(|c| !holds(c)).unwrap_or(sql.len());
        let until = |end: &str| sql[2..].find(end).map_or(sql.len(), |at| at + 2 + end.len());
        let (length, token): (_, Option<Make>) = match first {
            _ if first.is_whitespace() => (first.len_utf8(), None),
            _ if sql.starts_with("--") => (until("\n"), None),
            _ if sql.starts_with("/*") => (until("*/"), None),
            '\'' => (quoted_length(sql, first), Some(|it| Token::Text(unquote(it)))),
            '"' | '`' => (quoted_length(sql, first), Some(|it| Token::Quoted(unquote(it)))),
            '0'..='9' => {
                (run(|c| c.is_alphanumeric() || c == '.'), Some(|it| Token::Number(it.into())))
            }
            _ if first.is_alphabetic() || first == '_' => (
                run(|c| c.is_alphanumeric() || c == '_'),
                Some(|it| Token::Word(it.to_ascii_lowercase())),
            ),
            '<' | '>' | '=' | '!' | ':' => {
                (run(|c| "<>=!:".contains(c)), Some(|it| Token::Sign(it.into())))
            }
            _ => (first.len_utf8(), Some(|it| Token::Sign(it.into()))),
        };
        tokens.extend(token.map(|token| token(&sql[..length])));
        sql = &sql[length..];
    }
    tokens
}

fn quoted_length(sql: &str, quote: char) -> usize {
    let mut length = 0;
    // A doubled quote reads as two quoted pieces in a row.
    while sql[length..].starts_with(quote) {
        length = sql[length + 1..].find(quote).map_or(sql.len(), |at| length + at + 2);
    }
    length
}

fn unquote(quoted: &str) -> String {
    let (quote, rest) = quoted.split_at(1);
    rest.strip_suffix(quote).unwrap_or(rest).replace(&quote.repeat(2), quote)
}

impl Token {
    pub fn is(&self, wanted: &str) -> bool {
        matches!(self, Self::Word(text) | Self::Sign(text) if text == wanted)
    }
}

/// The expression of every CHECK in a `CREATE TABLE` statement, with its brackets.
pub fn in_table(tokens: &[Token]) -> impl Iterator<Item = &[Token]> {
    tokens.split(|token| token.is("check")).skip(1).map(|rest| {
        let mut depth = 0;
        let end = rest.iter().position(|token| {
            depth += i32::from(token.is("(")) - i32::from(token.is(")"));
            depth == 0
        });
        &rest[..end.map_or(0, |end| end + 1)]
    })
}

/// The rules of all those.
pub fn rules_in_table(sql: &str) -> Vec<Rule> {
    in_table(&tokens(sql)).flat_map(rules).collect()
}

/// The rules of one CHECK's expression, or none unless all of it is understood.
pub fn rules(tokens: &[Token]) -> Vec<Rule> {
    let is_bracket = |token: &&Token| ["(", ")", "[", "]"].iter().any(|it| token.is(it));
    let tokens = Vec::from_iter(tokens.iter().filter(|token| !is_bracket(token)));
    Parser(&tokens).conjunction().unwrap_or_default()
}

struct Parser<'a>(&'a [&'a Token]);

impl<'a> Parser<'a> {
    fn next(&mut self) -> Option<&'a Token> {
        self.0.split_off_first().copied()
    }

    fn eat(&mut self, choices: &[&str]) -> bool {
        let is_next = self.0.first().is_some_and(|next| choices.iter().any(|it| next.is(it)));
        is_next && self.next().is_some()
    }

    /// Passes the casts that PostgreSQL prints, if they are to one of these types.
    fn casts(&mut self, types: &[&str]) -> Option<()> {
        while self.eat(&["::"]) {
            self.eat(types).then_some(())?;
            self.eat(&["varying", "precision"]);
        }
        Some(())
    }

    fn constant(&mut self) -> Option<Token> {
        let sign = if self.eat(&["-"]) { "-" } else { "" };
        let (constant, digits) = match self.next()? {
            Token::Number(digits) => (Token::Number(format!("{sign}{digits}")), digits),
            text @ Token::Text(digits) if sign.is_empty() => (text.clone(), digits),
            _ => return None,
        };
        let types = ["text", "character", "numeric", "double", "smallint", "integer", "bigint"];
        self.casts(if digits.contains('.') { &types[..4] } else { &types })?;
        Some(constant)
    }

    fn constants(&mut self) -> Option<Vec<Token>> {
        let mut constants = vec![self.constant()?];
        while self.eat(&[","]) {
            constants.push(self.constant()?);
        }
        Some(constants)
    }

    fn conjunction(&mut self) -> Option<Vec<Rule>> {
        let mut rules = Vec::new();
        while rules.is_empty() || self.eat(&["and"]) {
            let names_next = |it: &&Token| matches!(it, Token::Word(_) | Token::Quoted(_));
            let of_length = self.0.get(1).is_some_and(names_next)
                && self.eat(&["length", "char_length", "character_length"]);
            let (Token::Word(column) | Token::Quoted(column)) = self.next()? else { return None };
            let as_text = matches!(self.0, [cast, to, ..] if cast.is("::") && to.is("text"));
            self.casts(&[if as_text { "text" } else { "numeric" }])?;
            let mut add = |orders, constants| {
                rules.push(Rule { column: column.clone(), of_length, as_text, orders, constants });
            };
            let (Token::Word(operator) | Token::Sign(operator)) = self.next()? else { return None };
            match &**operator {
                "between" => {
                    add(&[Greater, Equal], vec![self.constant()?]);
                    self.eat(&["and"]).then_some(())?;
                    add(&[Less, Equal], vec![self.constant()?]);
                }
                "in" => add(&[Equal], self.constants()?),
                "=" if self.eat(&["any"]) => {
                    self.eat(&["array"]).then_some(())?;
                    add(&[Equal], self.constants()?);
                }
                "=" | "==" => add(&[Equal], vec![self.constant()?]),
                "<>" | "!=" => add(&[Less, Greater], vec![self.constant()?]),
                "<" => add(&[Less], vec![self.constant()?]),
                "<=" => add(&[Less, Equal], vec![self.constant()?]),
                ">" => add(&[Greater], vec![self.constant()?]),
                ">=" => add(&[Greater, Equal], vec![self.constant()?]),
                _ => return None,
            }
        }
        self.0.is_empty().then_some(rules)
    }
}

impl Rule {
    /// Whether the value breaks it for certain, in a column that compares text by its bytes.
    pub fn is_broken_by(&self, value: &Value) -> bool {
        let breaks = |constant: &Token| {
            let (Token::Number(spelled) | Token::Text(spelled)) = constant else { return None };
            let bound = || read::decimal(spelled).ok();
            let is_number = matches!(constant, Token::Number(_));
            let order = match (value, self.of_length) {
                (Value::Text(text), true) if is_number && !text.contains('\0') => {
                    Decimal::from(text.chars().count()).cmp(&bound()?)
                }
                (Value::Text(text), false) if !is_number && text == spelled => Equal,
                // Which of two texts comes first is for the collation to say.
                (Value::Text(_), false) if !is_number => return Some(self.orders == [Equal]),
                _ if self.as_text => return None,
                (Value::Int(number), false) => Decimal::from(*number).cmp(&bound()?),
                (Value::Decimal(number), false) => number.cmp(&bound()?),
                (Value::Float(number), false) => {
                    // The store compares floats in binary, so a near miss proves nothing.
                    let bound: f64 = spelled.parse().ok()?;
                    let is_clear = bound == 0.0 || (number - bound).abs() > bound.abs() * 1e-6;
                    number.partial_cmp(&bound).filter(|_| is_clear)?
                }
                _ => return None,
            };
            Some(!self.orders.contains(&order))
        };
        self.constants.iter().all(|constant| breaks(constant) == Some(true))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refuses(check: &str, value: impl Into<Value>) -> bool {
        let value = value.into();
        let rules = rules_in_table(&format!("CREATE TABLE t (n /* check ( */ CHECK ({check}), m)"));
        rules.iter().any(|rule| rule.column == "n" && rule.is_broken_by(&value))
    }

    #[test]
    fn simple_checks_are_judged() {
        let labels = "((n)::text = ANY ((ARRAY['a'::character varying, 'it''s'::character varying])::text[]))";
        let cases: [(_, Value, Value); 7] = [
            ("n >= 0", 0.into(), (-1).into()),
            ("((n > '-5'::integer) AND (m < 3))", (-4).into(), (-5).into()),
            ("\"n\" BETWEEN -1 AND 2.5", 2.5.into(), 2.6.into()),
            ("(n <= (10)::numeric)", Decimal::TEN.into(), Decimal::new(1001, 2).into()),
            (labels, "it's".into(), "b".into()),
            ("n <> ''", "a".into(), "".into()),
            ("length(n) <= 2", "éé".into(), "abc".into()),
        ];
        for (check, good, bad) in cases {
            assert!(!refuses(check, good) && refuses(check, bad), "{check}");
        }
    }

    #[test]
    fn any_other_check_refuses_nothing() {
        for check in [
            "n >= 0 OR m > 0",
            "NOT (n >= 0 AND m > 0)",
            "(n >= 0) = (m > 0)",
            "n >= 0 - 5",
            "n >= m",
            "abs(n) >= 0",
            "(n)::integer >= 0",
            "(n)::text > '5'::text",
            "n NOT IN (1, 2)",
            "n IN (1, m)",
            "n IN (1 - 2)",
            "n >= 0 IS NOT NULL",
            "n > '",
        ] {
            assert!(!refuses(check, -1), "{check}");
        }
    }
}
