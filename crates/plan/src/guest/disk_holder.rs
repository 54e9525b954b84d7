//! The VM that owns another's kept disks, since destroying a VM erases all that it owns.

use kedge_base::problem::Problem;
use kedge_model::{
    Edit, Field, FindingKind, LiveVm, MarkLocation, NewVm, Next, Notes, PIN_SLOT, PlainKind,
    PlainMark, Plan, Properties, ProxmoxStep, Settings, VmSpec, family,
};

use super::update::Part;
use super::vm_diff::allocation;
use super::{VmDiff, check_vm_not_held, settings};

impl VmDiff<'_> {
    /// The kept disks that neither the VM nor its disk holder has. They are made for the disk
    /// holder, which owns them.
    pub(super) fn kept_disks(&self) -> Option<Part> {
        let mut set = Settings::new();
        for (slot, disk, live) in self.disks() {
            if disk.retain && live.is_none() && self.new_volume(slot, disk).is_none() {
                set.insert(
                    slot.to_owned(),
                    allocation(disk)
                        .overlaid(&settings::disk_options(&disk.options, true))
                        .with("backup", 0),
                );
            }
        }
        let storage = set.values().next()?.storage()?.to_owned();
        let field = Field::added(
            "kept disks",
            set.keys().cloned().collect::<Vec<_>>().join(","),
        );
        Some(Part {
            fields: vec![field],
            next: self.give_disk_holder(set, storage),
        })
    }

    /// A backup job would start a second QEMU on the disks, and a bulk migration would move local
    /// ones away from under the VM that writes them.
    pub(super) fn inert_disk_holder(&self) -> Option<Part> {
        let holder = self.exposed_disk_holder()?;
        let mut set = Settings::new();
        let mut fields = Vec::new();
        for (slot, disk) in holder.disks() {
            if family(slot) != "unused" && disk.get("backup") != Some("0") {
                set.insert(slot.to_owned(), disk.clone().with("backup", 0));
                fields.push(Field::new(
                    format!("disk holder's {slot}.backup"),
                    disk.get("backup"),
                    0,
                ));
            }
        }
        let mut mark = holder.plain_mark.clone()?;
        let needs_pin = self.can_lose_its_disks(holder);
        if needs_pin && !self.provisioner.proxmox_state.inventory.may_use_host_drive {
            if set.is_empty() {
                return None;
            }
        } else {
            mark.disks = holder.disks().map(|(slot, _)| slot.to_owned()).collect();
            fields.push(Field::added(
                "disk holder's inert disks",
                mark.disks.join(","),
            ));
            if needs_pin {
                set.insert(
                    PIN_SLOT.to_owned(),
                    Properties::plain("cdrom").with("media", "cdrom"),
                );
            }
        }
        if set.is_empty() && holder.plain_mark.as_ref() == Some(&mark) {
            return None;
        }
        let edit = Edit {
            set,
            ..Edit::mark(holder, mark)
        };
        let next = check_vm_not_held(
            &format!("{}-disks", self.guest.name),
            holder,
            self.provisioner.proxmox_state,
        );
        Some(Part {
            fields,
            next: next.map(|()| edit.step("keep backups and migrations away from its disk holder")),
        })
    }

    pub(super) fn report_unpinned_disk_holder(&self, plan: &mut Plan) {
        if let Some(holder) = self.exposed_disk_holder()
            && self.can_lose_its_disks(holder)
            && !self.provisioner.proxmox_state.inventory.may_use_host_drive
        {
            let vmid = holder.vmid;
            let problem = Problem::new(format!(
                "migrating VM {vmid} would take its kept disks away, and the token lacks Sys.Console to prevent that"
            ));
            let hint = format!(
                "as root on {}, run `qm set {vmid} --{PIN_SLOT} cdrom,media=cdrom`",
                holder.host
            );
            plan.find(FindingKind::Notice, self.guest.object(), problem.hint(hint));
        }
    }

    fn exposed_disk_holder(&self) -> Option<&LiveVm> {
        let holder = self
            .provisioner
            .support_vm(self.guest.disk_holder, PlainKind::DiskHolder);
        holder.ok()?.filter(|holder| holder.has_exposed_disks())
    }

    /// A storage that the token cannot see counts as local.
    fn can_lose_its_disks(&self, holder: &LiveVm) -> bool {
        let mut storages = holder.disks().filter_map(|(_, disk)| disk.storage());
        holder.value(PIN_SLOT) != Some("cdrom")
            && storages.any(|storage| !self.provisioner.proxmox_state.is_shared(storage))
    }

    fn give_disk_holder(&self, mut set: Settings, storage: String) -> Next {
        let VmSpec {
            name,
            disk_holder: vmid,
            ..
        } = self.guest;
        if let Some(holder) = self.provisioner.support_vm(*vmid, PlainKind::DiskHolder)? {
            let edit = Edit {
                set,
                ..Edit::of(MarkLocation::Vm(holder.into()), None)
            };
            return Ok(edit.step("add the kept disks to the VM that holds them"));
        }
        let mark = PlainMark::new(
            self.provisioner.site,
            PlainKind::DiskHolder,
            name,
            *vmid,
            &storage,
        );
        let notes = Notes(format!(
            "Owns the kept disks of {name}. Never start it. Destroying it erases them."
        ))
        .with_mark(&mark);
        let vm = NewVm {
            vmid: *vmid,
            name: format!("{name}-disks"),
            host: self.vm.host.clone(),
            storage,
            notes,
        };
        set.insert("protection".to_owned(), Properties::plain(1));
        Ok(ProxmoxStep::CreateVm {
            vm,
            settings: set,
            purpose: "create the VM that holds its kept disks",
        }
        .into())
    }
}
