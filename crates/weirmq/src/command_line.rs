//! Global flags: they may come before, between or after the words that name a command, and one that the
//! command has no use for is an error.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command};

use crate::CommandLineError;
use crate::admin::ServerArgs;

/// Commands that call the HTTP API about the whole server, and so have no use for `--broker`.
const SERVER_WIDE: [&str; 6] = ["status", "apply", "account", "plan", "cluster", "backup"];
/// Commands that speak MQTT to any broker.
const MQTT_CLIENTS: [&str; 3] = ["pub", "sub", "bench"];

/// Lists the global flags in the program's own help and completions. Their values never arrive there, as
/// [`parse`] moves them to the command.
pub fn with_global_flags(program: Command) -> Command {
    let heading = "Global flags, for the commands that use them";
    // Without their variables, as a bad one must not stop a command that does not read it.
    let listed = global_flags().into_iter().map(|flag| flag.global(false).env(None).help_heading(heading));
    program.args(listed).mut_subcommands(|command| {
        if SERVER_WIDE.contains(&command.get_name()) {
            command.mut_arg("broker", |flag| flag.hide(true))
        } else {
            command
        }
    })
}

/// Parses this process's arguments. It exits after printing help, or a mistake that is not about a global
/// flag.
pub fn parse(program: Command) -> Result<ArgMatches, CommandLineError> {
    let flags = global_flags();
    let line = CommandLine::split(&program, &flags, std::env::args_os());
    match program.try_get_matches_from(line.reordered()) {
        Ok(matches) => check_flags_apply(&line.names, &matches).map(|()| matches),
        Err(error) => match unknown_global_flag(&error, &flags) {
            Some(flag) if !line.names.is_empty() => Err(does_not_apply(flag, &line.names)),
            _ => error.exit(),
        },
    }
}

fn global_flags() -> Vec<Arg> {
    ServerArgs::augment_args(Command::new("")).get_arguments().cloned().collect()
}

struct CommandLine {
    program: OsString,
    /// The command and its subcommand, as far as they were recognised.
    names: Vec<String>,
    /// The global flags that came before or between those, each as one word in its long form.
    flags: Vec<OsString>,
    rest: Vec<OsString>,
}

impl CommandLine {
    fn split(mut command: &Command, flags: &[Arg], mut words: impl Iterator<Item = OsString>) -> Self {
        let program = words.next().unwrap_or_default();
        let words: Vec<_> = words.collect();
        let mut line = Self { program, names: Vec::new(), flags: Vec::new(), rest: Vec::new() };
        let mut rest = &words[..];
        while command.has_subcommands() && !rest.is_empty() {
            if let Some(subcommand) = command.find_subcommand(&rest[0]) {
                line.names.push(subcommand.get_name().into());
                command = subcommand;
                rest = &rest[1..];
            } else if let Some((word, after)) = flags.iter().find_map(|flag| take_flag(flag, rest)) {
                line.flags.push(word);
                rest = after;
            } else {
                break;
            }
        }
        line.rest = rest.into();
        line
    }

    fn reordered(&self) -> Vec<OsString> {
        let mut words = vec![self.program.clone()];
        words.extend(self.names.iter().map(OsString::from));
        words.extend_from_slice(&self.flags);
        words.extend_from_slice(&self.rest);
        words
    }
}

/// If `words` start with this flag and its value: those as `--long=VALUE`, and the words after them. The long
/// form matters, because `-c` has another meaning in `pub` and `sub`.
fn take_flag<'a>(flag: &Arg, words: &'a [OsString]) -> Option<(OsString, &'a [OsString])> {
    let (word, mut rest) = words.split_first()?;
    let long = format!("--{}", flag.get_long()?);
    if !flag.get_action().takes_values() {
        return (*word == *long).then(|| (word.clone(), rest));
    }
    let short = flag.get_short().map(|letter| format!("-{letter}"));
    let after_long = word.as_bytes().strip_prefix(long.as_bytes());
    let after_short = short.and_then(|short| word.as_bytes().strip_prefix(short.as_bytes()));
    let value = match after_long.or(after_short)? {
        [] => {
            let (value, after) = rest.split_first()?;
            rest = after;
            let is_another_flag = value.len() > 1 && value.as_bytes().starts_with(b"-");
            (!is_another_flag).then_some(value.as_bytes())?
        }
        [b'=', value @ ..] => value,
        value if after_short.is_some() => value,
        _ => return None,
    };
    let mut joined = OsString::from(long + "=");
    joined.push(OsStr::from_bytes(value));
    Some((joined, rest))
}

/// The long name of the global flag that the parser has refused as unknown, if that is its error.
fn unknown_global_flag<'a>(error: &clap::Error, flags: &'a [Arg]) -> Option<&'a str> {
    let (ErrorKind::UnknownArgument, Some(ContextValue::String(word))) =
        (error.kind(), error.get(ContextKind::InvalidArg))
    else {
        return None;
    };
    flags.iter().filter_map(Arg::get_long).find(|&long| word.strip_prefix("--") == Some(long))
}

/// Refuses the flags that a command's parser accepts and the command would ignore. A `WEIRMQ_*` variable is
/// set for all commands alike, so it is never a mistake.
fn check_flags_apply(names: &[String], mut matches: &ArgMatches) -> Result<(), CommandLineError> {
    while let Some((_, inner)) = matches.subcommand() {
        matches = inner;
    }
    let is_typed = |id: &str| {
        matches.try_contains_id(id).is_ok() && matches.value_source(id) == Some(ValueSource::CommandLine)
    };
    let text = |id: &str| matches.try_get_one::<String>(id).ok().flatten();
    let refuse = |message: &str| Err(CommandLineError(message.into()));
    match Vec::from_iter(names.iter().map(String::as_str))[..] {
        ["restore"] if is_typed("data_dir") && is_typed("cluster") => {
            refuse("--data-dir does not apply with --cluster; give one of them")
        }
        ["restore"] if is_typed("data_dir") && is_typed("config") => refuse(
            "--config is for restoring into a cluster, and --data-dir for a single server; give one of them",
        ),
        ["cluster", "init"] => {
            let unused = ["broker", "server", "token", "cafile", "data_dir", "config"]
                .into_iter()
                .find(|id| is_typed(id));
            unused.map_or(Ok(()), |id| Err(does_not_apply(&id.replace('_', "-"), names)))
        }
        _ if !is_typed("broker") => Ok(()),
        [name, ..] if SERVER_WIDE.contains(&name) => Err(does_not_apply("broker", names)),
        ["broker", "list"] | ["token", "list" | "revoke"] => Err(does_not_apply("broker", names)),
        ["broker", _] if is_typed("name") && text("name") != text("broker") => {
            refuse("two different brokers are named; leave out --broker")
        }
        ["ban", _] if is_typed("all_brokers") => {
            refuse("--broker does not apply with --all-brokers; give one of them")
        }
        _ => Ok(()),
    }
}

fn does_not_apply(flag: &str, names: &[String]) -> CommandLineError {
    let command = names.join(" ");
    let fix = if MQTT_CLIENTS.contains(&&*command) && flag != "json" {
        format!("It is a plain MQTT client, which takes -L URL, -u and -P; see `weirmq {command} --help`")
    } else {
        format!("Leave it out, or see `weirmq {command} --help`")
    };
    CommandLineError(format!("--{flag} does not apply to `weirmq {command}`. {fix}"))
}
