//! VMs of every shape: each is converged after one apply, and no disk is lost on the way.

use kedge_model::FindingKind;
use kedge_sim::{Pve, Settings, VmState};
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::Lab;
use super::hosts::{assert_has, bare};
use super::lab::{CLUSTER, MINUTE, assert_finds, destructive, interactive};

/// A line of a VM's spec, and the fields that Proxmox must then hold, as `KEY FIELDS` apart by
/// semicolons.
type Choice = (&'static str, &'static str);

/// A spec has at most one choice from each list. Disks grow from one choice to the next.
#[rustfmt::skip]
const CHOICES: &[&[Choice]] = &[
    &[("cpu: host", "cpu host"), ("cpu: 'cputype=x86-64-v3,flags=+pcid;+aes'", "cpu x86-64-v3")],
    &[("cores: 1", ""), ("cores: 6", "cores 6")],
    &[("sockets: 2, numa: true", "sockets 2;numa 1"), ("sockets: 1, numa: false", "")],
    &[("memory: 3GiB, balloon: 1024", "memory 3072;balloon 1024"), ("memory: 2560, balloon: 0", "memory 2560;balloon 0")],
    &[("machine: q35, pci: {hostpci0: {mapping: gpu, pcie: true, rombar: false}}", "machine q35;hostpci0 mapping=gpu,pcie=1,rombar=0"),
      ("machine: 'pc-q35-9.0,viommu=virtio'", "machine pc-q35-9.0,viommu=virtio")],
    &[("uefi: false", ""), ("uefi: true", "bios ovmf;efidisk0 efitype=4m")],
    &[("tpm: true", "tpmstate0 version=v2.0")],
    &[("agent: true", "agent 1"), ("agent: false", "")],
    &[("disk: {size: 24, ssd: true, iothread: true, backup: false}", "scsi0 size=24G,ssd=1,iothread=1,backup=0"),
      ("disk: {size: 1TiB, discard: false, cache: writeback, options: {mbps_rd: 12.50}}", "scsi0 size=1T,discard=ignore,cache=writeback")],
    &[("disks: {scsi1: 5, sata0: {size: 2, ssd: true}, virtio1: {size: 3, keep: true}}", "scsi1 size=5G;sata0 size=2G,ssd=1;virtio1 size=3G"),
      ("disks: {scsi1: {size: 9, aio: native, replicate: false}, virtio1: {size: 8, keep: true, serial: data}, scsi7: {size: 1, storage: local-lvm}}",
       "scsi1 size=9G,aio=native,replicate=0;virtio1 size=8G,serial=data;scsi7 size=1G")],
    &[("nics: {net1: {bridge: vmbr0, vlan: 12, mtu: 1400, mac: bc-24-11-aa-bb-01, ip: 192.0.2.9/24, gateway: 192.0.2.1, ip6: auto}}",
       "net1 virtio=BC:24:11:AA:BB:01,tag=12,mtu=1400;ipconfig1 ip=192.0.2.9/24,gw=192.0.2.1,ip6=auto"),
      ("nics: {net1: {bridge: vmbr0, ip: dhcp, ip6: '2001:DB8:0::9/64', gateway6: '2001:db8::1'}, net2: {bridge: vmbr0, model: e1000, firewall: true, options: {rate: 12.5}}}",
       "ipconfig1 ip=dhcp,ip6=2001:db8::9/64,gw6=2001:db8::1;net2 firewall=1,rate=12.5")],
    &[("tags: [Zone-B, app]", ""), ("tags: [zone-b, db, app]", "")],
    &[("startup: 3, onboot: true", "startup order=3;onboot 1"), ("startup: {order: 1, up: 15}, onboot: false", "startup order=1,up=15")],
    &[("protection: true", "protection 1"), ("protection: false", "")],
    &[("pool: one", ""), ("pool: two", "")],
    &[("options: {tablet: false, vga: 'type=virtio,memory=32', keyboard: fr, hotplug: 'usb,disk,network'}", "tablet 0;vga virtio,memory=32;keyboard fr"),
      ("options: {serial1: socket, rng0: /dev/urandom, cpulimit: 1.5, smbios1: serial=abc, ciupgrade: false}", "serial1 socket;cpulimit 1.5;smbios1 serial=abc")],
];

