//! What an operator does in a scenario.

use std::sync::Arc;

use weirmq_engine::{Action, CredentialId, Effect, Holdings, Pass, Plan, Rule, Rules, State, Totals};

use crate::Sim;

impl Sim {
    pub fn set_plan(&self, plan: Plan) {
        self.world().change_policy(|policy| policy.plan = plan);
    }

    pub fn set_state(&self, state: State) {
        self.world().change_policy(|policy| policy.state = state);
    }

    pub fn set_pass(&self, credential: u64, pass: Pass) {
        self.world().change_policy(|policy| policy.set_pass(CredentialId(credential), pass));
    }

    /// Makes or changes a credential, whose username is `user`. Rules are written like `allow publish a/#`.
    pub fn grant(&self, credential: u64, rules: &[&str]) {
        let rule = |text: &&str| {
            let [effect, action, filter] = text.split(' ').collect::<Vec<_>>()[..] else {
                panic!("three words: {text}")
            };
            let effect = if effect == "allow" { Effect::Allow } else { Effect::Deny };
            let action = match action {
                "publish" => Action::Publish,
                "subscribe" => Action::Subscribe,
                _ => Action::All,
            };
            Rule::new(effect, action, filter).expect("a valid rule")
        };
        let rules = Rules { username: "user".into(), list: rules.iter().map(rule).collect() };
        self.set_pass(credential, Pass { rules: Some(Arc::new(rules)), ..Pass::default() });
    }

    pub fn revoke(&self, credential: u64) {
        self.world().change_policy(|policy| policy.revoke(CredentialId(credential)));
    }

    pub fn totals(&self) -> Totals {
        self.world().broker.totals()
    }

    pub fn holdings(&self) -> Holdings {
        self.world().broker.holdings()
    }

    /// Checks that this gives back all that the broker was charged for, whatever state it was in.
    pub fn delete_broker(&self) {
        let mut world = self.world();
        if world.workers() == 0 || world.failure.is_some() || world.is_store_frozen {
            return;
        }
        world.frozen.clear();
        world.change_policy(|policy| policy.state = State::Deleted);
        assert_eq!((world.broker.holdings(), world.broker.route_count()), (Holdings::default(), 0));
        assert_eq!((world.host.memory.used(), world.ledger().pending), (0, 0));
        assert!(world.ledger().is_balanced(), "{:?}", world.ledger());
        assert_eq!(world.broker.totals().ledger, world.ledger());
        assert!(world.operate(|shard, _| shard.is_finished()).into_iter().all(|is_finished| is_finished));
    }
}
