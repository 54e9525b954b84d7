//! A plan as Markdown, for a pull request's comment or a CI job's summary.

use std::fmt::Write;

use console::truncate_str;

use super::{ChangeReport, Report, counted, escape_control, text};
use kedge_base::problem::Problem;
use kedge_model::{Action, Blocker, Cause, Field, FindingKind, Impact};

pub fn plan(report: &Report) -> String {
    let mut out = String::new();
    for finding in &report.findings {
        let label = match finding.kind {
            FindingKind::Notice => "Warning",
            FindingKind::Refused => "Refused",
            _ => "Error",
        };
        out += &problem(label, &text::finding(finding));
    }
    for group in report.changes.chunk_by(|a, b| a.cluster == b.cluster) {
        let title = group[0]
            .cluster
            .as_ref()
            .map_or("Proxmox".into(), |name| format!("Cluster {}", code(name)));
        let _ = writeln!(
            out,
            "### {title}\n\n{}\n\n| Object | Action | Impact | Details |\n|---|---|---|---|",
            reboots(group)
        );
        for change in group.iter() {
            row(change, &mut out);
        }
        out.push('\n');
    }
    out + &text::counts(report).unwrap_or_else(|| {
        if report.in_sync {
            "No changes.\n".into()
        } else {
            String::new()
        }
    })
}

pub fn problem(label: &str, problem: &Problem) -> String {
    let hint = problem
        .hint
        .as_ref()
        .map(|hint| format!("<br>Hint: {}", code(hint)))
        .unwrap_or_default();
    format!("> **{label}:** {}{hint}\n\n", code(&problem.headline()))
}

fn reboots(changes: &[ChangeReport]) -> String {
    let rolled = changes
        .iter()
        .filter(|change| change.action == Action::Roll)
        .filter_map(|change| change.node.as_deref());
    match &rolled.map(code).collect::<Vec<_>>()[..] {
        [] => "No node would reboot.".into(),
        nodes => format!(
            "**{} would reboot**, one at a time: {}.",
            counted(nodes.len(), "node"),
            nodes.join(", ")
        ),
    }
}

fn row(change: &ChangeReport, out: &mut String) {
    let value = |text: &String| code(&truncate_str(text, text::WIDEST_VALUE, "…"));
    let field =
        |Field { name, old, new }: &Field| match (old.as_ref().map(value), new.as_ref().map(value))
        {
            (None, new) => format!("{}: {}", code(name), new.unwrap_or_default()),
            (Some(old), new) => format!("{}: {old} → {}", code(name), new.unwrap_or("none".into())),
        };
    let wait = change
        .waits
        .iter()
        .filter(|wait| wait.on != Blocker::Queued)
        .map(|wait| format!("waits: {}", code(&wait.reason)));
    let details = change
        .fields
        .iter()
        .map(field)
        .chain(wait)
        .collect::<Vec<_>>()
        .join("<br>");
    let emphasis = if change.impact == Impact::Safe {
        ""
    } else {
        "**"
    };
    let drift = if change.cause == Cause::Drift {
        ", drift"
    } else {
        ""
    };
    let cells = [
        code(&change.object),
        change.action.to_string(),
        format!("{emphasis}{}{emphasis}{drift}", change.impact),
        details,
    ];
    let _ = writeln!(
        out,
        "| {} |",
        cells.map(|cell| cell.replace('|', "\\|")).join(" | ")
    );
}

/// A code span, in which no text can be markup, a link or a mention.
pub fn code(text: &str) -> String {
    // Before a table's `\|`, a backslash would free the bar again.
    let text = escape_control(text).replace("\\|", "\\ |");
    let longest = text
        .split(|character| character != '`')
        .map(str::len)
        .max()
        .unwrap_or(0);
    let fence = "`".repeat(longest + 1);
    let gap = if longest > 0 || text.is_empty() {
        " "
    } else {
        ""
    };
    format!("{fence}{gap}{text}{gap}{fence}")
}
