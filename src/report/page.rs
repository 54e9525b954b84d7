//! The status page: one document, with no script and nothing to fetch. maud escapes every value.

use std::collections::{BTreeMap, BTreeSet};

use maud::{DOCTYPE, Markup, PreEscaped, html};
use tracing::Level;

use super::summary::IN_SYNC;
use super::{ChangeReport, Report, ScopeReport, Status, escape_control, hosts, log, text};
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_model::{
    BrokenRule, Event, FindingKind, Impact, Layout, NodeSummary, Version, VmId, VmLayout,
};

pub const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'";
pub const EVENTS: usize = 30;
const SECONDS_TO_REFRESH: u32 = 10;
const CHANGES: usize = 50;
/// Far from each other, and from the red of a broken rule.
const HUES: [u16; 6] = [212, 165, 275, 38, 320, 95];

/// `events` has the newest first.
pub fn render(status: &Status, events: &[Event], now: Time) -> String {
    let report = &status.report;
    let rules = report.broken_rules();
    let flagged = rules.iter().flat_map(|rule| &rule.vms).copied().collect();
    let is_bad = report.has_errors() || !status.problems().0.is_empty();
    let mood = if is_bad {
        "bad"
    } else if report.in_sync && status.pauses.is_empty() {
        "good"
    } else {
        "busy"
    };
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="refresh" content=(SECONDS_TO_REFRESH);
                link rel="icon" href="data:,";
                title { "kedge: " (status.verdict()) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                header {
                    h1 { "kedge" }
                    strong #verdict .badge .(mood) { (status.verdict()) }
                    p #commit { (status.title()) }
                }
                (troubles(status, &rules))
                (super::versions::table(report))
                @for layout in &report.proxmox { (hosts(layout, report, &flagged)) }
                @for each in &report.clusters { (cluster(each)) }
                (snapshots(&status.snapshots, now))
                (changes(&report.changes))
                (history(events))
                footer { "Read-only. As of " (now.format("%Y-%m-%d %H:%M:%S UTC")) "." }
            }
        }
    };
    page.into_string()
}

fn troubles(status: &Status, rules: &[BrokenRule]) -> Markup {
    let row = |mood: &str, problem: &Problem| {
        html! { li .(mood) { (escape_control(&problem.headline())) @if let Some(hint) = &problem.hint { small { (escape_control(hint)) } } } }
    };
    html! {
        ul #troubles {
            @for problem in &status.problems().0 { (row("bad", problem)) }
            @for problem in status.snapshots.iter().flat_map(|it| &it.errors) { (row("bad", problem)) }
            @for rule in rules { li .bad .rule { "Broken rule " (escape_control(&rule.name)) ": " (escape_control(&rule.reason)) } }
            @for finding in &status.report.findings {
                (row(if finding.kind == FindingKind::Notice { "busy" } else { "bad" }, &text::finding(finding)))
            }
            @for problem in &status.warnings { (row("busy", problem)) }
            @for note in status.notes() { li .busy { (note) } }
        }
    }
}

fn is_sick(node: &NodeSummary) -> bool {
    ["not ready", "unreachable", "halted"].contains(&node.state.as_str())
}

fn hue(cluster: Option<&str>, report: &Report) -> Option<String> {
    let index = report
        .clusters
        .iter()
        .position(|each| Some(each.name.as_str()) == cluster)?;
    Some(format!("--hue: {}", HUES[index % HUES.len()]))
}

