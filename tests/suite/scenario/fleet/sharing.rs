//! With no key at all, what clusters share goes to one node of the site first.

use kedge_model::{EventKind, RunOptions};
use kedge_sim::guests::Service;
use kedge_sim::{Fault, GuestFault};

use super::{
    NEW, OLD, SHARED_PATCH, VERSION, WORKLOAD, assert_held, file, own_patch, sysctl, workload,
};
use crate::scenario::Lab;
use crate::scenario::bad_configs::poison;
use crate::scenario::lab::{HOUR, MINUTE, interactive};

async fn halted_on_talos(lab: Lab) -> Lab {
    let mut lab = lab.build().await.watched().await;
    lab.spoil(NEW);
    lab.write(VERSION, NEW);
    lab.until_halted().await;
    lab
}

#[tokio::test(start_paused = true)]
async fn a_bad_version_breaks_one_node_through_kills_and_lost_state_and_a_revert_ends_it() {
    let mut lab = Lab::fleet(3).build().await;
    lab.spoil(NEW);
    lab.write(VERSION, NEW);
    assert_held(
        &lab.plan().await,
        "demo3",
        "demo goes first with Talos v1.14.4",
    );
    lab.start();
    lab.until(|lab| !lab.nodes_on(NEW).is_empty()).await;
    lab.lose_state();
    lab.start();
    lab.until_halted().await;
    lab.lose_state();
    lab.start();
    let report = lab.wait(MINUTE * 10).await;
    assert_held(
        &report,
        "demo2",
        "demo has halted on Talos v1.14.4 (node demo-cp1)",
    );

    // Other changes go on, with a reboot too.
    lab.write(&own_patch("demo2"), &sysctl("vm.unrelated", 1));
    lab.change(&file("demo3"), "memory: 8192", "memory: 6144");
    lab.until(|lab| lab.nodes_with("vm.unrelated").len() == 2)
        .await;
    lab.until(|lab| lab.node("demo3-w1").hardware.memory_mib == 6144)
        .await;
    lab.wait(MINUTE * 5).await;
    assert_eq!(lab.nodes_on(NEW), ["demo-cp1"]);

    lab.write(VERSION, OLD);
    lab.settle().await;
}

#[tokio::test(start_paused = true)]
async fn apply_takes_a_good_version_everywhere_and_the_clusters_overlap_once_it_is_proven() {
    let mut lab = Lab::fleet(2);
    for cluster in [1, 2] {
        let worker =
            kedge::demo::node_line(lab.sim.settings(), cluster, kedge_model::Role::Worker, 3);
        let path = file(["demo", "demo2"][usize::from(cluster) - 1]);
        lab.write(&path, &(lab.files[&path].clone() + &worker));
    }
    let mut lab = lab.build().await;
    let before = lab.events().len();
    lab.write(VERSION, NEW);
    lab.converge().await;
    assert_eq!(lab.nodes_on(NEW).len(), 6);

    let mut at_work = Vec::new();
    let mut sets = Vec::new();
    for event in lab.events().split_off(before) {
        match (event.what, event.object) {
            (EventKind::Step { .. }, Some(node)) if !at_work.contains(&node) => {
                at_work.push(node);
                sets.push(at_work.clone());
            }
            (EventKind::Applied { .. }, Some(node)) => at_work.retain(|it| *it != node),
            _ => {}
        }
    }
    assert_eq!(sets[0], ["node demo-cp1"]);
    assert_eq!(sets[1].len(), 1, "{sets:?}");
    assert!(sets.iter().any(|set| set.len() == 2), "{sets:?}");
}

