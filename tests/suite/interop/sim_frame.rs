//! The simulator's sockets under real talosctl and kubectl.

use std::net::Ipv4Addr;
use std::process::Command;
use std::time::Duration;

use kedge_model::Version;

use crate::sim_proxmox::sockets::served;
use crate::support::programs::{Run, program};

/// Runs a command until it succeeds and prints `wanted`.
fn until(mut command: Command, wanted: &str) {
    for attempt in 1.. {
        let ran = command.run();
        if ran.code == Some(0) && ran.stdout.contains(wanted) {
            return;
        }
        assert!(attempt < 50, "{command:?}: {ran:?}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "interop"]
async fn talosctl_and_kubectl_build_and_read_a_cluster_on_a_cloned_vm() {
    let (rig, _serving, claim) = served().await;
    let ip = Ipv4Addr::new(127, claim.number(), 1, 11);
    rig.sim.add_template(9101, Version::new(1, 12, 6)).unwrap();
    rig.until_root_may(
        "POST",
        "/nodes/pve1/qemu/9101/clone",
        &[("newid", "101"), ("name", "cp1")],
    )
    .await;
    rig.until_root_may(
        "PUT",
        "/nodes/pve1/qemu/101/config",
        &[("ipconfig0", &format!("ip={ip}/24"))],
    )
    .await;
    rig.until_root_may("POST", "/nodes/pve1/qemu/101/status/start", &[])
        .await;

    let home = tempfile::tempdir().unwrap();
    let command = |name: &str, line: &str| {
        let mut command = program(name, home.path());
        command.args(line.split(' '));
        command
    };
    let talosctl = |line: &str| {
        command(
            "talosctl",
            &format!("{line} --talosconfig talosconfig -e {ip} -n {ip}"),
        )
    };
    command("talosctl", &format!("gen config lab https://{ip}:6443")).succeed();
    until(
        talosctl("apply-config --insecure --file controlplane.yaml"),
        "",
    );
    until(talosctl("bootstrap"), "");
    until(talosctl("etcd members"), "cp1");
    until(talosctl("kubeconfig kubeconfig"), "");
    until(
        command("kubectl", "--kubeconfig kubeconfig get nodes -o name"),
        "node/cp1",
    );
    assert_eq!(rig.sim.stats().violations, []);
}
