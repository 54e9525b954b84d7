//! Taking, keeping and losing the lease.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use kedge_model::{FindingKind, Mode, Scope};
use kedge_sim::referee::ViolationKind;
use kedge_sim::{Fault, GuestFault, Pve, Settings};
use tokio::time::{Instant, sleep};

use super::bastion::Link;
use super::{LEASE, Pair};
use crate::scenario::Lab;
use crate::scenario::lab::{CLUSTER, HOUR, MINUTE, assert_finds, assert_waits, interactive};

const SECOND: Duration = Duration::from_secs(1);

pub async fn built(pve: Pve) -> Lab {
    let settings = Settings {
        pve,
        ..Settings::default()
    };
    Lab::with_nodes(settings, 3).build().await
}

pub async fn pair() -> Pair {
    Pair::running(built(Pve::V9).await).await
}

#[tokio::test(start_paused = true)]
async fn a_standby_finishes_the_rollout_of_a_leader_that_died_with_the_first_host() {
    for pve in [Pve::V8, Pve::V9] {
        let mut pair = Pair::running(built(pve).await).await;
        pair.begin_rollout().await;
        let standby = pair.bastions[1].status();
        assert_eq!(
            (standby.standby, standby.leader),
            (true, Some("north".into()))
        );

        pair.bastions[0].daemon = None;
        pair.lab.inject(Fault::ApiUnreachable {
            host: Some("pve1".into()),
        });
        let waited = pair.until(|pair| pair.bastions[1].leads()).await;
        assert!((SECOND * 55..SECOND * 110).contains(&waited), "{waited:?}");
        pair.lab.inject(Fault::ApiReachable);
        pair.until_in_sync(1).await;
        assert_eq!(pair.lab.reboots(), [1; 3]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_lease_is_kept_with_a_host_down_and_is_all_that_a_converged_daemon_writes() {
    let pair = pair().await;
    pair.lab.inject(Fault::HostDown {
        host: "pve4".into(),
    });
    let before = pair.lab.sim.stats();
    sleep(HOUR).await;
    let after = pair.lab.sim.stats();
    assert_eq!(after.writes(), before.writes());
    assert_eq!(after.lease.writes - before.lease.writes, 120);
    assert!(pair.bastions[0].leads() && !pair.bastions[1].has_logged("daemon leads"));
}

#[tokio::test(start_paused = true)]
async fn nobody_waits_after_a_clean_stop_or_for_a_daemon_that_died_on_the_same_machine() {
    let mut pair = pair().await;
    pair.begin_rollout().await;
    pair.bastions[0].start();
    assert!(pair.until(|pair| pair.bastions[0].leads()).await <= SECOND);
    pair.bastions[0].stop().await;
    assert!(pair.until(|pair| pair.bastions[1].leads()).await <= SECOND * 6);

    // After a reboot it cannot tell itself from a clone of its VM.
    pair.bastions[1].boots += 1;
    pair.bastions[1].start();
    assert!(pair.until(|pair| pair.bastions[1].leads()).await >= SECOND * 90);
    pair.until_in_sync(1).await;
    assert_eq!(pair.lab.reboots(), [1; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_is_cut_off_or_frozen_stops_before_its_standby_begins_whatever_the_clocks_say()
 {
    for (link, skew) in [(Link::WithoutProxmox, 100), (Link::Frozen, -100)] {
        let mut pair = pair().await;
        pair.bastions[1].skew.store(skew.max(0), Relaxed);
        pair.bastions[0].skew.store(-skew.min(0), Relaxed);
        pair.begin_rollout().await;
        pair.bastions[0].link.send_replace(link);
        assert!(pair.until(|pair| pair.bastions[1].leads()).await >= SECOND * 55);
        pair.bastions[0].link.send_replace(Link::Up);
        pair.until_in_sync(1).await;
        assert!(pair.bastions[0].status().standby);
        assert_eq!(pair.lab.reboots(), [1; 3]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_fence_stops_work_once_either_clock_says_that_the_lease_is_old() {
    for is_asleep in [false, true] {
        let pair = Pair::of(built(Pve::V9).await);
        let (north, scope) = (&pair.bastions[0], Scope::Cluster("demo".into()));
        let leases = north.lease();
        let fence = leases.fence(&scope).await.unwrap();
        assert_eq!(fence.run(sleep(MINUTE * 5)).await, Some(()));

        north.link.send_replace(Link::Down);
        let start = Instant::now();
        let work = async {
            // Only the time of day shows that a machine has slept.
            north.skew.store(if is_asleep { 3600 } else { 0 }, Relaxed);
            sleep(if is_asleep { SECOND } else { MINUTE * 5 }).await;
            "a write"
        };
        assert_eq!(fence.run(work).await, None);
        assert!(start.elapsed() <= MINUTE);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_is_deleted_or_edited_lets_no_second_daemon_in() {
    let edit = [
        ("map", "node=pve1,id=0000:0000"),
        ("description", "what is this?"),
    ];
    for (method, parameters) in [("DELETE", &[][..]), ("PUT", &edit)] {
        let mut pair = pair().await;
        pair.bastions[0]
            .process()
            .state()
            .pause(Some("demo"), None)
            .unwrap();
        sleep(MINUTE).await;
        pair.lab.root(method, LEASE, parameters);
        pair.lab.write("talos/version", "v1.14.4");
        pair.push();
        pair.assert_writes_nothing().await;
        let record = pair.record();
        assert!(record["pauses"]["clusters"]["demo"].is_object(), "{record}");
        assert_eq!(record["commit"], "commit1");

        pair.bastions[1]
            .process()
            .state()
            .resume(Some("demo"))
            .unwrap();
        pair.until(|pair| pair.lab.reboots().contains(&1)).await;
        pair.lab.root(method, LEASE, parameters);
        pair.until_in_sync(1).await;
        assert_eq!(pair.lab.reboots(), [1; 3]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lease_from_a_backup_gives_an_earlier_leader_nothing_back() {
    let mut pair = pair().await;
    let backup = pair.record().to_string();
    pair.bastions[0].link.send_replace(Link::Down);
    pair.until(|pair| pair.bastions[1].leads()).await;
    pair.bastions[0].link.send_replace(Link::Up);
    pair.begin_rollout().await;
    let restored = [("map", "node=pve1,id=0000:0000"), ("description", &backup)];
    pair.lab.root("PUT", LEASE, &restored);
    pair.until_in_sync(1).await;
    assert_eq!(pair.record()["commit"], "commit1");
    assert_eq!(pair.lab.reboots(), [1; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_lease_in_a_later_format_is_left_alone() {
    let mut pair = Pair::of(built(Pve::V9).await);
    let later = [
        ("id", "kedge-lease-home"),
        ("map", "node=pve1,id=0000:0000"),
        ("description", r#"{"kedge":2}"#),
    ];
    pair.lab.root("POST", "/cluster/mapping/usb", &later);
    pair.lab.write("talos/version", "v1.14.4");
    pair.push();
    pair.bastions[0].start();
    pair.assert_writes_nothing().await;
    assert!(
        pair.bastions[0].status().errors[0]
            .message
            .contains("a newer kedge")
    );
    assert_eq!(pair.record()["kedge"], 2);
}

#[tokio::test(start_paused = true)]
async fn a_takeover_lifts_no_halt() {
    let mut pair = pair().await;
    pair.lab.inject(GuestFault::UpgradeReverts {
        node: "demo-cp1".into(),
    });
    pair.lab.write("talos/version", "v1.14.4");
    pair.push();
    pair.until(|pair| pair.bastions[0].has_logged("came back on"))
        .await;
    sleep(MINUTE).await;
    let refusal = pair.bastions[1].process().state().resume(None).unwrap_err();
    assert!(refusal.message.contains("north leads"), "{refusal}");
    pair.bastions[0].daemon = None;
    pair.assert_writes_nothing().await;
    assert!(pair.bastions[1].leads());
    let report = pair.bastions[1].status().report;
    assert_finds(&report, FindingKind::Halted, &["came back on"]);
}

#[tokio::test(start_paused = true)]
async fn a_halt_that_only_the_leader_s_journal_holds_becomes_a_pause() {
    let mut pair = Pair::running(crate::scenario::metal::mixed().build().await).await;
    pair.lab.inject(GuestFault::UpgradeReverts {
        node: "metal1".into(),
    });
    pair.lab.write("talos/version", "v1.14.4");
    pair.push();
    pair.until(|pair| pair.record()["halted"][0] == "demo")
        .await;
    pair.bastions[0].start();
    sleep(MINUTE).await;
    assert!(pair.bastions[0].status().pauses.is_empty());
    pair.bastions[0].daemon = None;
    pair.assert_writes_nothing().await;
    assert_waits(&pair.bastions[1].status().report, "demo is paused");
}

#[tokio::test(start_paused = true)]
async fn a_token_that_cannot_write_the_lease_works_on_with_an_alert() {
    let mut pair = Pair::of(built(Pve::V9).await);
    pair.lab.inject(Fault::RevokePrivilege {
        privilege: "Mapping.Modify".into(),
    });
    pair.bastions[0].start();
    pair.begin_rollout().await;
    pair.until_in_sync(0).await;
    assert_eq!(
        pair.transcript().matches("may not write the lease").count(),
        1
    );
    let warning = pair.bastions[0].status().warnings.remove(0);
    assert!(warning.hint.unwrap().contains("Mapping.Modify"));

    pair.lab.inject(Fault::Clear);
    pair.until(|pair| pair.bastions[0].leads()).await;
    assert!(pair.bastions[0].status().warnings.is_empty());
}

/// Shows that the referee would see what the lease prevents.
#[tokio::test(start_paused = true)]
async fn without_the_lease_two_daemons_write_at_once_and_from_older_commits() {
    let mut pair = Pair::of(built(Pve::V9).await);
    pair.lab.inject(Fault::RevokePrivilege {
        privilege: "Mapping.Modify".into(),
    });
    pair.lab
        .change(CLUSTER, "  disk: 20\n", "  disk: 20\n  onboot: true\n");
    pair.push();
    pair.lab.change(CLUSTER, "onboot: true", "onboot: false");
    let newer = pair.commit();
    pair.bastions[1].fetch(&newer);
    for bastion in &mut pair.bastions {
        bastion.start();
        sleep(SECOND * 10).await;
    }
    sleep(MINUTE * 2).await;
    let seen = pair.lab.sim.stats().violations;
    for kind in [ViolationKind::TwoWriters, ViolationKind::OlderCommit] {
        assert!(
            seen.iter().any(|violation| violation.kind == kind),
            "{seen:?}"
        );
    }
    pair.bastions
        .iter_mut()
        .for_each(|bastion| bastion.daemon = None);
    pair.lab
        .sim
        .with_guests(|guests, _| *guests.referee_mut() = Default::default());
}

#[tokio::test(start_paused = true)]
async fn observe_mode_and_an_apply_with_nothing_to_write_take_no_lease() {
    let mut pair = Pair::of(built(Pve::V9).await);
    assert!(pair.laptop(0).apply(interactive()).await.unwrap().in_sync);
    pair.lab.write("talos/version", "v1.14.4");
    pair.push();
    pair.bastions[0].mode = Mode::Observe;
    pair.bastions[0].start();
    pair.lab.change(CLUSTER, "mode: enforce", "mode: observe");
    let observing = pair.commit();
    pair.bastions[1].fetch(&observing);
    pair.bastions[1].start();
    assert_waits(
        &pair.laptop(2).apply(interactive()).await.unwrap(),
        "observe",
    );
    sleep(MINUTE * 5).await;
    assert_eq!(pair.lab.sim.stats().lease.writes, 0);
}
