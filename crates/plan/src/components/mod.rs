//! The cluster's components: each brought to what Git wants once those that it needs are ready,
//! repaired, and removed.

mod crds;
mod effects;
mod failure;
pub(super) mod fields;
mod forecast;
mod ignore_rules;
mod marks;
mod operation;
mod queue;
mod refusals;
mod removal;
mod repair;
pub(super) mod rivals;
pub(super) mod staging;
mod view;

use std::collections::BTreeMap;

use view::ComponentView;

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Blocker, Cause, Change, Cluster, Component, ComponentAction, ComponentMark, Field,
    FindingKind, Health, KubernetesState, Manage, Object, Operator, Plan, Queued, Step, Wait,
};

use crate::view::ClusterView;

/// What holds back the components that come after one.
type BlockedDependencies<'a> = BTreeMap<&'a str, Wait>;

/// `earlier` tells which nodes are being changed.
pub fn plan(cluster_view: &ClusterView, earlier: &[Change]) -> Plan {
    let mut plan = Plan::default();
    let components = &cluster_view.cluster.components;
    let object = |component: &Component| Object::Component(component.name.clone());
    plan.targets.extend(
        components
            .iter()
            .map(|component| (object(component), component.target.clone())),
    );
    if let Some(kubernetes) = cluster_view
        .kubernetes()
        .filter(|kubernetes| !kubernetes.nodes.is_empty())
    {
        plan_in_kubernetes(cluster_view, kubernetes, earlier, &mut plan);
    } else if cluster_view.managed_nodes().any(|node| node.mark.joined) {
        plan.unread.extend(components.iter().map(object));
    } else {
        for component in components {
            let change = Change::safe(
                object(component),
                Action::Create,
                fields::first(component),
                Err(Queued::Kubernetes.into()),
            );
            plan.changes.push(change.caused_by(Cause::Commit));
        }
    }
    if !cluster_view.observed.has_helm {
        do_without_helm(cluster_view.cluster, &mut plan);
    }
    plan
}

fn plan_in_kubernetes(
    cluster_view: &ClusterView,
    kubernetes: &KubernetesState,
    earlier: &[Change],
    plan: &mut Plan,
) {
    let mut blocked = BlockedDependencies::new();
    let mut views = Vec::new();
    let declared = cluster_view
        .cluster
        .components
        .iter()
        .map(|component| &component.name);
    let removed = kubernetes
        .marks
        .keys()
        .filter(|name| cluster_view.cluster.component(name).is_none());
    for name in declared.chain(removed) {
        let live = match &cluster_view.observed.components[name] {
            Ok(live) => live,
            Err(problem) => {
                plan.find(
                    FindingKind::Unreadable,
                    Object::Component(name.clone()),
                    problem.clone(),
                );
                plan.unread.insert(Object::Component(name.clone()));
                blocked.insert(name, Health::ComponentUnreadable(name.clone()).into());
                continue;
            }
        };
        let view = ComponentView::new(cluster_view, kubernetes, name, live);
        if let Some(component) = view.component
            && let Err(wait) = plan_component(&view, component, &blocked, earlier, plan)
        {
            blocked.insert(name, wait);
        }
        views.push(view);
    }
    for view in &views {
        if let Some(change) = removal::change(view, &views, &plan.changes) {
            plan.changes.push(change.caused_by(Cause::Commit));
        }
    }
}

/// Plans for one declared component. Fails with the wait for those that come after it, unless it is
/// ready.
fn plan_component(
    view: &ComponentView,
    component: &Component,
    blocked: &BlockedDependencies,
    earlier: &[Change],
    plan: &mut Plan,
) -> Result<(), Wait> {
    let name = view.name.to_owned();
    if let Some(mark) = view.mark.filter(|mark| mark.is_let_go(Some(component))) {
        if !mark.let_go {
            let step = view.step(
                Some(ComponentMark {
                    let_go: true,
                    ..mark.clone()
                }),
                ComponentAction::Record("let go"),
            );
            let field = Field::new("manage", Some(Manage::Always), Manage::Once);
            plan.changes.push(Change::safe(
                view.object(),
                Action::Update,
                vec![field],
                Ok(step),
            ));
        }
        return Ok(());
    }
    if let Some(mark) = view
        .mark
        .filter(|mark| mark.has_release && mark.namespace != component.namespace)
    {
        plan.find(
            FindingKind::Refused,
            view.object(),
            cannot_move(&mark.namespace),
        );
        plan.unread.insert(view.object());
        return Err(Operator::ComponentRefused(name).into());
    }
    let change = operation::ComponentRollout::of(view, component).map(|rollout| {
        rollout
            .plan(blocked, earlier, plan)
            .caused_by(rollout.cause())
    });
    rivals::report(view, plan);
    plan.append(repair::plan(view, change.is_none()));
    let Some(change) = change else {
        ignore_rules::report_unused(view, component, plan);
        return match view.unhealthy_reason(view.objects()) {
            Some(why) => Err(Health::ComponentNotReady { name, why }.into()),
            None => Ok(()),
        };
    };
    let is_stuck = change.blocker() == Some(Blocker::Operator);
    plan.changes.push(change);
    Err(if is_stuck {
        Operator::ComponentStuck(name).into()
    } else {
        Queued::Behind(name).into()
    })
}

pub fn cannot_move(namespace: &str) -> Problem {
    Problem::new(format!(
        "the namespace ({namespace}) of an installed release cannot change"
    ))
    .hint("restore it; to change it, remove the component from the cluster, then add it again")
}

/// Says it once for the cluster, and holds only what needs helm.
fn do_without_helm(cluster: &Cluster, plan: &mut Plan) {
    let with_charts = cluster
        .components
        .iter()
        .filter(|component| component.release.is_some());
    let with_charts: Vec<_> = with_charts
        .map(|component| Object::Component(component.name.clone()))
        .collect();
    let mut is_needed = false;
    for change in &mut plan.changes {
        let needs_helm = match &change.next {
            Ok(Step::Component(step)) => step.action.needs_helm(),
            Err(Wait::Queued(_)) => {
                change.action == Action::Create && with_charts.contains(&change.object)
            }
            Err(Wait::Operator(Operator::NoHelm)) => true,
            _ => false,
        };
        if needs_helm {
            change.next = Err(Operator::NoHelm.into());
            is_needed = true;
        }
    }
    if is_needed || !with_charts.is_empty() {
        let problem =
            Problem::new("helm is not on PATH, so no chart can be installed, upgraded or removed")
                .hint("install helm 3 or 4 where kedge runs; everything else goes on meanwhile");
        let kind = if is_needed {
            FindingKind::Refused
        } else {
            FindingKind::Notice
        };
        plan.find(kind, Object::Cluster(cluster.name.clone()), problem);
    }
}
