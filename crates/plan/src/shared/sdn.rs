//! The SDN. Nothing in it can carry a mark, so nothing is deleted, and what is there changes only
//! with approval.

use std::time::Duration;

use crate::guest::Provisioner;
use kedge_base::problem::Problem;
use kedge_model::{
    Action, Approval, Change, Field, FindingKind, LiveSdn, Object, Operator, Plan, PlanContext,
    Progress, ProxmoxStep, Sdn, SdnFields, SdnId, SdnUpdate, SharedState, StepError, StepErrorKind,
    Wait, digest, unmet,
};

/// For every host to reload its network.
const RELOAD_TIMEOUT: Duration = Duration::from_secs(120);

pub fn plan(provisioner: &Provisioner, shared: &SharedState, context: &PlanContext) -> Plan {
    let mut plan = Plan::default();
    let wanted = &provisioner.settings.sdn;
    let Some(live) = &shared.sdn else { return plan };
    plan.targets.insert(Object::Sdn, digest(spelt_out(wanted)));
    let live = match live {
        Ok(live) => live,
        Err(problem) => {
            plan.unread.insert(Object::Sdn);
            plan.find(FindingKind::Unreadable, Object::Sdn, problem.clone());
            return plan;
        }
    };
    let mut due = wanted.clone();
    due.0.retain(|id, fields| {
        live.applied(id)
            .is_none_or(|live| unmet(fields, live).next().is_some())
    });
    let is_due = !due.0.is_empty();
    let change = if is_due {
        Some(update(provisioner, due, live))
    } else {
        verification(provisioner, live, context)
    };
    let Some(change) = change else { return plan };
    plan.note_refusal(&Object::Sdn, &change.next);
    if let Some(StepError {
        kind: StepErrorKind::Failed,
        reason,
    }) = context.step_error(&change.key())
        && is_due
    {
        plan.find(FindingKind::Failed, Object::Sdn, Problem::new(reason));
    }
    plan.changes.push(change);
    plan
}

fn update(provisioner: &Provisioner, due: Sdn, live: &LiveSdn) -> Change {
    let proxmox_state = provisioner.proxmox_state;
    let fields = fields(&due, |id| live.applied(id));
    // Approvals are stored under their ids, so this spelling stays.
    let spelt = |Field { name, old, new }: &Field| {
        format!("Field {{ name: {name:?}, old: {old:?}, new: {new:?} }}")
    };
    let mut approval = Approval::new(
        [provisioner.settings.name.clone(), "sdn".into()]
            .into_iter()
            .chain(fields.iter().map(spelt)),
    );
    let existing: Vec<_> = due
        .0
        .keys()
        .filter(|id| live.applied(id).is_some())
        .cloned()
        .collect();
    let changes_existing = !existing.is_empty();
    if changes_existing {
        approval = approval.required_because("it changes a network that others may rely on");
    }
    let next = check_may_apply(&due, live).map(|()| {
        let hosts = proxmox_state.online_hosts().cloned().collect();
        let is_begun = live.objects.values().any(|object| object.is_pending);
        ProxmoxStep::ApplySdn(SdnUpdate {
            wanted: due,
            existing,
            hosts,
            has_lock: proxmox_state.has_sdn_lock(),
            is_begun,
        })
        .into()
    });
    // Every host reloads its whole network.
    let has_vnets = live
        .objects
        .iter()
        .any(|(id, object)| matches!(id, SdnId::Vnet(_)) && object.applied.is_some());
    if has_vnets && proxmox_state.listed.values().any(|listed| listed.running) {
        return Change::disruptive(Object::Sdn, Action::Update, fields, next, Some(approval));
    }
    Change::safe(Object::Sdn, Action::Update, fields, next)
        .with_approval(changes_existing.then(|| approval.skipping_window()))
}

fn spelt_out(sdn: &Sdn) -> impl Iterator<Item = String> {
    sdn.0
        .iter()
        .map(|(id, fields)| format!("{id} {}", shown(fields)))
}

