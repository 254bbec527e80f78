//! Flights: one task per key and process gets the value, detached from the callers who want it.
//!
//! A flight repeats three steps until no one is waiting: *look* at Redis, *wait* for another
//! process's lease, or *load*. It answers a caller only from a look or a load that began after that
//! caller arrived, so an invalidation that returned before the call cannot be missed.

mod admit;
mod answer;
mod backoff;
mod call;
mod carry;
mod drive;
mod gather;
mod guess;
mod load;
mod loaders;
mod nesting;
mod outage;
mod schedule;
mod split;
mod state;
mod table;
mod turn;

pub use nesting::untimed;
pub use outage::WhenDown;

pub(crate) use admit::Gate;
pub(crate) use answer::Answer;
pub(crate) use carry::capture;
pub(crate) use drive::launch;
pub(crate) use loaders::Loaders;
pub(crate) use nesting::{Load, inside_loader};
pub(crate) use outage::Outage;
pub(crate) use schedule::Interest;
pub(crate) use state::{Background, Want};
pub(crate) use table::Waiter;
pub(crate) use turn::Handover;

use crate::{
    clock::{MILLISECOND, SECOND, duration},
    coherence::{Announced, AnyCache, News},
    error::Error,
    key::{CacheKey, CacheValue, Name},
    lifecycle::Lifecycle,
    local::{Bin, LocalKey},
    stats::{CacheStats, Count},
    store::{Address, Context, Copies, Plan, SeenMissing, make_due},
    trust::ReadTrust,
};
use arc_swap::ArcSwap;
use drive::{Flight, Step};
use futures_util::{StreamExt, future::BoxFuture, stream};
use gather::Gathering;
use guess::{LEAST_WAIT, Misses};
use outage::HotKeys;
use schedule::Schedule;
use std::sync::{Arc, Weak};
use table::Table;

/// The flights of one cache. Each keeps this alive, and so goes on getting news of its key.
pub(crate) struct Flights<K, V> {
    pub schedule: Schedule<K>,
    cache: Arc<Context>,
    copies: Arc<Copies<V>>,
    table: Table<V>,
    pub loaders: ArcSwap<Loaders<K, V>>,
    pub gate: Gate,
    pub misses: Misses,
    gathering: Gathering<K, V>,
    lifecycle: Arc<Lifecycle>,
    outage: Arc<Outage>,
    hot_keys: HotKeys<K>,
}

impl<K: CacheKey, V: CacheValue> Flights<K, V> {
    pub fn new(
        copies: Arc<Copies<V>>,
        loaders: Loaders<K, V>,
        gate: Gate,
        lifecycle: &Arc<Lifecycle>,
        outage: &Arc<Outage>,
        bin: &Arc<Bin>,
    ) -> Arc<Self> {
        Arc::new(Self {
            schedule: Schedule::new(copies.cache.clone(), bin.clone()),
            cache: copies.cache.clone(),
            table: Table::new(copies.cache.clock),
            copies,
            loaders: ArcSwap::from_pointee(loaders),
            gate,
            misses: Misses::default(),
            gathering: Gathering::new(),
            lifecycle: lifecycle.clone(),
            outage: outage.clone(),
            hot_keys: HotKeys::new(bin.clone()),
        })
    }

    /// How many keys one call of the loader takes.
    pub fn group_size(&self) -> usize {
        if self.loaders.load().many.is_some() { self.cache.policy().max_batch_keys } else { 1 }
    }

    /// Without one, only callers of `get_with` load.
    pub fn has_loader(&self) -> bool {
        let loaders = self.loaders.load();
        loaders.one.is_some() || loaders.many.is_some()
    }

    pub fn max_loads(&self) -> usize {
        self.gate.lane.load().budget.usage().ceiling
    }

    /// Joins the key's flight if that has found no value, which saves asking Redis.
    #[inline]
    pub fn join_if_missed(&self, address: &Address, want: Want) -> Option<Waiter<V>> {
        let waiter = self.table.join_if_missed(&address.name, want)?;
        self.cache.counters.add(Count::Coalesced);
        nesting::note_read_of(&self.gathering.reads_itself);
        Some(waiter)
    }

    /// A flight that is returned is new, and the caller must [`launch`] it.
    pub fn join(
        self: &Arc<Self>,
        key: K,
        address: &Address,
        want: Want,
        missing: Option<SeenMissing>,
    ) -> (Waiter<V>, Option<Flight<K, V>>) {
        let (waiter, new) = self.table.join(&address.name, want, || self.cache.busy());
        nesting::note_read_of(&self.gathering.reads_itself);
        if new.is_none() && matches!(want, Want::Value | Want::ValueOrTurn) {
            self.cache.counters.add(Count::Coalesced);
        }
        (waiter, new.map(|signals| Flight::new(self, key, address, signals).after(missing)))
    }

    /// Starts a flight that [guesses](guess), unless the key has a flight or Redis could not take
    /// its claim. The flight counts the caller's read, once it knows what that was.
    pub fn guess(self: &Arc<Self>, key: &K, address: &Address, want: Want) -> Option<Waiter<V>> {
        let can_load = want.takes_turn() || self.has_loader();
        if inside_loader() || !can_load || self.cache.policy().wait_timeout < LEAST_WAIT {
            return None;
        }
        let (plan, key) = (Plan::guess(&self.cache, address)?, key.clone());
        let (waiter, signals) = self.table.open_on_guess(&address.name, want)?;
        let mut flight = Flight::new(self, key, address, signals);
        (flight.step, flight.state.is_guessing) = (Step::Load(plan), true);
        launch([flight]);
        Some(waiter)
    }

