//! The stored form of an entry: a fixed header, then the encoded value.

mod tag;

pub(crate) use tag::{MAX_RESTORED, Restored, TagRecord};

use crate::clock::{ENDLESS, Micros, SECOND};

pub(crate) const MAX_LEASE: Micros = 300 * SECOND;

pub(crate) const MAGIC: &[u8; 3] = b"FW\x01";
pub(crate) const HEADER_LEN: usize = 65;
/// Where the lease's token starts. Its deadline, `due_at` and `id` follow it.
pub(crate) const LEASE_AT: usize = 4;
pub(crate) const ID_AT: usize = 28;
/// The bit of a lease's token that `refresh` clears, so that the load's result is stored as due.
pub(crate) const UNREFRESHED: u64 = 2;
/// How a tag's record starts. Its token follows.
pub(crate) const TAG_MAGIC: &[u8; 3] = b"FT\x01";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// Only a lease, or the remains of one.
    Empty = 0,
    Value = 1,
    Absent = 2,
    /// The value could not be stored. The header stays so that a `DEL` has something to delete.
    Unstorable = 3,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Times {
    /// When its load ended, or under `max_lag` when it began.
    pub loaded_at: Micros,
    /// From here on a read starts a background load. Never after `fresh_until`.
    pub due_at: Micros,
    pub fresh_until: Micros,
}

/// Entries are only shared between processes that agree on both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Schema {
    pub version: u32,
    pub codec: u8,
}

/// Instants are on the local clock here, and on Redis's clock when stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub state: State,
    /// Zero when no one is loading.
    pub lease: u64,
    pub lease_until: Micros,
    /// Changes with every fill and `refresh`.
    pub id: u64,
    pub times: Times,
    /// The XOR of the tokens of the entry's tags, as read before its load began.
    pub stamp: u64,
    pub schema: Schema,
}

/// A random token that is never zero.
pub(crate) fn new_token() -> u64 {
    // `fastrand` is seeded from the clock and thread id, which processes can share. These keys
    // come from the operating system.
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0u8).max(1)
}

/// Its lowest bit says that the lease before it failed or ran out, and was not voided.
pub(crate) fn lease_token(after_failure: bool) -> u64 {
    (new_token() | UNREFRESHED) & !1 | u64::from(after_failure)
}

pub(crate) fn follows_failure(lease: u64) -> bool {
    lease & 1 == 1
}

/// Reads big-endian fields off the front of a record whose length is already checked.
pub(crate) struct Fields<'a>(pub &'a [u8]);

impl Fields<'_> {
    pub fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*field)
    }

    pub fn u32(&mut self) -> Option<u32> {
        self.take().map(u32::from_be_bytes)
    }

    pub fn u64(&mut self) -> Option<u64> {
        self.take().map(u64::from_be_bytes)
    }

    /// An instant on Redis's clock, which is `offset` ahead of ours. Clamped, so that no stored
    /// bytes can overflow later sums.
    pub fn instant(&mut self, offset: Micros) -> Option<Micros> {
        Some(i64::from_be_bytes(self.take()?).clamp(0, 2 * ENDLESS) - offset)
    }
}

impl Header {
    pub fn lease_only(lease: u64, lease_until: Micros, schema: Schema) -> Self {
        let times = Times::default();
        Self { state: State::Empty, lease, lease_until, id: lease, times, stamp: 0, schema }
    }

    /// `offset` is how far Redis's clock is ahead of ours.
    pub fn decode(bytes: &[u8], offset: Micros) -> Option<Self> {
        let mut fields = Fields(bytes.strip_prefix(MAGIC)?);
        let state = match fields.take()? {
            [0] => State::Empty,
            [1] => State::Value,
            [2] => State::Absent,
            [3] => State::Unstorable,
            _ => return None,
        };
        let (lease, lease_until) = (fields.u64()?, fields.instant(offset)?);
        let (due_at, id) = (fields.instant(offset)?, fields.u64()?);
        let (loaded_at, fresh_until) = (fields.instant(offset)?, fields.instant(offset)?);
        let times = Times { loaded_at, due_at, fresh_until };
        let stamp = fields.u64()?;
        let schema = Schema { version: fields.u32()?, codec: fields.take::<1>()?[0] };
        Some(Self { state, lease, lease_until, id, times, stamp, schema })
    }

    pub fn encode(&self, offset: Micros) -> [u8; HEADER_LEN] {
        let Self { state, lease, lease_until, id, times, stamp, schema } = *self;
        let [lease_until, due_at, loaded_at, fresh_until] =
            [lease_until, times.due_at, times.loaded_at, times.fresh_until]
                .map(|local| (local + offset) as u64);
        let words =
            [lease, lease_until, due_at, id, loaded_at, fresh_until, stamp].map(u64::to_be_bytes);
        let version = schema.version.to_be_bytes();
        let (mut bytes, mut at) = ([0; HEADER_LEN], 0);
        for field in [MAGIC, &[state as u8][..], words.as_flattened(), &version, &[schema.codec]] {
            bytes[at..at + field.len()].copy_from_slice(field);
            at += field.len();
        }
        bytes
    }

    /// The deadline of a lease that someone holds at `now`.
    pub fn leased_until(&self, now: Micros) -> Option<Micros> {
        // No lease is that long: the bytes are damaged, or Redis's clock was set back.
        let plausible = self.lease_until - now <= 2 * MAX_LEASE;
        (self.lease != 0 && now < self.lease_until && plausible).then_some(self.lease_until)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub const SAMPLE: Header = Header {
        state: State::Value,
        lease: 1,
        lease_until: 2,
        id: 4,
        times: Times { due_at: 3, loaded_at: 5, fresh_until: 6 },
        stamp: 7,
        schema: Schema { version: 8, codec: 9 },
    };

    #[test]
    fn format_1_is_fixed() {
        let words = (1..=7u64).flat_map(u64::to_be_bytes);
        let stored: Vec<u8> =
            b"FW\x01\x01".iter().copied().chain(words).chain([0, 0, 0, 8, 9]).collect();
        assert_eq!(SAMPLE.encode(0), stored[..]);
        assert_eq!(Header::decode(&stored, 0), Some(SAMPLE));
    }

    #[test]
    fn processes_whose_clocks_differ_agree_on_an_age() {
        let (redis_now, fifteen_minutes) = (1_800_000_000_000_000, 900_000_000);
        let stored = SAMPLE.encode(redis_now - 5);
        let read = Header::decode(&stored, redis_now - fifteen_minutes).unwrap();
        assert_eq!(read.times.loaded_at, fifteen_minutes);
        assert_eq!(read.times.fresh_until, fifteen_minutes + 1);
    }

    #[test]
    fn every_header_comes_back_as_it_was_stored() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let offset = random.i64(0..ENDLESS / 2);
            let [lease_until, loaded_at, due_at, fresh_until] =
                [(); 4].map(|()| random.i64(-offset..=ENDLESS));
            let header = Header {
                state: [State::Empty, State::Value, State::Absent, State::Unstorable]
                    [random.usize(..4)],
                lease: random.u64(..),
                lease_until,
                id: random.u64(..),
                times: Times { loaded_at, due_at, fresh_until },
                stamp: random.u64(..),
                schema: Schema { version: random.u32(..), codec: random.u8(..) },
            };
            assert_eq!(Header::decode(&header.encode(offset), offset), Some(header));
        }
    }

    #[test]
    fn a_cut_header_does_not_decode() {
        let stored = SAMPLE.encode(0);
        assert!((0..HEADER_LEN).all(|len| Header::decode(&stored[..len], 0).is_none()));
    }
}
