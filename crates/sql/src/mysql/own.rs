//! The sink's own tables: their creation, the rights on them, the fence and the sweep.

use coalescer_model::{
    Fence, Result,
    sink::{FENCE_KEPT_SECONDS, Finding, Severity},
};

use super::{
    catalogue::refuse_engine,
    cells::quoted,
    failure::{NO_TABLE, code, denied, is_denied, unavailable},
    pool::{Lease, Reply, is_on},
};
use crate::{
    outbox::{self, Mode},
    server::{parse_fence, review},
    shared::{self, backtick},
};

/// DDL is not atomic here, so the version comes last. MySQL's type JSON would round long numbers.
const CREATE: [&str; 4] = [
    "CREATE TABLE IF NOT EXISTS coalescer_fences (writer bigint PRIMARY KEY,
        applied longtext CHARACTER SET utf8mb4 NOT NULL, seen datetime NOT NULL) ENGINE = InnoDB",
    "CREATE TABLE IF NOT EXISTS coalescer_records (
        tbl varbinary(255), `key` varbinary(2000), key_type varbinary(9),
        fields longtext CHARACTER SET utf8mb4 NOT NULL, expires_at datetime(3),
        PRIMARY KEY (`key`, tbl, key_type), KEY coalescer_expiry (expires_at))
        ENGINE = InnoDB ROW_FORMAT = DYNAMIC",
    "CREATE TABLE IF NOT EXISTS coalescer_format (version bigint PRIMARY KEY) ENGINE = InnoDB",
    "INSERT IGNORE INTO coalescer_format VALUES (1)",
];

/// Checks the tables' format, and says whether they are there.
async fn find_tables(lease: &mut Lease) -> Result<bool> {
    let version = match lease.run("SELECT max(version) FROM coalescer_format".into()).await {
        Err(error) if code(&error) == Some(NO_TABLE) => None,
        Err(error) => return Err(denied(error, remedy(lease))),
        Ok(replies) => replies.iter().flat_map(Reply::arrays).find_map(|[it]| it.parse().ok()),
    };
    version.map_or(Ok(false), |version| shared::check_format(version).map(|()| true))
}

fn remedy(lease: &Lease) -> String {
    format!(
        "coalescer needs its own tables: run GRANT CREATE, SELECT, INSERT, UPDATE, DELETE ON {}.* \
         TO {}, or create them as docs/mysql.md shows",
        backtick(&lease.server.database),
        lease.server.account
    )
}

pub async fn create_tables(lease: &mut Lease) -> Result<()> {
    if !find_tables(lease).await? {
        lease.run(CREATE.join(";")).await.map_err(|error| denied(error, remedy(lease)))?;
    }
    Ok(())
}

/// Has the server check a statement's rights, without running it.
async fn prepare(lease: &mut Lease, sql: &str) -> Result<(), mysql_async::Error> {
    let sql = format!("PREPARE tried FROM {}; DEALLOCATE PREPARE tried", quoted(sql));
    lease.run(sql).await.map(drop)
}

const SETTINGS: &str = "SELECT @@innodb_flush_log_at_trx_commit, @@log_bin, @@sync_binlog,
        @@binlog_format;
    SELECT table_name, engine FROM information_schema.tables
        WHERE table_schema = database() AND table_name IN ('coalescer_fences', 'coalescer_records')";

pub async fn inspect(lease: &mut Lease, has_mapped_tables: bool) -> Result<Vec<Finding>> {
    let server = lease.server.clone();
    let (name, oldest, is_recent) = match server.is_mariadb {
        true => ("", "MariaDB 10.6", server.is_at_least([10, 6, 0])),
        false => ("MySQL ", "MySQL 8.0.19", server.is_at_least([8, 0, 19])),
    };
    let mut findings =
        vec![review::version(format!("{name}{}", server.version), is_recent, oldest)];
    let replies = lease.run(SETTINGS.into()).await.map_err(unavailable)?;
    findings.extend(replies.iter().flat_map(Reply::arrays).flat_map(risky_settings));
    let mut faults = Vec::new();
    for [table, engine] in replies.iter().flat_map(Reply::arrays) {
        faults.extend(
            refuse_engine(&table, &engine).err().map(|why| review::own(&table, true, false, why)),
        );
    }
    match find_tables(lease).await? {
        true => faults.extend(missing_grants(lease, has_mapped_tables).await?),
        false => {
            faults.push(review::absent(prepare(lease, CREATE[0]).await.is_ok(), remedy(lease)))
        }
    }
    findings.extend(review::or_fine(faults));
    Ok(findings)
}

fn risky_settings([flushes, has_log, syncs, format]: [String; 4]) -> Vec<Finding> {
    let lossy = "a crash of the server's machine can lose what was stored; set it to 1";
    let format_remedy = "InnoDB cannot log READ COMMITTED as statements; set it to ROW or MIXED";
    let has_log = is_on(&has_log);
    let risks = [
        (["0", "2"].contains(&&*flushes), Severity::Risk, "innodb_flush_log_at_trx_commit", lossy),
        (has_log && syncs != "1", Severity::Risk, "sync_binlog", lossy),
        (has_log && format == "STATEMENT", Severity::Failure, "binlog_format", format_remedy),
    ];
    let found = risks.into_iter().filter(|(is_so, ..)| *is_so);
    found.map(|(_, severity, setting, why)| Finding::new(severity, setting, why)).collect()
}

