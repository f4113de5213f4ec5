//! Real Kafka brokers on loopback, and instances of a cluster on them.

use std::{
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use coalescer::{Client, config};
use rdkafka::{
    ClientConfig,
    admin::{AdminClient, AdminOptions, NewTopic, TopicReplication},
    client::DefaultClientContext,
    producer::{BaseProducer, BaseRecord, Producer},
};
use tempfile::TempDir;

use super::{
    command::Guard,
    resp::Front,
    servers::{await_that, free_port, scratch},
};

pub const WAIT: Duration = Duration::from_secs(30);

/// A Java program of Kafka's. `.ci/install` fetches them.
pub fn java(options: &str, class: &str) -> Command {
    let own = concat!(env!("CARGO_MANIFEST_DIR"), "/target/tools/kafka");
    let jars = std::env::var("COALESCER_TEST_KAFKA").unwrap_or(own.into());
    assert!(Path::new(&jars).is_dir(), "Kafka is needed: see docs/testing.md");
    let mut command = Command::new("java");
    command.args(options.split(' ')).args(["-cp", &format!("{jars}/*"), class]);
    command
}

pub struct Setup<'a> {
    pub brokers: usize,
    /// Lines of `server.properties`.
    pub settings: &'a str,
    /// Further listeners, each with its security protocol and, if it has one, a relay's port for
    /// each broker.
    pub listeners: Vec<(&'a str, Vec<u16>)>,
    pub java: &'a str,
}

impl Default for Setup<'_> {
    fn default() -> Self {
        let java = "-Xmx300m -XX:TieredStopAtLevel=1 -XX:+UseSerialGC";
        Self { brokers: 1, settings: "", listeners: Vec::new(), java }
    }
}

pub struct Kafka {
    pub brokers: Vec<Option<Guard>>,
    /// By listener and broker. The first listener is plain.
    pub ports: Vec<Vec<u16>>,
    java: String,
    directory: TempDir,
}

impl Kafka {
    pub fn start(Setup { brokers, settings, listeners, java: options }: Setup) -> Self {
        let ports = || Vec::from_iter((0..brokers).map(|_| free_port()));
        let listeners = [vec![("PLAINTEXT", Vec::new())], listeners].concat();
        let (directory, controllers) = (scratch(), ports());
        let ports = Vec::from_iter(listeners.iter().map(|_| ports()));
        let voters =
            controllers.iter().enumerate().map(|(n, port)| format!("{n}@127.0.0.1:{port}"));
        let (voters, replicas) = (Vec::from_iter(voters).join(","), brokers.min(3));
        let format = |broker: usize| {
            let each = |line: &dyn Fn(usize) -> String| {
                Vec::from_iter((0..listeners.len()).map(line)).join(",")
            };
            let own = each(&|n| format!("L{n}://127.0.0.1:{}", ports[n][broker]));
            let advertised = each(&|n| {
                format!(
                    "L{n}://127.0.0.1:{}",
                    listeners[n].1.get(broker).unwrap_or(&ports[n][broker])
                )
            });
            let protocols = each(&|n| format!("L{n}:{}", listeners[n].0));
            let (path, controller) =
                (directory.path().join(broker.to_string()), controllers[broker]);
            let text = format!(
                "process.roles=broker,controller\nnode.id={broker}\nlog.dirs={}\n\
                 controller.quorum.voters={voters}\ncontroller.listener.names=C\n\
                 listeners={own},C://127.0.0.1:{controller}\nadvertised.listeners={advertised}\n\
                 listener.security.protocol.map={protocols},C:PLAINTEXT\n\
                 inter.broker.listener.name=L0\ngroup.initial.rebalance.delay.ms=0\n\
                 offsets.topic.num.partitions=1\noffsets.topic.replication.factor={replicas}\n\
                 transaction.state.log.num.partitions=1\ntransaction.state.log.min.isr=1\n\
                 transaction.state.log.replication.factor={replicas}\n\
                 log.cleaner.dedupe.buffer.size=4000000\nlog.index.size.max.bytes=1000000\n{settings}",
                path.display()
            );
            std::fs::write(path.with_extension("properties"), text).unwrap();
            let mut tool = java(Setup::default().java, "kafka.tools.StorageTool");
            tool.args(["format", "-t", "AAAAAAAAAAAAAAAAAAAAcA", "-c"])
                .arg(path.with_extension("properties"));
            tool.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
        };
        for tool in Vec::from_iter((0..brokers).map(format)) {
            let output = tool.wait_with_output().unwrap();
            assert!(output.status.success(), "{output:?}");
        }
        let mut kafka = Self { brokers: Vec::new(), ports, java: options.into(), directory };
        kafka.brokers.resize_with(brokers, || None);
        (0..brokers).for_each(|broker| kafka.restart(broker));
        let admin = kafka.admin();
        await_that("the brokers are up", || {
            let metadata = admin.inner().fetch_metadata(None, Duration::from_secs(1));
            metadata.is_ok_and(|it| it.brokers().len() == brokers)
        });
        kafka
    }

