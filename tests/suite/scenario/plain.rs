//! VMs that are no Talos nodes, under the same rules for drift, HA and consent.

use kedge_model::{Action, Cause, FindingKind, RunOptions};
use kedge_sim::{Fault, Foreign, Pve, TaskKind};

use super::Lab;
use super::hosts::{SITE, assert_has, bare, templates};
use super::lab::{
    CLUSTER, HOUR, MINUTE, assert_finds, assert_waits, destructive, id_in, interactive,
};

const KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIGV4YW1wbGUrZXhhbXBsZS9leGFtcGxlZXhhbXBsZTEy ops@example.org";

/// One VM that needs a zone, a Ceph pool, a resource pool, a template and a disk holder.
pub fn with_everything_shared(pve: Pve) -> Lab {
    let mut lab = Lab::without_cluster(bare(pve));
    lab.share(&format!(
        "sdn: {{zones: {{lan: {{type: simple}}}}, vnets: {{inner: {{zone: lan}}}}}}
cephPools: {{fast: {{}}}}
vms:
  router:
    image: IMAGE
    storage: fast
    pool: edge
    ha: true
    user: admin
    sshKeys: [{KEY}]
    startup: 1
    cpu: host
    memory: 1GiB
    disk: 8
    disks: {{scsi1: {{size: 4, keep: true}}}}
    pci: {{hostpci0: {{mapping: gpu}}}}
    nics: {{net0: {{bridge: inner, ip: 192.0.2.1/24}}}}"
    ));
    lab
}

pub fn assert_has_everything_once(lab: &Lab) {
    let (world, (vmid, router)) = (lab.world(), lab.named("router"));
    // The template's disk, the router's two drives, and the kept one.
    assert_eq!(
        (
            world.vms.len(),
            templates(&world).len(),
            world.volumes.len()
        ),
        (3, 1, 4),
        "{world:#?}"
    );
    assert!(
        router.running
            && world.pools["edge"] == [vmid].into()
            && world.ha_resources.contains_key(&vmid)
    );
}

fn two() -> Lab {
    let mut lab = Lab::without_cluster(bare(Pve::V9));
    lab.share(
        "vms:
  dns1: {vmid: 301, image: IMAGE, storage: ceph, ha: true, memory: 1024, nics: {net0: {bridge: vmbr0, ip: 192.0.2.1/24}}}
  dns2: {vmid: 302, image: IMAGE, storage: ceph, ha: true, memory: 1024, nics: {net0: {bridge: vmbr0, ip: 192.0.2.2/24}}}
ha: {rules: {dns: {apart: [dns1, dns2]}}}",
    );
    lab
}

#[tokio::test(start_paused = true)]
async fn a_plain_vm_gets_its_user_keys_and_addresses() {
    let lab = with_everything_shared(Pve::V9).build().await;
    assert_has_everything_once(&lab);
    let (_, router) = lab.named("router");
    assert_eq!(
        percent_encoding::percent_decode_str(&router.config["sshkeys"])
            .decode_utf8()
            .unwrap(),
        KEY
    );
    assert_has(&router, "ipconfig0", "ip=192.0.2.1/24");
    assert!(router.config["ide2"].contains("cloudinit"));
}

#[tokio::test(start_paused = true)]
async fn hand_edits_are_drift_and_a_stopped_vm_gets_its_grace_time() {
    let mut lab = two().build().await;
    lab.start();
    lab.root_on_vm(
        "dns1",
        "PUT",
        "/config",
        &[("name", "dns1"), ("memory", "4096")],
    );
    lab.root("DELETE", "/cluster/ha/rules/kedge-home-dns", &[]);
    lab.root_on_vm("dns2", "POST", "/status/stop", &[]);
    let report = lab.wait(MINUTE * 5).await;
    assert_eq!(
        Vec::from_iter(
            report
                .changes
                .iter()
                .map(|change| (change.action, change.cause))
        ),
        [(Action::Start, Cause::Drift)]
    );
    assert!(lab.named("dns1").1.pending.is_empty() && lab.world().ha_rules.len() == 1);
    lab.settle().await;
    assert!(lab.named("dns2").1.running);
}

