//! Which files a cluster that has been read was made from, and what each sets.

use std::collections::{BTreeMap, BTreeSet};

use secrecy::ExposeSecret;
use serde_json::Value;

use super::Source;
use super::files::{Files, SECRETS_FILE, normalize};
use super::node_list::Entry;
use kedge_base::yaml::{self, Flavor, Node};
use kedge_machineconfig::Patch;
use kedge_model::{Cluster, Component, Feed, InputFile, Leaf, Role, digest};

#[derive(Default)]
struct Draft {
    /// Salted digests, of which its revision is made.
    contents: BTreeSet<String>,
    feeds: BTreeSet<Feed>,
    leaves: Vec<Leaf>,
}

struct Collector<'a> {
    cluster: &'a Cluster,
    source: &'a Source<'a>,
    drafts: BTreeMap<String, Draft>,
}

pub fn of(cluster: &Cluster, entries: &[Entry], source: &Source) -> BTreeMap<String, InputFile> {
    let mut collector = Collector {
        cluster,
        source,
        drafts: BTreeMap::new(),
    };
    collector.versions();
    collector.schematics(entries);
    collector.patches(entries);
    for component in &cluster.components {
        collector.component(component);
    }
    let finish = |(path, draft): (String, Draft)| {
        let parts = draft.contents.iter().chain([&path]).map(String::as_str);
        let file = InputFile {
            revision: cluster.bundle.salted_digest(parts),
            feeds: draft.feeds,
            leaves: draft.leaves.into(),
        };
        (path, file)
    };
    collector.drafts.into_iter().map(finish).collect()
}

