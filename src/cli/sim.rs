//! `kedge sim`: run the simulator, read its statistics and inject faults.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Subcommand, value_parser};

use super::{Global, Outcome, output, stop_signal};
use crate::demo::{MAX_NODES, Sandbox, Shape};
use kedge_base::problem::Problem;
use kedge_model::Version;
use kedge_sim::{Fault, Kube, MAX_HOSTS, MAX_METAL, Pace, Pve, Settings, control};

#[derive(Subcommand)]
pub enum Command {
    /// Run a simulated Proxmox cluster in the foreground, and write a site for it
    Up(Up),
    /// Print the calls, reboots and broken promises so far, as JSON
    Stats {
        /// The running simulator's directory
        dir: PathBuf,
    },
    /// Make something go wrong
    Fault {
        /// The running simulator's directory
        dir: PathBuf,
        #[command(subcommand)]
        fault: Fault,
    },
}

#[derive(Args)]
pub struct Up {
    /// Where to write the site, its key, a daemon config and sim.json
    dir: PathBuf,
    /// How many Proxmox hosts
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u8).range(1..=i64::from(MAX_HOSTS)))]
    hosts: u8,
    /// Start with no template and no guest bridge, and write a site that builds both
    #[arg(long)]
    bare: bool,
    /// How many physical machines wait in maintenance mode
    #[arg(long, default_value_t = 0, value_parser = value_parser!(u8).range(..=i64::from(MAX_METAL)))]
    metal: u8,
    /// The major version of Proxmox VE
    #[arg(long, default_value = "9")]
    pve: Pve,
    /// The Talos version on the template
    #[arg(long, value_name = "VERSION", default_value_t = Settings::default().talos)]
    talos: Version,
    /// How long boots and tasks take
    #[arg(long, default_value = "quick")]
    pace: Pace,
    /// Which Kubernetes the clusters run
    #[arg(long, default_value = "embedded")]
    kube: Kube,
    /// How many clusters the site has
    #[arg(long, default_value_t = Shape::default().clusters, value_parser = value_parser!(u8).range(1..))]
    clusters: u8,
    /// How many nodes each cluster has
    #[arg(long, default_value_t = Shape::default().nodes, value_parser = value_parser!(u8).range(1..=i64::from(MAX_NODES)))]
    nodes: u8,
}

pub async fn run(command: Command, global: &Global) -> Outcome {
    match command {
        Command::Up(options) => up(options, global).await?,
        Command::Stats { dir } => output::json(&control::ask(&dir, None).await?),
        Command::Fault { dir, fault } => drop(control::ask(&dir, Some(fault)).await?),
    }
    Ok(ExitCode::SUCCESS)
}

async fn up(
    Up {
        dir,
        hosts,
        bare,
        metal,
        pve,
        talos,
        pace,
        kube,
        clusters,
        nodes,
    }: Up,
    global: &Global,
) -> Result<(), Problem> {
    let stop = stop_signal()?;
    let settings = Settings {
        hosts: hosts.into(),
        bare,
        metal,
        pve,
        talos,
        pace,
        kube,
        ..Settings::default()
    };
    let sandbox = Sandbox::start(&dir, settings, Shape { clusters, nodes }).await?;
    output::print(if global.json {
        "{\"status\":\"ready\"}\n"
    } else {
        "ready\n"
    });
    tokio::select! {
        problem = sandbox.answer() => Err(problem),
        () = stop => Ok(()),
    }
}
