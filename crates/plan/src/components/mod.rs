//! The cluster's components: each brought to what Git wants once those that it needs are ready, repaired, and removed.

mod effects;
mod effort;
mod failure;
pub(super) mod fields;
mod forecast;
mod removal;
mod repair;
mod subject;
mod turn;

use std::collections::BTreeMap;

use subject::Subject;

use super::facts::Facts;
use kedge_base::problem::Problem;
use kedge_model::*;

const NO_HELM: &str = "helm is not on PATH";

/// What holds back the components that come after one.
type Holds<'a> = BTreeMap<&'a str, Wait>;

pub fn plan(facts: &Facts, plan: &mut Plan) {
    let (cluster, first_change) = (facts.cluster, plan.changes.len());
    let object = |name: &String| Object::Component(name.clone());
    plan.targets.extend(cluster.components.iter().map(|component| (object(&component.name), component.target.clone())));
    match facts.kubernetes().filter(|kubernetes| !kubernetes.nodes.is_empty()) {
        Some(kubernetes) => with_kubernetes(facts, kubernetes, plan),
        None if facts.members().any(|member| member.mark.joined) => {
            plan.unread.extend(cluster.components.iter().map(|component| object(&component.name)));
        }
        None => plan.changes.extend(cluster.components.iter().map(|component| {
            let next = Blocker::Turn.because("Kubernetes comes first");
            Change::safe(object(&component.name), Action::Create, fields::first(component), next)
                .caused_by(Cause::Commit)
        })),
    }
    if !facts.observed.has_helm {
        do_without_helm(facts, plan, first_change);
    }
}

fn with_kubernetes(facts: &Facts, kubernetes: &Kubernetes, plan: &mut Plan) {
    let (mut holds, mut subjects) = (Holds::new(), Vec::new());
    let declared = facts.cluster.components.iter().map(|component| &component.name);
    for name in declared.chain(kubernetes.marks.keys().filter(|name| facts.cluster.component(name).is_none())) {
        match &facts.observed.components[name] {
            Ok(live) => {
                let subject = Subject::new(facts, kubernetes, name, live);
                let hold = subject.component.and_then(|component| keep(&subject, component, &holds, plan));
                holds.extend(hold.map(|hold| (name.as_str(), hold)));
                subjects.push(subject);
            }
            Err(problem) => {
                plan.find(FindingKind::Unreadable, Object::Component(name.clone()), problem.clone());
                plan.unread.insert(Object::Component(name.clone()));
                holds.insert(name, Wait::new(Blocker::Health, format!("{name} cannot be read")));
            }
        }
    }
    subjects.iter().for_each(|subject| removal::plan(subject, &subjects, plan));
}

/// Plans for one declared component, and tells why those after it have to wait.
fn keep(subject: &Subject, component: &Component, holds: &Holds, plan: &mut Plan) -> Option<Wait> {
    let name = subject.name;
    if let Some(mark) = subject.mark.filter(|mark| mark.is_let_go(Some(component))) {
        let next = subject.step(Some(ComponentMark { let_go: true, ..mark.clone() }), Task::Record("let go"));
        let field = Field::new("manage", Some(Manage::Always), Manage::Once);
        plan.changes.extend((!mark.let_go).then(|| Change::safe(subject.object(), Action::Update, vec![field], next)));
        return None;
    }
    if let Some(mark) = subject.mark.filter(|mark| mark.has_release && mark.namespace != component.namespace) {
        plan.find(FindingKind::Refused, subject.object(), cannot_move(&mark.namespace));
        plan.unread.insert(subject.object());
        return Some(Wait::new(Blocker::Person, format!("{name} is refused")));
    }
    let change = effort::Course::of(subject, component).map(|course| course.plan(holds, plan));
    repair::plan(subject, change.is_none(), plan);
    let hold = match change.as_ref().map(Change::wait) {
        Some(Some(Wait { on: Blocker::Person, .. })) => Some((Blocker::Person, format!("{name} is held up"))),
        Some(_) => Some((Blocker::Turn, format!("{name} goes first"))),
        None => subject.ailment(subject.objects()).map(|why| (Blocker::Health, format!("{name} is not ready: {why}"))),
    };
    plan.changes.extend(change);
    hold.map(|(on, reason)| Wait::new(on, reason))
}

pub fn cannot_move(namespace: &str) -> Problem {
    Problem::new(format!("the namespace ({namespace}) of an installed release cannot change"))
        .hint("restore it; to change it, remove the component from the cluster, then add it again")
}

/// Says it once for the cluster, and holds only what needs helm.
fn do_without_helm(facts: &Facts, plan: &mut Plan, first_change: usize) {
    let has_chart = |object: &Object| matches!(object, Object::Component(name) if facts.cluster.component(name).is_some_and(|it| it.release.is_some()));
    let mut is_needed = false;
    for change in &mut plan.changes[first_change..] {
        let needs_helm = match &change.next {
            Next::Ready(step) => matches!(&**step, Step::Component(work) if work.task.needs_helm()),
            Next::Waits(wait) => {
                let is_first = wait.on == Blocker::Turn && change.action == Action::Create && has_chart(&change.object);
                is_first || wait.reason == NO_HELM
            }
        };
        if needs_helm {
            (change.next, is_needed) = (Blocker::Person.because(NO_HELM), true);
        }
    }
    if is_needed || facts.cluster.components.iter().any(|component| component.release.is_some()) {
        let problem = Problem::new("helm is not on PATH, so no chart can be installed, upgraded or removed")
            .hint("install helm 3 or 4 where kedge runs; everything else goes on meanwhile");
        let kind = if is_needed { FindingKind::Refused } else { FindingKind::Notice };
        plan.find(kind, Object::Cluster(facts.cluster.name.clone()), problem);
    }
}
