//! What only a person can allow: observe mode, pauses, approvals and windows. It is applied to
//! every change, last.

use kedge_model::{
    Action, Approval, Blocker, Change, Chore, Impact, Layer, Plan, PlanContext, Policy, RunOptions,
    Step, Wait,
};

pub fn enforce(plan: &mut Plan, policy: &Policy, context: &PlanContext) {
    let window = check_window_is_open(policy, context);
    for change in plan.changes.iter_mut().chain(&mut plan.pulls) {
        if let Err(wait) = check_consent(change, policy, context.options, &window) {
            change.next = Err(wait);
        }
    }
}

/// Only steps that are ready are held, so that a standby still shows what its leader waits for.
pub fn hold_without_lease(plan: &mut Plan, options: &RunOptions) {
    let Some(reason) = &options.no_lease else {
        return;
    };
    for change in plan.changes.iter_mut().chain(&mut plan.pulls) {
        if change.next.is_ok() && change.action != Action::Snapshot {
            change.next = Err(reason.clone().into());
        }
    }
}

fn check_consent(
    change: &Change,
    policy: &Policy,
    options: &RunOptions,
    window: &Result<(), Wait>,
) -> Result<(), Wait> {
    // A snapshot only reads.
    if change.action == Action::Snapshot {
        return Ok(());
    }
    check_mode_is_enforce(change, policy, options)?;
    check_not_paused(options)?;
    let Some(approval) = &change.approval else {
        return Ok(());
    };
    // What a person has to fix anyway is the more useful thing to say.
    if change.blocker() == Some(Blocker::Operator) {
        return Ok(());
    }
    check_approved(change, approval, policy, options)?;
    if approval.skips_window || options.urgent.contains(&approval.id) {
        return Ok(());
    }
    window.clone()
}

fn check_mode_is_enforce(
    change: &Change,
    policy: &Policy,
    options: &RunOptions,
) -> Result<(), Wait> {
    let writes_proxmox = change.next.as_ref().is_ok_and(Step::writes_proxmox);
    let is_observe_only = policy.observe_only_layers.contains(&change.object.layer())
        || (writes_proxmox && policy.observe_only_layers.contains(&Layer::Proxmox));
    // `kedge adopt` drafts a cluster with `mode: observe`, so its adoption must go through in that
    // mode.
    if options.observe_only || (is_observe_only && change.action != Action::Adopt) {
        return Err(Wait::Observing);
    }
    Ok(())
}

fn check_not_paused(options: &RunOptions) -> Result<(), Wait> {
    if options.paused {
        return Err(Wait::Paused);
    }
    if let Some(name) = &options.paused_cluster {
        return Err(Wait::ClusterPaused(name.clone()));
    }
    Ok(())
}

fn check_approved(
    change: &Change,
    approval: &Approval,
    policy: &Policy,
    options: &RunOptions,
) -> Result<(), Wait> {
    let id = &approval.id;
    let (is_allowed, why, flag) = match &approval.required_because {
        Some(why) if change.action == Action::Adopt => {
            (options.adopt, why.as_str(), "--adopt".to_owned())
        }
        Some(why) => (false, why.as_str(), format!("--approve {id}")),
        None if change.impact() == Impact::Destructive => (
            options.allow_destructive,
            "it is destructive",
            "--allow-destroy".to_owned(),
        ),
        None => (
            options.allow_disruptive || !policy.approve_disruptive,
            "it is disruptive",
            "--yes".to_owned(),
        ),
    };
    if is_allowed || options.approved.contains(id) {
        return Ok(());
    }
    // `apply` knows of no order.
    let ordered = (change.object.node())
        .filter(|node| options.orders.instance(node, Chore::Replace).is_some())
        .filter(|_| change.action == Action::Replace && approval.required_because.is_none());
    let command = match ordered {
        Some(node) => format!("replace {node} {flag}"),
        None => format!("apply {flag}"),
    };
    Err(Wait::Approval {
        why: why.to_owned(),
        id: id.clone(),
        command,
    })
}

fn check_window_is_open(policy: &Policy, context: &PlanContext) -> Result<(), Wait> {
    let Some(window) = &policy.window else {
        return Ok(());
    };
    if context.options.ignore_window || window.is_open(context.now) {
        return Ok(());
    }
    Err(Wait::Window(
        window.next_opening(context.now).unwrap_or("never".into()),
    ))
}