/// Two specs, of which the second can follow the first.
fn generated(seed: u64) -> [Vec<Choice>; 2] {
    let (mut random, mut specs) = (
        Xoshiro256PlusPlus::seed_from_u64(seed),
        [Vec::new(), Vec::new()],
    );
    for choices in CHOICES {
        let mut pair = [(); 2].map(|()| *choices.choose(&mut random).unwrap());
        if pair[0].0.starts_with("disk") {
            pair.sort_by_key(|choice| choices.iter().position(|known| known == choice));
        }
        specs
            .iter_mut()
            .zip(pair)
            .for_each(|(spec, choice)| spec.extend(random.random_bool(0.6).then_some(choice)));
    }
    specs
}

fn assert_is(vm: &VmState, spec: &[Choice]) {
    assert!(
        vm.running && vm.pending.is_empty() && !vm.config.contains_key("unused0"),
        "{vm:#?}"
    );
    for (key, fields) in spec
        .iter()
        .flat_map(|(_, expected)| expected.split(';'))
        .filter_map(|pair| pair.split_once(' '))
    {
        assert_has(vm, key, fields);
    }
}

#[tokio::test(start_paused = true)]
async fn any_vm_is_converged_after_one_apply_and_again_after_any_change() {
    let plain = [Pve::V8, Pve::V9].map(|pve| Lab::without_cluster(bare(pve)).freezer()());
    let nodes = [Pve::V8, Pve::V9].map(|pve| {
        let mut lab = Lab::with_nodes(
            Settings {
                pve,
                ..Settings::default()
            },
            1,
        );
        lab.policy("allowDowntime: true");
        lab.change(CLUSTER, "  disk: 20\n", "");
        lab.freezer()()
    });
    for seed in 0..96 {
        let (is_node, version) = (seed % 8 < 2, seed as usize % 2);
        let mut lab = if is_node {
            &nodes[version]
        } else {
            &plain[version]
        }
        .thaw();
        let mut specs = generated(seed);
        if is_node {
            // A node keeps the firmware that it first booted with.
            specs[1].retain(|(line, _)| !line.starts_with("uefi"));
        }
        for spec in specs {
            let keys: String = spec.iter().map(|(line, _)| format!("{line}, ")).collect();
            println!("seed {seed}: {keys}");
            if is_node {
                lab.set_nodes(&format!(
                    "nodes: {{one: {{role: controlplane, ip: 127.1.1.11, vm: {{{keys}}}}}}}"
                ))
            } else {
                lab.share(&format!(
                    "vms: {{one: {{{keys}image: IMAGE, storage: ceph}}}}"
                ))
            }
            lab.converge().await;
            assert_is(&lab.named("one").1, &spec);
        }
        assert!(lab.reboots().iter().all(|reboots| *reboots <= 1));
    }
}

async fn with_disks(disks: &str) -> Lab {
    let mut lab = Lab::with_nodes(Settings::default(), 2);
    lab.change(CLUSTER, "memory: 8192", &format!("disks: {{{disks}}}"));
    lab.build().await
}

#[tokio::test(start_paused = true)]
async fn a_kept_disk_outlives_its_vm_and_comes_back_with_it() {
    let mut lab = with_disks("scsi1: {size: 10, keep: true}, scsi2: 5").await;
    let volume = |lab: &Lab, slot: &str| {
        lab.vm("demo-w1").config[slot]
            .split(',')
            .next()
            .unwrap()
            .to_owned()
    };
    let (kept, scratch, declared) = (
        volume(&lab, "scsi1"),
        volume(&lab, "scsi2"),
        lab.files[CLUSTER].clone(),
    );
    lab.remove_node("demo-w1");
    let shown = format!("{:?}", lab.plan().await.changes);
    assert!(shown.contains(&scratch) && !shown.contains(&kept));
    lab.converge_with(destructive()).await;
    assert!(lab.world().volumes.contains_key(&kept) && !lab.world().volumes.contains_key(&scratch));
    assert_finds(
        &lab.plan().await,
        FindingKind::Notice,
        &["keeps the disks of demo-w1"],
    );
    lab.write(CLUSTER, &declared.replace("size: 10", "size: 12"));
    lab.converge().await;
    assert_eq!(
        (volume(&lab, "scsi1"), lab.world().volumes[&kept].bytes),
        (kept, 12 << 30)
    );
}

