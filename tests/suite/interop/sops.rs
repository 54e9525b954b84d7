//! Real sops is the judge of what kedge reads and writes.

use std::io::Read;

use kedge_base::yaml::{self, Flavor, Kind, Scalar};
use kedge_sys::clock::Clock;
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::{Value, json};

use super::sops_documents::{Generator, RULES};
use crate::support::programs::{Run, program};
use crate::support::secrets::{SECRETS, Vault, assert_refused};

/// What sops prints, if it accepts.
fn verdict(vault: &Vault, arguments: &[&str]) -> Option<Vec<u8>> {
    let output = vault.sops(arguments).output().expect("sops is installed");
    output.status.success().then_some(output.stdout)
}

fn lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Values in order, and comments in any order: blank lines and the side on which a comment stands
/// are layout.
fn meaning(file: &str, plain: &[u8]) -> String {
    if !file.ends_with("ml") {
        return plain.escape_ascii().to_string();
    }
    let text = lossy(plain);
    let documents = yaml::documents_with(&text, Flavor::Sops)
        .unwrap_or_else(|problem| panic!("{problem}\n{text}"));
    let mut comments: Vec<_> = text
        .lines()
        .flat_map(|line| line.split('#').skip(1))
        .map(str::trim)
        .collect();
    comments.sort();
    format!(
        "{}{comments:?}",
        documents
            .iter()
            .map(|document| format!("{:#}\n", document.expose_json()))
            .collect::<String>()
    )
}

/// Checks that kedge and sops give one verdict on `sealed`, and gives the JSON if it is to accept.
fn compare(vault: &Vault, file: &str, sealed: &str) -> Result<Option<String>, String> {
    vault.write(file, sealed);
    let theirs = verdict(vault, &["-d", "--output-type", "json", file]).map(|json| lossy(&json));
    let ours =
        kedge_sops::plain_json(file, sealed.as_bytes(), &vault.keys).map(|(json, _)| lossy(&json));
    let value = |json: &String| serde_json::from_str::<Value>(json).unwrap().to_string();
    if ours.as_ref().ok().map(value) == theirs.as_ref().map(value) {
        return Ok(theirs);
    }
    Err(format!("kedge: {ours:?}\nsops: {theirs:?}\n{sealed}"))
}

/// Whether sops could read back its own file, or how kedge differs.
fn round(seed: u64) -> Result<bool, String> {
    let (vault, mut generator) = (Vault::new(), Generator(StdRng::seed_from_u64(seed)));
    let ((extension, plain), rule) = (generator.file(), generator.pick(&RULES));
    let file = &format!("file.{extension}");
    vault.rule(rule);
    vault.write(file, &plain);
    let sealed = vault.sops(&["-e", file]).succeed();
    if compare(&vault, file, &sealed)?.is_none() {
        return Ok(false);
    }
    let read = |sealed: &str| {
        kedge_sops::plain_bytes(file, sealed.as_bytes(), &vault.keys)
            .map_err(|problem| problem.to_string())
    };
    let (ours, theirs) = (
        read(&sealed)?,
        verdict(&vault, &["-d", file]).ok_or("sops prints only JSON")?,
    );
    if meaning(file, &ours) != meaning(file, &theirs) {
        return Err(format!(
            "kedge:\n{}\nsops:\n{}\n{sealed}",
            lossy(&ours),
            lossy(&theirs)
        ));
    }
    if seed.is_multiple_of(2) || extension == "bin" {
        return compare(&vault, file, &generator.tamper(&sealed)).map(|_| true);
    }
    let mut draft = kedge_sops::edit(file, sealed.as_bytes(), &vault.keys).unwrap();
    draft
        .set(&["added"], Scalar::new("by kedge", Kind::Str))
        .unwrap();
    let (edited, _) = draft
        .seal(Clock::System.now())
        .map_err(|problem| format!("{problem}\n{sealed}"))?;
    vault.write(file, &edited);
    let reread = verdict(&vault, &["-d", file]).ok_or(format!("sops refuses:\n{edited}"))?;
    // A comment that kedge moved to another map would stay encrypted here.
    let sealed_parts = |plain: &[u8]| lossy(plain).matches("ENC[AES").count();
    let whole =
        sealed_parts(&reread) <= sealed_parts(&theirs) && lossy(&reread).contains("by kedge");
    if !whole || meaning(file, &reread) != meaning(file, &read(&edited)?) {
        return Err(format!(
            "sops reads:\n{}\nfrom:\n{edited}\nwhich was:\n{sealed}",
            lossy(&reread)
        ));
    }
    Ok(true)
}

