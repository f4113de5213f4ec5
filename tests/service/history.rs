//! The history by gRPC and HTTP, and who it says has called.

use coalescer::Update;
use serde_json::{Value, json};

use crate::common::{command, http::*, resp::Front, service::Service, *};

fn callers(listed: &str) -> Vec<Value> {
    listed.lines().map(|line| json(line)["caller"].take()).collect()
}

#[test(flavor = "multi_thread")]
async fn a_caller_is_its_tokens_name_or_its_address_and_only_an_administrator_may_look() {
    let tokens =
        "service.write_tokens = ['shop: s3cret', 'nameless']\nservice.admin_tokens = ['ops: r00t']";
    let front = Front::start(tokens);
    let (service, update) = (&front.service, r#"{"key":"k","incr":{"n":1}}"#);
    let bearer = |token| format!("{JSON}authorization: Bearer {token}\r\n");
    for token in ["s3cret", "nameless"] {
        assert_eq!(service.run(&["load", "-", "--token", token], update).status, 0);
        assert_eq!(
            call(service.port, "POST /v1/updates", &bearer(token), update).await.status,
            200
        );
        assert_eq!(front.talk().run(&format!("AUTH {token}; SET {token}_key 1")), "OK; OK");
    }
    let listed = service.run(&["history", "--token", "r00t"], "").out;
    assert_eq!(callers(&listed), [["shop"; 3], ["127.0.0.1"; 3]].concat());
    assert_eq!(service.run(&["history", "--token", "s3cret"], "").status, 2);

    let get = async |query: &str, token| {
        call(service.port, &format!("GET /v1/history?{query}"), &bearer(token), "").await
    };
    service.run(&["flush", "--token", "r00t"], "");
    let page = get("caller=shop&key=k&since=1h&undo=true", "r00t").await.json();
    assert_eq!((page["history"].as_array().unwrap().len(), page.get("next")), (2, None));
    assert_eq!(page["history"][1]["undo"]["incr"], json!({"n": -1}));
    let refused =
        [get("", "s3cret").await, get("since=x", "r00t").await, get("after=x", "r00t").await];
    assert_eq!(refused.map(|reply| reply.status), [403, 400, 400]);
}

#[test(flavor = "multi_thread")]
async fn many_pages_of_two_instances_give_each_update_once_and_in_order() {
    let services = [Service::start(""), Service::start("")];
    for (round, service) in services.iter().cycle().take(4).enumerate() {
        let updates = (0..15_000).map(|n| Update::new(n % 3).incr("n", round as i64 * 15_000 + n));
        assert!(service.client().write_batch(updates).await.iter().all(Result::is_ok));
        service.client().flush().await.unwrap();
    }
    let servers = services.each_ref().map(Service::address).join(",");
    let listed =
        command::finish(&mut command::binary(&["history", "--key", "1", "--server", &servers]), "");
    let lines = Vec::from_iter(listed.out.lines().map(json));
    assert!(lines.iter().all(|line| line["state"] == "stored"));
    let amounts = lines.iter().map(|line| line["update"]["incr"]["n"].as_i64().unwrap());
    assert!(amounts.eq((1..60_000).step_by(3)), "{}", listed.err);
}
