//! Renovate's config: the entries that make it see each version, and whether a config does. No I/O.

mod coverage;
mod disabled;
mod entries;
mod older;
mod paths;
mod patterns;
mod presets;
pub(crate) mod stages;

use std::collections::BTreeSet;

pub use coverage::{missed_versions, unused_managers};
pub use presets::unread as unread_presets;
use serde_json::{Value, json};

use kedge_base::problem::Problem;
use kedge_base::yaml;
use kedge_model::Pin;

/// Where Renovate looks on one forge or another, in its order.
pub const FILES: [&str; 20] = [
    "renovate.json",
    "renovate.jsonc",
    "renovate.json5",
    ".github/renovate.json",
    ".github/renovate.jsonc",
    ".github/renovate.json5",
    ".gitlab/renovate.json",
    ".gitlab/renovate.jsonc",
    ".gitlab/renovate.json5",
    ".renovaterc",
    ".renovaterc.json",
    ".renovaterc.jsonc",
    ".renovaterc.json5",
    PACKAGE,
    ".gitea/renovate.json",
    ".gitea/renovate.jsonc",
    ".gitea/renovate.json5",
    ".forgejo/renovate.json",
    ".forgejo/renovate.jsonc",
    ".forgejo/renovate.json5",
];
/// It is a config only if it has the key `renovate`.
const PACKAGE: &str = "package.json";
const MANAGER: &str = "custom.regex";
const DEPEND_ON_LOOKUP: [&str; 3] = ["matchDatasources", "matchPackageNames", "minimumReleaseAge"];

/// A repository's config, as Renovate would find it.
pub struct Existing {
    pub path: &'static str,
    pub content: Vec<u8>,
}

/// The site's versions, and the path to the site from the repository's root: nothing, or a path
/// that ends in `/`.
#[derive(Clone, Copy)]
pub struct Versions<'a> {
    pub pins: &'a [Pin],
    pub folder: &'a str,
}

impl Existing {
    pub fn is_config(&self) -> bool {
        self.path != PACKAGE
            || serde_json::from_slice(&self.content)
                .is_ok_and(|it: Value| it["renovate"].is_object())
    }

    pub fn parse(&self) -> Result<Value, Problem> {
        let parse = || {
            if self.path == PACKAGE {
                return Err(
                    Problem::new("holds Renovate's config").hint("move that into renovate.json")
                );
            }
            let text = Some(yaml::text(&self.content)?)
                .filter(|text| !text.trim().is_empty())
                .unwrap_or("{}");
            let config: Value = json5::from_str(text)
                .map_err(|error| Problem::new(format!("is not valid JSON: {error}")))?;
            // Renovate refuses that, and rewriting the file would drop one of the two.
            if self.is_plain_json()
                && let Err(problem) = yaml::documents(text)
                && problem.message.ends_with("twice")
            {
                return Err(problem);
            }
            let is_list = |key| config[key].is_array() || config[key].is_null();
            if !config.is_object() || !entries::KEYS.into_iter().all(is_list) {
                return Err(Problem::new(
                    "expected an object, with `customManagers` and `packageRules` as lists",
                ));
            }
            Ok(config)
        };
        parse().map_err(|problem| problem.in_file(self.path))
    }

    /// Whether writing it as JSON keeps all that it says. Comments would be lost.
    pub fn is_plain_json(&self) -> bool {
        yaml::text(&self.content)
            .is_ok_and(|text| text.trim().is_empty() || serde_json::from_str::<Value>(text).is_ok())
    }
}

/// The config with kedge's entries made anew, and everything else as it was.
pub fn updated(config: Option<Value>, versions: Versions) -> Value {
    let fresh = || json!({"$schema": "https://docs.renovatebot.com/renovate-schema.json", "extends": ["config:recommended"]});
    let mut config = config.unwrap_or_else(fresh);
    older::move_managers(&mut config);
    for (key, own) in entries::KEYS.into_iter().zip(entries::all(versions)) {
        let theirs = config[key]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|entry| !entries::is_own(entry));
        // The last rule that matches wins, and that should be the user's.
        config[key] = own.into_iter().chain(theirs.cloned()).collect();
    }
    if let Some(enabled) = config
        .get_mut("enabledManagers")
        .and_then(Value::as_array_mut)
        && !runs_regex_managers(enabled)
    {
        enabled.push(MANAGER.into());
    }
    paths::lift_preset(&mut config, versions);
    config
}

/// The versions that are now looked up elsewhere, if the user has settings that depend on where. A
/// rule that held a version back may no longer match, and one that merges by itself may begin to.
pub fn changed_lookups(old: &Value, new: &Value) -> Vec<Problem> {
    let mut settings = list(&new["packageRules"])
        .filter(|rule| !entries::is_own(rule))
        .chain([new]);
    if !settings.any(|it| DEPEND_ON_LOOKUP.iter().any(|key| !it[key].is_null())) {
        return Vec::new();
    }
    let mut changes = BTreeSet::new();
    for manager in list(&new["customManagers"]).filter(|manager| entries::is_own(manager)) {
        let before = list(&old["customManagers"])
            .find(|before| before["description"] == manager["description"]);
        if let Some(before) = before
            && lookup(before) != lookup(manager)
        {
            changes.insert(format!(
                "Renovate now looks up {} in place of {}",
                lookup(manager),
                lookup(before)
            ));
        }
    }
    let hint = format!("check your own {}", DEPEND_ON_LOOKUP.join(", "));
    changes
        .into_iter()
        .map(|change| Problem::new(change).hint(hint.clone()))
        .collect()
}

fn lookup(manager: &Value) -> String {
    let text = |key: &str| manager[key].as_str();
    let package = text("packageNameTemplate").or(text("depNameTemplate"));
    format!(
        "the {} package {}",
        text("datasourceTemplate").unwrap_or_default(),
        package.unwrap_or_default()
    )
}

pub fn text(config: &Value) -> String {
    format!("{config:#}\n")
}

fn runs_regex_managers(enabled: &[Value]) -> bool {
    enabled.is_empty()
        || enabled
            .iter()
            .any(|name| name == MANAGER || name == "regex")
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice)
        .iter()
}

fn texts(value: &Value) -> impl Iterator<Item = &str> {
    list(value).filter_map(Value::as_str)
}
