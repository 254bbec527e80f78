//! The `floodwall` command.

mod demo;
mod signal;

use std::{env, process::ExitCode};

use clap::{Parser, Subcommand};

/// A read-through cache that keeps the database standing when the cache fails
#[derive(Parser)]
#[command(name = "floodwall", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Attack a small shop service, with and without Floodwall, and count the database queries
    Demo(demo::Options),
    #[command(name = demo::WORKER_COMMAND, hide = true)]
    DemoWorker,
}

#[tokio::main]
async fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return usage_error(&error),
    };
    let result = match cli.command {
        Command::Demo(options) => demo::run(options).await,
        Command::DemoWorker => demo::work().await,
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    error.downcast_ref().map_or(ExitCode::FAILURE, signal::Interrupted::exit_code)
}

/// clap quotes an argument that it rejects, and a misplaced URL may hold a password.
fn usage_error(error: &clap::Error) -> ExitCode {
    let message = error.to_string();
    let quoted_login = env::args_os().find_map(|argument| {
        let (login, _) = argument.to_str()?.split_once("://")?.1.rsplit_once('@')?;
        Some(format!("{login}@")).filter(|login| message.contains(login))
    });
    let Some(login) = quoted_login else { error.exit() };
    eprint!("{}", message.replace(&login, "***@"));
    ExitCode::from(2)
}
