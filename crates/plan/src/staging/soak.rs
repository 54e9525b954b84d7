//! For how long an earlier stage has run each of its files while healthy.
//!
//! Time is added up by the steady clock, from one pass to the next. The time between two runs of
//! `apply` is taken from the nodes' own clocks, and the daemon counts only what it has watched. So
//! no two clocks are compared.

use std::collections::BTreeMap;
use std::time::Duration;

use kedge_base::Time;
use kedge_model::{Cluster, PlanContext, Scope, SoakRecord, StageStanding, digest};

use super::files::{Uptake, is_in_rollout};
use crate::versions;
use crate::view::ClusterView;

/// A kubelet reports an unchanged status this seldom.
const HEARTBEAT_SECONDS: u64 = 300;
/// The daemon stores its progress in steps of this, and not in every pass.
const STORED_MILLISECONDS: u64 = 60_000;

pub fn end(from: Time, left: Duration) -> Time {
    from + left
}

/// As of the last pass or, after a restart, as the journal has it.
fn last<'a>(cluster: &Cluster, context: &PlanContext<'a>) -> (&'a SoakRecord, Option<Time>) {
    let standing = context.fleet.0.get(&Scope::Cluster(cluster.name.clone()));
    match standing.and_then(|standing| standing.stage.as_ref()) {
        Some(stage) => (&stage.soak, stage.healthy_at),
        None => (&context.record.carried.fleet.soak, None),
    }
}

/// The soak stands still.
pub fn unread(cluster: &Cluster, context: &PlanContext, why: String) -> StageStanding {
    StageStanding {
        soak: last(cluster, context).0.clone(),
        ..unhealthy(context, why)
    }
}

/// The soak starts again.
pub fn unhealthy(context: &PlanContext, why: String) -> StageStanding {
    StageStanding {
        soak: SoakRecord::default(),
        at: context.now,
        healthy_at: None,
        trouble: Some(why),
        soaked: BTreeMap::new(),
    }
}

/// Nothing is counted past the `longest` soak that is asked for.
pub fn healthy(view: &ClusterView, uptake: &Uptake, longest: Duration) -> StageStanding {
    let context = &view.context;
    let (before, healthy_at) = last(view.cluster, context);
    let mut soak = read_nodes(view);
    let is_unbroken = match healthy_at {
        Some(_) => (soak.boots.iter())
            .all(|(node, boot)| before.boots.get(node).is_none_or(|old| old == boot)),
        None => !soak.boots.is_empty() && soak.boots == before.boots,
    };
    let elapsed = match healthy_at {
        Some(then) => context.since(then),
        None => time_between(before, &soak),
    };
    let mut soaked = BTreeMap::new();
    for (path, file) in &view.cluster.files {
        let time = match before.milliseconds.get(&file.revision) {
            _ if uptake.outdated.contains(path) => continue,
            Some(earlier) if is_unbroken => Duration::from_millis(*earlier) + elapsed,
            _ if uptake.running.contains(path) => Duration::ZERO,
            _ => continue,
        };
        let time = time.min(longest);
        soak.milliseconds
            .insert(file.revision.clone(), milliseconds(time));
        soaked.insert(path.clone(), time);
    }
    StageStanding {
        soak,
        at: context.now,
        healthy_at: Some(context.steady),
        trouble: None,
        soaked,
    }
}

fn milliseconds(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

/// Leaves out the nodes that kedge is restarting itself.
fn read_nodes(view: &ClusterView) -> SoakRecord {
    let mut record = SoakRecord::default();
    if versions::is_upgrade_under_way(view) {
        return record;
    }
    for (spec, node) in view.declared() {
        let Some((talos, kube)) = node.talos().zip(node.kube) else {
            continue;
        };
        if !node.mark.joined || is_in_rollout(&node) {
            continue;
        }
        let name = || spec.name.clone();
        let ready_since = kube.ready_since.map(|time| time.to_string());
        let boot = digest([&talos.boot_id, &ready_since.unwrap_or_default()]);
        record.boots.insert(name(), boot);
        if !view.context.options.interactive {
            continue;
        }
        if let Some(uptime) = node.vm.and_then(|vm| vm.uptime) {
            record.uptimes.insert(name(), uptime.as_secs());
        }
        if let Some(seconds) = kube.heartbeat.and_then(|it| it.timestamp().try_into().ok()) {
            record.heartbeats.insert(name(), seconds);
        }
    }
    record
}

/// The least that any node's clock has advanced. Bare metal has only its kubelets'.
fn time_between(before: &SoakRecord, now: &SoakRecord) -> Duration {
    let advance = |before: &BTreeMap<String, u64>, now: &BTreeMap<String, u64>, lag| {
        let of_node = |(node, now): (&String, &u64)| {
            Some(now.saturating_sub(*before.get(node)?).saturating_sub(lag))
        };
        now.iter().filter_map(of_node).min()
    };
    let seconds = advance(&before.uptimes, &now.uptimes, 1)
        .or_else(|| advance(&before.heartbeats, &now.heartbeats, HEARTBEAT_SECONDS));
    Duration::from_secs(seconds.unwrap_or(0))
}

/// What goes into the journal.
pub fn stored(stage: &StageStanding, context: &PlanContext, longest: Duration) -> SoakRecord {
    let mut record = stage.soak.clone();
    for time in record.milliseconds.values_mut() {
        if !context.options.interactive && *time < milliseconds(longest) {
            *time -= *time % STORED_MILLISECONDS;
        }
    }
    record
}

/// When the next soak that a later cluster asks for ends, so that a pass can confirm it.
pub fn next_end(stage: &StageStanding, soaks: impl Iterator<Item = Duration>) -> Option<Time> {
    let left = soaks.flat_map(|soak| {
        stage
            .soaked
            .values()
            .map(move |it| soak.saturating_sub(*it))
    });
    let soonest = left.filter(|left| !left.is_zero()).min()?;
    Some(end(stage.at, soonest))
}
