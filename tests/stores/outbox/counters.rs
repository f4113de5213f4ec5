//! Declared counters.

use crate::common::json;
use crate::sql_store::{Session, Store};

pub const SETTINGS: &str = "[[counters]]\nfrom = 'likes'\nwhere = \"hidden = 0 AND kind <> 'it''s'\"\n\
    table = 'posts'\nkey = ['post_id']\ncount = 'likes'\nincr = { tips = 'amount' }\n";

pub const WRONG: &str = "SELECT posts.id, likes, n, tips, total FROM posts LEFT JOIN
    (SELECT post_id, count(*) AS n, sum(amount) AS total FROM likes WHERE hidden = 0 GROUP BY post_id) AS own
    ON post_id = posts.id WHERE likes <> coalesce(n, 0) OR tips <> coalesce(total, 0)";

pub async fn begin(store: &Store) -> Session {
    let money = if let Store::Sqlite(_) = store { "int" } else { "decimal(12, 2)" };
    store.begin(&format!(
        "CREATE TABLE posts (id int PRIMARY KEY, title text, likes int NOT NULL DEFAULT 0, tips {money} NOT NULL DEFAULT 0);
         CREATE TABLE likes (id int PRIMARY KEY, post_id int, amount {money}, hidden int DEFAULT 0, kind varchar(9) DEFAULT '',
             FOREIGN KEY (post_id) REFERENCES posts (id) ON DELETE CASCADE ON UPDATE CASCADE);
         INSERT INTO posts (id) VALUES (1), (2), (3)"
    )).await
}

const LIKES: &str = "INSERT INTO likes (id, post_id, amount) VALUES (1, 1, 5), (2, 1, NULL), (3, 2, -1), (4, NULL, 9)";

pub async fn follow_their_rows(store: &Store) {
    let db = begin(store).await;
    store.migrate(SETTINGS, &[]).await;
    store.migrate(SETTINGS, &[]).await;
    let empty =
        if let Store::Postgres(..) = store { "TRUNCATE likes" } else { "DELETE FROM likes" };
    for (statements, expected) in [
        (LIKES, "2, 1, 0"),
        (
            "UPDATE likes SET post_id = 3 WHERE id IN (2, 4); UPDATE likes SET amount = 2 * amount",
            "1, 1, 2",
        ),
        (
            "UPDATE likes SET hidden = 1 WHERE id < 3; UPDATE likes SET hidden = 0 WHERE id = 1",
            "1, 1, 1",
        ),
        ("UPDATE posts SET title = 'saved', likes = 77, tips = 0", "1, 1, 1"),
        (
            "INSERT INTO likes (id, post_id) VALUES (5, 1); UPDATE posts SET id = 9 WHERE id = 1",
            "1, 1, 2",
        ),
        (
            "INSERT INTO likes (id, post_id) VALUES (6, 2); DELETE FROM posts WHERE id = 2;
             INSERT INTO posts (id, likes) VALUES (2, 40)",
            "0, 1, 2",
        ),
        ("DELETE FROM likes WHERE post_id = 3; DELETE FROM posts WHERE id = 3", "0, 2"),
        (empty, "0, 0"),
    ] {
        for statement in statements.split(';') {
            db.run(statement).await;
        }
        store.ok(SETTINGS, &["flush"]);
        assert_eq!(db.run("SELECT likes FROM posts ORDER BY id").await, expected, "{statements}");
        assert_eq!(db.run(WRONG).await, "", "{statements}");
    }
    assert_eq!(store.ok(SETTINGS, &["dead-letters", "list"]), "");
}

