//! An HTTP origin that counts its requests and can hold its answers back.

use std::{
    collections::HashMap,
    io::{BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Condvar, Mutex},
    thread,
};

use super::client::read_head;

/// Answers 404 for every key that it has not been given.
pub struct Origin {
    port: u16,
    shared: Arc<(Mutex<State>, Condvar)>,
}

#[derive(Default)]
struct State {
    answers: HashMap<String, Vec<u8>>,
    requests: usize,
    held: bool,
}

impl Origin {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let origin = Self { port: listener.local_addr().unwrap().port(), shared: Arc::default() };
        let shared = origin.shared.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let shared = shared.clone();
                thread::spawn(move || answer(stream, &shared));
            }
        });
        origin
    }

    /// The table of a cache named `page`, with text keys. Settings can follow it.
    pub fn config(&self) -> String {
        format!("[cache.page]\norigin = 'http://127.0.0.1:{}/{{key}}'\nkey = 'text'\n", self.port)
    }

    pub fn set(&self, key: &str, status: u16, content_type: &str, body: impl AsRef<[u8]>) {
        let response = response(status, content_type, body.as_ref());
        self.shared.0.lock().unwrap().answers.insert(format!("/{key}"), response);
    }

    pub fn requests(&self) -> usize {
        self.shared.0.lock().unwrap().requests
    }

    pub fn hold(&self, held: bool) {
        self.shared.0.lock().unwrap().held = held;
        self.shared.1.notify_all();
    }
}

fn answer(mut stream: TcpStream, (state, released): &(Mutex<State>, Condvar)) -> Option<()> {
    let head = read_head(&mut BufReader::new(&stream))?;
    let mut state = state.lock().unwrap();
    state.requests += 1;
    let state = released.wait_while(state, |state| state.held).unwrap();
    let found = state.answers.get(head.split(' ').nth(1)?).cloned();
    drop(state);
    stream.write_all(&found.unwrap_or_else(|| response(404, "text/plain", b""))).ok()
}

fn response(status: u16, content_type: &str, body: &[u8]) -> Vec<u8> {
    let head = format!(
        "HTTP/1.1 {status} -\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    [head.as_bytes(), body].concat()
}
