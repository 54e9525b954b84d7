//! Reads about the cluster and its hosts.

use serde_json::{Value, json};

use super::Proxmox;
use super::api::{Call, Error, Reply, Rows, merged};
use crate::Pve;

const HOST_CPUS: u32 = 64;

impl Proxmox {
    pub(super) fn read_version(&self, _: &Call) -> Reply {
        let (release, version) = match self.version {
            Pve::V8 => ("8.4", "8.4.21"),
            Pve::V9 => ("9.2", "9.2.11"),
        };
        Ok(json!({"release": release, "version": version, "repoid": "51a0c0de51a0c0de"}))
    }

    /// Its CPUs and its bytes of memory.
    pub(super) fn host_size(&self, host: &str) -> (u32, u64) {
        let small = self.faults.small_hosts.get(host).copied();
        small.unwrap_or((HOST_CPUS, self.host_memory))
    }

    /// A lone host has no cluster row.
    pub(super) fn list_cluster_status(&self, call: &Call) -> Rows {
        let count = self.hosts.len();
        let cluster = json!({
            "type": "cluster", "id": "cluster", "name": "sim", "nodes": count, "version": count,
            "quorate": u8::from(self.is_quorate()),
        });
        let hosts = self.hosts.iter().map(|(name, host)| {
            json!({
                "type": "node", "id": format!("node/{name}"), "name": name, "ip": host.address, "level": "",
                "nodeid": if count > 1 { host.address.octets()[3] } else { 0 },
                "online": u8::from(self.is_member(call, name)), "local": u8::from(*name == call.entry),
            })
        });
        Ok((count > 1)
            .then_some(cluster)
            .into_iter()
            .chain(hosts)
            .collect())
    }

    pub(super) fn list_hosts(&self, call: &Call) -> Rows {
        Ok(self
            .hosts
            .keys()
            .map(|name| self.host_row(call, name))
            .collect())
    }

    pub(super) fn list_resources(&self, call: &Call) -> Rows {
        let wanted = |kind| call.get("type").is_none_or(|wanted| wanted == kind);
        let mut rows = Vec::new();
        if wanted("vm") {
            let visible = self
                .vms
                .keys()
                .filter(|vmid| self.may_see(call.caller, **vmid));
            rows.extend(visible.map(|vmid| self.resource_row(call, *vmid)));
        }
        for host in self.hosts.keys() {
            let online = self.is_member(call, host);
            if wanted("node") {
                rows.push(merged(self.host_row(call, host), json!({"cgroup-mode": online.then_some(2), "hastate": self.ha_host_state(host)})));
            }
            for storage in self.storages.iter().filter(|_| wanted("storage")) {
                if !self.may(
                    call.caller,
                    &format!("/storage/{}", storage.name),
                    "Datastore.Audit",
                ) {
                    continue;
                }
                let row = json!({
                    "type": "storage", "id": format!("storage/{host}/{}", storage.name), "node": host,
                    "storage": storage.name, "plugintype": storage.plugin, "content": storage.content,
                    "shared": u8::from(storage.shared), "status": "unknown",
                });
                let works = online && self.check_active(storage, host).is_ok();
                let report = works.then(|| json!({"status": "available", "maxdisk": storage.capacity, "disk": self.space_used(storage, host)}));
                rows.push(merged(row, report.unwrap_or_default()));
            }
            if self.version == Pve::V8
                && wanted("sdn")
                && self.may(call.caller, "/sdn", "SDN.Audit")
            {
                let id = format!("sdn/{host}/localnetwork");
                rows.push(json!({"type": "sdn", "id": id, "node": host, "sdn": "localnetwork", "status": "ok"}));
            }
            if self.version == Pve::V9
                && wanted("network")
                && self.may(call.caller, "/sdn", "SDN.Audit")
            {
                rows.push(json!({
                    "type": "network", "id": format!("network/{host}/zone/localnetwork"), "node": host,
                    "network": "localnetwork", "network-type": "zone", "status": "ok",
                }));
            }
        }
        Ok(rows)
    }

