//! Keeping the mark's record of what Git has set on a VM.
//!
//! A name goes in with the write that sets it, or once the VM is seen to have Git's value. So a
//! commit that is reverted before its turn takes nothing of a person's along. It goes out only
//! once the running VM is seen without it.

use kedge_model::{
    Action, AnyMark, Cause, Change, Edit, Field, Layer, MarkLocation, PlanContext, Policy,
    SettingName, SettingNames, Settings,
};

use super::settings::{self, SettingsDiff};
use super::{VmDiff, check_vm_not_held};

impl VmDiff<'_> {
    /// What the mark is to record now.
    pub fn declared(&self) -> SettingNames {
        self.declared_after(&Settings::new())
    }

    fn declared_after(&self, set: &Settings) -> SettingNames {
        let Self { guest, vm, .. } = *self;
        let mut names = guest.setting_names();
        names.retain(|name| vm.declared().contains(name) || self.is_as_in_git(name, set));
        names.extend(self.left_behind());
        // While kedge has `hotplug` changed, its value says nothing.
        let has_lent_hotplug = vm
            .plain_mark
            .as_ref()
            .is_some_and(|it| it.hotplug.is_some());
        for dropped in self.dropped(|_| true) {
            let baseline = self.baseline().ok();
            let pending = vm.pending.get(&dropped.key).and_then(Option::as_ref);
            if dropped.is_in(vm.active.get(&dropped.key), baseline.as_ref())
                || dropped.is_in(pending, baseline.as_ref())
                || (has_lent_hotplug && dropped.key == "hotplug")
            {
                names.extend(dropped.names);
            }
        }
        if self.dropped_pool().is_some() {
            names.insert(SettingName::new(SettingName::POOL, ""));
        }
        names
    }

    /// Whether the VM has Git's value, once `set` is written.
    fn is_as_in_git(&self, name: &SettingName, set: &Settings) -> bool {
        let Self { guest, vm, .. } = *self;
        if name.key == SettingName::POOL {
            return self.live_pool() == guest.pool.as_ref();
        }
        let Some(key) = self.key_of(name) else {
            return false;
        };
        let live = set.get(&key).or(settings::live(vm, &key));
        if key == "tags" {
            return live.is_some_and(|tags| tags.words().contains(&name.field));
        }
        let wanted = match guest.disks.get(&name.key) {
            Some(disk) => Some(&disk.options),
            None if name.key == SettingName::BOOT_DISK => Some(&guest.boot_disk.options),
            None => guest.settings.get(&key),
        };
        match wanted.and_then(|wanted| wanted.get(&name.field)) {
            Some(value) => settings::has(&key, live, (&name.field, value), vm),
            // It names a volume.
            None => live.is_some(),
        }
    }

    /// Writes settings together with the record of them. `mark` is the one that the VM is to have,
    /// if it has another.
    pub fn edit(&self, mark: Option<AnyMark>, diff: SettingsDiff) -> Edit {
        let mark = mark.or_else(|| self.vm.any_mark());
        let mark = mark.map(|mark| mark.with_declared(self.declared_after(&diff.set)));
        self.with_seed(Edit {
            set: diff.set,
            delete: diff.delete,
            ..Edit::of(MarkLocation::Vm(self.vm.into()), mark)
        })
    }

    /// For when only the record differs. That is no reason to call a VM out of sync that kedge may
    /// not write to, and a rollout under way brings the record up to date as it ends.
    pub fn record_change(&self, context: &PlanContext, policy: &Policy) -> Option<Change> {
        let Self { guest, vm, .. } = *self;
        let (old, new) = (vm.declared(), self.declared());
        let is_rolling = match (&vm.mark, &vm.plain_mark) {
            (Some(mark), _) => mark.claim.is_some(),
            (None, mark) => mark.as_ref().is_some_and(|mark| mark.restart.is_some()),
        };
        if *old == new
            || is_rolling
            || context.options.observe_only
            || policy.observe_only_layers.contains(&Layer::Proxmox)
            || check_vm_not_held(&guest.name, vm, self.provisioner.proxmox_state).is_err()
        {
            return None;
        }
        let field = Field {
            name: "settings recorded as Git's".into(),
            old: listed(old - &new),
            new: listed(&new - old),
        };
        let step = self
            .edit(None, SettingsDiff::default())
            .step("record what Git declares");
        let change = Change::safe(guest.object(), Action::Update, vec![field], Ok(step));
        Some(change.caused_by(Cause::Commit))
    }
}

/// A tag may be from an encrypted file, so only their key is shown.
fn listed(names: SettingNames) -> Option<String> {
    let shown = |name: &SettingName| match name.key.as_str() {
        "tags" => name.key.clone(),
        _ => name.to_string(),
    };
    let mut names = Vec::from_iter(names.iter().map(shown));
    names.dedup();
    (!names.is_empty()).then(|| names.join(", "))
}
