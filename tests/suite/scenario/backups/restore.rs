use std::io::Write;
use std::sync::{Arc, Mutex};

use kedge::backups::Remains;
use kedge::reconcile::Input;
use kedge_base::problem::Problem;
use kedge_io::snapshots::Snapshot;
use kedge_model::{FindingKind, RunOptions};
use kedge_sim::{Fault, GuestFault};

use super::{backed_up, flip_a_bit, plain, with_snapshots};
use crate::scenario::Lab;
use crate::scenario::crashes::after_each;
use crate::scenario::lab::{
    HOUR, MINUTE, NODES, assert_finds, assert_waits, destructive, id_in, interactive,
};

impl Lab {
    /// As `kedge restore` prepares it.
    async fn restoring(&mut self, wanted: Option<&str>, may_erase: bool) -> Result<Input, Problem> {
        let mut input = self.input(RunOptions {
            restore: true,
            ..interactive()
        });
        let remains = Remains::of(&self.context(&self.journal), &input, "demo").await;
        let keys = self.keys.clone();
        let chosen = self.with_backups(async |backups| {
            backups.salvage(&remains).await;
            backups.choose(wanted, &keys).await
        });
        input.recovery = Some(Arc::new(chosen.await?.recovery));
        input.options.discards = (may_erase || remains.ids.is_empty()).then_some(remains.ids);
        Ok(input)
    }

    async fn restore(&mut self, wanted: Option<&str>) {
        let input = self.restoring(wanted, true).await.unwrap();
        let report = self.apply_unforeseen(input).await;
        assert!(report.in_sync, "{report:#?}\n{}", self.transcript());
    }

    fn data(&self) -> u64 {
        self.world().guests.clusters["demo"].data_marker.unwrap()
    }

    async fn assert_is_whole(self) {
        let lab = self.build().await;
        let ready = NODES.map(|node| lab.node(node).ready);
        assert_eq!((lab.members().len(), ready), (3, [true; 5]));
    }

    async fn lose_vms(&self) {
        for node in NODES {
            self.delete_vm(node).await;
        }
    }

    fn stop_vm(&self, node: &str) {
        self.root_on(node, "POST", "/status/stop", &[]);
    }
}

