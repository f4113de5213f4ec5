//! Three instances on three brokers, under load with limits, while any of them and the store are
//! killed, paused and cut off. `COALESCER_FAULTS` sets the faults for each store.

use std::{collections::BTreeMap, time::Instant};

use coalescer::{Client, config};
use tokio::{sync::Mutex, task::block_in_place};

use crate::{
    common::{
        command,
        kafka::{Kafka, Setup, WAIT, hosts},
        proxy::Proxy,
        resp::Front,
        servers::*,
        workload::*,
        *,
    },
    store,
};

/// Short sessions, so that a fault of a few seconds outlasts them.
const BROKERS: &str = "group.min.session.timeout.ms=1000\nbroker.session.timeout.ms=3000\n\
                       broker.heartbeat.interval.ms=500\nreplica.lag.time.max.ms=4000";
const SESSION: &str = "kafka.properties = { 'session.timeout.ms' = '1500' }";
/// This many faults overlap, and then the writers must get on before the next.
const AT_ONCE: u32 = 4;

/// Each is drawn by the numbers below its own, of 64.
const FAULTS: [(&str, u32); 10] = [
    ("instance killed", 16),
    ("instance paused", 28),
    ("instance cut off from Kafka", 36),
    ("instance cut off from all", 42),
    ("instance cut off from callers", 46),
    ("store cut off", 51),
    ("store killed", 56),
    ("broker paused", 60),
    ("broker cut off", 62),
    ("broker killed", 64),
];

/// An instance, and the relays on all of its ways: from callers, and to each broker.
struct Member {
    front: Front,
    door: Proxy,
    brokers: Vec<Proxy>,
}

impl Member {
    fn silence(&self, from_callers: bool, from_brokers: bool) {
        self.door.silence(from_callers);
        self.brokers.iter().for_each(|it| it.silence(from_brokers));
    }
}

