//! Putting the registry together at a start, and taking on a configuration.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use weirmq_engine::{Broker, BrokerId, BrokerState, Partition, Plan, Policy, Shard, Time};
use weirmq_store::{Recovered, Store};

use super::rows::{self, BanRow, BrokerRow, CredentialRow, ServerRow};
use super::{Books, Hosting, Registry, Rows};
use crate::error::{Error, Result};
use crate::timestamp::Timestamp;
use crate::{DEFAULT_BROKER, SANDBOX_BROKER};

impl Registry {
    /// Makes every broker. With it come the shards of those that had anything in the log.
    pub fn open(
        directory: Rows,
        host: &Arc<Partition>,
        hosting: Hosting,
        store: &mut Store,
        recovered: &Recovered,
        now: Time,
    ) -> Result<(Self, Vec<Vec<Shard>>)> {
        let books =
            Books::open(directory, vec![Arc::clone(host)], hosting, recovered.brokers.keys().copied())?;
        let shards = books.restore(host, store, recovered, now)?;
        Ok((Self::new(books), shards))
    }

    /// Makes every broker of a cluster on `idle`, a host without a lease.
    pub fn join(
        directory: &Rows,
        idle: &Arc<Partition>,
        partitions: usize,
        hosting: &Hosting,
    ) -> Result<Self> {
        loop {
            directory
                .upstream
                .iter()
                .try_for_each(|upstream| upstream.fetch().map(|()| drop(upstream.take_news())))?;
            match Books::open(
                directory.clone(),
                vec![Arc::clone(idle); partitions],
                hosting.clone(),
                [].into_iter(),
            ) {
                Err(Error::Outdated) => {}
                outcome => return outcome.map(Self::new),
            }
        }
    }

    fn new(books: Books) -> Self {
        Self {
            logins: Arc::clone(&books.logins),
            upstream: books.directory.upstream.clone(),
            books: Mutex::new(books),
        }
    }
}

impl Books {
    fn open(
        directory: Rows,
        hosts: Vec<Arc<Partition>>,
        hosting: Hosting,
        in_log: impl Iterator<Item = BrokerId>,
    ) -> Result<Self> {
        let server: ServerRow = rows::read(&directory, rows::SERVER_KEY)?.pop().unwrap_or_default();
        let (brokers, accounts, server_bans, logins, expiries, retired) = Default::default();
        let mut books = Self {
            hosts,
            directory,
            hosting,
            server,
            brokers,
            accounts,
            server_bans,
            logins,
            expiries,
            retired,
        };
        books.load_accounts()?;
        books.load(in_log)?;
        books.configure(books.hosting.clone()).map(|()| books)
    }

    /// The shards of the brokers in a host's log, by broker.
    pub(super) fn restore(
        &self,
        host: &Arc<Partition>,
        store: &mut Store,
        recovered: &Recovered,
        now: Time,
    ) -> Result<Vec<Vec<Shard>>> {
        let live: BTreeMap<_, _> =
            self.brokers.values().map(|hosted| (hosted.row.id, &hosted.broker)).collect();
        let mut shards = Vec::new();
        for (&id, queues) in &recovered.brokers {
            // What a crash has left of a deleted broker is cleared away as it would have been then.
            let deleted = || {
                let mut policy = Policy::new(Plan::UNLIMITED);
                policy.state = BrokerState::Deleted;
                Broker::new(host, id, policy)
            };
            let broker = live.get(&id).map_or_else(deleted, |&broker| Arc::clone(broker));
            shards.push(store.restore(&broker, queues, now)?);
        }
        Ok(shards)
    }

