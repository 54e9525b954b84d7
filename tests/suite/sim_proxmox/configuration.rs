//! Writing a config: what is rewritten, what is pending, and what is left half done.

use serde_json::json;

use super::rig::{Rig, pass};

const KEY: &str =
    "ssh-ed25519%20AAAAC3NzaC1lZDI1NTE5AAAAIGV4YW1wbGVleGFtcGxlZXhhbXBsZWV4YW1wbGUxMjM0";

#[tokio::test(start_paused = true)]
async fn values_read_back_as_proxmox_stores_them() {
    let rig = Rig::new();
    for (key, sent, stored) in [
        ("tags", "Web,db;web a", "a;db;web"),
        ("description", "text \n\n", "text"),
        (
            "net1",
            "bridge=vmbr0,model=virtio,macaddr=BC:24:11:00:00:01,mtu=1",
            "virtio=BC:24:11:00:00:01,bridge=vmbr0,mtu=1",
        ),
        (
            "scsi1",
            "ceph:1024,ssd=1,discard=on",
            "ceph:vm-9100-disk-1,discard=on,size=1T,ssd=1",
        ),
        ("agent", "enabled=1", "enabled=1"),
        ("cpu", "cputype=host", "cputype=host"),
        ("memory", "current=4096", "current=4096"),
        ("sshkeys", KEY, KEY),
        ("cipassword", "hunter2", "**********"),
    ] {
        rig.set(9100, &[(key, sent)]).await.data();
        assert_eq!(rig.get("/nodes/pve1/qemu/9100/config").await[key], stored);
    }
    assert!(!rig.vm(9100).config["cipassword"].contains("hunter2"));
}

