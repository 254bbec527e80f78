//! The shared tier. Only this module speaks to Redis.

mod cluster;
mod commands;
mod endpoint;
mod handshake;
mod invalidate;
mod link;
mod log;
mod node;
mod reader;
mod replica;
mod routes;
mod sentinel;

pub(crate) use commands::{Fill, Takeover};
pub(crate) use endpoint::{Certificates, Endpoint};
pub(crate) use invalidate::Removal;
pub(crate) use log::Clearance;
pub(crate) use reader::{PendingRead, Reply};

use crate::{
    clock::{Clock, MILLISECOND, Micros, duration},
    coherence::Coherence,
    error::Error,
    key::Name,
    stats::RedisHealth,
    trust::Voucher,
};
use arc_swap::ArcSwap;
use commands::Calls;
use foldhash::HashMap;
use handshake::Failure;
use link::Link;
use node::Node;
use parking_lot::Mutex;
use redis::{ServerError, Value};
use std::{
    sync::{
        Arc, Weak,
        atomic::{
            AtomicBool,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::Duration,
};
use tokio::sync::{Notify, SetOnce};
use tokio_util::sync::CancellationToken;
use xxhash_rust::xxh3::xxh3_64;

/// Redis could not be asked, or refused. The reason is logged once, where it is known.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Unavailable;

pub(crate) struct Settings {
    pub timeout: Duration,
    pub outage_ttl: Micros,
    pub read_from_replicas: bool,
}

/// The replies to one pipeline.
struct Answer {
    values: Vec<Value>,
    voucher: Voucher,
    offset: Micros,
}

/// The primaries known to have started with data from disk.
#[derive(Clone, Copy, Default)]
pub(crate) struct Restarts {
    /// Just after the last such start, on Redis's clock.
    pub latest: Micros,
    /// Uptime comes in whole seconds. This tells a token made in the second of a restart by a
    /// process that knew of it.
    pub digest: u64,
}

pub(crate) struct Redis {
    pub clock: Clock,
    pub coherence: Arc<Coherence>,
    settings: Settings,
    endpoint: Endpoint,
    routes: ArcSwap<routes::Routes>,
    nodes: Mutex<HashMap<String, Arc<Node>>>,
    log: log::Log,
    batch_limit: Arc<reader::BatchLimit>,
    detours: Option<replica::Detours>,
    restarted_nodes: Mutex<HashMap<String, Restarts>>,
    restarts: ArcSwap<Restarts>,
    /// Spares nearly every read a look at `restarts`.
    any_restart: AtomicBool,
    /// The first attempt to learn the topology is over.
    discovered: SetOnce<Result<(), Failure>>,
    topology_doubt: Notify,
    redirected_to: Mutex<Option<Arc<Node>>>,
    runtime: tokio::runtime::Handle,
    stop: CancellationToken,
    me: Weak<Self>,
}

impl Redis {
    /// Fails only if Redis rejects us. Its tasks run until `stop`.
    pub async fn connect(
        endpoint: Endpoint,
        settings: Settings,
        clock: Clock,
        coherence: Arc<Coherence>,
        stop: CancellationToken,
    ) -> Result<Arc<Self>, Error> {
        let redis = Arc::new_cyclic(|me| Self {
            clock,
            log: log::Log::new(coherence.namespace.clone()),
            coherence,
            detours: settings.read_from_replicas.then(replica::Detours::new),
            settings,
            endpoint,
            routes: ArcSwap::default(),
            nodes: Mutex::default(),
            batch_limit: Arc::default(),
            restarted_nodes: Mutex::default(),
            restarts: ArcSwap::default(),
            any_restart: false.into(),
            discovered: SetOnce::new(),
            topology_doubt: Notify::new(),
            redirected_to: Mutex::default(),
            runtime: tokio::runtime::Handle::current(),
            stop: stop.clone(),
            me: me.clone(),
        });
        tokio::spawn(
            stop.clone().run_until_cancelled_owned(invalidate::keep_replaying(redis.clone())),
        );
        tokio::spawn(stop.run_until_cancelled_owned(redis.clone().follow_topology()));

        let mut attempts = vec![redis.discovered.wait().await.clone()];
        for node in &redis.routes.load_full().primaries {
            attempts.push(node.first_attempt.wait().await.clone());
        }
        match attempts.iter().find(|attempt| matches!(attempt, Err(Failure::Rejected(_)))) {
            Some(Err(why)) => Err(Error::config(format!(
                "Redis rejected the connection: {why}; check the URL's user, password, database and TLS settings"
            ))),
            _ => Ok(redis),
        }
    }

    async fn follow_topology(self: Arc<Self>) {
        if let Some(sentinels) = &self.endpoint.sentinels {
            return sentinel::watch(&self, sentinels).await;
        }
        self.set_primaries(vec![(self.endpoint.seed.clone(), Vec::new())]);
        cluster::watch(self).await;
    }

    /// The longest that a command can go unanswered.
    pub fn longest_wait(&self) -> Micros {
        crate::clock::micros(self.settings.timeout.saturating_add(self.heartbeat_interval()))
    }

    fn heartbeat_interval(&self) -> Duration {
        duration((self.settings.outage_ttl / 4).min(250 * MILLISECOND))
    }

    pub fn health(&self) -> RedisHealth {
        let routes = self.routes.load();
        let links: Vec<_> = routes.primaries.iter().filter_map(|node| node.live_link()).collect();
        if links.is_empty() {
            RedisHealth::Down
        } else if links.len() < routes.primaries.len()
            || links.iter().any(|link| link.refusing.load(Relaxed))
        {
            RedisHealth::Degraded
        } else {
            RedisHealth::Up
        }
    }

    /// Whether a reply comes after the push for every earlier change, to whatever key.
    pub fn pushes_in_order(&self) -> bool {
        let tracking =
            |node: &Node| node.link.load().as_ref().is_some_and(|link| link.facts.tracking);
        matches!(&self.routes.load().primaries[..], [only] if tracking(only))
    }

    pub fn undelivered(&self) -> usize {
        self.log.backlog()
    }

    /// `None` if an invalidation of the entry or its tags has yet to reach Redis.
    pub fn clearance(&self, name: &Name, tags: &[Name]) -> Option<Clearance> {
        self.log.clearance(tags.iter().chain([name]))
    }

    /// To be asked when the reply is in.
    #[inline]
    pub fn honours(&self, clearance: Clearance) -> bool {
        self.log.stands(clearance)
    }

    #[inline]
    pub fn restarts(&self) -> Restarts {
        if self.any_restart.load(SeqCst) { **self.restarts.load() } else { Restarts::default() }
    }

    fn note_restart(&self, address: &str, run_id: &str, after_start: Micros) {
        let mut nodes = self.restarted_nodes.lock();
        let restart = Restarts { latest: after_start, digest: xxh3_64(run_id.as_bytes()) };
        if nodes.get(address).is_none_or(|known| known.digest != restart.digest) {
            nodes.insert(address.into(), restart);
        }
        let merge = |all: Restarts, one: &Restarts| Restarts {
            latest: all.latest.max(one.latest),
            digest: all.digest ^ one.digest,
        };
        self.restarts.store(Arc::new(nodes.values().fold(Restarts::default(), merge)));
        self.any_restart.store(true, SeqCst);
    }

    /// Queues a read from the key's primary.
    pub fn read(&self, name: &[u8]) -> PendingRead {
        let link = self.routes.load().node(name).map(|node| node.link.load());
        PendingRead::queue(link.as_ref().and_then(|link| link.as_ref()), name, None, true).0
    }

    /// Queues reads of an entry and one tag, for a caller that will copy neither. `None` if they
    /// may be on different servers.
    #[inline]
    pub fn read_uncopied(&self, name: &[u8], tag: &[u8]) -> Option<(PendingRead, PendingRead)> {
        let routes = self.routes.load();
        let ([only], None) = (&routes.primaries[..], &self.detours) else { return None };
        Some(PendingRead::queue(only.link.load().as_ref(), name, Some(tag), false))
    }

    /// Queues a read from a replica, if one is in use, keeps up, and has our own invalidations.
    #[inline]
    pub fn read_replica(&self, name: &[u8]) -> Option<PendingRead> {
        let (detours, now) = (self.detours.as_ref()?, self.clock.now());
        if now <= detours.until(name) {
            return None;
        }
        let link = self.routes.load().node(name)?.replica.load_full()?;
        (now < link.pulse.trust().until())
            .then(|| PendingRead::queue(Some(&link), name, None, true).0)
    }

    /// Sends commands on one key to its primary, following redirects. Only the first command's
    /// errors count, and it is repeated only if the server says that it did not run, or has lost
    /// the key to another. Each write checks a token, so even then it takes effect once.
    async fn run(&self, key: &[u8], build: impl Fn(&mut Calls)) -> Result<Answer, Unavailable> {
        const ATTEMPTS: usize = 10;
        let route = || self.routes.load().node(key).cloned().ok_or(Unavailable);
        let (mut node, mut asking, mut by_source) = (route()?, false, false);
        for _ in 0..ATTEMPTS {
            let mut calls =
                Calls { key, pipeline: redis::Pipeline::with_capacity(2), asking, by_source };
            build(&mut calls);
            let link = node.linked().await;
            let answer = match &link {
                Some(link) => link.send(&calls.pipeline).await.ok(),
                None => None,
            };
            let (Some(link), Some(mut answer)) = (link, answer) else {
                if node.retired.is_cancelled() && !self.stop.is_cancelled() {
                    (node, asking) = (route()?, false);
                    continue;
                }
                break;
            };
            if asking {
                answer.values = answer.values.into_iter().skip(1).step_by(2).collect();
            }
            let Some(Value::ServerError(error)) = answer.values.first() else { return Ok(answer) };
            match error.code() {
                // Another program's hash or list under our name is a miss, as it is in an `MGET`.
                "WRONGTYPE" => return Ok(answer),
                "NOSCRIPT" => by_source = true,
                "TRYAGAIN" => tokio::time::sleep(Duration::from_millis(5)).await,
                code @ ("MOVED" | "ASK") => {
                    node = self.redirect_target(&node, error).ok_or(Unavailable)?;
                    asking = code == "ASK";
                    if !asking {
                        *self.redirected_to.lock() = Some(node.clone());
                        self.topology_doubt.notify_one();
                    }
                }
                _ => {
                    self.note_refusal(&node, &link, error);
                    break;
                }
            }
        }
        Err(Unavailable)
    }

    fn redirect_target(&self, from: &Node, redirect: &ServerError) -> Option<Arc<Node>> {
        let (host, port) = redirect.details()?.split_once(' ')?.1.rsplit_once(':')?;
        self.node_at(endpoint::relocate(&from.info, host, port.parse().ok()?))
    }

    fn note_refusal(&self, node: &Node, link: &Link, error: &ServerError) {
        if !link.refusing.swap(true, Relaxed) {
            tracing::warn!(address = node.address, reason = %error, "Redis refuses commands");
        }
        if error.code() == "READONLY" {
            link.demoted.notify_one();
        }
    }

    /// Tries a write that changes nothing: the key is never there.
    async fn accepts_writes(&self, node: &Node, link: &Link) -> bool {
        let routes = self.routes.load_full();
        let mut names = (0..1000).map(|attempt| self.coherence.namespace.probe(attempt));
        let Some(name) =
            names.find(|name| routes.node(name).is_some_and(|owner| owner.address == node.address))
        else {
            return false;
        };
        let answer =
            link.send_timed(redis::pipe().cmd("SET").arg(&name[..]).arg("").arg("XX")).await;
        answer.is_ok_and(|answer| answer.values == [Value::Nil])
    }
}
