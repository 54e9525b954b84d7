//! Bootstrap, and the calls that read or change etcd's membership. Most failures are plain
//! `Unknown`, as upstream's are.

use tonic::Status;

use super::grpc::{Answer, Call, Reply, decode};
use crate::guests::Guests;
use crate::guests::timeline::{Wait, mix};
use crate::hardware::DiskId;
use crate::talos::etcd::{EtcdCluster, Member, Size, Unremovable};
use crate::talos::machine::EtcdService;
use crate::talos::snapshot;
use kedge_sys::wire::common::Data;
use kedge_sys::wire::machine::etcd_member_alarm::AlarmType;
use kedge_sys::wire::machine::{
    BootstrapRequest, EtcdAlarm, EtcdForfeitLeadership, EtcdMember, EtcdMemberAlarm,
    EtcdMemberListRequest, EtcdMemberStatus, EtcdMembers, EtcdRemoveMemberByIdRequest, EtcdStatus,
};

const NO_LEADER: &str = "etcdserver: no leader";
const NO_ANSWER: &str = "context deadline exceeded";
const UNHEALTHY: &str = "etcdserver: unhealthy cluster";

pub fn bootstrap(guests: &mut Guests, call: &Call) -> Answer {
    let request: BootstrapRequest = call.request()?;
    let boot = guests.boot(call.disk);
    if !boot.runs_services() {
        return Err(Status::failed_precondition(
            "bootstrap is not available yet",
        ));
    }
    if !boot.is_control_plane() && !boot.since(13) {
        return Err(Status::failed_precondition(
            "bootstrap can only be performed on a control plane node",
        ));
    }
    guests.require_control_plane(call.disk, "bootstrap")?;
    // This is the only guard: the node does not ask whether the cluster exists already.
    if guests.machines[&call.disk].disk.etcd.is_some() {
        return Err(Status::already_exists("etcd data directory is not empty"));
    }
    // It stops the service, and with it any pull of etcd's image.
    let serial = mix(guests.stats.talos.writes);
    guests.boot_mut(call.disk).etcd = EtcdService::Bootstrapping {
        serial,
        recover: request.recover_etcd,
        check_hash: !request.recover_skip_hash_check,
    };
    Ok(Reply::unary(()))
}

pub fn members(guests: &mut Guests, call: &Call) -> Answer {
    guests.require_control_plane(call.disk, "member list")?;
    if call.request::<EtcdMemberListRequest>()?.query_local {
        guests.local_member(call.disk)?;
    }
    let etcd_cluster = guests.working_etcd_cluster(call.disk)?;
    let describe = |member: &Member| EtcdMember {
        id: member.id,
        hostname: member.name.clone(),
        peer_urls: vec![format!("https://{}:2380", member.address)],
        client_urls: vec![format!("https://{}:2379", member.address)],
        is_learner: member.learner,
    };
    let mut members: Vec<_> = etcd_cluster.members.iter().map(describe).collect();
    members.sort_by_key(|member| member.id);
    let legacy_members = members
        .iter()
        .map(|member| member.hostname.clone())
        .collect();
    Ok(Reply::unary(EtcdMembers {
        metadata: None,
        legacy_members,
        members,
    }))
}

pub fn status(guests: &mut Guests, call: &Call) -> Answer {
    guests.require_control_plane(call.disk, "etcd status")?;
    let (etcd_cluster, member) = guests.local_member(call.disk)?;
    let alarmed = etcd_cluster.members.iter().filter(|member| member.alarm);
    let alarms = alarmed.map(|member| format!("memberID:{} alarm:NOSPACE ", member.id));
    let quota = guests.machines[&call.disk]
        .config()
        .map_or(0, |config| config.etcd_quota());
    let of_objects = 20_480 + 2048 * etcd_cluster.store.everything().count() as u64;
    let all_in_use = |file| Size { file, in_use: file };
    let size = member.size.unwrap_or(all_in_use(of_objects));
    let size = if member.is_full {
        all_in_use(quota)
    } else {
        size
    };
    let status = EtcdMemberStatus {
        protocol_version: guests
            .boot(call.disk)
            .etcd_version()
            .to_string()
            .replacen('v', "", 1),
        db_size: size.file as i64,
        db_size_in_use: size.in_use as i64,
        leader: etcd_cluster.leader.unwrap_or_default(),
        raft_index: etcd_cluster.store.revision,
        raft_term: etcd_cluster.term,
        raft_applied_index: etcd_cluster.store.revision,
        errors: (!etcd_cluster.has_quorum())
            .then(|| NO_LEADER.to_owned())
            .into_iter()
            .chain(alarms)
            .collect(),
        is_learner: member.learner,
        member_id: member.id,
    };
    Ok(Reply::unary(EtcdStatus {
        metadata: None,
        member_status: Some(status),
    }))
}

