//! The servers of a run, and the links to them.

use crate::{event::Process, settings::WORKERS};
use testbed::{Cluster, Proxy, Redis, SentinelGroup};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Topology {
    Standalone,
    Sentinel,
    Cluster,
}

pub enum Servers {
    Standalone(Box<Redis>),
    Sentinel(Box<SentinelGroup>),
    Cluster(Cluster),
}

pub struct Stage {
    pub servers: Servers,
    /// One for each worker of a standalone server. Otherwise one for each server.
    links: Vec<Proxy>,
}

impl Stage {
    pub fn start(topology: Topology) -> Self {
        match topology {
            Topology::Standalone => {
                let redis = Redis::start();
                let links = (0..WORKERS).map(|_| Proxy::start(redis.port())).collect();
                Self { servers: Servers::Standalone(redis.into()), links }
            }
            Topology::Sentinel => {
                let (group, links) = SentinelGroup::behind_proxies();
                group.settle();
                Self { servers: Servers::Sentinel(group.into()), links: links.into() }
            }
            Topology::Cluster => {
                let cluster = Cluster::with_replicas();
                Self { links: cluster.behind_proxies(), servers: Servers::Cluster(cluster) }
            }
        }
    }

    pub fn url(&self, process: Process) -> String {
        let url = match &self.servers {
            Servers::Sentinel(group) => group.url(),
            _ => self.links[(process % WORKERS) as usize].url(),
        };
        // The servers announce addresses, so these workers know some of them under two names.
        if process.is_multiple_of(2) { url.replace("127.0.0.1", "localhost") } else { url }
    }

    pub fn nodes(&self) -> &[Redis] {
        match &self.servers {
            Servers::Standalone(redis) => std::slice::from_ref(redis),
            Servers::Sentinel(group) => &group.servers,
            Servers::Cluster(cluster) => &cluster.nodes,
        }
    }

    /// Indexes into [`nodes`](Self::nodes).
    pub fn primaries(&self) -> Vec<usize> {
        (0..self.nodes().len()).filter(|&node| self.nodes()[node].is_primary()).collect()
    }

    pub fn link_to(&self, node: usize, random: &mut fastrand::Rng) -> &Proxy {
        match self.servers {
            Servers::Standalone(_) => &self.links[random.usize(..self.links.len())],
            _ => &self.links[node],
        }
    }

    pub fn restart(&self, node: usize) {
        self.nodes()[node].restart();
        if let Servers::Cluster(cluster) = &self.servers {
            cluster.announce(node, &self.links[node]);
        }
    }

    /// Cuts a replica off from its primary while `meanwhile` runs, and then promotes it.
    pub fn fail_over_with_loss(&self, random: &mut fastrand::Rng, meanwhile: impl FnOnce()) {
        let replicas = Vec::from_iter(self.nodes().iter().filter(|node| !node.is_primary()));
        let replica = random.choice(replicas).expect("a replica");
        // A login that the primary refuses keeps the replica out, and nobody else.
        replica.query::<()>(&["CONFIG", "SET", "masterauth", "wrong"]);
        replica.query::<()>(&["CLIENT", "KILL", "TYPE", "master"]);
        meanwhile();
        match &self.servers {
            Servers::Sentinel(group) => group.fail_over(),
            _ => replica.query(&["CLUSTER", "FAILOVER", "TAKEOVER"]),
        }
        replica.query::<()>(&["CONFIG", "SET", "masterauth", ""]);
    }

    /// Waits until the servers could take the next fault.
    pub fn mend(&self) {
        match &self.servers {
            Servers::Standalone(_) => {}
            Servers::Sentinel(group) => group.mend(),
            Servers::Cluster(cluster) => cluster.settle(),
        }
    }
}
