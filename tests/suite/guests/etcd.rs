//! Bootstrap, membership, snapshots and resets.

use kedge_sim::endpoint::KUBERNETES_PORT;
use kedge_sim::guests::{GuestFault, Mode as State};
use kedge_sim::hardware::{Cause, FromGuest};
use kedge_sys::wire::common::Data;
use kedge_sys::wire::machine::apply_configuration_request::Mode;
use kedge_sys::wire::machine::{
    BootstrapRequest, EtcdAlarmListResponse, EtcdForfeitLeadershipResponse, EtcdMember,
    EtcdMemberListResponse, EtcdRemoveMemberByIdRequest, EtcdStatusResponse, FileInfo, ListRequest,
    ResetPartitionSpec, ResetRequest,
};
use serde_json::{Value, json};
use tonic::{Code, Status};

use super::rig::{Rig, code, number};

fn data_directory(rig: &mut Rig, node: &str) -> Result<Vec<String>, Status> {
    let entries = rig.stream::<FileInfo>(
        node,
        "List",
        &[ListRequest {
            root: "/var/lib/etcd".into(),
            ..Default::default()
        }],
    )?;
    Ok(entries
        .into_iter()
        .map(|entry| entry.relative_name)
        .collect())
}

fn members(rig: &mut Rig) -> Result<Vec<EtcdMember>, Status> {
    Ok(rig
        .call::<EtcdMemberListResponse>("cp1", "EtcdMemberList", ())?
        .messages
        .remove(0)
        .members)
}

fn removal(rig: &Rig, node: &str) -> EtcdRemoveMemberByIdRequest {
    EtcdRemoveMemberByIdRequest {
        member_id: rig
            .state()
            .members
            .iter()
            .find(|member| member.name == node)
            .unwrap()
            .id,
    }
}

fn rebuild(rig: &mut Rig, node: &str) {
    rig.power_on(node);
    rig.rest();
    rig.patch(node, json!({}), Mode::Auto).unwrap();
    rig.rest();
}

#[test]
fn bootstrap_is_refused_too_early_and_returns_before_etcd_has_data() {
    let mut rig = Rig::booted("1.12.6", &["cp1"]);
    rig.patch("cp1", json!({}), Mode::Auto).unwrap();
    rig.until(|rig| rig.order("cp1", "Version", ()).is_ok());
    assert_eq!(
        rig.bootstrap("cp1").unwrap_err().message(),
        "bootstrap is not available yet"
    );
    assert_eq!(code(data_directory(&mut rig, "cp1")), Code::Unknown);
    rig.rest();
    rig.bootstrap("cp1").unwrap();
    assert_eq!(data_directory(&mut rig, "cp1").unwrap(), ["."]);
    rig.rest();
    assert_eq!(data_directory(&mut rig, "cp1").unwrap(), [".", "member"]);
}

#[test]
fn a_worker_refuses_bootstrap_with_its_versions_code() {
    for (version, expected) in [
        ("1.12.6", Code::FailedPrecondition),
        ("1.13.0", Code::Unimplemented),
    ] {
        let mut rig = Rig::configured(version, &["cp1", "w1"]);
        assert_eq!(code(rig.bootstrap("w1")), expected);
        assert_eq!(
            code(rig.order("w1", "EtcdMemberList", ())),
            Code::Unimplemented
        );
    }
}

#[test]
fn control_planes_join_as_learners_one_at_a_time() {
    let mut rig = Rig::configured("1.14.0", &["cp1", "cp2", "cp3"]);
    rig.bootstrap("cp1").unwrap();
    let mut seen = Vec::new();
    rig.until(|rig| {
        let members = members(rig).unwrap_or_default();
        seen.push((
            members.len(),
            members.iter().filter(|member| member.is_learner).count(),
        ));
        seen.last() == Some(&(3, 0))
    });
    seen.dedup();
    assert_eq!(seen, [(0, 0), (1, 0), (2, 1), (2, 0), (3, 1), (3, 0)]);
}

#[test]
fn without_quorum_there_is_no_member_list_vip_or_kubernetes() {
    let mut rig = Rig::cluster("1.14.0");
    rig.power_off("cp2", Cause::Fault);
    assert_eq!(members(&mut rig).unwrap().len(), 3);
    rig.power_off("cp3", Cause::Fault);
    assert_eq!(
        members(&mut rig).unwrap_err().message(),
        "etcdserver: no leader"
    );
    let status = rig
        .call::<EtcdStatusResponse>("cp1", "EtcdStatus", ())
        .unwrap()
        .messages
        .remove(0);
    assert_eq!(status.member_status.unwrap().leader, 0);
    assert!(rig.dial("vip", KUBERNETES_PORT).is_err());
    for line in ["GET /readyz", "GET /api/v1/nodes"] {
        assert_eq!(rig.kubernetes_at("cp1", line, Value::Null).unwrap().0, 500);
    }
    rig.power_on("cp3");
    rig.rest();
    assert_eq!(rig.names("/api/v1/nodes").len(), 5);
    assert_eq!(rig.violation_kinds(), []);
}

