//! Moving disks to the storage that Git gives them, while their VM runs. One VM at a time, each seen
//! healthy before the next.

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Approval, Cause, Change, Edit, Field, FindingKind, MarkLocation, Next, Plan,
    Properties, ProxmoxStep, Queued, Settings, Step, VmSpec, Wait, family, is_drive,
};

use crate::guest::settings;
use crate::own_vms::{OwnVm, OwnVms};
use crate::shared::plain;

struct DiskMoves<'a> {
    vms: &'a OwnVms<'a>,
    own: &'a OwnVm<'a>,
    guest: &'a VmSpec,
    /// Each slot, what is in it, and its new storage. The cloud-init drive comes last.
    left: Vec<(&'a str, &'a Properties, &'a str)>,
}

pub fn plan(vms: &OwnVms) -> Plan {
    let mut plan = Plan::default();
    let mut due = Vec::new();
    for own in &vms.all {
        let Some(guest) = own.guest else { continue };
        warn_of_what_stays(own, guest, &mut plan);
        let moves = DiskMoves::of(vms, own, guest);
        // The change stays open until it has settled, since its timer goes with it.
        if guest.has_disks_to_move(own.vm) || vms.check_has_settled(own, Action::Move).is_err() {
            due.push(moves);
        }
    }
    due.sort_by_key(|moves| (!moves.is_begun(), !moves.left.is_empty()));
    let mut first = None;
    for moves in due {
        let change = moves.change(first);
        plan.note_refusal(&change.object, &change.next);
        if !matches!(change.next, Err(Wait::Refused(_))) {
            first.get_or_insert(moves.own.name);
        }
        moves.warn_of_ha(&mut plan);
        plan.changes.push(change);
    }
    plan
}

fn is_cloud_init(drive: &Properties) -> bool {
    drive
        .get("")
        .is_some_and(|volume| volume.contains("cloudinit"))
}

fn warn_of_what_stays(own: &OwnVm, guest: &VmSpec, plan: &mut Plan) {
    let vm = own.vm;
    let wanted = &guest.storage;
    let elsewhere =
        |drive: &Properties| drive.storage().filter(|it| it != wanted).map(String::from);
    if let Some(storage) = vm.active.get("tpmstate0").and_then(elsewhere) {
        let problem = Problem::new(format!(
            "its TPM state is on {storage}, and cannot move while it runs"
        ));
        let hint = format!(
            "while it is stopped, run `qm disk move {} tpmstate0 {wanted} --delete 1`",
            vm.vmid
        );
        plan.find(FindingKind::Notice, own.object(), problem.hint(hint));
    }
    // Someone may have taken it off a storage that is full or failing.
    if let Some(storage) = vm.boot_disk().and_then(|(_, disk)| elsewhere(disk))
        && !guest.is_changing_storage(vm)
    {
        let problem = Problem::new(format!(
            "its boot disk was moved or restored to {storage}, where it is left"
        ));
        let hint =
            format!("give it `storage: {storage}` in Git, or move the disk back to {wanted}");
        plan.find(FindingKind::Notice, own.object(), problem.hint(hint));
    }
}

impl<'a> DiskMoves<'a> {
    fn of(vms: &'a OwnVms<'a>, own: &'a OwnVm<'a>, guest: &'a VmSpec) -> Self {
        let vm = own.vm;
        let data = guest.misplaced_disks(vm);
        let mut left: Vec<_> = data
            .map(|(slot, disk)| (&**slot, &vm.active[slot], &*disk.storage))
            .collect();
        if guest.is_changing_storage(vm) {
            let boot = vm.boot_disk().map(|(slot, _)| slot);
            left.retain(|(slot, ..)| Some(*slot) != boot);
            // Only a drive that Git fills is kedge's to make again.
            let has_cloud_init = !settings::cloud_init_text(guest).is_empty();
            for (slot, drive) in vm.active.iter().filter(|(slot, _)| is_drive(slot)) {
                let goes_along = Some(&**slot) == boot
                    || family(slot) == "efidisk"
                    || (is_cloud_init(drive) && has_cloud_init);
                if goes_along && drive.storage() != Some(&guest.storage) {
                    left.push((slot, drive, &guest.storage));
                }
            }
        }
        left.sort_by_key(|(slot, drive, _)| (is_cloud_init(drive), *slot));
        Self {
            vms,
            own,
            guest,
            left,
        }
    }

