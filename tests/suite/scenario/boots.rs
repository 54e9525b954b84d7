//! Edits that Talos takes only at a boot, or after which it would not boot or answer.

use kedge_model::FindingKind;
use kedge_sim::Settings;

use super::Lab;
use super::lab::{CLUSTER, MINUTE, assert_finds, assert_waits, interactive, on_talos};

#[tokio::test(start_paused = true)]
async fn the_firmware_of_a_node_that_has_booted_cannot_change() {
    for (before, after) in [("uefi: false", "uefi: true"), ("uefi: true", "uefi: false")] {
        let mut lab = Lab::with_nodes(Settings::default(), 1);
        lab.policy("allowDowntime: true");
        lab.change(CLUSTER, "\nvm:\n", &format!("\nvm:\n  {before}\n"));
        let mut lab = lab.build().await;
        lab.change(CLUSTER, before, after);
        let report = lab.apply(interactive()).await;
        assert_finds(&report, FindingKind::Refused, &["firmware", before]);
        assert_eq!(lab.reboots(), [0]);

        // Nor while its VM is stopped.
        lab.root_on("demo-cp1", "POST", "/status/stop", &[]);
        lab.until(|lab| !lab.vm("demo-cp1").running).await;
        tokio::time::sleep(MINUTE).await;
        assert_finds(
            &lab.apply(interactive()).await,
            FindingKind::Refused,
            &["firmware"],
        );
        lab.change(CLUSTER, after, before);
        lab.watched().await;
    }
}

#[tokio::test(start_paused = true)]
async fn firmware_that_a_person_has_switched_is_put_back() {
    let mut lab = Lab::empty();
    lab.change(CLUSTER, "\nvm:\n", "\nvm:\n  uefi: false\n");
    let lab = lab.build().await;
    lab.root_on("demo-w1", "PUT", "/config", &[("bios", "ovmf")]);
    lab.root_on("demo-w1", "POST", "/status/reboot", &[]);
    tokio::time::sleep(MINUTE * 5).await;
    assert!(!lab.node("demo-w1").healthy);
    let lab = lab.watched().await;
    assert!(lab.node("demo-w1").healthy);
}

#[tokio::test(start_paused = true)]
async fn addresses_in_the_pod_or_service_subnet_are_refused_until_a_patch_moves_it() {
    let legacy =
        "cluster: {network: {podSubnets: [172.20.0.0/16], serviceSubnets: [172.21.0.0/16]}}";
    let document = "{apiVersion: v1alpha1, kind: KubeNetworkConfig, podSubnets: [172.20.0.0/16], serviceSubnets: [172.21.0.0/16]}";
    for (talos, key, patch) in [
        ("1.12.6", "cluster.network", legacy),
        ("1.14.3", "KubeNetworkConfig", document),
    ] {
        for (prefix, subnet) in [("10.100.1.", "service"), ("10.244.1.", "pod")] {
            let mut lab = Lab::with_nodes(on_talos(talos), 3);
            lab.change(CLUSTER, "127.1.1.", prefix);
            let problems = lab.load().unwrap_err().to_string();
            let words = format!("lies in Kubernetes's {subnet} subnet");
            assert!(
                problems.contains(&words) && problems.contains(key),
                "{problems}"
            );
            lab.patch_all(patch);
            assert!(lab.load().is_ok());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_reboots_once_after_its_disk_has_grown() {
    let mut lab = Lab::with_nodes(Settings::default(), 3).build().await;
    lab.change(CLUSTER, "disk: 20", "disk: 30");
    lab.policy("approve: disruptive");
    lab.start();
    let report = lab.wait(MINUTE * 5).await;
    assert_waits(&report, "kedge approve");
    assert!(
        report
            .changes
            .iter()
            .all(|change| change.cause == kedge_model::Cause::Commit)
    );
    assert!(lab.vm("demo-cp3").config["scsi0"].contains("size=30G"));
    assert_eq!(lab.reboots(), [0, 0, 0]);

    // The debt outlives the state directory, and anybody's reboot pays it.
    lab.lose_state();
    lab.person(|guests, now| guests.person_reboots("demo-cp2", now));
    tokio::time::sleep(MINUTE * 5).await;
    lab.converge().await;
    assert_eq!(lab.reboots(), [1, 1, 1]);

    lab.change(CLUSTER, "disk: 30", "disk: 40");
    lab.write("talos/version", "v1.14.4");
    lab.converge().await;
    assert_eq!(lab.reboots(), [2, 2, 2]);
}
