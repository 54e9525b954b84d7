//! The VMs that cannot simply move.

use std::sync::{Arc, Mutex};

use kedge::demo::Shape;
use kedge_model::FindingKind;
use kedge_sim::{Fault, GuestFault, Pve, Settings};

use super::{KINDS, is_at_rest, listed};
use crate::scenario::Lab;
use crate::scenario::crashes::survives_every_kill;
use crate::scenario::lab::{CLUSTER, MINUTE, assert_finds, assert_waits, interactive, vmid};

#[tokio::test(start_paused = true)]
async fn a_node_with_a_device_a_local_volume_or_no_room_is_stopped_and_stays_on_its_host() {
    let frozen = Lab::on_hosts(3, 2, KINDS[0]).build().await.freezer()();
    type Obstacle<'a> = &'a dyn Fn(&Lab);
    let cases: [(Obstacle, &str); 3] = [
        (
            &|lab| lab.root_on("demo-w1", "PUT", "/config", &[("hostpci0", "mapping=gpu")]),
            "a device of its host (hostpci0)",
        ),
        (
            &|lab| lab.root_on("demo-w1", "PUT", "/config", &[("scsi5", "local-lvm:1")]),
            "the local volume local-lvm:",
        ),
        (
            &|lab| {
                for host in ["pve1", "pve3"] {
                    lab.inject(Fault::SmallHost {
                        host: host.into(),
                        cpus: 8,
                        memory_gib: 6,
                    });
                }
            },
            "pve3 has 6144 MiB free of the 8192",
        ),
    ];
    for (obstruct, why) in cases {
        let mut lab = frozen.thaw();
        lab.root_on(
            "demo-w1",
            "POST",
            "/migrate",
            &[("target", "pve2"), ("online", "1")],
        );
        lab.until(|lab| lab.vm("demo-w1").host == "pve2").await;
        tokio::time::sleep(MINUTE).await;
        obstruct(&lab);
        lab.maintain("pve2");
        let plan = listed(&lab.plan().await);
        assert!(
            plan[0].starts_with("stop node demo-w1") && plan[0].contains(why),
            "{plan:?}"
        );
        assert!(
            is_at_rest(&lab.apply(interactive()).await),
            "{}",
            lab.transcript()
        );

        lab.inject(Fault::HostDown {
            host: "pve2".into(),
        });
        tokio::time::sleep(MINUTE * 6).await;
        // Only its cordon is left to tell why it is down.
        lab.lose_state();
        let report = lab.plan().await;
        assert!(is_at_rest(&report), "{report:#?}\n{}", lab.transcript());
        assert_eq!(lab.vm("demo-w1").host, "pve2");
        lab.inject(Fault::HostUp {
            host: "pve2".into(),
        });
        tokio::time::sleep(MINUTE).await;
        lab.maintain("");
        lab.converge().await;
    }
}

/// At the power button, Talos would evict the pods that the drain has spared.
#[tokio::test(start_paused = true)]
async fn a_shutdown_that_does_not_reach_talos_is_sent_again_before_the_power_button() {
    let mut lab = Lab::on_hosts(3, 5, KINDS[0]).build().await;
    let calls = Arc::new(Mutex::new(Vec::new()));
    let (seen, sim) = (calls.clone(), lab.sim.clone());
    let node = || "demo-cp1".to_owned();
    lab.tap = Some(Arc::new(move |write| {
        let call = write.rsplit('/').next().unwrap();
        if write.starts_with("before") && call.eq_ignore_ascii_case("shutdown") {
            let mut seen = seen.lock().unwrap();
            if seen.is_empty() {
                sim.inject(GuestFault::NodeUnreachable { node: node() })
                    .unwrap();
            }
            seen.push(if call == "Shutdown" {
                "Talos"
            } else {
                "power button"
            });
        } else if call == "Shutdown" {
            sim.inject(GuestFault::NodeReachable { node: node() })
                .unwrap();
        }
    }));
    lab.maintain(&lab.vm("demo-cp1").host);
    lab.start();
    lab.until(|lab| !lab.vm("demo-cp1").running).await;
    assert_eq!(*calls.lock().unwrap(), ["Talos", "Talos", "power button"]);
}

