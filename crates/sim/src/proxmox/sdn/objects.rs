//! Staging zones, VNets and subnets.

use serde_json::Value;

use super::checks::refusal;
use super::{Kind, Sdn};
use crate::Pve;
use crate::proxmox::access::Caller;
use crate::proxmox::api::{Call, Error, Reply};
use crate::proxmox::{Proxmox, Section, ha};

const ANY_ZONE: &str = "nodes dns reversedns dnszone ipam";
/// A call's parameters that are no part of the object.
const FRAMING: [&str; 4] = ["type", "digest", "delete", "lock-token"];

impl Kind {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Zone => "zone",
            Self::Vnet => "vnet",
            Self::Subnet => "subnet",
        }
    }

    pub(super) fn missing(self, id: &str) -> String {
        match self {
            Self::Zone => format!("sdn '{id}' does not exist"),
            _ => format!("sdn {} '{id}' does not exist", self.name()),
        }
    }
}

/// The keys that a section of this type must have, and those that it may.
fn keys_of(section_type: &str, version: Pve) -> (Vec<&'static str>, Vec<&'static str>) {
    let (required, optional) = match section_type {
        "vnet" => ("zone", "tag alias vlanaware isolate-ports"),
        "subnet" => (
            "vnet",
            "gateway snat dnszoneprefix dhcp-range dhcp-dns-server",
        ),
        "simple" => ("", "mtu dhcp"),
        "vlan" => ("bridge", "mtu bridge-disable-mac-learning"),
        "qinq" => (
            "bridge tag",
            "mtu bridge-disable-mac-learning vlan-protocol",
        ),
        "vxlan" if version == Pve::V8 => ("peers", "mtu vxlan-port"),
        "vxlan" => ("", "peers fabric mtu vxlan-port"),
        "faucet" => ("dp-id controller", ""),
        _ => (
            "vrf-vxlan controller",
            "mtu mac vxlan-port rt-import exitnodes exitnodes-primary exitnodes-local-routing advertise-subnets \
             disable-arp-nd-suppression bridge-disable-mac-learning",
        ),
    };
    let shared = if matches!(section_type, "vnet" | "subnet") {
        ""
    } else {
        ANY_ZONE
    };
    let all = [required, optional, shared]
        .into_iter()
        .flat_map(str::split_whitespace);
    (required.split_whitespace().collect(), all.collect())
}

impl Sdn {
    /// Each kind has a file of its own.
    pub(super) fn digest(&self, kind: Kind) -> String {
        ha::digest(&Vec::from_iter(self.all(kind)))
    }

    pub(super) fn all(&self, kind: Kind) -> impl Iterator<Item = (&str, &Section)> {
        let of_kind = self.staged.iter().filter(move |((own, _), _)| *own == kind);
        of_kind.map(|((_, id), section)| (id.as_str(), section))
    }

    pub(super) fn get(&self, kind: Kind, id: &str) -> Result<&Section, String> {
        self.staged
            .get(&(kind, id.to_owned()))
            .ok_or_else(|| kind.missing(id))
    }

    pub(super) fn has_subnets(&self, vnet: &str) -> bool {
        self.all(Kind::Subnet)
            .any(|(_, subnet)| subnet["vnet"] == vnet)
    }
}

impl Proxmox {
    /// Its keys are checked before the lock is.
    pub fn add_zone(&mut self, call: &Call) -> Reply {
        self.edited(
            Kind::Zone,
            Section::from([("type".to_owned(), call.text("type").to_owned())]),
            call,
        )?;
        self.add_object(Kind::Zone, call.text("zone"), call)
    }

    pub fn edit_zone(&mut self, call: &Call) -> Reply {
        self.edit_object(Kind::Zone, call)
    }

    pub fn remove_zone(&mut self, call: &Call) -> Reply {
        let zone = call.text("zone");
        let user = self
            .sdn
            .all(Kind::Vnet)
            .find(|(_, vnet)| vnet["zone"] == zone);
        self.remove_object(
            Kind::Zone,
            call,
            user.map(|(vnet, _)| format!("zone {zone} is used by vnet {vnet}")),
        )
    }

    pub fn add_vnet(&mut self, call: &Call) -> Reply {
        self.add_object(Kind::Vnet, call.text("vnet"), call)
    }

    pub fn edit_vnet(&mut self, call: &Call) -> Reply {
        self.require_on_vnet(call, &["SDN.Allocate"])?;
        self.edit_object(Kind::Vnet, call)
    }

