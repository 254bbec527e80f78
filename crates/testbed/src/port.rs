//! Loopback ports that a server can give up and take again.

use std::{
    io,
    net::{Ipv4Addr, TcpListener},
    ops::Range,
};

/// Below the kernel's ephemeral range, so no outgoing connection takes the port of a stopped server.
const PORTS: Range<u16> = 10_000..22_000;

pub(crate) fn listen(port: u16) -> io::Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port))
}

pub(crate) fn listen_on_any() -> (u16, TcpListener) {
    (0..1000)
        .map(|_| fastrand::u16(PORTS))
        .find_map(|port| Some((port, listen(port).ok()?)))
        .expect("no free loopback port")
}

/// A port that was free a moment ago.
pub fn free_port() -> u16 {
    listen_on_any().0
}
