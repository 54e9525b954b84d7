//! One file per command, and no logic.

mod output;
mod patch;
mod secret;
mod sim;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};

use crate::problem::Problems;

/// Keeps Proxmox VE and Talos Kubernetes clusters equal to a Git repository.
#[derive(Parser)]
#[command(name = "kedge", version)]
struct Cli {
    #[command(flatten)]
    global: Global,
    #[command(subcommand)]
    command: Command,
}

#[derive(Args)]
struct Global {
    /// The site's working tree, read as it is on disk
    #[arg(short = 'C', global = true, value_name = "DIR", default_value = ".")]
    directory: PathBuf,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Simulate Proxmox VE, Talos and Kubernetes on loopback
    #[command(subcommand)]
    Sim(sim::Command),
    /// Merge patches into a machine config, as `talosctl machineconfig patch` does
    Patch(patch::Arguments),
    /// Read and write SOPS files
    #[command(subcommand)]
    Secret(secret::Command),
}

/// A command's exit code, or what to tell the user before exiting with 1.
type Outcome = Result<ExitCode, Problems>;

pub fn main() -> ExitCode {
    let Cli { global, command } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            // clap would exit with 2, which here means that changes remain.
            return if error.use_stderr() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
        }
    };
    // Fails only if a provider is installed already.
    let _ = rustls::crypto::ring::default_provider().install_default();
    let runtime = tokio::runtime::Runtime::new().expect("the system lets a process start threads");
    let outcome = runtime.block_on(dispatch(command, &global));
    runtime.shutdown_background();
    outcome.unwrap_or_else(|problems| {
        output::errors(&problems, global.json);
        ExitCode::FAILURE
    })
}

async fn dispatch(command: Command, global: &Global) -> Outcome {
    match command {
        Command::Sim(command) => sim::run(command, global).await,
        Command::Patch(arguments) => patch::run(arguments, global),
        Command::Secret(command) => secret::run(command, global),
    }
}
