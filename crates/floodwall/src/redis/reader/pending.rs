//! One caller's read, from its place in a batch to its reply.

use super::{
    SENDERS,
    batch::{Batch, Outcome, bytes_of},
};
use crate::{
    clock::Micros,
    redis::{Redis, Unavailable, link::Link},
    trust::Voucher,
};
use redis::Value;
use std::sync::{Arc, atomic::Ordering::Relaxed};
use tokio::sync::SetOnce;

/// A read that has its place in a batch, if its node has a link.
pub(crate) struct PendingRead {
    place: Option<(Outcome, usize)>,
    /// Set until the batch that this read opened has been handed to a sender.
    opened: Option<Arc<Link>>,
    /// Set if this read made its batch large enough to leave.
    filled: Option<Arc<Link>>,
    prompt: bool,
}

impl PendingRead {
    const UNQUEUED: Self = Self { place: None, opened: None, filled: None, prompt: true };

    /// Queues `name`, and a `companion` in the same batch.
    #[inline]
    pub(in crate::redis) fn queue(
        link: Option<&Arc<Link>>,
        name: &[u8],
        companion: Option<&[u8]>,
        tracked: bool,
    ) -> (Self, Self) {
        let (mut read, mut beside) = (Self::UNQUEUED, Self::UNQUEUED);
        let Some(link) = link else { return (read, beside) };
        let mut unsent = link.reader.unsent.lock();
        if unsent.closed {
            return (read, beside);
        }
        if unsent.batches.back().is_none_or(|batch| batch.ends.len() >= link.batch_limit.get()) {
            let batch = Batch::with_room_for(unsent.last_len);
            unsent.batches.push_back(batch);
            read.opened = Some(link.clone());
        }
        read.prompt = unsent.batches.len() <= 2 * SENDERS;
        let (half_crowd, hasher) = (unsent.half_crowd(), &link.reader.hasher);
        if let Some(batch) = unsent.batches.back_mut() {
            let before = batch.ends.len();
            batch.tracked |= tracked;
            read.place = Some((batch.outcome.clone(), batch.add(name, hasher)));
            beside.place =
                companion.map(|name| (batch.outcome.clone(), batch.add_companion(name, hasher)));
            read.filled =
                (before < half_crowd && half_crowd <= batch.ends.len()).then(|| link.clone());
        }
        (read, beside)
    }

    /// Separate from queueing, so that all the keys of one call get into one batch.
    pub fn send(&mut self) {
        self.opened.take().inspect(|link| link.reader.ready.notify_one());
    }

    /// A caller that is alone on an idle link sends its own batch, which saves two task switches.
    /// Nothing is awaited between queueing and this, so a batch that one thread filled holds only
    /// this caller's keys, and cancelling it harms no one.
    fn take_own_batch(&mut self) -> Option<(Arc<Link>, Batch)> {
        let (reader, (outcome, _)) = (&self.opened.as_ref()?.reader, self.place.as_ref()?);
        let mut unsent = reader.unsent.lock();
        let own =
            |batch: &&Batch| Arc::ptr_eq(&batch.outcome, outcome) && batch.only_thread.is_some();
        let quiet = unsent.last_len <= unsent.batches.front().filter(own)?.ends.len()
            && reader.in_flight.load(Relaxed) == 0;
        let batch = if quiet { unsent.take(&reader.in_flight)? } else { return None };
        drop(unsent);
        Some((self.opened.take()?, batch))
    }

    /// Whether it has so few batches before it that it arrives within three of the longest waits.
    pub fn is_prompt(&self) -> bool {
        self.prompt
    }

    /// Waits for its batch.
    pub async fn arrive(&mut self) {
        if let Some(own) = self
            .take_own_batch()
            .map(|(link, batch)| Box::pin(async move { batch.send(&link).await }))
        {
            own.await;
        }
        self.send();
        self.filled.take().inspect(|link| link.reader.ready.notify_one());
        if let Some((outcome, _)) = &self.place {
            outcome.wait().await;
        }
    }

    /// `None` until it has arrived, and if its batch failed or it was redirected.
    #[inline]
    pub fn reply(&self) -> Option<Reply<'_>> {
        let (outcome, place) = self.place.as_ref()?;
        let answer = outcome.get()?.as_ref().ok()?;
        let value = answer
            .values
            .get(*place)
            .filter(|value| matches!(value, Value::BulkString(_) | Value::Nil))?;
        Some(Reply { bytes: bytes_of(value), voucher: &answer.voucher, offset: answer.offset })
    }

    /// Waits for the reply, and asks again after a redirect or a change of link.
    pub async fn complete(&mut self, redis: &Redis, name: &[u8]) -> Result<Reply<'_>, Unavailable> {
        self.arrive().await;
        if self.reply().is_none() {
            let mut answer = Box::pin(redis.run(name, |calls| _ = calls.command("GET"))).await?;
            answer.values = vec![
                answer.values.pop().filter(|value| bytes_of(value).is_some()).unwrap_or(Value::Nil),
            ];
            self.place = Some((Arc::new(SetOnce::new_with(Some(Ok(answer)))), 0));
        }
        self.reply().ok_or(Unavailable)
    }
}

impl Drop for PendingRead {
    fn drop(&mut self) {
        self.send();
    }
}

/// One key's part of a batch's answer.
#[derive(Clone, Copy)]
pub(crate) struct Reply<'a> {
    pub bytes: Option<&'a [u8]>,
    pub voucher: &'a Voucher,
    /// How far the server's clock is ahead of ours.
    pub offset: Micros,
}
