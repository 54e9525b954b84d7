//! Migration. A running guest notices nothing, and what is pending stays so.

use serde_json::{Value, json};

use super::Vm;
use super::devices::Drive;
use crate::proxmox::access::Caller;
use crate::proxmox::api::{Call, Error, Reply};
use crate::proxmox::job::{Job, TaskKind};
use crate::proxmox::{Proxmox, property};

const ABORTED: &str = "migration aborted";

impl Proxmox {
    pub fn migrate_vm(&mut self, call: &Call) -> Reply {
        let host = call.host();
        let vmid = call.vmid();
        let target = call.text("target").to_owned();
        self.check_target(host, &target)?;
        if call
            .get("targetstorage")
            .is_some_and(|storage| !["1", "local-lvm"].contains(&storage))
        {
            return Err("the simulator does not migrate to another storage".into());
        }
        let vm = self.vm(host, vmid)?;
        vm.check_lock()?;
        if vm.running.is_some() && !call.flag("online") {
            return Err("can't migrate running VM without --online".into());
        }
        let job = if self.ha.manages(vmid) {
            Job::new(TaskKind::HaMigrate, vmid)
                .then(1, move |proxmox| proxmox.queue_migration(vmid, &target))
        } else {
            Job::migrate(host, vmid, &target, call.flag("with-local-disks"))
        };
        self.reply_with_task(call, job)
    }

    /// `not_allowed_nodes` has an entry for every other host, which is empty if it is allowed.
    pub fn read_migration_preconditions(&self, call: &Call) -> Reply {
        if let Some(target) = call.get("target") {
            self.check_target(call.host(), target)?;
        }
        let vm = self.vm(call.host(), call.vmid())?;
        vm.check_lock()?;
        let others: Vec<_> = self
            .hosts
            .keys()
            .filter(|host| *host != call.host())
            .collect();
        let disk = |(key, drive): (&str, Drive)| {
            json!({
                "volid": drive.volume, "drivename": key, "size": self.volumes.get(&drive.volume).map(|volume| volume.size),
                "shared": 0, "replicate": 1, "cdrom": u8::from(!drive.is_disk()), "is_attached": 1, "is_unused": 0,
                "is_cloudinit": u8::from(drive.is_cloud_init()), "is_tpmstate": u8::from(key == "tpmstate0"), "is_vmstate": 0,
            })
        };
        let peer_on = |host: &str| self.separated_peer_on(call.vmid(), host);
        let hindrance = |host: &str| {
            let blocking = peer_on(host)
                .map(|peer| json!([{"sid": format!("vm:{peer}"), "cause": "resource-affinity"}]));
            json!({"blocking-ha-resources": blocking})
        };
        let allowed: Vec<_> = others
            .iter()
            .filter(|host| peer_on(host).is_none())
            .collect();
        let local = vm
            .drives()
            .filter(|(_, drive)| self.is_local(&drive.volume));
        Ok(json!({
            "running": u8::from(vm.running.is_some()), "local_disks": local.map(disk).collect::<Value>(),
            "local_resources": vm.devices(false), "mapped-resources": vm.devices(true), "mapped-resource-info": {},
            "not_allowed_nodes": others.iter().map(|host| (*host, hindrance(host))).collect::<Value>(), "allowed_nodes": allowed,
        }))
    }

    pub fn run_migration(
        &mut self,
        vmid: u32,
        target: &str,
        seconds: Option<u32>,
    ) -> Result<(), String> {
        let host = self.host_of_idle(vmid)?;
        self.check_target(&host, target)
            .map_err(|error| error.to_string())?;
        if let Some(obstacle) = self.obstacles(&self.vms[&vmid], vmid, true).pop() {
            return Err(obstacle);
        }
        self.spawn_stalled(&host, Job::migrate(&host, vmid, target, true), seconds);
        Ok(())
    }

    /// Each VM goes in a task of its own, and may fail alone. Protection does not stop it.
    pub fn migrate_stopped(&mut self, host: &str, target: &str) -> Result<(), String> {
        self.check_target(host, target)
            .map_err(|error| error.to_string())?;
        if !self.is_up(host) {
            return Err(format!("{host} is down"));
        }
        let mut stopped = self.vmids_on(host);
        stopped.retain(|vmid| self.vms[vmid].running.is_none());
        let mut job = Job::new(TaskKind::MigrateAll, 0);
        for vmid in stopped {
            let path = format!("/nodes/{host}/qemu/{vmid}/migrate");
            let target = target.to_owned();
            job = job.then(0, move |proxmox| {
                proxmox.log(format!("Migrating VM {vmid}"));
                if let Err(refusal) = proxmox.serve_root("POST", &path, &[("target", &target)]) {
                    proxmox.warn(&refusal);
                }
                Ok(())
            });
        }
        self.spawn(host, Caller::Root, job.then(9, |_| Ok(())));
        Ok(())
    }

    fn check_target(&self, host: &str, target: &str) -> Result<(), Error> {
        if target == host {
            return Err(Error::field("target", "target is local node."));
        }
        if !self.hosts.contains_key(target) {
            return Err(format!("no such cluster node '{target}'").into());
        }
        Ok(())
    }

    fn is_local(&self, volume: &str) -> bool {
        let storage = volume
            .split_once(':')
            .and_then(|(name, _)| self.storage(name).ok());
        storage.is_some_and(|storage| !storage.shared)
    }

