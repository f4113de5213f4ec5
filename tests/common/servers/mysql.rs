//! A real MariaDB, or the MySQL that `COALESCER_TEST_MYSQLD` names, with the database `shop`.

use std::{
    net::TcpStream,
    process::{Command, Stdio},
};

use mysql_async::{Conn, Row, prelude::Queryable};
use tempfile::TempDir;

use super::{Guard, await_that, free_port, is_root};

pub struct Mysql {
    process: Option<Guard>,
    pub port: u16,
    /// `None` for MariaDB.
    program: Option<String>,
    pub settings: Vec<String>,
    /// The zone of its machine's clock.
    pub zone: &'static str,
    pub directory: TempDir,
}

impl Mysql {
    pub fn start(settings: &[&str]) -> Self {
        Self::start_program(std::env::var("COALESCER_TEST_MYSQLD").ok(), settings)
    }

    pub fn start_program(program: Option<String>, settings: &[&str]) -> Self {
        // Not beside the build, where the path of its socket could be too long.
        let directory = tempfile::tempdir_in("/var/tmp").unwrap();
        std::fs::write(directory.path().join("init"), "CREATE DATABASE IF NOT EXISTS shop;\n")
            .unwrap();
        let settings = settings.iter().map(|setting| format!("--{setting}")).collect();
        let mut mysql =
            Self { process: None, port: free_port(), program, settings, zone: "UTC", directory };
        let (installer, flag) = match &mysql.program {
            Some(program) => (&**program, "--initialize-insecure"),
            None => ("mariadb-install-db", "--auth-root-authentication-method=normal"),
        };
        let mut install = mysql.command(installer);
        install.arg(flag).args(mysql.is_mariadb().then_some("--skip-test-db"));
        assert!(install.status().expect("MariaDB or MySQL is needed").success());
        mysql.restart();
        mysql
    }

    pub fn is_mariadb(&self) -> bool {
        self.program.is_none()
    }

    fn command(&self, program: &str) -> Command {
        let (mut command, directory) = (Command::new(program), self.directory.path().display());
        // Debian keeps the server off a user's path.
        command.env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap()));
        command.args(["--no-defaults", &format!("--datadir={directory}/data")]);
        command.arg(format!("--tmpdir={directory}")).args(is_root().then_some("--user=root"));
        command.stdout(Stdio::null()).stderr(Stdio::null());
        command
    }

    /// Kills it if it runs, and starts it on the same data.
    pub fn restart(&mut self) {
        self.process = None;
        let directory = self.directory.path().display();
        let mut command = self.command(self.program.as_deref().unwrap_or("mariadbd"));
        command.args([
            "--bind-address=127.0.0.1",
            "--loose-mysqlx=off",
            "--performance-schema=off",
        ]);
        command.args([format!("--port={}", self.port), format!("--socket={directory}/socket")]);
        command
            .arg(format!("--init-file={directory}/init"))
            .args(&self.settings)
            .env("TZ", self.zone);
        self.process = Some(Guard(command.spawn().unwrap()));
        // It greets a client only once it is ready.
        await_that("MySQL is ready", || {
            TcpStream::connect(("127.0.0.1", self.port))
                .is_ok_and(|it| it.peek(&mut [0]).is_ok_and(|n| n > 0))
        });
    }

    pub fn url(&self) -> String {
        format!("mysql://root@127.0.0.1:{}/shop", self.port)
    }

    pub async fn session(&self) -> Session {
        let url = format!("{}?prefer_socket=false", self.url());
        let session = Session(Conn::from_url(url).await.unwrap().into());
        session.run("SET NAMES utf8mb4, autocommit = 1, time_zone = '+00:00', sql_mode = 'STRICT_ALL_TABLES'").await;
        session
    }
}

pub struct Session(tokio::sync::Mutex<Conn>);

impl Session {
    /// The last statement's rows, each with its cells parted by spaces.
    pub async fn rows(&self, sql: &str) -> Result<Vec<String>, String> {
        let mut connection = self.0.lock().await;
        let mut results = connection.query_iter(sql).await.map_err(|it| it.to_string())?;
        let text = |cell| match cell {
            mysql_async::Value::Bytes(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
            _ => "NULL".into(),
        };
        let mut rows = Vec::new();
        while results.columns().is_some() {
            let row = |row: Row| Vec::from_iter(row.unwrap().into_iter().map(text)).join(" ");
            rows.clear();
            while let Some(next) = results.next().await.map_err(|it| it.to_string())? {
                rows.push(row(next));
            }
        }
        results.next().await.map(|_| rows).map_err(|it| it.to_string())
    }

    /// Likewise, with the rows parted by commas.
    pub async fn run(&self, sql: &str) -> String {
        self.rows(sql).await.unwrap_or_else(|error| panic!("{sql}: {error}")).join(", ")
    }
}