#[tokio::test(start_paused = true)]
async fn a_nic_sent_without_its_mac_gets_a_new_one_each_time() {
    let rig = Rig::new();
    let first = rig.vm(9100).config["net0"].clone();
    rig.set(9100, &[("net0", "virtio,bridge=k8s5001")])
        .await
        .data();
    let second = rig.vm(9100).config["net0"].clone();
    assert!(
        second != first && second.starts_with("virtio=BC:24:11:"),
        "{second}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_size_allocates_every_time_and_only_deleting_unused_erases() {
    let rig = Rig::new();
    rig.build(101, "pve1").await;
    for _ in 0..2 {
        assert_eq!(
            rig.run("POST", 101, "config", &[("scsi1", "ceph:32")])
                .await,
            "OK"
        );
    }
    let config = rig.vm(101).config;
    assert_eq!(
        (&*config["scsi1"], &*config["unused0"]),
        ("ceph:vm-101-disk-2,size=32G", "ceph:vm-101-disk-1")
    );
    rig.set(101, &[("delete", "scsi1")]).await.data();
    assert_eq!(rig.volumes_of(101).len(), 4);
    rig.set(
        101,
        &[("delete", "unused0"), ("scsi2", "ceph:vm-101-disk-2")],
    )
    .await
    .data();
    assert_eq!(
        rig.volumes_of(101),
        [
            "ceph:vm-101-cloudinit",
            "ceph:vm-101-disk-0",
            "ceph:vm-101-disk-2"
        ]
    );
    assert!(
        !rig.vm(101)
            .config
            .keys()
            .any(|key| key.starts_with("unused"))
    );
}

#[tokio::test(start_paused = true)]
async fn only_resize_changes_a_size() {
    let rig = Rig::new();
    rig.boot(101, "pve1").await;
    rig.set(101, &[("scsi0", "ceph:vm-101-disk-0,size=50G")])
        .await
        .data();
    for (size, status, result) in [
        ("4248M", "OK", "4248M"),
        ("20G", "OK", "20G"),
        ("20G", "OK", "20G"),
        ("+512M", "OK", "20992M"),
        ("+512M", "OK", "21G"),
        ("20G", "shrinking disks is not supported", "21G"),
    ] {
        assert_eq!(
            rig.run("PUT", 101, "resize", &[("disk", "scsi0"), ("size", size)])
                .await,
            status
        );
        assert_eq!(
            rig.vm(101).config["scsi0"],
            format!("ceph:vm-101-disk-0,size={result}")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_boot_order_follows_the_devices() {
    let rig = Rig::new();
    rig.set(9100, &[("ide0", "none,media=cdrom")]).await.data();
    assert_eq!(rig.vm(9100).config["boot"], "order=scsi0;ide0");
    rig.set(9100, &[("delete", "scsi0")]).await.data();
    assert_eq!(rig.vm(9100).config["boot"], "order=ide0");
}

#[tokio::test(start_paused = true)]
async fn a_stale_digest_is_refused() {
    let rig = Rig::new();
    let digest = rig.get("/nodes/pve1/qemu/9100/config").await["digest"].take();
    let digest = ("digest", digest.as_str().unwrap());
    rig.set(9100, &[("cores", "2"), digest]).await.data();
    rig.set(9100, &[("cores", "3"), digest])
        .await
        .fails(500, "checksum mismatch");
    rig.set(9100, &[]).await.fails(500, "no options specified");
}

#[tokio::test(start_paused = true)]
async fn a_pending_value_looks_done_unless_asked_for() {
    let rig = Rig::new();
    rig.boot(101, "pve1").await;
    let form = [
        ("memory", "8192"),
        ("scsi0", "ceph:vm-101-disk-0,ssd=1"),
        ("onboot", "1"),
        ("delete", "ostype"),
    ];
    rig.set(101, &form).await.data();
    assert_eq!(
        rig.vm(101).pending.keys().collect::<Vec<_>>(),
        ["memory", "ostype", "scsi0"]
    );
    assert_eq!(
        rig.get("/nodes/pve1/qemu/101/config").await["memory"],
        "8192"
    );
    assert_eq!(
        rig.get("/nodes/pve1/qemu/101/config?current=1").await["memory"],
        "2048"
    );
    let rows = rig.get("/nodes/pve1/qemu/101/pending").await;
    for row in [
        json!({"key": "memory", "value": "2048", "pending": "8192"}),
        json!({"key": "ostype", "value": "l26", "delete": 1}),
        json!({"key": "onboot", "value": 1}),
    ] {
        assert!(
            rows.as_array().unwrap().contains(&row),
            "no {row} in {rows}"
        );
    }
    rig.set(101, &[("revert", "ostype,scsi0"), ("memory", "2048")])
        .await
        .data();
    assert!(rig.vm(101).pending.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_failed_hotplug_is_a_400_that_wrote_the_rest() {
    let rig = Rig::new();
    rig.boot(101, "pve1").await;
    rig.set(101, &[("net1", "virtio,bridge=nowhere"), ("tags", "new")])
        .await
        .fails(400, "hotplug problem");
    let vm = rig.vm(101);
    assert!(
        vm.config["tags"] == "new" && vm.pending.contains_key("net1"),
        "{vm:?}"
    );
    rig.set(101, &[("scsi0", "ceph:32")])
        .await
        .fails(400, "can't unplug bootdisk");
}

#[tokio::test(start_paused = true)]
async fn the_guest_sees_new_cloud_init_values_only_after_a_cold_start() {
    let rig = Rig::new();
    rig.boot(101, "pve1").await;
    rig.set(101, &[("ipconfig0", "ip=127.1.1.9/24")])
        .await
        .data();
    rig.set(101, &[("nameserver", "192.0.2.1")]).await.data();
    let rows = rig.get("/nodes/pve1/qemu/101/cloudinit").await;
    let row = json!({"key": "nameserver", "pending": "192.0.2.1"});
    assert!(
        rig.vm(101).pending.is_empty() && rows.as_array().unwrap().contains(&row),
        "{rows}"
    );
    assert_eq!(
        rig.guest(101).hardware.address,
        Some([127, 1, 1, 101].into())
    );
    rig.run("POST", 101, "status/reboot", &[]).await;
    pass(10).await;
    assert_eq!(rig.guest(101).hardware.address, Some([127, 1, 1, 9].into()));
}
