//! The commands that write SOPS files.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Stdio;

use serde_json::json;

use crate::support::programs::Run;
use crate::support::secrets::{SECRETS, Vault, assert_refused, case, input};

#[test]
fn set_makes_a_file_and_then_changes_it() {
    let vault = Vault::new();
    let set = |key, value| vault.secret(&["set", key]).stdin(input(value)).succeed();
    assert_eq!(
        set("proxmox.token", "first\n"),
        format!("Added proxmox.token in {SECRETS}\n")
    );
    assert_eq!(
        set("proxmox.token", "\u{feff} 0644 \r\n"),
        format!("Replaced proxmox.token in {SECRETS}\n")
    );
    set("pem", "one\ntwo\n");
    assert_eq!(
        vault.show(SECRETS),
        json!({"proxmox": {"token": " 0644 "}, "pem": "one\ntwo\n"})
    );
    assert_eq!(fs::read_dir(vault.path("secrets")).unwrap().count(), 1);
}

#[test]
fn set_changes_only_its_own_line_the_time_and_the_mac() {
    let vault = Vault::new();
    let folders = [
        "comments-in-maps",
        "comments-in-lists",
        "anchors-merge",
        "multi-doc",
        "ssh-co-recipient",
    ];
    let more = [
        "key-groups-shamir",
        "several-recipients",
        "nulls-and-empties",
        "unencrypted-suffix",
    ];
    let yaml = folders
        .iter()
        .chain(&more)
        .map(|folder| format!("{folder}/secret.sops.yaml"));
    for path in yaml.chain([
        "json/secret.sops.json".into(),
        "dotenv/secret.sops.env".into(),
    ]) {
        let before = fs::read_to_string(case(&path)).unwrap();
        vault.write(&path, &before);
        let mut expected = vault.show(&path);
        expected["added"] = json!("new value");
        assert_eq!(
            vault.set(&path, "added", "new value").code,
            Some(0),
            "{path}"
        );
        assert_eq!(vault.show(&path), expected);
        let rest = |text: &str| {
            let changes = |line: &&str| {
                ["added", "lastmodified", "mac:", "mac\":", "mac="]
                    .iter()
                    .any(|key| line.contains(key))
            };
            text.lines()
                .filter(|line| !changes(line))
                .collect::<Vec<_>>()
                .join("\n")
        };
        assert_eq!(rest(&vault.read(&path)), rest(&before));
    }
}

#[test]
fn set_keeps_line_endings_permissions_and_links() {
    let vault = Vault::new();
    vault.write(
        "real.yaml",
        fs::read_to_string(case("comments-in-lists/secret.sops.yaml"))
            .unwrap()
            .replace('\n', "\r\n"),
    );
    fs::set_permissions(vault.path("real.yaml"), fs::Permissions::from_mode(0o640)).unwrap();
    symlink("real.yaml", vault.path("link.yaml")).unwrap();
    assert_eq!(vault.set("link.yaml", "hosts.1", "second").code, Some(0));
    assert_eq!(
        vault.show("real.yaml"),
        json!({"hosts": ["one", "second", "three"]})
    );
    assert!(
        vault
            .read("real.yaml")
            .split_inclusive('\n')
            .all(|line| line.ends_with("\r\n"))
    );
    assert_eq!(
        vault
            .path("real.yaml")
            .metadata()
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o640
    );
}

#[test]
fn a_refused_set_loses_nothing_and_shows_no_value() {
    let vault = Vault::new();
    vault.rule("encrypted_regex: ^a$");
    vault.set(SECRETS, "a.b", "kept");
    let before = vault.read(SECRETS);
    let refusals = [
        (vault.set(SECRETS, "a", "hunter2"), "holds other values"),
        (vault.set(SECRETS, "a.b.c", "hunter2"), "holds a value"),
        (
            vault.set(SECRETS, "other", "hunter2"),
            "would leave `other` unencrypted",
        ),
        (vault.set(SECRETS, "sops.a", "hunter2"), "keeps for itself"),
        (vault.set(SECRETS, "a..b", "hunter2"), "joined by dots"),
        (vault.set(SECRETS, "a.b=hunter2", ""), "never an argument"),
        (vault.set(SECRETS, "a.b", "\n"), "is empty"),
        (
            vault.set(SECRETS, "a.b", &"hunter2".repeat(200_000)),
            "1 MiB",
        ),
        (
            vault.secret(&["set", "a.b", "hunter2"]).run(),
            "cannot be an argument",
        ),
        (
            vault
                .secret(&["set", "a.b"])
                .stdin(input(b"hunter2\xff"))
                .run(),
            "not UTF-8",
        ),
        (vault.secret(&["generate", "a.b"]).run(), "--replace"),
        (vault.set("new.env", "a.b", "hunter2"), "dotenv"),
        (vault.set("new.txt", "a", "hunter2"), "only key is `data`"),
    ];
    for (ran, cause) in refusals {
        assert_refused(&ran, cause);
        assert!(!ran.stderr.contains("hunter2"), "{cause}");
    }
    assert_eq!(vault.read(SECRETS), before);
}

