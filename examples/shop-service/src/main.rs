//! A shop service that reads through Floodwall. This file starts and stops it.

mod db;
mod failure;
mod shop;

use anyhow::{Context, Result, ensure};
use floodwall::Floodwall;
use std::{env, net::Ipv4Addr, time::Duration};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};

#[tokio::main]
async fn main() -> Result<()> {
    tracing_subscriber::fmt().init();
    let port = env::var("PORT").map_or(Ok(3000), |port| port.parse::<u16>());
    let port = port.context("PORT must be a number from 0 to 65535")?;
    let file = env::var("SHOP_DB").unwrap_or_else(|_| "shop.db".to_owned());

    let db =
        db::open(file.as_ref()).await.with_context(|| format!("cannot open SHOP_DB {file:?}"))?;
    let wall = match env::var("REDIS_URL") {
        Ok(url) => Floodwall::connect(&url, "shop").await.context("cannot use REDIS_URL")?,
        Err(_) => Floodwall::in_memory(),
    };
    let router = shop::router(wall.clone(), db.clone())?;

    let stop = stop_signal()?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
        .await
        .with_context(|| format!("cannot listen on port {port}; set PORT to a free one"))?;
    tracing::info!("listening on http://{}", listener.local_addr()?);
    axum::serve(listener, router).with_graceful_shutdown(stop).await?;

    // Requests need the cache, and the cache's commits need the pool, so they stop in that order.
    tracing::info!("delivering invalidations");
    let left = wall.shutdown(Duration::from_secs(10)).await;
    db.close().await;
    ensure!(left.is_clean(), "stopped with work left: {left:?}");
    Ok(())
}

/// Takes over SIGTERM and Ctrl-C at once, and resolves at the first of them.
fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("finishing requests");
    })
}
