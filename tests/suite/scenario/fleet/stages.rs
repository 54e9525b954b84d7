//! `policy.after` and `soak`. `demo2` comes after `demo`.

use std::time::Duration;

use kedge::report::{page, text};
use kedge_model::RunOptions;
use kedge_sim::{Fault, GuestFault};
use tokio::time::sleep;

use super::{
    NEW, OLD, SHARED_PATCH, VERSION, WORKLOAD, assert_held, file, own_patch, sysctl, wait_of,
};
use crate::scenario::Lab;
use crate::scenario::lab::{MINUTE, interactive};

const SOAK: Duration = Duration::from_secs(30 * 60);
const STAGING: [&str; 2] = ["demo-cp1", "demo-w1"];

fn staged() -> Lab {
    let mut lab = Lab::fleet(2);
    lab.put_after("demo2", "demo", SOAK);
    lab
}

/// Staging has just taken the new Talos.
async fn soaking(lab: Lab) -> Lab {
    let mut lab = lab.build().await.watched().await;
    lab.write(VERSION, NEW);
    lab.until(|lab| {
        let mut waits = lab.status().changes.into_iter().filter_map(|it| it.waits);
        waits.any(|wait| wait.until.is_some())
    })
    .await;
    lab
}

/// Production begins after `time`, and within minutes.
async fn assert_begins_after(lab: &Lab, time: Duration) {
    sleep(time - MINUTE / 4).await;
    assert_eq!(lab.nodes_on(NEW), STAGING, "{}", lab.transcript());
    assert!(!lab.node("demo2-cp1").cordoned);
    let has_begun = lab
        .within(MINUTE * 8, |lab| lab.nodes_on(NEW).len() > 2)
        .await;
    assert!(has_begun, "{:#?}\n{}", lab.status(), lab.transcript());
}

#[tokio::test(start_paused = true)]
async fn production_follows_after_the_soak_and_all_say_until_when() {
    let mut lab = soaking(staged()).await;
    let status = lab.full_status();
    let wait = wait_of(&status.report, "demo2");
    let until = wait.until.unwrap();
    assert_eq!(wait.cluster.as_deref(), Some("demo"));
    assert!((until - (lab.clock.now() + SOAK)).num_seconds().abs() < 5);
    let says = format!(
        "talos/version soaks in demo for 30m, until {}",
        until.format("%F %T UTC")
    );
    assert!(text::plan(&status.report).contains(&says));
    let html = page::render(&status, &[], lab.clock.now());
    for part in [
        &says,
        "<th>demo</th><th>demo2</th>",
        r#"<th>Talos</th><td class="">v1.14.4</td><td class="odd">v1.14.3 → v1.14.4</td>"#,
        &format!("<td>demo, until {}</td>", until.format("%F %R UTC")),
    ] {
        assert!(html.contains(part), "{part}\n{html}");
    }

    let writes = lab.writes();
    sleep(MINUTE * 20).await;
    assert_eq!(lab.writes(), writes, "the soak wrote");
    assert_begins_after(&lab, MINUTE * 10).await;
    lab.settle().await;
}

#[tokio::test(start_paused = true)]
async fn kubernetes_patches_and_components_soak_too() {
    let mut lab = staged();
    lab.write("talos/kubernetes", "1.36.5");
    for cluster in ["demo", "demo2"] {
        lab.change(&file(cluster), "1.36.5", "{file: talos/kubernetes}");
    }
    let mut lab = lab.build().await.watched().await;
    lab.write("talos/kubernetes", "1.36.6");
    // A value that is taken out is a change too.
    lab.write(SHARED_PATCH, "");
    lab.change(WORKLOAD, "store:1", "store:2");
    lab.wait(SOAK).await;
    assert_eq!(lab.nodes_with("1.36.6"), STAGING);
    assert_eq!(lab.nodes_with("vm.shared"), ["demo2-cp1", "demo2-w1"]);
    assert_eq!(lab.clusters_with_image("store:2"), ["demo"]);
    lab.settle().await;
}

