//! Never backwards.

use kedge::lease::command::overrule_id;
use kedge_model::RunOptions;
use tokio::time::sleep;

use super::bastion::Pushed;
use super::lease::pair;
use crate::scenario::daemon::Commit;
use crate::scenario::lab::{CLUSTER, MINUTE, assert_waits, interactive};

#[tokio::test(start_paused = true)]
async fn a_standby_that_is_behind_takes_nothing_over_until_it_has_caught_up() {
    let mut pair = pair().await;
    pair.lab.write("talos/version", "v1.14.4");
    let newer = pair.commit();
    pair.bastions[0].fetch(&newer);
    pair.until(|pair| pair.lab.reboots() == [1, 1, 0]).await;
    pair.bastions[0].daemon = None;
    pair.assert_writes_nothing().await;
    let status = pair.bastions[1].status();
    assert!(
        status.errors[0]
            .message
            .contains("commit1 has been applied"),
        "{status:?}"
    );
    assert_waits(&status.report, "does not follow from it");
    assert_eq!(status.exit_code(), 1);

    // A revert is a newer commit.
    pair.lab.write("talos/version", "v1.14.3");
    pair.push();
    pair.until_in_sync(1).await;
    assert_eq!(pair.lab.reboots(), [2, 2, 0]);
    assert!(pair.bastions[1].status().errors.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_standby_warns_of_a_leader_that_lacks_its_commit() {
    let mut pair = pair().await;
    pair.lab.write("talos/version", "v1.14.4");
    let newer = pair.commit();
    pair.bastions[1].fetch(&newer);
    sleep(MINUTE).await;
    let warning = pair.bastions[1].status().warnings.remove(0);
    assert!(
        warning
            .message
            .contains("its leader, north, is still at commit0"),
        "{warning}"
    );
    assert!(!pair.bastions[1].has_logged("is still at"));
    pair.assert_writes_nothing().await;
    assert!(pair.bastions[1].has_logged("is still at"));
    pair.bastions[0].fetch(&newer);
    pair.until(|pair| pair.bastions[1].has_logged("resolved: this standby"))
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_is_behind_makes_room_for_a_standby_that_is_not() {
    let mut pair = pair().await;
    pair.pause_on(0).await;
    pair.lab
        .change(CLUSTER, "  disk: 20\n", "  disk: 20\n  onboot: true\n");
    let newer = pair.commit();
    assert!(pair.laptop(1).apply(interactive()).await.unwrap().in_sync);
    pair.bastions[1].fetch(&newer);
    pair.bastions[0].process().state().resume(None).unwrap();
    pair.assert_writes_nothing().await;
    assert!(pair.bastions[1].leads());
}

#[tokio::test(start_paused = true)]
async fn apply_goes_back_only_with_an_approval() {
    let mut pair = pair().await;
    pair.begin_rollout().await;
    pair.until_in_sync(0).await;
    pair.pause_on(0).await;
    let mut laptop = pair.laptop(0);
    let refusal = laptop.apply(interactive()).await.unwrap_err();
    let id = overrule_id("commit1", Some("commit0"));
    assert!(refusal.message.contains("behind") && refusal.hint.unwrap().contains(&id));
    assert_eq!(pair.lab.reboots(), [1; 3]);

    // The approval makes it the newest.
    laptop.fetch(&Pushed {
        number: 2,
        ..pair.history[0].clone()
    });
    let options = RunOptions {
        approved: [id].into(),
        ..interactive()
    };
    assert!(laptop.apply(options).await.unwrap().in_sync);
    assert_eq!(pair.lab.reboots(), [2; 3]);
    // The daemons still have the commit that was undone, which follows from the one applied.
    pair.bastions[0].process().state().resume(None).unwrap();
    pair.assert_writes_nothing().await;
}

#[tokio::test(start_paused = true)]
async fn a_daemon_follows_rewritten_history_only_with_an_approval() {
    let mut pair = pair().await;
    pair.bastions[1].daemon = None;
    pair.lab.write("talos/version", "v1.14.4");
    let rewritten = Pushed {
        commit: Commit {
            id: "rewritten".into(),
            ancestors: Some(Vec::new()),
        },
        ..pair.commit()
    };
    pair.bastions[0].journal = Default::default();
    pair.bastions[0].daemon = None;
    pair.bastions[0].fetch(&rewritten);
    pair.bastions[0].start();
    pair.assert_writes_nothing().await;
    let hint = pair.bastions[0].status().errors.remove(0).hint.unwrap();
    let id = hint.trim_end_matches('`').rsplit(' ').next().unwrap();
    pair.bastions[0]
        .process()
        .state()
        .approve(id, false)
        .unwrap();
    pair.until(|pair| pair.lab.reboots() == [1; 3]).await;
    assert_eq!(pair.record()["commit"], "rewritten");
}
