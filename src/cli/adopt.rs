//! `kedge adopt`

use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;

use super::{Global, Outcome, draft};
use crate::onboard::{Talosconfig, adopt, init, talhelper};
use crate::source::{SecretFile, find_keys, working_tree};
use kedge_base::problem::Problem;
use kedge_base::yaml;
use kedge_io::clients::Sockets;
use kedge_machineconfig::Bundle;
use kedge_sops::Keys;
use kedge_sys::clock::Clock;

#[derive(Args)]
pub struct Arguments {
    /// The cluster's name in kedge [default with --from-talhelper: its `clusterName`]
    #[arg(required_unless_present = "from_talhelper")]
    cluster: Option<String>,
    /// A talosconfig of the role os:admin for the running cluster
    #[arg(long, value_name = "FILE", required_unless_present = "from_talhelper")]
    talosconfig: Option<PathBuf>,
    /// Its context [default: the one named as the cluster, or the current one]
    #[arg(long, value_name = "NAME", requires = "talosconfig")]
    context: Option<String>,
    /// Take the secrets from this bundle or OpenTofu state [default: from a control plane, or talsecret]
    #[arg(long, value_name = "FILE")]
    secrets: Option<PathBuf>,
    /// Draft a component for this Helm release, whose chart is in this repository, registry or folder
    #[arg(long, value_name = "RELEASE=SOURCE", requires = "talosconfig")]
    component: Vec<adopt::WantedComponent>,
    /// Convert this talconfig.yaml offline, in place of reading a running cluster
    #[arg(long, value_name = "FILE", conflicts_with = "talosconfig")]
    from_talhelper: Option<PathBuf>,
}

pub fn document(path: &Path, keys: &Keys) -> Result<yaml::Node, Problem> {
    let documents = SecretFile::new(".".as_ref(), path)?.documents(keys)?;
    yaml::single_document(documents).map_err(|problem| problem.in_file(path.display()))
}

pub async fn run(arguments: Arguments, global: &Global) -> Outcome {
    let tree = working_tree(&global.directory)?;
    let keys = find_keys()?;
    let cluster = arguments.cluster.as_deref();
    let bundles = |path: &PathBuf| {
        Bundle::all_in(&document(path, &keys)?).map_err(|problem| problem.in_file(path.display()))
    };
    let mut bundles = arguments
        .secrets
        .as_ref()
        .map(bundles)
        .transpose()?
        .unwrap_or_default();
    let scaffold = match (&arguments.from_talhelper, &arguments.talosconfig) {
        (Some(_), _) if bundles.len() > 1 => {
            Err(Problem::new("--secrets holds those of several clusters"))?
        }
        (Some(talconfig), _) => {
            let mut scaffold = talhelper::draft(
                talconfig,
                (cluster, bundles.pop()),
                (&tree, &keys),
                Clock::System.now(),
            )?;
            if !kedge_spec::is_site(&tree) {
                init::Site::bare().add_to(&tree, &mut scaffold);
            }
            scaffold
        }
        (None, _) if !kedge_spec::is_site(&tree) => {
            Err(Problem::new("there is no kedge.yaml here")
                .hint("run `kedge init --no-cluster` first"))?
        }
        (None, talosconfig) => {
            let talosconfig = &Talosconfig(document(
                talosconfig.as_ref().expect("clap requires it"),
                &keys,
            )?);
            let cluster = cluster.expect("clap requires it");
            let context = arguments.context.as_deref();
            let request = adopt::Request {
                cluster,
                talosconfig,
                context,
                bundles,
                components: &arguments.component,
            };
            adopt::draft(request, (&tree, &keys), Arc::new(Sockets), Clock::System).await?
        }
    };
    let finished = draft::finish(scaffold, &tree, &keys, global)?;
    draft::write(
        finished,
        "read the draft, then run `kedge plan` and `kedge apply --adopt`",
        global,
    )
}
