//! What an operator does in a scenario.

use std::sync::Arc;

use weirmq_engine::{
    Broker, BrokerState, CredentialId, Permissions, Plan, Policy, ResourceUsage, Shard, SubjectPermissions,
    Time, Totals,
};

use crate::logins::parse_rules;
use crate::{Sim, Work};

impl Sim {
    pub fn broker(&self) -> Arc<Broker> {
        Arc::clone(self.server().broker(self.tenant))
    }

    pub fn change_policy(&self, change: impl FnOnce(&mut Policy)) {
        self.server().change_policy(self.tenant, change);
    }

    /// Runs a task on each shard, and returns the results.
    pub fn on_each_shard<T>(&self, task: impl FnMut(&mut Shard, Time) -> T) -> Vec<T> {
        self.server().on_each_shard(self.tenant, task)
    }

    pub fn work(&self) -> Work {
        self.server().work(self.tenant)
    }

    pub fn set_plan(&self, plan: Plan) {
        self.change_policy(|policy| policy.plan = plan);
    }

    pub fn set_state(&self, state: BrokerState) {
        self.change_policy(|policy| policy.state = state);
    }

    pub fn set_permissions(&self, credential: u64, permissions: Permissions) {
        self.change_policy(|policy| policy.set_permissions(CredentialId(credential), permissions));
    }

    /// Makes or changes a credential, whose username is `user`.
    pub fn grant(&self, credential: u64, rules: &[&str]) {
        let rules = Some(parse_rules(rules));
        self.set_permissions(
            credential,
            Permissions { username: "user".into(), rules, ..Permissions::default() },
        );
    }

    pub fn set_role(&self, name: &str, rules: &[&str]) {
        self.change_policy(|policy| policy.set_role(name, parse_rules(rules)));
    }

    pub fn set_authenticator(&self, id: u64, permissions: SubjectPermissions) {
        self.change_policy(|policy| policy.set_authenticator(CredentialId(id), permissions));
    }

    pub fn revoke(&self, credential: u64) {
        self.change_policy(|policy| policy.revoke(CredentialId(credential)));
    }

    pub fn totals(&self) -> Totals {
        self.broker().totals()
    }

    pub fn resource_usage(&self) -> ResourceUsage {
        self.broker().resource_usage()
    }

    /// Deletes the broker, and checks that everything it was charged for is released.
    pub fn delete_broker(&self) {
        let mut server = self.server();
        if server.workers() == 0 || server.failure.is_some() || server.is_store_frozen {
            return;
        }
        server.frozen_workers.clear();
        drop(server);
        self.set_state(BrokerState::Deleted);
        assert_eq!((self.resource_usage(), self.broker().route_count()), (ResourceUsage::default(), 0));
        assert!(self.ledger().is_balanced() && self.ledger().pending == 0, "{:?}", self.ledger());
        assert_eq!(self.totals().ledger, self.ledger());
        assert!(
            self.on_each_shard(|shard, _| shard.is_finished()).into_iter().all(|is_finished| is_finished)
        );
    }
}
