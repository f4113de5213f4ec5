//! The port gives nobody more than Redis would, and a write token no more than writing.

use std::io::Write;

use crate::{
    assert_starts, before_redis,
    common::{
        resp::{Front, Talk},
        servers::{Redis, RedisCluster},
    },
};

const TOKENS: &str = "service.write_tokens = ['w']\nservice.admin_tokens = ['a']";

/// For a command whose words hold spaces.
fn call(talk: &mut Talk, words: &[&str]) -> String {
    talk.socket.write_all(&redis::Cmd::new().arg(words).get_packed_command()).unwrap();
    talk.reply()
}

fn logged_in(front: &Front, token: &str) -> Talk {
    let mut talk = front.talk();
    assert_eq!(talk.run(&format!("AUTH {token}")), "OK");
    talk
}

#[track_caller]
fn assert_refused(reply: String) {
    assert!(reply.contains("NOPERM coalescer") && reply.contains("admin token"), "{reply}");
}

#[test]
#[ignore = "needs Redis"]
fn redis_password_is_the_ports_where_there_are_no_tokens() {
    let redis = Redis::start(&["--requirepass", "s@cret", "--user", "ann", "on", ">hers"]);
    let front = Front::start(&format!("sink = 'redis://:s%40cret@127.0.0.1:{}'", redis.port));
    let mut talk = front.talk();
    for command in ["CONFIG GET requirepass", "INCR n", "HELLO 3", "COALESCER.WRITE {}"] {
        assert_starts(talk.run(command), "-NOAUTH");
    }
    for command in ["AUTH wrong", "AUTH ann s@cret", "AUTH ann hers", "HELLO 3 AUTH default x"] {
        assert_starts(talk.run(command), "-WRONGPASS");
        assert_starts(talk.run("GET n"), "-NOAUTH");
    }
    assert_eq!(talk.run("AUTH s@cret; INCR n; CONFIG GET save"), "OK; 1; ['save' '']");
    assert_starts(talk.run("RESET; GET n"), "RESET; -NOAUTH");
    assert!(talk.run("HELLO 3 AUTH default s@cret; GET n").ends_with("; '1'"));
}

#[test]
#[ignore = "needs Redis"]
fn redis_without_a_password_judges_logins_itself() {
    let (_redis, _front, mut through, mut direct) = before_redis("");
    direct.run("ACL SETUSER ann on >hers +@all");
    let logins = "AUTH any; AUTH ann wrong; AUTH ann hers; AUTH default any";
    let expected = direct.run(logins);
    assert_eq!(through.run(logins), expected);
    let without_ann = expected.replacen("OK", expected.split("; ").nth(1).unwrap(), 1);
    assert_eq!(Front::start("").talk().run(logins), without_ann);
}

#[test]
#[ignore = "needs Redis"]
fn redis_is_not_emptied_or_administered_with_a_write_token() {
    let (redis, front, _, mut direct) = before_redis(TOKENS);
    let (mut talk, other) = (logged_in(&front, "w"), Redis::start(&[]));
    assert_eq!(talk.run("SET k 1"), "OK");
    let migrate = format!("MIGRATE 127.0.0.1 {} k 0 1000", other.port);
    for command in ["FLUSHALL", "flushdb ASYNC", "SWAPDB 0 1", &migrate, "SLOWLOG RESET"] {
        assert_refused(talk.run(command));
        assert!(talk.run(&format!("MULTI; {command}; EXEC")).contains("EXECABORT"));
        for script in ["return(redis.call(unpack(ARGV)))", "return(redis.pcall(unpack(ARGV)))"] {
            let hash = talk.run(&format!("SCRIPT LOAD {script}")).replace('\'', "");
            assert_refused(talk.run(&format!("EVAL {script} 0 {command}")));
            assert_refused(talk.run(&format!("MULTI; EVALSHA {hash} 0 {command}; EXEC")));
        }
    }
    for command in ["FUNCTION FLUSH", "FUNCTION RESTORE x", "SCRIPT DEBUG SYNC"] {
        assert_refused(talk.run(command));
    }
    for script in [
        "#!lua\nreturn redis.call('flushall')",
        "return redis.call('flushall\\0')",
        "return server.call('flushall')",
        "return _G.redis.call('flushall')",
        "return getfenv(0).redis.call('flushall')",
        "return loadstring('return redis')().call('flushall')",
        "redis.call = nil return redis.call('flushall')",
    ] {
        assert_starts(call(&mut talk, &["EVAL", script, "0"]), "-");
    }
    let hash = redis.run::<String>("SCRIPT LOAD return(redis.call('flushall'))");
    assert_starts(talk.run(&format!("EVALSHA {hash} 0")), "-NOSCRIPT");
    assert_eq!((direct.run("GET k"), other.run::<u64>("DBSIZE")), ("'1'".into(), 0));
    assert_eq!(logged_in(&front, "a").run(&format!("EVALSHA {hash} 0; GET k")), "OK; nil");
}

