//! Plans, nodes and events as text. Styles show only on a terminal.

use std::fmt::Write;

use console::{StyledObject, style, truncate_str};

use super::summary::IN_SYNC;
use super::{ChangeReport, FindingReport, Report, counted, escape_control};
use kedge_model::{
    Action, Blocker, Cause, Event, EventKind, Field, Impact, NodeSummary, Scope, Version,
};

pub(super) const WIDEST_VALUE: usize = 200;

/// The changes, grouped by cluster, and their total.
pub fn plan(report: &Report) -> String {
    let mut out = String::new();
    for group in report.changes.chunk_by(|a, b| a.cluster == b.cluster) {
        let title = group[0]
            .cluster
            .as_ref()
            .map_or("proxmox".into(), |name| format!("cluster {name}"));
        let _ = writeln!(out, "{}", style(title).bold());
        for found in group {
            change(found, &mut out);
        }
        out.push('\n');
    }
    out + &total(report)
}

fn change(change: &ChangeReport, out: &mut String) {
    let sign = match change.action {
        Action::Create
        | Action::Configure
        | Action::Bootstrap
        | Action::Restore
        | Action::Snapshot
        | Action::Adopt => style("+").green(),
        Action::Remove | Action::Prune | Action::Replace | Action::Release => style("-").red(),
        Action::Update
        | Action::Start
        | Action::Upgrade
        | Action::Roll
        | Action::Reboot
        | Action::Defragment
        | Action::Repair
        | Action::Label
        | Action::Separate
        | Action::Migrate
        | Action::Stop
        | Action::Move => style("~").yellow(),
    };
    let drift = if change.cause == Cause::Drift {
        ", drift"
    } else {
        ""
    };
    let _ = writeln!(
        out,
        "  {sign} {} {}  [{}{drift}]",
        change.action,
        style(escape_control(&change.object)).bold(),
        impact(change.impact)
    );
    for field in &change.fields {
        let _ = writeln!(out, "      {}", self::field(field, change.action));
    }
    if let Some(wait) = change
        .waits
        .as_ref()
        .filter(|wait| wait.on != Blocker::Queued)
    {
        let _ = writeln!(
            out,
            "      {} {}",
            style("waits:").cyan(),
            escape_control(&wait.reason)
        );
    }
}

fn impact(impact: Impact) -> StyledObject<Impact> {
    match impact {
        Impact::Safe => style(impact).dim(),
        Impact::Disruptive => style(impact).yellow(),
        Impact::Destructive => style(impact).red().bold(),
    }
}

fn field(Field { name, old, new }: &Field, action: Action) -> String {
    let value = |text: &String| truncate_str(&escape_control(text), WIDEST_VALUE, "…").into_owned();
    let absent = matches!(
        action,
        Action::Update | Action::Roll | Action::Upgrade | Action::Repair
    )
    .then(|| "(none)".to_owned());
    match (old.as_ref().map(value).or(absent), new.as_ref().map(value)) {
        (None, new) => format!(
            "{}: {}",
            escape_control(name),
            style(new.unwrap_or_default()).green()
        ),
        (Some(old), new) => {
            format!(
                "{}: {} → {}",
                escape_control(name),
                style(old).red(),
                style(new.unwrap_or("(none)".into())).green()
            )
        }
    }
}

fn total(report: &Report) -> String {
    let in_sync = || {
        report
            .in_sync
            .then(|| format!("{}\n", style("In sync: no changes.").green()))
    };
    counts(report).or_else(in_sync).unwrap_or_default()
}

/// One line, unless there are no changes.
pub(super) fn counts(report: &Report) -> Option<String> {
    let count = |impact| {
        (
            report
                .changes
                .iter()
                .filter(|change| change.impact == impact)
                .count(),
            impact,
        )
    };
    let counts = [Impact::Safe, Impact::Disruptive, Impact::Destructive].map(count);
    let counts: Vec<_> = counts
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, impact)| format!("{count} {impact}"))
        .collect();
    (!counts.is_empty()).then(|| {
        format!(
            "{}: {}.\n",
            counted(report.changes.len(), "change"),
            counts.join(", ")
        )
    })
}

pub fn finding(finding: &FindingReport) -> kedge_base::problem::Problem {
    let mut message = format!("{}: {}", finding.object, finding.problem.message);
    if let Some(cluster) = &finding.cluster
        && !finding.object.starts_with("cluster ")
    {
        message = format!("{cluster}: {message}");
    }
    kedge_base::problem::Problem {
        message,
        ..finding.problem.clone()
    }
}

