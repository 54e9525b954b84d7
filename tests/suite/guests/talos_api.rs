//! Who may call a node, through which other node, and what it shows.

use std::io::Read;
use std::net::SocketAddrV4;

use kedge_sim::endpoint::{KUBERNETES_PORT, Refusal, TALOS_PORT};
use kedge_sim::guests::{GuestFault, Mode as State};
use kedge_sys::wire::machine::apply_configuration_request::Mode;
use kedge_sys::wire::machine::{ReadRequest, VersionResponse};
use rcgen::ExtendedKeyUsagePurpose;
use serde_json::json;
use tonic::Code;

use super::pki::{Keys, VIP};
use super::rig::{Rig, address, code};

const ACTIVE: &str = "config/MachineConfigs.config/v1alpha1";

#[test]
fn maintenance_mode_differs_before_and_from_1_13() {
    for (version, answers, refuses) in [
        ("1.12.6", Code::Unimplemented, Code::Unimplemented),
        ("1.13.0", Code::Ok, Code::PermissionDenied),
    ] {
        let mut rig = Rig::booted(version, &["cp1"]);
        assert_eq!(rig.machine_status("cp1")["stage"], "maintenance");
        assert_eq!(
            rig.spec(
                "cp1",
                "hardware/SystemInformations.hardware/systeminformation"
            )["uuid"],
            "uuid-of-cp1"
        );
        assert_eq!(code(rig.resource("cp1", ACTIVE)), Code::PermissionDenied);
        assert_eq!(code(rig.order("cp1", "Version", ())), answers);
        for method in ["Bootstrap", "Reset", "Upgrade"] {
            assert_eq!(
                code(rig.order("cp1", method, ())),
                refuses,
                "{method} on {version}"
            );
        }
        assert_eq!(code(rig.patch("cp1", json!({}), Mode::NoReboot)), answers);
    }
}

#[test]
fn the_first_config_breaks_connections_and_leaves_a_gap() {
    let mut rig = Rig::booted("1.14.0", &["cp1"]);
    let before = rig.dial("cp1", TALOS_PORT).unwrap();
    assert_eq!(before.server_ca, None);
    rig.patch("cp1", json!({}), Mode::Auto).unwrap();
    assert_eq!(rig.dial("cp1", TALOS_PORT).unwrap_err(), Refusal::Closed);
    rig.rest();
    assert!(!rig.guests.is_open(&before));
    assert_eq!(
        rig.dial("cp1", TALOS_PORT).unwrap().server_ca.as_deref(),
        Some(&*rig.keys.talos.certificate)
    );
    assert_eq!(rig.guests.stats().reboots["cp1"], 0);
}

#[test]
fn a_worker_stays_closed_until_a_control_plane_signs_for_it() {
    let mut rig = Rig::booted("1.14.0", &["cp1", "w1"]);
    rig.patch("w1", json!({}), Mode::Auto).unwrap();
    rig.rest();
    assert_eq!(rig.dial("w1", TALOS_PORT).unwrap_err(), Refusal::Closed);
    rig.patch("cp1", json!({}), Mode::Auto).unwrap();
    rig.rest();
    rig.order("w1", "Version", ()).unwrap();
}

#[test]
fn only_a_current_client_certificate_of_the_cluster_gets_in() {
    let mut rig = Rig::configured("1.14.0", &["cp1"]);
    let ca = &rig.keys.talos;
    let also_a_server = ca.client_with("os:admin", |params| {
        params
            .extended_key_usages
            .push(ExtendedKeyUsagePurpose::ServerAuth)
    });
    let expired = ca.client_with("os:admin", |params| {
        params.not_after = rcgen::date_time_ymd(2026, 1, 1)
    });
    for (client, alert) in [
        (None, "tls: certificate required"),
        (
            Some(Keys::new().talos.client("os:admin")),
            "tls: unknown certificate authority",
        ),
        (Some(also_a_server), "tls: bad certificate"),
        (Some(expired), "tls: expired certificate"),
    ] {
        let refusal = rig.guests.dial(
            SocketAddrV4::new(address("cp1"), TALOS_PORT),
            client.as_deref(),
            rig.now,
        );
        assert_eq!(refusal.unwrap_err().to_string(), alert);
    }
}

