//! One connector whose settings have been checked.

use std::convert::Infallible;
use std::sync::Arc;

use weirmq_codec::QoS;
use weirmq_codec::topic::Filter;
use weirmq_engine::{Broker, CONNECTOR_PREFIX, ConnectorSession, CredentialId, QueuedQos0};
use weirmq_outbound::{Dialler, Reach};

use crate::bridge::{Bridge, FormerRoutes};
use crate::local::Local;
use crate::message::Message;
use crate::settings::{Checked, ConnectorType, Settings, check_local_filter, invalid};
use crate::sink::{PostgresTarget, WebTarget};
use crate::status::{Backoff, Failure, State, Status, presentable};

pub struct Connector {
    id: CredentialId,
    session: ConnectorSession,
    is_paused: bool,
    secrets: Vec<String>,
    target: Target,
}

enum Target {
    Mqtt(Box<Bridge>),
    Http(Box<WebTarget>),
    Postgres(Box<PostgresTarget>),
}

impl Connector {
    pub fn new(
        id: CredentialId,
        name: &str,
        settings: &Settings,
        former_routes: &FormerRoutes,
        reach: Reach,
    ) -> Checked<Self> {
        settings.check_members()?;
        let target = match settings.kind {
            ConnectorType::Mqtt => Target::Mqtt(Box::new(Bridge::new(settings, id.0, former_routes, reach)?)),
            ConnectorType::Http => Target::Http(Box::new(WebTarget::new(settings, reach)?)),
            ConnectorType::Postgres => Target::Postgres(Box::new(PostgresTarget::new(settings, reach)?)),
        };
        let (filters, is_bridge) = match (&target, &settings.filter) {
            (Target::Mqtt(bridge), _) => (bridge.local_filters(), true),
            (_, Some(filter)) => {
                check_local_filter("filter", filter)?;
                (vec![(filter.clone(), QoS::AtLeastOnce)], false)
            }
            (_, None) => return Err(invalid("filter", "give the topics that it takes, such as sensors/#")),
        };
        let queued_qos0 = match settings.queue_qos0 {
            Some(true) => QueuedQos0::All,
            // The far broker's retained messages would otherwise be wrong after an outage.
            _ if is_bridge => QueuedQos0::Retained,
            _ => QueuedQos0::None,
        };
        let client_id = format!("{CONNECTOR_PREFIX}{name}");
        Ok(Self {
            id,
            session: ConnectorSession { client_id, filters, queued_qos0, gets_retained: is_bridge },
            is_paused: settings.paused == Some(true),
            secrets: settings.secrets(),
            target,
        })
    }

    /// One that is never run, and so needs no key.
    pub fn for_preview(settings: Settings) -> Checked<Self> {
        let mut settings = Settings { certificate: None, ..settings.without_secrets() };
        settings.normalize()?;
        Self::new(CredentialId::ANONYMOUS, "preview", &settings, &FormerRoutes::default(), Reach::new(false))
    }

    pub fn id(&self) -> CredentialId {
        self.id
    }

    pub fn session(&self) -> &ConnectorSession {
        &self.session
    }

    /// What it would send for this message, or why it would not.
    pub fn preview(&self, message: &Message) -> Result<String, String> {
        let matches =
            |(filter, _): &(String, QoS)| Filter::from_pattern(filter).matches(message.topic.as_bytes());
        match &self.target {
            Target::Mqtt(bridge) => bridge.preview(message),
            _ if !self.session.filters.iter().any(matches) => {
                Err("the filter does not match its topic".into())
            }
            Target::Http(target) => target.preview(message),
            Target::Postgres(target) => target.preview(message),
        }
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.is_paused
    }

    pub(crate) fn secrets(&self) -> &[String] {
        &self.secrets
    }

    pub(crate) async fn run(&self, dialler: &Arc<Dialler>, local: &Local) -> Infallible {
        let mut backoff = Backoff::default();
        loop {
            let Err(failure) = match &self.target {
                Target::Mqtt(bridge) => return bridge.run(dialler, local).await,
                Target::Http(target) => target.run(dialler, local).await,
                Target::Postgres(target) => target.run(dialler, local).await,
            };
            backoff.wait(failure, &local.status).await;
        }
    }

    /// Reaches the far side once, and sends it no message. It gives a sentence, or why it has failed.
    pub(crate) async fn test(
        &self,
        dialler: &Arc<Dialler>,
        broker: &Broker,
        status: &Status,
    ) -> Result<String, String> {
        let outcome = match &self.target {
            Target::Mqtt(_) if status.state() == State::Connected => Ok("It is connected.".into()),
            Target::Mqtt(bridge) => bridge.test(dialler, broker).await,
            Target::Http(target) => target.test(dialler).await,
            Target::Postgres(target) => target.test(dialler).await,
        };
        outcome.map_err(|Failure { why, .. }| presentable(&why, &self.secrets))
    }
}
