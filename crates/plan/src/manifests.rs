//! Talos's bootstrap manifests. A node only creates the objects that are missing, so kedge applies
//! the rest.

use std::net::Ipv4Addr;

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Approval, BootstrapObject, CarriedState, Cause, Change, Field, FindingKind, Impact,
    KubernetesStep, ManifestDifference, Manifests, Next, Object, Plan, Seen, Step,
};

use crate::components::rivals;
use crate::diff::NodeDiff;
use crate::versions;
use crate::view::ClusterView;

type Difference = (BootstrapObject, ManifestDifference);

pub fn plan(view: &ClusterView, diffs: &[NodeDiff], carried: &mut CarriedState) -> Plan {
    let mut plan = Plan::default();
    // What the control planes render now is about to be replaced.
    let is_changing = versions::is_upgrade_under_way(view)
        || diffs.iter().any(|diff| {
            diff.node.is_control_plane() && (diff.config.is_some() || diff.pending_image.is_some())
        });
    let (manifests, server) = match (&view.observed.manifests, view.kubernetes()) {
        (Seen::Known(manifests), Some(kubernetes)) if !is_changing => {
            (manifests, kubernetes.server)
        }
        (unread, _) => {
            if let Seen::Unknown(why) = unread {
                plan.find(FindingKind::Unreadable, Object::Manifests, why.clone());
            }
            plan.unread.insert(Object::Manifests);
            return plan;
        }
    };
    let before = std::mem::replace(&mut carried.manifests, manifests.digests.clone());
    let mut contested = Vec::new();
    for found @ (object, difference) in differences(view, manifests) {
        let key = object.key.text();
        // Talos leaves an object to whoever has deleted or edited it, for as long as its manifest
        // stays the same.
        let is_rewritten = !before.is_empty() && before.get(&key) != manifests.digests.get(&key);
        let is_contested = is_rewritten
            && matches!(
                difference,
                ManifestDifference::Deleted | ManifestDifference::Contested(_)
            );
        if is_contested {
            contested.push(found);
        } else {
            report(found, &mut plan);
        }
        // Until it is applied, it goes on counting as rewritten.
        if is_contested || *difference == ManifestDifference::Refused {
            let digest = before.get(&key).cloned().unwrap_or_default();
            carried.manifests.insert(key, digest);
        }
    }

    let mut push =
        |action, impact, fields: Vec<Field>, required_because: Option<&str>, next: Next| {
            let names = fields.iter().map(|field| field.name.as_str());
            let digests = manifests.digests.values().map(String::as_str);
            let mut approval = Approval::new(
                [&view.cluster.name, "manifests"]
                    .into_iter()
                    .chain(names)
                    .chain(digests),
            );
            approval.required_because = required_because.map(String::from);
            let next = view.check_queue_is_open(None).and(next);
            let change = Change::new(Object::Manifests, action, impact, fields, next)
                .with_approval(Some(approval));
            plan.changes.push(change.queued().caused_by(Cause::Commit));
        };
    if let Some(step) = apply_own(view, manifests, server) {
        push(
            Action::Update,
            Impact::Disruptive,
            own(view, manifests).map(field).collect(),
            None,
            Ok(step),
        );
    }
    if !contested.is_empty() {
        let objects = contested.iter().map(|(object, _)| object.clone()).collect();
        let step = KubernetesStep::ApplyManifests {
            server,
            objects,
            has_inventory: manifests.has_inventory,
        };
        let fields = contested.into_iter().map(field).collect();
        push(
            Action::Replace,
            Impact::Disruptive,
            fields,
            Some("this undoes what someone else has done"),
            Ok(step.into()),
        );
    }
    let keys: Vec<_> = manifests
        .unrendered
        .iter()
        .filter(|key| !key.holds_data() && !rivals::is_wanted(view, key))
        .cloned()
        .collect();
    if !keys.is_empty() {
        let fields = keys
            .iter()
            .map(|key| Field::removed(key.to_string(), "in no manifest"))
            .collect();
        push(
            Action::Remove,
            Impact::Destructive,
            fields,
            None,
            rivals::check_charts_are_known(view)
                .map(|()| KubernetesStep::PruneManifests { server, keys }.into()),
        );
    }
    plan.changes.extend(unlist(manifests, server));
    plan
}

