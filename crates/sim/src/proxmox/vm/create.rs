//! Creating a VM, turning it into a template, and destroying it.

use super::config::{options, with_cdrom_as_drive};
use super::devices::Drive;
use super::{Vm, checks};
use crate::Pve;
use crate::hardware::Image;
use crate::proxmox::api::{Call, Error, Reply};
use crate::proxmox::downloads::TALOS_IMAGE_SIZE;
use crate::proxmox::job::{Job, TaskKind};
use crate::proxmox::storage::{Content, SHARED_STORAGE};
use crate::proxmox::{BRIDGE, Proxmox, Section, property};

/// The vmid of the Talos template that is there from the start.
pub const TEMPLATE: u32 = 9100;

impl Proxmox {
    /// A Talos template on the first host, which is there at once.
    pub fn add_template(&mut self, vmid: u32, image: Image) -> Result<(), String> {
        self.check_free(vmid)?;
        let host = self.hosts.keys().next().ok_or("there is no host")?.clone();
        let name = format!("talos-{}", image.version);
        let content = Content::Disk {
            size: TALOS_IMAGE_SIZE,
            image: Some(image),
            base: None,
        };
        let disk = self.allocate(&*self.storage(SHARED_STORAGE)?, &host, vmid, content)?;
        let values = [
            ("name", name.as_str()),
            ("ostype", "l26"),
            ("cpu", "x86-64-v2-AES"),
            ("memory", "2048"),
            ("scsihw", "virtio-scsi-single"),
            ("scsi0", &disk),
            ("ide2", &format!("{SHARED_STORAGE}:cloudinit")),
            ("net0", &format!("virtio,bridge={BRIDGE}")),
            ("boot", "order=scsi0"),
        ];
        let mut config = self.generated_options(vmid);
        for (key, value) in values {
            config.insert(key.to_owned(), self.materialize(&host, vmid, key, value)?);
        }
        self.vms.insert(
            vmid,
            Vm {
                host: host.clone(),
                config,
                ..Vm::default()
            },
        );
        self.convert(&host, vmid)?;
        self.statistics
            .insert(vmid, self.sample(vmid, &self.vms[&vmid]));
        Ok(())
    }

    pub fn create_vm(&mut self, call: &Call) -> Reply {
        let call = &with_cdrom_as_drive(call);
        let host = call.host();
        let vmid = call.vmid();
        self.check_creation(call)?;
        if call.get("archive").is_some() {
            return self.restore_vm(call);
        }
        self.check_free(vmid)?;
        let stub = Section::from([("lock".to_owned(), "create".to_owned())]);
        self.vms.insert(
            vmid,
            Vm {
                host: host.to_owned(),
                config: stub,
                ..Vm::default()
            },
        );
        let mut job = Job::new(TaskKind::Create, vmid).then(0, |_| Ok(()));
        for (key, drive) in
            options(call).filter_map(|(key, value)| Some((key.to_owned(), Drive::of(key, value)?)))
        {
            let host = host.to_owned();
            let asked = call.clone();
            job = job.then_locking(self.allocates_on(&drive), 1, move |proxmox| {
                checks::check_in_config(
                    &proxmox.vm(&host, vmid)?.draft,
                    &asked,
                    &key,
                    &drive.print(),
                )?;
                let value = proxmox.materialize(&host, vmid, &key, &drive.print())?;
                proxmox
                    .vm_mut(&host, vmid)
                    .map(|vm| _ = vm.draft.insert(key.clone(), value))
            });
        }
        let create = call.clone();
        let job = job.then(1, move |proxmox| proxmox.finish_creating(&create));
        self.reply_with_task(call, job.or_undo(move |proxmox| proxmox.abandon(vmid)))
    }

    pub fn make_template(&mut self, call: &Call) -> Reply {
        let host = call.host().to_owned();
        let vmid = call.vmid();
        let vm = self.vm(&host, vmid)?;
        vm.check_lock()?;
        if !vm.snapshots.is_empty() {
            return Err("unable to create template, because VM contains snapshots".into());
        }
        if vm.is_template() && call.get("disk").is_none() {
            return Err("you can't convert a template to a template".into());
        }
        if vm.running.is_some() {
            return Err("you can't convert a VM to template if VM is running".into());
        }
        self.reply_with_task(
            call,
            Job::new(TaskKind::Template, vmid).then(1, move |proxmox| proxmox.convert(&host, vmid)),
        )
    }

    pub fn destroy_vm(&mut self, call: &Call) -> Reply {
        self.check_destroyable(call)?;
        let destroy = call.clone();
        let job = Job::new(TaskKind::Destroy, call.vmid())
            .then(3, move |proxmox| proxmox.destroy(&destroy));
        self.reply_with_task(call, job)
    }

    fn check_creation(&self, call: &Call) -> Result<(), Error> {
        let vmid = call.vmid();
        self.check_pool(call.get("pool"))?;
        self.require_use(call.caller, call.get("storage"), "", "")?;
        if call.flag("ha-managed") {
            self.require(call.caller, "/", "Sys.Console")?;
        }
        if call.flag("start") && self.version == Pve::V9 {
            self.require_on_vm(call, vmid, &["VM.PowerMgmt"])?;
        }
        let overwrites = call.flag("force") && self.vms.contains_key(&vmid);
        let privileges: &[_] = if overwrites {
            &["VM.Allocate", "VM.Backup"]
        } else {
            &["VM.Allocate"]
        };
        self.require_on_vm(call, vmid, privileges)
            .map_err(|_| Error::new(403, "Permission check failed"))?;
        for (key, value) in options(call) {
            self.require_resources(call, key, value)?;
            self.require_option(call, key, value)?;
            checks::check_form(key, value)?;
        }
        Ok(())
    }

