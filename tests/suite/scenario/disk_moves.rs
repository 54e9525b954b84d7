//! A changed `storage` moves the disks.

use kedge_model::{Action, FindingKind};
use kedge_sim::{Fault, GuestFault, Pve, Settings, TaskKind};

use super::Lab;
use super::crashes::survives_every_kill;
use super::hosts::SITE;
use super::lab::{CLUSTER, MINUTE, assert_finds, assert_waits, interactive, vmid};
use super::maintenance::KINDS;

impl Lab {
    /// A second shared storage, `fast`.
    pub fn add_storage(&self) {
        let pool = [("name", "fast"), ("add_storages", "1")];
        self.root("POST", "/nodes/pve1/ceph/pool", &pool);
    }

    /// Of the volumes that a VM owns, attached or not.
    pub fn storages_of(&self, vmid: u32) -> Vec<String> {
        let volumes = self.world().volumes.into_iter();
        let own = volumes.filter(|(_, volume)| volume.owner == vmid);
        own.map(|(id, _)| id.split(':').next().unwrap().into())
            .collect()
    }
}

async fn with_worker(vm: &str, kind: (Pve, bool)) -> Lab {
    let mut lab = Lab::on_hosts(3, 2, kind);
    lab.add_storage();
    lab.change(CLUSTER, "memory: 8192", vm);
    lab.build().await
}

#[tokio::test(start_paused = true)]
async fn the_disks_move_one_node_at_a_time_without_a_reboot() {
    let vm = "uefi: true, tpm: true, disks: {scsi1: 4, scsi2: {size: 1, storage: local-lvm}}";
    let mut lab = with_worker(vm, KINDS[0]).await;
    lab.root_on("demo-w1", "PUT", "/config", &[("scsi7", "ceph:1")]);
    lab.change(CLUSTER, "storage: ceph", "storage: fast");
    lab.converge().await;
    assert_eq!(
        lab.order_of(Action::Move),
        ["vm demo-cp1 (5001011)", "vm demo-w1 (5001021)"]
    );
    assert_eq!(lab.storages_of(vmid("demo-cp1")), ["fast", "fast"]);
    // The TPM's state and the undeclared disk stay.
    assert_eq!(
        lab.storages_of(vmid("demo-w1")),
        ["ceph", "ceph", "fast", "fast", "fast", "fast", "local-lvm"]
    );
    assert_finds(
        &lab.plan().await,
        FindingKind::Notice,
        &["its TPM state is on ceph", "qm disk move"],
    );
    assert_eq!(lab.reboots(), [0, 0]);

    // It still boots, and with its address.
    lab.change(CLUSTER, "uefi: true", "memory: 6144, uefi: true");
    lab.converge().await;
}

#[tokio::test(start_paused = true)]
async fn a_move_survives_every_kill() {
    for kind in KINDS {
        let mut lab = with_worker("memory: 8192", kind).await;
        lab.change(CLUSTER, "memory: 8192", "memory: 8192, storage: fast");
        survives_every_kill(lab).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_revert_brings_back_what_has_moved() {
    let mut lab = with_worker("disks: {scsi1: 4}", KINDS[1])
        .await
        .watched()
        .await;
    lab.change(
        CLUSTER,
        "disks: {scsi1: 4}",
        "storage: fast, disks: {scsi1: 4}",
    );
    lab.until(|lab| lab.vm("demo-w1").config["scsi0"].starts_with("fast:"))
        .await;
    lab.change(CLUSTER, "storage: fast, ", "");
    lab.settle().await;
    assert_eq!(lab.storages_of(vmid("demo-w1")), ["ceph"; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_move_waits_for_the_window_and_stops_at_a_node_that_it_breaks() {
    let lab = Lab::on_hosts(3, 3, KINDS[0]);
    lab.add_storage();
    let mut lab = lab.build().await.watched().await;
    lab.policy("window: {start: '30 12 * * *', duration: 4h}");
    lab.change(CLUSTER, "storage: ceph", "storage: fast");
    assert_waits(&lab.wait(MINUTE).await, "the window opens");
    lab.inject(Fault::FailTasks {
        kind: TaskKind::MoveDisk,
        count: 1,
    });
    lab.until(|lab| lab.storages_of(vmid("demo-cp1")) == ["fast", "fast"])
        .await;
    lab.inject(GuestFault::NodeUnreachable {
        node: "demo-cp1".into(),
    });
    assert_waits(&lab.wait(MINUTE * 20).await, "demo-cp1 does not answer");
    assert_eq!(lab.storages_of(vmid("demo-cp2")), ["ceph", "ceph"]);
    lab.inject(Fault::Clear);
    lab.settle().await;
}

#[tokio::test(start_paused = true)]
async fn what_proxmox_could_not_move_is_refused_before_anything_moves() {
    let frozen = with_worker("disks: {scsi1: 3000}", KINDS[1])
        .await
        .freezer()();
    for (storage, has_snapshot, words) in [
        ("fast", true, "it has a snapshot"),
        ("local-lvm", false, "local-lvm has 2048 GiB free"),
        ("local", false, "takes no `images`"),
        ("fats", false, "has no storage fats"),
    ] {
        let mut lab = frozen.thaw();
        if has_snapshot {
            lab.root_on("demo-w1", "POST", "/snapshot", &[("snapname", "before")]);
            tokio::time::sleep(MINUTE).await;
        }
        let writes = lab.writes();
        lab.change(CLUSTER, "disks:", &format!("storage: {storage}, disks:"));
        assert_finds(
            &lab.apply(interactive()).await,
            FindingKind::Refused,
            &[words],
        );
        assert_eq!(lab.writes(), writes);
    }
}

#[tokio::test(start_paused = true)]
async fn a_disk_that_a_person_has_moved_is_not_moved_back_unasked() {
    let mut lab = with_worker("disks: {scsi1: 4}", KINDS[1]).await;
    for disk in ["scsi0", "scsi1"] {
        lab.root_on(
            "demo-w1",
            "POST",
            "/move_disk",
            &[("disk", disk), ("storage", "fast"), ("delete", "1")],
        );
        tokio::time::sleep(MINUTE).await;
    }
    let writes = lab.writes();
    let report = lab.apply(interactive()).await;
    assert_waits(&report, "someone has moved the disk by hand");
    assert_finds(
        &report,
        FindingKind::Notice,
        &["its boot disk was moved or restored to fast"],
    );
    assert_eq!(lab.writes(), writes);

    lab.change(CLUSTER, "disks:", "storage: fast, disks:");
    lab.converge().await;
    assert_eq!(lab.storages_of(vmid("demo-w1")), ["fast"; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_plain_vm_moves_all_but_its_kept_disk() {
    let mut lab = Lab::without_cluster(Settings::default());
    lab.add_storage();
    lab.share("vms: {nas: {vmid: 301, image: IMAGE, storage: ceph, user: ops, disks: {scsi1: {size: 4, keep: true}}}}");
    let mut lab = lab.build().await;
    lab.change(SITE, "storage: ceph", "storage: fast");
    assert_finds(
        &lab.plan().await,
        FindingKind::Refused,
        &["a kept disk cannot move"],
    );
    lab.change(SITE, "keep: true", "keep: true, storage: ceph");
    lab.converge().await;
    assert_eq!(lab.storages_of(301), ["fast", "fast"]);
    assert!(lab.named("nas").1.config["scsi1"].starts_with("ceph:"));
}
