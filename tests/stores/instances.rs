//! Three instances of the real service on one Redis Cluster, killed in turn.

use coalescer::{Ack, Client, Read, Update};
use futures::{StreamExt, stream};
use tokio::task::JoinHandle;

use crate::common::{servers::RedisCluster, service::Service, *};

fn three(cluster: &RedisCluster) -> [Service; 3] {
    [(); 3].map(|()| Service::start(&format!("sink = '{}'\nwindow = '10ms'", cluster.url())))
}

async fn kill_in_turn<T>(services: &mut [Service], work: JoinHandle<T>) -> T {
    let mut kills = 0;
    while !work.is_finished() {
        tokio::time::sleep(ms(200)).await;
        tokio::task::block_in_place(|| services[kills % 3].restart());
        kills += 1;
    }
    println!("{kills} kills");
    assert!(kills >= 3);
    work.await.unwrap()
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Redis"]
async fn routed_updates_reach_exact_totals() {
    let cluster = RedisCluster::start();
    let mut services = three(&cluster);
    let client = Client::to(services.iter().map(Service::address)).unwrap();
    let writer = client.clone();
    let load = tokio::spawn(async move {
        for round in 0..300 {
            let results =
                writer.write_batch((0..100).map(|n| incr(n, 1).append("order", [round]))).await;
            results.into_iter().for_each(|result| drop(result.unwrap()));
            tokio::time::sleep(ms(5)).await;
        }
    });
    kill_in_turn(&mut services, load).await;
    client.flush().await.unwrap();
    let order = coalescer::Value::List((0..300).map(Into::into).collect());
    // Through one instance, which has nothing pending, so this is what the store holds.
    for record in services[0]
        .client()
        .get_many(0..100, &Read::default())
        .await
        .unwrap()
        .into_iter()
        .map(Option::unwrap)
    {
        assert_eq!((record.int("n"), record.get("order")), (Some(300), Some(&order)));
    }
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Redis"]
async fn a_hundred_thousand_buyers_get_exactly_a_thousand_items() {
    let cluster = RedisCluster::start();
    let mut services = three(&cluster);
    let clients = services.each_ref().map(Service::client);
    let restock = clients[0].with_ack(Ack::Stored);
    let sale = tokio::spawn(async move {
        // The stock comes in ten lots, so that kills meet grants throughout the sale.
        let buy = |buyer: usize| {
            let (client, restock) = (clients[buyer % 3].clone(), restock.clone());
            async move {
                if buyer.is_multiple_of(10_000) {
                    restock.write(incr("item", 100)).await.unwrap();
                }
                client
                    .write(Update::new("item").take("n", 1).id(buyer.to_string()))
                    .await
                    .unwrap()
                    .granted()
                    .unwrap()
            }
        };
        stream::iter(0..100_000)
            .map(buy)
            .buffer_unordered(512)
            .fold(0, |sum, is_granted| async move { sum + u32::from(is_granted) })
            .await
    });
    assert_eq!(kill_in_turn(&mut services, sale).await, 1000);
    assert_eq!(services[1].client().get("item").await.unwrap().unwrap().int("n"), Some(0));
}
