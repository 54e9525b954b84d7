//! `kedge adopt --from-talhelper`, which works offline.

mod rules;

use kedge_machineconfig::{Bundle, ServiceAccountKey};
use kedge_sys::clock::Clock;
use serde_json::{Value, json};

use super::files_under;
use crate::support::programs::{Ran, Run, kedge};
use crate::support::secrets::{Vault, assert_refused, sealed};

const TALCONFIG: &str = r#"
clusterName: Home_Lab
talosVersion: "${TALOS}"
kubernetesVersion: v1.34.3
endpoint: https://192.0.2.10:6443
allowSchedulingOnControlPlanes: true
additionalApiServerCertSans: &names [k8s.example]
additionalMachineCertSans: *names
clusterPodNets: [10.42.0.0/16]
cniConfig: {name: none}
patches:
  - "@./patches/registry.yaml"
  - |-
    machine:
      time: {servers: ["${NTP:-time.example}"]}
controlPlane:
  nodeLabels: {zone: a, image: "{{ .MachineConfig.MachineInstall.InstallImage }}"}
  schematic: {customization: {systemExtensions: {officialExtensions: [siderolabs/intel-ucode]}}}
  patches:
    - |-
      cluster:
        apiServer:
          admissionControl:
            $$patch: delete
nodes:
  - &node
    hostname: alpha.lab.example
    ipAddress: 192.0.2.11, 2001:db8::11
    controlPlane: true
    installDisk: /dev/nvme0n1
    nameservers: [192.0.2.53]
    networkInterfaces:
      - deviceSelector: {hardwareAddr: "02:00:00:00:00:*"}
        addresses: [192.0.2.11/24]
        routes: [{network: 0.0.0.0/0, gateway: 192.0.2.1}]
        vip: {ip: 192.0.2.10}
        vlans: [{vlanId: 20, dhcp: true}]
  - <<: *node
    hostname: beta.lab.example
    ipAddress: 192.0.2.12
    networkInterfaces:
      - deviceSelector: {hardwareAddr: "02:00:00:00:00:*"}
        addresses: [192.0.2.12/24]
        routes: [{network: 0.0.0.0/0, gateway: 192.0.2.1}]
        vip: {ip: 192.0.2.10}
        vlans: [{vlanId: 20, dhcp: true}]
  - hostname: gamma
    ipAddress: 192.0.2.21
    installDiskSelector: {model: WDC*}
    imageSchematic: {}
    kernelModules: [{name: nbd}]
    machineFiles: [{content: "@./motd", path: /var/motd, op: create, permissions: 0o644, skipEnvsubst: true}]
    ingressFirewall:
      defaultAction: block
      rules: [{name: apid, portSelector: {ports: [50000], protocol: tcp}, ingress: [{subnet: 192.0.2.0/24}]}]
    networkInterfaces:
      - {interface: bond0, dhcp: true, bond: {mode: active-backup, miimon: 100, interfaces: [eno1, eno2]}}
    patches: ["machine: {nodeLabels: {a: '{{ .ClusterConfig.ClusterName }}'}}"]
"#;

fn setup(talos: &str) -> Vault {
    let vault = Vault::new();
    let bundle = Bundle::generate(Clock::System.now(), ServiceAccountKey::P256).to_node();
    vault.write("old/talconfig.yaml", TALCONFIG);
    vault.write(
        "old/talsecret.sops.yaml",
        sealed(&kedge_base::yaml::to_text(&[bundle]), &vault.keys),
    );
    vault.write("old/talenv.yaml", format!("TALOS: {talos}\n"));
    vault.write(
        "old/talenv.sops.yaml",
        sealed("MIRROR: mirror.private.example", &vault.keys),
    );
    vault.write("old/motd", "It costs $5\n");
    let registry = "machine: {registries: {mirrors: {docker.io: {endpoints: ['https://${MIRROR}']}}}} # $UNSET\n";
    vault.write("old/patches/registry.yaml", registry);
    std::fs::create_dir(vault.path("site")).unwrap();
    vault
}

fn run(vault: &Vault, line: &str) -> Ran {
    kedge(vault.root())
        .env("SOPS_AGE_KEY_FILE", vault.path("age.key"))
        .args(["-C", "site"])
        .args(line.split(' '))
        .run()
}

fn convert(vault: &Vault) -> Ran {
    run(vault, "adopt --from-talhelper old/talconfig.yaml")
}

fn rendered(vault: &Vault, node: &str) -> Vec<Value> {
    let text = run(vault, &format!("render {node} --show-secrets")).stdout;
    kedge_base::yaml::documents(&text)
        .unwrap()
        .iter()
        .map(kedge_base::yaml::Node::expose_json)
        .collect()
}

