//! The keys of `kedge.yaml` and `clusters/NAME.yaml`.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use ipnet::Ipv4Net;
use serde::Deserialize;

use crate::model::{Mode, Role, VmId};

/// A key that has several shapes, and is read from the document itself.
pub type Shaped = Option<serde::de::IgnoredAny>;

macro_rules! keys {
    ($($(#[$meta:meta])* pub struct $name:ident $fields:tt)*) => {$(
        $(#[$meta])*
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase", deny_unknown_fields)]
        pub struct $name $fields
    )*};
}
pub(super) use keys;

keys! {
    pub struct Site {
        #[serde(rename = "format")]
        pub _format: u32,
        pub site: Label,
        pub proxmox: BTreeMap<String, Proxmox>,
        pub image_factory: Option<String>,
    }

    pub struct Proxmox {
        pub endpoints: Vec<String>,
        pub token: Secret,
        pub ca: Option<String>,
        #[serde(default)]
        pub fingerprints: Vec<String>,
        #[serde(rename = "tunnel")]
        pub _tunnel: Shaped,
        #[serde(rename = "imageStorage")]
        pub _image_storage: Shaped,
        #[serde(rename = "sdn")]
        pub _sdn: Shaped,
        #[serde(rename = "vms")]
        pub _vms: Shaped,
    }

    pub struct Secret {
        pub secret: String,
        pub file: Option<String>,
    }

    pub struct Cluster {
        pub proxmox: Option<String>,
        pub talos: Talos,
        #[serde(rename = "kubernetes")]
        pub _kubernetes: Kubernetes,
        pub network: Network,
        #[serde(default)]
        pub vm: Vm,
        #[serde(default)]
        pub ha: bool,
        pub nodes: BTreeMap<String, Node>,
        #[serde(default)]
        pub components: Vec<String>,
        #[serde(default)]
        pub policy: Policy,
    }

    pub struct Talos {
        #[serde(rename = "version")]
        pub _version: Shaped,
        #[serde(rename = "contract")]
        pub _contract: Shaped,
        pub secrets: Option<String>,
        #[serde(rename = "schematic")]
        pub _schematic: Shaped,
        #[serde(rename = "patches")]
        pub _patches: Option<Patches>,
        pub install_disk: Option<String>,
    }

    pub struct Patches {
        #[serde(rename = "all")]
        pub _all: Shaped,
        #[serde(rename = "controlplane")]
        pub _controlplane: Shaped,
        #[serde(rename = "worker")]
        pub _worker: Shaped,
    }

    pub struct Kubernetes {
        #[serde(rename = "version")]
        pub _version: Shaped,
    }

    pub struct Network {
        pub bridge: Word,
        pub subnet: Ipv4Net,
        pub gateway: Ipv4Addr,
        pub vip: Option<Ipv4Addr>,
        #[serde(default)]
        pub dns: Vec<Ipv4Addr>,
    }

    #[derive(Default)]
    pub struct Vm {
        pub template: Option<VmId>,
        pub storage: Option<Word>,
        pub cpu: Option<String>,
        pub cores: Option<std::num::NonZeroU16>,
        pub memory: Option<Size<20>>,
        pub disk: Option<Size<30>>,
        pub onboot: Option<bool>,
        pub tags: Option<Vec<Word>>,
    }

    pub struct Node {
        pub role: Role,
        pub host: Word,
        pub ip: Ipv4Addr,
        pub vmid: VmId,
        #[serde(default)]
        pub vm: Vm,
        #[serde(rename = "patches")]
        pub _patches: Shaped,
        #[serde(rename = "schematic")]
        pub _schematic: Shaped,
        pub config: Option<String>,
    }

    #[derive(Default)]
    pub struct Policy {
        #[serde(rename = "mode")]
        pub _mode: Shaped,
        pub window: Option<Window>,
        pub grace: Option<Span>,
        pub settle: Option<Span>,
        pub drain_timeout: Option<Span>,
        pub health_timeout: Option<Span>,
        pub approve: Option<Approve>,
        #[serde(default)]
        pub allow_downtime: bool,
        pub upgrades: Option<Upgrades>,
        #[serde(default)]
        pub checks: Vec<Check>,
        #[serde(default)]
        pub snapshots: Snapshots,
    }

    pub struct Modes {
        pub proxmox: Option<Mode>,
        pub talos: Option<Mode>,
        pub components: Option<Mode>,
    }

    pub struct Window {
        pub start: String,
        pub duration: Span,
        pub timezone: Option<String>,
    }

    pub struct Check {
        pub api_version: String,
        pub kind: String,
        pub namespace: Option<String>,
        pub name: Option<String>,
        pub condition: Option<String>,
        pub field: Option<String>,
        pub equals: Option<String>,
        pub timeout: Option<Span>,
    }

    #[derive(Default)]
    pub struct Snapshots {
        pub schedule: Option<String>,
        pub timezone: Option<String>,
        pub keep: Option<std::num::NonZeroU16>,
        #[serde(default)]
        pub recipients: Vec<String>,
    }
}

/// The least impact that waits for `kedge approve`.
#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Approve {
    Destructive,
    Disruptive,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Upgrades {
    Kedge,
    External,
}

/// A DNS label in lower case.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Label(pub String);

impl TryFrom<String> for Label {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let allowed = text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        let valid = allowed && (1..=63).contains(&text.len()) && !text.starts_with('-') && !text.ends_with('-');
        valid.then_some(Self(text)).ok_or("a name has up to 63 lower-case letters, digits and inner hyphens")
    }
}

/// The name of something in Proxmox, which goes into URLs and option strings.
#[derive(Deserialize, Clone)]
#[serde(try_from = "String")]
pub struct Word(pub String);

impl TryFrom<String> for Word {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let allowed = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        let valid = allowed && !text.is_empty() && !text.starts_with(['-', '.']);
        valid.then_some(Self(text)).ok_or("expected one word of letters, digits, `-`, `_` and `.`")
    }
}

#[derive(Debug, Deserialize, Clone, Copy)]
#[serde(try_from = "String")]
pub struct Span(pub Duration);

impl TryFrom<String> for Span {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let span =
            humantime::parse_duration(&text).map_err(|_| "expected a duration with its unit, such as 90s or 3h")?;
        (span.as_secs() <= 366 * 86_400).then_some(Self(span)).ok_or("a duration is at most a year")
    }
}

/// A number of units of 2^SHIFT bytes, given bare or with a binary unit. As in Proxmox, `G` and `GB` are binary too.
#[derive(Deserialize, Clone, Copy)]
#[serde(try_from = "String")]
pub struct Size<const SHIFT: u32>(pub u64);

impl<const SHIFT: u32> TryFrom<String> for Size<SHIFT> {
    type Error = String;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let shift = match unit.to_lowercase().trim_end_matches('b').trim_end_matches('i') {
            "" if unit.is_empty() => Some(SHIFT),
            "m" => Some(20),
            "g" => Some(30),
            "t" => Some(40),
            _ => None,
        };
        let number = number.trim().parse::<f64>().ok();
        let units = number.zip(shift).map(|(number, shift)| number * 2f64.powi(shift as i32 - SHIFT as i32));
        let unit = if SHIFT == 20 { "MiB" } else { "GiB" };
        (units.filter(|units| units.fract() == 0.0 && (1.0..1e9).contains(units)).map(|units| Self(units as u64)))
            .ok_or_else(|| format!("expected a whole number of {unit}, or a size such as 8GiB"))
    }
}
