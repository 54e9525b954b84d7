//! Both of Talos's upgrade APIs.

use chrono::TimeDelta;
use kedge_sim::guests::{GuestFault, Service};
use kedge_sim::hardware::Cause;
use kedge_sys::wire::common::{ContainerDriver, ContainerdInstance, ContainerdNamespace};
use kedge_sys::wire::machine::image_service_pull_response::Response as Pulled;
use kedge_sys::wire::machine::lifecycle_service_install_progress::Response as Progress;
use kedge_sys::wire::machine::{
    ImageServicePullRequest, ImageServicePullResponse, InstallArtifactsSource,
    LifecycleServiceUpgradeRequest, LifecycleServiceUpgradeResponse, UpgradeRequest,
};
use serde_json::json;
use tonic::{Code, Status};

use super::rig::{Rig, code};

const SYSTEM: Option<ContainerdInstance> = Some(ContainerdInstance {
    driver: ContainerDriver::Cri as i32,
    namespace: ContainerdNamespace::NsSystem as i32,
});

fn installer(rig: &mut Rig, version: &str) -> String {
    rig.guests.register_schematic("abc123", false);
    format!("factory.talos.dev/nocloud-installer/abc123:{version}")
}

fn upgrade(rig: &mut Rig, node: &str, version: &str) -> Result<(), Status> {
    let image = installer(rig, version);
    rig.order(
        node,
        "Upgrade",
        UpgradeRequest {
            image,
            ..Default::default()
        },
    )
}

fn pull(rig: &mut Rig, image_ref: String) -> Result<String, Status> {
    let request = ImageServicePullRequest {
        containerd: SYSTEM,
        image_ref,
    };
    match rig
        .stream::<ImageServicePullResponse>("w1", "machine.ImageService/Pull", &[request])?
        .pop()
        .unwrap()
        .response
    {
        Some(Pulled::Name(name)) => Ok(name),
        other => panic!("the stream ended with {other:?}"),
    }
}

fn install(rig: &mut Rig, image_name: String) -> Result<Progress, Status> {
    let request = LifecycleServiceUpgradeRequest {
        containerd: SYSTEM,
        source: Some(InstallArtifactsSource { image_name }),
    };
    let mut replies = rig.stream::<LifecycleServiceUpgradeResponse>(
        "w1",
        "machine.LifecycleService/Upgrade",
        &[request],
    )?;
    Ok(replies.pop().unwrap().progress.unwrap().response.unwrap())
}

fn version_after_rest(rig: &mut Rig) -> String {
    rig.rest();
    rig.node("w1").version.to_string()
}

#[test]
fn the_legacy_upgrade_drains_reboots_and_lifts_its_own_cordon() {
    let mut rig = Rig::running("1.12.6", &["cp1", "w1"]);
    upgrade(&mut rig, "w1", "v1.13.0").unwrap();
    assert_eq!(rig.machine_status("w1")["stage"], "upgrading");
    rig.until(|rig| rig.node("w1").cordoned);
    assert_eq!(version_after_rest(&mut rig), "v1.13.0");
    assert!(rig.node("w1").ready && !rig.node("w1").cordoned);
    assert_eq!(
        rig.spec("w1", "runtime/ExtensionStatuses.runtime/0")["metadata"]["version"],
        "abc123"
    );
}

#[test]
fn the_legacy_upgrade_leaves_a_callers_cordon() {
    let mut rig = Rig::running("1.12.6", &["cp1", "w1"]);
    rig.drain("w1");
    upgrade(&mut rig, "w1", "v1.12.7").unwrap();
    assert_eq!(version_after_rest(&mut rig), "v1.12.7");
    assert_eq!(
        (rig.node("w1").cordoned, rig.violation_kinds()),
        (true, vec![])
    );
}

#[test]
fn r18_the_legacy_upgrade_goes_past_a_budget_after_five_minutes() {
    let mut rig = Rig::running("1.12.6", &["cp1", "w1"]);
    rig.put_budget(json!({"maxUnavailable": 0}));
    upgrade(&mut rig, "w1", "v1.12.7").unwrap();
    rig.wait(TimeDelta::minutes(4));
    assert_eq!(version_after_rest(&mut rig), "v1.12.6");
    rig.wait(TimeDelta::minutes(1));
    assert_eq!(version_after_rest(&mut rig), "v1.12.7");
}