impl Collector<'_> {
    fn add(&mut self, path: &str, feed: Feed, content: &str) -> &mut Draft {
        let draft = self.drafts.entry(path.to_owned()).or_default();
        draft.feeds.insert(feed);
        draft
            .contents
            .insert(self.cluster.bundle.salted_digest([content]));
        draft
    }

    /// The file that a value names. Anything else is written in the cluster's own.
    fn path_in(&self, value: Option<&Node>) -> String {
        value
            .and_then(Node::as_text)
            .and_then(|text| normalize(text.trim_start_matches('@')).ok())
            .filter(|path| self.source.files.has(path))
            .unwrap_or_else(|| self.source.path.clone())
    }

    fn versions(&mut self) {
        let Cluster {
            talos,
            contract,
            kubernetes,
            ..
        } = self.cluster;
        for (section, key, feed, version) in [
            ("talos", "version", Feed::Talos, talos.to_string()),
            ("talos", "contract", Feed::Contract, contract.to_string()),
            (
                "kubernetes",
                "version",
                Feed::Kubernetes,
                kubernetes.to_string(),
            ),
        ] {
            let path = self.path_in(self.source.at(&[section, key, "file"]));
            self.add(&path, feed, &version);
        }
    }

    fn schematics(&mut self, entries: &[Entry]) {
        let source = self.source;
        for (entry, node) in entries.iter().zip(&self.cluster.nodes) {
            let Some(schematic) = &node.schematic else {
                continue;
            };
            let own = source.at(&entry.key("schematic"));
            let path = self.path_in(own.or(source.at(&["talos", "schematic"])));
            self.add(&path, Feed::Schematic(node.name.clone()), &schematic.id);
        }
    }

    fn patches(&mut self, entries: &[Entry]) {
        let mut nodes_by_key = BTreeMap::<_, Vec<_>>::new();
        for entry in entries {
            let role = match entry.role {
                Role::ControlPlane => "controlplane",
                Role::Worker => "worker",
            };
            let of_scope = |scope| ["talos", "patches", scope];
            for key in [of_scope("all"), of_scope(role), entry.key("patches")] {
                nodes_by_key.entry(key).or_default().push(&entry.name);
            }
        }
        let source = self.source;
        for (key, nodes) in nodes_by_key {
            let Some(listed) = source.at(&key) else {
                continue;
            };
            for patch in listed.as_list().unwrap_or(std::slice::from_ref(listed)) {
                let feeds = nodes.iter().map(|node| Feed::Config((*node).clone()));
                self.patch(patch).feeds.extend(feeds);
            }
        }
    }

    fn patch(&mut self, listed: &Node) -> &mut Draft {
        let files = self.source.files;
        let path = self.path_in(Some(listed));
        let documents = match listed.as_text() {
            None => vec![listed.clone()],
            Some(text) if path == self.source.path => yaml::documents(text).unwrap_or_default(),
            // Another node has it too.
            Some(_) if self.drafts.contains_key(&path) => Vec::new(),
            Some(_) => files.documents(&path).unwrap_or_default().to_vec(),
        };
        let draft = self.drafts.entry(path.clone()).or_default();
        if documents.is_empty() {
            return draft;
        }
        let mut parts = Vec::new();
        for document in documents.iter().map(Node::expose_json) {
            let kind = document["kind"].as_str();
            collect_leaves(kind, "", &document, &mut draft.leaves);
            parts.push(document.to_string());
        }
        parts.extend(secrets_of(files, &path, documents));
        let bundle = &self.cluster.bundle;
        draft
            .contents
            .insert(bundle.salted_digest(parts.iter().map(String::as_str)));
        draft
    }

    fn component(&mut self, component: &Component) {
        let files = self.source.files;
        let name = &component.name;
        let own = format!("-{}", self.cluster.name);
        let file = |stem: String| files.yaml_file(&format!("k8s/{name}/{stem}")).ok()?;
        let Some(declaration) = file("component".into()) else {
            return;
        };
        for manifest in component.manifests() {
            let body = manifest.body.to_string();
            self.add(&declaration, Feed::Objects(name.clone()), &body);
        }
        let Some(release) = &component.release else {
            return;
        };
        let content = release.chart.content();
        let chart = format!("{} {}", release.chart.name, content.unwrap_or_default());
        self.add(&declaration, Feed::Objects(name.clone()), &chart);

        let version_file = [&*own, ""]
            .map(|cluster| format!("k8s/{name}/version{cluster}"))
            .into_iter()
            .find(|path| content.is_none() && files.has(path));
        let version = release.version.to_string();
        self.add(
            &version_file.unwrap_or(declaration),
            Feed::ChartVersion(name.clone()),
            version.trim_start_matches('v'),
        );

        // The last layer first, since it hides what the others say of the same value.
        let mut hidden = BTreeSet::new();
        for (cluster, sops) in [(&*own, ".sops"), ("", ".sops"), (&*own, ""), ("", "")] {
            let Some(path) = file(format!("values{cluster}{sops}")) else {
                continue;
            };
            let documents = files.documents_as(&path, Flavor::Kubernetes);
            let values: Value = (documents.unwrap_or_default().iter())
                .map(Node::expose_json)
                .collect();
            let mut leaves = Vec::new();
            collect_leaves(None, "", &values, &mut leaves);
            leaves.retain(|leaf| hidden.insert(leaf.keys.clone()));
            // Helm replaces a list.
            for leaf in &mut leaves {
                leaf.is_merged = false;
            }
            let feed = Feed::Values(name.clone());
            self.add(&path, feed, &values.to_string()).leaves = leaves;
        }
    }
}

/// The values that a patch refers to, which are part of what it means.
fn secrets_of(files: &Files, path: &str, documents: Vec<Node>) -> Vec<String> {
    let references = Patch::verbatim(path, documents)
        .map(|patch| patch.secret_references())
        .unwrap_or_default();
    let value = |name: &String| {
        let file = files.default_path(SECRETS_FILE).ok()?;
        Some(files.secret(&file, name).ok()??.expose_secret().to_owned())
    };
    references.iter().filter_map(value).collect()
}

fn collect_leaves(kind: Option<&str>, keys: &str, value: &Value, leaves: &mut Vec<Leaf>) {
    match value {
        Value::Object(map) if !map.is_empty() => {
            for (key, value) in map {
                let dot = if keys.is_empty() { "" } else { "." };
                collect_leaves(kind, &format!("{keys}{dot}{key}"), value, leaves);
            }
        }
        Value::Array(items) if items.iter().any(Value::is_object) => {
            for item in items {
                collect_leaves(kind, keys, item, leaves);
            }
        }
        _ => leaves.push(Leaf {
            kind: kind.map(String::from),
            keys: keys.to_owned(),
            digest: digest([value
                .as_str()
                .map_or_else(|| value.to_string(), String::from)]),
            is_merged: value.is_array(),
        }),
    }
}
