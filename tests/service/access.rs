//! Tokens, TLS and addresses.

use coalescer::{Client, ErrorKind, config};

use crate::{
    common::{certificates, command, *},
    rig::Served,
};

fn client(port: u16, change: impl FnOnce(&mut config::Client)) -> Client {
    let mut settings = config::Client::default();
    (settings.servers, settings.retry_for) = (vec![format!("127.0.0.1:{port}")], ms(0));
    change(&mut settings);
    Client::new(&settings).unwrap()
}

#[test]
async fn each_token_opens_its_own_calls_and_pages() {
    let served = Served::start(|config| {
        let service = &mut config.service;
        [service.write_tokens, service.monitor_tokens, service.admin_tokens] =
            ["w", "m", "a"].map(|token| vec![token.into()]);
    });
    let served = served.await;
    let cases = [
        ("", "-----", 401),
        ("x", "-----", 401),
        ("w", "+++--", 403),
        ("m", "--++-", 200),
        ("a", "+++++", 200),
    ];
    for (token, rights, page) in cases {
        let client = client(served.port, |it| it.token = (!token.is_empty()).then(|| token.into()));
        let errors = [
            client.write(incr("k", 1)).await.err(),
            client.get("k").await.err(),
            client.stats().await.err(),
            client.top().await.err(),
            client.dead_letters(0, 1).await.err(),
        ];
        assert!(
            errors.iter().flatten().all(|error| error.kind() == ErrorKind::Denied),
            "{errors:?}"
        );
        assert_eq!(
            String::from_iter(errors.map(|error| if error.is_none() { '+' } else { '-' })),
            rights
        );
        for (path, status) in [
            ("/", page),
            ("/status.json", page),
            ("/metrics", page),
            ("/readyz", 200),
            ("/healthz", 200),
        ] {
            assert_eq!(
                served.fetch(path, &format!("authorization: Bearer {token}\r\n")).await.0,
                status,
                "{token} {path}"
            );
        }
    }
    // "any:m", as a browser sends it.
    assert_eq!(served.fetch("/", "authorization: Basic YW55Om0=\r\n").await.0, 200);
}

#[test]
async fn without_tokens_the_page_answers_only_under_its_own_names() {
    let served = Served::start(|_| ()).await;
    for (host, status) in
        [("localhost:7421", 200), ("[::1]:7421", 200), ("127.0.0.1", 200), ("rebound.example", 403)]
    {
        assert_eq!(
            served.fetch("/status.json", &format!("host: {host}\r\n")).await.0,
            status,
            "{host}"
        );
    }
}

#[test]
async fn tls_checks_the_service_and_mutual_tls_the_client_too() {
    let directories = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [own, foreign] =
        directories.each_ref().map(|directory| certificates::issue(directory.path()));
    let (mut trust, mut identity, mut stranger) = (own.clone(), own.clone(), foreign.clone());
    (trust.cert, trust.key, identity.ca, stranger.ca) = (None, None, None, own.ca.clone());
    for (service, expected) in [
        (identity, [true, true, true, false, false]),
        (own.clone(), [true, false, false, false, false]),
    ] {
        let served = Served::start(|config| config.service.tls = service).await;
        for (tls, expected) in
            [&own, &trust, &stranger, &foreign, &Default::default()].into_iter().zip(expected)
        {
            let written = client(served.port, |it| it.tls = tls.clone()).write(incr("k", 1)).await;
            assert_eq!(written.is_ok(), expected, "{tls:?}: {written:?}");
        }
    }
}

#[test]
fn it_refuses_to_listen_beyond_loopback_unguarded_and_shows_no_secret() {
    let data = tempfile::tempdir().unwrap();
    let cases = [
        (&["serve", "--listen", "0.0.0.0:0"][..], "--allow-unauthenticated"),
        (&["serve", "--http", "[::]:0"], "--allow-unauthenticated"),
        (&["serve", "--write-token", "hunter2 "], "printable"),
        (&["flush", "--server", "me:hunter2@127.0.0.1:1"], "HOST:PORT"),
    ];
    for (args, message) in cases {
        let output = command::run(data.path(), args);
        assert!(
            output.status == 2 && output.err.contains(message) && !output.err.contains("hunter2"),
            "{output:?}"
        );
    }
}
