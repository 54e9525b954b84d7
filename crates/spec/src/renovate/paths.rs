//! The files that Renovate's regex managers skip.

use globset::GlobBuilder;
use serde_json::{Value, json};

use super::{Versions, texts};

/// The `ignorePaths` of the preset `:ignoreModulesAndTests`.
const IGNORED_BY_PRESET: [&str; 8] = [
    "**/node_modules/**",
    "**/bower_components/**",
    "**/vendor/**",
    "**/examples/**",
    "**/__tests__/**",
    "**/test/**",
    "**/tests/**",
    "**/__fixtures__/**",
];
/// That preset, and those of Renovate's own that extend it.
const PRESETS: [&str; 7] = [
    ":ignoreModulesAndTests",
    "config:base",
    "config:best-practices",
    "config:js-app",
    "config:js-lib",
    "config:recommended",
    "security:only-security-updates",
];

/// The lists are not merged: the regex managers' own replaces the config's, and that a preset's.
fn ignore_paths(config: &Value) -> Option<&Value> {
    [&config["regex"]["ignorePaths"], &config["ignorePaths"]]
        .into_iter()
        .find(|list| !list.is_null())
}

pub fn is_ignored_by_user(config: &Value, path: &str) -> bool {
    let mut patterns = ignore_paths(config).into_iter().flat_map(texts);
    patterns.any(|pattern| path.contains(pattern) || matches_glob(pattern, path))
}

pub fn is_ignored_by_preset(config: &Value, path: &str) -> bool {
    let names_one = |key: &str| texts(&config[key]).any(|preset| PRESETS.contains(&preset));
    ignore_paths(config).is_none()
        && names_one("extends")
        && !names_one("ignorePresets")
        && IGNORED_BY_PRESET
            .iter()
            .any(|pattern| matches_glob(pattern, path))
}

pub fn is_included(config: &Value, path: &str) -> bool {
    let mut patterns = texts(&config["includePaths"]).peekable();
    patterns.peek().is_none() || patterns.any(|pattern| matches_glob(pattern, path))
}

/// Lets the regex managers, and no others, into a folder such as `envs/test`. It is done whatever
/// the config extends, since a shared preset that kedge cannot read may bring the same list.
pub fn lift_preset(config: &mut Value, Versions { pins, folder }: Versions) {
    let hides_a_version = |pattern: &str| {
        pins.iter()
            .any(|pin| matches_glob(pattern, &format!("{folder}{}", pin.path)))
    };
    let mut kept = IGNORED_BY_PRESET.to_vec();
    kept.retain(|pattern| !hides_a_version(pattern));
    if ignore_paths(config).is_some() || kept.len() == IGNORED_BY_PRESET.len() {
        return;
    }
    if !config["regex"].is_object() {
        config["regex"] = json!({});
    }
    config["regex"]["ignorePaths"] = json!(kept);
}

pub fn matches_glob(pattern: &str, path: &str) -> bool {
    let glob = GlobBuilder::new(pattern).literal_separator(true).build();
    glob.is_ok_and(|glob| glob.compile_matcher().is_match(path))
}
