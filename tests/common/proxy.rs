//! A relay on loopback that can cut connections in the middle of a reply, or go silent.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

#[derive(Default)]
struct Cuts {
    one_in: AtomicU32,
    made: AtomicU32,
    is_silent: tokio::sync::watch::Sender<bool>,
}

pub struct Proxy {
    pub port: u16,
    cuts: Arc<Cuts>,
}

impl Proxy {
    /// From `port`, or any if that is 0, to the port `to`.
    pub async fn start(port: u16, to: u16) -> Self {
        let (listener, cuts) =
            (TcpListener::bind(("127.0.0.1", port)).await.unwrap(), Arc::<Cuts>::default());
        let proxy = Self { port: listener.local_addr().unwrap().port(), cuts: cuts.clone() };
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, to, cuts.clone()));
            }
        });
        proxy
    }

    /// 0 stops the cutting.
    pub fn cut_one_in(&self, replies: u32) {
        self.cuts.one_in.store(replies, Relaxed);
    }

    /// Holds all bytes back, as a network that drops packets does. They arrive late afterwards.
    pub fn silence(&self, is_silent: bool) {
        self.cuts.is_silent.send_replace(is_silent);
    }

    pub fn cuts(&self) -> u32 {
        self.cuts.made.load(Relaxed)
    }
}

/// A relay before each node, and the settings that go through them.
#[cfg(all(unix, feature = "postgres", feature = "redis"))]
pub async fn before_aerospike() -> (String, Vec<Proxy>) {
    use super::servers::{aerospike_url, variable};
    let mut proxies = Vec::new();
    for pair in variable("COALESCER_TEST_AEROSPIKE_PORTS").split(',') {
        let (alternate, own) = pair.split_once('=').unwrap();
        proxies.push(Proxy::start(alternate.parse().unwrap(), own.parse().unwrap()).await);
    }
    let hosts = Vec::from_iter(proxies.iter().map(|it| format!("127.0.0.1:{}", it.port))).join(",");
    let url = format!("aerospike://{hosts}/{}", aerospike_url().rsplit('/').next().unwrap());
    (format!("sink = '{url}'\naerospike.use_alternate_addresses = true"), proxies)
}

async fn relay(mut client: TcpStream, to: u16, cuts: Arc<Cuts>) -> std::io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", to)).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((mut requests, mut back), (mut replies, mut forth)) = (client.split(), server.split());
    let heard = async || drop(cuts.is_silent.subscribe().wait_for(|&is_silent| !is_silent).await);
    let request = async {
        let mut bytes = vec![0; 1 << 16];
        while let len @ 1.. = requests.read(&mut bytes).await? {
            heard().await;
            forth.write_all(&bytes[..len]).await?;
        }
        Ok(())
    };
    let reply = async {
        let mut bytes = vec![0; 1 << 16];
        while let len @ 1.. = replies.read(&mut bytes).await? {
            heard().await;
            if let one_in @ 1.. = cuts.one_in.load(Relaxed)
                && fastrand::u32(..one_in) == 0
            {
                cuts.made.fetch_add(1, Relaxed);
                return back.write_all(&bytes[..fastrand::usize(..len)]).await;
            }
            back.write_all(&bytes[..len]).await?;
        }
        Ok(())
    };
    tokio::select! { sent = request => sent, replied = reply => replied }
}
