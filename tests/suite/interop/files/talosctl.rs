//! Patches, as text.

use kedge_base::yaml::{self, Flavor, Node};
use kedge_machineconfig::{Patch, merge_like_talosctl};
use kedge_model::{Minor, Role};
use serde_json::Value;

use super::yaml_maker::{SCALARS, YamlMaker};
use super::{assert_agreement, seeded};
use crate::interop::machineconfig::{Talosctl, differential};
use crate::support::configs::{config, parsed, text};
use crate::support::programs::Run;

const CASES: usize = 60;

fn patch(maker: &mut YamlMaker, case: usize) -> String {
    // Talos takes these for text, so only a scalar fits.
    let mut entry = |key: usize, indent: usize| match maker.pick(&SCALARS) {
        value if value.starts_with(['[', '{', '*']) => maker.block(indent),
        value if key < 3 => format!(" {value}\n"),
        _ => maker.block(indent),
    };
    let text = match case % 3 {
        0 => {
            let keys = ["a", "0644", "1.10", "on"].into_iter().enumerate();
            let entries = keys.map(|(at, key)| format!("    {key}:{}", entry(at, 4)));
            format!("machine:\n  env:\n{}", entries.collect::<String>())
        }
        1 => {
            let values = (0..4).map(|key| format!("    k{key}:{}", entry(key, 4)));
            let values: String = values.collect();
            format!("- op: add\n  path: /machine/env\n  value:\n{values}")
        }
        _ => {
            // In a free-form map, talosctl spells these anew, and kedge keeps them as written.
            let mut map = maker.document(6).replace("2024-01-02", "'2024-01-02'");
            for key in ["0644", "0x10", "1.10", "1e6"] {
                map = map.replace(&format!("{key}:"), &format!("'{key}':"));
            }
            format!("machine:\n  kubelet:\n    extraConfig:\n{map}")
        }
    };
    maker.saved(text)
}

/// The parts that the patches touch, once a node has read the config.
fn meaning(config: &str) -> Value {
    let mut documents = yaml::documents_with(config, Flavor::Talos).unwrap();
    documents[0].each_scalar(&mut yaml::respell);
    let machine = documents[0].get("machine").unwrap();
    let environment = machine
        .get("env")
        .and_then(Node::as_map)
        .into_iter()
        .flatten();
    let environment = environment.map(|(key, value)| (key, value.as_text().unwrap_or_default()));
    let extra = machine
        .at(&["kubelet", "extraConfig"])
        .map(Node::expose_json);
    serde_json::json!([Value::from_iter(environment), extra])
}

#[test]
#[ignore = "interop"]
fn a_patch_means_what_it_means_to_talosctl() {
    let talosctl = Talosctl::with_secrets("");
    let base = text(&config(11, Role::Worker, &[]));
    talosctl.write("base.yaml", &base);
    let mut maker = YamlMaker(seeded());
    let (mut compared, mut disagreements) = (0, Vec::new());
    for case in 0..CASES {
        let text = patch(&mut maker, case);
        talosctl.write("patch.yaml", &text);
        let theirs = talosctl
            .command("machineconfig patch base.yaml --patch=@patch.yaml")
            .run();
        if theirs.code != Some(0) {
            continue;
        }
        compared += 1;
        let ours = yaml::documents_with(&text, Flavor::Talos)
            .map_err(Into::into)
            .and_then(|documents| Patch::verbatim("patch", documents))
            .and_then(|patch| {
                merge_like_talosctl("base", parsed(&base), &[patch], Some(Minor::v1(12)))
            });
        let found = match ours {
            Ok((ours, _)) => {
                let ours = meaning(&yaml::to_text(&ours));
                differential::disagreements("", &ours, &meaning(&theirs.stdout))
            }
            Err(problems) => vec![format!("only kedge refuses: {problems}")],
        };
        disagreements.extend(found.iter().map(|found| format!("{found}\n{text}")));
    }
    assert_agreement(&disagreements, compared, CASES);
}
