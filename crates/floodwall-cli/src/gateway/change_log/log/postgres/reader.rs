//! Turns what a WAL sender sends into batches of events.

use std::{mem, sync::Arc};

use anyhow::{Context, Result, bail};
use bytes::{BufMut, BytesMut};
use postgres_protocol::message::backend;
use tokio::{
    io::{self, AsyncRead, AsyncReadExt, BufReader},
    sync::mpsc,
};

use super::{
    pgoutput::{Decoder, Input, Message},
    progress::Progress,
    visibility::{Lsn, Mark, Viewpoint},
};
use crate::gateway::{
    change_log::event::{Event, Position},
    connect::postgres::ServerError,
};

/// How much of the stream is read at once, and goes into one batch.
const BATCH_BYTES: usize = 64 << 10;

pub type Batch = Result<Vec<Event<Mark>>>;

pub struct Reader {
    source: Arc<Viewpoint>,
    history: Arc<str>,
    progress: Arc<Progress>,
    decoder: Decoder,
    /// The transaction that is being sent.
    xid: Option<u32>,
    events: Vec<Event<Mark>>,
}

impl Reader {
    pub fn new(source: Arc<Viewpoint>, progress: Arc<Progress>) -> Self {
        let history = source.history().into();
        Self { source, history, progress, decoder: Decoder::default(), xid: None, events: vec![] }
    }

    pub fn position(&self, lsn: Lsn) -> Position {
        Position { history: self.history.clone(), offset: (0, lsn) }
    }

    /// Ends only with an error.
    pub async fn run(
        mut self,
        input: impl AsyncRead + Unpin + Send,
        batches: &mpsc::Sender<Batch>,
    ) -> Result<()> {
        let mut input = BufReader::with_capacity(BATCH_BYTES, input);
        let (mut bytes, mut is_copying) = (0, false);
        loop {
            let tag = input.read_u8().await.context("the server closed the change log")?;
            let length = input.read_u32().await?.saturating_sub(4);
            let mut body = (&mut input).take(length.into());
            match tag {
                b'd' => self.read_data(&mut body).await?,
                b'E' => return Err(read_error(&mut body).await?.into()),
                b'W' => is_copying = true,
                // The answer to the `COMMIT` before it.
                b'C' | b'Z' if !is_copying => {}
                // A notice, or a setting's new value.
                b'N' | b'S' => {}
                _ => bail!("the server ended the change log"),
            }
            if body.limit() > 0 {
                io::copy_buf(&mut body, &mut io::sink()).await?;
            }
            bytes += length as usize;
            if bytes >= BATCH_BYTES || input.buffer().is_empty() {
                bytes = 0;
                self.progress.note_heard();
                if !self.events.is_empty() {
                    let batch = Ok(mem::take(&mut self.events));
                    batches.send(batch).await.ok().context("nobody reads the change log")?;
                }
            }
        }
    }

    async fn read_data(&mut self, body: &mut impl Input) -> Result<()> {
        match body.read_u8().await? {
            // A keepalive, with the place that the server has decoded up to.
            b'k' if self.xid.is_none() => self.advance(body.read_u64().await?),
            b'k' => {}
            b'w' => {
                body.read_exact(&mut [0; 24]).await?;
                let message = self.decoder.decode(body).await?;
                self.note(message)?;
            }
            _ => bail!("the change log has a message of an unknown kind"),
        }
        Ok(())
    }

    fn note(&mut self, message: Message) -> Result<()> {
        match (message, self.xid) {
            (Message::Preamble, _) => {}
            (Message::Begin { xid }, None) => self.xid = Some(xid),
            (Message::Row(row), Some(_)) => self.events.push(Event::Row(row)),
            (Message::Doubt(tables, cause), Some(_)) => {
                self.events.push(Event::Doubt { tables, cause });
            }
            (Message::Commit { end }, Some(xid)) => {
                let mark = Mark::commit(self.source.clone(), end, xid);
                self.events.push(Event::Commit { mark });
                self.xid = None;
                self.advance(end);
            }
            _ => bail!("the change log has a message that belongs to no transaction"),
        }
        Ok(())
    }

    fn advance(&mut self, lsn: Lsn) {
        if let Some(as_of) = self.progress.advance(lsn) {
            let position = self.position(self.progress.position());
            self.events.push(Event::CaughtUp { position, as_of });
        }
    }
}

async fn read_error(body: &mut impl Input) -> Result<ServerError> {
    let mut fields = Vec::new();
    body.take(BATCH_BYTES as u64).read_to_end(&mut fields).await?;
    let mut message = BytesMut::from(&b"E"[..]);
    message.put_u32(fields.len() as u32 + 4);
    message.put_slice(&fields);
    match backend::Message::parse(&mut message)? {
        Some(backend::Message::ErrorResponse(body)) => Ok(ServerError::from(&body)),
        _ => bail!("the server ended the change log"),
    }
}
