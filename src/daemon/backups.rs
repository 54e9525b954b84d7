//! Copies each cluster's snapshots to S3, and now and then reads the newest back. It runs beside
//! the workers, so that no outage of S3 holds one up.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::FindKeys;
use crate::backups::{Backups, Copied, Place};
use crate::reconcile::{Context, Input};
use crate::report::BackupReport;
use kedge_base::problem::Problem;
use kedge_base::{Backoff, Time};
use kedge_io::snapshots::{OpenError, Snapshot};
use kedge_model::{AlertState, Cluster, Event, FindingKind, Scope};

const HOUR: Duration = Duration::from_secs(3600);
const BETWEEN_LISTINGS: Duration = HOUR;
const BETWEEN_CHECKS_HERE: Duration = HOUR.saturating_mul(24);
/// Providers charge for downloads.
const BETWEEN_CHECKS_IN_S3: Duration = HOUR.saturating_mul(7 * 24);
const AFTER_FAILURE: Backoff = Backoff::doubling(Duration::from_secs(10), Duration::from_secs(600));

pub struct BackupWorker {
    context: Arc<Context>,
    find_keys: FindKeys,
    clusters: BTreeMap<String, Keeper>,
    reports: watch::Sender<BTreeMap<String, BackupReport>>,
}

/// What is known of one cluster's snapshots.
#[derive(Default)]
struct Keeper {
    /// The commit, and whether this daemon stood by, when S3 was last asked. A change earns a new try.
    asked_under: (Option<String>, bool),
    in_s3: Copied,
    /// Those that were here at the last round that went through.
    handled: BTreeSet<Snapshot>,
    /// Those of them that have been in S3.
    seen_in_s3: BTreeSet<Snapshot>,
    ask_again_at: Option<Instant>,
    failures: u32,
    checked: Option<Instant>,
    copy_alert: AlertState,
    /// For the copy here, and for that in S3.
    check_alerts: [AlertState; 2],
}

impl BackupWorker {
    pub fn new(
        context: Arc<Context>,
        find_keys: FindKeys,
        reports: watch::Sender<BTreeMap<String, BackupReport>>,
    ) -> Self {
        Self {
            context,
            find_keys,
            clusters: BTreeMap::new(),
            reports,
        }
    }

    pub async fn round(&mut self, input: &Input) {
        let declared = &input.desired.clusters;
        self.clusters.retain(|name, _| declared.contains_key(name));
        self.reports
            .send_modify(|reports| reports.retain(|name, _| declared.contains_key(name)));
        for cluster in declared.values() {
            let mut keeper = self.clusters.remove(&cluster.name).unwrap_or_default();
            let backups = Backups::of(&self.context, cluster);
            self.copy(&mut keeper, &backups, input).await;
            self.report(&keeper, &backups);
            self.check(&mut keeper, &backups, input).await;
            self.report(&keeper, &backups);
            self.clusters.insert(cluster.name.clone(), keeper);
        }
    }

    /// A standby only looks, since its own snapshots would push the leader's out.
    async fn copy(&self, keeper: &mut Keeper, backups: &Backups<'_>, input: &Input) {
        let is_standby = input
            .leases
            .as_ref()
            .is_some_and(|it| it.other_leader().is_some());
        let here = backups.worth_copying();
        let has_news = keeper.failures == 0 && here.iter().any(|it| !keeper.handled.contains(it));
        let under = (input.commit.clone(), is_standby);
        let is_due = keeper.ask_again_at.is_none_or(|at| at <= Instant::now());
        if !has_news && !is_due && keeper.asked_under == under {
            return;
        }
        keeper.asked_under = under;
        let outcome = if is_standby {
            backups.look_at_s3().await
        } else {
            backups.copy_to_s3(&keeper.seen_in_s3).await
        };
        let problem = outcome.as_ref().err().map(|problem| Problem {
            message: format!("snapshots are not copied: {}", problem.headline()),
            hint: problem.hint.clone(),
            ..Problem::new("")
        });
        self.alert(&mut keeper.copy_alert, backups.cluster, problem);
        let Ok(copied) = outcome else {
            keeper.ask_again_at =
                Some(Instant::now() + AFTER_FAILURE.delay(keeper.failures, &backups.cluster.name));
            keeper.failures += 1;
            return;
        };
        keeper.failures = 0;
        keeper.ask_again_at = Some(Instant::now() + BETWEEN_LISTINGS);
        keeper.handled = here.into_iter().collect();
        keeper.seen_in_s3.extend(copied.snapshots.iter().cloned());
        keeper.seen_in_s3.retain(|it| keeper.handled.contains(it));
        keeper.in_s3 = copied;
    }

