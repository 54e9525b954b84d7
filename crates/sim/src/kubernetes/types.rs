//! The kinds of object that the API server knows.

use std::sync::{Arc, LazyLock};

use serde_json::Value;

/// Each group and version, with its kinds. A `*` marks those that are in no namespace.
const BUILT_IN: [(&str, &str); 12] = [
    (
        "v1",
        "*Namespace *Node *PersistentVolume ConfigMap Event LimitRange PersistentVolumeClaim Pod ResourceQuota Secret \
        Service ServiceAccount",
    ),
    ("apps/v1", "DaemonSet Deployment ReplicaSet StatefulSet"),
    (
        "admissionregistration.k8s.io/v1",
        "*MutatingWebhookConfiguration *ValidatingWebhookConfiguration",
    ),
    ("apiextensions.k8s.io/v1", "*CustomResourceDefinition"),
    ("autoscaling/v2", "HorizontalPodAutoscaler"),
    ("batch/v1", "CronJob Job"),
    ("coordination.k8s.io/v1", "Lease"),
    (
        "networking.k8s.io/v1",
        "*IngressClass Ingress NetworkPolicy",
    ),
    ("policy/v1", "PodDisruptionBudget"),
    (
        "rbac.authorization.k8s.io/v1",
        "*ClusterRole *ClusterRoleBinding Role RoleBinding",
    ),
    ("scheduling.k8s.io/v1", "*PriorityClass"),
    (
        "storage.k8s.io/v1",
        "*CSIDriver *StorageClass *VolumeAttachment",
    ),
];

#[derive(Debug, Clone)]
pub struct ResourceType {
    pub api_version: String,
    /// Empty for the core group.
    pub group: String,
    pub kind: String,
    pub plural: String,
    pub namespaced: bool,
    resource: Arc<str>,
}

pub fn built_in() -> Arc<Vec<ResourceType>> {
    static TYPES: LazyLock<Arc<Vec<ResourceType>>> = LazyLock::new(|| {
        let kinds = BUILT_IN
            .iter()
            .flat_map(|(version, kinds)| kinds.split_whitespace().map(move |kind| (version, kind)));
        let describe = |(version, kind): (&&str, &str)| {
            ResourceType::new(
                version,
                kind.trim_start_matches('*'),
                None,
                !kind.starts_with('*'),
            )
        };
        Arc::new(kinds.map(describe).collect())
    });
    TYPES.clone()
}

impl ResourceType {
    pub fn new(api_version: &str, kind: &str, plural: Option<&str>, namespaced: bool) -> Self {
        let singular = kind.to_lowercase();
        let plural = match (plural, singular.strip_suffix('y')) {
            (Some(plural), _) => plural.to_owned(),
            (None, Some(stem)) if !stem.ends_with(['a', 'e', 'o']) => format!("{stem}ies"),
            _ if singular.ends_with('s') => format!("{singular}es"),
            _ => format!("{singular}s"),
        };
        let group = api_version
            .split_once('/')
            .map_or("", |(group, _)| group)
            .to_owned();
        let resource = if group.is_empty() {
            plural.as_str().into()
        } else {
            format!("{plural}.{group}").into()
        };
        Self {
            api_version: api_version.to_owned(),
            group,
            kind: kind.to_owned(),
            plural,
            namespaced,
            resource,
        }
    }

    /// What a CustomResourceDefinition defines, once for each version.
    pub fn defined_by(definition: &Value) -> Vec<Self> {
        let spec = &definition["spec"];
        let define = |version: &Value| {
            let api_version = format!("{}/{}", spec["group"].as_str()?, version["name"].as_str()?);
            let kind = spec["names"]["kind"].as_str()?;
            let plural = spec["names"]["plural"].as_str();
            Some(Self::new(
                &api_version,
                kind,
                plural,
                spec["scope"] != "Cluster",
            ))
        };
        spec["versions"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(define)
            .collect()
    }

    /// As in `deployments.apps`.
    pub fn resource(&self) -> Arc<str> {
        self.resource.clone()
    }

    /// An object's namespace and name.
    pub fn place_of<'a>(&self, object: &'a Value) -> (&'a str, &'a str) {
        let metadata = &object["metadata"];
        let namespace = if self.namespaced {
            metadata["namespace"].as_str().unwrap_or("default")
        } else {
            ""
        };
        (namespace, metadata["name"].as_str().unwrap_or_default())
    }
}
