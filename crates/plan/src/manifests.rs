//! Talos's bootstrap manifests. A node only creates the objects that are missing, so kedge applies the rest.

use super::diff::NodeDiff;
use super::view::ClusterView;
use kedge_base::problem::Problem;
use kedge_model::*;

pub fn plan(view: &ClusterView, diffs: &[NodeDiff], plan: &mut Plan) {
    let is_changing =
        |diff: &NodeDiff| diff.member.is_control_plane() && (diff.config.is_some() || diff.image.is_some());
    let is_upgrading = view.members().any(|member| member.mark.upgrading_to.is_some());
    let (manifests, server) = match (&view.observed.manifests, view.kubernetes()) {
        // What the control planes render now is about to be replaced.
        (Seen::Known(manifests), Some(kubernetes)) if !is_upgrading && !diffs.iter().any(is_changing) => {
            (manifests, kubernetes.server)
        }
        (unread, _) => {
            if let Seen::Unknown(why) = unread {
                plan.find(FindingKind::Unreadable, Object::Manifests, why.clone());
            }
            plan.unread.insert(Object::Manifests);
            return;
        }
    };
    let before = &view.context.record.carried.manifests;
    plan.carried.manifests = manifests.digests.clone();
    let mut contested = Vec::new();
    for (object, difference) in &manifests.differences {
        let key = object.key.text();
        let is_rewritten = !before.is_empty() && before.get(&key) != manifests.digests.get(&key);
        match difference {
            ManifestDifference::Missing | ManifestDifference::Changed => {}
            ManifestDifference::Deleted | ManifestDifference::Contested(_) if is_rewritten => {
                // Until it is applied, it goes on counting as rewritten.
                plan.carried.manifests.insert(key.clone(), before.get(&key).cloned().unwrap_or_default());
                contested.push((object, difference));
            }
            // Talos leaves an object to whoever has deleted or edited it, for as long as its manifest stays the same.
            // A Job is often deleted once it is done.
            ManifestDifference::Deleted if object.key.kind == "Job" => {}
            ManifestDifference::Deleted => {
                let problem =
                    Problem::new(format!("{} has been deleted, and Talos does not make it again", object.key));
                let hint = format!(
                    "to have it back, remove the key `{key}` from the ConfigMap \
                     kube-system/talos-bootstrap-manifests-inventory; otherwise take it out of the config"
                );
                plan.find(FindingKind::Notice, Object::Manifests, problem.hint(hint));
            }
            ManifestDifference::Contested(rival) => {
                let problem = Problem::new(format!("{} differs from its manifest, and is left to {rival}", object.key));
                plan.find(FindingKind::Notice, Object::Manifests, problem);
            }
            ManifestDifference::Unserved => {
                let problem = Problem::new(format!("{} cannot be made until its kind is served", object.key));
                plan.find(FindingKind::Notice, Object::Manifests, problem);
            }
            ManifestDifference::Refused => {
                let problem = Problem::new(format!("Kubernetes refuses {} as its manifest has it", object.key));
                let hint = "fix the manifest; or, if it changes an immutable field, delete the object";
                plan.carried.manifests.insert(key.clone(), before.get(&key).cloned().unwrap_or_default());
                plan.find(FindingKind::Refused, Object::Manifests, problem.hint(hint));
            }
        }
    }
    let mut push = |action, impact, fields: Vec<Field>, required_because: Option<&str>, step: Step| {
        let names = fields.iter().map(|field| field.name.as_str());
        let all = manifests.digests.values().map(String::as_str);
        let agreed = [&view.cluster.name, "manifests"].into_iter().chain(names).chain(all);
        let approval = Approval { required_because: required_because.map(String::from), ..Approval::new(agreed) };
        let change = Change::safe(Object::Manifests, action, fields, view.queue_closed().unwrap_or(step.into()));
        plan.changes.push(change.risky(impact, Some(approval)).caused_by(Cause::Commit));
    };
    if let Some(step) = apply_own(manifests, server) {
        push(
            Action::Update,
            Impact::Disruptive,
            own(manifests).map(|(object, it)| field(object, it)).collect(),
            None,
            step,
        );
    }
    if !contested.is_empty() {
        let fields = contested.iter().map(|(object, difference)| field(object, difference)).collect();
        let objects = contested.into_iter().map(|(object, _)| object.clone()).collect();
        let step = Step::ApplyManifests { server, objects, has_inventory: manifests.has_inventory };
        push(Action::Replace, Impact::Disruptive, fields, Some("this undoes what someone else has done"), step);
    }
    let prunable: Vec<_> = manifests.unrendered.iter().filter(|key| !key.holds_data()).cloned().collect();
    if !prunable.is_empty() {
        let fields = prunable.iter().map(|key| Field::removed(key.to_string(), "in no manifest")).collect();
        push(Action::Remove, Impact::Destructive, fields, None, Step::PruneManifests { server, keys: prunable });
    }
}

fn own(manifests: &Manifests) -> impl Iterator<Item = &(BootstrapObject, ManifestDifference)> {
    manifests
        .differences
        .iter()
        .filter(|(_, it)| matches!(it, ManifestDifference::Missing | ManifestDifference::Changed))
}

/// The step for the objects that differ, and that nobody else has touched.
pub fn apply_own(manifests: &Manifests, server: std::net::Ipv4Addr) -> Option<Step> {
    let objects: Vec<_> = own(manifests).map(|(object, _)| object.clone()).collect();
    (!objects.is_empty()).then_some(Step::ApplyManifests { server, objects, has_inventory: manifests.has_inventory })
}

fn field(object: &BootstrapObject, difference: &ManifestDifference) -> Field {
    let live = match difference {
        ManifestDifference::Missing => None,
        ManifestDifference::Deleted => Some("deleted".to_owned()),
        ManifestDifference::Contested(rival) => Some(format!("as {rival} has it")),
        ManifestDifference::Changed | ManifestDifference::Unserved | ManifestDifference::Refused => {
            Some("as it was".to_owned())
        }
    };
    Field::new(object.key.to_string(), live, "as its manifest has it")
}
