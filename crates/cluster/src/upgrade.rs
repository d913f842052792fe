//! Upgrading a cluster from format 1, whose nodes renewed their leases by rewriting the membership.

use std::time::Duration;

use serde::Deserialize;
use tokio::time::{Instant, sleep};

use crate::FORMAT_VERSION;
use crate::cluster::ClusterStreams;
use crate::error::{Error, Result};
use crate::supervisor::Membership;

/// A lease of format 1 has ended when the membership has not changed for this long.
const OLD_TAKEOVER_TIME: Duration = Duration::from_secs(9);
const POLL: Duration = Duration::from_millis(250);

#[derive(Deserialize)]
struct OldMembership {
    members: Vec<OldMember>,
}

#[derive(Deserialize)]
struct OldMember {
    name: String,
}

/// Each step may be repeated, by this node or another. The logs and the metadata stay as they are.
pub(crate) async fn from_format_1(streams: &mut ClusterStreams, replicas: usize) -> Result<()> {
    let old_end = wait_for_old_nodes(streams).await?;
    streams.leases.create(replicas).await?;
    if let Some(end) = old_end {
        // No old node can read this, so none can renew its lease after it.
        streams.membership.try_append(end, &Membership::new(streams.logs.len()).encode()).await?;
    }
    streams.config.format = FORMAT_VERSION;
    streams.write_config().await?;
    tracing::info!("the cluster is now in format {FORMAT_VERSION}, which earlier releases cannot join");
    Ok(())
}

/// Gives the sequence of the last membership of format 1, or `None` if it has been replaced already.
async fn wait_for_old_nodes(streams: &ClusterStreams) -> Result<Option<u64>> {
    let mut first_seen = None;
    loop {
        let (sequence, Some(bytes)) = streams.membership.newest().await? else { return Ok(Some(0)) };
        if Membership::decode(&bytes, streams.logs.len()).is_some() {
            return Ok(None);
        }
        let OldMembership { members } =
            serde_json::from_slice(&bytes).map_err(|_| streams.membership.stream.foreign(sequence))?;
        let (first_sequence, since) = *first_seen.get_or_insert((sequence, Instant::now()));
        if members.is_empty() {
            return Ok(Some(sequence));
        }
        if sequence != first_sequence {
            let names = Vec::from_iter(members.into_iter().map(|member| member.name)).join(", ");
            return Err(Error::Unusable(format!(
                "nodes of an earlier release are running ({names}), and this one cannot run beside them. Stop them \
                 all, and then start the new ones. Nothing has been changed"
            )));
        }
        if since.elapsed() >= OLD_TAKEOVER_TIME {
            return Ok(Some(sequence));
        }
        sleep(POLL).await;
    }
}
