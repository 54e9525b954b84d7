//! The daemon's state for Prometheus. Dashboards and rules name these, so they only get added to.

use std::collections::BTreeMap;

use prometheus::{GaugeVec, IntCounterVec, Opts, Registry, TextEncoder};

use super::summary::STATES;
use super::{BackupReport, Status};
use kedge_base::Time;

pub const CONTENT_TYPE: &str = prometheus::TEXT_FORMAT;
/// These are there from the start, since Prometheus sees no increase in a counter's first value.
const ALARMING_EVENTS: [&str; 4] = ["alert", "drift", "failed", "rejected"];

/// What `Status` does not tell.
pub struct Readings {
    pub is_git_reachable: bool,
    pub is_journal_writable: bool,
    pub events: BTreeMap<String, u64>,
    pub undelivered: BTreeMap<String, u64>,
}

struct Metrics(Registry);

impl Metrics {
    /// Rows with the same labels add up.
    fn gauge<const N: usize>(
        &self,
        (name, help): (&str, &str),
        labels: [&str; N],
        rows: impl IntoIterator<Item = ([String; N], f64)>,
    ) {
        let gauge =
            GaugeVec::new(Opts::new(name, help).namespace("kedge"), &labels).expect("a valid name");
        for (values, amount) in rows {
            gauge.with_label_values(&values).add(amount);
        }
        self.0
            .register(Box::new(gauge))
            .expect("each name is used once");
    }

    fn flag(&self, name: &str, help: &str, holds: bool) {
        self.gauge((name, help), [], [([], f64::from(holds))]);
    }

    fn counter<'a>(
        &self,
        (name, help): (&str, &str),
        label: &str,
        rows: impl Iterator<Item = (&'a str, u64)>,
    ) {
        let counter = IntCounterVec::new(Opts::new(name, help).namespace("kedge"), &[label])
            .expect("a valid name");
        for (value, count) in rows {
            counter.with_label_values(&[value]).inc_by(count);
        }
        self.0
            .register(Box::new(counter))
            .expect("each name is used once");
    }
}

pub fn text(status: &Status, readings: &Readings) -> String {
    let registry = Metrics(Registry::new());
    daemon(&registry, status, readings);
    site(&registry, status);
    snapshots(&registry, &status.snapshots);
    TextEncoder::new()
        .encode_to_string(&registry.0.gather())
        .expect("every family has a name and a row")
}

fn daemon(registry: &Metrics, status: &Status, readings: &Readings) {
    registry.gauge(
        ("build_info", "kedge's version."),
        ["version"],
        [([env!("CARGO_PKG_VERSION").into()], 1.0)],
    );
    let commit = status
        .site
        .clone()
        .zip(status.commit.clone())
        .map(|(site, commit)| ([site, commit], 1.0));
    registry.gauge(
        ("commit_info", "The applied commit."),
        ["site", "commit"],
        commit,
    );
    registry.flag(
        "in_sync",
        "Live state equals the head of the branch.",
        status.report.in_sync,
    );
    registry.flag("paused", "A person has paused the daemon.", status.paused);
    let paused = status.report.clusters.iter().map(|cluster| {
        let mut paused = status.pauses.iter().flat_map(|pause| &pause.cluster);
        let is_paused = paused.any(|name| *name == cluster.name);
        ([cluster.name.clone()], f64::from(is_paused))
    });
    registry.gauge(
        ("cluster_paused", "The cluster has a pause of its own."),
        ["cluster"],
        paused,
    );
    registry.flag("standby", "Another daemon leads.", status.standby);
    registry.flag(
        "commit_rejected",
        "The head of the branch is not applied.",
        status.rejected.is_some(),
    );
    registry.flag(
        "git_reachable",
        "The last fetch went through.",
        readings.is_git_reachable,
    );
    registry.flag(
        "journal_writable",
        "History is being kept.",
        readings.is_journal_writable,
    );
    let passes = || {
        status
            .passes
            .iter()
            .map(|pass| ([pass.scope.clone()], pass))
    };
    let ended = passes().map(|(scope, pass)| (scope, pass.ended.timestamp() as f64));
    registry.gauge(
        (
            "last_pass_timestamp_seconds",
            "When live state was last read.",
        ),
        ["scope"],
        ended,
    );
    let took = passes().map(|(scope, pass)| (scope, pass.seconds));
    registry.gauge(
        ("last_pass_duration_seconds", "How long that took."),
        ["scope"],
        took,
    );
    let events = readings
        .events
        .iter()
        .map(|(event, count)| (event.as_str(), *count));
    let events = events.chain(ALARMING_EVENTS.map(|event| (event, 0)));
    registry.counter(("events_total", "Events since the start."), "event", events);
    let undelivered = readings
        .undelivered
        .iter()
        .map(|(target, count)| (target.as_str(), *count));
    registry.counter(
        (
            "undelivered_total",
            "Alerts and commit statuses that were given up.",
        ),
        "target",
        undelivered,
    );
}

