//! One file per command, and no logic.

mod adopt;
mod apply;
mod chores;
mod credentials;
mod demo;
mod destroy;
mod doctor;
mod draft;
mod history;
mod init;
mod manual;
mod output;
mod patch;
mod plan;
mod prompts;
mod release;
mod render;
mod renovate;
mod restore;
mod run;
mod schema;
mod secret;
mod sim;
mod site;
mod snapshot;
mod status;
mod validate;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::daemon::{self, control::Request};
use kedge_base::problem::{Problem, Problems};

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
    /// Watch a short demo: a simulated cluster is built, repaired, grown and upgraded
    Demo(demo::Arguments),
    /// Start a site: an age key, the token, a cluster and Cilium; it overwrites nothing
    Init(Box<init::Arguments>),
    /// Draft the files of a cluster that exists, without changing it
    Adopt(adopt::Arguments),
    /// Check the setup: Git, the key, Proxmox, the nodes and helm; exits 1 on an error
    Doctor(doctor::Arguments),
    /// Print the JSON Schemas of kedge's files, for editors
    Schema(schema::Arguments),
    /// Run the daemon: follow the repository, and correct drift
    Run(ConfigFile),
    /// Check the site offline; without the age key, say what was skipped
    Validate(validate::Arguments),
    /// Show what differs from the site; exits 0 in sync, 2 if changes remain, 1 on an error
    Plan(plan::Arguments),
    /// Make the changes once; exits as `plan` does
    Apply(apply::Arguments),
    /// Print a node's machine config
    Render(render::Arguments),
    /// Write the Renovate config that bumps the site's versions, keeping your own settings
    Renovate(renovate::Arguments),
    /// Show the daemon's commit, clusters and waiting changes
    Status {
        /// Exit as `plan` does: 0 in sync, 2 if changes remain, 1 on an error
        #[arg(long)]
        check: bool,
        #[command(flatten)]
        config: ConfigFile,
    },
    /// Show what the daemon has seen and done
    History(history::Arguments),
    /// Make the daemon fetch, and look for drift, now
    Sync(ConfigFile),
    /// Make the daemon read its config again; exits 1 if it keeps the old one
    Reload(ConfigFile),
    /// Stop the daemon's writes; it goes on watching
    Pause {
        /// Pause only this cluster
        cluster: Option<String>,
        /// Why, for whoever finds it paused
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
        #[command(flatten)]
        config: ConfigFile,
    },
    /// End a pause; or, if there is none, let halted rollouts and failed components try again
    Resume {
        /// Resume only this cluster
        cluster: Option<String>,
        #[command(flatten)]
        config: ConfigFile,
    },
    /// Agree to one change that the daemon holds back
    Approve {
        /// As `kedge status` shows it
        id: String,
        /// Do not wait for the maintenance window
        #[arg(long)]
        now: bool,
        #[command(flatten)]
        config: ConfigFile,
    },
    /// Drain and reboot nodes, one at a time and once each
    Reboot(chores::Reboot),
    /// Destroy a node's VM, and make a fresh one under the same name and address
    Replace(chores::Replace),
    /// Print a kubeconfig with fresh, short-lived credentials
    Kubeconfig(credentials::Kubeconfig),
    /// Print a talosconfig with fresh, short-lived credentials
    Talosconfig(credentials::Talosconfig),
    /// Take, list and verify etcd's snapshots, here and in S3
    #[command(subcommand)]
    Snapshot(snapshot::Command),
    /// Rebuild a cluster that has lost its control planes or its quorum, from an etcd snapshot
    Restore(restore::Arguments),
    /// Take kedge's marks off a cluster, and leave everything running
    Release(release::Arguments),
    /// Destroy the VMs of a cluster whose file has been deleted
    Destroy(destroy::Arguments),
    /// Merge patches into a machine config, as `talosctl machineconfig patch` does
    Patch(patch::Arguments),
    /// Read and write SOPS files
    #[command(subcommand)]
    Secret(secret::Command),
    /// Simulate Proxmox VE, Talos and Kubernetes on loopback
    #[command(subcommand)]
    Sim(sim::Command),
    /// Print a shell's completions for kedge
    Completions {
        /// The shell to complete in
        shell: clap_complete::Shell,
    },
    /// Write the man pages
    Man {
        /// The directory to write them into
        folder: PathBuf,
    },
}

