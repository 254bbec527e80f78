//! PostgreSQL and MariaDB, each with an empty database and durability turned off.

use std::{
    env, fs,
    io::Write,
    ops::Deref,
    os::unix::{
        fs::{MetadataExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use crate::Server;

/// PostgreSQL refuses to run as root, so root runs it as `nobody`.
const NOBODY: u32 = 65534;

/// A real PostgreSQL. It derefs to [`Server`] for `port` and `kill`.
pub struct Postgres(Server);

impl Postgres {
    pub fn start() -> Self {
        Self(Server::start("database system is ready to accept connections", |port, dir| {
            if !dir.join("data").exists() {
                let options = "--no-sync --auth=trust --username=test --encoding=UTF8 --locale=C";
                run(postgres_tool("initdb", dir).args(options.split(' ')), "");
            }
            let mut command = postgres_tool("postgres", dir);
            command.args(["-h", "127.0.0.1", "-p", &port.to_string(), "-k", "", "-F"]);
            // Named segments of shared memory would outlive a SIGKILL.
            command.args(["-c", "dynamic_shared_memory_type=mmap", "-c", "shared_buffers=16MB"]);
            command
        }))
    }

    pub fn url(&self) -> String {
        format!("postgres://test@127.0.0.1:{}/postgres", self.port())
    }

    /// Runs statements and returns their rows, one a line. Panics if one fails.
    #[track_caller]
    pub fn execute(&self, sql: &str) -> String {
        let mut client = Command::new(program("psql"));
        client.env("PGCLIENTENCODING", "UTF8");
        run(client.args(["-XqAt", "-v", "ON_ERROR_STOP=1", &self.url()]), sql)
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // A SIGKILL alone would leave a System V memory segment behind.
        let _ = postgres_tool("pg_ctl", self.dir()).args(["stop", "-m", "immediate"]).output();
    }
}

fn postgres_tool(name: &str, dir: &Path) -> Command {
    let mut command = Command::new(program(name));
    command.current_dir(dir).arg("-D").arg(dir.join("data"));
    if matches!(fs::metadata(dir).expect("read the directory").uid(), 0 | NOBODY) {
        chown(dir, Some(NOBODY), Some(NOBODY)).expect("give the directory away");
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

/// A real MariaDB. It derefs to [`Server`] for `port` and `kill`.
pub struct MariaDb(Server);

impl MariaDb {
    pub fn start() -> Self {
        Self(Server::start("ready for connections", |port, dir| {
            // Without grant tables it needs no installation, and a directory is a database.
            fs::create_dir_all(dir.join("data/test")).expect("create the data directory");
            let mut command = Command::new(program("mariadbd"));
            command.args(["--no-defaults", "--skip-grant-tables", "--bind-address=127.0.0.1"]);
            command.arg(format!("--port={port}"));
            command.arg("--datadir").arg(dir.join("data")).arg("--tmpdir").arg(dir);
            // `--user` permits root, and is ignored for anyone else.
            command.args(["--user=root", "--socket=socket", "--character-set-server=utf8mb4"]);
            command.args(["--innodb-buffer-pool-size=16M", "--innodb-log-file-size=4M"]);
            command.arg("--innodb-flush-log-at-trx-commit=0");
            command
        }))
    }

    pub fn url(&self) -> String {
        format!("mysql://test@127.0.0.1:{}/test", self.port())
    }

    /// Runs statements and returns their rows, one a line. Panics if one fails.
    #[track_caller]
    pub fn execute(&self, sql: &str) -> String {
        let mut client = Command::new(program("mariadb"));
        client.args(["--no-defaults", "--default-character-set=utf8mb4", "--skip-ssl", "-NB"]);
        run(client.args(["-h", "127.0.0.1", "-P", &self.port().to_string(), "test"]), sql)
    }
}

impl Deref for Postgres {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.0
    }
}

impl Deref for MariaDb {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.0
    }
}

/// Debian keeps these servers off a user's `PATH`.
fn program(name: &str) -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let newest = versions.map(|version| version.path().join("bin")).max();
    let directories = newest.into_iter().chain(env::split_paths(&path)).chain(["/usr/sbin".into()]);
    let found = directories.map(|directory| directory.join(name)).find(|file| Path::is_file(file));
    found.unwrap_or_else(|| panic!("cannot find {name}. Install it, or let scripts/test do so"))
}

#[track_caller]
fn run(command: &mut Command, input: &str) -> String {
    let mut file = tempfile::NamedTempFile::new().expect("create a temporary file");
    file.write_all(input.as_bytes()).expect("write the input");
    let stdin = Stdio::from(file.reopen().expect("reopen the input"));
    let output = command.stdin(stdin).output().expect("run a database's tool");
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim_end().to_owned()
}
