//! Undoing what Git has set and then dropped. It returns to the baseline, once, and is then nobody's.

use std::collections::BTreeMap;

use kedge_base::problem::Problem;
use kedge_model::{
    Field, FindingKind, Plan, Properties, SettingName, Settings, TakesEffect, VmKey, VmSource,
    VmSpec, default_of, family, is_drive,
};

use super::settings::{self, SettingsDiff};
use super::{VmDiff, baseline};

/// What undoing would lose data or the boot loader with.
pub(super) fn stays(name: &SettingName) -> bool {
    name.key == "bios" || (is_drive(&name.key) && name.field.is_empty())
}

fn takes_effect(name: &SettingName) -> TakesEffect {
    let is_disk = name.key == SettingName::BOOT_DISK || is_drive(&name.key);
    if is_disk && settings::is_hot_disk_option(&name.field) {
        return TakesEffect::AtOnce;
    }
    VmKey::of(&name.key).takes_effect
}

/// A device goes whole, with whatever a person has set on it.
fn is_device(key: &str) -> bool {
    let is_numbered = family(key) != key && !["smbios", "ipconfig"].contains(&family(key));
    (is_numbered && !is_drive(key)) || key == "watchdog"
}

/// The keys that a commit drops whole, of those that apply at once or of the others. Where a
/// template decides what they return to, that cannot be told from Git.
pub fn foreseen(old: &VmSpec, new: &VmSpec, at_once: bool) -> Vec<Field> {
    let all = |guest| {
        let mut all = settings::volumes(guest, at_once);
        all.extend(if at_once {
            settings::immediate(guest)
        } else {
            settings::hardware(guest)
        });
        all
    };
    let usual = match new.source {
        VmSource::Template(_) => Settings::new(),
        _ => baseline::without_template(new),
    };
    let left = all(new);
    let mut fields = Vec::new();
    for (key, value) in all(old) {
        let is_kept = (stays(&SettingName::new(&key, "")) && !new.disks.contains_key(&key))
            || (key == "agent" && new.may_need_agent && !old.turns_agent_off())
            || usual
                .get(&key)
                .is_some_and(|it| it.clone().overlaid(&value) == *it);
        if !left.contains_key(&key) && !is_kept {
            fields.push(Field::removed(
                &key,
                settings::shown(&key, &value.to_string()),
            ));
        }
    }
    fields
}

/// The dropped fields of one key of the VM's config.
pub(super) struct Dropped<'a> {
    vm_diff: VmDiff<'a>,
    pub key: String,
    pub names: Vec<SettingName>,
}

impl Dropped<'_> {
    /// What `value` becomes. Empty if the key goes.
    pub fn undone(&self, value: &Properties, baseline: &Settings) -> Properties {
        let key = self.key.as_str();
        let usual = baseline.get(&self.names[0].key);
        if self.is_needed_to_boot(value, usual) {
            return value.clone();
        }
        if is_device(key) && usual.is_none() && !self.vm_diff.guest.settings.contains_key(key) {
            return Properties::default();
        }
        if key == "tags" {
            return self.without_tags(value, usual);
        }
        let mut undone = value.clone();
        for SettingName { field, .. } in &self.names {
            let model = (field == "model" && family(key) == "net").then_some("virtio");
            let usual = usual.and_then(|usual| usual.get(field)).or(model);
            let is_so_already = match usual.or(default_of(key, field)) {
                Some(usual) => settings::has(key, Some(value), (field, usual), self.vm_diff.vm),
                None => value.get(field).is_none(),
            };
            if !is_so_already {
                undone = undone
                    .filtered(|own, _| own != field)
                    .with_any(field, usual);
            }
        }
        if undone == *value {
            return undone;
        }
        completed(key, undone)
    }

    fn is_needed_to_boot(&self, value: &Properties, usual: Option<&Properties>) -> bool {
        let VmDiff { guest, vm, .. } = self.vm_diff;
        match self.key.as_str() {
            "agent" => guest.may_need_agent && settings::has("agent", Some(value), ("", "1"), vm),
            // An adopted VM may boot from another slot than a new one would.
            "boot" => {
                let order = usual.and_then(|it| it.get("order")).unwrap_or_default();
                let mut devices = order.split(';');
                let boot_disk = vm.boot_disk().map(|(slot, _)| slot);
                let is_there = |device| vm.active.contains_key(device);
                !(devices.clone().all(is_there) && devices.any(|it| Some(it) == boot_disk))
            }
            _ => false,
        }
    }

    fn without_tags(&self, value: &Properties, usual: Option<&Properties>) -> Properties {
        let usual = usual.map(Properties::words).unwrap_or_default();
        let is_dropped = |tag: &&str| {
            let tag = tag.to_lowercase();
            !usual.contains(&tag) && self.names.iter().any(|name| name.field == tag)
        };
        let tags = value.get("").unwrap_or_default().split([';', ',', ' ']);
        if !tags.clone().any(|tag| is_dropped(&tag)) {
            return value.clone();
        }
        let left = Vec::from_iter(tags.filter(|tag| !is_dropped(tag))).join(";");
        Properties::default().with_any("", Some(left).filter(|left| !left.is_empty()))
    }

    /// Whether undoing would change this value. It may, while the baseline is unknown.
    pub fn is_in(&self, value: Option<&Properties>, baseline: Option<&Settings>) -> bool {
        value.is_some_and(|value| baseline.is_none_or(|it| self.undone(value, it) != *value))
    }

    fn shown(&self, old: &Properties, new: &Properties) -> Vec<Field> {
        let key = &self.key;
        let field = |name: &str| {
            let shown =
                |value: &Properties| Some(settings::shown_live(key, name, value.get(name)?));
            let field = Field {
                name: SettingName::new(key, name).to_string(),
                old: shown(old),
                new: shown(new),
            };
            settings::redacted_if(self.vm_diff.guest.is_secret, field)
        };
        let mut names = Vec::from_iter(old.fields().chain(new.fields()).map(|(name, _)| name));
        names.sort();
        names.dedup();
        names.retain(|name| old.get(name) != new.get(name));
        names.into_iter().map(field).collect()
    }
}

