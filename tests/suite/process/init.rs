//! `kedge init` and `kedge schema`, which work offline.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use super::files_under;
use crate::support::programs::{Run, kedge};
use crate::support::secrets::{assert_refused, input};

const TOKEN: &str = "kedge@pve!gitops=0a1b2c3d-secret";
const KEY: &str = ".config/sops/age/keys.txt";

fn command(home: &Path, line: &str) -> Command {
    let mut command = kedge(home);
    command
        .args(["-C", "site"])
        .args(line.split(' '))
        .stdin(input(format!("{TOKEN}\r\n")));
    command
}

#[test]
fn init_writes_a_valid_site_and_a_key_and_overwrites_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let (home, init) = (
        dir.path(),
        "init --endpoint pve1.lab.example --subnet 192.0.2.0/28 --vip 192.0.2.2 --gateway 192.0.2.4",
    );
    let ran = command(home, init).run();
    assert!(
        ran.code == Some(0) && ran.stderr.contains("made an age key"),
        "{ran:?}"
    );
    assert_eq!(
        fs::metadata(home.join(KEY)).unwrap().permissions().mode() & 0o777,
        0o600
    );
    let validated = command(home, "validate").run();
    assert_eq!(
        (&*validated.stdout, &*validated.stderr),
        ("Valid: 1 cluster, 5 nodes.\n", "")
    );
    assert!(
        command(home, "secret show secrets/secrets.sops.yaml")
            .succeed()
            .contains(TOKEN)
            && home.join("site/.git").is_dir()
    );
    let read = |path: &str| fs::read_to_string(home.join("site").join(path)).unwrap();
    insta::assert_snapshot!(
        [
            read("kedge.yaml"),
            read("clusters/main.yaml"),
            read("k8s/cilium/component.yaml"),
            ran.stdout
        ]
        .join("\n")
    );
    assert_eq!(
        read(".kedge/schemas/cluster.json"),
        command(home, "schema cluster").succeed()
    );

    let before = files_under(home);
    assert!(before.iter().all(|(_, text)| !text.contains("0a1b2c3d")));
    assert_refused(&command(home, init).run(), "already");
    command(home, "schema --write").succeed();
    assert_eq!(files_under(home), before);
}

#[test]
fn a_wrong_answer_or_a_file_in_the_way_leaves_nothing_behind() {
    let dir = tempfile::tempdir().unwrap();
    let home = dir.path();
    fs::create_dir_all(home.join("site/secrets")).unwrap();
    for (line, cause) in [
        ("init", "--endpoint is needed"),
        ("init --endpoint pve1", "--subnet is needed"),
        ("init --endpoint http://pve1 --no-cluster", "HTTPS"),
        ("init --endpoint pve1 --subnet 192.0.2.0", "prefix length"),
        (
            "init --endpoint pve1 --subnet 192.0.2.0/24 --gateway 192.0.3.1",
            "--gateway: expected a host address",
        ),
        (
            "init --no-cluster --token-file token",
            "--endpoint is needed",
        ),
        ("init --site My_Home --no-cluster", "lower-case"),
        (
            "init --endpoint pve1 --subnet 192.0.2.0/28 --workers 9",
            "too few addresses",
        ),
    ] {
        assert_refused(&command(home, line).run(), cause);
    }
    let init = "init --endpoint pve1 --no-cluster";
    assert_refused(
        &command(home, init).stdin(input("just-the-secret")).run(),
        "user@realm!name=value",
    );
    assert_eq!(files_under(home), []);
    fs::write(home.join("site/secrets/secrets.sops.yaml"), "mine").unwrap();
    assert_refused(&command(home, init).run(), "exists already");
    assert_eq!(files_under(home).len(), 1);
}

#[test]
fn a_key_and_a_sops_config_that_exist_are_used() {
    let vault = crate::support::secrets::Vault::new();
    let mut init = command(vault.root(), "init --endpoint pve1 --no-cluster --json");
    let written = init
        .env("SOPS_AGE_KEY_FILE", vault.path("age.key"))
        .succeed();
    assert!(
        !written.contains("\".sops.yaml") && !vault.path(KEY).exists(),
        "{written}"
    );
    assert_eq!(
        vault.show("site/secrets/secrets.sops.yaml")["proxmox"]["token"],
        TOKEN
    );
}

#[test]
fn no_secret_slips_into_the_repository_and_no_file_stays_out_of_it() {
    let dir = tempfile::tempdir().unwrap();
    let home = dir.path();
    fs::create_dir(home.join("site")).unwrap();
    git2::Repository::init(home.join("site")).unwrap();
    let authority = rcgen::generate_simple_self_signed([]).unwrap();
    fs::write(
        home.join("both.pem"),
        authority.cert.pem() + &authority.signing_key.serialize_pem(),
    )
    .unwrap();
    fs::write(home.join("site/token"), TOKEN).unwrap();
    fs::write(home.join("site/.gitignore"), "secrets/\n").unwrap();

    let init = "init --endpoint pve1 --no-cluster --token-file site/token";
    assert_refused(
        &command(home, &format!("{init} --ca both.pem")).run(),
        "both.pem: holds a private key",
    );
    let ignored = "secrets/secrets.sops.yaml: Git ignores this file";
    let notes = command(home, init).run().stderr;
    assert!(
        notes.contains("site/token: holds the token as plain text") && notes.contains(ignored),
        "{notes}"
    );
    assert!(command(home, "validate").run().stderr.contains(ignored));
}

#[test]
fn the_usual_secrets_files_may_end_in_yml() {
    let dir = tempfile::tempdir().unwrap();
    let home = dir.path();
    command(home, "init --endpoint pve1 --subnet 192.0.2.0/24").succeed();
    for stem in ["site/secrets/main.sops", "site/secrets/secrets.sops"] {
        fs::rename(
            home.join(format!("{stem}.yaml")),
            home.join(format!("{stem}.yml")),
        )
        .unwrap();
    }
    assert_eq!(
        command(home, "validate").succeed(),
        "Valid: 1 cluster, 5 nodes.\n"
    );
    assert_refused(
        &command(home, "secret talos main").run(),
        "main.sops.yml: exists already",
    );
    assert_eq!(
        command(home, "secret set other").succeed(),
        "Added other in secrets/secrets.sops.yml\n"
    );
}
