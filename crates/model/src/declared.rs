//! The names of what Git declares of a VM. Its mark records them, so that what Git drops can be
//! told from what a person has set.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{AnyMark, LiveVm, VmSpec};

/// A key of a VM's config, or one field of it, as in `cores` or `net0.tag`. Each tag counts as a
/// field of `tags`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct SettingName {
    pub key: String,
    /// Empty for the key's own value.
    pub field: String,
}

pub type SettingNames = BTreeSet<SettingName>;

impl SettingName {
    /// The key of the boot disk, in whichever slot that is.
    pub const BOOT_DISK: &str = "disk";
    /// The key of the resource pool, which is not in the VM's config.
    pub const POOL: &str = "pool";

    pub fn new(key: &str, field: &str) -> Self {
        Self {
            key: key.to_owned(),
            field: field.to_owned(),
        }
    }
}

impl fmt::Display for SettingName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.field.as_str() {
            "" => write!(f, "{}", self.key),
            field => write!(f, "{}.{field}", self.key),
        }
    }
}

impl From<String> for SettingName {
    fn from(text: String) -> Self {
        let (key, field) = text.split_once('.').unwrap_or((&text, ""));
        Self::new(key, field)
    }
}

impl From<SettingName> for String {
    fn from(name: SettingName) -> Self {
        name.to_string()
    }
}

impl VmSpec {
    /// All that Git could drop. A new VM would get a random MAC and UUID, so the VM's own are as
    /// good, and are not among these.
    pub fn setting_names(&self) -> SettingNames {
        let mut names = SettingNames::new();
        for (key, value) in &self.settings {
            match key.as_str() {
                "name" => {}
                "tags" => names.extend(value.words().iter().map(|tag| SettingName::new(key, tag))),
                _ => names.extend(
                    value
                        .fields()
                        .filter(|(field, _)| !["macaddr", "uuid"].contains(field))
                        .map(|(field, _)| SettingName::new(key, field)),
                ),
            }
        }
        let disks = self.disks.iter().map(|(slot, disk)| (slot.as_str(), disk));
        for (key, disk) in disks.chain([(SettingName::BOOT_DISK, &self.boot_disk)]) {
            let options = disk.options.fields();
            names.extend(options.map(|(field, _)| SettingName::new(key, field)));
        }
        let volumes = self.disks.keys().chain(self.firmware.keys());
        names.extend(volumes.map(|key| SettingName::new(key, "")));
        if self.pool.is_some() {
            names.insert(SettingName::new(SettingName::POOL, ""));
        }
        names
    }

    /// What the VM's mark records, and Git no longer declares.
    pub fn dropped_from(&self, vm: &LiveVm) -> SettingNames {
        vm.declared() - &self.setting_names()
    }
}

impl LiveVm {
    /// As its mark records them.
    pub fn declared(&self) -> &SettingNames {
        static NONE: SettingNames = SettingNames::new();
        match (&self.mark, &self.plain_mark) {
            (Some(mark), _) => &mark.declared,
            (None, Some(mark)) => &mark.declared,
            (None, None) => &NONE,
        }
    }

    pub fn any_mark(&self) -> Option<AnyMark> {
        let node = self.mark.clone().map(AnyMark::from);
        node.or_else(|| self.plain_mark.clone().map(AnyMark::from))
    }
}

impl AnyMark {
    pub fn with_declared(mut self, names: SettingNames) -> Self {
        match &mut self {
            Self::Node(mark) => mark.declared = names,
            Self::Plain(mark) => mark.declared = names,
        }
        self
    }
}
