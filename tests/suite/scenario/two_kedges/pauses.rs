//! Pauses across daemons, and commands beside them.

use kedge_sim::Fault;
use tokio::time::sleep;

use super::bastion::Link;
use super::lease::pair;
use super::{LEASE, Pair};
use crate::scenario::lab::{MINUTE, interactive};

impl Pair {
    pub(super) async fn pause_on(&self, bastion: usize) {
        let process = self.bastions[bastion].process();
        process.state().pause(None, Some("a new switch")).unwrap();
        sleep(MINUTE).await;
        self.until(|_| !process.status().finishing).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_on_either_daemon_holds_both_and_outlasts_a_takeover() {
    for given_on in 0..2 {
        let mut pair = pair().await;
        pair.begin_rollout().await;
        pair.pause_on(given_on).await;
        assert!(
            pair.bastions
                .iter()
                .all(|it| it.has_logged("paused: a new switch"))
        );
        pair.assert_writes_nothing().await;
        assert!(pair.bastions[0].leads());

        pair.bastions[0].daemon = None;
        pair.bastions[1].journal = Default::default();
        pair.bastions[1].start();
        pair.assert_writes_nothing().await;
        assert!(pair.bastions[1].leads() && pair.bastions[1].status().paused);

        pair.bastions[1].process().state().resume(None).unwrap();
        pair.until_in_sync(1).await;
        pair.bastions[0].start();
        sleep(MINUTE).await;
        assert!(pair.bastions.iter().all(|it| !it.status().paused));
        assert_eq!(pair.lab.reboots(), [1; 3]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_resume_ends_only_the_pause_that_its_author_saw() {
    let pair = pair().await;
    pair.pause_on(0).await;
    pair.bastions[1].link.send_replace(Link::Down);
    pair.bastions[1].process().state().resume(None).unwrap();
    pair.pause_on(0).await;
    let warning = pair.bastions[1].status().warnings.remove(0);
    assert!(
        warning.message.contains("has not reached the lease"),
        "{warning}"
    );
    pair.bastions[1].link.send_replace(Link::Up);
    sleep(MINUTE).await;
    assert!(pair.bastions.iter().all(|it| it.status().paused));
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_comes_back_from_a_backup_ends_no_pause() {
    let pair = pair().await;
    let backup = pair.record().to_string();
    pair.pause_on(0).await;
    let restored = [("map", "node=pve1,id=0000:0000"), ("description", &backup)];
    pair.lab.root("PUT", LEASE, &restored);
    sleep(MINUTE * 5).await;
    assert!(pair.bastions.iter().all(|it| it.status().paused));
    assert_eq!(pair.record()["pauses"]["site"]["reason"], "a new switch");
}

#[tokio::test(start_paused = true)]
async fn apply_is_refused_while_a_daemon_leads_and_keeps_it_out_after_a_pause() {
    let mut pair = pair().await;
    pair.lab.write("talos/version", "v1.14.4");
    let newer = pair.commit();
    let laptop = pair.laptop(1);
    let refusal = laptop.apply(interactive()).await.unwrap_err();
    assert!(
        refusal.to_string().contains("north holds the lease"),
        "{refusal}"
    );
    // A wrong clock only delays the refusal.
    laptop.skew.store(200, std::sync::atomic::Ordering::Relaxed);
    let refusal = laptop.apply(interactive()).await.unwrap_err();
    assert!(refusal.to_string().contains("kedge pause"), "{refusal}");

    pair.pause_on(0).await;
    pair.bastions.iter_mut().for_each(|it| it.fetch(&newer));
    pair.lab.inject(Fault::LoseReplies { count: 1 });
    let resume_too_early = async {
        pair.until(|pair| pair.lab.reboots().contains(&1)).await;
        pair.bastions[0].process().state().resume(None).unwrap();
        pair.until(|pair| pair.bastions[0].has_logged("laptop holds the lease"))
            .await;
    };
    let (applied, ()) = tokio::join!(laptop.apply(interactive()), resume_too_early);
    assert!(applied.unwrap().in_sync);
    pair.until(|pair| pair.record()["writer"]["name"] == "north")
        .await;
    assert_eq!(pair.lab.reboots(), [1; 3]);
}

#[tokio::test(start_paused = true)]
async fn apply_waits_out_a_daemon_that_has_died() {
    let mut pair = pair().await;
    pair.bastions.iter_mut().for_each(|it| it.daemon = None);
    pair.lab.write("talos/version", "v1.14.4");
    pair.commit();
    sleep(MINUTE * 2).await;
    assert!(pair.laptop(1).apply(interactive()).await.unwrap().in_sync);
    let record = pair.record();
    assert!(
        record["writer"].is_null() && record["commit"] == "commit1",
        "{record}"
    );
}
