//! What Renovate and a pull request's CI use: `renovate`, `validate --base` and `plan --markdown`.

use serde_json::{Value, json};

use super::site::{CLUSTER, Site, eventually};
use crate::support::programs::{Ran, Run};

fn with_component() -> Site {
    let site = Site::of(4);
    site.write(
        "k8s/app/component.yaml",
        "chart: app\nrepository: http://127.0.0.1:9\n",
    );
    site.write("k8s/app/version", "1.2.3\n");
    site.change(CLUSTER, "ha: true\n", "ha: true\ncomponents: [app]\n");
    site
}

fn check(site: &Site) -> Ran {
    site.kedge("validate --base main")
        .env_remove("SOPS_AGE_KEY_FILE")
        .run()
}

#[test]
fn validate_tells_offline_what_a_merge_would_do() {
    let site = with_component();
    site.kedge("renovate").succeed();
    site.commit();
    assert!(check(&site).stdout.ends_with("No changes.\n"));
    site.write("k8s/app/version", "1.3.0\n");
    site.write("k8s/app/values.yaml", "greeting: '<b>Hi</b> | @all `x`'\n");
    site.write("talos/version", "v1.14.4\n");
    site.change(CLUSTER, "1.36.5", "1.37.1");
    let ran = check(&site);
    assert_eq!(
        (ran.code, site.sim().proxmox_requests().len()),
        (Some(0), 0),
        "{ran:?}"
    );
    insta::assert_snapshot!(ran.stdout);
}

#[test]
fn validate_refuses_a_step_that_a_rollout_would_refuse() {
    let site = Site::of(4);
    for (old, new, words) in [
        ("1.36.5", "1.34.1", "1.36"),
        ("vmid: 5001021", "vmid: 5001099", "vmid"),
    ] {
        site.change(CLUSTER, old, new);
        let ran = check(&site);
        assert!(
            ran.code == Some(1)
                && ran.stdout.contains("**Refused:**")
                && ran.stdout.contains(words),
            "{ran:?}"
        );
        site.change(CLUSTER, new, old);
    }
    site.change(CLUSTER, "1.36.5", "1.34.1");
    site.commit();
    site.change(CLUSTER, "1.34.1", "1.36.5");
    let skipping = check(&site);
    assert!(
        skipping.code == Some(1) && skipping.stdout.contains("1.35"),
        "{skipping:?}"
    );
    assert!(
        site.kedge("validate --base mian")
            .run()
            .stderr
            .contains("`mian` cannot be read")
    );
}

#[test]
fn validate_refuses_a_renamed_cluster_without_the_key() {
    let site = Site::of(4);
    std::fs::rename(site.path(CLUSTER), site.path("clusters/prod.yaml")).unwrap();
    let ran = check(&site);
    assert!(
        ran.code == Some(1) && ran.stdout.contains("cannot change"),
        "{ran:?}"
    );
}

#[test]
fn renovate_adds_what_it_would_not_see_and_keeps_the_users_settings() {
    let site = with_component();
    let own = json!({"matchDatasources": ["helm"], "automerge": true});
    site.write(
        "renovate.json",
        &json!({"timezone": "Europe/Lisbon", "packageRules": [own]}).to_string(),
    );
    let warnings = || {
        site.kedge("validate")
            .run()
            .stderr
            .matches("Renovate would not see")
            .count()
    };
    assert_eq!(warnings(), 3);
    assert_eq!(
        site.kedge("renovate").succeed(),
        "renovate.json is written: Renovate sees 3 versions.\n"
    );
    let written = site.read("renovate.json");
    let config: Value = serde_json::from_str(&written).unwrap();
    assert_eq!(
        (
            &config["timezone"],
            config["packageRules"].as_array().unwrap().last()
        ),
        (&json!("Europe/Lisbon"), Some(&own))
    );
    assert!(warnings() == 0 && site.kedge("renovate").succeed().contains("up to date"));

    site.change("k8s/app/component.yaml", "chart: app", "chart: other");
    assert_eq!(warnings(), 1);
    for (text, words) in [
        (format!("// Ours\n{written}"), "comments"),
        ("{\"a\": ".into(), "not valid JSON"),
    ] {
        site.write("renovate.json", &text);
        let ran = site.kedge("renovate").run();
        assert!(
            ran.code == Some(1) && ran.stderr.contains(words) && site.read("renovate.json") == text,
            "{ran:?}"
        );
    }
}

