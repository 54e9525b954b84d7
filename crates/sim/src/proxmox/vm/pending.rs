//! Which pending changes a running VM takes at once, and which wait for a cold start.

use super::devices::Drive;
use super::{Vm, is_cloud_init_key};
use crate::hardware::Cause;
use crate::proxmox::faults::Condition;
use crate::proxmox::{Proxmox, Section, property};

const AT_ONCE: &str = "description tags onboot protection startup lock hookscript shares cpulimit cpuunits \
    vmstatestorage migrate_downtime migrate_speed unused";
/// Options of an attached disk that QEMU reads only at its start.
const COLD_DISK_OPTIONS: [&str; 9] = [
    "aio", "cache", "discard", "iothread", "product", "queues", "ro", "ssd", "vendor",
];

fn still_busy(key: &str) -> String {
    format!("error on hot-unplugging device '{key}' - still busy in guest?")
}

impl Vm {
    pub(super) fn set_pending(&mut self, vmid: u32, key: &str, value: String) {
        let is_new_cdrom =
            Drive::of(key, &value).is_some_and(|drive| !drive.is_disk() && !drive.is_cloud_init());
        if is_new_cdrom && !self.config.contains_key(key) {
            self.edit_boot_order(|order| order.push(key.to_owned()));
        }
        let is_blank = value.is_empty() && matches!(key, "description" | "tags");
        let replaced = self
            .pending
            .insert(key.to_owned(), (!is_blank).then_some(value));
        if let Some(drive) = replaced.flatten().and_then(|value| Drive::of(key, &value)) {
            self.keep_as_unused(vmid, drive);
        }
    }

    pub(super) fn edit_boot_order(&mut self, edit: impl FnOnce(&mut Vec<String>)) {
        let config_with_pending = self.config_with_pending();
        let Some(old) = config_with_pending
            .get("boot")
            .and_then(|boot| boot.strip_prefix("order="))
        else {
            return;
        };
        let mut order = property::list(old).map(str::to_owned).collect();
        edit(&mut order);
        if order.join(";") != old {
            let boot = if order.is_empty() {
                " ".to_owned()
            } else {
                format!("order={}", order.join(";"))
            };
            self.pending.insert("boot".to_owned(), Some(boot));
        }
    }

    /// Only a disk that the VM owns is remembered.
    pub(super) fn keep_as_unused(&mut self, vmid: u32, drive: Drive) {
        let is_own = drive
            .volume
            .rsplit([':', '/'])
            .next()
            .is_some_and(|name| name.contains(&format!("-{vmid}-")));
        if is_own && drive.is_disk() && !self.volumes().contains(&drive.volume) {
            let free = (0..u32::MAX)
                .map(|slot| format!("unused{slot}"))
                .find(|key| !self.config.contains_key(key));
            self.config.extend(free.map(|key| (key, drive.volume)));
        }
    }

    pub(super) fn hotplugs(&self, feature: &str) -> bool {
        let features = self
            .config
            .get("hotplug")
            .map(String::as_str)
            .filter(|features| *features != "1");
        property::list(features.unwrap_or("network,disk,usb")).any(|known| known == feature)
    }

    /// Whether a running VM takes the change. An error leaves it pending too.
    fn takes_live(&self, key: &str, new: Option<&str>) -> Result<bool, String> {
        let family = property::family(key);
        let old = self.config.get(key).map(String::as_str);
        if is_cloud_init_key(key) || AT_ONCE.split(' ').any(|known| known == family) {
            return Ok(true);
        }
        let drive = |value: Option<&str>| Drive::of(key, value?);
        Ok(match (family, drive(old), drive(new)) {
            ("hotplug", ..) => ![old, new]
                .iter()
                .flatten()
                .any(|it| it.contains("cpu") || it.contains("memory")),
            ("memory", ..) => self.hotplugs("memory"),
            ("vcpus", ..) => self.hotplugs("cpu"),
            ("tablet", ..) => self.hotplugs("usb"),
            ("balloon", ..) => (old == Some("0")) == (new == Some("0")),
            ("agent", ..) => {
                let cold = |value: Option<&str>| {
                    let mut fields = property::parse(value?, "enabled");
                    fields.remove("fstrim_cloned_disks");
                    Some(fields)
                };
                cold(old) == cold(new)
            }
            ("efidisk" | "tpmstate", ..) => false,
            (_, Some(old), Some(new)) if old.is_disk() != new.is_disk() => {
                return Err("unable to change media type".to_owned());
            }
            (_, Some(old), Some(new)) if old.volume == new.volume => COLD_DISK_OPTIONS
                .iter()
                .all(|option| old.options.get(*option) == new.options.get(*option)),
            (_, Some(old), Some(new)) if !old.is_disk() && !new.is_disk() => true,
            ("scsi" | "virtio", old, _) if self.hotplugs("disk") => {
                let order = self.field("boot", "order").unwrap_or_default();
                if old.as_ref().is_some_and(Drive::is_disk)
                    && property::list(&order).any(|device| device == key)
                {
                    return Err(format!("can't unplug bootdisk '{key}'"));
                }
                let in_use = self
                    .running
                    .as_ref()
                    .and_then(|run| run.boot_volume.as_ref());
                if old.is_some_and(|old| Some(&old.volume) == in_use) {
                    return Err(still_busy(key));
                }
                true
            }
            ("ide" | "sata", Some(_), Some(_)) if self.hotplugs("disk") => {
                return Err(format!("can't unplug device '{key}'"));
            }
            _ => false,
        })
    }
}

