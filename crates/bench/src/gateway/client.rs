//! One keep-alive HTTP connection, which blocks.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

const PATIENCE: Duration = Duration::from_secs(60);

pub struct Client {
    stream: BufReader<TcpStream>,
    head: String,
    pub body: Vec<u8>,
}

impl Client {
    pub fn connect(port: u16) -> Result<Self> {
        let stream = TcpStream::connect(("127.0.0.1", port))?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(Self { stream: BufReader::new(stream), head: String::new(), body: Vec::new() })
    }

    /// `request` is a method and a path, and each of `headers` ends in CRLF. Returns the status.
    pub fn send(&mut self, request: &str, headers: &str) -> Result<u16> {
        let text = format!("{request} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n");
        self.stream.get_mut().write_all(text.as_bytes())?;
        self.head.clear();
        while !self.head.ends_with("\r\n\r\n") {
            ensure!(self.stream.read_line(&mut self.head)? > 0, "the gateway hung up on {request}");
        }
        let status = self.head.split(' ').nth(1).context("an answer has no status")?.parse()?;
        let length = match status {
            204 | 304 => 0,
            _ => self.header("content-length").parse().context("an answer has no length")?,
        };
        self.body.resize(length, 0);
        self.stream.read_exact(&mut self.body)?;
        Ok(status)
    }

    /// As `send`, and fails on another status.
    pub fn expect(&mut self, status: u16, request: &str, headers: &str) -> Result<()> {
        let found = self.send(request, headers)?;
        ensure!(found == status, "{request} got {found}, not {status}");
        Ok(())
    }

    /// Of the last answer. Empty if it had none.
    pub fn header(&self, lowercase_name: &str) -> &str {
        let mut lines = self.head.lines();
        lines.find_map(|line| line.strip_prefix(lowercase_name)?.strip_prefix(": ")).unwrap_or("")
    }

    pub fn says(&self, text: &str) -> bool {
        str::from_utf8(&self.body).is_ok_and(|body| body.contains(text))
    }
}

pub fn batch_path(ids: impl Iterator<Item = u64>) -> String {
    format!("/shop?{}", ids.map(|id| format!("key={id}")).collect::<Vec<_>>().join("&"))
}
