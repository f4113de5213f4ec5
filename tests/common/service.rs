//! The real `coalescer serve`, on free loopback ports.

use std::{
    io::{Read, Write},
    net::TcpStream,
    process::{Command, ExitStatus, Stdio},
};

use coalescer::Client;
use tempfile::TempDir;

use super::{
    command::{self, Guard, Output},
    servers::{await_that, free_port, scratch},
};

pub struct Service {
    pub process: Option<Guard>,
    pub port: u16,
    pub http: u16,
    pub data: TempDir,
    command: Command,
}

/// The status and the body, or `None` if nothing answers. `headers` are whole lines.
pub fn fetch(port: u16, path: &str, headers: &str) -> Option<(u16, String)> {
    let (mut socket, mut reply) = (TcpStream::connect(("127.0.0.1", port)).ok()?, String::new());
    write!(socket, "GET {path} HTTP/1.0\r\n{headers}\r\n").ok()?;
    socket.read_to_string(&mut reply).ok()?;
    Some((reply.split(' ').nth(1)?.parse().ok()?, reply.split_once("\r\n\r\n")?.1.into()))
}

impl Service {
    /// With the settings in `toml`.
    pub fn start(toml: &str) -> Self {
        let (port, http, data) = (free_port(), free_port(), scratch());
        let [config, log] = ["config.toml", "log"].map(|name| data.path().join(name));
        std::fs::write(&config, toml).unwrap();
        let mut command =
            command::command(data.path(), &["serve", "--listen", &format!("127.0.0.1:{port}")]);
        command.args(["--http", &format!("127.0.0.1:{http}"), "--config"]).arg(config);
        command.stdout(Stdio::null()).stderr(std::fs::File::create(log).unwrap());
        let mut service = Self { process: None, port, http, data, command };
        service.restart();
        service
    }

    /// For the next start.
    pub fn configure(&self, toml: &str) {
        std::fs::write(self.data.path().join("config.toml"), toml).unwrap();
    }

    pub fn signal(&self, name: &str) {
        command::signal(&self.process.as_ref().unwrap().0, name);
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Kills it if it runs, and starts it on the same data.
    pub fn restart(&mut self) {
        self.kill();
        let starts = self.log().matches("serving").count();
        let mut process = Guard(self.command.spawn().unwrap());
        await_that("it serves", || {
            assert_eq!(process.0.try_wait().unwrap(), None, "{}", self.log());
            self.log().matches("serving").count() > starts
        });
        self.process = Some(process);
    }

    pub fn terminate(&self) {
        self.signal("TERM");
    }

    pub fn wait(&mut self) -> ExitStatus {
        self.process.take().unwrap().0.wait().unwrap()
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.data.path().join("log")).unwrap()
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn client(&self) -> Client {
        Client::to([self.address()]).unwrap()
    }

    /// Writes a line of JSON by gRPC, from outside any runtime.
    pub fn client_write(&self, line: &str) -> coalescer::Result<()> {
        let write =
            async { self.client().write(coalescer::Update::from_json(line)?).await.map(drop) };
        tokio::runtime::Runtime::new().unwrap().block_on(write)
    }

    pub fn fetch(&self, path: &str) -> (u16, String) {
        fetch(self.http, path, "").unwrap()
    }

    /// A command with `--server`.
    pub fn run(&self, args: &[&str], input: &str) -> Output {
        command::finish(command::binary(args).args(["--server", &self.address()]), input)
    }
}
