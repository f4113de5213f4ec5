//! Logins through PgBouncer, and logins and grants that are taken away while we run.

use std::{
    net::TcpStream,
    process::{Command, Stdio},
};

use coalescer::{Ack, ErrorKind, Update};

use super::{MAPPING, POSTS, as_counter, documented_setup, post, refusal};
use crate::{
    common::{command::Guard, servers::*, *},
    postgres::{text, with_schema},
    shared::open,
};

/// A pooler that offers TLS, with the databases `shop` and `down`. Gives its port.
/// It waits for a login or a server for `patience` seconds.
pub fn pgbouncer(postgres: &Postgres, method: &str, patience: u8) -> (Guard, u16) {
    let (directory, port, closed) = (postgres.directory.path(), free_port(), free_port());
    Postgres::hand_over(&certificates::issue(directory).key.unwrap());
    Postgres::hand_over(&directory.join("cert.pem"));
    let settings = format!(
        "[databases]\nshop = host=127.0.0.1 port={} dbname=postgres\ndown = host=127.0.0.1 port={closed}
[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\npool_mode = transaction
auth_type = {method}\nauth_file = users\nclient_login_timeout = {patience}\nserver_login_retry = 1\nquery_wait_timeout = {patience}
client_tls_sslmode = allow\nclient_tls_cert_file = cert.pem\nclient_tls_key_file = key.pem\n",
        postgres.port
    );
    std::fs::write(directory.join("pooler.ini"), settings).unwrap();
    std::fs::write(directory.join("users"), "\"app\" \"right\"\n\"ghost\" \"right\"\n").unwrap();
    let mut command = Command::new("pgbouncer");
    // Debian keeps it off a user's path.
    command.env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap()));
    command.args(is_root().then_some("--user=nobody")).arg("pooler.ini").current_dir(directory);
    let process = Guard(command.stderr(Stdio::null()).spawn().expect("PgBouncer is needed"));
    await_that("PgBouncer listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    (process, port)
}

#[test]
#[ignore = "needs PostgreSQL and PgBouncer"]
async fn a_poolers_refusal_stops_the_start_and_its_outage_does_not() {
    let postgres = Postgres::start(&[]);
    for method in ["scram-sha-256", "md5"] {
        let (_pooler, port) = pgbouncer(&postgres, method, 1);
        let url =
            |login: &str, database: &str| format!("postgres://{login}@127.0.0.1:{port}/{database}");
        for (url, cause) in [
            (url("app:hunter2", "shop"), "mend the password"),
            (url("app:hunter2", "shop?sslmode=disable"), "mend the password"),
            (url("nobody:right", "shop"), "mend"),
            (url("ghost:right", "shop"), "\"ghost\" does not exist"),
            (url("app:right", "typo"), "no such database"),
        ] {
            let error = refusal(&url, "").await;
            assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
        }
        let (coalescer, _data) = open(&url("app:right", "shop"), "").await;
        coalescer.write(incr(method, 1)).await.unwrap();
        assert_eq!(count(&coalescer, method).await, Some(1));
        let (waiting, _data) = open(&url("app:right", "down"), "").await;
        waiting.with_ack(Ack::Durable).write(incr("k", 1)).await.unwrap();
    }
}

#[test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_login_or_a_grant_that_is_taken_away_is_an_outage() {
    let setup = format!(
        "{POSTS}; {}; GRANT ALL ON posts TO counter; REVOKE ALL ON SCHEMA public FROM public;
         GRANT USAGE ON SCHEMA public TO counter",
        documented_setup()
    );
    let (postgres, session) = with_schema(&setup).await;
    let (coalescer, _data) = open(&as_counter(&postgres), MAPPING).await;
    let end_sessions =
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'counter'";
    let grant = |what| (format!("REVOKE {what} FROM counter"), format!("GRANT {what} TO counter"));
    let faults = [
        (
            format!("ALTER ROLE counter NOLOGIN; COMMIT; {end_sessions}"),
            "ALTER ROLE counter LOGIN".into(),
        ),
        grant("UPDATE ON posts"),
        grant("SELECT ON posts"),
        grant("USAGE ON SCHEMA public"),
    ];
    for (round, (take, give)) in (1..).zip(faults) {
        session.batch_execute(&take).await.unwrap();
        let accepted = crate::mysql::access::only_waits(&coalescer, post(1)).await;
        session.batch_execute(&give).await.unwrap();
        let charge = Update::new(post(2)).incr("n", 1).returning();
        until("a write", async || coalescer.write(charge.clone()).await.is_ok()).await;
        coalescer.flush().await.unwrap();
        assert!(coalescer.dead_letters(0, 9).is_empty(), "{take}");
        let totals = "SELECT array_agg(n ORDER BY id) FROM posts WHERE id < 3";
        assert_eq!(text(&session, totals).await, format!("{{{accepted},{round}}}"), "{take}");
        session.batch_execute("UPDATE posts SET n = 0 WHERE id = 1").await.unwrap();
    }
    session.batch_execute("REVOKE DELETE ON posts FROM counter").await.unwrap();
    let (fresh, _data) = open(&as_counter(&postgres), MAPPING).await;
    // The caller will resend the delete, so what follows it in its record must not get ahead.
    let updates = [Update::new(post(3)).delete(), incr(post(3), 1), incr(post(1), 1)];
    let kinds = fresh.write_batch(updates).await.into_iter().map(|it| it.err().map(|it| it.kind()));
    let unavailable = Some(ErrorKind::Unavailable);
    assert_eq!(Vec::from_iter(kinds), [unavailable, unavailable, None]);
    session.batch_execute("GRANT DELETE ON posts TO counter").await.unwrap();
    until("the delete", async || fresh.write(Update::new(post(3)).delete()).await.is_ok()).await;
}
