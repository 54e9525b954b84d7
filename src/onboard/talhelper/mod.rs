//! Converts a talhelper setup offline: each node's config is built as talhelper builds it, then
//! drafted like a live one.

mod folder;
mod image;
mod links;
mod settings;
mod shapes;
mod talenv;
mod variables;

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::path::Path;

use folder::Folder;
use image::Image;
use settings::Settings;

use super::Scaffold;
use super::discovered::{DiscoveredCluster, Keys, NodeDraft, bundle_path, label};
use kedge_base::Time;
use kedge_base::problem::{Problem, Problems};
use kedge_base::yaml::Node;
use kedge_machineconfig::compatibility::{NEWEST_KNOWN, OLDEST_KNOWN};
use kedge_machineconfig::{Bundle, Inputs, Patch, ServiceAccountKey};
use kedge_model::{Role, Tree, Version};

/// `name` is the cluster's in kedge, and `bundle` one from elsewhere than beside the talconfig.
pub fn draft(
    talconfig: &Path,
    (name, bundle): (Option<&str>, Option<Bundle>),
    (tree, keys): (&Tree, &kedge_sops::Keys),
    now: Time,
) -> Result<Scaffold, Problems> {
    let (mut folder, mut file) = Folder::open(talconfig, keys)?;
    let mut scaffold = Scaffold::default();
    let place = talconfig.display().to_string();
    let shapes::Findings { unknown, invalid } = shapes::check(&mut file);
    refuse(invalid.into_iter().map(|problem| problem.in_file(&place)))?;
    let talos = required_version(&file, "talosVersion", &place)?;
    let kubernetes = required_version(&file, "kubernetesVersion", &place)?;
    let name = match name {
        Some(name) => label(name)?,
        None => label(required(&file, "clusterName", &place)?)?,
    };
    let found = if bundle.is_some() {
        bundle
    } else {
        folder.bundle()?
    };
    let bundle = found.unwrap_or_else(|| placeholder_bundle(&name, now, &mut scaffold));
    let common = Inputs {
        cluster_name: required(&file, "clusterName", &place)?.into(),
        endpoint: required(&file, "endpoint", &place)?.into(),
        vip: None,
        contract: talos.minor().clamp(OLDEST_KNOWN, NEWEST_KNOWN),
        talos: talos.clone(),
        kubernetes: kubernetes.clone(),
        installer_image: String::new(),
        install_disk: String::new(),
        role: Role::Worker,
        node_name: String::new(),
        node_address: None,
        is_metal: false,
        is_nocloud: false,
        has_boot_address: false,
        workloads_on_control_planes: false,
    };
    let mut conversion = Conversion {
        place: &place,
        file: &file,
        folder,
        bundle: &bundle,
        common,
        lost: unknown,
    };
    let entries = file
        .get("nodes")
        .and_then(Node::as_list)
        .unwrap_or_default();
    let nodes: Vec<_> = entries
        .iter()
        .map(|node| conversion.draft_node(node))
        .collect();
    refuse(
        nodes
            .iter()
            .filter_map(|node| node.as_ref().err())
            .flat_map(|problems| problems.0.clone()),
    )?;
    let mut nodes: Vec<_> = nodes.into_iter().flatten().collect();
    nodes.sort_by_key(|node| node.role);
    if let Some((_, duplicate)) = nodes
        .iter()
        .enumerate()
        .find(|(at, it)| nodes[..*at].iter().any(|other| other.name == it.name))
    {
        return Err(
            Problem::new(format!("two nodes have the name {}", duplicate.name))
                .in_file(&place)
                .into(),
        );
    }

    let Conversion {
        folder, mut lost, ..
    } = conversion;
    lost.sort();
    lost.dedup();
    let note = |it: Problem| {
        Problem {
            message: format!("not carried over: {}", it.message),
            ..it
        }
        .in_file(&place)
    };
    scaffold.notes.extend(lost.into_iter().map(note));
    scaffold.add_secret(bundle_path(&name), vec![bundle.to_node()]);
    let discovered = DiscoveredCluster {
        name,
        bundle: bundle.clone(),
        talos,
        kubernetes,
        nodes,
        keys: Keys::new(),
        secrets: Vec::from_iter(folder.variables.secrets),
    };
    discovered.draft(tree, &mut scaffold)?;
    Ok(scaffold)
}

fn required<'a>(file: &'a Node, key: &str, place: &str) -> Result<&'a str, Problem> {
    let text = file.get(key).and_then(Node::as_text);
    text.ok_or_else(|| {
        Problem::new(format!("`{key}` is missing, and kedge does not guess it")).in_file(place)
    })
}