#[tokio::test(start_paused = true)]
async fn apply_stops_at_one_node_with_a_bad_patch_whether_in_one_file_or_copied() {
    let built = Lab::fleet(2).build().await.freezer()();
    for paths in [
        vec![SHARED_PATCH.to_owned()],
        vec![own_patch("demo"), own_patch("demo2")],
    ] {
        let mut lab = built.thaw();
        poison(&lab, Service::Kubelet, "vm.poison");
        for path in &paths {
            lab.write(path, &sysctl("vm.poison", 1));
        }
        assert_held(
            &lab.apply(interactive()).await,
            "demo2",
            "demo has halted on the change to",
        );
        // Neither another value nor a lost journal lets it by.
        lab.lose_state();
        for path in &paths {
            lab.write(path, &sysctl("vm.poison", 2));
        }
        assert_eq!(lab.apply(interactive()).await.exit_code(), 1);
        assert_eq!(lab.nodes_with("vm.poison"), ["demo-cp1"]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_same_new_hardware_goes_to_one_cluster_first() {
    let mut lab = Lab::fleet(2).build().await;
    for cluster in ["demo", "demo2"] {
        lab.change(&file(cluster), "cores: 2", "cores: 4");
    }
    assert_held(
        &lab.plan().await,
        "demo2",
        "demo goes first with the VMs' new cores",
    );
    lab.start();
    lab.until(|lab| lab.node("demo-cp1").hardware.cores == 4)
        .await;
    lab.inject(GuestFault::NodeUnreachable {
        node: "demo-cp1".into(),
    });
    lab.until_halted().await;
    assert_held(
        &lab.wait(MINUTE * 5).await,
        "demo2",
        "demo has halted on the VMs' new cores",
    );
    assert_eq!(lab.node("demo2-cp1").hardware.cores, 2);
}

#[tokio::test(start_paused = true)]
async fn a_bad_kubernetes_version_stays_in_one_cluster() {
    let mut lab = Lab::fleet(2).build().await;
    poison(&lab, Service::ApiServer, "1.36.6");
    for cluster in ["demo", "demo2"] {
        lab.change(&file(cluster), "1.36.5", "1.36.6");
    }
    for _ in 0..2 {
        let report = lab.apply(interactive()).await;
        assert_held(&report, "demo2", "Kubernetes v1.36.6");
        lab.lose_state();
    }
    assert_eq!(lab.nodes_with("1.36.6"), ["demo-cp1"]);
}

#[tokio::test(start_paused = true)]
async fn a_component_that_fails_in_one_cluster_reaches_no_other_until_it_is_fixed() {
    let mut lab = Lab::fleet(2).build().await.watched().await;
    lab.write(WORKLOAD, &workload("2-bad"));
    lab.until_halted().await;
    // Any commit earns the failed one another try.
    lab.write(&own_patch("demo2"), &sysctl("vm.unrelated", 1));
    lab.lose_state();
    lab.start();
    let report = lab.wait(MINUTE * 15).await;
    assert_held(&report, "demo2", "demo has halted on the change to store");
    assert_eq!(lab.clusters_with_image("store:2"), ["demo"]);
    assert_eq!(lab.nodes_with("vm.unrelated").len(), 2);

    lab.write(WORKLOAD, &workload("3"));
    lab.settle().await;
    assert_eq!(lab.clusters_with_image("store:3").len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_cluster_that_cannot_begin_keeps_nobody_waiting() {
    let built = Lab::fleet(2).build().await.freezer()();
    for policy in [
        "window: {start: '0 2 * * 0', duration: 1h}",
        "approve: disruptive",
        "mode: observe",
    ] {
        let mut lab = built.thaw();
        lab.change(&file("demo"), "  mode: enforce\n", "");
        lab.policy_of("demo", policy);
        lab.write(VERSION, NEW);
        lab.start();
        // The referee takes demo's window for the site's.
        lab.witness().declare(|declared| declared.window = None);
        lab.until(|lab| lab.nodes_on(NEW) == ["demo2-cp1", "demo2-w1"])
            .await;
    }
}

/// `demo` is on a Proxmox of its own, which only pve4 answers for.
fn on_two_proxmoxes() -> Lab {
    let mut lab = Lab::fleet(2);
    let urls = lab.sim.proxmox_urls();
    let site = lab.files["kedge.yaml"].replace(&urls.join(", "), &urls[0]);
    let far = format!(
        "  far: {{endpoints: ['{}'], token: {{secret: proxmox.token}}, ca: proxmox-ca.pem}}\n",
        urls[3]
    );
    lab.write("kedge.yaml", &(site + &far));
    lab.change(&file("demo"), "proxmox: lab", "proxmox: far");
    lab
}

#[tokio::test(start_paused = true)]
async fn a_paused_cluster_holds_no_other_up() {
    let mut lab = Lab::fleet(2).build().await.watched().await;
    lab.daemon()
        .process
        .state()
        .pause(Some("demo"), None)
        .unwrap();
    lab.write(VERSION, NEW);
    lab.wait(MINUTE * 20).await;
    assert_eq!(lab.nodes_on(NEW), ["demo2-cp1", "demo2-w1"]);
}

#[tokio::test(start_paused = true)]
async fn a_halt_on_a_proxmox_that_cannot_be_read_still_holds() {
    let mut lab = halted_on_talos(on_two_proxmoxes()).await;
    lab.inject(Fault::ApiUnreachable {
        host: Some("pve4".into()),
    });
    lab.start();
    assert_held(&lab.wait(MINUTE * 10).await, "demo2", "demo has halted");
    lab.lose_state();
    lab.start();
    lab.write(&own_patch("demo2"), &sysctl("vm.own", 70707));
    let report = lab.wait(MINUTE * 10).await;
    assert_held(
        &report,
        "demo2",
        "demo may have halted on Talos v1.14.4, and its Proxmox cannot be read",
    );
    assert_eq!(lab.nodes_with("70707").len(), 2);
    assert_eq!(lab.nodes_on(NEW), ["demo-cp1"]);
}

#[tokio::test(start_paused = true)]
async fn a_halt_outlasts_its_cluster_leaving_git_until_a_person_resumes() {
    let mut lab = halted_on_talos(Lab::fleet(2)).await;
    lab.files.remove(&file("demo"));
    lab.lose_state();
    lab.start();
    assert_held(
        &lab.wait(MINUTE * 10).await,
        "demo2",
        "demo left Git before",
    );
    assert_eq!(lab.nodes_on(NEW), ["demo-cp1"]);

    lab.inject(Fault::Clear);
    lab.resume();
    lab.settle().await;
    assert_eq!(lab.nodes_on(NEW).len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_halt_outlasts_the_broken_node_leaving_git() {
    let mut lab = Lab::fleet(2);
    for cluster in ["demo", "demo2"] {
        lab.change(
            &file(cluster),
            "  patches:\n",
            "  patches:\n    worker: [talos/gpu.yaml]\n",
        );
    }
    let mut lab = lab.build().await;
    poison(&lab, Service::Kubelet, "vm.poison");
    lab.write("talos/gpu.yaml", &sysctl("vm.poison", 1));
    lab.apply(interactive()).await;
    lab.remove_node("demo-w1");
    let options = RunOptions {
        allow_destructive: true,
        ..interactive()
    };
    let input = lab.input(options);
    lab.apply_unforeseen(input).await;
    lab.start();
    assert_held(&lab.wait(HOUR / 4).await, "demo2", "(node demo-w1)");
    assert_eq!(lab.nodes_with("vm.poison"), [""; 0]);
}