/// Only the repository, the key and S3 are left.
async fn with_everything_gone() -> (Lab, u64) {
    let mut lab = backed_up().await;
    lab.back_up_to_s3("schedule: '30 * * * *'");
    lab.start();
    lab.wait(HOUR * 2).await;
    let data = lab.data();
    lab.lose_state();
    lab.lose_vms().await;
    (lab, data)
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_is_trace_enough_to_stop_a_second_bootstrap() {
    let mut lost = with_snapshots().await;
    lost.lose_vms().await;
    let frozen = lost.freezer()();
    for names_its_bundle in [true, false] {
        let mut lab = frozen.thaw();
        let sealed = lab.sealed_snapshot().unwrap();
        let mut snapshot = lab.snapshots().list("demo").remove(0);
        snapshot.bundle.take_if(|_| !names_its_bundle);
        lab.lose_state();
        let path = lab.snapshots().path("demo", &snapshot).unwrap();
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, sealed).unwrap();
        let input = lab.input(destructive());
        let report = lab.apply_unforeseen(input).await;
        assert_finds(&report, FindingKind::Halted, &["kedge restore demo"]);
        assert_eq!(lab.world().guests.clusters["demo"].bootstraps, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_person_restores_a_cluster_that_lost_its_control_planes() {
    let frozen = with_snapshots().await.freezer()();
    for deleted in [3, 2, 0] {
        let mut lab = frozen.thaw();
        let before = lab.data();
        for node in &NODES[..deleted] {
            lab.delete_vm(node).await;
        }
        for node in NODES[deleted..3].iter().map(ToString::to_string) {
            lab.inject(GuestFault::EtcdDataLost { node });
        }
        let talos_writes = lab.sim.stats().talos.writes;
        lab.start();
        let report = lab.wait(HOUR).await;
        assert_finds(&report, FindingKind::Halted, &["kedge restore demo"]);
        assert_eq!(lab.sim.stats().talos.writes, talos_writes);
        lab.kill();

        let input = lab.restoring(None, false).await.unwrap();
        assert!(lab.apply_input(input).await.in_sync, "{}", lab.transcript());
        assert_eq!(lab.data(), before);
        lab.assert_is_whole().await;
    }
}

#[tokio::test(start_paused = true)]
async fn with_everything_gone_s3_stops_an_empty_cluster_and_brings_back_the_old_one() {
    let (mut lab, before) = with_everything_gone().await;
    let input = lab.input(destructive());
    let report = lab.apply_unforeseen(input).await;
    assert_finds(
        &report,
        FindingKind::Halted,
        &["S3 has", "kedge restore demo"],
    );
    assert_eq!(lab.world().guests.clusters["demo"].bootstraps, 1);
    lab.restore(None).await;
    assert_eq!(lab.data(), before);
    lab.assert_is_whole().await;
}

#[tokio::test(start_paused = true)]
async fn a_first_bootstrap_minds_no_other_bundle_s_snapshots_and_waits_while_s3_is_silent() {
    let mut lab = Lab::empty();
    lab.back_up_to_s3("");
    let foreign = "etcd/home/demo/20261201T000000.000Z-0123456789ab.db.age";
    lab.sim
        .with_s3(|s3| s3.objects.insert(foreign.into(), "".into()));
    let frozen = lab.freezer()();
    lab.converge().await;

    for is_approved in [true, false] {
        let mut lab = frozen.thaw();
        lab.inject(Fault::S3Down);
        lab.start();
        let report = lab.wait(HOUR).await;
        assert_waits(&report, "its snapshots cannot be listed");
        assert!((lab.world().guests.clusters.values()).all(|it| it.bootstraps == 0));
        if is_approved {
            lab.approve(&id_in(&report));
        } else {
            lab.inject(Fault::Clear);
        }
        lab.until(|lab| lab.status().in_sync).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_damaged_snapshot_is_refused_and_an_older_one_is_taken_only_by_name() {
    let (mut lab, _) = with_everything_gone().await;
    let (in_s3, writes) = (lab.in_s3(), lab.writes());
    lab.damage_in_s3(&in_s3[0]);
    let said = lab.restoring(None, true).await.err().unwrap().to_string();
    assert!(
        said.contains("damaged") && said.contains("--snapshot"),
        "{said}"
    );
    assert_eq!(lab.writes(), writes);
    lab.restore(Some(&in_s3[1].file_name())).await;
}

#[tokio::test(start_paused = true)]
async fn the_copy_in_s3_stands_in_for_a_damaged_one_here() {
    let mut lab = backed_up().await;
    lab.back_up_to_s3("");
    let mut lab = lab.watched().await;
    lab.wait(MINUTE * 2).await;
    lab.kill();
    lab.lose_vms().await;
    let damaged = flip_a_bit(&lab.sealed_snapshot().unwrap());
    std::fs::write(lab.newest_snapshot_file(), damaged).unwrap();
    lab.restore(None).await;
}

#[tokio::test(start_paused = true)]
async fn another_cluster_s_snapshot_is_refused_under_any_name_and_in_any_form() {
    let (other, mut lab) = (backed_up().await, backed_up().await);
    let theirs = plain(&other.sealed_snapshot().unwrap(), &other.keys);
    let own_name = lab.newest_snapshot_file();
    for (stored, path) in [
        (theirs.clone(), lab.state_dir.path().join("etcd.db")),
        (uncompressed(&theirs, &lab), own_name),
    ] {
        std::fs::write(&path, stored).unwrap();
        let refusal = lab.restoring(path.to_str(), true).await.err().unwrap();
        assert!(refusal.message.contains("of another cluster"), "{refusal}");
    }
}

/// As format 1 has it.
fn uncompressed(plain: &[u8], lab: &Lab) -> Vec<u8> {
    let mut sealed = kedge_sops::encrypting(&lab.keys.recipients(), Vec::new()).unwrap();
    sealed.write_all(plain).unwrap();
    sealed.finish().unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_of_format_1_restores() {
    let mut lab = backed_up().await;
    let before = lab.data();
    let stored = uncompressed(&plain(&lab.sealed_snapshot().unwrap(), &lab.keys), &lab);
    std::fs::write(lab.newest_snapshot_file(), stored).unwrap();
    lab.lose_vms().await;
    lab.restore(None).await;
    assert_eq!(lab.data(), before);
}

async fn without_quorum() -> (Lab, u64) {
    let lab = backed_up().await;
    let data = lab.data();
    lab.delete_vm("demo-cp1").await;
    lab.inject(GuestFault::NodeHangs {
        node: "demo-cp2".into(),
    });
    tokio::time::sleep(MINUTE * 2).await;
    (lab, data)
}

#[tokio::test(start_paused = true)]
async fn lost_quorum_takes_one_command_and_consent() {
    let (mut lab, before) = without_quorum().await;
    let writes = lab.writes();
    let input = lab.restoring(None, false).await.unwrap();
    assert_waits(&lab.apply_unforeseen(input).await, "--allow-destroy");
    assert_eq!(lab.writes(), writes);
    lab.restore(None).await;
    assert_eq!(lab.data(), before);
    let reasons = lab.snapshots().list("demo").into_iter().map(|it| it.before);
    assert!(reasons.flatten().any(|it| it == Snapshot::SALVAGED));
    lab.assert_is_whole().await;
}

#[tokio::test(start_paused = true)]
async fn a_cluster_that_is_well_or_only_out_of_reach_is_never_erased() {
    let frozen = backed_up().await.freezer()();
    for unreachable in [0, 2, 3] {
        let mut lab = frozen.thaw();
        for node in NODES[..unreachable].iter().map(ToString::to_string) {
            lab.inject(GuestFault::NodeUnreachable { node });
        }
        let (input, writes) = (lab.restoring(None, true).await.unwrap(), lab.writes());
        lab.apply_unforeseen(input).await;
        assert_eq!(lab.writes(), writes, "{}", lab.transcript());
    }
}

#[tokio::test(start_paused = true)]
async fn stopping_the_control_planes_lets_a_cluster_be_rolled_back() {
    let mut lab = backed_up().await;
    NODES[..3].iter().for_each(|node| lab.stop_vm(node));
    tokio::time::sleep(MINUTE * 2).await;
    lab.restore(None).await;
    lab.assert_is_whole().await;
}

/// The operator gives the same command again, and then `apply`, as the first may tell them to.
#[tokio::test(start_paused = true)]
async fn a_restore_survives_every_kill() {
    let (mut lab, before) = without_quorum().await;
    lab.back_up_to_s3("");
    lab.with_backups(async |it| it.copy_to_s3(&Default::default()).await.unwrap())
        .await;
    let (kills, freeze) = (Arc::new(Mutex::new(Vec::new())), lab.freezer());
    let seen = kills.clone();
    lab.tap = Some(Arc::new(move |write| {
        seen.lock().unwrap().push((write, freeze()))
    }));
    lab.restore(None).await;
    let kills = std::mem::take(&mut *kills.lock().unwrap());
    for (mut run, _) in after_each(&kills) {
        run.restore(None).await;
        assert_eq!((run.data(), run.members().len()), (lab.data(), 3));
    }
    assert_eq!(lab.data(), before);
}
