//! The files that Renovate's regex managers skip.

use serde_json::{Value, json};

use super::patterns::matches_glob;
use super::presets::IGNORED_PATHS;
use super::{Versions, older, texts};

/// The lists are not merged: the regex managers' own replaces the config's, and that a preset's.
pub fn has_own_ignore_paths(config: &Value) -> bool {
    let config = older::migrated(config);
    [&config["regex"], &config["force"], &config]
        .iter()
        .any(|settings| !settings["ignorePaths"].is_null())
}

pub fn is_ignored(resolved: &Value, path: &str) -> bool {
    texts(&resolved["ignorePaths"])
        .any(|pattern| path.contains(pattern) || matches_glob(pattern, path))
}

pub fn is_included(resolved: &Value, path: &str) -> bool {
    let mut patterns = texts(&resolved["includePaths"]).peekable();
    patterns.peek().is_none()
        || patterns.any(|pattern| pattern == path || matches_glob(pattern, path))
}

/// Lets the regex managers, and no others, into a folder such as `envs/test`. It is done whatever
/// the config extends, since a shared preset that kedge cannot read may bring the same list.
pub fn lift_preset(config: &mut Value, Versions { pins, folder }: Versions) {
    let hides_a_version = |pattern: &str| {
        pins.iter()
            .any(|pin| matches_glob(pattern, &format!("{folder}{}", pin.path)))
    };
    let mut kept = IGNORED_PATHS.to_vec();
    kept.retain(|pattern| !hides_a_version(pattern));
    if has_own_ignore_paths(config) || kept.len() == IGNORED_PATHS.len() {
        return;
    }
    let mut settings = older::migrated(config)["regex"].take();
    json_patch::merge(&mut settings, &json!({"ignorePaths": kept}));
    config["regex"] = settings;
}