    fn is_begun(&self) -> bool {
        let vm = self.own.vm;
        vm.mark.as_ref().is_some_and(|mark| mark.moving_disks)
            || vm.plain_mark.as_ref().is_some_and(|mark| mark.moving_disks)
    }

    /// `first` is the VM whose turn it is, if that is another.
    fn change(&self, first: Option<&str>) -> Change {
        let Self {
            vms, own, guest, ..
        } = self;
        let Some((slot, drive, storage)) = self.left.first() else {
            let fields = vec![Field::added("storage", &guest.storage)];
            let next = vms.check_is_free(own).and_then(|()| self.finish());
            return Change::safe(own.object(), Action::Move, fields, next).caused_by(Cause::Commit);
        };
        let next = self.check_disks_can_move().and_then(|()| {
            if let Some(first) = first {
                return Err(Queued::Behind(first.to_owned()).into());
            }
            self.check_may_move()?;
            Ok(self.step(slot, drive, storage))
        });
        let fields = self
            .left
            .iter()
            .map(|(slot, drive, to)| Field::new(*slot, drive.storage(), to));
        let change = Change::disruptive(
            own.object(),
            Action::Move,
            fields.collect(),
            next,
            Some(self.approval()),
        );
        change.caused_by(if self.was_moved_by_hand() {
            Cause::Drift
        } else {
            Cause::Commit
        })
    }

    /// A data disk has left the storage that it had while Git said the same as now.
    fn was_moved_by_hand(&self) -> bool {
        let last_synced = &self.vms.context.record.last_synced;
        let synced = last_synced.get(&self.own.object().to_string());
        let target = match self.own.node {
            Some(_) => settings::immediate_digest(self.guest),
            None => plain::target(self.guest),
        };
        let is_in_digest = |(slot, ..): &(&str, _, _)| settings::is_hot_pluggable(slot);
        !self.guest.is_changing_storage(self.own.vm)
            && self.left.iter().any(is_in_digest)
            && synced == Some(&target)
    }

    /// One covers the moves of all the owner's VMs.
    fn approval(&self) -> Approval {
        let Self { vms, own, .. } = self;
        let owner = vms
            .view
            .map_or(&vms.provisioner.settings.name, |view| &view.cluster.name);
        if self.was_moved_by_hand() {
            let why = "someone has moved the disk by hand";
            return Approval::new([owner, "move back", own.name]).required_because(why);
        }
        let guests = vms.all.iter().filter_map(|own| own.guest);
        let storages = guests.flat_map(|guest| guest.storages().chain([&*guest.name]));
        Approval::new([owner, "move"].into_iter().chain(storages))
    }

    fn step(&self, slot: &str, drive: &Properties, storage: &str) -> Step {
        let Self { own, guest, .. } = self;
        // Without this, a revert could not tell kedge's half-done move from a person's.
        if guest.is_changing_storage(own.vm) && !self.is_begun() {
            let edit = own.edit(
                |mark| mark.moving_disks = true,
                |mark| mark.moving_disks = true,
            );
            return edit.step("record that its disks move");
        }
        // Proxmox frees a running VM's cloud-init drive only when it is ejected.
        if is_cloud_init(drive) {
            return self.insert(slot, "none").step("eject its cloud-init drive");
        }
        ProxmoxStep::MoveDisk {
            vm: own.vm.into(),
            slot: slot.to_owned(),
            storage: storage.to_owned(),
        }
        .into()
    }

    fn insert(&self, slot: &str, medium: &str) -> Edit {
        let drive = Properties::plain(medium).with("media", "cdrom");
        Edit {
            set: Settings::from([(slot.to_owned(), drive)]),
            ..Edit::of(MarkLocation::Vm(self.own.vm.into()), None)
        }
    }

