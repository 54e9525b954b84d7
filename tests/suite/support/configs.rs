//! Short ways to render machine configs.

use std::collections::BTreeMap;

use kedge_base::problem::Problems;
use kedge_base::yaml::{self, Node};
use kedge_machineconfig::{Bundle, Config, Inputs, Patch, Rendered};
use kedge_model::{Minor, Role, Version};
use secrecy::ExposeSecret;

pub const CONTRACTS: std::ops::RangeInclusive<u64> = 9..=14;
pub const ROLES: [Role; 2] = [Role::ControlPlane, Role::Worker];

/// A node that runs the Talos release of its contract.
pub fn inputs(contract: u64, role: Role) -> Inputs {
    Inputs {
        cluster_name: "demo".into(),
        endpoint: "https://198.51.100.10:6443".into(),
        vip: Some([198, 51, 100, 10].into()),
        contract: Minor::v1(contract),
        talos: Version::new(1, contract, 4),
        kubernetes: Version::new(1, 32, 5),
        installer_image: "factory.example/nocloud-installer/0123:v1.0.0".into(),
        install_disk: "/dev/sda".into(),
        role,
        node_name: "demo-1".into(),
        node_address: Some([198, 51, 100, 11].into()),
        is_metal: false,
        is_nocloud: true,
        has_boot_address: true,
        workloads_on_control_planes: false,
    }
}

#[track_caller]
pub fn parsed(text: &str) -> Vec<Node> {
    yaml::documents_with(text, yaml::Flavor::Talos).unwrap()
}

/// Parsed documents in a form that a failed assertion can show.
#[track_caller]
pub fn shown(text: &str) -> serde_json::Value {
    parsed(text).iter().map(Node::expose_json).collect()
}

pub fn text(config: &Config) -> String {
    config.text().expose_secret().to_owned()
}

/// The patches are named `1.yaml`, `2.yaml` and so on.
pub fn render_with(
    inputs: &Inputs,
    bundle: &Bundle,
    patches: &[&str],
) -> Result<Rendered, Problems> {
    let patches = (1..)
        .zip(patches)
        .map(|(number, text)| Patch::new(&format!("{number}.yaml"), parsed(text)));
    let patches = patches.collect::<Result<Vec<_>, _>>()?;
    kedge_machineconfig::render(
        inputs,
        bundle,
        None,
        &patches.iter().collect::<Vec<_>>(),
        &BTreeMap::new(),
    )
}

pub fn render(inputs: &Inputs, patches: &[&str]) -> Result<Rendered, Problems> {
    render_with(inputs, &Bundle::placeholder(), patches)
}

#[track_caller]
pub fn config(contract: u64, role: Role, patches: &[&str]) -> Config {
    render(&inputs(contract, role), patches).unwrap().config
}

/// The document of a kind, or with `""` the v1alpha1 one.
pub fn document(config: &Config, kind: &str) -> serde_json::Value {
    let is_wanted = |document: &&Node| {
        document
            .get("kind")
            .and_then(Node::as_text)
            .unwrap_or_default()
            == kind
    };
    parsed(&text(config))
        .iter()
        .find(is_wanted)
        .map(Node::expose_json)
        .unwrap_or_default()
}
