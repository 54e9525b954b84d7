//! How a VM that exists differs from Git, volumes included, and the steps that need no reboot.

use super::settings::{self, SettingsDiff};
use super::{Provisioner, Stop, wait};
use kedge_base::problem::Problem;
use kedge_model::*;

#[derive(Clone, Copy)]
pub struct VmDiff<'a> {
    pub provisioner: &'a Provisioner<'a>,
    pub guest: &'a VmSpec,
    pub vm: &'a LiveVm,
    /// The data disks' slots, as its mark has them.
    pub recorded: &'a [String],
}

impl<'a> VmDiff<'a> {
    /// What is in a declared slot, unless it is not kedge's to touch.
    fn occupant(&self, slot: &str, disk: &Disk) -> Result<Option<&'a Properties>, Problem> {
        let (vm, guest) = (self.vm, self.guest);
        let Some(live) = vm.device(slot) else {
            if let Some(holder) = self.provisioner.holder_of_kept_disks(guest).filter(|_| disk.retain) {
                let problem = Problem::new(format!("VM {} has the kept disks of this name", holder.vmid));
                return Err(problem.hint("remove that VM first"));
            }
            let detached =
                vm.disks().find(|(key, _)| family(key) == "unused" && self.recorded.iter().any(|it| it == slot));
            return detached.map_or(Ok(None), |(key, _)| {
                let problem = Problem::new(format!("{slot} is empty, and {key} may be the disk that it held"));
                Err(problem.hint("attach that disk again; or, for an empty one, declare another slot"))
            });
        };
        let volume = live.get("").unwrap_or_default();
        let (message, hint) = match live.owner() {
            _ if vm.boot_disk().is_some_and(|(boot, _)| boot == slot) => {
                ("is the boot disk".into(), "choose a free slot")
            }
            Some(owner) if owner == vm.vmid && disk.retain => (
                "belongs to the VM itself, and so cannot be kept".into(),
                "declare a kept disk in a free slot, and copy the data",
            ),
            owner
                if live.get("media") == Some("cdrom") || ![Some(vm.vmid), Some(guest.disk_holder)].contains(&owner) =>
            {
                (format!("holds {volume}, which is not this VM's"), "choose a free slot")
            }
            _ if live.storage() != Some(&disk.storage) => {
                (format!("holds {volume}, and kedge moves no disk"), "put `storage` back, or move the disk first")
            }
            _ => return Ok(Some(live)),
        };
        Err(Problem::new(format!("{slot} {message}")).hint(hint))
    }

    /// Each declared disk that may be touched, the boot disk first, with what is in its slot.
    fn disks(&self) -> impl Iterator<Item = (&'a str, &'a Disk, Option<&'a Properties>)> {
        let boot = self.vm.boot_disk().map(|(slot, live)| (slot, &self.guest.boot_disk, Some(live)));
        let data = self
            .guest
            .disks
            .iter()
            .filter_map(|(slot, disk)| Some((slot.as_str(), disk, self.occupant(slot, disk).ok()?)));
        boot.into_iter().chain(data)
    }

    /// What the mark is to record.
    pub fn slots(&self) -> Vec<String> {
        // Beside a detached disk, a slot that is yet to be filled would pass for the one that it came from.
        let has_detached = self.vm.disks().any(|(key, _)| family(key) == "unused");
        let is_ours = |(slot, disk): &(&String, &Disk)| match self.vm.device(slot) {
            Some(_) => self.occupant(slot, disk).is_ok(),
            None => !has_detached || self.recorded.contains(slot),
        };
        self.guest.disks.iter().filter(is_ours).map(|(slot, _)| slot.clone()).collect()
    }

    pub fn report_refusals(&self, plan: &mut Plan) {
        let taken = self.guest.disks.iter().filter_map(|(slot, disk)| self.occupant(slot, disk).err());
        let shrunk = self.disks().filter_map(|(slot, disk, live)| {
            let (holds, gib) = (live?.bytes()? >> 30, disk.gib?);
            let problem = || Problem::new(format!("{slot} holds {holds} GiB, and cannot shrink to {gib}"));
            (holds > gib).then(|| problem().hint("raise its size in Git, or add a smaller VM and remove this one"))
        });
        let has_keys = |disk: &Properties| disk.get("pre-enrolled-keys") == Some("1");
        let lacks_keys = self.guest.firmware.get("efidisk0").is_some_and(has_keys)
            && self.vm.device("efidisk0").is_some_and(|live| !has_keys(live));
        let keyless = lacks_keys.then(|| {
            Problem::new("its EFI disk was made without the keys for Secure Boot")
                .hint("delete that disk and its boot entries, and kedge makes one with the keys")
        });
        taken
            .chain(shrunk)
            .chain(keyless)
            .for_each(|problem| plan.find(FindingKind::Refused, self.guest.object(), problem));
    }

    /// None while the disk holder has yet to get it.
    fn new_volume(&self, slot: &str, disk: &Disk) -> Option<Properties> {
        match disk.retain {
            true => self
                .provisioner
                .support_vm(self.guest.disk_holder, PlainKind::DiskHolder)
                .ok()??
                .active
                .get(slot)?
                .get("")
                .map(Properties::plain),
            false => Some(allocation(disk)),
        }
    }

    /// Sending `ceph:32` makes a volume every time, so one that is only pending is asked for by its name.
    fn volumes(&self, at_once: bool) -> Settings {
        let is_pending = |slot: &str| !self.vm.active.contains_key(slot);
        let disks = self.disks().filter_map(|(slot, disk, live)| {
            let wanted = match live {
                Some(live) if is_pending(slot) => (!at_once).then(|| live.clone().overlaid(&disk.options))?,
                Some(_) => settings::disk_options(&disk.options, at_once),
                None if settings::is_hot_pluggable(slot) == at_once => {
                    self.new_volume(slot, disk)?.overlaid(&disk.options)
                }
                None => return None,
            };
            Some((slot.to_owned(), wanted))
        });
        let firmware = self.guest.firmware.iter().filter(|(key, _)| !at_once && is_pending(key));
        disks.chain(firmware.map(|(key, new)| (key.clone(), self.vm.device(key).unwrap_or(new).clone()))).collect()
    }

    fn wanted(&self, at_once: bool) -> Settings {
        let mut wanted = if at_once { settings::immediate(self.guest) } else { settings::hardware(self.guest) };
        wanted.extend(self.volumes(at_once));
        wanted
    }

    /// What takes a cold start. `cloud_init` is what the guest has booted with.
    pub fn hardware(&self, cloud_init: &str) -> SettingsDiff {
        let (mut found, wanted) =
            (settings::differences(self.guest, self.wanted(false), self.vm), settings::cloud_init_text(self.guest));
        let is_due = cloud_init != wanted && !settings::has_only_lost_keys(self.guest, self.vm, cloud_init);
        if is_due {
            let field = Field::new("cloud-init", Some(settings::shown_cloud_init(cloud_init, &wanted)), wanted);
            found.fields.push(settings::redacted_if(self.guest.is_secret, field));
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
        let has_drive = self.vm.active.keys().chain(self.vm.pending.keys()).filter(|key| is_drive(key)).any(|key| {
            self.vm.device(key).and_then(|drive| drive.get("")).is_some_and(|volume| volume.contains("cloudinit"))
        });
        if !has_drive && !settings::cloud_init_text(self.guest).is_empty() {
            let free = ["ide2", "ide0", "ide3", "ide1"].into_iter().find(|slot| self.vm.device(slot).is_none());
            found.set.extend(
                free.map(|slot| (slot.to_owned(), Properties::plain(format!("{}:cloudinit", self.guest.storage)))),
            );
        }
        found
    }

    /// A stopped VM takes all its settings before it starts, since nothing is disrupted by that.
    /// `mark` is the one that it is to have, if it has another.
    pub fn start(&self, mark: Option<AnyMark>) -> Result<Step, Stop> {
        if self.provisioner.proxmox_state.is_left_to_ha(self.vm.vmid) {
            return wait(Blocker::Progress, "the HA manager is starting it");
        }
        self.provisioner.await_vnets(self.guest, Some(self.vm), &self.vm.host)?;
        let set = self.everything().set;
        let edit = (!set.is_empty() || mark.is_some()).then(|| {
            Ok(Edit { set, ..Edit::of(MarkLocation::Vm(self.vm.into()), mark) }.step("set the hardware and address"))
        });
        let rest = || self.growth().or_else(|| self.pool()).map(|(_, step)| step);
        self.retained_disks()
            .map(|(_, step)| step)
            .or(edit)
            .or_else(rest)
            .unwrap_or_else(|| Ok(Step::StartVm(self.vm.into())))
    }

    /// What a running VM takes at once. `mark` is the one that it is to have, if it has another.
    pub fn update(&self, mark: Option<AnyMark>) -> Option<(Vec<Field>, Result<Step, Stop>)> {
        let SettingsDiff { set, mut fields } = settings::differences(self.guest, self.wanted(true), self.vm);
        let overridden = if self.vm.pending.is_empty() {
            Vec::new()
        } else {
            settings::overridden_by_pending(&self.wanted(false), self.vm)
        };
        fields.extend(overridden.iter().map(|(key, value)| {
            let value = value.map_or("deletion".into(), |value| settings::shown_live(key, "", &value.to_string()));
            settings::redacted_if(self.guest.is_secret, Field::removed(format!("pending {key}"), value))
        }));
        if fields.is_empty() && mark.is_some() {
            fields.push(Field::new("data disks", Some(self.recorded.join(",")), self.slots().join(",")));
        }
        // Proxmox does not set and revert one key in the same call.
        let revert = overridden.iter().map(|(key, _)| (*key).clone()).filter(|key| !set.contains_key(key)).collect();
        let edit = Edit { set, revert, ..Edit::of(MarkLocation::Vm(self.vm.into()), mark) };
        let edit = (!fields.is_empty()).then(|| (fields, Ok(edit.step("set the VM's config"))));
        let [retained_disks, growth, pool] =
            [self.retained_disks(), self.growth(), self.pool()].map(|it| it.map(|(field, step)| (vec![field], step)));
        let mut parts = [edit, retained_disks, growth, pool].into_iter().flatten();
        let (mut fields, first) = parts.next()?;
        fields.extend(parts.flat_map(|(fields, _)| fields));
        Some((fields, first))
    }

    fn growth(&self) -> Option<(Field, Result<Step, Stop>)> {
        let mut attached = self.disks().filter(|(slot, ..)| self.vm.active.contains_key(*slot));
        attached.find_map(|(slot, disk, live)| {
            let (bytes, gib) = (live?.bytes()?, disk.wanted_gib());
            let name = if self.guest.disks.contains_key(slot) { slot } else { "disk" };
            let field = || Field::new(name, Some(format!("{} GiB", bytes >> 30)), format!("{gib} GiB"));
            (bytes < gib << 30)
                .then(|| (field(), Ok(Step::ResizeDisk { vm: self.vm.into(), disk: slot.to_owned(), gib })))
        })
    }

    fn pool(&self) -> Option<(Field, Result<Step, Stop>)> {
        let (proxmox_state, pool) = (self.provisioner.proxmox_state, self.guest.pool.as_ref()?);
        let live = proxmox_state.listed.get(&self.vm.vmid).and_then(|listed| listed.pool.as_ref());
        let step = || match proxmox_state.has_pool(pool) {
            true => Ok(Step::JoinPool { vm: self.vm.into(), pool: pool.clone() }),
            false => wait(Blocker::Dependency, format!("the pool {pool} is made first")),
        };
        (live != Some(pool)).then(|| (Field::new("pool", live, pool), step()))
    }

    /// Gets the disk holder the kept disks that neither it nor the VM has.
    fn retained_disks(&self) -> Option<(Field, Result<Step, Stop>)> {
        let lacking = self
            .disks()
            .filter(|(slot, disk, live)| disk.retain && live.is_none() && self.new_volume(slot, disk).is_none());
        let set: Settings = lacking
            .map(|(slot, disk, _)| {
                (slot.to_owned(), allocation(disk).overlaid(&settings::disk_options(&disk.options, true)))
            })
            .collect();
        let (storage, guest) = (set.values().next()?.storage()?.to_owned(), self.guest);
        let field = Field::added("kept disks", set.keys().cloned().collect::<Vec<_>>().join(","));
        let step =
            self.provisioner.support_vm(guest.disk_holder, PlainKind::DiskHolder).map(
                |disk_holder| match disk_holder {
                    Some(disk_holder) => Edit { set, ..Edit::of(MarkLocation::Vm(disk_holder.into()), None) }
                        .step("add the kept disks to the VM that holds them"),
                    None => {
                        let notes = Notes(format!(
                            "Owns the kept disks of {}. Never start it. Destroying it erases them.",
                            guest.name
                        ));
                        let notes = notes.with_mark(&PlainMark::new(
                            self.provisioner.site,
                            PlainKind::DiskHolder,
                            &guest.name,
                            guest.disk_holder,
                            &storage,
                        ));
                        let vm = NewVm {
                            vmid: guest.disk_holder,
                            name: format!("{}-disks", guest.name),
                            host: self.vm.host.clone(),
                            storage,
                            notes,
                        };
                        let settings =
                            set.into_iter().chain([("protection".to_owned(), Properties::plain(1))]).collect();
                        Step::CreateVm { vm, settings, purpose: "create the VM that holds its kept disks" }
                    }
                },
            );
        Some((field, step))
    }
}

fn allocation(disk: &Disk) -> Properties {
    Properties::plain(format!("{}:{}", disk.storage, disk.wanted_gib()))
}