#[test]
fn r26_set_does_not_bless_a_tampered_file() {
    let vault = Vault::new();
    let tampered = fs::read_to_string(case("tampered-removed-key/secret.sops.yaml")).unwrap();
    vault.write(SECRETS, &tampered);
    assert_refused(&vault.set(SECRETS, "a", "value"), "MAC check");
    assert_eq!(vault.read(SECRETS), tampered);
}

#[test]
fn generate_never_shows_the_value() {
    let vault = Vault::new();
    let ran = vault.secret(&["generate", "password", "--json"]).run();
    let first = vault.show(SECRETS)["password"].as_str().unwrap().to_owned();
    assert!(
        first.len() == 32
            && first
                .chars()
                .all(|character| character.is_ascii_alphanumeric())
    );
    assert!(
        ![ran.stdout, ran.stderr, vault.read(SECRETS)]
            .concat()
            .contains(&first)
    );
    vault
        .secret(&["generate", "password", "--replace", "--length", "50"])
        .succeed();
    assert_eq!(vault.show(SECRETS)["password"].as_str().unwrap().len(), 50);
}

#[test]
fn commands_run_at_once_lose_no_value() {
    let vault = Vault::new();
    let start = |index| {
        vault
            .secret(&["generate", &format!("key{index}")])
            .stdout(Stdio::null())
            .spawn()
            .unwrap()
    };
    for mut child in (0..6).map(start).collect::<Vec<_>>() {
        assert!(child.wait().unwrap().success());
    }
    assert_eq!(vault.show(SECRETS).as_object().unwrap().len(), 6);
}

#[test]
fn a_new_file_follows_the_first_rule_that_matches() {
    let vault = Vault::new();
    let (own, other) = (&vault.recipient, vault.new_key("other.key"));
    let rules = format!(
        "creation_rules:
  - {{path_regex: '^theirs/\\w+\\.yaml$', age: {other}}}
  - {{path_regex: ^mixed, age: {own}, pgp: 0123ABCD}}
  - {{path_regex: ^split, key_groups: [{{age: [{own}]}}, {{age: [{other}]}}]}}
  - path_regex: \\.yaml$
    age: >-
      {own},
      {other}
"
    );
    vault.write(".sops.yaml", rules);
    let show = |file, key| {
        vault
            .secret(&["show", file])
            .env("SOPS_AGE_KEY", vault.read(key))
            .run()
    };
    for file in ["theirs/a.yaml", "split.yaml", "both.yaml"] {
        assert_eq!(vault.set(file, "a", "b").code, Some(0));
        assert_eq!(show(file, "other.key").stdout, "a: b\n");
    }
    assert_eq!(show("both.yaml", "age.key").stdout, "a: b\n");
    assert_refused(&show("theirs/a.yaml", "age.key"), &other);
    assert_refused(&show("split.yaml", "age.key"), "2 of its 2 key groups");
    assert_refused(
        &vault.set("mixed.yaml", "a", "b"),
        ".sops.yaml:3: asks for `pgp` keys",
    );
    assert_refused(
        &vault.set("a.json", "a", "b"),
        "no creation rule for a.json",
    );
    fs::remove_file(vault.path(".sops.yaml")).unwrap();
    assert_refused(&vault.set("new.yaml", "a", "b"), "no .sops.yaml");
}

#[test]
fn talos_writes_one_bundle_where_the_cluster_names_it() {
    let vault = Vault::new();
    let talos = |cluster| vault.secret(&["talos", cluster]).run();
    vault.write(
        "clusters/demo.yaml",
        "talos:\n  secrets: private/bundle.yaml\n",
    );
    assert_eq!(
        talos("demo").stdout,
        "Wrote the Talos secrets of demo to private/bundle.yaml\n"
    );
    let sealed = vault.read("private/bundle.yaml");
    let documents = kedge_sops::documents("bundle.yaml", sealed.as_bytes(), &vault.keys).unwrap();
    kedge_machineconfig::Bundle::parse(&documents[0]).unwrap();
    assert_refused(&talos("demo"), "exists already");
    assert_eq!(vault.read("private/bundle.yaml"), sealed);
    assert_refused(&talos("../demo"), "not a cluster's name");
    vault.write("clusters/demo.yaml", "talos:\n  secrets: ../bundle.yaml\n");
    assert_refused(
        &talos("demo"),
        "clusters/demo.yaml:2: `talos.secrets` must be a path inside",
    );
    vault.rule("encrypted_regex: ^(data|stringData)$");
    assert_refused(&talos("other"), "would leave `cluster.secret` unencrypted");
    assert!(!vault.path("secrets/other.sops.yaml").exists());
}