#[test]
fn the_legacy_upgrade_checks_etcd() {
    let mut pair = Rig::running("1.12.6", &["cp1", "cp2"]);
    assert!(
        upgrade(&mut pair, "cp1", "v1.12.7")
            .unwrap_err()
            .message()
            .contains("member count(2)")
    );
    let mut rig = Rig::cluster("1.12.6");
    rig.power_off("cp3", Cause::Fault);
    assert!(
        upgrade(&mut rig, "cp1", "v1.12.7")
            .unwrap_err()
            .message()
            .contains("is not healthy")
    );
}

#[test]
fn the_lifecycle_upgrade_only_installs_what_was_pulled() {
    let mut rig = Rig::running("1.13.0", &["cp1", "w1"]);
    let image = installer(&mut rig, "v1.14.0");
    assert_eq!(code(install(&mut rig, image.clone())), Code::Internal);
    assert_eq!(
        code(pull(&mut rig, image.replace("abc123", "unregistered"))),
        Code::NotFound
    );
    let name = pull(&mut rig, image).unwrap();
    assert_eq!(install(&mut rig, name).unwrap(), Progress::ExitCode(0));
    assert_eq!(
        (
            version_after_rest(&mut rig).as_str(),
            rig.node("w1").cordoned
        ),
        ("v1.13.0", false)
    );
    rig.order("w1", "Reboot", ()).unwrap();
    assert_eq!(version_after_rest(&mut rig), "v1.14.0");
    rig.order("w1", "Rollback", ()).unwrap();
    assert_eq!(version_after_rest(&mut rig), "v1.13.0");
}

#[test]
fn before_1_13_there_is_no_lifecycle_service() {
    let mut rig = Rig::configured("1.12.6", &["cp1", "w1"]);
    let image = installer(&mut rig, "v1.13.0");
    assert_eq!(
        [
            code(pull(&mut rig, image.clone())),
            code(install(&mut rig, image))
        ],
        [Code::Unimplemented; 2]
    );
}

#[test]
fn a_failed_install_ends_with_ok_and_an_exit_code() {
    let mut rig = Rig::configured("1.14.0", &["cp1", "w1"]);
    rig.inject(GuestFault::InstallFails { node: "w1".into() });
    for (version, exit_code) in [("v1.14.1", 1), ("v1.12.6", 1), ("v1.14.1", 0)] {
        let image = installer(&mut rig, version);
        pull(&mut rig, image.clone()).unwrap();
        assert_eq!(
            install(&mut rig, image).unwrap(),
            Progress::ExitCode(exit_code),
            "{version}"
        );
    }
}

#[test]
fn r19_an_acknowledged_upgrade_may_come_to_nothing() {
    let node = || "w1".to_owned();
    for (fault, reboots) in [
        (GuestFault::UpgradeReverts { node: node() }, 1),
        (GuestFault::InstallFails { node: node() }, 1),
        (GuestFault::NeverReboots { node: node() }, 0),
    ] {
        let mut rig = Rig::running("1.12.6", &["cp1", "w1"]);
        rig.inject(fault);
        upgrade(&mut rig, "w1", "v1.12.7").unwrap();
        assert_eq!(version_after_rest(&mut rig), "v1.12.6");
        assert_eq!(
            (rig.guests.stats().reboots["w1"], rig.node("w1").ready),
            (reboots, true)
        );
    }
}

#[test]
fn a_node_that_is_unhealthy_on_its_new_version_stays_on_it() {
    let mut rig = Rig::running("1.12.6", &["cp1", "w1"]);
    rig.inject(GuestFault::UnhealthyOnVersion {
        service: Service::Kubelet,
        version: "1.12.7".parse().unwrap(),
        node: None,
    });
    upgrade(&mut rig, "w1", "v1.12.7").unwrap();
    assert_eq!(
        (version_after_rest(&mut rig).as_str(), rig.node("w1").ready),
        ("v1.12.7", false)
    );
    upgrade(&mut rig, "w1", "v1.12.6").unwrap();
    rig.wait(TimeDelta::minutes(5));
    assert_eq!(
        (version_after_rest(&mut rig).as_str(), rig.node("w1").ready),
        ("v1.12.6", true)
    );
}
