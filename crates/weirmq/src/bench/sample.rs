//! Samples of the time, and of the broker's CPU time and memory where its process is known.

use std::fs;
use std::time::Instant;

use anyhow::{Context, Result};

#[derive(Clone, Copy)]
pub struct Sample {
    pub at: Instant,
    pub process: Option<Usage>,
}

#[derive(Clone, Copy)]
pub struct Usage {
    pub cpu_seconds: f64,
    pub resident_bytes: f64,
}

impl Sample {
    pub fn cpu_seconds_since(&self, start: &Self) -> Option<f64> {
        Some(self.process?.cpu_seconds - start.process?.cpu_seconds)
    }

    pub fn take(pid: Option<u32>) -> Result<Self> {
        let read = |pid| {
            usage(pid)
                .with_context(|| format!("cannot read /proc/{pid}; --pid needs a running process on Linux"))
        };
        Ok(Self { process: pid.map(read).transpose()?, at: Instant::now() })
    }
}

fn usage(pid: u32) -> Option<Usage> {
    let first_number = |text: &str| text.split_whitespace().next()?.parse::<f64>().ok();
    // Each thread's `schedstat` starts with its time on a CPU, in nanoseconds.
    let threads = fs::read_dir(format!("/proc/{pid}/task")).ok()?.flatten();
    let nanoseconds =
        threads.filter_map(|thread| first_number(&fs::read_to_string(thread.path().join("schedstat")).ok()?));
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kibibytes = first_number(status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?)?;
    Some(Usage { cpu_seconds: nanoseconds.sum::<f64>() / 1e9, resident_bytes: kibibytes * 1024.0 })
}
