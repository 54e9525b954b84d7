//! Single volumes and files: allocating, uploading, importing and deleting them.

use serde_json::json;

use super::rig::{Answer, Form, Rig};

const LOCAL: &str = "/nodes/pve1/storage/local";
const CEPH: &str = "/nodes/pve1/storage/ceph/content";

async fn upload(rig: &Rig, fields: Form<'_>, name: &str) -> Answer {
    let part = |head: String, content: &str| {
        format!("--x\r\nContent-Disposition: form-data; {head}\r\n\r\n{content}\r\n")
    };
    let mut body: String = fields
        .iter()
        .map(|(key, value)| part(format!("name=\"{key}\""), value))
        .collect();
    body += &part(
        format!("name=\"filename\"; filename=\"{name}\""),
        "no ISO at all",
    );
    let request = rig.request("POST", &format!("{LOCAL}/upload"));
    rig.send(
        request.header("content-type", "multipart/form-data; boundary=x"),
        body + "--x--\r\n",
    )
    .await
}

#[tokio::test(start_paused = true)]
async fn an_upload_takes_any_bytes_under_a_tidied_name() {
    let rig = Rig::new();
    let iso = ("content", "iso");
    upload(&rig, &[], "seed.iso")
        .await
        .fails(400, "property is missing");
    upload(&rig, &[iso], "seed.yaml")
        .await
        .fails(400, "wrong file extension");
    upload(&rig, &[("content", "snippets")], "user.yaml")
        .await
        .fails(400, "enumeration");
    let wrong = upload(
        &rig,
        &[iso, ("checksum", "00"), ("checksum-algorithm", "sha256")],
        "seed.iso",
    )
    .await;
    assert!(
        rig.exit_status(wrong.data())
            .await
            .starts_with("checksum mismatch")
    );
    for _ in 0..2 {
        assert_eq!(
            rig.exit_status(upload(&rig, &[iso], "a b+é.iso").await.data())
                .await,
            "OK"
        );
    }
    let files = rig.get(&format!("{LOCAL}/content")).await;
    assert_eq!(
        (&files[0]["volid"], &files[1]),
        (&json!("local:iso/a_b___.iso"), &json!(null))
    );
}

#[tokio::test(start_paused = true)]
async fn an_attached_iso_can_be_deleted_and_then_the_start_fails() {
    let rig = Rig::new();
    rig.exit_status(upload(&rig, &[("content", "iso")], "seed.iso").await.data())
        .await;
    rig.as_root(
        "POST",
        "/nodes/pve1/qemu",
        &[("vmid", "101"), ("cdrom", "local:iso/seed.iso")],
    )
    .await;
    for _ in 0..2 {
        let removal = rig
            .call(
                "DELETE",
                &format!("{LOCAL}/content/local:iso/seed.iso"),
                &[],
            )
            .await;
        assert_eq!(rig.exit_status(removal.data()).await, "OK");
    }
    assert_eq!(
        rig.run("POST", 101, "status/start", &[]).await,
        "volume 'local:iso/seed.iso' does not exist"
    );
}

#[tokio::test(start_paused = true)]
async fn a_volume_needs_no_vm_and_outlives_one_that_borrows_it() {
    let rig = Rig::new();
    let form = |name| [("vmid", "9999"), ("filename", name), ("size", "4M")];
    rig.call("POST", CEPH, &form("vm-101-data"))
        .await
        .fails(500, "illegal name");
    assert_eq!(
        rig.call("POST", CEPH, &form("vm-9999-data")).await.data(),
        "ceph:vm-9999-data"
    );
    rig.call("POST", CEPH, &form("vm-9999-data"))
        .await
        .fails(500, "exists");
    assert_eq!(rig.get("/cluster/nextid?vmid=9999").await, "9999");
    rig.as_root(
        "POST",
        "/nodes/pve1/qemu",
        &[("vmid", "101"), ("scsi0", "ceph:vm-9999-data")],
    )
    .await;
    assert_eq!(rig.vm(101).config["scsi0"], "ceph:vm-9999-data,size=4M");
    rig.run("DELETE", 101, "", &[("destroy-unreferenced-disks", "1")])
        .await;
    assert_eq!(rig.volumes_of(9999).len(), 1);
    rig.as_root("DELETE", &format!("{CEPH}/vm-9999-data"), &[])
        .await;
    assert!(rig.volumes_of(9999).is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_image_is_read_as_what_its_stored_name_says() {
    for (file, stored, is_garbled) in [
        ("raw.img", "a.qcow2", None),
        ("raw.img", "a.raw", Some(false)),
        ("noble.img", "a.qcow2", Some(false)),
        ("noble.img", "a.raw", Some(true)),
    ] {
        let rig = Rig::new();
        let form = [
            ("content", "import"),
            ("filename", stored),
            ("url", &rig.sim.cloud_image(file).0),
        ];
        let download = rig
            .call("POST", &format!("{LOCAL}/download-url"), &form)
            .await;
        let status = rig.exit_status(download.data()).await;
        let Some(is_garbled) = is_garbled else {
            assert!(status.ends_with("Image is not in qcow2 format"), "{status}");
            continue;
        };
        let disk = format!("ceph:0,import-from=local:import/{stored}");
        rig.as_root(
            "POST",
            "/nodes/pve1/qemu",
            &[("vmid", "101"), ("scsi0", &disk)],
        )
        .await;
        assert_eq!(
            rig.sim.inspect().volumes["ceph:vm-101-disk-0"].is_garbled,
            is_garbled
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_disk_moves_under_a_running_guest_and_can_be_given_to_another_vm() {
    let rig = Rig::new();
    rig.boot(101, "pve1").await;
    let boot_id = rig.guest(101).boot_id;
    assert_eq!(
        rig.run(
            "POST",
            101,
            "move_disk",
            &[("disk", "scsi0"), ("storage", "local-lvm")]
        )
        .await,
        "OK"
    );
    assert_eq!(rig.vm(101).config["unused0"], "ceph:vm-101-disk-0");
    rig.as_root("POST", "/nodes/pve1/qemu", &[("vmid", "102")])
        .await;
    let form = [
        ("disk", "unused0"),
        ("target-vmid", "102"),
        ("target-disk", "scsi1"),
    ];
    assert_eq!(rig.run("POST", 101, "move_disk", &form).await, "OK");
    assert!(rig.vm(102).config["scsi1"].starts_with("ceph:vm-102-disk-0,size="));
    assert_eq!(rig.run("DELETE", 102, "", &[]).await, "OK");
    assert_eq!(rig.guest(101).boot_id, boot_id);
}
