//! Why Kubernetes refuses an object, with the field that its own message leaves out.

use serde_json::Value;

use super::Error;
use super::objects::{items, text};
use kedge_base::problem::Problem;
use kedge_model::{Manifest, crd_versions};

/// Of a StatefulSet, whose other fields cannot change.
const MUTABLE: [&str; 7] = [
    "replicas",
    "ordinals",
    "template",
    "updateStrategy",
    "revisionHistoryLimit",
    "persistentVolumeClaimRetentionPolicy",
    "minReadySeconds",
];

pub(super) fn reason(error: Error, wanted: &Manifest, live: &Value) -> String {
    if let Some(reason) = dropped_version(wanted, live) {
        return reason;
    }
    let message = Problem::from(error).message;
    let Some((object, _)) = message.split_once("spec: Forbidden: ") else {
        return message;
    };
    let fields: Vec<_> = (wanted.body["spec"].as_object().into_iter().flatten())
        .filter(|(key, value)| !MUTABLE.contains(&&***key) && !is_within(value, &live["spec"][key]))
        .map(|(key, _)| format!("spec.{key}: Forbidden: field is immutable"))
        .collect();
    if fields.is_empty() {
        return message;
    }
    format!("{object}{}", fields.join(", "))
}

/// Objects that are stored in a version cannot be read without it.
pub(super) fn dropped_version(wanted: &Manifest, live: &Value) -> Option<String> {
    let is_kept = |name: &&Value| crd_versions(&wanted.body).any(|it| it["name"] == **name);
    let dropped = items(&live["status"]["storedVersions"]).find(|name| !is_kept(name))?;
    wanted.id.is_crd().then(|| {
        format!(
            "it drops the version {}, which is stored: migrate its objects, and then take it out \
             of status.storedVersions",
            text(dropped)
        )
    })
}

/// Whether what is live is what is wanted, but for defaults.
fn is_within(wanted: &Value, live: &Value) -> bool {
    match wanted {
        Value::Null => true,
        Value::Object(map) => map.iter().all(|(key, it)| is_within(it, &live[key])),
        Value::Array(list) => {
            list.len() == items(live).count()
                && list.iter().zip(items(live)).all(|(a, b)| is_within(a, b))
        }
        _ => wanted == live,
    }
}
