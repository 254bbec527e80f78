//! A primary, its replica and three Sentinels.

use std::fs;

use crate::{Redis, Server, redis::program, wait_until};

/// The name that the Sentinels know the primary by.
const GROUP: &str = "main";

pub struct SentinelGroup {
    pub servers: [Redis; 2],
    pub sentinels: [Redis; 3],
}

impl SentinelGroup {
    pub fn start() -> Self {
        let primary = Redis::start();
        let replica = Redis::start_replica_of(&primary);
        let sentinels = [(); 3].map(|()| start_sentinel(primary.port()));
        Self { servers: [primary, replica], sentinels }
    }

    pub fn url(&self) -> String {
        let hosts =
            self.sentinels.each_ref().map(|sentinel| format!("127.0.0.1:{}", sentinel.port()));
        format!("redis+sentinel://{}/{GROUP}", hosts.join(","))
    }

    /// The primary, according to the last Sentinel.
    pub fn primary(&self) -> &Redis {
        let (_, port): (String, u16) =
            self.sentinels[2].query(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", GROUP]);
        self.servers.iter().find(|server| server.port() == port).expect("one of our servers")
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
        let (leader, old) = (&self.sentinels[2], self.primary().port());
        wait_until("a failover starts", || {
            leader.try_query::<()>(&["SENTINEL", "FAILOVER", GROUP]).is_ok()
        });
        wait_until("the switch is announced", || {
            !leader.info("sentinel").contains(&format!(":{old},"))
        });
    }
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
