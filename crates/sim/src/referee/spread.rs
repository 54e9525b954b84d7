//! A bad change may break one node of the site. Giving it to a second is a violation, whatever
//! state and whichever cluster either is in.

use super::ViolationKind;
use crate::guests::Guests;
use crate::hardware::{DiskId, Image};
use crate::talos::config::Config;
use crate::talos::machine::Machine;

impl Guests {
    /// Just before a node takes a caller's config.
    pub(crate) fn judge_spread_of_config(&mut self, disk: DiskId, new: &Config) {
        let breaks = |config: &Config, text: &str| {
            config.text.contains(text)
                && self
                    .faults
                    .harmful_texts(config.role)
                    .any(|harmful| harmful == text)
        };
        let is_broken =
            |machine: &Machine, text| machine.config().is_some_and(|config| breaks(config, text));
        let detail = (self.faults.harmful_texts(new.role))
            .filter(|text| breaks(new, text) && !is_broken(&self.machines[&disk], *text))
            .find_map(|text| self.second_broken_node(disk, text, |other| is_broken(other, text)));
        if let Some(detail) = detail {
            self.referee.record(ViolationKind::TwoNodesBroken, detail);
        }
    }

    /// Just before a node installs an image.
    pub(crate) fn judge_spread_of_image(&mut self, disk: DiskId, image: &Image) {
        let breaks = |machine: &Machine| {
            machine
                .config()
                .is_some_and(|config| self.faults.is_harmful(&image.version, config.role))
        };
        let is_broken =
            |machine: &Machine| breaks(machine) && machine.disk.image.version == image.version;
        let machine = &self.machines[&disk];
        if breaks(machine)
            && !is_broken(machine)
            && let Some(detail) =
                self.second_broken_node(disk, &format!("Talos {}", image.version), is_broken)
        {
            self.referee.record(ViolationKind::TwoNodesBroken, detail);
        }
    }

    /// A node that has never joined has nothing to lose.
    fn second_broken_node(
        &self,
        disk: DiskId,
        change: &str,
        is_broken: impl Fn(&Machine) -> bool,
    ) -> Option<String> {
        let machine = Some(&self.machines[&disk]).filter(|machine| self.has_joined(machine))?;
        let first = self
            .machines
            .values()
            .filter(|other| other.hardware.disk != disk && self.has_joined(other))
            .find(|other| is_broken(other))?;
        Some(format!(
            "{change} reached {} after it had broken {}",
            machine.node_name(),
            first.node_name()
        ))
    }
}
