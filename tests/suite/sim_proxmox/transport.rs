//! Framing, errors, validation, privileges and bookkeeping.

use std::collections::BTreeSet;

use kedge_sim::referee::ViolationKind;
use kedge_sim::{Fault, Foreign, Pve, Settings};
use serde_json::json;
use tokio::time::Instant;

use super::rig::{Rig, pass};

const CONFIG: &str = "/nodes/pve1/qemu/9100/config";

#[tokio::test(start_paused = true)]
async fn a_bad_token_is_answered_late() {
    let (rig, start) = (Rig::new(), Instant::now());
    let request = http::Request::get("/api2/json/version")
        .header("authorization", "PVEAPIToken=kedge@pve!sim=wrong");
    rig.send(request, "")
        .await
        .fails(401, "Authentication failed");
    assert_eq!(start.elapsed().as_secs(), 3);
}

#[tokio::test(start_paused = true)]
async fn absence_is_a_500_and_means_absent_from_that_host() {
    for pve in [Pve::V8, Pve::V9] {
        let answer = Rig::with(Settings {
            pve,
            ..Settings::default()
        })
        .call("GET", "/nodes/pve2/qemu/9100/config", &[])
        .await;
        answer.fails(
            500,
            "Configuration file 'nodes/pve2/qemu-server/9100.conf' does not exist",
        );
        assert_eq!(answer.body["message"], format!("{}\n", answer.reason));
    }
}

#[tokio::test(start_paused = true)]
async fn bad_framing_and_unknown_routes_are_501() {
    let rig = Rig::with(Settings {
        pve: Pve::V8,
        ..Settings::default()
    });
    rig.send(
        rig.request("PUT", CONFIG)
            .header("transfer-encoding", "chunked"),
        "cores=2",
    )
    .await
    .fails(501, "chunked");
    rig.send(rig.request("DELETE", "/nodes/pve1/qemu/9100"), "purge=1")
        .await
        .fails(501, "Unexpected content");
    rig.send(rig.request("PUT", CONFIG), "x".repeat(600 << 10))
        .await
        .fails(501, "too large");
    rig.call("GET", "/cluster/ha/rules", &[])
        .await
        .fails(501, "Method 'GET /cluster/ha/rules' not implemented");
}

#[tokio::test(start_paused = true)]
async fn parameters_are_checked_and_nothing_is_written() {
    let rig = Rig::new();
    let before = rig.sim.inspect();
    for (key, value, fragment) in [
        ("colour", "red", "not defined in schema"),
        ("net32", "virtio", "not defined in schema"),
        ("onboot", "true", "type check ('boolean')"),
        ("cores", "0", "minimum value of 1"),
        ("name", "under_score", "DNS name"),
        ("tags", "a;b:c", "invalid characters in tag"),
        ("net0", "virtio,bridge=vmbr0,vlan=5", "vlan"),
        ("net0", "bridge=vmbr0", "model"),
        ("net0", "virtio=01:00:00:00:00:00", "unicast"),
        ("ide0", "ceph:1,iothread=1", "iothread"),
        ("ipconfig0", "ip=127.1.1.1", "ip"),
        (
            "ipconfig0",
            "gw=127.1.1.1",
            "ipconfig0.ip: missing property",
        ),
        ("sshkeys", "ssh-ed25519 AAAA", "urlencoded"),
        ("memory", "4G", "integer"),
        ("delete", "colour", "unknown option"),
    ] {
        let answer = rig
            .set(9100, &[(key, value), ("description", "changed")])
            .await;
        answer.fails(400, fragment);
        assert!(answer.body["errors"][key].is_string(), "{answer:?}");
    }
    rig.on_vm("POST", 9100, "clone", &[])
        .await
        .fails(400, "property is missing");
    rig.call("GET", "/cluster/nextid", &[("vmid", "99")])
        .await
        .fails(400, "valid VM ID");
    assert_eq!(rig.sim.inspect(), before);
}

#[tokio::test(start_paused = true)]
async fn version_8_lacks_the_parameters_of_9() {
    let rig = Rig::with(Settings {
        pve: Pve::V8,
        ..Settings::default()
    });
    assert_eq!(rig.get("/version").await["release"], "8.4");
    rig.call(
        "POST",
        "/cluster/ha/resources",
        &[("sid", "vm:9100"), ("failback", "0")],
    )
    .await
    .fails(400, "failback");
    rig.call("DELETE", "/cluster/ha/resources/vm:9100", &[("purge", "1")])
        .await
        .fails(400, "purge");
}

