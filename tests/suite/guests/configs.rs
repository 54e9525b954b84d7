//! Applying machine configs.

use chrono::TimeDelta;
use kedge_sim::guests::GuestFault;
use kedge_sys::wire::config::MachineConfigSpec;
use kedge_sys::wire::machine::apply_configuration_request::Mode;
use prost::Message;
use serde_json::{Value, json};
use tonic::Code;

use super::rig::{Rig, code};

fn live() -> Value {
    json!({"machine": {"sysctls": {"vm.swappiness": "10"}}})
}

fn read_at_boot() -> Value {
    json!({"machine": {"env": {"TOKEN": "hunter2"}}})
}

fn stored(rig: &mut Rig, id: &str) -> String {
    let spec = rig
        .resource("cp1", &format!("config/MachineConfigs.config/{id}"))
        .unwrap()
        .spec
        .unwrap();
    String::from_utf8(
        MachineConfigSpec::decode(&spec.proto_spec[..])
            .unwrap()
            .yaml_marshalled,
    )
    .unwrap()
}

#[test]
fn a_config_comes_back_byte_for_byte_in_each_encoding() {
    for (version, quoted, persistent) in [
        ("1.9.5", false, Code::NotFound),
        ("1.11.0", false, Code::Ok),
        ("1.12.6", true, Code::Ok),
    ] {
        let mut rig = Rig::configured(version, &["cp1"]);
        let (sent, path) = (
            rig.config("cp1", json!({})),
            "config/MachineConfigs.config/v1alpha1",
        );
        assert_eq!(stored(&mut rig, "v1alpha1"), sent);
        let resource = rig.resource("cp1", path).unwrap();
        assert_eq!(
            resource
                .metadata
                .unwrap()
                .annotations
                .contains_key("talos.dev/yaml-spec"),
            quoted
        );
        let shown = if quoted {
            rig.spec("cp1", path)
        } else {
            json!(resource.spec.unwrap().yaml_spec)
        };
        assert_eq!(shown, sent);
        assert_eq!(
            code(rig.resource("cp1", "config/MachineConfigs.config/persistent")),
            persistent
        );
    }
}

#[test]
fn up_to_1_13_a_node_says_when_it_needs_a_reboot() {
    let mut rig = Rig::configured("1.13.0", &["cp1"]);
    assert_eq!(
        rig.patch("cp1", live(), Mode::Auto).unwrap().mode(),
        Mode::NoReboot
    );
    let refusal = rig
        .patch("cp1", read_at_boot(), Mode::NoReboot)
        .unwrap_err();
    assert!(refusal.code() == Code::InvalidArgument && refusal.message().contains("hunter2"));
    assert_eq!(
        rig.patch("cp1", read_at_boot(), Mode::Auto).unwrap().mode(),
        Mode::Reboot
    );
    assert_eq!(
        code(rig.patch("cp1", live(), Mode::Auto)),
        Code::FailedPrecondition
    );
    rig.rest();
    assert_eq!(rig.guests.stats().reboots["cp1"], 1);
    assert!(stored(&mut rig, "v1alpha1").contains("hunter2"));
}

#[test]
fn from_1_14_a_node_takes_anything_and_never_reboots() {
    let mut rig = Rig::configured("1.14.0", &["cp1"]);
    assert_eq!(
        code(rig.patch("cp1", live(), Mode::Reboot)),
        Code::Unimplemented
    );
    assert_eq!(
        rig.patch("cp1", read_at_boot(), Mode::Auto).unwrap().mode(),
        Mode::NoReboot
    );
    rig.rest();
    assert_eq!(
        (
            rig.guests.stats().reboots["cp1"],
            rig.node("cp1").needs_reboot
        ),
        (0, true)
    );
    rig.order("cp1", "Reboot", ()).unwrap();
    rig.rest();
    assert!(!rig.node("cp1").needs_reboot);
}

