//! One step on a component.

use std::fmt;
use std::net::Ipv4Addr;
use std::time::Duration;

use super::{ComponentMark, Effects, Manifest, ObjectId, Redactor, Release, ReleaseMark};

#[derive(Debug, Clone)]
pub struct ComponentStep {
    pub server: Ipv4Addr,
    pub name: String,
    pub namespace: String,
    /// The release's latest revision as it was observed. Whatever touches the release needs that to
    /// hold still.
    pub revision: Option<u32>,
    /// For each of helm's hooks.
    pub timeout: Duration,
    /// Written before the action.
    pub mark: Option<ComponentMark>,
    pub action: ComponentAction,
    /// Written after it, where the action may leave no trace of its own.
    pub mark_after: Option<ComponentMark>,
    /// What the plan has named. A action that would do more is not begun.
    pub named: Effects,
    /// Written instead of running helm, if a fresh render shows that it would.
    pub if_stale: Option<ComponentMark>,
    pub redactor: Redactor,
}

#[derive(Debug, Clone)]
pub enum ComponentAction {
    /// Only the mark, for this purpose.
    Record(&'static str),
    Forget,
    Apply(Vec<Manifest>),
    /// Those of the chart's `crds/`.
    ApplyCrds(Vec<Manifest>),
    /// Applies objects of the release in helm's name, so that its next upgrade finds them as it
    /// left them.
    Restore(Vec<Manifest>),
    Delete(Vec<ObjectId>),
    Install(Box<Release>, ReleaseMark),
    RollBack(u32),
    Uninstall,
    /// Marks a pending revision as failed, without which helm refuses to go on.
    Unlock,
}

impl ComponentAction {
    pub fn needs_helm(&self) -> bool {
        matches!(
            self,
            Self::Install(..) | Self::RollBack(_) | Self::Uninstall
        )
    }
}

impl fmt::Display for ComponentAction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Record(purpose) => purpose,
            Self::Forget => "remove the mark",
            Self::Apply(_) => "apply the manifests",
            Self::ApplyCrds(_) => "apply the chart's CRDs",
            Self::Restore(_) => "restore the release's objects",
            Self::Delete(_) => "delete the objects",
            Self::Install(release, _) => {
                return write!(f, "install {} {}", release.chart.name, release.version);
            }
            Self::RollBack(revision) => return write!(f, "roll back to revision {revision}"),
            Self::Uninstall => "uninstall the release",
            Self::Unlock => "unlock the interrupted release",
        })
    }
}
