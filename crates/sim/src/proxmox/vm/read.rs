//! Reads about one VM. Unlike `/cluster/resources`, these ask its host and do not lag.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::nic::{Loss, tap_name};
use super::{Vm, is_cloud_init_key};
use crate::proxmox::api::{Call, Error, Reply, Rows, is_numeric_option, merged};
use crate::proxmox::{DisarmMode, Proxmox, Section};

fn shown(key: &str, value: &str) -> Value {
    match value.parse::<i64>() {
        _ if key == "cipassword" => json!("**********"),
        Ok(number) if is_numeric_option(key) => json!(number),
        _ => json!(value),
    }
}

/// A row for each key, with `pending` or `delete` where `new` differs from `old`.
fn differences(old: &Section, new: &Section) -> Vec<Value> {
    let row = |key: &String| {
        let old = old.get(key);
        let new = new.get(key);
        json!({
            "key": key,
            "value": old.map(|value| shown(key, value)),
            "pending": if new == old { None } else { new.map(|value| shown(key, value)) },
            "delete": new.is_none().then_some(1),
        })
    };
    BTreeSet::from_iter(old.keys().chain(new.keys()))
        .into_iter()
        .map(row)
        .collect()
}

impl Vm {
    pub(super) fn cloud_init_values(&self) -> Section {
        self.config
            .iter()
            .filter(|(key, _)| is_cloud_init_key(key))
            .map(|(k, v)| (k.clone(), v.clone()))
            .collect()
    }
}

impl Proxmox {
    pub fn list_vms(&self, call: &Call) -> Rows {
        let visible = self
            .vmids_on(call.host())
            .into_iter()
            .filter(|vmid| self.may_see(call.caller, *vmid));
        Ok(visible
            .map(|vmid| self.status_row(vmid, call.flag("full")))
            .collect())
    }

    pub fn read_vm_status(&self, call: &Call) -> Reply {
        self.vm(call.host(), call.vmid())?;
        let row = self.status_row(call.vmid(), true);
        let state = self
            .ha
            .shown_state(call.vmid())
            .filter(|_| !self.ha.is_disarmed(DisarmMode::Ignore));
        let more = json!({"ha": {"managed": u8::from(state.is_some()), "state": state}});
        Ok(merged(row, more))
    }

    /// Without `current`, a change that is only pending looks done.
    pub fn read_config(&self, call: &Call) -> Reply {
        if call.flag("current") && call.get("snapshot").is_some() {
            return Err(Error::field(
                "snapshot",
                "cannot use 'snapshot' parameter with 'current'",
            ));
        }
        let vm = self.vm(call.host(), call.vmid())?;
        let config = if let Some(name) = call.get("snapshot") {
            vm.snapshot(name)?.shown_config()
        } else if call.flag("current") {
            vm.config.clone()
        } else {
            vm.config_with_pending()
        };
        let values = config
            .iter()
            .map(|(key, value)| (key, shown(key, value)))
            .collect();
        Ok(merged(values, json!({"digest": vm.digest()})))
    }

    pub fn list_pending(&self, call: &Call) -> Rows {
        let vm = self.vm(call.host(), call.vmid())?;
        let mut rows = differences(&vm.config, &vm.config_with_pending());
        rows.push(json!({"key": "digest", "value": vm.digest()}));
        Ok(rows)
    }

    pub fn list_cloud_init(&self, call: &Call) -> Rows {
        let vm = self.vm(call.host(), call.vmid())?;
        let mut rows = differences(&vm.seeded, &vm.cloud_init_values());
        // Of the name and the addresses, upstream lists only that one is new or gone.
        rows.retain(|row| {
            let key = row["key"].as_str().unwrap_or_default();
            let is_addition = row["value"].is_null() && vm.running.is_some();
            !(key == "name" || key.starts_with("ipconfig")) || is_addition || row["delete"] == 1
        });
        Ok(rows)
    }

    /// `status` tells only whether there is a QEMU. In full, that is asked for more.
    fn status_row(&self, vmid: u32, in_full: bool) -> Value {
        let vm = &self.vms[&vmid];
        let mut own = json!({
            "vmid": vmid, "cpus": vm.cpus(), "maxcpu": null, "template": vm.is_template().then_some(1),
            "tags": vm.config.get("tags"), "lock": vm.config.get("lock"), "diskread": null, "diskwrite": null,
            "status": if vm.running.is_some() { "running" } else { "stopped" },
            "pid": vm.running.as_ref().map(|_| 2000 + vmid % 30_000),
            "serial": vm.config.keys().any(|key| key.starts_with("serial")).then_some(1),
            "qmpstatus": in_full.then(|| vm.qmp_status()),
        });
        if let Some(run) = vm.running.as_ref().filter(|_| in_full) {
            let plugged = vm
                .nics()
                .filter(|(key, _)| run.lost_nics.get(*key) != Some(&Loss::Unplugged));
            own["nics"] = plugged
                .map(|(key, _)| (tap_name(vmid, key), json!({"netin": 0, "netout": 0})))
                .collect();
        }
        merged(self.sample(vmid, vm).fields(self.now), own)
    }
}
