//! A cluster that exists, running or in another tool's files, and its files for kedge.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use serde_json::{Map, Value, json};

use super::Scaffold;
use kedge_base::problem::{Problem, Problems};
use kedge_base::yaml;
use kedge_machineconfig::{Bundle, Config, Inputs, PatchScope, Patches, TargetConfig};
use kedge_model::{Role, Tree, Version};
use kedge_spec::Label;

const USUAL_DISK: &str = "/dev/sda";

pub type Keys = Map<String, Value>;

pub struct DiscoveredCluster {
    pub name: String,
    pub bundle: Bundle,
    pub talos: Version,
    pub kubernetes: Version,
    /// Control planes first.
    pub nodes: Vec<NodeDraft>,
    /// Of the cluster's file, as far as they are about Proxmox or components.
    pub keys: Keys,
    /// Values that must not stand in a file as plain text.
    pub secrets: Vec<String>,
}

pub struct NodeDraft {
    pub name: String,
    pub role: Role,
    pub address: Ipv4Addr,
    pub config: Config,
    /// The newest that can have made its config.
    pub talos: Version,
    /// An id, or the schematic itself.
    pub schematic: Option<Value>,
    pub is_metal: bool,
    pub is_nocloud: bool,
    /// Why kedge would upgrade it to the wrong image.
    pub unsupported_image: Option<String>,
    /// Of its entry under `nodes`, as far as they are about its machine.
    pub keys: Keys,
}

/// A name from elsewhere as one of kedge's.
pub fn label(name: &str) -> Result<String, Problem> {
    let short = name
        .split('.')
        .next()
        .unwrap_or(name)
        .to_lowercase()
        .replace(['_', ' '], "-");
    Label::try_from(short)
        .map(|label| label.0)
        .map_err(|rule| Problem::new(format!("`{name}`: {rule}")))
}

pub fn bundle_path(cluster: &str) -> String {
    format!("secrets/{cluster}.sops.yaml")
}

/// The value that most have, and among equals the first.
pub fn commonest<T: PartialEq + Clone>(values: &[T]) -> Option<T> {
    values
        .iter()
        .rev()
        .max_by_key(|value| values.iter().filter(|other| other == value).count())
        .cloned()
}

/// Leaves out the keys that hold nothing.
pub fn keys(object: Value) -> Keys {
    let is_empty = |value: &Value| [json!(null), json!({}), json!([])].contains(value);
    let Value::Object(keys) = object else {
        return Keys::new();
    };
    keys.into_iter()
        .filter(|(_, value)| !is_empty(value))
        .collect()
}

impl DiscoveredCluster {
    pub fn has_cloud_init(&self, node: &NodeDraft) -> bool {
        let turns_it_off = |keys: &Keys| {
            keys.get("vm")
                .is_some_and(|vm| vm.get("cloudInit").is_some())
        };
        node.is_nocloud && !turns_it_off(&node.keys) && !turns_it_off(&self.keys)
    }

    fn control_planes(&self) -> impl Iterator<Item = &NodeDraft> + Clone {
        self.nodes
            .iter()
            .filter(|node| node.role == Role::ControlPlane)
    }

    /// The Kubernetes API's URL, and the VIP that every control plane has: the URL's own if there
    /// are several.
    pub fn endpoint_and_vip(&self) -> (String, Option<Ipv4Addr>) {
        let Some(first) = self.control_planes().next() else {
            return Default::default();
        };
        let endpoint = first.config.identity()["endpoint"].clone();
        let vips = first.config.vips().into_iter();
        let vips = vips.filter(|vip| {
            self.control_planes()
                .all(|node| node.config.vips().contains(vip))
        });
        let vip = vips.min_by_key(|vip| !endpoint.contains(&format!("//{vip}:")));
        (endpoint, vip)
    }

