//! Runs a config's regex managers over the site as Renovate would, to find the versions that it
//! would miss.

use regex::Regex;
use serde_json::Value;

use super::disabled::Dependency;
use super::{
    Existing, Versions, entries, list, older, paths, patterns, presets, runs_regex_managers, texts,
};
use kedge_base::problem::Problem;
use kedge_model::{Pin, Tree};

const FIX_HINT: &str = "run `kedge renovate`";

pub fn missed_versions(
    existing: Option<&Existing>,
    versions: Versions,
    tree: &Tree,
) -> Vec<Problem> {
    let config = match existing.map(Existing::parse) {
        Some(Ok(config)) => config,
        Some(Err(problem)) => return vec![problem],
        None if versions.pins.is_empty() => return Vec::new(),
        None => {
            return vec![
                Problem::new("there is no renovate.json at the repository's root, so Renovate would see no version")
                    .hint(FIX_HINT),
            ];
        }
    };
    let has_own_ignore_paths = paths::has_own_ignore_paths(&config);
    let config = presets::resolved(&config);
    let missed = |pin: &Pin| {
        let path = format!("{}{}", versions.folder, pin.path);
        let own = entries::manager(pin, versions.folder);
        let content = String::from_utf8_lossy(tree.files.get(&pin.path)?.as_ref().ok()?);
        let mut managers = list(&config["customManagers"]).filter(|manager| {
            !entries::is_own(manager) || entries::is_for(manager, pin, versions.folder)
        });
        let seeing = managers.find(|manager| sees(manager, &path, &content, pin));
        let dependency = Dependency {
            path: &path,
            manager: seeing.filter(|it| entries::is_own(it)).unwrap_or(&own),
            version: &pin.version,
        };
        let hint = if config["enabled"] == false {
            "Renovate or its regex managers are turned off, by `enabled` or a preset"
        } else if paths::is_ignored(&config, &path) && has_own_ignore_paths {
            "take it out of Renovate's `ignorePaths`"
        } else if !paths::is_included(&config, &path) {
            "add it to Renovate's `includePaths`"
        } else if paths::is_ignored(&config, &path) {
            FIX_HINT
        } else if dependency.is_ignored(&config) {
            "take it out of Renovate's `ignoreDeps`"
        } else if dependency.is_disabled(&config) {
            "one of Renovate's `packageRules`, or of a preset's, has `enabled: false` for it"
        } else if runs_regex_managers(
            config["enabledManagers"]
                .as_array()
                .map_or(&[], Vec::as_slice),
        ) && seeing.is_some()
        {
            return None;
        } else if sees(&own, &path, &content, pin) {
            FIX_HINT
        } else {
            "keep the version in an unencrypted file of its own, then run `kedge renovate`"
        };
        let what = pin
            .key
            .map_or("this version".into(), |key| format!("{key}.version"));
        Some(
            Problem::new(format!("Renovate would not see {what}"))
                .in_file(&pin.path)
                .hint(hint),
        )
    };
    versions.pins.iter().filter_map(missed).collect()
}

/// The user's own managers that Renovate no longer runs.
pub fn unused_managers(existing: &Existing) -> Option<Problem> {
    let problem = older::unused_managers(&existing.parse().ok()?)?;
    Some(problem.in_file(existing.path))
}

fn sees(manager: &Value, path: &str, content: &str, pin: &Pin) -> bool {
    let older = texts(&manager["fileMatch"]).map(|expression| format!("/{expression}/"));
    let mut files = texts(&manager["managerFilePatterns"])
        .map(String::from)
        .chain(older);
    let finds = |expression: Regex| {
        let mut values = expression
            .captures_iter(content)
            .filter_map(|captures| captures.name("currentValue"));
        values.any(|value| {
            value.as_str().trim_start_matches('v') == pin.version.trim_start_matches('v')
        })
    };
    files.any(|pattern| patterns::matches(&pattern, path))
        && texts(&manager["matchStrings"])
            .flat_map(Regex::new)
            .any(finds)
}
