//! Roles, and the paths on which the token's user has them. The token has no privileges of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::{Value, json};

use super::access::{TOKEN_ID, USER};
use super::api::{Call, Error, Reply, Rows};
use super::{Proxmox, property};
use crate::Pve;

/// The role that the user starts with, on `/`.
const ROLE: &str = "Kedge";
const FIRST: &str = "Datastore.Allocate Datastore.AllocateSpace Datastore.AllocateTemplate Datastore.Audit \
    Mapping.Modify Mapping.Use Pool.Allocate Pool.Audit SDN.Allocate SDN.Audit SDN.Use Sys.AccessNetwork Sys.Audit \
    Sys.Console Sys.Modify Sys.Syslog VM.Allocate VM.Audit VM.Clone VM.Config.CDROM VM.Config.CPU VM.Config.Cloudinit \
    VM.Config.Disk VM.Config.HWType VM.Config.Memory VM.Config.Network VM.Config.Options VM.Migrate VM.PowerMgmt";

/// Every privilege, under the least of the built-in roles of its area that has it.
const AUDIT: &str =
    "Datastore.Audit Mapping.Audit Pool.Audit SDN.Audit Sys.Audit VM.Audit VM.GuestAgent.Audit";
const USE: &str = "Datastore.AllocateSpace Mapping.Use SDN.Use VM.Backup VM.Config.CDROM VM.Config.Cloudinit \
    VM.Console VM.GuestAgent.FileRead VM.GuestAgent.FileSystemMgmt VM.GuestAgent.FileWrite VM.PowerMgmt";
const ADMINISTER: &str = "Datastore.Allocate Datastore.AllocateTemplate Group.Allocate Mapping.Modify Pool.Allocate \
    Realm.AllocateUser SDN.Allocate Sys.Console Sys.Syslog User.Modify VM.Allocate VM.Clone VM.Config.CPU \
    VM.Config.Disk VM.Config.HWType VM.Config.Memory VM.Config.Network VM.Config.Options \
    VM.GuestAgent.Unrestricted VM.Migrate VM.Monitor VM.Replicate VM.Snapshot VM.Snapshot.Rollback";
const ROOT: &str =
    "Permissions.Modify Realm.Allocate Sys.AccessNetwork Sys.Incoming Sys.Modify Sys.PowerMgmt";

/// The top of each tree of paths, and how many levels it may have below.
const TREES: [(&str, usize); 14] = [
    ("/access", 0),
    ("/access/groups", 1),
    ("/access/realm", 1),
    ("/mapping", 2),
    ("/nodes", 1),
    ("/pool", 3),
    ("/sdn", 0),
    ("/sdn/controllers", 1),
    ("/sdn/fabrics", 1),
    ("/sdn/prefix-lists", 1),
    ("/sdn/route-maps", 1),
    ("/sdn/zones", 3),
    ("/storage", 1),
    ("/vms", 1),
];

#[derive(Clone)]
pub struct Acl {
    roles: BTreeMap<String, BTreeSet<String>>,
    /// By path and role, whether the grant propagates.
    grants: BTreeMap<String, BTreeMap<String, bool>>,
}

pub fn agent_privilege(version: Pve) -> &'static str {
    match version {
        Pve::V8 => "VM.Monitor",
        Pve::V9 => "VM.GuestAgent.Audit",
    }
}

pub fn first_privileges(version: Pve) -> impl Iterator<Item = &'static str> {
    FIRST.split(' ').chain([agent_privilege(version)])
}

fn is_built_in(role: &str) -> bool {
    role.starts_with("PVE") || matches!(role, "Administrator" | "NoAccess")
}

fn is_path(path: &str) -> bool {
    let is_in = |(top, depth): &(&str, usize)| match path.strip_prefix(top) {
        Some(rest) => {
            rest.is_empty() || rest.starts_with('/') && rest.matches('/').count() <= *depth
        }
        None => false,
    };
    path == "/" || TREES.iter().any(is_in)
}

