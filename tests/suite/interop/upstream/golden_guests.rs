//! The simulated guests, given the configs that upstream keeps as its own generator's expected
//! output.

use kedge_sys::wire::machine::apply_configuration_request::Mode;

use super::talos_data;
use crate::guests::pki::Authority;
use crate::guests::rig::Rig;

#[test]
#[ignore = "interop"]
fn upstreams_own_configs_of_every_contract_make_a_ready_cluster() {
    for (contract, version) in [
        ("1.9", "1.9.5"),
        ("1.10", "1.10.0"),
        ("1.11", "1.11.0"),
        ("1.12", "1.12.6"),
        ("1.13", "1.13.0"),
        ("1.14", "1.14.0"),
    ] {
        for (flavour, version) in [
            ("base", version),
            ("base", "1.14.0"),
            ("overrides", version),
        ] {
            let mut rig = Rig::booted(version, &["cp1", "w1"]);
            for (node, role) in [("cp1", "controlplane"), ("w1", "worker")] {
                let golden = talos_data(&format!(
                    "golden/stability/v{contract}/{flavour}-{role}.yaml"
                ));
                let config = golden.replace(":v1.28.0", ":v1.32.0");
                let applied =
                    rig.guests
                        .person_applies(node, config.as_bytes(), Mode::Auto, rig.now);
                assert_eq!(
                    applied,
                    Ok(()),
                    "{flavour} {role} of {contract} on {version}"
                );
                if role == "controlplane" {
                    rig.talos_client = Authority::of_talos_config(&config).client("os:admin");
                }
            }
            rig.rest();
            rig.bootstrap("cp1").unwrap();
            rig.rest();
            // The overrides choose a CNI that would have to be downloaded.
            let states = ["cp1", "w1"].map(|node| (rig.node(node).healthy, rig.node(node).ready));
            assert_eq!(
                states,
                [(true, flavour == "base"); 2],
                "{flavour} of {contract} on {version}"
            );
        }
    }
}
