//! What `talosctl gen config` writes for each contract.
//!
//! A template is a series of parts. One applies if its `when` holds, and is laid over the earlier
//! part of the same kind and name, list items by position. A value that starts with `$` names an
//! input or a field of the bundle.

use std::sync::LazyLock;

use serde::Deserialize;

use super::compatibility::{NEWEST_KNOWN, OLDEST_KNOWN};
use super::document::{self, Id};
use super::schema::Dialect;
use super::{Bundle, Config, Feature, Inputs};
use kedge_base::problem::Problem;
use kedge_base::yaml::{self, Node, Value};
use kedge_base::{Minor, Role};

static SINGLE: LazyLock<Vec<Part>> = LazyLock::new(|| parts(include_str!("templates/single.yaml")));
static MULTI: LazyLock<Vec<Part>> = LazyLock::new(|| parts(include_str!("templates/multi.yaml")));

struct Part {
    when: When,
    id: Id,
    document: Node,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct When {
    role: Option<Role>,
    since: Option<Minor>,
    until: Option<Minor>,
    /// Values that must not be empty.
    #[serde(default)]
    given: Vec<String>,
    /// A value that must be empty.
    lacking: Option<String>,
}

fn parts(template: &str) -> Vec<Part> {
    let part = |mut document: Node| {
        let when = document
            .as_map_mut()
            .and_then(|map| map.shift_remove("when"))
            .unwrap_or_else(Node::null);
        if document.get("kind").is_some() {
            document::set(&mut document, &["apiVersion"], Node::string("v1alpha1"));
        }
        Part {
            when: yaml::typed(&when).expect("a template's conditions are valid"),
            id: Id::of(&document),
            document,
        }
    };
    yaml::documents(template)
        .expect("a template is YAML")
        .into_iter()
        .map(part)
        .collect()
}

/// What the templates hold for a kind of document, in any contract. All of it is public.
pub(super) fn defaults(kind: &str) -> impl Iterator<Item = &'static Node> {
    SINGLE
        .iter()
        .chain(MULTI.iter())
        .filter(move |part| part.id.kind() == kind)
        .map(|part| &part.document)
}

/// The contract's config before any patch, VIP or check.
pub fn generate(inputs: &Inputs, bundle: &Bundle) -> Result<Config, Problem> {
    Ok(Config::from_documents(document::encode_all(
        &decoded(inputs, bundle)?,
        Dialect::of(inputs.contract),
    )))
}

pub(super) fn decoded(inputs: &Inputs, bundle: &Bundle) -> Result<Vec<Node>, Problem> {
    let contract = inputs.contract;
    if !(OLDEST_KNOWN..=NEWEST_KNOWN).contains(&contract) {
        return Err(Problem::new(format!(
            "kedge cannot generate configs of contract {contract}"
        ))
        .hint(format!(
            "use one from {OLDEST_KNOWN} to {NEWEST_KNOWN}; a newer Talos accepts an older contract"
        )));
    }
    let values = Values { inputs, bundle };
    let applies = |when: &When| {
        when.role.is_none_or(|role| role == inputs.role)
            && (when.since.unwrap_or(contract)..=when.until.unwrap_or(contract)).contains(&contract)
            && when
                .given
                .iter()
                .all(|name| values.get(name).as_text() != Some(""))
            && when
                .lacking
                .iter()
                .all(|name| values.get(name).as_text() == Some(""))
    };
    let mut documents = indexmap::IndexMap::new();
    let template = if Feature::MultiDocumentConfig.is_in(contract) {
        &MULTI
    } else {
        &SINGLE
    };
    for part in template.iter().filter(|part| applies(&part.when)) {
        values.overlay(
            documents.entry(&part.id).or_insert_with(Node::null),
            &part.document,
        );
    }
    Ok(documents.into_values().collect())
}

pub(super) fn disk_selector(disk: &str) -> String {
    format!("disk.dev_path == {}", serde_json::Value::from(disk))
}

struct Values<'a> {
    inputs: &'a Inputs,
    bundle: &'a Bundle,
}

impl Values<'_> {
    fn overlay(&self, under: &mut Node, part: &Node) {
        match (&mut under.value, &part.value) {
            (Value::Map(under), Value::Map(map)) => {
                for (key, node) in map {
                    self.overlay(under.entry(key.clone()).or_insert_with(Node::null), node);
                }
            }
            (Value::List(under), Value::List(items)) => {
                let length = under.len().max(items.len());
                under.resize(length, Node::null());
                for (under, item) in under.iter_mut().zip(items) {
                    self.overlay(under, item);
                }
            }
            (_, Value::Scalar(scalar)) => {
                *under = scalar
                    .text()
                    .strip_prefix('$')
                    .map_or_else(|| scalar.clone().into(), |name| self.get(name));
            }
            (_, shape) => {
                under.value = if let Value::Map(_) = shape {
                    Value::Map(yaml::Map::new())
                } else {
                    Value::List(Default::default())
                };
                self.overlay(under, part);
            }
        }
    }

    fn get(&self, name: &str) -> Node {
        let Inputs {
            endpoint,
            kubernetes,
            install_disk,
            ..
        } = self.inputs;
        Node::string(match (name, name.split_once('.')) {
            ("role", _) => self.inputs.role.to_string(),
            ("name", _) => self.inputs.cluster_name.clone(),
            ("endpoint", _) => endpoint.clone(),
            ("host", _) => host(endpoint),
            ("disk", _) => install_disk.clone(),
            ("selector", _) => disk_selector(install_disk),
            ("installer", _) => self.inputs.installer_image.clone(),
            ("image.kubelet", _) => format!("ghcr.io/siderolabs/kubelet:{kubernetes}"),
            (_, Some(("image", binary))) => format!("registry.k8s.io/{binary}:{kubernetes}"),
            (_, Some(("pem", field))) => self.bundle.pem(field).unwrap_or_default().to_string(),
            _ => self.bundle.value(name).unwrap_or_default().to_owned(),
        })
    }
}

fn host(endpoint: &str) -> String {
    let url = url::Url::parse(endpoint).ok();
    url.as_ref()
        .and_then(url::Url::host_str)
        .unwrap_or_default()
        .trim_matches(['[', ']'])
        .to_owned()
}
