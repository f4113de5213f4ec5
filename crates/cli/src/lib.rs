//! The `coalescer` command.

#[cfg(test)]
#[macro_use]
extern crate coalescer_deadline;

pub mod allocator;
mod args;
mod bench;
mod check;
mod counters;
mod flag;
mod history;
mod letters;
mod load;
mod loads;
mod named;
mod output;
mod pause;
mod records;
mod repair;
mod secrets;
mod serve;
mod sockets;
mod source;
mod target;
mod top;

use std::{io::Write, process::ExitCode};

use clap::CommandFactory;
use coalescer_model::{ErrorKind, Result};

use self::{
    args::{Args, Command},
    output::Success,
};

/// Runs the command that the arguments name. The program should use [`allocator::BySize`].
pub fn main() -> ExitCode {
    allocator::return_free_memory();
    let args = secrets::parse::<Args>().unwrap_or_else(|error| error.exit());
    output::start_logging(
        matches!(args.command, Command::Serve(_)),
        args.options.log_format == "json",
    );
    // It changes the environment, so it comes before any thread.
    let inherited = sockets::inherited(matches!(args.command, Command::Serve(_)));
    let runtime = match tokio::runtime::Runtime::new() {
        Ok(runtime) => runtime,
        Err(error) => {
            output::note(format_args!("coalescer: cannot start: {error}"));
            return ExitCode::FAILURE;
        }
    };
    let outcome = runtime.block_on(run(args, inherited));
    // A store that hangs must not hold up the exit.
    runtime.shutdown_background();
    match outcome {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            output::note(format_args!("coalescer: {error}"));
            let is_wrong_call = matches!(
                error.kind(),
                ErrorKind::Config | ErrorKind::Denied | ErrorKind::Locked | ErrorKind::Invalid
            );
            ExitCode::from(if is_wrong_call { 2 } else { 1 })
        }
    }
}

async fn run(args: Args, inherited: Result<sockets::Inherited>) -> Result<Success> {
    let is_file = matches!(&args.command, Command::Load(load) if load.source.is_file());
    let mut config = args.options.clone().config(is_file.then_some(load::FILE_WINDOW));
    config.iter_mut().for_each(|it| it.is_brief = !matches!(args.command, Command::Serve(_)));
    match args.command {
        Command::Load(flags) => load::run(config?, flags).await,
        Command::Get { key, table, held } => records::get(config?, &table, &key, held).await,
        Command::Distinct { field, keys, table } => {
            records::distinct(config?, &table, &keys, &field).await
        }
        Command::Dump => records::dump(config?).await,
        Command::Flush => records::flush(config?).await,
        Command::Pause { table } => pause::run(config?, table, true).await,
        Command::Resume { table } => pause::run(config?, table, false).await,
        Command::DeadLetters(command) => letters::run(config?, command).await,
        Command::History(flags) => history::run(config?, flags).await,
        Command::Sql { direct, json } => counters::sql(config?, direct, json).await,
        Command::Recount { table, dry_run } => {
            counters::recount(config?, table.as_deref(), dry_run).await
        }
        Command::Journal(command) => repair::run(&config?, command),
        Command::Check(flags) => check::command::run(config, flags).await,
        Command::Serve(flags) => serve::run(config?, args.options, flags, inherited?).await,
        Command::Top { json } => top::top(config?, json).await,
        Command::Analyze { source, rate, json } => top::analyze(&config?, &source, rate, json),
        Command::Bench(flags) => bench::run(config?, flags).await,
        Command::Completions { shell } => completions(shell),
    }
}

fn completions(shell: clap_complete::Shell) -> Result<Success> {
    // Written straight to a pipe that has closed, it would panic.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Args::command(), "coalescer", &mut script);
    Ok(std::io::stdout().write_all(&script).is_ok())
}
