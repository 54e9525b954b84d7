//! Proxmox at its own work, or half dead. kedge waits quietly, and stays quick.

use std::time::Duration;

use kedge_model::{EventKind, FindingKind};
use kedge_sim::{DisarmMode, Fault, Foreign, Pve, TaskKind};
use tokio::time::{Instant, sleep};

use super::Lab;
use super::hosts::{SITE, assert_has, bare, templates};
use super::lab::{
    CLUSTER, HOUR, MINUTE, assert_finds, assert_waits, destructive, interactive, vmid,
};

fn alerts(lab: &Lab) -> usize {
    let events = lab.events().into_iter();
    events
        .filter(|event| {
            matches!(
                event.what,
                EventKind::Alert { .. } | EventKind::Failed { .. }
            )
        })
        .count()
}

async fn with_vm(keys: &str) -> Lab {
    let mut lab = Lab::without_cluster(bare(Pve::V9));
    lab.share(&format!(
        "vms: {{a: {{vmid: 301, image: IMAGE, host: pve1, memory: 1024, {keys}}}}}"
    ));
    lab.build().await
}

#[tokio::test(start_paused = true)]
async fn a_backup_or_snapshot_is_waited_for_and_is_news_only_after_hours() {
    let start = Lab::built().await.freezer()();
    let (vmid, seconds) = (vmid("demo-w1"), Some(300));
    for fault in [
        Fault::BackupRuns { vmid, seconds },
        Fault::SnapshotRuns { vmid, seconds },
    ] {
        let mut lab = start.thaw();
        let before = alerts(&lab);
        lab.inject(fault);
        lab.change(CLUSTER, "memory: 8192", "memory: 6144");
        lab.converge().await;
        assert_eq!(alerts(&lab), before, "{}", lab.transcript());
    }
    let mut lab = start.thaw();
    lab.interval = MINUTE * 20;
    let lab = lab.watched().await;
    lab.inject(Fault::BackupRuns {
        vmid,
        seconds: None,
    });
    assert_eq!(lab.wait(HOUR * 5).await.findings.len(), 0);
    assert_finds(
        &lab.wait(HOUR * 2).await,
        FindingKind::Notice,
        &["has had it for over 6h"],
    );
}

