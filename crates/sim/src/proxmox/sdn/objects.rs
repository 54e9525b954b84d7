//! Staging zones, VNets and subnets.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

use super::{Kind, Sdn};
use crate::Pve;
use crate::proxmox::access::Caller;
use crate::proxmox::api::{Call, Error, Reply};
use crate::proxmox::{Proxmox, Section, ha, property};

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

/// Inside the SDN's lock, a parameter's exception is flattened into text, and so comes as a 500.
fn refusal(field: &str, why: impl std::fmt::Display) -> String {
    format!("400 Parameter verification failed.\n{field}: {why}")
}

impl Sdn {
    /// Each kind has a file of its own.
    pub(super) fn digest(&self, kind: Kind) -> String {
        ha::digest(&Vec::from_iter(self.all(kind)))
    }

    fn all(&self, kind: Kind) -> impl Iterator<Item = (&str, &Section)> {
        let of_kind = self.staged.iter().filter(move |((own, _), _)| *own == kind);
        of_kind.map(|((_, id), section)| (id.as_str(), section))
    }

    fn get(&self, kind: Kind, id: &str) -> Result<&Section, String> {
        self.staged
            .get(&(kind, id.to_owned()))
            .ok_or_else(|| kind.missing(id))
    }

    fn has_subnets(&self, vnet: &str) -> bool {
        self.all(Kind::Subnet)
            .any(|(_, subnet)| subnet["vnet"] == vnet)
    }

    /// The cluster has no DNS server or controller, and no IPAM but the built-in one.
    fn check_zone(&self, id: &str, zone: &Section) -> Result<(), String> {
        if let Some((key, server)) = ["dns", "reversedns"]
            .iter()
            .find_map(|key| zone.get_key_value(*key))
        {
            return Err(refusal(key, format!("{server} don't exist")));
        }
        if zone.contains_key("dnszone") {
            return Err(refusal("dnszone", "missing dns server"));
        }
        if let Some(ipam) = zone.get("ipam").filter(|ipam| *ipam != "pve") {
            return Err(refusal("ipam", format!("{ipam} not existing")));
        }
        let changes_ipam = self
            .get(Kind::Zone, id)
            .is_ok_and(|old| old.get("ipam") != zone.get("ipam"));
        if changes_ipam
            && self
                .all(Kind::Subnet)
                .any(|(subnet, _)| subnet.starts_with(&format!("{id}-")))
        {
            return Err(refusal(
                "ipam",
                "can't change ipam if a subnet is already defined in this zone",
            ));
        }
        match zone["type"].as_str() {
            "evpn" => Err(format!("controller {} don't exist", zone["controller"])),
            "vxlan" if zone.contains_key("peers") == zone.contains_key("fabric") => Err(refusal(
                "peers",
                "must have exactly one of peers / fabric defined",
            )),
            _ => Ok(()),
        }
    }

    fn check_vnet(&self, id: &str, vnet: &Section) -> Result<(), String> {
        let zone = &vnet["zone"];
        if self.has_subnets(id) && self.get(Kind::Vnet, id)?["zone"] != *zone {
            return Err(refusal("zone", "can't change zone if subnets exist"));
        }
        let type_of = |zone: &str| {
            self.get(Kind::Zone, zone)
                .ok()
                .map(|zone| zone["type"].as_str())
        };
        let kind = type_of(zone).ok_or("cannot lookup undefined type!")?;
        let tag = vnet.get("tag");
        let most = if kind == "vxlan" { 16_777_216 } else { 4096 };
        let rival = self.all(Kind::Vnet).find(|(other_id, other)| {
            let shares_tags =
                other["zone"] == *zone || kind == "vxlan" && type_of(&other["zone"]) == Some(kind);
            *other_id != id && other.get("tag") == tag && shares_tags
        });
        let why = match (kind, tag, rival) {
            ("simple", Some(_), _) => Some("vlan tag is not allowed on simple zone".to_owned()),
            ("simple" | "faucet", ..) => None,
            ("vlan" | "vxlan", None, _) => Some(format!("missing {kind} tag")),
            (_, Some(tag), _) if !tag.parse().is_ok_and(|tag: i64| tag <= most) => {
                Some(format!("{kind} tag max value is {most}"))
            }
            ("vxlan", Some(tag), Some((other, vnet))) => Some(format!(
                "vxlan tag {tag} already exist in vnet {other} in zone {} ",
                vnet["zone"]
            )),
            (_, Some(tag), Some((other, _))) => {
                Some(format!("tag {tag} already exist in vnet {other}"))
            }
            (_, None, Some((other, _))) => Some(format!(
                "tag-less vnet already exists in zone {zone} vnet {other}"
            )),
            _ => None,
        };
        if let Some(why) = why {
            return Err(refusal("tag", why));
        }
        if property::is_on(vnet, "vlanaware") && self.has_subnets(id) {
            return Err(refusal(
                "vlanaware",
                "vlanaware vnet is not compatible with subnets",
            ));
        }
        Ok(())
    }

    fn check_subnet(&self, id: &str, subnet: &Section) -> Result<(), String> {
        if property::is_on(self.get(Kind::Vnet, &subnet["vnet"])?, "vlanaware") {
            return Err(refusal(
                "vnet",
                "you can't add a subnet on a vlanaware vnet",
            ));
        }
        let cidr = id.split_once('-').unwrap_or_default().1.replace('-', "/");
        let network: IpNet = cidr.parse().map_err(|_| format!("invalid subnet {cidr}"))?;
        let inside = |address: &str| {
            address
                .parse::<IpAddr>()
                .ok()
                .filter(|address| network.contains(address))
        };
        let is_point_to_point = matches!(network, IpNet::V4(_)) && network.prefix_len() == 32;
        if let Some(gateway) = subnet.get("gateway")
            && inside(gateway).is_none()
            && !is_point_to_point
        {
            return Err(refusal(
                "gateway",
                format!("{gateway} is not in subnet {cidr}"),
            ));
        }
        let mut taken = Vec::new();
        for range in subnet
            .get("dhcp-range")
            .into_iter()
            .flat_map(|ranges| ranges.split('\0'))
        {
            let range = property::parse(range, "");
            let end = |key: &str| {
                inside(&range[key]).ok_or_else(|| {
                    refusal(
                        "dhcp-range",
                        format!("{key} {} is not in subnet {cidr}", range[key]),
                    )
                })
            };
            let (first, last) = (end("start-address")?, end("end-address")?);
            if first > last {
                return Err(refusal(
                    "dhcp-range",
                    format!("start-address {first} must be smaller than end-address {last}"),
                ));
            }
            if taken
                .iter()
                .any(|(start, end)| first <= *end && *start <= last)
            {
                return Err(refusal("dhcp-range", "dhcp ranges must not overlap"));
            }
            taken.push((first, last));
        }
        Ok(())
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
