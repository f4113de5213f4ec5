//! TLS, ways to log in, Galera's nodes, and logins and grants that are taken away while we run.

use coalescer::{Coalescer, RecordId, Update};

use super::{access::only_waits, refusal, with_schema};
use crate::{
    common::{
        servers::{free_port, mysql::*},
        *,
    },
    shared::open,
};

/// Whether the server lets the URL's account in, which needs TLS.
async fn writes(url: &str, toml: &str) {
    let (coalescer, _data) = open(url, toml).await;
    coalescer.write(incr("k", 1)).await.unwrap();
}

async fn aborted_logins(session: &Session) -> u32 {
    let status = session.run("SHOW GLOBAL STATUS LIKE 'Aborted_connects'").await;
    status.split_once(' ').unwrap().1.parse().unwrap()
}

#[test]
#[ignore = "needs MariaDB or MySQL"]
async fn tls_is_preferred_and_checked_as_the_url_says() {
    let accounts = "CREATE USER counter REQUIRE SSL; CREATE USER known REQUIRE X509;
        GRANT ALL ON shop.* TO counter, known";
    let (mut mysql, _) = with_schema(&[], accounts).await;
    let url = mysql.url().replace("root", "counter");
    // MySQL makes itself a certificate.
    match mysql.is_mariadb() {
        true => {
            assert!(refusal(&format!("{url}?ssl-mode=REQUIRED"), "").await.contains("turn TLS on"))
        }
        false => writes(&url, "").await,
    }
    let tls = certificates::issue(mysql.directory.path());
    let files = [("ca", &tls.ca), ("cert", &tls.cert), ("key", &tls.key)];
    let options =
        files.map(|(name, path)| format!("ssl-{name}={}", path.as_ref().unwrap().display()));
    mysql.settings.extend(options.iter().map(|option| format!("--{option}")));
    // An address of this machine that the certificate does not name.
    mysql.settings.push("--bind-address=127.0.0.1,127.0.0.2".into());
    mysql.restart();
    let elsewhere = tempfile::tempdir().unwrap();
    let stranger =
        format!("ssl-ca={}", certificates::issue(elsewhere.path()).ca.unwrap().display());
    let (ca, unnamed) = (&options[0], url.replace("127.0.0.1", "127.0.0.2"));
    for url in [
        url.clone(),
        format!("{url}?ssl-mode=REQUIRED"),
        format!("{url}?ssl-mode=VERIFY_IDENTITY&{ca}"),
        format!("{unnamed}?ssl-mode=VERIFY_CA&{ca}"),
        format!("{}?{}", url.replace("counter", "known"), options.join("&")),
    ] {
        writes(&url, "").await;
    }
    let section = format!("sink_tls.ca = {:?}", tls.ca.unwrap());
    for (url, toml, cause) in [
        (format!("{url}?ssl-mode=DISABLED"), "", "Access denied"),
        (url.replace("counter", "known"), "", "Access denied"),
        (format!("{url}?ssl-mode=VERIFY_IDENTITY"), "", "invalid peer certificate"),
        (format!("{url}?ssl-mode=VERIFY_CA"), "", "invalid peer certificate"),
        (format!("{url}?ssl-mode=VERIFY_CA&{stranger}"), "", "invalid peer certificate"),
        (format!("{url}?ssl-mode=REQUIRED&{stranger}"), "", "invalid peer certificate"),
        (format!("{unnamed}?ssl-mode=VERIFY_IDENTITY&{ca}"), "", "not valid for name"),
        (format!("{unnamed}?ssl-mode=REQUIRED"), &section, "not valid for name"),
    ] {
        let error = refusal(&url, toml).await;
        assert!(error.contains(cause), "{url}: {error}");
    }
}

#[test]
#[ignore = "needs MariaDB"]
async fn an_ed25519_account_logs_in_and_a_refused_one_breaks_off_few_handshakes() {
    let mysql = Mysql::start_program(None, &[]);
    let session = mysql.session().await;
    let account = "INSTALL SONAME 'auth_ed25519';
        CREATE USER counter IDENTIFIED VIA ed25519 USING PASSWORD('right'); GRANT ALL ON shop.* TO counter";
    session.run(account).await;
    let url = mysql.url().replace("root", "counter:right");
    writes(&url, "").await;
    // One challenge in 256 ends in a 0, which the driver mistakes.
    let config = crate::shared::config(&url, "").0;
    let record = RecordId::from("k");
    for _ in 0..600 {
        coalescer::sink::connect(&config).unwrap().read(&record, &[]).await.unwrap();
    }
    let wrong = url.replace("right", "wrong");
    assert!(refusal(&wrong, "").await.contains("password"));

    let sink = coalescer::sink::connect(&crate::shared::config(&wrong, "").0).unwrap();
    let before = aborted_logins(&session).await;
    for _ in 0..40 {
        sink.check().await.unwrap_err();
    }
    // Each refusal counts too, but not toward `max_connect_errors`.
    assert!(aborted_logins(&session).await - before <= 3 * 40 + 7);
    session.run("ALTER USER counter IDENTIFIED VIA ed25519 USING PASSWORD('wrong')").await;
    sink.check().await.unwrap();
}