    /// A flight with no waiter, to be launched. `None` if the key has one, or there are too many.
    pub fn in_background(
        self: &Arc<Self>,
        key: &K,
        address: &Address,
        background: Background,
    ) -> Option<Flight<K, V>> {
        if background == Background::ReloadWithoutRedis && !self.outage.admits_reload() {
            return None;
        }
        // First, so that a `Clone` that panics leaves no flight without a task.
        let key = key.clone();
        let mut flight = Flight::new(self, key, address, self.table.open(&address.name)?);
        flight.state.background = background;
        Some(flight)
    }

    /// What stands in for a background reload where there is no loader: one caller waits for a turn.
    pub fn reload_by_caller(
        self: &Arc<Self>,
        key: &K,
        address: &Address,
        background: Background,
    ) -> Option<Waiter<V>> {
        let Some(flight) = self.in_background(key, address, background) else {
            // One that outwaited its caller still has its place in the budget's queue.
            return self.table.adopt(&address.name);
        };
        // The flight is in the table, so the caller joins that one.
        let (waiter, _) = self.table.join(&address.name, Want::FreshOrTurn, || self.cache.busy());
        launch([flight]);
        Some(waiter)
    }

    pub async fn refresh(self: &Arc<Self>, key: K, address: &Address) -> Result<(), Error> {
        if !self.has_loader() {
            return Err(self.cache.no_loader());
        }
        let running = self.table.signals(&address.name).unwrap_or_default();
        self.gate.backoff.clear(&[&address.name]);
        make_due(&self.copies, &key, address, &running.since_load).await?;
        self.reload(key, address).await
    }

    async fn reload(self: &Arc<Self>, key: K, address: &Address) -> Result<(), Error> {
        let (waiter, flight) = self.join(key, address, Want::Reload, None);
        launch(flight);
        waiter.answer().await.map(drop)
    }

    /// The task behind `refresh_every`.
    pub async fn keep_refreshing(flights: Weak<Self>) {
        let mut pause = 0;
        loop {
            tokio::time::sleep(duration(pause.clamp(5 * MILLISECOND, SECOND))).await;
            let Some(flights) = flights.upgrade().filter(|it| !it.lifecycle.is_closing()) else {
                return;
            };
            let interval = flights.cache.policy().refresh_every;
            pause = interval.map_or(SECOND, |interval| interval / 20);
            let Some(interval) = interval else {
                flights.schedule.clear();
                continue;
            };
            let open = |key: &K, address: &Address| {
                flights.in_background(key, address, Background::Reload)
            };
            launch(flights.schedule.open_due(interval, &flights.copies.local, open));
        }
    }
}

impl<K: CacheKey, V: CacheValue> AnyCache for Flights<K, V> {
    /// The flight is told before the copy goes: it checks for news under the tier's lock.
    fn entries_changed(&self, names: &[&[u8]], news: News) {
        let keys = || names.iter().map(|name| self.cache.keys.key_in(name));
        self.table.tell(names, news);
        self.copies.local.remove_all(keys());
        // The row may be new, or loadable again.
        if news == News::Invalidation {
            self.gate.backoff.clear(names);
            self.copies.pages.load().as_ref().inspect(|it| keys().for_each(|key| it.add(key)));
        }
    }

    fn has_filter(&self) -> bool {
        self.copies.pages.load().is_some()
    }

    fn skip_stored(&self, keys: &mut Vec<Announced>, link: &ReadTrust) {
        if let Some(pages) = &*self.copies.pages.load() {
            let now = self.cache.now();
            keys.retain(|key| !pages.is_stored(key.text, link, now));
        }
    }

    fn is_in_use(&self, name: &[u8], key: &[u8]) -> bool {
        let mut copies = LocalKey::printed_as(key).filter_map(|key| self.copies.local.get(key));
        self.table.signals(name).is_some()
            || copies.any(|copy| copy.validity.is_alone() && copy.is_trusted(self.cache.now()))
    }

    fn group_invalidated(&self, name: &[u8]) {
        self.copies.pages.load().as_ref().inspect(|pages| pages.add(name));
    }

    fn page_changed(&self, index: u8) {
        self.copies.pages.load().as_ref().inspect(|pages| pages.drop_copy(index));
    }

    fn shared_names(&self) -> Vec<Name> {
        let pages = self.copies.pages.load();
        let pages = pages.iter().flat_map(|pages| &pages.names);
        pages.chain([&self.cache.keys.clear_tag]).cloned().collect()
    }

    fn drop_copies(&self) {
        self.copies.local.clear();
        self.copies.pages.load().as_ref().inspect(|pages| pages.drop_copies());
    }

    fn wake_flights(&self) {
        self.table.wake_all();
    }

    fn stats(&self) -> CacheStats {
        let (local_entries, local_bytes) = self.copies.local.usage();
        CacheStats {
            name: self.cache.name.clone(),
            local_entries,
            local_bytes,
            flights: self.table.len(),
            scheduled_keys: self.schedule.len(),
            filter: self.copies.pages.load().as_ref().map(|pages| pages.stats.borrow().clone()),
            ..self.cache.counters.snapshot()
        }
    }

    fn publish_metrics(&self) {
        self.cache.counters.publish(&self.cache.name, self.copies.local.usage().1);
    }

    fn rewarm(self: Arc<Self>, limit: usize) -> BoxFuture<'static, ()> {
        // At a caller's priority, or a saturated rate would starve it and never lift.
        Box::pin(async move {
            let reload =
                async |(key, address)| _ = self.cache.in_time(self.reload(key, &address)).await;
            let reloads = Vec::from_iter(self.hot_keys.take_hottest(limit).into_iter().map(reload));
            stream::iter(reloads).for_each_concurrent(16, |reload| reload).await;
        })
    }

    fn let_go(self: Arc<Self>) {
        if let Some(last) = Arc::into_inner(self)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn_blocking(move || drop(last));
        }
    }
}
