//! The only code that decides. From Git, live state and the controls it lists every change, and for each either the
//! next step or what it waits for. It has no I/O and no clock.

mod adoption;
mod bootstrap;
mod casualty;
mod commons;
mod components;
mod config;
mod consent;
mod degraded;
mod drain;
mod due;
mod facts;
mod gates;
mod guest;
mod ha;
mod health;
mod identity;
mod join;
mod kubernetes;
mod manifests;
mod preview;
mod release;
mod remnants;
mod removal;
mod roll;
mod snapshots;
mod survey;
mod versions;
mod vm;

pub use commons::plan as commons;
use facts::Facts;
pub use preview::preview;

use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_model::{Blocker, Cause, Cluster, Controls, Desired, Fight, Machine, Next, Observed, Plan, Policy, Role};

pub fn cluster(desired: &Desired, cluster: &Cluster, observed: &Observed, controls: Controls) -> Plan {
    let mut plan = Plan { memory: controls.record.memory.clone(), ..Plan::default() };
    let marks = observed.vms.values().filter_map(|vm| vm.known()?.mark.as_ref());
    let mut leases =
        marks.filter(|mark| mark.is_of(cluster) && mark.role == Role::ControlPlane).filter_map(|mark| mark.ip);
    let leased = cluster.awaits_lease().then(|| leases.next()).flatten().map(|address| cluster.leased(address));
    let yard = cluster.proxmox.as_ref().map(|settings| guest::Yard::new(desired, settings, &observed.estate));
    let mut facts = Facts::new(leased.as_ref().unwrap_or(cluster), observed, yard.as_ref(), controls);
    // Without the address that they hold, no config can be compared.
    let is_adrift = cluster.awaits_lease()
        && leased.is_none()
        && facts.unknown().is_some()
        && observed.machines.values().any(|machine| matches!(machine, Machine::Configured(_)));
    if controls.orders.release.is_some() {
        release::of_cluster(&facts, &mut plan);
        return plan;
    }
    survey::report(&facts, &mut plan);
    plan.bootstrapped = facts.life == bootstrap::Life::Alive && facts.members().any(|member| member.counts());
    if is_adrift || !identity::holds(&facts, &mut plan) || adoption::plan(&facts, &mut plan) {
        plan.unread.extend(plan.targets.keys().cloned());
        snapshots::plan(&facts, &mut plan);
        consent::enforce(&mut plan, &cluster.policy, &controls);
        degraded::report(&facts, &mut plan);
        plan.wake = wake(&plan, &cluster.policy, &controls);
        return plan;
    }
    facts.course = versions::course(&facts, &mut plan);
    let dues: Vec<_> = facts.declared().map(|(node, member)| due::Due::of(&facts, node, member)).collect();
    facts.casualty = casualty::follow(&facts, &dues, &mut plan);

    if let Some(yard) = &yard {
        let herd = ha::Herd::of_cluster(&facts, yard);
        vm::plan(&facts, yard, &herd.misplaced(), &mut plan);
        herd.plan(&mut plan);
    }
    join::plan(&facts, &mut plan);
    bootstrap::plan(&facts, &mut plan);
    removal::plan(&facts, &mut plan);
    remnants::plan(&facts, &mut plan);
    config::plan(&facts, &dues, &mut plan);
    roll::plan(&facts, &dues, &mut plan);
    kubernetes::plan(&facts, &mut plan);
    manifests::plan(&facts, &dues, &mut plan);
    components::plan(&facts, &mut plan);
    snapshots::plan(&facts, &mut plan);

    consent::enforce(&mut plan, &cluster.policy, &controls);
    degraded::report(&facts, &mut plan);
    conclude(&mut plan, &cluster.policy, &controls);
    plan
}

/// For a cluster whose Proxmox cannot be read.
pub fn blind(cluster: &Cluster, problem: Problem, controls: Controls) -> Plan {
    let proxmox = cluster.proxmox.as_ref().map_or("", |settings| &settings.name);
    let mut plan = Plan { memory: controls.record.memory.clone(), ..Plan::blind(proxmox, problem) };
    snapshots::plan_unobserved(cluster, &controls, &mut plan);
    plan.wake = wake(&plan, &cluster.policy, &controls);
    plan
}

fn conclude(plan: &mut Plan, policy: &Policy, controls: &Controls) {
    name_causes(plan, controls);
    back_off(plan, controls);
    take_turns(plan);
    plan.wake = wake(plan, policy, controls);
}

fn back_off(plan: &mut Plan, controls: &Controls) {
    for change in plan.changes.iter_mut().filter(|change| change.wait().is_none()) {
        let fight = controls.fights.get(&change.key()).filter(|fight| fight.goes_on_in(change));
        if let Some(time) = fight.map(Fight::next_try).filter(|time| controls.now < *time) {
            let time = time.format("%H:%M:%SZ");
            change.next = Blocker::Fight
                .because(format!("something keeps undoing it; the next try is at {time}, or after `kedge resume`"));
        }
    }
}

/// Each change in the queue has passed its gates on the assumption that it goes alone.
fn take_turns(plan: &mut Plan) {
    let mut ready = plan.changes.iter_mut().filter(|change| change.queued && matches!(change.next, Next::Ready(_)));
    if let Some(first) = ready.next().map(|change| change.object.clone()) {
        ready.for_each(|change| change.next = Blocker::Turn.because(format!("{first} goes first")));
    }
}

/// The first moment at which the clock alone changes this plan.
fn wake(plan: &Plan, policy: &Policy, controls: &Controls) -> Option<Time> {
    let ends = plan.changes.iter().filter_map(|change| match change.wait()?.on {
        Blocker::Grace => Some(controls.now + policy.grace.saturating_sub(controls.age(&change.key()))),
        Blocker::Fight => controls.fights.get(&change.key()).map(Fight::next_try),
        Blocker::Window => policy.window.as_ref()?.start.next_after(controls.now),
        _ => None,
    });
    ends.chain(policy.snapshots.schedule.as_ref().and_then(|schedule| schedule.next_after(controls.now))).min()
}

/// A difference is drift if the object once equalled what Git still wants of it. An open change keeps its cause.
fn name_causes(plan: &mut Plan, controls: &Controls) {
    let settled = &controls.record.settled;
    for change in &mut plan.changes {
        change.cause = match (controls.recent.get(&change.key()), settled.get(&change.object.to_string())) {
            (Some(recent), _) => recent.cause,
            _ if change.cause != Cause::Unknown => change.cause,
            (_, Some(target)) if plan.targets.get(&change.object) == Some(target) => Cause::Drift,
            _ if settled.is_empty() => Cause::Unknown,
            _ => Cause::Commit,
        };
    }
}
