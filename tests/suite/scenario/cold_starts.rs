//! What Proxmox accepts in a config and refuses at the start, and NICs under a running guest.

use kedge_model::{Action, FindingKind, RunOptions};
use kedge_sim::{Fault, Pve, TaskKind};

use super::Lab;
use super::hosts::{SITE, assert_has, bare};
use super::lab::{CLUSTER, MINUTE, assert_finds, assert_waits, id_in, interactive};

/// More vCPUs are plugged in than the VM has, which shows only at the start. The NIC is new too.
const CANNOT_START: &str = "options: {vcpus: 60}, nics: {net1: {bridge: vmbr0}}";

async fn cluster(ha: bool) -> Lab {
    let mut lab = Lab::empty();
    lab.change(CLUSTER, "ha: true", &format!("ha: {ha}"));
    lab.build().await.watched().await
}

async fn plain(more: &str) -> Lab {
    let mut lab = Lab::without_cluster(bare(Pve::V9));
    let vm = format!("image: IMAGE, host: pve1, storage: ceph, memory: 1024, {more}");
    lab.share(&format!(
        "vms:\n  a: {{vmid: 301, {vm}}}\n  b: {{vmid: 302, {vm}}}"
    ));
    lab.build().await
}

#[tokio::test(start_paused = true)]
async fn hardware_that_the_host_lacks_is_refused_before_the_drain() {
    let start = Lab::built().await.freezer()();
    for (hardware, words) in [
        ("cores: 40, sockets: 2", "80 vCPUs, since pve4 has 64"),
        (
            "pci: {hostpci0: {mapping: gpo}}",
            "there is no PCI mapping gpo",
        ),
        (
            "nics: {net1: {bridge: vmbr9}}",
            "pve4 has no bridge or VNet vmbr9",
        ),
        (
            "nics: {net1: {bridge: vmbr0, mtu: 9000}}",
            "a NIC of MTU 9000, since vmbr0 has 1500",
        ),
    ] {
        let mut lab = start.thaw();
        lab.change(
            CLUSTER,
            "memory: 8192",
            &format!("memory: 8192, {hardware}"),
        );
        let writes = lab.writes();
        assert_finds(
            &lab.apply(interactive()).await,
            FindingKind::Refused,
            &[words],
        );
        assert_eq!(lab.writes(), writes);
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_that_does_not_start_halts_with_the_reason_and_a_revert_mends_it() {
    for ha in [false, true] {
        let mut lab = cluster(ha).await;
        let good = lab.files[CLUSTER].clone();
        let lines = CANNOT_START.replace("}, ", "}\n  ");
        lab.change(CLUSTER, "\nvm:\n", &format!("\nvm:\n  {lines}\n"));
        let halted = lab.until_halted().await;
        assert_finds(
            &halted,
            FindingKind::Halted,
            &["demo-cp1 does not start", "Invalid CPU topology"],
        );
        lab.wait(MINUTE * 20).await;
        assert!(!lab.vm("demo-cp1").running);
        assert_eq!(lab.order_of(Action::Roll), ["node demo-cp1"]);

        lab.write(CLUSTER, &good);
        assert!(
            lab.within(MINUTE * 2, |lab| lab.vm("demo-cp1").running)
                .await,
            "{}",
            lab.transcript()
        );
        lab.settle().await;
        assert!(!lab.vm("demo-cp1").config.contains_key("net1"));
        assert_eq!(lab.reboots(), [1, 0, 0, 0, 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_corrected_commit_mends_it_through_a_kill_at_any_step() {
    let mut lab = cluster(true).await;
    lab.change(
        CLUSTER,
        "memory: 8192",
        &format!("memory: 8192, {CANNOT_START}"),
    );
    lab.until_halted().await;
    lab.change(CLUSTER, "vcpus: 60", "vcpus: 1");
    for _ in 0..200 {
        let steps = lab.writes();
        lab.start();
        lab.within(MINUTE, |lab| lab.writes() > steps).await;
        if lab.status().in_sync {
            break;
        }
    }
    lab.settle().await;
    assert_has(&lab.vm("demo-w1"), "vcpus", "1");
    assert_eq!(lab.reboots(), [0, 0, 0, 1, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_resume_takes_a_node_out_of_has_error_state_unless_a_person_has_disabled_it() {
    let mut lab = cluster(true).await;
    lab.inject(Fault::FailTasks {
        kind: TaskKind::Start,
        count: u32::MAX,
    });
    lab.change(CLUSTER, "memory: 8192", "memory: 6144");
    assert_finds(
        &lab.until_halted().await,
        FindingKind::Halted,
        &["the HA manager has given up"],
    );
    lab.inject(Fault::Clear);
    lab.kill();
    let halted = lab.freezer()();
    lab.start();
    lab.until_halted().await;
    lab.resume();
    lab.settle().await;
    assert_has(&lab.vm("demo-w1"), "memory", "6144");

    let mut lab = halted.thaw();
    lab.root(
        "PUT",
        "/cluster/ha/resources/vm:5001021",
        &[("state", "disabled")],
    );
    lab.start();
    lab.until_halted().await;
    lab.resume();
    assert_waits(&lab.wait(MINUTE * 20).await, "is set to HA `disabled`");
    assert!(!lab.vm("demo-w1").running);
}

#[tokio::test(start_paused = true)]
async fn a_plain_vm_that_does_not_start_halts_and_a_revert_mends_it() {
    for ha in [false, true] {
        let mut lab = plain(&format!("ha: {ha}")).await.watched().await;
        let good = lab.files[SITE].clone();
        lab.change(
            SITE,
            "memory: 1024",
            &format!("memory: 1024, {CANNOT_START}"),
        );
        let halted = lab.until_halted().await;
        assert_finds(
            &halted,
            FindingKind::Halted,
            &["does not start", "Invalid CPU topology"],
        );
        lab.wait(MINUTE * 20).await;
        assert_eq!(
            ["a", "b"].map(|name| lab.named(name).1.running),
            [false, true]
        );

        lab.write(SITE, &good);
        assert!(
            lab.within(MINUTE * 2, |lab| lab.named("a").1.running).await,
            "{}",
            lab.transcript()
        );
        lab.settle().await;
        assert!(!lab.named("a").1.config.contains_key("net1"));
        assert_has(&lab.named("a").1, "hotplug", "network");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stopped_vm_starts_with_what_it_has_while_gits_hardware_is_refused() {
    let mut lab = plain("cores: 1").await;
    lab.root_on_vm("a", "POST", "/status/stop", &[]);
    tokio::time::sleep(MINUTE).await;
    lab.change(SITE, "cores: 1", "cores: 100");
    let input = lab.input(interactive());
    assert_finds(
        &lab.apply_unforeseen(input).await,
        FindingKind::Refused,
        &["100 vCPUs"],
    );
    assert!(lab.named("a").1.running);
}

#[tokio::test(start_paused = true)]
async fn a_start_that_fails_without_saying_why_gets_the_reason_from_its_log() {
    let mut lab = Lab::without_cluster(bare(Pve::V8));
    lab.share("vms: {a: {image: IMAGE, storage: ceph, nics: {net0: {bridge: vmbr9}}}}");
    let report = lab.apply(interactive()).await;
    assert_finds(
        &report,
        FindingKind::Failed,
        &["exited with code 1", "bridge 'vmbr9' does not exist"],
    );
}

#[tokio::test(start_paused = true)]
async fn vms_wait_for_their_zones_new_mtu() {
    let mut lab = Lab::without_cluster(bare(Pve::V9));
    lab.share(
        "sdn: {zones: {k8s: {type: vxlan, peers: [192.0.2.11, 192.0.2.12], mtu: 1450}}, vnets: {apps: {zone: k8s, tag: 5001}}}
vms: {db: {image: IMAGE, storage: ceph, nics: {net0: {bridge: apps}}}}",
    );
    let mut lab = lab.build().await;
    lab.change(SITE, "mtu: 1450", "mtu: 8950");
    let writes = lab.writes();
    let report = lab.apply(interactive()).await;
    assert_waits(&report, "the zone k8s gets the MTU 8950 first");
    assert_eq!(lab.writes(), writes);
    lab.converge_with(RunOptions {
        approved: [id_in(&report)].into(),
        ..interactive()
    })
    .await;
    let (_, db) = lab.named("db");
    assert_has(&db, "net0", "mtu=8950");
    assert!(db.running && db.lost_nics.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_plain_vms_nic_is_never_unplugged_under_its_guest() {
    for hotplug in ["network,disk,usb", "network,memory"] {
        let mut lab = plain("numa: true, nics: {net0: {bridge: vmbr0}}").await;
        lab.root_on_vm("a", "PUT", "/config", &[("hotplug", hotplug)]);
        lab.root_on_vm("a", "POST", "/status/reboot", &[]);
        tokio::time::sleep(MINUTE * 2).await;
        // While no reboot succeeds, only a replug could change the NIC.
        lab.inject(Fault::FailTasks {
            kind: TaskKind::Reboot,
            count: 3,
        });
        lab.change(SITE, "bridge: vmbr0", "bridge: vmbr0, mtu: 1300");
        lab.start();
        lab.until_halted().await;
        for name in ["a", "b"] {
            assert!(!lab.named(name).1.config["net0"].contains("mtu"));
        }

        lab.inject(Fault::Clear);
        lab.change(SITE, "mtu: 1300", "mtu: 1400");
        lab.settle().await;
        let (_, vm) = lab.named("a");
        assert_has(&vm, "net0", "mtu=1400");
        assert_has(&vm, "hotplug", hotplug);
    }
}

#[tokio::test(start_paused = true)]
async fn the_power_cycle_applies_what_a_guest_would_not_let_be_hot_plugged() {
    let mut lab = Lab::built().await;
    lab.inject(Fault::EjectsIgnored {
        vmid: 5_001_021,
        seconds: None,
    });
    lab.change(
        CLUSTER,
        "memory: 8192",
        "memory: 8192, nics: {net0: {queues: 2}}",
    );
    lab.converge().await;
    assert_has(&lab.vm("demo-w1"), "net0", "queues=2");
    assert_eq!(lab.reboots(), [0, 0, 0, 1, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_vm_may_start_first_and_a_raw_img_is_downloaded_as_raw() {
    let mut lab = Lab::without_cluster(bare(Pve::V9));
    let mut vms = String::from("vms:\n");
    for name in ["raw", "ubuntu"] {
        let (url, sum) = lab.sim.cloud_image(&format!("{name}.img"));
        vms += &format!(
            "  {name}: {{image: {{url: '{url}', checksum: {sum}}}, storage: ceph, startup: 0}}\n"
        );
    }
    lab.share(&vms);
    let lab = lab.build().await;
    assert_has(&lab.named("raw").1, "startup", "order=0");
    assert!(
        lab.world()
            .volumes
            .values()
            .all(|volume| !volume.is_garbled)
    );
    assert_eq!(lab.sent("/download-url"), 3);
}

#[tokio::test(start_paused = true)]
async fn an_image_in_the_wrong_format_is_not_downloaded_again() {
    let mut lab = Lab::without_cluster(bare(Pve::V9));
    let (url, sum) = lab.sim.cloud_image("raw.qcow2");
    lab.share(&format!(
        "vms: {{a: {{image: {{url: '{url}', checksum: {sum}}}, storage: ceph}}}}"
    ));
    lab.start();
    assert_finds(
        &lab.wait(MINUTE).await,
        FindingKind::Refused,
        &["not in qcow2 format"],
    );
    let writes = lab.writes();
    lab.wait(MINUTE * 20).await;
    assert_eq!(lab.writes(), writes);
}

#[tokio::test(start_paused = true)]
async fn a_firewall_whose_bridge_could_not_be_named_is_refused_offline() {
    let mut lab = Lab::without_cluster(bare(Pve::V9));
    lab.share(
        "vms: {a: {image: IMAGE, storage: ceph, nics: {net10: {bridge: vmbr0, firewall: true}}}}",
    );
    assert!(
        lab.load()
            .unwrap_err()
            .to_string()
            .contains("too long for Linux")
    );
    lab.change(SITE, "net10", "net9");
    lab.converge().await;
}

#[tokio::test(start_paused = true)]
async fn rules_that_share_a_vm_count_as_one() {
    let mut lab = Lab::empty();
    for host in ["pve1", "pve2", "pve3", "pve4"] {
        lab.change(CLUSTER, &format!(" host: {host},"), "");
    }
    let chain = "a: {together: [demo-cp1, demo-w1]}, b: {together: [demo-cp1, demo-w2]}";
    lab.change(CLUSTER, "ha: true", &format!("ha: {{rules: {{{chain}}}}}"));
    let refusal = lab.load().unwrap_err().to_string();
    assert!(refusal.contains("their role keeps them apart"), "{refusal}");

    lab.change(
        CLUSTER,
        "[demo-cp1, demo-w1]",
        "[demo-cp1, demo-w1, demo-w2]",
    );
    lab.converge().await;

    lab.change(
        CLUSTER,
        "[demo-cp1, demo-w1, demo-w2]}",
        "[demo-cp1, demo-w1]}, c: {apart: [demo-w1, demo-w2]}",
    );
    lab.change(CLUSTER, "ha: {", "ha: {rolesApart: false, ");
    let refusal = lab.load().unwrap_err().to_string();
    assert!(refusal.contains("both together and apart"), "{refusal}");
}
