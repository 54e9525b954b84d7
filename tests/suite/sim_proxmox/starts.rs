//! What Proxmox takes in a config, and refuses only at the start.

use kedge_sim::{Fault, Pve, Settings};

use super::rig::{Rig, pass};

const EXITED: &str = "TASK ERROR: start failed: QEMU exited with code 1";

#[tokio::test(start_paused = true)]
async fn each_failed_start_has_its_reason_in_the_log() {
    for (pve, key, value, reason, has_exited) in [
        (Pve::V9, "cores", "65", "MAX 64 vcpus allowed", false),
        (Pve::V9, "memory", "600000", "Cannot allocate memory", true),
        (
            Pve::V9,
            "hostpci0",
            "mapping=nosuch",
            "mapping not found for 'nosuch'",
            false,
        ),
        (
            Pve::V9,
            "hostpci0",
            "mapping=gpu,pcie=1",
            "q35 machine model",
            false,
        ),
        (
            Pve::V9,
            "hotplug",
            "memory",
            "NUMA needs to be enabled",
            false,
        ),
        (
            Pve::V9,
            "net1",
            "virtio,bridge=vmbr0,mtu=9000",
            "bigger than the bridge MTU '1500'",
            false,
        ),
        (
            Pve::V9,
            "net1",
            "virtio,bridge=vmbr0,mtu=500",
            "smaller than the IP minimum",
            false,
        ),
        (
            Pve::V9,
            "net1",
            "e1000,bridge=nobr",
            "bridge 'nobr' does not exist",
            true,
        ),
        (
            Pve::V8,
            "net1",
            "virtio,bridge=nobr",
            "bridge 'nobr' does not exist",
            true,
        ),
    ] {
        let rig = Rig::with(Settings {
            pve,
            ..Settings::default()
        });
        rig.build(101, "pve1").await;
        rig.set(101, &[(key, value)]).await.data();
        let log = rig.log_of("POST", 101, "status/start", &[]).await;
        assert!(log.contains(reason), "{value}: {log}");
        assert_eq!(
            (log.ends_with(EXITED), rig.vm(101).running),
            (has_exited, false),
            "{log}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_firewall_needs_an_interface_name_of_at_most_15_characters() {
    let rig = Rig::new();
    for (vmid, key, starts) in [
        (485205896, "net9", true),
        (48520589, "net10", true),
        (485205897, "net10", false),
    ] {
        let form = [
            ("vmid", &*vmid.to_string()),
            (key, "virtio,bridge=vmbr0,firewall=1"),
        ];
        rig.as_root("POST", "/nodes/pve1/qemu", &form).await;
        let log = rig.log_of("POST", vmid, "status/start", &[]).await;
        assert_eq!(rig.vm(vmid).running, starts, "{log}");
        assert_eq!(
            log.contains("is too long") && log.ends_with(EXITED),
            !starts,
            "{log}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn ha_retries_a_start_and_then_tries_a_host_where_it_fits() {
    let rig = Rig::new();
    rig.inject(Fault::SmallHost {
        host: "pve1".into(),
        cpus: 2,
        memory_gib: 8,
    });
    rig.build(101, "pve1").await;
    rig.set(101, &[("cores", "4")]).await.data();
    rig.as_root("POST", "/cluster/ha/resources", &[("sid", "vm:101")])
        .await;
    pass(180).await;
    assert_eq!((&*rig.vm(101).host, rig.vm(101).running), ("pve2", true));
    let failed = rig
        .get("/nodes/pve1/tasks?typefilter=qmstart&errors=1")
        .await;
    assert_eq!(failed.as_array().unwrap().len(), 2);
    assert_eq!(
        failed[0]["status"],
        "MAX 2 vcpus allowed per VM on this node"
    );
}
