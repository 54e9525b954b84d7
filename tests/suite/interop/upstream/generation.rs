//! Generated configs and schematics against upstream's recorded output.

use kedge_base::yaml;
use kedge_machineconfig::{Inputs, Schematic, generate};
use kedge_model::Version;
use serde_json::{Value, json};

use super::{talos_data, talosctl_with_golden_secrets};
use crate::support::configs::{CONTRACTS, ROLES, inputs, parsed, shown, text};

#[test]
#[ignore = "interop"]
fn every_contract_equals_upstreams_golden_files() {
    let bundle = talosctl_with_golden_secrets().bundle();
    for (contract, role) in CONTRACTS.flat_map(|contract| ROLES.map(|role| (contract, role))) {
        let inputs = Inputs {
            cluster_name: "base".into(),
            endpoint: "https://base:6443".into(),
            kubernetes: Version::new(1, 28, 0),
            installer_image: String::new(),
            install_disk: String::new(),
            ..inputs(contract, role)
        };
        let golden = |name| {
            talos_data(&format!(
                "golden/stability/v1.{contract}/{name}-{role}.yaml"
            ))
        };
        assert_eq!(
            shown(&text(&generate(&inputs, &bundle).unwrap())),
            shown(&golden("base")),
            "1.{contract} {role}"
        );

        // The other file has inputs that kedge leaves to patches. It must come through a merge
        // unchanged.
        let patch =
            kedge_machineconfig::Patch::verbatim("patch.yaml", parsed("machine: {}")).unwrap();
        let merged = kedge_machineconfig::merge_like_talosctl(
            "base.yaml",
            parsed(&golden("overrides")),
            &[patch],
            None,
        );
        assert_eq!(
            shown(&yaml::to_text(&merged.unwrap().0)),
            shown(&golden("overrides")),
            "1.{contract} {role}"
        );
    }
}

#[test]
#[ignore = "interop"]
fn schematics_have_their_published_ids() {
    let vectors: Vec<Value> = serde_json::from_str(&talos_data("schematics.json")).unwrap();
    assert!(vectors.len() > 10);
    for vector in vectors {
        let schematic = Schematic::parse(&parsed(vector["yaml"].as_str().unwrap())[0]).unwrap();
        assert_eq!(
            (json!(schematic.canonical()), json!(schematic.id())),
            (vector["canonical"].clone(), vector["id"].clone())
        );
    }
}
