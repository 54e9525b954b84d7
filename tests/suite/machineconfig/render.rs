//! What a node's finished config holds.

use std::collections::BTreeMap;

use kedge_machineconfig::{Bundle, Config, Inputs, KubeComponent, Patch, compatibility};
use kedge_model::{Minor, Role, Version};
use serde_json::json;

use crate::support::configs::{CONTRACTS, ROLES, config, document, inputs, parsed, render, text};

/// A change to one of these snapshots changes every user's nodes. Add snapshots; do not update them.
#[test]
fn r25_each_contract_renders_the_same_in_every_release() {
    let patch = "machine: {certSANs: ['${kedge:node.name}.example']}";
    for (contract, role) in CONTRACTS.flat_map(|contract| ROLES.map(|role| (contract, role))) {
        insta::assert_snapshot!(
            format!("1.{contract}-{role}"),
            text(&config(contract, role, &[patch]))
        );
    }
}

#[test]
fn r13_a_talos_upgrade_changes_nothing_in_the_config() {
    let patches = [
        "machine: {kubelet: {extraArgs: {v: '2'}}}",
        "machine: {kubelet: {extraArgs: {v: ''}}}",
    ];
    for contract in 9..=13 {
        let before = config(contract, Role::ControlPlane, &patches);
        // 1.15 no longer runs this Kubernetes, and nothing is known of 1.16.
        for talos in (contract..=14).chain([16]) {
            let upgraded = Inputs {
                talos: Version::new(1, talos, 0),
                ..inputs(contract, Role::ControlPlane)
            };
            assert_eq!(
                text(&render(&upgraded, &patches).unwrap().config),
                text(&before),
                "{contract} on {talos}"
            );
        }
    }
}

#[test]
fn identity_is_the_same_in_every_contract_and_follows_what_must_not_change() {
    for role in ROLES {
        let identity = config(9, role, &[]).identity().clone();
        for contract in CONTRACTS {
            assert_eq!(config(contract, role, &[]).identity(), &identity);
        }
    }
    let identity = config(14, Role::ControlPlane, &[]).identity().clone();
    assert!(
        identity.values().all(|value| !value.is_empty()),
        "{identity:?}"
    );
    let moved = config(
        12,
        Role::ControlPlane,
        &["cluster: {network: {podSubnets: [10.5.0.0/16]}}"],
    )
    .identity()
    .clone();
    assert_eq!(
        Vec::from_iter(moved.keys().filter(|key| moved[*key] != identity[*key])),
        [&"pod subnets"]
    );
}

#[test]
fn the_vip_is_added_once_and_only_to_control_planes() {
    let vips = |config: &Config| {
        text(config)
            .lines()
            .filter(|line| line.contains("ip: ") || line.contains("VIPConfig"))
            .count()
    };
    let legacy = "machine: {network: {interfaces: [{interface: eth1, vlans: [{vlanId: 5, vip: {ip: '${kedge:cluster.vip}'}}]}]}}";
    let modern = "{apiVersion: v1alpha1, kind: Layer2VIPConfig, name: 198.51.100.10, link: bond0}";
    for contract in CONTRACTS {
        assert_eq!(vips(&config(contract, Role::Worker, &[])), 0);
        assert_eq!(vips(&config(contract, Role::ControlPlane, &[])), 1);
        assert_eq!(vips(&config(contract, Role::ControlPlane, &[legacy])), 1);
    }
    assert_eq!(
        document(
            &config(12, Role::ControlPlane, &[modern]),
            "Layer2VIPConfig"
        )["link"],
        "bond0"
    );
    let tuned = config(
        11,
        Role::ControlPlane,
        &["machine: {network: {interfaces: [{interface: eth0, mtu: 9000}]}}"],
    );
    let expected = json!([{"interface": "eth0", "mtu": 9000, "vip": {"ip": "198.51.100.10"}}]);
    assert_eq!(
        document(&tuned, "")["machine"]["network"]["interfaces"],
        expected
    );
}

