//! An approval covers one occurrence of one change: it ends when that change is done, or leaves the plan.

use std::collections::{BTreeMap, BTreeSet};

use crate::report::{ChangeReport, Report};
use kedge_io::journal::Steering;
use kedge_model::Scope;

pub fn key(scope: &Scope) -> String {
    match scope {
        Scope::Cluster(name) => name.clone(),
        Scope::Proxmox(_) => scope.to_string(),
    }
}

/// The objects whose changes wait at the gate with this id, or have passed it.
fn objects(report: &Report, id: &str) -> Vec<String> {
    let has_id = |change: &&ChangeReport| [&change.id, &change.covered_by].iter().any(|own| own.as_deref() == Some(id));
    report.changes.iter().filter(has_id).map(|change| change.object.clone()).collect()
}

/// The approvals whose changes a plan has listed under the commit in force, each with its objects.
pub struct Confirmed(BTreeMap<String, Vec<String>>);

impl Confirmed {
    /// All that are stored were good under the commit that is stored with them.
    pub fn of(steering: &Steering) -> Self {
        Self(steering.approved.values().flatten().map(|id| (id.clone(), Vec::new())).collect())
    }

    pub fn add(&mut self, id: &str, report: &Report) {
        self.0.insert(id.to_owned(), objects(report, id));
    }

    /// The approvals that outlast a new commit. Any other may have been reverted by the last one, with no plan to tell.
    pub fn on_commit(&mut self, steering: &Steering) -> BTreeMap<String, BTreeSet<String>> {
        let confirmed = std::mem::take(&mut self.0);
        retained(steering, |_, id| confirmed.contains_key(id))
    }

    /// The approvals that outlast the latest reports, each with whether it was made under the present orders.
    pub fn on_reports(
        &mut self,
        steering: &Steering,
        reports: &[(Scope, Option<Report>, bool)],
    ) -> BTreeMap<String, BTreeSet<String>> {
        retained(steering, |scope, id| match reports.iter().find(|(own, ..)| key(own) == scope) {
            None => false,
            Some((_, Some(report), true)) if !objects(report, id).is_empty() => {
                self.add(id, report);
                true
            }
            // What cannot be read drops out of the plan for a while, though nobody has withdrawn its change.
            Some((_, Some(report), true)) => (self.0.get(id))
                .is_some_and(|objects| report.is_blind || objects.iter().any(|it| report.unread.contains(it))),
            Some(_) => true,
        })
    }
}

fn retained(steering: &Steering, mut keeps: impl FnMut(&str, &str) -> bool) -> BTreeMap<String, BTreeSet<String>> {
    let mut approved = steering.approved.clone();
    for (scope, ids) in &mut approved {
        ids.retain(|id| keeps(scope, id));
    }
    approved.retain(|_, ids| !ids.is_empty());
    approved
}
