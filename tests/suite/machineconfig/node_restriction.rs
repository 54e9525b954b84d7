//! Labels and taints that Talos accepts and Kubernetes refuses.

use kedge_model::Role::{self, ControlPlane, Worker};

use crate::support::configs::{inputs, render};

fn warnings(contract: u64, role: Role, patch: &str) -> Vec<String> {
    let rendered = render(&inputs(contract, role), &[patch]).unwrap();
    rendered.warnings.iter().map(|it| it.headline()).collect()
}

#[test]
fn a_worker_is_warned_of_each_label_that_its_kubelet_may_not_set() {
    let patch = "machine:
  nodeLabels:
    node-role.kubernetes.io/worker: ''
    topology.kubernetes.io/zone: a
    node-restriction.kubernetes.io/team: a
    own.node.kubernetes.io/pool: a
    notkubernetes.io/pool: a
    sigs.k8s.io/pool: a
";
    let mut found = warnings(12, Worker, patch);
    found.sort();
    let places = found.iter().map(|it| it.split(": ").next().unwrap());
    assert!(places.eq(["1.yaml:3", "1.yaml:5", "1.yaml:8"]), "{found:?}");
    assert!(warnings(12, ControlPlane, patch).is_empty());

    let document = "apiVersion: v1alpha1\nkind: KubeNodeConfig\nlabels: {kubernetes.io/role: a}";
    assert!(warnings(14, Worker, document)[0].contains("NodeRestriction"));
    let flag = "machine: {kubelet: {extraArgs: {node-labels: 'a=b,node-role.kubernetes.io/c='}}}";
    assert!(warnings(12, ControlPlane, flag)[0].contains("the kubelet does not start"));
}

#[test]
fn a_worker_is_warned_of_a_taint_unless_it_registers_with_it() {
    let taint = "machine:\n  nodeTaints: {gpu: NoSchedule}\n";
    assert!(warnings(12, Worker, taint)[0].starts_with("1.yaml:2: `machine.nodeTaints` has a"));
    assert!(warnings(12, ControlPlane, taint).is_empty());
    let registered =
        "  kubelet: {extraConfig: {registerWithTaints: [{key: gpu, effect: NoSchedule}]}}";
    assert!(warnings(12, Worker, &format!("{taint}{registered}")).is_empty());

    let document = "apiVersion: v1alpha1\nkind: KubeNodeConfig\ntaints: {gpu: NoSchedule}";
    assert!(warnings(14, Worker, document)[0].contains("only if it joins with them"));
}
