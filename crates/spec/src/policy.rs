//! A cluster's `policy`, with its defaults.

use std::time::Duration;

use chrono_tz::{TZ_VARIANTS, Tz};

use super::format::{self, Approve, Boolean, HumanDuration, Shorthand, Upgrades};
use super::{Diagnostics, Source, health_checks, snapshots};
use kedge_base::problem::Problem;
use kedge_base::yaml;
use kedge_model::{Layer, MaxUnavailable, Mode, Policy, RepairPolicy, Schedule, Window};

pub fn read(
    policy: &format::Policy,
    source: &Source,
    diagnostics: &mut Diagnostics,
) -> Option<Policy> {
    let window = policy.window.as_ref().map(|window| {
        let start = schedule(&window.start, &window.timezone, source, "window", "start")?;
        if window.duration.0.is_zero() {
            return Err(source.problem(
                &["policy", "window", "duration"],
                "a window of no length never opens",
            ));
        }
        Ok(Window {
            start,
            duration: window.duration.0,
        })
    });
    let window = diagnostics.take(window.transpose());
    let observe_only_layers = diagnostics.take(observe_only_layers(source));
    let checks = diagnostics.take(
        policy
            .checks
            .iter()
            .map(|entry| health_checks::read(entry, source))
            .collect::<Result<_, _>>(),
    );
    let snapshots = diagnostics.take(snapshots::read(&policy.snapshots, source));
    let after = super::stages::read(&policy.after, source, diagnostics);
    let max_unavailable = diagnostics.take(max_unavailable(policy, source));
    Some(Policy {
        max_unavailable: max_unavailable?,
        after,
        soak: or_seconds(policy.soak, 0),
        observe_only_layers: observe_only_layers?,
        window: window?,
        grace: or_seconds(policy.grace, 600),
        settle: or_seconds(policy.settle, 10),
        drain_timeout: or_seconds(policy.drain_timeout, 600),
        health_timeout: or_seconds(policy.health_timeout, 900),
        approve_disruptive: policy.approve == Some(Approve::Disruptive),
        allow_downtime: policy.allow_downtime,
        external_upgrades: policy.upgrades == Some(Upgrades::External),
        checks: checks?,
        snapshots: snapshots?,
        repair: policy.repair.as_ref().and_then(repair),
    })
}

fn max_unavailable(policy: &format::Policy, source: &Source) -> Result<MaxUnavailable, Problem> {
    let text = policy.max_unavailable.as_deref().unwrap_or("1").trim();
    let number = text.strip_suffix('%').unwrap_or(text).trim_end();
    match (number.parse(), text.ends_with('%')) {
        (Ok(count @ 1..), false) => Ok(MaxUnavailable::Count(count)),
        (Ok(percent @ 1..=100), true) => Ok(MaxUnavailable::Percent(percent)),
        _ => Err(source.problem(
            &["policy", "maxUnavailable"],
            "expected a whole number from 1, or a share from 1% to 100%",
        )),
    }
}

fn repair(entry: &Shorthand<Boolean, format::Repair>) -> Option<RepairPolicy> {
    let entry = match entry {
        Shorthand::Short(Boolean(false)) => return None,
        Shorthand::Short(Boolean(true)) => &format::Repair::default(),
        Shorthand::Full(entry) => entry,
    };
    Some(RepairPolicy {
        after: or_seconds(entry.after, 600),
        power_cycles: entry.attempts.as_ref().map_or(2, |attempts| attempts.0),
        rebuilds: entry.rebuild,
    })
}

fn or_seconds(duration: Option<HumanDuration>, default: u64) -> Duration {
    duration.map_or(Duration::from_secs(default), |duration| duration.0)
}

fn observe_only_layers(source: &Source) -> Result<Vec<Layer>, Problem> {
    let key = ["policy", "mode"];
    let Some(node) = source.at(&key) else {
        return Ok(Vec::new());
    };
    let modes = match node.as_map() {
        Some(_) => yaml::typed(node)
            .map(|modes: format::Modes| [modes.proxmox, modes.talos, modes.components]),
        None => yaml::typed(node).map(|mode| [Some(mode); 3]),
    };
    let modes = modes.map_err(|problem| Problem {
        message: format!("policy.mode: {}", problem.message),
        ..problem
    });
    let layers = [Layer::Proxmox, Layer::Talos, Layer::Components]
        .into_iter()
        .zip(modes.map_err(|p| source.place(&key, p))?);
    Ok(layers
        .filter(|(_, mode)| *mode == Some(Mode::Observe))
        .map(|(layer, _)| layer)
        .collect())
}

pub(super) fn schedule(
    text: &str,
    zone: &Option<String>,
    source: &Source,
    section: &str,
    key: &str,
) -> Result<Schedule, Problem> {
    let name = zone.as_deref().unwrap_or("UTC");
    let zone: Tz = name.parse().map_err(|_| {
        let problem = source.problem(
            &["policy", section, "timezone"],
            format!("`{name}` is not a time zone"),
        );
        problem.suggest(name, TZ_VARIANTS.iter().map(|zone| zone.name()))
    })?;
    Schedule::parse(text, zone).map_err(|why| source.problem(&["policy", section, key], why))
}