#[derive(Args)]
struct ConfigFile {
    /// The daemon's config
    #[arg(long = "config", value_name = "FILE", default_value = daemon::config::DEFAULT_PATH)]
    path: PathBuf,
}

impl ConfigFile {
    fn read(&self) -> Result<daemon::Config, Problem> {
        daemon::Config::read(&self.path)
    }
}

/// A command's exit code, or what to tell the user before exiting with 1.
type Outcome = Result<ExitCode, Problems>;

/// Every command and flag, from which the man pages, the completions and the reference are made.
pub fn command() -> clap::Command {
    <Cli as clap::CommandFactory>::command()
}

pub fn main() -> ExitCode {
    if std::env::args_os()
        .nth(1)
        .is_some_and(|argument| argument == crate::source::FETCH_ARGUMENT)
    {
        return crate::source::serve_parent();
    }
    let Cli { global, command } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            // clap would exit with 2, which here means that changes remain.
            return if error.use_stderr() {
                ExitCode::FAILURE
            } else {
                ExitCode::SUCCESS
            };
        }
    };
    crate::report::log::start(global.json);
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
        Command::Demo(arguments) => demo::run(arguments, global).await,
        Command::Init(arguments) => init::run(*arguments, global),
        Command::Adopt(arguments) => adopt::run(arguments, global).await,
        Command::Doctor(arguments) => doctor::run(arguments, global).await,
        Command::Schema(arguments) => schema::run(arguments, global),
        Command::Run(config) => run::run(config).await,
        Command::Validate(arguments) => validate::run(arguments, global),
        Command::Plan(arguments) => plan::run(arguments, global).await,
        Command::Apply(arguments) => apply::run(arguments, global).await,
        Command::Render(arguments) => render::run(arguments, global),
        Command::Renovate(arguments) => renovate::run(arguments, global),
        Command::Status { check, config } => {
            let request = if check {
                Request::Check
            } else {
                Request::Status
            };
            status::after(request, config, global).await
        }
        Command::History(arguments) => history::run(arguments, global).await,
        Command::Sync(config) => status::after(Request::Sync, config, global).await,
        Command::Reload(config) => status::after(Request::Reload, config, global).await,
        Command::Pause {
            cluster,
            reason,
            config,
        } => status::after(Request::Pause { cluster, reason }, config, global).await,
        Command::Resume { cluster, config } => {
            status::after(Request::Resume { cluster }, config, global).await
        }
        Command::Approve { id, now, config } => {
            status::after(Request::Approve { id, now }, config, global).await
        }
        Command::Reboot(arguments) => chores::reboot(arguments, global).await,
        Command::Replace(arguments) => chores::replace(arguments, global).await,
        Command::Kubeconfig(arguments) => credentials::kubeconfig(arguments, global).await,
        Command::Talosconfig(arguments) => credentials::talosconfig(arguments, global).await,
        Command::Snapshot(command) => snapshot::run(command, global).await,
        Command::Restore(arguments) => restore::run(arguments, global).await,
        Command::Release(arguments) => release::run(arguments, global).await,
        Command::Destroy(arguments) => destroy::run(arguments, global).await,
        Command::Sim(command) => sim::run(command, global).await,
        Command::Patch(arguments) => patch::run(arguments, global),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man { folder } => manual::man_pages(&folder),
        Command::Secret(command) => secret::run(command, global),
    }
}

/// Ends at SIGINT or SIGTERM, which from this call on no longer kill the process.
fn stop_signal() -> Result<impl Future<Output = ()>, Problem> {
    let mut interrupt = listen_for(SignalKind::interrupt())?;
    let mut terminate = listen_for(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

fn listen_for(kind: SignalKind) -> Result<Signal, Problem> {
    signal(kind).map_err(|error| Problem::new(format!("cannot listen for signals: {error}")))
}
