//! One page of a Bloom filter, in the form that Redis stores. `page.lua` reads the same layout.
//!
//! A header and the bits. During a rebuild a *draft* follows: a page of the new size, which holds
//! the keys added since the rebuild began.

use crate::{clock::Micros, entry::Fields, key::Name};
use xxhash_rust::xxh3::xxh3_128;

/// Fixed, so that a process with no filter of its own can tell which page a key belongs to. A
/// filter grows by growing its pages.
pub(crate) const PAGES: usize = 256;
pub(super) const HEADER_LEN: usize = 44;
const MAGIC: &[u8; 3] = b"FB\x01";

#[derive(Clone, Copy)]
pub(crate) struct KeyHash {
    pub page: u8,
    pub bits: [u8; 8],
}

impl KeyHash {
    pub fn of(key_text: &[u8]) -> Self {
        let hash = xxh3_128(key_text);
        Self { page: (hash >> 64) as u8, bits: (hash as u64).to_be_bytes() }
    }

    /// A row puts all of these in the filter, and a key that finds any of them there may have a row.
    /// The text itself is among them because version 0.1 stores and looks for nothing else.
    pub fn of_family(text: &[u8], other_forms: &[Name]) -> impl Iterator<Item = Self> {
        std::iter::once(Self::of(text)).chain(other_forms.iter().map(|form| Self::of(form)))
    }
}

#[derive(Clone, Default)]
pub(crate) struct Page {
    hashes: u8,
    pub count: u32,
    /// The count at which the false-positive rate is reached.
    pub capacity: u32,
    pub schema_version: u32,
    /// The `clear` token from before the scan.
    pub(super) stamp: u64,
    /// When the scan began.
    pub built_at: Micros,
    /// Whether a rebuild was running when it was read.
    pub(super) has_draft: bool,
    /// Empty until the first build is committed.
    pub bits: Vec<u8>,
}

impl Page {
    /// One page of a filter for `keys` keys in all.
    pub fn sized(keys: u64, false_positive_rate: f64) -> Self {
        // Pages fill unevenly, and small ones most so.
        let capacity = keys as f64 / PAGES as f64 * 1.05 + 8.0;
        let hashes = -false_positive_rate.log2();
        let bytes = (capacity * hashes / std::f64::consts::LN_2 / 8.0).ceil() as usize;
        Self {
            hashes: (hashes.round() as u8).max(1),
            capacity: capacity as u32,
            bits: vec![0; bytes],
            ..Self::default()
        }
    }

    pub fn built(self, schema_version: u32, built_at: Micros) -> Self {
        Self { schema_version, built_at, ..self }
    }

    fn positions(&self, hash: KeyHash) -> impl Iterator<Item = (usize, u8)> + use<> {
        let hash = u64::from_be_bytes(hash.bits);
        let (first, step, bits) = (hash >> 32, hash & 0xffff_ffff, 8 * self.bits.len() as u64);
        // The cube keeps the positions apart when `step` shares a factor with `bits`.
        let position =
            move |i: u64| Some((first + i * step + i * i * i).checked_rem(bits)? as usize);
        (0..self.hashes.into()).filter_map(position).map(|bit| (bit / 8, 0x80 >> (bit % 8)))
    }

    pub fn may_contain(&self, hash: KeyHash) -> bool {
        self.positions(hash).all(|(byte, mask)| self.bits[byte] & mask != 0)
    }

    pub fn insert(&mut self, hash: KeyHash) {
        self.positions(hash).for_each(|(byte, mask)| self.bits[byte] |= mask);
        self.count = self.count.saturating_add(1);
    }

    /// Takes in a draft of the same size, as `page.lua` does.
    pub fn merge(&mut self, draft: &Self) {
        let mut changed = 0;
        for (byte, added) in self.bits.iter_mut().zip(&draft.bits) {
            changed += u32::from(added & !*byte != 0);
            *byte |= added;
        }
        self.count = self.count.saturating_add(draft.count.min(changed));
    }

    pub(super) fn encode(&self, offset: Micros) -> Vec<u8> {
        let sizes = [8 * self.bits.len() as u32, self.count, self.capacity, self.schema_version]
            .map(u32::to_be_bytes);
        let words = [self.stamp, (self.built_at + offset) as u64, 0].map(u64::to_be_bytes);
        [MAGIC, &[self.hashes][..], sizes.as_flattened(), words.as_flattened(), &self.bits].concat()
    }

    pub(super) fn decode(bytes: &[u8], offset: Micros) -> Option<Self> {
        let mut fields = Fields(bytes.strip_prefix(MAGIC)?);
        let ([hashes], bits) = (fields.take()?, fields.u32()?);
        let (count, capacity, schema_version) = (fields.u32()?, fields.u32()?, fields.u32()?);
        let (stamp, built_at) = (fields.u64()?, fields.instant(offset)?);
        let has_draft = fields.u64()? != 0;
        let bits = fields.0.get(..bits as usize / 8)?.to_vec();
        Some(Self { hashes, count, capacity, schema_version, stamp, built_at, has_draft, bits })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_decodes_finds_what_is_added_to_it() {
        let stored = Page { stamp: 2, ..Page::sized(1000, 0.01).built(1, 3) }.encode(0);
        assert_eq!(Page::decode(&stored, 0).unwrap().encode(0), stored);
        let pages = crate::fuzz::damaged(&stored).filter_map(|bytes| Page::decode(&bytes, 0));
        for (mut page, key) in pages.zip(0..5_000u32) {
            let hash = KeyHash::of(&key.to_be_bytes());
            page.insert(hash);
            assert!(page.may_contain(hash));
        }
    }
}
