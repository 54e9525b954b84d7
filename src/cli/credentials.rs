//! `kedge kubeconfig` and `kedge talosconfig`

use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use secrecy::ExposeSecret;

use super::{Global, Outcome, output, site};
use crate::clock::Clock;
use crate::spec::Span;

#[derive(Args)]
pub struct Arguments {
    cluster: String,
    /// How long the certificate lasts, at most a year
    #[arg(long, default_value = "12h", value_parser = lifetime)]
    ttl: Duration,
}

fn lifetime(text: &str) -> Result<Duration, &'static str> {
    Some(Span::try_from(text.to_owned())?.0).filter(|ttl| !ttl.is_zero()).ok_or("needs a time above zero")
}

pub fn kubeconfig(Arguments { cluster, ttl }: Arguments, global: &Global) -> Outcome {
    let desired = site::load(global)?;
    let cluster = desired.cluster(&cluster)?;
    let text =
        cluster.bundle.kubernetes_admin(Clock::System.now(), ttl)?.kubeconfig(&cluster.name, &cluster.network.endpoint);
    output::yaml(text.expose_secret(), global.json, false)?;
    Ok(ExitCode::SUCCESS)
}

/// Names the control planes rather than the VIP, which is gone whenever etcd is.
pub fn talosconfig(Arguments { cluster, ttl }: Arguments, global: &Global) -> Outcome {
    let desired = site::load(global)?;
    let cluster = desired.cluster(&cluster)?;
    let endpoints: Vec<_> = cluster.control_planes().map(|node| node.ip.to_string()).collect();
    let text =
        cluster.bundle.talos_admin(Clock::System.now(), ttl)?.talosconfig(&cluster.name, &endpoints, &endpoints[..1]);
    output::yaml(text.expose_secret(), global.json, false)?;
    Ok(ExitCode::SUCCESS)
}
