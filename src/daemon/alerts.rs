//! Which events a person is told of, and how they are bundled for each kind of receiver.

use std::collections::BTreeMap;

use console::truncate_str;
use serde_json::json;
use tracing::Level;

use super::config::{AlertKind, AlertLevel, AlertTarget};
use super::delivery::{self, DeliveryQueue};
use crate::report::{log, text};
use crate::source::read_secret;
use kedge_base::problem::Problem;
use kedge_io::clients::hooks::Payload;
use kedge_model::{Event, EventKind, Scope};

/// Discord, which also speaks Slack's format, takes 2,000 characters.
const LONGEST_MESSAGE: usize = 1500;
const LONGEST_LINE: usize = 600;

pub struct Receiver {
    pub queue: DeliveryQueue<Notification>,
    level: Level,
}

pub struct Notification {
    site: Option<String>,
    event: Event,
}

/// The alerts that are not resolved yet, with their levels. A receiver that got an alert also gets
/// its resolution. The event is kept while it is withheld.
#[derive(Default)]
pub struct OpenAlerts(BTreeMap<(AlertKey, Level), Option<Event>>);

/// An alert is known by its message, and anything else by its object alone.
type AlertKey = (Option<Scope>, Option<String>, Option<String>);

impl OpenAlerts {
    /// The level at which an event is sent.
    pub fn level_of(&mut self, event: &Event, is_withheld: bool) -> Level {
        let key = |message: Option<&String>| {
            (event.scope.clone(), event.object.clone(), message.cloned())
        };
        let mut end = |message| {
            let ended = key(message);
            self.0
                .extract_if(.., |(known, _), _| *known == ended)
                .map(|((_, level), _)| level)
                .min()
        };
        let (level, started) = match &event.what {
            EventKind::Resolved { what } => {
                return end(Some(what)).or_else(|| end(None)).unwrap_or(Level::INFO);
            }
            EventKind::Corrected { .. } | EventKind::Applied { .. } => {
                return end(None).unwrap_or(Level::INFO);
            }
            what @ EventKind::Alert { problem, .. } => {
                (log::level(what), key(Some(&problem.message)))
            }
            what => (log::level(what), key(None)),
        };
        if level < Level::INFO {
            self.0
                .insert((started, level), is_withheld.then(|| event.clone()));
        }
        level
    }

    /// The oldest first.
    pub fn take_withheld(&mut self) -> Vec<(Event, Level)> {
        let withheld = self
            .0
            .iter_mut()
            .filter_map(|((_, level), event)| Some((event.take()?, *level)));
        let mut withheld: Vec<_> = withheld.collect();
        withheld.sort_by_key(|(event, _)| event.time);
        withheld
    }
}

impl Receiver {
    /// `number` is its place in the config's list, from 1.
    pub fn new(number: usize, target: &AlertTarget) -> Result<Self, Problem> {
        let url = match (&target.url, &target.url_file) {
            (Some(url), None) => url.as_str().into(),
            (None, Some(file)) => read_secret(file)?,
            _ => return Err(Problem::new("give either `url` or `urlFile`")),
        };
        let hook = delivery::hook(
            &url,
            target.token_file.as_deref(),
            target.ca_file.as_deref(),
        )?;
        let kind = target.kind;
        // It is a metric's label.
        let name = match kind {
            AlertKind::Webhook => format!("webhook-{number}"),
            AlertKind::Slack => format!("slack-{number}"),
            AlertKind::Ntfy => format!("ntfy-{number}"),
        };
        let level = match target.level {
            AlertLevel::Info => Level::INFO,
            AlertLevel::Warning => Level::WARN,
            AlertLevel::Error => Level::ERROR,
        };
        Ok(Self {
            queue: DeliveryQueue::spawn(name, hook, move |queue| compose(kind, queue)),
            level,
        })
    }

    pub fn offer(&self, site: Option<&String>, event: &Event, level: Level) {
        if level <= self.level {
            self.queue.send(Notification {
                site: site.cloned(),
                event: event.clone(),
            });
        }
    }
}

fn compose(kind: AlertKind, queue: &[Notification]) -> (Payload, usize) {
    let Notification { site, event } = &queue[0];
    if kind == AlertKind::Webhook {
        let mut body = json!(event);
        body["site"] = json!(site);
        body["level"] = json!(log::level(&event.what).as_str());
        body["message"] = json!(text::event(event));
        return (Payload::json(&body), 1);
    }
    let mut lines = Vec::new();
    let mut length = 0;
    for Notification { event, .. } in queue {
        let line = format!("{} {}", log::level(&event.what), text::event(event));
        let line = truncate_str(&line, LONGEST_LINE, "…").into_owned();
        length += line.len();
        if length > LONGEST_MESSAGE && !lines.is_empty() {
            break;
        }
        lines.push(line);
    }
    let title = site
        .as_ref()
        .map_or("kedge".into(), |site| format!("kedge at {site}"));
    let is_urgent = queue[..lines.len()]
        .iter()
        .any(|notification| log::level(&notification.event.what) == Level::ERROR);
    let payload = match kind {
        AlertKind::Ntfy => Payload::ntfy(&title, &lines.join("\n"), is_urgent),
        _ => Payload::slack(&title, &lines.join("\n")),
    };
    (payload, lines.len())
}
