//! One node's machine config.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, OnceLock};

use base64::prelude::{BASE64_STANDARD, Engine};
use secrecy::SecretString;
use sha2::{Digest, Sha256};

use super::document::{self, Id, LEGACY};
use super::provenance::{Origin, Place, Redactions};
use super::redact::Redactor;
use super::schema::{Decoder, Dialect};
use super::{Bundle, KubeComponent, digest, former};
use kedge_base::Version;
use kedge_base::problem::Problem;
use kedge_base::yaml::{self, Flavor, Node};

pub(super) const INSTALL_KIND: &str = "UnattendedInstallConfig";
pub(super) const INSTALLER_PLACES: [&str; 2] = [
    "UnattendedInstallConfig.installer.image",
    "machine.install.image",
];

/// Cheap to clone. Two are equal if they mean the same.
#[derive(Clone)]
pub struct Config(Arc<Inner>);

#[derive(Default)]
struct Inner {
    documents: Vec<Node>,
    redactions: Arc<Redactions>,
    /// It was read from a node, so nothing tells which of its values came from secrets.
    is_live: bool,
    /// See `former.rs`.
    former: Option<Config>,
    // Every pass asks for these.
    normalized: OnceLock<Vec<Node>>,
    digest: OnceLock<String>,
    size: OnceLock<usize>,
    identity: OnceLock<BTreeMap<&'static str, String>>,
    versions: OnceLock<BTreeMap<KubeComponent, Version>>,
}

impl Config {
    /// A node's own config, which may hold kinds and keys that kedge does not know.
    pub fn parse(bytes: &[u8]) -> Result<Self, Problem> {
        let unquoted = |problem: Problem| Problem {
            line: problem.line,
            ..Problem::new("is not valid YAML")
        };
        let text = yaml::text(bytes)?;
        // A node holds what kedge refuses in a file, such as bytes that are not text.
        let documents = yaml::documents_with(text, Flavor::Talos)
            .or_else(|_| yaml::documents(text))
            .map_err(unquoted)?;
        for document in &documents {
            document::check_header(document)?;
        }
        if documents.is_empty() {
            return Err(Problem::new("is empty"));
        }
        let live = |documents, former| {
            Self(Arc::new(Inner {
                documents,
                is_live: true,
                former,
                ..Inner::default()
            }))
        };
        let former = former::reading(text, &documents).map(|former| live(former, None));
        Ok(live(documents, former))
    }

    /// A whole config from Git.
    pub fn ready_made(documents: Vec<Node>, origin: Origin) -> Self {
        let mut redactions = Redactions::default();
        if origin == Origin::Encrypted {
            for document in &documents {
                redactions.note_place(Place::of_kind(document::kind_of(document)));
            }
        }
        Self::new(documents, Arc::new(redactions))
    }

    /// This config as kedge 0.1.0 read its files, if that differs.
    pub fn former(&self) -> Option<&Self> {
        self.0.former.as_ref()
    }

    pub fn with_former(self, former: Option<Self>) -> Self {
        if former.as_ref().is_none_or(|former| *former == self) {
            return self;
        }
        Self(Arc::new(Inner {
            documents: self.documents().to_vec(),
            redactions: self.0.redactions.clone(),
            is_live: self.0.is_live,
            former,
            ..Inner::default()
        }))
    }

    /// How far messages may quote it.
    pub(super) fn origin(&self) -> Origin {
        let is_secret = |document| {
            self.redactions()
                .covers(&Place::of_kind(document::kind_of(document)))
        };
        if self.documents().iter().any(is_secret) {
            Origin::Encrypted
        } else {
            Origin::Plain
        }
    }

    pub(super) fn is_live(&self) -> bool {
        self.0.is_live
    }

    pub fn from_documents(documents: Vec<Node>) -> Self {
        Self::new(documents, Arc::default())
    }

    pub(super) fn new(documents: Vec<Node>, redactions: Arc<Redactions>) -> Self {
        Self(Arc::new(Inner {
            documents,
            redactions,
            ..Inner::default()
        }))
    }

    pub fn documents(&self) -> &[Node] {
        &self.0.documents
    }

    pub(super) fn redactions(&self) -> &Redactions {
        &self.0.redactions
    }

    /// The documents as Talos would write them back, sorted.
    pub(super) fn normalized(&self) -> &[Node] {
        self.0.normalized.get_or_init(|| {
            let mut normalized = self.normalize();
            share(&mut normalized, self.documents());
            normalized
        })
    }

    fn normalize(&self) -> Vec<Node> {
        let mut decoder = Decoder::new(Dialect::NEWEST);
        let decoded: Vec<_> = self
            .documents()
            .iter()
            .map(|document| decoder.document(document))
            .collect();
        let mut documents = document::encode_all(&decoded, Dialect::NEWEST);
        documents.sort_by_cached_key(Id::of);
        documents
    }

