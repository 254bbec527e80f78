//! The HTTP service behind the caches. It gives one answer to every request, and counts them.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use anyhow::Result;

pub struct Origin {
    pub address: SocketAddr,
    requests: Arc<AtomicUsize>,
}

impl Origin {
    /// It runs until the process ends.
    pub fn start(body: &str) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let origin = Self { address: listener.local_addr()?, requests: Arc::default() };
        let requests = origin.requests.clone();
        // The ETag makes the peers send one, as Floodwall always does.
        let answer = format!(
            "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nETag: \"0123456789abcdef\"\r\n\
             Content-Length: {}\r\nConnection: close\r\n\r\n{body}",
            body.len()
        );
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                if BufReader::new(&stream).lines().map_while(Result::ok).any(|line| line.is_empty())
                {
                    requests.fetch_add(1, SeqCst);
                    // A failed write shows as a wrong answer from the cache.
                    let _ = stream.write_all(answer.as_bytes());
                }
            }
        });
        Ok(origin)
    }

    /// The number of requests since the last call.
    pub fn take_requests(&self) -> usize {
        self.requests.swap(0, SeqCst)
    }
}
