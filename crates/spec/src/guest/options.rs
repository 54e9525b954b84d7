//! `options`: any key of Proxmox's that kedge has none of its own for.

use super::Layers;
use super::devices::{USE_A_MAPPING, option_value};
use crate::format::Options;
use kedge_base::problem::Problem;
use kedge_model::{InGit, Properties, Settings, VmKey, family};

pub fn add(settings: &mut Settings, options: &Options, layers: &Layers) -> Result<(), Problem> {
    for (key, text) in options {
        let value = Properties::parse(key, option_value(text));
        let problem = |why: &str| layers.problem(&["options", key], why);
        let is_raw = match family(key) {
            "hostpci" | "usb" => value.get("").is_some_and(|host| host != "spice"),
            "serial" => text.starts_with('/'),
            _ => false,
        };
        if is_raw {
            return Err(
                problem("Proxmox lets no token pass a device by its address").hint(USE_A_MAPPING),
            );
        }
        match VmKey::of(key).in_git {
            InGit::UnderOptions => {}
            InGit::Under(own) => {
                return Err(
                    problem("kedge has a key of its own for this").hint(format!("use {own}"))
                );
            }
            InGit::RootOnly => {
                return Err(problem("Proxmox lets only root set this, and no token"));
            }
            InGit::Never => return Err(problem("kedge cannot keep this equal to Git")),
        }
        let is_key = key
            .bytes()
            .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_'));
        if !is_key || text.trim().is_empty() || text.trim().contains('\n') {
            return Err(problem(
                "expected one of Proxmox's keys, in lower case, with a value on one line",
            ));
        }
        settings.insert(
            key.clone(),
            settings
                .get(key)
                .cloned()
                .unwrap_or_default()
                .overlaid(&value),
        );
    }
    Ok(())
}