pub fn alarms(guests: &mut Guests, call: &Call) -> Answer {
    guests.require_control_plane(call.disk, "etcd alarm list")?;
    guests.local_member(call.disk)?;
    let alarmed = guests
        .working_etcd_cluster(call.disk)?
        .members
        .iter()
        .filter(|member| member.alarm);
    let alarms = alarmed.map(|member| EtcdMemberAlarm {
        member_id: member.id,
        alarm: AlarmType::Nospace.into(),
    });
    Ok(Reply::unary(EtcdAlarm {
        metadata: None,
        member_alarms: alarms.collect(),
    }))
}

pub fn take_snapshot(guests: &mut Guests, call: &Call) -> Answer {
    guests.require_control_plane(call.disk, "etcd snapshot")?;
    let padding = guests.faults.snapshot_padding;
    match guests.local_member(call.disk)? {
        (_, member) if member.learner => {
            Err(Status::unknown("etcdserver: rpc not supported for learner"))
        }
        (etcd_cluster, _) => match &etcd_cluster.store.upstream {
            Some(upstream) => Ok(Reply::real_snapshot(upstream.clone())),
            None if etcd_cluster.store.is_mirror() => Err(Status::unavailable("etcd is starting")),
            None => Ok(Reply::data(&snapshot::take(etcd_cluster, padding))),
        },
    }
}

/// The member answers nothing while it rewrites its file.
pub fn defragment(guests: &mut Guests, call: &Call) -> Answer {
    guests.require_control_plane(call.disk, "etcd defragment")?;
    let own = guests.local_member(call.disk)?.1.id;
    guests.judge_quorum(call.disk);
    let members = &mut guests.working_etcd_cluster_mut(call.disk)?.members;
    for size in members
        .iter_mut()
        .filter(|it| it.id == own)
        .flat_map(|it| &mut it.size)
    {
        size.file = size.in_use;
    }
    Ok(Reply::unary(()).after(guests.timeline.longest(Wait::EtcdStart)))
}

/// One that is still over its quota raises the alarm again.
pub fn disarm(guests: &mut Guests, call: &Call) -> Answer {
    let disarmed = alarms(guests, call)?;
    for member in &mut guests.working_etcd_cluster_mut(call.disk)?.members {
        member.has_overrun = false;
    }
    Ok(disarmed)
}

pub fn upload_snapshot(guests: &mut Guests, call: &Call) -> Answer {
    if !guests.boot(call.disk).runs_services() {
        return Err(Status::failed_precondition(
            "etcd service is not ready for recovery yet",
        ));
    }
    guests.require_control_plane(call.disk, "etcd recover")?;
    let chunks = call
        .messages
        .iter()
        .map(|message| Ok(decode::<Data>(message)?.bytes));
    let file = chunks.collect::<Result<Vec<_>, Status>>()?.concat();
    guests.machine_mut(call.disk).disk.uploaded_snapshot = Some(file.into());
    Ok(Reply::unary(()))
}

pub fn forfeit_leadership(guests: &mut Guests, call: &Call) -> Answer {
    guests.require_control_plane(call.disk, "etcd forfeit leadership")?;
    let own = guests.local_member(call.disk)?.1.id;
    let etcd_cluster = guests.working_etcd_cluster_mut(call.disk)?;
    if etcd_cluster.members.len() == 1 {
        return Err(Status::unknown(
            "failed to forfeit leadership: cannot forfeit leadership, only one member",
        ));
    }
    let mut reply = EtcdForfeitLeadership::default();
    if etcd_cluster.leader == Some(own) {
        let next = etcd_cluster
            .forfeit_leadership()
            .ok_or_else(|| Status::unknown("etcdserver: bad leader transferee"))?;
        reply.member = next.name.clone();
    }
    Ok(Reply::unary(reply))
}

