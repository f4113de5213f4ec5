//! Three instances on one store are killed in turn, while callers resend to any of them.

use std::{
    sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst},
    time::Duration,
};

use coalescer::{Client, Read, Receipt, RecordId, Update};
use futures::future::join_all;

use super::scenarios::are_granted;
use crate::common::{servers::*, service::Service, *};

const KEYS: usize = 20;
/// For the key and for the team, in what is held at one time.
const MOST_CALLS: [i64; 2] = [2, 12];

async fn anywhere(
    clients: &[Client],
    rng: &mut fastrand::Rng,
    updates: [Update; 2],
) -> Vec<Receipt> {
    loop {
        let write = clients[rng.usize(..clients.len())].write_atomic(updates.clone());
        match tokio::time::timeout(ms(1000), write).await {
            Ok(Ok(receipts)) => return receipts,
            Ok(Err(error)) => assert!(
                error.may_resend() || error.kind() == coalescer::ErrorKind::InDoubt,
                "{error}"
            ),
            Err(_) => {}
        }
    }
}

async fn campaign(url: &str) {
    let mut services = [(); 3].map(|()| Service::start(&format!("sink = '{url}'")));
    let clients = services.each_ref().map(Service::client);
    // The last is the team's.
    let (settled, serving) =
        ([(); KEYS + 1].map(|()| AtomicI64::new(0)), [(); KEYS + 1].map(|()| AtomicI64::new(0)));
    let (is_over, denied) = (AtomicBool::new(false), AtomicI64::new(0));
    let call = async |caller: u64| {
        let rng = &mut fastrand::Rng::with_seed(caller);
        for request in (0..).take_while(|_| !is_over.load(SeqCst)) {
            let (id, places, cost) =
                (format!("{caller}-{request}"), [rng.usize(..KEYS), KEYS], rng.i64(1..20));
            let is_abandoned = rng.u8(..40) == 0;
            let ttl = Duration::from_secs(if is_abandoned { 1 } else { 100 });
            let hold = |side: usize| {
                let update = Update::new(places[side] as i64).incr("spend", 10).incr("calls", 1);
                update.at_most("calls", MOST_CALLS[side]).hold(&id, ttl)
            };
            if !are_granted(&anywhere(&clients, rng, [0, 1].map(hold)).await) {
                denied.fetch_add(1, SeqCst);
                // A copy of it in a killed instance's journal may yet be granted.
                anywhere(&clients, rng, places.map(|it| Update::new(it as i64).settle(&id))).await;
                continue;
            } else if is_abandoned {
                continue;
            }
            for (place, most) in places.into_iter().zip(MOST_CALLS) {
                assert!(serving[place].fetch_add(1, SeqCst) < most, "a hold has passed its limit");
            }
            tokio::time::sleep(ms(rng.u64(..50))).await;
            places.iter().for_each(|&it| {
                _ = (serving[it].fetch_sub(1, SeqCst), settled[it].fetch_add(cost, SeqCst))
            });
            for _ in 0..rng.u8(1..3) {
                anywhere(
                    &clients,
                    rng,
                    places.map(|it| Update::new(it as i64).incr("spend", cost).settle(&id)),
                )
                .await;
            }
        }
    };
    let kill = async {
        for round in 0..9 {
            let before = settled[KEYS].load(SeqCst);
            until("requests are served", async || settled[KEYS].load(SeqCst) > before + 150).await;
            services = tokio::task::spawn_blocking(move || {
                services[round % 3].restart();
                services
            })
            .await
            .unwrap();
        }
        is_over.store(true, SeqCst);
        services
    };
    let (_, _services) = tokio::join!(join_all((0..24).map(call)), kill);
    let expected = Vec::from_iter(settled.iter().map(|it| (it.load(SeqCst), 0)));
    until("each spend is the sum of its settles", async || {
        let records = (0..=KEYS as i64).map(RecordId::from);
        let records = clients[0].get_many(records, &Read::default()).await.unwrap();
        let field = |it: &Option<coalescer::Record>, name| {
            it.as_ref().and_then(|it| it.int(name)).unwrap_or(0)
        };
        Vec::from_iter(records.iter().map(|it| (field(it, "spend"), field(it, "calls"))))
            == expected
    })
    .await;
    assert!(denied.load(SeqCst) > 0);
}

#[test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn on_postgres() {
    campaign(&Postgres::start(&[]).url()).await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Redis"]
async fn on_redis() {
    campaign(&Redis::start(&[]).url()).await;
}
