//! `proto/` and the methods that kedge calls, against Talos's descriptors.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use regex::Regex;
use serde::Deserialize;
use serde_json::json;

use super::{Judge, MINORS, NEWEST};

const PROTO: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/proto");

#[derive(Debug, Deserialize)]
struct Comparison {
    equal: usize,
    missing: Vec<String>,
    different: Vec<String>,
}

/// kedge uses these only on a release that has them, or not at all.
fn is_new_since(name: &str, talos: u64) -> bool {
    let of_1_13 = [
        "ImageService",
        "LifecycleService",
        "InstallArtifactsSource",
        "ContainerdInstance",
    ];
    (talos < 13 && of_1_13.iter().any(|part| name.contains(part)))
        || (talos < 12 && name == "machine.RebootRequest.FORCE")
}

#[test]
#[ignore = "interop"]
fn every_message_is_as_in_talos() {
    for talos in MINORS {
        let mut found: Comparison = Judge::of(talos).ask("messages", json!(PROTO)).unwrap();
        found.missing.retain(|name| !is_new_since(name, talos));
        assert!(
            found.equal > 150 && found.missing.is_empty() && found.different.is_empty(),
            "1.{talos}: {found:#?}"
        );
    }
}

#[test]
#[ignore = "interop"]
fn a_wrong_number_or_type_is_caught() {
    let folder = tempfile::tempdir().unwrap();
    let wrong = "syntax = \"proto3\"; package machine;
        message BootstrapRequest { bool recover_etcd = 2; }
        message ReadRequest { bytes path = 1; string invented = 9; }";
    fs::write(folder.path().join("wrong.proto"), wrong).unwrap();
    let found: Comparison = Judge::of(NEWEST)
        .ask("messages", json!(folder.path()))
        .unwrap();
    assert_eq!(found.missing, ["machine.ReadRequest.invented"]);
    assert_eq!(found.different.len(), 2, "{found:?}");
}

#[test]
#[ignore = "interop"]
fn every_method_that_kedge_calls_exists() {
    let client = Path::new(env!("CARGO_MANIFEST_DIR")).join("crates/io/src/clients/talos");
    let pattern = Regex::new(r#""(/[a-z.]+\.[A-Z]\w*/\w+)""#).unwrap();
    let mut methods = BTreeSet::new();
    for file in fs::read_dir(client).unwrap() {
        let source = fs::read_to_string(file.unwrap().path()).unwrap();
        methods.extend(pattern.captures_iter(&source).map(|it| it[1].to_owned()));
    }
    assert!(methods.len() > 20, "{methods:?}");
    for talos in MINORS {
        let mut judge = Judge::of(talos);
        for method in &methods {
            let found = judge.ask::<[String; 2]>("method", json!(method));
            assert_eq!(
                found.is_ok(),
                !is_new_since(method, talos),
                "{method} on 1.{talos}"
            );
        }
    }
}
