//! What a change is about, in terms that mean the same in every cluster.

use std::collections::BTreeSet;
use std::fmt;

use kedge_model::{Cluster, Component, Field, REDACTED, Version, digest};

use crate::diff::{ConfigDiff, NodeDiff};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Talos(Version),
    Schematic(String),
    Kubernetes(Version),
    /// A field of the machine config, whatever its value: a patch's variables differ by node.
    Config(String),
    /// The same with its value, by which a copy in another file is known.
    Value {
        path: String,
        value: String,
    },
    Vm {
        field: String,
        value: String,
    },
    Chart {
        component: String,
        version: String,
    },
    /// What all clusters have of a component.
    Component(String),
}

pub type Subjects = BTreeSet<Subject>;

impl Subject {
    /// Marks store this, so the recipe never changes.
    pub fn key(&self) -> String {
        match self {
            Self::Talos(version) => digest(["talos", &version.to_string()]),
            Self::Schematic(id) => digest(["schematic", id]),
            Self::Kubernetes(version) => digest(["kubernetes", &version.to_string()]),
            Self::Config(path) => digest(["config", path]),
            Self::Value { path, value } => digest(["config", path, value]),
            Self::Vm { field, value } => digest(["vm", field, value]),
            Self::Chart { component, version } => digest(["chart", component, version]),
            Self::Component(name) => digest(["component", name]),
        }
    }

    pub fn of_chart(component: &Component) -> Option<Self> {
        let version = component.release.as_ref()?.version.to_string();
        Some(Self::Chart {
            component: component.name.clone(),
            version: version.trim_start_matches('v').to_owned(),
        })
    }

    /// The key that all values of one field have in common.
    pub fn field_key(&self) -> String {
        match self {
            Self::Value { path, .. } => Self::Config(path.clone()).key(),
            _ => self.key(),
        }
    }

    pub fn is_of_a_component(&self) -> bool {
        matches!(self, Self::Chart { .. } | Self::Component(_))
    }

    /// Whether Git may be giving `other` this change of `own`'s too. It is asked where live state
    /// does not tell.
    pub fn may_reach(&self, own: &Cluster, other: &Cluster) -> bool {
        match self {
            Self::Talos(version) => other.talos == *version,
            Self::Kubernetes(version) => other.kubernetes == *version,
            Self::Schematic(id) => (other.nodes.iter())
                .any(|node| node.schematic.as_ref().is_some_and(|it| it.id == *id)),
            // What no patch sets may just have been taken out of any.
            Self::Config(path) => {
                let sets = |cluster: &Cluster| cluster.files.values().any(|file| file.sets(path));
                sets(other) || !sets(own)
            }
            Self::Value { path, value } => {
                let mut leaves = other.files.values().flat_map(|file| file.leaves.iter());
                leaves.any(|leaf| leaf.is_at(path) && (leaf.has(value) || value == REDACTED))
            }
            Self::Vm { field, value } => {
                let (key, part) = field.split_once('.').unwrap_or((field, ""));
                let sets = |cluster: &Cluster| {
                    let mut settings = cluster.guests().filter_map(|vm| vm.settings.get(key));
                    settings.any(|setting| setting.get(part) == Some(value))
                };
                sets(other) || !sets(own)
            }
            Self::Chart { component, .. } => {
                other.component(component).and_then(Self::of_chart).as_ref() == Some(self)
            }
            Self::Component(name) => other.component(name).is_some(),
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Talos(version) => write!(f, "Talos {version}"),
            Self::Schematic(id) => write!(f, "the schematic {id:.12}"),
            Self::Kubernetes(version) => write!(f, "Kubernetes {version}"),
            Self::Config(path) | Self::Value { path, .. } => write!(f, "the change to {path}"),
            Self::Vm { field, .. } => write!(f, "the VMs' new {field}"),
            Self::Chart { component, version } => write!(f, "{component} {version}"),
            Self::Component(name) => write!(f, "the change to {name}"),
        }
    }
}

pub fn keys<'a>(subjects: impl IntoIterator<Item = &'a Subject>) -> BTreeSet<String> {
    subjects.into_iter().map(Subject::key).collect()
}

/// The way back to the version that a node had when it was claimed is no change.
pub fn of_image(diff: &NodeDiff) -> Subjects {
    let mut subjects = Subjects::new();
    let Some((talos, wanted)) = diff.node.talos().zip(diff.pending_image.as_ref()) else {
        return subjects;
    };
    let claim = diff.node.mark.claim.as_ref();
    let from = claim.and_then(|claim| claim.from.as_ref());
    if talos.image.version != wanted.version && from != Some(&wanted.version) {
        subjects.insert(Subject::Talos(wanted.version.clone()));
    }
    if talos.image.schematic != wanted.schematic {
        subjects.extend(wanted.schematic.clone().map(Subject::Schematic));
    }
    subjects
}

pub fn of_hardware(diff: &NodeDiff) -> Subjects {
    let subject = |field: &Field| Subject::Vm {
        field: field.name.clone(),
        // That text has the node's own address in it.
        value: (field.new.clone())
            .filter(|_| field.name != "cloud-init")
            .unwrap_or_default(),
    };
    diff.hardware.iter().map(subject).collect()
}

pub fn of_config(fields: &[Field]) -> Subjects {
    let mut subjects = Subjects::new();
    for Field { name, new, .. } in fields {
        subjects.insert(Subject::Config(name.clone()));
        subjects.extend(new.clone().map(|value| Subject::Value {
            path: name.clone(),
            value,
        }));
    }
    subjects
}

/// Without list positions, which differ between clusters, and without the installer, which only
/// follows the image.
pub fn config_fields(config: Option<&ConfigDiff>) -> Vec<Field> {
    let mut fields = Vec::new();
    for field in config.iter().flat_map(|config| &config.fields) {
        let pieces = field.name.split(['[', ']']);
        let name: String = pieces.filter(|it| it.parse::<usize>().is_err()).collect();
        if name != "machine.install.image" && !name.ends_with(".installer.image") {
            fields.push(Field {
                name,
                ..field.clone()
            });
        }
    }
    fields
}
