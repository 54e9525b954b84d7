//! `kedge renovate` on configs that people already have. `interop::files` asks Renovate itself.

use serde_json::{Value, json};

use super::site::Site;
use crate::support::programs::{Ran, Run};

fn renovate(site: &Site, config: &Value) -> Ran {
    site.write("renovate.json", &config.to_string());
    site.kedge("renovate").run()
}

fn written(site: &Site) -> Value {
    serde_json::from_str(&site.read("renovate.json")).unwrap()
}

#[test]
fn the_users_regex_managers_keep_working() {
    let site = Site::of(1);
    let own = json!({"fileMatch": ["^tools$"], "matchStrings": ["(?<currentValue>.+)"]});
    let mut moved = own.clone();
    moved["customType"] = "regex".into();
    let has_moved = || {
        let config = written(&site);
        let last = config["customManagers"].as_array().unwrap().last();
        last == Some(&moved) && config.get("regexManagers").is_none()
    };
    let mut switched_off = written(&site);
    assert_eq!(renovate(&site, &json!({"regexManagers": [own]})).stderr, "");
    assert!(has_moved());

    // As the first release left them.
    switched_off["regexManagers"] = json!([own]);
    site.write("renovate.json", &switched_off.to_string());
    let warning = "Renovate ignores `regexManagers`";
    assert!(site.kedge("validate").run().stderr.contains(warning));
    assert!(renovate(&site, &switched_off).stderr.is_empty() && has_moved());

    // What the user has switched off stays off.
    let both = json!({"regexManagers": [own], "customManagers": [moved]});
    assert!(renovate(&site, &both).stderr.contains(warning));
    assert_eq!(written(&site)["regexManagers"], json!([own]));
}

#[test]
fn whatever_hides_a_version_is_named() {
    let site = Site::of(1);
    let off = json!({"matchPackagePatterns": ["kubelet$"], "enabled": false});
    for (config, seen, cause) in [
        (json!({"extends": [":disableRenovate"]}), 0, "turned off"),
        (json!({"regex": {"enabled": false}}), 0, "turned off"),
        (
            json!({"regex": {"includePaths": ["talos/**"]}}),
            1,
            "includePaths",
        ),
        (json!({"ignorePaths": ["!talos/**"]}), 1, "ignorePaths"),
        (json!({"ignoreDeps": ["siderolabs/talos"]}), 1, "ignoreDeps"),
        (json!({"packageRules": [off]}), 1, "enabled: false"),
        (
            json!({"extends": ["security:only-security-updates"]}),
            0,
            "enabled: false",
        ),
    ] {
        let ran = renovate(&site, &config);
        assert!(
            ran.stdout.contains(&format!("sees {seen} version")) && ran.stderr.contains(cause),
            "{config}: {ran:?}"
        );
    }
    let ran = renovate(
        &site,
        &json!({"extends": ["config:base", "local>ours/presets"]}),
    );
    assert!(
        ran.stdout
            .ends_with("cannot read hides some: local>ours/presets.\n")
    );
}

#[test]
fn a_repeated_key_is_refused_and_another_forges_config_is_not_hidden() {
    let site = Site::of(1);
    site.write("renovate.json", "{\"labels\": [],\n\"labels\": []}");
    let refusal = "renovate.json:2: has the key `labels` twice";
    assert!(site.kedge("renovate").run().stderr.contains(refusal));

    std::fs::remove_file(site.path("renovate.json")).unwrap();
    site.write(".forgejo/renovate.json", "{}");
    let said = site.kedge("renovate").succeed();
    assert!(said.starts_with(".forgejo/renovate.json is written"));
}