    /// The same config, with no copy of its own of what `other` has too.
    pub fn sharing_with(&self, other: &Self) -> Self {
        let mut documents = self.documents().to_vec();
        share(&mut documents, other.documents());
        let former = self
            .former()
            .map(|it| it.sharing_with(other.former().unwrap_or(other)));
        Self(Arc::new(Inner {
            documents,
            redactions: self.0.redactions.clone(),
            is_live: self.0.is_live,
            former,
            digest: self.0.digest.clone(),
            ..Inner::default()
        }))
    }

    /// Roughly the bytes of memory that a copy of its own takes.
    pub fn size(&self) -> usize {
        *self.0.size.get_or_init(|| yaml::weight(self.documents()))
    }

    pub(super) fn edited(&self, edit: impl FnOnce(&mut [Node])) -> Self {
        let mut documents = self.documents().to_vec();
        edit(&mut documents);
        let redactions = self.0.redactions.clone();
        let is_live = self.0.is_live;
        Self(Arc::new(Inner {
            documents,
            redactions,
            is_live,
            ..Inner::default()
        }))
    }

    /// The value at the first of some places, such as `cluster.clusterName`, that has one.
    pub(super) fn first(&self, places: &[&str]) -> Option<&Node> {
        places.iter().find_map(|place| {
            document::lookup(self.documents(), place).filter(|node| node.as_text() != Some(""))
        })
    }

    pub fn text(&self) -> SecretString {
        yaml::to_text(self.documents()).as_str().into()
    }

    pub fn redacted(&self) -> String {
        let redactor = Redactor(&[self.redactions()]);
        let shown = |document| {
            if self.is_live() {
                redactor.live_document(document, None)
            } else {
                redactor.document(document)
            }
        };
        yaml::to_text(&self.documents().iter().map(shown).collect::<Vec<_>>()).to_string()
    }

    /// SHA-256 of the normalized documents, so equal for configs that have no differences.
    pub fn digest(&self) -> String {
        // The normalized documents are not kept for this, since a node that is in sync needs none.
        let digest = self.0.digest.get_or_init(|| digest::of(&self.normalize()));
        digest.clone()
    }

    pub fn installer_image(&self) -> Option<String> {
        self.first(&INSTALLER_PLACES)?.as_text().map(str::to_owned)
    }

    pub fn with_installer_image(&self, image: &str) -> Self {
        self.edited(|documents| set_installer_image(documents, image))
    }

    /// With a host name replaced wherever it appears.
    pub fn with_replaced(&self, old: &str, new: &str) -> Self {
        let mut replace = |node: &mut Node| {
            if let Some(text) = node.as_text().filter(|text| text.contains(old)) {
                *node = Node::string(text.replace(old, new));
            }
        };
        let replaced = self.edited(|documents| {
            for document in documents {
                document.each_scalar(&mut replace);
            }
        });
        replaced.with_former(self.former().map(|former| former.with_replaced(old, new)))
    }

    /// None if a selector chooses it.
    pub fn install_disk(&self) -> Option<String> {
        let selector = self
            .first(&[super::render::SELECTOR])
            .and_then(Node::as_text);
        let selected = selector
            .and_then(|text| serde_json::from_str(text.strip_prefix("disk.dev_path == ")?).ok());
        if selected.is_some() {
            return selected;
        }
        if self.first(&["machine.install.diskSelector"]).is_some() {
            return None;
        }
        self.first(&["machine.install.disk"])?
            .as_text()
            .map(String::from)
    }

    pub fn vips(&self) -> Vec<Ipv4Addr> {
        let as_v4 = |address| {
            if let IpAddr::V4(address) = address {
                Some(address)
            } else {
                None
            }
        };
        super::render::vips(self.documents())
            .filter_map(as_v4)
            .collect()
    }

    /// For a control plane.
    pub fn admits_workloads(&self) -> bool {
        match document::find(self.documents(), "KubeNodeConfig") {
            Some(node) => node
                .at(&["taints", super::render::CONTROL_PLANE_TAINT])
                .is_none(),
            None => {
                self.first(&super::render::ALLOW_SCHEDULING)
                    .and_then(Node::as_text)
                    == Some("true")
            }
        }
    }

    pub fn component_version(&self, binary: KubeComponent) -> Option<Version> {
        self.0
            .versions
            .get_or_init(|| self.read_versions())
            .get(&binary)
            .cloned()
    }

    pub fn names_etcd_image(&self) -> bool {
        self.first(&["cluster.etcd.image"]).is_some()
    }

    /// In bytes, unless it is etcd's default.
    pub fn etcd_quota(&self) -> Option<u64> {
        let quota = self.first(&["cluster.etcd.extraArgs.quota-backend-bytes"])?;
        texts(quota).last()?.parse().ok().filter(|bytes| *bytes > 0)
    }

    pub fn has_user_volumes(&self) -> bool {
        document::find(self.documents(), "UserVolumeConfig").is_some()
    }

