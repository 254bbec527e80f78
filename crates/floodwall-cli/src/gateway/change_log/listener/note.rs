//! What a listener tells the fleet, as the checkpoint of its election.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use floodwall::Checkpoint;
use serde::{Deserialize, Serialize};

use crate::gateway::change_log::event::Position;

/// Stands for all of a cache's config that decides what a commit does to it.
pub type Fingerprint = u64;
/// Stands for the part of the catalog that a cache's rules came from.
pub type CatalogHash = u32;
pub type Covered = Arc<BTreeMap<Fingerprint, CatalogHash>>;

/// In these caches, every commit up to `position` has been invalidated. It stays true whoever
/// leads, so any listener may go on from it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Coverage {
    pub position: Position,
    pub caches: Covered,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Idle,
    Attaching,
    /// It reads on from there, and waits for another listener to cover what came before.
    Inheriting(Position),
    Listening,
}

impl Phase {
    pub fn is_attached(&self) -> bool {
        matches!(self, Self::Inheriting(_) | Self::Listening)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Note {
    /// As `host:pid`.
    pub process: String,
    pub phase: Phase,
    pub fault: Option<String>,
    /// Redis has it. A failover may undo it, unless this listener lives to replay it.
    pub delivered: Option<Coverage>,
    /// The commits in `delivered` include all that were made before this.
    #[serde(skip)]
    pub as_of: Option<Instant>,
    /// It outlasts a failover.
    pub durable: Option<Coverage>,
}

impl Note {
    pub fn to_checkpoint(&self) -> Checkpoint {
        Checkpoint { data: serde_json::to_vec(self).unwrap_or_default(), as_of: self.as_of }
    }

    /// Every commit before this instant has been invalidated in the cache.
    pub fn as_of_cache(&self, cache: Fingerprint) -> Option<Instant> {
        self.as_of
            .filter(|_| self.delivered.as_ref().is_some_and(|it| it.caches.contains_key(&cache)))
    }
}

/// Another gateway's note. Its phase is `Idle` if that gateway is gone.
#[derive(Clone, Debug, Default)]
pub struct Peer {
    /// It leads the gateways that follow the same caches as this one.
    pub has_our_seat: bool,
    pub note: Note,
}

impl Peer {
    /// `None` for a note that another release wrote in another form.
    pub fn read(peer: &floodwall::Peer) -> Option<Self> {
        let mut note: Note = serde_json::from_slice(&peer.checkpoint.data).ok()?;
        note.as_of = peer.checkpoint.as_of;
        if !peer.is_live {
            note.phase = Phase::Idle;
        }
        Some(Self { has_our_seat: peer.is_rival && peer.is_leader, note })
    }
}
