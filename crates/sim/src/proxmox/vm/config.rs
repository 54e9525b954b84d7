//! Writes to a VM's config. Every change is first pending, and is then applied as far as the VM
//! allows.

use super::devices::Drive;
use super::{Vm, checks};
use crate::hardware::Cause;
use crate::proxmox::api::{Call, Error, Reply, is_option};
use crate::proxmox::job::{Job, TaskKind};
use crate::proxmox::{Proxmox, property};

const STALE: &str = "checksum mismatch (file change by other user?)";

/// The options among a call's parameters.
pub fn options(call: &Call) -> impl Iterator<Item = (&str, &str)> {
    call.parameters
        .iter()
        .map(|(key, value)| (key.as_str(), value.as_str()))
        .filter(|(key, _)| is_option(key))
}

/// `cdrom` is another name for `ide2`.
pub fn with_cdrom_as_drive(call: &Call) -> Call {
    let mut call = call.clone();
    if let Some(mut value) = call.parameters.remove("cdrom") {
        if !value.contains("media=") {
            value += ",media=cdrom";
        }
        call.parameters.insert("ide2".to_owned(), value);
    }
    if let Some(keys) = call.parameters.get_mut("delete")
        && keys.contains("cdrom")
    {
        *keys = keys.replace("cdrom", "ide2");
    }
    call
}

fn check_balloon(vm: &Vm, call: &Call) -> Result<(), String> {
    if call.get("memory").is_none() && call.get("balloon").is_none() {
        return Ok(());
    }
    let mut config = vm.config_with_pending();
    config.extend(options(call).map(|(key, value)| (key.to_owned(), value.to_owned())));
    let changed = Vm {
        config,
        ..Vm::default()
    };
    if changed
        .count("balloon")
        .is_some_and(|balloon| u64::from(balloon) > changed.memory_mib())
    {
        return Err("balloon value too large (must be smaller than assigned memory)".to_owned());
    }
    Ok(())
}

impl Proxmox {
    pub fn put_config(&mut self, call: &Call) -> Reply {
        let call = &with_cdrom_as_drive(call);
        self.check_edit(call)?;
        self.check_config_free(call.vmid())?;
        self.log_edit(call);
        self.edit_config(call).map(|()| serde_json::Value::Null)
    }

    pub fn post_config(&mut self, call: &Call) -> Reply {
        let call = &with_cdrom_as_drive(call);
        self.check_edit(call)?;
        self.log_edit(call);
        let storage =
            options(call).find_map(|(key, value)| self.allocates_on(&Drive::of(key, value)?));
        let edit = call.clone();
        let waits = call.get("background_delay").is_some();
        let job = Job::new(TaskKind::Config, call.vmid()).then_locking(
            storage,
            u32::from(!waits),
            move |proxmox| {
                proxmox
                    .edit_config(&edit)
                    .map_err(|error| error.to_string().trim_start_matches("500 ").to_owned())
            },
        );
        if waits {
            return self
                .reply_with_outcome(call, job)
                .map_err(|why| format!("failed to update VM {}: {why}", call.vmid()).into());
        }
        self.reply_with_task(call, job)
    }

    pub fn edit_config_file(&mut self, vmid: u32, key: &str, value: &str) {
        if let Some(vm) = self.vms.get_mut(&vmid) {
            vm.config.insert(key.to_owned(), value.to_owned());
        }
        self.schedule_rounds();
    }

    /// Everything that can go wrong goes wrong in the task.
    pub fn resize_disk(&mut self, call: &Call) -> Reply {
        let resize = call.clone();
        let job =
            Job::new(TaskKind::Resize, call.vmid()).then(1, move |proxmox| proxmox.resize(&resize));
        self.reply_with_task(call, job)
    }

    fn check_edit(&self, call: &Call) -> Result<(), Error> {
        let listed = |name| Vec::from_iter(property::list(call.text(name)));
        if options(call).next().is_none()
            && call.text("delete").is_empty()
            && call.text("revert").is_empty()
        {
            return Err("no options specified".into());
        }
        for list in ["revert", "delete"] {
            for key in listed(list) {
                if call.get(key).is_some() && is_option(key) {
                    return Err(Error::field(
                        "delete",
                        format!("you can't use '-{key}' and -{list} {key}' at the same time"),
                    ));
                }
                if list == "delete" && listed("revert").contains(&key) {
                    return Err(Error::field(
                        "revert",
                        format!(
                            "you can't use '-delete {key}' and -revert {key}' at the same time"
                        ),
                    ));
                }
                if !is_option(key) {
                    return Err(Error::field(list, format!("unknown option '{key}'")));
                }
            }
        }
        for (key, value) in options(call) {
            checks::check_form(key, value)?;
        }
        let old = self
            .vms
            .get(&call.vmid())
            .map(|vm| vm.config_with_pending())
            .unwrap_or_default();
        for key in listed("delete") {
            self.require_option(call, key, old.get(key).map_or("", String::as_str))?;
        }
        for (key, value) in options(call) {
            self.require_option(call, key, value)?;
            self.require_resources(call, key, value)?;
        }
        self.check_writable(call)?;
        Ok(check_balloon(self.vm(call.host(), call.vmid())?, call)?)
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
            self.delete_option(host, vmid, key, call.caller.cause())?;
        }
        for (key, value) in options(call) {
            checks::check_in_config(
                &self.vm(host, vmid)?.config_with_pending(),
                call,
                key,
                value,
            )?;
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
            unused.map(|(key, _)| key.clone()).map_or(Ok(()), |key| {
                self.delete_option(host, vmid, &key, call.caller.cause())
            })?;
        }
        if failures.is_empty() {
            Ok(())
        } else {
            Err(Error::fields(failures))
        }
    }

    fn delete_option(
        &mut self,
        host: &str,
        vmid: u32,
        key: &str,
        cause: Cause,
    ) -> Result<(), String> {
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
                self.free(&value, cause);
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
        self.require_use(call.caller, drive.storage(), "", "")
            .map_err(|error| error.to_string())?;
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
