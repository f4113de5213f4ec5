//! PostgreSQL's roles, grants and row policies, and the URLs that lead to it.

pub mod logins;
mod tls;

use coalescer::{
    Ack, Builder, ErrorKind, RecordId, Update,
    sink::{self, Outcome},
};
use serde_json::json;

use crate::{
    common::{servers::*, *},
    postgres::{text, with_schema},
    postgres_locks::flushes,
    shared::{config, open},
};

const POSTS: &str = "CREATE ROLE counter LOGIN;
    CREATE TABLE posts (id int PRIMARY KEY, n int, title text, secret text);
    INSERT INTO posts VALUES (1, 0, 'mine', 's'), (2, 0, 'theirs', 's'), (3, 0, 'mine', 's')";
const MAPPING: &str = "[tables.posts]\nkey = ['id']\non_missing = 'create'";

fn post(id: i64) -> RecordId {
    RecordId::new("posts", id)
}

fn as_counter(postgres: &Postgres) -> String {
    postgres.url().replace("app@", "counter@")
}

/// Why the start stops.
async fn refusal(url: &str, toml: &str) -> String {
    let (config, _data) = config(url, toml);
    let error = Builder::from(config).open().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config, "{error}");
    error.to_string()
}

/// The manual's statements for a role that may not create tables.
fn documented_setup() -> &'static str {
    let mut blocks = include_str!("../../docs/sql.md").split("```sql").skip(1);
    let block = blocks.find(|block| block.contains("CREATE TABLE coalescer_fences")).unwrap();
    block.split("```").next().unwrap()
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn the_start_names_each_missing_grant() {
    let (postgres, session) = with_schema(&format!("{POSTS}; CREATE TABLE more (id int)")).await;
    let url = as_counter(&postgres);
    assert!(refusal(&url, "").await.contains("GRANT USAGE, CREATE ON SCHEMA public TO counter"));
    session.batch_execute(documented_setup()).await.unwrap();
    open(&url, "").await.0.write(incr("k", 1)).await.unwrap();

    session.batch_execute("REVOKE UPDATE ON coalescer_fences FROM counter").await.unwrap();
    let all =
        refusal(&url, &format!("{MAPPING}\n[tables.more]\nkey = ['id']\non_missing = 'create'"))
            .await;
    for remedy in [
        "GRANT UPDATE ON coalescer_fences TO counter",
        "\"more\" has no unique index",
        "GRANT SELECT, UPDATE ON \"posts\" TO counter",
    ] {
        assert!(all.contains(remedy), "{all}");
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn a_refused_login_stops_the_start_and_a_server_that_is_down_does_not() {
    let (mut postgres, session) =
        with_schema("CREATE ROLE counter LOGIN SUPERUSER PASSWORD 'right'").await;
    let rules = "host all counter all scram-sha-256\nhost all all all trust\n";
    std::fs::write(postgres.directory.path().join("data/pg_hba.conf"), rules).unwrap();
    drop(session);
    postgres.restart();
    let url = as_counter(&postgres);
    let wrong = refusal(&url.replace("counter@", "counter:hunter2@"), "").await;
    assert!(wrong.contains("mend the password") && !wrong.contains("hunter2"), "{wrong}");
    assert!(refusal(&format!("{}_typo", postgres.url()), "").await.contains("create the database"));

    let data = tempfile::tempdir().unwrap();
    let load = || command::command(data.path(), &["load", "-", "--sink", &url]);
    let update = r#"{"key":"k","incr":{"n":1}}"#;
    let without = command::finish(load().env_remove("PGPASSWORD"), update);
    assert!(without.status != 0 && without.err.contains("PGPASSWORD"), "{without:?}");
    assert_eq!(command::finish(load().env("PGPASSWORD", "right"), update).status, 0);

    postgres.kill();
    let (coalescer, _data) = open(&postgres.url(), MAPPING).await;
    coalescer.with_ack(Ack::Durable).write(incr(post(1), 1)).await.unwrap();
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn a_role_needs_rights_only_on_the_columns_that_it_uses() {
    let grants = "GRANT SELECT (id, n, title), UPDATE (n) ON posts TO counter";
    let (postgres, session) =
        with_schema(&format!("{POSTS}; {}; {grants}", documented_setup())).await;
    let (coalescer, _data) = open(&as_counter(&postgres), MAPPING).await;
    coalescer.write(incr(post(1), 1)).await.unwrap();
    assert_eq!(fields(&coalescer, post(1)).await, json!({"n": 1, "title": "mine"}));
    for (update, grant) in [
        (
            Update::new(post(1)).set("title", "x"),
            "GRANT UPDATE (\"title\") ON \"posts\" TO counter",
        ),
        (Update::new(post(1)).delete(), "GRANT DELETE ON"),
    ] {
        let error = coalescer.write(update).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unavailable && error.to_string().contains(grant),
            "{error}"
        );
    }
    coalescer.with_ack(Ack::Durable).write(incr(post(9), 1)).await.unwrap();
    let names_grant = |error: String| error.contains("GRANT INSERT (\"id\", \"n\")");
    until("the remedy", async || coalescer.stats().store_error.is_some_and(names_grant)).await;
    let numbered = "ALTER TABLE posts ADD number serial; GRANT INSERT (id, n) ON posts TO counter";
    session.batch_execute(numbered).await.unwrap();
    let names_sequence = |error: String| error.contains("posts_number_seq");
    until("the next cause", async || coalescer.stats().store_error.is_some_and(names_sequence))
        .await;
    let sink = sink::connect(&config(&as_counter(&postgres), MAPPING).0).unwrap();
    let outcomes = sink.write(&flushes([incr(post(8), 1), incr(post(1), 1)])).await;
    assert!(matches!(outcomes[..], [Outcome::Unavailable(_), Outcome::Applied]), "{outcomes:?}");
    session.batch_execute("GRANT USAGE ON posts_number_seq TO counter").await.unwrap();
    coalescer.flush().await.unwrap();
    assert_eq!(text(&session, "SELECT sum(n) FROM posts").await, "3");
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn a_row_that_a_policy_forbids_is_a_dead_letter_and_a_locked_one_is_not() {
    let policy = "GRANT ALL ON posts TO counter; ALTER TABLE posts ENABLE ROW LEVEL SECURITY;
        CREATE POLICY sees ON posts FOR SELECT USING (true);
        CREATE POLICY owns ON posts FOR UPDATE USING (title = 'mine');
        ALTER ROLE counter SET row_security = off";
    let (postgres, session) =
        with_schema(&format!("{POSTS}; {}; {policy}", documented_setup())).await;
    let (coalescer, _data) = open(&as_counter(&postgres), MAPPING).await;
    session.batch_execute("BEGIN; SELECT FROM posts WHERE id = 3 FOR UPDATE").await.unwrap();
    let all = [1, 2, 3].map(|id| incr(post(id), 1));
    coalescer.with_ack(Ack::Durable).write_atomic(all).await.unwrap();
    until("one is left", async || coalescer.stats().pending_records == 1).await;
    session.batch_execute("COMMIT").await.unwrap();
    coalescer.flush().await.unwrap();
    let letters = coalescer.dead_letters(0, 9);
    assert!(
        matches!(&letters[..], [it] if it.record == post(2) && it.reason.contains("row policy"))
    );
    assert_eq!(text(&session, "SELECT array_agg(n ORDER BY id) FROM posts").await, "{1,0,1}");
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn of_several_hosts_the_writable_one_is_used_also_after_a_switch() {
    let servers = [Postgres::start(&[]), Postgres::start(&[])];
    let set_read_only = async |server: &Postgres, mode: &str| {
        let session = server.session().await;
        let sql = format!("ALTER SYSTEM SET default_transaction_read_only = {mode}");
        session.batch_execute(&sql).await.unwrap();
        session.batch_execute("SELECT pg_reload_conf()").await.unwrap();
        let now = "SELECT current_setting('default_transaction_read_only')";
        until("the reload", async || text(&session, now).await == mode).await;
    };
    for server in &servers {
        open(&server.url(), "").await;
    }
    set_read_only(&servers[0], "on").await;
    let [first, second] = [servers[0].port, servers[1].port];
    let url = format!("postgres://app@127.0.0.1:{first},127.0.0.1:{second}/postgres");
    let (primary, _data) = open(&format!("{url}?target_session_attrs=primary"), "").await;
    primary.write(incr("k", 1)).await.unwrap();
    drop(primary);
    let (coalescer, _data) = open(&url, "").await;
    coalescer.write(incr("k", 1)).await.unwrap();
    set_read_only(&servers[1], "on").await;
    set_read_only(&servers[0], "off").await;
    coalescer.write(incr("k", 5)).await.unwrap();
    // The first lacks what the running instance had written to the second, so that is repeated.
    for (server, total) in servers.iter().zip(["6", "2"]) {
        let sql = "SELECT fields ->> 'n' FROM coalescer_records WHERE key = 'k'";
        assert_eq!(text(&server.session().await, sql).await, total);
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn certificates_can_come_from_the_url() {
    let (mut postgres, session) = with_schema("").await;
    let tls = certificates::issue(postgres.directory.path());
    let [ca, cert, key] = [tls.ca, tls.cert, tls.key].map(Option::unwrap);
    [&ca, &cert, &key].into_iter().for_each(|path| Postgres::hand_over(path));
    for setting in [
        "ssl = on",
        "ssl_cert_file = '../cert.pem'",
        "ssl_key_file = '../key.pem'",
        "ssl_ca_file = '../ca.pem'",
    ] {
        session.batch_execute(&format!("ALTER SYSTEM SET {setting}")).await.unwrap();
    }
    let rules = "hostssl all all all trust clientcert=verify-ca\n";
    std::fs::write(postgres.directory.path().join("data/pg_hba.conf"), rules).unwrap();
    postgres.restart();
    assert!(refusal(&postgres.url(), "").await.contains("sslmode"));
    let [ca, cert, key] =
        [ca, cert, key].map(|path| path.display().to_string().replace('/', "%2F"));
    let url = format!("{}?sslrootcert={ca}&sslcert={cert}&sslkey={key}", postgres.url());
    let (coalescer, _data) = open(&url, "").await;
    coalescer.write(incr("k", 1)).await.unwrap();
    assert_eq!(count(&coalescer, "k").await, Some(1));
}

#[test]
fn a_url_keeps_its_name_and_a_wrong_option_is_named() {
    let connect = |url: &str, toml: &str| {
        sink::connect(&config(url, toml).0).map(|sink| sink.name()).map_err(|it| it.to_string())
    };
    for (url, name) in [
        ("postgresql://u:p?w@h1:1,h2/db?sslmode=verify-ca", "postgres://h1:1,h2:5432/db"),
        ("postgres://u@?host=h&port=7&gssencmode=disable", "postgres://h:7/u"),
        ("postgres://h/db?sslrootcert=system&keepalives_count=3", "postgres://h:5432/db"),
    ] {
        assert_eq!(connect(url, "").as_deref(), Ok(name));
    }
    for (url, toml, cause) in [
        ("postgres://u:hunter2@h/db?schema=app", "", "\"schema\""),
        ("postgres://u@h/db?sslmode=hunter2", "", "\"sslmode\""),
        ("postgres://u:a@b?hunter2=c@h/db", "", "%40"),
        ("postgres://u@h/db?sslmode=disable", "sink_tls.ca = 'ca.pem'", "[sink_tls]"),
        ("postgres://u@h/db?sslnegotiation=direct", "", "\"sslnegotiation\""),
    ] {
        let error = connect(url, toml).unwrap_err();
        assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
    }
}
