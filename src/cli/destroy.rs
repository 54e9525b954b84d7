//! `kedge destroy`

use clap::Args;

use super::apply::ConfirmArgs;
use super::{Global, Outcome, site};
use crate::reconcile::Input;
use crate::report::Report;
use kedge_base::problem::Problem;
use kedge_model::{RunOptions, Scope};

#[derive(Args)]
pub struct Arguments {
    /// The name that its file had
    cluster: String,
    #[command(flatten)]
    confirm: ConfirmArgs,
}

pub async fn run(Arguments { cluster, confirm }: Arguments, global: &Global) -> Outcome {
    let desired = site::load(global)?;
    if desired.clusters.contains_key(&cluster) {
        let problem = Problem::new(format!("the site still declares the cluster `{cluster}`"));
        return Err(problem
            .hint(format!("delete clusters/{cluster}.yaml first"))
            .into());
    }
    let scopes = desired
        .proxmox
        .keys()
        .cloned()
        .map(Scope::Proxmox)
        .collect();
    let options = RunOptions {
        interactive: true,
        allow_destructive: true,
        destroy: Some(cluster.clone()),
        ..RunOptions::default()
    };
    let check_plan = |report: &Report| {
        if report.in_sync {
            Err(
                Problem::new(format!("no VM carries the mark of a cluster `{cluster}`"))
                    .hint("`kedge plan` lists the orphans"),
            )
        } else {
            Ok(())
        }
    };
    confirm
        .plan_and_apply(scopes, Input::new(desired, options), check_plan, global)
        .await
}
