//! The commands that call the HTTP API.

mod accounts;
mod api;
mod apply;
mod authenticators;
mod backup;
mod bans;
mod brokers;
mod cluster;
mod connector_flags;
mod connectors;
mod credentials;
mod description;
mod diagnose;
mod inputs;
mod members;
mod messages;
mod output;
mod queues;
mod records;
mod roles;
mod rules;
mod status;
mod tokens;

use std::io::{IsTerminal, stdin};

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};

use self::api::Api;
pub use self::api::ServerArgs;
pub use self::backup::{RestoreArgs, restore};
use crate::terminal::print_err;

#[derive(Subcommand)]
pub enum Command {
    /// Show whether the server is ready, and how much it holds. Exits with 1 if it is down or not ready
    Status(ServerArgs),
    /// Make, change and delete brokers
    Broker(WithSubcommands<brokers::BrokerCommand>),
    /// Make, limit and suspend the portal's accounts, and sign in to them
    Account(WithSubcommands<accounts::Command>),
    /// Show the plans
    Plan(WithSubcommands<brokers::PlanCommand>),
    /// Show what a broker has used by month or by hour, or export the billing records of all
    Usage(WithArgs<records::UsageArgs>),
    /// Show who has changed what, newest first. With --broker, in that broker alone
    Audit(WithArgs<api::ListArgs>),
    /// Let other accounts manage or watch a broker
    Member(WithSubcommands<members::Command>),
    /// Make, change and revoke credentials
    Credential(WithSubcommands<credentials::Command>),
    /// Keep one list of access rules for many credentials and authenticators
    Role(WithSubcommands<roles::Command>),
    /// Admit a fleet by its CA, by tokens or by an HTTP hook, with no credential for each device
    Authenticator(WithSubcommands<authenticators::Command>),
    /// Forward messages to another broker, PostgreSQL or a web service
    Connector(WithSubcommands<connectors::Command>),
    /// Make brokers, roles, credentials, authenticators and connectors match a TOML file
    Apply(WithArgs<apply::ApplyArgs>),
    /// Print all of those as a file for `apply`, without their secrets
    Export(ServerArgs),
    /// Make and revoke tokens for the HTTP API
    Token(WithSubcommands<tokens::Command>),
    /// Keep out addresses and client ids
    Ban(WithSubcommands<bans::Command>),
    /// Look at clients, and kick, purge or delete them
    Client(WithSubcommands<queues::ClientCommand>),
    /// Look at shared groups, and purge or delete them
    Group(WithSubcommands<queues::GroupCommand>),
    /// Say what is wrong with a client, and what has happened to it
    Why(WithArgs<diagnose::WhyArgs>),
    /// Say who would get a message on a topic, and who would not and why, without publishing
    Explain(WithArgs<diagnose::ExplainArgs>),
    /// Watch packets, and what becomes of each message
    Trace(WithArgs<diagnose::TraceArgs>),
    /// Show how many messages were delivered, are pending, or were dropped and why
    Ledger(ServerArgs),
    /// Browse and delete retained messages
    Retained(WithSubcommands<messages::RetainedCommand>),
    /// Publish a message as the operator, without an MQTT credential
    Publish(WithArgs<messages::PublishArgs>),
    /// Set up a cluster, or look at it
    Cluster(WithSubcommands<cluster::Command>),
    /// Copy the whole server to a file, while it runs
    Backup(WithArgs<backup::BackupArgs>),
}

#[derive(Args)]
pub struct WithSubcommands<C: Subcommand> {
    #[command(subcommand)]
    command: C,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(Args)]
pub struct WithArgs<A: Args> {
    #[command(flatten)]
    args: A,
    #[command(flatten)]
    server: ServerArgs,
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Status(server) => status::run(server),
        Command::Broker(WithSubcommands { command, server }) => command.run(&Api::new(server)?),
        Command::Account(WithSubcommands { command, server }) => command.run(&Api::new(server)?),
        Command::Plan(WithSubcommands { command, server }) => command.run(&Api::new(server)?),
        Command::Usage(WithArgs { args, server }) => args.run(&Api::new(server)?),
        Command::Audit(WithArgs { args, server }) => records::audit(&Api::new(server)?, &args),
        Command::Member(WithSubcommands { command, server }) => command.run(&Api::new(server)?),
        Command::Credential(WithSubcommands { command, server }) => command.run(&Api::new(server)?),
        Command::Role(WithSubcommands { command, server }) => command.run(&Api::new(server)?),
        Command::Authenticator(WithSubcommands { command, server }) => command.run(&Api::new(server)?),
        Command::Connector(WithSubcommands { command, server }) => command.run(&Api::new(server)?),
        Command::Apply(WithArgs { args, server }) => args.run(&Api::new(server)?),
        Command::Export(server) => apply::export(&Api::new(server)?),
        Command::Token(WithSubcommands { command, server }) => command.run(&Api::new(server)?),
        Command::Ban(WithSubcommands { command, server }) => command.run(&Api::new(server)?),
        Command::Client(WithSubcommands { command, server }) => command.run(&Api::new(server)?),
        Command::Group(WithSubcommands { command, server }) => command.run(&Api::new(server)?),
        Command::Why(WithArgs { args, server }) => args.run(&Api::new(server)?),
        Command::Explain(WithArgs { args, server }) => args.run(&Api::new(server)?),
        Command::Trace(WithArgs { args, server }) => args.run(&Api::new(server)?),
        Command::Ledger(server) => diagnose::ledger(&Api::new(server)?),
        Command::Retained(WithSubcommands { command, server }) => command.run(&Api::new(server)?),
        Command::Publish(WithArgs { args, server }) => args.run(&Api::new(server)?),
        Command::Cluster(WithSubcommands { command, server }) => command.run(server),
        Command::Backup(WithArgs { args, server }) => args.run(&Api::new(server)?),
    }
}

/// Deletes a broker or an account. At a terminal, its name has to be typed first unless `yes`.
fn confirm_and_delete(api: &Api, kind: &str, name: &str, yes: bool) -> Result<()> {
    let path = api::path(&[&format!("{kind}s"), name]);
    if !yes && stdin().is_terminal() {
        api.get(&path)?;
        print_err(format_args!(
            "This deletes the {kind} {name} and all that it holds. Type its name to go on:"
        ));
        ensure!(
            stdin().lines().next().transpose()?.is_some_and(|line| line.trim() == name),
            "nothing was deleted"
        );
    }
    let answer = api.delete(&path)?;
    api.confirm(&answer, format_args!("Deleted the {kind} {name}."));
    Ok(())
}

/// Reads a time such as `30m` or `7d`, or a number of seconds.
fn parse_seconds(text: &str) -> Result<u64, &'static str> {
    let parsed = text.parse().ok().or_else(|| Some(humantime::parse_duration(text).ok()?.as_secs()));
    parsed.ok_or("write a time like 90s, 30m or 7d")
}