#[tokio::test(start_paused = true)]
async fn a_declared_slot_never_costs_a_disk() {
    let start = with_disks("scsi1: 10").await.freezer()();
    let borrow = |lab: &Lab| {
        lab.root(
            "POST",
            "/nodes/pve1/qemu",
            &[("vmid", "9999"), ("scsi0", "ceph:1")],
        );
    };
    let cases: [(&[(&str, &str)], _, _); 4] = [
        (
            &[("scsi2", "ceph:vm-9999-disk-0")],
            "scsi1: 10, scsi2: {size: 50, ssd: true}",
            "not this VM's",
        ),
        (
            &[("delete", "scsi1")],
            "scsi1: 10",
            "unused0 may be the disk",
        ),
        (&[], "scsi1: 9", "cannot shrink"),
        (&[], "scsi1: {size: 10, keep: true}", "cannot be kept"),
    ];
    for (edit, disks, words) in cases {
        let mut lab = start.thaw();
        borrow(&lab);
        tokio::time::sleep(MINUTE).await;
        edit.chunks(1)
            .for_each(|edit| lab.root_on("demo-w1", "PUT", "/config", edit));
        let (volumes, config) = (lab.world().volumes, lab.vm("demo-w1").config);
        lab.change(CLUSTER, "scsi1: 10", disks);
        assert_finds(
            &lab.apply(destructive()).await,
            FindingKind::Refused,
            &[words],
        );
        assert_eq!(lab.world().volumes, volumes);
        assert!(config.iter().all(|(key, value)| key == "description" || lab.vm("demo-w1").config[key] == *value));
    }
}

#[tokio::test(start_paused = true)]
async fn a_disk_that_git_stops_declaring_stays_and_blocks_the_removal() {
    let mut lab = with_disks("scsi1: 10").await;
    lab.change(CLUSTER, "disks: {scsi1: 10}", "disks: {}");
    lab.converge().await;
    lab.remove_node("demo-w1");
    assert_finds(
        &lab.apply(destructive()).await,
        FindingKind::Refused,
        &["undeclared disk", "scsi1"],
    );
}

#[tokio::test(start_paused = true)]
async fn another_spelling_of_the_same_is_no_drift() {
    let mut lab = Lab::without_cluster(bare(Pve::V9));
    lab.share(
        "vms:
  box: {image: IMAGE, storage: ceph, machine: q35, startup: 2, dns: ['2001:db8::53'], disk: {ssd: true, iothread: false},
    nics: {net0: {bridge: vmbr0, mac: 'BC:24:11:00:00:0A', firewall: false}}, options: {ostype: win11, vga: std, hotplug: 'disk,usb,network'}}",
    );
    let mut lab = lab.build().await;
    let disk = lab.named("box").1.config["scsi0"]
        .replace("ssd=1", "ssd=on")
        .replace(",iothread=0", "");
    let edits = [
        ("scsi0", disk.as_str()),
        (
            "net0",
            "bridge=vmbr0,macaddr=bc:24:11:00:00:0a,model=virtio",
        ),
        ("machine", "type=pc-q35-9.2"),
        ("startup", "up=5,order=2"),
        ("nameserver", "2001:DB8:0::53"),
        ("vga", "type=std"),
        ("hotplug", "1"),
    ];
    lab.root_on_vm("box", "PUT", "/config", &edits);
    lab.root_on_vm("box", "POST", "/status/reboot", &[]);
    tokio::time::sleep(MINUTE).await;
    assert!(lab.plan().await.in_sync, "{:#?}", lab.plan().await);
}

#[tokio::test(start_paused = true)]
async fn an_option_that_proxmox_refuses_halts_and_the_node_goes_back_into_service() {
    let mut lab = Lab::with_nodes(Settings::default(), 2).build().await;
    lab.change(
        CLUSTER,
        "memory: 8192",
        "memory: 8192, options: {keybord: fr}",
    );
    assert_finds(
        &lab.apply(interactive()).await,
        FindingKind::Halted,
        &["keybord", "not defined in schema"],
    );
    assert!(
        !lab.node("demo-w1").cordoned
            && lab.reboots() == [0, 0]
            && lab.sim.stats().violations.is_empty()
    );
    // Its drop would audit the requests, of which this one is wrong on purpose.
    std::mem::forget(lab);
}
