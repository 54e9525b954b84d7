//! A simulator on sockets, and a directory with a site, a key and a daemon config for it.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use secrecy::ExposeSecret;
use serde_json::json;

use super::{Sample, Shape};
use crate::source::commit_all;
use kedge_base::problem::Problem;
use kedge_sim::control::Control;
use kedge_sim::{NetworkClaim, Serving, Settings, Simulator};
use kedge_sys::clock::Clock;

const CA_FILE: &str = "proxmox-ca.pem";
const OWN_FILES: [&str; 8] = [
    "site",
    "state",
    "age.key",
    "config.yaml",
    "sim.json",
    "answers",
    "token",
    CA_FILE,
];

pub struct Sandbox {
    pub dir: PathBuf,
    pub simulator: Simulator,
    control: Control,
    _serving: Serving,
    _claim: NetworkClaim,
}

impl Sandbox {
    /// Takes a network and a seed of its own, whatever `settings` says. Nothing in `dir` is ever
    /// overwritten.
    pub async fn start(dir: &Path, settings: Settings, shape: Shape) -> Result<Self, Problem> {
        let dir = prepare(dir)?;
        let control = Control::bind(&dir)?;
        let claim = kedge_sim::claim_network()?;
        let simulator = Simulator::new(
            Settings {
                network: claim.number(),
                seed: rand::random(),
                ..settings
            },
            Clock::System,
        );
        simulator.with_guests(|guests, _| guests.referee_mut().follow_site(dir.join("site")));
        let serving = kedge_sim::serve(simulator.clone()).await?;
        let sandbox = Self {
            dir,
            simulator,
            control,
            _serving: serving,
            _claim: claim,
        };
        sandbox.write_files(shape).map(|()| sandbox)
    }

    /// Answers `kedge sim stats` and `kedge sim fault`. Ends only if the socket fails.
    pub async fn answer(&self) -> Problem {
        self.control.answer(&self.simulator).await
    }

    pub fn site(&self) -> PathBuf {
        self.dir.join("site")
    }

    fn write_files(&self, shape: Shape) -> Result<(), Problem> {
        let simulator = &self.simulator;
        let Sample { files, key } = Sample::new(&self.simulator, shape, Clock::System.now())?;
        files
            .iter()
            .try_for_each(|(path, text)| write(&self.site().join(path), text, 0o644))?;
        commit_all(&self.site(), "Declare the site")?;
        let quoted = |name: &str| json!(self.dir.join(name).to_string_lossy());
        let urls = simulator.proxmox_urls();
        let access = json!({"url": urls[0], "urls": urls, "token": simulator.token(), "ca": quoted(CA_FILE)});
        let config = format!(
            "source:\n  url: {}\n  branch: main\nstateDir: {}\ninterval: 2s\n",
            quoted("site"),
            quoted("state")
        );
        write(&self.dir.join("age.key"), key.expose_secret(), 0o600)?;
        write(&self.dir.join("config.yaml"), &config, 0o644)?;
        write(&self.dir.join(CA_FILE), &simulator.proxmox_ca(), 0o644)?;
        let factory = simulator.factory_url();
        let charts = simulator.charts_url();
        let subnet = simulator.settings().network;
        let answers = format!(
            "ENDPOINT={}\nSUBNET=127.{subnet}.1.0/24\nFACTORY={factory}\nCHARTS={charts}\n",
            urls[0]
        );
        write(&self.dir.join("answers"), &answers, 0o644)?;
        write(
            &self.dir.join("token"),
            &format!("{}\n", simulator.token()),
            0o600,
        )?;
        write(&self.dir.join("sim.json"), &format!("{access:#}\n"), 0o644)
    }
}

/// Gives the directory's absolute path.
fn prepare(dir: &Path) -> Result<PathBuf, Problem> {
    if let Some(name) = OWN_FILES
        .into_iter()
        .find(|name| dir.join(name).symlink_metadata().is_ok())
    {
        let problem = Problem::new("is there already").in_file(dir.join(name).display());
        return Err(problem.hint("a simulator always starts afresh, so give it a new directory"));
    }
    std::fs::create_dir_all(dir)
        .and_then(|()| std::path::absolute(dir))
        .map_err(|error| {
            Problem::new(format!("cannot create the directory: {error}")).in_file(dir.display())
        })
}

pub(super) fn write(path: &Path, text: &str, mode: u32) -> Result<(), Problem> {
    let write = || {
        path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        std::fs::File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(mode)
            .open(path)?
            .write_all(text.as_bytes())
    };
    write().map_err(|error| Problem::new(format!("cannot write: {error}")).in_file(path.display()))
}
