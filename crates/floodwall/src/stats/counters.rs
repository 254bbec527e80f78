//! One cache's counters, and their way into the `metrics` facade.

use super::{CacheStats, Latency, facade, sampler::Sampler};
use crate::{
    clock::{Clock, Micros, duration},
    local::{LocalCopy, LocalKey, thread_number},
};
use hdrhistogram::Histogram;
use parking_lot::Mutex;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};

macro_rules! counts {
    ($($variant:ident $field:ident,)*) => {
        #[derive(Clone, Copy)]
        pub(crate) enum Count { $($variant,)* }

        const METRICS: &[(Count, &str)] = &[$((Count::$variant, concat!("floodwall_", stringify!($field), "_total")),)*];

        fn named(counters: &Counters) -> CacheStats {
            CacheStats { $($field: counters.total(Count::$variant),)* ..CacheStats::default() }
        }
    };
}

counts! {
    LocalHit local_hits,
    RedisHit redis_hits,
    Filtered filtered,
    Miss misses,
    Coalesced coalesced,
    Stale stale_answers,
    Load loads,
    LoadError load_errors,
    RefusedFill refused_fills,
    Unstorable unstorable,
    DecodeError decode_errors,
    Rejection rejections,
}

const COUNTS: usize = METRICS.len();

#[derive(Default)]
#[repr(align(128))]
struct Tally([AtomicU64; COUNTS]);

/// A thread counts in a tally of its own, which needs no atomic addition and shares no cache line.
struct Tallies {
    own: [Tally; 256],
    /// For threads that have no number, or a higher one.
    shared: Tally,
}

impl Default for Tallies {
    fn default() -> Self {
        Self { own: std::array::from_fn(|_| Tally::default()), shared: Tally::default() }
    }
}

pub(crate) struct Counters {
    tallies: Box<Tallies>,
    sampler: Sampler,
    load_times: Mutex<Option<Histogram<u64>>>,
    exported_load_times: facade::LoadTimes,
    usual_load_time: AtomicI64,
    published: [AtomicU64; COUNTS],
}

impl Counters {
    pub fn new(cache: &str, clock: Clock) -> Self {
        Self {
            tallies: Box::default(),
            sampler: Sampler::new(clock),
            load_times: Mutex::default(),
            exported_load_times: facade::LoadTimes::of(cache),
            usual_load_time: AtomicI64::default(),
            published: Default::default(),
        }
    }

    /// Returns the tally's new count.
    #[inline(always)]
    fn tally(&self, count: Count) -> u64 {
        let Some(Tally(own)) = self.tallies.own.get(thread_number()) else {
            std::hint::cold_path();
            return self.tallies.shared.0[count as usize].fetch_add(1, Relaxed) + 1;
        };
        let total = own[count as usize].load(Relaxed) + 1;
        own[count as usize].store(total, Relaxed);
        total
    }

    pub fn add(&self, count: Count) {
        self.tally(count);
    }

    pub fn total(&self, count: Count) -> u64 {
        let Tallies { own, shared } = &*self.tallies;
        own.iter().chain([shared]).map(|tally| tally.0[count as usize].load(Relaxed)).sum()
    }

    /// Counts a read by how it was served.
    pub fn read(&self, count: Count, key: LocalKey) {
        self.sampler.offer(self.tally(count), || key);
    }

    /// The same for a local hit, which then need not keep its key at hand.
    #[inline(always)]
    pub fn hit<V>(&self, copy: &LocalCopy<V>) {
        self.sampler.offer(self.tally(Count::LocalHit), || copy.key());
    }

    pub fn load_took(&self, time: Micros) {
        let mut times = self.load_times.lock();
        let histogram = times.get_or_insert_with(|| Histogram::new(2).expect("2 is in 0..=5"));
        let _ = histogram.record(time as u64);
        let (usual, weight) = (self.usual_load_time(), histogram.len().clamp(1, 32) as Micros);
        self.usual_load_time.store(usual + (time - usual) / weight, Relaxed);
        drop(times);
        self.exported_load_times.record(duration(time));
    }

    /// A moving mean of recent loads.
    pub fn usual_load_time(&self) -> Micros {
        self.usual_load_time.load(Relaxed)
    }

    pub fn snapshot(&self) -> CacheStats {
        let latency = |times: &Histogram<u64>| {
            let at = |quantile| duration(times.value_at_quantile(quantile) as Micros);
            Latency { p50: at(0.5), p99: at(0.99), max: at(1.0) }
        };
        let load_time = self.load_times.lock().as_ref().map(latency).unwrap_or_default();
        CacheStats { load_time, hottest: self.sampler.hottest(), ..named(self) }
    }

    /// The cache's name is the only label. No key ever reaches a metric.
    pub fn publish(&self, cache: &str, local_bytes: usize) {
        self.sampler.tick();
        let labels = [("cache", cache.to_owned())];
        for &(count, metric) in METRICS {
            let total = self.total(count);
            let published = self.published[count as usize].fetch_max(total, Relaxed);
            facade::add(metric, &labels, total.saturating_sub(published));
        }
        facade::set("floodwall_local_bytes", &labels, local_bytes as f64);
    }
}
