//! A message names the true cause, and its hint works.

use kedge::report::text;
use kedge_model::{FindingKind, RunOptions};
use kedge_sim::Settings;
use kedge_sim::guests::{GuestFault, Service};

use super::Lab;
use super::lab::{CLUSTER, MINUTE, assert_finds, id_in, interactive};

#[tokio::test(start_paused = true)]
async fn a_full_etcd_is_named_and_holds_every_rollout_but_no_snapshot() {
    let mut lab = Lab::built().await;
    lab.inject(GuestFault::EtcdAlarm {
        node: "demo-cp2".into(),
    });
    let report = lab.plan().await;
    assert_finds(
        &report,
        FindingKind::Degraded,
        &[
            "degraded: etcd has the alarm NOSPACE",
            "quota-backend-bytes",
        ],
    );
    assert!(!text::plan(&report).contains("healthy member"));

    lab.policy("snapshots: {schedule: '*/5 * * * *'}");
    lab.patch_all("machine: {sysctls: {vm.swappiness: '1'}}");
    lab.write("talos/version", "v1.14.4");
    lab.start();
    lab.wait(MINUTE * 7).await;
    assert!(lab.sealed_snapshot().is_some());
    assert_eq!(lab.reboots(), [0; 5]);
    lab.inject(GuestFault::ClearGuests);
    lab.settle().await;
}

#[tokio::test(start_paused = true)]
async fn a_boot_that_does_not_end_names_the_service() {
    let mut lab = Lab::with_nodes(Settings::default(), 3).build().await;
    lab.inject(GuestFault::UnhealthyOnVersion {
        service: Service::Kubelet,
        version: "1.14.4".parse().unwrap(),
        node: None,
    });
    lab.write("talos/version", "v1.14.4");
    let report = lab.apply(interactive()).await;
    assert_finds(&report, FindingKind::Halted, &["kubelet is not healthy"]);
}

#[tokio::test(start_paused = true)]
async fn a_skewed_clock_is_named() {
    let mut lab = Lab::with_nodes(Settings::default(), 1).build().await;
    for days in [2, -2] {
        lab.skew_clock(days * 86_400);
        assert_finds(&lab.plan().await, FindingKind::Unreadable, &["clock"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_damaged_mark_is_named_and_its_node_can_be_adopted_again() {
    let mut lab = Lab::built().await;
    let notes = lab.vm("demo-w1").config["description"].clone();
    let describe =
        |lab: &Lab, text: &str| lab.root_on("demo-w1", "PUT", "/config", &[("description", text)]);
    describe(&lab, &notes[..notes.len() / 2]);
    let report = lab.plan().await;
    assert_finds(&report, FindingKind::Refused, &["mark is damaged", "adopt"]);

    describe(&lab, "a worker");
    let approved = [id_in(&lab.plan().await)].into();
    lab.converge_with(RunOptions {
        approved,
        ..interactive()
    })
    .await;
    assert_eq!(lab.reboots(), [0; 5]);
}

#[tokio::test(start_paused = true)]
async fn a_kubernetes_upgrade_switches_nothing_until_every_image_is_pulled() {
    let mut lab = Lab::empty();
    lab.change(CLUSTER, "1.36.5", "1.35.5");
    // Its version is that of the tag, without the variant.
    lab.patch_all("{apiVersion: v1alpha1, kind: KubeletConfig, image: 'ghcr.io/siderolabs/kubelet:${kedge:kubernetes.version}-fat'}");
    let mut lab = lab.build().await;
    let before = lab.node("demo-cp1").kubernetes;
    lab.inject(GuestFault::ImageMissing {
        text: "kubelet:v1.36.5-fat".into(),
    });
    lab.change(CLUSTER, "1.35.5", "1.36.5");
    let report = lab.apply(interactive()).await;
    assert_finds(
        &report,
        FindingKind::Failed,
        &["cannot pull kubelet v1.36.5"],
    );
    assert_eq!(lab.node("demo-cp1").kubernetes, before);

    lab.inject(GuestFault::ClearGuests);
    tokio::time::sleep(MINUTE).await;
    lab.converge().await;
    assert_ne!(lab.node("demo-cp1").kubernetes, before);
}