pub async fn are_filled_and_mended_by_a_recount(store: &Store) {
    let db = begin(store).await;
    db.run(LIKES).await;
    if let Store::Mysql(_) = store {
        // The second counter could not follow its cascade.
        db.run("ALTER TABLE likes DROP FOREIGN KEY likes_ibfk_1").await;
    }
    let mark = if let Store::Mysql(_) = store { '`' } else { '"' };
    let odd = format!("{mark}it's $coalescer$ \\ %{mark}");
    db.run(&format!("CREATE TABLE tally (kind varchar(9), hidden int, {odd} int DEFAULT 0, PRIMARY KEY (kind, hidden))")).await;
    let settings = &format!(
        "{SETTINGS}[[counters]]\nfrom = 'likes'\ntable = 'tally'\nkey = ['kind', 'hidden']\n\
         count = '''it's $coalescer$ \\ %'''\n[tables.tally]\nkey = ['kind', 'hidden']"
    );
    store.migrate(settings, &[]).await;
    db.run(r#"INSERT INTO likes (id, post_id, kind) VALUES (7, 1, '"é'), (8, 3, '007')"#).await;

    let dry = store.run(settings, &["recount", "--dry-run", "--table", "posts"]);
    let first = r#"{"table":"posts","key":1,"field":"likes","stored":1,"counted":3}"#;
    assert!(dry.status == 1 && dry.out.lines().any(|it| json(it) == json(first)), "{dry:?}");
    assert_eq!((dry.out.lines().count(), &*db.run("SELECT max(likes) FROM posts").await), (4, "0"));
    // Two at once must not both add the difference.
    std::thread::scope(|scope| {
        [(); 2].map(|()| scope.spawn(|| store.ok(settings, &["recount"]))).map(drop)
    });
    store.ok(settings, &["flush"]);
    assert_eq!(db.run(WRONG).await, "");
    assert_eq!(
        db.run("SELECT * FROM tally ORDER BY 3, kind = '007'").await,
        r#""é 0 1, 007 0 1,  0 4"#
    );
    assert_eq!(store.ok(settings, &["recount", "--dry-run"]), "");

    let removed = store.run(SETTINGS, &["check"]).out;
    assert!(removed.contains("no counter needs the trigger"), "{removed}");
    store.migrate(SETTINGS, &[]).await;
    assert!(!store.ok(SETTINGS, &["check"]).contains("no counter needs"));
}

pub async fn refuse_what_is_not_exact(store: &Store) {
    let db = begin(store).await;
    let refuses = |settings: &str, command: &str, why: &str| {
        let output = store.run(settings, &[command]);
        assert!(
            output.status > 0 && (output.err.clone() + &output.out).contains(why),
            "{why}: {output:?}"
        );
    };
    store.migrate("outbox = true", &[]).await;
    refuses(SETTINGS, "flush", "is missing");
    store.migrate(SETTINGS, &[]).await;
    refuses(&SETTINGS.replace("hidden = 0", "hidden = 1"), "check", "is outdated");
    refuses(&SETTINGS.replace("hidden = 0", "hiden = 0"), "sql", "hiden");
    refuses(&SETTINGS.replace("'amount'", "'kind'"), "sql", "cannot be kept exact");
    refuses(&SETTINGS.replace("'post_id'", "'kind'"), "sql", "must both be");
    refuses(&SETTINGS.repeat(2), "sql", "declared twice");
    match store {
        Store::Postgres(..) => {
            db.run("ALTER TABLE likes DISABLE TRIGGER USER").await;
            refuses(SETTINGS, "recount", "is disabled");
        }
        Store::Mysql(_) => {
            db.run("CREATE TABLE users (id int PRIMARY KEY)").await;
            db.run("ALTER TABLE likes ADD who int, ADD FOREIGN KEY (who) REFERENCES users (id) ON DELETE CASCADE").await;
            refuses(SETTINGS, "flush", "without firing triggers");
        }
        Store::Sqlite(_) => {}
    }
}

pub async fn change_at_once_in_tests(store: &Store) {
    let db = begin(store).await;
    store.migrate(SETTINGS, &["--direct"]).await;
    for statement in
        ["BEGIN", LIKES, "DELETE FROM likes WHERE id = 2", "UPDATE posts SET likes = 9"]
    {
        db.run(statement).await;
    }
    assert_eq!(db.run("SELECT likes FROM posts ORDER BY id").await, "1, 1, 0");
    assert_eq!(db.run(WRONG).await, "");
    db.run("ROLLBACK").await;
}

pub async fn survive_a_key_that_is_used_again(store: &Store) {
    let replies = "CREATE TABLE posts (id int PRIMARY KEY, parent int, n int, replies int DEFAULT 0, \
        total bigint DEFAULT 0, FOREIGN KEY (parent) REFERENCES posts (id) ON DELETE CASCADE)";
    let settings = "[[counters]]\nfrom = 'posts'\ntable = 'posts'\nkey = ['parent']\n\
        count = 'replies'\nincr = { total = 'n' }";
    let db = store.begin(replies).await;
    store.migrate(settings, &[]).await;
    db.run("INSERT INTO posts (id, parent, n) VALUES (1, NULL, 0), (2, 1, 5), (3, 2, -2147483648)")
        .await;
    db.run("DELETE FROM posts WHERE id = 1").await;
    db.run("INSERT INTO posts (id, parent, n) VALUES (2, NULL, 0), (4, 2, 7), (5, 5, 1)").await;
    assert_eq!(store.ok(settings, &["recount", "--dry-run"]), "");
    store.ok(settings, &["flush"]);
    assert_eq!(db.run("SELECT replies, total FROM posts ORDER BY id").await, "1 7, 0 0, 1 1");

    // A counter's letter is not retried, and keeps no other from it.
    db.run(r#"INSERT INTO coalescer_outbox_letters (body, reason) VALUES
        ('{"table":"posts","key":4,"incr":{"replies":1}}', ''), ('{"table":"posts","key":4,"incr":{"n":1}}', '')"#).await;
    assert!(
        store.run(settings, &["dead-letters", "retry", "--all"]).err.contains("coalescer recount")
    );
    assert_eq!(db.run("SELECT replies, n FROM posts WHERE id = 4").await, "0 8");

    // As after a dump of the schema alone.
    if let Store::Postgres(..) = store {
        db.run("ALTER TABLE coalescer_outbox ALTER id DROP IDENTITY").await;
    }
    db.run("DELETE FROM coalescer_format").await;
    db.run("DELETE FROM coalescer_outbox_state").await;
    store.migrate(settings, &[]).await;
    db.run("DELETE FROM posts WHERE id = 4").await;
    store.ok(settings, &["flush"]);
    assert_eq!(db.run("SELECT replies FROM posts WHERE id = 2").await, "0");
}
