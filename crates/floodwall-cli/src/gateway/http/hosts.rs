//! The `Host` check. A web page can point its own name at 127.0.0.1, but cannot hide that name.

use std::net::{IpAddr, SocketAddr};

use hyper::{Version, header::HOST, http::request::Parts};

use super::Problem;
use crate::gateway::config::Config;

pub struct Hosts {
    on_loopback: bool,
    allowed: Vec<String>,
    /// The port's own address, which is what most clients send.
    own: String,
}

impl Hosts {
    pub fn new(config: &Config, address: SocketAddr) -> Self {
        Self {
            on_loopback: address.ip().to_canonical().is_loopback(),
            allowed: config.allowed_hosts.iter().map(|host| host.0.clone()).collect(),
            own: address.to_string(),
        }
    }

    pub fn check(&self, request: &Parts) -> Result<(), Problem> {
        if !self.on_loopback && self.allowed.is_empty() {
            return Ok(());
        }
        let mut headers = request.headers.get_all(HOST).iter();
        let host = match (request.uri.authority(), headers.next(), headers.next()) {
            (Some(authority), _, None) => authority.as_str().as_bytes(),
            (None, Some(header), None) => header.as_bytes(),
            // Health checkers still speak HTTP/1.0. Browsers do not.
            (None, None, _) if request.version == Version::HTTP_10 => return Ok(()),
            _ => return Err(Problem::bad_request("send exactly one Host header")),
        };
        let is_allowed =
            host == self.own.as_bytes() || str::from_utf8(host).is_ok_and(|host| self.allows(host));
        if is_allowed { Ok(()) } else { Err(Problem::forbidden_host()) }
    }

    fn allows(&self, host: &str) -> bool {
        let name = match host.rsplit_once(':') {
            Some((name, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => name,
            _ => host,
        };
        let name = name.trim_matches(['[', ']']).trim_end_matches('.');
        name.eq_ignore_ascii_case("localhost")
            || self.allowed.iter().any(|allowed| allowed.eq_ignore_ascii_case(name))
            // Off loopback, probes and scrapers call by address.
            || name.parse().is_ok_and(|ip: IpAddr| !self.on_loopback || ip.to_canonical().is_loopback())
    }
}
