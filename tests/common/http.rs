//! A client of HTTP/1.1 that sends exactly what it is given.

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

pub const JSON: &str = "content-type: application/json\r\n";
pub const LINES: &str = "content-type: application/x-ndjson\r\n";

pub struct Http(BufReader<TcpStream>);

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    /// In lower case.
    pub head: String,
    pub body: String,
}

impl Reply {
    pub fn json(&self) -> serde_json::Value {
        super::json(&self.body)
    }
}

/// `call` is a method and a path, and `headers` are whole lines.
pub fn request(call: &str, headers: &str, body: &str) -> String {
    let host = if headers.contains("host:") { "" } else { "host: 127.0.0.1\r\n" };
    format!("{call} HTTP/1.1\r\n{host}{headers}content-length: {}\r\n\r\n{body}", body.len())
}

impl Http {
    pub async fn connect(port: u16) -> Self {
        let socket = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        socket.set_nodelay(true).unwrap();
        Self(BufReader::new(socket))
    }

    pub async fn send(&mut self, request: &str) -> Reply {
        // A refusal can come before all is sent.
        let _ = self.0.write_all(request.as_bytes()).await;
        let mut head = String::new();
        while self.0.read_line(&mut head).await.unwrap() > 2 {}
        head.make_ascii_lowercase();
        let len = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; len.unwrap().parse().unwrap()];
        self.0.read_exact(&mut body).await.unwrap();
        Reply { status: head[9..12].parse().unwrap(), head, body: String::from_utf8(body).unwrap() }
    }
}

pub async fn call(port: u16, call: &str, headers: &str, body: &str) -> Reply {
    Http::connect(port).await.send(&request(call, headers, body)).await
}