    fn load(&mut self, in_log: impl Iterator<Item = BrokerId>) -> Result<()> {
        let mut brokers: Vec<BrokerRow> = rows::read(&self.directory, rows::BROKERS)?;
        let (known, last) = (brokers.len(), self.server.last_broker_id);
        let new = |id, name, suspended| BrokerRow {
            id,
            name,
            plan: "unlimited".into(),
            suspended,
            created_at: Timestamp::now(),
            owner: None,
        };
        if last == 0 {
            brokers.push(new(BrokerId::DEFAULT, DEFAULT_BROKER.into(), false));
        }
        for id in in_log.filter(|id| id.0 > last.max(BrokerId::DEFAULT.0)) {
            let name = format!("recovered-{}", id.0);
            tracing::warn!(
                "the log holds a broker that directory.redb does not know, so that file has been lost or replaced. \
                 Its sessions and messages are kept as the suspended broker {name}, without credentials"
            );
            brokers.push(new(id, name, true));
        }
        if let Some(newest) = brokers[known..].last() {
            self.server.last_broker_id = newest.id.0;
            let server = rows::put(rows::SERVER_KEY.into(), &self.server);
            self.directory.commit(brokers[known..].iter().map(BrokerRow::put).chain([server]))?;
        }
        let names: BTreeMap<_, _> = brokers.iter().map(|row| (row.id, row.name.clone())).collect();
        for row in brokers {
            check_plan(&row, &self.hosting)?;
            self.host_broker(row)?;
        }
        let name = |id, key| {
            names.get(&id).ok_or_else(|| Error::Unreadable { key, why: "its broker is missing".into() })
        };
        for row in rows::read::<CredentialRow>(&self.directory, rows::CREDENTIALS)? {
            self.install_credential(name(row.broker, row.key())?, row)?;
        }
        let mut bans: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for row in rows::read::<BanRow>(&self.directory, rows::BANS)? {
            let broker =
                (row.broker != rows::WHOLE_SERVER).then(|| name(row.broker, row.key())).transpose()?;
            bans.entry(broker).or_default().push(row);
        }
        bans.into_iter().try_for_each(|(broker, rows)| self.install_bans(broker.map(String::as_str), rows))
    }

    pub(super) fn configure(&mut self, hosting: Hosting) -> Result<()> {
        self.brokers.values().try_for_each(|hosted| check_plan(&hosted.row, &hosting))?;
        let wants_sandbox = hosting.anonymous.iter().flatten().any(|name| name == SANDBOX_BROKER);
        if wants_sandbox && !self.brokers.contains_key(SANDBOX_BROKER) {
            self.create_broker(SANDBOX_BROKER, None, None)?;
            tracing::info!("made the broker {SANDBOX_BROKER}, for anonymous clients");
        }
        let old = std::mem::replace(&mut self.hosting, hosting);
        for hosted in self.brokers.values_mut() {
            let name = plan_name(&hosted.row, &self.hosting);
            let (plan, is_open) = (&self.hosting.plans[name], admits_anonymous(&hosted.row, &self.hosting));
            if old.plans.get(&hosted.plan) != Some(plan) || admits_anonymous(&hosted.row, &old) != is_open {
                hosted
                    .broker
                    .change_policy(|policy| (policy.plan, policy.admits_anonymous) = (plan.clone(), is_open));
            }
            hosted.plan = name.into();
        }
        let had_no_plan = self
            .brokers
            .iter()
            .filter(|(_, hosted)| hosted.is_suspended && !old.plans.contains_key(&hosted.plan));
        for name in Vec::from_iter(had_no_plan.map(|(name, _)| name.clone())) {
            self.enforce(&name)?;
        }
        self.route_anonymous();
        for name in BTreeSet::from_iter(self.hosting.anonymous.iter().flatten()) {
            match self.brokers.get(name) {
                None => tracing::warn!(
                    "a listener refuses anonymous clients until its broker exists: weirmq broker create {name}"
                ),
                Some(hosted) if name != DEFAULT_BROKER && hosted.plan == "unlimited" => tracing::warn!(
                    "anonymous clients have no limits in the broker {name}. To set some: weirmq broker update {name} --plan sandbox"
                ),
                Some(hosted) if let Some(owner) = &hosted.row.owner => {
                    tracing::warn!("anonymous clients join the broker {name}, which the account {owner} owns")
                }
                Some(_) => {}
            }
        }
        Ok(())
    }

    pub(super) fn route_anonymous(&self) {
        let broker = |name: &Option<String>| Some(Arc::clone(&self.brokers.get(name.as_ref()?)?.broker));
        let mut logins = self.logins.write();
        logins.anonymous = self.hosting.anonymous.iter().map(broker).collect();
        logins.origins.clone_from(&self.hosting.origins);
    }
}

pub(super) fn plan_name<'a>(row: &'a BrokerRow, hosting: &'a Hosting) -> &'a str {
    hosting.default_plan.as_ref().filter(|_| row.id == BrokerId::DEFAULT).unwrap_or(&row.plan)
}

pub(super) fn admits_anonymous(row: &BrokerRow, hosting: &Hosting) -> bool {
    hosting.anonymous.iter().flatten().any(|name| *name == row.name)
}

fn check_plan(row: &BrokerRow, hosting: &Hosting) -> Result<()> {
    let (broker, plan) = (&row.name, plan_name(row, hosting));
    match hosting.plans.contains_key(plan) {
        true => Ok(()),
        false => Err(Error::conflict(
            None,
            format_args!(
                "the broker {broker} is on the plan {plan}, which the configuration lacks. Keep [plans.{plan}] until \
                 `weirmq broker update {broker} --plan OTHER` has moved it"
            ),
        )),
    }
}
