//! The Kubernetes binaries whose images a config names.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Config, document};
use kedge_base::Version;
use kedge_base::yaml::Node;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum KubeComponent {
    #[serde(rename = "kube-apiserver")]
    ApiServer,
    #[serde(rename = "kube-controller-manager")]
    ControllerManager,
    #[serde(rename = "kube-scheduler")]
    Scheduler,
    #[serde(rename = "kube-proxy")]
    Proxy,
    #[serde(rename = "kubelet")]
    Kubelet,
}

impl KubeComponent {
    /// In the order of an upgrade.
    pub const ALL: [Self; 5] = [
        Self::ApiServer,
        Self::ControllerManager,
        Self::Scheduler,
        Self::Proxy,
        Self::Kubelet,
    ];

    /// The places of one of its settings: from contract 1.14, and before.
    pub(super) fn places(self, setting: &str) -> [String; 2] {
        match self {
            Self::ApiServer => ["KubeAPIServerConfig", "cluster.apiServer"],
            Self::ControllerManager => ["KubeControllerManagerConfig", "cluster.controllerManager"],
            Self::Scheduler => ["KubeSchedulerConfig", "cluster.scheduler"],
            Self::Proxy => ["KubeProxyConfig", "cluster.proxy"],
            Self::Kubelet => ["KubeletConfig", "machine.kubelet"],
        }
        .map(|section| format!("{section}.{setting}"))
    }
}

impl fmt::Display for KubeComponent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ApiServer => "kube-apiserver",
            Self::ControllerManager => "kube-controller-manager",
            Self::Scheduler => "kube-scheduler",
            Self::Proxy => "kube-proxy",
            Self::Kubelet => "kubelet",
        })
    }
}

/// An image's repository, and the version and flavour (`-fat`, `-slim`) of its tag.
pub(super) fn split_image(image: &str) -> (&str, &str, &str) {
    let name = image.split_once('@').map_or(image, |(name, _digest)| name);
    let (repository, tag) = name
        .rsplit_once(':')
        .filter(|(_, tag)| !tag.contains('/'))
        .unwrap_or((name, ""));
    let version = tag
        .strip_suffix("-fat")
        .or_else(|| tag.strip_suffix("-slim"))
        .unwrap_or(tag);
    (repository, version, &tag[version.len()..])
}

impl Config {
    fn image(&self, binary: KubeComponent) -> Option<(String, &str)> {
        binary.places("image").into_iter().find_map(|place| {
            let image = self.first(&[&place])?.as_text()?;
            Some((place, image))
        })
    }

    pub fn component_image(&self, binary: KubeComponent) -> Option<String> {
        self.image(binary).map(|(_, image)| image.to_owned())
    }

    pub(super) fn read_versions(&self) -> BTreeMap<KubeComponent, Version> {
        let read = |binary| Some((binary, split_image(self.image(binary)?.1).1.parse().ok()?));
        KubeComponent::ALL.into_iter().filter_map(read).collect()
    }

    /// Keeps the image's repository and flavour. A digest pins the old version, so it goes when
    /// that changes.
    pub fn with_component_version(&self, binary: KubeComponent, version: &Version) -> Self {
        if self.component_version(binary).as_ref() == Some(version) {
            return self.clone();
        }
        let Some((place, image)) = self.image(binary) else {
            return self.clone();
        };
        let (kind, path) = document::split(&place);
        let (repository, _, flavour) = split_image(image);
        self.edited(|documents| {
            if let Some(document) = document::find_mut(documents, kind) {
                document::set(
                    document,
                    &path,
                    Node::string(format!("{repository}:{version}{flavour}")),
                );
            }
        })
    }
}
