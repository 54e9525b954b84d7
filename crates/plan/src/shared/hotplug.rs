//! Keeping Proxmox from unplugging a NIC under a plain VM's guest. Shutting the VM down first would
//! not do, since kedge may reach Proxmox through it.

use kedge_model::{
    Edit, LiveVm, PlainMark, PowerCycleAttempt, Properties, ProxmoxStep, SettingName, Settings,
    Step,
};

use crate::guest::VmDiff;

const KEY: &str = "hotplug";

/// All that the VM hot-plugs, if this edit would unplug a NIC.
pub fn unplugging_kinds(vm: &LiveVm, edit: &Edit) -> Option<Vec<String>> {
    let kinds = match vm.active.get(KEY).map(Properties::words) {
        Some(kinds) if kinds != ["1"] => kinds,
        _ => ["network", "disk", "usb"].map(String::from).into(),
    };
    (edit.changes_a_nic() && kinds.iter().any(|kind| kind == "network")).then_some(kinds)
}

/// Takes `network` out of the VM's `kinds`, and keeps those in its mark.
pub fn turn_off_for_nics(
    vm: &LiveVm,
    mut mark: PlainMark,
    kinds: &[String],
    attempt: PowerCycleAttempt,
) -> Step {
    let others = Vec::from_iter(
        kinds
            .iter()
            .map(String::as_str)
            .filter(|it| *it != "network"),
    );
    // With either of these, Proxmox changes `hotplug` itself only at a cold start.
    let takes_a_start = others.contains(&"cpu") || others.contains(&"memory");
    if takes_a_start {
        mark.restart = Some(attempt);
    }
    mark.hotplug = Some(kinds.join(","));
    let value = if others.is_empty() {
        "0".into()
    } else {
        others.join(",")
    };
    let edit = Edit {
        set: Settings::from([(KEY.to_owned(), Properties::plain(value))]),
        ..Edit::mark(vm, mark)
    };
    if takes_a_start {
        return ProxmoxStep::PowerCyclePlainVm(Box::new(edit)).into();
    }
    edit.step("turn the hot-plugging of NICs off")
}

/// What puts the VM's own value back. One that Git declares, or has dropped, is a difference like
/// any other.
pub fn own(vm_diff: VmDiff, mark: &PlainMark) -> Option<(String, Properties)> {
    let is_gits = vm_diff.guest.settings.contains_key(KEY)
        || mark.declared.contains(&SettingName::new(KEY, ""));
    let own = mark.hotplug.as_ref().filter(|_| !is_gits)?;
    Some((KEY.to_owned(), Properties::plain(own)))
}
