//! TLS, with `psql` as the model.

use std::{path::Path, process::Command};

use super::refusal;
use crate::{
    common::{servers::Postgres, *},
    postgres::{text, with_schema},
    shared::open,
};

/// The recipes of PostgreSQL's manual: an authority, a certificate of version 1 that it signs, and
/// one that signs itself. None has more than a Common Name.
const RECIPES: &str = "set -e
    new() { openssl req -new -nodes -subj /CN=$2 -keyout $1.key ${3:-} -out $1.crt; }
    new root root -x509; new own localhost -x509; new stranger root -x509
    for name in old client; do
        new $name localhost; openssl x509 -req -in $name.crt -CA root.crt -CAkey root.key -out $name.crt
    done
    mkdir -p trusting/.postgresql wary/.postgresql
    cp root.crt trusting/.postgresql; cp stranger.crt wary/.postgresql/root.crt
    cp client.crt trusting/.postgresql/postgresql.crt; cp client.key trusting/.postgresql/postgresql.key";

const IS_TLS: &str = "SELECT ssl::text FROM pg_stat_ssl WHERE pid = pg_backend_pid()";

/// Each document notes whether it came by TLS.
async fn server() -> (Postgres, tokio_postgres::Client) {
    let (postgres, session) = with_schema("").await;
    open(&postgres.url(), "").await;
    let sql = format!(
        "CREATE FUNCTION is_tls() RETURNS text LANGUAGE sql AS '{IS_TLS}';
         ALTER TABLE coalescer_records ADD is_tls text DEFAULT is_tls()"
    );
    session.batch_execute(&sql).await.unwrap();
    let made = Command::new("sh").args(["-c", RECIPES]).current_dir(&postgres.directory).output();
    assert!(made.as_ref().unwrap().status.success(), "{made:?}");
    (postgres, session)
}

/// The session stays as it is, whatever the new rules are.
async fn configure(
    server: &(Postgres, tokio_postgres::Client),
    [cert, key]: [&str; 2],
    rule: &str,
) {
    let (directory, session) = (server.0.directory.path(), &server.1);
    std::fs::write(directory.join("data/pg_hba.conf"), rule).unwrap();
    let is_on = (!key.is_empty()).to_string();
    Postgres::hand_over(&directory.join(key));
    let files = [cert, key, "root.crt"].map(|name| format!("../{name}"));
    let names = ["ssl", "ssl_cert_file", "ssl_key_file", "ssl_ca_file"];
    for (name, value) in names.into_iter().zip([&is_on].into_iter().chain(&files)) {
        session.batch_execute(&format!("ALTER SYSTEM SET {name} = '{value}'")).await.unwrap();
    }
    let loaded = "SELECT pg_conf_load_time()::text";
    let before = text(session, loaded).await;
    session.batch_execute("SELECT pg_reload_conf()").await.unwrap();
    until("the reload", async || text(session, loaded).await != before).await;
}

/// Runs in the server's directory, with variables as `NAME=VALUE`, and the rest as the URL's options.
fn client(mut command: Command, directory: &Path, settings: &str) -> Command {
    command.current_dir(directory).env("HOME", directory);
    command
        .envs(settings.split(' ').filter(|it| is_variable(it)).filter_map(|it| it.split_once('=')));
    command
}

fn is_variable(setting: &str) -> bool {
    setting.starts_with(|first: char| first.is_ascii_uppercase())
}

fn url(postgres: &Postgres, host: &str, settings: &str) -> String {
    let options = Vec::from_iter(settings.split(' ').filter(|it| !is_variable(it))).join("&");
    format!("postgres://app@{host}:{}/postgres?{options}", postgres.port)
}

