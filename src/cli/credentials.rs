//! `kedge kubeconfig` and `kedge talosconfig`

use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use secrecy::ExposeSecret;

use super::{Global, Outcome, output, site};
use crate::reconcile::{self, Input};
use kedge_base::problem::Problem;
use kedge_model::{Cluster, Role, RunOptions, Scope, UNLEASED};
use kedge_spec::HumanDuration;
use kedge_sys::clock::Clock;

#[derive(Args)]
pub struct Arguments {
    /// The cluster to log in to
    cluster: String,
    /// How long the certificate lasts, at most a year
    #[arg(long, default_value = "12h", value_parser = lifetime)]
    ttl: Duration,
}

fn lifetime(text: &str) -> Result<Duration, &'static str> {
    Some(HumanDuration::try_from(text.to_owned())?.0)
        .filter(|ttl| !ttl.is_zero())
        .ok_or("needs a time above zero")
}

pub async fn kubeconfig(Arguments { cluster, ttl }: Arguments, global: &Global) -> Outcome {
    let input = Input::new(site::load_for_login(global)?, RunOptions::default());
    let cluster = input.desired.cluster(&cluster)?;
    let mut endpoint = cluster.network.endpoint.clone();
    if cluster.awaits_lease() {
        endpoint = endpoint.replace(UNLEASED, &control_planes(cluster, &input).await?[0]);
    }
    let text = cluster
        .bundle
        .kubernetes_admin(Clock::System.now(), ttl)?
        .kubeconfig(&cluster.name, &endpoint);
    output::yaml(text.expose_secret(), global.json, false)?;
    Ok(ExitCode::SUCCESS)
}

/// Names the control planes rather than the VIP, which is gone whenever etcd is.
pub async fn talosconfig(Arguments { cluster, ttl }: Arguments, global: &Global) -> Outcome {
    let input = Input::new(site::load_for_login(global)?, RunOptions::default());
    let cluster = input.desired.cluster(&cluster)?;
    let endpoints = control_planes(cluster, &input).await?;
    let text = cluster
        .bundle
        .talos_admin(Clock::System.now(), ttl)?
        .talosconfig(&cluster.name, &endpoints, &endpoints[..1]);
    output::yaml(text.expose_secret(), global.json, false)?;
    Ok(ExitCode::SUCCESS)
}

/// At least one address. Proxmox is asked only for those that DHCP gives.
async fn control_planes(cluster: &Cluster, input: &Input) -> Result<Vec<String>, Problem> {
    if let Some(declared) = cluster
        .control_planes()
        .map(|node| Some(node.ip?.to_string()))
        .collect()
    {
        return Ok(declared);
    }
    let (_, plan) = reconcile::plan(
        &site::stateless(),
        input,
        vec![Scope::Cluster(cluster.name.clone())],
    )
    .await
    .remove(0);
    let found = plan
        .nodes
        .iter()
        .filter(|node| node.role == Role::ControlPlane)
        .filter_map(|node| node.address);
    let found: Vec<_> = found.map(|address| address.to_string()).collect();
    if !found.is_empty() {
        return Ok(found);
    }
    if plan.proxmox_unreachable
        && let Some(finding) = plan.findings.first()
    {
        return Err(finding.problem.clone());
    }
    Err(
        Problem::new("no control plane has been found at an address yet")
            .hint("`kedge plan` tells why"),
    )
}