    /// Why each local volume that cannot go along cannot. Nobody asks whether another VM uses it.
    fn obstacles(&self, vm: &Vm, vmid: u32, with_local_disks: bool) -> Vec<String> {
        let is_attached = |id: &str| {
            vm.drives()
                .any(|(key, drive)| drive.volume == id && drive.is_disk() && key != "tpmstate0")
        };
        let mut obstacles = Vec::new();
        let is_host_drive = |(key, value): (&String, &String)| {
            Drive::of(key, value).is_some_and(|drive| drive.volume == "cdrom")
        };
        if vm.config_with_pending().iter().any(is_host_drive) {
            obstacles.push("can't migrate local cdrom drive".to_owned());
        }
        for id in vm
            .volumes()
            .iter()
            .filter(|id| self.is_local(id) && !id.ends_with("cloudinit"))
        {
            let why = match self.volumes.get(id) {
                _ if id.contains(":iso/") => "local cdrom image".to_owned(),
                Some(volume) if volume.is_visible_from(&vm.host) => {
                    if volume.owner != vmid {
                        format!("owned by other VM (owner = VM {})", volume.owner)
                    } else if vm.is_in_snapshot(id) {
                        "non-migratable snapshot exists".to_owned()
                    } else if vm.running.is_some() && !with_local_disks && is_attached(id) {
                        "can't live migrate attached local disks without with-local-disks option"
                            .to_owned()
                    } else {
                        continue;
                    }
                }
                _ => format!("unable to determine size for volume '{id}'"),
            };
            obstacles.push(format!("can't migrate local disk '{id}': {why}"));
        }
        obstacles
    }

    /// The task's status says little, and its log says why.
    fn begin_migration(
        &mut self,
        host: &str,
        vmid: u32,
        target: &str,
        with_local_disks: bool,
    ) -> Result<(), String> {
        let vm = self.vm(host, vmid)?;
        vm.check_lock()?;
        let (local, mapped) = (vm.devices(false), vm.devices(true));
        let why = if !local.is_empty() {
            format!(
                "can't migrate VM which uses local devices: {}",
                local.join(", ")
            )
        } else if vm.running.is_some() && !mapped.is_empty() {
            format!(
                "can't live migrate running VM which uses following mapped devices: {}",
                mapped.join(", ")
            )
        } else {
            let obstacles = self.obstacles(vm, vmid, with_local_disks);
            self.log(format!(
                "starting migration of VM {vmid} to node '{target}' ({})",
                self.hosts[target].address
            ));
            if obstacles.is_empty() {
                return self.lock(host, vmid, "migrate");
            }
            for obstacle in obstacles {
                self.log(obstacle);
            }
            "Problem found while scanning volumes - can't migrate VM - check log".to_owned()
        };
        Err(self.abort_migration(&why))
    }

    /// Local volumes are copied and their sources freed, so a borrower on the old host loses them.
    fn finish_migration(&mut self, host: &str, vmid: u32, target: &str) -> Result<(), String> {
        if let Err(why) = self.check_arrival(self.vm(host, vmid)?, target) {
            return Err(self.abort_migration(&why));
        }
        let vm = self.vm_mut(host, vmid)?;
        target.clone_into(&mut vm.host);
        for id in vm.volumes() {
            if let Some(place) = self
                .volumes
                .get_mut(&id)
                .and_then(|volume| volume.host.as_mut())
            {
                target.clone_into(place);
            }
        }
        self.unlock(vmid, "migrate");
        self.log("migration finished successfully");
        Ok(())
    }

    fn check_arrival(&self, vm: &Vm, target: &str) -> Result<(), String> {
        if !self.is_up(target) {
            return Err("Can't connect to destination address using public key".to_owned());
        }
        for (_, drive) in vm.drives().filter(|(_, drive)| drive.is_disk()) {
            if let Some(storage) = drive.storage() {
                self.check_active(&*self.storage(storage)?, target)?;
            }
        }
        // A second QEMU has to start there.
        if vm.running.is_some() {
            self.check_arguments(target, vm)?;
        }
        Ok(())
    }

    fn abort_migration(&mut self, why: &str) -> String {
        self.log(format!("ERROR: {ABORTED}: {why}"));
        ABORTED.to_owned()
    }
}

impl Vm {
    /// The keys of the host's devices that it has: those by a mapping, or those without.
    fn devices(&self, mapped: bool) -> Vec<&str> {
        let is_wanted = |(key, value): &(&String, &String)| {
            let device = property::parse(value, "host");
            matches!(property::family(key), "hostpci" | "usb")
                && device.get("host").is_none_or(|host| host != "spice")
                && device.contains_key("mapping") == mapped
        };
        self.config
            .iter()
            .filter(is_wanted)
            .map(|(key, _)| key.as_str())
            .collect()
    }
}

impl Job {
    pub fn migrate(host: &str, vmid: u32, target: &str, with_local_disks: bool) -> Self {
        let route = (host.to_owned(), target.to_owned());
        let (host, target) = route.clone();
        Self::new(TaskKind::Migrate, vmid)
            .then(0, move |proxmox| {
                proxmox.begin_migration(&route.0, vmid, &route.1, with_local_disks)
            })
            .then(9, move |proxmox| {
                proxmox.finish_migration(&host, vmid, &target)
            })
            .or_undo(move |proxmox| proxmox.unlock(vmid, "migrate"))
    }
}