#[test]
fn only_the_leader_has_leadership_to_forfeit() {
    let forfeit = |rig: &mut Rig| {
        rig.call::<EtcdForfeitLeadershipResponse>("cp1", "EtcdForfeitLeadership", ())
            .map(|mut all| all.messages.remove(0).member)
    };
    let mut rig = Rig::cluster("1.14.0");
    let next = forfeit(&mut rig).unwrap();
    assert!(
        next != "cp1"
            && rig
                .state()
                .members
                .iter()
                .any(|member| member.leader && member.name == next)
    );
    assert_eq!(forfeit(&mut rig).unwrap(), "");
    assert_eq!(
        code(forfeit(&mut Rig::running("1.14.0", &["cp1"]))),
        Code::Unknown
    );
}

#[test]
fn a_stale_member_keeps_its_successor_out_until_it_is_removed() {
    let mut rig = Rig::cluster("1.14.0");
    let stale = removal(&rig, "cp3");
    rig.destroy("cp3", Cause::Fault);
    rebuild(&mut rig, "cp3");
    assert_eq!(rig.node("cp3").mode, State::Booting);
    assert!(
        rig.order("cp1", "EtcdRemoveMemberByID", removal(&rig, "cp2"))
            .unwrap_err()
            .message()
            .contains("unhealthy")
    );
    rig.order("cp1", "EtcdRemoveMemberByID", stale).unwrap();
    assert_eq!(
        code(rig.order("cp1", "EtcdRemoveMemberByID", stale)),
        Code::NotFound
    );
    rig.rest();
    assert!(rig.node("cp3").healthy && rig.node("cp3").ready);
    assert_eq!((rig.members().len(), rig.violation_kinds()), (3, vec![]));
}

#[test]
fn an_empty_reset_wipes_the_disk_powers_off_and_stays_a_member() {
    let mut rig = Rig::cluster("1.14.0");
    rig.order("cp3", "Reset", ()).unwrap();
    assert_eq!(
        rig.rest(),
        [FromGuest::PoweredOff {
            vmid: number("cp3").into()
        }]
    );
    assert_eq!(rig.members(), ["cp1", "cp2", "cp3"]);
    rig.power_on("cp3");
    rig.rest();
    assert_eq!(code(rig.order("cp3", "Version", ())), Code::Unavailable);
}

#[test]
fn a_graceful_reset_leaves_etcd_and_regains_maintenance_mode() {
    let mut rig = Rig::cluster("1.14.0");
    rig.drain("cp3");
    let system_partitions_to_wipe = ["STATE", "EPHEMERAL"]
        .map(|label| ResetPartitionSpec {
            label: label.into(),
            wipe: true,
        })
        .into();
    rig.order(
        "cp3",
        "Reset",
        ResetRequest {
            graceful: true,
            reboot: true,
            system_partitions_to_wipe,
            mode: 0,
        },
    )
    .unwrap();
    rig.rest();
    assert_eq!(rig.machine_status("cp3")["stage"], "maintenance");
    assert_eq!(
        (
            rig.members().len(),
            rig.state().nodes.len(),
            rig.violation_kinds()
        ),
        (2, 5, vec![])
    );
}

#[test]
fn an_alarm_is_listed_and_stops_writes() {
    let mut rig = Rig::running("1.14.0", &["cp1"]);
    let alarms = |rig: &mut Rig| {
        rig.call::<EtcdAlarmListResponse>("cp1", "EtcdAlarmList", ())
            .unwrap()
            .messages[0]
            .member_alarms
            .len()
    };
    assert_eq!(alarms(&mut rig), 0);
    rig.inject(GuestFault::EtcdAlarm { node: "cp1".into() });
    assert_eq!(alarms(&mut rig), 1);
    assert_eq!(
        rig.send(
            "PATCH /api/v1/nodes/cp1",
            json!({"spec": {"unschedulable": true}})
        )
        .0,
        500
    );
}

#[test]
fn a_whole_snapshot_restores_a_lost_cluster_and_a_damaged_one_does_not() {
    let mut rig = Rig::running("1.14.0", &["cp1", "w1"]);
    assert_eq!(
        rig.send(
            "POST /api/v1/namespaces",
            json!({"metadata": {"name": "precious"}})
        )
        .0,
        201
    );
    let (snapshot, marker) = (
        rig.download("cp1", "EtcdSnapshot", ()).unwrap(),
        rig.state().data_marker,
    );
    rig.destroy("cp1", Cause::Fault);
    rebuild(&mut rig, "cp1");
    for (file, restored) in [
        (&snapshot[..snapshot.len() - 1], None),
        (&snapshot[..], marker),
    ] {
        let chunks: Vec<_> = file
            .chunks(4096)
            .map(|chunk| Data {
                metadata: None,
                bytes: chunk.into(),
            })
            .collect();
        rig.stream::<()>("cp1", "EtcdRecover", &chunks).unwrap();
        rig.order(
            "cp1",
            "Bootstrap",
            BootstrapRequest {
                recover_etcd: true,
                recover_skip_hash_check: false,
            },
        )
        .unwrap();
        rig.rest();
        assert_eq!(rig.state().data_marker, restored);
    }
    rig.get("/api/v1/namespaces/precious");
    assert!(rig.node("cp1").ready && rig.node("w1").ready);
    assert_eq!(rig.violation_kinds(), []);
}