#[test]
fn a_renovate_config_of_the_first_release_stands_and_its_renewal_names_what_rules_may_miss() {
    let site = Site::of(1);
    let mut config: Value =
        serde_json::from_str(include_str!("../../data/renovate-0.1.0.json")).unwrap();
    let hold = json!({"matchPackageNames": ["kubernetes/kubernetes"], "enabled": false});
    config["packageRules"].as_array_mut().unwrap().push(hold);
    site.write("renovate.json", &config.to_string());
    let held = site.kedge("validate").run().stderr;
    assert!(held.matches("would not see").count() == 1 && held.contains("enabled: false"));

    let ran = site.kedge("renovate").run();
    let warning = "the docker package siderolabs/kubelet in place of the github-releases package \
        kubernetes/kubernetes";
    assert!(
        ran.stdout.ends_with("sees 2 versions.\n") && ran.stderr.contains(warning),
        "{ran:?}"
    );
    assert_eq!(site.kedge("renovate").run().stderr, "");
}

#[test]
fn renovate_obeys_the_users_own_paths_and_says_what_they_hide() {
    let site = Site::of(1);
    for (key, pattern) in [("ignorePaths", "talos/**"), ("includePaths", "clusters/**")] {
        site.write("renovate.json", &json!({key: [pattern]}).to_string());
        let ran = site.kedge("renovate").run();
        assert!(
            ran.stdout.ends_with("sees 1 version.\n") && ran.stderr.contains(key),
            "{ran:?}"
        );
    }
}

#[test]
fn renovate_never_hides_a_config_that_has_another_name() {
    let site = with_component();
    std::fs::remove_file(site.path("renovate.json")).unwrap();
    site.write("package.json", r#"{"renovate": {"automerge": false}}"#);
    assert!(
        site.kedge("renovate")
            .run()
            .stderr
            .contains("package.json: holds Renovate's config")
    );
    site.write(".github/renovate.jsonc", "{}");
    assert!(
        site.kedge("renovate")
            .succeed()
            .starts_with(".github/renovate.jsonc is written")
    );
    assert!(!site.path("renovate.json").exists());
}

#[test]
fn validate_tells_of_changes_that_install_nothing() {
    let site = with_component();
    site.commit();
    site.change("k8s/app/component.yaml", "127.0.0.1:9", "127.0.0.2:9");
    assert!(
        check(&site)
            .stdout
            .contains("its chart comes from http://127.0.0.2:9")
    );
    site.change("k8s/app/component.yaml", "chart:", "manage: once\nchart:");
    site.commit();
    site.write("k8s/app/version", "1.3.0\n");
    assert!(
        check(&site)
            .stdout
            .contains("reaches only a cluster that has yet to install it")
    );
    site.change("k8s/app/component.yaml", "once", "always");
    assert!(
        check(&site)
            .stdout
            .contains("**disruptive** | `manage`: `once` → `always`")
    );
}

#[test]
fn without_helm_there_is_a_clear_message_and_the_other_layers_go_on() {
    let site = with_component();
    let kedge = |line| site.kedge(line).env("PATH", "").run();
    let ran = kedge("apply --yes");
    assert!(
        ran.code == Some(1) && ran.stderr.contains("helm is not on PATH, so no chart"),
        "{ran:?}"
    );
    eventually("Ready nodes", || {
        site.sim()
            .inspect()
            .guests
            .nodes
            .values()
            .map(|node| node.ready)
            .eq([true; 4])
    });
    insta::assert_snapshot!(kedge("plan --markdown").stdout);

    site.change(CLUSTER, "components: [app]\n", "");
    let ran = kedge("apply --yes");
    assert!(
        ran.code == Some(0) && !ran.stderr.contains("helm"),
        "{ran:?}"
    );
}

#[test]
fn each_example_is_valid_as_it_is_without_a_key() {
    let examples = std::fs::read_dir(crate::scenario::examples::FOLDER)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let examples: Vec<_> = examples.filter(|path| path.is_dir()).collect();
    assert_eq!(examples.len(), 6);
    for example in examples {
        let home = tempfile::tempdir().unwrap();
        crate::support::programs::program("cp", home.path())
            .arg("-r")
            .arg(&example)
            .arg("site")
            .succeed();
        let result = crate::support::programs::kedge(home.path())
            .args(["-C", "site", "validate", "--json"])
            .succeed();
        let result: serde_json::Value = serde_json::from_str(&result).unwrap();
        assert_eq!(
            (&result["valid"], &result["warnings"]),
            (&true.into(), &serde_json::json!([])),
            "{example:?}"
        );
    }
}
