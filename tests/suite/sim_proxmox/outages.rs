//! Dead hosts, lost quorum, stale reads and an unreachable API.

use kedge_sim::guests::Mode;
use kedge_sim::{Dropped, Fault, Refusal, Settings};
use serde_json::Value;

use super::rig::{Rig, host_address, pass};

fn down(host: &str) -> Fault {
    Fault::HostDown { host: host.into() }
}

async fn status_row(rig: &Rig, id: &str) -> Value {
    rig.get("/cluster/status")
        .await
        .as_array()
        .unwrap()
        .iter()
        .find(|row| row["id"] == id)
        .cloned()
        .unwrap_or_default()
}

#[tokio::test(start_paused = true)]
async fn a_dead_hosts_vms_look_running_for_five_minutes() {
    let rig = Rig::new();
    rig.boot(101, "pve2").await;
    rig.set(101, &[("onboot", "1")]).await.data();
    rig.inject(down("pve2"));
    assert_eq!(rig.guest(101).mode, Mode::Off);
    assert_eq!(status_row(&rig, "node/pve2").await["online"], 0);
    assert_eq!(
        rig.sim.dial(host_address(2), None).err(),
        Some(Refusal::NoRoute)
    );
    rig.on_vm("GET", 101, "config", &[])
        .await
        .fails(595, "No route to host");
    pass(280).await;
    assert_eq!(rig.listed(101).await["status"], "running");
    pass(40).await;
    let row = rig.listed(101).await;
    assert!(row["status"] == "unknown" && row["name"].is_null(), "{row}");
    rig.inject(Fault::HostUp {
        host: "pve2".into(),
    });
    pass(60).await;
    assert_eq!(rig.guest(101).mode, Mode::Maintenance);
    assert_eq!(
        rig.sim.inject(down("pve9")).unwrap_err().hint.as_deref(),
        Some("use pve1 to pve4")
    );
}

#[tokio::test(start_paused = true)]
async fn ha_recovers_a_vm_after_fencing_if_a_legal_host_is_left() {
    for (hosts, state, host) in [(4, "started", "pve4"), (3, "recovery", "pve3")] {
        let rig = Rig::with(Settings {
            hosts,
            ..Settings::default()
        });
        rig.manage(&["pve1", "pve2", "pve3"]).await;
        rig.add_rule("apart", "negative", "vm:101,vm:102,vm:103")
            .await
            .data();
        rig.inject(down("pve3"));
        pass(90).await;
        assert_eq!(rig.listed(103).await["hastate"], "fence");
        pass(90).await;
        assert_eq!(
            (
                rig.listed(103).await["hastate"].as_str(),
                &*rig.vm(103).host
            ),
            (Some(state), host)
        );
        assert_eq!(rig.vm(103).running, state == "started");
        rig.inject(Fault::Clear);
        pass(60).await;
        assert_eq!((rig.vm(103).running, &*rig.vm(103).host), (true, host));
    }
}

#[tokio::test(start_paused = true)]
async fn without_quorum_reads_succeed_and_writes_fail() {
    for faults in [vec![Fault::QuorumLost], vec![down("pve3"), down("pve4")]] {
        let rig = Rig::new();
        for fault in faults {
            rig.inject(fault);
        }
        assert_eq!(status_row(&rig, "cluster").await["quorate"], 0);
        assert_eq!(rig.listed(9100).await["template"], 1);
        rig.begin_clone(101, &[]).await.fails(500, "no quorum");
        rig.set(9100, &[("cores", "2")])
            .await
            .fails(500, "Permission denied");
        rig.inject(Fault::Clear);
        rig.set(9100, &[("cores", "2")]).await.data();
    }
}

#[tokio::test(start_paused = true)]
async fn a_minute_without_quorum_resets_the_hosts_that_run_ha() {
    let rig = Rig::new();
    rig.manage(&["pve2"]).await;
    rig.boot(110, "pve3").await;
    for (seconds, survives) in [(50, true), (70, false)] {
        rig.inject(Fault::QuorumLost);
        pass(seconds).await;
        assert_eq!((rig.vm(101).running, rig.vm(110).running), (survives, true));
        rig.inject(Fault::QuorumBack);
        pass(200).await;
        assert!(rig.vm(101).running);
    }
    assert_eq!(rig.sim.stats().violations, []);
}

#[tokio::test(start_paused = true)]
async fn a_lone_host_has_no_cluster_row() {
    let rig = Rig::with(Settings {
        hosts: 1,
        ..Settings::default()
    });
    assert!(status_row(&rig, "cluster").await.is_null());
    rig.build(101, "pve1").await;
}

#[tokio::test(start_paused = true)]
async fn stale_reads_miss_a_vm_that_exists() {
    let rig = Rig::new();
    rig.inject(Fault::StaleReads { count: 2 });
    rig.build(101, "pve1").await;
    assert!(rig.listed(101).await.is_null());
    rig.on_vm("GET", 101, "config", &[])
        .await
        .fails(500, "does not exist");
    assert_eq!(rig.listed(101).await["node"], "pve1");
}

#[tokio::test(start_paused = true)]
async fn an_unreachable_api_breaks_connections_and_spares_the_vms() {
    let rig = Rig::new();
    rig.boot(101, "pve1").await;
    let session = rig.sim.dial(host_address(1), None).unwrap();
    assert_eq!(session.authority().as_deref(), Some(&*rig.sim.proxmox_ca()));
    rig.inject(Fault::ApiUnreachable {
        host: Some("pve1".into()),
    });
    assert_eq!(
        rig.sim.dial(host_address(1), None).err(),
        Some(Refusal::Closed)
    );
    assert_eq!(
        rig.get("/nodes/pve1/qemu/101/status/current").await["status"],
        "running"
    );
    rig.inject(Fault::ApiReachable);
    assert!(rig.sim.dial(host_address(1), None).is_ok());
    let request = rig
        .request("GET", "/version")
        .body(Default::default())
        .unwrap();
    assert_eq!(session.call(request).await.err(), Some(Dropped));
}

#[tokio::test(start_paused = true)]
async fn a_settled_cluster_has_nothing_to_do_for_a_year() {
    let rig = Rig::new();
    rig.manage(&["pve1", "pve2"]).await;
    let before = (rig.sim.inspect(), rig.get("/cluster/log").await);
    pass(400 * 24 * 3600).await;
    assert_eq!((rig.sim.inspect(), rig.get("/cluster/log").await), before);
}
