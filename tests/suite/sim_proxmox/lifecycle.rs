//! Proxmox at its own work, held as faults.

use kedge_sim::{DisarmMode, Fault, TaskKind};
use serde_json::json;

use super::rig::{Rig, pass};

const STATUS: &str = "/nodes/pve1/qemu/101/status/current";

#[tokio::test(start_paused = true)]
async fn a_backup_starts_a_paused_qemu_only_if_there_is_a_disk_to_back_up() {
    for (option, status) in [("", "prelaunch"), (",backup=0", "stopped")] {
        let rig = Rig::new();
        rig.build(101, "pve1").await;
        rig.set(101, &[("scsi0", &format!("ceph:vm-101-disk-0{option}"))])
            .await
            .data();
        rig.inject(Fault::BackupRuns {
            vmid: 101,
            seconds: Some(600),
        });
        pass(590).await;
        assert_eq!(rig.listed(101).await["status"], status);
        assert_eq!(rig.active_tasks("pve1").await, ["vzdump"]);
        rig.set(101, &[("onboot", "1")])
            .await
            .fails(500, "VM is locked (backup)");
        assert!(rig.sim.inspect().guests.nodes.is_empty());
        pass(10).await;
        assert!(!rig.vm(101).running && !rig.vm(101).config.contains_key("lock"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_or_a_migration_holds_its_lock_until_cleared() {
    let migration = Fault::MigrationRuns {
        vmid: 101,
        target: "pve2".into(),
        seconds: None,
    };
    let snapshot = Fault::SnapshotRuns {
        vmid: 101,
        seconds: None,
    };
    for (fault, lock, host) in [
        (migration, "migrate", "pve2"),
        (snapshot, "snapshot", "pve1"),
    ] {
        let rig = Rig::new();
        rig.boot(101, "pve1").await;
        rig.inject(fault);
        pass(3600).await;
        assert_eq!(rig.vm(101).config["lock"], lock);
        rig.inject(Fault::Clear);
        let vm = rig.vm(101);
        assert_eq!(
            (vm.config.get("lock"), &*vm.host, vm.running),
            (None, host, true)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_restore_shows_as_a_stub_or_a_lock_and_gives_a_new_generation() {
    for locked in [false, true] {
        let rig = Rig::new();
        rig.manage(&["pve1"]).await;
        let mut before = rig.vm(101).config;
        rig.inject(Fault::RestoreRuns {
            vmid: 101,
            locked,
            seconds: None,
        });
        pass(300).await;
        assert_eq!(rig.active_tasks("pve1").await, ["qmrestore"]);
        let edit = rig.set(101, &[("onboot", "1")]).await;
        if locked {
            edit.fails(500, "VM is locked (create)");
        } else {
            edit.fails(500, "lock-101.conf' - got timeout");
            assert_eq!(json!(rig.vm(101).config), json!({"memory": "128"}));
        }
        rig.inject(Fault::Clear);
        pass(60).await;
        let mut after = rig.vm(101);
        assert_ne!(after.config.remove("vmgenid"), before.remove("vmgenid"));
        assert_eq!((after.config, after.running), (before, true));
    }
}

#[tokio::test(start_paused = true)]
async fn a_destroyed_vm_comes_back_from_its_backup_with_its_disk() {
    let rig = Rig::new();
    rig.boot(101, "pve1").await;
    let uuid = rig.guest(101).hardware.uuid;
    rig.as_root("POST", "/nodes/pve1/vzdump", &[("vmid", "101")])
        .await;
    rig.as_root("POST", "/nodes/pve1/qemu/101/status/stop", &[])
        .await;
    rig.as_root("DELETE", "/nodes/pve1/qemu/101", &[]).await;
    let backups = rig
        .get("/nodes/pve1/storage/local/content?content=backup")
        .await;
    let form = [
        ("vmid", "101"),
        ("archive", backups[0]["volid"].as_str().unwrap()),
        ("start", "1"),
    ];
    rig.as_root("POST", "/nodes/pve1/qemu", &form).await;
    pass(60).await;
    assert_eq!(rig.guest(101).hardware.uuid, uuid);
    // A fresh disk's first boot would not count.
    assert_eq!(rig.sim.stats().reboots["vm101"], 1);
}

#[tokio::test(start_paused = true)]
async fn a_bulk_migration_takes_a_stopped_vms_volume_from_under_its_borrower() {
    let rig = Rig::new();
    rig.as_root(
        "POST",
        "/nodes/pve1/qemu",
        &[
            ("vmid", "200"),
            ("scsi0", "local-lvm:1"),
            ("protection", "1"),
        ],
    )
    .await;
    rig.boot(101, "pve1").await;
    rig.set(101, &[("scsi1", "local-lvm:vm-200-disk-0")])
        .await
        .data();
    rig.inject(Fault::BulkMigration {
        host: "pve1".into(),
        target: "pve2".into(),
    });
    pass(20).await;
    assert_eq!(
        [101, 200, 9100].map(|vmid| rig.vm(vmid).host),
        ["pve1", "pve2", "pve2"]
    );
    rig.run("POST", 101, "status/stop", &[]).await;
    assert_eq!(
        rig.run("POST", 101, "status/start", &[]).await,
        "volume 'local-lvm:vm-200-disk-0' does not exist"
    );
}

#[tokio::test(start_paused = true)]
async fn a_reboot_leaves_a_frozen_vm_off_until_ha_is_armed_again() {
    for (mode, state, comes_back) in [
        (DisarmMode::Freeze, "freeze", false),
        (DisarmMode::Ignore, "started", true),
    ] {
        let rig = Rig::new();
        rig.manage(&["pve1"]).await;
        rig.inject(Fault::HaDisarmed {
            mode,
            seconds: Some(600),
        });
        let status = rig.get("/cluster/ha/status/manager_status").await["manager_status"].take();
        assert_eq!(status["disarm"], json!({"mode": mode, "state": "disarmed"}));
        assert_eq!(status["service_status"]["vm:101"]["state"], state);
        assert_eq!(rig.run("POST", 101, "status/reboot", &[]).await, "OK");
        pass(300).await;
        assert_eq!(rig.vm(101).running, comes_back);
        pass(360).await;
        assert!(rig.vm(101).running);
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_an_io_error_has_stopped_counts_as_running_on_its_host() {
    let rig = Rig::new();
    rig.boot(101, "pve1").await;
    let answers = || rig.sim.dial(([127, 1, 1, 101], 50000).into(), None).is_ok();
    rig.inject(Fault::VmPaused {
        vmid: 101,
        io_error: true,
        seconds: Some(100),
    });
    pass(10).await;
    let status = rig.get(STATUS).await;
    assert_eq!(
        [&status["status"], &status["qmpstatus"]],
        ["running", "io-error"]
    );
    assert_eq!(
        (&rig.listed(101).await["status"], answers()),
        (&json!("io-error"), false)
    );
    assert!(
        rig.run("POST", 101, "status/reboot", &[])
            .await
            .contains("got timeout")
    );
    pass(100).await;
    assert!(answers() && rig.sim.stats().reboots.values().all(|count| *count == 0));
}

#[tokio::test(start_paused = true)]
async fn a_hanging_task_ends_only_when_it_is_stopped() {
    let rig = Rig::new();
    rig.inject(Fault::TasksHang {
        kind: TaskKind::Clone,
        seconds: None,
    });
    let upid = rig.begin_clone(101, &[("full", "1")]).await.data();
    pass(86_400).await;
    assert_eq!(rig.active_tasks("pve1").await, ["qmclone"]);
    rig.call(
        "DELETE",
        &format!("/nodes/pve1/tasks/{}", upid.as_str().unwrap()),
        &[],
    )
    .await
    .data();
    assert_eq!(
        rig.exit_status(upid).await,
        "clone failed: received interrupt"
    );
    assert!(rig.volumes_of(101).is_empty());
}
