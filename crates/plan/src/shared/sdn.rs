//! The SDN. Nothing in it can carry a mark, so nothing is deleted, and what is there changes only with approval.

use std::time::Duration;

use crate::guest::Provisioner;
use kedge_base::problem::Problem;
use kedge_model::*;

/// For every host to reload its network.
const PATIENCE: Duration = Duration::from_secs(120);

pub fn plan(provisioner: &Provisioner, shared: &SharedState, context: &PlanContext, plan: &mut Plan) {
    let (wanted, proxmox_state, key) =
        (&provisioner.settings.sdn, provisioner.proxmox_state, (Object::Sdn, Action::Update));
    let Some(live) = &shared.sdn else { return };
    plan.targets.insert(Object::Sdn, digest(spelt_out(wanted)));
    let live = match live {
        Ok(live) => live,
        Err(problem) => {
            plan.unread.insert(Object::Sdn);
            return plan.find(FindingKind::Unreadable, Object::Sdn, problem.clone());
        }
    };
    let is_due =
        |(id, fields): &(&SdnId, &SdnFields)| live.applied(id).is_none_or(|live| unmet(fields, live).next().is_some());
    let due = Sdn(wanted.0.iter().filter(is_due).map(|(id, fields)| (id.clone(), fields.clone())).collect());
    if due.0.is_empty() {
        return verify(provisioner, live, context, plan);
    }
    let work = SdnUpdate {
        existing: due.0.keys().filter(|id| live.applied(id).is_some()).cloned().collect(),
        hosts: proxmox_state.online_hosts().cloned().collect(),
        has_lock: proxmox_state.has_sdn_lock(),
        is_begun: live.objects.values().any(|object| object.is_pending),
        wanted: due,
    };
    let required_because =
        (!work.existing.is_empty()).then(|| "it changes a network that others may rely on".to_owned());
    let fields = fields(&work.wanted, |id| live.applied(id));
    // Approvals are stored under their ids, so this spelling stays.
    let spelt = |Field { name, old, new }: &Field| format!("Field {{ name: {name:?}, old: {old:?}, new: {new:?} }}");
    let agreed = fields.iter().map(spelt);
    let approval = Approval {
        required_because,
        ..Approval::new([provisioner.settings.name.clone(), "sdn".into()].into_iter().chain(agreed))
    };
    let next = match (refusal(&work.wanted, live), live.foreign_edits(&work.wanted)) {
        (Some(problem), _) => plan.refuse(Object::Sdn, problem),
        (_, edits) if !edits.is_empty() => Blocker::Operator.because(format!(
            "applying would also bring in what someone has staged for {}; apply or revert that first",
            edits.join(", ")
        )),
        _ => Step::ApplySdn(work).into(),
    };
    if let Some(step_error) = context.step_error(&key).filter(|step_error| step_error.kind == StepErrorKind::Failed) {
        plan.find(FindingKind::Failed, Object::Sdn, Problem::new(&step_error.reason));
    }
    // Every host reloads its whole network.
    let has_vnets = live.objects.iter().any(|(id, object)| matches!(id, SdnId::Vnet(_)) && object.applied.is_some());
    let is_in_use = has_vnets && proxmox_state.listed.values().any(|listed| listed.running);
    let change = Change::safe(Object::Sdn, Action::Update, fields, next);
    plan.changes.push(match is_in_use {
        true => change.risky(Impact::Disruptive, Some(approval)),
        false => Change {
            approval: approval.required_because.is_some().then_some(Approval { skips_window: true, ..approval }),
            ..change
        },
    });
}

fn spelt_out(sdn: &Sdn) -> impl Iterator<Item = String> {
    sdn.0.iter().map(|(id, fields)| format!("{id} {}", shown(fields)))
}

fn shown(fields: &SdnFields) -> String {
    let fields = fields.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>();
    if fields.is_empty() { "present".into() } else { fields.join(" ") }
}

pub fn fields<'a>(wanted: &Sdn, applied: impl Fn(&SdnId) -> Option<&'a SdnFields>) -> Vec<Field> {
    let of = |(id, fields): (&SdnId, &SdnFields)| match applied(id) {
        Some(live) => {
            unmet(fields, live).map(|(key, value)| Field::new(format!("{id} {key}"), live.get(key), value)).collect()
        }
        None => vec![Field::added(id.to_string(), shown(fields))],
    };
    wanted.0.iter().flat_map(of).collect()
}

fn refusal(due: &Sdn, live: &LiveSdn) -> Option<Problem> {
    due.0.iter().find_map(|(id, fields)| {
        let zone = fields.get("zone").map(|zone| SdnId::Zone(zone.clone()));
        if let Some(zone) = zone.filter(|zone| live.applied(zone).is_none() && !due.0.contains_key(zone)) {
            return Some(Problem::new(format!("{id} is in the {zone}, which neither Git nor Proxmox has")));
        }
        check_type(id, fields, live.applied(id)?).err()
    })
}

pub fn check_type(id: &SdnId, wanted: &SdnFields, applied: &SdnFields) -> Result<(), Problem> {
    match applied.get("type").zip(wanted.get("type")) {
        Some((kind, wanted)) if kind != wanted => {
            let problem = Problem::new(format!("{id} is of type {kind}, and a zone's type cannot change"));
            Err(problem.hint("declare a zone under a new name"))
        }
        _ => Ok(()),
    }
}

/// The task of an apply reports success whatever the hosts make of it, so each is asked.
fn verify(provisioner: &Provisioner, live: &LiveSdn, context: &PlanContext, plan: &mut Plan) {
    let states = provisioner
        .proxmox_state
        .inventory
        .vnets
        .iter()
        .flat_map(|(host, vnets)| vnets.iter().map(move |(vnet, why)| (host, vnet, why)));
    let down = states.filter(|(_, vnet, _)| provisioner.settings.sdn.zone_of(vnet).is_some());
    let down: Vec<_> = down.filter_map(|(host, vnet, why)| Some((host, vnet, why.as_ref()?))).collect();
    let next = match down.first() {
        None if live.has_token => Step::UnlockSdn.into(),
        None => return,
        Some((host, vnet, why)) if context.is_overdue(&(Object::Sdn, Action::Update), PATIENCE) => {
            let problem = Problem::new(format!("the VNet {vnet} is not up on {host}: {why}"));
            plan.refuse(
                Object::Sdn,
                problem.hint(format!("run `ifreload -a` on {host} to see why, then apply the SDN again")),
            )
        }
        Some((host, ..)) => Blocker::Progress.because(format!("{host} is reloading its network")),
    };
    let fields = down.iter().map(|(host, vnet, why)| Field::new(format!("vnet {vnet} on {host}"), Some(why), "up"));
    let fields = fields.chain(live.has_token.then(|| Field::removed("lock", "kedge's"))).collect();
    plan.changes.push(Change::safe(Object::Sdn, Action::Update, fields, next));
}

/// The lock shuts everyone else out, so kedge does not keep it while it waits.
pub fn release_if_held_up(shared: &SharedState, plan: &mut Plan) {
    let has_token = shared.sdn.iter().flatten().any(|live| live.has_token);
    for change in plan.changes.iter_mut().filter(|change| has_token && change.object == Object::Sdn) {
        if change.wait().is_some_and(|wait| !matches!(wait.on, Blocker::Paused | Blocker::Observing)) {
            change.next = Step::UnlockSdn.into();
        }
    }
}
