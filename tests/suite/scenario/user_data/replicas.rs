//! `replicas` and `needs`.

use kedge_sim::Pve;

use super::{PUBLIC, with_data};
use crate::scenario::Lab;
use crate::scenario::hosts::{SITE, assert_has};
use crate::scenario::lab::{CLUSTER, HOUR, assert_waits, destructive, interactive};

#[tokio::test(start_paused = true)]
async fn replicas_keep_their_ids_and_addresses_and_fewer_need_consent() {
    let mut lab = with_data(Pve::V9, PUBLIC, "replicas: 2").build().await;
    let first = lab.named("app-1").1.config;
    lab.change(SITE, "replicas: 2", "replicas: 3");
    lab.converge().await;
    let (vmid, third) = lab.named("app-3");
    assert_has(&third, "ipconfig0", "ip=192.0.2.13/24");
    assert_eq!((vmid, lab.seeds().len()), (302, 3));

    lab.change(SITE, "replicas: 3", "replicas: 1");
    assert_waits(&lab.apply(interactive()).await, "it is destructive");
    lab.converge_with(destructive()).await;
    assert_eq!((lab.named("app-1").1.config, lab.seeds().len()), (first, 1));
}

#[tokio::test(start_paused = true)]
async fn nothing_is_made_before_what_it_needs_runs() {
    let mut lab = Lab::empty();
    let vm = "template: 9100, storage: ceph, memory: 1024";
    lab.share(&format!(
        "vms:\n  dns: {{{vm}, replicas: 2, needs: [router]}}\n  router: {{{vm}, host: nowhere}}"
    ));
    lab.change(CLUSTER, "policy:\n", "needs: [dns]\npolicy:\n");
    lab.start();
    let report = lab.wait(HOUR).await;
    assert_waits(&report, "the VM router must run first");
    assert_waits(&report, "the VM dns-1 must run first");
    assert_eq!(lab.writes(), 0);
    lab.kill();

    lab.change(SITE, "nowhere", "pve1");
    lab.converge().await;
    let transcript = lab.transcript();
    let place = |text: &str| {
        let mut lines = transcript.lines();
        lines
            .position(|line| text.split('*').all(|it| line.contains(it)))
            .unwrap()
    };
    assert!(place("vm router*start the VM") < place("vm dns-*clone template"));
    assert!(place("vm dns-2*start the VM") < place("vm demo-*clone template"));
}
