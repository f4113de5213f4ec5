//! Reads a library of functions, to be sure that it runs no command that needs an admin token.

use super::table::needs_admin;
use crate::reply::Reply;

/// The line that names a script's language and flags, if it has one, and the rest.
pub(super) fn split_shebang(script: &[u8]) -> Result<(&[u8], &[u8]), Reply> {
    let end = script.iter().position(|&byte| byte == b'\n').filter(|_| script.starts_with(b"#!"));
    let (shebang, code) = script.split_at(end.map_or(0, |end| end + 1));
    match shebang.split(u8::is_ascii_whitespace).next() {
        Some(language) if end.is_some() && !language.eq_ignore_ascii_case(b"#!lua") => {
            Err(needs_admin("a script in another language than Lua"))
        }
        _ => Ok((shebang, code)),
    }
}

/// These lead to Lua's globals, and so to `redis` under another name.
const ESCAPES: [&[u8]; 5] = [b"_G", b"getfenv", b"setfenv", b"load", b"loadstring"];

/// Past a text in long brackets, such as `[==[ … ]==]`, if the code starts with one.
fn long_text(code: &[u8]) -> Option<usize> {
    let level = code.strip_prefix(b"[")?.iter().take_while(|&&byte| byte == b'=').count();
    code.get(level + 1).filter(|&&byte| byte == b'[')?;
    let end = [b"]", &code[1..=level], b"]"].concat();
    let found = code[end.len()..].windows(end.len()).position(|window| window == end);
    Some(found.map_or(code.len(), |at| at + 2 * end.len()))
}

/// Past the text in quotes that the code starts with.
fn short_text(code: &[u8]) -> usize {
    let mut at = 1;
    while code.get(at).is_some_and(|&byte| byte != code[0]) {
        at += if code[at] == b'\\' { 2 } else { 1 };
    }
    code.len().min(at + 1)
}

/// The tokens of Lua 5.1, without comments.
fn tokens(mut code: &[u8]) -> Vec<&[u8]> {
    let mut tokens = Vec::new();
    loop {
        let run = |is_part: fn(u8) -> bool| code.iter().take_while(|&&it| is_part(it)).count();
        let (len, is_token) = match code {
            [] => return tokens,
            [b'-', b'-', rest @ ..] => {
                let line = || run(|byte| byte != b'\n' && byte != b'\r');
                (long_text(rest).map_or_else(line, |len| 2 + len), false)
            }
            [b'"' | b'\'', ..] => (short_text(code), true),
            [b'0'..=b'9', ..] => (run(|byte| byte.is_ascii_alphanumeric() || byte == b'.'), true),
            [b'.', ..] => (run(|byte| byte == b'.'), true),
            [b' ' | b'\t'..=b'\r', ..] => (1, false),
            _ => {
                let name = || run(|byte| byte.is_ascii_alphanumeric() || byte == b'_').max(1);
                (long_text(code).unwrap_or_else(name), true)
            }
        };
        tokens.extend(is_token.then_some(&code[..len]));
        code = &code[len..];
    }
}

/// Whether this token spells out a command that is not forbidden, nor any subcommand of it.
fn is_allowed(token: &[u8], forbidden: &str) -> bool {
    let [b'"' | b'\'', name @ .., _] = token else { return false };
    let name = String::from_utf8_lossy(name).to_ascii_lowercase();
    name.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\')
        && forbidden.split(' ').all(|it| it.split('|').next() != Some(&name))
}

/// Refuses a library unless each of its calls names its command, and that one is allowed.
pub fn vet(library: &[u8], forbidden: &str) -> Result<(), Reply> {
    let tokens = tokens(split_shebang(library)?.1);
    let is_safe = |place: usize| match &tokens[place..] {
        _ if matches!(tokens[..place], [.., b"." | b":"]) => true,
        [b"redis" | b"server", b".", b"call" | b"pcall", rest @ ..] => {
            matches!(rest, [b"(", name, b"," | b")", ..] if is_allowed(name, forbidden))
        }
        [b"redis" | b"server", rest @ ..] => matches!(rest, [b".", ..]),
        rest => rest.first().is_none_or(|name| !ESCAPES.contains(name)),
    };
    (0..tokens.len()).all(is_safe).then_some(()).ok_or_else(|| {
        needs_admin(
            "a function whose library has an administrative command, or a call that is not spelled \
             out as redis.call('NAME', ...),",
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_passes_only_if_all_of_its_commands_can_be_read() {
        let passes = |code: &str| {
            vet(format!("#!lua name=a\n{code}").as_bytes(), " flushall slowlog|reset ").is_ok()
        };
        for code in [
            "redis.register_function('f', function(k) return redis.call(\"GET\", k[1]) end)",
            "-- redis flushall\nx = 'redis \\' _G' .. [=[ ]] redis ]=] --[[\nload ]] y = t.load",
            "server . pcall ( 'time' ) redis.log(redis.LOG_DEBUG, t:load())",
        ] {
            assert!(passes(code), "{code}");
        }
        for code in [
            "redis.call('FlushAll')",
            "redis.pcall('slowlog', 'reset')",
            "redis.call('flush' .. 'all')",
            "redis.call('\\102lushall')",
            "redis.call(args[1])",
            "redis.call[[flushall]]",
            "local call = redis.call",
            "redis['call']('get')",
            "x = 1. redis.call('flushall')",
            "x = 'a' .. redis.call('flushall')",
            "-- a\rredis.call('flushall')",
            "x = '\\\\' server.call('flushall')",
            "x = _G.redis",
            "loadstring(args[1])()",
        ] {
            assert!(!passes(code), "{code}");
        }
    }
}
