//! A missing row shows in every way in, and in the metrics.

use coalescer::{Ack, RecordId};

use crate::common::{http::*, service::Service, *};

#[test]
async fn callers_and_a_metric_say_that_a_row_is_missing() {
    let home = tempfile::tempdir().unwrap();
    let store = home.path().join("app.db");
    let posts = "CREATE TABLE posts (id INTEGER PRIMARY KEY, n INT)";
    rusqlite::Connection::open(&store).unwrap().execute_batch(posts).unwrap();
    let service = Service::start(&format!(
        "sink = 'sqlite://{}'\ntables.posts = {{ key = ['id'], on_missing = 'skip' }}",
        store.display()
    ));
    let lines = r#"{"table":"posts","key":1,"incr":{"n":1}}
        {"table":"posts","key":2,"take":{"n":1}}"#;
    let reply = call(service.port, "POST /v1/updates?ack=stored", LINES, lines).await;
    let told = r#"[{"duplicate":false,"missing":true},
        {"duplicate":false,"granted":false,"missing":true}]"#;
    assert_eq!((reply.status, &reply.json()["results"]), (200, &json(told)));

    let client = service.client().with_ack(Ack::Stored);
    let receipt = client.write(incr(RecordId::new("posts", 3), 1)).await.unwrap();
    assert_eq!((receipt.granted(), receipt.missing()), (None, true));
    let counted = async || service.fetch("/metrics").1.contains("coalescer_missing_rows_total 3\n");
    until("the metric counts them", counted).await;
}
