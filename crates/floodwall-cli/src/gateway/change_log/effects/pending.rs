//! Invalidations that have yet to be made. Past a bound, a cache's become one clear.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    mem,
    sync::Arc,
};

use super::{reverse::Lookup, target::Target};
use crate::gateway::{change_log::event::Cause, database::Argument, key::Part};

#[derive(Clone, Copy, Debug, Default)]
struct Size {
    items: usize,
    bytes: usize,
}

/// What one transaction may hold for one cache.
const IN_A_TRANSACTION: Size = Size { items: 5_000, bytes: 1 << 20 };
/// More, so that a burst of small transactions stays exact.
const MERGED: Size = Size { items: 20_000, bytes: 4 << 20 };

/// What some transactions do to the caches, which go by their index among the followed.
#[derive(Clone, Debug, Default)]
pub struct Effects(pub(super) BTreeMap<usize, CacheEffects>);

impl Effects {
    pub fn is_empty(&self) -> bool {
        self.0.values().all(CacheEffects::is_empty)
    }

    /// Roughly what it holds in memory.
    pub fn bytes(&self) -> usize {
        self.0.values().map(|cache| size_of::<CacheEffects>() + cache.size.bytes).sum()
    }

    pub fn clear(&mut self, cache: usize, cause: Cause) {
        self.of(cache).clear(cause);
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(cache, effects)| self.of(cache).merge(effects));
    }

    pub(super) fn of(&mut self, cache: usize) -> &mut CacheEffects {
        self.0.entry(cache).or_default()
    }
}

#[derive(Clone, Debug, Default)]
pub struct CacheEffects {
    /// With any of these, it holds nothing else.
    pub causes: BTreeSet<Cause>,
    pub targets: HashSet<Target>,
    /// Each with the values of the rows that it must be run for.
    pub lookups: Vec<(Arc<Lookup>, HashSet<Vec<Argument>>)>,
    size: Size,
}

impl CacheEffects {
    pub fn is_empty(&self) -> bool {
        !self.clears() && self.targets.is_empty() && self.lookups.is_empty()
    }

    pub fn clears(&self) -> bool {
        !self.causes.is_empty()
    }

    pub fn clear(&mut self, cause: Cause) {
        *self = Self { causes: mem::take(&mut self.causes), ..Self::default() };
        self.causes.insert(cause);
    }

    pub fn add_target(&mut self, target: Target) {
        self.add_target_within(target, IN_A_TRANSACTION);
    }

    pub fn add_lookup(&mut self, lookup: &Arc<Lookup>, values: Vec<Argument>) {
        self.add_lookup_within(lookup, values, IN_A_TRANSACTION);
    }

    /// Takes time for the smaller of the two.
    pub fn merge(&mut self, mut other: Self) {
        if !self.clears() && (other.clears() || other.size.items > self.size.items) {
            mem::swap(self, &mut other);
        }
        self.causes.append(&mut other.causes);
        other.targets.into_iter().for_each(|target| self.add_target_within(target, MERGED));
        for (lookup, rows) in other.lookups {
            rows.into_iter().for_each(|values| self.add_lookup_within(&lookup, values, MERGED));
        }
    }

    /// Moves the lookups into effects of their own.
    pub fn split_off_lookups(&mut self) -> Self {
        let lookups = mem::take(&mut self.lookups);
        let rows = || lookups.iter().flat_map(|(_, rows)| rows);
        let size =
            Size { items: rows().count(), bytes: rows().map(|it| bytes_of_values(it)).sum() };
        self.size =
            Size { items: self.size.items - size.items, bytes: self.size.bytes - size.bytes };
        Self { lookups, size, ..Self::default() }
    }

    fn add_target_within(&mut self, target: Target, most: Size) {
        let bytes = bytes_of_target(&target);
        if !self.clears() && self.targets.insert(target) {
            self.grow(bytes, most);
        }
    }

    fn add_lookup_within(&mut self, lookup: &Arc<Lookup>, values: Vec<Argument>, most: Size) {
        if self.clears() {
            return;
        }
        let known = self.lookups.iter().position(|(other, _)| Arc::ptr_eq(other, lookup));
        let at = known.unwrap_or_else(|| {
            self.lookups.push((lookup.clone(), HashSet::new()));
            self.lookups.len() - 1
        });
        let bytes = bytes_of_values(&values);
        if self.lookups[at].1.insert(values) {
            self.grow(bytes, most);
        }
    }

    fn grow(&mut self, bytes: usize, most: Size) {
        self.size = Size { items: self.size.items + 1, bytes: self.size.bytes + bytes };
        if self.size.items > most.items || self.size.bytes > most.bytes {
            self.clear(Cause::TooManyKeys);
        }
    }
}

fn bytes_of_target(target: &Target) -> usize {
    let of_part =
        |part: &Part| size_of::<Part>() + if let Part::Text(text) = part { text.len() } else { 0 };
    match target {
        Target::Key(key) => key.parts().iter().map(of_part).sum(),
        Target::Group(name) => size_of::<Target>() + name.len(),
    }
}

fn bytes_of_values(values: &[Argument]) -> usize {
    let held = |value: &Argument| match value {
        Argument::Text(text) | Argument::Instant(text) => text.len(),
        Argument::Bytes(bytes) => bytes.len(),
        Argument::Signed(_) | Argument::Unsigned(_) => 0,
    };
    size_of::<Vec<Argument>>() + size_of_val(values) + values.iter().map(held).sum::<usize>()
}
