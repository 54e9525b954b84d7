//! The files of a new site.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use secrecy::{ExposeSecret, SecretString};
use serde_json::json;

use super::discovered::{Keys, bundle_path, keys};
use super::{Scaffold, schema_files};
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_base::yaml;
use kedge_machineconfig::compatibility::NEWEST_KNOWN;
use kedge_machineconfig::{Bundle, Feature, ServiceAccountKey};
use kedge_model::{Role, Tree, Version};
use kedge_spec::{SECRETS_FILE, SITE_FILE};

pub const SITE: &str = "home";
pub const TALOS: &str = "v1.14.3";
pub const KUBERNETES: &str = "v1.36.5";
pub const CILIUM_REPOSITORY: &str = "https://helm.cilium.io";
const CILIUM: &str = "1.19.0";
const CA_FILE: &str = "proxmox-ca.pem";

pub struct Site {
    pub name: String,
    pub image_factory: Option<String>,
    /// None for bare metal alone.
    pub proxmox: Option<Proxmox>,
    pub cluster: Option<Cluster>,
}

pub struct Proxmox {
    pub endpoints: Vec<String>,
    pub token: SecretString,
    /// In PEM.
    pub ca: Option<String>,
    pub fingerprints: Vec<String>,
}

pub struct Cluster {
    pub name: String,
    pub talos: Version,
    pub kubernetes: Version,
    pub subnet: Ipv4Net,
    pub gateway: Ipv4Addr,
    /// The nodes take the addresses after it.
    pub vip: Ipv4Addr,
    pub bridge: String,
    pub storage: String,
    pub control_planes: u8,
    pub workers: u8,
    pub has_ha: bool,
    pub cilium_repository: String,
}

pub fn draft(site: &Site, tree: &Tree, now: Time) -> Result<Scaffold, Problem> {
    let mut scaffold = Scaffold::default();
    site.add_to(tree, &mut scaffold);
    if let Some(cluster) = &site.cluster {
        cluster.add_to(tree, &mut scaffold)?;
        cluster.add_cilium(tree, &mut scaffold);
        scaffold.add_secret(
            bundle_path(&cluster.name),
            vec![Bundle::generate(now, ServiceAccountKey::Rsa4096).to_node()],
        );
    }
    Ok(scaffold)
}

impl Site {
    /// One with nothing but a name.
    pub fn bare() -> Self {
        Self {
            name: SITE.into(),
            image_factory: None,
            proxmox: None,
            cluster: None,
        }
    }

    pub fn add_to(&self, tree: &Tree, scaffold: &mut Scaffold) {
        for (path, text) in schema_files().filter(|(path, _)| !tree.files.contains_key(path)) {
            scaffold.add(path, text);
        }
        let proxmox = self.proxmox.as_ref().map(
            |Proxmox {
                 endpoints,
                 token,
                 ca,
                 fingerprints,
             }| {
                scaffold.add_secret(
                    SECRETS_FILE,
                    vec![json!({"proxmox": {"token": token.expose_secret()}}).into()],
                );
                // The file that was named may be this very one.
                let is_in_place = |pem: &String| {
                    tree.files
                        .get(CA_FILE)
                        .is_some_and(|own| own.as_ref().is_ok_and(|own| own == pem))
                };
                for pem in ca.iter().filter(|pem| !is_in_place(pem)) {
                    scaffold.add(CA_FILE, pem);
                }
                json!({"pve": keys(json!({
                    "endpoints": endpoints,
                    "token": {"secret": "proxmox.token"},
                    "ca": ca.as_ref().map(|_| CA_FILE),
                    "fingerprints": fingerprints,
                }))})
            },
        );
        let file = keys(
            json!({"format": 1, "site": self.name, "imageFactory": self.image_factory, "proxmox": proxmox}),
        );
        scaffold.add_linked(
            SITE_FILE,
            "site",
            &yaml::to_short_text(&json!(file).into()),
            tree,
        );
    }
}

impl Cluster {
    fn add_to(&self, tree: &Tree, scaffold: &mut Scaffold) -> Result<(), Problem> {
        let contract = self.talos.minor().min(NEWEST_KNOWN);
        let mut addresses = self
            .subnet
            .hosts()
            .skip_while(|it| *it <= self.vip)
            .filter(|it| *it != self.gateway);
        let mut nodes = Keys::new();
        for (role, stem, count) in [
            (Role::ControlPlane, "cp", self.control_planes),
            (Role::Worker, "w", self.workers),
        ] {
            for number in 1..=count {
                let too_few = || {
                    Problem::new(format!(
                        "{} has too few addresses after {}",
                        self.subnet, self.vip
                    ))
                };
                let ip = addresses
                    .next()
                    .ok_or_else(|| too_few().hint("give a lower --vip"))?;
                nodes.insert(
                    format!("{}-{stem}{number}", self.name),
                    json!({"role": role, "ip": ip}),
                );
            }
        }
        let file = keys(json!({
            "talos": {
                "version": self.talos,
                "contract": contract,
                "schematic": "talos/schematic.yaml",
                "patches": {"controlplane": ["talos/no-flannel.yaml"]},
            },
            "kubernetes": keys(json!({
                "version": self.kubernetes,
                "workloadsOnControlPlanes": (self.workers == 0).then_some(true),
            })),
            "network": {"bridge": self.bridge, "subnet": self.subnet, "gateway": self.gateway, "vip": self.vip},
            "vm": {"storage": self.storage, "cpu": "x86-64-v2-AES", "cores": 2, "memory": 4096, "disk": 40, "onboot": true},
            "ha": self.has_ha,
            "components": ["cilium"],
            "nodes": nodes,
        }));
        let path = format!("clusters/{}.yaml", self.name);
        scaffold.add_linked(
            &path,
            "cluster",
            &yaml::to_short_text(&json!(file).into()),
            tree,
        );
        scaffold.add(
            "talos/schematic.yaml",
            include_str!("../../examples/site/talos/schematic.yaml"),
        );
        let no_flannel = if Feature::MultiDocumentConfig.is_in(contract) {
            include_str!("../../examples/site/talos/no-flannel.yaml")
        } else {
            "# Cilium is the CNI.\ncluster:\n  network:\n    cni: {name: none}\n"
        };
        scaffold.add("talos/no-flannel.yaml", no_flannel);
        Ok(())
    }

    fn add_cilium(&self, tree: &Tree, scaffold: &mut Scaffold) {
        let component = json!({"chart": "cilium", "repository": self.cilium_repository, "namespace": "kube-system"});
        scaffold.add_linked(
            "k8s/cilium/component.yaml",
            "component",
            &yaml::to_short_text(&component.into()),
            tree,
        );
        scaffold.add("k8s/cilium/version", format!("{CILIUM}\n"));
        scaffold.add(
            "k8s/cilium/values.yaml",
            include_str!("../../examples/site/k8s/cilium/values.yaml"),
        );
    }
}
