//! What `render` refuses, `talosctl validate` refuses too.

use kedge_model::Role::{self, ControlPlane, Worker};

use super::Talosctl;
use crate::support::configs::{inputs, render_with, text};
use crate::support::programs::Run;

/// Patches, with `<GOOD|BAD>` where the valid one and the invalid one differ.
const PAIRS: &[&str] = &[
    "machine: {network: {interfaces: [{interface: eth1, <mtu: 1500|deviceSelector: {driver: a}>}]}}",
    "machine: {network: {interfaces: [{interface: eth1, addresses: [<192.0.2.1|192.0.2/24>]}]}}",
    "machine: {network: {interfaces: [{interface: eth1, routes: [{gateway: <192.0.2.1|192.0.2.1/24>}]}]}}",
    "machine: {network: {interfaces: [{interface: eth1, routes: [{network: <0.0.0.0/0|default>}]}]}}",
    "machine: {kubelet: {nodeIP: {validSubnets: [<'!192.0.2.1'|eth0>]}}}",
    "machine: {kubelet: {extraConfig: {<maxPods|port>: 200}}}",
    "machine: {kubelet: {extraConfig: {<cpuManagerPolicy|resolvConf>: a}}}",
    "machine: {nodeLabels: {<a.example/B_c|a/b/c>: d}}",
    "machine: {nodeLabels: {a: <b-c|b c>}}",
    "machine: {nodeTaints: {a: 'b:<NoSchedule|Never>'}}",
    "machine: {install: {extraKernelArgs: [quiet], grubUseUKICmdline: <false|true>}}",
    "machine: {install: {<wipe|disk>: {$patch: delete}}}",
    "machine: {features: {stableHostname: <false|true>}}",
    "machine: {systemDiskEncryption: {state: {provider: luks2, keys: [{nodeID: {}}, {tpm: {}, slot: <1|0>}]}}}",
    "cluster: {network: {cni: {name: <none|cilium>}}}",
    "cluster: {inlineManifests: [{name: a, contents: a}, {name: <b|a>, contents: a}]}",
    "persist: <true|false>",
    "{kind: VolumeConfig, name: STATE, encryption: {provider: <luks2|none>, keys: [{nodeID: {}}]}}",
    "{kind: UserVolumeConfig, name: <a-1|a_1>, volumeType: directory}",
    "{kind: UserVolumeConfig, name: a, provisioning: {diskSelector: {match: system_disk}, <maxSize: 1GB|grow: true>}}",
    "{kind: SwapVolumeConfig, name: a, provisioning: {maxSize: 1GB, diskSelector: {match: <system_disk|''>}}}",
    "{kind: NetworkRuleConfig, name: a, portSelector: {ports: [<80|>], protocol: tcp}}",
    "{kind: ExtensionServiceConfig, name: a, configFiles: [{content: a, mountPath: </a|''>}]}",
    "{kind: HostnameConfig, hostname: a, auto: <'off'|stable>}",
    "{kind: Layer2VIPConfig, name: <192.0.2.1|vip>, link: eth0}",
    "{kind: ResolverConfig, nameservers: [{address: 192.0.2.1}]}\n---\nmachine: {network: {<extraHostEntries: []|nameservers: [192.0.2.2]>}}",
    "{kind: TimeSyncConfig, ntp: {servers: [a]}}\n---\nmachine: {time: {disabled: <false|true>}}",
];

const FOR_CONTROL_PLANES: [&str; 3] = [
    "machine: {network: {interfaces: [{interface: eth1, vip: {ip: 192.0.2.1}}]}}",
    "machine: {features: {kubernetesTalosAPIAccess: {enabled: true}}}",
    "cluster: {etcd: {advertisedSubnets: [192.0.2.0/24]}}",
];

/// A role, a patch, and whether the result is valid.
pub type Verdict = (Role, String, bool);

pub fn verdicts(pairs: &[&str], for_control_planes: &[&str]) -> Vec<Verdict> {
    let choice = regex::Regex::new("<(.*)\\|(.*)>").unwrap();
    let mut verdicts = Vec::new();
    for pair in pairs {
        verdicts.push((ControlPlane, choice.replace(pair, "$1").into_owned(), true));
        verdicts.push((ControlPlane, choice.replace(pair, "$2").into_owned(), false));
    }
    for patch in for_control_planes {
        verdicts.push((ControlPlane, patch.to_string(), true));
        verdicts.push((Worker, patch.to_string(), false));
    }
    for (_, patch, _) in &mut verdicts {
        *patch = patch.replace("{kind:", "{apiVersion: v1alpha1, kind:");
    }
    verdicts
}

pub fn for_contract_1_12() -> Vec<Verdict> {
    verdicts(PAIRS, &FOR_CONTROL_PLANES)
}

#[test]
#[ignore = "interop"]
fn kedge_and_talosctl_refuse_the_same_results() {
    let talosctl = Talosctl::with_new_secrets();
    let bundle = talosctl.bundle();
    for (role, patch, is_valid) in for_contract_1_12() {
        let render = |patches: &[&str]| render_with(&inputs(12, role), &bundle, patches);
        talosctl.write("base.yaml", &text(&render(&[]).unwrap().config));
        talosctl.write("patch.yaml", &patch);
        let theirs = talosctl.validate(
            &talosctl
                .command("machineconfig patch base.yaml --patch @patch.yaml")
                .succeed(),
        );
        assert_eq!(
            theirs.code == Some(0),
            is_valid,
            "{patch}: {}",
            theirs.stderr
        );
        let ours = render(&[&patch]).err().unwrap_or_default();
        assert_eq!(ours.0.is_empty(), is_valid, "{patch}: {ours}");
        assert!(
            ours.0
                .iter()
                .all(|problem| problem.file.is_some() && problem.line.is_some()),
            "{patch}: {ours}"
        );
    }
}
