use std::sync::{Arc, Mutex};

use kedge_io::snapshots::Snapshot;
use kedge_model::FindingKind;
use kedge_sim::Fault;

use super::{backed_up, flip_a_bit, opens, scheduled};
use crate::scenario::Lab;
use crate::scenario::lab::{HOUR, MINUTE};

const FOLDER: &str = "etcd/home/demo/";

impl Lab {
    /// `more` are other keys of `policy.snapshots`.
    pub fn back_up_to_s3(&mut self, more: &str) {
        self.seal("secrets/s3.sops.yaml", "id: GK1\nkey: marker-s3-key\n");
        self.policy(&format!(
            "snapshots: {{s3: {{endpoint: '{}', bucket: backups, prefix: etcd, accessKey: {{secret: id, file: secrets/s3.sops.yaml}}, secretKey: {{secret: key, file: secrets/s3.sops.yaml}}}}, {more}}}",
            self.sim.factory_url()
        ));
    }

    /// The newest first.
    pub fn in_s3(&self) -> Vec<Snapshot> {
        let keys = self
            .sim
            .with_s3(|s3| Vec::from_iter(s3.objects.keys().cloned()));
        let names = keys.iter().rev().filter_map(|key| key.strip_prefix(FOLDER));
        names.filter_map(Snapshot::parse).collect()
    }

    pub(super) fn damage_in_s3(&self, snapshot: &Snapshot) {
        self.sim.with_s3(|s3| {
            let key = format!("{FOLDER}{}", snapshot.file_name());
            let object = s3.objects.get_mut(&key).unwrap();
            *object = flip_a_bit(object).into();
        });
    }

    async fn assert_s3_holds_only_good_copies(&self) {
        for (key, bytes) in self.sim.with_s3(|s3| s3.objects.clone()) {
            assert!(opens(&bytes, &self.keys).await, "{key}");
        }
    }
}

async fn hourly(keep: usize) -> Lab {
    let mut lab = Lab::built().await;
    lab.back_up_to_s3(&format!("schedule: '30 * * * *', keep: {keep}"));
    lab.watched().await
}

#[tokio::test(start_paused = true)]
async fn it_holds_what_is_kept_here_and_only_the_cluster_s_own_objects_are_pruned() {
    let lab = hourly(4).await;
    let bundle = scheduled(&lab)[0].bundle.clone().unwrap();
    let old = format!("20200101T000000.000Z-{bundle}.db.age");
    let others = [
        format!("etcd/home/demo2/{old}"),
        format!("etcd/away/demo/{old}"),
        format!("{FOLDER}copies/{old}"),
        format!("{FOLDER}{old}.bak"),
        format!("{FOLDER}20200101T000000.000Z-0123456789ab.db.age"),
        format!("{FOLDER}notes.txt"),
    ];
    let theirs = others.clone().map(|key| (key, "theirs".into()));
    lab.sim.with_s3(|s3| s3.objects.extend(theirs));
    lab.wait(HOUR * 8).await;
    let mut own = lab.in_s3();
    own.retain(|it| it.bundle.as_ref() == Some(&bundle));
    assert_eq!((own.len(), &own), (4, &scheduled(&lab)));
    assert!(
        lab.sim
            .with_s3(|s3| others.iter().all(|key| s3.objects[key] == "theirs"))
    );
    let report = lab.full_status().snapshots.remove(0);
    assert_eq!(
        [report.newest, report.newest_in_s3],
        [Some(own[0].taken); 2]
    );
    assert!(report.verified.is_some() && report.verified_in_s3.is_some());
    assert_eq!(lab.alerts(FindingKind::Failed), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_alerted_on_once_holds_nothing_up_and_is_caught_up() {
    let mut lab = hourly(9).await;
    lab.inject(Fault::S3Down);
    lab.write("talos/version", "v1.14.4");
    assert!(lab.wait(HOUR * 4).await.in_sync);
    assert_eq!((lab.reboots(), scheduled(&lab).len()), (vec![1; 5], 5));
    let alerts = lab.alerts(FindingKind::Failed);
    assert!(
        alerts.len() == 1 && alerts[0].contains("not copied"),
        "{alerts:?}"
    );
    assert_eq!(lab.full_status().snapshots[0].errors.len(), 1);

    lab.inject(Fault::Clear);
    lab.wait(MINUTE * 15).await;
    assert_eq!(lab.in_s3(), lab.snapshots().list("demo"));
    assert_eq!(lab.full_status().snapshots[0].errors, []);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_may_not_delete_is_enough() {
    let lab = hourly(2).await;
    lab.inject(Fault::S3ForbidsDeleting);
    lab.wait(HOUR * 5).await;
    assert_eq!((lab.in_s3().len(), scheduled(&lab).len()), (6, 2));
    assert!(lab.full_status().snapshots[0].cannot_prune);
    assert_eq!(lab.alerts(FindingKind::Failed), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_damaged_copy_is_found_and_sent_again() {
    let mut lab = backed_up().await;
    lab.back_up_to_s3("");
    lab.with_backups(async |it| it.copy_to_s3(&Default::default()).await.unwrap())
        .await;
    lab.damage_in_s3(&lab.in_s3()[0]);
    lab.start();
    lab.wait(HOUR * 3).await;
    assert!(lab.alerts(FindingKind::Failed)[0].contains("s3://backups/etcd/home/demo/"));
    lab.assert_s3_holds_only_good_copies().await;
    assert_eq!(lab.full_status().snapshots[0].errors, []);
}

#[tokio::test(start_paused = true)]
async fn a_new_bastion_prunes_nothing_that_is_still_to_be_kept() {
    let mut lab = hourly(5).await;
    lab.wait(HOUR * 3).await;
    let before = lab.in_s3();
    lab.lose_state();
    lab.start();
    lab.wait(MINUTE * 10).await;
    assert_eq!((before.len(), &lab.in_s3()[1..]), (4, &before[..]));
}

#[tokio::test(start_paused = true)]
async fn uploading_and_pruning_survive_every_kill() {
    let mut lab = hourly(2).await;
    lab.wait(HOUR * 2).await;
    let (kills, freeze) = (Arc::new(Mutex::new(Vec::new())), lab.freezer());
    let seen = kills.clone();
    lab.tap = Some(Arc::new(move |write| {
        seen.lock().unwrap().push((write, freeze()))
    }));
    lab.start();
    lab.wait(HOUR).await;
    lab.kill();
    let kills = std::mem::take(&mut *kills.lock().unwrap());
    assert_eq!(kills.len(), 4);
    for (write, frozen) in kills {
        let mut run = frozen.thaw();
        run.assert_s3_holds_only_good_copies().await;
        assert!(run.in_s3().len() >= 2, "{write}");
        run.start();
        run.wait(MINUTE * 5).await;
        assert_eq!(run.in_s3(), scheduled(&run), "{write}");
    }
}
