//! How one listener takes over from another. Pure.
//!
//! 1. The leaver frees the seat, and goes on listening.
//! 2. The successor attaches, and tells the fleet where its stream starts.
//! 3. The leaver passes that start, waits for Redis's replicas, and publishes it as durable.
//! 4. The successor sees that, and covers the caches with no clear. The leaver goes.
//!
//! A listener for another set of caches inherits those that it shares in the same way.

use super::note::{CatalogHash, Coverage, Covered, Fingerprint, Note, Peer, Phase};
use crate::gateway::change_log::event::Position;

/// Where to ask the log to start: at the checkpoint that spares most caches a clear.
pub fn resume_point(notes: &[&Note], wanted: &Covered) -> Option<Position> {
    let offers = notes.iter().filter_map(|note| {
        // One that still listens will make its position durable when we ask.
        let offer = if note.phase.is_attached() { &note.delivered } else { &note.durable };
        let Coverage { position, caches } = offer.as_ref()?;
        let spared = wanted.iter().filter(|(cache, hash)| caches.get(cache) == Some(hash)).count();
        (spared > 0).then_some(((spared, note.as_of), position))
    });
    offers.max_by_key(|(worth, _)| *worth).map(|(_, position)| position.clone())
}

/// Whether the log now ends before a place that had already been read, as after a restore.
/// `end` is where a stream starts that was not resumed, and `notes` are from before it attached.
pub fn is_rewound(notes: &[&Note], end: &Position) -> bool {
    let mut read = notes.iter().flat_map(|note| [&note.delivered, &note.durable]).flatten();
    read.any(|Coverage { position, .. }| position.reaches(end) && position != end)
}

#[derive(Debug, PartialEq)]
pub enum Inheritance {
    Granted,
    /// A live listener can be expected to grant it.
    Expected,
    Refused,
}

/// Whether others answer for a cache's commits up to `start`.
pub fn inheritance(
    notes: &[&Note],
    start: &Position,
    (cache, hash): (Fingerprint, CatalogHash),
) -> Inheritance {
    let position_in = |coverage: &Option<Coverage>| {
        let Coverage { position, caches } = coverage.as_ref()?;
        (caches.get(&cache) == Some(&hash)).then(|| position.clone())
    };
    let grants = |note: &&Note| position_in(&note.durable).is_some_and(|it| it.reaches(start));
    let will_grant = |note: &&Note| {
        note.phase.is_attached()
            && position_in(&note.delivered).is_some_and(|it| it.history == start.history)
    };
    match (notes.iter().any(grants), notes.iter().any(will_grant)) {
        (true, _) => Inheritance::Granted,
        (false, true) => Inheritance::Expected,
        (false, false) => Inheritance::Refused,
    }
}

/// Whether what is delivered should be made durable now, ahead of the replay window: for a
/// successor, or since the durable checkpoint is of no use for some cache.
pub fn needs_confirming(own: &Note, peers: &[Peer]) -> bool {
    let useful = own.delivered.as_ref().filter(|delivered| !delivered.caches.is_empty());
    let Some(Coverage { position, caches }) = useful else { return false };
    let Some(durable) = &own.durable else { return true };
    let is_awaited = |peer: &Peer| match &peer.note.phase {
        Phase::Inheriting(start) => position.reaches(start) && !durable.position.reaches(start),
        _ => false,
    };
    durable.caches != *caches
        || durable.position.history != position.history
        || peers.iter().any(is_awaited)
}

/// Whether some listener is on its way, and would have to clear if we left now.
pub fn is_needed(peers: &[Peer]) -> bool {
    peers.iter().any(|peer| matches!(peer.note.phase, Phase::Attaching | Phase::Inheriting(_)))
}

pub fn has_successor(peers: &[Peer]) -> bool {
    peers.iter().any(|peer| peer.has_our_seat && peer.note.phase == Phase::Listening)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    fn at(offset: u64) -> Position {
        Position { history: "one".into(), offset: (0, offset) }
    }

    fn note(phase: Phase, delivered: u64, durable: u64, caches: &[(u64, u32)]) -> Note {
        let caches: Covered = Arc::new(caches.iter().copied().collect());
        let through = |offset| Some(Coverage { position: at(offset), caches: caches.clone() });
        Note { phase, delivered: through(delivered), durable: through(durable), ..Note::default() }
    }

    #[test]
    fn only_a_durable_checkpoint_of_the_same_cache_catalog_and_log_spares_a_clear() {
        let (live, dead) =
            (note(Phase::Listening, 90, 30, &[(1, 5)]), note(Phase::Idle, 90, 30, &[(1, 5)]));
        assert_eq!(inheritance(&[&dead], &at(30), (1, 5)), Inheritance::Granted);
        assert_eq!(inheritance(&[&dead], &at(31), (1, 5)), Inheritance::Refused);
        assert_eq!(inheritance(&[&live], &at(31), (1, 5)), Inheritance::Expected);
        assert_eq!(inheritance(&[&live], &at(30), (1, 6)), Inheritance::Refused);
        assert_eq!(inheritance(&[&live], &at(30), (2, 5)), Inheritance::Refused);
        let elsewhere = Position { history: "two".into(), ..at(30) };
        assert_eq!(inheritance(&[&live], &elsewhere, (1, 5)), Inheritance::Refused);
    }

    #[test]
    fn a_stream_resumes_where_most_caches_are_spared() {
        let live = note(Phase::Listening, 90, 40, &[(1, 5)]);
        let dead = note(Phase::Idle, 80, 30, &[(1, 5), (2, 5)]);
        let from = |wanted: &[(u64, u32)], notes: &[&Note]| {
            resume_point(notes, &Arc::new(wanted.iter().copied().collect()))
        };
        assert_eq!(from(&[(1, 5), (2, 5)], &[&live, &dead]), Some(at(30)));
        assert_eq!(from(&[(1, 5), (2, 5)], &[&live]), Some(at(90)));
        assert_eq!(from(&[(1, 6)], &[&live, &dead]), None);
    }

    #[test]
    fn a_log_that_ends_before_what_was_read_is_rewound() {
        let dead = note(Phase::Idle, 90, 30, &[]);
        assert_eq!([89, 90, 91].map(|end| is_rewound(&[&dead], &at(end))), [true, false, false]);
    }

    #[test]
    fn a_position_is_confirmed_early_only_once_it_passes_a_successors_start() {
        let own = note(Phase::Listening, 90, 30, &[(1, 5)]);
        let confirms = |start| {
            let note = Note { phase: Phase::Inheriting(at(start)), ..Note::default() };
            needs_confirming(&own, &[Peer { has_our_seat: true, note }])
        };
        assert_eq!([30, 31, 90, 91].map(confirms), [false, true, true, false]);
        assert!(!needs_confirming(&own, &[]));
    }
}