    /// After damage, the next newest is read at once, so the newest that counts is always a good one.
    async fn check(&self, keeper: &mut Keeper, backups: &Backups<'_>, input: &Input) {
        if keeper.checked.is_some_and(|at| at.elapsed() < HOUR) {
            return;
        }
        let Context {
            journal,
            snapshots,
            clock,
            ..
        } = &*self.context;
        let name = &backups.cluster.name;
        let mut checks = journal.snapshot_checks(name);
        let before = checks.clone();
        let is_due = |last: Option<Time>, between: Duration| {
            last.is_none_or(|last| {
                (clock.now() - last)
                    .abs()
                    .to_std()
                    .is_ok_and(|age| age >= between)
            })
        };
        let [alert_here, alert_in_s3] = &mut keeper.check_alerts;
        if let Some(newest) = backups
            .worth_copying()
            .first()
            .filter(|_| is_due(checks.here, BETWEEN_CHECKS_HERE))
        {
            let place = Place::File(snapshots.path(name, newest).expect("it was listed there"));
            match self.read_back(backups, &place, alert_here).await {
                Ok(()) => checks.here = Some(clock.now()),
                Err(OpenError::Damaged(_)) if snapshots.set_aside(name, newest).is_ok() => {}
                Err(_) => keeper.checked = Some(Instant::now()),
            }
        }
        let is_standby = input
            .leases
            .as_ref()
            .is_some_and(|it| it.other_leader().is_some());
        let may_ask =
            keeper.failures == 0 && !is_standby && is_due(checks.in_s3, BETWEEN_CHECKS_IN_S3);
        if let Some(newest) = newest_in(&keeper.in_s3, clock.now())
            .filter(|_| may_ask)
            .cloned()
        {
            match self
                .read_back(backups, &Place::S3(newest.clone()), alert_in_s3)
                .await
            {
                Ok(()) => checks.in_s3 = Some(clock.now()),
                Err(OpenError::Damaged(_)) => {
                    checks.damaged_in_s3.insert(newest.file_name());
                    keeper.in_s3.snapshots.remove(&newest);
                    keeper.seen_in_s3.remove(&newest);
                    keeper.ask_again_at = None;
                    // A server that damages whatever it is sent must not be sent it again and again.
                    keeper.checked = Some(Instant::now());
                }
                Err(OpenError::Unread(_)) => keeper.checked = Some(Instant::now()),
            }
        }
        if checks != before {
            journal.set_snapshot_checks(name, &checks);
        }
    }

    async fn read_back(
        &self,
        backups: &Backups<'_>,
        place: &Place,
        alert: &mut AlertState,
    ) -> Result<(), OpenError> {
        let outcome = async {
            let keys = (self.find_keys)().map_err(OpenError::Unread)?;
            backups.open(place, &Arc::new(keys)).await.map(drop)
        };
        let outcome = outcome.await;
        let problem = outcome.as_ref().err().map(|error| {
            let (OpenError::Damaged(problem) | OpenError::Unread(problem)) = error;
            Problem {
                hint: problem.hint.clone(),
                ..Problem::new(format!(
                    "{} fails its check: {}",
                    backups.name_of(place),
                    problem.message
                ))
            }
        });
        self.alert(alert, backups.cluster, problem);
        outcome
    }

    fn alert(&self, alert: &mut AlertState, cluster: &Cluster, problem: Option<Problem>) {
        if let Some(what) = alert.set(FindingKind::Failed, problem) {
            self.context.emit(&Event {
                time: self.context.clock.now(),
                scope: Some(Scope::Cluster(cluster.name.clone())),
                commit: None,
                object: Some("snapshots".into()),
                what,
            });
        }
    }

    fn report(&self, keeper: &Keeper, backups: &Backups<'_>) {
        let Backups {
            context, cluster, ..
        } = backups;
        let now = context.clock.now();
        let checks = context.journal.snapshot_checks(&cluster.name);
        let alerts = keeper.check_alerts.iter().chain([&keeper.copy_alert]);
        let report = BackupReport {
            cluster: cluster.name.clone(),
            newest: context
                .snapshots
                .of(cluster, now)
                .first()
                .map(|it| it.taken),
            verified: checks.here,
            has_s3: cluster.policy.snapshots.s3.is_some(),
            newest_in_s3: newest_in(&keeper.in_s3, now).map(|it| it.taken),
            verified_in_s3: checks.in_s3,
            cannot_prune: keeper.in_s3.cannot_prune,
            errors: alerts.flat_map(AlertState::problem).cloned().collect(),
        };
        self.reports
            .send_modify(|reports| drop(reports.insert(cluster.name.clone(), report)));
    }
}

fn newest_in(copied: &Copied, now: Time) -> Option<&Snapshot> {
    copied.snapshots.iter().rev().find(|it| it.taken <= now)
}