fn required_version(file: &Node, key: &str, place: &str) -> Result<Version, Problem> {
    let version = required(file, key, place)?.parse::<Version>();
    version.map_err(|why| {
        Problem::new(format!("{key}: {why}"))
            .in_file(place)
            .at_line(file.line_of(&[key]))
    })
}

/// A bundle that lets the draft be checked, and is never written.
fn placeholder_bundle(cluster: &str, now: Time, scaffold: &mut Scaffold) -> Bundle {
    let path = bundle_path(cluster);
    let note =
        Problem::new("not carried over: the secrets, since no talsecret lies beside the talconfig");
    scaffold.notes.push(note.hint(format!(
        "put them at {path}; for a new cluster, run `kedge secret talos {cluster}`"
    )));
    scaffold.placeholder = Some(path);
    Bundle::generate(now, ServiceAccountKey::P256)
}

/// What several nodes share is said once.
fn refuse(problems: impl Iterator<Item = Problem>) -> Result<(), Problems> {
    let problems = Vec::from_iter(BTreeSet::from_iter(problems));
    if problems.is_empty() {
        Ok(())
    } else {
        Err(Problems(problems))
    }
}

struct Conversion<'a> {
    /// The talconfig's path.
    place: &'a str,
    file: &'a Node,
    folder: Folder<'a>,
    bundle: &'a Bundle,
    common: Inputs,
    lost: Vec<Problem>,
}

impl Conversion<'_> {
    fn draft_node(&mut self, node: &Node) -> Result<NodeDraft, Problems> {
        let settings = Settings::new(self.file, node, self.common.contract);
        let wrong = |message: &str| Problem::new(message).in_file(self.place).at_line(node.line);
        let name = label(
            settings
                .text("hostname")
                .ok_or_else(|| wrong("a node needs a `hostname`"))?,
        );
        let name = name.map_err(|problem| wrong(&problem.message))?;
        let addresses = settings.text("ipAddress").unwrap_or_default().split(',');
        let mut addresses = addresses.filter_map(|address| address.trim().parse::<Ipv4Addr>().ok());
        let address = addresses.next();
        let address = address
            .ok_or_else(|| wrong(&format!("{name} needs an IPv4 address as its `ipAddress`")))?;
        let others = wrong(&format!("the addresses of {name} after its first"));
        self.lost.extend(
            addresses
                .next()
                .map(|_| others.hint("if they are other machines, add a node for each")),
        );
        let has_own_factory = self.file.get("imageFactory").is_some();
        let mut image = Image::of(&settings, has_own_factory, &self.common.talos)
            .map_err(|problem| problem.in_file(self.place))?;

        let mut patches = Vec::new();
        for document in settings.documents(&mut self.folder, &mut self.lost)? {
            patches.push(Patch::verbatim(self.place, vec![document.into()])?);
        }
        for entry in settings.patches() {
            patches.extend(self.folder.patch(entry, self.place, &mut self.lost)?);
        }
        let mut inputs = Inputs {
            role: settings.role(),
            node_name: name.clone(),
            install_disk: settings.text("installDisk").unwrap_or_default().into(),
            installer_image: image.installer.clone(),
            workloads_on_control_planes: settings.admits_workloads(),
            ..self.common.clone()
        };
        let secrets = BTreeMap::from_iter(
            self.folder
                .variables
                .secrets
                .iter()
                .enumerate()
                .map(|(at, it)| (at.to_string(), it.as_str().into())),
        );
        let located = |problem: Problem| problem.in_file(self.place).at_line(node.line);
        let render = |inputs: &Inputs| {
            let patches = Vec::from_iter(&patches);
            kedge_machineconfig::render_overriding(inputs, self.bundle, None, &patches, &secrets)
                .map_err(|problems| Problems(problems.0.into_iter().map(located).collect()))
        };
        let (mut rendered, mut overridden) = render(&inputs)?;
        if let Some(patched) = rendered.patched_installer.clone()
            && patched != image.installer
        {
            image = Image::patched(&patched, &inputs.talos);
            inputs.installer_image = image.installer.clone();
            (rendered, overridden) = render(&inputs)?;
        }
        self.lost.extend(overridden);
        Ok(NodeDraft {
            name,
            role: inputs.role,
            address,
            config: rendered.config,
            talos: inputs.talos,
            schematic: image.schematic,
            is_metal: true,
            is_nocloud: false,
            unsupported_image: image.unsupported,
            keys: Keys::new(),
        })
    }
}
