//! Power and migration without HA, and what the guest makes of them.

use kedge_sim::Refusal;
use kedge_sim::guests::Mode;

use super::rig::{Rig, pass};

#[tokio::test(start_paused = true)]
async fn a_started_vm_is_a_talos_node_in_maintenance_mode() {
    let rig = Rig::new();
    let dial = || {
        rig.sim
            .dial(([127, 1, 1, 101], 50000).into(), None)
            .map(|session| session.authority())
    };
    assert_eq!(dial(), Err(Refusal::NoRoute));
    rig.boot(101, "pve2").await;
    assert_eq!((rig.guest(101).mode, dial()), (Mode::Maintenance, Ok(None)));
    assert_eq!(
        format!("uuid={}", rig.guest(101).hardware.uuid),
        rig.vm(101).config["smbios1"]
    );
    assert_eq!(
        rig.run("POST", 101, "status/start", &[]).await,
        "VM 101 already running"
    );
    rig.on_vm("DELETE", 101, "", &[])
        .await
        .fails(500, "is running");
    assert_eq!(rig.run("POST", 101, "status/stop", &[]).await, "OK");
    assert_eq!(
        (rig.guest(101).mode, dial()),
        (Mode::Off, Err(Refusal::NoRoute))
    );
    assert_eq!(rig.run("DELETE", 101, "", &[]).await, "OK");
    assert!(rig.sim.inspect().guests.nodes.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_start_fails_in_its_task() {
    let rig = Rig::new();
    assert!(
        rig.run("POST", 9100, "status/start", &[])
            .await
            .contains("template")
    );
    rig.build(101, "pve1").await;
    rig.set(101, &[("ipconfig0", "ip=198.51.100.11/24")])
        .await
        .data();
    assert!(
        rig.run("POST", 101, "status/start", &[])
            .await
            .contains("refuses 198.51.100.11")
    );
    rig.set(101, &[("net0", "virtio,bridge=nowhere")])
        .await
        .data();
    assert_eq!(
        rig.run("POST", 101, "status/start", &[]).await,
        "bridge 'nowhere' does not exist"
    );
    assert!(!rig.vm(101).running);
}

#[tokio::test(start_paused = true)]
async fn a_vm_can_run_without_an_answering_guest() {
    for change in [
        ("delete", "cpu"),
        ("delete", "ide2"),
        ("net0", "virtio,bridge=vmbr0"),
        ("boot", "order=net0"),
    ] {
        let rig = Rig::new();
        rig.build(101, "pve1").await;
        rig.set(101, &[change]).await.data();
        assert_eq!(rig.run("POST", 101, "status/start", &[]).await, "OK");
        pass(60).await;
        assert_eq!(
            rig.sim.dial(([127, 1, 1, 101], 50000).into(), None).err(),
            Some(Refusal::NoRoute),
            "{change:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_reboot_through_proxmox_applies_what_is_pending() {
    let rig = Rig::new();
    rig.boot(101, "pve1").await;
    rig.set(101, &[("cores", "4")]).await.data();
    rig.sim
        .with_guests(|guests, now| guests.person_reboots("vm101", now))
        .unwrap();
    pass(120).await;
    assert_eq!(
        (
            rig.sim.stats().reboots["vm101"],
            rig.guest(101).hardware.cores,
            rig.vm(101).pending.len()
        ),
        (1, 1, 1)
    );
    assert_eq!(rig.run("POST", 101, "status/reboot", &[]).await, "OK");
    assert!(!rig.vm(101).running, "the task ends at the shutdown");
    pass(60).await;
    assert_eq!(
        (
            rig.sim.stats().reboots["vm101"],
            rig.guest(101).hardware.cores,
            rig.vm(101).pending.len()
        ),
        (2, 4, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn the_cluster_list_lags_behind_the_vms_own_status() {
    let rig = Rig::new();
    rig.build(101, "pve1").await;
    assert_eq!(rig.run("POST", 101, "status/start", &[]).await, "OK");
    assert_eq!(
        rig.get("/nodes/pve1/qemu/101/status/current").await["status"],
        "running"
    );
    assert_eq!(rig.listed(101).await["status"], "stopped");
    pass(10).await;
    assert_eq!(rig.listed(101).await["status"], "running");
}

#[tokio::test(start_paused = true)]
async fn a_live_migration_needs_consent_and_keeps_the_guest_running() {
    let rig = Rig::new();
    rig.boot(101, "pve1").await;
    rig.set(101, &[("scsi1", "local-lvm:1"), ("cores", "2")])
        .await
        .data();
    let boot_id = rig.guest(101).boot_id;
    let form = [
        ("target", "pve2"),
        ("online", "1"),
        ("with-local-disks", "1"),
    ];
    rig.on_vm("POST", 101, "migrate", &[("target", "pve1")])
        .await
        .fails(400, "local node");
    rig.on_vm("POST", 101, "migrate", &form[..1])
        .await
        .fails(500, "without --online");
    assert!(
        rig.log_of("POST", 101, "migrate", &form[..2])
            .await
            .contains("local disks")
    );
    let upid = rig.on_vm("POST", 101, "migrate", &form).await.data();
    pass(3).await;
    rig.set(101, &[("onboot", "1")])
        .await
        .fails(500, "VM is locked (migrate)");
    assert_eq!(rig.exit_status(upid).await, "OK");
    assert_eq!(
        (
            &*rig.vm(101).host,
            rig.vm(101).pending.len(),
            rig.guest(101).boot_id
        ),
        ("pve2", 1, boot_id)
    );
    assert_eq!(
        rig.sim.inspect().volumes["local-lvm:vm-101-disk-0"]
            .host
            .as_deref(),
        Some("pve2")
    );
}
