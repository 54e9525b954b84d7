//! Downloads, resource pools, Ceph pools and the guest agent.

use kedge_sim::Settings;
use serde_json::{Value, json};

use super::rig::{Answer, Form, Rig};

async fn download(rig: &Rig, storage: &str, content: &str, more: Form<'_>) -> Answer {
    let (url, _) = rig.sim.cloud_image("disk.qcow2");
    let form = [
        &[
            ("url", url.as_str()),
            ("content", content),
            ("filename", "disk.qcow2"),
        ],
        more,
    ]
    .concat();
    rig.call(
        "POST",
        &format!("/nodes/pve1/storage/{storage}/download-url"),
        &form,
    )
    .await
}

async fn files_on(rig: &Rig, host: &str) -> Value {
    rig.get(&format!(
        "/nodes/{host}/storage/local/content?content=import"
    ))
    .await
}

#[tokio::test(start_paused = true)]
async fn a_download_is_checked_and_lands_on_one_host_only() {
    let rig = Rig::new();
    download(&rig, "local", "iso", &[])
        .await
        .fails(400, "wrong file extension");
    download(&rig, "ceph", "import", &[])
        .await
        .fails(500, "not a file based storage");
    let (wrong, (_, right)) = ("0".repeat(64), rig.sim.cloud_image("disk.qcow2"));
    for (sum, status) in [(&wrong, "checksum mismatch"), (&right, "OK")] {
        assert_eq!(files_on(&rig, "pve1").await, json!([]));
        let algorithm = if sum.len() == 64 { "sha256" } else { "sha512" };
        let upid = download(
            &rig,
            "local",
            "import",
            &[("checksum", sum), ("checksum-algorithm", algorithm)],
        )
        .await
        .data();
        assert!(rig.exit_status(upid).await.starts_with(status));
    }
    assert_eq!(
        files_on(&rig, "pve1").await[0]["volid"],
        "local:import/disk.qcow2"
    );
    assert_eq!(files_on(&rig, "pve2").await, json!([]));
    let again = download(&rig, "local", "import", &[]).await.data();
    assert!(
        rig.exit_status(again)
            .await
            .starts_with("refusing to override")
    );
}

#[tokio::test(start_paused = true)]
async fn a_disk_image_cannot_be_unpacked_on_the_way() {
    let rig = Rig::new();
    let upid = download(&rig, "local", "import", &[("compression", "zst")])
        .await
        .data();
    assert!(
        rig.exit_status(upid)
            .await
            .starts_with("decompression not supported")
    );
}

#[tokio::test(start_paused = true)]
async fn a_vm_changes_its_pool_only_when_a_move_is_allowed() {
    let rig = Rig::new();
    rig.begin_clone(101, &[("pool", "one")])
        .await
        .fails(500, "pool 'one' does not exist");
    for pool in ["one", "two"] {
        rig.call("POST", "/pools", &[("poolid", pool)]).await.data();
    }
    rig.call("POST", "/pools", &[("poolid", "one")])
        .await
        .fails(500, "already exists");
    assert_eq!(
        rig.exit_status(
            rig.begin_clone(101, &[("pool", "one"), ("full", "1")])
                .await
                .data()
        )
        .await,
        "OK"
    );
    rig.call("PUT", "/pools", &[("poolid", "two"), ("vms", "101")])
        .await
        .fails(500, "'allow-move' is not set");
    rig.call(
        "PUT",
        "/pools",
        &[("poolid", "two"), ("vms", "101"), ("allow-move", "1")],
    )
    .await
    .data();
    assert_eq!(rig.listed(101).await["pool"], "two");
}

#[tokio::test(start_paused = true)]
async fn a_ceph_pool_is_a_storage_only_on_request() {
    let rig = Rig::with(Settings {
        bare: true,
        ..Settings::default()
    });
    for (name, is_storage) in [("objects", "0"), ("disks", "1")] {
        let upid = rig
            .call(
                "POST",
                "/nodes/pve1/ceph/pool",
                &[("name", name), ("add_storages", is_storage)],
            )
            .await
            .data();
        assert_eq!(rig.exit_status(upid).await, "OK");
    }
    let storages = rig.get("/nodes/pve2/storage").await.to_string();
    assert!(
        storages.contains("\"disks\"") && !storages.contains("\"objects\""),
        "{storages}"
    );
    assert_eq!(rig.sim.inspect().ceph_pools["objects"], (3, 2));
}

#[tokio::test(start_paused = true)]
async fn the_agent_says_why_it_does_not_answer() {
    let rig = Rig::new();
    let ask = || rig.on_vm("GET", 101, "agent/network-get-interfaces", &[]);
    rig.build(101, "pve1").await;
    rig.set(101, &[("agent", "0")]).await.data();
    ask().await.fails(500, "No QEMU guest agent configured");
    rig.set(101, &[("agent", "1")]).await.data();
    ask().await.fails(500, "is not running");
    assert_eq!(rig.run("POST", 101, "status/start", &[]).await, "OK");
    ask().await.fails(500, "QEMU guest agent is not running");
}
