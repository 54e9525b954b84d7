//! Reading SOPS files.

use std::fs;
use std::io::Read;

use kedge_base::problem::Problem;
use kedge_base::yaml::{self, Kind};
use kedge_sops::Keys;
use kedge_sys::clock::Clock;
use proptest::prelude::{any, prop, prop_assert_eq, proptest};
use proptest::test_runner::{Config, RngSeed};
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use crate::support::programs::{Run, kedge};
use crate::support::secrets::{Vault, assert_refused, case};

const FILE: &str = "secret.sops.yaml";

fn text(path: &str) -> String {
    fs::read_to_string(case(path)).unwrap()
}

fn keys() -> Keys {
    Keys::parse(&text("test-key.txt")).unwrap()
}

/// Each case's folder, and the name of its encrypted file.
fn cases() -> Vec<(String, String)> {
    let names = |path: &str| {
        let entries = fs::read_dir(case(path)).into_iter().flatten();
        entries
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect::<Vec<_>>()
    };
    let secret = |folder: String| {
        Some((
            names(&folder)
                .into_iter()
                .find(|name| name.starts_with("secret"))?,
            folder,
        ))
    };
    let mut cases: Vec<_> = names("")
        .into_iter()
        .filter_map(secret)
        .map(|(file, folder)| (folder, file))
        .collect();
    cases.sort();
    cases
}

fn refusal(text: &str) -> Problem {
    assert!(kedge_sops::is_encrypted(FILE, text.as_bytes()));
    let problem = kedge_sops::documents(FILE, text.as_bytes(), &keys()).unwrap_err();
    assert_eq!(problem.file.as_deref(), Some(FILE));
    problem
}

#[test]
fn every_case_gets_the_verdict_of_sops() {
    let vault = Vault::new();
    assert_eq!(cases().len(), 26);
    for (folder, file) in cases() {
        let path = case(&folder).join(file).display().to_string();
        let ran = vault.secret(&["show", "--json", &path]).run();
        if let Ok(expected) = fs::read_to_string(case(&folder).join("expected.json")) {
            assert_eq!((ran.code, ran.stdout), (Some(0), expected), "{folder}");
        } else {
            assert_eq!(ran.code, Some(1), "{folder}");
            assert_eq!(
                serde_json::from_str::<Value>(&ran.stdout).unwrap()["errors"][0]["file"],
                path
            );
        }
    }
}

#[test]
fn a_bom_crlf_or_missing_final_newline_changes_nothing() {
    for (folder, file) in cases() {
        let clean = text(&format!("{folder}/{file}"));
        let read = |text: &str| kedge_sops::plain_bytes(&file, text.as_bytes(), &keys());
        for saved in [
            format!("\u{feff}{clean}"),
            clean.replace('\n', "\r\n"),
            clean.trim_end().into(),
        ] {
            assert!(
                kedge_sops::is_encrypted(&file, saved.as_bytes()),
                "{folder}"
            );
            assert_eq!(read(&saved), read(&clean), "{folder}");
        }
    }
}

#[test]
fn plain_bytes_are_in_the_format_of_the_file() {
    let plain = |path| {
        String::from_utf8(
            kedge_sops::plain_bytes(path, text(path).as_bytes(), &keys())
                .unwrap()
                .to_vec(),
        )
    };
    assert_eq!(
        plain("multi-doc/secret.sops.yaml").unwrap(),
        text("multi-doc/expected.yaml")
    );
    assert_eq!(
        plain("binary/secret.sops.bin").unwrap(),
        "opaque text\nsecond line\n"
    );
    assert!(
        plain("dotenv/secret.sops.env")
            .unwrap()
            .ends_with("\nURL=a=b c\nML=one\\ntwo\nEMPTY=\n")
    );
}

#[test]
fn documents_keep_their_lines_and_resolve_merges() {
    let read = |path| {
        kedge_sops::documents(path, text(path).as_bytes(), &keys())
            .unwrap()
            .remove(0)
    };
    let merged = read("anchors-merge/secret.sops.yaml");
    assert_eq!(
        merged.get("merged").unwrap().expose_json(),
        json!({"x": 1, "y": "three"})
    );
    assert_eq!(merged.line_of(&["copy", "y"]), 6);
    assert!(merged.get("sops").is_none());
    assert_eq!(read("dotenv/secret.sops.env").line_of(&["PORT"]), 3);
    assert_eq!(read("binary/secret.sops.bin").line_of(&["data"]), 2);
}

