//! The service with the Redis protocol on, and a plain client that shows replies as text.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::Duration,
};

use redis::{Parser, Value};

use super::{servers::free_port, service::Service};

pub struct Front {
    pub service: Service,
    pub port: u16,
}

impl Front {
    /// `toml` must give `[service]`'s keys as `service.KEY`.
    pub fn start(toml: &str) -> Self {
        let port = free_port();
        Self {
            service: Service::start(&format!("service.resp = '127.0.0.1:{port}'\n{toml}")),
            port,
        }
    }

    pub fn talk(&self) -> Talk {
        Talk::to(self.port).unwrap()
    }

    /// A series of `/metrics`, without `coalescer_`.
    pub fn metric(&self, name: &str) -> f64 {
        let (text, start) = (self.service.fetch("/metrics").1, format!("coalescer_{name} "));
        text.lines().find_map(|line| line.strip_prefix(&start)).unwrap().parse().unwrap()
    }

    /// How many commands went this way.
    pub fn went(&self, way: &str) -> u64 {
        self.metric(&format!("resp_commands_total{{way=\"{way}\"}}")) as u64
    }
}

pub struct Talk {
    pub socket: TcpStream,
    parser: Parser,
}

/// A read that has a timeout is not restarted after a signal, which would pass for a closed connection.
struct Steady<'a>(&'a TcpStream);

impl Read for Steady<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        loop {
            match self.0.read(buffer) {
                Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
                read => return read,
            }
        }
    }
}

pub fn show(reply: &Value) -> String {
    let all = |items: Vec<&Value>| Vec::from_iter(items.into_iter().map(show)).join(" ");
    match reply {
        Value::Nil => "nil".into(),
        Value::Okay => "OK".into(),
        Value::Int(number) => number.to_string(),
        Value::Double(number) => format!(",{number}"),
        Value::SimpleString(text) | Value::VerbatimString { text, .. } => text.clone(),
        Value::BulkString(bytes) => format!("'{}'", bytes.escape_ascii()),
        Value::Array(items) => format!("[{}]", all(items.iter().collect())),
        Value::Set(items) => format!("~[{}]", all(items.iter().collect())),
        Value::Map(pairs) => {
            format!("%[{}]", all(pairs.iter().flat_map(|(a, b)| [a, b]).collect()))
        }
        Value::Push { kind, data } => format!(">[{kind} {}]", all(data.iter().collect())),
        Value::ServerError(error) => {
            format!("-{} {}", error.code(), error.details().unwrap_or_default())
        }
        other => panic!("{other:?}"),
    }
}

impl Talk {
    pub fn to(port: u16) -> Option<Self> {
        let socket = TcpStream::connect(("127.0.0.1", port)).ok()?;
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        Some(Self { socket, parser: Parser::new() })
    }

    /// Sends commands that are parted by `; `, in one piece. Their words are parted by spaces.
    pub fn send(&mut self, commands: &str) {
        let pack = |line: &str| {
            redis::Cmd::new().arg(Vec::from_iter(line.split(' '))).get_packed_command()
        };
        let _ = self.socket.write_all(&Vec::from_iter(commands.split("; ").flat_map(pack)));
    }

    /// `None` once the connection is closed.
    pub fn value(&mut self) -> Option<Value> {
        let reply = self.parser.parse_value(Steady(&self.socket));
        assert!(!reply.as_ref().is_err_and(|error| error.is_timeout()), "no reply came");
        reply.ok()
    }

    pub fn reply(&mut self) -> String {
        self.value().as_ref().map_or("closed".into(), show)
    }

    /// The replies, parted as the commands are.
    pub fn run(&mut self, commands: &str) -> String {
        self.send(commands);
        Vec::from_iter(commands.split("; ").map(|_| self.reply())).join("; ")
    }

    /// Sends bytes as they are, and gives all that comes until the connection is closed.
    pub fn last_words(mut self, bytes: &[u8]) -> String {
        let mut said = String::new();
        self.socket.write_all(bytes).unwrap();
        self.socket.read_to_string(&mut said).unwrap();
        said
    }
}
