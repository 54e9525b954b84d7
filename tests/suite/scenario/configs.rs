//! Machine configs that differ from Git.

use std::time::Duration;

use kedge_machineconfig::Config;
use kedge_model::{Action, FindingKind, Impact};
use kedge_sim::GuestFault;
use kedge_sim::guests::Service;
use kedge_sys::wire::machine::apply_configuration_request::Mode;

use super::Lab;
use super::lab::{CLUSTER, HOUR, MINUTE, NODES, assert_finds, assert_waits, destructive, id_in};

pub const SWAPPINESS: &str = "machine: {sysctls: {vm.swappiness: '7'}}";

fn config(lab: &Lab, node: &str) -> String {
    lab.node(node).active_config.unwrap().to_string()
}

pub fn holders(lab: &Lab, text: &str) -> Vec<&'static str> {
    NODES
        .into_iter()
        .filter(|node| config(lab, node).contains(text))
        .collect()
}

pub fn edit_by_hand(lab: &Lab, node: &str, mode: Mode, edit: impl FnOnce(String) -> String) {
    let edited = edit(config(lab, node));
    assert_ne!(edited, config(lab, node));
    lab.person(|guests, now| guests.person_applies(node, edited.as_bytes(), mode, now));
}

#[tokio::test(start_paused = true)]
async fn a_patch_reaches_one_node_after_another_without_a_reboot() {
    let mut lab = Lab::built().await;
    lab.patch_all(SWAPPINESS);
    assert!(
        lab.plan()
            .await
            .changes
            .iter()
            .map(|change| change.impact)
            .eq([Impact::Safe; 5])
    );
    lab.converge().await;
    assert_eq!(
        (holders(&lab, "vm.swappiness"), lab.reboots()),
        (NODES.to_vec(), vec![0; 5])
    );
    assert_eq!(
        lab.order_of(Action::Update),
        NODES.map(|node| format!("node {node}"))
    );
}

#[tokio::test(start_paused = true)]
async fn comments_order_and_layout_are_no_difference() {
    let mut lab = Lab::built().await;
    edit_by_hand(&lab, "demo-cp1", Mode::NoReboot, |text| {
        let documents = kedge_base::yaml::documents(&text).unwrap();
        let sorted = documents.iter().rev().map(|document| {
            let mut json = document.expose_json();
            json.sort_all_objects();
            format!("---\n# rewritten by another tool\n{json:#}\n")
        });
        sorted.collect()
    });
    let writes = lab.writes();
    lab.converge().await;
    assert_eq!(lab.writes(), writes);
}

#[tokio::test(start_paused = true)]
async fn a_hand_edit_is_shown_by_field_without_its_secrets_and_reverted() {
    let mut lab = Lab::built().await;
    let before = config(&lab, "demo-w2");
    let token = kedge_base::yaml::documents(&before).unwrap()[0]
        .at(&["machine", "token"])
        .unwrap()
        .as_text()
        .unwrap()
        .to_owned();
    edit_by_hand(&lab, "demo-w2", Mode::NoReboot, |text| {
        text.replace("bpf_jit_harden", "somaxconn")
            .replace(&token, "abcdef.0123456789abcdef")
    });
    let plan = kedge::report::text::plan(&lab.plan().await);
    insta::assert_snapshot!(plan);
    lab.converge().await;
    assert!(
        ![plan, lab.transcript()]
            .iter()
            .any(|said| said.contains(&token) || said.contains("0123456789abcdef"))
    );
    assert_eq!(config(&lab, "demo-w2"), before);
}

#[tokio::test(start_paused = true)]
async fn a_staged_config_is_noticed_and_replaced() {
    let mut lab = Lab::built().await;
    edit_by_hand(&lab, "demo-w2", Mode::Staged, |text| {
        text.replace("bpf_jit_harden", "somaxconn")
    });
    assert_eq!(
        lab.plan().await.changes[0].fields[0].name,
        "config staged for the next boot"
    );
    lab.converge().await;
    let node = lab.node("demo-w2");
    assert_eq!(
        (node.persisted_config, lab.reboots()),
        (node.active_config, vec![0; 5])
    );
}

