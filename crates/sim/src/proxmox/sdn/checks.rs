//! What a zone, VNet or subnet must agree with among the others.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Kind, Sdn};
use crate::proxmox::{Section, property};

/// Inside the SDN's lock, a parameter's exception is flattened into text, and so comes as a 500.
pub fn refusal(field: &str, why: impl std::fmt::Display) -> String {
    format!("400 Parameter verification failed.\n{field}: {why}")
}

impl Sdn {
    /// The cluster has no DNS server or controller, and no IPAM but the built-in one.
    pub(super) fn check_zone(&self, id: &str, zone: &Section) -> Result<(), String> {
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
            "vxlan" if zone.contains_key("peers") == zone.contains_key("fabric") => {
                let why = "must have exactly one of peers / fabric defined";
                Err(refusal("fabric", format!("{why}\npeers: {why}")))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn check_vnet(&self, id: &str, vnet: &Section) -> Result<(), String> {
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

    pub(super) fn check_subnet(&self, id: &str, subnet: &Section) -> Result<(), String> {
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