    /// Adds the cluster's file and its patches, but not its bundle. If the scaffold takes secret
    /// values, the configs must be live ones.
    pub fn draft(&self, tree: &Tree, scaffold: &mut Scaffold) -> Result<(), Problems> {
        let first = self
            .control_planes()
            .next()
            .ok_or_else(|| Problem::new("the cluster has no control plane"))?;
        let (endpoint, vip) = self.endpoint_and_vip();
        let disks: Vec<_> = self
            .nodes
            .iter()
            .filter_map(|node| node.config.install_disk())
            .collect();
        let install_disk = commonest(&disks).unwrap_or_else(|| USUAL_DISK.into());
        let has_workloads = self
            .control_planes()
            .all(|node| node.config.admits_workloads());
        let target_config = |node: &NodeDraft| TargetConfig {
            config: node.config.clone(),
            inputs: Inputs {
                cluster_name: self.name.clone(),
                endpoint: endpoint.clone(),
                vip: vip.map(Into::into),
                contract: node.talos.minor(),
                talos: self.talos.clone(),
                kubernetes: self.kubernetes.clone(),
                installer_image: node
                    .config
                    .installer_image()
                    .unwrap_or_else(|| "installer:latest".into()),
                install_disk: install_disk.clone(),
                role: node.role,
                node_name: node.name.clone(),
                node_address: Some(node.address.into()),
                is_metal: node.is_metal,
                is_nocloud: node.is_nocloud,
                has_boot_address: self.has_cloud_init(node),
                workloads_on_control_planes: has_workloads,
            },
        };
        let mut derived = kedge_machineconfig::derive(
            &Vec::from_iter(self.nodes.iter().map(target_config)),
            &self.bundle,
        )?;

        if let Some(values) = &mut scaffold.secret_values {
            let store = &mut |key: &str, value: &str| values.add(key, value);
            kedge_machineconfig::make_readable(&mut derived.patches, store);
        }

        let mut patches = json!({});
        let mut own_patches = vec![Vec::new(); self.nodes.len()];
        let mut groups = 0;
        for (scope, documents) in &derived.patches {
            let (name, indices) = match scope {
                PatchScope::All => ("all".into(), &[][..]),
                PatchScope::Role(role) => (role.to_string(), &[][..]),
                PatchScope::Several(indices) => {
                    groups += 1;
                    (format!("shared-{groups}"), &indices[..])
                }
                PatchScope::One(index) => (
                    format!("node-{}", self.nodes[*index].name),
                    std::slice::from_ref(index),
                ),
            };
            let paths = self.add_patches(&name, documents, scaffold);
            for index in indices.iter() {
                own_patches[*index].extend(paths.clone());
            }
            if indices.is_empty() {
                patches[name] = paths.into();
            }
        }
        let schematics: Vec<_> = self
            .nodes
            .iter()
            .map(|node| node.schematic.clone())
            .collect();
        let schematic = if !schematics.contains(&None) {
            commonest(&schematics).flatten()
        } else {
            None
        };
        let mut entries = Keys::new();
        for ((node, derived), own_patches) in self.nodes.iter().zip(&derived.nodes).zip(own_patches)
        {
            let mut entry = keys(json!({"role": node.role, "ip": node.address}));
            entry.extend(node.keys.clone());
            entry.extend(keys(json!({
                "schematic": if node.schematic == schematic { None } else { node.schematic.as_ref() },
                "patches": own_patches,
                "config": derived.ready_made.as_ref().map(|config| self.add_config(node, config, scaffold)),
            })));
            entries.insert(node.name.clone(), entry.into());
            if !derived.additions.is_empty() {
                let added = derived.additions.join(", ");
                scaffold.notes.push(Problem::new(format!(
                    "once it enforces, kedge sets {added} on {}",
                    node.name
                )));
            }
        }

        let usual_endpoint = format!("https://{}:6443", vip.unwrap_or(first.address));
        let is_usual =
            endpoint == usual_endpoint && (vip.is_some() || self.control_planes().count() == 1);
        let given = |key: &str| self.keys.get(key).cloned().unwrap_or_default();
        let mut network = keys(given("network"));
        network.extend(keys(
            json!({"vip": vip, "endpoint": (!is_usual).then_some(&endpoint)}),
        ));
        let file = keys(json!({
            "proxmox": given("proxmox"),
            "talos": keys(json!({
                "version": self.talos,
                "contract": derived.contract,
                "schematic": schematic,
                "installDisk": (install_disk != USUAL_DISK).then_some(&install_disk),
                "patches": keys(patches),
            })),
            "kubernetes": keys(json!({
                "version": self.kubernetes,
                "workloadsOnControlPlanes": (has_workloads != (self.nodes.len() == 1)).then_some(has_workloads),
            })),
            "network": network,
            "vm": given("vm"),
            "ha": given("ha"),
            "components": given("components"),
            "policy": self.policy(scaffold),
            "nodes": entries,
        }));
        self.add_file(Value::Object(file).into(), tree, scaffold);
        Ok(())
    }

    fn policy(&self, scaffold: &mut Scaffold) -> Keys {
        let mut unsupported = BTreeMap::<_, Vec<_>>::new();
        for node in &self.nodes {
            if let Some(why) = &node.unsupported_image {
                unsupported.entry(why).or_default().push(node.name.as_str());
            }
        }
        for (why, names) in &unsupported {
            let note = Problem::new(format!(
                "{}: {why}, so upgrades are left to you",
                names.join(", ")
            ));
            scaffold.notes.push(
                note.hint("remove `upgrades: external` once the file describes each node's image"),
            );
        }
        keys(
            json!({"mode": "observe", "upgrades": (!unsupported.is_empty()).then_some("external")}),
        )
    }

    fn add_file(&self, file: yaml::Node, tree: &Tree, scaffold: &mut Scaffold) {
        let path = format!("clusters/{}.yaml", self.name);
        let text = yaml::to_short_text(&file);
        if self
            .secrets
            .iter()
            .any(|secret| kedge_machineconfig::reveals(&text, secret))
        {
            scaffold.notes.push(
                Problem::new("is encrypted, since it holds a value that was secret").in_file(&path),
            );
            return scaffold.add_secret(path, vec![file]);
        }
        scaffold.add_linked(&path, "cluster", &text, tree);
    }

    /// Gives their paths.
    fn add_patches(&self, scope: &str, patches: &Patches, scaffold: &mut Scaffold) -> Vec<String> {
        let plain = [
            (".removals", &patches.removals),
            ("", &patches.plain),
            (".with-secrets", &patches.with_variables),
        ]
        .into_iter();
        let mut paths = Vec::new();
        for (suffix, documents) in plain.filter(|(_, documents)| !documents.is_empty()) {
            let path = format!("talos/{}/{scope}{suffix}.yaml", self.name);
            scaffold.add(&path, yaml::to_text(documents).as_str());
            paths.push(path);
        }
        if !patches.secret.is_empty() {
            let path = format!("secrets/{}.{scope}.sops.yaml", self.name);
            scaffold.add_secret(&path, patches.secret.clone());
            paths.push(path);
        }
        paths
    }

    fn add_config(&self, node: &NodeDraft, config: &Config, scaffold: &mut Scaffold) -> String {
        let path = format!("secrets/{}.config-{}.sops.yaml", self.name, node.name);
        scaffold.add_secret(&path, config.documents().to_vec());
        scaffold.notes.push(
            Problem::new(format!(
                "holds the whole config of {}: no patch gives it",
                node.name
            ))
            .in_file(&path),
        );
        path
    }
}
