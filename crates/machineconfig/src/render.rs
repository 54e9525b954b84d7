//! From a node's inputs to its finished config.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use secrecy::{ExposeSecret, SecretString};
use serde_json::json;

use super::config::{INSTALL_KIND, set_installer_image};
use super::document::{self, LEGACY};
use super::generate;
use super::patch::{Draft, Variables};
use super::releases::Feature;
use super::schema::{self, Dialect};
use super::{Bundle, Config, Patch, overrides, validate};
use kedge_base::problem::{Problem, Problems};
use kedge_base::yaml::Node;
use kedge_base::{Minor, Role, Version};

/// The nocloud image names its links from `eth0`, and cloud-init configures the first.
const LINK: &str = "eth0";
pub(super) const CONTROL_PLANE_TAINT: &str = "node-role.kubernetes.io/control-plane";
pub(super) const ALLOW_SCHEDULING: [&str; 2] = [
    "cluster.allowSchedulingOnControlPlanes",
    "cluster.allowSchedulingOnMasters",
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Inputs {
    pub cluster_name: String,
    /// `https://ADDRESS:6443`
    pub endpoint: String,
    pub vip: Option<IpAddr>,
    pub contract: Minor,
    pub talos: Version,
    pub kubernetes: Version,
    pub installer_image: String,
    pub install_disk: String,
    pub role: Role,
    pub node_name: String,
    /// None if DHCP gives it.
    pub node_address: Option<IpAddr>,
    /// It has no VM, and so nothing but its config names it.
    pub is_metal: bool,
    /// Any other image names its links by where they are plugged in.
    pub is_nocloud: bool,
    /// Cloud-init or a kernel argument sets up its first link, whatever its config says.
    pub has_boot_address: bool,
    pub workloads_on_control_planes: bool,
}

impl Inputs {
    pub(super) fn dialect(&self) -> Dialect {
        Dialect::for_contract(self.talos.minor(), self.contract)
    }

    /// Without the node's name and address, if they cannot show in its config. Nodes that are left
    /// with the same inputs and patches can then share one.
    pub fn anonymous(&self, patches: &[&Patch]) -> Option<Self> {
        let vip_depends_on_address = self.role == Role::ControlPlane && !self.has_boot_address;
        if self.is_metal || vip_depends_on_address || patches.iter().any(|it| it.names_its_node()) {
            return None;
        }
        Some(Self {
            node_name: String::new(),
            node_address: None,
            ..self.clone()
        })
    }
}

#[derive(Debug, Clone)]
pub struct Rendered {
    pub config: Config,
    pub warnings: Vec<Problem>,
    /// The installer as the patches left it, before kedge set its own.
    pub patched_installer: Option<String>,
}

/// Generates a config, or takes `base`; applies the patches in order; adds the VIP and the
/// installer; and checks it.
///
/// A problem that no patch caused names no file.
pub fn render(
    inputs: &Inputs,
    bundle: &Bundle,
    base: Option<&Config>,
    patches: &[&Patch],
    secrets: &BTreeMap<String, SecretString>,
) -> Result<Rendered, Problems> {
    let (mut rendered, overridden) = render_overriding(inputs, bundle, base, patches, secrets)?;
    if !overridden.is_empty() {
        return Err(Problems(overridden));
    }
    let former_base = base.and_then(Config::former);
    if former_base.is_some() || patches.iter().any(|patch| patch.former().is_some()) {
        let patches = Vec::from_iter(patches.iter().map(|it| it.former().unwrap_or(it)));
        let former = render_overriding(inputs, bundle, former_base.or(base), &patches, secrets);
        let former = former.ok().map(|(former, _)| former.config);
        rendered.config = rendered.config.with_former(former);
    }
    Ok(rendered)
}

/// Where a patch's setting conflicts with kedge's own, this takes kedge's and lists the other,
/// rather than refusing.
pub fn render_overriding(
    inputs: &Inputs,
    bundle: &Bundle,
    base: Option<&Config>,
    patches: &[&Patch],
    secrets: &BTreeMap<String, SecretString>,
) -> Result<(Rendered, Vec<Problem>), Problems> {
    validate::versions(inputs)?;
    let dialect = inputs.dialect();
    let mut draft = match base {
        Some(base) => {
            Draft::from_origin(base.documents(), dialect, base.origin()).map_err(Problems)?
        }
        None => Draft {
            documents: generate::decoded(inputs, bundle)?,
            dialect,
            warnings: Vec::new(),
        },
    };
    let mut redactions = base
        .map(|base| base.redactions().clone())
        .unwrap_or_default();
    for secret in secrets.values() {
        redactions.note_value(secret.expose_secret());
    }

    let mut applied = Vec::new();
    let mut problems = Vec::new();
    for patch in patches {
        let selector = document::lookup(&draft.documents, SELECTOR).cloned();
        let outcome = patch.resolve(&Variables { inputs, secrets }, &mut redactions);
        match outcome.and_then(|patch| draft.apply(&patch).map(|()| patch)) {
            Ok(patch) => applied.push(patch),
            Err(found) => problems.extend(found.0),
        }
        keep_selector(&mut draft.documents, selector, patch);
    }
    if !problems.is_empty() {
        return Err(Problems(problems));
    }
    let patched = draft.documents.clone();
    add_own_settings(&mut draft, inputs, base.is_some())?;
    let overridden = overrides::find(&patched, &draft.documents, inputs, &applied);

    let documents = draft.encoded();
    validate::config(&documents, inputs, &applied)?;
    let refused = validate::refused_by_kubernetes(&documents, inputs, &applied);
    draft.warnings.extend(refused);
    Ok((
        Rendered {
            config: Config::new(documents, Arc::new(redactions)),
            warnings: draft.warnings,
            patched_installer: Config::from_documents(patched).installer_image(),
        },
        overridden,
    ))
}

fn add_own_settings(
    draft: &mut Draft,
    inputs: &Inputs,
    is_ready_made: bool,
) -> Result<(), Problems> {
    if let Some(vip) = inputs.vip
        && inputs.role == Role::ControlPlane
        && vips(&draft.documents).all(|own| own != vip)
    {
        if !inputs.is_nocloud {
            let problem = Problem::new(format!(
                "kedge cannot tell which link of bare metal or the metal image is to carry the VIP {vip}"
            ));
            return Err(problem
                .hint("declare `${kedge:cluster.vip}` on that link in a patch")
                .into());
        }
        let needs_dhcp = relies_on_default_dhcp(&draft.documents, inputs);
        add(draft, vip_patch(vip, inputs.contract, needs_dhcp))?;
    }
    if inputs.is_metal
        && !has_any(
            &draft.documents,
            ["HostnameConfig.hostname", "machine.network.hostname"],
        )
    {
        let patch = hostname_patch(
            &inputs.node_name,
            document::find(&draft.documents, "HostnameConfig").is_some(),
        );
        add(draft, patch)?;
    }
    if inputs.workloads_on_control_planes && inputs.role == Role::ControlPlane && !is_ready_made {
        admit_workloads(draft)?;
    }
    if document::lookup(&draft.documents, "machine.install")
        .or(document::find(&draft.documents, INSTALL_KIND))
        .is_none()
    {
        add(draft, install_patch(inputs))?;
    }
    set_installer_image(&mut draft.documents, &inputs.installer_image);
    Ok(())
}

pub(super) const SELECTOR: &str = "UnattendedInstallConfig.provisioning.diskSelector.match";

/// talosctl drops the selector when a patch to this document leaves it out, and Talos then refuses
/// the config.
fn keep_selector(documents: &mut [Node], selector: Option<Node>, patch: &Patch) {
    let (kind, path) = document::split(SELECTOR);
    if (1..=path.len()).any(|depth| patch.deletion_of(kind, &path[..depth]).is_some()) {
        return;
    }
    if let Some((install, selector)) = document::find_mut(documents, kind).zip(selector)
        && install.at(&path).is_none()
    {
        document::set(install, &path, selector);
    }
}

fn has_any<const N: usize>(documents: &[Node], places: [&str; N]) -> bool {
    let is_set = |node: &Node| !node.is_null() && node.as_text() != Some("");
    places
        .iter()
        .any(|place| document::lookup(documents, place).is_some_and(is_set))
}

fn hostname_patch(name: &str, has_document: bool) -> serde_json::Value {
    if has_document {
        json!({"apiVersion": "v1alpha1", "kind": "HostnameConfig", "auto": "off", "hostname": name})
    } else {
        json!({"machine": {"network": {"hostname": name}}})
    }
}

fn admit_workloads(draft: &mut Draft) -> Result<(), Problems> {
    if let Some(node) = document::find_mut(&mut draft.documents, "KubeNodeConfig") {
        let taints = node
            .as_map_mut()
            .and_then(|node| node.get_mut("taints")?.as_map_mut());
        if let Some(taints) = taints {
            taints.shift_remove(CONTROL_PLANE_TAINT);
        }
    } else if !has_any(&draft.documents, ALLOW_SCHEDULING) {
        add(
            draft,
            json!({"cluster": {"allowSchedulingOnControlPlanes": true}}),
        )?;
    }
    Ok(())
}

fn add(draft: &mut Draft, document: serde_json::Value) -> Result<(), Problems> {
    draft.apply(&Patch::verbatim("(added by kedge)", vec![document.into()])?)
}

/// The VIPs of the v1alpha1 document, on interfaces and their VLANs.
pub(super) fn legacy_vips(documents: &[Node]) -> impl Iterator<Item = &Node> {
    let legacy = document::find(documents, LEGACY).into_iter();
    let interfaces =
        legacy.flat_map(|legacy| document::items_at(legacy, &["machine", "network", "interfaces"]));
    interfaces
        .flat_map(|link| document::items_at(link, &["vlans"]).iter().chain([link]))
        .filter_map(|link| link.get("vip"))
}

pub(super) fn vips(documents: &[Node]) -> impl Iterator<Item = IpAddr> {
    let named = documents
        .iter()
        .filter(|node| document::kind_of(node).ends_with("VIPConfig"))
        .map(|node| node.get("name"));
    legacy_vips(documents)
        .map(|vip| vip.get("ip"))
        .chain(named)
        .filter_map(|address| address?.as_text()?.parse().ok())
}

/// Whether the node's address can only come from the DHCP that Talos runs on a link that nothing
/// configures.
fn relies_on_default_dhcp(documents: &[Node], inputs: &Inputs) -> bool {
    if inputs.has_boot_address {
        return false;
    }
    // Any of these turns the default off, with or without a VIP.
    let configures_links = |document: &Node| {
        let kind = document::kind_of(document);
        kind.starts_with("DHCP")
            || schema::kind(kind).is_some_and(|it| it.name_group == Some("link"))
    };
    if documents.iter().any(configures_links) {
        return false;
    }
    let links = document::lookup(documents, "machine.network.interfaces").and_then(Node::as_list);
    !links.unwrap_or_default().iter().any(|link| {
        let name = document::text_at(link, &["interface"]);
        let mut addresses = document::items_at(link, &["addresses"])
            .iter()
            .chain(link.get("cidr"));
        let is_the_nodes = |address: &Node| {
            let address = address
                .as_text()
                .and_then(|text| text.split('/').next()?.parse().ok());
            address.is_some() && address == inputs.node_address
        };
        let decides_dhcp = name.is_none_or(|name| name == LINK) && link.get("dhcp").is_some();
        decides_dhcp || addresses.any(is_the_nodes)
    })
}

/// The link keeps the address that it has. An entry under `interfaces` ends Talos's default DHCP on
/// that link, so there it must be asked for.
fn vip_patch(vip: IpAddr, contract: Minor, needs_dhcp: bool) -> serde_json::Value {
    if Feature::NetworkDocuments.is_in(contract) {
        return json!({"apiVersion": "v1alpha1", "kind": "Layer2VIPConfig", "name": vip, "link": LINK});
    }
    let mut link = json!({"interface": LINK, "vip": {"ip": vip}});
    if needs_dhcp {
        link["dhcp"] = json!(true);
    }
    json!({"machine": {"network": {"interfaces": [link]}}})
}

fn install_patch(inputs: &Inputs) -> serde_json::Value {
    if !Feature::MultiDocumentConfig.is_in(inputs.contract) {
        json!({"machine": {"install": {"disk": inputs.install_disk, "wipe": false}}})
    } else {
        let provisioning = json!({"diskSelector": {"match": generate::disk_selector(&inputs.install_disk)}, "wipe": false});
        json!({"apiVersion": "v1alpha1", "kind": INSTALL_KIND, "provisioning": provisioning})
    }
}
