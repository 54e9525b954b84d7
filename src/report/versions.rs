//! The page's table of what each cluster runs, side by side.

use std::collections::BTreeSet;

use maud::{Markup, html};

use super::{Report, ScopeReport, escape_control};

/// Earlier stages come first. A single cluster has nothing to be compared with.
pub fn table(report: &Report) -> Markup {
    let mut clusters: Vec<_> = report.clusters.iter().collect();
    clusters.sort_by_key(|cluster| cluster.stage);
    let mut names = Vec::new();
    for version in clusters.iter().flat_map(|cluster| &cluster.versions) {
        if !names.contains(&&version.name) {
            names.push(&version.name);
        }
    }
    html! {
        @if clusters.len() > 1 {
            section #versions {
                h2 { "Versions" }
                div .wide {
                    table {
                        tr { th {} @for cluster in &clusters { th { (cluster.name) } } }
                        @for name in names {
                            tr { th { (name) } @for cluster in &clusters { (cell(cluster, name)) } }
                        }
                        tr {
                            th { "Waits for" }
                            @for cluster in &clusters { td { (awaited(cluster, report)) } }
                        }
                    }
                }
            }
        }
    }
}

fn cell(cluster: &ScopeReport, name: &str) -> Markup {
    let Some(version) = cluster.versions.iter().find(|it| it.name == name) else {
        return html! { td { "-" } };
    };
    let running = match &version.running[..] {
        [] => "?".into(),
        running => escape_control(&running.join(", ")),
    };
    let is_behind = version.running != [version.wanted.clone()];
    html! { td .odd[is_behind] { (running) @if is_behind { " → " (version.wanted) } } }
}

fn awaited(cluster: &ScopeReport, report: &Report) -> String {
    let mut awaited = BTreeSet::new();
    for change in &report.changes {
        if change.cluster.as_ref() == Some(&cluster.name)
            && let Some(wait) = &change.waits
            && let Some(other) = &wait.cluster
        {
            awaited.insert(match wait.until {
                Some(until) => format!("{other}, until {}", until.format("%Y-%m-%d %H:%M UTC")),
                None => other.clone(),
            });
        }
    }
    if awaited.is_empty() {
        return "-".into();
    }
    Vec::from_iter(awaited).join("; ")
}
