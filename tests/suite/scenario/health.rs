//! A cluster that equals Git can still be unhealthy. It is then degraded, and never in sync.

use std::time::Duration;

use kedge_model::{EventKind, FindingKind};
use kedge_sim::GuestFault;
use kedge_sim::guests::Service;
use serde_json::json;

use super::Lab;
use super::lab::{CLUSTER, HOUR, Intervention, MINUTE, NODES, assert_finds, interactive};

fn make_unhealthy(lab: &Lab, service: Service, node: Option<&str>) {
    lab.inject(GuestFault::UnhealthyOnVersion {
        service,
        version: "v1.14.3".parse().unwrap(),
        node: node.map(String::from),
    });
}

fn ends(lab: &Lab) -> usize {
    lab.events()
        .iter()
        .filter(|event| matches!(&event.what, EventKind::Resolved { what } if what.contains("degraded")))
        .count()
}

#[tokio::test(start_paused = true)]
async fn each_fault_gives_one_alert_and_one_end() {
    let frozen = Lab::built().await.freezer()();
    let cases: [(Intervention, &str); 6] = [
        (
            &|lab| make_unhealthy(lab, Service::Etcd, Some("demo-cp2")),
            "etcd on demo-cp2",
        ),
        (
            &|lab| make_unhealthy(lab, Service::Kubelet, Some("demo-w1")),
            "demo-w1 is not ready (services: kubelet",
        ),
        (
            &|lab| make_unhealthy(lab, Service::Kubelet, None),
            "kubelet",
        ),
        (
            &|lab| make_unhealthy(lab, Service::ApiServer, Some("demo-cp3")),
            "kube-apiserver-demo-cp3",
        ),
        (
            &|lab| {
                lab.inject(GuestFault::EtcdAlarm {
                    node: "demo-cp2".into(),
                })
            },
            "NOSPACE",
        ),
        (
            &|lab| {
                lab.person(|guests, now| guests.person_deletes("demo", "Node", "", "demo-w2", now))
            },
            "demo-w2",
        ),
    ];
    for (deed, words) in cases {
        let mut lab = frozen.thaw().watched().await;
        deed(&lab);
        let status = lab.wait(HOUR).await;
        assert_finds(&status, FindingKind::Degraded, &[words]);
        assert_eq!(
            (
                status.in_sync,
                status.clusters[0].state.as_str(),
                status.clusters[0].degraded
            ),
            (false, "degraded", true)
        );
        assert_eq!(
            (
                lab.plan().await.exit_code(),
                lab.alerts(FindingKind::Degraded).len(),
                ends(&lab)
            ),
            (1, 1, 0)
        );

        lab.inject(GuestFault::ClearGuests);
        lab.person(|guests, now| guests.person_reboots("demo-w2", now));
        lab.settle().await;
        assert_eq!(
            (lab.alerts(FindingKind::Degraded).len(), ends(&lab)),
            (1, 1)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn apply_exits_1_with_nothing_to_change_and_2_while_changes_remain() {
    let mut lab = Lab::built().await;
    make_unhealthy(&lab, Service::Kubelet, Some("demo-w1"));
    assert_eq!(lab.apply(interactive()).await.exit_code(), 1);
    lab.policy("window: {start: '0 2 * * 6', duration: 1h}");
    lab.write("talos/version", "v1.14.4");
    let report = lab.apply(interactive()).await;
    assert_eq!(
        (report.exit_code(), report.clusters[0].condition().as_str()),
        (2, "waiting, degraded")
    );
}

#[tokio::test(start_paused = true)]
async fn a_blip_a_first_build_and_a_rollout_raise_nothing() {
    let mut lab = Lab::empty().watched().await;
    make_unhealthy(&lab, Service::Kubelet, Some("demo-w1"));
    lab.push();
    assert!(!lab.wait(Duration::from_secs(30)).await.in_sync);
    lab.inject(GuestFault::ClearGuests);
    lab.settle().await;
    lab.write("talos/version", "v1.14.4");
    lab.change(CLUSTER, "1.36.5", "1.37.1");
    lab.patch_all(super::bad_configs::KUBELET_FLAG);
    lab.settle().await;
    assert_eq!(lab.alerts(FindingKind::Degraded), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn the_alert_lasts_until_the_repair_has_succeeded() {
    let mut lab = Lab::built().await.watched().await;
    make_unhealthy(&lab, Service::Kubelet, Some("demo-w1"));
    lab.wait(MINUTE * 10).await;
    lab.write("talos/version", "v1.14.4");
    lab.until(|lab| ends(lab) == 1).await;
    assert!(lab.node("demo-w1").ready && lab.node("demo-w1").version.to_string() == "v1.14.4");
    lab.settle().await;
    assert_eq!(lab.alerts(FindingKind::Degraded).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_cluster_that_has_lost_its_cni_is_degraded_to_a_kedge_that_never_saw_it_work() {
    let mut lab = Lab::built().await;
    lab.person(|guests, now| {
        guests.person_deletes("demo", "DaemonSet", "kube-system", "kube-flannel", now)
    });
    for node in NODES {
        lab.person(|guests, now| guests.person_reboots(node, now));
    }
    tokio::time::sleep(MINUTE * 10).await;
    lab.lose_state();
    assert_eq!(
        (
            lab.object("DaemonSet", "kube-flannel"),
            lab.node("demo-w1").ready
        ),
        (json!(null), false)
    );
    assert_finds(
        &lab.plan().await,
        FindingKind::Degraded,
        &["demo-cp1", "not ready"],
    );
}

#[tokio::test(start_paused = true)]
async fn another_cluster_s_change_does_not_hide_a_degraded_one_from_the_exit_code() {
    let mut lab = Lab::fleet(2).build().await;
    lab.inject(GuestFault::KubeletHangs {
        node: "demo2-w1".into(),
    });
    tokio::time::sleep(MINUTE * 10).await;
    lab.write(
        &super::fleet::own_patch("demo"),
        &super::fleet::sysctl("vm.own", 7),
    );
    let report = lab.plan().await;
    assert_eq!((report.changes.is_empty(), report.exit_code()), (false, 1));
}