#[tokio::test(start_paused = true)]
async fn power_cycles_wait_for_consent_and_go_one_at_a_time() {
    let mut lab = two().build().await;
    lab.change(SITE, "memory: 1024", "memory: 2048, user: ops");
    lab.change(
        SITE,
        "    ha: {rules",
        "    policy: {approve: disruptive}\n    ha: {rules",
    );
    lab.start();
    let report = lab.wait(HOUR).await;
    assert_waits(&report, "it is disruptive");
    assert_has(&lab.named("dns1").1, "memory", "1024");
    report
        .changes
        .iter()
        .filter_map(|change| change.id.clone())
        .for_each(|id| lab.approve(&id));
    while !lab.wait(MINUTE / 120).await.in_sync {
        assert!(lab.named("dns1").1.running || lab.named("dns2").1.running);
    }
    assert_has(&lab.named("dns2").1, "memory", "2048");
    assert_eq!(
        lab.order_of(Action::Roll),
        ["vm dns1 (301)", "vm dns2 (302)"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_guest_that_will_not_shut_down_is_not_forced_and_halts() {
    let mut lab = with_everything_shared(Pve::V9).build().await;
    lab.inject(Fault::FailTasks {
        kind: TaskKind::Reboot,
        count: 3,
    });
    lab.change(SITE, "memory: 1GiB", "memory: 2GiB");
    lab.start();
    assert_finds(
        &lab.wait(HOUR).await,
        FindingKind::Halted,
        &["3 power cycles"],
    );
    assert!(lab.named("router").1.running && lab.sent("/status/stop") == 0);
    lab.resume();
    lab.settle().await;
    assert_has(&lab.named("router").1, "memory", "2048");
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_leaves_git_goes_with_its_rule_after_approval() {
    let mut lab = two().build().await;
    lab.write(
        SITE,
        lab.files[SITE].clone().split("      dns2:").next().unwrap(),
    );
    let (writes, report) = (lab.writes(), lab.apply(interactive()).await);
    assert_waits(&report, "it is destructive");
    assert_eq!(lab.writes(), writes);
    lab.converge_with(RunOptions {
        approved: [id_in(&report)].into(),
        ..interactive()
    })
    .await;
    let world = lab.world();
    assert!(
        !world.vms.contains_key(&302) && world.ha_rules.is_empty() && world.ha_resources.len() == 1
    );
}

#[tokio::test(start_paused = true)]
async fn a_new_name_or_id_destroys_nothing_and_a_strangers_vm_is_left_alone() {
    let start = two().build().await.freezer()();
    for (old, new, words) in [
        ("dns2", "dns9", "cannot be renamed"),
        ("302", "309", "vmid (302)"),
        ("302", "777", "lacks"),
    ] {
        let mut lab = start.thaw();
        lab.root("POST", "/nodes/pve1/qemu", &[("vmid", "777")]);
        lab.sim.declare_foreign(Foreign::Vm(777));
        tokio::time::sleep(MINUTE).await;
        lab.change(SITE, &format!(" {old}"), &format!(" {new}"));
        assert_finds(
            &lab.apply(destructive()).await,
            FindingKind::Refused,
            &[words],
        );
        assert!(lab.world().vms[&302].running && !lab.world().vms.contains_key(&309));
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_does_not_come_back_keeps_the_others_from_their_turn() {
    let mut lab = two();
    lab.change(SITE, " ha: true,", "");
    lab.change(SITE, "ha: {rules: {dns: {apart: [dns1, dns2]}}}", "");
    let mut lab = lab.build().await;
    lab.inject(Fault::FailTasks {
        kind: TaskKind::Start,
        count: u32::MAX,
    });
    lab.change(SITE, "memory: 1024", "memory: 2048");
    lab.start();
    lab.wait(HOUR).await;
    assert_eq!(
        ["dns1", "dns2"].map(|name| lab.named(name).1.running),
        [false, true],
        "{}",
        lab.transcript()
    );
    lab.inject(Fault::Clear);
    lab.settle().await;
    assert_has(&lab.named("dns2").1, "memory", "2048");
}

#[tokio::test(start_paused = true)]
async fn a_cloud_init_key_that_leaves_git_takes_a_power_cycle_as_a_shorter_list_does() {
    let mut lab = two();
    lab.change(
        SITE,
        "vmid: 301,",
        "vmid: 301, user: ops, dns: [192.0.2.53, 192.0.2.54],",
    );
    let mut lab = lab.build().await;
    lab.change(SITE, " user: ops,", "");
    lab.converge().await;
    assert!(!lab.named("dns1").1.config.contains_key("ciuser"));
    lab.change(SITE, ", 192.0.2.54", "");
    lab.converge().await;
    assert_eq!(lab.power_cycles(), 2);
    assert_eq!(lab.order_of(Action::Roll), ["vm dns1 (301)"]);
}

#[tokio::test(start_paused = true)]
async fn a_new_vm_gets_an_address_only_once_the_old_one_has_gone() {
    let mut lab = with_everything_shared(Pve::V9).build().await;
    lab.change(SITE, "router:", "gateway:");
    assert_waits(&lab.apply(interactive()).await, "router has its address");
    assert_eq!(lab.world().vms.len(), 3);
    let input = lab.input(destructive());
    assert!(lab.apply_unforeseen(input).await.in_sync && lab.named("gateway").1.running);
}

#[tokio::test(start_paused = true)]
async fn a_kept_disk_is_never_in_two_vms_and_ties_its_vm_to_its_host() {
    let mut lab = Lab::with_nodes(Default::default(), 2);
    lab.change(
        CLUSTER,
        "memory: 8192",
        "memory: 8192, disks: {scsi1: {size: 4, keep: true, storage: local-lvm}}",
    );
    lab.policy("allowDowntime: true");
    let mut lab = lab.build().await;
    let (_, old) = lab.named("demo-w1");
    let line = lab.files[CLUSTER]
        .lines()
        .find(|line| line.contains("demo-w1:"))
        .unwrap()
        .to_owned();
    lab.change(CLUSTER, &line, "");
    let vm = "{image: IMAGE, host: pve2, storage: ceph, disks: {scsi1: {size: 4, keep: true, storage: local-lvm}}}";
    lab.share(&format!("vms: {{demo-w1: {vm}}}"));
    let input = lab.input(interactive());
    assert_waits(&lab.apply_unforeseen(input).await, "has its kept disks");
    let input = lab.input(destructive());
    lab.apply_unforeseen(input).await;
    assert_finds(
        &lab.plan().await,
        FindingKind::Refused,
        &["kept disks are on", &old.host],
    );
    lab.change(SITE, " host: pve2,", "");
    assert_eq!(
        lab.build().await.named("demo-w1").1.config["scsi1"],
        old.config["scsi1"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_disk_is_added_beside_a_detached_one_and_secure_boot_needs_its_keys() {
    let mut lab = with_everything_shared(Pve::V9);
    lab.change(SITE, "cpu: host", "uefi: true");
    let mut lab = lab.build().await;
    lab.root_on_vm("router", "PUT", "/config", &[("scsi9", "fast:1")]);
    lab.root_on_vm("router", "PUT", "/config", &[("delete", "scsi9")]);
    lab.change(SITE, "disks: {", "disks: {scsi2: {size: 2, keep: true}, ");
    lab.converge().await;
    assert_has(&lab.named("router").1, "scsi2", "size=2G");
    lab.change(SITE, "uefi: true", "secureBoot: true");
    assert_finds(
        &lab.plan().await,
        FindingKind::Refused,
        &["without the keys for Secure Boot"],
    );
}

#[tokio::test(start_paused = true)]
async fn a_second_entry_for_the_same_proxmox_removes_none_of_its_vms() {
    let mut lab = two().build().await;
    let access = lab.files[SITE]
        .split_once("  lab:\n")
        .unwrap()
        .1
        .split("    vms:")
        .next()
        .unwrap()
        .to_owned();
    lab.write(SITE, &format!("{}  twin:\n{access}", lab.files[SITE]));
    let writes = lab.writes();
    assert_finds(
        &lab.apply(destructive()).await,
        FindingKind::Refused,
        &["declared under lab"],
    );
    assert_eq!(lab.writes(), writes);
}

#[tokio::test(start_paused = true)]
async fn a_setting_that_proxmox_rewrites_is_not_sent_for_ever() {
    let mut lab = two().build().await;
    let writes = lab.writes();
    lab.change(SITE, "vmid: 301,", "vmid: 301, options: {cpuunits: 20000},");
    assert_finds(
        &lab.apply(interactive()).await,
        FindingKind::Failed,
        &["takes cpuunits but keeps something else"],
    );
    assert!(lab.writes() - writes < 10);
}
