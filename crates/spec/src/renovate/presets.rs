//! What a config comes to for the regex managers, once Renovate has merged its presets into it.

use serde_json::{Value, json};

use super::{list, older, texts};

/// The `ignorePaths` of the preset `:ignoreModulesAndTests`. The first two are the default.
pub const IGNORED_PATHS: [&str; 8] = [
    "**/node_modules/**",
    "**/bower_components/**",
    "**/vendor/**",
    "**/examples/**",
    "**/__tests__/**",
    "**/test/**",
    "**/tests/**",
    "**/__fixtures__/**",
];
/// The lists that add up. Any other is replaced.
const MERGED: [&str; 3] = ["customManagers", "ignoreDeps", "packageRules"];
const BUILT_IN_GROUPS: &str = "abandonments compatibility config customManagers default docker \
    global group helpers mergeConfidence monorepo npm packages preview regexManagers replacements \
    schedule security workarounds";

/// The repository's settings, and the regex managers' own on top of them.
pub fn resolved(config: &Value) -> Value {
    let config = older::migrated(config);
    let ignored = Vec::from_iter(texts(&config["ignorePresets"]));
    let mut whole = json!({"ignorePaths": IGNORED_PATHS[..2]});
    extend(&mut whole, &config, &ignored);
    let is_enabled = whole["enabled"] != false;
    for key in ["regex", "force"] {
        let inner = whole[key].take();
        merge(&mut whole, &inner);
    }
    if !is_enabled {
        whole["enabled"] = false.into();
    }
    whole
}

/// Those that Renovate would fetch.
pub fn unread(config: &Value) -> Vec<&str> {
    let is_built_in = |preset: &str| {
        preset.split_once(':').is_some_and(|(group, _)| {
            group.is_empty() || BUILT_IN_GROUPS.split_whitespace().any(|it| it == group)
        })
    };
    texts(&config["extends"])
        .filter(|preset| !is_built_in(preset))
        .filter(|preset| texts(&config["ignorePresets"]).all(|ignored| ignored != *preset))
        .collect()
}

fn extend(whole: &mut Value, config: &Value, ignored: &[&str]) {
    for name in texts(&config["extends"]).map(present_name) {
        if !ignored.contains(&name) {
            extend(whole, &built_in(name), ignored);
        }
    }
    merge(whole, config);
}

fn merge(whole: &mut Value, over: &Value) {
    for (key, value) in over.as_object().into_iter().flatten() {
        whole[key] = if MERGED.contains(&&**key) && whole[key].is_array() {
            list(&whole[key]).chain(list(value)).cloned().collect()
        } else {
            value.clone()
        };
    }
}

fn present_name(preset: &str) -> &str {
    match preset.strip_prefix("default").unwrap_or(preset) {
        ":base" | "config:base" | "config:base-js" => "config:recommended",
        ":app" | ":js-app" | "config:application" => "config:js-app",
        ":library" | "config:library" => "config:js-lib",
        _ => preset,
    }
}

/// What each does that could hide a version.
fn built_in(preset: &str) -> Value {
    match preset.strip_prefix("default").unwrap_or(preset) {
        ":ignoreModulesAndTests" => json!({"ignorePaths": IGNORED_PATHS}),
        ":includeNodeModules" => json!({"ignorePaths": []}),
        ":disableRenovate" => json!({"enabled": false}),
        ":enableRenovate" => json!({"enabled": true}),
        "config:recommended" => json!({"extends": [":ignoreModulesAndTests"]}),
        "config:best-practices" | "config:js-app" | "config:js-lib" => {
            json!({"extends": ["config:recommended"]})
        }
        "security:only-security-updates" => json!({
            "extends": ["config:recommended"],
            "packageRules": [{"matchPackageNames": ["*"], "enabled": false}],
        }),
        _ => Value::Null,
    }
}
