//! VMs that are no Talos nodes, under the same rules for drift, HA and consent.

use kedge::model::{Action, Cause, FindingKind, Orders};
use kedge::sim::{Fault, Foreign, Pve, TaskKind};

use super::Lab;
use super::hosts::{SITE, assert_has, bare, templates};
use super::lab::{HOUR, MINUTE, assert_finds, assert_waits, attended, destructive, id_in};

const KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIGV4YW1wbGUrZXhhbXBsZS9leGFtcGxlZXhhbXBs ops@example.org";

/// One VM that needs a zone, a Ceph pool, a resource pool, a template and a keeper.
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
    assert_eq!((world.vms.len(), templates(&world).len(), world.volumes.len()), (3, 1, 4), "{world:#?}");
    assert!(router.running && world.pools["edge"] == [vmid].into() && world.ha_resources.contains_key(&vmid));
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
    assert_eq!(percent_encoding::percent_decode_str(&router.config["sshkeys"]).decode_utf8().unwrap(), KEY);
    assert_has(&router, "ipconfig0", "ip=192.0.2.1/24");
    assert!(router.config["ide2"].contains("cloudinit"));
}

#[tokio::test(start_paused = true)]
async fn hand_edits_are_drift_and_a_stopped_vm_gets_its_grace_time() {
    let mut lab = two().build().await;
    lab.start();
    lab.root_on_vm("dns1", "PUT", "/config", &[("name", "dns1"), ("memory", "4096")]);
    lab.root("DELETE", "/cluster/ha/rules/kedge-home-dns", &[]);
    lab.root_on_vm("dns2", "POST", "/status/stop", &[]);
    let report = lab.wait(MINUTE * 5).await;
    assert_eq!(
        Vec::from_iter(report.changes.iter().map(|change| (change.action, change.cause))),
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
    lab.change(SITE, "    ha: {rules", "    policy: {approve: disruptive}\n    ha: {rules");
    lab.start();
    let report = lab.wait(HOUR).await;
    assert_waits(&report, "it is disruptive");
    assert_has(&lab.named("dns1").1, "memory", "1024");
    report.changes.iter().filter_map(|change| change.id.clone()).for_each(|id| lab.approve(&id));
    while !lab.wait(MINUTE / 120).await.in_sync {
        assert!(lab.named("dns1").1.running || lab.named("dns2").1.running);
    }
    assert_has(&lab.named("dns2").1, "memory", "2048");
    assert_eq!(lab.order_of(Action::Roll), ["vm dns1 (301)", "vm dns2 (302)"]);
}

#[tokio::test(start_paused = true)]
async fn a_guest_that_will_not_shut_down_is_not_forced_and_halts() {
    let mut lab = with_everything_shared(Pve::V9).build().await;
    lab.inject(Fault::FailTasks { kind: TaskKind::Reboot, count: 3 });
    lab.change(SITE, "memory: 1GiB", "memory: 2GiB");
    lab.start();
    assert_finds(&lab.wait(HOUR).await, FindingKind::Halted, &["3 power cycles"]);
    assert!(lab.named("router").1.running && lab.sent("/status/stop") == 0);
    lab.resume();
    lab.settle().await;
    assert_has(&lab.named("router").1, "memory", "2048");
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_leaves_git_goes_with_its_rule_after_approval() {
    let mut lab = two().build().await;
    lab.write(SITE, lab.files[SITE].clone().split("      dns2:").next().unwrap());
    let (writes, report) = (lab.writes(), lab.apply(attended()).await);
    assert_waits(&report, "it is destructive");
    assert_eq!(lab.writes(), writes);
    lab.converge_with(Orders { approved: [id_in(&report)].into(), ..attended() }).await;
    let world = lab.world();
    assert!(!world.vms.contains_key(&302) && world.ha_rules.is_empty() && world.ha_resources.len() == 1);
}

#[tokio::test(start_paused = true)]
async fn a_new_name_or_id_destroys_nothing_and_a_strangers_vm_is_left_alone() {
    let start = two().build().await.freezer()();
    for (old, new, words) in
        [("dns2", "dns9", "cannot be renamed"), ("302", "309", "vmid (302)"), ("302", "777", "lacks")]
    {
        let mut lab = start.thaw();
        lab.root("POST", "/nodes/pve1/qemu", &[("vmid", "777")]);
        lab.sim.declare_foreign(Foreign::Vm(777));
        tokio::time::sleep(MINUTE).await;
        lab.change(SITE, &format!(" {old}"), &format!(" {new}"));
        assert_finds(&lab.apply(destructive()).await, FindingKind::Refused, &[words]);
        assert!(lab.world().vms[&302].running && !lab.world().vms.contains_key(&309));
    }
}
