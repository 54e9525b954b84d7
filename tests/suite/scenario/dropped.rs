//! What Git has set on a VM and then drops.

use kedge_model::{Action, FindingKind, Impact, Mark, Notes, SettingNames};
use kedge_sim::{Fault, Pve, Settings, TaskKind, VmState};

use super::Lab;
use super::crashes::survives_every_kill;
use super::hosts::{assert_has, bare};
use super::lab::{CLUSTER, MINUTE, assert_finds, assert_waits, interactive, vmid};
use super::outcome::{differences, outcome};

const PLAIN: &str = "image: IMAGE, vmid: 301, host: pve1, storage: ceph, onboot: false";
const NIC: &str = "nics: {net0: {bridge: vmbr0}}";
const TEMPLATE: &str = "/nodes/pve1/qemu/9100/config";

fn declare(lab: &mut Lab, keys: &str) {
    lab.share(&format!("vms: {{a: {{{PLAIN}, {keys}}}}}"));
}

async fn plain(keys: &str) -> Lab {
    let mut lab = Lab::without_cluster(bare(Pve::V9));
    declare(&mut lab, keys);
    lab.build().await
}

fn one_node() -> Lab {
    let mut lab = Lab::with_nodes(Settings::default(), 1);
    lab.policy("allowDowntime: true");
    lab
}

fn add_to_vm(lab: &mut Lab, line: &str) {
    lab.change(CLUSTER, "\nvm:\n", &format!("\nvm:\n  {line}\n"));
}

#[track_caller]
fn assert_lacks(vm: &VmState, key: &str, text: &str) {
    assert!(!vm.config[key].contains(text), "{}", vm.config[key]);
    assert!(vm.pending.is_empty(), "{:?}", vm.pending);
}

/// Gives the VM the mark that the first release would have written.
fn forget_record(lab: &Lab, node: &str) {
    let notes = Notes(lab.vm(node).config["description"].clone());
    let mark = Mark {
        declared: SettingNames::new(),
        ..notes.mark().unwrap()
    };
    lab.sim
        .edit_config_file(vmid(node), "description", &notes.with_mark(&mark).0);
}

#[tokio::test(start_paused = true)]
async fn a_plain_vm_ends_as_one_that_is_built_from_todays_git() {
    let left = "disks: {scsi1: 4}, nics: {net0: {bridge: vmbr0, ip: dhcp}}";
    let mut lab = plain(
        "cpu: 'host,flags=+aes', cores: 4, sockets: 2, numa: true, memory: 4096, balloon: 1024, machine: q35, \
        agent: true, startup: {order: 2, up: 5}, protection: true, tags: [x, y], user: ops, dns: [192.0.2.53], \
        disk: {ssd: true, discard: false, backup: false, serial: boot}, \
        disks: {scsi1: {size: 4, cache: writeback, options: {mbps: 10}}}, \
        options: {vga: serial0, serial1: socket, hotplug: 'network,disk', cpulimit: 2, scsihw: virtio-scsi-pci}, \
        nics: {net0: {bridge: vmbr0, model: e1000, vlan: 20, firewall: true, ip: dhcp, ip6: auto}, \
        net1: {bridge: vmbr0, ip: 192.0.2.9/24, gateway: 192.0.2.1}}",
    )
    .await;
    let mac = |lab: &Lab| {
        lab.named("a").1.config["net0"]
            .split([',', '='])
            .nth(1)
            .unwrap()
            .to_owned()
    };
    let old_mac = mac(&lab);
    declare(&mut lab, left);
    lab.converge().await;
    assert_eq!(
        differences(&outcome(&plain(left).await), &outcome(&lab)),
        [""; 0]
    );
    assert_eq!((mac(&lab), lab.power_cycles()), (old_mac, 1));
}

