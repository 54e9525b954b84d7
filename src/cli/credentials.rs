//! `kedge kubeconfig` and `kedge talosconfig`

use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use clap::builder::NonEmptyStringValueParser;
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

#[derive(Args)]
pub struct Kubeconfig {
    #[command(flatten)]
    common: Arguments,
    /// Log in as this user, who has only what RBAC grants [default: an administrator]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    user: Option<String>,
    /// The user's group
    #[arg(long, requires = "user", value_parser = NonEmptyStringValueParser::new())]
    group: Option<String>,
}

#[derive(Args)]
pub struct Talosconfig {
    #[command(flatten)]
    common: Arguments,
    /// What it may do
    #[arg(long, default_value = "os:admin", value_parser = ["os:admin", "os:operator", "os:reader", "os:etcd:backup"])]
    role: String,
}

fn lifetime(text: &str) -> Result<Duration, &'static str> {
    Some(HumanDuration::try_from(text.to_owned())?.0)
        .filter(|ttl| !ttl.is_zero())
        .ok_or("needs a time above zero")
}

pub async fn kubeconfig(
    Kubeconfig {
        common,
        user,
        group,
    }: Kubeconfig,
    global: &Global,
) -> Outcome {
    let Arguments { cluster, ttl } = common;
    let input = Input::new(site::load_for_login(global)?, RunOptions::default());
    let cluster = input.desired.cluster(&cluster)?;
    let mut endpoint = cluster.network.endpoint.clone();
    if cluster.awaits_lease() {
        endpoint = endpoint.replace(
            UNLEASED,
            &control_planes(cluster, &input).await?[0].to_string(),
        );
    }
    let (bundle, now) = (&cluster.bundle, Clock::System.now());
    let credentials = match &user {
        Some(user) => bundle.kubernetes_user(user, group.as_deref(), now, ttl)?,
        None => bundle.kubernetes_admin(now, ttl)?,
    };
    let text =
        credentials.kubeconfig_of(user.as_deref().unwrap_or("admin"), &cluster.name, &endpoint);
    output::yaml(text.expose_secret(), global.json, false)?;
    Ok(ExitCode::SUCCESS)
}

/// Names the control planes rather than the VIP, which is gone whenever etcd is.
pub async fn talosconfig(Talosconfig { common, role }: Talosconfig, global: &Global) -> Outcome {
    let Arguments { cluster, ttl } = common;
    let input = Input::new(site::load_for_login(global)?, RunOptions::default());
    let cluster = input.desired.cluster(&cluster)?;
    let addresses = control_planes(cluster, &input).await?;
    let endpoints = Vec::from_iter(addresses.iter().map(Ipv4Addr::to_string));
    let text = cluster
        .bundle
        .talos_role(&role, Clock::System.now(), ttl)?
        .talosconfig(&cluster.name, &endpoints, &endpoints[..1]);
    output::yaml(text.expose_secret(), global.json, false)?;
    Ok(ExitCode::SUCCESS)
}

/// At least one address. Proxmox is asked only for those that DHCP gives.
pub async fn control_planes(cluster: &Cluster, input: &Input) -> Result<Vec<Ipv4Addr>, Problem> {
    if let Some(declared) = cluster.control_planes().map(|node| node.ip).collect() {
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
    let found: Vec<_> = found.collect();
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
