//! HA resources, groups and the manager.

use kedge_sim::{Fault, Pve, Settings, TaskKind};

use super::rig::{Rig, pass};

const RESOURCE: &str = "/cluster/ha/resources/vm:101";

#[tokio::test(start_paused = true)]
async fn adding_a_resource_boots_the_vm() {
    let rig = Rig::new();
    rig.call("POST", "/cluster/ha/resources", &[("sid", "vm:101")])
        .await
        .fails(500, "does not exist in cluster");
    rig.manage(&["pve2"]).await;
    assert!(rig.vm(101).running);
    assert_eq!(rig.listed(101).await["hastate"], "started");
    rig.call("POST", "/cluster/ha/resources", &[("sid", "101")])
        .await
        .fails(500, "already defined");
    rig.call("PUT", RESOURCE, &[("max_restart", "2"), ("digest", "00")])
        .await
        .fails(500, "modified configuration");
    rig.call("DELETE", RESOURCE, &[]).await.data();
    rig.call("GET", RESOURCE, &[])
        .await
        .fails(500, "no such resource");
    pass(60).await;
    assert!(rig.vm(101).running);
}

#[tokio::test(start_paused = true)]
async fn power_tasks_end_early_and_rewrite_the_state() {
    let rig = Rig::new();
    rig.manage(&["pve1"]).await;
    for (action, kind, state) in [
        ("status/shutdown", ":hastop:", "stopped"),
        ("status/start", ":hastart:", "started"),
    ] {
        let upid = rig.on_vm("POST", 101, action, &[]).await.data();
        assert!(upid.as_str().unwrap().contains(kind));
        assert_eq!(rig.exit_status(upid).await, "OK");
        assert_eq!(rig.get(RESOURCE).await["state"], state);
        assert_ne!(rig.vm(101).running, state == "started");
        pass(40).await;
        assert_eq!(rig.vm(101).running, state == "started");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reboot_under_ha_happens_once_and_applies_what_is_pending() {
    let rig = Rig::new();
    rig.manage(&["pve1"]).await;
    for round in 1..=10 {
        rig.set(101, &[("cores", &(round + 1).to_string())])
            .await
            .data();
        assert_eq!(rig.run("POST", 101, "status/reboot", &[]).await, "OK");
        // Each round meets the manager's interval at another second.
        pass(56).await;
        assert_eq!(
            (
                rig.sim.stats().reboots["vm101"],
                rig.guest(101).hardware.cores
            ),
            (round.into(), round + 1)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_ignored_resource_is_handled_directly() {
    let rig = Rig::new();
    rig.manage(&["pve1"]).await;
    rig.call("PUT", RESOURCE, &[("state", "ignored")])
        .await
        .data();
    assert_eq!(rig.run("POST", 101, "status/stop", &[]).await, "OK");
    pass(60).await;
    assert!(!rig.vm(101).running);
    assert_eq!(rig.listed(101).await["hastate"], "ignored");
    rig.on_vm("DELETE", 101, "", &[])
        .await
        .fails(500, "purge parameter not set");
    assert_eq!(rig.run("DELETE", 101, "", &[("purge", "1")]).await, "OK");
    assert!(rig.sim.inspect().ha_resources.is_empty());
}

#[tokio::test(start_paused = true)]
async fn failing_starts_end_in_an_error_that_only_disabling_clears() {
    let rig = Rig::new();
    rig.inject(Fault::FailTasks {
        kind: TaskKind::Start,
        count: 4,
    });
    rig.manage(&["pve1"]).await;
    pass(120).await;
    assert_eq!(
        (
            rig.listed(101).await["hastate"].as_str(),
            &*rig.vm(101).host
        ),
        (Some("error"), "pve2")
    );
    rig.call("PUT", RESOURCE, &[("state", "started")])
        .await
        .fails(500, "error state");
    assert!(
        rig.log_of("POST", 101, "status/start", &[])
            .await
            .contains("error state")
    );
    for state in ["disabled", "started"] {
        rig.call("PUT", RESOURCE, &[("state", state)]).await.data();
        pass(40).await;
    }
    assert!(rig.vm(101).running);
}

#[tokio::test(start_paused = true)]
async fn a_migration_is_only_queued_and_never_onto_a_separated_peer() {
    let rig = Rig::new();
    rig.manage(&["pve1", "pve2"]).await;
    rig.add_rule("apart", "negative", "vm:101,vm:102")
        .await
        .data();
    assert!(
        rig.log_of(
            "POST",
            101,
            "migrate",
            &[("target", "pve2"), ("online", "1")]
        )
        .await
        .contains("negative affinity")
    );
    assert_eq!(
        rig.run(
            "POST",
            101,
            "migrate",
            &[("target", "pve4"), ("online", "1")]
        )
        .await,
        "OK"
    );
    assert_eq!(rig.vm(101).host, "pve1");
    pass(60).await;
    assert_eq!((&*rig.vm(101).host, rig.vm(101).running), ("pve4", true));
}

#[tokio::test(start_paused = true)]
async fn groups_place_vms_on_version_8_and_are_gone_on_9() {
    Rig::new()
        .call("GET", "/cluster/ha/groups", &[])
        .await
        .fails(500, "migrated to rules");
    let rig = Rig::with(Settings {
        pve: Pve::V8,
        ..Settings::default()
    });
    rig.manage(&["pve1"]).await;
    rig.call("PUT", RESOURCE, &[("group", "only3")])
        .await
        .fails(500, "does not exist");
    rig.call(
        "POST",
        "/cluster/ha/groups",
        &[("group", "only3"), ("nodes", "pve3"), ("restricted", "1")],
    )
    .await
    .data();
    rig.call("PUT", RESOURCE, &[("group", "only3")])
        .await
        .data();
    pass(60).await;
    assert_eq!(rig.vm(101).host, "pve3");
    assert_eq!(rig.get("/cluster/ha/groups").await[0]["restricted"], 1);
    rig.call("DELETE", "/cluster/ha/groups/only3", &[])
        .await
        .fails(500, "used by service 'vm:101'");
}
