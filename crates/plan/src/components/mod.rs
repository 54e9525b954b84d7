//! The cluster's components: each brought to what Git wants once those that it needs are ready, repaired, and removed.

mod effects;
mod failure;
pub(super) mod fields;
mod forecast;
mod operation;
mod queue;
mod removal;
mod repair;
mod view;

use std::collections::BTreeMap;

use view::ComponentView;

use super::view::ClusterView;
use kedge_base::problem::Problem;
use kedge_model::*;

const NO_HELM: &str = "helm is not on PATH";

/// What holds back the components that come after one.
type BlockedDependencies<'a> = BTreeMap<&'a str, Wait>;

pub fn plan(cluster_view: &ClusterView, plan: &mut Plan) {
    let (cluster, first_change) = (cluster_view.cluster, plan.changes.len());
    let object = |name: &String| Object::Component(name.clone());
    plan.targets.extend(cluster.components.iter().map(|component| (object(&component.name), component.target.clone())));
    match cluster_view.kubernetes().filter(|kubernetes| !kubernetes.nodes.is_empty()) {
        Some(kubernetes) => with_kubernetes(cluster_view, kubernetes, plan),
        None if cluster_view.members().any(|member| member.mark.joined) => {
            plan.unread.extend(cluster.components.iter().map(|component| object(&component.name)));
        }
        None => plan.changes.extend(cluster.components.iter().map(|component| {
            let next = Blocker::Queued.because("Kubernetes comes first");
            Change::safe(object(&component.name), Action::Create, fields::first(component), next)
                .caused_by(Cause::Commit)
        })),
    }
    if !cluster_view.observed.has_helm {
        do_without_helm(cluster_view, plan, first_change);
    }
}

fn with_kubernetes(cluster_view: &ClusterView, kubernetes: &KubernetesState, plan: &mut Plan) {
    let (mut blocked, mut views) = (BlockedDependencies::new(), Vec::new());
    let declared = cluster_view.cluster.components.iter().map(|component| &component.name);
    for name in declared.chain(kubernetes.marks.keys().filter(|name| cluster_view.cluster.component(name).is_none())) {
        match &cluster_view.observed.components[name] {
            Ok(live) => {
                let view = ComponentView::new(cluster_view, kubernetes, name, live);
                let hold = view.component.and_then(|component| plan_component(&view, component, &blocked, plan));
                blocked.extend(hold.map(|hold| (name.as_str(), hold)));
                views.push(view);
            }
            Err(problem) => {
                plan.find(FindingKind::Unreadable, Object::Component(name.clone()), problem.clone());
                plan.unread.insert(Object::Component(name.clone()));
                blocked.insert(name, Wait::new(Blocker::Health, format!("{name} cannot be read")));
            }
        }
    }
    views.iter().for_each(|view| removal::plan(view, &views, plan));
}

/// Plans for one declared component, and tells why those after it have to wait.
fn plan_component(
    view: &ComponentView,
    component: &Component,
    blocked: &BlockedDependencies,
    plan: &mut Plan,
) -> Option<Wait> {
    let name = view.name;
    if let Some(mark) = view.mark.filter(|mark| mark.is_let_go(Some(component))) {
        let next = view.step(Some(ComponentMark { let_go: true, ..mark.clone() }), ComponentAction::Record("let go"));
        let field = Field::new("manage", Some(Manage::Always), Manage::Once);
        plan.changes.extend((!mark.let_go).then(|| Change::safe(view.object(), Action::Update, vec![field], next)));
        return None;
    }
    if let Some(mark) = view.mark.filter(|mark| mark.has_release && mark.namespace != component.namespace) {
        plan.find(FindingKind::Refused, view.object(), cannot_move(&mark.namespace));
        plan.unread.insert(view.object());
        return Some(Wait::new(Blocker::Operator, format!("{name} is refused")));
    }
    let change = operation::ComponentRollout::of(view, component).map(|rollout| rollout.plan(blocked, plan));
    repair::plan(view, change.is_none(), plan);
    let hold = match change.as_ref().map(Change::wait) {
        Some(Some(Wait { on: Blocker::Operator, .. })) => Some((Blocker::Operator, format!("{name} is held up"))),
        Some(_) => Some((Blocker::Queued, format!("{name} goes first"))),
        None => {
            view.unhealthy_reason(view.objects()).map(|why| (Blocker::Health, format!("{name} is not ready: {why}")))
        }
    };
    plan.changes.extend(change);
    hold.map(|(on, reason)| Wait::new(on, reason))
}

pub fn cannot_move(namespace: &str) -> Problem {
    Problem::new(format!("the namespace ({namespace}) of an installed release cannot change"))
        .hint("restore it; to change it, remove the component from the cluster, then add it again")
}

/// Says it once for the cluster, and holds only what needs helm.
fn do_without_helm(cluster_view: &ClusterView, plan: &mut Plan, first_change: usize) {
    let has_chart = |object: &Object| matches!(object, Object::Component(name) if cluster_view.cluster.component(name).is_some_and(|it| it.release.is_some()));
    let mut is_needed = false;
    for change in &mut plan.changes[first_change..] {
        let needs_helm = match &change.next {
            Next::Ready(step) => {
                matches!(&**step, Step::Component(component_step) if component_step.action.needs_helm())
            }
            Next::Waits(wait) => {
                let is_first =
                    wait.on == Blocker::Queued && change.action == Action::Create && has_chart(&change.object);
                is_first || wait.reason == NO_HELM
            }
        };
        if needs_helm {
            (change.next, is_needed) = (Blocker::Operator.because(NO_HELM), true);
        }
    }
    if is_needed || cluster_view.cluster.components.iter().any(|component| component.release.is_some()) {
        let problem = Problem::new("helm is not on PATH, so no chart can be installed, upgraded or removed")
            .hint("install helm 3 or 4 where kedge runs; everything else goes on meanwhile");
        let kind = if is_needed { FindingKind::Refused } else { FindingKind::Notice };
        plan.find(kind, Object::Cluster(cluster_view.cluster.name.clone()), problem);
    }
}
