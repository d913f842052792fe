use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use tempfile::TempDir;
use weirmq_codec::{Properties, QoS};
use weirmq_engine::{BrokerId, Partition, Plan, Publication, Shard, Time};
use weirmq_store::{DataDir, MetadataChange, MetadataStore, Store};

use crate::error::Result;
use crate::rows::Period;
use crate::{
    AccountRules, AuditEntry, AuditPart, AuditedBroker, Hosting, Metadata, Registry, RegistryWriter,
    ReplicatedMetadata, RowChange, SaveUsage, Timestamp,
};

fn open(plan: Plan, metadata: impl FnOnce(MetadataStore) -> Metadata) -> (Registry, Store, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let hosting = Hosting {
        plans: [("unlimited".into(), plan)].into(),
        default_plan: None,
        listeners: Vec::new(),
        broker_domain: None,
        egress_allow: Vec::new(),
        accounts: AccountRules::default(),
        audit_max_age: Duration::from_secs(90 * 24 * 60 * 60),
    };
    let partition = Partition::new(1, |_, _| {});
    let disk = DataDir::lock(folder.path()).unwrap();
    let (mut store, recovered) = Store::open(disk, Default::default(), &partition, 0).unwrap();
    let metadata = metadata(MetadataStore::open_with_store(&store).unwrap());
    let (registry, _) =
        Registry::open(metadata, &partition, hosting, &mut store, &recovered, Time(0)).unwrap();
    (registry, store, folder)
}

/// A metadata store whose next commit can be held up, inside the store's own lock as on a slow disk.
struct HeldStore {
    local: Arc<MetadataStore>,
    /// Tells that the commit has begun, and waits for leave to finish it.
    hold: Mutex<Option<(Sender<()>, Receiver<()>)>>,
}

impl ReplicatedMetadata for HeldStore {
    fn commit(&self, changes: Vec<MetadataChange>) -> Result<()> {
        let last = std::iter::from_fn(|| {
            let (begun, released) = self.hold.lock().take()?;
            begun.send(()).unwrap();
            // If the test fails, dropping its sender releases the commit.
            let _ = released.recv();
            None
        });
        Ok(self.local.commit(changes.into_iter().chain(last))?)
    }

    fn fetch(&self) -> Result<()> {
        Ok(())
    }

    fn take_remote_commits(&self) -> Vec<Vec<RowChange>> {
        Vec::new()
    }
}

/// If a read waited for the write, this would never end.
#[test]
fn reads_complete_while_a_write_to_the_metadata_store_is_blocked() {
    let mut held = None;
    let (registry, _store, _folder) = open(Plan::UNLIMITED, |store| {
        let local = Arc::new(store);
        let store = held.insert(Arc::new(HeldStore { local: Arc::clone(&local), hold: Mutex::new(None) }));
        Metadata::replicated(local, Arc::clone(store) as _)
    });
    let (begin, begun) = channel();
    let (release, released) = channel();
    *held.unwrap().hold.lock() = Some((begin, released));
    let create = || registry.write().create_broker("new", None, None).is_ok();

    thread::scope(|scope| {
        let release = release;
        let first = scope.spawn(create);
        begun.recv().unwrap();
        let second = scope.spawn(create);

        assert!(registry.read().brokers().contains("default"));
        assert!(registry.auth_index().broker("default").is_some());
        // What is not yet durable is not visible.
        assert!(!registry.read().brokers().contains("new"));
        assert!(registry.auth_index().broker("new").is_none());

        release.send(()).unwrap();
        // The second writer checks the name only after the first has finished.
        assert_eq!([first.join().unwrap(), second.join().unwrap()], [true, false]);
    });
    assert!(registry.read().brokers().contains("new"));
}

