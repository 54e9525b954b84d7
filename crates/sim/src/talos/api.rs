//! apid: which call goes to which node, and who may make it.

mod apply;
mod cosi;
mod etcd;
mod grpc;
mod inspect;
mod lifecycle;
mod resources;

use bytes::Bytes;
pub use grpc::RealSnapshot;
use tonic::Status;

use self::grpc::{Answer, Call, Reply};
use super::machine::{Boot, Phase};
use crate::endpoint::{Body, Dropped, Peer, TALOS_PORT};
use crate::guests::{Faults, Guests};
use crate::hardware::DiskId;

const ADMIN: &[&str] = &["os:admin"];
const OPERATOR: &[&str] = &["os:admin", "os:operator"];
const READER: &[&str] = &["os:admin", "os:operator", "os:reader"];
const BACKUP: &[&str] = &["os:admin", "os:operator", "os:etcd:backup"];
const ETCD_READER: &[&str] = &["os:admin", "os:operator", "os:reader", "os:etcd:backup"];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    Read,
    Write,
}

struct Method {
    roles: &'static [&'static str],
    effect: Effect,
    handle: fn(&mut Guests, &Call) -> Answer,
}

fn method(path: &str) -> Option<Method> {
    use Effect::{Read, Write};
    let method = |roles, effect, handle| {
        Some(Method {
            roles,
            effect,
            handle,
        })
    };
    match path
        .strip_prefix("/machine.MachineService/")
        .unwrap_or(path)
    {
        "Version" => method(
            READER,
            Read,
            inspect::version as fn(&mut Guests, &Call) -> Answer,
        ),
        "List" => method(READER, Read, inspect::list),
        "Read" => method(ADMIN, Read, inspect::read),
        "Logs" => method(READER, Read, inspect::logs),
        "ServiceList" => method(READER, Read, inspect::services),
        "Kubeconfig" => method(ADMIN, Read, inspect::kubeconfig),
        // Even a dry run cancels a trial's rollback.
        "ApplyConfiguration" => method(ADMIN, Write, apply::configuration),
        "Bootstrap" => method(ADMIN, Write, etcd::bootstrap),
        "EtcdMemberList" => method(ETCD_READER, Read, etcd::members),
        "EtcdStatus" => method(ETCD_READER, Read, etcd::status),
        "EtcdAlarmList" => method(ETCD_READER, Read, etcd::alarms),
        "EtcdAlarmDisarm" => method(OPERATOR, Write, etcd::disarm),
        "EtcdDefragment" => method(OPERATOR, Write, etcd::defragment),
        "EtcdSnapshot" => method(BACKUP, Read, etcd::take_snapshot),
        "EtcdRecover" => method(ADMIN, Write, etcd::upload_snapshot),
        "EtcdForfeitLeadership" => method(ADMIN, Write, etcd::forfeit_leadership),
        "EtcdLeaveCluster" => method(ADMIN, Write, etcd::leave),
        "EtcdRemoveMemberByID" => method(ADMIN, Write, etcd::remove_member),
        "Reboot" => method(OPERATOR, Write, lifecycle::reboot),
        "Shutdown" => method(OPERATOR, Write, lifecycle::shutdown),
        "Reset" => method(ADMIN, Write, lifecycle::reset),
        "Rollback" => method(ADMIN, Write, lifecycle::rollback),
        "Upgrade" => method(ADMIN, Write, lifecycle::upgrade),
        "ImagePull" => method(OPERATOR, Write, lifecycle::pull_legacy),
        "/machine.ImageService/Pull" => method(OPERATOR, Write, lifecycle::pull),
        "/machine.LifecycleService/Upgrade" => method(ADMIN, Write, lifecycle::install),
        "/cosi.resource.State/Get" => method(READER, Read, cosi::get),
        "/cosi.resource.State/List" => method(READER, Read, cosi::list),
        _ => None,
    }
}

impl Guests {
    pub(crate) fn serve_talos(
        &mut self,
        disk: DiskId,
        peer: &Peer,
        request: &http::Request<Bytes>,
    ) -> Result<http::Response<Body>, Dropped> {
        let writes =
            method(request.uri().path()).is_some_and(|method| method.effect == Effect::Write);
        self.stats.talos.count(writes);
        let answer = self.route(disk, peer, request);
        if writes {
            self.settle();
            if Faults::consume_one(&mut self.faults.lost_talos_replies) {
                return Err(Dropped);
            }
        }
        Ok(grpc::respond(answer))
    }

