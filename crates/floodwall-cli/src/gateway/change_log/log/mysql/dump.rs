//! The connection on which the server sends its binlog.

use std::{panic::AssertUnwindSafe, time::Duration};

use anyhow::{Context, Result, anyhow};
use futures_util::{FutureExt, StreamExt};
use mysql_async::{
    BinlogStream, BinlogStreamRequest,
    binlog::{EventType, events::Event},
    prelude::Queryable,
};

use super::{
    place::Place,
    session::{Login, Questions, in_time, plain},
};
use crate::gateway::connect::mysql::Target;

/// The server also learns that we are gone only by failing to send one.
const HEARTBEAT: Duration = Duration::from_millis(500);

pub struct Dump(BinlogStream);

impl Dump {
    /// Reads the server of `log` from a place in the named file. Also says when that was created.
    pub async fn open(
        target: &Target,
        log: &Questions,
        (place, file): &(Place, Vec<u8>),
    ) -> Result<(Self, u32)> {
        let Login { mut conn, server, .. } = Login::new(target).await?;
        log.expect(&server)?;
        let byte = u32::try_from(place.byte).context("the binlog's last file is over 4 GB")?;
        // A server throws off a reader when another comes with its id. People choose small ones.
        let request = BinlogStreamRequest::new(fastrand::u32(1 << 31..));
        in_time(async {
            let nanoseconds = HEARTBEAT.as_nanos();
            let settings = format!(
                "SET @mariadb_slave_capability = 4, @master_heartbeat_period = {nanoseconds}, \
                 @source_heartbeat_period = {nanoseconds}"
            );
            conn.query_drop(settings).await.map_err(plain)?;
            let stream = conn.get_binlog_stream(request.with_filename(file).with_pos(byte.into()));
            let mut dump = Self(stream.await.map_err(plain)?);
            loop {
                // This skips the first rotation, whose file name ends in a checksum on MariaDB.
                let header = dump.next().await?.header();
                if header.event_type() == Ok(EventType::FORMAT_DESCRIPTION_EVENT) {
                    return Ok((dump, header.timestamp()));
                }
            }
        })
        .await
    }

    /// Cancelling it loses nothing.
    pub async fn next(&mut self) -> Result<Event> {
        // The driver panics at an event that is cut short.
        let event = AssertUnwindSafe(self.0.next()).catch_unwind().await;
        let event = event.map_err(|_| anyhow!("the binlog has a malformed event"))?;
        event.context("the server stopped sending its binlog")?.map_err(plain)
    }
}
