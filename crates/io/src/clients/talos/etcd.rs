//! The etcd member on a control plane.

use std::collections::BTreeSet;

use tonic::Code;

use super::{Error, Kind, NodeClient, only};
use kedge_base::problem::Problem;
use kedge_model::{Etcd, EtcdMember, EtcdSize, LocalEtcd, Seen, Version};
use kedge_sys::wire::machine as wire;
use kedge_sys::wire::machine::etcd_member_alarm::AlarmType;

impl NodeClient<'_> {
    /// Absent only if the node is past early boot, and its data directory is empty.
    pub async fn etcd(&self, running: bool) -> Seen<LocalEtcd> {
        // Asking a member that has not started means waiting for a timeout.
        let early = if running {
            Some(self.member_status().await)
        } else {
            None
        };
        if let Some(Ok(member)) = early {
            return Seen::Known(member);
        }
        match self.has_etcd_data().await {
            Ok(Some(true)) => {}
            Ok(Some(false)) => return Seen::Absent,
            Ok(None) => return Seen::Unknown(Problem::new("it has not got as far as etcd")),
            Err(error) => return Seen::Unknown(error.into()),
        }
        let status = match early {
            Some(status) => status,
            None => self.member_status().await,
        };
        Seen::Known(status.unwrap_or_else(|error| LocalEtcd::Unhealthy(error.to_string())))
    }

    async fn member_status(&self) -> Result<LocalEtcd, Error> {
        let reply: wire::EtcdStatusResponse = self
            .unary(Kind::Read, "/machine.MachineService/EtcdStatus", ())
            .await?;
        let status = only(reply.messages, "EtcdStatus")?
            .member_status
            .unwrap_or_default();
        // A full etcd still votes, and can be read and backed up. Its list of alarms says the rest.
        let mut errors = status
            .errors
            .iter()
            .filter(|error| !error.contains("alarm:NOSPACE"));
        Ok(match errors.next() {
            Some(error) => LocalEtcd::Unhealthy(error.clone()),
            None if status.leader == 0 => LocalEtcd::Unhealthy("it has no leader".into()),
            None => LocalEtcd::Healthy {
                id: status.member_id,
                leader: status.leader == status.member_id,
                learner: status.is_learner,
                version: status
                    .protocol_version
                    .parse()
                    .ok()
                    .as_ref()
                    .map(Version::minor),
                size: EtcdSize {
                    file: status.db_size.unsigned_abs(),
                    in_use: status.db_size_in_use.unsigned_abs(),
                },
            },
        })
    }

    /// None until the etcd service is preparing, before which the directory may not be mounted.
    async fn has_etcd_data(&self) -> Result<Option<bool>, Error> {
        let services = self.services().await?;
        if !services.iter().any(|service| {
            service.id == "etcd"
                && !["Initialized", "Starting", "Waiting"].contains(&&*service.state)
        }) {
            return Ok(None);
        }
        let request = wire::ListRequest {
            root: "/var/lib/etcd".into(),
            ..Default::default()
        };
        let entries: Vec<wire::FileInfo> = self
            .call(Kind::Read, "/machine.MachineService/List", vec![request])
            .await?;
        match entries.iter().find(|entry| !entry.error.is_empty()) {
            Some(entry) => Err(Error::Unexpected(entry.error.clone())),
            None => Ok(Some(entries.iter().any(|entry| entry.relative_name != "."))),
        }
    }

    pub async fn etcd_cluster(&self) -> Result<Etcd, Error> {
        let request = wire::EtcdMemberListRequest { query_local: true };
        let reply: wire::EtcdMemberListResponse = self
            .unary(
                Kind::Read,
                "/machine.MachineService/EtcdMemberList",
                request,
            )
            .await?;
        let member = |member: wire::EtcdMember| {
            let host = |url: &String| url::Url::parse(url).ok()?.host_str()?.parse().ok();
            let addresses = member.peer_urls.iter().filter_map(host).collect();
            EtcdMember {
                id: member.id,
                name: member.hostname,
                addresses,
                learner: member.is_learner,
            }
        };
        let members = only(reply.messages, "EtcdMemberList")?
            .members
            .into_iter()
            .map(member)
            .collect();
        let reply: wire::EtcdAlarmListResponse = self
            .unary(Kind::Read, "/machine.MachineService/EtcdAlarmList", ())
            .await?;
        let alarms = reply
            .messages
            .iter()
            .flat_map(|message| &message.member_alarms)
            .map(|alarm| alarm.alarm());
        let alarms = alarms
            .filter(|alarm| *alarm != AlarmType::None)
            .map(|alarm| alarm.as_str_name().to_owned());
        // Each member may raise the same one.
        let alarms = Vec::from_iter(BTreeSet::from_iter(alarms));
        Ok(Etcd { members, alarms })
    }

    /// A node that has data already has been bootstrapped, which is what was asked.
    pub(crate) async fn bootstrap(&self, recover: bool) -> Result<(), Error> {
        let request = wire::BootstrapRequest {
            recover_etcd: recover,
            recover_skip_hash_check: false,
        };
        match self
            .unary::<_, wire::BootstrapResponse>(
                Kind::Write,
                "/machine.MachineService/Bootstrap",
                request,
            )
            .await
        {
            Err(Error::Refused { message, .. })
                if message.contains("etcd data directory is not empty") =>
            {
                Ok(())
            }
            reply => reply.map(drop),
        }
    }

    pub(crate) async fn forfeit_leadership(&self) -> Result<(), Error> {
        let request = wire::EtcdForfeitLeadershipRequest {};
        let reply = self
            .unary(
                Kind::Write,
                "/machine.MachineService/EtcdForfeitLeadership",
                request,
            )
            .await;
        reply.map(|_: wire::EtcdForfeitLeadershipResponse| ())
    }

    pub(crate) async fn leave_etcd(&self) -> Result<(), Error> {
        let reply = self
            .unary(
                Kind::Write,
                "/machine.MachineService/EtcdLeaveCluster",
                wire::EtcdLeaveClusterRequest {},
            )
            .await;
        reply.map(|_: wire::EtcdLeaveClusterResponse| ())
    }

    pub(crate) async fn remove_member(&self, member_id: u64) -> Result<(), Error> {
        let request = wire::EtcdRemoveMemberByIdRequest { member_id };
        let method = "/machine.MachineService/EtcdRemoveMemberByID";
        match self
            .unary::<_, wire::EtcdRemoveMemberByIdResponse>(Kind::Write, method, request)
            .await
        {
            Err(error) if error.code() == Some(Code::NotFound) => Ok(()),
            reply => reply.map(drop),
        }
    }

    pub(crate) async fn defragment(&self) -> Result<(), Error> {
        let reply = self.unary(Kind::Transfer, "/machine.MachineService/EtcdDefragment", ());
        reply.await.map(|_: wire::EtcdDefragmentResponse| ())
    }

    pub(crate) async fn disarm_alarms(&self) -> Result<(), Error> {
        let reply = self.unary(Kind::Write, "/machine.MachineService/EtcdAlarmDisarm", ());
        reply.await.map(|_: wire::EtcdAlarmDisarmResponse| ())
    }
}