    pub fn static_hostname(&self) -> Option<String> {
        self.first(&["HostnameConfig.hostname", "machine.network.hostname"])?
            .as_text()
            .map(str::to_owned)
    }

    /// What must never change on a live node, under the same keys for every contract. Empty where
    /// the config is silent.
    pub fn identity(&self) -> &BTreeMap<&'static str, String> {
        self.0.identity.get_or_init(|| self.read_identity())
    }

    fn read_identity(&self) -> BTreeMap<&'static str, String> {
        let text = |places: &[&str]| self.first(places).map(texts).unwrap_or_default().join(", ");
        let authority = |places: &[&str]| {
            self.first(places)
                .and_then(|node| texts(node).first().map(|text| pem_digest(text)))
                .unwrap_or_default()
        };
        let role = text(&["machine.type"])
            .replace("init", "controlplane")
            .replace("join", "worker");
        let kubernetes = [
            "cluster.ca.crt",
            "KubeAPIServerCAConfig.issuingCA.cert",
            "KubeAPIServerCAConfig.acceptedCAs",
        ];
        BTreeMap::from([
            ("role", role),
            (
                "cluster name",
                text(&["cluster.clusterName", "KubeClusterConfig.clusterName"]),
            ),
            (
                "endpoint",
                text(&[
                    "cluster.controlPlane.endpoint",
                    "KubeClusterConfig.endpoint",
                ]),
            ),
            (
                "pod subnets",
                text(&["cluster.network.podSubnets", "KubeNetworkConfig.podSubnets"]),
            ),
            (
                "service subnets",
                text(&[
                    "cluster.network.serviceSubnets",
                    "KubeNetworkConfig.serviceSubnets",
                ]),
            ),
            ("Talos CA", authority(&["machine.ca.crt"])),
            ("Kubernetes CA", authority(&kubernetes)),
            ("etcd CA", authority(&["cluster.etcd.ca.crt"])),
            (
                "aggregator CA",
                authority(&[
                    "cluster.aggregatorCA.crt",
                    "KubeAggregatorCAConfig.issuingCA.cert",
                ]),
            ),
        ])
    }

    /// The name of a CA that kedge logs in by, if this config has another than the bundle.
    pub fn authority_foreign_to(&self, bundle: &Bundle) -> Option<&'static str> {
        let identity = self.identity();
        let differs = |(name, field): &(&str, &str)| {
            bundle.value(field).map(pem_digest).as_ref() != identity.get(name)
        };
        [
            ("Talos CA", "certs.os.crt"),
            ("Kubernetes CA", "certs.k8s.crt"),
        ]
        .into_iter()
        .find(differs)
        .map(|(name, _)| name)
    }
}

pub(super) fn set_installer_image(documents: &mut [Node], image: &str) {
    let (kind, path): (_, &[_]) = match document::find(documents, INSTALL_KIND) {
        Some(_) => (INSTALL_KIND, &["installer", "image"]),
        None => (LEGACY, &["machine", "install", "image"]),
    };
    if let Some(document) = document::find_mut(documents, kind) {
        document::set(document, path, Node::string(image));
    }
}

pub(super) fn remove_installer_image(documents: &mut [Node]) {
    for (kind, path) in INSTALLER_PLACES.map(document::split) {
        let Some((key, parents)) = path.split_last() else {
            continue;
        };
        let document = document::find_mut(documents, kind);
        let parent = document.and_then(|node| {
            parents
                .iter()
                .try_fold(node, |node, key| node.as_map_mut()?.get_mut(*key))
        });
        if let Some(parent) = parent.and_then(Node::as_map_mut) {
            parent.shift_remove(*key);
        }
    }
}

fn texts(node: &Node) -> Vec<&str> {
    node.as_list()
        .unwrap_or(std::slice::from_ref(node))
        .iter()
        .filter_map(Node::as_text)
        .collect()
}

/// The same for a certificate in PEM, as contract 1.14 has it, and in base64 of that.
fn pem_digest(text: &str) -> String {
    let pem = BASE64_STANDARD
        .decode(text.replace(['\r', '\n'], ""))
        .unwrap_or_else(|_| text.into());
    let der = pem::parse(&pem).map_or(pem, pem::Pem::into_contents);
    format!("sha256:{}", hex::encode(&Sha256::digest(der)[..8]))
}

fn share(documents: &mut [Node], others: &[Node]) {
    let others = BTreeMap::from_iter(others.iter().map(|other| (Id::of(other), other)));
    for document in documents {
        if let Some(other) = others.get(&Id::of(document)) {
            document.share_with(other);
        }
    }
}

impl PartialEq for Config {
    fn eq(&self, other: &Self) -> bool {
        let own = self.documents();
        let others = other.documents();
        Arc::ptr_eq(&self.0, &other.0)
            || (own.len() == others.len() && own.iter().zip(others).all(|(a, b)| a.is_verbatim(b)))
            || self.normalized() == other.normalized()
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Config({} documents)", self.documents().len())
    }
}
