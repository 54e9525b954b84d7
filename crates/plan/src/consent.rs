//! The brakes that people hold: observe mode, pauses, approvals and windows.

use kedge_model::*;

pub fn enforce(plan: &mut Plan, policy: &Policy, controls: &Controls) {
    let window = policy.window.as_ref();
    let closed = window.filter(|window| !controls.orders.ignore_window && !window.is_open(controls.now));
    let closed = closed
        .map(|window| format!("the window opens {}", window.next_opening(controls.now).unwrap_or("never".into())));
    for change in &mut plan.changes {
        if let Some(wait) = brake(change, policy, controls.orders, closed.as_deref()) {
            change.next = wait;
        }
    }
}

fn brake(change: &Change, policy: &Policy, orders: &Orders, closed: Option<&str>) -> Option<Next> {
    // A snapshot only reads.
    if change.action == Action::Snapshot {
        return None;
    }
    // A cluster is drafted in observe mode, and is to be marked in it.
    let is_adoption = change.action == Action::Adopt;
    let is_observed = |layer| orders.observe_only || (policy.observed_layers.contains(&layer) && !is_adoption);
    let writes_mark = matches!(&change.next, Next::Ready(step) if step.writes_proxmox());
    if is_observed(change.object.layer()) || (writes_mark && is_observed(Layer::Proxmox)) {
        return Some(Blocker::Observing.because("the mode is `observe`"));
    }
    if orders.paused {
        return Some(Blocker::Paused.because("kedge is paused; `kedge resume` goes on"));
    }
    // What a person has to mend anyway is the more useful thing to say.
    let gate = change.gate.as_ref().filter(|_| change.wait().is_none_or(|wait| wait.on != Blocker::Person))?;
    let Gate { id, because, urgent } = gate;
    let unapproved = match (because, change.impact) {
        _ if orders.approved.contains(id) => None,
        (Some(because), _) if is_adoption => (!orders.adopt).then(|| (because.as_str(), "--adopt".into())),
        (Some(because), _) => Some((because.as_str(), format!("--approve {id}"))),
        (_, Impact::Destructive) => {
            (!orders.allow_destructive).then(|| ("it is destructive", "--allow-destroy".into()))
        }
        _ => (policy.approve_disruptive && !orders.allow_disruptive).then(|| ("it is disruptive", "--yes".into())),
    };
    match unapproved {
        Some((why, flag)) => Some(
            Blocker::Approval
                .because(format!("{why}: run `kedge approve {id}`, or without a daemon `kedge apply {flag}`")),
        ),
        None => closed.filter(|_| !urgent).map(|closed| Blocker::Window.because(closed)),
    }
}
