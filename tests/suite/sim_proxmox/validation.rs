//! The formats that the API schema only names, and the checks that come after it.

use kedge_sim::{Pve, Settings};

use super::rig::{Rig, pass};

#[tokio::test(start_paused = true)]
async fn an_option_is_refused_as_upstreams_source_says() {
    #[rustfmt::skip]
    let cases = [
        ("startup", "0", 400, "unable to parse startup options"),
        ("startup", "order=0,up=3", 200, ""),
        ("hotplug", "network,gpu", 400, "invalid hotplug feature 'gpu'"),
        ("cpu", "host,flags=+avx", 400, "must be a subset"),
        ("cpu", "flags=+aes", 400, "CPU is missing cputype"),
        ("cpu", "EPYC-Rome,flags=+aes;-pcid", 200, ""),
        ("boot", "order=efidisk0", 400, "invalid boot device"),
        ("boot", "order=scsi7", 500, "device 'scsi7' does not exist"),
        ("ipconfig0", "ip=10.0.0.1/7", 400, "ipconfig0.ip: invalid format"),
        ("ipconfig0", "ip=manual,ip6=auto", 200, ""),
        ("net1", "bridge=vmbr0", 400, "net1.model: property is missing"),
        ("net1", "e1000,virtio=BC:24:11:00:00:01", 400, "key alias 'model' is already defined"),
        ("net1", "virtio,colour=red", 400, "net1.colour: property is not defined"),
        ("net32", "virtio", 400, "not defined in schema"),
        ("smbios1", "serial=a b", 400, "regex pattern"),
        ("scsi1", "ceph:1,mbps_max=9", 400, "unable to parse drive options"),
        ("virtio0", "none,media=cdrom", 400, "unable to parse drive options"),
        ("scsi1", "local-lvm:1,format=qcow2", 500, "unsupported format"),
        ("scsi1", "ceph:nonsense", 500, "unable to parse rbd volume name"),
        ("ide0", "local:iso/a.iso", 400, "explicit 'media=cdrom'"),
        ("efidisk0", "ceph:0,import-from=ceph:base-9100-disk-0", 400, "need to specify 'efitype'"),
        ("machine", "pc,viommu=intel", 500, "set the machine type to q35"),
        ("vga", "serial0,clipboard=vnc", 500, "not compatible with VNC clipboard"),
        ("hostpci0", "pcie=1", 500, "either 'host' or 'mapping'"),
        ("vmgenid", "1", 500, "only root can set 'vmgenid'"),
        ("sshkeys", "ssh-ed25519%20AAAAC3NzaC1lZDI1NTE5", 500, "SSH public key validation error"),
    ];
    for pve in [Pve::V8, Pve::V9] {
        let rig = Rig::with(Settings {
            pve,
            ..Settings::default()
        });
        for (key, value, status, words) in cases {
            rig.set(9100, &[(key, value)]).await.fails(status, words);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_malformed_id_fails_the_permission_check_before_it_is_validated() {
    let rig = Rig::new();
    rig.call("POST", "/pools", &[("poolid", "a b")])
        .await
        .fails(403, "Pool.Allocate");
    rig.call("POST", "/pools", &[("poolid", "a/b/c/d")])
        .await
        .fails(400, "nested too deeply");
}

#[tokio::test(start_paused = true)]
async fn an_edit_that_is_waited_for_gives_its_outcome_and_no_task() {
    let rig = Rig::new();
    let wait = ("background_delay", "5");
    let done = rig
        .on_vm("POST", 9100, "config", &[("cores", "2"), wait])
        .await;
    assert!(done.data().is_null() && rig.vm(9100).config["cores"] == "2");
    rig.on_vm("POST", 9100, "config", &[("ide3", "ceph:cloudinit"), wait])
        .await
        .fails(500, "failed to update VM 9100: ide3");
}

#[tokio::test(start_paused = true)]
async fn a_running_vm_with_a_tpm_is_not_cloned_and_no_drive_changes_its_medium() {
    let rig = Rig::new();
    let form = [
        ("vmid", "101"),
        ("tpmstate0", "ceph:1"),
        ("scsi1", "ceph:1"),
        ("start", "1"),
    ];
    rig.as_root("POST", "/nodes/pve1/qemu", &form).await;
    pass(10).await;
    rig.on_vm("POST", 101, "clone", &[("newid", "102")])
        .await
        .fails(500, "cannot clone TPM state");
    rig.set(101, &[("scsi1", "none,media=cdrom")])
        .await
        .fails(400, "unable to change media type");
}
