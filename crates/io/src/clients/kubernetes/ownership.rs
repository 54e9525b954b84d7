//! Who manages an object, and the one write that makes it a component's.

use kube::api::{Patch, PatchParams};
use serde_json::{Map, Value, json};

use super::apply::OWN_PREFIX;
use super::manifests::{INVENTORY, OWN_MANAGERS, OWNER};
use super::objects::{items, text};
use super::{Error, Server};
use kedge_model::{FieldPath, FluxKind, ManagedBy, ObjectId, ReleaseName};

/// The field manager of a handover, and the inventory that the object is said to belong to from
/// then on. talosctl neither applies nor prunes an object of another inventory.
const KEDGE: &str = "kedge";
const COMPONENT: &str = "kedge/component";
const RELEASE_NAME: &str = "meta.helm.sh/release-name";
const RELEASE_NAMESPACE: &str = "meta.helm.sh/release-namespace";
const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
const ARGO_ID: &str = "argocd.argoproj.io/tracking-id";
const ARGO_INSTANCE: &str = "argocd.argoproj.io/instance";
const FLUX: [(FluxKind, &str); 2] = [
    (FluxKind::HelmRelease, "helm.toolkit.fluxcd.io"),
    (FluxKind::Kustomization, "kustomize.toolkit.fluxcd.io"),
];
const CONTROLLER: &str = "kube-controller-manager";
/// A controller may write an object between the read and the handover.
const TRIES: usize = 5;

