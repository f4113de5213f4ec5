//! Reads the command line and the variables so that no message shows a secret in the wrong place.

use std::{
    any::TypeId,
    path::{Path, PathBuf},
};

use clap::{
    Arg, ArgMatches, Command, Error, Parser,
    error::{ContextKind, ContextValue, ErrorKind},
};
use coalescer_model::config::Secret;

const ADVICE: &str = "It is not shown, since it may hold a secret. A store's URL goes after --sink, \
                      and tokens are joined by commas";

pub fn parse<T: Parser>() -> Result<T, Error> {
    let plain = T::command();
    let mut command = hide_variables(plain.clone());
    let matches = command.try_get_matches_from_mut(std::env::args_os());
    let matches = matches.map_err(|error| censor(error, &plain))?;
    match misplaced(&command, &matches) {
        Some(arg) => {
            let message = format!("{arg} has a login or a key in it. {ADVICE}");
            Err(command.error(ErrorKind::InvalidValue, message))
        }
        None => T::from_arg_matches(&matches),
    }
}

/// The help would show what each is set to.
fn hide_variables(command: Command) -> Command {
    command.mut_args(|arg| arg.hide_env_values(true)).mut_subcommands(hide_variables)
}

/// Puts another message in the place of one that would quote a secret.
fn censor(error: Error, command: &Command) -> Error {
    let part = |kind| match error.get(kind) {
        Some(ContextValue::String(text)) => Some(text.as_str()),
        _ => None,
    };
    let (typed, what) = match (part(ContextKind::InvalidValue), part(ContextKind::InvalidArg)) {
        (Some(value), Some(arg)) => (value, format!("the value of {arg} is invalid")),
        (None, Some(arg)) if error.kind() == ErrorKind::UnknownArgument => {
            (arg, "an argument is unexpected".into())
        }
        _ => match part(ContextKind::InvalidSubcommand) {
            Some(name) => (name, "the command is unknown".into()),
            None => return error,
        },
    };
    if Secret::is_in(typed) || follows_secret(typed, command) {
        return command.clone().error(error.kind(), format!("{what}. {ADVICE}"));
    }
    error
}

/// A secret with a space in it, or a second one, comes as a word of its own after the same flag.
fn follows_secret(typed: &str, command: &Command) -> bool {
    let mut is_after_secret = false;
    for word in std::env::args_os().skip(1) {
        let word = word.to_string_lossy();
        let flag = word.strip_prefix("--").and_then(|it| it.split('=').next());
        match flag.and_then(|flag| find(command, flag)) {
            Some(arg) => is_after_secret = arg.is_hide_env_values_set(),
            None if is_after_secret && word == typed && flag.is_none() => return true,
            None => {}
        }
    }
    false
}

fn find<'a>(command: &'a Command, flag: &str) -> Option<&'a Arg> {
    let own = command.get_arguments().find(|arg| arg.get_long() == Some(flag));
    own.or_else(|| command.get_subcommands().find_map(|it| find(it, flag)))
}

/// A path or an address with a secret in it. Errors and the log would name it, and the directory
/// would even be made.
fn misplaced(command: &Command, matches: &ArgMatches) -> Option<String> {
    let is_printed = |arg: &&Arg| {
        arg.get_value_parser().type_id() == TypeId::of::<PathBuf>()
            || arg.get_value_names().into_iter().flatten().any(|name| name.contains("HOST"))
    };
    let has_secret = |arg: &&Arg| {
        let values = matches.get_raw(arg.get_id().as_str()).into_iter().flatten();
        let text = Vec::from_iter(values.map(|it| it.to_string_lossy())).join(",");
        Secret::is_in(&text) && !Path::new(&text).exists()
    };
    let own = command.get_arguments().filter(is_printed).find(has_secret);
    own.map(ToString::to_string).or_else(|| {
        let (name, matches) = matches.subcommand()?;
        misplaced(command.find_subcommand(name)?, matches)
    })
}
