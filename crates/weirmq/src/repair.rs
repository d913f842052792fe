//! `weirmq repair`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::Args;
use weirmq_store::{DataDir, Disk, MetadataStore};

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
        print_out(format_args!("The log in {} is whole. Nothing was changed.", folder.display()));
        return check_metadata_store(disk);
    }
    print_out("Could not be saved:");
    for loss in &report.losses {
        print_out(format_args!("  {loss}"));
    }
    if report.orphaned_messages > 0 {
        print_out(format_args!("  {} messages whose session or group was lost", report.orphaned_messages));
    }
    for path in &report.kept {
        print_out(format_args!("The damaged file is kept as {}", path.display()));
    }
    print_out(format_args!(
        "{} sessions and groups remain, with {} messages. Where the record of a delivery or deletion was \
         lost, that message or session comes back.",
        report.queues, report.messages
    ));
    check_metadata_store(disk)
}

/// Damage to the metadata store cannot be repaired. It is reported here, because it would stop the next
/// start.
fn check_metadata_store(disk: Arc<dyn Disk>) -> Result<()> {
    if disk.path("directory.redb").exists() {
        MetadataStore::open(disk)?;
    }
    Ok(())
}
