//! Merging patches, and judging what comes of them. kedge merges as no release before 1.12 does.

use std::fs;

use kedge_machineconfig::Inputs;
use kedge_model::{Role, Version};

use super::{Judge, MINORS, NEWEST, assert_none, patch_cases};
use crate::interop::machineconfig::differential::{assert_merges_agree, merge_disagreement};
use crate::interop::machineconfig::verdicts::{Verdict, for_contract_1_12, verdicts};
use crate::support::configs::{inputs, render_with, text};

#[test]
#[ignore = "interop"]
fn the_recorded_cases_merge_as_in_each_release() {
    let cases = patch_cases();
    let mut found = Vec::new();
    for talos in 12..=NEWEST {
        let mut judge = Judge::of(talos);
        for case in &cases {
            let read = |name| fs::read_to_string(case.join(name)).unwrap();
            let (base, patches) = (read("base.yaml"), [read("patch.yaml")]);
            let theirs = judge.patch(&base, &patches);
            let difference = merge_disagreement(talos, &base, &patches, &theirs);
            found.extend(difference.map(|it| format!("{case:?} on 1.{talos}: {it}")));
        }
    }
    assert_none(&found);
}

fn assert_random_patches_agree(talos: u64) {
    let mut judge = Judge::of(talos);
    assert_merges_agree(talos, 1500, |base, patches| judge.patch(base, patches));
}

#[test]
#[ignore = "interop"]
fn random_patches_merge_as_in_1_12() {
    assert_random_patches_agree(12);
}

#[test]
#[ignore = "interop"]
fn random_patches_merge_as_in_1_13() {
    assert_random_patches_agree(13);
}

#[test]
#[ignore = "interop"]
fn random_patches_merge_as_in_1_14() {
    assert_random_patches_agree(14);
}

/// Patches to contract 1.14, with `<GOOD|BAD>` where the valid one and the invalid one differ.
const PAIRS: &[&str] = &[
    "{kind: KubeNodeConfig, labels: {<a.example/B_c|a/b/c>: d}}",
    "{kind: KubeNodeConfig, labels: {a: <b-c|b c>}}",
    "{kind: KubeNodeConfig, taints: {a: 'b:<NoSchedule|Never>'}}",
    "{kind: KubeNodeConfig, nodeIP: {validSubnets: [<'!192.0.2.1'|eth0>]}}",
    "{kind: KubeletConfig, config: {<maxPods|port>: 200}}",
    "{kind: KubeAPIServerConfig, extraArgs: {<v|oidc-client-id>: '2'}}",
    "{kind: KubeAPIServerConfig, extraArgs: {<v|authorization-mode>: '2'}}",
    "{kind: ResolverConfig, hostDNS: {enabled: <true|false>}}",
    "{kind: ResolverConfig, nameservers: [{address: 192.0.2.1, protocol: <Do53|DoT>}]}",
    "{kind: ResolverConfig, nameservers: [{address: 192.0.2.1, protocol: <DoH|Do53>, tlsServerName: a}]}",
    "{kind: KubeInlineManifestConfig, name: <a.b-c|a_b>, manifest: a}",
    "{kind: KubeStaticPodConfig, name: <a|A>, pod: {kind: Pod}}",
    "{kind: ContainerConfig, name: a, image: a.example/app:1, security: {<machinedAccess|apiAccess>: true}}",
    "{kind: <KubePrismConfig|KubeClusterConfig>, $patch: delete}",
    "{kind: <KubeCoreDNSConfig|KubeEtcdEncryptionConfig>, $patch: delete}",
    "{kind: <DiscoveryServiceConfig, name: default|DiscoveryIdentityConfig>, $patch: delete}",
    "machine: {<sysctls|nodeLabels>: {a: b}}",
];

const FOR_CONTROL_PLANES: &[&str] = &[
    "{kind: KubeCoreDNSConfig, enabled: false}",
    "{kind: KubeTalosAPIAccessConfig, allowedRoles: ['os:reader']}",
];

fn verdict_disagreements(talos: u64, contract: u64, verdicts: Vec<Verdict>) -> Vec<String> {
    let mut judge = Judge::of(talos);
    let bundle = judge.bundle.clone();
    let mut found = Vec::new();
    for (role, patch, is_valid) in verdicts {
        let inputs = Inputs {
            talos: Version::new(1, talos, 0),
            ..inputs(contract, role)
        };
        let render = |patches: &[&str]| render_with(&inputs, &bundle, patches);
        let base = text(&render(&[]).unwrap().config);
        let patched = judge.patch(&base, std::slice::from_ref(&patch));
        let theirs = patched.and_then(|config| judge.validate(&config));
        let ours = render(&[&patch]).err();
        if theirs.is_ok() != is_valid || ours.is_none() != is_valid {
            found.push(format!("{patch} on 1.{talos}: {ours:?}, Talos {theirs:?}"));
        }
    }
    found
}

#[test]
#[ignore = "interop"]
fn kedge_and_talos_refuse_the_same_results() {
    let mut found = verdict_disagreements(14, 14, verdicts(PAIRS, FOR_CONTROL_PLANES));
    for talos in 12..=NEWEST {
        found.extend(verdict_disagreements(talos, 12, for_contract_1_12()));
    }
    for (size, since) in [("50%", 12), ("-1GiB", 13)] {
        let patch = format!(
            "{{apiVersion: v1alpha1, kind: VolumeConfig, name: EPHEMERAL, provisioning: {{maxSize: {size}}}}}"
        );
        for talos in MINORS {
            let verdict = (Role::Worker, patch.clone(), talos >= since);
            found.extend(verdict_disagreements(talos, talos, vec![verdict]));
        }
    }
    assert_none(&found);
}
