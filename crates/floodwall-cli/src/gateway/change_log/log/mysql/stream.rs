//! Gives the binlog's events in batches, and says when it has caught up.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Result, bail};
use futures_util::FutureExt;
use mysql_async::binlog::events::Event as Logged;
use tokio::time::{Instant, sleep_until};

use super::{
    decoder::Decoder,
    dump::Dump,
    session::error_code,
    visibility::Mark,
    watch::{Incomplete, Probe, Watch},
};
use crate::gateway::change_log::{catalog::Catalog, event::Event, log::interface::Stream};

/// Twenty heartbeats, so that a very large row has time to arrive.
const MAX_SILENCE: Duration = Duration::from_secs(10);
/// A batch ends with the event that takes it past this much of the log.
const BATCH_BYTES: usize = 32 << 10;
/// Compression can fit very many rows in those bytes.
const BATCH_EVENTS: usize = 2048;
const CANNOT_READ_BINLOG: u16 = 1236;

pub struct Binlog {
    dump: Dump,
    decoder: Decoder,
    watch: Watch,
    /// The oldest that the stream has not reached.
    probe: Option<Probe>,
    /// Kept while the decoder waits, in case the caller gives up.
    unread: Option<Logged>,
    last_heard: Instant,
    must_not_resume: Arc<AtomicBool>,
}

impl Binlog {
    pub fn new(
        dump: Dump,
        decoder: Decoder,
        watch: Watch,
        must_not_resume: Arc<AtomicBool>,
    ) -> Self {
        let last_heard = Instant::now();
        Self { dump, decoder, watch, probe: None, unread: None, last_heard, must_not_resume }
    }

    async fn batch(&mut self) -> Result<Vec<Event<Mark>>> {
        let mut bytes = 0;
        while bytes < BATCH_BYTES && self.decoder.events.len() < BATCH_EVENTS {
            if let Some(event) = &self.unread {
                self.decoder.read(event).await?;
                bytes += event.header().event_size() as usize;
            }
            self.unread = self.dump.next().now_or_never().transpose()?;
            if self.unread.is_none() {
                self.report_progress();
                if !self.decoder.events.is_empty() {
                    break;
                }
                if mem::take(&mut bytes) > 0 {
                    self.last_heard = Instant::now();
                }
                self.wait().await?;
            }
            // Under steady writes, a batch would seldom happen to end between transactions.
            if matches!(self.decoder.events.last(), Some(Event::Commit { .. })) {
                self.report_progress();
            }
        }
        if bytes > 0 {
            self.last_heard = Instant::now();
        }
        if let Some(ended) = (&mut self.watch.task).now_or_never() {
            return Err(ended?);
        }
        Ok(mem::take(&mut self.decoder.events))
    }

    /// Until there is an event or a probe.
    async fn wait(&mut self) -> Result<()> {
        tokio::select! {
            biased;
            ended = &mut self.watch.task => return Err(ended?),
            event = self.dump.next() => self.unread = Some(event?),
            Some(probe) = self.watch.probes.recv(), if self.probe.is_none() => self.probe = Some(probe),
            () = sleep_until(self.last_heard + MAX_SILENCE) => {
                bail!("the server sent no binlog for {}", humantime::format_duration(MAX_SILENCE));
            }
        }
        Ok(())
    }

    fn report_progress(&mut self) {
        let Some(place) = self.decoder.resting_place() else { return };
        let mut reached = None;
        while let Some(probe) = self.probe.take().or_else(|| self.watch.probes.try_recv().ok()) {
            if probe.head > place {
                self.probe = Some(probe);
                break;
            }
            reached = Some(probe.as_of);
        }
        if let Some(as_of) = reached.filter(|_| reached > self.decoder.layouts.doubted_until) {
            let position = self.decoder.position();
            self.decoder.events.push(Event::CaughtUp { position, as_of });
        }
    }
}

impl Stream<Mark> for Binlog {
    async fn next(&mut self) -> Result<Vec<Event<Mark>>> {
        loop {
            let events = self.batch().await.inspect_err(|error| {
                // Resuming would meet the same damage again.
                if error.is::<Incomplete>() || error_code(error) == Some(CANNOT_READ_BINLOG) {
                    self.must_not_resume.store(true, Ordering::Relaxed);
                }
            })?;
            if !events.is_empty() {
                return Ok(events);
            }
            tokio::task::yield_now().await;
        }
    }

    fn follow(&mut self, catalog: &Catalog) {
        self.decoder.follow(catalog);
    }
}
