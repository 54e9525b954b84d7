//! Creating, cloning and destroying, and the tasks that do it.

use kedge_model::Version;
use kedge_sim::{Fault, TaskKind};
use serde_json::json;

use super::rig::{Rig, pass};

#[tokio::test(start_paused = true)]
async fn a_clone_appears_late_nameless_and_locked_on_the_source_host() {
    let rig = Rig::new();
    pass(1).await;
    let upid = rig
        .begin_clone(
            101,
            &[("full", "1"), ("target", "pve3"), ("description", "mark\n")],
        )
        .await
        .data();
    assert!(
        upid.as_str()
            .unwrap()
            .ends_with(":qmclone:9100:kedge@pve!sim:"),
        "{upid}"
    );
    assert_eq!(rig.listed(101).await, json!(null));
    assert_eq!(rig.get("/nodes/pve1/tasks").await, json!([]));
    assert_eq!(
        rig.get("/nodes/pve1/tasks?source=active").await[0]["upid"],
        upid
    );
    pass(1).await;
    let stub = json!({"type": "qemu", "id": "qemu/101", "vmid": 101, "node": "pve1", "status": "unknown", "lock": "clone"});
    assert_eq!(rig.listed(101).await, stub);
    assert_eq!(rig.vm(101).config["description"], " qmclone temporary file");
    pass(2).await;
    assert_eq!(rig.vm(101).config["description"], "mark");
    rig.set(101, &[("cores", "2")])
        .await
        .fails(500, "VM is locked (clone)");
    assert_eq!(rig.exit_status(upid).await, "OK");
    let row = rig.listed(101).await;
    assert_eq!(
        [&row["node"], &row["name"], &row["lock"]],
        [&json!("pve3"), &json!("vm101"), &json!(null)]
    );
    rig.begin_clone(101, &[]).await.fails(500, "already exists");
}

#[tokio::test(start_paused = true)]
async fn a_clone_inherits_tags_and_protection_but_not_identity() {
    let rig = Rig::new();
    rig.set(9100, &[("tags", "base"), ("protection", "1")])
        .await
        .data();
    rig.begin_clone(101, &[("tags", "mine")])
        .await
        .fails(400, "tags");
    rig.build(101, "pve1").await;
    let (template, clone) = (rig.vm(9100).config, rig.vm(101).config);
    assert_eq!(
        (
            &*clone["tags"],
            &*clone["protection"],
            clone.get("template")
        ),
        ("base", "1", None)
    );
    assert_eq!(clone["scsi0"], "ceph:vm-101-disk-0,size=4248M");
    for key in ["net0", "smbios1", "vmgenid"] {
        assert_ne!(template[key], clone[key]);
    }
    rig.on_vm("DELETE", 101, "", &[])
        .await
        .fails(500, "protection mode enabled");
    rig.set(101, &[("delete", "scsi0")])
        .await
        .fails(500, "protection mode enabled");
}

#[tokio::test(start_paused = true)]
async fn a_template_clones_linked_and_then_cannot_be_destroyed() {
    let rig = Rig::new();
    rig.begin_clone(101, &[("storage", "ceph")])
        .await
        .fails(500, "not allowed for linked clones");
    assert_eq!(
        rig.exit_status(rig.begin_clone(101, &[]).await.data())
            .await,
        "OK"
    );
    assert_eq!(
        rig.vm(101).config["scsi0"],
        "ceph:base-9100-disk-0/vm-101-disk-0,size=4248M"
    );
    assert!(
        rig.run("DELETE", 9100, "", &[])
            .await
            .contains("still in use")
    );
}

#[tokio::test(start_paused = true)]
async fn a_target_needs_shared_storage_on_both_sides() {
    let rig = Rig::new();
    let full_on = |storage| [("full", "1"), ("target", "pve2"), ("storage", storage)];
    rig.begin_clone(101, &full_on("local-lvm"))
        .await
        .fails(500, "non-shared storage");
    rig.begin_clone(101, &full_on("local"))
        .await
        .fails(400, "does not support vm images");
    rig.begin_clone(101, &full_on("nas"))
        .await
        .fails(500, "storage 'nas' does not exist");
    rig.set(9100, &[("scsi1", "local-lvm:1")]).await.data();
    rig.begin_clone(101, &full_on("ceph"))
        .await
        .fails(500, "VM uses local storage");
}

#[tokio::test(start_paused = true)]
async fn parallel_clones_time_out_on_the_storage_lock_and_clean_up() {
    let rig = Rig::new();
    let mut tasks = Vec::new();
    for vmid in 101..=116 {
        tasks.push((vmid, rig.begin_clone(vmid, &[("full", "1")]).await.data()));
    }
    let mut failures = 0;
    for (vmid, upid) in tasks {
        let status = rig.exit_status(upid).await;
        assert_eq!(rig.sim.inspect().vms.contains_key(&vmid), status == "OK");
        if status != "OK" {
            assert_eq!(
                status,
                "clone failed: cfs-lock 'storage-ceph' error: got lock request timeout"
            );
            assert_eq!(rig.volumes_of(vmid), [""; 0]);
            failures += 1;
        }
    }
    assert!((1..16).contains(&failures), "{failures}");
}

