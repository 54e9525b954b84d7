//! Who caused drift, and drift that keeps coming back.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use kedge_model::{EventKind, FindingKind};
use kedge_sim::Fault;

use super::Lab;
use super::lab::{HOUR, MINUTE, assert_waits, vmid};

async fn watched() -> Lab {
    let mut lab = Lab::built().await;
    lab.start();
    lab.settle().await;
    lab
}

fn rename(lab: &Lab) {
    lab.root_on("demo-w1", "PUT", "/config", &[("name", "theirs")]);
}

fn authors(lab: &Lab) -> Vec<String> {
    let author = |event: kedge_model::Event| match event.what {
        EventKind::Drift { field, by, .. } => {
            Some(format!("{field}: {}", by.unwrap_or("?".into())))
        }
        _ => None,
    };
    lab.events().into_iter().filter_map(author).collect()
}

#[tokio::test(start_paused = true)]
async fn drift_names_its_author_only_where_the_log_tells() {
    let mut lab = watched().await;
    rename(&lab);
    lab.settle().await;
    // The log's last word on the name is now kedge's own.
    lab.sim
        .edit_config_file(vmid("demo-w1"), "name", "unlogged");
    lab.root_on("demo-w1", "PUT", "/config", &[("memory", "2048")]);
    lab.settle().await;
    lab.inject(Fault::RevokePrivilege {
        privilege: "Sys.Syslog".into(),
    });
    rename(&lab);
    lab.settle().await;
    assert_eq!(
        authors(&lab),
        [
            "name: root@pam",
            "name: ?",
            "pending memory: root@pam",
            "name: ?"
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_was_stopped_through_ha_names_who_asked() {
    let lab = watched().await;
    lab.root_on("demo-w1", "POST", "/status/stop", &[]);
    lab.until(|lab| !authors(lab).is_empty()).await;
    assert_eq!(authors(&lab), ["status: root@pam"]);
}

#[tokio::test(start_paused = true)]
async fn flapping_is_one_alert_and_ever_fewer_writes_and_ends_by_itself() {
    let mut lab = watched().await;
    let writes = lab.writes();
    for _ in 0..120 {
        rename(&lab);
        lab.wait(MINUTE * 2).await;
    }
    rename(&lab);
    let [alert] = &lab.alerts(FindingKind::Flapping)[..] else {
        panic!("{}", lab.transcript())
    };
    assert!(
        alert.contains("fighting: root@pam keeps undoing the correction of name"),
        "{alert}"
    );
    // Three at once, then after 5, 10, 20 and 40 minutes, then hourly.
    assert_eq!(
        (authors(&lab).len(), lab.writes() - writes),
        (3, 9),
        "{}",
        lab.transcript()
    );
    assert_waits(&lab.wait(MINUTE * 2).await, "keeps undoing it");

    lab.root("DELETE", "/cluster/ha/rules/kedge-home-demo-worker", &[]);
    lab.wait(MINUTE * 2).await;
    assert_eq!(lab.world().ha_rules.len(), 2, "other drift waited too");
    assert!(lab.wait(HOUR * 3).await.in_sync);
    assert_eq!(lab.transcript().matches("resolved: fighting").count(), 1);
    rename(&lab);
    lab.settle().await;
    assert_eq!(authors(&lab).last().unwrap(), "name: root@pam");
}

#[tokio::test(start_paused = true)]
async fn an_undo_that_is_faster_than_a_pass_is_flapping_too_and_resume_tries_at_once() {
    let mut lab = Lab::built().await;
    let (sim, undoes) = (
        lab.sim.clone(),
        std::sync::Arc::new(std::sync::atomic::AtomicBool::new(true)),
    );
    let still_undoes = undoes.clone();
    lab.tap = Some(std::sync::Arc::new(move |write: String| {
        if write.starts_with("after PUT") && still_undoes.load(std::sync::atomic::Ordering::Relaxed)
        {
            sim.edit_config_file(vmid("demo-w1"), "name", "theirs");
        }
    }));
    let writes = lab.writes();
    rename(&lab);
    lab.start();
    assert_waits(&lab.wait(MINUTE * 3).await, "keeps undoing it");
    assert_eq!(
        (
            lab.alerts(FindingKind::Flapping).len(),
            lab.writes() - writes
        ),
        (1, 4)
    );

    undoes.store(false, std::sync::atomic::Ordering::Relaxed);
    lab.resume();
    assert!(lab.wait(MINUTE).await.in_sync);
}

#[tokio::test(start_paused = true)]
async fn a_person_who_edits_one_thing_after_another_is_not_flapping() {
    let mut lab = watched().await;
    for (key, value) in [
        ("name", "one"),
        ("memory", "2048"),
        ("cores", "1"),
        ("name", "two"),
        ("cpu", "host"),
    ] {
        lab.root_on("demo-w1", "PUT", "/config", &[(key, value)]);
        lab.settle().await;
    }
    assert_eq!(
        (authors(&lab).len(), lab.alerts(FindingKind::Flapping).len()),
        (5, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_failing_change_that_leaves_the_plan_and_comes_back_keeps_its_backoff() {
    let mut lab = Lab::built().await;
    let tries = Arc::new(AtomicUsize::new(0));
    let counted = tries.clone();
    lab.tap = Some(Arc::new(move |write| {
        let is_try = write.contains(&vmid("demo-w1").to_string());
        counted.fetch_add(usize::from(is_try), Ordering::Relaxed);
    }));
    let tries = || tries.load(Ordering::Relaxed);
    lab.interval = MINUTE / 6;
    let lab = lab.watched().await;
    lab.inject(Fault::RevokePrivilege {
        privilege: "VM.Config.Options".into(),
    });
    rename(&lab);
    lab.wait(MINUTE * 20).await;
    let before = tries();
    lab.until(|_| tries() > before).await;
    lab.wait(MINUTE / 12).await;

    let before = tries();
    lab.root_on("demo-w1", "PUT", "/config", &[("name", "demo-w1")]);
    assert!(lab.wait(MINUTE / 2).await.changes.is_empty());
    rename(&lab);
    assert_eq!(lab.wait(MINUTE / 2).await.changes.len(), 1);
    assert_eq!(tries(), before, "{}", lab.transcript());
    assert!(lab.within(MINUTE * 6, |_| tries() > before).await);
}
