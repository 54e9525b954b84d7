//! A machine config, read once into what a node acts on.

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::Ipv4Net;
use serde_json::{Value, json};

use super::cluster::ClusterId;
use super::images::version_of;
use super::manifests::Manifest;
use super::pki::Authority;
use super::validate;
use crate::guests::timeline::fingerprint;
use kedge_base::yaml::{self, Flavor, Node};
use kedge_base::{Minor, Role, Version};

/// The static pods of a control plane, in the order of `Config::control_plane`.
pub const COMPONENTS: [&str; 3] = [
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
];

/// What Talos accepts at any time, but reads only while it boots.
const READ_AT_BOOT: [&str; 6] = [
    "/cluster/etcd",
    "/machine/env",
    "/machine/files",
    "/machine/disks",
    "/machine/udev",
    "/machine/systemDiskEncryption",
];

/// What Talos, up to 1.13, changes without demanding a reboot, besides `debug`, `cluster` and other
/// documents.
const LIVE_MACHINE_KEYS: &str = "ca acceptedCAs certSANs time install network sysfs sysctls logging controlPlane \
    kubelet kernel registries pods seccompProfiles nodeLabels nodeAnnotations nodeTaints";
const LIVE_FEATURES: &str =
    "kubernetesTalosAPIAccess kubePrism hostDNS imageCache nodeAddressSortAlgorithm";

/// The documents of a config.
pub struct Documents {
    pub legacy: Value,
    pub others: Vec<Value>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Component {
    pub image: Arc<str>,
    pub version: Option<Version>,
    /// Of all its settings: it restarts when this changes.
    pub fingerprint: u64,
}

pub struct Config {
    /// Exactly as submitted.
    pub text: Arc<str>,
    pub fingerprint: u64,
    pub documents: Documents,
    pub role: Role,
    pub bootstraps_itself: bool,
    pub cluster: ClusterId,
    /// Of the CAs, the cluster's id and its name.
    pub identity: u64,
    pub cluster_name: String,
    pub endpoint: String,
    pub os_ca: Arc<Authority>,
    pub kubernetes_ca: Arc<Authority>,
    pub hostname: Option<Arc<str>>,
    registers_with_domain: bool,
    pub vip: Option<Ipv4Addr>,
    /// etcd's `advertisedSubnets`.
    pub etcd_subnets: Vec<Ipv4Net>,
    /// If the config names etcd's image.
    pub etcd_version: Option<Version>,
    pub kubelet: Component,
    pub control_plane: [Option<Component>; 3],
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub has_control_plane_taint: bool,
    /// As YAML.
    pub read_at_boot: String,
    /// The part of the config in which a change makes Talos, up to 1.13, demand a reboot.
    pub demands_reboot: Value,
    /// As a YAML string.
    pub quoted: OnceLock<String>,
    pub manifests: OnceLock<Arc<[Manifest]>>,
}

/// Reads configs. Its clones share what any of them has read.
#[derive(Clone, Default)]
pub struct Parser(Arc<Mutex<Known>>);

type Known = HashMap<(Minor, Vec<u8>), Arc<Config>>;

impl Parser {
    /// Reads and validates a config as that version of Talos does.
    pub fn parse(&self, bytes: &[u8], talos: Minor) -> Result<Arc<Config>, String> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let key = (talos, bytes.to_vec());
        if let Some(config) = known.get(&key) {
            return Ok(config.clone());
        }
        let config = Arc::new(Config::read(bytes, talos)?);
        if known.len() >= 512 {
            known.clear();
        }
        known.insert(key, config.clone());
        Ok(config)
    }
}

impl Documents {
    fn read(text: &str) -> Result<Self, String> {
        let nodes = yaml::documents_with(text.trim_start_matches('\u{feff}'), Flavor::Talos)
            .map_err(|problem| format!("decode error: {problem}"))?;
        let (others, mut legacy): (Vec<_>, Vec<_>) = nodes
            .iter()
            .map(Node::expose_json)
            .partition(|document| document.get("kind").is_some());
        match (legacy.pop(), legacy.is_empty()) {
            (Some(legacy), true) => Ok(Self { legacy, others }),
            (Some(_), false) => Err("duplicate document /v1alpha1/ is not allowed".to_owned()),
            (None, _) => {
                Err("the applied machine configuration doesn't contain v1alpha1 config".to_owned())
            }
        }
    }

    /// A field of the v1alpha1 document, if it is set.
    pub fn field(&self, pointer: &str) -> Option<&Value> {
        self.legacy
            .pointer(pointer)
            .filter(|value| !value.is_null() && **value != "")
    }

    pub fn of_kind(&self, kind: &str) -> impl Iterator<Item = &Value> {
        self.others
            .iter()
            .filter(move |document| document["kind"] == kind)
    }

    /// A setting from its own document, or else from the v1alpha1 one. Null if it is in neither.
    pub fn setting(&self, kind: &str, in_document: &str, in_legacy: &str) -> &Value {
        let own = self
            .of_kind(kind)
            .next()
            .and_then(|document| document.pointer(in_document));
        own.or_else(|| self.field(in_legacy))
            .unwrap_or(&Value::Null)
    }