#[tokio::test(start_paused = true)]
async fn a_second_node_that_would_have_to_stop_waits_and_says_what_would_help() {
    let mut lab = Lab::on_hosts(3, 6, KINDS[0]).build().await;
    lab.maintain("pve1");
    let words = "stopping it as well as demo-w1 would pass the limit on nodes down";
    assert_waits(&lab.plan().await, words);
    let left = lab.apply(interactive()).await;
    assert_waits(&left, words);
    assert_waits(&left, "to let demo-w1 move, loosen its HA rules");
    assert!(lab.vm("demo-cp1").running && !lab.vm("demo-w1").running);

    lab.change(CLUSTER, "ha: true", "ha: {rolesApart: false}");
    assert!(
        is_at_rest(&lab.apply_unforeseen_now().await),
        "{}",
        lab.transcript()
    );
    assert!(lab.vm("demo-w1").running && !lab.vm("demo-cp1").running);
    lab.maintain("");
    lab.apply_unforeseen_now().await;
    assert!(lab.node("demo-w1").ready && lab.vm("demo-w1").host == "pve1");
}

#[tokio::test(start_paused = true)]
async fn of_two_hosts_in_maintenance_the_second_waits_where_etcd_would_lose_its_quorum() {
    let mut lab = Lab::on_hosts(3, 3, KINDS[2]).build().await.watched().await;
    lab.maintain("pve1, pve2");
    lab.until(|lab| !lab.vm("demo-cp1").running).await;
    let words = "would cost etcd its quorum; finish with pve1";
    assert_waits(&lab.wait(MINUTE * 5).await, words);
    lab.inject(Fault::HostDown {
        host: "pve1".into(),
    });
    assert_waits(&lab.wait(MINUTE * 5).await, words);
    lab.inject(Fault::HostUp {
        host: "pve1".into(),
    });
    lab.maintain("pve2");
    lab.until_safe("pve2").await;
    assert!(lab.node("demo-cp1").ready);
}

#[tokio::test(start_paused = true)]
async fn a_lone_control_plane_stops_only_with_consent_to_the_downtime() {
    let mut lab = Lab::on_hosts(3, 1, KINDS[1]);
    lab.change(
        CLUSTER,
        "  cores: 2\n",
        "  cores: 2\n  pci: {hostpci0: {mapping: gpu}}\n",
    );
    let mut lab = lab.build().await.watched().await;
    let alarms = lab.alarms();
    lab.maintain("pve1");
    assert_waits(&lab.wait(MINUTE).await, "allowDowntime");
    lab.policy("allowDowntime: true");
    lab.until_safe("pve1").await;
    lab.inject(Fault::HostDown {
        host: "pve1".into(),
    });
    lab.wait(MINUTE * 6).await;
    lab.inject(Fault::HostUp {
        host: "pve1".into(),
    });
    lab.maintain("");
    lab.settle().await;
    assert_eq!(lab.alarms(), alarms);
}