/// A node of a cluster of its own. With a peer that never answers, it never becomes ready.
fn galera(peer: &str) -> Mysql {
    let mut node = Mysql::start_program(None, &[]);
    let (group, transfer) = (free_port(), free_port());
    node.settings = [
        "wsrep-on".into(),
        "binlog-format=ROW".into(),
        "wsrep-provider=/usr/lib/galera/libgalera_smm.so".into(),
        "wsrep-node-address=127.0.0.1".into(),
        format!("wsrep-cluster-address=gcomm://{peer}"),
        format!(
            "wsrep-provider-options=gmcast.listen_addr=tcp://127.0.0.1:{group};\
             ist.recv_addr=127.0.0.1:{transfer};gcache.size=4M;pc.wait_prim=no"
        ),
    ]
    .map(|setting| format!("--{setting}"))
    .into();
    node.restart();
    node
}

#[test(flavor = "multi_thread")]
#[ignore = "needs MariaDB with Galera"]
async fn a_galera_node_that_is_not_ready_is_left_for_the_next_host() {
    let (first, second) = (galera(""), Mysql::start_program(None, &[]));
    let session = first.session().await;
    let is_ready = async || session.run("SHOW STATUS LIKE 'wsrep_ready'").await.ends_with("ON");
    until("the node is ready", is_ready).await;
    writes(&second.url(), "").await;
    let url = format!("mysql://root@127.0.0.1:{},127.0.0.1:{}/shop", first.port, second.port);
    let (running, _data) = open(&url, "").await;
    running.write(incr("k", 100)).await.unwrap();

    let absent = format!("gcomm://127.0.0.1:{}", free_port());
    session.run("SET wsrep_on = 0").await;
    session.run(&format!("SET GLOBAL wsrep_cluster_address = '{absent}'")).await;
    until("the node is cut off", async || !is_ready().await).await;
    running.write(incr("k", 10)).await.unwrap();
    writes(&url, "").await;
    // The second lacks the 100, so they are repeated.
    let total = "SELECT json_extract(fields, '$.n') FROM coalescer_records WHERE tbl = 'records'";
    assert_eq!(second.session().await.run(total).await, "112");
}

async fn end_sessions(session: &Session) {
    let sql = "SELECT id FROM information_schema.processlist WHERE user = 'counter'";
    for id in session.rows(sql).await.unwrap() {
        // It may have ended since.
        let _ = session.rows(&format!("KILL {id}")).await;
    }
}

async fn recovers(coalescer: &Coalescer) {
    let charge = Update::new(RecordId::new("posts", 2)).incr("n", 1).returning();
    until("a write", async || coalescer.write(charge.clone()).await.is_ok()).await;
    coalescer.flush().await.unwrap();
    assert!(coalescer.dead_letters(0, 9).is_empty());
}

#[test(flavor = "multi_thread")]
#[ignore = "needs MariaDB or MySQL"]
async fn a_login_or_a_grant_that_is_taken_away_is_an_outage() {
    let schema =
        "CREATE TABLE posts (id int PRIMARY KEY, n int); INSERT INTO posts VALUES (1, 0), (2, 0);
        CREATE USER counter; GRANT ALL ON shop.* TO counter";
    let (mysql, session) = with_schema(&[], schema).await;
    let toml = "[tables.posts]\nkey = ['id']\non_missing = 'skip'";
    let (coalescer, _data) = open(&mysql.url().replace("root", "counter"), toml).await;
    let grant = |what| (format!("REVOKE {what} FROM counter"), format!("GRANT {what} TO counter"));
    let faults = [
        (
            "ALTER USER counter IDENTIFIED BY 'new'".into(),
            "ALTER USER counter IDENTIFIED BY ''".into(),
        ),
        // A session keeps the rights on its database that it began with.
        grant("UPDATE ON shop.*"),
        grant("SELECT ON shop.*"),
        grant("ALL ON shop.*"),
        // The table can be seen, and its column `n` cannot.
        (
            "REVOKE ALL ON shop.* FROM counter; GRANT DELETE, SELECT (id) ON posts TO counter"
                .into(),
            "GRANT ALL ON shop.* TO counter".into(),
        ),
    ];
    for (round, (take, give)) in (1..).zip(faults) {
        session.run(&take).await;
        end_sessions(&session).await;
        let accepted = only_waits(&coalescer, RecordId::new("posts", 1)).await;
        session.run(&give).await;
        recovers(&coalescer).await;
        let totals = session.run("SELECT n FROM posts ORDER BY id").await;
        assert_eq!(totals, format!("{accepted}, {round}"), "{take}");
        session.run("UPDATE posts SET n = 0 WHERE id = 1").await;
    }
}