/// Whose an object becomes.
#[derive(Clone, Copy)]
pub enum Heir<'a> {
    Release(ReleaseName<'a>),
    Component(&'a str),
}

pub(super) fn managed_by(object: &Value) -> ManagedBy {
    let metadata = &object["metadata"];
    let label = |key: &str| metadata["labels"][key].as_str().map(String::from);
    let annotation = |key: &str| metadata["annotations"][key].as_str().map(String::from);
    let managers: Vec<_> = writers(object).map(|it| text(&it["manager"])).collect();

    let by_argo = managers.iter().any(|name| name.starts_with("argocd-"));
    let application = annotation(ARGO_ID)
        .and_then(|id| Some(id.split_once(':')?.0.to_owned()))
        .or(label(ARGO_INSTANCE))
        .or(label("app.kubernetes.io/instance").filter(|_| by_argo));
    if let Some(application) = application {
        return ManagedBy::ArgoCd { application };
    }
    for (kind, group) in FLUX {
        if let Some(name) = label(&format!("{group}/name"))
            && let Some(namespace) = label(&format!("{group}/namespace"))
        {
            return ManagedBy::Flux {
                kind,
                namespace,
                name,
            };
        }
    }
    if let Some((name, namespace)) = annotation(RELEASE_NAME).zip(annotation(RELEASE_NAMESPACE)) {
        return ManagedBy::Release { namespace, name };
    }
    let component = managers.iter().find_map(|it| it.strip_prefix(OWN_PREFIX));
    if let Some(name) = annotation(COMPONENT).or(component.map(String::from)) {
        return ManagedBy::Component(name);
    }
    if metadata["annotations"][OWNER] == INVENTORY
        || managers.iter().any(|name| OWN_MANAGERS.contains(&&**name))
    {
        return ManagedBy::Talos;
    }
    // Kubernetes lists those that apply first, and then the oldest.
    let first = managers.into_iter().next();
    first.map_or(ManagedBy::Unknown, ManagedBy::FieldManager)
}

pub(super) fn was_taken_over(object: &Value) -> bool {
    object["metadata"]["annotations"][OWNER] == KEDGE
}

/// Whether it has all that its heir knows its own by, and names no other manager.
pub(super) fn belongs_to(object: &Value, heir: Heir) -> bool {
    match heir {
        Heir::Release(release) => {
            managed_by(object).is_release(release)
                && object["metadata"]["labels"][MANAGED_BY] == "Helm"
        }
        Heir::Component(name) => managed_by(object).is_component(name),
    }
}

/// Whether a path is that of a label or annotation which says whose an object is.
pub(super) fn is_ownership(path: &FieldPath) -> bool {
    matches!(&path.0[..], [top, _, key]
        if top == "metadata"
            && [COMPONENT, RELEASE_NAME, RELEASE_NAMESPACE, MANAGED_BY].contains(&&**key))
}

/// The entries of `managedFields` that stand for a tool or a person.
fn writers(object: &Value) -> impl Iterator<Item = &Value> {
    items(&object["metadata"]["managedFields"])
        .filter(|entry| entry["subresource"].is_null() && entry["manager"] != CONTROLLER)
}

/// The fields that others still have once `manager` has applied an object.
pub(super) fn leftovers(applied: &Value, manager: &str) -> Vec<FieldPath> {
    let is_own = |entry: &&Value| entry["manager"] == manager && entry["operation"] == "Apply";
    let own = writers(applied).find(is_own).unwrap_or(&Value::Null);
    let mut found = Vec::new();
    for entry in writers(applied).filter(|entry| !is_own(entry)) {
        let has_defaults = entry["operation"] != "Apply";
        let (theirs, own) = (&entry["fieldsV1"], &own["fieldsV1"]);
        walk(theirs, own, FieldPath::default(), has_defaults, &mut found);
    }
    found.retain(|path| path.0[0] != "metadata");
    found.sort();
    found.dedup();
    found
}

/// Whoever creates or updates an object is also given the fields that Kubernetes defaults. Those
/// are never items of a list, or data.
fn walk(
    theirs: &Value,
    own: &Value,
    at: FieldPath,
    has_defaults: bool,
    found: &mut Vec<FieldPath>,
) {
    for (key, inner) in theirs.as_object().into_iter().flatten() {
        let (path, is_item) = match key.split_once(':') {
            Some(("f", name)) => (at.join(name), false),
            Some(("k", keys)) => {
                let keys: Map<_, _> = serde_json::from_str(keys).unwrap_or_default();
                let keys: Vec<_> = keys.values().map(text).collect();
                (at.join(keys.join("/")), true)
            }
            _ => continue,
        };
        let is_leaf = inner.as_object().is_none_or(Map::is_empty);
        if own.get(key).is_some() || !(is_item || is_leaf) {
            walk(inner, &own[key], path, has_defaults, found);
        } else if is_item || !has_defaults || at.0 == ["data"] {
            found.push(path);
        }
    }
}

impl Server {
    /// Gives an object its heir's marks, and takes off those by which Argo CD, Flux, kubectl and
    /// Talos would prune it. Nothing but metadata changes.
    pub(crate) async fn hand_over(&self, id: &ObjectId, heir: Heir<'_>) -> Result<(), Error> {
        let Some((api, _)) = self.api_for(id).await? else {
            return Ok(());
        };
        let params = PatchParams {
            field_manager: Some(KEDGE.into()),
            ..PatchParams::default()
        };
        for _ in 0..TRIES {
            let live = self.get_metadata(id).await?;
            let Some(live) = live.filter(|live| !belongs_to(live, heir)) else {
                return Ok(());
            };
            let patch = Patch::Merge(handover(id, &live, heir));
            match self.send(api.patch(&id.name, &params, &patch)?).await {
                Err(error) if error.code() == Some(409) => {}
                written => return written.map(drop),
            }
        }
        Err(Error::Unexpected(
            "it changes faster than it can be taken over".into(),
        ))
    }
}

fn handover(id: &ObjectId, live: &Value, heir: Heir) -> Value {
    let (release, component) = match heir {
        Heir::Release(release) => (Some(release), None),
        Heir::Component(name) => (None, Some(name)),
    };
    let mut labels = json!({ARGO_INSTANCE: null, "applyset.kubernetes.io/part-of": null});
    for (_, group) in FLUX {
        labels[format!("{group}/name")] = Value::Null;
        labels[format!("{group}/namespace")] = Value::Null;
    }
    if release.is_some() {
        labels[MANAGED_BY] = "Helm".into();
    }
    let annotations = json!({
        OWNER: KEDGE,
        COMPONENT: component,
        RELEASE_NAME: release.map(|release| release.name),
        RELEASE_NAMESPACE: release.map(|release| release.namespace),
        ARGO_ID: null,
        "kubectl.kubernetes.io/last-applied-configuration": null,
    });

    // A field that its old manager still shared would stay when Git drops it.
    let was_released = release.is_some_and(|release| {
        let annotations = &live["metadata"]["annotations"];
        annotations[RELEASE_NAME] == release.name
            && annotations[RELEASE_NAMESPACE] == release.namespace
    });
    let stays = |entry: &&Value| {
        let is_heirs = match heir {
            Heir::Release(_) => {
                entry["manager"] == "helm" && (was_released || entry["operation"] == "Apply")
            }
            Heir::Component(name) => entry["manager"] == format!("{OWN_PREFIX}{name}"),
        };
        is_heirs || entry["subresource"] == "status" || entry["manager"] == CONTROLLER
    };
    let entries = items(&live["metadata"]["managedFields"]);
    let mut managers: Vec<_> = entries.filter(stays).cloned().collect();
    // Kubernetes takes an empty list for no change.
    managers.push(json!({
        "manager": KEDGE,
        "operation": "Update",
        "apiVersion": id.api_version,
        "fieldsType": "FieldsV1",
        "fieldsV1": {"f:metadata": {"f:annotations": {format!("f:{OWNER}"): {}}}},
    }));
    json!({"metadata": {
        "resourceVersion": live["metadata"]["resourceVersion"],
        "labels": labels,
        "annotations": annotations,
        "managedFields": managers,
    }})
}