#[test]
fn a_staged_config_waits_for_the_next_boot() {
    let mut rig = Rig::configured("1.12.6", &["cp1"]);
    rig.patch("cp1", live(), Mode::Staged).unwrap();
    assert_eq!(
        ["v1alpha1", "persistent"].map(|id| stored(&mut rig, id).contains("swappiness")),
        [false, true]
    );
    rig.order("cp1", "Reboot", ()).unwrap();
    rig.rest();
    assert!(stored(&mut rig, "v1alpha1").contains("swappiness"));
}

#[test]
fn a_trial_that_cuts_the_network_is_undone_after_a_minute() {
    let mut rig = Rig::configured("1.14.0", &["cp1"]);
    rig.inject(GuestFault::ConfigCutsNetwork {
        text: "swappiness".into(),
    });
    rig.patch("cp1", live(), Mode::Try).unwrap();
    rig.wait(TimeDelta::seconds(59));
    assert_eq!(code(rig.order("cp1", "Version", ())), Code::Unavailable);
    rig.wait(TimeDelta::seconds(1));
    assert!(!stored(&mut rig, "v1alpha1").contains("swappiness"));
}

#[test]
fn even_a_dry_run_cancels_the_rollback_of_a_trial() {
    let mut rig = Rig::configured("1.14.0", &["cp1"]);
    rig.patch("cp1", live(), Mode::Try).unwrap();
    rig.apply("cp1", &rig.config("cp1", json!({})), Mode::Auto, true)
        .unwrap();
    rig.wait(TimeDelta::minutes(5));
    assert_eq!(
        ["v1alpha1", "persistent"].map(|id| stored(&mut rig, id).contains("swappiness")),
        [true, false]
    );
}

#[test]
fn a_dry_run_ignores_comments_and_shows_secrets() {
    let mut rig = Rig::configured("1.12.6", &["cp1"]);
    let same = rig.config("cp1", json!({}));
    let reply = rig
        .apply("cp1", &format!("# reworded\n{same}"), Mode::Auto, true)
        .unwrap();
    assert!(reply.mode_details.ends_with("No changes."));
    let reply = rig
        .apply("cp1", &rig.config("cp1", read_at_boot()), Mode::Auto, true)
        .unwrap();
    assert!(reply.mode() == Mode::Reboot && reply.mode_details.contains("TOKEN: hunter2"));
    rig.rest();
    assert_eq!(
        (
            stored(&mut rig, "persistent"),
            rig.guests.stats().reboots["cp1"]
        ),
        (same, 0)
    );
}

#[test]
fn an_invalid_config_is_refused_with_its_cause() {
    let document = |kind: &str| format!("---\napiVersion: v1alpha1\nkind: {kind}\n");
    let hostname = json!({"machine": {"network": {"hostname": "a"}}});
    let too_new = json!({"machine": {"kubelet": {"image": "kubelet:v1.36.0"}}});
    let vip = json!({"machine": {"network": {"interfaces": [{"vip": {"ip": "127.9.0.10"}}]}}});
    for (version, patch, extra, cause) in [
        (
            "1.11.0",
            json!({}),
            document("HostnameConfig"),
            "not registered",
        ),
        (
            "1.12.6",
            hostname,
            document("HostnameConfig"),
            "already set in v1alpha1",
        ),
        (
            "1.14.0",
            json!({}),
            document("KubeProxyConfig"),
            "only allowed on control plane",
        ),
        (
            "1.14.0",
            vip,
            String::new(),
            "not allowed on non-controlplane",
        ),
        (
            "1.14.0",
            json!({"machine": {"kublet": {}}}),
            String::new(),
            "machine.kublet",
        ),
        ("1.12.6", too_new, String::new(), "too new"),
        ("1.14.0", json!({}), "---\n[".to_owned(), "decode error"),
    ] {
        let mut rig = Rig::booted(version, &["w1"]);
        let refusal = rig
            .apply("w1", &(rig.config("w1", patch) + &extra), Mode::Auto, false)
            .unwrap_err();
        // The old maintenance service gives no code to a config that it cannot read.
        let code = if cause == "not registered" {
            Code::Unknown
        } else {
            Code::InvalidArgument
        };
        assert!(
            refusal.code() == code && refusal.message().contains(cause),
            "{refusal}"
        );
        assert_eq!(rig.machine_status("w1")["stage"], "maintenance");
    }
}
