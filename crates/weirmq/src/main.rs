//! The `weirmq` program: an MQTT server, and clients to try it with.

mod admin;
mod allocator;
mod bench;
mod client;
mod command_line;
mod config;
mod credential_summary;
mod endpoint;
mod files;
mod import;
mod machine;
mod repair;
mod serve;
mod terminal;

use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

#[derive(Parser)]
#[command(name = "weirmq", version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the server
    Serve(Box<config::Flags>),
    /// Check a configuration file, and the certificates that it names
    Check(serve::CheckArgs),
    #[command(flatten)]
    Admin(admin::Command),
    /// Fill an empty data directory, or a new cluster, from a backup
    Restore(admin::RestoreArgs),
    /// Make a data directory and a configuration from those of another broker
    #[command(subcommand)]
    Import(import::Command),
    /// Make a damaged data directory usable again, and report what is lost
    Repair(repair::RepairArgs),
    /// Publish messages to any MQTT broker
    Pub(client::PubArgs),
    /// Subscribe to any MQTT broker and print what arrives
    Sub(client::SubArgs),
    /// Measure any MQTT broker, counting lost, repeated and reordered messages
    Bench(bench::BenchArgs),
    /// Print the OpenAPI description of the HTTP API
    Openapi,
    /// Print a script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Write a manual page for each command into a folder
    Man { folder: std::path::PathBuf },
}

/// A mistake in the command line that only shows once it has been parsed. It gives exit status 2.
#[derive(Debug)]
struct CommandLineError(String);

impl std::fmt::Display for CommandLineError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for CommandLineError {}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    terminal::print_err(format_args!("weirmq: {error:#}"));
    ExitCode::from(if error.is::<CommandLineError>() { 2 } else { 1 })
}

/// Every command and flag.
fn program() -> clap::Command {
    command_line::with_global_flags(Cli::command())
}

fn run() -> anyhow::Result<()> {
    match Cli::from_arg_matches(&command_line::parse(program())?)?.command {
        Command::Serve(flags) => serve::run(&flags),
        Command::Check(args) => serve::check(&args),
        Command::Repair(args) => repair::run(args),
        Command::Pub(args) => client::publish(&args),
        Command::Sub(args) => client::subscribe(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Admin(command) => admin::run(command),
        Command::Restore(args) => admin::restore(&args),
        Command::Import(command) => import::run(&command),
        Command::Openapi => openapi(),
        Command::Completions { shell } => completions(shell),
        Command::Man { folder } => manual(&folder),
    }
}

fn openapi() -> anyhow::Result<()> {
    terminal::print_out(weirmq_api::document().to_pretty_json()?);
    Ok(())
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut program(), "weirmq", &mut script);
    terminal::print_out(String::from_utf8(script)?);
    Ok(())
}

fn manual(folder: &std::path::Path) -> anyhow::Result<()> {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(program(), folder))
        .with_context(|| format!("cannot write to {}", folder.display()))
}

#[test]
fn no_flags_collide() {
    program().debug_assert();
}