    /// Nothing if the config turns the component off.
    pub fn component(
        &self,
        kind: &str,
        in_legacy: &str,
        repository: &str,
        talos: Minor,
    ) -> Option<Component> {
        let settings = self.setting(kind, "", in_legacy);
        if settings["disabled"] == true || settings["enabled"] == false {
            return None;
        }
        let default = || format!("{repository}:v1.{}.0", talos.minor + 23);
        let image = settings["image"]
            .as_str()
            .filter(|image| !image.is_empty())
            .map_or_else(default, str::to_owned);
        let fingerprint = fingerprint(sorted(settings).to_string().as_bytes());
        Some(Component {
            version: version_of(&image),
            image: image.into(),
            fingerprint,
        })
    }

    pub fn interface_vips(&self) -> impl Iterator<Item = &Value> {
        let interfaces = items(
            self.field("/machine/network/interfaces")
                .unwrap_or(&Value::Null),
        );
        let links = interfaces
            .flat_map(|interface| std::iter::once(interface).chain(items(&interface["vlans"])));
        links
            .map(|link| &link["vip"]["ip"])
            .filter(|ip| !ip.is_null())
    }

    fn legacy_authority(&self, pointer: &str) -> Result<Option<Authority>, String> {
        let decode = |part: &str| {
            let Some(text) = self.field(&format!("{pointer}/{part}")) else {
                return Ok(None);
            };
            let bytes = text
                .as_str()
                .and_then(|text| BASE64_STANDARD.decode(text).ok());
            bytes
                .and_then(|bytes| String::from_utf8(bytes).ok())
                .map(Some)
                .ok_or("illegal base64 data in a CA")
        };
        let key = decode("key")?;
        Ok(decode("crt")?.map(|certificate| Authority::new(certificate, key)))
    }

    fn kubernetes_authority(&self) -> Result<Authority, String> {
        let Some(document) = self.of_kind("KubeAPIServerCAConfig").next() else {
            return self
                .legacy_authority("/cluster/ca")?
                .ok_or_else(|| "a Kubernetes CA is required".to_owned());
        };
        let certificate = document["issuingCA"]["cert"]
            .as_str()
            .or(document["acceptedCAs"][0].as_str());
        let certificate = certificate.ok_or("KubeAPIServerCAConfig: a CA is required")?;
        Ok(Authority::new(
            certificate.to_owned(),
            document["issuingCA"]["key"].as_str().map(str::to_owned),
        ))
    }

    fn read_at_boot(&self) -> String {
        let fields = READ_AT_BOOT
            .into_iter()
            .filter_map(|pointer| Some(json!({pointer: sorted(self.field(pointer)?)})));
        let parts: Vec<Node> = fields
            .chain(self.of_kind("EnvironmentConfig").map(sorted))
            .map(Node::from)
            .collect();
        yaml::to_text(&parts).to_string()
    }

    fn demands_reboot(&self) -> Value {
        let without = |map: &Value, keys: &str| -> Value {
            let kept =
                |(key, _): &(&String, &Value)| !keys.split_whitespace().any(|live| live == *key);
            map.as_object()
                .into_iter()
                .flatten()
                .filter(kept)
                .map(|(key, value)| (key, value.clone()))
                .collect()
        };
        let mut machine = without(&self.legacy["machine"], LIVE_MACHINE_KEYS);
        machine["features"] = without(&machine["features"], LIVE_FEATURES);
        sorted(&machine)
    }
}

impl Config {
    /// In bytes.
    pub fn etcd_quota(&self) -> u64 {
        let quota = &self.documents.legacy["cluster"]["etcd"]["extraArgs"]["quota-backend-bytes"];
        quota
            .as_u64()
            .or_else(|| quota.as_str()?.parse().ok())
            .unwrap_or(2 << 30)
    }

    /// The Node's name, made fit for Kubernetes. `given` is the host name from cloud-init.
    pub fn node_name(&self, given: &str) -> String {
        let mut name = self.hostname.as_deref().unwrap_or(given);
        if !self.registers_with_domain {
            name = without_domain(name);
        }
        let mut name = name.to_ascii_lowercase().replace('_', "-");
        name.retain(|letter| letter.is_ascii_alphanumeric() || "-.".contains(letter));
        name.trim_matches(['-', '.']).to_owned()
    }