fn site(registry: &Metrics, Status { report, .. }: &Status) {
    let states = report.clusters.iter().flat_map(|cluster| {
        STATES.map(|state| {
            (
                [cluster.name.clone(), state.into()],
                f64::from(cluster.state == state),
            )
        })
    });
    registry.gauge(
        ("cluster_state", "1 for the state that a cluster is in."),
        ["cluster", "state"],
        states,
    );
    let degraded = report
        .clusters
        .iter()
        .map(|cluster| ([cluster.name.clone()], f64::from(cluster.degraded)));
    registry.gauge(
        (
            "cluster_degraded",
            "A node, etcd or the API has been unhealthy for longer than a blip.",
        ),
        ["cluster"],
        degraded,
    );
    let nodes = report.clusters.iter().flat_map(|cluster| {
        cluster.nodes.iter().map(|node| {
            (
                [
                    cluster.name.clone(),
                    node.role.to_string(),
                    node.state.clone(),
                ],
                1.0,
            )
        })
    });
    registry.gauge(
        ("nodes", "Nodes in each state."),
        ["cluster", "role", "state"],
        nodes,
    );
    let changes = report.changes.iter().map(|change| {
        let waits = change
            .waits
            .as_ref()
            .map_or("nothing".into(), |wait| wait.on.to_string());
        (
            [
                change.cluster.clone().unwrap_or_default(),
                change.impact.to_string(),
                change.cause.to_string(),
                waits,
            ],
            1.0,
        )
    });
    registry.gauge(
        ("changes", "Changes that remain."),
        ["cluster", "impact", "cause", "waits"],
        changes,
    );
    let findings = report.findings.iter().map(|it| {
        (
            [it.cluster.clone().unwrap_or_default(), it.kind.to_string()],
            1.0,
        )
    });
    registry.gauge(
        ("findings", "What is wrong, and no change will fix."),
        ["cluster", "kind"],
        findings,
    );
    registry.gauge(
        ("broken_rules", "HA rules that do not hold."),
        [],
        [([], report.broken_rules().len() as f64)],
    );
}

fn snapshots(registry: &Metrics, reports: &[BackupReport]) {
    let gauge = |name_and_help, value: fn(&BackupReport) -> Option<f64>| {
        let rows = reports
            .iter()
            .filter_map(|it| Some(([it.cluster.clone()], value(it)?)));
        registry.gauge(name_and_help, ["cluster"], rows);
    };
    gauge(
        (
            "last_snapshot_timestamp_seconds",
            "When etcd was last saved.",
        ),
        |it| it.newest.map(seconds),
    );
    gauge(
        (
            "last_s3_snapshot_timestamp_seconds",
            "When the newest good snapshot in S3 was taken; 0 if there is none.",
        ),
        |it| it.has_s3.then(|| it.newest_in_s3.map_or(0.0, seconds)),
    );
    gauge(
        (
            "snapshots_failing",
            "Snapshots are not copied to S3, or one fails its check.",
        ),
        |it| Some(f64::from(!it.errors.is_empty())),
    );
}

fn seconds(time: Time) -> f64 {
    time.timestamp() as f64
}
