//! Dead letters from the command line: in groups, over a fleet, and mended.

use coalescer::{Ack, Client, Update};

use crate::{
    common::{command::Output, service::Service, *},
    diagnosis::fleet,
};

/// Makes a dead letter of `incr n 5` for each key.
async fn bury(client: &Client, keys: impl IntoIterator<Item = String> + Clone) {
    let client = client.with_ack(Ack::Stored);
    client.write_batch(keys.clone().into_iter().map(|key| Update::new(key).set("n", "text"))).await;
    let results = client.write_batch(keys.into_iter().map(|key| incr(key, 5))).await;
    assert!(results.iter().all(Result::is_err));
}

fn run(line: &str) -> Output {
    let words = line.trim().trim_start_matches("coalescer ").split(' ');
    command::finish(&mut command::binary(&Vec::from_iter(words)), "")
}

async fn count(client: &Client, key: &str, field: &str) -> Option<i64> {
    client.get(key).await.unwrap()?.int(field)
}

#[test(flavor = "multi_thread")]
async fn letters_come_in_groups_whose_commands_work() {
    let service = Service::start("window = '1ms'");
    let client = service.client();
    for key in ["many\u{202e}"; 40].into_iter().chain(["one"]) {
        bury(&client, [key.into()]).await;
    }
    let summary = service.run(&["dead-letters", "summary"], "").out;
    let lines = Vec::from_iter(summary.lines());
    assert_eq!((lines.len(), lines[0]), (11, "Dead letters: 41"), "{summary}");
    assert_eq!(lines[2], r#"40 letters of record "many\u202e" of table "records""#);
    assert!(service.run(&["top"], "").out.contains(&lines[1..].join("\n")));

    client.write(Update::new("many\u{202e}").unset("n")).await.unwrap();
    assert_eq!((run(lines[4]).status, run(lines[4]).status), (0, 2));
    assert_eq!(count(&client, "many\u{202e}", "n").await, Some(200));

    bury(&client, (0..300).map(|key| key.to_string())).await;
    let summary = service.run(&["dead-letters", "summary"], "").out;
    let lines = Vec::from_iter(summary.lines());
    assert_eq!(lines[2], r#"301 letters in all of table "records", of 301 records"#);
    assert_eq!(service.run(&["dead-letters", "drop"], "").status, 2);
    assert_eq!((lines.len(), run(lines[5]).status), (6, 0));
    assert_eq!(client.dead_letters(0, 1).await.unwrap(), []);
}

#[test(flavor = "multi_thread")]
async fn a_fleets_letters_are_listed_with_their_instance_even_if_one_is_dead() {
    let (mut services, client) = fleet("window = '1ms'");
    bury(&client, (0..40).map(|key| key.to_string())).await;
    let [a, b] = services.each_ref().map(Service::address);
    let letters = |words: &str| run(&format!("dead-letters {words} --server {a},{b}"));
    let on = |output: &Output, address: &str| {
        output.out.lines().filter(|line| json(line)["instance"] == address).count()
    };
    let all = letters("list");
    assert!(all.status == 0 && on(&all, &a) > 0 && on(&all, &a) + on(&all, &b) == 40, "{all:?}");
    assert_eq!(letters("drop 1").status, 2);

    services[1].kill();
    let half = letters("list");
    assert_eq!((half.status, half.out.lines().count()), (1, on(&all, &a)), "{half:?}");
    assert!(half.err.starts_with(&b), "{half:?}");
    services[1].restart();
    assert_eq!(letters("mend --all --rename-field n=m").status, 0);
    assert_eq!((&*letters("list").out, count(&client, "7", "m").await), ("", Some(5)));
}

#[test(flavor = "multi_thread")]
async fn a_mend_that_fails_keeps_the_letter_and_one_that_works_cannot_be_repeated() {
    let service =
        Service::start("window = '1ms'\nstrict_tables = true\n[tables.records]\n[tables.other]");
    let client = service.client();
    bury(&client, ["k".into()]).await;
    let mend =
        |flags: &str| run(&format!("dead-letters mend {flags} --server {}", service.address()));
    let before = client.dead_letters(0, 9).await.unwrap();
    let wrong = [
        ("1", "required"),
        ("1 --drop-field typo", "no field \"typo\""),
        ("1 --drop-field n", "nothing would be left"),
        ("1 --to-table typo", "strict_tables"),
        ("1 --with 5", "expected an update"),
        (r#"1 --with {"key":"x"}"#, "given twice"),
        (r#"1 --with {"take":{"n":1}}"#, "no caller"),
        ("2 --to-key x", "no dead letter 2"),
    ];
    for (flags, words) in wrong {
        let output = mend(flags);
        assert!(output.status == 2 && output.err.contains(words), "{flags}: {output:?}");
    }
    let tried = json(&mend("1 --to-key 7 --to-table other --dry-run").out);
    assert!(tried["key"] == 7 && tried["table"] == "other", "{tried}");
    assert_eq!(client.dead_letters(0, 9).await.unwrap(), before);

    // The store refuses it once more, so it comes back under a new id.
    assert_eq!(mend(r#"1 --with {"incr":{"n":6}}"#).status, 1);
    let flags = r#"2 --to-key right --with {"set":{"by":1}}"#;
    assert_eq!((mend(flags).status, mend(flags).status), (0, 2));
    assert_eq!(
        [count(&client, "right", "n").await, count(&client, "right", "by").await],
        [Some(6), Some(1)]
    );
}

#[test(flavor = "multi_thread")]
async fn a_mend_drops_a_field_of_a_whole_record_but_adds_nothing_to_a_table_with_a_layout() {
    let service = Service::start("[tables.records]\non_reject = 'record'\ncompress_above = 100");
    let client = service.client().with_ack(Ack::Stored);
    client.write(Update::new("k").set("n", "text")).await.unwrap();
    client.write(incr("k", 1).incr("likes", 2)).await.unwrap_err();
    let mend = |flag, value| service.run(&["dead-letters", "mend", "1", flag, value], "");
    assert!(mend("--to-key", "other").err.contains("can only drop fields"));
    assert_eq!(
        (mend("--drop-field", "n").status, count(&client, "k", "likes").await),
        (0, Some(2))
    );
}

#[test(flavor = "multi_thread")]
async fn a_mend_removes_no_record_by_an_old_expiry_or_a_moved_delete() {
    let service = Service::start("[tables.records]\non_reject = 'record'");
    let client = service.client().with_ack(Ack::Stored);
    client.write(Update::new("k").set("n", "text")).await.unwrap();
    client.write(incr("live", 7)).await.unwrap();
    client.write(incr("k", 1).ttl(ms(2000))).await.unwrap_err();
    outlast(ms(2000)).await;
    let mend =
        |flags: &str| run(&format!("dead-letters mend {flags} --server {}", service.address()));
    assert!(mend("1 --to-key live").err.contains("new ttl"));
    assert_eq!(mend(r#"1 --to-key live --with {"ttl":3600}"#).status, 0);
    assert_eq!(count(&client, "live", "n").await, Some(8));

    let deleting = Update::new("k").delete().into_patch(coalescer::Timestamp::now()).unwrap();
    let moved = coalescer_engine::Mend { key: Some("live".into()), ..Default::default() };
    assert!(moved.apply(2, "k".into(), deleting).unwrap_err().to_string().contains("deletes"));
}

#[test(flavor = "multi_thread")]
async fn a_mend_that_is_killed_and_run_again_counts_each_letter_once() {
    let mut service = Service::start("window = '1ms'");
    bury(&service.client(), (0..3000).map(|key| key.to_string())).await;
    let mend = ["dead-letters", "mend", "--all", "--to-key", "sum"];
    for _ in 0..3 {
        let (client, address) = (service.client(), service.address());
        let before = client.stats().await.unwrap().dead_letters;
        let running =
            command::Guard(command::binary(&mend).args(["--server", &address]).spawn().unwrap());
        until("it has begun", async || client.stats().await.unwrap().dead_letters < before.max(1))
            .await;
        service.restart();
        drop(running);
    }
    // Without a service too.
    service.kill();
    assert_eq!(command::run(service.data.path(), &mend).status, 0);
    service.restart();
    assert_eq!(count(&service.client(), "sum", "n").await, Some(15_000));
    assert_eq!(service.client().dead_letters(0, 1).await.unwrap(), []);
}
