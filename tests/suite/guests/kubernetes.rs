//! The embedded Kubernetes.

use kedge_sim::guests::GuestFault;
use kedge_sim::hardware::Cause;
use kedge_sys::wire::machine::apply_configuration_request::Mode;
use serde_json::{Value, json};

use super::pki::Keys;
use super::rig::{Rig, address};
use crate::support::programs::{Run, kedge};

const WEB_ON_W1: &str =
    "/api/v1/namespaces/default/pods?labelSelector=app%3Dweb&fieldSelector=spec.nodeName%3Dw1";

fn small(version: &'static str) -> Rig {
    Rig::running(version, &["cp1", "w1"])
}

#[test]
fn its_objects_decode_as_the_real_types() {
    use k8s_openapi::List;
    use k8s_openapi::api::{apps, core, policy};
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroupList, APIResourceList};
    use serde_json::from_value;
    let mut rig = small("1.14.0");
    rig.put_budget(json!({"minAvailable": 1}));
    let nodes: List<core::v1::Node> = from_value(rig.get("/api/v1/nodes")).unwrap();
    let status = nodes.items[1].status.clone().unwrap();
    let info = status.node_info.unwrap();
    assert_eq!(
        (info.kubelet_version.as_str(), Some(info.boot_id)),
        ("v1.32.0", rig.node("w1").boot_id)
    );
    assert_eq!(
        status.addresses.unwrap()[0].address,
        address("w1").to_string()
    );
    let pods: List<core::v1::Pod> = from_value(rig.get("/api/v1/pods")).unwrap();
    assert!(
        pods.items
            .iter()
            .all(|pod| pod.status.as_ref().unwrap().phase.as_deref() == Some("Running"))
    );
    assert_eq!(
        pods.items.len(),
        3 + 2 * 2 + 2 + 2 * 2,
        "static, DaemonSet, CoreDNS and ordinary pods"
    );
    let sets: List<apps::v1::DaemonSet> = from_value(rig.get("/apis/apps/v1/daemonsets")).unwrap();
    assert_eq!(sets.items[0].status.as_ref().unwrap().number_ready, 2);
    let budgets: List<policy::v1::PodDisruptionBudget> =
        from_value(rig.get("/apis/policy/v1/poddisruptionbudgets")).unwrap();
    assert_eq!(
        budgets.items[0]
            .status
            .as_ref()
            .unwrap()
            .disruptions_allowed,
        3
    );
    assert!(
        from_value::<APIGroupList>(rig.get("/apis"))
            .unwrap()
            .groups
            .iter()
            .any(|group| group.name == "policy")
    );
    assert_eq!(
        from_value::<APIResourceList>(rig.get("/apis/apps/v1"))
            .unwrap()
            .resources[0]
            .name,
        "daemonsets"
    );
    assert_eq!(
        from_value::<k8s_openapi::apimachinery::pkg::version::Info>(rig.get("/version"))
            .unwrap()
            .minor,
        "32"
    );
}

#[test]
fn only_an_administrator_of_the_cluster_is_served() {
    let mut rig = small("1.14.0");
    for (client, status) in [
        (Keys::new().kubernetes.client("system:masters"), 401),
        (rig.keys.kubernetes.client("guests"), 403),
    ] {
        rig.kubernetes_client = client;
        assert_eq!(rig.send("GET /api/v1/nodes", Value::Null).0, status);
    }
}

#[test]
fn without_a_cni_no_node_is_ever_ready() {
    let mut rig = Rig::booted("1.14.0", &["cp1"]);
    rig.patch(
        "cp1",
        json!({"cluster": {"network": {"cni": {"name": "none"}}}}),
        Mode::Auto,
    )
    .unwrap();
    rig.rest();
    rig.bootstrap("cp1").unwrap();
    rig.rest();
    let status = rig.machine_status("cp1");
    assert_eq!(
        (
            &status["stage"],
            &status["status"]["unmetConditions"][0]["name"]
        ),
        (&json!("running"), &json!("nodeReady"))
    );
    let cilium = json!({"metadata": {"name": "cilium"}, "spec": {"template": {"spec": {"containers": [{"image": "cilium"}]}}}});
    assert_eq!(
        rig.send(
            "POST /apis/apps/v1/namespaces/kube-system/daemonsets",
            cilium
        )
        .0,
        201
    );
    rig.rest();
    assert_eq!(rig.machine_status("cp1")["status"]["ready"], true);
}

