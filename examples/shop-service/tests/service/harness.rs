//! The real binary, and a connection of our own to its database.

use serde_json::{Value, json};
use sqlx::{ConnectOptions, SqliteConnection, sqlite::SqliteConnectOptions};
use std::{
    fs,
    process::{Child, Command},
    time::Duration,
};
use tempfile::NamedTempFile;
use testbed::wait_until;
use tokio::runtime::Runtime;

pub struct Database {
    connection: SqliteConnection,
    runtime: Runtime,
    file: NamedTempFile,
}

impl Database {
    pub fn new() -> Self {
        let (file, runtime) = (NamedTempFile::new().unwrap(), Runtime::new().unwrap());
        let options = SqliteConnectOptions::new().filename(file.path());
        Self { connection: runtime.block_on(options.connect()).unwrap(), runtime, file }
    }

    /// Runs SQL that the service is not told about.
    pub fn run(&mut self, sql: &'static str) {
        self.runtime.block_on(sqlx::raw_sql(sql).execute(&mut self.connection)).unwrap();
    }
}

pub struct Service {
    process: Child,
    log: NamedTempFile,
    address: String,
    http: ureq::Agent,
}

impl Service {
    pub fn start(database: &Database, redis_url: Option<&str>) -> Self {
        let log = NamedTempFile::new().unwrap();
        let process = Command::new(env!("CARGO_BIN_EXE_shop-service"))
            .env_remove("REDIS_URL")
            .envs(redis_url.map(|url| ("REDIS_URL", url)))
            .env("SHOP_DB", database.file.path())
            .env("PORT", "0")
            .stdout(log.reopen().unwrap())
            .spawn()
            .unwrap();
        let http = ureq::Agent::config_builder().proxy(None);
        let http = http.timeout_global(Some(Duration::from_secs(30))).build().into();
        let mut service = Self { process, log, address: String::new(), http };
        service.address = service.wait_for_log("listening on ");
        service
    }

    /// The rest of the first line that has `text`.
    pub fn wait_for_log(&self, text: &str) -> String {
        let find = || {
            let log = fs::read_to_string(&self.log).unwrap();
            Some(log.split_once(text)?.1.split_once('\n')?.0.to_owned())
        };
        wait_until(text, || find().is_some());
        find().unwrap()
    }

    fn url(&self, tenant: u32, path: &str) -> String {
        format!("{}/tenants/{tenant}/{path}", self.address)
    }

    fn get(&self, tenant: u32, path: &str) -> String {
        self.http.get(self.url(tenant, path)).call().unwrap().body_mut().read_to_string().unwrap()
    }

    pub fn banner(&self, tenant: u32) -> String {
        self.get(tenant, "banner")
    }

    pub fn prices(&self, tenant: u32) -> Vec<u64> {
        let products: Vec<Value> = serde_json::from_str(&self.get(tenant, "products")).unwrap();
        products.iter().map(|product| product["cents"].as_u64().unwrap()).collect()
    }

    pub fn save(&self, tenant: u32, id: i64, name: &str, cents: u32) {
        let request = self.http.put(self.url(tenant, &format!("products/{id}")));
        let body = json!({ "name": name, "cents": cents }).to_string();
        request.content_type("application/json").send(body).unwrap();
    }

    pub fn start_sale(&self, tenant: u32) {
        self.http.post(self.url(tenant, "sale")).send_empty().unwrap();
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -s {name} {}", self.process.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    pub fn exits_cleanly(&mut self) -> bool {
        wait_until("the service exits", || self.process.try_wait().unwrap().is_some());
        self.process.wait().unwrap().success()
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
