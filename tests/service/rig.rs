//! A service in this process, so that faults can be injected into its store.

use coalescer::{Client, Coalescer, Config, Server};
use tonic::transport::Channel;

use crate::{
    common::{faulty::Rig, ms},
    pb::{self, coalescer_client::CoalescerClient},
};

pub struct Served {
    pub rig: Rig,
    pub coalescer: Coalescer,
    pub client: Client,
    pub port: u16,
    pub http: u16,
}

impl Served {
    pub async fn start(change: impl FnOnce(&mut Config)) -> Self {
        let (rig, any) = (Rig::new(), "127.0.0.1:0".parse().unwrap());
        let builder = rig
            .builder(ms(5))
            .with(|config| (config.service.listen, config.service.http) = (any, any));
        let server = Server::open(builder.with(change)).await.unwrap();
        let (port, http, coalescer) = (
            server.grpc_address().port(),
            server.http_address().port(),
            server.coalescer().clone(),
        );
        tokio::spawn(server.run(std::future::pending()));
        Self {
            rig,
            coalescer,
            client: Client::to([format!("127.0.0.1:{port}")]).unwrap(),
            port,
            http,
        }
    }

    pub async fn fetch(&self, path: &str, headers: &str) -> (u16, String) {
        let (port, path, headers) = (self.http, path.to_owned(), headers.to_owned());
        tokio::task::spawn_blocking(move || {
            crate::common::service::fetch(port, &path, &headers).unwrap()
        })
        .await
        .unwrap()
    }
}

pub async fn channel(port: u16) -> Channel {
    Channel::from_shared(format!("http://127.0.0.1:{port}")).unwrap().connect().await.unwrap()
}

pub async fn stub(port: u16) -> CoalescerClient<Channel> {
    CoalescerClient::new(channel(port).await)
}

pub fn op(key: &str, field: &str, kind: pb::op::Kind) -> pb::Update {
    let ops = vec![pb::Op { field: field.into(), path: Vec::new(), kind: Some(kind) }];
    pb::Update {
        key: Some(pb::Key { kind: Some(pb::key::Kind::Text(key.into())) }),
        ops,
        ..Default::default()
    }
}

pub fn one(key: &str, sequence: u64) -> pb::Update {
    pb::Update {
        sequence,
        ..op(key, "n", pb::op::Kind::Incr(pb::Value { kind: Some(pb::value::Kind::Int(1)) }))
    }
}

pub fn request(updates: impl IntoIterator<Item = pb::Update>) -> pb::WriteRequest {
    pb::WriteRequest { updates: updates.into_iter().collect(), ..Default::default() }
}
