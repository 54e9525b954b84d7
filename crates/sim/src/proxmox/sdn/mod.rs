//! The SDN. Writes are staged; an apply commits everyone's, and each host then reloads in its own
//! time.

mod checks;
mod objects;
mod views;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::access::Caller;
use super::api::{Call, Reply, Rows};
use super::job::{Job, TaskKind};
use super::{BRIDGE, Notice, Proxmox, Section, property, uuid};

const RELOAD: u32 = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Zone,
    Vnet,
    Subnet,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unlisted {
    Fabric,
    PrefixList,
    RouteMap,
}

type Config = BTreeMap<(Kind, String), Section>;

#[derive(Clone, Default)]
pub struct Sdn {
    staged: Config,
    running: Config,
    /// What each host has brought up.
    loaded: BTreeMap<String, Config>,
    lock: Option<String>,
    /// A person has staged something, which only a person may apply or drop.
    is_persons: bool,
    /// What a person has staged of the kinds that the lock does not ask about.
    pub unlisted: BTreeSet<Unlisted>,
    /// Hosts with staged edits of their own interfaces.
    pub edited_hosts: BTreeSet<String>,
}

/// The true state, for tests.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SdnState {
    /// By id.
    pub applied: BTreeMap<String, Section>,
    pub has_staged: bool,
    pub is_locked: bool,
}

fn vnets_on<'a>(
    config: &'a Config,
    host: &'a str,
) -> impl Iterator<Item = (&'a String, &'a Section)> {
    let reaches = move |vnet: &Section| {
        let zone = config.get(&(Kind::Zone, vnet["zone"].clone()));
        zone.is_some_and(|zone| {
            zone.get("nodes")
                .is_none_or(|hosts| property::list(hosts).any(|own| own == host))
        })
    };
    config
        .iter()
        .filter(move |((kind, _), vnet)| *kind == Kind::Vnet && reaches(vnet))
        .map(|((_, name), vnet)| (name, vnet))
}

impl Sdn {
    pub fn state(&self) -> SdnState {
        let applied = self
            .running
            .iter()
            .map(|((_, id), section)| (id.clone(), section.clone()))
            .collect();
        SdnState {
            applied,
            has_staged: self.staged != self.running,
            is_locked: self.lock.is_some(),
        }
    }

    /// Where there is no lock, any token passes.
    fn check_lock(&self, call: &Call, doing: &str) -> Result<(), String> {
        match &self.lock {
            Some(token) if call.get("lock-token") != Some(token) => {
                Err(format!("{doing}: invalid lock token provided!"))
            }
            _ => Ok(()),
        }
    }

    /// The documented default of `release-lock` is never filled in.
    fn release_if_asked(&mut self, call: &Call) {
        self.lock
            .take_if(|_| call.get("lock-token").is_some() && call.flag("release-lock"));
    }
}

impl Proxmox {
    /// The hosts' own bridges, and the VNets that are up on this one.
    pub(super) fn bridges(&self, host: &str) -> Vec<String> {
        let own = ["vmbr0"]
            .into_iter()
            .chain((!self.is_bare).then_some(BRIDGE))
            .map(String::from);
        let loaded = self
            .sdn
            .loaded
            .get(host)
            .into_iter()
            .flat_map(|config| vnets_on(config, host));
        own.chain(loaded.map(|(name, _)| name.clone())).collect()
    }

    /// None if the host lacks it. A VNet has its zone's, as of the host's last reload.
    pub(super) fn bridge_mtu(&self, host: &str, bridge: &str) -> Option<u32> {
        if !self.bridges(host).iter().any(|known| known == bridge) {
            return None;
        }
        let zone = self.sdn.loaded.get(host).and_then(|config| {
            let vnet = config.get(&(Kind::Vnet, bridge.to_owned()))?;
            config.get(&(Kind::Zone, vnet["zone"].clone()))
        });
        let set = zone.and_then(|zone| zone.get("mtu")?.parse().ok());
        let is_vxlan = zone.is_some_and(|zone| zone["type"] == "vxlan");
        Some(set.unwrap_or(if is_vxlan { 1450 } else { 1500 }))
    }

    pub(super) fn zone_of(&self, bridge: &str) -> &str {
        self.sdn
            .running
            .get(&(Kind::Vnet, bridge.to_owned()))
            .map_or("localnetwork", |vnet| &vnet["zone"])
    }

    pub(super) fn reload_network(&mut self, host: &str) {
        if self.is_up(host) && !self.faults.failing_reloads.contains(host) {
            self.sdn
                .loaded
                .insert(host.to_owned(), self.sdn.running.clone());
        }
    }

