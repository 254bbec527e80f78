//! `get_many`: the steps of a single read, each taken for all keys before the next.

use super::{
    Core, Purpose,
    read::{Found, Start},
};
use crate::{
    Key,
    error::Error,
    flight::{Want, launch},
    stats::Count,
};
use futures_util::future::{join_all, try_join_all};
use std::sync::Arc;

/// Keys under way at once, so that one call cannot fill the budget's queue.
const WINDOW: usize = 2048;

impl<K: Key + Clone + Send + Sync + 'static, V: Send + Sync + 'static> Core<K, V> {
    /// Writes each key's answer at its place in `found`.
    pub(super) async fn read_many(
        self: &Arc<Self>,
        keys: &[(usize, K)],
        found: &mut [Found<V>],
    ) -> Result<(), Error> {
        self.in_time(async {
            for window in keys.chunks(WINDOW) {
                self.read_window(window, found).await?;
            }
            Ok(())
        })
        .await
    }

    /// A key that occurs twice shares its place in the `MGET`, and its flight.
    async fn read_window(
        self: &Arc<Self>,
        keys: &[(usize, K)],
        found: &mut [Found<V>],
    ) -> Result<(), Error> {
        let mut addresses = Vec::with_capacity(keys.len());
        for (_, key) in keys {
            addresses.push(self.address(key)?);
        }
        let (mut asks, mut waits) = (Vec::with_capacity(keys.len()), Vec::new());
        for (&(place, ref key), address) in keys.iter().zip(&addresses) {
            match self.start(key, address, true)? {
                Start::Found(value) => found[place] = value,
                Start::Joined(waiter) => waits.push((place, address, waiter)),
                Start::Unknown => asks.push((place, key, address, self.prepare(address))),
            }
        }
        let reads =
            asks.iter_mut().filter_map(|(.., address, asked)| Some((*address, asked.as_mut()?)));
        self.queue(reads, Purpose::Serve);
        // The first is sent as it is awaited.
        asks.iter_mut()
            .filter_map(|(.., asked)| asked.as_mut())
            .skip(1)
            .for_each(|asked| asked.send());

        let mut misses = Vec::new();
        for &mut (place, key, address, ref mut asked) in &mut asks {
            let outcome =
                match asked.as_ref().and_then(|asked| self.look_up_now(key, address, asked)) {
                    Some(outcome) => outcome,
                    None => self.look_up(key, address, asked.take()).await,
                };
            match outcome {
                Ok(value) => found[place] = value,
                Err(miss) => misses.push((place, key, address, miss)),
            }
        }

        drop(asks);
        let ruled_out =
            join_all(misses.iter().map(|(_, _, address, _)| self.filter_rules_out(address))).await;
        let mut members = Vec::new();
        for ((place, key, address, miss), _) in
            misses.into_iter().zip(ruled_out).filter(|(_, ruled_out)| !ruled_out)
        {
            self.cache.counters.read(Count::Miss, address.local_key());
            let (waiter, member) = self.join(key.clone(), address, miss, Want::Value);
            waits.push((place, address, waiter));
            members.extend(member);
        }
        launch(members);

        let settle = |(place, address, waiter)| async move {
            Ok::<_, Error>((place, self.settle(address, waiter).await?))
        };
        let settled: Vec<(usize, _)> = try_join_all(waits.into_iter().map(settle)).await?;
        settled.into_iter().for_each(|(place, value)| found[place] = value);
        Ok(())
    }
}
