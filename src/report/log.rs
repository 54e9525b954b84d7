//! Logs: fields for journald where it takes stderr, and else text or one JSON object a line.

use std::io::IsTerminal;

use tracing::Level;
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::{Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use super::text;
use crate::reconcile::Listener;
use kedge_model::{Blocker, Event, EventKind, FindingKind, Scope};

/// `KEDGE_LOG` or `RUST_LOG` sets the level. Libraries never log, since they would quote the bodies
/// that they carry.
pub fn start(json: bool) {
    let level = ["KEDGE_LOG", "RUST_LOG"]
        .into_iter()
        .find_map(|name| EnvFilter::try_from_env(name).ok());
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false);
    let lines = match journald() {
        _ if json => lines
            .json()
            .flatten_event(true)
            .with_current_span(false)
            .with_span_list(false)
            .boxed(),
        Some(journald) => journald.boxed(),
        None => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
    };
    let own = filter_fn(|metadata| is_own(metadata.target()));
    let _ = tracing_subscriber::registry()
        .with(own)
        .with(level.unwrap_or_else(|| EnvFilter::new("info")))
        .with(lines)
        .try_init();
}

/// Whether a line comes from one of kedge's crates, such as `kedge_io`.
pub fn is_own(target: &str) -> bool {
    target.split([':', '_']).next() == Some("kedge")
}

/// The variable is inherited, so it counts only if it names this very stream.
fn journald() -> Option<tracing_journald::Layer> {
    let stderr = rustix::fs::fstat(std::io::stderr()).ok()?;
    std::env::var("JOURNAL_STREAM")
        .ok()
        .filter(|named| *named == format!("{}:{}", stderr.st_dev, stderr.st_ino))?;
    let priorities = PriorityMappings {
        info: Priority::Informational,
        debug: Priority::Debug,
        ..Default::default()
    };
    Some(
        tracing_journald::layer()
            .ok()?
            .with_field_prefix(Some("KEDGE".into()))
            .with_priority_mappings(priorities),
    )
}

pub fn level(what: &EventKind) -> Level {
    match what {
        EventKind::Drift { .. }
        | EventKind::Alert {
            kind: FindingKind::Notice,
            ..
        } => Level::WARN,
        EventKind::Waiting {
            on: Blocker::Health | Blocker::Approval | Blocker::Operator,
            ..
        } => Level::WARN,
        EventKind::Rejected { .. } | EventKind::Failed { .. } | EventKind::Alert { .. } => {
            Level::ERROR
        }
        _ => Level::INFO,
    }
}

/// Logs each event.
pub struct Log;

impl Listener for Log {
    fn happened(&self, event: &Event) {
        line(event);
    }
}

fn line(event: &Event) {
    let details = serde_json::to_value(&event.what).expect("an event has a JSON form");
    let detail = |name: &str| details[name].as_str();
    let cluster = match &event.scope {
        Some(Scope::Cluster(name)) => Some(name.as_str()),
        _ => None,
    };
    let message = text::event(event);
    // tracing wants each level spelt out.
    macro_rules! line {
        ($level:expr) => {
            tracing::event!(
                $level,
                event = detail("event"),
                cluster,
                object = event.object,
                kind = detail("kind"),
                action = detail("action"),
                field = detail("field"),
                wanted = detail("wanted"),
                found = detail("found"),
                cause = detail("cause"),
                by = detail("by"),
                commit = event.commit,
                "{message}"
            )
        };
    }
    match level(&event.what) {
        Level::ERROR => line!(Level::ERROR),
        Level::WARN => line!(Level::WARN),
        _ => line!(Level::INFO),
    }
}