    fn check_free(&self, vmid: u32) -> Result<(), String> {
        let taken = |vm: &Vm| {
            format!(
                "unable to create VM {vmid} - VM {vmid} already exists on node '{}'",
                vm.host
            )
        };
        self.vms.get(&vmid).map(taken).map_or(Ok(()), Err)
    }

    fn generated_options(&mut self, vmid: u32) -> Section {
        let qemu = if self.version == Pve::V9 {
            "10.1.2"
        } else {
            "9.2.0"
        };
        Section::from([
            (
                "meta".to_owned(),
                format!("creation-qemu={qemu},ctime={}", self.now.timestamp()),
            ),
            (
                "smbios1".to_owned(),
                format!("uuid={}", self.new_uuid(vmid)),
            ),
            ("vmgenid".to_owned(), self.new_uuid(vmid)),
        ])
    }

    fn finish_creating(&mut self, call: &Call) -> Result<(), String> {
        let host = call.host();
        let vmid = call.vmid();
        let mut config = self.generated_options(vmid);
        for (key, value) in options(call).filter(|(key, value)| Drive::of(key, value).is_none()) {
            checks::check_hardware(key, value)?;
            // Only recent releases normalize the tags of a new VM.
            let as_sent = key == "tags" && self.version == Pve::V8;
            config.insert(
                key.to_owned(),
                if as_sent {
                    value.to_owned()
                } else {
                    self.materialize(host, vmid, key, value)?
                },
            );
        }
        let vm = self.vm_mut(host, vmid)?;
        vm.finish_building(&config);
        let first = |wanted: fn(&Drive) -> bool| {
            let bootable = vm
                .drives()
                .filter(|(key, _)| !matches!(property::family(key), "efidisk" | "tpmstate"));
            bootable
                .into_iter()
                .find(|(_, drive)| wanted(drive))
                .map(|(key, _)| key)
        };
        let nic = vm
            .config
            .keys()
            .map(String::as_str)
            .find(|key| property::family(key) == "net");
        let order = [
            first(Drive::is_disk),
            first(|drive| !drive.is_disk() && !drive.is_cloud_init()),
            nic,
        ];
        let order = order.into_iter().flatten().collect::<Vec<_>>().join(";");
        vm.config
            .entry("boot".to_owned())
            .or_insert(if order.is_empty() {
                " ".into()
            } else {
                format!("order={order}")
            });
        self.put_in_pool(vmid, call.get("pool"));
        if call.flag("ha-managed") {
            let state = if call.flag("start") {
                "started"
            } else {
                "stopped"
            };
            self.ha.resources.insert(
                vmid,
                Section::from([("state".to_owned(), state.to_owned())]),
            );
        }
        if call.flag("template") {
            self.convert(host, vmid)?;
        } else if call.flag("start") {
            self.start_as_root(vmid);
        }
        Ok(())
    }

    /// A template's disks are renamed from `vm-` to `base-`.
    pub(super) fn convert(&mut self, host: &str, vmid: u32) -> Result<(), String> {
        let disks = self
            .vm(host, vmid)?
            .drives()
            .filter(|(_, drive)| drive.is_disk());
        for (key, mut drive) in disks
            .map(|(key, drive)| (key.to_owned(), drive))
            .collect::<Vec<_>>()
        {
            let Some(volume) = self.volumes.remove(&drive.volume) else {
                continue;
            };
            drive.volume = drive
                .volume
                .replace(&format!("vm-{vmid}-"), &format!("base-{vmid}-"));
            self.volumes.insert(drive.volume.clone(), volume);
            self.vm_mut(host, vmid)?.config.insert(key, drive.print());
        }
        self.vm_mut(host, vmid)?
            .config
            .insert("template".to_owned(), "1".to_owned());
        Ok(())
    }

    fn check_destroyable(&self, call: &Call) -> Result<&Vm, String> {
        let vmid = call.vmid();
        let vm = self.vm(call.host(), vmid)?;
        vm.check_protection(format!("can't remove VM {vmid}"))?;
        if self.ha.resources.contains_key(&vmid) && !call.flag("purge") {
            return Err(format!(
                "unable to remove VM {vmid} - used in HA resources and purge parameter not set."
            ));
        }
        if vm.running.is_some() {
            Err(format!("VM {vmid} is running - destroy failed"))
        } else {
            Ok(vm)
        }
    }

    fn destroy(&mut self, call: &Call) -> Result<(), String> {
        let vm = self.check_destroyable(call)?;
        if !call.flag("skiplock") {
            vm.check_lock()?;
        }
        let named = vm.volumes();
        let mut owned = self.volumes_of(call.vmid());
        owned.retain(|id| named.contains(id) || call.flag("destroy-unreferenced-disks"));
        // A thin LVM snapshot outlives its origin; an RBD clone does not.
        let shared = self.volumes.values().filter(|volume| volume.host.is_none());
        if let Some(base) = shared
            .filter_map(|volume| volume.base.as_ref())
            .find(|base| owned.contains(base))
        {
            return Err(format!(
                "base volume '{base}' is still in use by linked cloned"
            ));
        }
        for id in owned.iter() {
            self.free(id, call.caller.cause());
        }
        self.vms.remove(&call.vmid());
        self.put_in_pool(call.vmid(), None);
        self.ha.forget(call.vmid(), true);
        self.forget_grants_on(&format!("/vms/{}", call.vmid()));
        Ok(())
    }
}