impl Acl {
    pub fn new(version: Pve) -> Self {
        let mut roles = BTreeMap::from([("NoAccess".to_owned(), BTreeSet::new())]);
        let mut add = |role: &str, privilege: &str| {
            roles
                .entry(role.to_owned())
                .or_default()
                .insert(privilege.to_owned());
        };
        for level in [AUDIT, USE, ADMINISTER, ROOT] {
            for privilege in level.split(' ') {
                let exists = match version {
                    Pve::V8 => {
                        !privilege.starts_with("VM.GuestAgent") && privilege != "VM.Replicate"
                    }
                    Pve::V9 => privilege != "VM.Monitor",
                };
                if !exists {
                    continue;
                }
                add("Administrator", privilege);
                if level == ROOT {
                    continue;
                }
                let area = match privilege.split('.').next() {
                    Some("Group" | "Realm") | None => "User",
                    Some(area) => area,
                };
                add(&format!("PVE{area}Admin"), privilege);
                if privilege != "Mapping.Modify" {
                    add("PVEAdmin", privilege);
                }
                if level != ADMINISTER && area != "Sys" {
                    add(&format!("PVE{area}User"), privilege);
                }
                if level == AUDIT {
                    add("PVEAuditor", privilege);
                }
            }
        }
        add("PVETemplateUser", "VM.Audit");
        add("PVETemplateUser", "VM.Clone");
        for privilege in first_privileges(version) {
            add(ROLE, privilege);
        }
        let grants = [("/".to_owned(), [(ROLE.to_owned(), true)].into())].into();
        Self { roles, grants }
    }

    /// Roles on a deeper path replace all that are inherited.
    pub fn roles_on(&self, path: &str) -> Vec<(&str, bool)> {
        let mut place = path;
        loop {
            let granted = self.grants.get(place).into_iter().flatten();
            let roles: Vec<_> = granted
                .filter(|(_, propagates)| **propagates || place == path)
                .map(|(role, propagates)| (role.as_str(), *propagates))
                .collect();
            if !roles.is_empty() || place == "/" {
                return roles;
            }
            place = match place.rsplit_once('/') {
                Some((parent, _)) if !parent.is_empty() => parent,
                _ => "/",
            };
        }
    }

    pub fn has(&self, role: &str, privilege: &str) -> bool {
        self.roles
            .get(role)
            .is_some_and(|held| held.contains(privilege))
    }

    pub fn privileges_of(&self, role: &str) -> impl Iterator<Item = &String> {
        self.roles.get(role).into_iter().flatten()
    }

    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.grants.keys().map(String::as_str)
    }
}

impl Proxmox {
    pub(super) fn revoke(&mut self, privilege: &str) {
        for (role, held) in &mut Arc::make_mut(&mut self.acl).roles {
            if !is_built_in(role) {
                held.remove(privilege);
            }
        }
    }

    pub(super) fn grant_again(&mut self, privilege: &str) {
        if let Some(held) = Arc::make_mut(&mut self.acl).roles.get_mut(ROLE) {
            held.insert(privilege.to_owned());
        }
    }

    pub(super) fn forget_grants_on(&mut self, path: &str) {
        if self.acl.grants.contains_key(path) {
            Arc::make_mut(&mut self.acl).grants.remove(path);
        }
    }

    pub(super) fn list_roles(&self, _: &Call) -> Rows {
        let row = |(role, held): (&String, &BTreeSet<String>)| {
            let held = Vec::from_iter(held.iter().map(String::as_str)).join(",");
            json!({"roleid": role, "privs": held, "special": u8::from(is_built_in(role))})
        };
        Ok(self.acl.roles.iter().map(row).collect())
    }

    pub(super) fn add_role(&mut self, call: &Call) -> Reply {
        let role = call.text("roleid");
        if role.to_uppercase().starts_with("PVE") {
            return Err(Error::field(
                "roleid",
                "cannot use role ID starting with the (case-insensitive) 'PVE' namespace",
            ));
        }
        if self.acl.roles.contains_key(role) {
            return Err(format!("create role failed: role '{role}' already exists").into());
        }
        self.store_role(call, "create", BTreeSet::new())
    }

