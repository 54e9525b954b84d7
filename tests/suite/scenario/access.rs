//! Reaching Proxmox: endpoints, limits, quorum, privileges and lost replies.

use kedge_model::FindingKind;
use kedge_sim::{Fault, Pve};

use super::examples::documented_role;
use super::lab::{assert_finds, interactive};
use super::{Lab, plain};

#[tokio::test(start_paused = true)]
async fn any_endpoint_that_answers_will_do() {
    let mut lab = plain::with_everything_shared(Pve::V9);
    for host in ["pve1", "pve2", "pve4"] {
        lab.inject(Fault::ApiUnreachable {
            host: Some(host.into()),
        });
    }
    lab.converge().await;
}

#[tokio::test(start_paused = true)]
async fn nothing_is_written_without_quorum() {
    let mut lab = plain::with_everything_shared(Pve::V9);
    lab.inject(Fault::QuorumLost);
    assert_finds(
        &lab.apply(interactive()).await,
        FindingKind::Unreadable,
        &["no quorum"],
    );
    assert_eq!(lab.writes(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_missing_privilege_is_named_and_nothing_is_made_twice() {
    let start = plain::with_everything_shared(Pve::V9).freezer()();
    // The site has no DHCP node and needs no migration, and Sys.Modify stands in for
    // Sys.AccessNetwork. Without Sys.Syslog, drift only goes unattributed, and without
    // Mapping.Modify there is only no lease.
    let unused = [
        "Mapping.Modify",
        "VM.GuestAgent.Audit",
        "VM.Migrate",
        "Sys.AccessNetwork",
        "Sys.Syslog",
    ];
    for privilege in documented_role(Pve::V9)
        .into_iter()
        .filter(|name| !unused.contains(name))
    {
        let mut lab = start.thaw();
        lab.inject(Fault::RevokePrivilege {
            privilege: privilege.into(),
        });
        let input = lab.input(interactive());
        let report = lab.apply_unforeseen(input).await;
        assert!(
            report.has_errors() && format!("{:?}", report.findings).contains(privilege),
            "{privilege}: {report:#?}"
        );
        lab.inject(Fault::Clear);
        let input = lab.input(interactive());
        assert!(
            lab.apply_unforeseen(input).await.in_sync,
            "{privilege}\n{}",
            lab.transcript()
        );
        plain::assert_has_everything_once(&lab);
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_whose_reply_is_lost_is_not_sent_again() {
    let mut calm = plain::with_everything_shared(Pve::V8);
    let mut lab = calm.freezer()().thaw();
    calm.converge().await;
    lab.inject(Fault::LoseReplies { count: u32::MAX });
    lab.start();
    lab.settle().await;
    plain::assert_has_everything_once(&lab);
    assert_eq!(lab.writes(), calm.writes(), "{}", lab.transcript());
}

#[tokio::test(start_paused = true)]
async fn lost_replies_use_up_no_attempt_of_a_rollout() {
    let mut lab = Lab::built().await;
    lab.inject(Fault::LoseReplies { count: u32::MAX });
    lab.write("talos/version", "v1.14.4");
    lab.converge().await;
    assert_eq!(lab.reboots(), [1; 5]);
}
