//! An approval covers one occurrence of one change, a resume lifts one brake, and neither depends
//! on the clock.

use kedge::report::Report;
use kedge_model::{Blocker, FindingKind};
use kedge_sim::{Fault, GuestFault};

use super::Lab;
use super::halts::budget;
use super::lab::{CLUSTER, HOUR, Intervention, MINUTE, assert_finds, id_in, interactive, vmid};

fn fall_back(lab: &Lab) {
    lab.inject(GuestFault::UpgradeReverts {
        node: "demo-cp1".into(),
    });
}

async fn halted() -> Lab {
    let mut lab = Lab::built().await.watched().await;
    fall_back(&lab);
    lab.write("talos/version", "v1.14.4");
    lab.until_halted().await;
    lab
}

fn awaits_approval(report: &Report) -> bool {
    report.changes.iter().any(|change| {
        change
            .waits
            .as_ref()
            .is_some_and(|wait| wait.on == Blocker::Approval)
    })
}

#[tokio::test(start_paused = true)]
async fn ending_a_pause_lifts_no_halt() {
    let mut lab = halted().await;
    lab.pause();
    lab.wait(MINUTE).await;
    lab.resume();
    assert_finds(&lab.wait(HOUR).await, FindingKind::Halted, &["demo-cp1"]);
    assert_eq!(
        (lab.is_paused(), lab.reboots()),
        (false, vec![1, 0, 0, 0, 0])
    );
    lab.resume();
    lab.settle().await;
}