#[tokio::test(start_paused = true)]
async fn what_a_person_has_set_stays_and_what_is_undone_is_theirs_again() {
    let mut lab =
        plain("tags: [x], cpu: host, startup: 1, nics: {net0: {bridge: vmbr0, vlan: 20}}").await;
    let nic = lab.named("a").1.config["net0"].clone() + ",rate=5";
    let own = [
        ("tags", "x;mine"),
        ("net0", &nic),
        ("startup", "order=1,up=9"),
        ("cpuunits", "50"),
    ];
    lab.root_on_vm("a", "PUT", "/config", &own);
    declare(&mut lab, NIC);
    lab.converge().await;
    let (_, vm) = lab.named("a");
    assert_eq!(
        ["tags", "startup", "cpuunits", "cpu"].map(|key| vm.config[key].as_str()),
        ["mine", "up=9", "50", "x86-64-v2-AES"]
    );
    assert_has(&vm, "net0", "rate=5");
    assert_lacks(&vm, "net0", "tag=");

    lab.root_on_vm("a", "PUT", "/config", &[("net0", &nic), ("tags", "x")]);
    assert!(lab.plan().await.in_sync);
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_is_reverted_before_its_turn_takes_nothing_along() {
    let mut lab = plain(NIC).await;
    let nic = lab.named("a").1.config["net0"].clone() + ",tag=20";
    lab.root_on_vm("a", "PUT", "/config", &[("net0", &nic)]);
    lab.share(&format!(
        "policy: {{approve: disruptive}}\nvms: {{a: {{{PLAIN}, tags: [x], nics: {{net0: {{bridge: vmbr0, vlan: 30}}}}}}}}"
    ));
    lab.start();
    assert_waits(&lab.wait(MINUTE * 5).await, "it is disruptive");
    declare(&mut lab, NIC);
    lab.settle().await;
    assert_has(&lab.named("a").1, "net0", "tag=20");
    assert_eq!(lab.power_cycles(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_revert_takes_back_what_a_failed_power_cycle_left_pending() {
    let mut lab = plain(NIC).await.watched().await;
    lab.inject(Fault::FailTasks {
        kind: TaskKind::Reboot,
        count: u32::MAX,
    });
    declare(
        &mut lab,
        &format!("{NIC}, machine: q35, disk: {{ssd: true}}"),
    );
    lab.until_halted().await;
    assert_eq!(lab.named("a").1.pending.len(), 2);
    declare(&mut lab, NIC);
    lab.settle().await;
    assert_lacks(&lab.named("a").1, "scsi0", "ssd");
}

#[tokio::test(start_paused = true)]
async fn disks_firmware_and_a_tpm_stay_and_the_plan_says_so() {
    let mut lab = plain("uefi: true, tpm: true, disks: {scsi1: {size: 4, ssd: true}}").await;
    let before = lab.named("a").1.config;
    declare(&mut lab, "cores: 2");
    let words = ["stays on the VM", "firmware", "EFI disk", "TPM", "scsi1"];
    assert_finds(&lab.plan().await, FindingKind::Notice, &words);
    lab.converge().await;
    assert_finds(&lab.plan().await, FindingKind::Notice, &words);
    for key in ["bios", "efidisk0", "tpmstate0", "scsi1"] {
        assert_eq!(lab.named("a").1.config[key], before[key]);
    }
    assert_eq!(lab.power_cycles(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_vm_leaves_the_pool_that_git_drops() {
    let mut lab = plain("pool: apps").await;
    declare(&mut lab, "cores: 2");
    lab.converge().await;
    let members = lab
        .sim
        .as_root("GET", "/cluster/resources", &[("type", "vm")]);
    assert!(!format!("{:?}", members.unwrap()).contains("apps"));
}

#[tokio::test(start_paused = true)]
async fn a_node_returns_to_its_template_but_not_to_what_talos_cannot_boot_on() {
    let mut lab = one_node();
    lab.root(
        "PUT",
        TEMPLATE,
        &[("cores", "3"), ("tags", "base"), ("delete", "cpu,memory")],
    );
    add_to_vm(&mut lab, "tags: [base, x]");
    add_to_vm(&mut lab, "agent: true");
    let mut lab = lab.build().await;
    lab.write("talos/schematic.yaml", super::agent::AGENT);
    lab.converge().await;
    let is_dropped = |line: &&str| {
        let keys = ["  cpu:", "  cores:", "  memory:", "  tags:", "  agent:"];
        keys.iter().any(|key| line.starts_with(key))
    };
    let lines = lab.files[CLUSTER].lines().filter(|line| !is_dropped(line));
    lab.write(CLUSTER, &Vec::from_iter(lines).join("\n"));
    lab.converge().await;
    let vm = lab.vm("demo-cp1");
    assert_eq!(
        ["cpu", "cores", "memory", "tags", "agent"].map(|key| vm.config[key].as_str()),
        ["x86-64-v2-AES", "3", "2048", "base", "1"]
    );
    assert_eq!(lab.reboots(), [2]);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_undone_while_the_template_cannot_be_read() {
    let mut lab = Lab::without_cluster(Settings::default());
    let vm = "template: 9100, vmid: 301, host: pve2, storage: ceph";
    lab.share(&format!("vms: {{a: {{{vm}, cores: 7}}}}"));
    let mut lab = lab.build().await;
    lab.inject(Fault::HostDown {
        host: "pve1".into(),
    });
    lab.share(&format!("vms: {{a: {{{vm}}}}}"));
    lab.start();
    assert_waits(&lab.wait(MINUTE * 10).await, "the template 9100");
    assert_has(&lab.named("a").1, "cores", "7");
    lab.inject(Fault::HostUp {
        host: "pve1".into(),
    });
    lab.settle().await;
    assert_eq!(
        lab.named("a").1.config.get("cores"),
        lab.world().vms[&9100].config.get("cores")
    );
}

#[tokio::test(start_paused = true)]
async fn a_revert_mends_a_node_that_a_new_key_has_cut_off() {
    let mut lab = Lab::with_nodes(Settings::default(), 2)
        .build()
        .await
        .watched()
        .await;
    let good = lab.files[CLUSTER].clone();
    lab.change(
        CLUSTER,
        "memory: 8192",
        "memory: 8192, nics: {net0: {options: {link_down: true}}}",
    );
    lab.until_halted().await;
    assert!(lab.vm("demo-w1").running);
    lab.write(CLUSTER, &good);
    lab.settle().await;
    assert_lacks(&lab.vm("demo-w1"), "net0", "link_down");
    assert!(lab.node("demo-w1").ready);
}

#[tokio::test(start_paused = true)]
async fn a_mark_without_the_record_gets_it_and_costs_no_reboot() {
    let mut lab = one_node();
    add_to_vm(&mut lab, "sockets: 2");
    add_to_vm(&mut lab, "numa: true");
    let mut lab = lab.build().await;
    forget_record(&lab, "demo-cp1");
    lab.change(CLUSTER, "  sockets: 2\n", "");
    lab.change(CLUSTER, "mode: enforce", "mode: observe");
    assert!(lab.plan().await.in_sync);

    lab.change(CLUSTER, "mode: observe", "mode: enforce");
    let changes = lab.plan().await.changes;
    assert_eq!(
        Vec::from_iter(changes.iter().map(|it| (it.action, it.impact))),
        [(Action::Update, Impact::Safe)]
    );
    lab.converge().await;
    assert_eq!(lab.reboots(), [0]);

    lab.change(CLUSTER, "  numa: true\n", "");
    lab.converge().await;
    let vm = lab.vm("demo-cp1");
    assert_has(&vm, "sockets", "2");
    assert_ne!(vm.config.get("numa").map(String::as_str), Some("1"));
}

#[tokio::test(start_paused = true)]
async fn what_a_backup_brings_back_is_undone_again_but_only_with_consent() {
    let mut lab = one_node();
    add_to_vm(&mut lab, "machine: q35");
    let mut lab = lab.build().await;
    let backup = lab.sim.back_up(vmid("demo-cp1")).unwrap();
    lab.change(CLUSTER, "  machine: q35\n", "");
    lab.policy("approve: disruptive");
    lab.converge().await;
    lab.sim.restore(backup).unwrap();
    lab.sim.edit_config_file(vmid("demo-cp1"), "machine", "q35");
    lab.start();
    assert_waits(&lab.wait(MINUTE * 30).await, "it is disruptive");
    assert_has(&lab.vm("demo-cp1"), "machine", "q35");
    lab.kill();
    assert!(lab.apply(interactive()).await.in_sync);
    assert!(!lab.vm("demo-cp1").config.contains_key("machine"));
}

#[tokio::test(start_paused = true)]
async fn undoing_survives_a_kill_at_any_write() {
    let mut lab = plain(
        "tags: [x], user: ops, nics: {net0: {bridge: vmbr0, vlan: 20}, net1: {bridge: vmbr0}}",
    )
    .await;
    declare(&mut lab, NIC);
    survives_every_kill(lab).await;

    let mut lab = one_node();
    let hardware = "machine: q35\n  nics: {net0: {queues: 2}, net1: {bridge: vmbr0}}";
    add_to_vm(&mut lab, hardware);
    let mut lab = lab.build().await;
    lab.change(CLUSTER, hardware, "onboot: true");
    survives_every_kill(lab).await;
}
