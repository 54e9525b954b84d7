//! What only a person can allow: observe mode, pauses, approvals and windows. It is applied to
//! every change, last.

use kedge_model::{
    Action, Approval, Blocker, Change, Impact, Layer, Plan, PlanContext, Policy, RunOptions, Step,
    Wait,
};

pub fn enforce(plan: &mut Plan, policy: &Policy, context: &PlanContext) {
    let window = check_window_is_open(policy, context);
    for change in &mut plan.changes {
        if let Err(wait) = check_consent(change, policy, context.options, &window) {
            change.next = Err(wait);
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
    if approval.skips_window {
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
    Err(Wait::Approval {
        why: why.to_owned(),
        id: id.clone(),
        flag,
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
