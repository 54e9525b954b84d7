//! Listing and staging zones, VNets and subnets.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::{Value, json};

use super::Kind;
use crate::proxmox::access::Caller;
use crate::proxmox::api::{Call, Error, Reply, Rows, merged};
use crate::proxmox::{Proxmox, Section, property};

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Zone => "zone",
            Self::Vnet => "vnet",
            Self::Subnet => "subnet",
        }
    }

    fn keys(self) -> &'static [&'static str] {
        match self {
            Self::Zone => &["type", "bridge", "peers", "mtu", "nodes", "ipam"],
            Self::Vnet => &["zone", "tag", "alias", "vlanaware"],
            Self::Subnet => &["type", "vnet", "gateway", "snat"],
        }
    }
}

fn shown(section: &Section) -> Value {
    let value = |(key, value): (&String, &String)| match value.parse::<u64>() {
        Ok(number) if key != "alias" => (key.clone(), json!(number)),
        _ => (key.clone(), json!(value)),
    };
    section
        .iter()
        .map(value)
        .collect::<serde_json::Map<_, _>>()
        .into()
}

/// The applied values, and under `pending` those that differ. `type` and `vnet` always stand at the
/// top.
fn with_pending(running: Option<&Section>, staged: Option<&Section>) -> Value {
    let (state, old, new) = match (running, staged) {
        (Some(old), Some(new)) if old == new => return shown(old),
        (Some(old), None) => return merged(shown(old), json!({"state": "deleted", "pending": {}})),
        (Some(old), Some(new)) => ("changed", old.clone(), new.clone()),
        (None, new) => ("new", Section::new(), new.cloned().unwrap_or_default()),
    };
    let (top, mut pending): (Section, Section) = new
        .clone()
        .into_iter()
        .partition(|(key, _)| key == "type" || key == "vnet");
    pending.retain(|key, value| old.get(key) != Some(value));
    pending.extend(
        old.keys()
            .filter(|key| !new.contains_key(*key))
            .map(|key| (key.clone(), "deleted".to_owned())),
    );
    merged(
        merged(shown(&old), shown(&top)),
        json!({"state": state, "pending": shown(&pending)}),
    )
}

impl Proxmox {
    pub fn list_zones(&self, call: &Call) -> Rows {
        Ok(self.sdn_rows(Kind::Zone, call))
    }

    pub fn list_vnets(&self, call: &Call) -> Rows {
        Ok(self.sdn_rows(Kind::Vnet, call))
    }

    /// No zone type here has a controller.
    pub fn list_controllers(&self, _: &Call) -> Rows {
        Ok(Vec::new())
    }

    pub fn list_subnets(&self, call: &Call) -> Rows {
        self.staged(Kind::Vnet, call.text("vnet"))?;
        self.require(call.caller, "/sdn", "SDN.Audit")
            .or_else(|_| self.require(call.caller, "/sdn", "SDN.Allocate"))?;
        let derived = |row: Value| {
            let id = row["subnet"].as_str().unwrap_or_default().to_owned();
            let [zone, network, mask] =
                <[_; 3]>::try_from(Vec::from_iter(id.split('-'))).unwrap_or_default();
            merged(
                row,
                json!({"id": id, "zone": zone, "network": network, "mask": mask, "cidr": format!("{network}/{mask}"), "dhcp-range": []}),
            )
        };
        Ok(self
            .sdn_rows(Kind::Subnet, call)
            .into_iter()
            .filter(|row| row["vnet"] == call.text("vnet"))
            .map(derived)
            .collect())
    }

    /// A plain list shows what is staged, as if it were applied.
    fn sdn_rows(&self, kind: Kind, call: &Call) -> Vec<Value> {
        let may_see = ["SDN.Audit", "SDN.Allocate"]
            .iter()
            .any(|privilege| self.may(call.caller, "/sdn", privilege));
        let keys: BTreeSet<_> = self
            .sdn
            .staged
            .keys()
            .chain(self.sdn.running.keys())
            .filter(|key| key.0 == kind && may_see)
            .collect();
        let row = |key: &(Kind, String)| {
            let running = self.sdn.running.get(key);
            let staged = self.sdn.staged.get(key);
            let fields = if call.flag("pending") {
                with_pending(running, staged)
            } else if call.flag("running") {
                shown(running?)
            } else {
                shown(staged?)
            };
            Some(merged(fields, json!({kind.name(): key.1})))
        };
        keys.into_iter().filter_map(row).collect()
    }

    fn staged(&self, kind: Kind, id: &str) -> Result<&Section, String> {
        self.sdn
            .staged
            .get(&(kind, id.to_owned()))
            .ok_or_else(|| format!("sdn {} '{id}' does not exist", kind.name()))
    }

    pub fn add_zone(&mut self, call: &Call) -> Reply {
        self.stage(Kind::Zone, call.text("zone"), true, call)
    }

    pub fn edit_zone(&mut self, call: &Call) -> Reply {
        self.stage(Kind::Zone, call.text("zone"), false, call)
    }

    pub fn add_vnet(&mut self, call: &Call) -> Reply {
        self.stage(Kind::Vnet, call.text("vnet"), true, call)
    }

