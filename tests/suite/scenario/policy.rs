//! Observe mode, pauses, windows, approvals and other ways to say "not now".

use chrono::Datelike;
use kedge::demo::Shape;
use kedge_model::{EventKind, Mode, RunOptions};

use super::Lab;
use super::lab::{CLUSTER, HOUR, MINUTE, assert_waits, destructive, id_in, interactive, on_talos};
use super::rollouts::versions;

const RULE: &str = "/cluster/ha/rules/kedge-home-demo-worker";

#[tokio::test(start_paused = true)]
async fn observing_and_pausing_alert_and_write_nothing() {
    let mut built = Lab::built().await;
    let frozen = built.freezer()();
    let policies: [&dyn Fn(&mut Lab); 3] = [
        &|lab| lab.change(CLUSTER, "mode: enforce", "mode: observe"),
        &|lab| lab.mode = Mode::Observe,
        &|lab| {
            lab.start();
            lab.pause();
            lab.kill();
        },
    ];
    for policy in policies {
        let mut lab = frozen.thaw();
        policy(&mut lab);
        lab.root("DELETE", RULE, &[]);
        lab.write("talos/version", "v1.14.4");
        lab.patch_all("machine: {sysctls: {vm.swappiness: '7'}}");
        lab.start();
        assert_eq!(lab.wait(HOUR).await.exit_code(), 2);
        let drifts = lab.events().into_iter().filter(
            |event| matches!(&event.what, EventKind::Drift { field, .. } if field == "resources"),
        );
        assert_eq!((drifts.count(), lab.writes()), (1, built.writes()));
        lab.mode = Mode::Enforce;
        lab.start();
        lab.resume();
        lab.write(CLUSTER, &lab.files[CLUSTER].replace("observe", "enforce"));
        lab.settle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn each_layer_has_its_own_mode_and_apply_obeys_it() {
    let mut lab = Lab::built().await;
    lab.root("DELETE", RULE, &[]);
    lab.patch_all("machine: {sysctls: {vm.swappiness: '7'}}");
    lab.change(CLUSTER, "mode: enforce", "mode: {talos: observe}");
    let before = lab.sim.stats();
    assert_eq!(
        (
            lab.apply(interactive()).await.changes.len(),
            lab.world().ha_rules.len()
        ),
        (5, 2)
    );
    assert_eq!(lab.sim.stats().talos.writes, before.talos.writes);

    lab.root("DELETE", RULE, &[]);
    lab.change(CLUSTER, "talos: observe", "proxmox: observe");
    let before = lab.sim.stats();
    assert_eq!(
        (
            lab.apply(interactive()).await.changes.len(),
            lab.sim.stats().proxmox.writes
        ),
        (1, before.proxmox.writes)
    );
}

#[tokio::test(start_paused = true)]
async fn disruption_waits_for_the_window_and_the_node_under_way_finishes() {
    let mut lab = Lab::built().await;
    lab.policy("window: {start: '0 2 * * 6', duration: 20s, timezone: Europe/Paris}");
    lab.write("talos/version", "v1.14.4");
    lab.root("DELETE", RULE, &[]);
    assert_waits(&lab.apply(interactive()).await, "the window opens Sat");
    assert_eq!((lab.world().ha_rules.len(), lab.reboots()), (2, vec![0; 5]));

    lab.interval = HOUR;
    lab.start();
    lab.wait(HOUR * 20).await;
    let claim = lab
        .events()
        .into_iter()
        .find(|event| matches!(&event.what, EventKind::Step { step, .. } if step.contains("claim")))
        .unwrap();
    assert_eq!(
        (claim.time.weekday(), claim.time.format("%H:%M").to_string()),
        (chrono::Weekday::Sat, "01:00".into())
    );
    assert_eq!(
        (lab.reboots(), lab.node("demo-cp1").cordoned),
        (vec![1, 0, 0, 0, 0], false)
    );

    lab.kill();
    lab.converge_with(RunOptions {
        ignore_window: true,
        ..interactive()
    })
    .await;
    assert_eq!(lab.reboots(), [1; 5]);
}

#[tokio::test(start_paused = true)]
async fn an_approval_holds_for_exactly_the_change_that_was_seen() {
    let mut lab = Lab::built().await;
    lab.policy("approve: disruptive");
    lab.write("talos/version", "v1.14.4");
    lab.start();
    let seen = id_in(&lab.wait(HOUR).await);
    lab.write("talos/version", "v1.14.5");
    lab.wait(MINUTE).await;
    assert!(!lab.try_to_approve(&seen));
    let report = lab.wait(HOUR).await;
    assert_waits(&report, "kedge approve");
    assert_eq!(lab.reboots(), [0; 5]);
    lab.approve(&id_in(&report));
    lab.settle().await;
    assert_eq!(versions(&lab), ["v1.14.5"; 5]);
}

#[tokio::test(start_paused = true)]
async fn a_minor_newer_than_kedge_knows_waits_for_approval() {
    let mut lab = Lab::built().await;
    lab.write("talos/version", "v1.15.0");
    let report = lab.apply(destructive()).await;
    assert_waits(&report, "newer than this kedge knows");
    assert_eq!(lab.reboots(), [0; 5]);
    lab.converge_with(RunOptions {
        approved: [id_in(&report)].into(),
        ..interactive()
    })
    .await;
    assert_eq!(versions(&lab), ["v1.15.0"; 5]);
}

#[tokio::test(start_paused = true)]
async fn upgrades_can_be_left_to_another_tool() {
    let mut lab = Lab::built().await;
    lab.policy("upgrades: external");
    lab.write("talos/version", "v1.14.4");
    lab.change(CLUSTER, "1.36.5", "1.37.1");
    lab.patch_all("machine: {sysctls: {vm.swappiness: '7'}}");
    lab.converge().await;
    let node = lab.node("demo-cp1");
    assert!(
        node.active_config.unwrap().contains("swappiness")
            && node.kubernetes["kube-apiserver"].to_string() == "v1.36.5"
    );
    assert_eq!(versions(&lab), ["v1.14.3"; 5]);
}

#[tokio::test(start_paused = true)]
async fn with_one_or_two_control_planes_downtime_needs_consent_in_git() {
    for (talos, nodes, removed) in [
        ("1.14.3", 2, None),
        ("1.14.3", 4, Some("demo-cp3")),
        ("1.12.6", 2, None),
        ("1.12.6", 4, Some("demo-cp3")),
    ] {
        let mut lab = Lab::empty_with(on_talos(talos), Shape { clusters: 1, nodes });
        if let Some(node) = removed {
            lab.remove_node(node);
        }
        let mut lab = lab.build().await;
        lab.write(
            "talos/version",
            &lab.sim.settings().talos.next_patch().to_string(),
        );
        assert_waits(&lab.apply(destructive()).await, "allowDowntime");
        assert!(lab.reboots().iter().all(|count| *count == 0));
        lab.policy("allowDowntime: true");
        lab.converge().await;
        assert!(lab.reboots().iter().all(|count| *count == 1));
    }
}
