//! Proxmox's option strings, such as `virtio=BC:24:11:00:00:01,bridge=vmbr0`, as fields that
//! compare by meaning.

use std::collections::BTreeMap;
use std::fmt;

use super::{VmId, VmKey};

/// A VM's configuration by key.
pub type Settings = BTreeMap<String, Properties>;

/// The value that may be written without a name (a CPU's type, a disk's volume, all of a plain key)
/// is field `""`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Properties(BTreeMap<String, String>);

/// `scsi` for `scsi12`.
pub fn family(key: &str) -> &str {
    key.trim_end_matches(|c: char| c.is_ascii_digit())
}

pub fn is_drive(key: &str) -> bool {
    matches!(
        family(key),
        "scsi" | "virtio" | "sata" | "ide" | "efidisk" | "tpmstate" | "unused"
    )
}

impl Properties {
    pub fn plain(value: impl ToString) -> Self {
        Self::default().with("", value)
    }

    pub fn parse(key: &str, text: &str) -> Self {
        // `numa` is a boolean, whereas `numa0` has fields.
        let unnamed = match VmKey::of(key).unnamed_field {
            Some(unnamed) if key != "numa" => unnamed,
            _ => return Self::plain(text),
        };
        let mut fields = BTreeMap::new();
        for part in text
            .split(',')
            .map(str::trim)
            .filter(|part| !part.is_empty())
        {
            match part.split_once('=').unwrap_or(("", part)) {
                ("flags", flags) => {
                    fields.insert("flags".to_owned(), sorted_words(flags).join(";"))
                }
                ("", model) if family(key) == "net" => {
                    fields.insert("model".to_owned(), model.to_owned())
                }
                // A NIC is printed as `MODEL=MAC`.
                (model, mac)
                    if family(key) == "net"
                        && model != "macaddr"
                        && mac.matches(':').count() == 5 =>
                {
                    fields.insert("model".to_owned(), model.to_owned());
                    fields.insert("macaddr".to_owned(), mac.to_owned())
                }
                (name, value) => fields.insert(
                    if name == unnamed { "" } else { name }.to_owned(),
                    value.to_owned(),
                ),
            };
        }
        Self(fields)
    }

    pub fn get(&self, field: &str) -> Option<&str> {
        self.0.get(field).map(String::as_str)
    }

    pub fn fields(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn with(mut self, field: &str, value: impl ToString) -> Self {
        self.0.insert(field.to_owned(), value.to_string());
        self
    }

    pub fn with_any(self, field: &str, value: Option<impl ToString>) -> Self {
        value
            .into_iter()
            .fold(self, |properties, value| properties.with(field, value))
    }

    pub fn overlaid(mut self, other: &Self) -> Self {
        self.0.extend(other.0.clone());
        self
    }

    pub fn filtered(mut self, keeps: impl Fn(&str, &str) -> bool) -> Self {
        self.0.retain(|field, value| keeps(field, value));
        self
    }

    /// The words of a list such as `tags`, in lower case and sorted.
    pub fn words(&self) -> Vec<String> {
        sorted_words(&self.get("").unwrap_or_default().to_lowercase())
    }

    /// A disk's `size`.
    pub fn bytes(&self) -> Option<u64> {
        let size = self.get("size")?;
        let unit = size
            .chars()
            .last()
            .and_then(|unit| "KMGT".find(unit))
            .map_or(1, |index| 1u64 << (10 * (index + 1)));
        let number: f64 = size.trim_end_matches(['K', 'M', 'G', 'T']).parse().ok()?;
        Some((number * unit as f64) as u64)
    }

    pub fn storage(&self) -> Option<&str> {
        self.get("")?.split_once(':').map(|(storage, _)| storage)
    }

    /// The VM whose destruction erases this disk. Its id is in the volume's name.
    pub fn owner(&self) -> Option<VmId> {
        self.get("")?
            .rsplit([':', '/'])
            .next()?
            .strip_prefix("vm-")?
            .split('-')
            .next()?
            .parse()
            .ok()
    }

    /// Whether writing this as a drive makes a new volume, as `ceph:32` does.
    pub fn allocates(&self) -> bool {
        let name = self.get("").and_then(|volume| volume.split_once(':'));
        name.is_some_and(|(_, name)| name == "cloudinit" || name.parse::<u64>().is_ok())
    }
}

fn sorted_words(list: &str) -> Vec<String> {
    let mut words: Vec<_> = list
        .split([';', ',', ' '])
        .filter(|word| !word.is_empty())
        .map(String::from)
        .collect();
    words.sort();
    words.dedup();
    words
}

/// A list in the one spelling under which two can be compared.
pub fn sorted_list(list: &str) -> String {
    sorted_words(list).join(",")
}

impl fmt::Display for Properties {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let part = |(name, value): (&str, &str)| {
            if name.is_empty() {
                value.into()
            } else {
                format!("{name}={value}")
            }
        };
        f.write_str(&self.fields().map(part).collect::<Vec<String>>().join(","))
    }
}