#[test]
fn the_vip_keeps_dhcp_on_where_nothing_else_gives_the_address() {
    let link = |contract, has_boot_address, patches: &[&str]| {
        let inputs = Inputs {
            has_boot_address,
            talos: Version::new(1, 12, 0),
            ..inputs(contract, Role::ControlPlane)
        };
        let legacy = document(&render(&inputs, patches).unwrap().config, "");
        let links = legacy["machine"]["network"]["interfaces"].as_array();
        links?
            .iter()
            .find(|link| link["interface"] == "eth0")
            .cloned()
    };
    let dhcp = |has_boot_address, links: &str| {
        let patch = format!("machine: {{network: {{interfaces: [{links}]}}}}");
        link(11, has_boot_address, &[&patch]).unwrap()["dhcp"].as_bool()
    };
    assert_eq!(dhcp(true, ""), None);
    for (links, expected) in [
        ("", Some(true)),
        ("{interface: eth1, dhcp: true}", Some(true)),
        ("{interface: eth1, addresses: [10.0.0.11/24]}", Some(true)),
        ("{interface: eth0, addresses: [198.51.100.11/24]}", None),
        (
            "{deviceSelector: {physical: true}, addresses: [198.51.100.11/24]}",
            None,
        ),
        ("{deviceSelector: {physical: true}, dhcp: true}", None),
        ("{interface: eth0, dhcp: false}", Some(false)),
    ] {
        assert_eq!(dhcp(false, links), expected, "{links}");
    }
    let own = "{apiVersion: v1alpha1, kind: LinkConfig, name: eth0, addresses: [{address: 198.51.100.11/24}]}";
    assert!(link(11, false, &[own]).unwrap()["dhcp"].is_null());
    assert_eq!(link(12, false, &[]), None);
}

#[test]
fn from_contract_1_14_a_patch_replaces_or_clears_the_search_domains() {
    let domains = |contract, last: &str| {
        let patch = |list| {
            format!(
                "{{apiVersion: v1alpha1, kind: ResolverConfig, searchDomains: {{domains: {list}}}}}"
            )
        };
        let inputs = Inputs {
            talos: Version::new(1, 14, 3),
            ..inputs(contract, Role::Worker)
        };
        let config = render(&inputs, &[&patch("[a]"), &patch(last)])
            .unwrap()
            .config;
        document(&config, "ResolverConfig")["searchDomains"]["domains"].take()
    };
    assert_eq!(domains(14, "[b]"), json!(["b"]));
    assert_eq!(domains(14, "[]"), json!([]));
    assert_eq!(domains(13, "[b]"), json!(["a", "b"]));
}

#[test]
fn talos_1_15_takes_contract_1_14_and_judges_for_itself_what_kedge_does_not_know() {
    let on = |talos, kubernetes| Inputs {
        talos: Version::new(1, talos, 0),
        kubernetes: Version::new(1, kubernetes, 0),
        ..inputs(14, Role::ControlPlane)
    };
    let plain = |inputs| text(&render(&inputs, &[]).unwrap().config);
    assert_eq!(plain(on(15, 37)), plain(on(14, 37)));
    assert!(render(&on(15, 38), &[]).is_ok());
    assert!(render(&on(14, 38), &[]).is_err() && render(&on(15, 32), &[]).is_err());

    let bond =
        "{apiVersion: v1alpha1, kind: BondConfig, name: bond0, links: [eth1], primary: eth1}";
    assert_eq!(render(&on(15, 37), &[bond]).unwrap().warnings, []);
    assert!(render(&on(14, 37), &[bond]).is_err());
    let unknown = "{apiVersion: v1alpha1, kind: DiskSMARTConfig, interval: 30m0s}";
    let rendered = render(&on(15, 37), &[unknown]).unwrap();
    assert_eq!(rendered.warnings.len(), 1);
    assert_eq!(
        document(&rendered.config, "DiskSMARTConfig")["interval"],
        "30m0s"
    );
}

