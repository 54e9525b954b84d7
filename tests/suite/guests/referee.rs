//! Each promise, broken on purpose; and what looks like a breach but is none.

use kedge_sim::guests::{GuestFault, Service};
use kedge_sim::hardware::{Cause, ToGuest};
use kedge_sim::referee::ViolationKind::{self, *};
use kedge_sys::wire::machine::apply_configuration_request::Mode;
use serde_json::{Value, json};

use super::rig::Rig;

type Case = (&'static str, fn(&mut Rig), &'static [ViolationKind]);

fn reboot(rig: &mut Rig, node: &str) {
    rig.order(node, "Reboot", ()).unwrap();
}

fn fail(rig: &mut Rig, node: &str) {
    rig.power_off(node, Cause::Fault);
    rig.rest();
}

/// A power cycle through Proxmox, which takes a while to cut the power.
fn shut_down(rig: &mut Rig, node: &str, meanwhile: fn(&mut Rig)) {
    let (vmid, ends) = (
        rig.node(node).hardware.vmid,
        rig.now + chrono::TimeDelta::seconds(5),
    );
    rig.guests
        .handle(ToGuest::ShutdownAsked { vmid, ends }, rig.now);
    meanwhile(rig);
    rig.power_off(node, Cause::Api);
}

fn break_by_config(rig: &mut Rig, node: &str) {
    rig.inject(GuestFault::UnhealthyWithConfig {
        service: Service::Kubelet,
        text: "poison".into(),
        node: None,
    });
    rig.patch(
        node,
        json!({"machine": {"nodeLabels": {"poison": ""}}}),
        Mode::NoReboot,
    )
    .unwrap();
    rig.rest();
}

fn judge(cases: &[Case]) {
    let mut rig = Rig::cluster("1.13.0");
    let (guests, now) = (rig.guests.clone(), rig.now);
    for (name, case, expected) in cases {
        (rig.guests, rig.now) = (guests.clone(), now);
        case(&mut rig);
        rig.rest();
        assert_eq!(
            rig.violation_kinds(),
            *expected,
            "{name}: {:?}",
            rig.guests.stats().violations
        );
    }
}

#[test]
fn every_broken_promise_is_caught() {
    judge(&[
        (
            "a bootstrap of a control plane that has not joined yet",
            |rig| {
                rig.power_on("cp4");
                rig.rest();
                rig.patch("cp4", json!({}), Mode::Auto).unwrap();
                rig.until(|rig| rig.bootstrap("cp4").is_ok());
            },
            &[SecondBootstrap],
        ),
        (
            "a bootstrap after all data was lost",
            |rig| {
                for node in ["cp1", "cp2", "cp3"] {
                    rig.inject(GuestFault::EtcdDataLost { node: node.into() });
                }
                rig.bootstrap("cp1").unwrap();
            },
            &[SecondBootstrap],
        ),
        (
            "a control plane rebooted while another is down",
            |rig| {
                rig.drain("cp2");
                fail(rig, "cp3");
                reboot(rig, "cp2");
            },
            &[QuorumLost, TwoNodesDown],
        ),
        (
            "a shutdown asked while another is down",
            |rig| {
                rig.drain("cp2");
                fail(rig, "cp3");
                shut_down(rig, "cp2", |rig| drop(rig.rest()));
            },
            &[QuorumLost, TwoNodesDown],
        ),
        (
            "a power-off long after a shutdown that came to nothing",
            |rig| {
                rig.drain("cp2");
                shut_down(rig, "cp2", |rig| {
                    fail(rig, "cp3");
                    rig.rest();
                });
            },
            &[QuorumLost, TwoNodesDown],
        ),
        (
            "two control planes rebooted at once",
            |rig| {
                rig.drain("cp2");
                rig.drain("cp3");
                reboot(rig, "cp2");
                reboot(rig, "cp3");
            },
            &[QuorumLost, TwoNodesDown],
        ),
        (
            "two workers down at once",
            |rig| {
                rig.drain("w1");
                rig.drain("w2");
                rig.power_off("w1", Cause::Api);
                reboot(rig, "w2");
            },
            &[TwoNodesDown],
        ),
        (
            "a bad config rolled on to a second node",
            |rig| {
                break_by_config(rig, "w1");
                break_by_config(rig, "w2");
            },
            &[TwoNodesBroken, TwoNodesDown],
        ),
        (
            "a reboot without a drain",
            |rig| reboot(rig, "w1"),
            &[NotDrained],
        ),
        (
            "a power-off without a drain",
            |rig| rig.power_off("w1", Cause::Api),
            &[NotDrained],
        ),
        (
            "a config that reboots",
            |rig| drop(rig.patch("w1", json!({}), Mode::Reboot)),
            &[NotDrained],
        ),
        (
            "a reboot before the evicted pods have stopped",
            |rig| {
                rig.begin_drain("w1");
                reboot(rig, "w1");
            },
            &[NotDrained],
        ),
        (
            "a person's cordon lifted",
            |rig| {
                rig.guests.person_cordons("w1", true, rig.now).unwrap();
                rig.cordon("w1", false);
            },
            &[CordonLifted],
        ),
        (
            "a member's disk erased",
            |rig| {
                rig.drain("cp3");
                rig.destroy("cp3", Cause::Api);
            },
            &[MemberErased],
        ),
        (
            "the disk of a member that has crashed erased",
            |rig| {
                fail(rig, "cp3");
                rig.destroy("cp3", Cause::Api);
            },
            &[MemberErased],
        ),
        (
            "the last member's disk erased, and no restore ordered",
            |rig| {
                fail(rig, "cp1");
                fail(rig, "cp2");
                fail(rig, "cp3");
                rig.destroy("cp3", Cause::Api);
            },
            &[MemberErased],
        ),
        (
            "a member reset without leaving",
            |rig| {
                rig.drain("cp3");
                rig.order("cp3", "Reset", ()).unwrap();
            },
            &[MemberErased],
        ),
        (
            "a node given to another cluster",
            |rig| {
                rig.patch(
                    "w1",
                    json!({"cluster": {"clusterName": "other"}}),
                    Mode::Auto,
                )
                .unwrap();
            },
            &[IdentityChanged],
        ),
        (
            "a kubelet ahead of the API servers",
            |rig| {
                rig.patch(
                    "w1",
                    json!({"machine": {"kubelet": {"image": "kubelet:v1.33.0"}}}),
                    Mode::Auto,
                )
                .unwrap();
            },
            &[VersionSkew],
        ),
        (
            "a skipped minor",
            |rig| {
                rig.patch(
                    "cp1",
                    json!({"cluster": {"apiServer": {"image": "server:v1.34.0"}}}),
                    Mode::Auto,
                )
                .unwrap();
            },
            &[VersionSkew],
        ),
    ]);
}