    /// Kills it if it runs, and starts it on the same data.
    pub fn restart(&mut self, broker: usize) {
        self.brokers[broker] = None;
        let mut command = java(&self.java, "kafka.Kafka");
        command.arg(self.directory.path().join(format!("{broker}.properties")));
        let process = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        self.brokers[broker] = Some(Guard(process));
    }

    pub fn hosts(&self) -> String {
        hosts(&self.ports[0])
    }

    pub fn url(&self, topic: &str) -> String {
        format!("kafka://{}/{topic}", self.hosts())
    }

    pub fn config(&self) -> ClientConfig {
        ClientConfig::from_iter([("bootstrap.servers".into(), self.hosts())])
    }

    pub fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.config().create().unwrap()
    }

    pub fn create(&self, topic: &str, partitions: i32, settings: &[(&str, &str)]) {
        let new =
            NewTopic::new(topic, partitions, TopicReplication::Fixed(self.brokers.len() as i32));
        let (new, admin) =
            (settings.iter().fold(new, |new, (key, value)| new.set(key, value)), self.admin());
        // A topic of this name may still be going.
        await_that("the topic is made", || {
            let made =
                futures::executor::block_on(admin.create_topics([&new], &AdminOptions::new()));
            made.unwrap()[0].is_ok()
        });
        await_that("the topic has leaders", || {
            (0..partitions).all(|it| admin.inner().fetch_watermarks(topic, it, WAIT / 30).is_ok())
        });
    }

    /// The oldest offset, and the one after the newest.
    pub fn span(&self, topic: &str, partition: i32) -> (i64, i64) {
        self.admin().inner().fetch_watermarks(topic, partition, WAIT).unwrap()
    }

    /// Each event with its partition.
    pub fn produce(&self, topic: &str, events: impl IntoIterator<Item = (i32, String)>) {
        let mut config = self.config();
        config.set("enable.idempotence", "true").set("queue.buffering.max.messages", "0");
        let producer: BaseProducer = config.create().unwrap();
        for (partition, event) in events {
            producer
                .send(BaseRecord::<(), _>::to(topic).partition(partition).payload(&event))
                .unwrap();
        }
        producer.flush(4 * WAIT).unwrap();
    }
}

pub fn hosts(ports: &[u16]) -> String {
    Vec::from_iter(ports.iter().map(|port| format!("127.0.0.1:{port}"))).join(",")
}

/// Instances that share a journal and a store.
pub struct Cluster(pub Vec<Front>);

impl Cluster {
    /// `toml` has the sink, and gives `[service]`'s keys as `service.KEY`.
    pub fn start(journal: &str, count: usize, toml: &str) -> Self {
        let toml = format!("service.journal = '{journal}'\n{toml}");
        let cluster = Self((0..count).map(|_| Front::start(&toml)).collect());
        cluster.await_balance();
        cluster
    }

    /// Every instance that runs has a shard, and every shard is served.
    pub fn await_balance(&self) {
        await_that("the shards are shared out", || {
            let live = self.0.iter().filter(|it| it.service.process.is_some());
            let served =
                Vec::from_iter(live.map(|it| [it.metric("served_shards"), it.metric("shards")]));
            let even = (served[0][1] / served.len() as f64).floor();
            served.iter().map(|it| it[0]).sum::<f64>() == served[0][1].max(1.0)
                && served.iter().all(|it| it[0] >= even)
        });
    }

    /// It knows all instances, and outlasts any test's outage.
    pub fn client(&self) -> Client {
        let mut settings = config::Client::default();
        settings.servers = self.0.iter().map(|it| it.service.address()).collect();
        settings.retry_for = 8 * WAIT;
        Client::new(&settings).unwrap()
    }
}
