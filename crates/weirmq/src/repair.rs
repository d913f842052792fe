//! `weirmq repair`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::Args;
use weirmq_store::{DataDir, Disk, MetadataStore, RepairReport};

use crate::config::{Flags, Settings};
use crate::terminal::print_out;

#[derive(Args)]
pub struct RepairArgs {
    /// The data directory of a server that is not running [default: ./weirmq-data]
    #[arg(long, env = "WEIRMQ_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// A configuration file that names it
    #[arg(long, short, env = "WEIRMQ_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn run(args: RepairArgs) -> Result<()> {
    let folder = Settings::load(&Flags::locating(args.config, args.data_dir))?.data_dir;
    let is_data = ["log", "format"].iter().any(|name| folder.join(name).exists());
    ensure!(is_data, "{} is not a data directory. Name the server's with --data-dir", folder.display());
    let disk: Arc<dyn Disk> = DataDir::lock(&folder)?;
    let report = weirmq_store::repair(&disk, weirmq_store::wall_clock())?;
    if report.losses.is_empty() {
        print_no_damage(&folder, &report);
    } else {
        print_losses(&report);
    }
    check_metadata_store(disk)
}

fn print_no_damage(folder: &Path, report: &RepairReport) {
    match &report.torn_tail {
        Some(tail) => print_out(format_args!(
            "The log ends in an unfinished write, which the next start cuts off:\n  {tail}\n\
             A crash leaves that. If something else has shortened or damaged the file, the number of messages \
             lost is unknown. Nothing was changed."
        )),
        None => print_out(format_args!(
            "No damage was found in the log in {}. Nothing was changed.",
            folder.display()
        )),
    }
}

fn print_losses(report: &RepairReport) {
    print_out("Damage found:");
    for loss in &report.losses {
        print_out(format_args!("  {loss}"));
    }
    for path in &report.kept {
        print_out(format_args!("The damaged file is kept as {}", path.display()));
    }
    if report.has_kept_every_record() {
        print_out("Messages lost: none.");
    } else {
        print_out(
            "Messages lost: unknown. Sessions, subscriptions and wills may be lost too. Where the record of a \
             delivery or deletion was lost, that message or session comes back.",
        );
        if report.orphaned_messages > 0 {
            print_out(format_args!(
                "{} readable messages were dropped, because their session or group is gone.",
                report.orphaned_messages
            ));
        }
    }
    print_out(format_args!(
        "{} sessions and groups remain, with {} messages, and {} retained messages.",
        report.queues, report.messages, report.retained_messages
    ));
}

/// Damage to the metadata store cannot be repaired. It is reported here, because it would stop the next
/// start.
fn check_metadata_store(disk: Arc<dyn Disk>) -> Result<()> {
    if disk.path("directory.redb").exists() {
        MetadataStore::open(disk)?;
    }
    Ok(())
}