#[test]
#[ignore = "needs Redis"]
fn redis_functions_need_an_admin_token_unless_their_commands_are_harmless() {
    let (_redis, front, _, mut direct) = before_redis(TOKENS);
    let mut talk = logged_in(&front, "w");
    let load = |talk: &mut Talk, command: &str| {
        let function = format!("function(keys, args) return redis.call({command}) end");
        let library = format!("#!lua name=app\nredis.register_function('run', {function})");
        call(talk, &["FUNCTION", "LOAD", "REPLACE", &library])
    };
    assert_eq!(load(&mut talk, "'INCR', keys[1]"), "'app'");
    assert_eq!(talk.run("FCALL run 1 n; MULTI; FCALL run 1 n; EXEC"), "1; OK; QUEUED; [2]");
    for command in ["'FLUSHALL'", "args[1]"] {
        assert_refused(load(&mut talk, command));
        assert_eq!(load(&mut direct, command), "'app'");
        assert_refused(talk.run("FCALL RUN 0 FLUSHALL"));
        assert_refused(talk.run("MULTI; FCALL run 1 n FLUSHALL; EXEC"));
    }
    assert_eq!(logged_in(&front, "a").run("FCALL run 0 DBSIZE"), "1");
}

#[test]
#[ignore = "needs Redis"]
fn redis_scripts_of_a_write_token_keep_their_hashes_on_every_instance() {
    let cluster = RedisCluster::start();
    let fronts = [(); 2].map(|()| Front::start(&format!("sink = '{}'\n{TOKENS}", cluster.url())));
    let [mut first, mut second] = fronts.each_ref().map(|front| logged_in(front, "w"));
    let script =
        "local call = redis.call\nreturn { call(ARGV[1], KEYS[1]), redis.sha1hex(ARGV[1]) }";
    let hash = redis::Script::new(script).get_hash().to_owned();
    assert_eq!(second.run(&format!("SCRIPT EXISTS {hash}")), "[0]");
    assert_eq!(
        call(&mut logged_in(&fronts[0], "a"), &["SCRIPT", "LOAD", script]),
        format!("'{hash}'")
    );
    for key in ["a", "b", "c"] {
        assert_starts(first.run(&format!("EVALSHA {hash} 1 {key} INCR")), "[1 '");
        assert_starts(second.run(&format!("EVALSHA {} 1 {key} INCR", hash.to_uppercase())), "[2 '");
    }
    assert_eq!(second.run(&format!("SCRIPT EXISTS {hash}; SCRIPT FLUSH")), "[1]; OK");
    assert_starts(first.run(&format!("EVALSHA {hash} 1 a INCR")), "-NOSCRIPT");
    assert_starts(call(&mut first, &["EVAL", script, "1", "a", "INCR"]), "[3 '");
    assert_starts(first.run(&format!("EVALSHA {hash} 1 a HGETALL")), "-WRONGTYPE");
    assert!(call(&mut first, &["EVAL", "\n\nreturn nothing()", "0"]).contains("user_script:3"));
    assert_refused(first.run("EVAL return(redis.call('cluster','flushslots')) 0"));
    assert_eq!(first.run("EVAL return(redis.call('cluster','keyslot','b')) 0"), "3300");
}
