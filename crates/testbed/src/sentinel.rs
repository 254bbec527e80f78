//! A primary, its replica and three Sentinels.

use std::{collections::HashMap, fs};

use crate::{Proxy, Redis, Server, redis::program, wait_until};

/// The name that the Sentinels know the primary by.
const GROUP: &str = "main";

pub struct SentinelGroup {
    pub servers: [Redis; 2],
    pub sentinels: [Redis; 3],
    /// Where everyone else reaches each server.
    ports: [u16; 2],
}

impl SentinelGroup {
    pub fn start() -> Self {
        let servers = [(); 2].map(|()| Redis::start());
        let ports = servers.each_ref().map(|server| server.port());
        Self::of(servers, ports)
    }

    /// Clients, Sentinels and the other server all reach a server through its proxy.
    pub fn behind_proxies() -> (Self, [Proxy; 2]) {
        let servers = [(); 2].map(|()| Redis::start());
        let proxies = servers.each_ref().map(|server| Proxy::start(server.port()));
        (Self::of(servers, proxies.each_ref().map(Proxy::port)), proxies)
    }

    fn of(servers: [Redis; 2], ports: [u16; 2]) -> Self {
        make_replica(&servers[1], ports[1], ports[0]);
        servers[1].wait_for_sync();
        Self { servers, sentinels: [(); 3].map(|()| start_sentinel(ports[0])), ports }
    }

    pub fn url(&self) -> String {
        let hosts =
            self.sentinels.each_ref().map(|sentinel| format!("127.0.0.1:{}", sentinel.port()));
        format!("redis+sentinel://{}/{GROUP}", hosts.join(","))
    }

    /// The primary, according to the last Sentinel.
    pub fn primary(&self) -> &Redis {
        &self.servers[self.named_by(&self.sentinels[2])]
    }

    fn named_by(&self, sentinel: &Redis) -> usize {
        let (_, port): (String, u16) =
            sentinel.query(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", GROUP]);
        self.ports.iter().position(|&known| known == port).expect("one of our servers")
    }

    /// Waits out any failover, then makes the other server a replica. The Sentinels would take ten
    /// seconds over that.
    pub fn mend(&self) {
        wait_until("the group has a primary and a replica", || {
            let Some(primary) = self.agreed_primary() else { return false };
            // An earlier try may have undone a promotion that was just beginning.
            self.servers[primary].query::<()>(&["REPLICAOF", "NO", "ONE"]);
            make_replica(&self.servers[1 - primary], self.ports[1 - primary], self.ports[primary]);
            self.servers[1 - primary].is_in_sync() && self.agreed_primary() == Some(primary)
        });
    }

    fn agreed_primary(&self) -> Option<usize> {
        let primary = self.named_by(&self.sentinels[0]);
        let agrees = |sentinel: &Redis| {
            let state: HashMap<String, String> = sentinel.query(&["SENTINEL", "MASTER", GROUP]);
            state["flags"] == "master" && self.named_by(sentinel) == primary
        };
        self.sentinels.iter().all(agrees).then_some(primary)
    }

    /// Waits until the Sentinels know each other and the replica, as a failover needs.
    pub fn settle(&self) {
        for sentinel in &self.sentinels {
            wait_until("a Sentinel knows its group", || {
                sentinel.info("sentinel").contains("slaves=1,sentinels=3")
            });
        }
    }

    /// Promotes the replica while the old primary lives, and returns when that is announced.
    pub fn fail_over(&self) {
        let (leader, old) = (&self.sentinels[2], self.ports[self.named_by(&self.sentinels[2])]);
        wait_until("the switch is announced", || {
            let announced = !leader.info("sentinel").contains(&format!(":{old},"));
            if !announced {
                // Refused while one is under way, and one can be abandoned.
                let _ = leader.try_query::<()>(&["SENTINEL", "FAILOVER", GROUP]);
            }
            announced
        });
    }
}

fn make_replica(server: &Redis, own_port: u16, primary_port: u16) {
    server.query::<()>(&["CONFIG", "SET", "replica-announce-port", &own_port.to_string()]);
    server.query::<()>(&["REPLICAOF", "127.0.0.1", &primary_port.to_string()]);
}

fn start_sentinel(primary_port: u16) -> Redis {
    Redis::from(Server::start("+monitor", move |port, dir| {
        let config = dir.join("sentinel.conf");
        let lines = [
            format!("bind 127.0.0.1\nport {port}"),
            format!("sentinel monitor {GROUP} 127.0.0.1 {primary_port} 2"),
            format!("sentinel down-after-milliseconds {GROUP} 2000"),
            format!("sentinel failover-timeout {GROUP} 4000\n"),
        ];
        fs::write(&config, lines.join("\n")).expect("write the Sentinel's config");
        let mut command = program();
        command.arg(config).arg("--sentinel").current_dir(dir);
        command
    }))
}