fn shown(fields: &SdnFields) -> String {
    let fields = fields
        .iter()
        .map(|(key, value)| format!("{key}={value}"))
        .collect::<Vec<_>>();
    if fields.is_empty() {
        "present".into()
    } else {
        fields.join(" ")
    }
}

pub fn fields<'a>(wanted: &Sdn, applied: impl Fn(&SdnId) -> Option<&'a SdnFields>) -> Vec<Field> {
    let of = |(id, fields): (&SdnId, &SdnFields)| match applied(id) {
        Some(live) => unmet(fields, live)
            .map(|(key, value)| Field::new(format!("{id} {key}"), live.get(key), value))
            .collect(),
        None => vec![Field::added(id.to_string(), shown(fields))],
    };
    wanted.0.iter().flat_map(of).collect()
}

fn check_may_apply(due: &Sdn, live: &LiveSdn) -> Result<(), Wait> {
    for (id, fields) in &due.0 {
        let zone = fields.get("zone").map(|zone| SdnId::Zone(zone.clone()));
        if let Some(zone) =
            zone.filter(|zone| live.applied(zone).is_none() && !due.0.contains_key(zone))
        {
            return Err(Problem::new(format!(
                "{id} is in the {zone}, which neither Git nor Proxmox has"
            ))
            .into());
        }
        if let Some(applied) = live.applied(id) {
            check_type(id, fields, applied)?;
        }
    }
    let staged = live.foreign_edits(due);
    if !staged.is_empty() {
        return Err(Operator::StagedSdnEdits(staged.join(", ")).into());
    }
    Ok(())
}

pub fn check_type(id: &SdnId, wanted: &SdnFields, applied: &SdnFields) -> Result<(), Problem> {
    match applied.get("type").zip(wanted.get("type")) {
        Some((kind, wanted)) if kind != wanted => {
            let problem = Problem::new(format!(
                "{id} is of type {kind}, and a zone's type cannot change"
            ));
            Err(problem.hint("declare a zone under a new name"))
        }
        _ => Ok(()),
    }
}

/// The task of an apply reports success whatever the hosts make of it, so each is asked.
fn verification(
    provisioner: &Provisioner,
    live: &LiveSdn,
    context: &PlanContext,
) -> Option<Change> {
    let mut down = Vec::new();
    for (host, vnets) in &provisioner.proxmox_state.inventory.vnets {
        let declared = vnets
            .iter()
            .filter(|(vnet, _)| provisioner.settings.sdn.zone_of(vnet).is_some());
        down.extend(declared.filter_map(|(vnet, why)| Some((host, vnet, why.as_ref()?))));
    }
    let next = match down.first() {
        None if live.has_token => Ok(ProxmoxStep::UnlockSdn.into()),
        None => return None,
        Some((host, vnet, why))
            if context.is_overdue(&(Object::Sdn, Action::Update), RELOAD_TIMEOUT) =>
        {
            let problem = Problem::new(format!("the VNet {vnet} is not up on {host}: {why}"));
            Err(problem
                .hint(format!(
                    "run `ifreload -a` on {host} to see why, then apply the SDN again"
                ))
                .into())
        }
        Some((host, ..)) => Err(Progress::ReloadingNetwork((*host).clone()).into()),
    };
    let mut fields: Vec<_> = down
        .iter()
        .map(|(host, vnet, why)| Field::new(format!("vnet {vnet} on {host}"), Some(why), "up"))
        .collect();
    if live.has_token {
        fields.push(Field::removed("lock", "kedge's"));
    }
    Some(Change::safe(Object::Sdn, Action::Update, fields, next))
}

/// The lock shuts everyone else out, so kedge does not keep it while it waits.
pub fn unlock_while_waiting(shared: &SharedState, plan: &mut Plan) {
    if !matches!(&shared.sdn, Some(Ok(live)) if live.has_token) {
        return;
    }
    for change in plan
        .changes
        .iter_mut()
        .filter(|change| change.object == Object::Sdn)
    {
        if change
            .wait()
            .is_some_and(|wait| !matches!(wait, Wait::Paused | Wait::Observing))
        {
            change.next = Ok(ProxmoxStep::UnlockSdn.into());
        }
    }
}
