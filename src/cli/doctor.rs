//! `kedge doctor`

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use clap::Args;
use console::style;
use serde_json::json;

use super::{Global, Outcome, adopt, output};
use crate::daemon;
use crate::onboard::Talosconfig;
use crate::onboard::doctor::{Check, Checks, Verdict};
use crate::report::escape_control;
use crate::source::{self, Checkout, find_keys, working_tree};
use kedge_base::problem::Problem;
use kedge_io::clients::{Connector, Sockets};
use kedge_sops::Keys;
use kedge_sys::clock::Clock;

#[derive(Args)]
pub struct Arguments {
    /// The daemon's config: check its Git access, and without a working tree the site that it fetches
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Your own talosconfig, to check its endpoints [default: ~/.talos/config]
    #[arg(long, value_name = "FILE", env = "TALOSCONFIG")]
    talosconfig: Option<PathBuf>,
}

pub async fn run(
    Arguments {
        config,
        talosconfig,
    }: Arguments,
    global: &Global,
) -> Outcome {
    let mut checks = Checks::default();
    let directory = &global.directory;
    let has_tree = config.is_none()
        || ["kedge.yaml", "kedge.yml"]
            .iter()
            .any(|name| directory.join(name).exists());
    let fetched = match config {
        Some(path) => checks.git(daemon::Config::read(&path)?.source).await,
        None => {
            let (verdict, state) = if source::is_in_repository(directory) {
                (Verdict::Ok, "the site is in a repository")
            } else {
                (Verdict::Warning, "the site is in no repository")
            };
            checks.add(
                "Git",
                verdict,
                Problem::new(format!("{state}; --config also checks the daemon's access")),
            );
            None
        }
    };
    let tree = if has_tree {
        Some(Arc::new(working_tree(directory)?))
    } else {
        fetched.map(|revision| revision.tree)
    };
    if tree.as_ref().is_some_and(|tree| !kedge_spec::is_site(tree)) {
        checks.add(
            "site",
            Verdict::Error,
            Problem::new("there is no kedge.yaml").hint("run `kedge init`, or give -C"),
        );
    } else if let Some(desired) = tree.and_then(|tree| checks.site(&tree, find_keys())) {
        if has_tree {
            let ignored = Checkout::around(directory)?.ignored(&desired.files);
            for warning in ignored {
                checks.add("Git", Verdict::Warning, warning);
            }
        }
        let usual = std::env::home_dir()
            .map(|home| home.join(".talos/config"))
            .filter(|path| path.exists());
        let read = talosconfig
            .or(usual)
            .map(|path| adopt::document(&path, &Keys::default()));
        let mut talosconfig = None;
        match read {
            Some(Ok(document)) => talosconfig = Some(Talosconfig(document)),
            Some(Err(problem)) => checks.add("talosconfig", Verdict::Warning, problem),
            None => {}
        }
        checks
            .live(
                &desired,
                talosconfig.as_ref(),
                &(Arc::new(Sockets) as Arc<dyn Connector>),
                Clock::System,
            )
            .await;
    }
    if global.json {
        output::json(&json!({"healthy": !checks.have_errors(), "checks": checks}));
    } else {
        for check in checks.0.iter() {
            show(check);
        }
    }
    Ok(if checks.have_errors() {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

fn show(
    Check {
        subject,
        verdict,
        finding,
    }: &Check,
) {
    let label = match verdict {
        Verdict::Ok => style("ok     ").green(),
        Verdict::Warning => style("warning").yellow(),
        Verdict::Error => style("error  ").red(),
    };
    output::print(format!(
        "{label} {}: {}\n",
        escape_control(subject),
        escape_control(&finding.headline())
    ));
    if let Some(hint) = &finding.hint {
        output::print(format!(
            "        {}: {}\n",
            style("hint").cyan(),
            escape_control(hint)
        ));
    }
}
