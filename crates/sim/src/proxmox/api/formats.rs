//! The named formats of parameter values.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::schema::is_among;
use super::validation::matches;
use crate::proxmox::property;

type Verdict = Result<(), String>;

pub const DRIVES: &str = "ide[4] scsi[31] virtio[16] sata[6] efidisk0 tpmstate0";
pub const DRIVES_AND_UNUSED: &str =
    "ide[4] scsi[31] virtio[16] sata[6] efidisk0 tpmstate0 unused[256]";

fn unless(fits: bool, why: impl FnOnce() -> String) -> Verdict {
    if fits { Ok(()) } else { Err(why()) }
}

fn looks_like(fits: bool, what: &str) -> Verdict {
    unless(fits, || format!("value does not look like a valid {what}"))
}

fn is_made_of(text: &str, extra: &str) -> bool {
    !text.is_empty()
        && text
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || extra.contains(letter))
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_label(text: &str) -> bool {
    is_made_of(text, "-") && !text.starts_with('-') && !text.ends_with('-')
}

fn is_identifier(text: &str, extra: &str) -> bool {
    text.len() >= 2
        && text.starts_with(|letter: char| letter.is_ascii_alphabetic())
        && is_made_of(text, extra)
}

/// No network is wider than /8.
fn is_network<Address: std::str::FromStr>(text: &str, bits: u8) -> bool {
    text.split_once('/').is_some_and(|(address, length)| {
        address.parse::<Address>().is_ok()
            && is_digits(length)
            && length
                .parse()
                .is_ok_and(|length| (8..=bits).contains(&length))
    })
}

pub fn vmid(text: &str) -> Verdict {
    looks_like(
        (3..=9).contains(&text.len()) && !text.starts_with('0') && is_digits(text),
        "VM ID",
    )
}

pub fn node(text: &str) -> Verdict {
    looks_like(is_label(text), "node name")
}

pub fn dns_name(text: &str) -> Verdict {
    looks_like(text.split('.').all(is_label), "DNS name")
}

pub fn config_id(id: &str) -> Verdict {
    unless(is_identifier(id, "_-"), || {
        format!("invalid configuration ID '{id}'")
    })
}

pub fn storage_id(id: &str) -> Verdict {
    unless(id.len() >= 2, || {
        format!("storage ID '{id}' cannot be shorter than 2 characters")
    })?;
    unless(
        is_identifier(id, "_-.") && !id.ends_with(['_', '-', '.']),
        || format!("storage ID '{id}' contains illegal characters"),
    )
}

/// `1`, a storage, or `source:target`.
pub fn storage_pair(pair: &str) -> Verdict {
    if pair == "1" {
        return Ok(());
    }
    pair.splitn(2, ':')
        .try_for_each(storage_id)
        .map_err(|why| format!("entry '{pair}' contains invalid ID - {why}"))
}

pub fn content(kind: &str) -> Verdict {
    unless(
        is_among(
            "images rootdir vztmpl iso backup snippets import none",
            kind,
        ),
        || format!("invalid content type '{kind}'"),
    )
}

pub fn volume_id(id: &str) -> Verdict {
    let fits = id
        .split_once(':')
        .is_some_and(|(storage, name)| storage_id(storage).is_ok() && !name.is_empty());
    unless(fits, || format!("unable to parse volume ID '{id}'"))
}

pub fn volume_or_path(text: &str) -> Verdict {
    if text.starts_with('/') {
        Ok(())
    } else {
        volume_id(text)
    }
}

pub fn drive_file(text: &str) -> Verdict {
    if matches!(text, "none" | "cdrom") {
        Ok(())
    } else {
        volume_or_path(text)
    }
}

pub fn disk_size(size: &str) -> Verdict {
    unless(property::parse_size(size).is_some(), || {
        format!("value does not look like a valid disk size: {size}")
    })
}

pub fn bridge_id(id: &str) -> Verdict {
    unless(is_made_of(id, "_-."), || {
        format!("invalid bridge ID '{id}'")
    })
}

pub fn pool_id(id: &str) -> Verdict {
    unless(id.split('/').count() <= 3, || {
        format!("pool name '{id}' nested too deeply (max levels = 3)")
    })?;
    unless(id.split('/').all(|part| is_made_of(part, "_-.")), || {
        format!("pool name '{id}' contains invalid characters")
    })
}

pub fn role_id(id: &str) -> Verdict {
    unless(is_made_of(id, "_-."), || {
        format!("role name '{id}' contains invalid characters")
    })
}

pub fn tag(tag: &str) -> Verdict {
    unless(
        is_made_of(tag, "_-+.") && !tag.starts_with(['-', '+', '.']),
        || "invalid characters in tag".to_owned(),
    )
}

pub fn url_encoded(text: &str) -> Verdict {
    unless(text.is_empty() || is_made_of(text, "-%_.!~*'()"), || {
        format!("invalid urlencoded string: {text}")
    })
}

pub fn task_status(status: &str) -> Verdict {
    unless(
        is_among("ok error warning unknown", &status.to_lowercase()),
        || format!("invalid status '{status}'"),
    )
}

pub fn mail_address(text: &str) -> Verdict {
    looks_like(
        matches(
            r"[\w+~-]+(\.[\w+~-]+)*(@[a-zA-Z0-9-]+(\.[a-zA-Z0-9-]+)*)?",
            text,
        ),
        "email address or user name",
    )
}

