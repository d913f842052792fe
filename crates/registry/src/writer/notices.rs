//! Finding the brokers that are near a quota, and whom to tell.

use super::RegistryWriter;
use crate::names::OPERATOR;
use crate::rows::{BrokerRow, MemberRole};
use crate::state::RegistryState;

const NEAR_PERCENT: u64 = 80;

/// A broker has come near a limit of its plan, or has used up its monthly traffic.
pub struct QuotaNotice {
    pub broker: String,
    pub plan: String,
    /// The plan's key.
    pub quota: &'static str,
    pub used: u64,
    pub limit: u64,
    /// The verified addresses of its owner and admins.
    pub recipients: Vec<String>,
}

impl RegistryWriter<'_> {
    /// Each is given once in a month, by the node that runs its broker. A changed limit has notices of its own.
    pub fn take_quota_notices(&mut self) -> Vec<QuotaNotice> {
        let mut notices = Vec::new();
        for entry in self.state.brokers().all().values() {
            let meter = self.own.meters.get_mut(entry.id());
            let Some(plan) = self.state.hosting().plans.get(entry.plan()).filter(|_| meter.runs_here())
            else {
                continue;
            };
            let held = entry.broker().resource_usage();
            let quotas = [
                ("monthly_traffic", meter.month().total.traffic(), plan.monthly_traffic),
                ("max_storage", held.storage, plan.max_storage),
                ("max_connections", held.connections, plan.max_connections),
                ("max_sessions", held.sessions, plan.max_sessions),
                ("max_retained_messages", held.retained, plan.max_retained_messages),
            ];
            for (quota, used, limit) in quotas {
                if used == 0 || u128::from(used) * 100 < u128::from(limit) * u128::from(NEAR_PERCENT) {
                    continue;
                }
                let percent = if quota == "monthly_traffic" && used >= limit { 100 } else { NEAR_PERCENT };
                let name = format!("{quota}:{limit}:{percent}");
                let recipients = recipients(&self.state, entry.row());
                if !recipients.is_empty() && !meter.month().notices.contains(&name) {
                    meter.add_notice(name);
                    let (broker, plan) = (entry.row().name.clone(), entry.plan().into());
                    notices.push(QuotaNotice { broker, plan, quota, used, limit, recipients });
                }
            }
        }
        notices
    }
}

fn recipients(state: &RegistryState, broker: &BrokerRow) -> Vec<String> {
    let admins = broker.members.iter().filter(|(_, member)| member.role == MemberRole::Admin);
    let names =
        [broker.owner.as_deref().unwrap_or(OPERATOR)].into_iter().chain(admins.map(|(name, _)| &**name));
    let accounts = names.filter_map(|name| state.accounts().get(name).ok()).filter(|row| !row.suspended);
    let mut addresses = Vec::from_iter(accounts.filter_map(|row| row.email.clone()));
    addresses.sort();
    addresses.dedup();
    addresses
}
