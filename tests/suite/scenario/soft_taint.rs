//! The taint that keeps evicted pods off the nodes that are yet to roll.

use std::collections::BTreeSet;
use std::time::Duration;

use kedge::reconcile;
use kedge_model::{Action, FindingKind, RunOptions, SOFT_TAINT};
use kedge_sim::{GuestFault, Settings};
use serde_json::{Value, json};

use super::Lab;
use super::components::workload;
use super::lab::{CLUSTER, Frozen, HOUR, MINUTE, assert_finds, interactive};

const NEW: &str = "v1.14.4";

impl Lab {
    pub fn tainted(&self) -> Vec<String> {
        let nodes = self
            .sim
            .with_guests(|guests, _| guests.objects("demo", "Node"));
        let is_tainted = |node: &&Value| node["spec"]["taints"].to_string().contains(SOFT_TAINT);
        let name = |node: &Value| node["metadata"]["name"].as_str().unwrap().to_owned();
        nodes.iter().filter(is_tainted).map(name).collect()
    }
}

/// One control plane, and three workers.
async fn built() -> Lab {
    let mut lab = Lab::with_nodes(Settings::default(), 2);
    (2..=3).for_each(|index| lab.add_node(kedge_model::Role::Worker, index));
    lab.policy("allowDowntime: true");
    lab.build().await
}

/// The first worker has just been cordoned.
async fn in_mid_rollout() -> Frozen {
    let mut lab = built().await.watched().await;
    lab.write("talos/version", NEW);
    lab.until(|lab| lab.node("demo-w1").cordoned).await;
    assert_eq!(lab.tainted(), ["demo-w2", "demo-w3"]);
    lab.kill();
    lab.freezer()()
}

#[tokio::test(start_paused = true)]
async fn no_evicted_pod_lands_on_a_node_that_is_yet_to_roll() {
    let lab = built().await;
    let shop = kedge_base::yaml::documents(&workload("Deployment", "shop")).unwrap();
    let mut shop = shop[0].expose_json();
    shop["spec"]["replicas"] = json!(8);
    lab.person(|guests, now| guests.person_puts("demo", shop, now));
    let mut lab = lab.watched().await;
    let pods = |lab: &Lab| {
        let all = lab
            .sim
            .with_guests(|guests, _| guests.objects("demo", "Pod"));
        let own = all
            .iter()
            .filter(|pod| pod["metadata"]["labels"]["app"] == "shop");
        let place = |pod: &Value| {
            Some((
                pod["metadata"]["name"].to_string(),
                pod["spec"]["nodeName"].as_str()?.to_owned(),
            ))
        };
        BTreeSet::from_iter(own.filter_map(place))
    };
    lab.write("talos/version", NEW);
    lab.until(|lab| lab.reboots()[0] == 1).await;
    let (mut known, mut moved) = (pods(&lab), 0);
    while !lab.wait(Duration::from_secs(1)).await.in_sync {
        for (pod, node) in &pods(&lab) - &known {
            assert_eq!(lab.node(&node).version.to_string(), NEW, "{pod} on {node}");
            moved += 1;
        }
        known.extend(pods(&lab));
    }
    assert!(moved >= 6, "{moved}");
    assert_eq!(lab.tainted(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn it_goes_at_a_halt_a_revert_or_the_end_of_the_window_and_without_the_state() {
    let frozen = in_mid_rollout().await;
    let ends: [fn(&mut Lab); 3] = [
        |lab| {
            lab.inject(GuestFault::UpgradeReverts {
                node: "demo-w1".into(),
            })
        },
        |lab| lab.write("talos/version", "v1.14.3"),
        |lab| lab.policy("window: {start: '0 2 * * 6', duration: 1h}"),
    ];
    for end in ends {
        let mut lab = frozen.thaw();
        lab.lose_state();
        end(&mut lab);
        lab.start();
        lab.wait(MINUTE * 15).await;
        assert_eq!(
            (lab.tainted(), &lab.reboots()[2..]),
            (vec![], &[0, 0][..]),
            "{}",
            lab.transcript()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_plans_no_removal_of_it() {
    let mut lab = in_mid_rollout().await.thaw();
    lab.start();
    lab.pause();
    let report = lab.wait(MINUTE * 5).await;
    assert_eq!(lab.tainted(), ["demo-w2", "demo-w3"]);
    let actions = Vec::from_iter(report.changes.iter().map(|it| it.action));
    assert_eq!(actions, [Action::Roll; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_release_takes_it_off() {
    let mut lab = in_mid_rollout().await.thaw();
    let own = json!({"key": "example.com/gpu", "effect": "NoSchedule"});
    let mut node = lab.object("Node", "demo-w3");
    node["spec"]["taints"]
        .as_array_mut()
        .unwrap()
        .push(own.clone());
    lab.person(|guests, now| guests.person_puts("demo", node, now));
    // The daemon dies between two nodes.
    let (freeze, sim) = (lab.freezer(), lab.sim.clone());
    let (sender, between) = std::sync::mpsc::channel();
    lab.tap = Some(std::sync::Arc::new(move |_| {
        let mut vms = sim.inspect().vms.into_values();
        if !vms.any(|vm| {
            vm.config
                .get("description")
                .is_some_and(|it| it.contains("\"claim\""))
        }) {
            let _ = sender.send(freeze());
        }
    }));
    lab.start();
    assert!(lab.within(HOUR, |lab| lab.node("demo-w2").cordoned).await);
    lab.kill();

    let mut lab = between.recv().unwrap().thaw();
    assert_eq!(lab.tainted(), ["demo-w2", "demo-w3"]);
    let release = Some("demo".into());
    let input = lab.input(RunOptions {
        release,
        ..interactive()
    });
    let plans = reconcile::apply(&lab.context(&lab.journal), &input, input.scopes()).await;
    assert!(plans.iter().all(|(_, plan)| plan.changes.is_empty()));
    assert_eq!(lab.tainted(), [""; 0]);
    assert_eq!(
        lab.object("Node", "demo-w3")["spec"]["taints"],
        json!([own])
    );
}

#[tokio::test(start_paused = true)]
async fn observe_mode_leaves_it_and_says_so() {
    let mut lab = in_mid_rollout().await.thaw();
    lab.change(CLUSTER, "mode: enforce", "mode: observe");
    let writes = lab.writes();
    let report = lab.apply(interactive()).await;
    assert!(format!("{report:?}").contains(SOFT_TAINT) && lab.writes() == writes);
}

#[tokio::test(start_paused = true)]
async fn a_cluster_that_leaves_git_in_mid_rollout_is_said_to_be_unfinished() {
    let mut lab = in_mid_rollout().await.thaw();
    lab.files.remove(CLUSTER);
    assert_finds(
        &lab.plan().await,
        FindingKind::Notice,
        &["work on demo-w1 is unfinished"],
    );
}
