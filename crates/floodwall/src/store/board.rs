//! One small key that processes read whole, and replace only if no one else has meanwhile.

use super::{NoRedis, Store};
use crate::{clock::Micros, redis::Calls};

/// A writer must make these first bytes differ from those of every earlier value.
const REVISION_BYTES: usize = 11;

pub(crate) struct BoardRead {
    /// Empty if the key is missing.
    pub bytes: Vec<u8>,
    /// Redis's clock less this process's.
    pub offset: Micros,
}

pub(crate) async fn read_board(store: &Store, name: &[u8]) -> Result<BoardRead, NoRedis> {
    let redis = store.redis()?;
    let get = |calls: &mut Calls| {
        calls.reads = true;
        calls.command("GET");
    };
    let bytes = redis.run(name, get).await?.last_bytes().to_vec();
    Ok(BoardRead { bytes, offset: redis.time_at(name)? - store.clock.now() })
}

/// Returns whether the key was still as it was read.
pub(crate) async fn replace_board(
    store: &Store,
    name: &[u8],
    read: &BoardRead,
    new: &[u8],
    lifetime: Micros,
) -> Result<bool, NoRedis> {
    let revision = &read.bytes[..read.bytes.len().min(REVISION_BYTES)];
    Ok(store.remote()?.replace(name, (0, revision), new, lifetime).await?)
}
