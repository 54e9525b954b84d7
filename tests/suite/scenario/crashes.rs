//! kedge is killed before and after every single write, and restarted with and without its state
//! directory.

use std::sync::{Arc, Mutex};

use kedge::demo::Shape;
use kedge_model::{Blocker, Role};
use kedge_sim::Pve;

use super::lab::{CLUSTER, Frozen, MINUTE, on_talos};
use super::maintenance::is_at_rest;
use super::outcome::{differences, outcome};
use super::sdn::UNLOCK;
use super::{Lab, components, metal, plain};

/// Lets the daemon finish. A person approves whatever waits for that, and breaks the SDN's lock
/// when told to, since approvals and tokens are lost with the state.
async fn finish(lab: &mut Lab) {
    lab.start();
    let unapproved = |lab: &Lab| {
        let waiting = lab.status().changes.into_iter().filter(|change| {
            change
                .waits
                .as_ref()
                .is_some_and(|wait| wait.on == Blocker::Approval)
        });
        waiting.filter_map(|change| change.id).next()
    };
    let is_locked_out = |lab: &Lab| {
        lab.status()
            .findings
            .iter()
            .any(|finding| finding.problem.message.contains(UNLOCK))
    };
    while !is_at_rest(&lab.status()) {
        lab.until(|lab| {
            is_at_rest(&lab.status()) || unapproved(lab).is_some() || is_locked_out(lab)
        })
        .await;
        if is_locked_out(lab) {
            lab.root("DELETE", "/cluster/sdn/lock", &[("force", "1")]);
            lab.until(|lab| !is_locked_out(lab)).await;
        }
        if let Some(id) = unapproved(lab) {
            lab.approve(&id);
        }
    }
    lab.kill();
    tokio::time::sleep(MINUTE * 2).await;
}

/// The work grows with the cube of the nodes.
async fn with_one_worker(talos: &str) -> Lab {
    Lab::empty_with(
        on_talos(talos),
        Shape {
            nodes: 4,
            ..Shape::default()
        },
    )
    .build()
    .await
}

/// Whether the state directory is kept, for the kill of this number. The world after one write is
/// the world before the next, so by default each is tried once with it and once without.
/// `KEDGE_KILLS=all` tries both at every kill.
fn states_to_try(kill: usize) -> Vec<bool> {
    if std::env::var("KEDGE_KILLS").is_ok_and(|it| it == "all") {
        return vec![true, false];
    }
    vec![kill % 2 == 1]
}

/// The lab as each kill leaves it, and whether it has kept its state directory.
pub fn after_each(kills: &[(String, Frozen)]) -> impl Iterator<Item = (Lab, bool)> {
    kills
        .iter()
        .enumerate()
        .flat_map(|(number, (write, frozen))| {
            states_to_try(number).into_iter().map(move |keeps_state| {
                println!("kill {number}, {write}, state kept: {keeps_state}");
                let mut run = frozen.thaw();
                if !keeps_state {
                    run.lose_state();
                }
                (run, keeps_state)
            })
        })
}

pub async fn survives_every_kill(mut lab: Lab) {
    let (kills, freeze, writes) = (
        Arc::new(Mutex::new(Vec::new())),
        lab.freezer(),
        lab.writes(),
    );
    let seen = kills.clone();
    lab.tap = Some(Arc::new(move |write| {
        seen.lock().unwrap().push((write, freeze()))
    }));
    finish(&mut lab).await;
    let (calm, kills) = (outcome(&lab), std::mem::take(&mut *kills.lock().unwrap()));
    assert_eq!(
        kills.len() as u64,
        2 * (lab.writes() - writes),
        "a write went unseen"
    );
    assert!(
        lab.world()
            .guests
            .clusters
            .values()
            .all(|cluster| cluster.bootstraps == 1)
    );
    println!("{} writes", kills.len() / 2);
    for (mut run, _) in after_each(&kills) {
        finish(&mut run).await;
        assert_eq!(
            differences(&calm, &outcome(&run)),
            [""; 0],
            "{}",
            run.transcript()
        );
        let writes = run.writes();
        let input = run.input(super::lab::interactive());
        assert!(is_at_rest(&run.apply_unforeseen(input).await) && run.writes() == writes);
    }
}

#[tokio::test(start_paused = true)]
async fn a_first_build() {
    survives_every_kill(Lab::empty()).await;
}

#[tokio::test(start_paused = true)]
async fn a_talos_upgrade_through_the_lifecycle_service() {
    let mut lab = with_one_worker("1.14.3").await;
    lab.write("talos/version", "v1.14.4");
    survives_every_kill(lab).await;
}

#[tokio::test(start_paused = true)]
async fn a_talos_upgrade_through_the_machine_service() {
    let mut lab = with_one_worker("1.12.6").await;
    lab.write("talos/version", "v1.12.7");
    survives_every_kill(lab).await;
}

#[tokio::test(start_paused = true)]
async fn a_kubernetes_upgrade() {
    // It reboots nothing, so a third control plane would only repeat the second.
    let mut lab = Lab::with_nodes(on_talos("1.14.3"), 2);
    lab.add_node(Role::ControlPlane, 2);
    lab.policy("allowDowntime: true");
    let mut lab = lab.build().await;
    lab.change(CLUSTER, "1.36.5", "1.37.1");
    survives_every_kill(lab).await;
}

#[tokio::test(start_paused = true)]
async fn a_config_that_restarts_the_kubelet() {
    let mut lab = with_one_worker("1.14.3").await;
    lab.patch_all(super::bad_configs::KUBELET_FLAG);
    survives_every_kill(lab).await;
}

#[tokio::test(start_paused = true)]
async fn a_memory_change() {
    let mut lab = with_one_worker("1.14.3").await;
    lab.change(CLUSTER, "memory: 4096", "memory: 6144");
    lab.change(CLUSTER, "memory: 8192", "memory: 6144");
    survives_every_kill(lab).await;
}

#[tokio::test(start_paused = true)]
async fn a_change_of_components() {
    let mut lab = Lab::empty();
    components::declare(&mut lab);
    let mut lab = lab.build().await;
    lab.change("k8s/store/store.yaml", "store:1", "store:2");
    lab.change(CLUSTER, "[shop, store]", "[store]");
    survives_every_kill(lab).await;
}

#[tokio::test(start_paused = true)]
async fn a_control_plane_removal() {
    let mut lab = Lab::built().await;
    lab.remove_node("demo-cp1");
    survives_every_kill(lab).await;
}

#[tokio::test(start_paused = true)]
async fn a_build_from_bare_hosts() {
    for pve in [Pve::V8, Pve::V9] {
        survives_every_kill(plain::with_everything_shared(pve)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_power_cycle_of_a_plain_vm() {
    let mut lab = plain::with_everything_shared(Pve::V9).build().await;
    lab.change("kedge.yaml", "user: admin", "user: ops\n        cores: 4");
    survives_every_kill(lab).await;
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_of_bare_metal() {
    let mut lab = metal::mixed().build().await;
    lab.write("talos/version", "v1.14.4");
    survives_every_kill(lab).await;
}

#[tokio::test(start_paused = true)]
async fn an_adoption() {
    let mut foreign = super::adoption::Foreign::plain().await;
    foreign.draft().await;
    survives_every_kill(foreign.lab).await;
}