#[tokio::test(start_paused = true)]
async fn sickness_restarts_the_soak_even_while_no_kedge_runs() {
    let mut soaked = soaking(staged()).await;
    sleep(MINUTE * 20).await;
    soaked.kill();
    let soaked = soaked.freezer()();
    for is_watched in [true, false] {
        let mut lab = soaked.thaw();
        if is_watched {
            lab.start();
        }
        lab.inject(GuestFault::NodeUnreachable {
            node: "demo-w1".into(),
        });
        sleep(MINUTE * 3).await;
        if is_watched {
            assert_held(&lab.status(), "demo2", "and it is not healthy");
        }
        lab.inject(Fault::Clear);
        if !is_watched {
            sleep(MINUTE).await;
            lab.start();
        }
        assert_begins_after(&lab, SOAK).await;
    }
}

#[tokio::test(start_paused = true)]
async fn no_restart_lost_state_or_wrong_clock_shortens_the_soak() {
    let mut soaked = soaking(staged()).await;
    sleep(MINUTE * 20).await;
    soaked.kill();
    let soaked = soaked.freezer()();
    for (keeps_state, left) in [(true, MINUTE * 10), (false, SOAK)] {
        let mut lab = soaked.thaw();
        if !keeps_state {
            lab.lose_state();
        }
        lab.skew_clock(120);
        lab.start();
        sleep(MINUTE).await;
        lab.skew_clock(240);
        assert_begins_after(&lab, left - MINUTE).await;
    }
}

#[tokio::test(start_paused = true)]
async fn apply_counts_the_time_between_its_runs_by_the_nodes_and_now_passes_no_soak() {
    let mut lab = staged().build().await;
    lab.write(VERSION, NEW);
    assert_held(
        &lab.plan().await,
        "demo2",
        "demo must first run talos/version for 30m",
    );
    assert_eq!(lab.apply(interactive()).await.exit_code(), 2);

    sleep(SOAK - MINUTE).await;
    lab.skew_clock(240);
    let now = RunOptions {
        ignore_window: true,
        ..interactive()
    };
    assert_held(&lab.apply(now).await, "demo2", "soaks in demo");
    assert_eq!(lab.nodes_on(NEW), STAGING);

    lab.skew_clock(0);
    sleep(MINUTE * 2).await;
    lab.converge().await;
}

#[tokio::test(start_paused = true)]
async fn without_a_soak_one_apply_goes_through_every_stage_in_order() {
    let mut lab = Lab::fleet(3);
    lab.policy_of("demo", "after: [demo2]");
    lab.policy_of("demo2", "after: [demo3]");
    // The middle stage lacks the patch, so the last asks the first.
    lab.change(&file("demo2"), &format!("{SHARED_PATCH}, "), "");
    let mut lab = lab.build().await;
    lab.write(SHARED_PATCH, &sysctl("vm.shared", 1));
    assert_held(
        &lab.plan().await,
        "demo",
        "demo3 must first run talos/shared.yaml",
    );
    lab.write(VERSION, NEW);
    lab.converge().await;
    let order =
        ["demo3", "demo2", "demo"].map(|it| [format!("node {it}-cp1"), format!("node {it}-w1")]);
    assert_eq!(lab.order_of(kedge_model::Action::Roll), order.concat());
}

