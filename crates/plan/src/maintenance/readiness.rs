//! Whether a host in maintenance is empty, and safe to reboot.

use std::collections::BTreeSet;

use kedge_model::{
    CephAnswer, Desired, HaState, HostMaintenance, ProxmoxSpec, ProxmoxState,
    ha_maintenance_command,
};

pub fn readiness(
    desired: &Desired,
    settings: &ProxmoxSpec,
    proxmox_state: &ProxmoxState,
    host: &String,
) -> HostMaintenance {
    let declared = desired
        .guests_on(settings)
        .flat_map(|(guest, _)| [guest.vmid, guest.disk_holder]);
    let undeclared = proxmox_state.undeclared_vms.iter().map(|vm| vm.vmid);
    let ours: BTreeSet<_> = declared.chain(undeclared).collect();

    let mut reasons = Vec::new();
    let mut others = Vec::new();
    let mut others_running = 0;
    for (vmid, listed) in proxmox_state.listed.iter() {
        if listed.host != *host || listed.is_template {
            continue;
        }
        let name = format!("{} ({vmid})", listed.name.as_deref().unwrap_or("VM"));
        let is_active_in_ha = matches!(
            proxmox_state.ha_state(*vmid),
            Some(HaState::Started | HaState::Stopped)
        );
        if !ours.contains(vmid) {
            others_running += usize::from(listed.running);
            others.push(if listed.running {
                name
            } else {
                format!("{name}, stopped")
            });
        } else if listed.running {
            reasons.push(format!("{name} still runs there"));
        } else if listed.is_half_made {
            reasons.push(format!("{name} is being made there"));
        } else if is_active_in_ha {
            reasons.push(format!(
                "HA would start or move {name}, which is not `disabled`"
            ));
        } else if proxmox_state.is_ha_yet_to_disable(*vmid) {
            reasons.push(format!("HA has yet to see that {name} has stopped"));
        }
    }
    let empty = reasons.is_empty();
    if others_running > 0 {
        reasons.push("guests that are not kedge's still run there".into());
    }
    reasons.extend(loss_of_quorum(proxmox_state, host));

    let ceph = match proxmox_state.inventory.ceph_answers.get(host) {
        Some(Ok(answers)) => {
            if answers.iter().any(|answer| !answer.is_safe) {
                reasons.push("Ceph cannot do without it now".into());
            }
            (!answers.is_empty()).then(|| ceph_text(answers))
        }
        Some(Err(problem)) => {
            reasons.push(format!("Ceph cannot be asked: {}", problem.message));
            None
        }
        None => None,
    };
    let is_online = proxmox_state.is_online(host);
    let needs_command = is_online
        && !proxmox_state.ha_resources.is_empty()
        && !proxmox_state
            .inventory
            .manager
            .in_maintenance
            .contains(host);
    HostMaintenance {
        empty,
        safe_to_reboot: is_online && reasons.is_empty(),
        reasons,
        others,
        ceph,
        ha_command: needs_command.then(|| ha_maintenance_command("enable", host)),
    }
}

/// A QDevice has a vote that the API does not show, so this speaks only while a host is offline.
fn loss_of_quorum(proxmox_state: &ProxmoxState, host: &str) -> Option<String> {
    let hosts = &proxmox_state.hosts;
    let (offline, _) = hosts
        .iter()
        .find(|(name, online)| !**online && *name != host)?;
    let left = proxmox_state
        .online_hosts()
        .filter(|it| *it != host)
        .count();
    (left * 2 <= hosts.len())
        .then(|| format!("Proxmox would lose its quorum, since {offline} is offline"))
}

fn ceph_text(answers: &[CephAnswer]) -> String {
    match answers.iter().find(|answer| !answer.is_safe) {
        Some(CephAnswer { daemon, reason, .. }) => format!("{daemon} may not stop: {reason}"),
        None => {
            let daemons: Vec<_> = answers.iter().map(|answer| &*answer.daemon).collect();
            format!("{} may stop", daemons.join(", "))
        }
    }
}
