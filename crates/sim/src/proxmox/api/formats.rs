//! The named formats of parameter values.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{Ipv4Net, Ipv6Net};

use super::schema::Format;
use crate::proxmox::{ha, property};

pub const VMID: Format = Format("VM ID", is_vmid);
pub const NODE: Format = Format("node name", is_label);
pub const DNS_NAME: Format = Format("DNS name", |name| name.split('.').all(is_label));
pub const CONFIG_ID: Format = Format("configuration ID", |id| is_identifier(id, "_-"));
pub const STORAGE_ID: Format = Format("storage ID", |id| is_identifier(id, "_-."));
pub const BRIDGE_ID: Format = Format("bridge name", |name| is_made_of(name, "_-."));
pub const TAG: Format = Format("tag", |tag| {
    is_made_of(tag, "_-+.") && !tag.starts_with(['-', '+', '.'])
});
pub const SIZE: Format = Format("disk size", |size| property::parse_size(size).is_some());
pub const NEW_SIZE: Format = Format("disk size", |size| {
    SIZE.1(size.strip_prefix('+').unwrap_or(size))
});
pub const URL_ENCODED: Format = Format("urlencoded string", |text| {
    text.is_empty() || is_made_of(text, "-%_.!~*'()")
});
pub const ADDRESS: Format = Format("address", |text| {
    text.parse::<IpAddr>().is_ok() || DNS_NAME.1(text)
});
pub const SDN_ID: Format = Format("SDN ID", |id| id.len() <= 8 && is_identifier(id, ""));
pub const IP: Format = Format("IP address", |text| text.parse::<IpAddr>().is_ok());
pub const IPV4: Format = Format("IPv4 address", |text| text.parse::<Ipv4Addr>().is_ok());
pub const IPV6: Format = Format("IPv6 address", |text| text.parse::<Ipv6Addr>().is_ok());
pub const IPV4_CONFIG: Format = Format("IPv4 network configuration", |ip| {
    ip == "dhcp" || ip.parse::<Ipv4Net>().is_ok()
});
pub const IPV6_CONFIG: Format = Format("IPv6 network configuration", |ip| {
    matches!(ip, "dhcp" | "auto") || ip.parse::<Ipv6Net>().is_ok()
});
pub const MAC: Format = Format("unicast MAC address", is_unicast_mac);
pub const UUID: Format = Format("UUID", |text| {
    text.split('-')
        .map(hex_digits)
        .eq([8, 4, 4, 4, 12].map(Some))
});
pub const VOLUME: Format = Format("volume ID", |id| {
    let named = id
        .split_once(':')
        .is_some_and(|(storage, name)| STORAGE_ID.1(storage) && !name.is_empty());
    named || matches!(id, "none" | "cdrom") || id.starts_with('/')
});
pub const HA_RESOURCE: Format = Format("HA resource ID", |sid| {
    sid.starts_with("vm:") && ha::vmid_of(sid).is_some()
});
pub const HA_RESOURCE_OR_VMID: Format = Format("HA resource ID", |sid| ha::vmid_of(sid).is_some());
pub const HA_NODE: Format = Format("HA node", |text| match text.split_once(':') {
    Some((node, priority)) => is_label(node) && priority.parse::<u32>().is_ok(),
    None => is_label(text),
});

fn is_vmid(text: &str) -> bool {
    (3..=9).contains(&text.len())
        && !text.starts_with('0')
        && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_made_of(text: &str, extra: &str) -> bool {
    !text.is_empty()
        && text
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || extra.contains(letter))
}

fn is_label(text: &str) -> bool {
    is_made_of(text, "-") && !text.starts_with('-') && !text.ends_with('-')
}

fn is_identifier(text: &str, extra: &str) -> bool {
    text.len() >= 2
        && text.starts_with(|letter: char| letter.is_ascii_alphabetic())
        && is_made_of(text, extra)
}

fn hex_digits(text: &str) -> Option<usize> {
    text.bytes()
        .all(|byte| byte.is_ascii_hexdigit())
        .then_some(text.len())
}

fn is_unicast_mac(text: &str) -> bool {
    text.split(':').map(hex_digits).eq([Some(2); 6])
        && u8::from_str_radix(&text[..2], 16).is_ok_and(|n| n & 1 == 0)
}
