//! `kedge sim`: run the simulator, read its statistics and inject faults.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, Subcommand, value_parser};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use super::{Global, Outcome, output};
use crate::clock::Clock;
use crate::model::Version;
use crate::problem::Problem;
use crate::sim::control::{self, Control};
use crate::sim::{self, Fault, Kube, MAX_HOSTS, Pace, Pve, Settings, Simulator};

const CA_FILE: &str = "proxmox-ca.pem";
const OWN_FILES: [&str; 5] = ["site", "age.key", "config.yaml", "sim.json", CA_FILE];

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
}

pub async fn run(command: Command, global: &Global) -> Outcome {
    match command {
        Command::Up(options) => up(options, global).await?,
        Command::Stats { dir } => output::json(&control::ask(&dir, None).await?),
        Command::Fault { dir, fault } => drop(control::ask(&dir, Some(fault)).await?),
    }
    Ok(ExitCode::SUCCESS)
}

async fn up(Up { dir, hosts, pve, talos, pace, kube }: Up, global: &Global) -> Result<(), Problem> {
    let listen_for = |kind| signal(kind).map_err(|error| Problem::new(format!("cannot listen for signals: {error}")));
    let (mut interrupt, mut terminate) = (listen_for(SignalKind::interrupt())?, listen_for(SignalKind::terminate())?);
    let dir = prepare(&dir)?;
    let control = Control::bind(&dir)?;
    let claim = sim::claim_network()?;
    let settings =
        Settings { hosts: hosts.into(), pve, talos, network: claim.number(), seed: rand::random(), pace, kube };
    let simulator = Simulator::new(settings, Clock::System);
    let _serving = sim::serve(simulator.clone()).await?;
    let (urls, ca) = (simulator.proxmox_urls(), dir.join(CA_FILE));
    let access = json!({"url": urls[0], "urls": urls, "token": simulator.token(), "ca": ca.to_string_lossy()});
    write(&ca, &simulator.proxmox_ca())?;
    write(&dir.join("sim.json"), &format!("{access:#}\n"))?;
    output::print(if global.json { "{\"status\":\"ready\"}\n" } else { "ready\n" });
    tokio::select! {
        problem = control.answer(&simulator) => Err(problem),
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    }
}

/// Gives the directory's absolute path. Nothing in it is ever overwritten.
fn prepare(dir: &Path) -> Result<PathBuf, Problem> {
    if let Some(name) = OWN_FILES.into_iter().find(|name| dir.join(name).symlink_metadata().is_ok()) {
        let problem = Problem::new("is there already").in_file(dir.join(name).display());
        return Err(problem.hint("a simulator always starts afresh, so give it a new directory"));
    }
    std::fs::create_dir_all(dir)
        .and_then(|()| std::path::absolute(dir))
        .map_err(|error| Problem::new(format!("cannot create the directory: {error}")).in_file(dir.display()))
}

fn write(path: &Path, text: &str) -> Result<(), Problem> {
    std::fs::write(path, text).map_err(|error| Problem::new(format!("cannot write: {error}")).in_file(path.display()))
}
