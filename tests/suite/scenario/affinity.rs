//! HA rules, host failures and maintenance.

use std::collections::BTreeSet;

use kedge_model::{Action, Cause, FindingKind, Role};
use kedge_sim::{Fault, Foreign, Pve, Settings};

use super::Lab;
use super::lab::{
    CLUSTER, HOUR, MINUTE, NODES, assert_finds, assert_waits, destructive, interactive,
};

fn on(pve: Pve, hosts: usize) -> Lab {
    Lab::with_nodes(
        Settings {
            pve,
            hosts,
            ..Settings::default()
        },
        5,
    )
}

fn hosts(lab: &Lab, nodes: &[&str]) -> BTreeSet<String> {
    nodes.iter().map(|node| lab.vm(node).host).collect()
}

fn with_rules(lab: &mut Lab, rules: &str) {
    let line = lab.files[CLUSTER]
        .lines()
        .find(|line| line.starts_with("ha:"))
        .unwrap()
        .to_owned();
    lab.change(CLUSTER, &line, &format!("ha: {{rules: {{{rules}}}}}"));
}

#[tokio::test(start_paused = true)]
async fn a_host_fails_and_returns_and_kedge_writes_nothing() {
    let mut lab = Lab::built().await;
    let writes = lab.writes();
    lab.start();
    lab.inject(Fault::HostDown {
        host: "pve1".into(),
    });
    assert!(lab.wait(MINUTE * 30).await.in_sync);
    let moved = NODES.map(|node| lab.vm(node).host);
    lab.inject(Fault::HostUp {
        host: "pve1".into(),
    });
    assert!(lab.wait(HOUR).await.in_sync && !moved.contains(&"pve1".into()));
    assert_eq!(
        (lab.writes(), NODES.map(|node| lab.vm(node).host)),
        (writes, moved),
        "{}",
        lab.transcript()
    );
}

#[tokio::test(start_paused = true)]
async fn on_version_8_kedge_parts_what_ha_has_put_together_and_no_more() {
    let mut lab = on(Pve::V8, 4).build().await;
    let writes = lab.writes();
    lab.start();
    lab.inject(Fault::HostDown {
        host: "pve1".into(),
    });
    lab.until(|lab| lab.vm("demo-cp1").running && hosts(lab, &NODES[..3]).len() == 2)
        .await;
    assert!(lab.wait(MINUTE * 30).await.in_sync, "{}", lab.transcript());
    assert_eq!(
        (
            hosts(&lab, &NODES[..3]).len(),
            hosts(&lab, &NODES[3..]).len()
        ),
        (3, 2)
    );
    lab.inject(Fault::HostUp {
        host: "pve1".into(),
    });
    assert!(lab.wait(HOUR).await.in_sync);
    assert_eq!(
        (lab.writes() - writes, lab.sent("/migrate")),
        (1, 1),
        "{}",
        lab.transcript()
    );
}

#[tokio::test(start_paused = true)]
async fn without_a_free_host_vms_stay_together_until_one_returns() {
    let mut lab = on(Pve::V8, 3).build().await;
    lab.start();
    lab.inject(Fault::HostDown {
        host: "pve3".into(),
    });
    assert_waits(&lab.wait(HOUR).await, "none of them can move");
    assert_eq!(lab.sent("/migrate"), 0);
    lab.inject(Fault::HostUp {
        host: "pve3".into(),
    });
    lab.settle().await;
    assert_eq!(lab.vm("demo-cp3").host, "pve3");
}

