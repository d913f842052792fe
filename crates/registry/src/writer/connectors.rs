//! Making, changing and deleting connectors.

use weirmq_connectors::Settings;
use weirmq_outbound::Reach;

use super::draft::Draft;
use super::{Author, RegistryWriter};
use crate::error::{Error, Result};
use crate::names::check_item_name;
use crate::rows::ConnectorRow;
use crate::secrets::random_id;
use crate::state::ConnectorEntry;
use crate::timestamp::Timestamp;

impl RegistryWriter<'_> {
    pub fn set_connector(
        &mut self,
        broker: &str,
        name: &str,
        settings: Settings,
        author: Author,
    ) -> Result<()> {
        self.change_broker(broker, |draft| draft.set_connector(name, settings, author))
    }

    /// Its queue is deleted with it.
    pub fn delete_connector(&mut self, broker: &str, name: &str) -> Result<()> {
        self.change_broker(broker, |draft| {
            draft.connectors.get(name).ok_or(Error::NotFound("connector"))?;
            draft.connectors.remove(name);
            Ok(())
        })
    }
}

impl Draft<'_> {
    /// One that is replaced keeps its id, and so its queue.
    pub fn set_connector(&mut self, name: &str, mut settings: Settings, author: Author) -> Result<()> {
        check_item_name(name)?;
        settings.normalize()?;
        let old_row = self.state.connectors().of(self.broker.id).get(name).map(|old| &old.row);
        if let Some(same) = old_row.filter(|old| old.settings == settings) {
            self.connectors.set(name, same.clone());
            return Ok(());
        }
        let only_pauses =
            |old: &ConnectorRow| old.settings == Settings { paused: old.settings.paused, ..settings.clone() };
        let is_operators = match old_row {
            Some(old) if only_pauses(old) => old.is_operators,
            // The operator does not vouch for an account's host by changing something else.
            Some(old) if settings.reaches_only_places_of(&old.settings) => {
                old.is_operators && author == Author::Operator
            }
            _ => author == Author::Operator,
        };
        if !old_row.is_some_and(only_pauses) {
            let allowed = &self.state.hosting().egress_allow;
            for host in settings.hosts() {
                Reach::new(is_operators)
                    .check_host(&host, allowed)
                    .map_err(|error| Error::invalid("url", error))?;
            }
        }
        let former_routes = old_row.map(|old| old.former_routes.after_change(&old.settings, &settings));
        let ConnectorEntry { row, .. } = ConnectorEntry::new(ConnectorRow {
            broker: self.broker.id,
            id: old_row.map_or_else(random_id, |old| old.id),
            name: name.into(),
            settings,
            former_routes: former_routes.unwrap_or_default(),
            generation: old_row.map_or(0, |old| old.generation.wrapping_add(1)),
            is_operators,
            created_at: old_row.map_or_else(Timestamp::now, |old| old.created_at),
        })?;
        self.connectors.set(name, row);
        Ok(())
    }
}