    fn route(&mut self, disk: DiskId, peer: &Peer, request: &http::Request<Bytes>) -> Answer {
        let path = request.uri().path();
        let messages = grpc::messages(request.body())?;
        let call = |disk| Call {
            disk,
            roles: peer.roles.as_deref(),
            messages: &messages,
        };
        let metadata = |key| -> Vec<_> {
            request
                .headers()
                .get_all(key)
                .iter()
                .flat_map(|v| v.to_str())
                .collect()
        };
        let node = metadata("node");
        let nodes = metadata("nodes");
        let boot = self.boot(disk);
        if boot.phase == Phase::Maintenance || node.is_empty() && nodes.is_empty() {
            return self.call(path, &call(disk));
        }
        if node.len() > 1 {
            return Err(Status::invalid_argument(
                "node metadata must be single-valued",
            ));
        }
        if !boot.is_control_plane() {
            let local = nodes.len() <= 1
                && node
                    .iter()
                    .chain(&nodes)
                    .all(|to| self.target(disk, to).ok() == Some(disk));
            return if local {
                self.call(path, &call(disk))
            } else {
                Err(Status::permission_denied("no request forwarding"))
            };
        }
        if nodes.is_empty() {
            let target = self.target(disk, node[0])?;
            return self.call(path, &call(target));
        }
        if !path.starts_with("/machine.MachineService/") {
            return Err(Status::invalid_argument(format!(
                "one-2-many proxying is not supported for {path}"
            )));
        }
        let streamed = ["/List", "/Read", "/Kubeconfig", "/EtcdSnapshot"]
            .iter()
            .any(|name| path.ends_with(name));
        let answers = nodes.iter().map(|to| {
            (
                *to,
                self.target(disk, to)
                    .and_then(|to| self.call(path, &call(to))),
            )
        });
        Ok(Reply::gather(answers, streamed))
    }

    /// The node that `from` reaches by an address or a host name.
    fn target(&self, from: DiskId, name: &str) -> Result<DiskId, Status> {
        let cluster = self.machines[&from].cluster();
        let named = || {
            self.machines
                .values()
                .find(|other| other.cluster() == cluster && other.node_name() == name)
        };
        let why = match name
            .parse()
            .map_or_else(|_| named(), |ip| self.machine_at(ip))
        {
            None => "connect: no route to host",
            Some(machine) if machine.apid().is_none() => "connect: connection refused",
            Some(machine) if machine.cluster() != cluster => {
                "x509: certificate signed by unknown authority"
            }
            Some(machine) => return Ok(machine.hardware.disk),
        };
        Err(Status::unavailable(format!(
            "connection error: dial tcp {name}:{TALOS_PORT}: {why}"
        )))
    }

    fn call(&mut self, path: &str, call: &Call) -> Answer {
        let boot = self.boot(call.disk);
        let is_recent = ["/machine.ImageService/", "/machine.LifecycleService/"]
            .iter()
            .any(|s| path.starts_with(s));
        let method = if boot.since(13) || !is_recent {
            method(path)
        } else {
            None
        };
        let method =
            method.ok_or_else(|| Status::unimplemented(format!("unknown method {path}")))?;
        if boot.phase != Phase::Maintenance {
            call.require(method.roles)?;
        } else if !path.ends_with("/ApplyConfiguration") && !path.starts_with("/cosi.") {
            if !boot.since(13) {
                return Err(Status::unimplemented(
                    "API is not implemented in maintenance mode",
                ));
            }
            call.require(method.roles)?;
        }
        (method.handle)(self, call)
    }

    fn boot(&self, disk: DiskId) -> &Boot {
        self.machines[&disk]
            .boot
            .as_ref()
            .expect("only a node that runs is called")
    }

    fn boot_mut(&mut self, disk: DiskId) -> &mut Boot {
        self.machine_mut(disk)
            .boot
            .as_mut()
            .expect("only a node that runs is called")
    }

    fn require_control_plane(&self, disk: DiskId, what: &str) -> Result<(), Status> {
        if self.boot(disk).is_control_plane() {
            Ok(())
        } else {
            Err(Status::unimplemented(format!(
                "{what} is only available on control plane nodes"
            )))
        }
    }
}