#[tokio::test(start_paused = true)]
async fn a_config_that_cuts_a_node_off_is_only_tried() {
    let mut lab = Lab::built().await;
    lab.inject(GuestFault::ConfigCutsNetwork {
        text: "mtu: 1300".into(),
    });
    lab.start();
    lab.patch_all("apiVersion: v1alpha1\nkind: LinkConfig\nname: eth0\nmtu: 1300");
    assert_finds(
        &lab.wait(HOUR).await,
        FindingKind::Halted,
        &["demo-cp1", "stopped answering"],
    );
    assert!(
        holders(&lab, "mtu: 1300").is_empty() && NODES.iter().all(|node| lab.node(node).healthy)
    );
    lab.change("talos/own.yaml", "1300", "1400");
    lab.settle().await;
    lab.wait(HOUR).await;
    assert_eq!(
        (holders(&lab, "mtu: 1400"), lab.reboots()),
        (NODES.to_vec(), vec![0; 5])
    );
}

#[tokio::test(start_paused = true)]
async fn a_config_fix_needs_no_kubernetes() {
    let mut lab = Lab::built().await;
    edit_by_hand(&lab, "demo-cp1", Mode::NoReboot, |text| {
        text.replace("0.253", "0.252")
    });
    lab.inject(GuestFault::UnhealthyWithConfig {
        service: Service::Etcd,
        text: "0.252".into(),
        node: None,
    });
    for node in &NODES[1..3] {
        edit_by_hand(&lab, node, Mode::NoReboot, |text| {
            text.replace("0.253", "0.252")
        });
    }
    tokio::time::sleep(MINUTE).await;
    assert!(!lab.world().guests.clusters["demo"].quorum);
    lab.converge().await;
    assert!(lab.world().guests.clusters["demo"].quorum);
}

#[tokio::test(start_paused = true)]
async fn a_new_contract_waits_for_approval_and_a_version_bump_keeps_the_old_one() {
    let mut lab = Lab::built_on("1.13.4").await;
    let without_installer = |lab: &Lab| {
        Config::parse(config(lab, "demo-cp1").as_bytes())
            .unwrap()
            .with_installer_image("any")
            .digest()
    };
    let before = without_installer(&lab);
    lab.write("talos/version", "v1.14.3");
    lab.converge().await;
    assert_eq!(
        (
            without_installer(&lab),
            lab.node("demo-cp1").version.to_string()
        ),
        (before.clone(), "v1.14.3".into())
    );

    lab.change(CLUSTER, "contract: v1.13", "contract: v1.14");
    let (writes, report) = (lab.writes(), lab.apply(destructive()).await);
    assert_waits(&report, "a new contract");
    assert_eq!(lab.writes(), writes);
    lab.start();
    lab.wait(MINUTE).await;
    lab.approve(&id_in(&report));
    lab.settle().await;
    assert_ne!(without_installer(&lab), before);
}

#[tokio::test(start_paused = true)]
async fn certificates_are_renewed_and_an_expiring_ca_is_announced() {
    const DAY: Duration = Duration::from_secs(86_400);
    let mut lab = Lab::built().await;
    lab.interval = DAY * 200;
    lab.start();
    lab.wait(DAY * 400).await;
    lab.patch_all(SWAPPINESS);
    lab.settle().await;
    assert_eq!(
        (holders(&lab, "vm.swappiness"), lab.status().findings),
        (NODES.to_vec(), vec![])
    );

    lab.kill();
    let expiry = lab.load().unwrap().clusters["demo"]
        .expiries
        .iter()
        .map(|(_, expiry)| *expiry)
        .min()
        .unwrap();
    tokio::time::sleep((expiry - DAY * 91 - lab.clock.now()).to_std().unwrap()).await;
    assert_eq!(lab.plan().await.findings, []);
    tokio::time::sleep(DAY * 2).await;
    assert_finds(
        &lab.plan().await,
        FindingKind::Notice,
        &[&format!("CA expires on {}", expiry.format("%Y-%m-%d"))],
    );
}