#[test]
fn a_node_object_lags_behind_its_node() {
    let mut rig = small("1.14.0");
    let boot_id =
        |rig: &mut Rig| rig.get("/api/v1/nodes/w1")["status"]["nodeInfo"]["bootID"].clone();
    let before = boot_id(&mut rig);
    rig.guests.person_reboots("w1", rig.now).unwrap();
    rig.until(|rig| json!(rig.node("w1").boot_id) != before && rig.node("w1").healthy);
    assert!(rig.node("w1").ready && boot_id(&mut rig) == before);
    rig.until(|rig| boot_id(rig) != before);
    assert!(!rig.node("w1").ready);
    rig.until(|rig| rig.node("w1").ready);
    rig.power_off("w1", Cause::Fault);
    assert!(rig.node("w1").ready);
    rig.rest();
    assert_eq!(
        rig.get("/api/v1/nodes/w1")["status"]["conditions"][0]["status"],
        "Unknown"
    );
}

#[test]
fn a_deleted_node_returns_only_when_its_kubelet_restarts() {
    let mut rig = small("1.14.0");
    assert_eq!(rig.send("DELETE /api/v1/nodes/w1", Value::Null).0, 200);
    rig.rest();
    assert_eq!(
        (rig.state().nodes.len(), rig.names(WEB_ON_W1).len()),
        (1, 0)
    );
    rig.order("w1", "Reboot", ()).unwrap();
    rig.rest();
    assert!(rig.node("w1").ready);
}

#[test]
fn the_vip_moves_when_its_holder_fails() {
    let mut rig = Rig::cluster("1.14.0");
    rig.power_off("cp1", Cause::Fault);
    assert!(
        rig.kubernetes_at("vip", "GET /readyz", Value::Null)
            .is_err()
    );
    rig.rest();
    rig.get("/readyz");
}

#[test]
fn a_patch_with_an_old_resource_version_is_a_conflict() {
    let mut rig = small("1.14.0");
    let version = rig.get("/api/v1/nodes/w1")["metadata"]["resourceVersion"].clone();
    let claim = json!({"metadata": {"resourceVersion": version, "annotations": {"a.example/claim": "1"}}, "spec": {"unschedulable": true}});
    assert_eq!(
        rig.send("PATCH /api/v1/nodes/w1?dryRun=All", claim.clone())
            .0,
        200
    );
    assert!(!rig.node("w1").cordoned);
    assert_eq!(rig.send("PATCH /api/v1/nodes/w1", claim.clone()).0, 200);
    assert_eq!(
        rig.send("PATCH /api/v1/nodes/w1", claim).1["reason"],
        "Conflict"
    );
    assert_eq!(
        rig.send(
            "PATCH /api/v1/nodes/w1",
            json!({"metadata": {"labels": {"a": "no spaces"}}})
        )
        .0,
        422
    );
    rig.guests.person_reboots("w1", rig.now).unwrap();
    rig.rest();
    assert!(rig.node("w1").cordoned && rig.node("w1").annotations["a.example/claim"] == "1");
    assert_eq!(rig.guests.stats().kubernetes.writes, 3);
}

#[test]
fn selectors_narrow_a_list() {
    let mut rig = small("1.14.0");
    for (selector, count) in [
        (
            "labelSelector=tier%3Dcontrol-plane,component!%3Dkube-scheduler",
            2,
        ),
        (
            "labelSelector=k8s-app+in+(kube-proxy,kube-flannel)&fieldSelector=spec.nodeName%3Dw1",
            2,
        ),
        ("labelSelector=!k8s-app", 4),
        ("fieldSelector=status.phase!%3DRunning", 0),
    ] {
        assert_eq!(
            rig.names(&format!("/api/v1/pods?{selector}")).len(),
            count,
            "{selector}"
        );
    }
    assert_eq!(
        rig.send(
            "GET /api/v1/pods?fieldSelector=spec.colour%3Dred",
            Value::Null
        )
        .0,
        400
    );
}

#[test]
fn a_budget_blocks_an_eviction_and_is_named() {
    let mut rig = small("1.14.0");
    rig.put_budget(json!({"minAvailable": 3}));
    rig.cordon("w1", true);
    let pods = rig.names(WEB_ON_W1);
    assert_eq!(rig.evict("default", &pods[0]).0, 201);
    assert_eq!(
        rig.names(WEB_ON_W1),
        pods,
        "an evicted pod takes time to stop"
    );
    let (status, refusal) = rig.evict("default", &pods[1]);
    let cause = "The disruption budget keep-web needs 3 healthy pods and has 3 currently";
    assert_eq!(
        (status, &refusal["details"]["causes"]),
        (
            429,
            &json!([{"reason": "DisruptionBudget", "message": cause}])
        )
    );
    rig.put_budget(json!({"minAvailable": "50%"}));
    assert_eq!(rig.evict("default", &pods[1]).0, 201);
    rig.rest();
    assert_eq!(
        (rig.names(WEB_ON_W1).len(), rig.evict("default", &pods[1]).0),
        (0, 404)
    );
}

