//! What people do by hand in Proxmox: alerted on, then corrected or respected.

use kedge_model::{Cause, EventKind, FindingKind};
use kedge_sim::{Fault, Foreign};

use super::Lab;
use super::lab::{CLUSTER, HOUR, Intervention, MINUTE, NODES, assert_finds, assert_waits, id_in};
use super::outcome::{differences, outcome};

const RULE: &str = "/cluster/ha/rules/kedge-home-demo-controlplane";

/// Each drift so far, as `object: field`.
fn drifts(lab: &Lab) -> Vec<String> {
    let drift = |event: kedge_model::Event| match event.what {
        EventKind::Drift {
            field,
            cause: Cause::Drift,
            ..
        } if event.commit.is_some() => Some(format!("{}: {field}", event.object?)),
        _ => None,
    };
    lab.events().into_iter().filter_map(drift).collect()
}

#[tokio::test(start_paused = true)]
async fn each_hand_edit_is_alerted_on_and_put_right() {
    let mut built = Lab::built().await;
    let (frozen, calm) = (built.freezer()(), outcome(&built));
    let rule = |lab: &Lab, key, value| {
        lab.root("PUT", RULE, &[("type", "resource-affinity"), (key, value)])
    };
    let edits: [(&str, Intervention); 8] = [
        ("controlplane: resources", &|lab| {
            lab.root("DELETE", RULE, &[])
        }),
        ("controlplane: resources", &|lab| {
            rule(lab, "resources", "vm:5001011,vm:5001012")
        }),
        ("controlplane: enabled", &|lab| rule(lab, "disable", "1")),
        ("(demo-cp2): state", &|lab| {
            lab.root("DELETE", "/cluster/ha/resources/vm:5001012", &[])
        }),
        ("(demo-w1): state", &|lab| {
            lab.root("DELETE", "/cluster/ha/resources/vm:5001021", &[])
        }),
        ("(5001021): name", &|lab| {
            lab.root_on("demo-w1", "PUT", "/config", &[("name", "renamed")])
        }),
        ("(5001021): ipconfig0.ip", &|lab| {
            lab.root_on(
                "demo-w1",
                "PUT",
                "/config",
                &[("ipconfig0", "ip=127.1.1.99/24,gw=127.1.1.1")],
            )
        }),
        ("(5001021): pending memory", &|lab| {
            lab.root_on("demo-w1", "PUT", "/config", &[("memory", "2048")])
        }),
    ];
    for (words, edit) in edits {
        let mut lab = frozen.thaw();
        lab.start();
        lab.settle().await;
        edit(&lab);
        assert!(
            lab.wait(MINUTE * 2).await.in_sync,
            "{words}\n{}",
            lab.transcript()
        );
        assert!(
            drifts(&lab).iter().any(|drift| drift.ends_with(words)),
            "{words}: {:?}",
            drifts(&lab)
        );
        assert!(
            lab.events()
                .iter()
                .any(|event| matches!(event.what, EventKind::Corrected { .. }))
        );
        assert_eq!(differences(&calm, &outcome(&lab)), [""; 0], "{words}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_that_booted_under_another_name_gets_its_own_back() {
    let mut lab = Lab::built().await;
    lab.root_on("demo-w1", "PUT", "/config", &[("name", "renamed")]);
    lab.root_on("demo-w1", "POST", "/status/reboot", &[]);
    tokio::time::sleep(MINUTE * 3).await;
    lab.start();
    let report = lab.wait(MINUTE * 5).await;
    assert!(
        drifts(&lab).contains(&"node demo-w1: host name".to_owned()),
        "{}",
        lab.transcript()
    );
    assert_eq!(
        Vec::from_iter(report.changes.iter().map(|change| &change.object)),
        ["node renamed"]
    );
    lab.approve(&id_in(&report));
    lab.settle().await;
    assert_eq!(lab.world().guests.clusters["demo"].nodes, NODES);
}

#[tokio::test(start_paused = true)]
async fn two_nodes_that_booted_under_one_name_are_named_and_neither_is_rolled() {
    let mut lab = Lab::built().await;
    for node in ["demo-cp2", "demo-cp3"] {
        lab.root_on(node, "PUT", "/config", &[("name", "renamed")]);
        lab.root_on(node, "POST", "/status/reboot", &[]);
        tokio::time::sleep(MINUTE * 3).await;
    }
    let reboots = lab.sim.stats().reboots;
    lab.start();
    let report = lab.wait(MINUTE * 10).await;
    assert_finds(
        &report,
        FindingKind::Notice,
        &["demo-cp2 and demo-cp3 may share the host name `renamed`"],
    );
    assert_eq!(lab.sim.stats().reboots, reboots);

    lab.root_on("demo-cp2", "POST", "/status/reboot", &[]);
    let report = lab.wait(MINUTE * 10).await;
    lab.approve(&id_in(&report));
    lab.settle().await;
    assert_eq!(lab.world().guests.clusters["demo"].nodes, NODES);
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_ha_has_moved_stays_where_it_is() {
    let mut lab = Lab::built().await;
    lab.start();
    let writes = lab.writes();
    lab.inject(Fault::HostDown {
        host: "pve2".into(),
    });
    lab.until(|lab| lab.vm("demo-cp2").host == "pve4" && lab.node("demo-cp2").ready)
        .await;
    lab.inject(Fault::HostUp {
        host: "pve2".into(),
    });
    assert!(lab.wait(HOUR).await.in_sync);
    assert_eq!((lab.writes(), &*lab.vm("demo-cp2").host), (writes, "pve4"));
}

#[tokio::test(start_paused = true)]
async fn order_and_undeclared_settings_are_no_drift() {
    let mut lab = Lab::empty();
    lab.change(
        CLUSTER,
        "  cores: 2\n",
        "  cores: 2\n  tags: [Zebra, apple]\n",
    );
    lab.change(
        CLUSTER,
        "cpu: x86-64-v3",
        "cpu: 'flags=+aes,cputype=x86-64-v3'",
    );
    let mut lab = lab.build().await;
    let vm = lab.vm("demo-w1");
    let reversed = |key: &str| vm.config[key].rsplit(',').collect::<Vec<_>>().join(",");
    let (net, notes) = (
        reversed("net0") + ",firewall=1",
        format!(
            "Ask the storage team first.\n{}\nThanks.",
            vm.config["description"]
        ),
    );
    let edits = [
        ("tags", "mine;zebra;apple"),
        ("ipconfig0", &reversed("ipconfig0")),
        ("net0", &net),
        ("description", &notes),
        ("balloon", "0"),
    ];
    lab.root_on("demo-w1", "PUT", "/config", &edits);
    let rule = [
        ("rule", "theirs"),
        ("type", "node-affinity"),
        ("nodes", "pve1,pve2,pve3,pve4"),
        ("resources", "vm:5001021"),
    ];
    lab.root("POST", "/cluster/ha/rules", &rule);
    lab.sim.declare_foreign(Foreign::Rule("theirs".into()));
    assert_eq!(lab.plan().await.exit_code(), 0);

    lab.change(CLUSTER, "memory: 8192", "memory: 12288");
    lab.converge().await;
    let after = lab.vm("demo-w1").config;
    assert!(
        after["description"].starts_with("Ask the storage team first.\nThanks.")
            && after["tags"].contains("mine"),
        "{after:?}"
    );
    assert!(
        after["net0"].contains("firewall=1")
            && after["net0"].contains(vm.config["net0"].split(',').next().unwrap())
    );
}

#[tokio::test(start_paused = true)]
async fn the_boot_disk_grows_and_other_disks_are_left_alone() {
    let mut lab = Lab::built().await;
    lab.root_on("demo-w1", "PUT", "/config", &[("scsi1", "ceph:8")]);
    let data = lab.vm("demo-w1").config["scsi1"].clone();
    lab.change(CLUSTER, "disk: 20", "disk: 30");
    lab.converge().await;
    let config = lab.vm("demo-w1").config;
    assert!(config["scsi0"].contains("size=30G") && config["scsi1"] == data);
    lab.change(CLUSTER, "disk: 30", "disk: 25");
    assert_finds(&lab.plan().await, FindingKind::Refused, &["cannot shrink"]);
}

#[tokio::test(start_paused = true)]
async fn a_stopped_vm_is_alerted_on_at_once_and_started_after_the_grace_time() {
    let mut lab = Lab::built().await;
    lab.start();
    lab.root_on("demo-w1", "POST", "/status/stop", &[]);
    assert_waits(&lab.wait(MINUTE * 3).await, "10m grace period");
    assert_eq!(drifts(&lab), ["vm demo-w1 (5001021): status"]);
    assert!(!lab.wait(MINUTE * 6).await.in_sync && !lab.vm("demo-w1").running);
    assert!(lab.wait(MINUTE * 6).await.in_sync && lab.node("demo-w1").ready);

    lab.kill();
    lab.root_on("demo-w2", "POST", "/status/stop", &[]);
    tokio::time::sleep(MINUTE).await;
    let start = lab.clock.now();
    lab.converge().await;
    assert!(lab.vm("demo-w2").running && lab.clock.now() < start + MINUTE * 5);
}

#[tokio::test(start_paused = true)]
async fn a_missing_worker_is_rebuilt_after_the_grace_time() {
    let mut lab = Lab::built().await;
    lab.delete_vm("demo-w1").await;
    lab.start();
    assert_waits(&lab.wait(MINUTE * 9).await, "10m grace period");
    assert!(
        drifts(&lab)
            .iter()
            .any(|drift| drift.starts_with("vm demo-w1"))
    );
    lab.settle().await;
    assert!(
        lab.within(MINUTE, |lab| lab.node("demo-w1").ready).await
            && lab.world().ha_rules.len() == 2
    );
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_someone_holds_is_alerted_on_and_left_alone() {
    let mut built = Lab::built().await;
    let frozen = built.freezer()();
    let ha = |lab: &Lab, state| {
        lab.root(
            "PUT",
            "/cluster/ha/resources/vm:5001021",
            &[("state", state)],
        )
    };
    let holds: [(&str, Intervention); 4] = [
        ("locked (rollback)", &|lab| {
            lab.root_on("demo-w1", "PUT", "/config", &[("lock", "rollback")])
        }),
        ("kedge-hold", &|lab| {
            lab.root_on("demo-w1", "PUT", "/config", &[("tags", "kedge-hold")])
        }),
        ("`disabled`", &|lab| ha(lab, "disabled")),
        ("`ignored`", &|lab| ha(lab, "ignored")),
    ];
    for (words, hold) in holds {
        let mut lab = frozen.thaw();
        lab.root_on("demo-w1", "PUT", "/config", &[("name", "renamed")]);
        hold(&lab);
        lab.change(CLUSTER, "memory: 8192", "memory: 12288");
        lab.start();
        assert_finds(
            &lab.wait(HOUR).await,
            FindingKind::Notice,
            &[words, "left alone"],
        );
        assert_eq!(
            (lab.writes(), lab.alerts(FindingKind::Notice).len()),
            (built.writes(), 1),
            "{words}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn turning_ha_off_removes_kedges_entries_and_stops_nothing() {
    let mut lab = Lab::built().await;
    lab.change(CLUSTER, "ha: true", "ha: false");
    let lab = lab.build().await;
    assert_eq!(
        (
            lab.world().ha_resources.len(),
            lab.world().ha_rules.len(),
            lab.reboots()
        ),
        (0, 0, vec![0; 5])
    );
}