#[tokio::test(start_paused = true)]
async fn drift_and_values_of_its_own_do_not_wait_even_without_a_journal() {
    let mut lab = soaking(staged()).await;
    lab.lose_state();
    lab.write(
        &own_patch("demo2"),
        &format!("{}\n---\n{}", sysctl("vm.own", 0), sysctl("vm.mine", 1)),
    );
    lab.change(&file("demo2"), "memory: 8192", "memory: 6144");
    lab.change(&file("demo2"), "1.36.5", "1.36.6");
    lab.start();
    let is_done = |lab: &Lab| {
        let worker = lab.node("demo2-w1");
        lab.nodes_with("vm.mine").len() == 2
            && worker.hardware.memory_mib == 6144
            && worker
                .kubernetes
                .values()
                .any(|it| it.to_string() == "v1.36.6")
    };
    assert!(
        lab.within(MINUTE * 20, is_done).await,
        "{:#?}\n{}",
        lab.status(),
        lab.transcript()
    );

    sleep(MINUTE * 2).await;
    lab.edit_config("demo2-w1", "vm.shared", "vm.by_hand").await;
    let is_corrected = |lab: &Lab| lab.nodes_with("vm.by_hand").is_empty();
    assert!(!is_corrected(&lab) && lab.within(MINUTE * 4, is_corrected).await);
    assert_eq!(lab.nodes_on(NEW), STAGING);
}

#[tokio::test(start_paused = true)]
async fn a_revert_mends_a_halted_node_at_once() {
    let mut lab = soaking(staged()).await;
    lab.inject(GuestFault::UnhealthyOnVersion {
        service: kedge_sim::guests::Service::Kubelet,
        version: NEW.parse().unwrap(),
        node: Some("demo2-cp1".into()),
    });
    lab.until_halted().await;
    lab.lose_state();
    lab.write(VERSION, OLD);
    lab.start();
    let is_mended = |lab: &Lab| {
        let node = lab.node("demo2-cp1");
        node.healthy && node.version.to_string() == OLD
    };
    assert!(
        lab.within(MINUTE * 10, is_mended).await,
        "{}",
        lab.transcript()
    );
}

#[tokio::test(start_paused = true)]
async fn a_stage_that_does_not_move_says_why() {
    let mut lab = staged().build().await;
    lab.write(VERSION, NEW);
    lab.change(&file("demo"), "mode: enforce", "mode: observe");
    let report = lab.apply(interactive()).await;
    assert_held(
        &report,
        "demo2",
        "demo must first run talos/version for 30m; there, the mode is `observe`",
    );
    assert_eq!(lab.nodes_on(NEW), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_new_cluster_is_built_at_once_and_then_waits_for_a_stage_that_is_not() {
    let mut lab = staged();
    lab.change(&file("demo"), "mode: enforce", "mode: observe");
    // Newer than the template.
    lab.write(VERSION, NEW);
    let input = lab.input(interactive());
    lab.apply_unforeseen(input).await;
    assert_eq!(lab.nodes_on(NEW), ["demo2-cp1", "demo2-w1"]);
    assert_eq!(lab.clusters_with_image("store:1"), ["demo2"]);

    lab.write(SHARED_PATCH, &sysctl("vm.shared", 1));
    assert_held(&lab.plan().await, "demo2", "and it has not been built");
}

#[tokio::test(start_paused = true)]
async fn cycles_unknown_names_and_a_soak_in_nothing_are_refused() {
    for (policies, says) in [
        (
            ["after: [demo2]", "after: [demo]"],
            "there is a cycle: demo → demo2 → demo",
        ),
        (
            ["after: []", "after: [demo2]"],
            "there is a cycle: demo2 → demo2",
        ),
        (
            ["after: []", "after: [dem]"],
            "the site has no cluster `dem`",
        ),
        (["after: []", "soak: 1h"], "there is no cluster to soak in"),
    ] {
        let mut lab = Lab::fleet(2);
        lab.policy_of("demo", policies[0]);
        lab.policy_of("demo2", policies[1]);
        let problems = kedge_spec::validate(&lab.tree(), &Default::default())
            .err()
            .unwrap()
            .0;
        assert_eq!(problems.len(), 1, "{problems:?}");
        assert!(
            problems[0].message.contains(says) && problems[0].line.is_some(),
            "{problems:?}"
        );
    }
}
