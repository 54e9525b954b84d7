//! Roles, and the paths that they are granted on.

use kedge_sim::Fault;
use serde_json::json;

use super::rig::Rig;

const CONFIG: &str = "/nodes/pve1/qemu/9100/config";

async fn grant(rig: &Rig, path: &str, roles: &str, propagate: &str) {
    let form = [
        ("path", path),
        ("roles", roles),
        ("users", "kedge@pve"),
        ("propagate", propagate),
    ];
    rig.as_root("PUT", "/access/acl", &form).await;
}

#[tokio::test(start_paused = true)]
async fn a_role_on_a_deeper_path_replaces_those_inherited() {
    let rig = Rig::new();
    rig.as_root(
        "POST",
        "/access/roles",
        &[("roleid", "Narrow"), ("privs", "VM.Config.HWType")],
    )
    .await;
    grant(&rig, "/vms", "Narrow", "0").await;
    rig.get(CONFIG).await;
    grant(&rig, "/vms", "Narrow", "1").await;
    rig.call("GET", CONFIG, &[])
        .await
        .fails(403, "(/vms/9100, VM.Audit)");
    assert_eq!(
        rig.get("/access/permissions").await["/vms"],
        json!({"VM.Config.HWType": 1})
    );
    grant(&rig, "/vms", "Kedge", "1").await;
    rig.get(CONFIG).await;
    grant(&rig, "/vms/9100", "NoAccess,Kedge", "1").await;
    rig.call("GET", CONFIG, &[]).await.fails(403, "VM.Audit");
}

#[tokio::test(start_paused = true)]
async fn a_revoked_privilege_comes_back_by_appending_it_to_the_role() {
    let rig = Rig::new();
    rig.inject(Fault::RevokePrivilege {
        privilege: "VM.Config.HWType".into(),
    });
    rig.set(9100, &[("tablet", "0")])
        .await
        .fails(403, "VM.Config.HWType");
    rig.as_root(
        "PUT",
        "/access/roles/Kedge",
        &[("privs", "VM.Config.HWType"), ("append", "1")],
    )
    .await;
    rig.set(9100, &[("tablet", "0"), ("cores", "2")])
        .await
        .data();
}

#[tokio::test(start_paused = true)]
async fn a_vm_also_has_the_roles_on_its_pool() {
    let rig = Rig::new();
    rig.as_root("POST", "/pools", &[("poolid", "lab")]).await;
    grant(&rig, "/vms", "PVEAuditor", "1").await;
    rig.set(9100, &[("cores", "2")])
        .await
        .fails(403, "/vms/9100");
    rig.as_root("PUT", "/pools", &[("poolid", "lab"), ("vms", "9100")])
        .await;
    rig.set(9100, &[("cores", "2")]).await.data();
}
