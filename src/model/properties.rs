//! Proxmox's option strings, such as `virtio=BC:24:11:00:00:01,bridge=vmbr0`, as fields that compare by meaning.

use std::collections::BTreeMap;
use std::fmt;

/// A VM's configuration by key.
pub type Settings = BTreeMap<String, Properties>;

/// The value that may be written without a name (a CPU's type, a disk's volume, all of a plain key) is field `""`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Properties(BTreeMap<String, String>);

impl Properties {
    pub fn plain(value: impl ToString) -> Self {
        Self::default().with("", value)
    }

    pub fn parse(key: &str, text: &str) -> Self {
        let unnamed = match key.trim_end_matches(|c: char| c.is_ascii_digit()) {
            "cpu" => "cputype",
            "memory" => "current",
            "agent" => "enabled",
            "scsi" | "virtio" | "sata" | "ide" | "efidisk" | "tpmstate" | "unused" => "file",
            "net" | "ipconfig" | "smbios" | "boot" => "",
            _ => return Self::plain(text),
        };
        let fields = text.split(',').map(str::trim).filter(|part| !part.is_empty()).map(|part| {
            match part.split_once('=').unwrap_or(("", part)) {
                ("flags", flags) => ("flags".to_owned(), sorted_words(flags).join(";")),
                (name, value) => (if name == unnamed { "" } else { name }.to_owned(), value.to_owned()),
            }
        });
        Self(fields.collect())
    }

    pub fn get(&self, field: &str) -> Option<&str> {
        self.0.get(field).map(String::as_str)
    }

    pub fn fields(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub fn with(mut self, field: &str, value: impl ToString) -> Self {
        self.0.insert(field.to_owned(), value.to_string());
        self
    }

    /// The words of a list such as `tags`, in lower case and sorted.
    pub fn words(&self) -> Vec<String> {
        sorted_words(&self.get("").unwrap_or_default().to_lowercase())
    }

    /// A disk's `size`.
    pub fn bytes(&self) -> Option<u64> {
        let size = self.get("size")?;
        let unit = size.chars().last().and_then(|unit| "KMGT".find(unit)).map_or(1, |index| 1u64 << (10 * (index + 1)));
        let number: f64 = size.trim_end_matches(['K', 'M', 'G', 'T']).parse().ok()?;
        Some((number * unit as f64) as u64)
    }
}

fn sorted_words(list: &str) -> Vec<String> {
    let mut words: Vec<_> = list.split([';', ',', ' ']).filter(|word| !word.is_empty()).map(String::from).collect();
    words.sort();
    words.dedup();
    words
}

impl fmt::Display for Properties {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let part = |(name, value): (&str, &str)| if name.is_empty() { value.into() } else { format!("{name}={value}") };
        f.write_str(&self.fields().map(part).collect::<Vec<String>>().join(","))
    }
}
