//! The site on disk, and the state that the one-off commands keep for it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;

use super::{Global, output};
use crate::daemon::site_lock::{self, SiteLocks};
use crate::daemon::{Config, config};
use crate::lease::Identity;
use crate::lease::command::Survey;
use crate::reconcile::{Context, Input};
use crate::source::{self, CheckoutHistory};
use kedge_base::problem::{Problem, Problems};
use kedge_io::clients::Sockets;
use kedge_io::journal::{DiskJournal, MemoryJournal, traces};
use kedge_io::snapshots::SnapshotFolder;
use kedge_model::{Cluster, Desired, digest};
use kedge_sys::clock::Clock;

#[derive(Args)]
pub struct StateDir {
    /// Where `apply` keeps its history and etcd snapshots [default: under ~/.local/state/kedge]
    #[arg(long, value_name = "DIR", env = "KEDGE_STATE_DIR")]
    state_dir: Option<PathBuf>,
}

pub fn load(global: &Global) -> Result<Desired, Problems> {
    let desired = kedge_spec::load(
        &source::working_tree(&global.directory)?,
        &source::find_keys()?,
    )?;
    for warning in desired.warnings.iter() {
        output::warning(warning);
    }
    Ok(desired)
}

/// A faulty patch must not keep a person from logging in to the cluster that still runs.
pub fn load_for_login(global: &Global) -> Result<Desired, Problems> {
    load(global).or_else(|problems| {
        let tree = source::working_tree(&global.directory)?;
        let Ok(desired) = kedge_spec::load_unpatched(&tree, &source::find_keys()?) else {
            return Err(problems);
        };
        problems.0.iter().for_each(output::warning);
        Ok(desired)
    })
}

fn home() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_STATE_HOME")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute());
    named
        .or_else(|| Some(std::env::home_dir()?.join(".local/state")))
        .map(|home| home.join("kedge"))
}

impl StateDir {
    pub fn of(&self, desired: &Desired) -> Result<PathBuf, Problem> {
        let usual = home().map(|home| {
            home.join(format!(
                "{}-{}",
                desired.site,
                digest(site_lock::names(desired))
            ))
        });
        self.state_dir
            .clone()
            .or(usual)
            .ok_or_else(|| Problem::new("there is no home directory").hint("give --state-dir"))
    }

    /// Knows what `apply` remembers, if that can be read, and stores nothing.
    pub fn preview(&self, desired: &Desired) -> Arc<Context> {
        let dir = self.of(desired).ok();
        let context = in_memory(dir.as_deref().map(SnapshotFolder::new).unwrap_or_default());
        let kept = dir
            .filter(|dir| DiskJournal::is_in(dir))
            .and_then(|dir| DiskJournal::open_for_reading(&dir).ok());
        if let Some(kept) = &kept {
            context.journal.copy_from(kept, desired);
        }
        context
    }

    /// The fingerprints of the clusters that any kedge on this machine has seen run: a daemon that is running, the
    /// installed one, and this user's `apply` under whatever site name or endpoints.
    pub fn bootstrapped(&self, desired: &Desired) -> BTreeSet<String> {
        let own = self.of(desired).ok();
        let installed = Config::read(Path::new(config::DEFAULT_PATH))
            .ok()
            .map(|config| config.state_dir);
        let earlier = home()
            .into_iter()
            .flat_map(std::fs::read_dir)
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        let others: Vec<_> = earlier
            .chain(installed)
            .filter(|dir| Some(dir) != own.as_ref())
            .collect();
        let has_run = |cluster: &&Cluster| {
            SiteLocks::default().is_bootstrap_announced(cluster)
                || own
                    .as_ref()
                    .is_some_and(|dir| traces::is_noted_in(dir, cluster))
                || others.iter().any(|dir| traces::has_run_in(dir, cluster))
        };
        desired
            .clusters
            .values()
            .filter(has_run)
            .map(|cluster| cluster.bundle_fingerprint.clone())
            .collect()
    }
}

/// Reads the site's leases, and tells `input` of the clusters that are paused, but for one that the
/// command names.
pub async fn survey(context: &Arc<Context>, input: &mut Input, global: &Global) -> Survey {
    let history = Arc::new(CheckoutHistory::of(&global.directory));
    let survey = Survey::take(context, identity(), input, history).await;
    let options = &input.options;
    if !options.restore && options.release.is_none() {
        input.paused_clusters = survey.paused_clusters().cloned().collect();
    }
    survey
}

pub fn identity() -> Identity {
    Identity::of_this_process("a command")
}

pub fn stateless() -> Arc<Context> {
    in_memory(SnapshotFolder::default())
}

fn in_memory(snapshots: SnapshotFolder) -> Arc<Context> {
    Context::new(
        Arc::new(Sockets),
        Clock::System,
        Arc::new(MemoryJournal::default()),
        snapshots,
        Arc::new(()),
    )
}
