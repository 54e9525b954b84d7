//! Where the daemon's events go besides the journal: the log, the counters, alert receivers and the
//! forge.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};

use futures::future::join_all;

use super::Config;
use super::alerts::{OpenAlerts, Receiver};
use super::commit_status::CommitStatusReporter;
use crate::lease::Leases;
use crate::reconcile::Listener;
use crate::report::Status;
use kedge_base::problem::Problem;
use kedge_model::Event;

pub struct EventSinks {
    log: Arc<dyn Listener>,
    inner: Mutex<Inner>,
    leases: OnceLock<Weak<Leases>>,
}

#[derive(Default)]
struct Inner {
    site: Option<String>,
    counts: BTreeMap<String, u64>,
    open_alerts: OpenAlerts,
    receivers: Receivers,
}

/// The receivers that the config names.
#[derive(Default)]
pub struct Receivers {
    alerts: Vec<Receiver>,
    commit_status: Option<CommitStatusReporter>,
}

impl Receivers {
    pub fn of(config: &Config) -> Result<Self, Problem> {
        let under = |key: &str, it: Problem| Problem {
            hint: it.hint.clone(),
            ..Problem::new(format!("{key}: {}", it.headline()))
        };
        let receiver = |(number, target)| {
            Receiver::new(number, target)
                .map_err(|problem| under(&format!("alerts, entry {number}"), problem))
        };
        let commit_status = config
            .commit_status
            .as_ref()
            .map(|settings| CommitStatusReporter::new(settings, &config.source));
        Ok(Self {
            alerts: (1..)
                .zip(&config.alerts)
                .map(receiver)
                .collect::<Result<_, _>>()?,
            commit_status: commit_status
                .transpose()
                .map_err(|problem| under("commitStatus", problem))?,
        })
    }
}

impl EventSinks {
    pub fn new(log: Arc<dyn Listener>, receivers: Receivers) -> Self {
        Self {
            log,
            inner: Mutex::new(Inner {
                receivers,
                ..Inner::default()
            }),
            leases: OnceLock::new(),
        }
    }

    /// While another daemon leads, what concerns the site is left to that one to tell.
    pub fn follow(&self, leases: &Arc<Leases>) {
        let _ = self.leases.set(Arc::downgrade(leases));
    }

    fn is_standby(&self) -> bool {
        let leases = self.leases.get().and_then(Weak::upgrade);
        leases.is_some_and(|leases| leases.other_leader().is_some())
    }

    /// After a takeover, sends the alerts that are still open. The last leader may have died
    /// before it could.
    pub fn catch_up(&self) {
        if self.is_standby() {
            return;
        }
        let inner = &mut *self.inner();
        for (event, level) in inner.open_alerts.take_withheld() {
            for receiver in &inner.receivers.alerts {
                receiver.offer(inner.site.as_ref(), &event, level);
            }
        }
    }

    pub fn set_receivers(&self, mut receivers: Receivers) {
        let mut inner = self.inner();
        if let Some(new) = &mut receivers.commit_status
            && let Some(old) = inner.receivers.commit_status.take()
        {
            new.take_over(old);
        }
        inner.receivers = receivers;
    }

    pub fn set_site(&self, site: Option<&str>) {
        self.inner().site = site.map(String::from);
    }

    pub fn report_commit_status(&self, status: impl FnOnce() -> Status) {
        if !self.is_standby() && self.inner().receivers.commit_status.is_some() {
            // Not under the lock, which whoever holds the daemon's state may be waiting for.
            let status = status();
            if let Some(commit_status) = &mut self.inner().receivers.commit_status {
                commit_status.report(&status);
            }
        }
    }

    pub fn counts(&self) -> BTreeMap<String, u64> {
        self.inner().counts.clone()
    }

    pub fn undelivered(&self) -> BTreeMap<String, u64> {
        let Receivers {
            alerts,
            commit_status,
        } = &self.inner().receivers;
        let alerts = alerts
            .iter()
            .map(|it| (it.queue.name.clone(), it.queue.undelivered()));
        alerts
            .chain(
                commit_status
                    .iter()
                    .map(|it| (it.queue.name.clone(), it.queue.undelivered())),
            )
            .collect()
    }

    /// Ends when all that is queued has been delivered.
    pub async fn close(&self) {
        let Receivers {
            alerts,
            commit_status,
        } = std::mem::take(&mut self.inner().receivers);
        join_all(
            alerts
                .into_iter()
                .map(|it| it.queue.shutdown())
                .chain(commit_status.map(|it| it.queue.shutdown())),
        )
        .await;
    }

    fn inner(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().expect("no holder panics")
    }
}

impl Listener for EventSinks {
    fn happened(&self, event: &Event) {
        self.log.happened(event);
        let is_about_this_daemon = event.scope.is_none() && event.object.is_some();
        let is_withheld = !is_about_this_daemon && self.is_standby();
        let Inner {
            site,
            counts,
            open_alerts,
            receivers,
        } = &mut *self.inner();
        let name = serde_json::json!(event.what)["event"]
            .as_str()
            .unwrap_or_default()
            .to_owned();
        *counts.entry(name).or_default() += 1;
        let level = open_alerts.level_of(event, is_withheld);
        if is_withheld {
            return;
        }
        for receiver in receivers.alerts.iter() {
            receiver.offer(site.as_ref(), event, level);
        }
    }
}