    pub fn edit_vnet(&mut self, call: &Call) -> Reply {
        self.stage(Kind::Vnet, call.text("vnet"), false, call)
    }

    /// Checks no VM's config.
    pub fn remove_vnet(&mut self, call: &Call) -> Reply {
        let vnet = call.text("vnet");
        self.sdn.check_lock(call, "delete sdn vnet object failed")?;
        self.staged(Kind::Vnet, vnet)?;
        if self
            .sdn
            .staged
            .iter()
            .any(|((kind, _), subnet)| *kind == Kind::Subnet && subnet["vnet"] == vnet)
        {
            return Err(refusal("vnet", "Can't delete vnet if subnets exists"));
        }
        self.sdn.staged.remove(&(Kind::Vnet, vnet.to_owned()));
        self.sdn.is_persons |= call.caller == Caller::Root;
        Ok(Value::Null)
    }

    /// It is made by its CIDR, and goes by another id from then on.
    pub fn add_subnet(&mut self, call: &Call) -> Reply {
        let cidr: IpNet = call
            .text("subnet")
            .parse()
            .map_err(|_| Error::field("subnet", "value does not look like a valid CIDR network"))?;
        let id = format!(
            "{}-{}-{}",
            self.staged(Kind::Vnet, call.text("vnet"))?["zone"],
            cidr.network(),
            cidr.prefix_len()
        );
        if call
            .get("gateway")
            .and_then(|gateway| gateway.parse::<IpAddr>().ok())
            .is_some_and(|gateway| !cidr.contains(&gateway))
        {
            return Err(refusal(
                "gateway",
                format!("{} is not in subnet {cidr}", call.text("gateway")),
            ));
        }
        self.stage(Kind::Subnet, &id, true, call)
    }

    pub fn edit_subnet(&mut self, call: &Call) -> Reply {
        self.stage(Kind::Subnet, call.text("subnet"), false, call)
    }

    fn stage(&mut self, kind: Kind, id: &str, is_new: bool, call: &Call) -> Reply {
        let doing = format!(
            "{} sdn {} object failed",
            if is_new { "create" } else { "update" },
            kind.name()
        );
        self.sdn.check_lock(call, &doing)?;
        let mut section = match (self.staged(kind, id), is_new) {
            (Ok(_), true) => {
                return Err(format!(
                    "{doing}: sdn {} object ID '{id}' already defined",
                    kind.name()
                )
                .into());
            }
            (Err(_), true) => Section::from([("type".to_owned(), kind.name().to_owned())]),
            (staged, false) => staged?.clone(),
        };
        for key in property::list(call.text("delete")) {
            section.remove(key);
        }
        section.extend(
            kind.keys()
                .iter()
                .filter_map(|key| Some((key.to_string(), call.get(key)?.to_owned()))),
        );
        match kind {
            Kind::Zone => check_zone(&section).map_err(|why| format!("{doing}: {why}"))?,
            Kind::Vnet => self.check_vnet(id, &section)?,
            Kind::Subnet => {}
        }
        self.sdn.staged.insert((kind, id.to_owned()), section);
        self.sdn.is_persons |= call.caller == Caller::Root;
        Ok(Value::Null)
    }

    fn check_vnet(&self, id: &str, vnet: &Section) -> Result<(), Error> {
        let kind_of = |vnet: &Section| {
            self.staged(Kind::Zone, &vnet["zone"])
                .map(|zone| zone["type"].as_str())
        };
        let kind = kind_of(vnet)?;
        let tag = vnet.get("tag");
        let shares_tags = |other: &Section| {
            other["zone"] == vnet["zone"] || (kind == "vxlan" && kind_of(other) == Ok("vxlan"))
        };
        let mut others = self
            .sdn
            .staged
            .iter()
            .filter(|((kind, other), _)| *kind == Kind::Vnet && other != id);
        match (kind, tag) {
            ("simple", Some(_)) => Err(refusal("tag", "vlan tag is not allowed on simple zone")),
            ("simple", None) => Ok(()),
            (_, None) => Err(refusal("tag", format!("missing {kind} tag"))),
            _ => match others.find(|(_, other)| other.get("tag") == tag && shares_tags(other)) {
                Some(((_, other), _)) => Err(refusal(
                    "tag",
                    format!("tag already exists in vnet {other}"),
                )),
                None => Ok(()),
            },
        }
    }
}

fn check_zone(zone: &Section) -> Result<(), String> {
    for (key, kind) in [("bridge", "vlan"), ("peers", "vxlan")] {
        match (zone.contains_key(key), zone["type"] == kind) {
            (true, false) => return Err(format!("unexpected property '{key}'")),
            (false, true) => return Err(format!("missing value for required option '{key}'")),
            _ => {}
        }
    }
    Ok(())
}

/// Inside the SDN's lock, a parameter's exception is flattened into text, and so comes as a 500.
fn refusal(field: &str, why: impl std::fmt::Display) -> Error {
    format!("sdn object failed: 400 Parameter verification failed. {field}: {why}").into()
}
