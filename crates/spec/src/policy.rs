//! A cluster's `policy`, with its defaults.

use std::time::Duration;

use chrono_tz::{TZ_VARIANTS, Tz};

use super::format::{self, Approve, HumanDuration, Upgrades};
use super::{Diagnostics, Source};
use kedge_base::problem::Problem;
use kedge_base::yaml;
use kedge_model::{Check, Layer, Mode, Policy, Schedule, SnapshotPolicy, Test, Window};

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
            .map(|entry| check(entry, source))
            .collect::<Result<_, _>>(),
    );
    let snapshots = diagnostics.take(snapshots(&policy.snapshots, source));
    Some(Policy {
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

fn schedule(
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

fn check(entry: &format::Check, source: &Source) -> Result<Check, Problem> {
    let test = match (&entry.condition, &entry.field, &entry.equals) {
        (Some(condition), None, None) => Test::Condition(condition.clone()),
        (None, Some(path), Some(equals)) => Test::Field {
            path: path.trim_start_matches('.').into(),
            equals: equals.clone(),
        },
        _ => {
            let message = format!(
                "the check of {} needs either `condition`, or `field` and `equals`",
                entry.kind
            );
            return Err(source.problem(&["policy", "checks"], message));
        }
    };
    Ok(Check {
        api_version: entry.api_version.clone(),
        kind: entry.kind.clone(),
        namespace: entry.namespace.clone(),
        name: entry.name.clone(),
        test,
        timeout: or_seconds(entry.timeout, 1800),
    })
}

fn snapshots(entry: &format::Snapshots, source: &Source) -> Result<SnapshotPolicy, Problem> {
    if let Err(problem) = kedge_sops::encrypt_stream(&entry.recipients, &[][..], std::io::sink())
        && !entry.recipients.is_empty()
    {
        return Err(source.problem(&["policy", "snapshots", "recipients"], problem.message));
    }
    let schedule = entry
        .schedule
        .as_ref()
        .map(|text| schedule(text, &entry.timezone, source, "snapshots", "schedule"));
    Ok(SnapshotPolicy {
        schedule: schedule.transpose()?,
        keep: entry.keep.map_or(14, |keep| keep.get().into()),
        recipients: [source.files.recipients(), entry.recipients.clone()].concat(),
    })
}
