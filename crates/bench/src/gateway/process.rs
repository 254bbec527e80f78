//! Running `floodwall serve`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::Result;
use testbed::Server;

use super::proxy::build_floodwall;
use crate::harness::Scale;
use crate::subject::Timeouts;

/// A quick run times nothing, so it takes the binary that the workspace's build left, if any.
pub fn binary(scale: Scale) -> Result<PathBuf> {
    let sibling = env::current_exe()?.with_file_name("floodwall");
    if scale.timeouts == Timeouts::Patient && sibling.is_file() {
        return Ok(sibling);
    }
    build_floodwall()
}

/// Returns the admin port too.
pub fn serve(binary: &Path, config: String) -> Result<(Server, u16)> {
    let binary = binary.to_owned();
    let server = Server::start("listening", move |port, dir| {
        let admin_port = testbed::free_port();
        let ports = format!("listen = '127.0.0.1:{port}'\nadmin_listen = '127.0.0.1:{admin_port}'");
        fs::write(dir.join("config"), format!("{ports}\n{config}")).expect("write the config");
        fs::write(dir.join("admin_port"), admin_port.to_string()).expect("note the admin port");
        let mut command = Command::new(&binary);
        command.current_dir(dir).args(["serve", "config"]);
        command
    });
    let admin_port = fs::read_to_string(server.dir().join("admin_port"))?.parse()?;
    Ok((server, admin_port))
}

/// Lines for the `[redis]` table.
pub fn patience(scale: Scale) -> &'static str {
    match scale.timeouts {
        Timeouts::Patient => "redis_timeout = '10s'\nlease = '30s'",
        Timeouts::Default => "",
    }
}