/// Proxmox takes no gateway without an address, and some keys not without their own value.
fn completed(key: &str, value: Properties) -> Properties {
    let is_fixed = |field| value.get(field).is_some_and(|ip| ip.contains('/'));
    let value = value.clone().filtered(|field, _| match field {
        "gw" => is_fixed("ip"),
        "gw6" => is_fixed("ip6"),
        _ => true,
    });
    if value.is_empty() || value.get("").is_some() {
        return value;
    }
    value.with_any("", default_of(key, ""))
}

impl<'a> VmDiff<'a> {
    /// The key of the VM's config that a name is about. None for a disk that is not Git's.
    pub(super) fn key_of(&self, name: &SettingName) -> Option<String> {
        if name.key == SettingName::BOOT_DISK {
            return self.vm.boot_disk().map(|(slot, _)| slot.to_owned());
        }
        let is_a_disks = is_drive(&name.key) && !self.guest.firmware.contains_key(&name.key);
        let is_foreign = is_a_disks && self.disks().all(|(slot, ..)| slot != name.key);
        (!is_foreign).then(|| name.key.clone())
    }

    /// What is to be undone in the VM's config, of that which takes effect so.
    pub(super) fn dropped(&self, is_wanted: impl Fn(TakesEffect) -> bool) -> Vec<Dropped<'a>> {
        let mut by_key = BTreeMap::<_, Vec<_>>::new();
        for name in self.guest.dropped_from(self.vm) {
            if let Some(key) = self.key_of(&name)
                && !stays(&name)
                && name.key != SettingName::POOL
                && is_wanted(takes_effect(&name))
            {
                by_key.entry(key).or_default().push(name);
            }
        }
        let dropped = |(key, names)| Dropped {
            vm_diff: *self,
            key,
            names,
        };
        by_key.into_iter().map(dropped).collect()
    }

    /// Adds the undoing to what `found` writes. While the baseline is unknown, it is only listed.
    pub(super) fn undo(&self, found: &mut SettingsDiff, is_wanted: impl Fn(TakesEffect) -> bool) {
        for dropped in self.dropped(is_wanted) {
            let key = &dropped.key;
            let Some(old) = found.set.get(key).or(settings::live(self.vm, key)) else {
                continue;
            };
            let Ok(baseline) = self.baseline() else {
                let field = Field::new(key, Some("as Git had it"), "as its template has it");
                found.fields.push(field);
                continue;
            };
            let new = dropped.undone(old, &baseline);
            if new == *old {
                continue;
            }
            found.fields.extend(dropped.shown(old, &new));
            if new.is_empty() {
                found.set.remove(key);
                found.delete.push(key.clone());
            } else {
                found.set.insert(key.clone(), new);
            }
        }
    }

    /// The keys whose pending values would bring in what Git has dropped since they were written.
    pub(super) fn dropped_while_pending(&self) -> Vec<(&'a String, Option<&'a Properties>)> {
        let Ok(baseline) = self.baseline() else {
            return Vec::new();
        };
        let mut keys = Vec::new();
        for dropped in self.dropped(|_| true) {
            if let Some((key, value)) = self.vm.pending.get_key_value(&dropped.key)
                && dropped.is_in(value.as_ref(), Some(&baseline))
                && !dropped.is_in(self.vm.active.get(key), Some(&baseline))
            {
                keys.push((key, value.as_ref()));
            }
        }
        keys
    }

    /// The disks and firmware that Git has dropped, and that a new VM would lack.
    pub(super) fn left_behind(&self) -> Vec<SettingName> {
        let Self { guest, vm, .. } = *self;
        let is_there = |name: &SettingName| {
            let key = name.key.as_str();
            let baseline = self.baseline().unwrap_or_default();
            let usual = baseline.get(key);
            match family(key) {
                "bios" => {
                    let bios = usual.and_then(|it| it.get("")).or(default_of(key, ""));
                    vm.value(key).or(default_of(key, "")) != bios
                }
                "efidisk" | "tpmstate" => vm.device(key).is_some() && usual.is_none(),
                _ => {
                    let owner = vm.device(key).and_then(Properties::owner);
                    [Some(vm.vmid), Some(guest.disk_holder)].contains(&owner)
                }
            }
        };
        let dropped = guest.dropped_from(vm).into_iter();
        dropped.filter(stays).filter(is_there).collect()
    }

    pub(super) fn report_left_behind(&self, plan: &mut Plan) {
        let left = self.left_behind();
        if left.is_empty() {
            return;
        }
        let noun = |name: &SettingName| match family(&name.key) {
            "bios" => "its firmware".to_owned(),
            "efidisk" => "its EFI disk".to_owned(),
            "tpmstate" => "its TPM".to_owned(),
            _ => format!("the disk {name}"),
        };
        let problem = Problem::new(format!(
            "what has left Git, and stays on the VM: {}",
            Vec::from_iter(left.iter().map(noun)).join(", ")
        ));
        let hint =
            "kedge removes no disk, firmware or TPM; declare it again, or remove it in Proxmox";
        plan.find(FindingKind::Notice, self.guest.object(), problem.hint(hint));
    }
}