#[test]
fn a_deployments_evicted_pods_start_elsewhere_and_a_dead_nodes_never_stop() {
    let mut rig = Rig::running("1.14.0", &["cp1", "w1", "w2"]);
    rig.drain("w1");
    rig.drain("cp1");
    assert_eq!(
        rig.names("/api/v1/pods?labelSelector=k8s-app%3Dcoredns&fieldSelector=spec.nodeName%3Dw2")
            .len(),
        2
    );
    rig.power_off("w2", Cause::Fault);
    rig.drain("w2");
    assert_eq!(rig.names(&WEB_ON_W1.replace("w1", "w2")).len(), 2);
}

#[test]
fn a_mirror_pod_is_replaced_for_a_new_manifest_and_not_for_turning_ready() {
    let mut rig = Rig::cluster("1.14.0");
    let uid_and_readiness = |rig: &mut Rig| {
        let request = "GET /api/v1/namespaces/kube-system/pods/kube-apiserver-cp2";
        let (_, pod) = rig.kubernetes_at("cp1", request, Value::Null).unwrap();
        let is_ready = pod["status"]["conditions"][0]["status"] == "True";
        (pod["metadata"]["uid"].as_str().map(String::from), is_ready)
    };
    let (old, _) = uid_and_readiness(&mut rig);
    let patch = json!({"cluster": {"apiServer": {"extraArgs": {"v": "2"}}}});
    rig.patch("cp2", patch, Mode::NoReboot).unwrap();
    rig.until(|rig| {
        let (uid, _) = uid_and_readiness(rig);
        uid.is_some() && uid != old
    });
    let (new, was_ready) = uid_and_readiness(&mut rig);
    rig.rest();
    assert_eq!(
        (was_ready, uid_and_readiness(&mut rig)),
        (false, (new, true))
    );
}

#[test]
fn a_static_pod_follows_its_config_after_a_while() {
    let mut rig = Rig::cluster("1.14.0");
    let image = "registry.example/kube-apiserver:v1.33.0";
    let shown = |rig: &mut Rig| {
        let (_, pod) = rig
            .kubernetes_at(
                "cp1",
                "GET /api/v1/namespaces/kube-system/pods/kube-apiserver-cp2",
                Value::Null,
            )
            .unwrap();
        json!([
            pod["metadata"]["annotations"]["talos.dev/config-version"],
            pod["spec"]["containers"][0]["image"] == image
        ])
    };
    rig.patch(
        "cp2",
        json!({"cluster": {"apiServer": {"image": image}}}),
        Mode::NoReboot,
    )
    .unwrap();
    let resource = rig
        .resource(
            "cp2",
            "controlplane/APIServerConfigs.kubernetes/kube-apiserver",
        )
        .unwrap();
    assert_eq!(
        (resource.metadata.unwrap().version.as_str(), shown(&mut rig)),
        ("2", json!(["1", false]))
    );
    rig.until(|rig| {
        rig.kubernetes_at("cp2", "GET /readyz", Value::Null)
            .is_err()
    });
    rig.rest();
    assert_eq!(shown(&mut rig), json!(["2", true]));
    rig.patch(
        "cp2",
        json!({"cluster": {"apiServer": {"image": image}}, "machine": {"nodeLabels": {"a": "b"}}}),
        Mode::NoReboot,
    )
    .unwrap();
    rig.rest();
    assert_eq!(rig.names("/api/v1/nodes?labelSelector=a%3Db"), ["cp2"]);
    assert_eq!(rig.violation_kinds(), []);
}

