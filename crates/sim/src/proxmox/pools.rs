//! Resource pools and Ceph pools.

use std::sync::Arc;

use serde_json::{Value, json};

use super::api::{Call, Reply, Rows};
use super::faults::Condition;
use super::storage::Storage;
use super::worker::{Job, TaskKind};
use super::{Proxmox, property};

impl Proxmox {
    pub(super) fn list_pools(&self, call: &Call) -> Rows {
        let visible = self
            .pools
            .keys()
            .filter(|pool| self.may(call.caller, &format!("/pool/{pool}"), "Pool.Audit"));
        Ok(visible.map(|pool| json!({"poolid": pool})).collect())
    }

    pub(super) fn add_pool(&mut self, call: &Call) -> Reply {
        let pool = call.text("poolid");
        self.require(call.caller, &format!("/pool/{pool}"), "Pool.Allocate")?;
        if self.version == crate::Pve::V9
            && !pool.starts_with(|first: char| first.is_ascii_alphabetic())
        {
            return Err("pool name must start with a letter".into());
        }
        if self.pools.contains_key(pool) {
            return Err(format!("create pool failed: pool '{pool}' already exists").into());
        }
        self.pools.insert(pool.to_owned(), Default::default());
        Ok(Value::Null)
    }

    pub(super) fn edit_pool(&mut self, call: &Call) -> Reply {
        let pool = call.text("poolid");
        self.require(call.caller, &format!("/pool/{pool}"), "Pool.Allocate")?;
        self.check_pool(Some(pool))?;
        for vmid in property::list(call.text("vms")).filter_map(|vmid| vmid.parse().ok()) {
            self.require(call.caller, &format!("/vms/{vmid}"), "VM.Allocate")?;
            match (self.pool_of(vmid), call.flag("delete")) {
                _ if !self.vms.contains_key(&vmid) => {
                    return Err(format!("update pools failed: no such VMID '{vmid}'").into());
                }
                (Some(own), true) if own == pool => self.put_in_pool(vmid, None),
                (_, true) => {
                    return Err(
                        format!("update pools failed: VM {vmid} is not a pool member").into(),
                    );
                }
                (Some(own), _) if own == pool => {
                    return Err(
                        format!("update pools failed: VM {vmid} is already a pool member").into(),
                    );
                }
                (Some(own), _) if !call.flag("allow-move") => {
                    return Err(format!(
                        "update pools failed: VM {vmid} belongs already to pool '{own}' and 'allow-move' is not set"
                    )
                    .into());
                }
                _ => self.put_in_pool(vmid, Some(pool)),
            }
        }
        Ok(Value::Null)
    }

    pub(super) fn check_pool(&self, pool: Option<&str>) -> Result<(), String> {
        pool.filter(|pool| !self.pools.contains_key(*pool))
            .map_or(Ok(()), |pool| Err(format!("pool '{pool}' does not exist")))
    }

    pub(super) fn pool_of(&self, vmid: u32) -> Option<&str> {
        self.pools
            .iter()
            .find(|(_, members)| members.contains(&vmid))
            .map(|(pool, _)| pool.as_str())
    }

    pub(super) fn put_in_pool(&mut self, vmid: u32, pool: Option<&str>) {
        for (name, members) in &mut self.pools {
            if Some(name.as_str()) == pool {
                members.insert(vmid)
            } else {
                members.remove(&vmid)
            };
        }
    }

    pub(super) fn list_ceph_pools(&self, call: &Call) -> Rows {
        self.require(call.caller, "/", "Sys.Audit")
            .or_else(|_| self.require(call.caller, "/", "Datastore.Audit"))?;
        self.check_ceph_installed(call.host())?;
        let row = |((name, (size, least)), number): ((&String, &(u8, u8)), u32)| json!({"pool": number, "pool_name": name, "size": size, "min_size": least, "pg_num": 128, "type": "replicated"});
        Ok(self.ceph_pools.iter().zip(1..).map(row).collect())
    }

    fn check_ceph_installed(&self, host: &str) -> Result<(), String> {
        match self.condition(&Condition::CephMissing(host.to_owned())) {
            Some(_) => Err("binary not installed: /usr/bin/ceph-mon".to_owned()),
            None => Ok(()),
        }
    }

    /// A pool becomes a storage only with `add_storages`.
    pub(super) fn add_ceph_pool(&mut self, call: &Call) -> Reply {
        self.check_ceph_installed(call.host())?;
        let name = call.text("name").to_owned();
        let is_storage = call.flag("add_storages");
        if is_storage {
            self.require(call.caller, "/storage", "Datastore.Allocate")?;
        }
        let replicas = (
            call.number("size").unwrap_or(3),
            call.number("min_size").unwrap_or(2),
        );
        let job = Job::new(TaskKind::CephPool, 0).with_id(&name).then(6, move |proxmox| {
            proxmox.ceph_pools.insert(name.clone(), replicas);
            if is_storage && proxmox.storage(&name).is_ok() {
                return Err(format!(
                    "adding PVE storage for ceph pool '{name}' failed: storage ID '{name}' already defined"
                ));
            }
            if is_storage {
                proxmox.storages.push(Arc::new(Storage::rbd(&name)));
            }
            Ok(())
        });
        self.reply_with_task(call, job)
    }
}
