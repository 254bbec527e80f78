//! Delivers invalidations, now or as soon as Redis is back.

use super::{Removal, delivery::deliver, log::Owed, remote::Remote};
use crate::{
    coherence::News,
    entry::new_token,
    key::Name,
    redis::{Answer, Unavailable},
    stats::RedisHealth,
};
use futures_util::future::join_all;
use std::{slice::from_ref, time::Duration};

/// How many bytes of names are on the wire at once. Reads and the heartbeat wait behind them.
const WINDOW_BYTES: usize = 128 << 10;
/// What a name's framing and reply count for.
const BYTES_BESIDE_NAME: usize = 16;
const WORTH_OVERLAPPING: usize = 64;

/// Splits `items` into runs that fit a window, or that hold a single one.
fn windows<T>(mut items: &[T], name_of: fn(&T) -> &Name) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let fits = |item: &&T| {
            bytes += name_of(item).len() + BYTES_BESIDE_NAME;
            bytes <= WINDOW_BYTES
        };
        items.split_off(..items.iter().take_while(fits).count().max(1))
    })
}

/// Queues what is left when dropped, so that a cancelled call loses nothing.
struct Outstanding<'a> {
    remote: &'a Remote,
    names: &'a [Name],
    removal: Removal,
}

impl Drop for Outstanding<'_> {
    fn drop(&mut self) {
        if !self.names.is_empty() {
            give_up(self.remote, self.names, self.removal);
        }
    }
}

/// On an error, what was not delivered is queued. `drop_copies` does not wait for a reply, which may
/// be slow to come.
pub(super) async fn send(
    remote: &Remote,
    names: &[Name],
    removal: Removal,
    drop_copies: impl FnOnce(),
) -> Answer<()> {
    let drop_copies = async {
        // Dropping many takes about as long as Redis takes to delete them, so the two overlap.
        if names.len() > WORTH_OVERLAPPING {
            tokio::task::yield_now().await;
        }
        drop_copies();
    };
    tokio::join!(biased; drop_copies, send_in_windows(remote, names, removal)).1
}

async fn send_in_windows(remote: &Remote, names: &[Name], removal: Removal) -> Answer<()> {
    let mut outstanding = Outstanding { remote, names, removal };
    let mut outcome = Ok(());
    for window in windows(names, |name| name) {
        remote.log.sending(window, remote.redis.clock.now());
        // Many names are filed while Redis deletes them.
        let file = async {
            if window.len() > WORTH_OVERLAPPING {
                tokio::task::yield_now().await;
                remote.log.file();
            }
        };
        let (delivered, ()) = tokio::join!(biased; deliver(remote, window, removal), file);
        for (name, _) in window.iter().zip(delivered).filter(|(_, delivered)| !delivered) {
            give_up(remote, from_ref(name), removal);
            outcome = Err(Unavailable);
        }
        outstanding.names = &outstanding.names[window.len()..];
    }
    outcome
}

/// From here on, reads of these names avoid Redis. Then go the copies that earlier reads made.
fn give_up(remote: &Remote, names: &[Name], removal: Removal) {
    remote.log.failed(names, removal);
    remote.coherence.changed(names.iter().map(|name| &name[..]), News::Invalidation);
}

/// Sends the queue once.
async fn replay(remote: &Remote) {
    inquire(remote).await;
    let mut queued = remote.log.undelivered();
    queued.retain(|(name, _)| remote.redis.is_linked(name));
    let salt = new_token();
    for window in windows(&queued, |(name, _)| name) {
        redeliver(remote, window, salt).await;
    }
}

/// Sends what is queued for `names`, and returns whether Redis can now be asked about them.
pub(super) async fn catch_up(remote: &Remote, names: impl Iterator<Item = &Name>) -> bool {
    inquire(remote).await;
    remote.redis.health() != RedisHealth::Down
        && redeliver(remote, &remote.log.owed(names), new_token()).await
}

/// A flush undoes no invalidation, but a demoted primary that takes its successor's data may.
/// Redis announces both alike. A primary that is down is checked when it returns.
async fn inquire(remote: &Remote) {
    let _alone = remote.log.inquiry.lock().await;
    let doubts @ 1.. = remote.log.doubts() else { return };
    if !remote.redis.has_same_history().await {
        remote.log.replay_recent(|_| true, || ());
    }
    remote.log.dispel(doubts);
}

/// Returns whether all were delivered.
async fn redeliver(remote: &Remote, queued: &[(Name, Owed)], salt: u64) -> bool {
    let settle = |(name, owed): &(Name, Owed)| {
        remote.log.settle(name, owed.serial, remote.redis.clock.now());
    };
    let (mut deletions, refreshes): (Vec<_>, Vec<_>) =
        queued.iter().partition(|(_, owed)| owed.removal == Removal::Delete);
    let each = refreshes.into_iter().map(|item @ (name, owed)| async move {
        (item, deliver(remote, from_ref(name), owed.removal.replayed(salt)).await[0])
    });
    for (item, delivered) in join_all(each).await {
        // A full Redis can still delete.
        if delivered { settle(item) } else { deletions.push(item) }
    }
    let names = Vec::from_iter(deletions.iter().map(|(name, _)| name.clone()));
    let delivered = deliver(remote, &names, Removal::Delete).await;
    deletions.iter().zip(&delivered).filter(|(_, it)| **it).for_each(|(item, _)| settle(item));
    !delivered.contains(&false)
}

pub(super) async fn keep_replaying(remote: Remote) {
    let Remote { redis, log, .. } = &remote;
    loop {
        let rest = Duration::from_millis(if log.backlog() > 0 { 500 } else { 5000 });
        let _ = tokio::time::timeout(rest, log.changed.notified()).await;
        if redis.health() == RedisHealth::Up {
            log.forget_old(redis.clock.now());
        }
        if redis.health() != RedisHealth::Down {
            replay(&remote).await;
        }
        if log.backlog() > 0 {
            // Each new failure wakes this task, and must not have the whole queue tried again.
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}