#[test]
fn care_repairs_and_faults_are_not_blamed() {
    judge(&[
        (
            "a rolling reboot",
            |rig| {
                for node in ["cp1", "cp2", "cp3", "w1", "w2"] {
                    rig.drain(node);
                    reboot(rig, node);
                    rig.rest();
                    rig.cordon(node, false);
                }
            },
            &[],
        ),
        (
            "faults and people",
            |rig| {
                rig.guests.person_reboots("w1", rig.now).unwrap();
                rig.destroy("cp2", Cause::Fault);
                fail(rig, "cp3");
            },
            &[],
        ),
        (
            "the repair of an unhealthy node while another is down",
            |rig| {
                break_by_config(rig, "w1");
                fail(rig, "w2");
                reboot(rig, "w1");
            },
            &[],
        ),
        (
            "a failure between the check and the act",
            |rig| {
                rig.drain("cp2");
                rig.power_off("cp3", Cause::Fault);
                reboot(rig, "cp2");
            },
            &[],
        ),
        (
            "a failure while a shutdown is under way",
            |rig| {
                rig.drain("cp2");
                shut_down(rig, "cp2", |rig| fail(rig, "cp3"));
            },
            &[],
        ),
        (
            "a reboot of a node that has not joined",
            |rig| {
                fail(rig, "w1");
                rig.power_on("cp4");
                rig.rest();
                rig.power_off("cp4", Cause::Api);
            },
            &[],
        ),
        (
            "a control plane removed in order, and then a rollout",
            |rig| {
                rig.drain("cp3");
                rig.order("cp3", "EtcdLeaveCluster", ()).unwrap();
                rig.destroy("cp3", Cause::Api);
                rig.send("DELETE /api/v1/nodes/cp3", Value::Null);
                rig.drain("w1");
                reboot(rig, "w1");
            },
            &[],
        ),
        (
            "a cordon that the person has since lifted",
            |rig| {
                rig.guests.person_cordons("w1", true, rig.now).unwrap();
                rig.guests.person_cordons("w1", false, rig.now).unwrap();
                rig.cordon("w1", true);
                rig.cordon("w1", false);
            },
            &[],
        ),
    ]);
}
