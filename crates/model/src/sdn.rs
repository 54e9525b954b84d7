//! Proxmox's software-defined networks, as Git wants them and as they are applied and staged.

use std::collections::BTreeMap;
use std::fmt;

use ipnet::IpNet;

/// In the order in which they can be made.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum SdnId {
    Controller(String),
    Zone(String),
    Vnet(String),
    Subnet { vnet: String, cidr: IpNet },
}

/// Under Proxmox's names. Lists are sorted.
pub type SdnFields = BTreeMap<String, String>;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Sdn(pub BTreeMap<SdnId, SdnFields>);

#[derive(Debug, Clone, Default)]
pub struct LiveSdn {
    pub objects: BTreeMap<SdnId, SdnObject>,
    /// Hosts with staged edits of their own interfaces, which applying the SDN would activate too.
    pub edited_hosts: Vec<String>,
    /// Each kind of routing object that has staged edits, such as "a fabric". kedge makes none.
    pub staged_routing: Vec<&'static str>,
    /// The journal has a token of the lock.
    pub has_token: bool,
}

#[derive(Debug, Clone, Default)]
pub struct SdnObject {
    pub applied: Option<SdnFields>,
    /// What the next apply makes of it.
    pub staged: Option<SdnFields>,
    pub is_pending: bool,
}

/// Why each VNet on a host is not up, or None if it is. By host, then by VNet.
pub type VnetStates = BTreeMap<String, BTreeMap<String, Option<String>>>;

/// The declared fields that `live` lacks. A switch that is off may be left out.
pub fn unmet<'a>(
    wanted: &'a SdnFields,
    live: &'a SdnFields,
) -> impl Iterator<Item = (&'a String, &'a String)> {
    wanted
        .iter()
        .filter(|(key, value)| live.get(*key).map_or("0", String::as_str) != *value)
}

impl Sdn {
    pub fn zone_of(&self, vnet: &str) -> Option<&str> {
        self.0
            .get(&SdnId::Vnet(vnet.to_owned()))?
            .get("zone")
            .map(String::as_str)
    }

    /// A field of the zone that a bridge is in, if Git declares both.
    pub fn zone_field(&self, bridge: &str, field: &str) -> Option<&str> {
        self.0
            .get(&SdnId::Zone(self.zone_of(bridge)?.to_owned()))?
            .get(field)
            .map(String::as_str)
    }
}

impl LiveSdn {
    pub fn applied(&self, id: &SdnId) -> Option<&SdnFields> {
        self.objects.get(id)?.applied.as_ref()
    }

    /// What an apply would bring in besides `wanted`. An edit that is staged just as Git wants it
    /// counts as kedge's.
    pub fn foreign_edits(&self, wanted: &Sdn) -> Vec<String> {
        let is_wanted = |id: &SdnId, object: &SdnObject| {
            let Some((wanted, staged)) = wanted.0.get(id).zip(object.staged.as_ref()) else {
                return false;
            };
            let keeps_the_rest = |applied: &SdnFields| {
                let mut keys = applied.keys().chain(staged.keys());
                keys.all(|key| wanted.contains_key(key) || applied.get(key) == staged.get(key))
            };
            unmet(wanted, staged).next().is_none()
                && object.applied.as_ref().is_none_or(keeps_the_rest)
        };
        let objects = self
            .objects
            .iter()
            .filter(|(id, object)| object.is_pending && !is_wanted(id, object));
        let hosts = self
            .edited_hosts
            .iter()
            .map(|host| format!("the network of {host}"));
        let hosts = hosts.chain(self.staged_routing.iter().map(ToString::to_string));
        objects.map(|(id, _)| id.to_string()).chain(hosts).collect()
    }
}

impl fmt::Display for SdnId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Controller(name) => write!(f, "controller {name}"),
            Self::Zone(name) => write!(f, "zone {name}"),
            Self::Vnet(name) => write!(f, "vnet {name}"),
            Self::Subnet { vnet, cidr } => write!(f, "subnet {cidr} of {vnet}"),
        }
    }
}
