//! A connector's row, and what has been made from it.

use std::sync::Arc;

use weirmq_connectors::Connector;
use weirmq_outbound::Reach;

use crate::error::Result;
use crate::rows::ConnectorRow;

#[derive(Clone)]
pub struct ConnectorEntry {
    pub row: ConnectorRow,
    pub connector: Arc<Connector>,
}

impl ConnectorEntry {
    /// Fails if the settings are not usable.
    pub(crate) fn new(row: ConnectorRow) -> Result<Self> {
        let connector = Connector::new(
            row.id,
            &row.name,
            &row.settings,
            &row.former_routes,
            Reach::new(row.is_operators),
        )?;
        Ok(Self { row, connector: Arc::new(connector) })
    }
}