#[test]
#[ignore = "interop"]
fn generated_files_get_the_verdict_of_sops() {
    let count = std::env::var("KEDGE_SOPS_SEEDS").map_or(240, |count| count.parse().unwrap());
    let outcomes: Vec<_> = (0..count)
        .map(|seed| round(seed).map_err(|report| format!("seed {seed}: {report}")))
        .collect();
    let differences: Vec<_> = outcomes.iter().cloned().filter_map(Result::err).collect();
    assert!(
        differences.is_empty(),
        "{} differ:\n{}",
        differences.len(),
        differences.join("\n")
    );
    let accepted = outcomes
        .iter()
        .filter(|outcome| **outcome == Ok(true))
        .count();
    println!("{accepted} of {count} files accepted by both, the rest refused by both");
    assert!(accepted >= 200, "{accepted}");
}

#[test]
#[ignore = "interop"]
fn sops_decrypts_and_edits_what_kedge_made() {
    let vault = Vault::new();
    let other = vault.new_key("other.key");
    let groups = format!(
        "key_groups: [{{age: [{other}]}}, {{age: [{0}]}}, {{age: [{0}]}}], shamir_threshold: 2",
        vault.recipient
    );
    for (index, rule) in ["", "mac_only_encrypted: true, encrypted_regex: ^t", &groups]
        .into_iter()
        .enumerate()
    {
        vault.rule(rule);
        for file in ["yaml", "json", "env"].map(|extension| format!("{index}.{extension}")) {
            assert_eq!(vault.set(&file, "token", "one\ntwo: 2\n").code, Some(0));
            vault
                .sops(&["set", &file, r#"["third"]"#, r#""by sops""#])
                .succeed();
            vault
                .sops(&["edit", &file])
                .env("EDITOR", "sed -i s/third/theirs/")
                .succeed();
            assert_eq!(vault.set(&file, "too", "0644").code, Some(0));
            let expected = json!({"token": "one\ntwo: 2\n", "theirs": "by sops", "too": "0644"});
            let theirs = vault
                .sops(&["-d", "--output-type", "json", &file])
                .succeed();
            assert_eq!(
                [serde_json::from_str(&theirs).unwrap(), vault.show(&file)],
                [expected.clone(), expected],
                "{file}"
            );
        }
    }
    assert_eq!(
        vault.set("notes.txt", "data", "binary\nto sops\n").code,
        Some(0)
    );
    assert_eq!(
        vault.sops(&["-d", "notes.txt"]).succeed(),
        "binary\nto sops\n"
    );
}

#[test]
#[ignore = "interop"]
fn sops_reads_every_type_in_several_documents() {
    let vault = Vault::new();
    let plain = "a:\n    - 1\n    - 1.5\n    - true\n    - null\n    - \"\"\n---\nb: 2024-02-29T12:30:00.25+02:00\n";
    let sealed = kedge_sops::encrypt_yaml(
        &yaml::documents(plain).unwrap(),
        &vault.keys.recipients(),
        Clock::System.now(),
    );
    vault.write(SECRETS, sealed.unwrap());
    assert_eq!(vault.sops(&["-d", SECRETS]).succeed(), plain);
}

#[test]
#[ignore = "interop"]
fn ssh_and_post_quantum_keys_work_both_ways() {
    let vault = Vault::new();
    let keygen = |name: &str, kind, passphrase| {
        program("ssh-keygen", vault.root())
            .args(["-q", "-f", name, "-t", kind, "-N", passphrase])
            .succeed();
        vault.read(&format!("{name}.pub"))
    };
    program("age-keygen", vault.root())
        .args(["-pq", "-o", "pq"])
        .succeed();
    let keys = [
        (
            "ed",
            "SOPS_AGE_SSH_PRIVATE_KEY_FILE",
            keygen("ed", "ed25519", ""),
        ),
        (
            "rsa",
            "SOPS_AGE_SSH_PRIVATE_KEY_FILE",
            keygen("rsa", "rsa", ""),
        ),
        (
            "pq",
            "SOPS_AGE_KEY_FILE",
            program("age-keygen", vault.root())
                .args(["-y", "pq"])
                .succeed(),
        ),
    ];
    for (key, variable, recipient) in keys {
        vault.write(
            ".sops.yaml",
            format!("creation_rules:\n  - age: {recipient}"),
        );
        let (theirs, ours) = (format!("{key}-sops.yaml"), format!("{key}-kedge.yaml"));
        vault.write(&theirs, "a: b\n");
        vault.sops(&["-e", "-i", &theirs]).succeed();
        assert_eq!(
            vault
                .secret(&["show", &theirs])
                .env(variable, key)
                .succeed(),
            "a: b\n"
        );
        assert_eq!(vault.set(&ours, "a", "b").code, Some(0));
        assert_eq!(
            vault.sops(&["-d", &ours]).env(variable, key).succeed(),
            "a: b\n"
        );
    }
    vault.write(
        ".ssh/id_ed25519",
        vault.read("ed").replace('\n', "\r\n").trim_end(),
    );
    assert_eq!(vault.show("ed-sops.yaml"), json!({"a": "b"}));
    keygen("locked", "ed25519", "a passphrase");
    assert_refused(
        &vault
            .secret(&["show", "ed-sops.yaml"])
            .env("SOPS_AGE_KEY_FILE", "locked")
            .run(),
        "passphrase",
    );
}

#[test]
#[ignore = "interop"]
fn streams_are_plain_age_files() {
    let vault = Vault::new();
    kedge_sops::encrypt_stream(
        &vault.keys.recipients(),
        &b"ours"[..],
        std::fs::File::create(vault.path("ours")).unwrap(),
    )
    .unwrap();
    assert_eq!(
        program("age", vault.root())
            .args(["-d", "-i", "age.key", "ours"])
            .succeed(),
        "ours"
    );
    program("age", vault.root())
        .args(["-r", &vault.recipient, "-o", "theirs", ".sops.yaml"])
        .succeed();
    let mut plain = String::new();
    vault
        .keys
        .decrypt_stream(std::fs::File::open(vault.path("theirs")).unwrap())
        .unwrap()
        .read_to_string(&mut plain)
        .unwrap();
    assert_eq!(plain, vault.read(".sops.yaml"));
}

#[test]
#[ignore = "interop"]
fn talosctl_accepts_a_bundle_that_sops_decrypted() {
    let vault = Vault::new();
    vault.secret(&["talos", "demo"]).succeed();
    vault.write(
        "bundle.yaml",
        vault.sops(&["-d", "secrets/demo.sops.yaml"]).succeed(),
    );
    let talosctl = |line: &str| {
        program("talosctl", vault.root())
            .args(line.split(' '))
            .succeed()
    };
    talosctl("gen config demo https://127.0.0.1:6443 --with-secrets bundle.yaml");
    talosctl("validate --mode metal --config controlplane.yaml");
    let bundle = vault.show("secrets/demo.sops.yaml");
    assert!(
        vault
            .read("controlplane.yaml")
            .contains(bundle["certs"]["os"]["key"].as_str().unwrap())
    );
}