#[tokio::test(start_paused = true)]
async fn ha_does_not_take_a_vm_back_to_the_host_that_its_rule_prefers() {
    let mut lab = Lab::on_hosts(3, 1, KINDS[0]);
    lab.change(
        CLUSTER,
        "ha: true",
        "ha: {rules: {home: {place: [demo-cp1], hosts: [pve1]}}}",
    );
    let mut lab = lab.build().await;
    lab.maintain("pve1");
    survives_every_kill(lab.freezer()().thaw()).await;
    lab.converge().await;
    assert!(
        !lab.within(MINUTE * 3, |lab| lab.vm("demo-cp1").host == "pve1")
            .await
    );
    lab.maintain("");
    lab.converge().await;
    let resource = format!("{:?}", lab.world().ha_resources);
    assert!(
        lab.vm("demo-cp1").host == "pve1" && resource.contains(r#""failback": "1""#),
        "{resource}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_vm_in_a_persons_ha_group_is_left_to_the_ha_manager() {
    let mut lab = Lab::on_hosts(3, 1, KINDS[2]).build().await;
    lab.root(
        "POST",
        "/cluster/ha/groups",
        &[("group", "mine"), ("nodes", "pve1")],
    );
    lab.root(
        "PUT",
        &format!("/cluster/ha/resources/vm:{}", vmid("demo-cp1")),
        &[("group", "mine")],
    );
    lab.maintain("pve1");
    assert_waits(
        &lab.apply(interactive()).await,
        "node-maintenance enable pve1",
    );
}

#[tokio::test(start_paused = true)]
async fn clusters_that_share_a_host_do_not_take_the_same_room() {
    let settings = Settings {
        hosts: 3,
        ..Settings::default()
    };
    let mut lab = Lab::empty_with(
        settings,
        Shape {
            clusters: 2,
            nodes: 1,
        },
    )
    .build()
    .await;
    for (host, memory_gib) in [("pve2", 7), ("pve3", 5)] {
        lab.inject(Fault::SmallHost {
            host: host.into(),
            cpus: 8,
            memory_gib,
        });
    }
    lab.maintain("pve1");
    lab.converge().await;
    let mut hosts = lab.hosts_of_vms();
    hosts.sort();
    // The template stays.
    assert_eq!(hosts, ["pve1", "pve2", "pve3"]);
}

#[tokio::test(start_paused = true)]
async fn plain_vms_move_or_stop_and_survive_every_kill() {
    for (pve, ha) in [(Pve::V9, true), (Pve::V8, false)] {
        let mut lab = Lab::without_cluster(Settings {
            pve,
            ..Settings::default()
        });
        let vm = |storage| format!("{{image: IMAGE, host: pve2, storage: {storage}, ha: {ha}}}");
        lab.share(&format!(
            "vms: {{dns: {}, nas: {}}}",
            vm("ceph"),
            vm("local-lvm")
        ));
        let mut lab = lab.build().await;
        lab.root_on_vm("nas", "PUT", "/config", &[("onboot", "1")]);
        lab.maintain("pve2");
        survives_every_kill(lab.freezer()().thaw()).await;

        let alarms = lab.alarms();
        lab.start();
        lab.until_safe("pve2").await;
        lab.inject(Fault::HostDown {
            host: "pve2".into(),
        });
        assert!(is_at_rest(&lab.wait(MINUTE * 6).await));
        lab.inject(Fault::HostUp {
            host: "pve2".into(),
        });
        lab.wait(MINUTE * 12).await;
        let (dns, nas) = (lab.named("dns").1, lab.named("nas").1);
        assert!(dns.running && dns.host != "pve2" && !nas.running && nas.host == "pve2");
        assert_eq!(lab.alarms(), alarms);
        lab.kill();

        lab.maintain("");
        survives_every_kill(lab.freezer()().thaw()).await;
        lab.converge().await;
        assert_eq!(
            (
                &*lab.named("dns").1.host,
                &*lab.named("nas").1.config["onboot"]
            ),
            ("pve2", "1")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_slip_in_a_hosts_name_is_refused_and_fills_no_host() {
    let mut lab = Lab::on_hosts(3, 4, KINDS[1]).build().await;
    lab.maintain("pve1");
    lab.apply(interactive()).await;
    let writes = lab.writes();
    lab.maintain("pve11");
    let report = lab.apply(interactive()).await;
    assert_finds(&report, FindingKind::Refused, &["no host pve11", "pve1`"]);
    assert_eq!(lab.writes(), writes);
}
