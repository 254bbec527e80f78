//! A loopback port of the demo's own, so that an outage never touches the user's server.

use std::{io, net::Ipv4Addr};

use anyhow::{Context, Result};
use redis::{ConnectionAddr, ConnectionInfo};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::oneshot,
    task::JoinSet,
};

use super::keyspace::Keyspace;

pub struct Relay {
    /// The keyspace as reached through this relay.
    pub keyspace: Keyspace,
    /// Carries the sender that confirms the cut.
    cut: Option<oneshot::Sender<oneshot::Sender<()>>>,
    _listening: JoinSet<()>,
}

impl Relay {
    /// With no Redis to lead to, it is dead from the start.
    pub async fn start(upstream: Option<&Keyspace>) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
            .await
            .context("cannot listen on 127.0.0.1, which the outage needs")?;
        let mut keyspace = Keyspace::unique(format!("redis://{}", listener.local_addr()?));
        let mut address = None;
        if let Some(upstream) = upstream {
            let server = upstream.client()?.get_connection_info().clone();
            keyspace.url = with_login(&keyspace.url, &server).context("cannot relay this URL")?;
            keyspace.namespace.clone_from(&upstream.namespace);
            address = Some(server.addr().clone());
        }

        let (cut, is_cut) = oneshot::channel::<oneshot::Sender<()>>();
        let mut listening = JoinSet::new();
        listening.spawn(async move {
            let mut connections = JoinSet::new();
            let confirmation = tokio::select! {
                confirmation = is_cut => confirmation.ok(),
                () = forward_all(&listener, address, &mut connections) => None,
            };
            connections.shutdown().await;
            drop(confirmation);
            // Hanging up, rather than closing the port, keeps another program from taking it.
            while listener.accept().await.is_ok() {}
        });
        Ok(Self { keyspace, cut: Some(cut), _listening: listening })
    }

    /// Returns once every connection is closed. New ones are closed as they come.
    pub async fn cut(&mut self) {
        let (confirmation, confirmed) = oneshot::channel();
        let _ = self.cut.take().map(|cut| cut.send(confirmation));
        let _ = confirmed.await; // Dropping the sender is the signal.
    }
}

fn with_login(url: &str, server: &ConnectionInfo) -> Option<String> {
    let login = server.redis_settings();
    // The setters escape everything but the escape character.
    let escaped = |text: &str| text.replace('%', "%25");
    let mut url = redis::parse_redis_url(url)?;
    url.set_username(&escaped(login.username().unwrap_or_default())).ok()?;
    url.set_password(login.password().map(escaped).as_deref()).ok()?;
    url.set_path(&login.db().to_string());
    Some(url.into())
}

async fn forward_all(
    listener: &TcpListener,
    address: Option<ConnectionAddr>,
    connections: &mut JoinSet<io::Result<(u64, u64)>>,
) {
    let Some(address) = address else { return };
    while let Ok((client, _)) = listener.accept().await {
        connections.spawn(forward(client, address.clone()));
    }
}

async fn forward(mut client: TcpStream, address: ConnectionAddr) -> io::Result<(u64, u64)> {
    match address {
        ConnectionAddr::Tcp(host, port) => {
            copy_bidirectional(&mut client, &mut TcpStream::connect((host, port)).await?).await
        }
        #[cfg(unix)]
        ConnectionAddr::Unix(path) => {
            copy_bidirectional(&mut client, &mut tokio::net::UnixStream::connect(path).await?).await
        }
        _ => Err(io::ErrorKind::Unsupported.into()),
    }
}