    fn read(bytes: &[u8], talos: Minor) -> Result<Self, String> {
        let text = std::str::from_utf8(bytes).map_err(|_| "decode error: yaml: invalid UTF-8")?;
        let documents = Documents::read(text)?;
        validate::known_keys(&documents, talos)?;
        let machine_type = documents.legacy["machine"]["type"]
            .as_str()
            .unwrap_or_default();
        let role = match machine_type {
            "controlplane" | "init" => Role::ControlPlane,
            "worker" | "join" | "" => Role::Worker,
            other => return Err(format!("unknown machine type {other:?}")),
        };
        let text_of = |kind, own, legacy| {
            documents
                .setting(kind, own, legacy)
                .as_str()
                .unwrap_or_default()
                .to_owned()
        };
        let texts_of = |own, legacy| -> BTreeMap<_, _> {
            let map = documents
                .setting("KubeNodeConfig", own, legacy)
                .as_object()
                .into_iter()
                .flatten();
            map.map(|(key, value)| {
                (
                    key.clone(),
                    value
                        .as_str()
                        .map_or_else(|| value.to_string(), str::to_owned),
                )
            })
            .collect()
        };
        let static_pod = |kind, legacy, index: usize| {
            let repository = format!("registry.k8s.io/{}", COMPONENTS[index]);
            if role == Role::ControlPlane {
                documents.component(kind, legacy, &repository, talos)
            } else {
                None
            }
        };
        let os_ca = documents
            .legacy_authority("/machine/ca")?
            .ok_or("issuing CA is required (.machine.ca)")?;
        let kubernetes_ca = documents.kubernetes_authority()?;
        let cluster_name = text_of("KubeClusterConfig", "/clusterName", "/cluster/clusterName");
        let cluster_id = text_of("DiscoveryIdentityConfig", "/clusterID", "/cluster/id");
        let identity = [
            os_ca.pem.trim(),
            kubernetes_ca.pem.trim(),
            &cluster_id,
            &cluster_name,
        ]
        .join("\n");
        let hostname = text_of("HostnameConfig", "/hostname", "/machine/network/hostname");
        let vips = documents
            .of_kind("Layer2VIPConfig")
            .map(|vip| &vip["name"])
            .chain(documents.interface_vips());
        let vip = vips.into_iter().find_map(|vip| vip.as_str()?.parse().ok());
        let has_control_plane_taint = match documents.of_kind("KubeNodeConfig").next() {
            Some(node) => node["taints"]
                .get("node-role.kubernetes.io/control-plane")
                .is_some(),
            None => {
                role == Role::ControlPlane
                    && documents.legacy["cluster"]["allowSchedulingOnControlPlanes"] != true
            }
        };
        let config = Self {
            text: text.into(),
            fingerprint: fingerprint(bytes),
            role,
            bootstraps_itself: machine_type == "init",
            cluster: ClusterId(fingerprint(os_ca.pem.trim().as_bytes())),
            identity: fingerprint(identity.as_bytes()),
            cluster_name,
            endpoint: text_of(
                "KubeClusterConfig",
                "/endpoint",
                "/cluster/controlPlane/endpoint",
            ),
            os_ca: Arc::new(os_ca),
            kubernetes_ca: Arc::new(kubernetes_ca),
            hostname: (!hostname.is_empty()).then(|| hostname.into()),
            registers_with_domain: *documents.setting(
                "KubeNodeConfig",
                "/registerWithFQDN",
                "/machine/kubelet/registerWithFQDN",
            ) == true,
            etcd_subnets: items(&documents.legacy["cluster"]["etcd"]["advertisedSubnets"])
                .filter_map(|subnet| subnet.as_str()?.parse().ok())
                .collect(),
            etcd_version: documents.legacy["cluster"]["etcd"]["image"]
                .as_str()
                .and_then(version_of),
            vip,
            kubelet: (documents.component(
                "KubeletConfig",
                "/machine/kubelet",
                "ghcr.io/siderolabs/kubelet",
                talos,
            ))
            .ok_or("unknown keys found during decoding: the kubelet cannot be turned off")?,
            control_plane: [
                static_pod("KubeAPIServerConfig", "/cluster/apiServer", 0),
                static_pod(
                    "KubeControllerManagerConfig",
                    "/cluster/controllerManager",
                    1,
                ),
                static_pod("KubeSchedulerConfig", "/cluster/scheduler", 2),
            ],
            labels: texts_of("/labels", "/machine/nodeLabels"),
            annotations: texts_of("/annotations", "/machine/nodeAnnotations"),
            has_control_plane_taint,
            read_at_boot: documents.read_at_boot(),
            demands_reboot: documents.demands_reboot(),
            quoted: OnceLock::new(),
            manifests: OnceLock::new(),
            documents,
        };
        validate::rules(&config, talos)?;
        Ok(config)
    }
}

pub fn without_domain(hostname: &str) -> &str {
    hostname.split_once('.').map_or(hostname, |(host, _)| host)
}

pub fn items(list: &Value) -> std::slice::Iter<'_, Value> {
    list.as_array().map_or(&[][..], Vec::as_slice).iter()
}

/// A value as it is after a trip through Go's types: keys in one order, and no nulls or empty
/// lists.
pub fn sorted(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(sorted).collect(),
        Value::Object(map) => {
            let set = map.iter().filter(|(_, value)| {
                !value.is_null() && !value.as_array().is_some_and(Vec::is_empty)
            });
            set.collect::<BTreeMap<_, _>>()
                .into_iter()
                .map(|(key, value)| (key, sorted(value)))
                .collect()
        }
        scalar => scalar.clone(),
    }
}