#[test]
fn each_role_may_make_only_its_own_calls() {
    let mut rig = Rig::running("1.14.0", &["cp1"]);
    for (role, allowed) in [
        ("os:reader", [true, false, false, false]),
        ("os:etcd:backup", [false, true, false, false]),
        ("os:operator", [true, true, false, false]),
        ("os:admin", [true, true, true, true]),
    ] {
        rig.talos_client = rig.keys.talos.client(role);
        let [version, snapshot, kubeconfig] =
            ["Version", "EtcdSnapshot", "Kubeconfig"].map(|call| code(rig.order("cp1", call, ())));
        let codes = [
            version,
            snapshot,
            kubeconfig,
            code(rig.resource("cp1", ACTIVE)),
        ];
        assert_eq!(
            codes,
            allowed.map(|allowed| if allowed {
                Code::Ok
            } else {
                Code::PermissionDenied
            }),
            "{role}"
        );
    }
}

#[test]
fn control_planes_forward_calls_and_workers_do_not() {
    let mut rig = Rig::configured("1.12.6", &["cp1", "w1"]);
    let name = "k8s/Nodenames.kubernetes/nodename";
    rig.metadata = vec![("node", address("w1").to_string())];
    assert_eq!(rig.spec("cp1", name)["nodename"], "w1");
    assert_eq!(rig.spec("w1", name)["nodename"], "w1");
    rig.metadata = vec![("node", address("cp1").to_string())];
    assert_eq!(
        rig.resource("w1", name).unwrap_err().message(),
        "no request forwarding"
    );
    rig.metadata = vec![("node", address("w2").to_string())];
    assert_eq!(code(rig.resource("cp1", name)), Code::Unavailable);
}

#[test]
fn a_fan_out_hides_failures_in_an_ok_reply() {
    let mut rig = Rig::configured("1.12.6", &["cp1", "w1"]);
    rig.metadata = ["w1", "w2"]
        .map(|node| ("nodes", address(node).to_string()))
        .into();
    let [found, lost] = rig
        .call::<VersionResponse>("cp1", "Version", ())
        .unwrap()
        .messages
        .try_into()
        .unwrap();
    assert_eq!(found.metadata.unwrap().hostname, address("w1").to_string());
    assert_eq!(found.version.unwrap().tag, "v1.12.6");
    assert!(lost.version.is_none() && lost.metadata.unwrap().error.contains("no route to host"));
    assert_eq!(code(rig.resource("cp1", ACTIVE)), Code::InvalidArgument);
}

#[test]
fn cosi_tells_an_unknown_type_from_a_missing_id() {
    let mut rig = Rig::configured("1.13.0", &["cp1"]);
    for (path, expected) in [
        ("runtime/BootIDs.runtime/boot-id", Code::PermissionDenied),
        ("config/mc/v1alpha1", Code::PermissionDenied),
        (
            "nowhere/MachineConfigs.config/v1alpha1",
            Code::PermissionDenied,
        ),
        ("runtime/MachineConfigs.config/v1alpha1", Code::NotFound),
        ("etcd/EtcdMembers.etcd/local", Code::NotFound),
        ("runtime/Services.v1alpha1/etcd", Code::NotFound),
        ("runtime/Services.v1alpha1/kubelet", Code::Ok),
    ] {
        assert_eq!(code(rig.resource("cp1", path)), expected, "{path}");
    }
}

