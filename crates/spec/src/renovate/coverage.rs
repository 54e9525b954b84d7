//! Runs a config's regex managers over the site as Renovate would, to find the versions that it
//! would miss.

use regex::Regex;
use serde_json::Value;

use super::{Existing, Versions, entries, list, paths, runs_regex_managers, texts};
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
                Problem::new("there is no renovate.json, so Renovate would see no version")
                    .hint(FIX_HINT),
            ];
        }
    };
    let missed = |pin: &Pin| {
        let path = format!("{}{}", versions.folder, pin.path);
        let own = entries::manager(pin, versions.folder);
        let content = String::from_utf8_lossy(tree.files.get(&pin.path)?.as_ref().ok()?);
        let mut managers = list(&config["customManagers"]).filter(|manager| {
            !entries::is_own(manager) || entries::is_for(manager, pin, versions.folder)
        });
        let hint = if paths::is_ignored_by_user(&config, &path) {
            "take it out of Renovate's `ignorePaths`"
        } else if !paths::is_included(&config, &path) {
            "add it to Renovate's `includePaths`"
        } else if paths::is_ignored_by_preset(&config, &path) {
            FIX_HINT
        } else if runs_regex_managers(
            config["enabledManagers"]
                .as_array()
                .map_or(&[], Vec::as_slice),
        ) && managers.any(|manager| sees(manager, &path, &content, pin))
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

fn sees(manager: &Value, path: &str, content: &str, pin: &Pin) -> bool {
    let older = texts(&manager["fileMatch"]).map(|expression| format!("/{expression}/"));
    let mut patterns = texts(&manager["managerFilePatterns"])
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
    patterns.any(|pattern| matches(&pattern, path))
        && texts(&manager["matchStrings"])
            .flat_map(Regex::new)
            .any(finds)
}

/// A pattern is a regular expression between slashes, or else a glob.
fn matches(pattern: &str, path: &str) -> bool {
    match pattern
        .strip_prefix('/')
        .and_then(|rest| rest.rsplit_once('/'))
    {
        Some((expression, _)) => {
            Regex::new(expression).is_ok_and(|expression| expression.is_match(path))
        }
        None => paths::matches_glob(pattern, path),
    }
}
