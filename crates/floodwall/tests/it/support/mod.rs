mod db;
mod site;

pub use db::{Db, Shops};
pub use floodwall::{Cached, ErrorKind, Floodwall, Source};
pub use site::{Site, connected, patient};
pub use std::time::Duration;
pub use testbed::eventually;

use tokio::task::JoinHandle;

pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// The row, which must exist.
pub async fn read(shops: &Shops, id: i64) -> String {
    Cached::into_owned(shops.get(&id).await.unwrap().unwrap())
}

pub async fn meta(shops: &Shops, id: i64) -> floodwall::Meta {
    Cached::meta(&shops.get(&id).await.unwrap().unwrap())
}

pub async fn failure(shops: &Shops, id: i64) -> ErrorKind {
    shops.get(&id).await.unwrap_err().kind()
}

pub fn spawn_read(shops: &Shops, id: i64) -> JoinHandle<String> {
    let shops = shops.clone();
    tokio::spawn(async move { read(&shops, id).await })
}

/// Reads until the local tier answers.
pub async fn copy_locally(shops: &Shops, id: i64) {
    eventually("the key has a local copy", async || meta(shops, id).await.source == Source::Local)
        .await;
}

pub async fn missed(shops: &Shops, misses: u64) {
    eventually("the callers have missed", async || shops.stats().misses >= misses).await;
}

pub async fn coalesced(shops: &Shops, callers: u64) {
    eventually("the callers wait for another's load", async || shops.stats().coalesced >= callers)
        .await;
}

pub async fn landed(shops: &Shops) {
    eventually("no flight is left", async || shops.stats().flights == 0).await;
}

pub async fn becomes(shops: &Shops, id: i64, row: &str) {
    eventually("the new row is served", async || read(shops, id).await == row).await;
}

/// Makes a test of each `async fn(Site)` for each kind of site.
macro_rules! on_every_site {
    ($($test:ident),+ $(,)?) => {
        $crate::support::on_every_site!(@ standalone: $($test)+);
    };
    (@ $site:ident: $($test:ident)+) => {
        mod $site {$(
            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn $test() {
                super::$test($crate::support::Site::$site()).await;
            }
        )+}
    };
}
pub(crate) use on_every_site;