#[test]
fn the_disk_selector_survives_a_patch_that_omits_it() {
    let patch = |body| format!("apiVersion: v1alpha1\nkind: UnattendedInstallConfig\n{body}");
    let other = patch("reboot: true");
    let disk = patch("provisioning: {diskSelector: {match: system_disk}}");
    for (patches, selector) in [
        (vec![&other], r#"disk.dev_path == "/dev/sda""#),
        (vec![&disk, &other], "system_disk"),
    ] {
        let config = config(
            14,
            Role::Worker,
            &patches
                .iter()
                .map(|patch| patch.as_str())
                .collect::<Vec<_>>(),
        );
        let provisioning = json!({"diskSelector": {"match": selector}, "wipe": false});
        assert_eq!(
            document(&config, "UnattendedInstallConfig")["provisioning"],
            provisioning
        );
        assert_eq!(
            config.installer_image(),
            Some(inputs(14, Role::Worker).installer_image)
        );
    }
    for contract in CONTRACTS {
        let before = config(contract, Role::Worker, &[]);
        let after = before.with_installer_image("other");
        assert_eq!(after.installer_image().as_deref(), Some("other"));
        assert_eq!(after.diff(&before, Minor::v1(contract)).len(), 1);
    }
}

#[test]
fn a_setting_that_kedge_would_override_is_refused() {
    let of_kind =
        |kind: &str, body: &str| format!("{{apiVersion: v1alpha1, kind: {kind}, {body}}}");
    let install = |body| of_kind("UnattendedInstallConfig", body);
    let taint = of_kind(
        "KubeNodeConfig",
        "taints: {node-role.kubernetes.io/control-plane: NoSchedule}",
    );
    let cases = [
        (
            14,
            install("installer: {image: own}"),
            "UnattendedInstallConfig.installer.image",
        ),
        (
            14,
            install("installer: {image: {$patch: delete}}"),
            "would put it back",
        ),
        (14, install("$patch: delete"), "would put it back"),
        (
            14,
            install("provisioning: {diskSelector: {$patch: delete}}"),
            "needs `provisioning.diskSelector.match`",
        ),
        (
            12,
            "machine: {install: {image: own}}".into(),
            "machine.install.image",
        ),
        (
            12,
            "machine: {install: {$patch: delete}}".into(),
            "would put it back",
        ),
        (
            11,
            "[{op: replace, path: /machine/install/image, value: own}]".into(),
            "machine.install.image",
        ),
        (
            11,
            "machine: {network: {interfaces: [{interface: eth0, vip: {ip: 192.0.2.9}}]}}".into(),
            "vip.ip",
        ),
        (14, taint, "workloadsOnControlPlanes"),
        (
            12,
            of_kind("HostnameConfig", "auto: stable"),
            "HostnameConfig.auto",
        ),
        (
            12,
            "machine: {kubelet: {image: 'mirror.example/kubelet:v1.31.0-fat'}}".into(),
            "kubernetes.version",
        ),
        (
            14,
            of_kind(
                "KubeProxyConfig",
                "image: 'mirror.example/kube-proxy:v1.32.4'",
            ),
            "kubernetes.version",
        ),
    ];
    for (contract, patch, words) in cases {
        let inputs = Inputs {
            is_metal: true,
            workloads_on_control_planes: true,
            ..inputs(contract, Role::ControlPlane)
        };
        let said = render(&inputs, &["machine: {certSANs: [fine]}", &patch])
            .expect_err(&patch)
            .to_string();
        assert!(
            said.starts_with("2.yaml:1: ") && said.contains(words),
            "{patch}: {said}"
        );
    }
}

#[test]
fn a_setting_that_agrees_with_kedges_own_is_taken() {
    let own = format!(
        "machine: {{install: {{image: '{}'}}}}",
        inputs(12, Role::Worker).installer_image
    );
    for patches in [
        &[own.as_str()][..],
        &["machine: {install: {image: other}}", &own],
    ] {
        assert_eq!(
            text(&config(12, Role::Worker, patches)),
            text(&config(12, Role::Worker, &[]))
        );
    }
    let legacy = "{apiVersion: v1alpha1, kind: UnattendedInstallConfig, $patch: delete}\n---\nmachine: {install: {disk: /dev/vda}}";
    assert_eq!(
        config(14, Role::Worker, &[legacy])
            .install_disk()
            .as_deref(),
        Some("/dev/vda")
    );
    let mirrored = config(
        12,
        Role::Worker,
        &["machine: {kubelet: {image: 'm.example/kubelet:${kedge:kubernetes.version}'}}"],
    );
    assert_eq!(
        mirrored.component_image(KubeComponent::Kubelet).as_deref(),
        Some("m.example/kubelet:v1.32.5")
    );
}

#[test]
fn a_setting_that_taloss_merge_loses_is_warned_of() {
    let volume = |body: &str| {
        format!(
            "{{apiVersion: v1alpha1, kind: VolumeConfig, name: EPHEMERAL, provisioning: {body}}}"
        )
    };
    let link =
        |mtu: u32| format!("{{apiVersion: v1alpha1, kind: LinkConfig, name: eth1, mtu: {mtu}}}");
    let kubelet = |pods: u32| format!("machine: {{kubelet: {{extraConfig: {{maxPods: {pods}}}}}}}");
    let cases = [
        (
            link(9000),
            link(0),
            "`LinkConfig.mtu` keeps its earlier value",
        ),
        (kubelet(200), kubelet(0), "maxPods` keeps its earlier value"),
        (
            volume("{maxSize: 10GiB}"),
            volume("{maxSize: 50%}"),
            "a percentage after a size",
        ),
        (
            volume("{minSize: 10GiB}"),
            volume("{grow: true}"),
            "clears `VolumeConfig.provisioning.minSize`",
        ),
    ];
    for (first, second, words) in cases {
        let warnings = render(&inputs(12, Role::Worker), &[&first, &second])
            .unwrap()
            .warnings;
        let said = Vec::from_iter(warnings.iter().map(ToString::to_string));
        assert!(
            said.len() == 1 && said[0].starts_with("2.yaml:1: ") && said[0].contains(words),
            "{second}: {said:?}"
        );
    }
}

#[test]
fn each_encryption_key_of_a_bundle_gets_a_provider_of_its_own() {
    let secretbox = json!({"secretbox": {"keys": [{"name": "key2", "secret": "bmV3"}]}});
    let aescbc = json!({"aescbc": {"keys": [{"name": "key1", "secret": "b2xk"}]}});
    let new = ("secretboxencryptionsecret", "bmV3");
    let old = ("aescbcencryptionsecret", "b2xk");
    let mut bundle = Bundle::generate(
        chrono::Utc::now(),
        kedge_machineconfig::ServiceAccountKey::P256,
    )
    .to_node()
    .expose_json();
    let token = bundle["secrets"]["bootstraptoken"].clone();
    for (keys, providers) in [
        (vec![new, old], json!([secretbox, aescbc])),
        (vec![new], json!([secretbox])),
        (vec![old], json!([aescbc])),
    ] {
        bundle["secrets"] = json!({"bootstraptoken": token});
        for (name, key) in keys {
            bundle["secrets"][name] = key.into();
        }
        let bundle = Bundle::parse(&bundle.clone().into()).unwrap();
        let config =
            kedge_machineconfig::generate(&inputs(14, Role::ControlPlane), &bundle).unwrap();
        let expected = json!([{"resources": ["secrets"], "providers": providers}]);
        assert_eq!(
            document(&config, "KubeEtcdEncryptionConfig")["config"]["resources"],
            expected
        );
    }
}

#[test]
fn adoption_drafts_patches_that_outlast_an_upgrade() {
    let legacy = "{apiVersion: v1alpha1, kind: UnattendedInstallConfig, $patch: delete}\n---\nmachine: {install: {disk: /dev/vda}}";
    let mirror = "{apiVersion: v1alpha1, kind: KubeletConfig, image: 'm.example/kubelet:v1.32.5'}";
    let specimen = kedge_machineconfig::TargetConfig {
        inputs: inputs(14, Role::Worker),
        config: config(14, Role::Worker, &[legacy, mirror]),
    };
    let derived = kedge_machineconfig::derive(&[specimen], &Bundle::placeholder()).unwrap();
    let files = derived
        .patches
        .values()
        .flat_map(|patches| [&patches.removals, &patches.plain, &patches.secret]);
    let files =
        Vec::from_iter(files.map(|documents| kedge_base::yaml::to_text(documents).to_string()));
    let upgraded = Inputs {
        contract: derived.contract,
        kubernetes: Version::new(1, 33, 1),
        installer_image: "factory.example/other:v1.14.5".into(),
        ..inputs(14, Role::Worker)
    };
    let config = render(&upgraded, &Vec::from_iter(files.iter().map(String::as_str)))
        .unwrap()
        .config;
    assert_eq!(
        config.component_image(KubeComponent::Kubelet).as_deref(),
        Some("m.example/kubelet:v1.33.1")
    );
    assert_eq!(config.install_disk().as_deref(), Some("/dev/vda"));
}

#[test]
fn variables_are_filled_in_as_text_and_other_dollars_are_left() {
    let content = "${kedge:node.name} ${kedge:node.address} ${kedge:node.role} ${kedge:cluster.name} ${HOME} $$ ${kedge:secret:a.b}";
    let patch = format!(
        "machine:\n  env:\n    ${{kedge:node.role}}: '{content}'\n    B: ${{kedge:secret:a.b}}"
    );
    let patch = Patch::new("env.yaml", parsed(&patch)).unwrap();
    assert_eq!(patch.secret_references(), ["a.b"]);
    let secret = "x\nkind: ${kedge:node.name}";
    let secrets = BTreeMap::from([("a.b".to_owned(), secret.into())]);
    let rendered = kedge_machineconfig::render(
        &inputs(12, Role::Worker),
        &Bundle::placeholder(),
        None,
        &[&patch],
        &secrets,
    );
    let expected = json!({"worker": format!("demo-1 198.51.100.11 worker demo ${{HOME}} $$ {secret}"), "B": secret});
    assert_eq!(
        document(&rendered.unwrap().config, "")["machine"]["env"],
        expected
    );
}

#[test]
fn a_ready_made_config_takes_the_place_of_the_generated_one() {
    let named = "{apiVersion: v1alpha1, kind: HostnameConfig, hostname: mine, auto: 'off'}";
    let base = Config::parse(text(&config(12, Role::ControlPlane, &[named])).as_bytes()).unwrap();
    let again = |role| {
        kedge_machineconfig::render(
            &inputs(14, role),
            &Bundle::placeholder(),
            Some(&base),
            &[],
            &BTreeMap::new(),
        )
    };
    assert_eq!(again(Role::ControlPlane).unwrap().config, base);
    assert_eq!(base.static_hostname().as_deref(), Some("mine"));
    assert_eq!(config(12, Role::Worker, &[]).static_hostname(), None);
    assert!(
        again(Role::Worker)
            .unwrap_err()
            .to_string()
            .contains("`machine.type` must be worker")
    );
}

#[test]
fn components_move_one_at_a_time_and_keep_their_registry() {
    let old = Version::new(1, 32, 5);
    let new = Version::new(1, 33, 1);
    for (contract, component) in [12, 14]
        .into_iter()
        .flat_map(|contract| KubeComponent::ALL.map(|one| (contract, one)))
    {
        let moved =
            config(contract, Role::ControlPlane, &[]).with_component_version(component, &new);
        for other in KubeComponent::ALL {
            assert_eq!(
                moved.component_version(other).as_ref(),
                Some(if other == component { &new } else { &old })
            );
        }
    }
    let worker = config(
        12,
        Role::Worker,
        &["machine: {kubelet: {image: 'mirror.example:5000/kubelet:v1.32.5-slim@sha256:00'}}"],
    );
    assert_eq!(worker.component_version(KubeComponent::ApiServer), None);
    assert_eq!(
        worker.with_component_version(KubeComponent::ApiServer, &new),
        worker
    );
    assert_eq!(
        worker.with_component_version(KubeComponent::Kubelet, &old),
        worker
    );
    let moved = worker.with_component_version(KubeComponent::Kubelet, &new);
    assert_eq!(
        document(&moved, "")["machine"]["kubelet"]["image"],
        "mirror.example:5000/kubelet:v1.33.1-slim"
    );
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
    for config in [
        config(12, Role::ControlPlane, &[legacy]),
        config(14, Role::ControlPlane, &modern),
    ] {
        let expected = [
            "kube-apiserver uses the flag `cloud-config`, which Kubernetes v1.33 removed",
            "kube-apiserver uses the feature gate `AppArmor`, which Kubernetes v1.33 removed",
            "kubelet uses the feature gate `CPUManager`, which Kubernetes v1.33 removed",
        ];
        assert_eq!(
            compatibility::removed_settings(&config, Minor::v1(33)),
            expected
        );
        assert_eq!(
            compatibility::removed_settings(&config, Minor::v1(34)),
            [""; 0]
        );
    }
    let plugin = config(
        9,
        Role::ControlPlane,
        &["cluster: {apiServer: {admissionControl: [{name: SecurityContextDeny}]}}"],
    );
    assert_eq!(
        compatibility::removed_settings(&plugin, Minor::v1(30)).len(),
        1
    );
    assert_eq!(
        compatibility::removed_apis(Minor::v1(29)),
        ["clustercidrs.v1alpha1.networking.k8s.io"]
    );
    assert_eq!(
        [31, 32].map(|minor| compatibility::supports(Minor::v1(14), Minor::v1(minor))),
        [Some(false), Some(true)]
    );
    assert_eq!(
        compatibility::kubernetes_range(Minor::v1(15)),
        Some(Minor::v1(33)..=Minor::v1(38))
    );
    assert_eq!(compatibility::supports(Minor::v1(16), Minor::v1(37)), None);
}
