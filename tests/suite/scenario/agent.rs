//! The guest agent's extension, whose service holds a boot up until the VM has the agent's port.

use kedge_model::FindingKind;
use kedge_sim::Settings;

use super::Lab;
use super::lab::{CLUSTER, HOUR, assert_finds, interactive, on_talos};

const FILE: &str = "talos/schematic.yaml";
pub const AGENT: &str =
    "customization: {systemExtensions: {officialExtensions: [siderolabs/qemu-guest-agent]}}";
const ID: &str = "ce4c980550dd2ab1b17bbf2b08801c7eb59418eafe8f279833297925d67c7515";

/// Git gives only the id, as the factory's page hands it out.
async fn name_by_id(lab: &mut Lab) {
    let factory = lab.sim.settings().factory_address();
    let request = http::Request::post("/schematics").body(AGENT.into());
    let session = lab.sim.dial(factory.into(), None).unwrap();
    assert!(
        session
            .call(request.unwrap())
            .await
            .unwrap()
            .status()
            .is_success()
    );
    lab.change(CLUSTER, FILE, ID);
}

/// No node is left to reboot by itself.
async fn assert_boots_end(lab: &Lab, reboots: &[u64]) {
    tokio::time::sleep(HOUR * 2).await;
    assert_eq!(lab.reboots(), reboots);
}

#[tokio::test(start_paused = true)]
async fn adding_the_extension_turns_the_agent_on_in_the_same_turn() {
    // Up to 1.12 the upgrade reboots the node by itself.
    for (talos, reboots) in [("1.14.3", 1), ("1.12.6", 2)] {
        let mut lab = Lab::with_nodes(on_talos(talos), 3).build().await;
        lab.write(FILE, AGENT);
        lab.converge().await;
        assert_boots_end(&lab, &[reboots; 3]).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_clone_of_a_template_without_the_option_starts_with_it() {
    let mut lab = Lab::with_nodes(Settings::default(), 3);
    lab.write(FILE, AGENT);
    let input = lab.input(interactive());
    assert!(lab.apply_unforeseen(input).await.in_sync);
    assert!(!lab.transcript().contains("power-cycle"));
    assert_boots_end(&lab, &[1; 3]).await;
}

#[tokio::test(start_paused = true)]
async fn an_extension_behind_an_id_is_found_on_the_nodes() {
    let mut lab = Lab::with_nodes(Settings::default(), 3).build().await;
    name_by_id(&mut lab).await;
    lab.converge().await;
    assert_boots_end(&lab, &[2; 3]).await;

    let mut lab = Lab::with_nodes(Settings::default(), 3);
    name_by_id(&mut lab).await;
    lab.change(CLUSTER, "  template: 9100\n", "");
    let lab = lab.watched().await;
    assert_boots_end(&lab, &[1; 3]).await;
}

#[tokio::test(start_paused = true)]
async fn turning_the_agent_off_beside_its_extension_is_refused_or_named() {
    let mut lab = Lab::with_nodes(Settings::default(), 3).build().await;
    lab.change(CLUSTER, "\nvm:\n", "\nvm:\n  agent: false\n");
    lab.write(FILE, AGENT);
    let problems = lab.load().unwrap_err().to_string();
    assert!(problems.contains("never finishes booting"), "{problems}");

    name_by_id(&mut lab).await;
    lab.start();
    let report = lab.until_halted().await;
    assert_finds(&report, FindingKind::Halted, &["ext-qemu-guest-agent"]);
    assert_finds(&report, FindingKind::Notice, &["take `agent: false` out"]);
    lab.change(CLUSTER, "  agent: false\n", "");
    lab.settle().await;
}
