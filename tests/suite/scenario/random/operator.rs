//! What a person does with kedge's report during a schedule.

use kedge::report::Report;
use kedge_model::{Blocker, Chore};
use kedge_sim::{Fault, GuestFault, TaskKind};

use crate::scenario::Lab;
use crate::scenario::author::Author;
use crate::scenario::lab::vmid;
use crate::scenario::moves::Move;

/// Stands in for a person who agrees to everything.
pub fn approve_all(lab: &mut Lab) {
    let changes = lab.status().changes.into_iter();
    let waiting = changes.filter(|change| {
        change
            .waits
            .as_ref()
            .is_some_and(|wait| wait.on == Blocker::Approval)
    });
    waiting
        .filter_map(|change| change.id)
        .for_each(|id| lab.approve(&id));
}

/// Whether one of the schedule's faults can be the cause of this halt.
pub fn explains(moves: &[Move], reason: &str) -> bool {
    // An outage that outlasts a timeout, or during which its node is taken away.
    let is_outage = reason.contains("after 3m") || reason.contains("taken away");
    moves.iter().any(|made| match made {
        Move::BadPatch(_)
        | Move::Hang(_)
        | Move::Skew(7200 | -7200)
        | Move::Fail(Fault::Guest(GuestFault::NodeUnreachable { .. })) => is_outage,
        Move::Fail(Fault::HostDown { .. } | Fault::QuorumLost) => {
            is_outage || reason.contains("came back on")
        }
        Move::Fail(Fault::FailTasks {
            kind: TaskKind::Start,
            ..
        }) => reason.contains("does not start"),
        // A restart forgets why the attempts failed.
        Move::Fail(Fault::RevokePrivilege { privilege }) => {
            reason.contains(privilege)
                || (privilege == "VM.PowerMgmt" && reason.contains("no reboot happened"))
        }
        Move::Fail(Fault::Guest(GuestFault::UpgradeReverts { node })) | Move::Reboot(node) => {
            reason.contains(&format!("{node} came back on"))
        }
        Move::Budget(0) => reason.contains("was not drained"),
        Move::Stop(node) => is_outage || reason.contains(&format!("{node} came back on")),
        Move::Restore(node) if reason.contains(&format!("etcd on {node} is unhealthy")) => {
            has_old_member(moves, node)
        }
        Move::RemoveNode(node) | Move::Restore(node) | Move::Order(_, node) => {
            reason.contains(node) && reason.contains("taken away")
        }
        _ => false,
    })
}

/// Only root can clear away a clone that died with its host.
pub fn is_left_with_a_stub(lab: &Lab, moves: &[Move], report: &Report) -> bool {
    let is_named = |vmid: &u32| {
        let mut hints = report
            .findings
            .iter()
            .filter_map(|finding| finding.problem.hint.as_ref());
        hints.any(|hint| hint.contains(&format!("qm unlock {vmid}")))
    };
    moves
        .iter()
        .any(|made| matches!(made, Move::Fail(Fault::HostDown { .. } | Fault::QuorumLost)))
        && lab
            .world()
            .vms
            .iter()
            .any(|(vmid, vm)| vm.config.contains_key("lock") && is_named(vmid))
}

/// Stands in for a person who does what kedge asks after a restore or a dead host.
pub fn follow_advice(lab: &mut Lab, author: &mut Author, moves: &[Move], report: &Report) {
    let asks = |words: String| {
        let mut problems = report.findings.iter().map(|finding| &finding.problem);
        problems.any(|it| {
            it.message.contains(&words) || it.hint.as_ref().is_some_and(|it| it.contains(&words))
        })
    };
    let set_ha_state = |lab: &Lab, vmid: u32, advice: &str, state: &str| {
        if asks(format!(
            "{advice}, run `ha-manager set vm:{vmid} --state {state}`"
        )) {
            let path = format!("/cluster/ha/resources/vm:{vmid}");
            // As in life, that fails if it has gone meanwhile.
            let _ = lab.sim.as_root("PUT", &path, &[("state", state)]);
        }
    };
    for made in moves {
        match made {
            Move::Restore(node) => {
                set_ha_state(lab, vmid(node), "any more", "started");
                if has_old_member(moves, node)
                    && asks(format!("joined etcd, run `kedge replace {node}`"))
                    && lab.full_status().orders.get(node) != Some(&Chore::Replace)
                {
                    author.make(lab, &Move::Order(Chore::Replace, node.clone()));
                }
            }
            Move::Fail(Fault::HostDown { .. } | Fault::QuorumLost) => {
                for (vmid, vm) in lab.world().vms {
                    let unlock = format!("`qm unlock {vmid}` on");
                    if vm.config.get("lock").is_some_and(|lock| lock == "migrate") {
                        if asks(unlock) {
                            let path = format!("/nodes/{}/qemu/{vmid}/config", vm.host);
                            lab.root("PUT", &path, &[("delete", "lock"), ("skiplock", "1")]);
                        }
                    } else if lab.transcript().contains(&unlock) {
                        // HA has failed to start it while it was locked.
                        set_ha_state(lab, vmid, "fix that", "disabled");
                        set_ha_state(lab, vmid, "any more", "started");
                    }
                }
            }
            _ => {}
        }
    }
}

/// The one that kedge asks to have rebooted, since it runs under another host name than its own.
pub fn misnamed_node(report: &Report, has_waited: bool) -> Option<&str> {
    report.findings.iter().find_map(|finding| {
        let message = &finding.problem.message;
        if report.in_sync && message.contains("under the host name") {
            finding.object.strip_prefix("node ")
        } else if has_waited && message.contains("may share the host name") {
            message.split(' ').next()
        } else {
            None
        }
    })
}

/// It was restored after it may have left etcd.
fn has_old_member(moves: &[Move], node: &str) -> bool {
    let mut later = moves.iter().skip_while(|made| {
        !matches!(made, Move::Order(Chore::Replace, it) | Move::RemoveNode(it) if it == node)
    });
    later.any(|made| matches!(made, Move::Restore(it) if it == node))
}
