//! The keys of `k8s/NAME/component.yaml`.

use std::collections::BTreeMap;

use crate::model::Manage;
use crate::spec::format::{Label, Shaped, Span, keys};

keys! {
    pub struct Component {
        pub chart: Option<String>,
        pub repository: Option<String>,
        pub credentials: Option<Credentials>,
        pub ca: Option<String>,
        #[serde(default)]
        pub plain_http: bool,
        pub namespace: Option<Label>,
        #[serde(default)]
        pub namespace_labels: BTreeMap<String, String>,
        #[serde(default)]
        pub after: Vec<String>,
        #[serde(default)]
        pub manage: Manage,
        pub timeout: Option<Span>,
        #[serde(default)]
        pub ignore: Vec<Ignore>,
        #[serde(default)]
        pub secrets: BTreeMap<String, Secret>,
        #[serde(default)]
        pub manifests: Manifests,
    }

    pub struct Credentials {
        #[serde(rename = "username")]
        pub _username: Shaped,
        #[serde(rename = "password")]
        pub _password: Shaped,
    }

    pub struct Ignore {
        pub kind: Option<String>,
        pub name: Option<String>,
        #[serde(default)]
        pub fields: Vec<String>,
    }

    pub struct Secret {
        pub namespace: Option<Label>,
        pub r#type: Option<String>,
        #[serde(default)]
        pub labels: BTreeMap<String, String>,
        #[serde(default)]
        pub annotations: BTreeMap<String, String>,
        pub data: BTreeMap<String, Shaped>,
    }

    #[derive(Default)]
    pub struct Manifests {
        #[serde(default)]
        pub before: Vec<String>,
        #[serde(default)]
        pub after: Vec<String>,
    }
}
