//! Limits through the service, and records that reach the wrong instance.

use coalescer::{Client, ErrorKind, Side, Update};
use futures::future::join_all;

use crate::common::{servers::free_port, service::Service, *};

#[test]
async fn concurrent_callers_never_pass_a_limit_and_learn_which_failed() {
    for answers in ["store", "local"] {
        let service = Service::start(&format!("answers = '{answers}'"));
        let client = service.client();
        let call = |_| client.write(incr("k", 1).at_least("n", 0).at_most("n", 10));
        let receipts =
            Vec::from_iter(join_all((0..300).map(call)).await.into_iter().map(Result::unwrap));
        let denied = receipts.iter().filter(|it| it.failed_limit() == Some(("n", Side::AtMost)));
        assert_eq!(
            (denied.count(), client.get("k").await.unwrap().unwrap().int("n")),
            (290, Some(10))
        );
        let both = client.write_atomic([incr("other", 1), incr("k", 1).at_most("n", 10)]).await;
        assert!(both.unwrap().iter().all(|it| it.granted() == Some(false)));
        assert_eq!(client.get("other").await.unwrap(), None);
    }
}

#[test]
async fn a_record_of_another_instance_is_refused_with_the_right_list() {
    let (mut service, other) = (Service::start(""), format!("127.0.0.1:{}", free_port()));
    let own = service.address();
    let toml = format!("[service]\ninstances = ['{own}', '{other}']\nadvertise = '{own}'");
    std::fs::write(service.data.path().join("config.toml"), toml).unwrap();
    service.restart();
    let results = service.client().write_batch((0..40).map(|key| incr(key, 1))).await;
    let (its, others): (Vec<i32>, Vec<i32>) =
        (0..40).partition(|&key| results[key as usize].is_ok());
    let error = results[others[0] as usize].clone().unwrap_err();
    assert!(
        error.kind() == ErrorKind::Config && error.to_string().contains(&format!("{own},{other}"))
    );
    assert_eq!(service.client().get(others[0]).await.unwrap_err(), error);

    // A client with the right list sends it the very records that it takes.
    let routed = Client::to([other, own]).unwrap();
    for key in its {
        routed.write(Update::new(key).incr("n", 1)).await.unwrap();
        assert_eq!(routed.get(key).await.unwrap().unwrap().int("n"), Some(2));
    }
    let start = command::run(
        service.data.path(),
        &["serve", "--instances", "a:1,b:1", "--advertise", "c:1"],
    );
    assert!(start.status == 2 && start.err.contains("service.advertise"), "{start:?}");
}