#[test]
fn a_setup_is_converted_and_what_is_lost_is_listed() {
    let vault = setup("v1.12.6");
    let ran = convert(&vault);
    assert_eq!(ran.code, Some(0), "{ran:?}");
    let shown = |path: &str| format!("# {path}\n{}", vault.read(&format!("site/{path}")));
    let paths = ran
        .stdout
        .lines()
        .filter_map(|line| line.strip_prefix("Wrote "));
    let plain: String = paths
        .filter(|path| path.starts_with("clusters") || path.starts_with("talos"))
        .map(shown)
        .collect();
    insta::assert_snapshot!(format!("{}{}{plain}", ran.stdout, ran.stderr));
    assert!(
        files_under(&vault.path("site"))
            .iter()
            .all(|(_, text)| !text.contains("mirror.private"))
    );
    assert_eq!(
        vault.show("site/secrets/home-lab.sops.yaml"),
        vault.show("old/talsecret.sops.yaml")
    );
    let worker = &rendered(&vault, "gamma")[0];
    assert_eq!(
        worker["machine"]["registries"]["mirrors"]["docker.io"]["endpoints"],
        json!(["https://mirror.private.example"])
    );
    assert_eq!(
        (
            &worker["machine"]["files"][0]["content"],
            &worker["cluster"]["clusterName"]
        ),
        (&json!("It costs $5\n"), &json!("Home_Lab"))
    );
    assert_refused(&convert(&vault), "exists already");
}

#[test]
fn each_contract_gets_its_own_shape() {
    let old = setup("v1.11.5");
    assert_eq!(convert(&old).code, Some(0));
    let network = &rendered(&old, "beta")[0]["machine"]["network"];
    assert_eq!(
        (&network["hostname"], &network["interfaces"][0]["addresses"]),
        (&json!("beta.lab.example"), &json!(["192.0.2.12/24"]))
    );

    let new = setup("v1.14.3");
    let talconfig = TALCONFIG.replace(
        "installDiskSelector: {model: WDC*}",
        "installDisk: /dev/sda",
    );
    new.write(
        "old/talconfig.yaml",
        talconfig.replace(
            "cluster:\n        apiServer:\n          admissionControl:\n            $$patch: delete",
            "machine: {}",
        ),
    );
    let ran = convert(&new);
    assert_eq!(ran.code, Some(0), "{ran:?}");
    let documents = rendered(&new, "beta");
    let of_kind = |kind: &str| documents.iter().find(|document| document["kind"] == kind);
    assert_eq!(
        of_kind("KubeNetworkConfig").unwrap()["podSubnets"],
        json!(["10.42.0.0/16"])
    );
    assert!(
        of_kind("KubeFlannelCNIConfig").is_none()
            && of_kind("KubeNodeConfig").unwrap()["labels"]["zone"] == "a"
    );
}

#[test]
fn a_talconfig_as_editors_save_it_gives_the_same_and_a_faulty_one_gives_nothing() {
    let cluster = |talconfig: &str| {
        let vault = setup("v1.12.6");
        vault.write("old/talconfig.yaml", talconfig);
        convert(&vault);
        vault.read("site/clusters/home-lab.yaml")
    };
    assert_eq!(
        cluster(&format!(
            "\u{feff}{}",
            TALCONFIG.trim_end().replace('\n', "\r\n")
        )),
        cluster(TALCONFIG)
    );
    let vault = setup("v1.12.6");
    for (old, new, cause) in [
        (
            "${TALOS}",
            "${TALOS_VERSION}",
            "talconfig.yaml:3: the variable TALOS_VERSION is not set",
        ),
        (
            "kubernetesVersion: v1.34.3",
            "",
            "`kubernetesVersion` is missing",
        ),
        (
            "ipAddress: 192.0.2.21",
            "ipAddress: gamma.example",
            "gamma needs an IPv4 address",
        ),
        (
            "hostname: gamma",
            "hostname: beta",
            "two nodes have the name beta",
        ),
        (
            "registry.yaml",
            "gone.yaml",
            "talconfig.yaml:12: there is no file old/./patches/gone.yaml",
        ),
        (
            "hostname: gamma",
            "hostname: gamma, delta",
            "talconfig.yaml:47: `gamma, delta`",
        ),
        (
            "controlPlane: true",
            "controlPlane: ture",
            "`controlPlane` must be",
        ),
        (
            "[10.42.0.0/16]",
            "10.42.0.0/16",
            "talconfig.yaml:9: clusterPodNets: expected a list, found text",
        ),
        (
            "[192.0.2.12/24]",
            "192.0.2.12/24",
            "`networkInterfaces.addresses` must be a list",
        ),
        ("gateway:", "gatway:", "did you mean `gateway`?"),
        ("k8s.example", "$ONE, $TWO", "ONE is not set"),
        ("k8s.example", "$ONE, $TWO", "TWO is not set"),
    ] {
        vault.write("old/talconfig.yaml", TALCONFIG.replace(old, new));
        assert_refused(&convert(&vault), cause);
        assert_eq!(files_under(&vault.path("site")), []);
    }
}

