//! Whether loads see a commit. The log has it before any other session does.

use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::Deserialize;

/// A place in the write-ahead log.
pub type Lsn = u64;

/// On a replica, the timeline is the newest that it is known to have reached.
pub const VIEWPOINT: &str = "SELECT
    (SELECT system_identifier::text FROM pg_control_system()) AS cluster,
    current_database() AS database,
    extract(epoch FROM pg_postmaster_start_time())::text AS started,
    CASE WHEN pg_is_in_recovery()
        THEN greatest((SELECT timeline_id FROM pg_control_checkpoint()),
            (SELECT min_recovery_end_timeline FROM pg_control_recovery()))
        ELSE ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int
    END AS timeline,
    CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() - '0/0' END AS replayed,
    pg_snapshot_xmin(snapshot)::text::numeric AS oldest_running,
    pg_snapshot_xmax(snapshot)::text::numeric AS after_last_ended,
    ARRAY(SELECT pg_snapshot_xip(snapshot)::text::numeric) AS running,
    (age('3'::xid)::bigint + 3) & 4294967295 AS next_xid
    FROM pg_current_snapshot() snapshot";

/// Which server answered, and what a query there sees.
#[derive(Debug, Default, Deserialize)]
pub struct Viewpoint {
    cluster: String,
    database: String,
    started: String,
    timeline: u32,
    /// Only on a replica.
    pub replayed: Option<Lsn>,
    oldest_running: u64,
    after_last_ended: u64,
    running: Vec<u64>,
    pub next_xid: u32,
}

#[derive(Debug)]
pub struct Mark {
    /// The server whose log has it.
    pub source: Arc<Viewpoint>,
    pub end: Lsn,
    pub transactions: Transactions,
}

/// The log names a top-level transaction, and its subtransactions become visible with it.
#[derive(Clone, Copy, Debug)]
pub enum Transactions {
    One(u32),
    AllBefore(u32),
}

impl Viewpoint {
    /// It has the time of the start too, as a server restored from a disk image writes other
    /// commits at the same places of the same timeline. No temporary slot outlives a restart.
    pub fn history(&self) -> String {
        format!("{}/{}/{}/{}", self.cluster, self.timeline, self.started, self.database)
    }

    pub fn has_no_open_write(&self) -> bool {
        self.oldest_running as u32 == self.next_xid
    }

    /// Fails unless this is `source` itself, or a physical replica of it.
    pub fn require_copy_of(&self, source: &Self) -> Result<()> {
        ensure!(
            self.cluster == source.cluster && self.database == source.database,
            "loads read another database than the one whose change log is read"
        );
        let is_current = match self.replayed {
            Some(_) => self.timeline <= source.timeline,
            None => self.history() == source.history(),
        };
        ensure!(is_current, "loads read a server that does not follow the change log's server");
        Ok(())
    }

    pub fn sees(&self, mark: &Mark) -> Result<bool> {
        self.require_copy_of(&mark.source)?;
        Ok(match (self.replayed, mark.transactions) {
            // A replica's snapshot lists no running transaction, but replay makes a commit visible.
            (Some(replayed), _) => replayed >= mark.end,
            (None, Transactions::One(xid)) => {
                precedes(xid, self.after_last_ended as u32)
                    && self.running.iter().all(|&running| running as u32 != xid)
            }
            (None, Transactions::AllBefore(xid)) => !precedes(self.oldest_running as u32, xid),
        })
    }
}

/// The log's transaction ids have 32 bits, and wrap around.
fn precedes(xid: u32, other: u32) -> bool {
    (xid.wrapping_sub(other) as i32) < 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transaction_ids_are_compared_across_a_wraparound() {
        let epoch = 7 << 32;
        let viewpoint = Viewpoint {
            oldest_running: epoch - 2,
            after_last_ended: epoch + 5,
            running: vec![epoch - 2, epoch + 3],
            ..Viewpoint::default()
        };
        let sees = |transactions| {
            viewpoint.sees(&Mark { source: Arc::default(), end: 0, transactions }).unwrap()
        };
        let ids = [u32::MAX - 2, u32::MAX - 1, u32::MAX, 3, 4, 5];
        assert_eq!(ids.map(Transactions::One).map(sees), [true, false, true, false, true, false]);
        assert!(sees(Transactions::AllBefore(u32::MAX - 1)) && !sees(Transactions::AllBefore(3)));
    }
}
