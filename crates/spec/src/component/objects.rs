//! A component's plain objects: its namespace, its Secrets and its manifests.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use secrecy::ExposeSecret;
use serde_json::{Map, Value, json};

use super::{Folder, format, variables};
use crate::files::Files;
use crate::{Diagnostics, Source};
use kedge_base::problem::Problem;
use kedge_base::yaml::Flavor;
use kedge_model::{Component, Manifest};

/// What other objects need in order to be accepted.
const FIRST: [&str; 2] = ["Namespace", "CustomResourceDefinition"];

pub struct Objects {
    /// Those before the chart, and those after it.
    pub early: Vec<Manifest>,
    pub late: Vec<Manifest>,
    /// Git wants the namespace for its own sake, or for what is sure to be in it.
    pub needs_namespace: bool,
}

pub fn read(
    folder: &Folder,
    file: &format::Component,
    namespace: &str,
    has_secrets: &mut bool,
    diagnostics: &mut Diagnostics,
) -> Option<Objects> {
    let source = &folder.source;
    let declared: Vec<_> = (file.secrets.iter())
        .map(|(name, entry)| diagnostics.take(secret(name, entry, namespace, source, has_secrets)))
        .collect();
    let [before, after] = [
        ("before", &file.manifests.before),
        ("after", &file.manifests.after),
    ]
    .map(|(key, paths)| {
        let read = |path: &String| {
            diagnostics.take(source.follow(&["manifests", key], path, |path| {
                manifests(source.files, path, namespace, has_secrets)
            }))
        };
        paths.iter().map(read).collect::<Vec<_>>()
    });
    let whole = |parts: Vec<Option<Vec<Manifest>>>| {
        Some(parts.into_iter().collect::<Option<Vec<_>>>()?.concat())
    };
    let mut early = whole([declared, before].concat())?;
    let mut late = whole(after)?;
    if file.chart.is_none()
        && ["secrets", "manifests", "namespaceLabels"]
            .iter()
            .all(|key| source.at(&[key]).is_none())
    {
        diagnostics.add(source.problem(
            &["chart"],
            "a component needs a `chart`, `manifests`, `secrets` or `namespaceLabels`",
        ));
    }

    let is_own_namespace =
        |manifest: &mut Manifest| manifest.id.is_namespace() && manifest.id.name == namespace;
    let mut namespace_object =
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}});
    let mut is_secret = false;
    let mut needs_namespace = file.chart.is_some()
        || file.namespace.is_some()
        || source.at(&["namespaceLabels"]).is_some()
        || file.secrets.values().any(|it| it.namespace.is_none());
    for declared in early
        .extract_if(.., is_own_namespace)
        .chain(late.extract_if(.., is_own_namespace))
    {
        json_patch::merge(&mut namespace_object, &declared.body);
        is_secret |= declared.is_secret;
        needs_namespace = true;
    }
    for (key, value) in &file.namespace_labels {
        json_patch::merge(
            &mut namespace_object,
            &json!({"metadata": {"labels": {key: value}}}),
        );
    }
    let namespace_object =
        Manifest::all_in(namespace_object, namespace).expect("a namespace's name is a label");
    early.splice(
        ..0,
        namespace_object
            .into_iter()
            .map(|namespace_object| Manifest {
                is_secret,
                ..namespace_object
            }),
    );
    for stage in [&mut early, &mut late] {
        stage.sort_by_key(|manifest| {
            FIRST
                .iter()
                .position(|kind| *kind == manifest.id.kind)
                .unwrap_or(FIRST.len())
        });
    }
    Some(Objects {
        early,
        late,
        needs_namespace,
    })
}

fn secret(
    name: &str,
    entry: &format::Secret,
    namespace: &str,
    source: &Source,
    has_secrets: &mut bool,
) -> Result<Vec<Manifest>, Problem> {
    let mut data = Map::new();
    for key in entry.data.keys() {
        let (value, is_secret) = variables::text(source, &["secrets", name, "data", key])?;
        *has_secrets |= is_secret;
        data.insert(
            key.clone(),
            BASE64_STANDARD.encode(value.expose_secret()).into(),
        );
    }
    let mut metadata = json!({"name": name});
    for (key, map) in [
        ("labels", &entry.labels),
        ("annotations", &entry.annotations),
    ] {
        if !map.is_empty() {
            metadata[key] = json!(map);
        }
    }
    let kind = entry.r#type.as_deref().unwrap_or("Opaque");
    let body = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": kind, "data": data});
    let namespace = entry.namespace.as_ref().map_or(namespace, |own| &own.0);
    Manifest::all_in(body, namespace).map_err(|why| source.problem(&["secrets", name], why))
}

fn manifests(
    files: &Files,
    path: &str,
    namespace: &str,
    has_secrets: &mut bool,
) -> Result<Vec<Manifest>, Problem> {
    let documents = files.documents_as(path, Flavor::Kubernetes)?;
    let mut all = Vec::new();
    if path.contains(".sops.") {
        files.require_encryption(path)?;
    }
    for document in documents.iter() {
        if files.is_sealed(path) {
            break;
        }
        let here = |problem: Problem| problem.in_file(path).at_line(document.line);
        let mut body = document.expose_json();
        let is_secret = variables::fill_object(files, path, &mut body).map_err(here)?;
        *has_secrets |= is_secret;
        for mut manifest in
            Manifest::all_in(body, namespace).map_err(|why| here(Problem::new(why)))?
        {
            manifest.is_secret |= is_secret;
            all.push(manifest);
        }
    }
    if files.is_encrypted(path) {
        for manifest in &mut all {
            manifest.is_secret = true;
            *has_secrets = true;
        }
    }
    Ok(all)
}

/// Two declarations of one thing would undo each other for ever. A namespace may be shared, if its
/// labels agree.
pub fn check_duplicates(components: &[(Component, Source)], diagnostics: &mut Diagnostics) {
    let mut owners: BTreeMap<String, (&str, Option<&Value>)> = BTreeMap::new();
    for (component, source) in components {
        for Manifest { id, body, .. } in component.manifests() {
            let labels = body["metadata"]["labels"].as_object().into_iter().flatten();
            let declarations = if id.is_namespace() {
                labels
                    .map(|(key, value)| (format!("the label {key} of {id}"), Some(value)))
                    .collect()
            } else {
                let kind = [&id.kind, id.group()].join(".");
                vec![(
                    format!(
                        "{}/{} in {}",
                        kind.trim_end_matches('.'),
                        id.name,
                        id.namespace
                    ),
                    None,
                )]
            };
            for (what, value) in declarations {
                let earlier = owners.insert(what.clone(), (&component.name, value));
                if let Some((earlier, _)) =
                    earlier.filter(|(_, other)| value.is_none() || *other != value)
                {
                    let key = if id.is_namespace() {
                        "namespaceLabels"
                    } else {
                        "manifests"
                    };
                    diagnostics.add(
                        source
                            .problem(&[key], format!("{what} is declared by `{earlier}` already")),
                    );
                }
            }
        }
    }
}
