//! A connection, as messages in and bytes out.

use std::{collections::HashMap, io, time::Duration};

use bytes::BytesMut;
use postgres_protocol::message::{
    backend::{Header, Message},
    frontend,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::route::{Canceller, Io, Route, Stream};

const READ_BYTES: usize = 8 << 10;
/// No message of a login comes near this, but another protocol's greeting may seem to.
const MAX_LOGIN_MESSAGE_BYTES: i32 = 1 << 20;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Wire {
    stream: Stream,
    incoming: BytesMut,
    outgoing: BytesMut,
    settings: HashMap<String, String>,
    canceller: Canceller,
    is_logged_in: bool,
}

impl Wire {
    pub(super) fn new(stream: Stream, route: Route) -> Self {
        Self {
            stream,
            incoming: BytesMut::new(),
            outgoing: BytesMut::new(),
            settings: HashMap::new(),
            canceller: Canceller { route, key: None },
            is_logged_in: false,
        }
    }

    /// Messages written here leave at the next [`flush`](Self::flush).
    pub fn outgoing(&mut self) -> &mut BytesMut {
        &mut self.outgoing
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        self.stream.io.write_all_buf(&mut self.outgoing).await?;
        self.stream.io.flush().await
    }

    /// The next message that answers one of ours. Dropping the future loses nothing.
    pub async fn receive(&mut self) -> io::Result<Message> {
        loop {
            if !self.is_logged_in
                && Header::parse(&self.incoming)?.is_some_and(|h| h.len() > MAX_LOGIN_MESSAGE_BYTES)
            {
                return Err(super::route::not_postgres());
            }
            match Message::parse(&mut self.incoming)? {
                Some(Message::ParameterStatus(body)) => {
                    self.settings.insert(body.name()?.into(), body.value()?.into());
                }
                Some(Message::BackendKeyData(body)) => {
                    self.canceller.key = Some((body.process_id(), body.secret_key()));
                }
                Some(Message::NoticeResponse(_) | Message::NotificationResponse(_)) => {}
                Some(message) => {
                    self.is_logged_in |= matches!(message, Message::ReadyForQuery(_));
                    return Ok(message);
                }
                None => self.read().await?,
            }
        }
    }

    async fn read(&mut self) -> io::Result<()> {
        // For a message that has begun, `parse` has made room already.
        if self.incoming.len() < READ_BYTES {
            self.incoming.reserve(READ_BYTES);
        }
        match self.stream.io.read_buf(&mut self.incoming).await? {
            0 => Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the server closed the connection",
            )),
            _ => Ok(()),
        }
    }

    /// What the server last reported for a setting such as `DateStyle`.
    pub fn setting(&self, name: &str) -> Option<&str> {
        self.settings.get(name).map(String::as_str)
    }

    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// What was read and not yet parsed, and the socket, for messages too long to be held whole.
    pub fn into_bytes(self) -> (BytesMut, Box<dyn Io>) {
        (self.incoming, self.stream.io)
    }

    pub(super) fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Waits briefly for the server to hang up, as the session counts against its limit till then.
    pub async fn close(mut self) {
        frontend::terminate(&mut self.outgoing);
        let goodbye = async {
            self.flush().await?;
            tokio::io::copy(&mut self.stream.io, &mut tokio::io::sink()).await
        };
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, goodbye).await;
    }
}