#[tokio::test(start_paused = true)]
async fn a_restore_is_waited_for_with_or_without_its_lock() {
    let start = Lab::built().await.freezer()();
    for locked in [false, true] {
        let mut lab = start.thaw().watched().await;
        let (writes, before) = (lab.writes(), alerts(&lab));
        lab.inject(Fault::RestoreRuns {
            vmid: vmid("demo-cp2"),
            locked,
            seconds: Some(1200),
        });
        let report = lab.wait(MINUTE * 15).await;
        assert_waits(&report, "being restored");
        assert_eq!(
            (report.changes.len(), report.findings.len()),
            (1, 0),
            "{report:#?}"
        );
        assert_eq!(alerts(&lab), before, "{}", lab.transcript());
        lab.settle().await;
        assert_eq!(lab.writes(), writes);
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_has_served_is_never_said_to_be_destroyed() {
    let start = Lab::built().await.freezer()();
    for lock in ["create", "clone"] {
        let mut lab = start.thaw();
        lab.root_on("demo-w1", "PUT", "/config", &[("lock", lock)]);
        let report = lab.plan().await;
        assert_finds(
            &report,
            FindingKind::Refused,
            &["a restore was interrupted", "qm unlock"],
        );
        assert!(!format!("{report:?}").contains("qm destroy"));
    }
}

#[tokio::test(start_paused = true)]
async fn damaged_notes_are_named_as_the_cause() {
    let mut lab = with_vm("storage: ceph").await;
    let notes = lab.named("a").1.config["description"].clone();
    lab.root_on_vm(
        "a",
        "PUT",
        "/config",
        &[("description", &notes[..notes.len() - 5])],
    );
    assert_finds(
        &lab.plan().await,
        FindingKind::Refused,
        &["is damaged", "restore the line"],
    );
    lab.root_on_vm("a", "PUT", "/config", &[("description", &notes)]);
    assert!(lab.plan().await.in_sync);
}

#[tokio::test(start_paused = true)]
async fn a_sick_endpoint_is_passed_over() {
    let start = with_vm("storage: ceph").await.freezer()();
    for status in [401, 500, 502, 595, 596] {
        let mut lab = start.thaw();
        // It is also the first endpoint.
        lab.root_on_vm(
            "a",
            "POST",
            "/migrate",
            &[("target", "pve2"), ("online", "1")],
        );
        sleep(MINUTE).await;
        lab.inject(Fault::EndpointFails {
            host: "pve1".into(),
            status,
            seconds: None,
        });
        let began = Instant::now();
        let report = lab.plan().await;
        assert!(report.in_sync, "{status}: {report:#?}");
        assert!(began.elapsed() < Duration::from_secs(15), "{status}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_host_that_hangs_costs_a_pass_one_timeout() {
    let mut lab = with_vm("storage: ceph").await;
    for vmid in 500..540 {
        lab.root("POST", "/nodes/pve3/qemu", &[("vmid", &vmid.to_string())]);
        lab.sim.declare_foreign(Foreign::Vm(vmid));
    }
    sleep(MINUTE).await;
    lab.inject(Fault::HostHangs {
        host: "pve3".into(),
        status: 596,
        seconds: None,
    });
    let began = Instant::now();
    assert!(lab.plan().await.in_sync);
    assert!(
        began.elapsed() < Duration::from_secs(40),
        "{:?}",
        began.elapsed()
    );
}

#[tokio::test(start_paused = true)]
async fn no_vm_is_power_cycled_while_ha_would_not_start_it() {
    let mut lab = Lab::built().await.watched().await;
    lab.inject(Fault::HaDisarmed {
        mode: DisarmMode::Freeze,
        seconds: None,
    });
    sleep(MINUTE).await;
    let writes = lab.writes();
    lab.change(CLUSTER, "memory: 8192", "memory: 6144");
    assert_waits(&lab.wait(MINUTE * 20).await, "HA is frozen");
    assert_eq!(lab.writes(), writes);
    lab.root("POST", "/cluster/ha/status/arm-ha", &[]);
    lab.settle().await;
    assert_eq!(lab.reboots(), [0, 0, 0, 1, 0]);
}

#[tokio::test(start_paused = true)]
async fn kedge_starts_a_vm_that_a_disarmed_ha_ignores() {
    let mut lab = with_vm("storage: ceph, ha: true").await;
    lab.inject(Fault::HaDisarmed {
        mode: DisarmMode::Ignore,
        seconds: None,
    });
    sleep(MINUTE).await;
    lab.root_on_vm("a", "POST", "/status/stop", &[]);
    sleep(MINUTE).await;
    lab.converge().await;
    assert!(lab.named("a").1.running);
}

#[tokio::test(start_paused = true)]
async fn a_paused_vm_is_not_in_sync_until_its_hint_is_followed() {
    let mut lab = with_vm("storage: ceph").await;
    lab.inject(Fault::VmPaused {
        vmid: 301,
        io_error: false,
        seconds: None,
    });
    sleep(MINUTE).await;
    let report = lab.apply(interactive()).await;
    assert!(!report.in_sync);
    assert_finds(
        &report,
        FindingKind::Notice,
        &["is paused", "qm resume 301"],
    );
    lab.root_on_vm("a", "POST", "/status/resume", &[]);
    sleep(MINUTE).await;
    assert!(lab.plan().await.in_sync);
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_has_just_been_paused_is_power_cycled_as_soon_as_it_runs() {
    let mut lab = with_vm("storage: ceph").await.watched().await;
    lab.inject(Fault::VmPaused {
        vmid: 301,
        io_error: false,
        seconds: Some(60),
    });
    lab.change(SITE, "memory: 1024", "memory: 2048");
    let has_it = |lab: &Lab| lab.named("a").1.config["memory"] == "2048";
    assert!(lab.within(MINUTE * 4, has_it).await, "{}", lab.transcript());
}

#[tokio::test(start_paused = true)]
async fn a_disk_holder_is_neither_started_by_a_backup_nor_migrated() {
    let mut lab =
        with_vm("storage: ceph, disks: {scsi1: {size: 4, keep: true, storage: local-lvm}}").await;
    let (holder, vm) = lab.named("a-disks");
    assert_has(&vm, "ide2", "cdrom");
    lab.root_on_vm("a-disks", "PUT", "/config", &[("ide2", "none,media=cdrom")]);
    lab.converge().await;
    assert_has(&lab.named("a-disks").1, "ide2", "cdrom");

    // As an earlier kedge made it.
    lab.root_on_vm("a-disks", "PUT", "/config", &[("protection", "0")]);
    let exposed = vm.config["scsi1"].replace(",backup=0", "");
    let notes = vm.config["description"].replace(r#","disks":["scsi1"]"#, "");
    assert!(exposed != vm.config["scsi1"] && notes != vm.config["description"]);
    lab.root_on_vm(
        "a-disks",
        "PUT",
        "/config",
        &[
            ("scsi1", &exposed),
            ("description", &notes),
            ("delete", "ide2"),
        ],
    );
    lab.root_on_vm("a-disks", "PUT", "/config", &[("protection", "1")]);
    lab.converge().await;

    lab.inject(Fault::BackupRuns {
        vmid: holder,
        seconds: Some(120),
    });
    sleep(MINUTE).await;
    assert!(!lab.named("a-disks").1.running);
    sleep(MINUTE * 2).await;
    lab.inject(Fault::BulkMigration {
        host: "pve1".into(),
        target: "pve2".into(),
    });
    sleep(MINUTE * 2).await;
    assert_eq!(lab.named("a-disks").1.host, "pve1");
    assert!(!lab.named("a").1.config["scsi1"].contains("backup=0"));
}

#[tokio::test(start_paused = true)]
async fn a_template_that_was_migrated_off_its_host_is_named() {
    let mut lab = with_vm("storage: local-lvm").await;
    lab.inject(Fault::BulkMigration {
        host: "pve1".into(),
        target: "pve2".into(),
    });
    sleep(MINUTE * 2).await;
    let second = "{b: {vmid: 302, image: IMAGE, host: pve1, storage: local-lvm}, a: {vmid: 301, image: IMAGE, host: pve1, storage: local-lvm}}";
    lab.share(&format!("vms: {second}"));
    let report = lab.apply(interactive()).await;
    assert_finds(
        &report,
        FindingKind::Refused,
        &["is on pve2", "delete it, and kedge builds another"],
    );

    let template = templates(&lab.world())[0].config["name"].clone();
    lab.root_on_vm(&template, "DELETE", "", &[]);
    sleep(MINUTE).await;
    lab.converge_with(destructive()).await;
}

#[tokio::test(start_paused = true)]
async fn hosts_that_lack_ceph_a_working_storage_or_the_cpus_are_passed_over() {
    let mut lab = Lab::without_cluster(bare(Pve::V9));
    lab.inject(Fault::CephMissing {
        host: "pve1".into(),
        seconds: None,
    });
    lab.inject(Fault::SmallHost {
        host: "pve1".into(),
        cpus: 2,
        memory_gib: 4096,
    });
    for host in ["pve2", "pve3"] {
        lab.inject(Fault::StorageInactive {
            host: host.into(),
            storage: "local-lvm".into(),
            seconds: None,
        });
    }
    sleep(MINUTE).await;
    lab.share("cephPools: {fast: {}}\nvms: {a: {image: IMAGE, storage: local-lvm, cores: 4}}");
    lab.converge().await;
    assert_eq!(lab.named("a").1.host, "pve4");
    assert!(lab.world().ceph_pools.contains_key("fast"));

    lab.share("vms: {b: {image: IMAGE, host: pve2, storage: local-lvm}}");
    assert_finds(
        &lab.plan().await,
        FindingKind::Refused,
        &["local-lvm is not active on pve2"],
    );
}

#[tokio::test(start_paused = true)]
async fn a_task_that_hangs_is_named_until_it_ends() {
    let mut lab = Lab::without_cluster(bare(Pve::V9));
    lab.inject(Fault::TasksHang {
        kind: TaskKind::Download,
        seconds: Some(1200),
    });
    lab.share("vms: {a: {image: IMAGE, host: pve1, storage: ceph}}");
    lab.start();
    assert_eq!(lab.wait(MINUTE * 5).await.findings.len(), 0);
    assert_finds(
        &lab.wait(MINUTE * 10).await,
        FindingKind::Notice,
        &["waiting long", ":download:"],
    );
    lab.settle().await;
    assert_eq!(lab.wait(MINUTE * 2).await.findings.len(), 0);
}

#[tokio::test(start_paused = true)]
async fn staged_prefix_lists_and_route_maps_hold_an_sdn_apply_back() {
    for (fault, words) in [
        (Fault::PrefixListStaged, "a prefix list"),
        (Fault::RouteMapStaged, "a route map"),
    ] {
        let mut lab = Lab::without_cluster(bare(Pve::V9));
        lab.inject(fault);
        lab.share("sdn: {zones: {lan: {type: simple}}}");
        assert_waits(&lab.apply(interactive()).await, words);
        assert_eq!(lab.writes(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn the_plan_warns_of_ha_on_local_storage_and_of_new_host_keys() {
    let mut lab = with_vm("storage: local-lvm").await;
    lab.change(SITE, "memory: 1024", "memory: 1024, ha: true, user: ops");
    let report = lab.plan().await;
    assert_finds(&report, FindingKind::Notice, &["local-lvm is not shared"]);
    assert_finds(&report, FindingKind::Notice, &["new SSH host keys"]);
    lab.converge().await;
    assert_has(&lab.named("a").1, "ciuser", "ops");
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_a_migration_has_left_locked_is_alerted_on_at_once() {
    use kedge_sim::Fault;
    let built = Lab::on_hosts(4, 4, super::maintenance::KINDS[1]).build();
    let start = built.await.freezer()();
    let host = "pve4".into();
    for fault in [
        None,
        Some(Fault::HostDown { host }),
        Some(Fault::QuorumLost),
    ] {
        let lab = start.thaw().watched().await;
        let to = [("target", "pve1"), ("online", "1")];
        lab.root_on("demo-w1", "POST", "/migrate", &to);
        lab.until(|lab| lab.vm("demo-w1").config.contains_key("lock"))
            .await;
        let is_cut_short = fault.map(|fault| lab.inject(fault)).is_some();
        lab.wait(MINUTE).await;
        lab.inject(Fault::Clear);
        lab.wait(MINUTE * 3).await;
        let said = lab.transcript();
        assert_eq!(said.contains("qm unlock 5001021"), is_cut_short, "{said}");
    }
}
