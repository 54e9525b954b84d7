//! `kedge restore`

use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;

use super::apply::ConfirmArgs;
use super::{Global, Outcome, output, site, snapshot};
use crate::backups::{Backups, Chosen, Remains};
use crate::reconcile::Input;
use crate::report::{ChangeReport, Report, backups, escape_control};
use crate::source::find_keys;
use kedge_base::problem::Problem;
use kedge_model::{Action, FindingKind, RunOptions, Scope};

#[derive(Args)]
pub struct Arguments {
    /// The cluster to rebuild
    cluster: String,
    /// A file, also one from `talosctl etcd snapshot`; or a name or URL from `kedge snapshot list` [default: the newest]
    #[arg(long, value_name = "FILE")]
    snapshot: Option<String>,
    /// After lost quorum, consent to erasing the control planes that are left
    #[arg(long)]
    allow_destroy: bool,
    /// A daemon's config, to look among that daemon's snapshots too [default: /etc/kedge/config.yaml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    confirm: ConfirmArgs,
}

pub async fn run(arguments: Arguments, global: &Global) -> Outcome {
    let name = &arguments.cluster;
    let options = RunOptions {
        interactive: true,
        allow_disruptive: true,
        restore: true,
        ..RunOptions::default()
    };
    let mut input = Input::new(site::load(global)?, options);
    // The control planes may need a template.
    let proxmox = input.desired.cluster(name)?.proxmox.iter();
    let proxmox = proxmox.map(|proxmox| Scope::Proxmox(proxmox.name.clone()));
    let scopes = proxmox.chain([Scope::Cluster(name.clone())]).collect();

    let (chosen, remains) = arguments.prepare(&input).await?;
    let holds = backups::holds(chosen.taken, chosen.recovery.contents.as_ref());
    eprintln!("The snapshot is {}{holds}", escape_control(&chosen.copy));
    if !remains.ids.is_empty() {
        let problem = Problem::new(
            "etcd has lost its quorum, and the restore first erases the control planes that are left",
        );
        output::warning(
            &problem.hint("if a majority of them can be brought back instead, that loses nothing"),
        );
    }
    input.options.discards =
        (arguments.allow_destroy || remains.ids.is_empty()).then_some(remains.ids);
    input.recovery = Some(Arc::new(chosen.recovery));
    let check_plan = |report: &Report| check_restores(report, name);
    arguments
        .confirm
        .plan_and_apply(scopes, input, check_plan, global)
        .await
}

impl Arguments {
    /// Only reads the cluster.
    async fn prepare(&self, input: &Input) -> Result<(Chosen, Remains), Problem> {
        let context = self.confirm.state_dir.preview(&input.desired);
        let remains = Remains::of(&context, input, &self.cluster).await;
        let bar = snapshot::progress("Reading");
        let backups = Backups {
            other_folders: snapshot::daemon_s_folder(self.config.as_ref())?,
            on_progress: &|bytes| bar.inc(bytes),
            ..Backups::of(&context, input.desired.cluster(&self.cluster)?)
        };
        for failure in backups.salvage(&remains).await {
            bar.suspend(|| output::warning(&failure));
        }
        let chosen = backups
            .choose(self.snapshot.as_deref(), &Arc::new(find_keys()?))
            .await;
        bar.finish_and_clear();
        Ok((chosen?, remains))
    }
}

/// A plan with errors passes too, so that they are shown.
fn check_restores(report: &Report, cluster: &str) -> Result<(), Problem> {
    let is_error = |kind| !matches!(kind, FindingKind::Notice | FindingKind::Degraded);
    let restores = |change: &ChangeReport| {
        change.action == Action::Restore || change.fields.iter().any(|it| it.name == "etcd data")
    };
    if report.findings.iter().any(|it| is_error(it.kind)) || report.changes.iter().any(restores) {
        return Ok(());
    }
    let problem = Problem::new(format!(
        "the etcd of `{cluster}` has its quorum, so nothing was restored"
    ));
    Err(problem.hint("`kedge apply` finishes a restore that was cut short; to roll the cluster back, first stop the VMs of its control planes"))
}