    pub(super) fn lock_sdn(&mut self, call: &Call) -> Reply {
        const DOING: &str = "could not acquire lock for SDN config";
        self.sdn.check_lock(call, DOING)?;
        if !call.flag("allow-pending") && self.sdn.staged != self.sdn.running {
            return Err(format!("{DOING}: configuration has pending changes").into());
        }
        let token = uuid(self.draw(0), self.draw(0));
        Ok(self.sdn.lock.insert(token).as_str().into())
    }

    pub(super) fn unlock_sdn(&mut self, call: &Call) -> Reply {
        if call.flag("force") {
            self.judge_sdn(call, self.sdn.lock.is_some(), "broke the SDN's lock")
        } else {
            self.sdn.check_lock(call, "could not release lock")?
        }
        self.sdn.lock = None;
        Ok(Value::Null)
    }

    pub(super) fn roll_back_sdn(&mut self, call: &Call) -> Reply {
        self.sdn
            .check_lock(call, "could not rollback SDN configuration")?;
        let is_persons = !std::mem::take(&mut self.sdn.unlisted).is_empty() || self.sdn.is_persons;
        self.judge_sdn(call, is_persons, "dropped a person's staged SDN edits");
        self.sdn.staged = self.sdn.running.clone();
        self.sdn.is_persons = false;
        self.sdn.release_if_asked(call);
        Ok(Value::Null)
    }

    /// The task only sets the reloads off, and succeeds whatever becomes of them.
    pub(super) fn apply_sdn(&mut self, call: &Call) -> Reply {
        self.sdn.check_lock(call, "could not commit SDN config")?;
        let is_persons = !std::mem::take(&mut self.sdn.unlisted).is_empty()
            || self.sdn.is_persons
            || self.sdn.edited_hosts.iter().any(|host| self.is_up(host));
        self.judge_sdn(call, is_persons, "applied a person's staged network edits");
        self.sdn.running = self.sdn.staged.clone();
        self.sdn.is_persons = false;
        self.sdn.release_if_asked(call);
        let job = Job::new(TaskKind::ReloadAll, 0).then(2, |proxmox| {
            for host in proxmox.hosts_up().cloned().collect::<Vec<_>>() {
                proxmox.sdn.edited_hosts.remove(&host);
                proxmox.after(RELOAD, move |proxmox| proxmox.reload_network(&host));
            }
            Ok(())
        });
        let id = self.spawn(&call.entry, call.caller, job);
        Ok(self.tasks[id.0].upid.as_str().into())
    }

    pub(super) fn read_fabrics(&self, call: &Call) -> Reply {
        let staged =
            json!({"id": "core", "state": "new", "pending": {"protocol": "ospf", "area": "0"}});
        Ok(
            json!({"fabrics": self.unlisted_rows(Unlisted::Fabric, "fabrics", staged, call), "nodes": []}),
        )
    }

    pub(super) fn list_prefix_lists(&self, call: &Call) -> Rows {
        let staged = json!({"id": "uplinks", "state": "new"});
        Ok(self.unlisted_rows(Unlisted::PrefixList, "prefix-lists", staged, call))
    }

    pub(super) fn list_route_map_entries(&self, call: &Call) -> Rows {
        let staged = json!({"state": "new", "pending": {"route-map-id": "export", "order": 10, "action": "permit"}});
        Ok(self.unlisted_rows(Unlisted::RouteMap, "route-maps", staged, call))
    }

    fn unlisted_rows(&self, kind: Unlisted, tree: &str, staged: Value, call: &Call) -> Vec<Value> {
        let may_see = self.may_any(
            call.caller,
            &format!("/sdn/{tree}"),
            &["SDN.Audit", "SDN.Allocate"],
        );
        let is_shown = may_see && self.sdn.unlisted.contains(&kind) && call.flag("pending");
        Vec::from_iter(is_shown.then_some(staged))
    }

    fn judge_sdn(&mut self, call: &Call, is_foreign_write: bool, action: &str) {
        if is_foreign_write && call.caller == Caller::Token {
            self.notices
                .push(Notice::ForeignWrite(format!("the token {action}")));
        }
    }

    pub(super) fn list_zone_content(&self, call: &Call) -> Rows {
        let host = call.host();
        let zone = call.text("zone");

        let (status, why) = match self.sdn.loaded.get(host) {
            Some(loaded) if *loaded == self.sdn.running => ("available", None),
            _ if self.faults.failing_reloads.contains(host) => (
                "error",
                Some("vnet is not generated. Have you already reloaded?"),
            ),
            Some(_) => (
                "pending",
                Some("local sdn network configuration is too old, please reload"),
            ),
            None => (
                "pending",
                Some("local sdn network configuration is not yet generated, please reload"),
            ),
        };
        let vnets = vnets_on(&self.sdn.running, host).filter(|(_, vnet)| vnet["zone"] == zone);
        Ok(vnets
            .map(|(name, _)| json!({"vnet": name, "status": status, "statusmsg": why}))
            .collect())
    }
}