#[test]
fn a_new_month_starts_from_nothing_and_old_hours_are_forgotten() {
    let (registry, _store, _folder) =
        open(Plan { monthly_traffic: 150, ..Plan::UNLIMITED }, Metadata::single);
    let mut writer = registry.write();
    let mut shard = Shard::new(Arc::clone(writer.brokers().get("default").unwrap().broker()), 0);
    let mut publish = || {
        let message = Publication {
            topic: "t",
            payload: &[0; 99],
            qos: QoS::AtMostOnce,
            retain: false,
            expiry: None,
            properties: Properties::NONE,
        };
        let outcome = shard.admin(Time(0)).publish(&message, &mut Default::default());
        shard.end_turn();
        matches!(outcome, std::task::Poll::Ready(Ok(_)))
    };
    let at = |text: &str| serde_json::from_value::<Timestamp>(text.into()).unwrap();
    let used = |writer: &mut RegistryWriter, period, now| -> Vec<_> {
        writer
            .usage(BrokerId::DEFAULT, period, at(now))
            .unwrap()
            .iter()
            .map(|row| (row.total.start, row.total.bytes_in))
            .collect()
    };

    writer.record_usage(at("2090-01-31T22:59:00Z"), SaveUsage::Yes).unwrap();
    assert!(publish());
    writer.record_usage(at("2090-01-31T23:00:00Z"), SaveUsage::No).unwrap();
    assert_eq!([publish(), publish()], [true, false]);
    writer.record_usage(at("2090-02-01T00:00:01Z"), SaveUsage::Yes).unwrap();
    assert!(publish());
    let now = "2090-02-01T00:30:00Z";
    let (february, january) = (at("2090-02-01T00:00:00Z"), at("2090-01-01T00:00:00Z"));
    assert_eq!(used(&mut writer, Period::Month, now), [(february, 100), (january, 200)]);
    let hours = [(february, 100), (at("2090-01-31T23:00:00Z"), 100), (at("2090-01-31T22:00:00Z"), 100)];
    assert_eq!(used(&mut writer, Period::Hour, now), hours);

    let later = "2090-06-01T00:00:00Z";
    writer.record_usage(at(later), SaveUsage::Yes).unwrap();
    assert_eq!(used(&mut writer, Period::Hour, later), [(at(later), 0)]);
    assert_eq!(used(&mut writer, Period::Month, later).len(), 3);
}

#[test]
fn the_audit_log_is_bounded_by_age_and_for_each_account() {
    let (registry, _store, _folder) = open(Plan::UNLIMITED, Metadata::single);
    let now = Timestamp::now();
    for (days, account) in [(91, "ada"), (89, "bob"), (3, "ada"), (2, "ada"), (1, "ada")] {
        registry.audit_log().record(AuditEntry {
            about: None,
            time: now.days_earlier(days),
            account: account.into(),
            token: None,
            address: [127, 0, 0, 1].into(),
            broker: Some(AuditedBroker { id: BrokerId::DEFAULT, name: "default".into() }),
            action: days.to_string(),
        });
    }
    let kept = || {
        let all =
            registry.audit_log().read(&[AuditPart::Broker(BrokerId::DEFAULT)], "", Timestamp::EARLIEST, 9);
        Vec::from_iter(all.unwrap().into_iter().map(|(_, entry)| entry.action))
    };
    assert_eq!(kept(), ["1", "2", "3", "89", "91"]);
    registry.save_audit_log().unwrap();
    registry.delete_old_records(now).unwrap();
    assert_eq!(kept(), ["1", "2", "3", "89"]);
    registry.audit_log().keep_newest_of("ada", 2).unwrap();
    assert_eq!(kept(), ["1", "2", "89"]);

    registry.delete_old_records(now.days_earlier(-90)).unwrap();
    assert!(registry.metadata().read::<serde_json::Value>(crate::rows::AUDIT).unwrap().is_empty());
}

#[test]
fn an_idle_month_of_an_owned_broker_is_recorded_and_outlives_it_with_its_hours_ending_in_time() {
    let (registry, _store, _folder) = open(Plan::UNLIMITED, Metadata::single);
    let mut writer = registry.write();
    writer.create_account("ada", Default::default()).unwrap();
    let id = writer.create_broker("idle", Some("unlimited"), Some("ada")).unwrap().id();
    let now = Timestamp::now();
    writer.record_usage(now.days_earlier(40), SaveUsage::IfNotable).unwrap();
    writer.delete_account("ada").unwrap();

    let owners = |writer: &mut RegistryWriter, period| -> Vec<_> {
        let rows = writer.usage(id, period, now).unwrap();
        rows.iter()
            .map(|row| row.parts().first().map(|part| part.terms.owner.clone().unwrap().name))
            .collect()
    };
    assert_eq!(owners(&mut writer, Period::Month), [Some("ada".into()), Some("ada".into())]);
    writer.forget_hours_of_deleted(now.days_earlier(-61)).unwrap();
    assert!(!owners(&mut writer, Period::Hour).is_empty());
    writer.forget_hours_of_deleted(now.days_earlier(-63)).unwrap();
    assert!(owners(&mut writer, Period::Hour).is_empty());
    assert_eq!(owners(&mut writer, Period::Month).len(), 2);
}
