//! `coalescer top` and `analyze`.

use std::{num::NonZeroU32, time::Duration};

use bytesize::ByteSize;
use coalescer::{
    Client, Config, RecordId, Result, Stats,
    hotkeys::{Analysis, Findings, HotRecord, Top},
    ingest::Batch,
};
use console::{Alignment, Term, pad_str, truncate_str};

use crate::{
    Success,
    output::{note, print, printable},
    source::Source,
    target,
};

const ROWS: usize = 10;

fn name(record: &RecordId, width: usize) -> String {
    let name = printable(&format!("{} {}", record.table, record.key)).into_owned();
    pad_str(&name, width, Alignment::Left, Some("…")).into()
}

fn time(time: Duration) -> String {
    format!("{:.2} s", time.as_secs_f64())
}

/// The tables that have any rows, with names cut to fit `width`.
fn tables(top: &Top, rows: usize, width: usize) -> Vec<String> {
    let (mut lines, width) = (Vec::new(), width.saturating_sub(44).clamp(12, 60));
    for (measure, list) in [
        ("writes", &top.writes),
        ("busy answers", &top.busy),
        ("reads", &top.reads),
        ("bytes", &top.bytes),
    ] {
        let row = |it: &HotRecord| {
            let (window, lag) = (time(it.window), time(it.lag));
            format!(
                "{} {:>12.1} {:>6.1}% {window:>10} {lag:>10}",
                name(&it.record, width),
                it.rate,
                it.share * 100.0
            )
        };
        if !list.is_empty() {
            let title = format!("Hot by {measure}");
            lines.extend([
                String::new(),
                format!(
                    "{title:width$} {:>12} {:>7} {:>10} {:>10}",
                    "a second", "share", "window", "lag"
                ),
            ]);
            lines.extend(list.iter().take(rows).map(row));
        }
    }
    if !top.large.is_empty() {
        lines.extend([
            String::new(),
            format!("{:width$} {:>12} {:>12} {:>12}", "Large", "size", "members", "patch"),
        ]);
        lines.extend(top.large.iter().take(rows).map(|it| {
            let [size, patch] = [it.bytes, it.patch_bytes].map(|bytes| ByteSize(bytes).to_string());
            format!("{} {size:>12} {:>12} {patch:>12}", name(&it.record, width), it.members)
        }));
    }
    lines
}

async fn screen(client: &Client, rows: usize, width: usize) -> Result<Vec<String>> {
    let (Stats { pending_records, oldest_age, dead_letters, store_error, .. }, top) =
        (client.stats().await?, client.top().await?);
    let mut lines = vec![format!(
        "{pending_records} pending records, the oldest for {}; {dead_letters} dead letters",
        time(oldest_age)
    )];
    lines.extend(store_error.map(|error| printable(&format!("the store fails: {error}")).into()));
    let tables = tables(&top, rows, width);
    lines.extend(if tables.is_empty() {
        vec![format!("no traffic in the last {}", time(top.period))]
    } else {
        tables
    });
    Ok(lines)
}

pub async fn top(mut config: Config, json: bool) -> Result<Success> {
    if config.client.servers.is_empty() {
        config.client.servers.push(config.service.listen.to_string());
    }
    config.client.retry_for = Duration::ZERO;
    let (client, terminal) = (Client::new(&config.client)?, Term::buffered_stdout());
    if json {
        return print(client.top().await?.to_json()).map(|_| true);
    }
    let first = screen(&client, ROWS, usize::MAX).await?;
    if !terminal.is_term() {
        return first.iter().try_for_each(|line| print(line).map(drop)).map(|()| true);
    }
    let live = async {
        loop {
            let (height, width) = terminal.size();
            let (height, width) = (usize::from(height), usize::from(width));
            let lines = screen(&client, (height.saturating_sub(12) / 4).max(2), width).await;
            let lines = lines.unwrap_or_else(|error| vec![printable(&error.to_string()).into()]);
            let mut lines =
                lines.iter().take(height - 1).map(|line| truncate_str(line, width, "…"));
            let drawn = terminal
                .clear_screen()
                .and_then(|()| lines.try_for_each(|line| terminal.write_line(&line)));
            if drawn.and_then(|()| terminal.flush()).is_err() {
                return;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    tokio::select! { () = live => {}, () = target::stop_signal() => {} }
    Ok(true)
}

pub fn analyze(config: &Config, source: &Source, rate: NonZeroU32, json: bool) -> Result<Success> {
    let (input, mut analysis, mut refused) = (source.open(config)?, Analysis::new(config, rate), 0);
    let name = input.name.clone();
    for lines in input {
        let Batch { updates, mut mistakes, .. } = lines?;
        let refusal = |(line, update)| Some((line, analysis.add(update).err()?));
        mistakes.extend(updates.into_iter().filter_map(refusal));
        mistakes.sort_by_key(|(line, _)| *line);
        for (line, error) in mistakes {
            note(format_args!("{name}:{line}: {error}"));
            refused += 1;
        }
    }
    let Findings { updates, records, store_writes, top, .. } = analysis.findings();
    if json {
        let top = top.to_json();
        print(format_args!(
            r#"{{"updates":{updates},"refused":{refused},"records":{records},"store_writes":{store_writes},"top":{top}}}"#
        ))?;
    } else {
        let each = |writes: u64| updates as f64 / writes.max(1) as f64;
        print(format_args!("{updates} updates to {records} records, and {refused} refused"))?;
        print(format_args!(
            "at {rate} updates a second: {store_writes} store writes, {:.1} updates to each",
            each(store_writes)
        ))?;
        print(format_args!(
            "with the widest window: {records} store writes, {:.1} updates to each",
            each(records)
        ))?;
        tables(&top, ROWS, usize::MAX).iter().try_for_each(|line| print(line).map(drop))?;
    }
    Ok(refused == 0)
}