#[test]
fn without_talsecret_no_bundle_is_made_up_and_a_secret_endpoint_stays_encrypted() {
    let vault = setup("v1.12.6");
    std::fs::remove_file(vault.path("old/talsecret.sops.yaml")).unwrap();
    vault.write(
        "old/talconfig.yaml",
        TALCONFIG.replace("https://192.0.2.10", "https://${MIRROR}"),
    );
    let ran = convert(&vault);
    assert!(
        ran.code == Some(0) && ran.stderr.contains("not carried over: the secrets"),
        "{ran:?}"
    );
    assert!(!vault.path("site/secrets/home-lab.sops.yaml").exists());
    assert_eq!(
        vault.show("site/clusters/home-lab.yaml")["network"]["endpoint"],
        "https://mirror.private.example:6443"
    );
}

/// With these lines for the worker.
fn converted(lines: &str, files: &[(&str, &str)]) -> Vault {
    let vault = setup("v1.12.6");
    let start = TALCONFIG.split("    installDiskSelector").next().unwrap();
    vault.write(
        "old/talconfig.yaml",
        format!("{start}    installDisk: /dev/sda\n{lines}"),
    );
    for (name, text) in files {
        if name.contains(".sops.") {
            vault.write(&format!("old/{name}"), sealed(text, &vault.keys))
        } else {
            vault.write(&format!("old/{name}"), text)
        }
    }
    let ran = convert(&vault);
    assert_eq!(ran.code, Some(0), "{ran:?}");
    vault
}

#[test]
fn values_keep_their_type_and_files_their_text() {
    let lines = r#"
    disableSearchDomain: False
    networkInterfaces: [{interface: eth0, dhcp: yes}]
    patches: ["@./extra.yaml"]
    machineFiles: [{content: "@./a.toml", path: /var/a.toml, op: create}]
"#;
    let patch = "# was {{ .Old }}\nmachine:\n  kubelet:\n    extraConfig:\n      pin: \"${PIN}\"\n      most: ${MOST}\n";
    let talenv = "TALOS: v1.12.6\nPIN: '0123'\nMOST: 200\nHOST: pin-${PIN}.example\n";
    let toml = "# Needs $UNSET\n[host]\nname = \"${HOST}\"\n";
    let vault = converted(
        lines,
        &[
            ("extra.yaml", patch),
            ("talenv.yaml", talenv),
            ("a.toml", toml),
        ],
    );
    let documents = rendered(&vault, "gamma");
    assert_eq!(
        documents[0]["machine"]["kubelet"]["extraConfig"],
        json!({"pin": "0123", "most": 200})
    );
    assert_eq!(
        documents[0]["machine"]["files"][0]["content"],
        toml.replace("${HOST}", "pin-0123.example")
    );
    let has = |kind: &str| documents.iter().any(|document| document["kind"] == kind);
    assert!(has("DHCPv4Config") && !has("ResolverConfig"));
}

#[test]
fn a_short_secret_and_an_encrypted_talconfig_stay_encrypted() {
    let is_hidden = |vault: &Vault, secret: &str| {
        files_under(&vault.path("site"))
            .iter()
            .all(|(_, text)| !text.contains(secret))
            && json!(rendered(vault, "gamma")).to_string().contains(secret)
    };
    let lines = "    nodeAnnotations: {a: 'one ${PIN}'}\n    patches: ['machine: {env: {B: two ${PIN}}}']\n";
    let vault = converted(
        lines,
        &[("talenv.sops.yaml", "MIRROR: mirror.example\nPIN: s3-r3")],
    );
    assert!(is_hidden(&vault, "one s3-r3") && is_hidden(&vault, "two s3-r3"));

    let vault = setup("v1.12.6");
    let talconfig = TALCONFIG
        .replace("zone: a,", "")
        .replace("imageSchematic: {}", "nodeAnnotations: {a: first-secret}");
    vault.write(
        "old/talconfig.yaml",
        sealed(
            &talconfig.replace("time.example", "second.secret"),
            &vault.keys,
        ),
    );
    assert_eq!(convert(&vault).code, Some(0));
    assert!(is_hidden(&vault, "first-secret") && is_hidden(&vault, "second.secret"));
}
