//! The mistakes that people make in describing VMs, pools, networks and rules, all found offline.

use kedge_sim::Pve;

use super::Lab;
use super::hosts::bare;
use super::lab::CLUSTER;

#[tokio::test]
async fn each_mistake_names_its_place_and_its_cause() {
    let (frozen, mut said) = (Lab::with_nodes(bare(Pve::V9), 5).freezer()(), String::new());
    let vm = |keys: &str| (CLUSTER, "memory: 8192", keys.to_owned());
    let node = |keys: &str| (CLUSTER, "ip: 127.1.1.22", keys.to_owned());
    let pool = |keys: &str| {
        (
            CLUSTER,
            "ha: true",
            format!("pools: {{w: {{role: worker, {keys}}}}}"),
        )
    };
    let rule = |rules: &str| (CLUSTER, "ha: true", format!("ha: {{rules: {{{rules}}}}}"));
    let shared = |line: &str| ("kedge.yaml", "    ca:", format!("    {line}\n    ca:"));
    let plain = |keys: &str| shared(&format!("vms: {{box: {{storage: ceph, {keys}}}}}"));
    let vnet = |keys: &str| ("kedge.yaml", "zone: k8s, tag: 5001", keys.to_owned());
    for (path, old, new) in [
        vm("pci: {hostpci0: {host: '0000:01:00.0'}}"),
        vm("pci: {hostpci0: {mapping: '01:00'}}"),
        vm("options: {hostpci0: '0000:01:00.0,pcie=1'}"),
        vm("pci: {hostpci0: {mapping: gpu, pcie: true}}"),
        vm("options: {args: -cpu host}"),
        vm("options: {scsi1: 'ceph:10'}"),
        vm("options: {description: mine}"),
        vm("disks: {scsi0: 10}"),
        vm("disks: {data: 10}"),
        vm("disks: {scsi1: {ssd: true}}"),
        vm("disks: {scsi1: {size: 10, cahce: none}}"),
        vm("disks: {scsi1: {size: 10, options: {serial: 'a,file=b'}}}"),
        vm("disk: {keep: true}"),
        vm("nics: {net1: {vlan: 5}}"),
        vm("nics: {net1: {bridge: vmbr0, ip: 192.0.2.5}}"),
        vm("nics: {net1: {bridge: vmbr0, gateway: 192.0.2.1}}"),
        vm("nics: {net0: {ip: dhcp}}"),
        vm("nics: {net0: {vlan: 5000}}"),
        vm("balloon: 8GiB"),
        vm("uefi: false, secureBoot: true"),
        vm("template: 9100, iso: true"),
        vm("user: admin"),
        node("ip: dhcp"),
        node("ip: 127.1.1.22/24"),
        node("ip: 127.1.1.22, mac: '01:00:5E:00:00:01'"),
        node("ip: 127.1.1.22, vm: false"),
        (
            CLUSTER,
            "  cores: 2",
            "  nics: {net1: {bridge: vmbr0, mac: 'BC:24:11:00:00:01'}}".into(),
        ),
        pool("replicas: 3, addresses: 127.1.1.31-127.1.1.32"),
        pool("replicas: 2, addresses: 127.1.1.22-127.1.1.32"),
        pool("replicas: 1, addresses: 127.1.1.32-127.1.1.31"),
        pool("replicas: 2, addresses: 127.1.1.31-127.1.1.32, vmid: 5001020"),
        rule("a: {apart: [demo-cp1, demo-w2]}"),
        rule("a: {together: [demo-w1, demo-w2]}"),
        rule("a: {place: [demo-w1], hosts: [pve1], strict: true}"),
        rule("a: {apart: [demo-w1, demo-w3]}"),
        rule("a: {apart: [demo-w1]}"),
        rule("a: {apart: [demo-w1, demo-w2], hosts: [pve1]}"),
        rule("a: {apart: [demo-w1, demo-w2]}, b: {place: [demo-w1], hosts: ['pve1:2', pve4]}"),
        rule("worker: {apart: [demo-w1, demo-w2]}"),
        shared("tunnel: -oProxyCommand=x"),
        shared("overcommit: 150"),
        shared("cephPools: {k8s: {size: 2, minSize: 3}}"),
        shared("policy: {allowDowntime: true}"),
        plain("cores: 2"),
        plain("image: {url: 'https://images.example/debian.raw.xz', checksum: ab}"),
        plain("image: {url: 'https://images.example/debian.qcow2', checksum: ab}"),
        plain("template: 9100, memory: 16"),
        plain("template: 9100, options: {cdrom: none}"),
        plain("template: 9100, disk: {options: {bps: 1000000}}"),
        plain("template: 9000, sshKeys: ~/.ssh/id_ed25519.pub"),
        plain("template: 9000, vmid: 5001011"),
        vnet("zone: k8s"),
        vnet("zone: kubernetes, tag: 1"),
        vnet("zone: k8s, tag: 1, subnets: {192.0.2.0/24: {gateway: 192.0.3.1}}"),
        ("kedge.yaml", "type: vxlan", "type: vlan".into()),
    ] {
        let mut lab = frozen.thaw();
        lab.change(path, old, &new);
        said += &format!(
            "{:?}\n    {}\n",
            new.trim().trim_end_matches("\n    ca:"),
            lab.load().expect_err(&new).0[0]
        );
    }
    insta::assert_snapshot!(said);
}

#[tokio::test]
async fn a_nodes_own_keys_are_laid_over_the_defaults() {
    let mut lab = Lab::empty();
    lab.change(
        CLUSTER,
        "  disk: 20",
        "  disk: 20\n  tags: [All]\n  disks: {scsi1: {size: 5, ssd: true}}\n  options: {tablet: false}",
    );
    lab.change(
        CLUSTER,
        "memory: 8192",
        "disk: {ssd: true}, tags: [own], disks: {scsi1: 9}, options: {keyboard: fr}, cores:",
    );
    let desired = lab.load().unwrap();
    let guest = desired.clusters["demo"]
        .guests()
        .find(|guest| guest.name == "demo-w1")
        .unwrap();
    let disks =
        [&guest.boot_disk, &guest.disks["scsi1"]].map(|disk| (disk.gib, disk.options.to_string()));
    assert_eq!(
        disks,
        [(Some(20), "ssd=1".into()), (Some(9), "ssd=1".into())]
    );
    assert_eq!(
        ["tags", "tablet", "keyboard", "cores"].map(|key| guest.settings[key].to_string()),
        ["all;own", "0", "fr", "2"]
    );
}
