//! The token, and the checks of what it may do.

use serde_json::{Map, Value, json};

use super::api::{Call, Error, Reply};
use super::{Proxmox, acl, uuid};

use crate::guests::timeline::mix;
use crate::hardware::Cause;

pub const USER: &str = "kedge@pve";
pub const TOKEN_ID: &str = "kedge@pve!sim";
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

    /// Those that the token starts with.
    pub fn privileges(&self) -> impl Iterator<Item = &'static str> + use<> {
        acl::first_privileges(self.version)
    }

    pub(super) fn may(&self, caller: Caller, path: &str, privilege: &str) -> bool {
        caller == Caller::Root
            || self
                .roles_on(path)
                .iter()
                .any(|(role, _)| self.acl.has(role, privilege))
    }

    pub(super) fn may_any(&self, caller: Caller, path: &str, privileges: &[&str]) -> bool {
        privileges
            .iter()
            .any(|privilege| self.may(caller, path, privilege))
    }

    pub(super) fn require_any(
        &self,
        caller: Caller,
        path: &str,
        privileges: &[&str],
    ) -> Result<(), Error> {
        if self.may_any(caller, path, privileges) {
            return Ok(());
        }
        Err(Error::new(
            403,
            format!("Permission check failed ({path}, {})", privileges.join("|")),
        ))
    }

    /// Each with whether it propagates. A VM also has the roles on its pool.
    fn roles_on(&self, path: &str) -> Vec<(&str, bool)> {
        let mut roles = self.acl.roles_on(path);
        if let Some(vmid) = path
            .strip_prefix("/vms/")
            .and_then(|vmid| vmid.parse().ok())
        {
            if self.faults.hidden.contains(&vmid) {
                return Vec::new();
            }
            if let Some(pool) = self.pool_of(vmid) {
                let of_pool = self.acl.roles_on(&format!("/pool/{pool}"));
                roles.extend(of_pool.into_iter().map(|(role, _)| (role, false)));
            }
        }
        if roles.iter().any(|(role, _)| *role == "NoAccess") {
            roles.clear();
        }
        roles
    }

    pub(super) fn may_see(&self, caller: Caller, vmid: u32) -> bool {
        self.may(caller, &format!("/vms/{vmid}"), "VM.Audit")
    }

    pub(super) fn require(&self, caller: Caller, path: &str, privilege: &str) -> Result<(), Error> {
        self.require_any(caller, path, &[privilege])
    }

    /// A path without any privilege is left out of the whole list, so a hidden VM shows only when
    /// asked for.
    pub(super) fn read_permissions(&self, call: &Call) -> Reply {
        let user = call.get("userid").unwrap_or(call.caller.name());
        if user != call.caller.name() {
            self.require(call.caller, "/access", "Sys.Audit")?;
        }
        let held = |path: &str| {
            let roles = match user {
                "root@pam" => vec![("Administrator", true)],
                USER | TOKEN_ID => self.roles_on(path),
                _ => Vec::new(),
            };
            let mut held = Map::new();
            for (role, propagates) in roles {
                for privilege in self.acl.privileges_of(role) {
                    if propagates || !held.contains_key(privilege) {
                        held.insert(privilege.clone(), json!(u8::from(propagates)));
                    }
                }
            }
            (path.to_owned(), held)
        };
        if let Some(path) = call.get("path").filter(|path| !path.is_empty()) {
            return Ok(Value::from_iter([held(path)]));
        }
        let members = self.pools.values().flatten();
        let members: Vec<_> = members.map(|vmid| format!("/vms/{vmid}")).collect();
        let paths = TOP_PATHS
            .into_iter()
            .chain(self.acl.paths())
            .chain(members.iter().map(String::as_str));
        Ok(paths
            .map(held)
            .filter(|(_, held)| !held.is_empty())
            .collect())
    }
}
