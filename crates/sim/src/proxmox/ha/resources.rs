//! The API of HA resources, and the requests that power and migration calls turn into.

use serde_json::{Value, json};

use super::manager::State;
use super::{DisarmMode, check_digest, digest, edit, section_row, vmid_of};
use crate::Pve;
use crate::proxmox::access::Caller;
use crate::proxmox::api::{Call, Reply, Rows, merged};
use crate::proxmox::job::{Job, TaskKind};
use crate::proxmox::{Proxmox, Section};

const KEYS: [&str; 6] = [
    "state",
    "max_restart",
    "max_relocate",
    "failback",
    "group",
    "comment",
];

impl Proxmox {
    pub fn list_ha_resources(&self, call: &Call) -> Rows {
        if call.get("type") == Some("ct") {
            return Ok(Vec::new());
        }
        let digest = digest(&self.ha.resources);
        self.ha
            .resources
            .keys()
            .map(|vmid| self.ha_resource_row(*vmid, &digest))
            .collect()
    }

    pub fn read_ha_resource(&self, call: &Call) -> Reply {
        self.ha_resource_row(self.sid(call)?, &digest(&self.ha.resources))
    }

    /// The state is `started` unless given, so this boots the VM.
    pub fn add_ha_resource(&mut self, call: &Call) -> Reply {
        let vmid = self.sid(call)?;
        if call.get("type") == Some("ct") {
            return Err("types does not match".into());
        }
        if !self.vms.contains_key(&vmid) {
            return Err(format!("resource 'vm:{vmid}' does not exist in cluster").into());
        }
        if self.ha.resources.contains_key(&vmid) {
            return Err(
                format!("create resource failed: resource ID 'vm:{vmid}' already defined").into(),
            );
        }
        self.store_ha_resource(call, Section::new())
    }

    pub fn edit_ha_resource(&mut self, call: &Call) -> Reply {
        let vmid = self.sid(call)?;
        if call.get("state") != Some("disabled") {
            self.check_not_in_error(vmid)?;
        }
        let failed = |reason| format!("update resources config failed: {reason}");
        check_digest(call, &self.ha.resources).map_err(failed)?;
        let resource = self
            .ha
            .resources
            .get(&vmid)
            .ok_or_else(|| failed(format!("no such resource 'vm:{vmid}'")))?;
        self.store_ha_resource(call, resource.clone())
    }

    pub fn remove_ha_resource(&mut self, call: &Call) -> Reply {
        let vmid = self.sid(call)?;
        if !self.ha.resources.contains_key(&vmid) {
            return Err(format!("cannot delete service 'vm:{vmid}', not HA managed!").into());
        }
        self.ha.forget(vmid, call.get("purge") != Some("0"));
        Ok(Value::Null)
    }

    /// A refusal by a rule is no error here: it shows in the result.
    pub fn migrate_ha_resource(&mut self, call: &Call) -> Reply {
        let vmid = self.sid(call)?;
        let target = call.host();
        if !self.ha.resources.contains_key(&vmid) {
            return Err(format!("resource 'vm:{vmid}' is not HA managed").into());
        }
        self.check_not_in_error(vmid)?;
        self.ha.queued.insert(vmid, target.to_owned());
        let mut result = json!({"sid": format!("vm:{vmid}"), "requested-node": target});
        if let Some(peer) = self.separated_peer_on(vmid, target) {
            result["blocking-resources"] =
                json!([{"sid": format!("vm:{peer}"), "cause": "resource-affinity"}]);
        }
        Ok(if self.version == Pve::V9 {
            result
        } else {
            Value::Null
        })
    }

    pub fn queue_migration(&mut self, vmid: u32, target: &str) -> Result<(), String> {
        self.log(format!(
            "Requesting HA migration for VM {vmid} to node {target}"
        ));
        let command = format!("migrate vm:{vmid} {target}");
        self.try_command(vmid, &command)?;
        if let Some(peer) = self.separated_peer_on(vmid, target) {
            self.log(format!(
                "cannot migrate resource 'vm:{vmid}' to node '{target}':"
            ));
            self.log("");
            self.log(format!("- resource 'vm:{peer}' on target node '{target}' in negative affinity with resource 'vm:{vmid}'"));
            return Err(format!(
                "command 'ha-manager {command}' failed: exit code 2"
            ));
        }
        self.ha.queued.insert(vmid, target.to_owned());
        Ok(())
    }

