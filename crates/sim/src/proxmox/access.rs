//! The token, and what it may do. It starts with every privilege on `/`, and faults take some away.

use serde_json::{Map, Value, json};

use super::api::{Call, Error, Reply};
use super::{Proxmox, uuid};
use crate::Pve;
use crate::guests::timeline::mix;
use crate::hardware::Cause;

const TOKEN_ID: &str = "kedge@pve!sim";
const PRIVILEGES: &str = "Datastore.Allocate Datastore.AllocateSpace Datastore.AllocateTemplate Datastore.Audit \
    Mapping.Audit Mapping.Use Pool.Allocate Pool.Audit SDN.Allocate SDN.Audit SDN.Use Sys.AccessNetwork Sys.Audit \
    Sys.Console Sys.Modify Sys.Syslog VM.Allocate VM.Audit VM.Clone VM.Config.CDROM VM.Config.CPU VM.Config.Cloudinit \
    VM.Config.Disk VM.Config.HWType VM.Config.Memory VM.Config.Network VM.Config.Options VM.Migrate VM.PowerMgmt";
const TOP_PATHS: [&str; 8] = [
    "/",
    "/access",
    "/access/groups",
    "/nodes",
    "/pool",
    "/sdn",
    "/storage",
    "/vms",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    Token,
    Root,
}

impl Caller {
    pub fn name(self) -> &'static str {
        match self {
            Self::Token => TOKEN_ID,
            Self::Root => "root@pam",
        }
    }

    pub fn cause(self) -> Cause {
        match self {
            Self::Token => Cause::Api,
            Self::Root => Cause::Fault,
        }
    }
}

impl Proxmox {
    pub fn token(&self) -> String {
        format!(
            "{TOKEN_ID}={}",
            uuid(mix(self.seed ^ 1), mix(self.seed ^ 2))
        )
    }

    pub fn privileges(&self) -> impl Iterator<Item = &'static str> + use<> {
        PRIVILEGES.split(' ').chain([self.agent_privilege()])
    }

    pub(super) fn agent_privilege(&self) -> &'static str {
        if self.version == Pve::V9 {
            "VM.GuestAgent.Audit"
        } else {
            "VM.Monitor"
        }
    }

    pub(super) fn may(&self, caller: Caller, path: &str, privilege: &str) -> bool {
        let vmid = path
            .strip_prefix("/vms/")
            .and_then(|vmid| vmid.parse().ok());
        let hidden = vmid.is_some_and(|vmid| self.faults.hidden.contains(&vmid));
        caller == Caller::Root || !(hidden || self.faults.revoked.contains(privilege))
    }

    pub(super) fn may_see(&self, caller: Caller, vmid: u32) -> bool {
        self.may(caller, &format!("/vms/{vmid}"), "VM.Audit")
    }

    pub(super) fn require(&self, caller: Caller, path: &str, privilege: &str) -> Result<(), Error> {
        let refusal = || {
            Error::new(
                403,
                format!("Permission check failed ({path}, {privilege})"),
            )
        };
        if self.may(caller, path, privilege) {
            Ok(())
        } else {
            Err(refusal())
        }
    }

    /// A path without any privilege is left out of the whole list, so a hidden VM shows only when
    /// asked for.
    pub(super) fn read_permissions(&self, call: &Call) -> Reply {
        let held = |path: &str| {
            let held = self
                .privileges()
                .filter(|privilege| self.may(call.caller, path, privilege));
            (
                path.to_owned(),
                held.map(|privilege| (privilege.to_owned(), json!(1)))
                    .collect::<Map<_, _>>(),
            )
        };
        Ok(match call.get("path") {
            Some(path) => Value::from_iter([held(path)]),
            None => TOP_PATHS
                .into_iter()
                .map(held)
                .filter(|(_, held)| !held.is_empty())
                .collect(),
        })
    }
}
