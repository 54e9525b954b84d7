//! The manual's first page, word for word; and the schemas, as a real validator reads them.

use std::path::Path;

use serde_json::Value;

use crate::support::programs::{Run, kedge, program};
use crate::support::secrets::input;

#[test]
#[ignore = "interop"]
fn getting_started_gives_a_running_cluster() {
    let page = include_str!("../../../docs/getting-started.md");
    let mut blocks: Vec<_> = page
        .split("```sh\n")
        .skip(1)
        .map(|rest| rest.split_once("```").unwrap().0)
        .collect();
    blocks.insert(blocks.len() - 1, "kedge sim stats lab > stats.json\n");
    let (home, bin) = (
        tempfile::tempdir().unwrap(),
        Path::new(env!("CARGO_BIN_EXE_kedge")).parent().unwrap(),
    );
    let script = format!(
        "trap 'kill $(jobs -p) 2> /dev/null || true' EXIT\nPATH={}:$PATH\n{}",
        bin.display(),
        blocks.concat()
    );
    let printed = program("bash", home.path())
        .args(["-eu", "-c", &script])
        .succeed();
    assert_eq!(
        printed
            .lines()
            .filter(|line| line.starts_with("main-") && line.contains(" Ready "))
            .count(),
        5,
        "{printed}"
    );
    assert!(
        !printed.contains("warning ") && printed.contains("cilium"),
        "{printed}"
    );
    let stats: Value =
        serde_json::from_slice(&std::fs::read(home.path().join("stats.json")).unwrap()).unwrap();
    assert_eq!(stats["violations"], Value::Array(Vec::new()));
}

#[test]
#[ignore = "interop"]
fn in_a_terminal_init_asks_again_after_a_typo() {
    let home = tempfile::tempdir().unwrap();
    let authority = rcgen::generate_simple_self_signed([]).unwrap().cert.pem();
    std::fs::write(home.path().join("my ca.pem"), &authority).unwrap();
    std::fs::write(home.path().join("token"), "kedge@pve!gitops=secret").unwrap();
    let answers = "My_Lab|lab||pve1, pve2|~/gone.pem|'~/my ca.pem'||192.0.2.0|192.0.2.0/29|192.0.3.1|||||one|1|0|";
    let init = format!(
        "'{}' -C site init --token-file token",
        env!("CARGO_BIN_EXE_kedge")
    );
    let mut terminal = program("script", home.path());
    terminal
        .args(["--quiet", "--return", "--command", &init, "/dev/null"])
        .stdin(input(answers.replace('|', "\n")));
    assert!(
        terminal
            .succeed()
            .contains("expected a host address of 192.0.2.0/29")
    );
    let read = |path: &str| std::fs::read_to_string(home.path().join("site").join(path)).unwrap();
    assert!(
        read("kedge.yaml").contains("site: lab") && read("kedge.yaml").contains("[pve1, pve2]")
    );
    assert!(
        read("proxmox-ca.pem") == authority && read("clusters/main.yaml").contains("ip: 192.0.2.3")
    );
    assert_eq!(
        kedge(home.path())
            .args(["-C", "site", "validate"])
            .succeed(),
        "Valid: 1 cluster, 1 node.\n"
    );
}

#[test]
#[ignore = "interop"]
fn the_schemas_take_the_examples_and_refuse_mistakes() {
    let (home, root) = (
        tempfile::tempdir().unwrap(),
        Path::new(env!("CARGO_MANIFEST_DIR")),
    );
    let mut cases = vec![(
        "config",
        std::fs::read_to_string(root.join("deploy/etc/config.yaml")).unwrap(),
        true,
    )];
    for (path, text) in crate::process::files_under(&root.join("examples")) {
        let kind = match () {
            _ if path.ends_with("kedge.yaml") => "site",
            _ if path.ends_with("component.yaml") => "component",
            _ if path.contains("/clusters/") => "cluster",
            _ => continue,
        };
        cases.push((kind, text, true));
    }
    let cluster = include_str!("../../../examples/site/clusters/staging.yaml");
    let mistakes = [
        ("cores:", "croes:"),
        ("role: worker", "role: minion"),
        ("4GiB", "lots"),
        ("  contract: v1.14\n", ""),
    ];
    cases.extend(mistakes.map(|(old, new)| ("cluster", cluster.replace(old, new), false)));
    let as_json = |(kind, text, is_valid): &(&str, String, bool)| {
        serde_json::json!([
            kind,
            kedge_base::yaml::documents(text).unwrap()[0].expose_json(),
            is_valid
        ])
    };
    std::fs::write(
        home.path().join("cases.json"),
        Value::from_iter(cases.iter().map(as_json)).to_string(),
    )
    .unwrap();
    std::fs::write(
        home.path().join("schemas.json"),
        kedge(home.path()).arg("schema").succeed(),
    )
    .unwrap();
    let script = "
import json, jsonschema
schemas, cases = json.load(open('schemas.json')), json.load(open('cases.json'))
for kind, file, is_valid in cases:
    jsonschema.Draft7Validator.check_schema(schemas[kind])
    errors = [error.message for error in jsonschema.Draft7Validator(schemas[kind]).iter_errors(file)]
    assert (not errors) == is_valid, (file, errors)
print(len(cases))";
    assert!(
        program("python3", home.path())
            .args(["-c", script])
            .succeed()
            .trim()
            .parse::<usize>()
            .unwrap()
            > 20
    );
}
