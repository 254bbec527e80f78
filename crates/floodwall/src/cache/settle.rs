//! The end of a read that missed: its flight's answer or, under `stale_if_error`, an old value.

use super::{Address, Core, Purpose, Sighting, read::Found};
use crate::{
    Key, boxed,
    cached::Source,
    clock::duration,
    error::{Error, ErrorKind},
    flight::{Answer, Waiter, inside_loader},
    policy::{Standing, Verdict},
    trust::{Basis, REVOKED},
};
use std::pin::pin;
use tokio::time::timeout;

impl<K: Key + Clone + Send + Sync + 'static, V: Send + Sync + 'static> Core<K, V> {
    /// Waits for the flight, and falls back on `stale_if_error`.
    pub(super) async fn settle(
        &self,
        address: &Address,
        waiter: Waiter<V>,
    ) -> Result<Found<V>, Error> {
        let policy = &self.cache.policy;
        let mut answer = pin!(waiter.answer());
        // A loader must not go on while the load that it awaited still runs on its permit.
        let outcome = match policy.stale_if_error {
            window if window == 0 || inside_loader() => answer.await,
            _ => match timeout(duration(policy.soft_timeout), &mut answer).await {
                Ok(outcome) => outcome,
                Err(_) => match boxed(|| self.last_resort(address)).await {
                    Some(stale) => {
                        waiter.leave_running();
                        Ok(stale)
                    }
                    None => answer.await,
                },
            },
        };
        let answer = match outcome {
            Err(error) if policy.stale_if_error > 0 && error.kind() != ErrorKind::Busy => {
                boxed(|| self.last_resort(address)).await.ok_or(error)?
            }
            outcome => outcome?,
        };
        let Answer { copy, source, stale, .. } = answer;
        Ok(self.found(copy.value.clone(), source, stale, self.cache.now() - copy.loaded_at))
    }

    /// Looks afresh, because the value that the caller first saw may have been invalidated since.
    async fn last_resort(&self, address: &Address) -> Option<Answer<V>> {
        let mut asked = self.ask(address, Purpose::Confirm);
        let sighting = self.sight(address, &mut asked).await;
        let now = self.cache.now();
        let from_redis = sighting.as_ref().and_then(|sighting| match sighting.verdict {
            Verdict::Ours(times, _) => self.decode(address, sighting, times),
            _ => None,
        });
        let (source, confirmed) = (
            if from_redis.is_some() { Source::Redis } else { Source::Local },
            from_redis.is_some(),
        );
        // If Redis answered, it has the last word on any copy that it could have known of.
        let stands = |basis: &Basis| {
            let witnessed = |sighting: &Sighting| {
                basis.witness.is_some() && basis.witness == sighting.witness()
            };
            basis.until() != REVOKED
                && (basis.is_alone() || sighting.as_ref().is_none_or(witnessed))
        };
        let local =
            || self.local.get_surely(address.local_key()).filter(|copy| stands(&copy.basis));
        let copy = from_redis.or_else(local)?;
        let standing = self.standing(&copy, now);
        let stale = standing >= Standing::Stale || !(confirmed || now < copy.basis.until());
        // "Absent" has no way to say that it is stale.
        (standing < Standing::Expired && !(stale && copy.value.is_none())).then_some(Answer {
            copy,
            source,
            stale,
            private: false,
        })
    }
}