#[test]
fn nodes_only_create_manifests_and_keep_an_inventory_from_1_13() {
    let path = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy";
    for (version, keeps_inventory) in [("1.12.6", false), ("1.13.0", true)] {
        let mut rig = small(version);
        assert_eq!(
            rig.state()
                .inventory
                .contains(&"kube-system_kube-proxy_apps_DaemonSet".to_owned()),
            keeps_inventory
        );
        rig.patch(
            "cp1",
            json!({"cluster": {"proxy": {"image": "proxy:v1.33.0"}}}),
            Mode::NoReboot,
        )
        .unwrap();
        rig.rest();
        assert!(rig.state().workloads["kube-system/kube-proxy"].ends_with("v1.32.0"));
        let manifest =
            rig.spec("cp1", "controlplane/Manifests.kubernetes/10-kube-proxy")[1].clone();
        let unforced = rig
            .send(
                &format!("PATCH {path}?fieldManager=talos"),
                manifest.clone(),
            )
            .0;
        assert_eq!(unforced, if keeps_inventory { 200 } else { 409 });
        assert_eq!(
            rig.send(
                &format!("PATCH {path}?fieldManager=talos&force=true"),
                manifest
            )
            .0,
            200
        );
        rig.rest();
        assert_eq!(
            rig.state().workloads["kube-system/kube-proxy"],
            "proxy:v1.33.0"
        );
        assert_eq!(rig.get(path)["status"]["updatedNumberScheduled"], 2);
    }
}

#[test]
fn server_side_apply_removes_only_what_its_manager_alone_set() {
    let mut rig = small("1.14.0");
    let apply = |rig: &mut Rig, manager: &str, data: Value| {
        let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "m"}, "data": data});
        rig.send(
            &format!("PATCH /api/v1/namespaces/default/configmaps/m?fieldManager={manager}"),
            map,
        )
    };
    assert_eq!(
        apply(&mut rig, "a", json!({"own": "1", "shared": "1"})).0,
        201
    );
    assert_eq!(apply(&mut rig, "b", json!({"shared": "2"})).0, 409);
    assert_eq!(apply(&mut rig, "b", json!({"shared": "1"})).0, 200);
    let (_, map) = apply(&mut rig, "a", json!({"new": "1"}));
    assert_eq!(map["data"], json!({"shared": "1", "new": "1"}));
    assert_eq!(
        apply(&mut rig, "a", json!({"new": "1"})).1,
        map,
        "a write that changes nothing keeps its version"
    );
}

#[test]
fn a_custom_kind_is_served_once_it_is_defined() {
    let mut rig = small("1.14.0");
    let (create, ceph) = (
        "POST /apis/ceph.example/v1/namespaces/rook/cephs",
        json!({"metadata": {"name": "a"}, "status": {"ok": true}}),
    );
    assert_eq!(rig.send(create, ceph.clone()).0, 404);
    let spec = json!({"group": "ceph.example", "names": {"kind": "Ceph", "plural": "cephs"}, "versions": [{"name": "v1"}]});
    rig.send(
        "POST /apis/apiextensions.k8s.io/v1/customresourcedefinitions",
        json!({"metadata": {"name": "cephs"}, "spec": spec}),
    );
    assert_eq!(
        rig.send(create, ceph.clone()).1["message"],
        r#"namespaces "rook" not found"#
    );
    rig.send(
        "POST /api/v1/namespaces",
        json!({"metadata": {"name": "rook"}}),
    );
    assert_eq!(rig.send(create, ceph.clone()).1["status"], Value::Null);
    assert_eq!(rig.send(create, ceph.clone()).1["reason"], "AlreadyExists");
    assert_eq!(
        rig.send(
            "PATCH /apis/ceph.example/v1/namespaces/rook/cephs/a/status",
            ceph
        )
        .1["status"]["ok"],
        true
    );
    rig.send("DELETE /api/v1/namespaces/rook", Value::Null);
    assert_eq!(rig.guests.objects("demo", "Ceph").len(), 0);
}

#[test]
fn reads_can_be_stale_and_replies_lost() {
    let mut rig = small("1.14.0");
    rig.inject(GuestFault::StaleKubernetesReads { count: 1 });
    rig.inject(GuestFault::LoseKubernetesReplies { count: 1 });
    assert!(
        rig.kubernetes_at(
            "vip",
            "PATCH /api/v1/nodes/w1",
            json!({"spec": {"unschedulable": true}})
        )
        .is_err()
    );
    assert_eq!(
        [(); 2].map(|()| rig.get("/api/v1/nodes/w1")["spec"]["unschedulable"] == true),
        [false, true]
    );
}

#[test]
fn the_real_kubernetes_is_refused_without_its_programs() {
    let home = tempfile::tempdir().unwrap();
    let ran = kedge(home.path())
        .env("PATH", home.path())
        .args(["sim", "up", "sim", "--kube", "real"])
        .run();
    assert!(
        ran.code == Some(1) && ran.stderr.contains("cannot run etcd"),
        "{ran:?}"
    );
}
