//! The way into the `metrics` facade, and what each metric means.
//!
//! Each version of the facade has a recorder of its own, and an exporter hears only one version.
//! Exporters are split between two, so every figure goes to both.

const COUNTERS: &[(&str, &str)] = &[
    ("floodwall_local_hits_total", "Reads answered from this process's memory."),
    ("floodwall_redis_hits_total", "Reads answered by Redis."),
    ("floodwall_filtered_total", "Reads that the Bloom filter answered as absent."),
    ("floodwall_misses_total", "Reads that found no value to serve."),
    ("floodwall_coalesced_total", "Misses that shared another caller's or process's load."),
    ("floodwall_stale_answers_total", "Answers given inside a stale window."),
    ("floodwall_loads_total", "Loader calls. A batch is one."),
    ("floodwall_load_errors_total", "Loader calls that failed, panicked or timed out."),
    ("floodwall_refused_fills_total", "Loads whose key was invalidated, or whose lease was lost."),
    ("floodwall_unstorable_total", "Loaded values that were too large, or not kept by the codec."),
    ("floodwall_decode_errors_total", "Reads of an entry that did not decode."),
    ("floodwall_rejections_total", "Keys refused by the budget, or because Redis is down."),
    ("floodwall_voidings_total", "Events that voided many entries, such as a restart of Redis."),
];

const GAUGES: &[(&str, &str)] = &[
    ("floodwall_redis_up", "1 if Redis is up, 0.5 if it is degraded, 0 if it is down."),
    ("floodwall_undelivered_invalidations", "Invalidations that wait for Redis to come back."),
    ("floodwall_loads_in_flight", "Loads that hold a permit, over all budgets."),
    ("floodwall_loads_queued", "Keys that wait for a permit, over all budgets."),
    ("floodwall_load_limit", "Permits on offer now, over all budgets."),
    ("floodwall_fleet_share", "This process's part of max_fleet_loads."),
    ("floodwall_local_bytes", "Memory that a cache's local copies take."),
    ("floodwall_shared_local_bytes", "Memory that caches take within the shared cap."),
    ("floodwall_shared_local_max_bytes", "The shared cap on local copies."),
];

const LOAD_SECONDS: &str = "floodwall_load_seconds";

type Labels<'a> = &'a [(&'static str, String)];

macro_rules! in_each_version {
    ($facade:ident => $body:expr) => {{
        {
            use metrics as $facade;
            $body
        }
        {
            use metrics_0_24 as $facade;
            $body
        }
    }};
}

/// Called before each publication, since a recorder may be installed at any time.
pub fn describe() {
    in_each_version!(facade => {
        COUNTERS.iter().for_each(|&(name, help)| facade::describe_counter!(name, help));
        GAUGES.iter().for_each(|&(name, help)| facade::describe_gauge!(name, help));
        facade::describe_histogram!(LOAD_SECONDS, "How long loader calls took.");
    });
}

pub fn add(name: &'static str, labels: Labels, more: u64) {
    in_each_version!(facade => facade::counter!(name, labels).increment(more));
}

pub fn set_total(name: &'static str, labels: Labels, total: u64) {
    in_each_version!(facade => facade::counter!(name, labels).absolute(total));
}

pub fn set(name: &'static str, labels: Labels, value: f64) {
    in_each_version!(facade => facade::gauge!(name, labels).set(value));
}

/// One cache's histogram of load times. Its keys are made once, since every load is recorded.
pub struct LoadTimes(metrics::Key, metrics_0_24::Key);

impl LoadTimes {
    pub fn of(cache: &str) -> Self {
        let labels = &[("cache", cache.to_owned())];
        Self((LOAD_SECONDS, labels).into(), (LOAD_SECONDS, labels).into())
    }

    pub fn record(&self, time: std::time::Duration) {
        macro_rules! record_in {
            ($facade:ident, $key:expr) => {
                let target = module_path!();
                let origin = $facade::Metadata::new(target, $facade::Level::INFO, Some(target));
                $facade::with_recorder(|it| it.register_histogram($key, &origin)).record(time);
            };
        }
        record_in!(metrics, &self.0);
        record_in!(metrics_0_24, &self.1);
    }
}
