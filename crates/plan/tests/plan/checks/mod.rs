//! A row for each of the planner's checks, and what the guard would do without it.
//!
//! A row sets a world up in which a change has a step, and then brings in some trouble. The planner
//! must now hold the change back. The guard is then handed the old step, as it would be by a
//! planner that lacked the check.

mod chores;
mod components;
mod consent;
mod etcd;
mod fleet;
mod membership;
mod moves;
mod ownership;
mod proxmox;
mod rollout;
mod side_by_side;
mod user_data;
mod versions;

use std::fs;
use std::path::Path;

use crate::world::World;

struct Row {
    /// The functions that it tests, each as `file::name` without the `check_`.
    checks: &'static str,
    given: fn(&mut World),
    change: &'static str,
    trouble: fn(&mut World),
    /// A part of the wait or finding.
    says: &'static str,
    guard: Guard,
}

enum Guard {
    /// With a part of its reason.
    Refuses(&'static str),
    /// And why that breaks no promise, or what else stops it.
    Permits(&'static str),
}

const TABLES: &[&[Row]] = &[
    chores::ROWS,
    components::ROWS,
    consent::ROWS,
    etcd::ROWS,
    fleet::ROWS,
    membership::ROWS,
    moves::ROWS,
    ownership::ROWS,
    proxmox::ROWS,
    rollout::ROWS,
    side_by_side::ROWS,
    user_data::ROWS,
    versions::ROWS,
];

fn run(rows: &[Row]) {
    let failures: Vec<_> = rows
        .iter()
        .filter_map(|row| Some(format!("{}: {}", row.checks, judge(row).err()?)))
        .collect();
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

fn judge(row: &Row) -> Result<(), String> {
    let mut world = World::healthy();
    (row.given)(&mut world);
    let Some(before) = world
        .planned(row.change)
        .filter(|planned| planned.change.next.is_ok())
    else {
        return Err(format!(
            "`{}` has no step to begin with:\n{}",
            row.change,
            world.describe()
        ));
    };
    world
        .ask_guard(&before)
        .map_err(|refusal| format!("the guard refuses a sound step: {refusal}"))?;

    (row.trouble)(&mut world);
    let said = match world.planned(row.change).map(|planned| planned.change.next) {
        Some(Ok(step)) => return Err(format!("the planner goes on with `{step}`")),
        Some(Err(wait)) => wait.to_string(),
        None => world.describe(),
    };
    if !said.contains(row.says) {
        return Err(format!("the planner says: {said}"));
    }
    match (&row.guard, world.ask_guard(&before)) {
        (Guard::Refuses(reason), Err(refusal)) if refusal.to_string().contains(reason) => Ok(()),
        (Guard::Permits(_), Ok(())) => Ok(()),
        (Guard::Permits(why), Err(refusal)) => {
            Err(format!("the guard says `{refusal}`, although {why}"))
        }
        (Guard::Refuses(_), verdict) => Err(format!("the guard says {verdict:?}")),
    }
}

#[test]
fn every_check_has_a_row() {
    let mut checks = Vec::new();
    collect_checks(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("src"),
        &mut checks,
    );
    let tested: Vec<_> = TABLES
        .iter()
        .copied()
        .flatten()
        .flat_map(|row| row.checks.split(' '))
        .collect();
    let untested: Vec<_> = checks
        .iter()
        .filter(|check| !tested.contains(&check.as_str()))
        .collect();
    assert!(
        untested.is_empty(),
        "these checks have no row: {untested:?}"
    );
    let unknown: Vec<_> = tested
        .iter()
        .filter(|name| !checks.iter().any(|check| check == *name))
        .collect();
    assert!(unknown.is_empty(), "these rows name no check: {unknown:?}");
}

fn collect_checks(folder: &Path, checks: &mut Vec<String>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            collect_checks(&path, checks);
            continue;
        }
        let file = path.file_stem().unwrap().to_str().unwrap();
        for rest in fs::read_to_string(&path)
            .unwrap()
            .split("fn check_")
            .skip(1)
        {
            checks.push(format!(
                "{file}::{}",
                rest.split(['(', '<']).next().unwrap()
            ));
        }
    }
}
