//! What a node's finished config holds.

use std::collections::BTreeMap;

use kedge::machineconfig::{self, Bundle, Config, Inputs, KubeComponent, Patch, compatibility};
use kedge::model::{Minor, Role, Version};
use serde_json::json;

use crate::support::configs::{CONTRACTS, ROLES, config, document, inputs, parsed, render, text};

/// A change to one of these snapshots changes every user's nodes. Add snapshots; do not update them.
#[test]
fn r25_each_contract_renders_the_same_in_every_release() {
    let patch = "machine: {certSANs: ['${kedge:node.name}.example']}";
    for (contract, role) in CONTRACTS.flat_map(|contract| ROLES.map(|role| (contract, role))) {
        insta::assert_snapshot!(format!("1.{contract}-{role}"), text(&config(contract, role, &[patch])));
    }
}

#[test]
fn r13_a_talos_upgrade_changes_nothing_in_the_config() {
    let patches = ["machine: {kubelet: {extraArgs: {v: '2'}}}", "machine: {kubelet: {extraArgs: {v: ''}}}"];
    for contract in 9..=13 {
        let before = config(contract, Role::ControlPlane, &patches);
        for talos in contract..=15 {
            let upgraded = Inputs { talos: Version::new(1, talos, 0), ..inputs(contract, Role::ControlPlane) };
            assert_eq!(text(&render(&upgraded, &patches).unwrap().config), text(&before), "{contract} on {talos}");
        }
    }
}

#[test]
fn identity_is_the_same_in_every_contract_and_follows_what_must_not_change() {
    for role in ROLES {
        let identity = config(9, role, &[]).identity().clone();
        CONTRACTS.for_each(|contract| assert_eq!(config(contract, role, &[]).identity(), &identity));
    }
    let identity = config(14, Role::ControlPlane, &[]).identity().clone();
    assert!(identity.values().all(|value| !value.is_empty()), "{identity:?}");
    let moved = config(12, Role::ControlPlane, &["cluster: {network: {podSubnets: [10.5.0.0/16]}}"]).identity().clone();
    assert_eq!(Vec::from_iter(moved.keys().filter(|key| moved[*key] != identity[*key])), [&"pod subnets"]);
}

#[test]
fn the_vip_is_added_once_and_only_to_control_planes() {
    let vips = |config: &Config| {
        text(config).lines().filter(|line| line.contains("ip: ") || line.contains("VIPConfig")).count()
    };
    let legacy = "machine: {network: {interfaces: [{interface: eth1, vlans: [{vlanId: 5, vip: {ip: '${kedge:cluster.vip}'}}]}]}}";
    let modern = "{apiVersion: v1alpha1, kind: Layer2VIPConfig, name: 198.51.100.10, link: bond0}";
    for contract in CONTRACTS {
        assert_eq!(vips(&config(contract, Role::Worker, &[])), 0);
        assert_eq!(vips(&config(contract, Role::ControlPlane, &[])), 1);
        assert_eq!(vips(&config(contract, Role::ControlPlane, &[legacy])), 1);
    }
    assert_eq!(document(&config(12, Role::ControlPlane, &[modern]), "Layer2VIPConfig")["link"], "bond0");
    let tuned = config(11, Role::ControlPlane, &["machine: {network: {interfaces: [{interface: eth0, mtu: 9000}]}}"]);
    let expected = json!([{"interface": "eth0", "mtu": 9000, "vip": {"ip": "198.51.100.10"}}]);
    assert_eq!(document(&tuned, "")["machine"]["network"]["interfaces"], expected);
}

#[test]
fn the_installer_is_set_last_and_the_disk_selector_survives() {
    let patch = |body| format!("apiVersion: v1alpha1\nkind: UnattendedInstallConfig\n{body}");
    let (image, disk) =
        (patch("installer: {image: other}"), patch("provisioning: {diskSelector: {match: system_disk}}"));
    let default = r#"disk.dev_path == "/dev/sda""#;
    for (patches, selector) in
        [(vec![&image], default), (vec![&disk, &image], "system_disk"), (vec![&patch("$patch: delete")], default)]
    {
        let config = config(14, Role::Worker, &patches.iter().map(|patch| patch.as_str()).collect::<Vec<_>>());
        let provisioning = json!({"diskSelector": {"match": selector}, "wipe": false});
        assert_eq!(document(&config, "UnattendedInstallConfig")["provisioning"], provisioning);
        assert_eq!(config.installer_image(), Some(inputs(14, Role::Worker).installer_image));
    }
    for contract in CONTRACTS {
        let before = config(contract, Role::Worker, &[]);
        let after = before.with_installer_image("other");
        assert_eq!(after.installer_image().as_deref(), Some("other"));
        assert_eq!(after.diff(&before, Minor::v1(contract)).len(), 1);
    }
}

