//! An `ignore` rule that matches nothing is most likely misspelt.

use serde_json::Value;

use super::view::ComponentView;
use kedge_base::problem::Problem;
use kedge_model::{Component, FieldPath, FindingKind, Ignore, ObjectId, Plan};

/// For a component that has reached its target, so that all its objects are known.
pub fn report_unused(view: &ComponentView, component: &Component, plan: &mut Plan) {
    if view.live.crds.unread.is_some() {
        return;
    }
    let release = view.release().filter(|_| component.release.is_some());
    let released = release.iter().flat_map(|it| &it.contents.manifests);
    let manifests: Vec<_> = component.manifests().chain(released).collect();
    let crds = view.live.crds.record.iter().flat_map(|it| &it.objects);
    let crds: Vec<&ObjectId> = crds.map(|crd| &crd.id).collect();
    for rule in &component.ignore {
        // Their fields are not at hand.
        if (rule.kind.is_some() || rule.name.is_some()) && crds.iter().any(|id| rule.covers(id)) {
            continue;
        }
        let covered: Vec<_> = manifests.iter().filter(|it| rule.covers(&it.id)).collect();
        let is_unset = |path: &&FieldPath| !covered.iter().any(|it| has(&it.body, &path.0));
        let problem = if covered.is_empty() {
            let subject = subject(rule);
            Problem::new(format!("the `ignore` rule for {subject} matches no object"))
                .hint("correct its `kind` or `name`, or remove it")
        } else if let Some(path) = rule.fields.iter().find(is_unset) {
            let subject = subject(rule);
            Problem::new(format!(
                "the `ignore` rule for {subject} matches no field {path}"
            ))
            .hint("correct it, or remove it: a field that Git does not set is never drift")
        } else {
            continue;
        };
        plan.find(FindingKind::Notice, view.object(), problem);
    }
}

fn subject(rule: &Ignore) -> String {
    match (&rule.kind, &rule.name) {
        (Some(kind), Some(name)) => format!("{kind}/{name}"),
        (Some(one), None) | (None, Some(one)) => one.clone(),
        (None, None) => "every object".into(),
    }
}

fn has(value: &Value, path: &[String]) -> bool {
    if path.is_empty() {
        return true;
    }
    let leads_on =
        |key: &str, child| FieldPath::below(path, key).is_some_and(|rest| has(child, rest));
    match value {
        Value::Object(map) => map.iter().any(|(key, child)| leads_on(key, child)),
        Value::Array(list) => {
            (list.iter().enumerate()).any(|(at, it)| leads_on(&at.to_string(), it))
        }
        _ => false,
    }
}
