//! The Helm releases of a running cluster, as components.

use std::str::FromStr;

use serde_json::{Map, Value, json};

use crate::onboard::Scaffold;
use crate::onboard::discovered::keys;
use kedge_base::problem::Problem;
use kedge_base::yaml;
use kedge_io::clients::kubernetes::ReleaseSummary;
use kedge_machineconfig::secret_text;
use kedge_model::Tree;

/// A release to draft a component for, as `[NAMESPACE/]RELEASE=SOURCE`.
#[derive(Clone)]
pub struct WantedComponent {
    namespace: Option<String>,
    release: String,
    /// A repository, a registry, or the chart's path in the site. Helm does not record it.
    source: String,
}

impl FromStr for WantedComponent {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, source) = text.split_once('=').ok_or(
            "helm does not record where a chart came from, so give that too, as in cilium=https://helm.cilium.io",
        )?;
        let (namespace, release) = name.split_once('/').unzip();
        Ok(Self {
            namespace: namespace.map(String::from),
            release: release.unwrap_or(name).to_owned(),
            source: source.trim_end_matches('/').to_owned(),
        })
    }
}

/// Gives the names of the components, and notes the other releases.
pub fn draft(
    cluster: &str,
    wanted: &[WantedComponent],
    releases: &[ReleaseSummary],
    tree: &Tree,
    scaffold: &mut Scaffold,
) -> Result<Vec<String>, Problem> {
    let mut names = Vec::new();
    for wanted in wanted {
        let release = wanted.find(releases)?;
        add_folder(cluster, release, &wanted.source, tree, scaffold);
        names.push(release.name.clone());
    }
    for release in releases {
        if !wanted.iter().any(|wanted| wanted.is(release)) {
            scaffold.notes.push(left_out(release));
        }
    }
    Ok(names)
}

impl WantedComponent {
    fn is(&self, release: &ReleaseSummary) -> bool {
        release.name == self.release && self.namespace.iter().all(|it| *it == release.namespace)
    }

    fn find<'a>(&self, releases: &'a [ReleaseSummary]) -> Result<&'a ReleaseSummary, Problem> {
        let name = &self.release;
        match Vec::from_iter(releases.iter().filter(|release| self.is(release)))[..] {
            [release] => Ok(release),
            [] => Err(
                Problem::new(format!("the cluster has no Helm release `{name}`"))
                    .hint("for a chart that something else applied, write the component yourself")
                    .suggest(name, releases.iter().map(|release| release.name.as_str())),
            ),
            [first, ..] => Err(
                Problem::new(format!("several namespaces have a release `{name}`"))
                    .hint(format!("name one, as in {}/{name}", first.namespace)),
            ),
        }
    }
}

fn left_out(release: &ReleaseSummary) -> Problem {
    let ReleaseSummary {
        namespace,
        name,
        chart,
        version,
        ..
    } = release;
    Problem::new(format!(
        "the Helm release {namespace}/{name} ({chart} {version}) is left out"
    ))
    .hint(format!(
        "to draft it, delete the draft and adopt again with `--component {name}=REPOSITORY`"
    ))
}

/// The values are the cluster's own, so that another cluster can share the folder.
fn add_folder(
    cluster: &str,
    release: &ReleaseSummary,
    source: &str,
    tree: &Tree,
    scaffold: &mut Scaffold,
) {
    let folder = format!("k8s/{}", release.name);
    let file = format!("{folder}/component.yaml");
    let is_shared = tree.files.contains_key(&file);
    if is_shared {
        let note = format!(
            "is kept; see that it has {source} and {}",
            release.namespace
        );
        scaffold.notes.push(Problem::new(note).in_file(&file));
    } else {
        let chart = &release.chart;
        let names_chart = source.starts_with("oci://") && source.ends_with(&format!("/{chart}"));
        let is_repository = source.contains("://") && !names_chart;
        let keys = keys(json!({
            "chart": if is_repository { chart } else { source },
            "repository": is_repository.then_some(source),
            "namespace": release.namespace,
        }));
        let text = yaml::to_short_text(&Value::Object(keys).into());
        scaffold.add_linked(&file, "component", &text, tree);
    }
    if source.contains("://") {
        let own = if is_shared {
            format!("-{cluster}")
        } else {
            String::new()
        };
        scaffold.add(
            format!("{folder}/version{own}"),
            format!("{}\n", release.version),
        );
    }
    let mut plain = release.values.as_object().cloned().unwrap_or_default();
    let secret = take_secrets(&mut plain, false);
    if !plain.is_empty() {
        let text = yaml::to_text(&[Value::Object(plain).into()]);
        scaffold.add(format!("{folder}/values-{cluster}.yaml"), text.as_str());
    }
    if !secret.is_empty() {
        let path = format!("{folder}/values-{cluster}.sops.yaml");
        scaffold.add_secret(path, vec![Value::Object(secret).into()]);
    }
}

/// Helm merges maps and replaces lists, so a list with a secret in it goes whole.
fn take_secrets(values: &mut Map<String, Value>, is_secret: bool) -> Map<String, Value> {
    let mut secrets = Map::new();
    let names_a_secret = names_a_secret(values);
    values.retain(|key, value| {
        let is_secret = is_secret || is_secret_key(key, names_a_secret);
        match value {
            Value::Object(inner) if !inner.is_empty() => {
                let taken = take_secrets(inner, is_secret);
                if !taken.is_empty() {
                    secrets.insert(key.clone(), taken.into());
                }
                !inner.is_empty()
            }
            _ if has_secret(value, is_secret) => {
                secrets.insert(key.clone(), value.take());
                false
            }
            _ => true,
        }
    });
    secrets
}

/// Whether it is a variable with a secret's name, or a Secret.
fn names_a_secret(map: &Map<String, Value>) -> bool {
    let text = |key| map.get(key).and_then(Value::as_str);
    text("name").is_some_and(secret_text::is_secret_key) || text("kind") == Some("Secret")
}

fn is_secret_key(key: &str, names_a_secret: bool) -> bool {
    secret_text::is_secret_key(key)
        || (names_a_secret && ["value", "data", "stringData"].contains(&key))
}

fn has_secret(value: &Value, is_secret: bool) -> bool {
    match value {
        Value::Null | Value::Bool(_) => false,
        Value::Number(_) => is_secret,
        Value::String(text) => (is_secret && !text.is_empty()) || secret_text::holds_a_secret(text),
        Value::Array(items) => items.iter().any(|item| {
            has_secret(item, is_secret) || item.as_str().is_some_and(secret_text::is_secret_option)
        }),
        Value::Object(map) => map.iter().any(|(key, value)| {
            // A toleration or a selector has a `key` too.
            let is_a_label =
                key == "key" && (map.contains_key("operator") || map.contains_key("effect"));
            let is_own = is_secret_key(key, names_a_secret(map)) && !is_a_label;
            has_secret(value, is_secret || is_own)
        }),
    }
}