    /// Sees hidden VMs too, and reserves nothing.
    pub(super) fn read_next_id(&self, call: &Call) -> Reply {
        match call.number::<u32>("vmid") {
            Some(vmid) if self.vms.contains_key(&vmid) => {
                Err(Error::field("vmid", format!("VM {vmid} already exists")))
            }
            Some(vmid) => Ok(json!(vmid.to_string())),
            None => Ok(json!(
                (100..u32::MAX)
                    .find(|vmid| !self.vms.contains_key(vmid))
                    .map(|vmid| vmid.to_string())
            )),
        }
    }

    /// Staged edits show only as a diff beside the data.
    pub(super) fn read_interfaces(&self, call: &Call) -> Reply {
        let row = |name: &str, kind: &str| json!({"iface": name, "type": kind, "active": 1, "autostart": 1, "method": "manual", "families": ["inet"]});
        let wanted = |kinds: &[&str]| call.get("type").is_none_or(|kind| kinds.contains(&kind));
        let mut rows = Vec::new();
        let is_usable = |name: &String| {
            let path = format!("/sdn/zones/{}/{name}", self.zone_of(name));
            self.may_any(call.caller, &path, &["SDN.Audit", "SDN.Use"])
        };
        let usable = self.bridges(call.host()).into_iter().filter(is_usable);
        let (bridges, vnets): (Vec<_>, Vec<_>) =
            usable.partition(|name| self.zone_of(name) == "localnetwork");
        if wanted(&["bridge", "any_bridge", "any_local_bridge", "include_sdn"]) {
            rows.extend(bridges.iter().map(|name| row(name, "bridge")));
        }
        if matches!(call.get("type"), Some("any_bridge" | "include_sdn")) {
            rows.extend(
                vnets
                    .iter()
                    .map(|name| merged(row(name, "vnet"), json!({"active": "1"}))),
            );
        }
        if wanted(&["eth", "include_sdn"]) {
            rows.push(row("eno1", "eth"));
        }
        let mut reply = json!({"data": rows});
        if self.sdn.edited_hosts.contains(call.host()) {
            reply["changes"] = json!("@@ -9 +9,2 @@\n+\tmtu 9000\n");
        }
        Ok(reply)
    }

    /// In a partition each host sees only itself.
    fn is_member(&self, call: &Call, host: &str) -> bool {
        self.is_up(host) && (!self.faults.partitioned || host == call.entry)
    }

    fn host_row(&self, call: &Call, name: &str) -> Value {
        let online = self.is_member(call, name);
        let status = if online { "online" } else { "offline" };
        let row =
            json!({"type": "node", "id": format!("node/{name}"), "node": name, "status": status});
        if !online || !self.may(call.caller, &format!("/nodes/{name}"), "Sys.Audit") {
            return row;
        }
        let uptime = (self.now - self.hosts[name].booted).num_seconds();
        let (cpus, memory) = self.host_size(name);
        let report = json!({
            "level": "", "maxcpu": cpus, "cpu": 0.03125, "maxmem": memory, "mem": memory / 16,
            "maxdisk": 96_u64 << 30, "disk": 8_u64 << 30, "uptime": uptime,
        });
        merged(row, report)
    }

    pub(super) fn resource_row(&self, call: &Call, vmid: u32) -> Value {
        let vm = &self.vms[&vmid];
        let current = json!({
            "type": "qemu", "id": format!("qemu/{vmid}"), "vmid": vmid, "node": vm.host, "status": "unknown",
            "tags": vm.config.get("tags"), "lock": vm.config.get("lock"), "hastate": self.ha.shown_state(vmid),
            "pool": self.pool_of(vmid).filter(|pool| self.may(call.caller, &format!("/pool/{pool}"), "Pool.Audit")),
        });
        merged(
            current,
            self.statistics
                .get(&vmid)
                .map_or(Value::Null, |sample| sample.fields(self.now)),
        )
    }
}