#[tokio::test(start_paused = true)]
async fn a_host_in_maintenance_is_not_fought() {
    for pve in [Pve::V8, Pve::V9] {
        let mut lab = on(pve, 4).build().await;
        let (writes, before) = (lab.writes(), NODES.map(|node| lab.vm(node).host));
        lab.start();
        lab.inject(Fault::HostMaintenance {
            host: "pve1".into(),
        });
        lab.wait(HOUR).await;
        assert!(!hosts(&lab, &NODES).contains("pve1"));
        lab.inject(Fault::HostUp {
            host: "pve1".into(),
        });
        assert!(lab.wait(HOUR).await.in_sync);
        assert_eq!(
            (lab.writes(), NODES.map(|node| lab.vm(node).host)),
            (writes, before),
            "{}",
            lab.transcript()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn rules_of_each_kind_are_kept_and_the_default_gives_way_to_them() {
    let mut lab = on(Pve::V9, 4);
    lab.change(CLUSTER, "role: worker, host: pve4", "role: worker");
    lab.change(CLUSTER, "role: worker, host: pve1", "role: worker");
    let mut lab = lab.build().await;
    with_rules(
        &mut lab,
        "near: {together: [demo-w1, demo-w2]}, big: {place: [demo-w1, demo-w2], hosts: [pve2, pve3], strict: true}",
    );
    let mut lab = lab.build().await;
    assert_eq!(
        Vec::from_iter(lab.world().ha_rules.keys()),
        [
            "kedge-home-demo-big",
            "kedge-home-demo-controlplane",
            "kedge-home-demo-near"
        ]
    );
    assert!(
        hosts(&lab, &NODES[3..]).len() == 1
            && hosts(&lab, &NODES[3..]).is_subset(&["pve2".into(), "pve3".into()].into())
    );
    // One rule changes its type, and the other loses a member to it.
    with_rules(
        &mut lab,
        "near: {place: [demo-w1], hosts: ['pve1:1', 'pve4:2']}, big: {place: [demo-w2], hosts: [pve2]}",
    );
    let lab = lab.build().await;
    assert_eq!(
        [lab.vm("demo-w1").host, lab.vm("demo-w2").host],
        ["pve4", "pve2"]
    );
    assert!(
        !lab.transcript().contains("cannot "),
        "{}",
        lab.transcript()
    );
}

#[tokio::test(start_paused = true)]
async fn what_contradicts_a_rule_fails_at_plan_time_and_names_the_vms() {
    let mut lab = Lab::empty();
    lab.change(
        CLUSTER,
        "controlplane, host: pve2",
        "controlplane, host: pve1",
    );
    assert_finds(
        &lab.plan().await,
        FindingKind::Refused,
        &["demo-cp1, demo-cp2 both have the host pve1"],
    );

    let mut lab = Lab::built().await;
    let writes = lab.writes();
    lab.change(CLUSTER, "worker, host: pve1", "worker");
    with_rules(&mut lab, &format!("all: {{apart: [{}]}}", NODES.join(", ")));
    assert_finds(
        &lab.apply(interactive()).await,
        FindingKind::Refused,
        &[&NODES.join(", "), "on 4 hosts"],
    );
    with_rules(&mut lab, "far: {place: [demo-w1], hosts: [pve9]}");
    assert_finds(
        &lab.apply(interactive()).await,
        FindingKind::Refused,
        &["no host pve9"],
    );
    let theirs = [
        ("rule", "theirs"),
        ("type", "node-affinity"),
        ("nodes", "pve4"),
        ("resources", "vm:5001021"),
    ];
    lab.root("POST", "/cluster/ha/rules", &theirs);
    lab.sim.declare_foreign(Foreign::Rule("theirs".into()));
    lab.change(CLUSTER, "pve9", "pve2");
    assert_finds(
        &lab.apply(interactive()).await,
        FindingKind::Refused,
        &["demo-w1", "contradicts the rule theirs"],
    );
    assert_eq!(lab.writes(), writes);
}

#[tokio::test(start_paused = true)]
async fn a_rule_that_is_listed_with_errors_is_drift() {
    let mut lab = Lab::built().await;
    let theirs = [
        ("rule", "theirs"),
        ("type", "node-affinity"),
        ("nodes", "pve4:2,pve1:1"),
        ("resources", "vm:5001021"),
    ];
    lab.root(
        "PUT",
        "/cluster/ha/rules/kedge-home-demo-worker",
        &[("type", "resource-affinity"), ("disable", "1")],
    );
    lab.root("POST", "/cluster/ha/rules", &theirs);
    let report = lab.apply(interactive()).await;
    assert_finds(
        &report,
        FindingKind::Refused,
        &["kedge-home-demo-worker", "different priorities"],
    );
    lab.root("DELETE", "/cluster/ha/rules/theirs", &[]);
    lab.converge().await;

    lab.root("DELETE", "/cluster/ha/resources/vm:5001022", &[]);
    let change = lab.plan().await.changes.pop().unwrap();
    assert!(
        change.cause == Cause::Drift && change.fields.iter().any(|field| field.name == "errors"),
        "{change:?}"
    );
    lab.converge().await;
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_stays_beside_its_peer_is_drift_and_left_to_the_manager() {
    let mut lab = Lab::built().await;
    lab.root("DELETE", "/cluster/ha/rules/kedge-home-demo-worker", &[]);
    lab.root_on(
        "demo-w1",
        "POST",
        "/migrate",
        &[("target", "pve1"), ("online", "1")],
    );
    tokio::time::sleep(MINUTE * 2).await;
    lab.inject(Fault::FailTasks {
        kind: kedge_sim::TaskKind::Migrate,
        count: u32::MAX,
    });
    lab.start();
    lab.wait(HOUR).await;
    lab.until(|lab| format!("{:?}", lab.status()).contains("demo-w1, demo-w2"))
        .await;
    let change = lab.status().changes.remove(0);
    assert_eq!(
        (change.action, change.cause, lab.sent("/migrate")),
        (Action::Separate, Cause::Drift, 0)
    );
    assert_eq!(
        lab.transcript()
            .matches("drift: hosts of demo-w1, demo-w2")
            .count(),
        1,
        "{}",
        lab.transcript()
    );
    lab.inject(Fault::Clear);
    lab.settle().await;
}

#[tokio::test(start_paused = true)]
async fn more_workers_than_hosts_get_several_rules_that_a_removal_does_not_reshuffle() {
    let mut lab = on(Pve::V9, 3);
    (3..=6).for_each(|index| lab.add_node(Role::Worker, index));
    let mut lab = lab.build().await;
    assert_finds(
        &lab.plan().await,
        FindingKind::Notice,
        &["kedge-home-demo-controlplane", "no host to fail over to"],
    );
    let (rules, places) = (lab.world().ha_rules, lab.world().vms);
    assert_eq!(rules.len(), 3);
    lab.remove_node("demo-w1");
    let mut lab = {
        lab.converge_with(destructive()).await;
        lab.build().await
    };
    assert_eq!(
        lab.world().ha_rules["kedge-home-demo-worker-2"],
        rules["kedge-home-demo-worker-2"]
    );
    assert!(
        lab.world()
            .vms
            .iter()
            .all(|(vmid, vm)| places[vmid].host == vm.host)
            && lab.plan().await.in_sync
    );
}

#[tokio::test(start_paused = true)]
async fn a_single_host_works_with_and_without_ha() {
    let mut lab = on(Pve::V9, 1).build().await;
    assert_finds(&lab.plan().await, FindingKind::Notice, &["single host"]);
    lab.change(CLUSTER, "ha: true\n", "");
    lab.converge().await;
    assert!(lab.plan().await.findings.is_empty() && lab.world().ha_resources.is_empty());
}