#[tokio::test(start_paused = true)]
async fn a_resume_lifts_the_halts_that_stood_whatever_the_clock_said() {
    for (at_halt, at_resume) in [(0, 7200), (7200, 0), (0, -7200)] {
        let mut lab = Lab::built().await.watched().await;
        lab.skew_clock(at_halt);
        fall_back(&lab);
        lab.write("talos/version", "v1.14.4");
        lab.until_halted().await;
        lab.skew_clock(at_resume);
        lab.wait(MINUTE).await;
        fall_back(&lab);
        lab.resume();
        lab.skew_clock(0);
        assert_finds(&lab.wait(HOUR).await, FindingKind::Halted, &["demo-cp1"]);
        assert_eq!(lab.reboots(), [2, 0, 0, 0, 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn apply_resumes_past_the_halt_that_stood_and_not_the_next() {
    let mut lab = halted().await;
    lab.kill();
    fall_back(&lab);
    let mut input = lab.input(interactive());
    kedge::reconcile::resume(&lab.context(&lab.journal), &mut input).await;
    assert_finds(
        &lab.apply_unforeseen(input).await,
        FindingKind::Halted,
        &["demo-cp1"],
    );
    assert_eq!(lab.reboots(), [2, 0, 0, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_clock_that_jumps_ends_no_grace_time_and_no_timeout() {
    let mut lab = Lab::built().await.watched().await;
    budget(&lab, 0);
    lab.write("talos/version", "v1.14.4");
    lab.until(|lab| lab.node("demo-cp1").cordoned).await;
    lab.wait(MINUTE).await;
    lab.skew_clock(7200);
    lab.wait(MINUTE).await;
    budget(&lab, 1);
    lab.settle().await;
    assert_eq!(lab.alerts(FindingKind::Halted), [""; 0]);

    lab.root_on("demo-w1", "POST", "/status/stop", &[]);
    lab.wait(MINUTE * 2).await;
    lab.skew_clock(14_400);
    lab.wait(MINUTE * 2).await;
    assert!(!lab.vm("demo-w1").running);
}

#[tokio::test(start_paused = true)]
async fn an_approval_dies_when_its_change_is_reverted() {
    let mut built = Lab::built().await;
    built.policy("window: {start: '0 13 * * 5', duration: 1h}");
    // It keeps the cluster from ever being in sync.
    built.write("talos/version", "v1.14.4");
    let frozen = built.freezer()();
    let meanwhile: [(Intervention, bool); 4] = [
        (&|_| (), true),
        (&|_| (), false),
        (
            &|lab| lab.inject(Fault::ApiUnreachable { host: None }),
            true,
        ),
        (
            &|lab| {
                lab.inject(Fault::HideVm {
                    vmid: vmid("demo-w2"),
                })
            },
            true,
        ),
    ];
    for (deed, lets_time_pass) in meanwhile {
        let mut lab = frozen.thaw();
        let declared = lab.files[CLUSTER].clone();
        lab.remove_node("demo-w2");
        lab.start();
        lab.approve(&id_in(&lab.wait(MINUTE).await));
        assert!(!awaits_approval(&lab.wait(MINUTE).await));

        deed(&lab);
        lab.write(CLUSTER, &declared);
        if lets_time_pass {
            lab.wait(MINUTE).await;
        }
        lab.remove_node("demo-w2");
        lab.inject(Fault::Clear);
        assert!(
            awaits_approval(&lab.wait(HOUR * 2).await)
                && lab.world().vms.contains_key(&vmid("demo-w2"))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_approval_outlasts_a_restart_an_outage_and_another_commit() {
    let mut lab = Lab::built().await;
    lab.policy("window: {start: '0 2 * * 6', duration: 1h}");
    lab.remove_node("demo-w2");
    lab.start();
    lab.approve(&id_in(&lab.wait(MINUTE).await));
    lab.inject(Fault::ApiUnreachable { host: None });
    lab.start();
    lab.wait(MINUTE * 5).await;
    lab.inject(Fault::Clear);
    lab.wait(MINUTE * 5).await;
    lab.write("README.md", "notes");
    assert!(lab.wait(HOUR * 20).await.in_sync && !lab.world().vms.contains_key(&vmid("demo-w2")));
}

#[tokio::test(start_paused = true)]
async fn an_approval_dies_when_a_revert_may_have_been_fetched_along() {
    let mut lab = Lab::built().await;
    lab.policy("window: {start: '0 13 * * 5', duration: 1h}");
    lab.remove_node("demo-w2");
    lab.start();
    lab.approve(&id_in(&lab.wait(MINUTE).await));
    lab.wait(MINUTE).await;
    lab.files.insert("README.md".into(), "notes".into());
    lab.push_after_another_commit();
    assert!(
        awaits_approval(&lab.wait(HOUR * 2).await)
            && lab.world().vms.contains_key(&vmid("demo-w2"))
    );
}

#[tokio::test(start_paused = true)]
async fn an_approval_dies_when_its_change_is_done() {
    let mut lab = Lab::built().await;
    lab.policy("approve: disruptive");
    lab.remove_node("demo-w2");
    lab.write("talos/version", "v1.14.4");
    lab.start();
    let upgrade = |report: Report| {
        report
            .changes
            .into_iter()
            .rfind(|change| change.id.is_some())
            .unwrap()
            .id
            .unwrap()
    };
    let id = upgrade(lab.wait(MINUTE).await);
    let backup = lab.sim.back_up(vmid("demo-w1")).unwrap();
    lab.approve(&id);
    lab.wait(HOUR).await;
    assert_eq!(lab.reboots(), [1, 1, 1, 1, 0]);

    lab.sim.restore(backup).unwrap();
    assert_eq!(upgrade(lab.wait(HOUR).await), id);
    assert_eq!(lab.reboots(), [1, 1, 1, 2, 0]);
}

#[tokio::test(start_paused = true)]
async fn an_approval_lasts_through_a_halt_at_the_last_node() {
    let mut lab = Lab::built().await;
    lab.policy("approve: disruptive");
    lab.inject(GuestFault::UpgradeReverts {
        node: "demo-w2".into(),
    });
    lab.write("talos/version", "v1.14.4");
    lab.start();
    lab.approve(&id_in(&lab.wait(MINUTE).await));
    lab.until_halted().await;
    lab.wait(HOUR).await;
    lab.resume();
    assert!(lab.wait(HOUR).await.in_sync);
}

#[tokio::test(start_paused = true)]
async fn one_approval_removes_a_vm_that_has_no_vmgenid() {
    let mut lab = Lab::built().await;
    lab.sim.edit_config_file(vmid("demo-w2"), "vmgenid", "0");
    lab.remove_node("demo-w2");
    lab.start();
    lab.approve(&id_in(&lab.wait(MINUTE).await));
    assert!(lab.wait(HOUR).await.in_sync);
}
