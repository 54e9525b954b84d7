//! `kedge release`

use clap::Args;

use super::apply::ConfirmArgs;
use super::{Global, Outcome, site};
use crate::reconcile::Input;
use crate::report::Report;
use kedge_base::problem::Problem;
use kedge_model::{RunOptions, Scope};

#[derive(Args)]
pub struct Arguments {
    /// The cluster to let go of. Delete its file afterwards
    cluster: String,
    #[command(flatten)]
    confirm: ConfirmArgs,
}

pub async fn run(Arguments { cluster, confirm }: Arguments, global: &Global) -> Outcome {
    let desired = site::load(global)?;
    let scopes = if desired.clusters.contains_key(&cluster) {
        vec![Scope::Cluster(cluster.clone())]
    } else {
        desired
            .proxmox
            .keys()
            .cloned()
            .map(Scope::Proxmox)
            .collect()
    };
    let options = RunOptions {
        interactive: true,
        release: Some(cluster.clone()),
        ..RunOptions::default()
    };
    let check_plan = |report: &Report| {
        if report.in_sync {
            Err(Problem::new(format!(
                "nothing carries the mark of a cluster `{cluster}`"
            )))
        } else {
            Ok(())
        }
    };
    confirm
        .plan_and_apply(scopes, Input::new(desired, options), check_plan, global)
        .await
}
