//! `kedge restore`

use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;

use super::apply::ConfirmArgs;
use super::{Global, Outcome, site};
use crate::daemon::{Config, config};
use crate::reconcile::Input;
use crate::report::Report;
use crate::source::find_keys;
use kedge_base::problem::Problem;
use kedge_io::journal::{SnapshotFolder, snapshots};
use kedge_model::{Action, Cluster, FindingKind, RunOptions, Scope};
use kedge_sys::clock::Clock;

#[derive(Args)]
pub struct Arguments {
    /// The cluster to rebuild
    cluster: String,
    /// A snapshot of kedge's, or one from `talosctl etcd snapshot` [default: the newest that is kept]
    #[arg(long, value_name = "FILE")]
    snapshot: Option<PathBuf>,
    /// A daemon's config, to look among that daemon's snapshots too [default: /etc/kedge/config.yaml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    confirm: ConfirmArgs,
}

pub async fn run(
    Arguments {
        cluster,
        snapshot,
        config,
        confirm,
    }: Arguments,
    global: &Global,
) -> Outcome {
    let desired = site::load(global)?;
    // The control planes may need a template.
    let proxmox = desired
        .cluster(&cluster)?
        .proxmox
        .iter()
        .map(|proxmox| Scope::Proxmox(proxmox.name.clone()));
    let scopes = proxmox.chain([Scope::Cluster(cluster.clone())]).collect();
    let daemons = match config {
        Some(path) => Some(Config::read(&path)?),
        None => Config::read(config::DEFAULT_PATH.as_ref()).ok(),
    };
    let state_dirs: Vec<_> = daemons
        .map(|config| config.state_dir)
        .into_iter()
        .chain(confirm.state_dir.of(&desired).ok())
        .collect();
    let declared = desired.cluster(&cluster)?;
    let path = snapshot
        .or_else(|| newest_snapshot(&state_dirs, declared))
        .ok_or_else(|| {
            let searched: Vec<_> = state_dirs
                .iter()
                .map(|dir| dir.display().to_string())
                .collect();
            Problem::new(format!(
                "no snapshot of `{cluster}` can be read in {}",
                searched.join(" or ")
            ))
            .hint("give a --snapshot; or run as the daemon's user, with its --config")
        })?;
    let read =
        std::fs::read(&path).map_err(|error| Problem::new(format!("cannot be read: {error}")));
    let keys = find_keys()?;
    let plain = read
        .and_then(|file| snapshots::open(&file, &keys))
        .map_err(|mut problem| {
            problem.hint.get_or_insert_with(|| {
                "name another with --snapshot; older ones lie beside it".into()
            });
            problem.in_file(path.display())
        })?;
    eprintln!("The snapshot is {}", path.display());
    let options = RunOptions {
        interactive: true,
        restore: true,
        ..RunOptions::default()
    };
    let input = Input {
        recovery: Some(Arc::new(plain)),
        ..Input::new(desired, options)
    };
    confirm
        .plan_and_apply(
            scopes,
            input,
            |report| check_restores(report, &cluster),
            global,
        )
        .await
}

fn newest_snapshot(state_dirs: &[PathBuf], cluster: &Cluster) -> Option<PathBuf> {
    let mut found = Vec::new();
    for dir in state_dirs {
        let folder = SnapshotFolder::new(dir);
        if let Some(snapshot) = folder.of(cluster, Clock::System.now()).first()
            && let Some(path) = folder.path(&cluster.name, snapshot)
        {
            found.push((snapshot.taken, path));
        }
    }
    found.into_iter().max().map(|(_, path)| path)
}

/// A plan with errors passes too, so that they are shown.
fn check_restores(report: &Report, cluster: &str) -> Result<(), Problem> {
    let has_error = report
        .findings
        .iter()
        .any(|finding| !matches!(finding.kind, FindingKind::Notice | FindingKind::Degraded));
    if has_error
        || report
            .changes
            .iter()
            .any(|change| change.action == Action::Restore)
    {
        return Ok(());
    }
    let problem = Problem::new(format!(
        "`{cluster}` is not known to have lost all its etcd data, so nothing was restored"
    ));
    Err(problem.hint("to roll a cluster back, first delete the VMs of all its control planes"))
}
