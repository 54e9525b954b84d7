//! Writes to a VM's config. Every change is first pending, and is then applied as far as the VM
//! allows.

use super::devices::Drive;
use super::is_cloud_init_key;
use crate::proxmox::access::Caller;
use crate::proxmox::api::{Call, Error, Reply, is_option};
use crate::proxmox::worker::{Job, TaskKind};
use crate::proxmox::{Proxmox, property};

const STALE: &str = "checksum mismatch (file change by other user?)";

/// The options among a call's parameters.
pub fn options(call: &Call) -> impl Iterator<Item = (&str, &str)> {
    call.parameters
        .iter()
        .map(|(key, value)| (key.as_str(), value.as_str()))
        .filter(|(key, _)| is_option(key))
}

/// None for an option that only root may set.
fn privilege_for(key: &str, value: &str) -> Option<&'static str> {
    Some(match property::family(key) {
        "lock" | "args" | "hookscript" | "affinity" | "parallel" | "ivshmem" | "hugepages"
        | "arch" => return None,
        "keephugepages" | "amd-sev" | "intel-tdx" | "spice_enhancements" => return None,
        "serial" if value.starts_with('/') => return None,
        "hostpci" | "usb"
            if property::parse(value, "host")
                .get("host")
                .is_some_and(|host| host != "spice") =>
        {
            return None;
        }
        "cores" | "sockets" | "cpu" | "cpulimit" | "cpuunits" | "numa" | "smp" | "vcpus" => {
            "VM.Config.CPU"
        }
        "memory" | "balloon" | "shares" => "VM.Config.Memory",
        "net" => "VM.Config.Network",
        "boot" | "bootdisk" | "unused" | "vmstatestorage" => "VM.Config.Disk",
        "acpi" | "hotplug" | "kvm" | "machine" | "scsihw" | "smbios" | "tablet" | "vga"
        | "watchdog" | "audio" | "hostpci" | "usb" | "serial" | "rng" => "VM.Config.HWType",
        _ if key != "name" && is_cloud_init_key(key) => "VM.Config.Cloudinit",
        _ => match Drive::of(key, value) {
            Some(drive) if drive.is_disk() => "VM.Config.Disk",
            Some(_) => "VM.Config.CDROM",
            None => "VM.Config.Options",
        },
    })
}

impl Proxmox {
    pub fn put_config(&mut self, call: &Call) -> Reply {
        self.check_edit(call)?;
        self.check_config_free(call.vmid())?;
        self.log_edit(call);
        self.edit_config(call).map(|()| serde_json::Value::Null)
    }

    pub fn post_config(&mut self, call: &Call) -> Reply {
        self.check_edit(call)?;
        self.log_edit(call);
        let storage =
            options(call).find_map(|(key, value)| self.allocates_on(&Drive::of(key, value)?));
        let edit = call.clone();
        let job =
            Job::new(TaskKind::Config, call.vmid()).then_locking(storage, 1, move |proxmox| {
                proxmox
                    .edit_config(&edit)
                    .map_err(|error| error.to_string().trim_start_matches("500 ").to_owned())
            });
        self.reply_with_task(call, job)
    }

    pub fn edit_config_file(&mut self, vmid: u32, key: &str, value: &str) {
        if let Some(vm) = self.vms.get_mut(&vmid) {
            vm.config.insert(key.to_owned(), value.to_owned());
        }
        self.schedule_rounds();
    }

    /// Everything that can go wrong with the disk goes wrong in the task.
    pub fn resize_disk(&mut self, call: &Call) -> Reply {
        if Drive::of(call.text("disk"), "").is_none() || !is_option(call.text("disk")) {
            return Err(Error::field(
                "disk",
                "value does not have a value in the enumeration",
            ));
        }
        let vm = self.vm(call.host(), call.vmid())?;
        let drive = vm.drives().find(|(key, _)| *key == call.text("disk"));
        let storage = drive.and_then(|(_, drive)| self.storage(drive.storage()?).ok());
        self.require_use(
            call.caller,
            storage.as_ref().map(|storage| storage.name.as_str()),
            "",
            "",
        )?;
        let resize = call.clone();
        let job =
            Job::new(TaskKind::Resize, call.vmid()).then(1, move |proxmox| proxmox.resize(&resize));
        self.reply_with_task(call, job)
    }

    pub(super) fn require_option(&self, call: &Call, key: &str, value: &str) -> Result<(), Error> {
        match privilege_for(key, value) {
            Some(privilege) => {
                self.require(call.caller, &format!("/vms/{}", call.vmid()), privilege)?
            }
            None if call.caller == Caller::Root => {}
            None if matches!(property::family(key), "hostpci" | "usb") => {
                return Err(
                    format!("only root can set '{key}' config for non-mapped devices").into(),
                );
            }
            None => return Err(format!("only root can set '{key}' config").into()),
        }
        if key == "startup" {
            self.require(call.caller, "/", "Sys.Modify")
        } else {
            Ok(())
        }
    }