impl Proxmox {
    /// A stopped VM takes every pending change, and a running one tries the `touched`. Gives the
    /// failures by key.
    pub(super) fn apply_pending(
        &mut self,
        vmid: u32,
        cause: Cause,
        touched: impl Fn(&str) -> bool,
    ) -> Section {
        let mut failures = Section::new();
        let mut erased = Vec::new();
        let Some(vm) = self.vms.get_mut(&vmid) else {
            return failures;
        };
        vm.pending
            .retain(|key, value| vm.config.get(key) != value.as_ref());
        let is_running = vm.running.is_some();
        let mut changes = Vec::from_iter(vm.pending.clone());
        // One call goes by the `hotplug` that the VM had before it.
        changes.sort_by_key(|(key, _)| key == "hotplug");
        for (key, value) in changes {
            if is_running {
                if !touched(&key) {
                    continue;
                }
                match self.hotplug(vmid, &key, value.as_deref(), cause) {
                    Ok(true) => {}
                    Ok(false) => continue,
                    Err(reason) => {
                        failures.insert(key, format!("hotplug problem - {reason}\n"));
                        continue;
                    }
                }
            }
            let vm = self.vms.get_mut(&vmid).expect("no hotplug removes a VM");
            vm.pending.remove(&key);
            let new = value
                .as_ref()
                .and_then(|value| Drive::of(&key, value))
                .map(|drive| drive.volume);
            vm.config.retain(|key, volume| {
                property::family(key) != "unused" || Some(&*volume) != new.as_ref()
            });
            let old = match value {
                Some(value) => vm.config.insert(key.clone(), value),
                None => vm.config.remove(&key),
            };
            match old
                .and_then(|old| Drive::of(&key, &old))
                .filter(|old| Some(&old.volume) != new.as_ref())
            {
                Some(old) if old.is_cloud_init() => erased.push(old.volume),
                Some(old) => vm.keep_as_unused(vmid, old),
                None => {}
            }
        }
        for volume in erased.iter() {
            self.free(volume, cause);
        }
        self.follow_silence(vmid);
        failures
    }

    /// A PCI device goes only once the guest has let go of it.
    pub(super) fn check_ejects(&self, vmid: u32, key: &str) -> Result<(), String> {
        let is_paused = self.vms[&vmid].qmp_status() != "running";
        if is_paused || self.condition(&Condition::EjectsIgnored(vmid)).is_some() {
            return Err(still_busy(key));
        }
        Ok(())
    }

    fn hotplug(
        &mut self,
        vmid: u32,
        key: &str,
        new: Option<&str>,
        cause: Cause,
    ) -> Result<bool, String> {
        let family = property::family(key);
        if family == "net" {
            return self.hotplug_nic(vmid, key, new, cause);
        }
        let vm = &self.vms[&vmid];
        if !vm.takes_live(key, new)? {
            return Ok(false);
        }
        let volume = |value: Option<&str>| Some(Drive::of(key, value?)?.volume);
        let old = volume(vm.config.get(key).map(String::as_str));
        if family == "virtio" && old.is_some() && old != volume(new) {
            self.check_ejects(vmid, key)?;
        }
        Ok(true)
    }
}
