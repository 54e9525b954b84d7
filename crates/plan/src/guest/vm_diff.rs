//! How a VM that exists differs from Git, volumes included.

use super::Provisioner;
use super::settings::{self, SettingsDiff};
use kedge_base::problem::Problem;
use kedge_model::{
    Disk, Field, FindingKind, LiveVm, PlainKind, Plan, Properties, Settings, TakesEffect, VmSpec,
    Wait, family, is_drive,
};

#[derive(Clone, Copy)]
pub struct VmDiff<'a> {
    pub provisioner: &'a Provisioner<'a>,
    pub guest: &'a VmSpec,
    pub vm: &'a LiveVm,
    /// The data disks' slots, as its mark has them.
    pub recorded: &'a [String],
    /// Its image has the guest agent, and would not finish booting without the port.
    pub needs_agent: bool,
}

impl<'a> VmDiff<'a> {
    /// What is in a declared slot, unless it is not kedge's to touch.
    fn occupant(&self, slot: &str, disk: &Disk) -> Result<Option<&'a Properties>, Problem> {
        let Self { vm, guest, .. } = *self;
        let Some(live) = vm.device(slot) else {
            if let Some(holder) = self.provisioner.holder_of_kept_disks(guest)
                && disk.retain
            {
                let problem = Problem::new(format!(
                    "VM {} has the kept disks of this name",
                    holder.vmid
                ));
                return Err(problem.hint("remove that VM first"));
            }
            let detached = vm.disks().find(|(key, _)| {
                family(key) == "unused" && self.recorded.iter().any(|it| it == slot)
            });
            return detached.map_or(Ok(None), |(key, _)| {
                let problem = Problem::new(format!(
                    "{slot} is empty, and {key} may be the disk that it held"
                ));
                Err(problem
                    .hint("attach that disk again; or, for an empty one, declare another slot"))
            });
        };
        let volume = live.get("").unwrap_or_default();
        let (message, hint) = match live.owner() {
            _ if vm.boot_disk().is_some_and(|(boot, _)| boot == slot) => {
                ("is the boot disk".into(), "choose a free slot")
            }
            _ if live.is_pod_volume() => (
                format!("holds {volume}, which is a pod's"),
                "choose a virtio slot or scsi30, which the CSI driver never takes",
            ),
            Some(owner) if owner == vm.vmid && disk.retain => (
                "belongs to the VM itself, and so cannot be kept".into(),
                "declare a kept disk in a free slot, and copy the data",
            ),
            owner
                if live.get("media") == Some("cdrom")
                    || ![Some(vm.vmid), Some(guest.disk_holder)].contains(&owner) =>
            {
                (
                    format!("holds {volume}, which is not this VM's"),
                    "choose a free slot",
                )
            }
            // Proxmox would give the copy to the VM, and leave the disk holder without it.
            owner if owner != Some(vm.vmid) && live.storage() != Some(&disk.storage) => (
                format!("holds {volume}, and a kept disk cannot move"),
                "give this disk the `storage` that it is on",
            ),
            _ => return Ok(Some(live)),
        };
        Err(Problem::new(format!("{slot} {message}")).hint(hint))
    }

    /// Each declared disk that may be touched, the boot disk first, with what is in its slot.
    pub fn disks(&self) -> impl Iterator<Item = (&'a str, &'a Disk, Option<&'a Properties>)> {
        let boot = self
            .vm
            .boot_disk()
            .map(|(slot, live)| (slot, &self.guest.boot_disk, Some(live)));
        let data = self.guest.disks.iter().filter_map(|(slot, disk)| {
            Some((slot.as_str(), disk, self.occupant(slot, disk).ok()?))
        });
        boot.into_iter().chain(data)
    }

    /// What the mark is to record.
    pub fn slots(&self) -> Vec<String> {
        // Beside a detached disk, a slot that is yet to be filled would pass for the one that it
        // came from.
        let has_detached = self.vm.disks().any(|(key, _)| family(key) == "unused");
        let is_ours = |(slot, disk): &(&String, &Disk)| match self.vm.device(slot) {
            Some(_) => self.occupant(slot, disk).is_ok(),
            None => !has_detached || self.recorded.contains(slot),
        };
        self.guest
            .disks
            .iter()
            .filter(is_ours)
            .map(|(slot, _)| slot.clone())
            .collect()
    }

    pub fn report_refusals(&self, plan: &mut Plan) {
        self.report_unpinned_disk_holder(plan);
        self.report_left_behind(plan);
        let mut refuse = |problem| plan.find(FindingKind::Refused, self.guest.object(), problem);
        for (slot, disk) in &self.guest.disks {
            if let Err(problem) = self.occupant(slot, disk) {
                refuse(problem);
            }
        }
        for (slot, disk, live) in self.disks() {
            if let (Some(bytes), Some(gib)) = (live.and_then(Properties::bytes), disk.gib)
                && bytes >> 30 > gib
            {
                let problem = Problem::new(format!(
                    "{slot} holds {} GiB, and cannot shrink to {gib}",
                    bytes >> 30
                ));
                refuse(
                    problem.hint("raise its size in Git, or add a smaller VM and remove this one"),
                );
            }
        }
        let has_keys = |disk: &Properties| disk.get("pre-enrolled-keys") == Some("1");
        if self.guest.firmware.get("efidisk0").is_some_and(has_keys)
            && self
                .vm
                .device("efidisk0")
                .is_some_and(|live| !has_keys(live))
        {
            let problem = Problem::new("its EFI disk was made without the keys for Secure Boot");
            refuse(
                problem.hint(
                    "delete that disk and its boot entries, and kedge makes one with the keys",
                ),
            );
        }
    }

    /// None while the disk holder has yet to get it.
    pub(super) fn new_volume(&self, slot: &str, disk: &Disk) -> Option<Properties> {
        if !disk.retain {
            return Some(allocation(disk));
        }
        let holder = self
            .provisioner
            .support_vm(self.guest.disk_holder, PlainKind::DiskHolder)
            .ok()??;
        holder.active.get(slot)?.get("").map(Properties::plain)
    }

    /// Sending `ceph:32` makes a volume every time, so one that is only pending is asked for by its
    /// name.
    fn volumes(&self, at_once: bool) -> Settings {
        let is_pending = |slot: &str| !self.vm.active.contains_key(slot);
        let disks = self.disks().filter_map(|(slot, disk, live)| {
            let wanted = match live {
                Some(live) if is_pending(slot) => {
                    (!at_once).then(|| live.clone().overlaid(&disk.options))?
                }
                Some(_) => settings::disk_options(&disk.options, at_once),
                None if settings::is_hot_pluggable(slot) == at_once => {
                    self.new_volume(slot, disk)?.overlaid(&disk.options)
                }
                None => return None,
            };
            Some((slot.to_owned(), wanted))
        });
        let firmware = self
            .guest
            .firmware
            .iter()
            .filter(|(key, _)| !at_once && is_pending(key));
        disks
            .chain(
                firmware
                    .map(|(key, new)| (key.clone(), self.vm.device(key).unwrap_or(new).clone())),
            )
            .collect()
    }

    pub(super) fn wanted(&self, at_once: bool) -> Settings {
        let mut wanted = if at_once {
            settings::immediate(self.guest)
        } else {
            settings::hardware(self.guest)
        };
        wanted.extend(self.volumes(at_once));
        self.add_macs(&mut wanted);
        if self.vm.is_stopped_for_maintenance()
            && let Some(onboot) = wanted.get_mut("onboot")
        {
            *onboot = Properties::plain(0);
        }
        if self.needs_agent && !at_once {
            wanted
                .entry("agent".into())
                .or_insert_with(|| Properties::plain(1));
        }
        wanted
    }

    /// What takes a cold start. `cloud_init` is what the guest has booted with.
    pub fn hardware(&self, cloud_init: &str) -> SettingsDiff {
        let mut found = settings::differences(self.guest, self.wanted(false), self.vm);
        self.undo(&mut found, |it| it == TakesEffect::OnColdStart);
        let wanted = settings::cloud_init_text(self.guest);
        let mut undone = SettingsDiff::default();
        self.undo(&mut undone, |it| it == TakesEffect::ThroughCloudInit);
        let is_due = cloud_init != wanted
            && (!undone.writes_nothing()
                || self.guest.user_data.is_some()
                || !settings::has_only_lost_keys(self.guest, self.vm, cloud_init));
        if is_due {
            let field = Field::new(
                "cloud-init",
                Some(settings::shown_cloud_init(cloud_init, &wanted)),
                wanted,
            );
            found
                .fields
                .push(settings::redacted_if(self.guest.is_secret, field));
        }
        found
    }

    /// All that differs, for a VM that is stopped or about to be.
    pub fn everything(&self) -> SettingsDiff {
        let mut wanted = self.wanted(true);
        for (key, cold) in self.wanted(false) {
            let hot = wanted.remove(&key).unwrap_or_default();
            wanted.insert(key, hot.overlaid(&cold));
        }
        let mut found = settings::differences(self.guest, wanted, self.vm);
        self.undo(&mut found, |_| true);
        let has_drive = self
            .vm
            .active
            .keys()
            .chain(self.vm.pending.keys())
            .filter(|key| is_drive(key))
            .any(|key| {
                self.vm
                    .device(key)
                    .and_then(|drive| drive.get(""))
                    .is_some_and(|volume| volume.contains("cloudinit"))
            });
        self.add_seed(&mut found);
        if !has_drive
            && self.guest.user_data.is_none()
            && !settings::cloud_init_text(self.guest).is_empty()
        {
            let free = ["ide2", "ide0", "ide3", "ide1"]
                .into_iter()
                .find(|slot| self.vm.device(slot).is_none());
            found.set.extend(free.map(|slot| {
                (
                    slot.to_owned(),
                    Properties::plain(format!("{}:cloudinit", self.guest.storage)),
                )
            }));
        }
        found
    }

    /// A NIC is not plugged into a VNet that is not up.
    pub fn check_vnets_are_up(&self) -> Result<(), Wait> {
        self.provisioner
            .check_vnets_are_up(self.guest, Some(self.vm), &self.vm.host)
    }
}

pub fn allocation(disk: &Disk) -> Properties {
    Properties::plain(format!("{}:{}", disk.storage, disk.wanted_gib()))
}