#[test]
fn variables_are_filled_in_as_text_and_other_dollars_are_left() {
    let content = "${kedge:node.name} ${kedge:node.address} ${kedge:node.role} ${kedge:cluster.name} ${HOME} $$ ${kedge:secret:a.b}";
    let patch = format!("machine:\n  env:\n    ${{kedge:node.role}}: '{content}'\n    B: ${{kedge:secret:a.b}}");
    let patch = Patch::new("env.yaml", parsed(&patch)).unwrap();
    assert_eq!(patch.secret_references(), ["a.b"]);
    let secret = "x\nkind: ${kedge:node.name}";
    let secrets = BTreeMap::from([("a.b".to_owned(), secret.into())]);
    let rendered = machineconfig::render(&inputs(12, Role::Worker), &Bundle::placeholder(), None, &[&patch], &secrets);
    let expected = json!({"worker": format!("demo-1 198.51.100.11 worker demo ${{HOME}} $$ {secret}"), "B": secret});
    assert_eq!(document(&rendered.unwrap().config, "")["machine"]["env"], expected);
}

#[test]
fn a_ready_made_config_takes_the_place_of_the_generated_one() {
    let named = "{apiVersion: v1alpha1, kind: HostnameConfig, hostname: mine, auto: 'off'}";
    let base = Config::parse(text(&config(12, Role::ControlPlane, &[named])).as_bytes()).unwrap();
    let again =
        |role| machineconfig::render(&inputs(14, role), &Bundle::placeholder(), Some(&base), &[], &BTreeMap::new());
    assert_eq!(again(Role::ControlPlane).unwrap().config, base);
    assert_eq!(base.static_hostname().as_deref(), Some("mine"));
    assert_eq!(config(12, Role::Worker, &[]).static_hostname(), None);
    assert!(again(Role::Worker).unwrap_err().to_string().contains("`machine.type` must be worker"));
}

#[test]
fn components_move_one_at_a_time_and_keep_their_registry() {
    let (old, new) = (Version::new(1, 32, 5), Version::new(1, 33, 1));
    for (contract, component) in [12, 14].into_iter().flat_map(|contract| KubeComponent::ALL.map(|one| (contract, one)))
    {
        let moved = config(contract, Role::ControlPlane, &[]).with_component_version(component, &new);
        for other in KubeComponent::ALL {
            assert_eq!(moved.component_version(other).as_ref(), Some(if other == component { &new } else { &old }));
        }
    }
    let worker = config(
        12,
        Role::Worker,
        &["machine: {kubelet: {image: 'mirror.example:5000/kubelet:v1.32.5-slim@sha256:00'}}"],
    );
    assert_eq!(worker.component_version(KubeComponent::ApiServer), None);
    assert_eq!(worker.with_component_version(KubeComponent::ApiServer, &new), worker);
    assert_eq!(worker.with_component_version(KubeComponent::Kubelet, &old), worker);
    let moved = worker.with_component_version(KubeComponent::Kubelet, &new);
    assert_eq!(document(&moved, "")["machine"]["kubelet"]["image"], "mirror.example:5000/kubelet:v1.33.1-slim");
}

#[test]
fn what_a_kubernetes_release_removed_is_found_in_either_shape() {
    let legacy = "
        machine: {kubelet: {extraConfig: {featureGates: {CPUManager: true}}}}
        cluster: {apiServer: {extraArgs: {cloud-config: x, feature-gates: 'A=true, AppArmor=true'}}}";
    let modern = [
        "{apiVersion: v1alpha1, kind: KubeletConfig, config: {featureGates: {CPUManager: true}}}",
        "{apiVersion: v1alpha1, kind: KubeAPIServerConfig, extraArgs: {cloud-config: x, feature-gates: [AppArmor=true]}}",
    ];
    for config in [config(12, Role::ControlPlane, &[legacy]), config(14, Role::ControlPlane, &modern)] {
        let expected = [
            "kube-apiserver uses the flag `cloud-config`, which Kubernetes v1.33 removed",
            "kube-apiserver uses the feature gate `AppArmor`, which Kubernetes v1.33 removed",
            "kubelet uses the feature gate `CPUManager`, which Kubernetes v1.33 removed",
        ];
        assert_eq!(compatibility::kubernetes_objections(&config, Minor::v1(33)), expected);
        assert_eq!(compatibility::kubernetes_objections(&config, Minor::v1(34)), [""; 0]);
    }
    let plugin =
        config(9, Role::ControlPlane, &["cluster: {apiServer: {admissionControl: [{name: SecurityContextDeny}]}}"]);
    assert_eq!(compatibility::kubernetes_objections(&plugin, Minor::v1(30)).len(), 1);
    assert_eq!(compatibility::removed_apis(Minor::v1(29)), ["clustercidrs.v1alpha1.networking.k8s.io"]);
    assert_eq!(
        [31, 32].map(|minor| compatibility::supports(Minor::v1(14), Minor::v1(minor))),
        [Some(false), Some(true)]
    );
    assert_eq!(compatibility::supports(Minor::v1(15), Minor::v1(37)), None);
}
