//! `WAIT` and `WAITAOF` cover what was merged.

use crate::{
    LOCAL,
    common::{
        replicated::{add_replica, info, master, replica},
        resp::Front,
        servers::{Redis, RedisCluster},
    },
};

/// It stays linked, but confirms nothing until the result is called.
fn pause(replica: &Redis) -> impl Fn() + use<> {
    let id = info(replica, "process_id:");
    let send = move |signal: &str| {
        assert!(std::process::Command::new("kill").args([signal, &id]).status().unwrap().success());
    };
    send("-STOP");
    move || send("-CONT")
}

#[test]
#[ignore = "needs Redis"]
fn redis_confirms_a_wait_only_once_the_replica_has_the_merged_commands() {
    let master = master(&[]);
    let replica = replica(master.port, &[]);
    let has_waitaof = master.try_run::<()>(&["WAITAOF", "0", "0", "1"]).is_ok();
    for (key, toml) in [("a", ""), ("b", LOCAL)] {
        let front = Front::start(&format!("sink = '{}'\n{toml}", master.url()));
        let mut talk = front.talk();
        assert_eq!(talk.run(&format!("INCR {key}; WAIT 1 0")), "1; 1");
        let resume = pause(&replica);
        assert_eq!(talk.run(&format!("INCR {key}; WAIT 1 100")), "2; 0");
        assert_eq!(talk.run(&format!("INCR {key}; MULTI; WAIT 1 0; EXEC")), "3; OK; QUEUED; [0]");
        let synced = talk.run(&format!("INCR {key}; WAITAOF 0 1 100"));
        assert!(
            synced.starts_with(if has_waitaof { "4; [1 0]" } else { "4; -ERR unknown" }),
            "{synced}"
        );
        resume();
        assert_eq!(talk.run("WAIT 1 0; KEYS *wait"), "1; []");
        assert_eq!(replica.run::<u64>(&format!("GET {key}")), 4);
    }
}

#[test]
#[ignore = "needs Redis"]
fn redis_cluster_confirms_a_wait_only_for_all_of_its_masters() {
    let cluster = RedisCluster::start();
    let replicas = [0, 1, 2].map(|place| add_replica(&cluster, place));
    let front = Front::start(&format!("sink = '{}'", cluster.url()));
    let mut talk = front.talk();
    // The last master has the slot of `a`.
    assert_eq!(talk.run("INCR a; WAIT 1 0"), "1; 1");
    let resume = pause(&replicas[2]);
    assert_eq!(talk.run("INCR a; WAIT 1 100; SET a 5; WAIT 1 100"), "2; 0; OK; 0");
    resume();
    assert_eq!(talk.run("WAIT 1 0"), "1");
}
