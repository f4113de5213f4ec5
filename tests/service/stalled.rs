//! Clients that have stopped reading keep no room for replies from others.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use coalescer::{Client, Update};
use futures::{FutureExt, future::join_all};

use crate::common::{service::Service, *};

const SIZE: usize = 12 << 20;
/// So many such replies leave no room for two more.
const STALLED: usize = 10;

async fn with_a_large_record() -> (Service, Client) {
    let service = Service::start("");
    let client = service.client();
    client.write(Update::new("large").set("text", "x".repeat(SIZE))).await.unwrap();
    client.flush().await.unwrap();
    (service, client)
}

async fn held(client: &Client) -> usize {
    client.stats().await.unwrap().memory_by_holder["replies"] as usize
}

#[test]
async fn reads_that_are_polled_no_more_make_room_and_end_well_later() {
    let (service, client) = with_a_large_record().await;
    let (other, mut stalled) = (service.client(), Vec::new());
    for count in 1..=STALLED {
        let mut read = client.get("large").boxed();
        assert!((&mut read).now_or_never().is_none());
        stalled.push(read);
        until("its reply is held", async || held(&other).await / SIZE == count).await;
    }
    let records = other.get_many(["large"; 2], &Default::default()).await.unwrap();
    for record in records.into_iter().chain(join_all(stalled).await.into_iter().map(Result::unwrap))
    {
        assert_eq!(record.unwrap().get("text"), Some(&"x".repeat(SIZE).into()));
    }
}

/// Reads a little of the reply's start.
fn get_over_http(service: &Service) -> TcpStream {
    let (mut socket, mut head) = (TcpStream::connect(service.address()).unwrap(), [0; 200]);
    let request = "GET /v1/records/records/large HTTP/1.1\r\nhost: localhost\r\nconnection: close";
    write!(socket, "{request}\r\n\r\n").unwrap();
    socket.read_exact(&mut head).unwrap();
    let head = String::from_utf8_lossy(&head);
    // The length tells a reply that was cut short from a whole one.
    assert!(head.starts_with("HTTP/1.1 200") && head.contains("content-length: 12"), "{head}");
    socket
}

#[test]
async fn http_clients_that_read_nothing_are_closed_once_another_needs_their_room() {
    let (service, client) = with_a_large_record().await;
    let _stalled = Vec::from_iter((0..STALLED).map(|_| get_over_http(&service)));
    let records = client.get_many(["large"; 2], &Default::default()).await.unwrap();
    assert_eq!(records.iter().flatten().count(), 2);
    assert!(service.log().contains("leaves replies unread"), "{}", service.log());
}

#[cfg(target_os = "linux")]
#[test]
async fn http_clients_that_read_slowly_get_all_while_another_waits() {
    use std::{sync::mpsc, thread};

    let (service, client) = with_a_large_record().await;
    let read = |_| {
        let (mut socket, (hurry, hurried)) = (get_over_http(&service), mpsc::channel());
        let reader = thread::spawn(move || {
            while hurried.recv_timeout(ms(100)).is_err() {
                socket.read_exact(&mut [0; 10 << 10]).unwrap();
            }
            std::io::read_to_string(socket).unwrap()
        });
        (hurry, reader)
    };
    let readers = Vec::from_iter((0..STALLED).map(read));
    assert!(client.get_many(["large"; 2], &Default::default()).await.is_err_and(|it| it.is_full()));
    for (hurry, reader) in readers {
        hurry.send(()).unwrap();
        assert!(reader.join().unwrap().ends_with("x\"}}\n"));
    }
}
