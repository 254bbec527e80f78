//! A database under test, and its own client.

use testbed::{MariaDb, Postgres};

use crate::{
    harness::Sqlite,
    sources::differential::{mariadb, psql, sqlite3},
};

pub enum Database {
    /// The gateway is no superuser here, so that row security applies to it.
    Postgres {
        server: Postgres,
        has_full_identity: bool,
    },
    MariaDb(MariaDb),
    Sqlite(Sqlite),
}

impl Database {
    pub fn postgres(has_full_identity: bool) -> Self {
        Self::Postgres { server: Postgres::start(), has_full_identity }
    }

    pub fn mariadb() -> Self {
        Self::MariaDb(MariaDb::start_with_binlog(&["--log-bin-trust-function-creators"]))
    }

    pub fn sqlite() -> Self {
        Self::Sqlite(Sqlite::not_yet_created())
    }

    /// What the data files may call it. The first is its name.
    pub fn traits(&self) -> &'static [&'static str] {
        match self {
            Self::Postgres { has_full_identity: true, .. } => &["postgres", "old values"],
            Self::Postgres { .. } => &["postgres"],
            Self::MariaDb(server) if server.is_mysql() => &["mysql", "old values"],
            Self::MariaDb(_) => &["mariadb", "old values"],
            Self::Sqlite(_) => &["sqlite"],
        }
    }

    pub fn url(&self) -> String {
        match self {
            Self::Postgres { server, .. } => server.url().replace("//test@", "//gateway@"),
            Self::MariaDb(server) => server.url(),
            Self::Sqlite(file) => file.url(),
        }
    }

    /// Makes the tables, and does what an operator must before they can be followed.
    pub fn create(&self, tables: &str) {
        self.write(tables);
        let Self::Postgres { has_full_identity, .. } = self else { return };
        self.write(
            "CREATE ROLE gateway LOGIN REPLICATION;
             GRANT SELECT ON ALL TABLES IN SCHEMA public TO gateway;
             CREATE PUBLICATION floodwall FOR ALL TABLES;",
        );
        if *has_full_identity {
            self.write(
                "SELECT format('ALTER TABLE %I REPLICA IDENTITY FULL', tablename)
                 FROM pg_tables WHERE schemaname = 'public' \\gexec",
            );
        }
    }

    #[track_caller]
    pub fn write(&self, script: &str) -> String {
        match self {
            Self::Postgres { server, .. } => psql(server, script),
            Self::MariaDb(server) => mariadb(server, script),
            Self::Sqlite(file) => {
                sqlite3(file, &format!(".timeout 10000\nPRAGMA foreign_keys = ON;\n{script}"))
            }
        }
    }

    /// With the gateway's rights.
    pub fn read(&self, script: &str) -> String {
        let role = if matches!(self, Self::Postgres { .. }) { "SET ROLE gateway;\n" } else { "" };
        self.write(&format!("{role}{script}"))
    }
}
