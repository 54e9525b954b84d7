//! The images that a node can pull.

use std::collections::BTreeMap;

use crate::EMPTY_SCHEMATIC;
use crate::hardware::Image;
use kedge_base::{Minor, Version};

#[derive(Clone, Default)]
pub struct Registry {
    /// Whether each has the guest agent.
    schematics: BTreeMap<String, bool>,
}

impl Registry {
    pub fn register(&mut self, schematic: &str, has_agent: bool) {
        self.schematics.insert(schematic.to_owned(), has_agent);
    }

    pub fn has_agent(&self, image: &Image) -> bool {
        image
            .schematic
            .as_ref()
            .is_some_and(|id| self.schematics.get(id) == Some(&true))
    }

    /// Pulls any image. An installer gives the Talos that it installs.
    pub fn pull(&self, reference: &str) -> Result<Option<Image>, String> {
        let missing = || not_found(reference);
        let name = reference
            .split('@')
            .next()
            .and_then(|tagged| tagged.rsplit_once(':'))
            .ok_or_else(missing)?
            .0;
        let mut path = name.rsplit('/');
        let schematic = match (path.next(), path.next()) {
            (Some("installer"), _) => None,
            (Some(id), Some(parent)) if parent.contains("installer") => Some(id),
            _ => return Ok(None),
        };
        let version = version_of(reference).ok_or_else(missing)?;
        let published = match schematic {
            Some(id) => id == EMPTY_SCHEMATIC || self.schematics.contains_key(id),
            None => version.minor() < Minor::v1(14) || name != "ghcr.io/siderolabs/installer",
        };
        let image = Image {
            version,
            schematic: schematic.map(str::to_owned),
            has_secure_boot: name.contains("-secureboot/"),
        };
        if published {
            Ok(Some(image))
        } else {
            Err(missing())
        }
    }
}

pub fn not_found(reference: &str) -> String {
    format!("failed to pull image {reference:?}: failed to resolve reference: not found")
}

/// The version in an image's tag, which must start with `v`. The kubelet's `-fat` and `-slim`
/// name an image's variant, and no other version.
pub fn version_of(reference: &str) -> Option<Version> {
    reference
        .split('@')
        .next()?
        .rsplit_once(":v")?
        .1
        .trim_end_matches("-fat")
        .trim_end_matches("-slim")
        .parse()
        .ok()
}

/// The installer's check of the version that it replaces.
pub fn preflight(host: &Version, target: &Version) -> Result<(), String> {
    let from = host.minor().minor;
    let to = target.minor().minor;
    if from + 2 < to {
        Err(format!(
            "host version {host} is too old to upgrade to Talos {target}"
        ))
    } else if from > to + 1 {
        Err(format!(
            "host version {host} is too new to downgrade to Talos {target}"
        ))
    } else {
        Ok(())
    }
}