    pub(super) fn edit_role(&mut self, call: &Call) -> Reply {
        let mut held = self.custom_role(call, "update", "modified")?.clone();
        if !call.flag("append") {
            held.clear();
        }
        self.store_role(call, "update", held)
    }

    pub(super) fn remove_role(&mut self, call: &Call) -> Reply {
        self.custom_role(call, "delete", "deleted")?;
        let acl = Arc::make_mut(&mut self.acl);
        acl.roles.remove(call.text("roleid"));
        for roles in acl.grants.values_mut() {
            roles.remove(call.text("roleid"));
        }
        Ok(Value::Null)
    }

    pub(super) fn list_grants(&self, call: &Call) -> Rows {
        let mut rows = Vec::new();
        if self.may(call.caller, "/access", "Sys.Audit") {
            for (path, roles) in &self.acl.grants {
                rows.extend(roles.iter().map(|(role, propagates)| {
                    json!({"path": path, "type": "user", "ugid": USER, "roleid": role, "propagate": u8::from(*propagates)})
                }));
            }
        }
        Ok(rows)
    }

    pub(super) fn edit_grants(&mut self, call: &Call) -> Reply {
        let segments: Vec<_> = call
            .text("path")
            .split('/')
            .filter(|part| !part.is_empty())
            .collect();
        let path = format!("/{}", segments.join("/"));
        self.require(call.caller, &path, "Permissions.Modify")?;
        let holders = ["users", "groups", "tokens"];
        if holders.iter().all(|key| call.text(key).is_empty()) {
            let why = "either 'users', 'groups' or 'tokens' is required.";
            return Err(Error::fields(
                holders.map(|key| (key.to_owned(), why.to_owned())).into(),
            ));
        }
        if !is_path(&path) && !call.flag("delete") {
            return Err(Error::field(
                "path",
                format!("invalid ACL path '{}'", call.text("path")),
            ));
        }
        let missing = |kind: &str, name: &str| {
            Error::from(format!("ACL update failed: {kind} '{name}' does not exist"))
        };
        if let Some(role) =
            property::list(call.text("roles")).find(|role| !self.acl.roles.contains_key(*role))
        {
            return Err(missing("role", role));
        }
        if let Some(group) = property::list(call.text("groups")).next() {
            return Err(missing("group", group));
        }
        if let Some(user) =
            property::list(call.text("users")).find(|user| ![USER, "root@pam"].contains(user))
        {
            return Err(missing("user", user));
        }
        if let Some(token) = property::list(call.text("tokens")).find(|token| *token != TOKEN_ID) {
            let (user, name) = token.split_once('!').unwrap_or((token, ""));
            return Err(
                format!("ACL update failed: no such token '{name}' for user '{user}'").into(),
            );
        }
        // Without privilege separation, a grant to the token counts for nothing.
        if property::list(call.text("users")).any(|user| user == USER) {
            let roles = Arc::make_mut(&mut self.acl).grants.entry(path).or_default();
            for role in property::list(call.text("roles")) {
                if call.flag("delete") {
                    roles.remove(role);
                } else {
                    roles.insert(role.to_owned(), call.get("propagate") != Some("0"));
                }
            }
        }
        Ok(Value::Null)
    }

    fn custom_role(
        &self,
        call: &Call,
        verb: &str,
        done: &str,
    ) -> Result<&BTreeSet<String>, String> {
        let role = call.text("roleid");
        match self.acl.roles.get(role) {
            None => Err(format!("{verb} role failed: role '{role}' does not exist")),
            Some(_) if is_built_in(role) => {
                Err(format!("auto-generated role '{role}' cannot be {done}"))
            }
            Some(held) => Ok(held),
        }
    }

    fn store_role(&mut self, call: &Call, verb: &str, mut held: BTreeSet<String>) -> Reply {
        for privilege in property::list(call.text("privs")) {
            if !self.acl.has("Administrator", privilege) {
                return Err(format!("{verb} role failed: invalid privilege '{privilege}'").into());
            }
            held.insert(privilege.to_owned());
        }
        Arc::make_mut(&mut self.acl)
            .roles
            .insert(call.text("roleid").to_owned(), held);
        Ok(Value::Null)
    }
}
