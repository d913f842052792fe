//! The commands that call the HTTP API.

mod accounts;
mod api;
mod backup;
mod bans;
mod brokers;
mod cluster;
mod credentials;
mod diagnose;
mod messages;
mod output;
mod queues;

use std::io::{IsTerminal, stdin};

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};

use self::api::{Api, ServerArgs};
pub use self::backup::{RestoreArgs, restore};
use crate::terminal::note;

#[derive(Subcommand)]
pub enum Command {
    /// Make, change and delete brokers
    Broker(Family<brokers::BrokerCommand>),
    /// Make, limit and suspend the portal's accounts, and sign in to them
    Account(Family<accounts::Command>),
    /// Show the plans
    Plan(Family<brokers::PlanCommand>),
    /// Show what a broker has used, by month or by hour
    Usage(Single<brokers::UsageArgs>),
    /// Make, change and revoke credentials
    Credential(Family<credentials::Command>),
    /// Keep out addresses and client ids
    Ban(Family<bans::Command>),
    /// Look at clients, and kick, purge or delete them
    Client(Family<queues::ClientCommand>),
    /// Look at shared groups, and purge or delete them
    Group(Family<queues::GroupCommand>),
    /// Say what is wrong with a client, and what has happened to it
    Why(Single<diagnose::WhyArgs>),
    /// Say who would get a message on a topic, and who would not and why, without publishing
    Explain(Single<diagnose::ExplainArgs>),
    /// Watch packets, and what becomes of each message
    Trace(Single<diagnose::TraceArgs>),
    /// Show how many messages were delivered, are pending, or were dropped and why
    Ledger(ServerArgs),
    /// Browse and delete retained messages
    Retained(Family<messages::RetainedCommand>),
    /// Publish a message as the operator, without an MQTT credential
    Publish(Single<messages::PublishArgs>),
    /// Look at the cluster
    Cluster(Family<cluster::Command>),
    /// Copy the whole server to a file, while it runs
    Backup(Single<backup::BackupArgs>),
}

#[derive(Args)]
pub struct Family<C: Subcommand> {
    #[command(subcommand)]
    command: C,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(Args)]
pub struct Single<A: Args> {
    #[command(flatten)]
    args: A,
    #[command(flatten)]
    server: ServerArgs,
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Broker(Family { command, server }) => command.run(&Api::new(server)?),
        Command::Account(Family { command, server }) => command.run(&Api::new(server)?),
        Command::Plan(Family { command, server }) => command.run(&Api::new(server)?),
        Command::Usage(Single { args, server }) => args.run(&Api::new(server)?),
        Command::Credential(Family { command, server }) => command.run(&Api::new(server)?),
        Command::Ban(Family { command, server }) => command.run(&Api::new(server)?),
        Command::Client(Family { command, server }) => command.run(&Api::new(server)?),
        Command::Group(Family { command, server }) => command.run(&Api::new(server)?),
        Command::Why(Single { args, server }) => args.run(&Api::new(server)?),
        Command::Explain(Single { args, server }) => args.run(&Api::new(server)?),
        Command::Trace(Single { args, server }) => args.run(&Api::new(server)?),
        Command::Ledger(server) => diagnose::ledger(&Api::new(server)?),
        Command::Retained(Family { command, server }) => command.run(&Api::new(server)?),
        Command::Publish(Single { args, server }) => args.run(&Api::new(server)?),
        Command::Cluster(Family { command, server }) => command.run(&Api::new(server)?),
        Command::Backup(Single { args, server }) => args.run(&Api::new(server)?),
    }
}

/// Deletes a broker or an account. At a terminal, its name has to be typed first unless `yes`.
fn delete_whole(api: &Api, kind: &str, name: &str, yes: bool) -> Result<()> {
    let path = api::path(&[&format!("{kind}s"), name]);
    if !yes && stdin().is_terminal() {
        api.get(&path)?;
        note(format_args!("This deletes the {kind} {name} and all that it holds. Type its name to go on:"));
        ensure!(
            stdin().lines().next().transpose()?.is_some_and(|line| line.trim() == name),
            "nothing was deleted"
        );
    }
    api.delete(&path).map(|answer| api.confirm(&answer, format_args!("Deleted the {kind} {name}.")))
}

/// Reads a time such as `30m` or `7d`, or a number of seconds.
fn seconds(text: &str) -> Result<u64, &'static str> {
    let parsed = text.parse().ok().or_else(|| Some(humantime::parse_duration(text).ok()?.as_secs()));
    parsed.ok_or("write a time like 90s, 30m or 7d")
}