    /// Checks no VM's config.
    pub fn remove_vnet(&mut self, call: &Call) -> Reply {
        self.require_on_vnet(call, &["SDN.Allocate"])?;
        let is_used = self.sdn.has_subnets(call.text("vnet"));
        self.remove_object(
            Kind::Vnet,
            call,
            is_used.then(|| refusal("vnet", "Can't delete vnet if subnets exists")),
        )
    }

    /// It is made by its CIDR, and goes by another id from then on.
    pub fn add_subnet(&mut self, call: &Call) -> Reply {
        self.require_on_vnet(call, &["SDN.Allocate"])?;
        let zone = &self.sdn.get(Kind::Vnet, call.text("vnet"))?["zone"];
        let id = format!("{zone}-{}", call.text("subnet").replace('/', "-"));
        self.add_object(Kind::Subnet, &id, call)
    }

    pub fn edit_subnet(&mut self, call: &Call) -> Reply {
        self.require_on_vnet(call, &["SDN.Allocate"])?;
        self.edit_object(Kind::Subnet, call)
    }

    pub fn remove_subnet(&mut self, call: &Call) -> Reply {
        self.require_on_vnet(call, &["SDN.Allocate"])?;
        self.remove_object(Kind::Subnet, call, None)
    }

    pub(super) fn require_on_vnet(&self, call: &Call, privileges: &[&str]) -> Result<(), Error> {
        let vnet = call.text("vnet");
        let zone = &self.sdn.get(Kind::Vnet, vnet)?["zone"];
        self.require_any(
            call.caller,
            &format!("/sdn/zones/{zone}/{vnet}"),
            privileges,
        )
    }

    fn add_object(&mut self, kind: Kind, id: &str, call: &Call) -> Reply {
        self.stage("create", kind, id, call, |proxmox| {
            if proxmox.sdn.get(kind, id).is_ok() {
                return Err(format!(
                    "sdn {} object ID '{id}' already defined",
                    kind.name()
                ));
            }
            let section_type = call.get("type").unwrap_or(kind.name());
            let blank = Section::from([("type".to_owned(), section_type.to_owned())]);
            proxmox.edited(kind, blank, call).map(Some)
        })
    }

    fn edit_object(&mut self, kind: Kind, call: &Call) -> Reply {
        let id = call.text(kind.name());
        self.stage("update", kind, id, call, |proxmox| {
            call.check_digest(&proxmox.sdn.digest(kind), ha::STALE)?;
            proxmox
                .edited(kind, proxmox.sdn.get(kind, id)?.clone(), call)
                .map(Some)
        })
    }

    fn remove_object(&mut self, kind: Kind, call: &Call, obstacle: Option<String>) -> Reply {
        let id = call.text(kind.name());
        self.stage("delete", kind, id, call, |proxmox| {
            proxmox.sdn.get(kind, id)?;
            obstacle.map_or(Ok(None), Err)
        })
    }

    fn edited(&self, kind: Kind, mut section: Section, call: &Call) -> Result<Section, String> {
        let (required, known) = keys_of(&section["type"], self.version);
        let is_foreign =
            |key: &&str| !known.contains(key) && !FRAMING.contains(key) && *key != kind.name();
        if let Some(key) = call.parameters.keys().map(String::as_str).find(is_foreign) {
            return Err(format!("unexpected property '{key}'"));
        }
        ha::edit(&mut section, call, &known, &required)?;
        Ok(section)
    }

    /// Under the lock, `change` gives the new section, or none to remove it.
    fn stage(
        &mut self,
        verb: &str,
        kind: Kind,
        id: &str,
        call: &Call,
        change: impl FnOnce(&Self) -> Result<Option<Section>, String>,
    ) -> Reply {
        let doing = format!("{verb} sdn {} object failed", kind.name());
        self.sdn.check_lock(call, &doing)?;
        let failed = |why| format!("{doing}: {why}");
        let key = (kind, id.to_owned());
        if let Some(section) = change(self).map_err(failed)? {
            let verdict = match kind {
                Kind::Zone => self.sdn.check_zone(id, &section),
                Kind::Vnet => self.sdn.check_vnet(id, &section),
                Kind::Subnet => self.sdn.check_subnet(id, &section),
            };
            verdict.map_err(failed)?;
            self.sdn.staged.insert(key, section);
        } else {
            self.sdn.staged.remove(&key);
        }
        self.sdn.is_persons |= call.caller == Caller::Root;
        Ok(Value::Null)
    }
}