#[test]
fn the_shape_has_every_key_and_type_without_a_key() {
    let shape = |folder| {
        kedge_sops::shape(FILE, text(&format!("{folder}/{FILE}")).as_bytes())
            .unwrap()
            .remove(0)
    };
    let basic = shape("wrong-key");
    let kind = |key| basic.get(key).unwrap().as_scalar().unwrap().kind();
    assert_eq!([kind("user"), kind("port")], [Kind::Str, Kind::Int]);
    assert_eq!(
        shape("comments-in-lists")
            .get("hosts")
            .unwrap()
            .as_list()
            .unwrap()
            .len(),
        3
    );
}

#[test]
fn r26_a_bad_mac_is_refused_naming_the_file() {
    for folder in [
        "tampered-removed-key",
        "tampered-clear-value",
        "tampered-lastmodified",
    ] {
        assert!(
            refusal(&text(&format!("{folder}/{FILE}")))
                .message
                .contains("MAC check"),
            "{folder}"
        );
    }
}

#[test]
fn r26_conflict_markers_are_named_in_every_format() {
    for path in [
        "basic/secret.sops.yaml",
        "json/secret.sops.json",
        "dotenv/secret.sops.env",
        "binary/secret.sops.bin",
    ] {
        let mut lines: Vec<String> = text(path).lines().map(String::from).collect();
        lines[1] = format!("<<<<<<< HEAD\n{0}\n=======\n{0}\n>>>>>>> other", lines[1]);
        let merged = lines.join("\n");
        assert!(kedge_sops::is_encrypted(path, merged.as_bytes()), "{path}");
        let problem = kedge_sops::documents(path, merged.as_bytes(), &keys()).unwrap_err();
        assert_eq!(
            problem.headline(),
            format!("{path}:2: holds Git conflict markers")
        );
    }
}

#[test]
fn r26_clear_edits_pass_only_with_mac_only_encrypted() {
    let edited = format!(
        "added: by hand\n{}",
        text("mac-only-encrypted-edited/secret.sops.yaml")
    );
    let document = kedge_sops::documents(FILE, edited.as_bytes(), &keys())
        .unwrap()
        .remove(0);
    assert_eq!(document.get("added").unwrap().as_text(), Some("by hand"));
    assert!(
        refusal(&edited.replace("mac_only_encrypted: true", ""))
            .message
            .contains("MAC check")
    );
}

#[test]
fn damage_is_named_without_quoting_a_value() {
    let basic = text("basic/secret.sops.yaml");
    let typed_in = refusal(&format!("token: hunter2\n{basic}"));
    assert_eq!(
        typed_in.headline(),
        "secret.sops.yaml:1: the value of `token` is not encrypted"
    );
    assert!(
        refusal(basic.split("sops:").next().unwrap())
            .message
            .contains("no `sops` metadata")
    );
    assert!(
        refusal(&basic.replace("    mac:", "    cam:"))
            .message
            .contains("`sops.mac`")
    );
    assert!(
        refusal(&format!("{basic}    encrypted_regex: a\n"))
            .message
            .contains("sets both")
    );
    assert!(
        refusal(&basic.replace("    age:", "    pgp:"))
            .message
            .contains("no age recipient")
    );
    assert!(
        refusal(&(basic + &"\n".repeat(kedge_sops::MAX_FILE_BYTES)))
            .message
            .contains("16 MiB")
    );
}

#[test]
fn files_that_only_mention_sops_are_not_encrypted() {
    let basic = text("basic/secret.sops.yaml");
    assert!(!kedge_sops::is_encrypted(
        "values.yaml",
        b"sops:\n  enabled: true\n"
    ));
    assert!(!kedge_sops::is_encrypted(
        "patch.yaml",
        format!("manifest: |\n  {}", basic.replace('\n', "\n  ")).as_bytes()
    ));
    assert!(!kedge_sops::is_encrypted("README.md", basic.as_bytes()));
}

#[test]
fn keys_are_found_in_each_usual_place() {
    let vault = Vault::new();
    let key = text("test-key.txt");
    let show = || {
        let mut command = kedge(vault.root());
        command
            .args(["secret", "show"])
            .arg(case("basic/secret.sops.yaml"));
        command
    };
    assert_refused(&show().run(), "no age key was found");
    assert_refused(
        &show().env("SOPS_AGE_KEY_FILE", "typo.key").run(),
        "typo.key: cannot be read",
    );
    let misplaced = show().env("SOPS_AGE_KEY_FILE", &key).run();
    assert_refused(&misplaced, "where the path of a key file is needed");
    assert!(!misplaced.stderr.contains("AGE-SECRET-KEY"));
    vault.write(".ssh/id_rsa", "meant for something else");
    vault.write(
        "credentials/age-key",
        format!("\u{feff}{}", key.replace('\n', "\r\n")),
    );
    vault.write("xdg/sops/age/keys.txt", &key);
    show().env("SOPS_AGE_KEY", &key).succeed();
    show()
        .env("CREDENTIALS_DIRECTORY", vault.path("credentials"))
        .succeed();
    show().env("XDG_CONFIG_HOME", vault.path("xdg")).succeed();
    vault.write(".config/sops/age/keys.txt", &key);
    vault.new_key("other.key");
    show().env("SOPS_AGE_KEY_FILE", "other.key").succeed();
}