/// Each cluster's state, and a row for each of its nodes.
pub fn clusters(report: &Report) -> String {
    let mut out = String::new();
    for cluster in &report.clusters {
        let state = style(cluster.condition());
        let state = if cluster.state == IN_SYNC {
            state.green()
        } else {
            state.yellow()
        };
        let _ = writeln!(
            out,
            "{}: {state}",
            style(format!("cluster {}", cluster.name)).bold()
        );
        if let Some(rollout) = &cluster.rollout {
            let _ = writeln!(out, "  Rollout: {rollout}");
        }
        let shown =
            |version: &Option<Version>| version.as_ref().map_or("-".into(), Version::to_string);
        let row = |node: &NodeSummary| {
            let host = escape_control(node.host.as_deref().unwrap_or("-"));
            [
                escape_control(&node.name),
                node.role.to_string(),
                node.vmid.map_or("-".into(), |vmid| vmid.to_string()),
                host,
                shown(&node.talos),
                shown(&node.kubelet),
                node.state_and_phase(),
            ]
        };
        let heading =
            ["NODE", "ROLE", "VMID", "HOST", "TALOS", "KUBELET", "STATE"].map(String::from);
        let mut rows: Vec<_> = cluster.nodes.iter().map(row).collect();
        if !rows.is_empty() {
            rows.insert(0, heading);
        }
        let widths: Vec<_> = (0..7)
            .map(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0))
            .collect();
        for row in rows {
            let cells: String = row
                .iter()
                .zip(&widths)
                .map(|(cell, width)| format!("  {cell:width$}"))
                .collect();
            let _ = writeln!(out, "{}", cells.trim_end());
        }
        out.push('\n');
    }
    out
}

/// One line, without the time or the object.
pub fn describe_event(what: &EventKind) -> String {
    let shown = |value: &Option<String>| {
        truncate_str(value.as_deref().unwrap_or("(none)"), WIDEST_VALUE, "…").into_owned()
    };
    escape_control(&match what {
        EventKind::Commit { summary } => format!("new commit: {summary}"),
        EventKind::Rejected { problem } => format!("commit rejected: {problem}"),
        EventKind::Drift {
            field,
            wanted,
            found,
            by,
            ..
        } => {
            let by = by
                .as_ref()
                .map(|user| format!(" (changed by {user})"))
                .unwrap_or_default();
            format!(
                "drift: {field} should be {}, found {}{by}",
                shown(wanted),
                shown(found)
            )
        }
        EventKind::Planned {
            action,
            impact,
            fields,
        } => {
            let changed = fields.iter().filter(|field| field.old.is_some());
            let changed: String = changed
                .map(|field| {
                    format!(
                        "; {}: {} → {}",
                        field.name,
                        shown(&field.old),
                        shown(&field.new)
                    )
                })
                .collect();
            format!("planned: {action} ({impact}){changed}")
        }
        EventKind::Waiting { action, reason, .. } => format!("{action} waits: {reason}"),
        EventKind::Step { step, .. } => step.clone(),
        EventKind::Failed { error, .. } => error.clone(),
        EventKind::Corrected { action } => format!("drift corrected ({action})"),
        EventKind::Applied { action } => format!("done ({action})"),
        EventKind::Resolved { what } => format!("resolved: {what}"),
        EventKind::Alert { problem, .. } => problem.to_string(),
        EventKind::Paused { reason: None } => "paused".into(),
        EventKind::Paused {
            reason: Some(reason),
        } => format!("paused: {reason}"),
        EventKind::Leading => "this daemon leads".into(),
        EventKind::Standby { leader } => format!("this daemon stands by, and {leader} leads"),
        EventKind::Resumed => "resumed".into(),
        EventKind::Reloaded => "the config was read again".into(),
        EventKind::Approved { id } => format!("approved {id}"),
        EventKind::Ordered {
            chore,
            nodes,
            cancelled,
        } => {
            let verb = if *cancelled {
                "no longer asked"
            } else {
                "asked"
            };
            format!("{verb} to {chore} {}", nodes.join(", "))
        }
    })
}

/// One line, without the time.
pub fn event(event: &Event) -> String {
    let is_object = |name| event.object == Some(format!("cluster {name}"));
    let cluster = match &event.scope {
        Some(Scope::Cluster(name)) if !is_object(name) => format!("{name}: "),
        _ => String::new(),
    };
    let object = event
        .object
        .as_ref()
        .map(|object| format!("{}: ", escape_control(object)))
        .unwrap_or_default();
    format!("{cluster}{object}{}", describe_event(&event.what))
}
