//! A Proxmox's `sdn`, checked as far as Proxmox would check it.

use std::collections::BTreeMap;

use ipnet::IpNet;

use super::format::{self, ZoneKind};
use super::{Diagnostics, Source};
use kedge_base::problem::Problem;
use kedge_model::{Sdn, SdnFields, SdnId, sorted_list};

/// `source` is the `sdn` key.
pub fn read(file: &format::Sdn, source: &Source, diagnostics: &mut Diagnostics) -> Sdn {
    let mut objects = BTreeMap::new();
    let mut tags = BTreeMap::new();
    for (name, entry) in &file.zones {
        if let Some(fields) = diagnostics.take(zone(name, entry, source)) {
            objects.insert(SdnId::Zone(name.clone()), fields);
        }
    }
    for (name, entry) in &file.vnets {
        let kind = file.zones.get(&entry.zone).map(|zone| zone.kind);
        if let Some(fields) = diagnostics.take(vnet(name, entry, kind, source)) {
            objects.insert(SdnId::Vnet(name.clone()), fields);
        }
        // A VXLAN's number is unique across zones.
        let space = if kind == Some(ZoneKind::Vxlan) {
            ""
        } else {
            &entry.zone
        };
        if let Some(other) = entry.tag.and_then(|tag| tags.insert((space, tag.0), name)) {
            diagnostics
                .add(source.problem(&["vnets", name, "tag"], format!("{other} has this tag too")));
        }
        for (cidr, entry) in &entry.subnets {
            let problem =
                |message: &str| source.problem(&["vnets", name, "subnets", cidr], message);
            let subnet = subnet(cidr, entry).map_err(problem);
            if let Some((cidr, fields)) = diagnostics.take(subnet) {
                objects.insert(
                    SdnId::Subnet {
                        vnet: name.clone(),
                        cidr,
                    },
                    fields,
                );
            }
        }
    }
    Sdn(objects)
}

fn is_id(name: &str) -> bool {
    (2..=8).contains(&name.len())
        && name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

const ID_RULE: &str = "Proxmox takes 2 to 8 letters and digits, a letter first";

fn fields<const N: usize>(values: [(&str, Option<String>); N]) -> SdnFields {
    values
        .into_iter()
        .filter_map(|(key, value)| Some((key.to_owned(), value?)))
        .collect()
}

fn list(items: impl Iterator<Item = String>) -> Option<String> {
    Some(sorted_list(&items.collect::<Vec<_>>().join(","))).filter(|list| !list.is_empty())
}

fn boolean(value: Option<bool>) -> Option<String> {
    value.map(|on| u8::from(on).to_string())
}

fn zone(name: &str, entry: &format::Zone, source: &Source) -> Result<SdnFields, Problem> {
    let problem = |message| source.problem(&["zones", name], message);
    if !is_id(name) {
        return Err(problem(ID_RULE));
    }
    if (entry.kind == ZoneKind::Vlan) != entry.bridge.is_some() {
        return Err(problem("a VLAN zone, and no other, has a `bridge`"));
    }
    if (entry.kind == ZoneKind::Vxlan) == entry.peers.is_empty() {
        return Err(problem("a VXLAN zone, and no other, has `peers`"));
    }
    let kind = match entry.kind {
        ZoneKind::Simple => "simple",
        ZoneKind::Vlan => "vlan",
        ZoneKind::Vxlan => "vxlan",
    };
    Ok(fields([
        ("type", Some(kind.into())),
        ("bridge", entry.bridge.clone().map(|bridge| bridge.0)),
        ("peers", list(entry.peers.iter().map(ToString::to_string))),
        ("mtu", entry.mtu.map(|mtu| mtu.0.to_string())),
        ("nodes", list(entry.hosts.iter().map(|host| host.0.clone()))),
    ]))
}

/// `kind` is unknown for a zone that someone else keeps.
fn vnet(
    name: &str,
    entry: &format::Vnet,
    kind: Option<ZoneKind>,
    source: &Source,
) -> Result<SdnFields, Problem> {
    let is_alias = |alias: &String| {
        (1..=256).contains(&alias.len())
            && alias
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || " ()-_.".contains(c))
    };
    let error = match (kind, entry.tag) {
        _ if !is_id(name) || !is_id(&entry.zone) => Some(ID_RULE),
        _ if !entry.alias.iter().all(is_alias) => {
            Some("an alias has letters, digits, spaces and `()-_.`")
        }
        (Some(ZoneKind::Simple), Some(_)) => Some("a VNet of a simple zone has no `tag`"),
        (Some(ZoneKind::Vlan | ZoneKind::Vxlan), None) => {
            Some("a VNet of a VLAN or VXLAN zone needs a `tag`")
        }
        (Some(ZoneKind::Vlan), Some(tag)) if tag.0 > 4094 => Some("a VLAN's tag is at most 4094"),
        _ if entry.vlan_aware == Some(true) && !entry.subnets.is_empty() => {
            Some("a VLAN-aware VNet has no subnets")
        }
        _ => None,
    };
    if let Some(message) = error {
        return Err(source.problem(&["vnets", name], message));
    }
    Ok(fields([
        ("zone", Some(entry.zone.clone())),
        ("tag", entry.tag.map(|tag| tag.0.to_string())),
        (
            "alias",
            entry.alias.as_ref().map(|alias| alias.trim().to_owned()),
        ),
        ("vlanaware", boolean(entry.vlan_aware)),
    ]))
}

fn subnet(cidr: &str, entry: &format::Subnet) -> Result<(IpNet, SdnFields), &'static str> {
    let cidr: IpNet = cidr
        .parse()
        .map_err(|_| "expected a subnet, such as 192.0.2.0/24")?;
    if entry
        .gateway
        .is_some_and(|gateway| !cidr.contains(&gateway))
    {
        return Err("the gateway is outside the subnet");
    }
    Ok((
        cidr.trunc(),
        fields([
            ("gateway", entry.gateway.map(|ip| ip.to_string())),
            ("snat", boolean(entry.snat)),
        ]),
    ))
}
