//! The gateways' processes, each on fixed ports and with a link of its own to the database.

use super::database::Database;
use crate::{
    event::{Entry, MILLISECOND, Micros, Process, SECOND, Served, Shape, duration, now},
    fleet::Processes,
    settings::{MAX_LAG, NAMESPACE, WORKERS},
    stage::Stage,
};
use serde_json::Value;
use std::{
    fs, io,
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
    thread::sleep,
    time::SystemTime,
};
use testbed::{Proxy, Server, free_port};

/// A gateway that reports more lag says itself that times are not calm.
const LITTLE_LAG: Micros = 700 * MILLISECOND;
/// How long the gateways get to be ready, or in order again after a fault.
pub const PATIENCE: Micros = 20 * SECOND;

pub struct Gateway {
    server: Server,
    admin_port: u16,
    pub database_link: Proxy,
    agent: ureq::Agent,
    earlier_logs: Mutex<String>,
}

/// What `/stats` says.
#[derive(Clone, Copy, Default)]
pub struct Health {
    pub has_redis: bool,
    pub has_little_lag: bool,
    pub is_listening: bool,
}

fn config(redis: &str, database: &str, [first, second]: [&str; 2]) -> String {
    let max_lag = MAX_LAG / MILLISECOND;
    format!(
        r#"
        [redis]
        url = "{redis}"
        namespace = "{NAMESPACE}"

        [database]
        url = "{database}"
        change_log = {{ max_lag = "{max_lag}ms" }}

        [cache.shop]
        query = "SELECT version FROM shop WHERE id = {first}"
        key = "integer"
        ttl = "24h"

        [cache.products]
        query = "SELECT version FROM product WHERE shop_id = {first} ORDER BY id LIMIT 2 OFFSET {second}"
        key = [{{ name = "shop", type = "integer" }}, {{ name = "offset", type = "integer" }}]
        rows = "many"
        ttl = "24h"

        [cache.review]
        query = "SELECT r.version, s.version AS shop FROM review r JOIN shop s ON s.id = r.shop_id WHERE r.id = {first}"
        key = "integer"
        ttl = "24h"

        [cache.coupon]
        query = "SELECT version FROM coupon WHERE id = {first}"
        key = "integer"
        ttl = "24h"
        absent_ttl = "24h"
        keys_query = "SELECT id FROM coupon"
        bloom_filter = true
        "#
    )
}

impl Gateway {
    fn start(binary: PathBuf, redis: &str, database: &Database) -> Self {
        let (database_link, admin_port) = (Proxy::start(database.port()), free_port());
        let url = database.url_through(database_link.port());
        let config = config(redis, &url, database.parameters());
        let server = Server::start("admin_listen", move |port, directory| {
            fs::write(directory.join("floodwall.toml"), &config).expect("write the config");
            let mut command = Command::new(&binary);
            command.current_dir(directory).args(["serve", "floodwall.toml"]);
            command.arg(format!("--listen=127.0.0.1:{port}"));
            command.arg(format!("--admin-listen=127.0.0.1:{admin_port}"));
            command
        });
        let agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build();
        Self {
            server,
            admin_port,
            database_link,
            agent: agent.into(),
            earlier_logs: <_>::default(),
        }
    }

    /// The status, the `Cache-Status` and the body. It waits for as long as the gateway is paused.
    fn request(&self, port: u16, path: &str) -> Option<(u16, String, Value)> {
        let mut reply = self.agent.get(format!("http://127.0.0.1:{port}{path}")).call().ok()?;
        let body =
            serde_json::from_slice(&reply.body_mut().read_to_vec().ok()?).unwrap_or_default();
        let how = reply.headers().get("cache-status").and_then(|value| value.to_str().ok());
        Some((reply.status().as_u16(), how.unwrap_or_default().into(), body))
    }

    pub fn get(&self, Entry(shape, id): Entry) -> Option<Served> {
        let (path, fields): (_, &[_]) = match shape {
            Shape::Lookup => (format!("/shop/{id}"), &["/version"]),
            Shape::List => {
                (format!("/products/{}/{}", id / 2, id % 2 * 2), &["/0/version", "/1/version"])
            }
            Shape::Join => (format!("/review/{id}"), &["/version", "/shop"]),
            Shape::Filtered => (format!("/coupon/{id}"), &["/version"]),
        };
        let (_, how, body) = self.request(self.server.port(), &path)?;
        let mut served = Served { versions: [0; 2], loaded: how.contains("fwd=miss") };
        if body["type"] != "urn:floodwall:absent" {
            for (version, field) in served.versions.iter_mut().zip(fields) {
                *version = body.pointer(field)?.as_u64()?;
            }
        }
        Some(served)
    }

    /// All false if it does not answer.
    pub fn health(&self) -> Health {
        let Some((_, _, stats)) = self.request(self.admin_port, "/stats") else {
            return Health::default();
        };
        let lag = stats["change_log"]["lag_seconds"].as_f64();
        Health {
            has_redis: stats["redis"] == "up",
            has_little_lag: lag.is_some_and(|lag| lag < duration(LITTLE_LAG).as_secs_f64()),
            is_listening: stats["change_log"]["role"] == "listening",
        }
    }

    fn is_ready(&self) -> bool {
        matches!(self.request(self.admin_port, "/readyz"), Some((200, ..)))
    }

    pub fn pause(&self) {
        self.server.freeze();
    }

    pub fn resume(&self) {
        self.server.thaw();
    }

    pub fn kill(&self) {
        self.server.kill();
    }

    pub fn stop(&self) -> io::Result<()> {
        let status = self.server.terminate();
        if status.success() {
            Ok(())
        } else {
            Err(io::Error::other(format!("a gateway's {status}")))
        }
    }

    /// Kills it first, if it runs.
    pub fn restart(&self) {
        self.kill();
        self.earlier_logs.lock().unwrap().push_str(&self.server.output());
        self.server.restart();
    }
}

pub struct Gateways(Vec<Gateway>);

impl Gateways {
    pub fn start(binary: &Path, stage: &Stage, database: &Database) -> Self {
        let start = |process: Process| Gateway::start(binary.into(), &stage.url(process), database);
        Self((0..WORKERS).map(start).collect())
    }

    pub fn all(&self) -> &[Gateway] {
        &self.0
    }

    pub fn wait_until_ready(&self) -> io::Result<()> {
        let deadline = now() + PATIENCE;
        while !self.0.iter().all(Gateway::is_ready) {
            if now() > deadline {
                return Err(io::Error::other("the gateways never became ready"));
            }
            sleep(duration(50 * MILLISECOND));
        }
        Ok(())
    }

    /// All that they have printed, with what is needed to match its times to the history's.
    pub fn log(&self) -> String {
        let logs = self.0.iter().enumerate().map(|(process, gateway)| {
            let earlier = gateway.earlier_logs.lock().unwrap();
            format!("process {process}:\n{earlier}{}", gateway.server.output())
        });
        format!("{} µs is {:?}\n{}", now(), SystemTime::now(), String::from_iter(logs))
    }
}

impl Processes for &Gateways {
    fn replace(&mut self, worker: usize) -> io::Result<()> {
        self.0[worker].restart();
        Ok(())
    }

    fn pause(&self, worker: usize) -> io::Result<()> {
        self.0[worker].pause();
        Ok(())
    }

    fn resume(&self, worker: usize) -> io::Result<()> {
        self.0[worker].resume();
        Ok(())
    }
}
