//! Resource pools and Ceph pools.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::{Value, json};

use super::api::{Call, Reply, Rows};
use super::faults::Condition;
use super::job::{Job, TaskKind};
use super::storage::Storage;
use super::{Proxmox, property};
use crate::Pve;

#[derive(Clone)]
pub struct Details {
    comment: Option<String>,
    storages: BTreeSet<String>,
}

impl Proxmox {
    pub(super) fn list_pools(&self, call: &Call) -> Rows {
        if let Some(pool) = call.get("poolid") {
            self.require(call.caller, &format!("/pool/{pool}"), "Pool.Audit")?;
            return Ok(vec![self.read_pool(call)?]);
        }
        let visible = self
            .pools
            .keys()
            .filter(|pool| self.may(call.caller, &format!("/pool/{pool}"), "Pool.Audit"));
        Ok(visible
            .map(|pool| json!({"poolid": pool, "comment": self.pool_details[pool].comment}))
            .collect())
    }

    pub(super) fn read_pool(&self, call: &Call) -> Reply {
        let pool = call.text("poolid");
        self.check_pool(Some(pool))?;
        let details = &self.pool_details[pool];
        let vms = self.pools[pool]
            .iter()
            .filter(|vmid| self.vms.contains_key(vmid));
        let storages = details
            .storages
            .iter()
            .map(|name| json!({"type": "storage", "storage": name}));
        let members = vms
            .map(|vmid| self.resource_row(call, *vmid))
            .chain(storages);
        let members: Value = members
            .filter(|row| call.get("type").is_none_or(|kind| row["type"] == kind))
            .collect();
        Ok(json!({"poolid": pool, "comment": details.comment, "members": members}))
    }

    pub(super) fn add_pool(&mut self, call: &Call) -> Reply {
        let pool = call.text("poolid");
        let (parent, name) = pool.rsplit_once('/').unzip();
        let why = match parent {
            _ if self.pools.contains_key(pool) => format!("pool '{pool}' already exists"),
            Some(parent) if !self.pools.contains_key(parent) => {
                format!("parent '{parent}' of pool '{pool}' does not exist")
            }
            _ if self.version == Pve::V9
                && !name
                    .unwrap_or(pool)
                    .starts_with(|first: char| first.is_ascii_alphabetic()) =>
            {
                "pool name must start with a letter".to_owned()
            }
            _ => {
                let comment = call.get("comment").map(str::to_owned);
                self.pools.insert(pool.to_owned(), BTreeSet::new());
                self.pool_details.insert(
                    pool.to_owned(),
                    Details {
                        comment,
                        storages: BTreeSet::new(),
                    },
                );
                return Ok(Value::Null);
            }
        };
        Err(format!("create pool failed: {why}").into())
    }

    /// All or nothing. A member need not exist.
    pub(super) fn edit_pool(&mut self, call: &Call) -> Reply {
        let pool = call.text("poolid");
        let failed = |why: String| format!("update pools failed: {why}");
        self.check_pool(Some(pool)).map_err(failed)?;
        let is_removal = call.flag("delete");
        let vmids: Vec<u32> = property::list(call.text("vms"))
            .filter_map(|vmid| vmid.parse().ok())
            .collect();
        for vmid in &vmids {
            self.check_member(call, *vmid).map_err(failed)?;
        }
        let mut details = self.pool_details[pool].clone();
        for name in property::list(call.text("storage")) {
            if is_removal && !details.storages.remove(name) {
                return Err(failed(format!("Storage '{name}' is not a pool member")).into());
            }
            if !is_removal && !details.storages.insert(name.to_owned()) {
                return Err(failed(format!("Storage '{name}' is already a pool member")).into());
            }
        }
        details.comment = call.get("comment").map(str::to_owned).or(details.comment);
        self.pool_details.insert(pool.to_owned(), details);
        for vmid in vmids {
            self.put_in_pool(vmid, (!is_removal).then_some(pool));
        }
        Ok(Value::Null)
    }

    pub(super) fn remove_pool(&mut self, call: &Call) -> Reply {
        let pool = call.text("poolid");
        self.check_pool(Some(pool))
            .map_err(|why| format!("delete pool failed: {why}"))?;
        let pools = self
            .pools
            .keys()
            .filter(|other| other.starts_with(&format!("{pool}/")));
        let vms = self.pools[pool]
            .iter()
            .filter(|vmid| self.vms.contains_key(vmid));
        let storages = self.pool_details[pool]
            .storages
            .iter()
            .filter(|name| self.storage(name).is_ok());
        let content = pools
            .map(|other| format!("pool '{other}'"))
            .chain(vms.map(|vmid| format!("VM {vmid}")))
            .chain(storages.map(|name| format!("storage '{name}'")))
            .next();
        if let Some(content) = content {
            return Err(format!(
                "delete pool failed: pool '{pool}' is not empty (contains {content})"
            )
            .into());
        }
        self.pools.remove(pool);
        self.pool_details.remove(pool);
        self.forget_grants_on(&format!("/pool/{pool}"));
        Ok(Value::Null)
    }

    /// Inside the lock on the users' file, even a lacking privilege comes as a 500.
    fn check_member(&self, call: &Call, vmid: u32) -> Result<(), String> {
        let pool = call.text("poolid");
        let privileges = ["Permissions.Modify", "VM.Allocate"];
        self.require_any(call.caller, &format!("/vms/{vmid}"), &privileges)
            .map_err(|error| error.to_string())?;
        match (self.pool_of(vmid), call.flag("delete")) {
            (own, true) if own != Some(pool) => Err(format!("VM {vmid} is not a pool member")),
            (Some(own), false) if own == pool => Err(format!("VM {vmid} is already a pool member")),
            (Some(own), false) if !call.flag("allow-move") => Err(format!(
                "VM {vmid} belongs already to pool '{own}' and 'allow-move' is not set"
            )),
            _ => Ok(()),
        }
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
        self.check_ceph_installed(call.host())?;
        let row = |((name, (size, least)), number): ((&String, &(u8, u8)), u32)| json!({"pool": number, "pool_name": name, "size": size, "min_size": least, "pg_num": 128, "type": "replicated"});
        Ok(self.ceph_pools.iter().zip(1..).map(row).collect())
    }

    pub(super) fn check_ceph_installed(&self, host: &str) -> Result<(), String> {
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