#[test]
fn keys_never_print() {
    let (key, recipient) = kedge_sops::generate_key();
    let keys = Keys::parse(key.expose_secret()).unwrap();
    assert_eq!(
        (format!("{keys:?}"), keys.recipients()),
        ("<1 keys>".into(), vec![recipient.clone()])
    );
    let cut = &key.expose_secret()[..key.expose_secret().len() - 5];
    assert_eq!(
        Keys::parse(cut).unwrap_err().headline(),
        "line 2: is not an age key"
    );
    assert!(
        Keys::parse(&recipient)
            .unwrap_err()
            .message
            .contains("public key")
    );
    let problem = kedge_sops::encrypt_stream(&[cut.into()], &b""[..], Vec::new()).unwrap_err();
    assert_eq!(
        problem.message,
        "a recipient is not an age or SSH public key"
    );
}

#[test]
fn streams_round_trip_and_truncation_shows() {
    let plain = vec![7; 100_000];
    let mut sealed = Vec::new();
    let mut opened = Vec::new();
    kedge_sops::encrypt_stream(&keys().recipients(), &plain[..], &mut sealed).unwrap();
    keys()
        .decrypt_stream(&sealed[..])
        .unwrap()
        .read_to_end(&mut opened)
        .unwrap();
    assert_eq!(opened, plain);
    assert!(
        keys()
            .decrypt_stream(&sealed[..70_000])
            .unwrap()
            .read_to_end(&mut opened)
            .is_err()
    );
    assert!(Keys::default().decrypt_stream(&sealed[..]).is_err());
}

const SPLICES: [&str; 16] = [
    "", "\n", "#", " #c\n", "- ", ": ", "\"", "{", "]", "\r", "é", "\n---\n", "&a ", "*a",
    "__list_9", "    ",
];

proptest! {
    #![proptest_config(Config { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_damage_panics_or_opens_to_other_values(
        (folder, file) in prop::sample::select(cases()),
        edits in prop::collection::vec((any::<prop::sample::Index>(), 0..40usize, prop::sample::select(&SPLICES[..])), 1..3),
    ) {
        let clean = text(&format!("{folder}/{file}")).into_bytes();
        let mut bytes = clean.clone();
        for (place, length, splice) in edits {
            let start = place.index(bytes.len());
            bytes.splice(start..bytes.len().min(start + length / 2), splice.bytes());
        }
        kedge_sops::is_encrypted(&file, &bytes);
        let _ = (kedge_sops::shape(&file, &bytes), kedge_sops::edit(&file, &bytes, &keys()).map(|draft| draft.seal(Clock::System.now())));
        match kedge_sops::documents(&file, &bytes, &keys()) {
            Ok(found) if !folder.starts_with("mac-only") => {
                prop_assert_eq!(values(&found), values(&kedge_sops::documents(&file, &clean, &keys()).unwrap()));
            }
            Ok(_) => {}
            Err(problem) => prop_assert_eq!(problem.file, Some(file)),
        }
    }

    #[test]
    fn any_text_survives_as_a_key_and_as_a_clear_value(text in "[-ab0.:#'\" \n\t\r\\\\?|>é\u{85}\u{2028}\u{1f600}\0~]{0,8}") {
        let document = yaml::Node::from(json!({ "a_unencrypted": { "list": [text], &text: text }, "secret": text }));
        let documents = [document];
        let sealed = kedge_sops::encrypt_yaml(&documents, &keys().recipients(), Clock::System.now()).unwrap();
        prop_assert_eq!(kedge_sops::documents(FILE, sealed.as_bytes(), &keys()).unwrap(), documents);
    }
}

/// What the MAC covers: the values run together, without their keys.
fn values(nodes: &[yaml::Node]) -> String {
    let text = |node: &yaml::Node| match &node.value {
        yaml::Value::Scalar(_) => node.as_text().unwrap_or_default().to_owned(),
        yaml::Value::List(items) => values(items),
        yaml::Value::Map(map) => values(&map.values().cloned().collect::<Vec<_>>()),
    };
    nodes.iter().map(text).collect()
}
