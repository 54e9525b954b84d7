//! Turns a plan's findings into alerts, and their absence into the alerts' ends.

use std::collections::BTreeMap;
use std::time::Duration;

use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_model::{EventKind, Finding, FindingKind, Object, Plan, Scope};

use crate::reconcile::Input;

/// For how long a failed check or read may be taken for a passing thing.
pub const ALERT_DELAY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Alerts(BTreeMap<(Object, FindingKind), Alert>);

struct Alert {
    since: Time,
    reported: Vec<Problem>,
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
            if !is_reported && !is_delayed {
                alert.reported.push(problem.clone());
                events.push((
                    object.clone(),
                    EventKind::Alert {
                        kind: *kind,
                        problem: problem.clone(),
                    },
                ));
            }
        }
        for ((object, _), alert) in self
            .0
            .extract_if(.., |(object, kind), _| is_over(plan, object, *kind))
        {
            for problem in alert.reported {
                events.push((
                    object.clone(),
                    EventKind::Resolved {
                        what: problem.message,
                    },
                ));
            }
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
    is_read
        && !plan
            .findings
            .iter()
            .any(|finding| finding.object == *object && finding.kind == kind)
}
