//! An approval covers one occurrence of one change: it ends when that change is done, or leaves the
//! plan.

use std::collections::{BTreeMap, BTreeSet};

use crate::report::{ChangeReport, Report};
use kedge_io::journal::OperatorState;
use kedge_model::Scope;

pub fn key(scope: &Scope) -> String {
    match scope {
        Scope::Cluster(name) => name.clone(),
        Scope::Proxmox(_) => scope.to_string(),
    }
}

/// The objects whose changes wait for the approval with this id, or have it.
fn objects(report: &Report, id: &str) -> Vec<String> {
    let has_id = |change: &&ChangeReport| {
        [&change.id, &change.covered_by]
            .iter()
            .any(|own| own.as_deref() == Some(id))
    };
    report
        .changes
        .iter()
        .filter(has_id)
        .map(|change| change.object.clone())
        .collect()
}

/// The approvals whose changes a plan has listed under the applied commit, each with its objects.
pub struct Confirmed(BTreeMap<String, Vec<String>>);

impl Confirmed {
    /// All that are stored were good under the commit that is stored with them.
    pub fn of(operator_state: &OperatorState) -> Self {
        Self(
            operator_state
                .approved
                .values()
                .flatten()
                .map(|id| (id.clone(), Vec::new()))
                .collect(),
        )
    }

    pub fn add(&mut self, id: &str, report: &Report) {
        self.0.insert(id.to_owned(), objects(report, id));
    }

    /// The approvals that outlast a new commit. Any other may have been reverted by the last one,
    /// with no plan to tell.
    pub fn on_commit(
        &mut self,
        operator_state: &OperatorState,
    ) -> BTreeMap<String, BTreeSet<String>> {
        let confirmed = std::mem::take(&mut self.0);
        retained(operator_state, |_, id| confirmed.contains_key(id))
    }

    /// The approvals that outlast the latest reports, each with whether it was made from the
    /// present input.
    pub fn on_reports(
        &mut self,
        operator_state: &OperatorState,
        reports: &[(Scope, Option<Report>, bool)],
    ) -> BTreeMap<String, BTreeSet<String>> {
        retained(operator_state, |scope, id| {
            match reports.iter().find(|(own, ..)| key(own) == scope) {
                None => false,
                Some((_, Some(report), true)) if !objects(report, id).is_empty() => {
                    self.add(id, report);
                    true
                }
                // What cannot be read drops out of the plan for a while, though nobody has
                // withdrawn its change.
                Some((_, Some(report), true)) => (self.0.get(id)).is_some_and(|objects| {
                    report.proxmox_unreachable
                        || objects.iter().any(|it| report.unread.contains(it))
                }),
                Some(_) => true,
            }
        })
    }
}

fn retained(
    operator_state: &OperatorState,
    mut keeps: impl FnMut(&str, &str) -> bool,
) -> BTreeMap<String, BTreeSet<String>> {
    let mut approved = operator_state.approved.clone();
    for (scope, ids) in &mut approved {
        ids.retain(|id| keeps(scope, id));
    }
    approved.retain(|_, ids| !ids.is_empty());
    approved
}