pub fn leave(guests: &mut Guests, call: &Call) -> Answer {
    guests.require_control_plane(call.disk, "etcd leave")?;
    let own = guests.local_member(call.disk)?.1.id;
    if guests
        .working_etcd_cluster(call.disk)?
        .can_remove(own)
        .is_ok()
    {
        guests.judge_outage(call.disk);
    }
    guests.leave_etcd(call.disk).map(Reply::unary)
}

pub fn remove_member(guests: &mut Guests, call: &Call) -> Answer {
    guests.require_control_plane(call.disk, "etcd remove member")?;
    let id = call.request::<EtcdRemoveMemberByIdRequest>()?.member_id;
    let holder = guests
        .machines
        .values()
        .find(|machine| machine.member_id() == Some(id));
    if let Some(disk) = holder.map(|machine| machine.hardware.disk)
        && guests
            .working_etcd_cluster(call.disk)?
            .can_remove(id)
            .is_ok()
    {
        guests.judge_outage(disk);
    }
    guests
        .working_etcd_cluster_mut(call.disk)?
        .remove(id)
        .map(Reply::unary)
        .map_err(|why| match why {
            Unremovable::NotFound => Status::not_found(format!(
                "failed to remove member {id}: etcdserver: member not found"
            )),
            Unremovable::WouldLoseQuorum => {
                Status::unknown(format!("failed to remove member {id}: {UNHEALTHY}"))
            }
        })
}

impl Guests {
    /// Removes a node's member, stops its etcd and erases its data.
    pub(in crate::talos) fn leave_etcd(&mut self, disk: DiskId) -> Result<(), Status> {
        let own = self.local_member(disk)?.1.id;
        let removed = self.working_etcd_cluster_mut(disk)?.remove(own);
        removed.map_err(|_| Status::unknown(format!("failed to leave cluster: {UNHEALTHY}")))?;
        self.machine_mut(disk).disk.etcd = None;
        self.boot_mut(disk).etcd = EtcdService::Left;
        Ok(())
    }

    /// What the legacy Upgrade asks of etcd.
    pub(super) fn check_etcd_for_upgrade(&self, disk: DiskId) -> Result<(), Status> {
        let members = &self.working_etcd_cluster(disk)?.members;
        let why = match members
            .iter()
            .find(|member| !member.active || member.learner)
        {
            _ if members.len() == 2 => {
                "etcd member count(2) is insufficient to maintain quorum".to_owned()
            }
            Some(member) => format!(
                "etcd member {:016x} is not healthy; all members must be healthy",
                member.id
            ),
            None => return Ok(()),
        };
        Err(Status::unknown(format!(
            "error validating etcd for upgrade: {why}"
        )))
    }

    fn local_member(&self, disk: DiskId) -> Result<(&EtcdCluster, &Member), Status> {
        self.membership(&self.machines[&disk])
            .filter(|(_, member)| member.active)
            .ok_or_else(|| Status::unknown(NO_ANSWER))
    }

    /// The node's own etcd, or else the one that it finds on the other control planes.
    fn working_etcd_cluster(&self, disk: DiskId) -> Result<&EtcdCluster, Status> {
        let machine = &self.machines[&disk];
        match self
            .etcd_cluster_of(machine)
            .or_else(|| self.cluster_of(machine)?.etcd_cluster())
        {
            Some(etcd_cluster) if etcd_cluster.has_quorum() => Ok(etcd_cluster),
            Some(etcd_cluster) if etcd_cluster.members.iter().any(|member| member.active) => {
                Err(Status::unknown(NO_LEADER))
            }
            _ => Err(Status::unknown(NO_ANSWER)),
        }
    }

    fn working_etcd_cluster_mut(&mut self, disk: DiskId) -> Result<&mut EtcdCluster, Status> {
        let id = self.working_etcd_cluster(disk)?.id;
        self.clusters
            .values_mut()
            .find_map(|cluster| cluster.etcd_cluster_by_id(id))
            .ok_or_else(|| Status::unknown(NO_ANSWER))
    }
}
