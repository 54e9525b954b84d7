//! A release's values, merged as helm merges several `--values` files.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::Folder;
use crate::Diagnostics;
use crate::files::Files;
use kedge_base::problem::Problem;
use kedge_base::yaml::{self, Flavor};
use kedge_model::{FieldPath, Mismatch};

/// Also gives the paths of those from encrypted files.
pub fn read(
    folder: &Folder,
    diagnostics: &mut Diagnostics,
) -> Option<(Value, BTreeSet<FieldPath>)> {
    let files = folder.source.files;
    let own = format!("-{}", folder.cluster);
    let layers = [("", ""), (&own, ""), ("", ".sops"), (&own, ".sops")].map(|(cluster, sops)| {
        let stem = format!("{}/values{cluster}{sops}", folder.path);
        diagnostics.warnings.extend(helm3_difference(files, &stem));
        diagnostics.take(layer(files, &stem))
    });
    let mut values = json!({});
    let mut hidden = BTreeSet::new();
    for (layer, is_secret) in layers
        .into_iter()
        .collect::<Option<Vec<_>>>()?
        .into_iter()
        .flatten()
    {
        if is_secret {
            hidden.extend(
                Mismatch::between(&json!({}), &layer)
                    .into_iter()
                    .map(|leaf| leaf.path),
            );
        }
        merge(&mut values, layer);
    }
    Some((values, hidden))
}

/// Each document of a file, and whether it was encrypted.
fn layer(files: &Files, stem: &str) -> Result<Vec<(Value, bool)>, Problem> {
    let Some(path) = files.yaml_file(stem)? else {
        return Ok(Vec::new());
    };
    let documents = files.documents_as(&path, Flavor::Kubernetes)?;
    if stem.ends_with(".sops") {
        files.require_encryption(&path)?;
    }
    if let Some(not_a_map) = documents
        .iter()
        .find(|document| document.as_map().is_none())
    {
        let message = format!("expected a map of values, found {}", not_a_map.describe());
        return Err(Problem::new(message).in_file(&path).at_line(not_a_map.line));
    }
    if documents.is_empty() || files.is_sealed(&path) {
        return Ok(Vec::new());
    }
    let is_secret = files.is_encrypted(&path);
    Ok(documents
        .iter()
        .map(|document| (document.expose_json(), is_secret))
        .collect())
}

/// Where helm 3 and 4 disagree, kedge follows 4 with either, so that a new helm changes no release.
fn helm3_difference(files: &Files, stem: &str) -> Option<Problem> {
    let path = files.yaml_file(stem).ok()??;
    if let Some(second) = files.documents_as(&path, Flavor::Kubernetes).ok()?.get(1) {
        let problem = Problem::new(
            "has several documents: helm 4 and kedge merge them, but helm 3 reads only the first",
        );
        return Some(
            problem
                .in_file(path)
                .at_line(second.line)
                .hint("make them one"),
        );
    }
    let text = files
        .plain_text(&path)
        .filter(|text| !text.ends_with('\n'))?;
    // Talos shares helm 3's rule for the last line.
    let read = |text: &str| yaml::documents_with(text, Flavor::Talos).ok();
    (read(text) != read(&format!("{text}\n"))).then(|| {
        Problem::new("ends in a block of text with no line break: helm 4 and kedge add one, but helm 3 does not")
            .in_file(&path)
            .hint("end the file with a line break, and write `|-` if the text is to have none")
    })
}

/// A null stays, since it tells helm to drop the chart's default.
fn merge(base: &mut Value, over: Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => {
            for (key, value) in over {
                merge(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (base, over) => *base = over,
    }
}
