//! The most frequent keys in a sample of reads: Space-Saving (Metwally et al., ICDT 2005).

use super::HotKey;
use crate::local::LocalKey;
use foldhash::fast::RandomState;
use std::hash::BuildHasher;

const TRACKED: usize = 32;
const REPORTED: usize = 10;
/// Counts halve after this many samples, so that old heat fades.
const WINDOW: u32 = 8192;

#[derive(Default)]
pub(super) struct Hottest {
    hashes: [u64; TRACKED],
    counts: [u32; TRACKED],
    /// The part of each count that its place's earlier keys ran up.
    inherited: [u32; TRACKED],
    keys: [Vec<u8>; TRACKED],
    samples: u32,
    hasher: RandomState,
}

impl Hottest {
    pub fn sample(&mut self, key: LocalKey) {
        let hash = self.hasher.hash_one(key);
        let place = self.hashes.iter().position(|&known| known == hash).unwrap_or_else(|| {
            let coldest = (0..TRACKED).min_by_key(|&place| self.counts[place]).unwrap_or(0);
            (self.hashes[coldest], self.inherited[coldest]) = (hash, self.counts[coldest]);
            let mut digits = itoa::Buffer::new();
            match key {
                LocalKey::Integer(integer) => digits.format(integer).as_bytes(),
                LocalKey::Text(text) => text,
            }
            .clone_into(&mut self.keys[coldest]);
            coldest
        });
        self.counts[place] += 1;
        self.samples += 1;
        if self.samples >= WINDOW {
            self.samples /= 2;
            self.counts.iter_mut().chain(&mut self.inherited).for_each(|count| *count /= 2);
        }
    }

    pub fn report(&self) -> Vec<HotKey> {
        let own = |place: usize| self.counts[place] - self.inherited[place];
        // One sample is chance, not heat.
        let mut places: Vec<_> = (0..TRACKED).filter(|&place| own(place) > 1).collect();
        places.sort_by_key(|&place| std::cmp::Reverse(own(place)));
        let hot = |&place: &usize| HotKey {
            key: String::from_utf8_lossy(&self.keys[place]).into_owned(),
            share: f64::from(own(place)) / f64::from(self.samples),
        };
        places.iter().take(REPORTED).map(hot).collect()
    }
}
