//! One face for the three SQL stores.

use tempfile::TempDir;

use crate::common::{
    command::{self, Output},
    servers::{Postgres, mysql, scratch},
};

pub enum Store {
    Sqlite(TempDir),
    /// With the port of a pooler that coalescer is to use.
    Postgres(Postgres, Option<u16>),
    Mysql(mysql::Mysql),
}

pub enum Session {
    Sqlite(std::sync::Mutex<rusqlite::Connection>),
    Postgres(tokio_postgres::Client),
    Mysql(mysql::Session),
}

impl Store {
    pub fn sqlite() -> Self {
        Self::Sqlite(scratch())
    }

    pub fn settings(&self, toml: &str) -> String {
        format!("sink = '{}'\n{toml}", self.url())
    }

    pub fn url(&self) -> String {
        match self {
            Self::Sqlite(it) => format!("sqlite://{}", it.path().join("app.db").display()),
            Self::Postgres(it, None) => it.url(),
            Self::Postgres(_, Some(port)) => format!("postgres://app:right@127.0.0.1:{port}/shop"),
            Self::Mysql(it) => it.url(),
        }
    }

    pub async fn session(&self) -> Session {
        match self {
            Self::Sqlite(it) => {
                let db = rusqlite::Connection::open(it.path().join("app.db")).unwrap();
                db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON").unwrap();
                Session::Sqlite(db.into())
            }
            Self::Postgres(it, _) => Session::Postgres(it.session().await),
            Self::Mysql(it) => Session::Mysql(it.session().await),
        }
    }

    /// A command with these settings, and a data directory that lasts no longer.
    pub fn run(&self, toml: &str, args: &[&str]) -> Output {
        let data = scratch();
        let config = data.path().join("config.toml");
        std::fs::write(&config, self.settings(toml)).unwrap();
        command::finish(
            command::command(&data.path().join("data"), args).arg("--config").arg(config),
            "",
        )
    }

    #[track_caller]
    pub fn ok(&self, toml: &str, args: &[&str]) -> String {
        let output = self.run(toml, args);
        assert_eq!(output.status, 0, "{args:?}: {output:?}");
        output.out
    }

    pub async fn migrate(&self, toml: &str, flags: &[&str]) {
        let script = self.ok(toml, &[&["sql", "--json"], flags].concat());
        let session = self.session().await;
        for statement in serde_json::from_str::<Vec<String>>(&script).unwrap() {
            session.run(&statement).await;
        }
    }

    /// Drops what an earlier scenario has left, and makes these tables.
    pub async fn begin(&self, tables: &str) -> Session {
        let session = self.session().await;
        for table in
            ["likes", "posts", "users", "tally", "coalescer_outbox", "coalescer_outbox_letters"]
        {
            let _ = session.rows(&format!("DROP TABLE {table}")).await;
        }
        let _ = session.rows("UPDATE coalescer_outbox_state SET until_ms = 0").await;
        for table in tables.split_terminator(';') {
            session.run(table).await;
        }
        session
    }
}

impl Session {
    /// Each with its cells parted by spaces.
    pub async fn rows(&self, sql: &str) -> Result<Vec<String>, String> {
        use rusqlite::types::Value;
        match self {
            Self::Mysql(it) => it.rows(sql).await,
            Self::Postgres(it) => {
                let row = |message| {
                    let tokio_postgres::SimpleQueryMessage::Row(row) = message else { return None };
                    Some(
                        Vec::from_iter((0..row.len()).map(|it| row.get(it).unwrap_or("NULL")))
                            .join(" "),
                    )
                };
                let messages = it.simple_query(sql).await.map_err(|it| format!("{it:?}"))?;
                Ok(messages.into_iter().filter_map(row).collect())
            }
            Self::Sqlite(it) => {
                let db = it.lock().unwrap();
                let mut statement = db.prepare(sql).map_err(|it| it.to_string())?;
                let width = statement.column_count();
                let cell = |value| match value {
                    Value::Integer(number) => number.to_string(),
                    Value::Text(text) => text,
                    other => format!("{other:?}").to_uppercase(),
                };
                let row = |row: &rusqlite::Row| {
                    Ok(Vec::from_iter((0..width).map(|it| cell(row.get_unwrap(it)))).join(" "))
                };
                statement
                    .query_map([], row)
                    .unwrap()
                    .collect::<Result<_, _>>()
                    .map_err(|it| it.to_string())
            }
        }
    }

    pub async fn run(&self, sql: &str) -> String {
        self.rows(sql).await.unwrap_or_else(|error| panic!("{sql}: {error}")).join(", ")
    }

    pub async fn send(&self, bodies: &[&str]) {
        let rows = Vec::from_iter(bodies.iter().map(|it| format!("('{it}')"))).join(", ");
        self.run(&format!("INSERT INTO coalescer_outbox (body) VALUES {rows}")).await;
    }
}