pub fn ip(text: &str) -> Verdict {
    looks_like(text.parse::<IpAddr>().is_ok(), "IP address")
}

pub fn ipv4(text: &str) -> Verdict {
    looks_like(text.parse::<Ipv4Addr>().is_ok(), "IPv4 address")
}

pub fn ipv6(text: &str) -> Verdict {
    looks_like(text.parse::<Ipv6Addr>().is_ok(), "IPv6 address")
}

pub fn address(text: &str) -> Verdict {
    unless(ip(text).is_ok() || dns_name(text).is_ok(), || {
        format!("value does not look like a valid address: {text}")
    })
}

pub fn cidr(text: &str) -> Verdict {
    looks_like(
        is_network::<Ipv4Addr>(text, 32) || is_network::<Ipv6Addr>(text, 128),
        "CIDR network",
    )
}

pub fn ipv4_config(text: &str) -> Verdict {
    looks_like(
        matches!(text, "dhcp" | "manual") || is_network::<Ipv4Addr>(text, 32),
        "ipv4 network configuration",
    )
}

pub fn ipv6_config(text: &str) -> Verdict {
    looks_like(
        matches!(text, "auto" | "dhcp" | "manual") || is_network::<Ipv6Addr>(text, 128),
        "ipv6 network configuration",
    )
}

pub fn mac(text: &str) -> Verdict {
    looks_like(
        matches("(?i)[0-9a-f][02468ace](:[0-9a-f]{2}){5}", text),
        "unicast MAC address",
    )
}

pub fn ha_resource(sid: &str) -> Verdict {
    looks_like(matches(r"[a-z]+:\S+", sid), "ha resource id")
}

pub fn ha_resource_or_vmid(sid: &str) -> Verdict {
    if is_digits(sid) {
        Ok(())
    } else {
        ha_resource(sid)
    }
}

pub fn ha_node(text: &str) -> Verdict {
    let (node, priority) = text.split_once(':').unwrap_or((text, "0"));
    looks_like(is_label(node) && is_digits(priority), "ha node")
}

fn sdn_id(kind: &str, id: &str) -> Verdict {
    unless(is_identifier(id, ""), || {
        format!("{kind} ID '{id}' contains illegal characters")
    })?;
    unless(id.len() <= 8, || {
        format!("{kind} ID '{id}' can't be more length than 8 characters")
    })
}

pub fn zone_id(id: &str) -> Verdict {
    sdn_id("zone", id)
}

pub fn vnet_id(id: &str) -> Verdict {
    sdn_id("vnet", id)
}

/// A network, or `zone-address-length`.
pub fn subnet_id(id: &str) -> Verdict {
    match id.split_once('-') {
        Some((_, network)) if !id.contains('/') => cidr(&network.replacen('-', "/", 1)),
        _ => cidr(id),
    }
}

pub fn route_target(text: &str) -> Verdict {
    let is_half = |half: &str| is_digits(half) && half.parse::<u32>().is_ok();
    looks_like(
        text.split_once(':')
            .is_some_and(|(asn, id)| is_half(asn) && is_half(id)),
        "bgp route-target",
    )
}

/// Perl takes `0` for no value at all, though `order=0` will do.
pub fn startup(text: &str) -> Verdict {
    let is_part = |part: &str| {
        let number = ["order=", "up=", "down="]
            .iter()
            .find_map(|key| part.strip_prefix(key));
        part.trim().is_empty() || is_digits(number.unwrap_or(part))
    };
    unless(
        !matches!(text, "" | "0") && text.split(',').all(is_part),
        || "unable to parse startup options".to_owned(),
    )
}

pub fn hotplug(text: &str) -> Verdict {
    if matches!(text, "0" | "1") {
        return Ok(());
    }
    property::list(text).try_for_each(|feature| {
        unless(
            is_among("network disk cpu memory usb cloudinit", feature),
            || format!("invalid hotplug feature '{feature}'"),
        )
    })
}

pub fn boot_device(key: &str) -> Verdict {
    let bootable = "ide[4] scsi[31] virtio[16] sata[6] net[32] usb[14] hostpci[16]";
    unless(is_among(bootable, key), || {
        format!("invalid boot device '{key}'")
    })
}

pub fn boot_disk(key: &str) -> Verdict {
    unless(is_among(DRIVES, key), || {
        format!("invalid boot disk '{key}'")
    })
}

pub fn cpu_set(text: &str) -> Verdict {
    let is_range = |part: &str| {
        let (first, last) = part
            .trim()
            .split_once('-')
            .unwrap_or((part.trim(), part.trim()));
        is_digits(first) && is_digits(last) && first.parse::<u64>().ok() <= last.parse().ok()
    };
    unless(text.split_terminator(',').all(is_range), || {
        "unable to parse cpuset option".to_owned()
    })
}

pub fn address_bits(text: &str) -> Verdict {
    let fits = text == "host"
        || is_digits(text)
            && text.len() <= 2
            && text.parse().is_ok_and(|bits: u8| (8..=64).contains(&bits));
    unless(fits, || {
        "value must be an integer between 8 and 64 or 'host'".to_owned()
    })
}
