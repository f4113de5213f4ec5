//! The commands with `--server`, and `analyze`.

use crate::common::{command, service::Service, *};

#[test]
fn every_command_works_on_a_running_service() {
    let mut service = Service::start("window = '1h'");
    let input = "{\"key\":\"k\",\"incr\":{\"n\":2}}\nnonsense\n".to_owned()
        + &"{\"key\":\"k\",\"take\":{\"n\":1}}\n".repeat(3);
    let loaded = service.run(&["load", "-", "--json"], &input);
    let counts = r#"{"accepted":4,"duplicates":0,"refused":1,"store_writes":0,"dead_letters":0,"granted":2}"#;
    assert!(
        loaded.status == 1 && loaded.err.starts_with("-:2: ") && json(&loaded.out) == json(counts),
        "{loaded:?}"
    );
    assert_eq!(json(&service.run(&["get", "k"], "").out)["fields"], json(r#"{"n":0}"#));
    assert_eq!(service.run(&["get", "absent"], "").status, 1);
    assert_eq!(json(&service.run(&["top", "--json"], "").out)["writes"][0]["key"], "k");

    assert_eq!(service.run(&["load", "-"], "{\"key\":\"k\",\"append\":{\"n\":[1]}}\n{\"key\":\"\\u001b[2J\\u009b\",\"set\":{\"a\":1}}").status, 0);
    let top = service.run(&["top"], "").out;
    assert!(
        top.contains(r#"records "\u001b[2J\u009b""#) && top.contains("2 pending records"),
        "{top}"
    );
    assert_eq!(service.run(&["flush"], "").status, 1);
    assert_eq!(json(&service.run(&["dead-letters", "list"], "").out)["field"], "n");
    assert_eq!(service.run(&["dead-letters", "retry", "1"], "").status, 1);
    assert_eq!(service.run(&["dead-letters", "drop", "--all"], "").status, 0);
    assert_eq!((service.run(&["flush"], "").status, service.run(&["dump"], "").status), (0, 2));

    service.kill();
    let lost = service.run(&["load", "-", "--timeout", "200ms"], &input);
    assert!(
        lost.status == 1 && lost.err.contains("refused") && lost.err.contains("before line 1"),
        "{lost:?}"
    );
}

#[test]
fn analyze_reports_hot_and_large_records_and_the_merging() {
    let big = format!("{{\"key\":\"big\",\"add\":{{\"s\":{:?}}}}}\n", Vec::from_iter(0..10_000));
    let input = "{\"key\":\"hot\",\"incr\":{\"n\":1}}\n".repeat(99) + &big + "{}\n";
    let output = command::finish(
        &mut command::binary(&["analyze", "-", "--json", "--rate", "64", "--window", "500ms"]),
        input,
    );
    let found = json(&output.out);
    assert!(output.status == 1 && output.err.starts_with("-:101: "), "{output:?}");
    assert_eq!(
        ["updates", "records", "store_writes"].map(|name| found[name].as_u64().unwrap()),
        [100, 2, 5]
    );
    assert_eq!(
        (&found["top"]["writes"][0]["share"], &found["top"]["large"][0]["members"]),
        (&json("0.99"), &json("10000"))
    );
}

#[test]
fn a_named_input_counts_once_over_two_instances_and_their_restarts() {
    let mut services = [Service::start(""), Service::start("")];
    let servers = format!("{},{}", services[0].address(), services[1].address());
    let run = |args: &[&str], input: &str| {
        command::finish(command::binary(args).args(["--server", &servers]), input)
    };
    let load = ["load", "-", "--resume", "web", "--key", "url", "--count", "n", "--json"];
    let rows = |count| String::from_iter((0..count).map(|n| format!("{}\n", n % 10)));
    for (count, new) in [(9000, 9000), (9000, 0), (20_000, 11_000)] {
        let loaded = run(&load, &format!("url\n{}", rows(count)));
        assert_eq!((loaded.status, json(&loaded.out)["accepted"].as_u64()), (0, Some(new)));
        services.iter_mut().for_each(Service::restart);
    }
    assert_eq!(run(&load, &format!("url\n7\n{}", rows(30_000))).status, 2);
    for key in 0..10 {
        assert_eq!(json(&run(&["get", &key.to_string()], "").out)["fields"]["n"], 2000);
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn the_store_notes_an_input_beside_mapped_tables_for_a_role_that_cannot_create_any() {
    let postgres = servers::Postgres::start(&[]);
    let session = postgres.session().await;
    let mut blocks = include_str!("../../docs/sql.md").split("```sql").skip(1);
    let setup = blocks.find(|block| block.contains("CREATE TABLE coalescer_fences")).unwrap();
    let schema = format!(
        "CREATE ROLE counter LOGIN; CREATE TABLE urls (url text PRIMARY KEY, n int DEFAULT 0);
         GRANT ALL ON urls TO counter; {}",
        setup.split("```").next().unwrap()
    );
    session.batch_execute(&schema).await.unwrap();

    let sink = postgres.url().replace("app@", "counter@");
    let service = Service::start(&format!("sink = {sink:?}\n[tables.urls]\nkey = ['url']"));
    let load = ["load", "-", "--resume", "web", "--table", "urls", "--key", "url", "--incr", "n"];
    let loaded = service.run(&load, "url,n\na,7\n");
    assert_eq!((loaded.status, service.run(&["flush"], "").status), (0, 0), "{loaded:?}");
    let cron = tempfile::tempdir().unwrap();
    let mut again = command::command(cron.path(), &load);
    again.arg("--config").arg(service.data.path().join("config.toml"));
    let refused = command::finish(&mut again, "url,n\na,7\n");
    assert!(refused.status == 2 && refused.err.contains(&service.address()), "{refused:?}");
    assert_eq!(session.query_one("SELECT n FROM urls", &[]).await.unwrap().get::<_, i32>(0), 7);
}
