//! The brakes that people hold: observe mode, pauses, approvals and windows.

use kedge_model::*;

pub fn enforce(plan: &mut Plan, policy: &Policy, context: &PlanContext) {
    let window = policy.window.as_ref();
    let closed = window.filter(|window| !context.options.ignore_window && !window.is_open(context.now));
    let closed =
        closed.map(|window| format!("the window opens {}", window.next_opening(context.now).unwrap_or("never".into())));
    for change in &mut plan.changes {
        if let Some(wait) = brake(change, policy, context.options, closed.as_deref()) {
            change.next = wait;
        }
    }
}

fn brake(change: &Change, policy: &Policy, options: &RunOptions, closed: Option<&str>) -> Option<Next> {
    // A snapshot only reads.
    if change.action == Action::Snapshot {
        return None;
    }
    // A cluster is drafted in observe mode, and is to be marked in it.
    let is_adoption = change.action == Action::Adopt;
    let is_observed = |layer| options.observe_only || (policy.observed_layers.contains(&layer) && !is_adoption);
    let writes_mark = matches!(&change.next, Next::Ready(step) if step.writes_proxmox());
    if is_observed(change.object.layer()) || (writes_mark && is_observed(Layer::Proxmox)) {
        return Some(Blocker::Observing.because("the mode is `observe`"));
    }
    if options.paused {
        return Some(Blocker::Paused.because("kedge is paused; `kedge resume` goes on"));
    }
    // What a person has to fix anyway is the more useful thing to say.
    let approval =
        change.approval.as_ref().filter(|_| change.wait().is_none_or(|wait| wait.on != Blocker::Operator))?;
    let Approval { id, required_because, skips_window } = approval;
    let unapproved = match (required_because, change.impact) {
        _ if options.approved.contains(id) => None,
        (Some(required_because), _) if is_adoption => {
            (!options.adopt).then(|| (required_because.as_str(), "--adopt".into()))
        }
        (Some(required_because), _) => Some((required_because.as_str(), format!("--approve {id}"))),
        (_, Impact::Destructive) => {
            (!options.allow_destructive).then(|| ("it is destructive", "--allow-destroy".into()))
        }
        _ => (policy.approve_disruptive && !options.allow_disruptive).then(|| ("it is disruptive", "--yes".into())),
    };
    match unapproved {
        Some((why, flag)) => Some(
            Blocker::Approval
                .because(format!("{why}: run `kedge approve {id}`, or without a daemon `kedge apply {flag}`")),
        ),
        None => closed.filter(|_| !skips_window).map(|closed| Blocker::Window.because(closed)),
    }
}