/// Whether a write came by TLS, or `None` if the start was refused. Also gives what was logged.
async fn ours(
    server: &(Postgres, tokio_postgres::Client),
    host: &str,
    settings: &str,
) -> (Option<bool>, String) {
    let ((postgres, session), data) = (server, tempfile::tempdir().unwrap());
    let load =
        command::command(data.path(), &["load", "-", "--sink", &url(postgres, host, settings)]);
    let mut load = client(load, postgres.directory.path(), settings);
    let output = command::finish(&mut load, r#"{"key":"k","incr":{"n":1}}"#);
    let rows = session.query("DELETE FROM coalescer_records RETURNING is_tls", &[]).await.unwrap();
    assert_eq!(output.status == 0, rows.len() == 1, "{settings}: {output:?}");
    (rows.first().map(|row| row.get::<_, &str>(0) == "true"), output.err)
}

async fn assert_as_psql(
    server: &(Postgres, tokio_postgres::Client),
    host: &str,
    cases: &[(&str, Option<bool>)],
) {
    for &(settings, expected) in cases {
        let mut psql = client(Command::new("psql"), server.0.directory.path(), settings);
        let psql = psql.args(["-XAtwc", IS_TLS, &url(&server.0, host, settings)]).output().unwrap();
        let theirs = psql.status.success().then(|| psql.stdout == b"true\n");
        assert_eq!(theirs, expected, "psql, {settings}: {psql:?}");
        let (ours, log) = ours(server, host, settings).await;
        assert_eq!(ours, expected, "{settings}: {log}");
    }
}

const TLS: Option<bool> = Some(true);
const PLAIN: Option<bool> = Some(false);
const REFUSED: Option<bool> = None;

#[test]
#[ignore = "needs PostgreSQL and openssl"]
async fn tls_is_used_and_checked_where_psql_does_so() {
    let (server, anyone) = (server().await, "host all all all trust");
    let without_tls = [
        ("", PLAIN),
        ("PGSSLMODE=require", REFUSED),
        ("PGREQUIRESSL=1", REFUSED),
        ("PGSSLMODE=require sslmode=prefer", PLAIN),
    ];
    assert_as_psql(&server, "localhost", &without_tls).await;

    configure(&server, ["old.crt", "old.key"], anyone).await;
    let by_name = [
        ("", TLS),
        ("sslmode=prefer", TLS),
        ("sslmode=allow", PLAIN),
        ("sslmode=disable PGSSLMODE=require", PLAIN),
        ("PGSSLMODE=disable", PLAIN),
        ("PGSSLMODE=require", TLS),
        ("PGSSLMODE=required", REFUSED),
        ("PGSSLMODE=verify-ca", REFUSED),
        ("sslmode=require ssl_max_protocol_version=TLSv1.2", TLS),
        ("sslmode=require PGSSLCERT=absent.crt PGSSLROOTCERT=absent.crt", TLS),
        ("sslmode=require HOME=wary", REFUSED),
        ("HOME=wary", PLAIN),
        ("sslmode=verify-full HOME=trusting", TLS),
        ("sslmode=verify-full PGSSLROOTCERT=stranger.crt HOME=trusting", REFUSED),
        ("sslmode=verify-full PGSSLROOTCERT=stranger.crt sslrootcert=root.crt", TLS),
        ("PGCHANNELBINDING=require", REFUSED),
        ("PGGSSENCMODE=require", REFUSED),
    ];
    assert_as_psql(&server, "localhost", &by_name).await;
    let by_address = [
        ("sslmode=verify-full sslrootcert=root.crt", REFUSED),
        ("sslmode=verify-ca sslrootcert=root.crt", TLS),
        ("sslmode=require sslrootcert=root.crt", TLS),
    ];
    assert_as_psql(&server, "127.0.0.1", &by_address).await;

    configure(&server, ["own.crt", "own.key"], "hostssl all all all trust").await;
    let tls_only = [
        ("sslmode=allow", TLS),
        ("sslmode=disable", REFUSED),
        ("sslmode=verify-full sslrootcert=own.crt", TLS),
        ("sslmode=verify-ca sslrootcert=root.crt", REFUSED),
    ];
    assert_as_psql(&server, "localhost", &tls_only).await;

    configure(&server, ["own.crt", "own.key"], "hostnossl all all all trust").await;
    assert_as_psql(&server, "localhost", &[("", PLAIN), ("sslmode=require", REFUSED)]).await;

    configure(&server, ["old.crt", "old.key"], "hostssl all all all trust clientcert=verify-ca")
        .await;
    let with_certificate =
        [("", REFUSED), ("HOME=trusting", TLS), ("PGSSLCERT=client.crt PGSSLKEY=client.key", TLS)];
    assert_as_psql(&server, "localhost", &with_certificate).await;
}

#[test]
#[ignore = "needs PostgreSQL and openssl"]
async fn certificates_that_are_given_to_the_sink_are_never_optional() {
    let server = server().await;
    let (directory, anyone) = (server.0.directory.path(), "host all all all trust");
    let trusting = |name: &str| format!("sink_tls.ca = {:?}", directory.join(name));
    let [by_name, by_address] =
        ["localhost", "127.0.0.1"].map(|it| url(&server.0, it, "sslmode=require"));
    assert!(refusal(&server.0.url(), &trusting("root.crt")).await.contains("not support TLS"));
    assert_eq!(ours(&server, "localhost", "sslrootcert=root.crt").await.0, REFUSED);

    configure(&server, ["old.crt", "old.key"], anyone).await;
    open(&by_name, &trusting("root.crt")).await.0.write(incr("k", 1)).await.unwrap();
    assert_eq!(text(&server.1, "SELECT is_tls FROM coalescer_records").await, "true");
    server.1.batch_execute("DELETE FROM coalescer_records").await.unwrap();
    assert!(refusal(&by_name, &trusting("stranger.crt")).await.contains("certificate"));
    assert!(refusal(&by_address, &trusting("root.crt")).await.contains("certificate"));
    assert_eq!(ours(&server, "localhost", "sslrootcert=root.crt PGSSLMODE=disable").await.0, TLS);
    assert_eq!(ours(&server, "localhost", "PGSSLROOTCERT=system").await.0, REFUSED);
    let (is_tls, log) = ours(&server, "localhost", "sslmode=require").await;
    assert!(is_tls == TLS && log.contains("certificate is not checked"), "{log}");
    for variable in ["PGREQUIREAUTH", "PGSSLCRLDIR", "PGSERVICE"] {
        let (is_tls, log) = ours(&server, "localhost", &format!("{variable}=x")).await;
        assert!(is_tls == REFUSED && log.contains(variable), "{log}");
    }
}

#[test]
#[ignore = "needs PostgreSQL and openssl"]
async fn a_revoked_certificate_is_refused() {
    let server = server().await;
    let directory = server.0.directory.path();
    let script = "set -e; echo 'subjectAltName = DNS:localhost' > names
        openssl req -new -key old.key -subj /CN=db | openssl x509 -req -CA root.crt -CAkey root.key -extfile names -out new.crt
        printf '[ca]\ndatabase = index\ncrlnumber = number\ndefault_md = sha256\ndefault_crl_days = 1' > ca.cnf
        touch index; echo 01 > number
        ca() { openssl ca -config ca.cnf -name ca -cert root.crt -keyfile root.key \"$@\"; }
        ca -gencrl -out empty.crl; ca -revoke new.crt; ca -gencrl -out trusting/.postgresql/root.crl";
    let made = Command::new("sh").args(["-c", script]).current_dir(directory).output().unwrap();
    assert!(made.status.success(), "{made:?}");
    configure(&server, ["new.crt", "old.key"], "host all all all trust").await;
    let cases = [
        ("sslmode=verify-full HOME=trusting", REFUSED),
        ("sslmode=verify-full HOME=trusting PGSSLCRL=empty.crl", TLS),
    ];
    assert_as_psql(&server, "localhost", &cases).await;
    let cases = [
        ("sslmode=verify-ca sslrootcert=root.crt", TLS),
        ("sslmode=verify-full sslrootcert=root.crt", REFUSED),
    ];
    assert_as_psql(&server, "127.0.0.1", &cases).await;
}
