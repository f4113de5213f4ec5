//! A relay on loopback that can cut connections in the middle of a reply.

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

    pub fn cuts(&self) -> u32 {
        self.cuts.made.load(Relaxed)
    }
}

async fn relay(mut client: TcpStream, to: u16, cuts: Arc<Cuts>) -> std::io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", to)).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((mut requests, mut back), (mut replies, mut forth)) = (client.split(), server.split());
    let reply = async {
        let mut bytes = vec![0; 1 << 16];
        while let len @ 1.. = replies.read(&mut bytes).await? {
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
    tokio::select! { sent = tokio::io::copy(&mut requests, &mut forth) => sent.map(drop), replied = reply => replied }
}
