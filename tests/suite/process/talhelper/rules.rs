//! talhelper's own rules, from its source and that of a8m/envsubst and godotenv.

use serde_json::{Value, json};

use super::{TALCONFIG, convert, converted, files_under, rendered, setup};
use crate::support::secrets::assert_refused;

const TALENV: &str = "TALOS: v1.12.6\nSET: north\nEMPTY: ''\n";

/// The worker's `machine.env`, from a patch file that holds these entries.
fn environment(entries: &str, talenv: &str) -> Value {
    let patch = format!("machine:\n  env:\n    {}", entries.replace('\n', "\n    "));
    let files = [("env.yaml", &*patch), ("talenv.yaml", talenv)];
    let vault = converted("    patches: ['@env.yaml']\n", &files);
    rendered(&vault, "gamma")[0]["machine"]["env"].clone()
}

#[test]
fn variables_follow_envsubst() {
    let entries = "A: ${UNSET:-$SET}\nB: ${SET:+fast}\nC: x${UNSET:+fast}\nD: ${EMPTY:+fast}\n\
        E: ${EMPTY:-south}\nF: ${UNSET=a$SET}\nG: ${SET%th}\nH: $$SET $_ $\nI: ${SET+$SET} # $UNSET";
    let values = json!({
        "A": "north", "B": "fast", "C": "x", "D": "fast", "E": "south", "F": "a$SET", "G": "north",
        "H": "$SET $_ $", "I": "north",
    });
    assert_eq!(environment(entries, TALENV), values);
}

#[test]
fn what_talhelper_refuses_or_garbles_is_refused() {
    let vault = setup("v1.12.6");
    for (variable, talenv, cause) in [
        ("${EMPTY-a}", TALENV, "EMPTY is not set"),
        (
            "${UNSET:-${SET}}",
            TALENV,
            "garbles what stands in for UNSET",
        ),
        ("${SET", TALENV, "`${SET` has no closing brace"),
        (
            "a",
            "TALOS: v1.12.6\nMY-NAME: a\n",
            "talenv.yaml:2: expected a name",
        ),
    ] {
        vault.write("old/talenv.yaml", talenv);
        let talconfig = TALCONFIG.replace("Home_Lab", variable);
        vault.write("old/talconfig.yaml", talconfig);
        assert_refused(&convert(&vault), cause);
    }
}

#[test]
fn a_talenv_is_read_as_dotenv() {
    let talenv = format!(
        "---\n{TALENV}A: '$SET'\nB: \"\\$SET ${{SET}}\" # note\nC: a$lower$MISSING\nD: 1.10 # note\n"
    );
    assert_eq!(
        environment("A: '$A'\nB: '$B'\nC: '$C'\nD: '$D'", &talenv),
        json!({"A": "$SET", "B": "$SET north", "C": "a$lower", "D": "1.10"})
    );
}

#[test]
fn a_variable_may_hold_yaml_and_its_parts_stay_secret() {
    let talenv = "MIRROR: mirror.example\nNAMES: '[one.private.example, two.private.example]'";
    let vault = converted("    certSANs: ${NAMES}\n", &[("talenv.sops.yaml", talenv)]);
    assert_eq!(
        rendered(&vault, "gamma")[0]["machine"]["certSANs"],
        json!(["k8s.example", "one.private.example", "two.private.example"])
    );
    let files = files_under(&vault.path("site"));
    assert!(
        files
            .iter()
            .all(|(_, text)| !text.contains("private.example"))
    );
}

#[test]
fn a_patch_without_an_at_sign_is_a_file_that_is_taken_as_it_is() {
    let patch = "machine: {env: {A: '$HOME {{ .X }}'}}\n";
    let vault = converted("    patches: [env.yaml]\n", &[("env.yaml", patch)]);
    let machine = &rendered(&vault, "gamma")[0]["machine"];
    assert_eq!(machine["env"], json!({"A": "$HOME {{ .X }}"}));
}

#[test]
fn a_patchs_installer_is_kept_or_upgrades_are_left_to_the_user() {
    let id = "5a".repeat(32);
    let factory = |kind: &str, tag: &str| format!("factory.talos.dev/{kind}/{id}:{tag}");
    for (image, is_kept) in [
        (factory("metal-installer", "v1.12.6"), true),
        (factory("metal-installer", "v1.12.5"), false),
        (factory("metal-installer-secureboot", "v1.12.6"), false),
        (format!("registry.example/installer/{id}:v1.12.6"), false),
        ("registry.example/own:v1.12.6".into(), false),
    ] {
        let patch = format!("machine: {{install: {{image: '{image}'}}}}");
        let vault = converted(&format!("    patches: [{}]\n", json!(patch)), &[]);
        let cluster = vault.read("site/clusters/home-lab.yaml");
        assert_eq!(cluster.contains("upgrades: external"), !is_kept, "{image}");
        if is_kept {
            let machine = &rendered(&vault, "gamma")[0]["machine"];
            assert_eq!(machine["install"]["image"], image);
        }
    }
}

#[test]
fn a_group_gives_only_what_talhelper_takes_from_it_and_numbers_are_spelt_anew() {
    let lines = "    nodeLabels: {release: 1.10}\n    overridePatches: true\n    patches:\n\
        worker:\n  installDiskSelector: {model: WDC*}\n  patches: ['machine: {env: {A: b}}']\n";
    let machine = &rendered(&converted(lines, &[]), "gamma")[0]["machine"];
    assert_eq!(machine["nodeLabels"], json!({"release": "1.1"}));
    assert_eq!(machine["env"], json!({"A": "b"}));
    assert_eq!(machine["install"]["diskSelector"], Value::Null);
}
