//! What waiting cannot mend stops the start, with its remedy. A Redis that is down does not.

use std::process::{Command, Stdio};

use coalescer::Builder;

use crate::{
    common::{command::Guard, servers::*, *},
    sender::{Sender, assert_no_start, is_unavailable},
    shared::{config, open},
};

async fn refused(url: &str, words: &[&str]) -> String {
    let (config, _data) = config(url, "");
    assert_no_start(config, words).await
}

/// A server that is no ordinary Redis, and its URL.
fn other_server(program: &str, args: &[&str]) -> (Guard, String, tempfile::TempDir) {
    let (port, directory) = (free_port(), scratch());
    std::fs::write(directory.path().join("own.conf"), format!("bind 127.0.0.1\nport {port}\n"))
        .unwrap();
    let mut command = Command::new(program);
    command.arg("own.conf").args(args).current_dir(&directory).stdout(Stdio::null());
    let server = Guard(command.spawn().unwrap());
    await_that("it listens", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
    (server, format!("redis://127.0.0.1:{port}"), directory)
}

#[test]
#[ignore = "needs Redis"]
async fn a_sentinel_is_named() {
    let (_server, url, _directory) = other_server("redis-server", &["--sentinel"]);
    for url in [url.clone(), format!("{url}/3"), url.replace("redis:", "redis+cluster:")] {
        refused(&url, &["a Sentinel", "redis+sentinel://HOST:PORT/MASTER"]).await;
    }
    // As when it was down at the start.
    let outcome = Sender::new(&url, "").send(incr("k", 1)).await;
    assert!(is_unavailable(&outcome, "a Sentinel"), "{outcome:?}");
}

#[test]
#[ignore = "needs Redis 6.2"]
async fn an_old_version_is_named_even_to_a_user_without_info() {
    let program = std::env::var("COALESCER_TEST_REDIS_6").expect("see docs/testing.md");
    let user = ["--user", "app", "on", ">pw", "~*", "+@all", "-info"];
    let (_server, url, _directory) = other_server(&program, &user);
    for url in [url.clone(), url.replace("//", "//app:pw@")] {
        refused(&url, &["version 6.2", "7 or later"]).await;
    }
}

#[test]
#[ignore = "needs Redis"]
async fn a_wrong_login_database_or_acl_is_named() {
    let redis = Redis::start(&[]);
    let url = |login: &str| redis.url().replace("//", &format!("//{login}@"));
    refused(&format!("{}/99", redis.url()), &["out of range", "database"]).await;
    let mut messages = vec![refused(&url(":hunter2"), &["leave it out"]).await];
    for (rules, word) in [
        ("~* +@all -@scripting", "+@scripting"),
        ("~* +@all -evalsha", "+@scripting"),
        ("~* +@all -get", "+@read"),
        ("~app:* +@all", "~coalescer:fence:*"),
    ] {
        redis.run::<()>(&format!("ACL SETUSER app reset on >hunter2 {rules}"));
        messages.push(refused(&url("app:hunter2"), &["NOPERM", word]).await);
    }
    for login in ["app:hunter2x", "app", "nobody:hunter2"] {
        messages.push(refused(&url(login), &["user and password"]).await);
    }
    assert!(messages.iter().all(|message| !message.contains("hunter2")), "{messages:?}");
    assert_eq!(redis.run::<u64>("DBSIZE"), 0);

    redis.run::<()>("ACL SETUSER app reset on >hunter2 ~* +@read +@write +@scripting +@connection");
    redis.run::<()>("CONFIG SET requirepass other");
    refused(&redis.url(), &["needs a login"]).await;
    let (coalescer, _data) = open(&format!("{}/2", url("app:hunter2")), "").await;
    coalescer.write(incr("k", 1)).await.unwrap();
    let (first, _data) = open(&url("app:hunter2"), "").await;
    assert_eq!((count(&coalescer, "k").await, count(&first, "k").await), (Some(1), None));
}

#[test]
#[ignore = "needs Redis"]
async fn a_clusters_missing_right_is_named_though_a_seed_is_down() {
    let cluster = RedisCluster::start();
    cluster.0[0].run::<()>("ACL SETUSER app on >pw ~* +@read +@write +@scripting +@connection");
    let seeds = format!("127.0.0.1:{},127.0.0.1:{}", free_port(), cluster.0[0].port);
    refused(&format!("redis+cluster://app:pw@{seeds}"), &["NOPERM", "+cluster|slots"]).await;
    refused(&cluster.0[0].url(), &["redis+cluster://"]).await;
}

#[test]
#[ignore = "needs Redis"]
async fn tls_is_used_or_the_start_stops() {
    let (files, others) = (scratch(), scratch());
    let (tls, port) = (certificates::issue(files.path()), free_port().to_string());
    let path = |name: &str| files.path().join(name).to_str().unwrap().to_owned();
    let redis = Redis::start(&[
        "--tls-port",
        &port,
        "--tls-auth-clients",
        "no",
        "--tls-cert-file",
        &path("cert.pem"),
        "--tls-key-file",
        &path("key.pem"),
    ]);
    for (url, tls, word) in [
        (redis.url(), tls.clone(), "use rediss://"),
        (redis.url().replace("redis:", "redis+cluster:"), tls, "use rediss+cluster://"),
        (format!("rediss://localhost:{port}"), certificates::issue(others.path()), "sink_tls.ca"),
    ] {
        let (mut config, _data) = config(&url, "");
        config.sink_tls = tls;
        assert_no_start(config, &[word]).await;
    }
}

#[test]
#[ignore = "needs Redis"]
async fn a_server_that_is_full_a_replica_or_down_lets_the_start_go_on() {
    let mut redis = Redis::start(&["--requirepass", "pw"]);
    let url = redis.url().replace("//", "//:pw@");
    let starts = async || {
        let (config, data) = config(&url, "");
        (Builder::from(config).open().await.unwrap(), data)
    };
    let mut admin = redis::Client::open(&*url).unwrap().get_connection().unwrap();
    let replica = format!("REPLICAOF 127.0.0.1 {}", free_port());
    for fault in ["CONFIG SET maxmemory 1", &replica, "CONFIG SET maxclients 1"] {
        redis::Cmd::new().arg(Vec::from_iter(fault.split(' '))).exec(&mut admin).unwrap();
        starts().await;
    }
    redis.kill();
    let (coalescer, _data) = starts().await;
    coalescer.write(incr("k", 1)).await.unwrap();
    redis.restart();
    coalescer.flush().await.unwrap();
    assert_eq!(count(&coalescer, "k").await, Some(1));
}
