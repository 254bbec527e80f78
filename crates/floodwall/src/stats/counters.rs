//! One cache's counters, and their way into the `metrics` facade.

use super::{CacheStats, Latency, hottest::Hottest};
use crate::{
    clock::{Micros, duration},
    local::LocalKey,
};
use hdrhistogram::Histogram;
use parking_lot::Mutex;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use thread_local::ThreadLocal;

/// One read in this many, on average, is sampled for the hottest keys.
const SAMPLE_EVERY: u64 = 256;

macro_rules! counts {
    ($($variant:ident $field:ident,)*) => {
        #[derive(Clone, Copy)]
        pub(crate) enum Count { $($variant,)* }

        const METRICS: &[&str] = &[$(concat!("floodwall_", stringify!($field), "_total"),)*];

        fn named(totals: [u64; COUNTS]) -> CacheStats {
            CacheStats { $($field: totals[Count::$variant as usize],)* ..CacheStats::default() }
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

/// Written by one thread only, so counting needs no atomic addition and shares no cache line.
#[derive(Default)]
#[repr(align(128))]
struct Tally {
    reads_until_sample: AtomicU64,
    counts: [AtomicU64; COUNTS],
}

impl Tally {
    #[inline]
    fn add(&self, count: Count) {
        let count = &self.counts[count as usize];
        count.store(count.load(Relaxed) + 1, Relaxed);
    }
}

#[derive(Default)]
pub(crate) struct Counters {
    tallies: ThreadLocal<Tally>,
    hottest: Mutex<Hottest>,
    load_times: Mutex<Option<Histogram<u64>>>,
    usual_load_time: AtomicI64,
    published: Mutex<[u64; COUNTS]>,
}

impl Counters {
    pub fn add(&self, count: Count) {
        self.tallies.get_or_default().add(count);
    }

    /// Counts a read by how it was served.
    #[inline(always)]
    pub fn read(&self, count: Count, key: LocalKey) {
        let tally = self.tallies.get_or_default();
        tally.add(count);
        match tally.reads_until_sample.load(Relaxed).checked_sub(1) {
            Some(left) => tally.reads_until_sample.store(left, Relaxed),
            None => self.sample(tally, key),
        }
    }

    #[cold]
    fn sample(&self, tally: &Tally, key: LocalKey) {
        // A fixed stride would keep meeting the same key of a repeating pattern.
        tally.reads_until_sample.store(fastrand::u64(..2 * SAMPLE_EVERY), Relaxed);
        if let Some(mut hottest) = self.hottest.try_lock() {
            hottest.sample(key);
        }
    }

    pub fn load_took(&self, cache: &str, time: Micros) {
        let mut histogram = self.load_times.lock();
        if histogram.is_none() {
            *histogram = Histogram::new(2).ok();
        }
        if let Some(histogram) = histogram.as_mut() {
            let _ = histogram.record(time as u64);
            let (usual, weight) = (self.usual_load_time(), histogram.len().clamp(1, 32) as Micros);
            self.usual_load_time.store(usual + (time - usual) / weight, Relaxed);
        }
        drop(histogram);
        metrics::histogram!("floodwall_load_seconds", "cache" => cache.to_owned())
            .record(duration(time));
    }

    /// A moving mean of recent loads.
    pub fn usual_load_time(&self) -> Micros {
        self.usual_load_time.load(Relaxed)
    }

    fn totals(&self) -> [u64; COUNTS] {
        std::array::from_fn(|count| {
            self.tallies.iter().map(|tally| tally.counts[count].load(Relaxed)).sum()
        })
    }

    pub fn snapshot(&self) -> CacheStats {
        let load_time =
            self.load_times.lock().as_ref().map_or_else(Latency::default, |histogram| {
                let [p50, p99, max] = [0.5, 0.99, 1.0]
                    .map(|quantile| duration(histogram.value_at_quantile(quantile) as Micros));
                Latency { p50, p99, max }
            });
        CacheStats { load_time, hottest: self.hottest.lock().report(), ..named(self.totals()) }
    }

    /// The cache's name is the only label. No key ever reaches a metric.
    pub fn publish(&self, cache: &str, local_bytes: usize) {
        let labels = [("cache", cache.to_owned())];
        let mut published = self.published.lock();
        for ((metric, total), published) in
            METRICS.iter().zip(self.totals()).zip(published.iter_mut())
        {
            metrics::counter!(*metric, &labels)
                .increment(total - std::mem::replace(published, total));
        }
        metrics::gauge!("floodwall_local_bytes", &labels).set(local_bytes as f64);
    }
}