#[tokio::test(start_paused = true)]
async fn unescaped_separators_cut_a_value_and_json_is_understood() {
    let rig = Rig::new();
    rig.send(rig.request("PUT", CONFIG), "description=a+b=c")
        .await
        .data();
    assert_eq!(rig.vm(9100).config["description"], "a b");
    rig.send(rig.request("PUT", CONFIG), "tags=one;two")
        .await
        .fails(400, "two");
    let request = rig
        .request("PUT", CONFIG)
        .header("content-type", "application/json");
    rig.send(request, r#"{"cores": 2, "onboot": true}"#)
        .await
        .data();
    let config = rig.get(CONFIG).await;
    assert_eq!(
        [&config["cores"], &config["onboot"], &config["memory"]],
        [&json!(2), &json!(1), &json!("2048")]
    );
    assert_eq!(rig.get("/cluster/nextid").await, "100");
}

#[tokio::test(start_paused = true)]
async fn lists_come_in_no_fixed_order() {
    let rig = Rig::new();
    let mut options = BTreeSet::new();
    for _ in 0..10 {
        options.insert(rig.get("/nodes").await.to_string());
    }
    assert!(options.len() > 1);
}

#[tokio::test(start_paused = true)]
async fn a_lost_reply_hides_a_write_that_happened() {
    let rig = Rig::new();
    rig.inject(Fault::LoseReplies { count: 1 });
    rig.get("/version").await;
    rig.set(9100, &[("cores", "3")])
        .await
        .fails(596, "timed out");
    assert_eq!(rig.vm(9100).config["cores"], "3");
    rig.set(9100, &[("cores", "4")]).await.data();
}

#[tokio::test(start_paused = true)]
async fn a_hidden_vm_drops_out_of_lists_but_keeps_its_id() {
    let rig = Rig::new();
    rig.inject(Fault::HideVm { vmid: 9100 });
    assert_eq!(rig.get("/cluster/resources?type=vm").await, json!([]));
    assert_eq!(rig.get("/nodes/pve1/qemu").await, json!([]));
    // Who may allocate on a storage sees all that is on it.
    assert_ne!(rig.get("/nodes/pve1/storage/ceph/content").await, json!([]));
    rig.inject(Fault::RevokePrivilege {
        privilege: "Datastore.Allocate".into(),
    });
    assert_eq!(rig.get("/nodes/pve1/storage/ceph/content").await, json!([]));
    assert_eq!(rig.get("/access/permissions").await["/vms"]["VM.Audit"], 1);
    assert_eq!(
        rig.get("/access/permissions?path=/vms/9100").await,
        json!({"/vms/9100": {}})
    );
    rig.call("GET", CONFIG, &[])
        .await
        .fails(403, "(/vms/9100, VM.Audit)");
    rig.call("GET", "/cluster/nextid", &[("vmid", "9100")])
        .await
        .fails(400, "already exists");
}

#[tokio::test(start_paused = true)]
async fn each_write_needs_its_own_privilege() {
    let rig = Rig::new();
    for privilege in ["VM.Config.CPU", "Sys.Console", "SDN.Use"] {
        rig.inject(Fault::RevokePrivilege {
            privilege: privilege.into(),
        });
        assert!(rig.get("/access/permissions").await["/"][privilege].is_null());
    }
    rig.set(9100, &[("memory", "1024")]).await.data();
    rig.set(9100, &[("cores", "2")])
        .await
        .fails(403, "VM.Config.CPU");
    rig.call("POST", "/cluster/ha/resources", &[("sid", "vm:9100")])
        .await
        .fails(403, "(/, Sys.Console)");
    rig.begin_clone(101, &[])
        .await
        .fails(403, "(/sdn/zones/localnetwork/k8s5001, SDN.Use)");
    let typo = rig
        .sim
        .inject(Fault::RevokePrivilege {
            privilege: "VM.Adit".into(),
        })
        .unwrap_err();
    assert_eq!(typo.hint.as_deref(), Some("did you mean `VM.Audit`?"));
}

#[tokio::test(start_paused = true)]
async fn some_options_are_for_root_alone() {
    let rig = Rig::new();
    for (key, value) in [
        ("args", "-x"),
        ("lock", "backup"),
        ("hostpci0", "0000:01:00"),
        ("scsi1", "/dev/sdb"),
    ] {
        rig.set(9100, &[(key, value)]).await.fails(500, "nly root");
        rig.sim
            .as_root("PUT", CONFIG, &[(key, value), ("skiplock", "1")])
            .unwrap();
    }
    rig.set(9100, &[("cores", "2"), ("skiplock", "1")])
        .await
        .fails(400, "Only root");
    rig.set(9100, &[("cores", "2")])
        .await
        .fails(500, "VM is locked (backup)");
    rig.sim
        .as_root("PUT", CONFIG, &[("delete", "lock"), ("skiplock", "1")])
        .unwrap();
    rig.set(9100, &[("hostpci1", "mapping=gpu")]).await.data();
}

#[tokio::test(start_paused = true)]
async fn the_token_is_counted_and_blamed_and_root_is_neither() {
    let rig = Rig::new();
    rig.sim.declare_foreign(Foreign::Vm(9100));
    rig.sim.declare_foreign(Foreign::Rule("theirs".into()));
    rig.sim.as_root("PUT", CONFIG, &[("cores", "2")]).unwrap();
    rig.begin_clone(101, &[]).await.data();
    rig.get(CONFIG).await;
    rig.get(CONFIG).await;
    let stats = rig.sim.stats();
    assert_eq!(
        (
            stats.proxmox.reads,
            stats.proxmox.writes,
            stats.violations.len()
        ),
        (2, 1, 0)
    );
    assert_eq!(rig.sim.proxmox_requests().len(), 2);

    rig.set(9100, &[("cores", "3")]).await.data();
    rig.call("DELETE", "/cluster/ha/rules/theirs", &[])
        .await
        .data();
    rig.add_rule("mine", "negative", "vm:101,vm:9100")
        .await
        .fails(500, "unmanaged");
    let violation_kinds: Vec<_> = rig
        .sim
        .stats()
        .violations
        .iter()
        .map(|violation| violation.kind)
        .collect();
    assert_eq!(violation_kinds, [ViolationKind::ForeignWrite; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_fork_carries_on_alone_from_the_middle_of_a_task() {
    let rig = Rig::new();
    rig.begin_clone(101, &[("full", "1"), ("target", "pve2")])
        .await
        .data();
    pass(3).await;
    let [same, other] = [(); 2].map(|()| Rig {
        sim: rig.sim.fork(rig.clock),
        clock: rig.clock,
    });
    other.inject(Fault::HostDown {
        host: "pve1".into(),
    });
    pass(60).await;
    assert_eq!(rig.vm(101).host, "pve2");
    assert_eq!(same.sim.inspect(), rig.sim.inspect());
    assert_eq!(other.vm(101).config["lock"], "clone");
}