fn hosts(layout: &Layout, report: &Report, flagged: &BTreeSet<VmId>) -> Markup {
    let nodes = report.clusters.iter().flat_map(|cluster| &cluster.nodes);
    let unready = nodes.filter(|node| node.state != "ready");
    let unready = BTreeMap::from_iter(unready.filter_map(|node| Some((node.vmid?, node))));
    let chip = |vm: &VmLayout| {
        let node = unready
            .get(&vm.vmid)
            .filter(|_| vm.cluster.is_some() && vm.running);
        let kind = vm.role.map_or(
            if vm.declared { "plain" } else { "foreign" }.into(),
            |role| role.to_string(),
        );
        html! {
            li .vm .(kind) .stopped[!vm.running] .flagged[flagged.contains(&vm.vmid)]
                .sick[node.is_some_and(|node| is_sick(node))]
                style=[hue(vm.cluster.as_deref(), report)] {
                span { (escape_control(vm.name.as_deref().unwrap_or("(no name)"))) }
                small { (vm.vmid) @if !vm.running { " stopped" } @if let Some(node) = node { " " (node.state) } }
            }
        }
    };
    html! {
        section {
            h2 { "Proxmox " (escape_control(&layout.name)) }
            div .hosts {
                @for host in &layout.hosts {
                    div .host {
                        h3 { (escape_control(&host.name)) @if !host.online { " " span .badge .bad { "offline" } } }
                        @if let Some(maintenance) = &host.maintenance {
                            p .maintenance {
                                span .badge .(if maintenance.safe_to_reboot { "good" } else { "busy" }) { (hosts::verdict(host, maintenance)) }
                                @for line in hosts::details(maintenance) { br; small { (line) } }
                            }
                        }
                        ul { @for vm in &host.vms { (chip(vm)) } }
                    }
                }
            }
            ul .legend {
                @for cluster in &report.clusters {
                    @let hue = hue(Some(&cluster.name), report);
                    li .vm .controlplane style=[&hue] { (cluster.name) " control plane" }
                    li .vm .worker style=[&hue] { (cluster.name) " worker" }
                }
                li .vm .plain { "plain VM" }
                li .vm .foreign { "not in Git" }
            }
        }
    }
}

fn cluster(cluster: &ScopeReport) -> Markup {
    let mood = if cluster.is_stuck() || cluster.degraded {
        "bad"
    } else if cluster.state == IN_SYNC {
        "good"
    } else {
        "busy"
    };
    let shown = |version: &Option<Version>| version.as_ref().map_or("-".into(), Version::to_string);
    html! {
        section {
            h2 { "Cluster " (cluster.name) " " span .badge .(mood) { (cluster.condition()) } }
            @if let Some(rollout) = &cluster.rollout {
                p .rollout { progress max=(rollout.total) value=(rollout.done) {} " Rollout: " (rollout) }
            }
            div .wide {
                table {
                    tr { th { "Node" } th { "Role" } th { "Host" } th { "Talos" } th { "Kubelet" } th { "State" } }
                    @for node in &cluster.nodes {
                        tr {
                            td { (escape_control(&node.name)) }
                            td { (node.role) }
                            td { (escape_control(node.host.as_deref().unwrap_or("-"))) }
                            td { (shown(&node.talos)) }
                            td { (shown(&node.kubelet)) }
                            td .odd[node.state != "ready"] .wrong[is_sick(node)] { (node.state_and_phase()) }
                        }
                    }
                }
            }
        }
    }
}

fn snapshots(reports: &[super::BackupReport], now: Time) -> Markup {
    html! {
        @if !reports.is_empty() {
            section #snapshots {
                h2 { "Snapshots" }
                @for report in reports { p { (report.summary(now)) } }
            }
        }
    }
}

fn changes(changes: &[ChangeReport]) -> Markup {
    html! {
        @if !changes.is_empty() {
            section #changes {
                h2 { "Changes" }
                div .wide {
                    table {
                        @for change in changes.iter().take(CHANGES) {
                            tr {
                                td { (change.action) " " (escape_control(&change.object)) }
                                td .odd[change.impact != Impact::Safe] { (change.impact) }
                                td .long {
                                    @if let Some(wait) = &change.waits { "waits: " (escape_control(&wait.reason)) }
                                    (escape_control(change.next_step.as_deref().unwrap_or_default()))
                                }
                            }
                        }
                    }
                }
                @if changes.len() > CHANGES { p { "And " (changes.len() - CHANGES) " more." } }
            }
        }
    }
}

fn history(events: &[Event]) -> Markup {
    html! {
        section #events {
            h2 { "Recent events" }
            div .wide {
                table {
                    @for event in events {
                        @let level = log::level(&event.what);
                        tr {
                            td { time { (event.time.format("%m-%d %H:%M:%S")) } }
                            td .long .odd[level == Level::WARN] .wrong[level == Level::ERROR] { (text::event(event)) }
                        }
                    }
                }
            }
        }
    }
}
