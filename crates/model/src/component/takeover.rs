//! Objects that are there before their component is, and who manages them.

use std::fmt;

use super::LiveObject;

/// As an object's labels, annotations and field managers tell.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum ManagedBy {
    #[default]
    Unknown,
    /// It is one of this component's plain objects or CRDs.
    Component(String),
    Release {
        namespace: String,
        name: String,
    },
    ArgoCd {
        application: String,
    },
    Flux {
        kind: FluxKind,
        namespace: String,
        name: String,
    },
    Talos,
    FieldManager(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum FluxKind {
    Kustomization,
    HelmRelease,
}

/// What an install or upgrade finds in the cluster that is not yet the release's alone.
#[derive(Debug, Clone, Default)]
pub struct Takeover {
    /// Each compared with the chart's.
    pub objects: Vec<LiveObject>,
    /// The hooks were applied along with the objects, and helm would delete them to run them again.
    pub skips_hooks: bool,
}

impl ManagedBy {
    pub fn is_component(&self, component: &str) -> bool {
        matches!(self, Self::Component(name) if name == component)
    }

    pub fn is_release(&self, release: super::ReleaseName) -> bool {
        matches!(self, Self::Release { namespace, name }
            if namespace == release.namespace && name == release.name)
    }
}

impl fmt::Display for ManagedBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unknown => f.write_str("someone else"),
            Self::Component(name) => write!(f, "the component {name}"),
            Self::Release { namespace, name } => write!(f, "the Helm release {namespace}/{name}"),
            Self::ArgoCd { application } => write!(f, "Argo CD's application {application}"),
            Self::Flux {
                kind,
                namespace,
                name,
            } => write!(f, "Flux's {kind:?} {namespace}/{name}"),
            Self::Talos => f.write_str("Talos's manifests"),
            Self::FieldManager(name) => f.write_str(name),
        }
    }
}
