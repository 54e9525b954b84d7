//! Talos's bootstrap manifests, compared with the cluster. Nodes only create the objects that are
//! missing.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde_json::Value;

use crate::ObjectId;

#[derive(Debug, Clone, Default)]
pub struct Manifests {
    /// From Talos 1.13, a ConfigMap lists the objects that came from manifests.
    pub has_inventory: bool,
    /// A salted digest of each object as the control planes render it, by key.
    pub digests: BTreeMap<String, String>,
    pub differences: Vec<(BootstrapObject, ManifestDifference)>,
    /// What the inventory lists, no manifest holds any more, and nobody else has taken over.
    pub unrendered: Vec<InventoryKey>,
    /// The same, for what a component or a Helm release has taken over.
    pub taken_over: Vec<InventoryKey>,
}

/// `NAMESPACE_NAME_GROUP_KIND`, as Talos lists an object in its inventory.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct InventoryKey {
    pub namespace: String,
    pub name: String,
    pub group: String,
    pub kind: String,
}

#[derive(Clone)]
pub struct BootstrapObject {
    pub key: InventoryKey,
    /// May hold secrets.
    pub body: Arc<Value>,
}

/// No value is kept, since a manifest may come from an encrypted patch.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ManifestDifference {
    Missing,
    /// It was made once, and someone has deleted it.
    Deleted,
    /// Applying it changes only fields that came from a manifest.
    Changed,
    /// Applying it takes fields, or the whole object, from this field manager.
    Contested(String),
    /// The cluster does not serve its kind.
    Unserved,
    /// Kubernetes refuses it, as when an immutable field has changed.
    Refused,
}

impl InventoryKey {
    pub fn parse(text: &str) -> Option<Self> {
        let (namespace, rest) = text.split_once('_')?;
        let [kind, group, name] = rest.rsplitn(3, '_').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Self {
            namespace: namespace.into(),
            name: name.replace("__", ":"),
            group: group.into(),
            kind: kind.into(),
        })
    }

    pub fn is(&self, id: &ObjectId) -> bool {
        (&*self.group, &self.kind, &self.name) == (id.group(), &id.kind, &id.name)
            && (self.namespace.is_empty() || self.namespace == id.namespace)
    }

    /// Deleting it loses what no manifest can bring back.
    pub fn holds_data(&self) -> bool {
        [
            "Namespace",
            "CustomResourceDefinition",
            "PersistentVolume",
            "PersistentVolumeClaim",
        ]
        .contains(&&*self.kind)
    }

    pub fn text(&self) -> String {
        format!(
            "{}_{}_{}_{}",
            self.namespace,
            self.name.replace(':', "__"),
            self.group,
            self.kind
        )
    }
}

impl fmt::Display for InventoryKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace.as_str() {
            "" => write!(f, "{} {}", self.kind, self.name),
            namespace => write!(f, "{} {namespace}/{}", self.kind, self.name),
        }
    }
}

impl fmt::Debug for BootstrapObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BootstrapObject({})", self.key)
    }
}