async fn campaign(toml: &str, to_store: &[Proxy], restart_store: &mut (dyn FnMut() + Send)) {
    // Two of them at once would starve each other.
    static TURN: Mutex<()> = Mutex::const_new(());
    let _turn = TURN.lock().await;
    let faults: u32 = std::env::var("COALESCER_FAULTS").map_or(16, |it| it.parse().unwrap());
    let relays = [(); 3].map(|()| Vec::from_iter((0..3).map(|_| free_port())));
    let listeners = relays.iter().map(|ports| ("PLAINTEXT", ports.clone())).collect();
    let mut kafka = block_in_place(|| {
        Kafka::start(Setup { brokers: 3, settings: BROKERS, listeners, ..Setup::default() })
    });
    let mut members = Vec::new();
    for (relays, ports) in relays.iter().zip(&kafka.ports[1..]) {
        let brokers = futures::future::join_all(
            relays.iter().zip(ports).map(|(&from, &to)| Proxy::start(from, to)),
        )
        .await;
        let (door, hosts) = (free_port(), hosts(relays));
        let toml = format!(
            "service.journal = 'kafka://{hosts}/campaign'\nservice.advertise = '127.0.0.1:{door}'\n\
             kafka.shards = 6\n{SESSION}\nwindow = '5ms'\nmax_window = '200ms'\nmax_journal = '16MiB'\n\
             timeout = '2m'\n{toml}\n{SETTINGS}"
        );
        let front = block_in_place(|| Front::start(&toml));
        members.push(Member { door: Proxy::start(door, front.service.port).await, front, brokers });
    }
    let mut settings = config::Client::default();
    settings.servers = members.iter().map(|it| format!("127.0.0.1:{}", it.door.port)).collect();
    settings.retry_for = 8 * WAIT;
    let workload = Workload::start(Client::new(&settings).unwrap(), Some(members[0].front.port));
    let cut_one_in = |members: &[Member], replies| {
        members
            .iter()
            .flat_map(|it| it.brokers.iter().chain([&it.door]))
            .chain(to_store)
            .for_each(|it| it.cut_one_in(replies))
    };
    cut_one_in(&members, 400);

    let (mut made, started) = (BTreeMap::<_, u32>::new(), Instant::now());
    for round in 0..faults / AT_ONCE {
        let (rounds, waited) = (workload.rounds(), Instant::now());
        while workload.rounds() < rounds + 12 {
            let logs =
                || Vec::from_iter(members.iter().map(|it| it.front.service.log())).join("\n");
            assert!(waited.elapsed() < 6 * WAIT, "no progress after {made:?}\n{}", logs());
            tokio::time::sleep(ms(20)).await;
        }
        if round % 10 == 9 {
            println!("{} faults in {:.0?}", round * AT_ONCE, started.elapsed());
        }
        // Kafka itself loses entries if two of three brokers fail, so a round has one at most.
        let broker = round as usize % 3;
        for fault in round * AT_ONCE..(round + 1) * AT_ONCE {
            tokio::time::sleep(ms(fastrand::u64(..200))).await;
            let member = &mut members[fastrand::usize(..3)];
            if member.front.service.process.is_none() {
                // A start waits for Kafka, and this waits for the start.
                member.silence(false, false);
                block_in_place(|| member.front.service.restart());
            }
            // The first rounds go through nearly every kind.
            let draw = if fault < 16 { fault * 4 + fault / 4 } else { fastrand::u32(..64) };
            let name = FAULTS.iter().find(|(_, below)| draw < *below).unwrap().0;
            match name {
                "instance killed" => member.front.service.kill(),
                "instance paused" => member.front.service.signal("STOP"),
                "instance cut off from Kafka" => member.silence(false, true),
                "instance cut off from all" => member.silence(true, true),
                "instance cut off from callers" => member.silence(true, false),
                "store cut off" => to_store.iter().for_each(|it| it.silence(true)),
                "store killed" => block_in_place(&mut *restart_store),
                "broker paused" => {
                    command::signal(&kafka.brokers[broker].as_ref().unwrap().0, "STOP")
                }
                "broker cut off" => members.iter().for_each(|it| it.brokers[broker].silence(true)),
                _ => kafka.restart(broker),
            }
            *made.entry(name).or_default() += 1;
        }
        tokio::time::sleep(ms(fastrand::u64(..3500))).await;
        command::signal(&kafka.brokers[broker].as_ref().unwrap().0, "CONT");
        to_store.iter().for_each(|it| it.silence(false));
        members.iter().for_each(|it| it.silence(false, false));
        members
            .iter()
            .filter(|it| it.front.service.process.is_some())
            .for_each(|it| it.front.service.signal("CONT"));
        let dead = members.iter_mut().filter(|it| it.front.service.process.is_none());
        block_in_place(|| dead.for_each(|it| it.front.service.restart()));
    }
    cut_one_in(&members, 0);
    let rounds = workload.rounds();
    while workload.rounds() < rounds + 100 {
        tokio::time::sleep(ms(20)).await;
    }
    let updates = workload.check().await;
    let count =
        |text| members.iter().map(|it| it.front.service.log().matches(text).count()).sum::<usize>();
    let (takeovers, deposed) = (count("shard is taken over"), count("has taken the shard over"));
    println!(
        "{made:?} in {:?}: {takeovers} takeovers, {deposed} fenced, {updates} updates, all exact",
        started.elapsed()
    );
    assert!(takeovers > 6);
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Kafka and PostgreSQL"]
async fn postgres() {
    let mut postgres = Postgres::start(&[]);
    let proxy = Proxy::start(0, postgres.port).await;
    let toml = format!("sink = 'postgres://app@127.0.0.1:{}/postgres'", proxy.port);
    campaign(&toml, &[proxy], &mut || postgres.restart()).await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Kafka and Redis"]
async fn redis() {
    let mut redis = Redis::start(&[]);
    let proxy = Proxy::start(0, redis.port).await;
    campaign(&format!("sink = 'redis://127.0.0.1:{}'", proxy.port), &[proxy], &mut || {
        redis.restart()
    })
    .await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Kafka and Redis"]
async fn redis_cluster() {
    let mut cluster = RedisCluster::start();
    let toml = format!("sink = '{}'", cluster.url());
    campaign(&toml, &[], &mut || cluster.0[fastrand::usize(..3)].restart()).await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn sqlite() {
    let (_store, toml) = store();
    campaign(&toml, &[], &mut || ()).await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Kafka, and Aerospike with alternate ports and a command that restarts a node"]
async fn aerospike() {
    let (toml, proxies) = proxy::before_aerospike().await;
    campaign(&toml, &proxies, &mut restart_aerospike).await;
}
