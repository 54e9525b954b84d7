//! The keys of `k8s/NAME/component.yaml`.

use std::collections::BTreeMap;

use crate::format::{HumanDuration, Label, Shaped, keys, shapes};
use kedge_model::{CrdPolicy, Manage};

keys! {
    pub struct Component {
        /// A name in `repository`; `oci://HOST/PATH/NAME`; or the path of a chart's folder or archive in Git.
        pub chart: Option<String>,
        /// `https://…`, `http://…` or `oci://…`.
        pub repository: Option<String>,
        /// For the repository or registry.
        pub credentials: Option<Credentials>,
        /// A PEM file with its CA. Default: the system's roots.
        pub ca: Option<String>,
        /// For a registry without TLS. Default: `false`.
        #[serde(default)]
        pub plain_http: bool,
        /// Made if missing. It cannot change while the release is installed. Default: the component's name.
        pub namespace: Option<Label>,
        /// Such as the pod security level, which Talos enforces.
        #[serde(default)]
        #[schemars(with = "BTreeMap<String, shapes::Scalar>")]
        pub namespace_labels: BTreeMap<String, String>,
        /// Components that must be ready first. A cycle is an error, and one that the cluster does not list is passed
        /// over.
        #[serde(default)]
        pub after: Vec<String>,
        /// With `once`, kedge lets go when it is first ready. Default: `always`.
        #[serde(default)]
        pub manage: Manage,
        /// What becomes of the chart's `crds/`: `install` only creates those that are missing. Default: `upgrade`.
        #[serde(default)]
        pub crds: CrdPolicy,
        /// The longest wait for readiness, and for each of helm's hooks. Default: `10m`.
        pub timeout: Option<HumanDuration>,
        /// What is not drift.
        #[serde(default)]
        pub ignore: Vec<Ignore>,
        /// Secrets to make, by name.
        #[serde(default)]
        pub secrets: BTreeMap<String, Secret>,
        /// Files of objects, plain or encrypted.
        #[serde(default)]
        pub manifests: Manifests,
    }

    pub struct Credentials {
        /// Who fetches.
        #[serde(rename = "username")]
        #[schemars(with = "shapes::TextOrSecret")]
        pub _username: Shaped,
        /// Never plain text.
        #[serde(rename = "password")]
        #[schemars(with = "crate::format::Secret")]
        pub _password: Shaped,
    }

    pub struct Ignore {
        /// Default: any.
        pub kind: Option<String>,
        /// Default: any.
        pub name: Option<String>,
        /// Dotted paths or JSON pointers; `*` stands for any key or position. Default: the whole object.
        #[serde(default)]
        pub fields: Vec<String>,
    }

    #[schemars(rename = "KubernetesSecret")]
    pub struct Secret {
        /// Default: the component's.
        pub namespace: Option<Label>,
        /// Default: `Opaque`.
        pub r#type: Option<String>,
        /// Of the Secret.
        #[serde(default)]
        #[schemars(with = "BTreeMap<String, shapes::Scalar>")]
        pub labels: BTreeMap<String, String>,
        /// Of the Secret.
        #[serde(default)]
        #[schemars(with = "BTreeMap<String, shapes::Scalar>")]
        pub annotations: BTreeMap<String, String>,
        /// Its keys and values.
        #[schemars(with = "BTreeMap<String, shapes::TextOrSecret>")]
        pub data: BTreeMap<String, Shaped>,
    }

    #[derive(Default)]
    pub struct Manifests {
        /// Applied before the chart.
        #[serde(default)]
        pub before: Vec<String>,
        /// Applied after it.
        #[serde(default)]
        pub after: Vec<String>,
    }
}
