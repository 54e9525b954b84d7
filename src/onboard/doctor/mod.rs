//! Checks all that kedge depends on, before it is needed. It only reads.

mod nodes;
mod privileges;
mod proxmox;

use std::sync::Arc;

use serde::Serialize;

use super::Talosconfig;
use crate::report::counted;
use crate::source::{Revision, Source, SourceConfig};
use kedge_base::problem::{Problem, Problems};
use kedge_io::clients::{Connector, helm};
use kedge_io::snapshots::SnapshotBucket;
use kedge_model::{Cluster, Desired, Tree};
use kedge_sops::Keys;
use kedge_sys::clock::Clock;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Warning,
    Error,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Check {
    pub subject: String,
    pub verdict: Verdict,
    #[serde(flatten)]
    pub finding: Problem,
}

#[derive(Debug, Default, Serialize)]
pub struct Checks(pub Vec<Check>);

impl Checks {
    pub fn add(&mut self, subject: impl Into<String>, verdict: Verdict, finding: Problem) {
        let check = Check {
            subject: subject.into(),
            verdict,
            finding,
        };
        if !self.0.contains(&check) {
            self.0.push(check);
        }
    }

    fn pass(&mut self, subject: impl Into<String>, message: impl Into<String>) {
        self.add(subject, Verdict::Ok, Problem::new(message));
    }

    fn ok_or_report<T>(
        &mut self,
        subject: &str,
        outcome: Result<T, impl Into<Problem>>,
    ) -> Option<T> {
        outcome
            .map_err(|problem| self.add(subject, Verdict::Error, problem.into()))
            .ok()
    }

    /// Each problem as an error, or else that all is well.
    fn add_all(&mut self, subject: &str, problems: Vec<Problem>, if_none: impl Into<String>) {
        if problems.is_empty() {
            self.pass(subject, if_none);
        }
        for problem in problems {
            self.add(subject, Verdict::Error, problem);
        }
    }

    pub fn have_errors(&self) -> bool {
        self.0.iter().any(|check| check.verdict == Verdict::Error)
    }

    /// Fetches as the daemon would, into a clone of its own.
    pub async fn git(&mut self, config: SourceConfig) -> Option<Revision> {
        let scratch = self.ok_or_report(
            "Git",
            tempfile::tempdir().map_err(|error| Problem::new(error.to_string())),
        )?;
        let source = self.ok_or_report("Git", Source::new(config, scratch.path()))?;
        let revision =
            self.ok_or_report("Git", source.fetch().await.map_err(|error| error.problem))?;
        self.pass(
            "Git",
            format!("the daemon's source is at {:.12}", revision.commit),
        );
        Some(revision)
    }

    pub fn site(&mut self, tree: &Tree, keys: Result<Keys, Problem>) -> Option<Desired> {
        let keys = self.ok_or_report("age key", keys)?;
        let desired = kedge_spec::load(tree, &keys).map_err(|Problems(problems)| {
            let subject = if kedge_spec::validate(tree, &Keys::default()).is_ok() {
                "secrets"
            } else {
                "site"
            };
            self.add_all(subject, problems, "");
        });
        let desired = desired.ok()?;
        self.pass("age key", "opens the site's secrets");
        let clusters = counted(desired.clusters.len(), "cluster");
        let nodes = counted(desired.nodes().count(), "node");
        self.pass("site", format!("is valid, with {clusters} and {nodes}"));
        for warning in desired.warnings.iter() {
            self.add("site", Verdict::Warning, warning.clone());
        }
        Some(desired)
    }

    pub async fn live(
        &mut self,
        desired: &Desired,
        talosconfig: Option<&Talosconfig>,
        connector: &Arc<dyn Connector>,
        clock: Clock,
    ) {
        let mut views = std::collections::BTreeMap::new();
        for (name, settings) in &desired.proxmox {
            views.extend(
                proxmox::check(self, desired, settings, &**connector)
                    .await
                    .map(|view| (name, view)),
            );
        }
        for cluster in desired.clusters.values() {
            let view = cluster
                .proxmox
                .as_ref()
                .and_then(|proxmox| views.get(&proxmox.name));
            nodes::check(self, cluster, view, connector, clock).await;
            if let Some(talosconfig) = &talosconfig {
                nodes::check_talosconfig(self, cluster, talosconfig);
            }
            self.bucket(cluster, &**connector).await;
        }
        let mut components = desired
            .clusters
            .values()
            .flat_map(|cluster| &cluster.components);
        match helm::version().await {
            Ok(version) => self.pass("helm", format!("is at {version}")),
            Err(problem) if components.any(|component| component.release.is_some()) => {
                self.add(
                    "helm",
                    Verdict::Error,
                    problem.hint("install helm 3 or 4 on this machine"),
                );
            }
            Err(_) => self.pass("helm", "is not needed"),
        }
    }

    async fn bucket(&mut self, cluster: &Cluster, connector: &dyn Connector) {
        let Some(bucket) = SnapshotBucket::of(connector, cluster) else {
            return;
        };
        let subject = format!("S3 of cluster {}", cluster.name);
        let listed = async { bucket?.list().await }.await;
        if let Some(snapshots) = self.ok_or_report(&subject, listed) {
            let snapshots = counted(snapshots.len(), "snapshot");
            self.pass(subject, format!("takes the key, and holds {snapshots}"));
        }
    }
}