    /// A task runs `ha-manager`, whose reason for a refusal is only in the log.
    fn try_command(&mut self, vmid: u32, command: &str) -> Result<(), String> {
        let why = match self.check_not_in_error(vmid) {
            Err(why) => why,
            Ok(()) if self.ha.resources.contains_key(&vmid) => return Ok(()),
            Ok(()) => format!("no such resource 'vm:{vmid}'"),
        };
        self.log(why);
        Err(format!(
            "command 'ha-manager {command}' failed: exit code 255"
        ))
    }

    /// There are no containers, and a bare number has to be a VM's.
    fn sid(&self, call: &Call) -> Result<u32, String> {
        let sid = call.text("sid");
        match vmid_of(sid) {
            Some(vmid) if sid.contains(':') || self.vms.contains_key(&vmid) => Ok(vmid),
            _ if !sid.contains(':') => Err(format!(
                "unable to detect SID from VMID - VM/CT {sid} does not exist"
            )),
            _ => Err(format!("resource '{sid}' does not exist in cluster")),
        }
    }

    fn store_ha_resource(&mut self, call: &Call, mut resource: Section) -> Reply {
        let vmid = self.sid(call)?;
        match call.get("group") {
            Some(_) if self.version == Pve::V9 => {
                return Err(
                    "invalid parameter 'group': ha groups have been migrated to rules".into(),
                );
            }
            Some(group) if !self.ha.groups.contains_key(group) => {
                return Err(format!("HA group '{group}' does not exist").into());
            }
            _ => edit(&mut resource, call, &KEYS, &[])
                .map_err(|why| format!("update resources config failed: {why}"))?,
        }
        if resource.get("state").is_none_or(|state| state == "enabled") {
            resource.insert("state".to_owned(), "started".to_owned());
        }
        if matches!(call.get("state"), Some("stopped" | "disabled")) {
            self.ha.stop_asked_by.insert(vmid, call.caller.cause());
        }
        self.ha.resources.insert(vmid, resource);
        Ok(Value::Null)
    }

    fn check_not_in_error(&self, vmid: u32) -> Result<(), String> {
        match self.ha.services.get(&vmid).map(|service| service.state) {
            Some(State::Error) => Err(format!(
                "service 'vm:{vmid}' in error state, must be disabled and fixed first"
            )),
            _ => Ok(()),
        }
    }

    fn ha_resource_row(&self, vmid: u32, digest: &str) -> Reply {
        let resource = self
            .ha
            .resources
            .get(&vmid)
            .ok_or_else(|| format!("no such resource 'vm:{vmid}'"))?;
        let identity = json!({"sid": format!("vm:{vmid}"), "type": "vm", "digest": digest});
        Ok(merged(section_row(resource), identity))
    }
}

impl Job {
    /// Rewrites the resource's state and succeeds, long before the manager acts on it.
    pub fn ha_start(vmid: u32) -> Self {
        Self::new(TaskKind::HaStart, vmid).then(1, move |proxmox| {
            proxmox.log(format!("Requesting HA start for VM {vmid}"));
            proxmox.try_command(vmid, &format!("set vm:{vmid} --state started"))?;
            proxmox.ha.request(vmid, "started");
            Ok(())
        })
    }

    /// A stop is a command to the manager, which a frozen one drops.
    pub fn ha_stop(vmid: u32, caller: Caller, timeout: u32) -> Self {
        Self::new(TaskKind::HaStop, vmid).then(1, move |proxmox| {
            proxmox.log(format!("Requesting HA stop for VM {vmid}"));
            proxmox.try_command(vmid, &format!("crm-command stop vm:{vmid} {timeout}"))?;
            if !proxmox.ha.is_disarmed(DisarmMode::Freeze) {
                proxmox.ha.request(vmid, "stopped");
                proxmox.ha.stop_asked_by.insert(vmid, caller.cause());
            }
            Ok(())
        })
    }
}
