//! What the server needs to know about the machine that it runs on.

use std::net::IpAddr;

use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessesToUpdate, System};

pub fn host_name() -> String {
    System::host_name().unwrap_or_default()
}

/// The machine's memory, or the limit of this process's cgroup if that is lower. Containers and systemd's
/// `MemoryMax=` set such a limit.
pub fn memory_limit() -> Result<u64, sysinfo::Error> {
    let pid = Pid::from_u32(std::process::id());
    let mut system = System::new()?;
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
    let cgroup = system.process(pid).and_then(Process::cgroup_limits);
    Ok(cgroup.map_or(system.total_memory(), |limits| limits.total_memory))
}

/// The address itself or, for a wildcard, those of this machine that it covers. Loopback comes last.
pub fn reachable_at(bound: IpAddr) -> Vec<IpAddr> {
    if !bound.is_unspecified() {
        return vec![bound];
    }
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let usable =
        interfaces.iter().filter(|interface| !interface.is_link_local()).map(if_addrs::Interface::ip);
    let mut addresses: Vec<_> = usable.filter(|ip| bound.is_ipv6() || ip.is_ipv4()).collect();
    addresses.sort_by_key(|ip| (ip.is_loopback(), *ip));
    addresses.dedup();
    if addresses.is_empty() { vec![bound] } else { addresses }
}
