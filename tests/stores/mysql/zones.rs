//! A server whose clock is not UTC's.

use coalescer::{RecordId, Timestamp, Update, Value};

use crate::{
    common::{servers::mysql::Mysql, *},
    shared::open,
};

const SCHEMA: &str = "SET time_zone = DEFAULT;
    CREATE TABLE posts (id int PRIMARY KEY, n int, seen timestamp(3) NULL, day date,
        made datetime DEFAULT now(), changed datetime ON UPDATE now(), judged datetime);
    CREATE TRIGGER judge BEFORE UPDATE ON posts FOR EACH ROW SET new.judged = now(), new.day = date(new.seen);
    CREATE TABLE hours (hour timestamp PRIMARY KEY, n int)";
const MAPPING: &str = "[tables.posts]\nkey = ['id']\non_missing = 'create'
    [tables.hours]\nkey = ['hour']\non_missing = 'create'";

#[test]
#[ignore = "needs MariaDB or MySQL"]
async fn defaults_and_triggers_get_the_applications_time_and_timestamps_stay_exact() {
    let mut mysql = Mysql::start(&[]);
    mysql.zone = "America/New_York";
    mysql.restart();
    let session = mysql.session().await;
    session.run(SCHEMA).await;
    let (coalescer, _data) = open(&mysql.url(), MAPPING).await;
    let lags = "SELECT timestampdiff(MINUTE, made, now()), timestampdiff(MINUTE, changed, now()),
        timestampdiff(MINUTE, judged, now()), unix_timestamp(seen), day FROM posts WHERE id =";
    // Just after and before midnight there, in summer and in winter. Then 01:30, which comes twice.
    let moments = [
        ("2026-07-01T04:30:00.5Z", "2026-07-01"),
        ("2026-01-02T04:30:00.5Z", "2026-01-01"),
        ("2026-11-01T05:30:00.5Z", "2026-11-01"),
        ("2026-11-01T06:30:00.5Z", "2026-11-01"),
    ];
    for (id, (moment, day)) in (0..).zip(moments) {
        let (post, time) = (RecordId::new("posts", id), moment.parse::<Timestamp>().unwrap());
        coalescer.write(incr(&post, 1)).await.unwrap();
        coalescer.write(Update::new(&post).max("seen", time)).await.unwrap();
        let expected = format!("0 0 0 {}.500 {day}", time.as_second());
        assert_eq!(session.run(&format!("{lags} {id}")).await, expected);
        let read = coalescer.get(&post).await.unwrap().unwrap();
        assert_eq!(read.get("seen"), Some(&Value::Time(time)));
    }
    for _ in 0..2 {
        for (moment, _) in moments {
            coalescer.write(incr(RecordId::new("hours", moment), 1)).await.unwrap();
        }
        let all = moments.map(|(moment, _)| incr(RecordId::new("hours", moment), 1));
        coalescer.write_atomic(all).await.unwrap();
    }
    let hours = "SELECT unix_timestamp(hour), n FROM hours ORDER BY 1";
    assert_eq!(session.run(hours).await, "1767328201 4, 1782880201 4, 1793511001 4, 1793514601 4");

    session
        .run("SET GLOBAL time_zone = '+05:30'; SET time_zone = DEFAULT; DELETE FROM posts")
        .await;
    for _ in 0..2 {
        coalescer.write(incr(RecordId::new("posts", 9), 1)).await.unwrap();
    }
    assert_eq!(session.run(&format!("{lags} 9")).await, "0 0 0 NULL NULL");
}