async fn missing_grants(lease: &mut Lease, has_mapped_tables: bool) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for (table, column) in [("coalescer_fences", "applied"), ("coalescer_records", "fields")] {
        let mut missing = Vec::new();
        for (right, sql) in [
            ("SELECT", format!("SELECT * FROM {table}")),
            ("INSERT", format!("INSERT INTO {table} ({column}) VALUES ('')")),
            ("UPDATE", format!("UPDATE {table} SET {column} = ''")),
            ("DELETE", format!("DELETE FROM {table}")),
        ] {
            match prepare(lease, &sql).await {
                Err(error) if is_denied(&error) => missing.push(right),
                Err(error) if code(&error) == Some(NO_TABLE) => {
                    let message =
                        format!("{table} does not exist; create it as docs/mysql.md shows");
                    findings.push(review::own(table, true, has_mapped_tables, message));
                    break;
                }
                other => other.map_err(unavailable)?,
            }
        }
        if !missing.is_empty() {
            let (rights, account) = (missing.join(", "), &lease.server.account);
            let message = format!("permission denied; run: GRANT {rights} ON {table} TO {account}");
            findings.push(review::own(table, missing != ["DELETE"], has_mapped_tables, message));
        }
    }
    Ok(findings)
}

pub fn read_fence(writers: &[i64]) -> String {
    let writers: String = writers.iter().map(|writer| format!("{writer}, ")).collect();
    format!("SELECT writer, applied FROM coalescer_fences WHERE writer IN ({writers}NULL)")
}

/// Goes back to UTC. The insert locks each row, whether it is there or not.
pub fn lock_fence(writers: &[i64]) -> String {
    let rows = Vec::from_iter(writers.iter().map(|writer| format!("({writer}, '', now())")));
    let insert = match rows.join(", ") {
        rows if rows.is_empty() => rows,
        rows => format!(
            "INSERT INTO coalescer_fences VALUES {rows} ON DUPLICATE KEY UPDATE seen = now();"
        ),
    };
    format!(
        "SET innodb_lock_wait_timeout = 5, time_zone = '+00:00'; {insert} {}",
        read_fence(writers)
    )
}

pub fn fence(reply: &Reply) -> Result<Fence> {
    parse_fence(reply.arrays().filter_map(|[writer, mark]| Some((writer.parse().ok()?, mark))))
}

pub async fn execute(lease: &mut Lease, mode: Option<Mode>, sql: &str) -> Result<outbox::Reply> {
    let level = mode.map(|mode| match mode {
        Mode::Look | Mode::Write => "READ COMMITTED",
        Mode::Read => "REPEATABLE READ",
        Mode::Peek => "READ UNCOMMITTED",
    });
    let sql = level.map_or(sql.into(), |level| {
        format!("SET innodb_lock_wait_timeout = 2; SET TRANSACTION ISOLATION LEVEL {level}; BEGIN; {sql}; COMMIT")
    });
    let mut all = outbox::Reply { server: lease.server.identity.id, ..Default::default() };
    for reply in lease.run(sql).await.map_err(unavailable)? {
        all.changed += reply.matched;
        for row in reply.rows {
            all.push(row.into_iter().map(|cell| String::from_utf8(cell?).ok()));
        }
    }
    Ok(all)
}

pub async fn commit(lease: &mut Lease, fence: &Fence) -> Result<()> {
    let update = |(&writer, mark): (&u64, &coalescer_model::Mark)| {
        let (writer, mark) = (writer as i64, quoted(&mark.to_string()));
        format!("UPDATE coalescer_fences SET applied = {mark} WHERE writer = {writer}; ")
    };
    let sql = String::from_iter(fence.writers.iter().map(update)) + "COMMIT";
    lease.run(sql).await.map(drop).map_err(unavailable)
}

/// A DELETE waits for every locked row that it passes, so what is due is first locked without that.
pub async fn sweep(lease: &mut Lease, second: i64, rows: i64) -> Result<()> {
    let sql = format!(
        "SELECT writer FROM coalescer_fences WHERE seen < now() - INTERVAL {FENCE_KEPT_SECONDS} SECOND LIMIT 1"
    );
    for [writer] in lease.run(sql).await.map_err(unavailable)?.iter().flat_map(Reply::arrays) {
        let sql = format!(
            "DELETE FROM coalescer_fences WHERE writer = {writer}
             AND seen < now() - INTERVAL {FENCE_KEPT_SECONDS} SECOND"
        );
        lease.run(sql).await.map_err(unavailable)?;
    }
    let sql = format!(
        "BEGIN; SELECT hex(`key`), hex(tbl), hex(key_type) FROM coalescer_records
         WHERE expires_at <= TIMESTAMP '1970-01-01 00:00:00' + INTERVAL {second} SECOND
         ORDER BY expires_at LIMIT {rows} FOR UPDATE SKIP LOCKED"
    );
    let due = lease.run(sql).await.map_err(unavailable)?;
    let delete = |[key, table, kind]: [String; 3]| {
        format!(
            "DELETE FROM coalescer_records WHERE `key` = X'{key}' AND tbl = X'{table}' AND key_type = X'{kind}'"
        )
    };
    let deletes = Vec::from_iter(due.iter().flat_map(Reply::arrays).map(delete));
    // So many of the longest keys fit the smallest default packet.
    for some in deletes.chunks(1000) {
        lease.run(some.join(";")).await.map_err(unavailable)?;
    }
    lease.run("COMMIT".into()).await.map(drop).map_err(unavailable)
}
