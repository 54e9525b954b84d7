//! What the HA manager tells of itself.

use serde_json::{Value, json};

use super::manager::{FENCE, State};
use super::{DisarmMode, Ha, section_row};
use crate::Pve;
use crate::proxmox::Proxmox;
use crate::proxmox::api::{Call, Reply, merged};

impl Ha {
    /// The manager's state for a service, or the requested one until it has any.
    pub fn shown_state(&self, vmid: u32) -> Option<&str> {
        let requested = self.requested(vmid)?;
        Some(
            self.services
                .get(&vmid)
                .map_or(requested, |service| service.state.name()),
        )
    }
}

impl Proxmox {
    pub fn read_ha_status(&self, call: &Call) -> Reply {
        let now = self.now.timestamp();
        let quorate = self.is_quorate();
        let status = if quorate {
            "OK".to_owned()
        } else {
            format!("No quorum on node '{}'!", call.entry)
        };
        let quorum =
            json!({"id": "quorum", "type": "quorum", "node": call.entry, "status": status});
        let mut rows = vec![merged(quorum, json!({"quorate": u8::from(quorate)}))];
        let daemon = |id: String, kind: &str, host: &str| {
            let (state, time) = match self.hosts[host].down_since {
                Some(since) => ("old timestamp - dead?", since.timestamp()),
                None => ("active", now),
            };
            json!({"id": id, "type": kind, "node": host, "status": format!("{host} ({state})"), "timestamp": time})
        };
        rows.extend(
            self.ha
                .master
                .iter()
                .map(|master| daemon("master".to_owned(), "master", master)),
        );
        if self.version == Pve::V9 {
            let state = match self.ha.disarm {
                Some(disarm) => disarm.state(),
                None if self.ha.master.is_some() => "armed",
                None => "standby",
            };
            rows.push(json!({
                "id": "fencing", "type": "fencing", "node": self.ha.master.as_ref().unwrap_or(&call.entry),
                "status": state, "armed-state": state, "resource_mode": self.ha.disarm.map(|disarm| disarm.mode),
            }));
        }
        rows.extend(
            self.known_to_manager()
                .into_iter()
                .map(|host| daemon(format!("lrm:{host}"), "lrm", host)),
        );
        rows.extend(
            self.ha
                .resources
                .keys()
                .filter_map(|vmid| self.service_row(*vmid)),
        );
        Ok(rows.into())
    }

    pub fn read_manager_status(&self, call: &Call) -> Reply {
        let hosts: Value = self
            .known_to_manager()
            .into_iter()
            .map(|host| (host, self.ha_host_state(host)))
            .collect();
        let services = self.ha.services.iter().filter_map(|(vmid, service)| {
            let vm = self.vms.get(vmid)?;
            let running = vm.running.as_ref().map(|_| 1);
            let row = json!({
                "node": vm.host, "state": service.state.name(), "target": service.target, "running": running,
                "maintenance_node": self.ha.displaced.get(vmid),
            });
            Some((format!("vm:{vmid}"), row))
        });
        let manager = self.ha.master.as_ref().map(|master| {
            json!({
                "master_node": master, "timestamp": self.now.timestamp(), "service_status": services.collect::<Value>(),
                "disarm": self.ha.disarm.map(|disarm| json!({"mode": disarm.mode, "state": disarm.state()})),
            })
        });
        Ok(json!({
            "manager_status": merged(json!({"node_status": hosts}), manager.unwrap_or_default()),
            "quorum": {"node": call.entry, "quorate": u8::from(self.is_quorate()).to_string()},
        }))
    }

    /// None until the manager has run.
    pub fn ha_host_state(&self, host: &str) -> Option<&'static str> {
        self.ha.master.as_ref()?;
        Some(match host {
            _ if self.faults.in_maintenance.contains(host) => "maintenance",
            _ if self.is_up(host) => "online",
            _ if self.is_down_for(host, FENCE) && self.has_service_to_fence(host) => "fence",
            _ => "unknown",
        })
    }

    fn has_service_to_fence(&self, host: &str) -> bool {
        let is_here = |vmid| self.vms.get(vmid).is_some_and(|vm| vm.host == host);
        self.ha
            .services
            .iter()
            .any(|(vmid, service)| service.state == State::Fence && is_here(vmid))
    }

    fn service_row(&self, vmid: u32) -> Option<Value> {
        let vm = self.vms.get(&vmid)?;
        let requested = self.ha.requested(vmid)?;
        let known = self.ha.services.get(&vmid).map(|service| service.state);
        let state = match (known, requested) {
            _ if self.ha.is_disarmed(DisarmMode::Ignore) => "ignore",
            (_, "ignored") | (Some(State::Stopped), "disabled") => requested,
            (None, _) => "queued",
            (Some(State::Started | State::Stopped), "started")
                if vm.running.is_none() && self.is_up(&vm.host) =>
            {
                "starting"
            }
            (Some(State::Started | State::RequestStop), "stopped" | "disabled") => "stopping",
            (Some(state), _) => state.name(),
        };
        let defaults = json!({"max_restart": 1, "max_relocate": 1, "failback": (self.version == Pve::V9).then_some(1)});
        let row = json!({
            "id": format!("service:vm:{vmid}"), "type": "service", "sid": format!("vm:{vmid}"), "node": vm.host,
            "state": state, "request_state": requested, "crm_state": known.map(State::name),
            "status": format!("vm:{vmid} ({}, {state})", vm.host),
        });
        Some(merged(
            merged(defaults, section_row(&self.ha.resources[&vmid])),
            row,
        ))
    }
}