    /// What is left once nothing is on another storage waits for no window.
    fn finish(&self) -> Next {
        let Self {
            vms, own, guest, ..
        } = self;
        let drives = || own.vm.active.iter().filter(|(slot, _)| is_drive(slot));
        let needs_drive = self.is_begun()
            && !settings::cloud_init_text(guest).is_empty()
            && !drives().any(|(_, drive)| is_cloud_init(drive));
        let ejected = drives().filter(|(_, drive)| drive.get("") == Some("none"));
        if needs_drive && let Some((slot, _)) = ejected.min_by_key(|(slot, _)| *slot != "ide2") {
            let edit = self.insert(slot, &format!("{}:cloudinit", guest.storage));
            return Ok(edit.step("make its cloud-init drive on the new storage"));
        }
        vms.check_has_settled(own, Action::Move)?;
        if self.is_begun() {
            vms.health(own)?;
        }
        let edit = own.edit(
            |mark| (mark.storage, mark.moving_disks) = (guest.storage.clone(), false),
            |mark| (mark.storage, mark.moving_disks) = (guest.storage.clone(), false),
        );
        Ok(edit.step("record its new storage"))
    }

    /// For all that is left, so that no VM ends up half moved for a reason that was known.
    fn check_disks_can_move(&self) -> Result<(), Wait> {
        let Self { vms, own, left, .. } = self;
        let vm = own.vm;
        if vm.value("parent").is_some() {
            let problem =
                Problem::new("it has a snapshot, which would keep its disks on the old storage");
            return Err(problem
                .hint("delete its snapshots, or put `storage` back")
                .into());
        }
        for (slot, drive, storage) in left {
            if drive.owner() != Some(vm.vmid) || drive.get("shared") == Some("1") {
                let problem = Problem::new(format!(
                    "{slot} is not this VM's alone, so kedge does not move it"
                ));
                return Err(problem
                    .hint("move it by hand, or put `storage` back")
                    .into());
            }
            vms.provisioner.check_storage(storage, &vm.host, "images")?;
            let to_there = left.iter().filter(|(.., to)| to == storage);
            let needs: u64 = to_there.filter_map(|(_, drive, _)| drive.bytes()).sum();
            let storages = &vms.provisioner.proxmox_state.inventory.storages;
            let free = storages
                .get(*storage)
                .and_then(|it| it.free_bytes.get(&vm.host));
            // A copy that is under way has taken its room already.
            if let Some(free) = free.filter(|free| **free < needs)
                && vms.check_is_free(own).is_ok()
            {
                let problem = Problem::new(format!(
                    "{storage} has {} GiB free, and its disks take {}",
                    free >> 30,
                    needs.div_ceil(1 << 30)
                ));
                return Err(problem
                    .hint("make room there, or put `storage` back")
                    .into());
            }
        }
        Ok(())
    }

    /// The cluster must be able to spare the node, should the new storage break it.
    fn check_may_move(&self) -> Result<(), Wait> {
        let Self { vms, own, .. } = self;
        vms.check_is_free(own)?;
        let Some((view, node)) = vms.view.zip(own.node) else {
            vms.check_no_vm_is_under_way()?;
            return Ok(vms.health(own)?);
        };
        view.check_queue_is_open(None)?;
        if !node.mark.joined {
            return Err(Queued::JoinOf(own.name.to_owned()).into());
        }
        view.confirmed_health(&node)?;
        view.check_can_spare(&node)?;
        view.check_policy_checks_pass()
    }

    fn warn_of_ha(&self, plan: &mut Plan) {
        let proxmox_state = self.vms.provisioner.proxmox_state;
        let local = self.left.iter().find(|(.., to)| proxmox_state.is_local(to));
        if let Some((.., storage)) =
            local.filter(|_| self.guest.ha && proxmox_state.hosts.len() > 1)
        {
            let problem = Problem::new(format!(
                "{storage} is not shared, so HA will not be able to start it on another host"
            ));
            let hint = "share or replicate the storage, or set `ha: false`";
            plan.find(FindingKind::Notice, self.own.object(), problem.hint(hint));
        }
    }
}
