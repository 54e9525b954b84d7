use kedge_machineconfig::Schematic;
use kedge_model::{Build, Factory, Version};

use crate::support::configs::parsed;

#[test]
fn the_empty_schematic_has_the_factorys_default_id() {
    let id = Schematic::default().id();
    assert_eq!(
        id,
        "376567988ad370138ad8b2698212367b8edcb69b5fd68c80be1f2ec7d603b4ba"
    );
    assert_eq!(
        Factory("https://f.example".parse().unwrap()).installer(
            Build::default(),
            &id,
            &Version::new(1, 14, 4)
        ),
        format!("f.example/nocloud-installer/{id}:v1.14.4")
    );
}

#[test]
fn layout_and_empty_fields_do_not_change_the_text() {
    let written = "customization: {systemExtensions: {}, bootloader: none, meta: [{value: '1', key: 0x0a}], extraKernelArgs: [b, a]}";
    let expected = "customization:\n    extraKernelArgs:\n        - b\n        - a\n    meta:\n        - key: 10\n          value: \"1\"\n";
    assert_eq!(
        Schematic::parse(&parsed(written)[0]).unwrap().canonical(),
        expected
    );
}

#[test]
fn a_misspelt_key_is_refused() {
    let problem =
        Schematic::parse(&parsed("customization:\n  systemExtension: {}")[0]).unwrap_err();
    assert_eq!(
        problem.to_string(),
        "line 2: unknown key `customization.systemExtension` (hint: did you mean `systemExtensions`?)"
    );
}
