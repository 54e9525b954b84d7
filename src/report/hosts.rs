//! The hosts in maintenance, in words for `status`, `plan` and the page.

use std::fmt::Write;

use console::style;
use kedge_model::{HostLayout, HostMaintenance};

use super::{Report, escape_control};

/// Empty while no host is in maintenance.
pub fn text(report: &Report) -> String {
    let mut out = String::new();
    for host in report.proxmox.iter().flat_map(|layout| &layout.hosts) {
        let Some(maintenance) = &host.maintenance else {
            continue;
        };
        let title = style(format!("host {}", escape_control(&host.name))).bold();
        let verdict = style(verdict(host, maintenance));
        let verdict = if maintenance.safe_to_reboot {
            verdict.green()
        } else {
            verdict.yellow()
        };
        let _ = writeln!(out, "{title}: {verdict}");
        for line in details(maintenance) {
            let _ = writeln!(out, "  {line}");
        }
        out.push('\n');
    }
    out
}

pub(super) fn verdict(host: &HostLayout, maintenance: &HostMaintenance) -> &'static str {
    if !host.online {
        "in maintenance, and offline"
    } else if maintenance.safe_to_reboot {
        "empty, and safe to reboot"
    } else if maintenance.empty {
        "empty of kedge's VMs, but do not reboot it yet"
    } else {
        "not empty yet"
    }
}

pub(super) fn details(maintenance: &HostMaintenance) -> Vec<String> {
    let mut lines = maintenance.reasons.clone();
    if !maintenance.others.is_empty() {
        lines.push(format!("left alone: {}", maintenance.others.join(", ")));
    }
    lines.extend(maintenance.ceph.iter().map(|it| format!("Ceph: {it}")));
    if let Some(command) = &maintenance.ha_command {
        lines.push(format!("to have HA keep it empty too, run `{command}`"));
    }
    lines.iter().map(|line| escape_control(line)).collect()
}
