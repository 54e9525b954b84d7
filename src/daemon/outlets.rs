//! Where the daemon's events go besides the journal: the log, the counters, alert receivers and the forge.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use futures::future::join_all;

use super::Config;
use super::alerts::{Receiver, Troubles};
use super::verdicts::Verdicts;
use crate::reconcile::Listener;
use crate::report::Status;
use kedge_base::problem::Problem;
use kedge_model::Event;

pub struct Outlets {
    log: Arc<dyn Listener>,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    site: Option<String>,
    counts: BTreeMap<String, u64>,
    troubles: Troubles,
    audience: Audience,
}

/// Those whom the config names.
#[derive(Default)]
pub struct Audience {
    receivers: Vec<Receiver>,
    verdicts: Option<Verdicts>,
}

impl Audience {
    pub fn of(config: &Config) -> Result<Self, Problem> {
        let under = |key: &str, it: Problem| Problem {
            hint: it.hint.clone(),
            ..Problem::new(format!("{key}: {}", it.headline()))
        };
        let receiver = |(number, target)| {
            Receiver::new(number, target).map_err(|problem| under(&format!("alerts, entry {number}"), problem))
        };
        let verdicts = config.commit_status.as_ref().map(|settings| Verdicts::new(settings, &config.source));
        Ok(Self {
            receivers: (1..).zip(&config.alerts).map(receiver).collect::<Result<_, _>>()?,
            verdicts: verdicts.transpose().map_err(|problem| under("commitStatus", problem))?,
        })
    }
}

impl Outlets {
    pub fn new(log: Arc<dyn Listener>, audience: Audience) -> Self {
        Self { log, inner: Mutex::new(Inner { audience, ..Inner::default() }) }
    }

    pub fn set_audience(&self, audience: Audience) {
        self.inner().audience = audience;
    }

    pub fn set_site(&self, site: Option<&str>) {
        self.inner().site = site.map(String::from);
    }

    pub fn tell_forge(&self, status: impl FnOnce() -> Status) {
        if self.inner().audience.verdicts.is_some() {
            // Not under the lock, which whoever holds the daemon's state may be waiting for.
            let status = status();
            self.inner().audience.verdicts.iter_mut().for_each(|verdicts| verdicts.follow(&status));
        }
    }

    pub fn counts(&self) -> BTreeMap<String, u64> {
        self.inner().counts.clone()
    }

    pub fn undelivered(&self) -> BTreeMap<String, u64> {
        let Audience { receivers, verdicts } = &self.inner().audience;
        let alerts = receivers.iter().map(|it| (it.courier.name.clone(), it.courier.undelivered()));
        alerts.chain(verdicts.iter().map(|it| (it.courier.name.clone(), it.courier.undelivered()))).collect()
    }

    /// Ends when all that is queued has been delivered.
    pub async fn close(&self) {
        let Audience { receivers, verdicts } = std::mem::take(&mut self.inner().audience);
        join_all(receivers.into_iter().map(|it| it.courier.dismiss()).chain(verdicts.map(|it| it.courier.dismiss())))
            .await;
    }

    fn inner(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().expect("no holder panics")
    }
}

impl Listener for Outlets {
    fn happened(&self, event: &Event) {
        self.log.happened(event);
        let Inner { site, counts, troubles, audience } = &mut *self.inner();
        let name = serde_json::json!(event.what)["event"].as_str().unwrap_or_default().to_owned();
        *counts.entry(name).or_default() += 1;
        let weight = troubles.weigh(event);
        audience.receivers.iter().for_each(|receiver| receiver.offer(site.as_ref(), event, weight));
    }
}