#[test]
fn before_bootstrap_a_control_plane_is_booting_and_there_is_no_vip() {
    let mut rig = Rig::configured("1.14.0", &["cp1"]);
    let status = rig.machine_status("cp1");
    assert_eq!(
        (&status["stage"], &status["status"]["ready"]),
        (&json!("booting"), &json!(false))
    );
    assert_eq!(
        status["status"]["unmetConditions"][0]["reason"],
        "etcd not running"
    );
    assert_eq!(
        rig.dial("vip", KUBERNETES_PORT).unwrap_err(),
        Refusal::NoRoute
    );
    rig.bootstrap("cp1").unwrap();
    rig.rest();
    assert_eq!(
        rig.machine_status("cp1"),
        json!({"stage": "running", "status": {"ready": true, "unmetConditions": []}})
    );
    assert_eq!(rig.dial("vip", TALOS_PORT).unwrap_err(), Refusal::Closed);
    assert_eq!(
        rig.guests.next_due(),
        None,
        "a healthy cluster comes to rest"
    );
}

#[test]
fn the_kubeconfig_is_a_tar_gz_that_works_once_there_is_a_cluster() {
    use base64::prelude::{BASE64_STANDARD, Engine};
    let mut rig = Rig::configured("1.14.0", &["cp1", "w1"]);
    assert_eq!(code(rig.order("w1", "Kubeconfig", ())), Code::Unimplemented);
    let bytes = rig.download("cp1", "Kubeconfig", ()).unwrap();
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(&bytes[..]));
    let (mut entry, mut text) = (
        archive.entries().unwrap().next().unwrap().unwrap(),
        String::new(),
    );
    assert_eq!(&*entry.path_bytes(), b"kubeconfig");
    entry.read_to_string(&mut text).unwrap();
    let file = kedge_base::yaml::documents(&text).unwrap()[0].expose_json();
    assert_eq!(
        file["clusters"][0]["cluster"]["server"],
        format!("https://{VIP}:6443")
    );
    let certificate = BASE64_STANDARD.decode(
        file["users"][0]["user"]["client-certificate-data"]
            .as_str()
            .unwrap(),
    );
    rig.kubernetes_client = String::from_utf8(certificate.unwrap()).unwrap();
    rig.bootstrap("cp1").unwrap();
    rig.rest();
    assert_eq!(rig.names("/api/v1/nodes"), ["cp1", "w1"]);
}

#[test]
fn a_reboot_is_acknowledged_first_and_changes_the_boot_id() {
    let mut rig = Rig::configured("1.14.0", &["cp1"]);
    let boot_id = |rig: &mut Rig| {
        rig.download(
            "cp1",
            "Read",
            ReadRequest {
                path: "/proc/sys/kernel/random/boot_id".into(),
            },
        )
        .unwrap()
    };
    let before = boot_id(&mut rig);
    rig.order("cp1", "Reboot", ()).unwrap();
    assert_eq!(
        (
            rig.machine_status("cp1")["stage"].clone(),
            boot_id(&mut rig)
        ),
        (json!("rebooting"), before.clone())
    );
    rig.rest();
    let after = boot_id(&mut rig);
    assert_ne!(after, before);
    assert_eq!(
        format!(
            "{}\n",
            rig.spec("cp1", "runtime/BootIDs.runtime/boot-id")["bootID"]
                .as_str()
                .unwrap()
        )
        .as_bytes(),
        after
    );
    assert_eq!(rig.guests.stats().reboots["cp1"], 1);
}

#[test]
fn a_lost_reply_hides_a_write_that_took_effect() {
    let mut rig = Rig::configured("1.14.0", &["cp1"]);
    rig.inject(GuestFault::LoseTalosReplies { count: 1 });
    rig.order("cp1", "Version", ()).unwrap();
    assert_eq!(code(rig.bootstrap("cp1")), Code::Unavailable);
    rig.rest();
    assert_eq!(rig.node("cp1").mode, State::Running);
    assert_eq!(code(rig.bootstrap("cp1")), Code::AlreadyExists);
    let calls = rig.guests.stats().talos;
    assert_eq!((calls.reads, calls.writes), (1, 3));
}