    fn check_edit(&self, call: &Call) -> Result<(), Error> {
        let old = self
            .vms
            .get(&call.vmid())
            .map(|vm| vm.config_with_pending())
            .unwrap_or_default();
        for list in ["delete", "revert"] {
            for key in property::list(call.text(list)) {
                if !is_option(key) {
                    return Err(Error::field(list, format!("unknown option '{key}'")));
                }
                if call.get(key).is_some() {
                    return Err(Error::field(
                        list,
                        format!("you can't use '-{key}' and -{list} {key}' at the same time"),
                    ));
                }
                self.require_option(call, key, old.get(key).map_or("", String::as_str))?;
            }
        }
        for (key, value) in options(call) {
            self.require_option(call, key, value)?;
            self.check_value(call.caller, key, value)?;
        }
        if options(call).next().is_none()
            && call.text("delete").is_empty()
            && call.text("revert").is_empty()
        {
            return Err("no options specified".into());
        }
        Ok(self.check_writable(call)?)
    }

    fn check_writable(&self, call: &Call) -> Result<(), String> {
        let vm = self.vm(call.host(), call.vmid())?;
        call.check_digest(&vm.digest(), STALE)?;
        if call.flag("skiplock") {
            Ok(())
        } else {
            vm.check_lock()
        }
    }

    /// Not a transaction: what was written before a failure stays.
    fn edit_config(&mut self, call: &Call) -> Result<(), Error> {
        let host = call.host();
        let vmid = call.vmid();
        self.check_writable(call)?;
        for key in property::list(call.text("revert")) {
            self.vm_mut(host, vmid)?.pending.remove(key);
        }
        for key in property::list(call.text("delete")) {
            self.delete_option(host, vmid, key)?;
        }
        for (key, value) in options(call) {
            let value = self.materialize(host, vmid, key, value)?;
            self.vm_mut(host, vmid)?.set_pending(vmid, key, value);
        }
        let touched = |key: &str| {
            call.get(key).is_some() || property::list(call.text("delete")).any(|gone| gone == key)
        };
        let old = &self.vm(host, vmid)?.config;
        let mut forced = Vec::new();
        if call.flag("force") {
            for key in property::list(call.text("delete")) {
                if let Some(drive) = old.get(key).and_then(|value| Drive::of(key, value)) {
                    forced.push(drive.volume);
                }
            }
        }
        let failures = self.apply_pending(vmid, call.caller.cause(), touched);
        for volume in forced {
            let unused = self
                .vm(host, vmid)?
                .config
                .iter()
                .find(|(_, value)| **value == volume);
            unused
                .map(|(key, _)| key.clone())
                .map_or(Ok(()), |key| self.delete_option(host, vmid, &key))?;
        }
        if failures.is_empty() {
            Ok(())
        } else {
            Err(Error::fields(failures))
        }
    }

    fn delete_option(&mut self, host: &str, vmid: u32, key: &str) -> Result<(), String> {
        let vm = self.vm_mut(host, vmid)?;
        let Some(value) = vm.config.get(key).cloned() else {
            vm.pending.remove(key);
            return Ok(());
        };
        if property::family(key) == "unused" {
            vm.check_protection(format!("can't remove unused disk '{value}'"))?;
            vm.config.remove(key);
            if self
                .volumes
                .get(&value)
                .is_some_and(|volume| volume.owner == vmid)
            {
                self.free(&value);
            }
            return Ok(());
        }
        if Drive::of(key, &value).is_some() {
            vm.check_protection(format!("can't remove drive '{key}'"))?;
        }
        vm.pending.insert(key.to_owned(), None);
        vm.edit_boot_order(|order| order.retain(|device| device != key));
        Ok(())
    }

    fn resize(&mut self, call: &Call) -> Result<(), String> {
        self.check_writable(call)?;
        let key = call.text("disk");
        let size = call.text("size");
        let drive = self
            .vm(call.host(), call.vmid())?
            .drives()
            .find(|(known, _)| *known == key);
        let (_, mut drive) = drive.ok_or_else(|| format!("disk '{key}' does not exist"))?;
        if !drive.is_disk() {
            return Err("you can't resize a cdrom".to_owned());
        }
        let volume = self
            .volumes
            .get_mut(&drive.volume)
            .ok_or("Could not determine current size of volume")?;
        let bytes = property::parse_size(size.trim_start_matches('+')).unwrap_or_default();
        let bytes = if size.starts_with('+') {
            bytes.saturating_add(volume.size)
        } else {
            bytes
        };
        if bytes < volume.size {
            return Err("shrinking disks is not supported".to_owned());
        }
        if bytes == volume.size {
            return Ok(());
        }
        volume.size = bytes;
        drive
            .options
            .insert("size".to_owned(), property::print_size(bytes));
        self.vm_mut(call.host(), call.vmid())?
            .config
            .insert(key.to_owned(), drive.print());
        Ok(())
    }
}