#[tokio::test(start_paused = true)]
async fn a_task_may_fail_late_or_succeed_with_warnings() {
    let rig = Rig::new();
    let before = rig.sim.inspect();
    rig.inject(Fault::FailTasks {
        kind: TaskKind::Clone,
        count: 1,
    });
    rig.inject(Fault::WarnTasks {
        kind: TaskKind::Clone,
        count: 1,
    });
    let upid = rig.begin_clone(101, &[]).await.data();
    assert!(
        rig.exit_status(upid.clone())
            .await
            .starts_with("clone failed: ")
    );
    assert_eq!(rig.sim.inspect(), before);
    let log = rig
        .get(&format!("/nodes/pve1/tasks/{}/log", upid.as_str().unwrap()))
        .await;
    assert!(
        log[0]["t"]
            .as_str()
            .unwrap()
            .starts_with("TASK ERROR: clone failed")
    );
    rig.call(
        "GET",
        &format!("/nodes/pve2/tasks/{}/status", upid.as_str().unwrap()),
        &[],
    )
    .await
    .fails(400, "no such task");

    assert_eq!(
        rig.exit_status(rig.begin_clone(101, &[]).await.data())
            .await,
        "WARNINGS: 1"
    );
    assert_eq!(rig.vm(101).config["name"], "vm101");
    assert!(
        rig.get("/cluster/log?max=1").await[0]["msg"]
            .as_str()
            .unwrap()
            .ends_with("WARNINGS: 1")
    );
}

#[tokio::test(start_paused = true)]
async fn a_killed_clone_leaves_a_stub_that_only_root_can_remove() {
    let rig = Rig::new();
    rig.inject(Fault::KillClone);
    let upid = rig
        .begin_clone(101, &[("description", "mark")])
        .await
        .data();
    assert_eq!(rig.exit_status(upid).await, "unexpected status");
    assert_eq!(
        rig.vm(101).config.keys().collect::<Vec<_>>(),
        ["description", "lock"]
    );
    assert_eq!(rig.volumes_of(101), ["ceph:vm-101-cloudinit"]);
    rig.set(101, &[("delete", "lock")])
        .await
        .fails(500, "only root");
    assert_eq!(
        rig.run("DELETE", 101, "", &[]).await,
        "VM is locked (clone)"
    );
    let form = [("skiplock", "1"), ("destroy-unreferenced-disks", "1")];
    assert_eq!(
        rig.exit_status(
            rig.sim
                .as_root("DELETE", "/nodes/pve1/qemu/101", &form)
                .unwrap()
        )
        .await,
        "OK"
    );
    rig.build(101, "pve1").await;
}

#[tokio::test(start_paused = true)]
async fn create_locks_a_stub_and_generates_the_rest() {
    let rig = Rig::new();
    let form = [
        ("vmid", "200"),
        ("scsi0", "local-lvm:8"),
        ("ide2", "ceph:cloudinit"),
        ("net0", "virtio"),
        ("tags", "B;a"),
    ];
    let upid = rig.call("POST", "/nodes/pve2/qemu", &form).await.data();
    assert_eq!(
        rig.vm(200).config,
        [("lock".into(), "create".into())].into()
    );
    rig.call("POST", "/nodes/pve1/qemu", &form)
        .await
        .fails(500, "VM 200 already exists on node 'pve2'");
    assert_eq!(rig.exit_status(upid).await, "OK");
    let config = rig.vm(200).config;
    assert_eq!(config["scsi0"], "local-lvm:vm-200-disk-0,size=8G");
    assert_eq!(config["ide2"], "ceph:vm-200-cloudinit,media=cdrom");
    assert_eq!(
        (&*config["boot"], &*config["tags"]),
        ("order=scsi0;net0", "a;b")
    );
    assert!(
        ["meta", "smbios1", "vmgenid"]
            .iter()
            .all(|key| config.contains_key(*key))
            && !config.contains_key("memory")
    );
    assert_eq!(rig.run("POST", 200, "template", &[]).await, "OK");
    assert_eq!(
        rig.vm(200).config["scsi0"],
        "local-lvm:base-200-disk-0,size=8G"
    );
}

#[tokio::test(start_paused = true)]
async fn destroy_frees_what_the_vmid_owns_whoever_uses_it() {
    let rig = Rig::new();
    for vmid in [101, 102, 103] {
        rig.build(vmid, "pve1").await;
    }
    rig.set(101, &[("scsi1", "ceph:vm-102-disk-0")])
        .await
        .data();
    rig.set(103, &[("scsi1", "ceph:vm-102-disk-0"), ("delete", "scsi0")])
        .await
        .data();
    assert_eq!(rig.run("DELETE", 103, "", &[]).await, "OK");
    assert_eq!(
        (rig.volumes_of(103).len(), rig.volumes_of(102).len()),
        (0, 2)
    );
    assert_eq!(rig.run("DELETE", 102, "", &[]).await, "OK");
    assert_eq!(
        rig.run("POST", 101, "status/start", &[]).await,
        "volume 'ceph:vm-102-disk-0' does not exist"
    );
}

#[tokio::test(start_paused = true)]
async fn a_clone_runs_its_templates_talos() {
    let rig = Rig::new();
    rig.sim.add_template(9101, Version::new(1, 12, 6)).unwrap();
    assert_eq!(
        rig.run(
            "POST",
            9101,
            "clone",
            &[("newid", "101"), ("name", "vm101")]
        )
        .await,
        "OK"
    );
    assert_eq!(rig.run("POST", 101, "status/start", &[]).await, "OK");
    assert_eq!(rig.guest(101).version, Version::new(1, 12, 6));
    assert!(rig.sim.add_template(9100, Version::new(1, 12, 6)).is_err());
}