/// talosctl would prune such an object, or stop at it. While a manifest still holds the
/// object its key stays, since that keeps the nodes from creating it.
fn unlist(manifests: &Manifests, server: Ipv4Addr) -> Option<Change> {
    let keys = manifests.taken_over.clone();
    let field = |key| {
        Field::new(
            ToString::to_string(key),
            Some("in Talos's inventory"),
            "not listed",
        )
    };
    let fields: Vec<_> = keys.iter().map(field).collect();
    let step = KubernetesStep::UnlistManifests { server, keys };
    (!fields.is_empty()).then(|| {
        Change::safe(Object::Manifests, Action::Release, fields, Ok(step.into()))
            .caused_by(Cause::Commit)
    })
}

/// What a component has is the component's to put right.
fn differences<'a>(view: &ClusterView, manifests: &'a Manifests) -> Vec<&'a Difference> {
    let all = manifests.differences.iter();
    all.filter(|(object, _)| !rivals::is_held(view, &object.key))
        .collect()
}

/// Says why an object that differs is left as it is.
fn report((object, difference): &Difference, plan: &mut Plan) {
    let key = &object.key;
    let (kind, problem) = match difference {
        ManifestDifference::Missing | ManifestDifference::Changed => return,
        // A Job is often deleted once it is done.
        ManifestDifference::Deleted if key.kind == "Job" => return,
        ManifestDifference::Deleted => {
            let hint = format!(
                "to have it back, remove the key `{}` from the ConfigMap \
                 kube-system/talos-bootstrap-manifests-inventory; otherwise take it out of the config",
                key.text()
            );
            (
                FindingKind::Notice,
                Problem::new(format!(
                    "{key} has been deleted, and Talos does not make it again"
                ))
                .hint(hint),
            )
        }
        ManifestDifference::Contested(rival) => (
            FindingKind::Notice,
            Problem::new(format!(
                "{key} differs from its manifest, and is left to {rival}"
            )),
        ),
        ManifestDifference::Unserved => (
            FindingKind::Notice,
            Problem::new(format!("{key} cannot be made until its kind is served")),
        ),
        ManifestDifference::Refused => {
            let hint = "fix the manifest; or, if it changes an immutable field, delete the object";
            (
                FindingKind::Refused,
                Problem::new(format!("Kubernetes refuses {key} as its manifest has it")).hint(hint),
            )
        }
    };
    plan.find(kind, Object::Manifests, problem);
}

/// The objects that differ, and that nobody else has touched.
pub fn own<'a>(
    view: &ClusterView,
    manifests: &'a Manifests,
) -> impl Iterator<Item = &'a Difference> + use<'a> {
    let differences = differences(view, manifests).into_iter();
    differences.filter(|(_, difference)| {
        matches!(
            difference,
            ManifestDifference::Missing | ManifestDifference::Changed
        )
    })
}

/// The step that applies those, if there are any.
pub fn apply_own(view: &ClusterView, manifests: &Manifests, server: Ipv4Addr) -> Option<Step> {
    let objects: Vec<_> = own(view, manifests)
        .map(|(object, _)| object.clone())
        .collect();
    if objects.is_empty() {
        return None;
    }
    Some(
        KubernetesStep::ApplyManifests {
            server,
            objects,
            has_inventory: manifests.has_inventory,
        }
        .into(),
    )
}

fn field((object, difference): &Difference) -> Field {
    let live = match difference {
        ManifestDifference::Missing => None,
        ManifestDifference::Deleted => Some("deleted".to_owned()),
        ManifestDifference::Contested(rival) => Some(format!("as {rival} has it")),
        ManifestDifference::Changed
        | ManifestDifference::Unserved
        | ManifestDifference::Refused => Some("as it was".to_owned()),
    };
    Field::new(object.key.to_string(), live, "as its manifest has it")
}
