//! Turns a plan's findings into alerts, and their absence into the alerts' ends.

use std::collections::BTreeMap;
use std::time::Duration;

use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_model::{Action, Blocker, Change, EventKind, Finding, FindingKind, Object, Plan, Scope};

use crate::reconcile::Input;

/// For how long a failed check or read may be taken for a passing thing.
pub const ALERT_DELAY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Alerts(BTreeMap<(Object, FindingKind), Alert>);

struct Alert {
    since: Time,
    reported: Vec<Problem>,
    /// Its halt has been lifted for another try, whose failure would be news.
    is_retried: bool,
}

impl Alerts {
    /// Gives what is to be reported. `now` is by the steady clock.
    pub fn update(
        &mut self,
        plan: &Plan,
        input: &Input,
        scope: &Scope,
        now: Time,
    ) -> Vec<(Object, EventKind)> {
        let mut events = Vec::new();
        let delay = scope
            .cluster(&input.desired)
            .map_or(ALERT_DELAY, |cluster| cluster.policy.alert_delay());
        for Finding {
            object,
            kind,
            problem,
        } in &plan.findings
        {
            // Each Proxmox's own worker reports that it cannot be read, once for all its clusters.
            if plan.proxmox_unreachable
                && *kind == FindingKind::Unreadable
                && matches!(scope, Scope::Cluster(_))
            {
                continue;
            }
            let alert = self.0.entry((object.clone(), *kind)).or_insert(Alert {
                since: now,
                reported: Vec::new(),
                is_retried: false,
            });
            let may_be_transient = *kind == FindingKind::Unreadable && !plan.proxmox_unreachable;
            let is_one_alert = may_be_transient || *kind == FindingKind::Degraded;
            let is_reported = alert
                .reported
                .iter()
                .any(|reported| is_one_alert || reported.message == problem.message);
            // The daemon's plans leave a blip out, whereas those for a person show whatever is
            // seen.
            let may_be_blip = *kind == FindingKind::Degraded && input.options.interactive;
            let is_delayed = (may_be_transient || may_be_blip) && now < alert.since + delay;
            if std::mem::take(&mut alert.is_retried) || (!is_reported && !is_delayed) {
                if !is_reported {
                    alert.reported.push(problem.clone());
                }
                events.push((
                    object.clone(),
                    EventKind::Alert {
                        kind: *kind,
                        problem: problem.clone(),
                    },
                ));
            }
        }
        for ((object, _), alert) in self.0.extract_if(.., |(object, kind), alert| {
            // One that was never reported needs no end.
            let is_unreported = alert.reported.is_empty() && !is_found(plan, object, *kind);
            is_over(plan, object, *kind)
                || (is_unreported && matches!(object, Object::Component(_)))
        }) {
            for problem in alert.reported {
                events.push((
                    object.clone(),
                    EventKind::Resolved {
                        what: problem.message,
                    },
                ));
            }
        }
        for ((object, kind), alert) in &mut self.0 {
            let is_tried = |change: &Change| change.object == *object && is_moving(change);
            alert.is_retried |= *kind == FindingKind::Halted
                && matches!(object, Object::Component(_))
                && !is_found(plan, object, *kind)
                && plan.changes.iter().any(is_tried);
        }
        events
    }

    pub fn has(&self, kind: FindingKind) -> bool {
        self.0.keys().any(|(_, own)| *own == kind)
    }

    pub fn has_delayed(&self) -> bool {
        self.0.values().any(|alert| alert.reported.is_empty())
    }
}

/// An alert does not end because its object could not be read.
fn is_over(plan: &Plan, object: &Object, kind: FindingKind) -> bool {
    let is_read = match kind {
        FindingKind::Overdue => true,
        FindingKind::Halted => !plan.proxmox_unreachable && !plan.unread.contains(object),
        _ => !plan.proxmox_unreachable,
    };
    is_read && !is_found(plan, object, kind) && !may_still_fail(plan, object, kind)
}

fn is_found(plan: &Plan, object: &Object, kind: FindingKind) -> bool {
    let mut findings = plan.findings.iter();
    findings.any(|finding| finding.object == *object && finding.kind == kind)
}

/// A component's error is not over because it is being tried again, or has turned into another.
fn may_still_fail(plan: &Plan, object: &Object, kind: FindingKind) -> bool {
    if !matches!(object, Object::Component(_)) || kind == FindingKind::Notice {
        return false;
    }
    let is_pending = |change: &Change| {
        let is_rollout = matches!(
            change.action,
            Action::Create | Action::Upgrade | Action::Update
        );
        is_moving(change) || (kind == FindingKind::Halted && is_rollout)
    };
    let mut findings = plan.findings.iter().filter(|it| it.object == *object);
    let mut changes = plan.changes.iter().filter(|it| it.object == *object);
    plan.unread.contains(object)
        || findings.any(|finding| finding.kind != FindingKind::Notice)
        || changes.any(is_pending)
}

fn is_moving(change: &Change) -> bool {
    change.blocker().is_none_or(|on| on == Blocker::Progress)
}
