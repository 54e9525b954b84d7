//! Reading zones, VNets and subnets: as staged, as applied, or with the difference.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::Kind;
use crate::proxmox::api::{Call, Reply, Rows, merged};
use crate::proxmox::{Proxmox, Section, property};

const TO_SEE: [&str; 2] = ["SDN.Audit", "SDN.Allocate"];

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

/// What a subnet's id says.
fn subnet_fields(id: &str, subnet: &Section) -> Value {
    let [zone, network, mask] =
        <[_; 3]>::try_from(Vec::from_iter(id.split('-'))).unwrap_or_default();
    let ranges = subnet
        .get("dhcp-range")
        .into_iter()
        .flat_map(|ranges| ranges.split('\0'));
    let ranges: Vec<_> = ranges.map(|range| property::parse(range, "")).collect();
    json!({"id": id, "zone": zone, "network": network, "mask": mask, "cidr": format!("{network}/{mask}"), "dhcp-range": ranges})
}

impl Proxmox {
    pub fn list_zones(&self, call: &Call) -> Rows {
        let mut rows = self.sdn_rows(Kind::Zone, call);
        rows.retain(|row| call.get("type").is_none_or(|kind| row["type"] == kind));
        Ok(rows)
    }

    pub fn list_vnets(&self, call: &Call) -> Rows {
        Ok(self.sdn_rows(Kind::Vnet, call))
    }

    /// None can be made here.
    pub fn list_controllers(&self, _: &Call) -> Rows {
        Ok(Vec::new())
    }

    pub fn list_subnets(&self, call: &Call) -> Rows {
        self.require_on_vnet(call, &TO_SEE)?;
        let mut rows = self.sdn_rows(Kind::Subnet, call);
        rows.retain(|row| row["vnet"] == call.text("vnet"));
        Ok(rows)
    }

    pub fn read_zone(&self, call: &Call) -> Reply {
        self.sdn_row(Kind::Zone, call)
    }

    pub fn read_vnet(&self, call: &Call) -> Reply {
        self.require_on_vnet(call, &TO_SEE)?;
        self.sdn_row(Kind::Vnet, call)
    }

    pub fn read_subnet(&self, call: &Call) -> Reply {
        self.require_on_vnet(call, &TO_SEE)?;
        self.sdn_row(Kind::Subnet, call)
    }

    fn sdn_row(&self, kind: Kind, call: &Call) -> Reply {
        let id = call.text(kind.name());
        let row = self
            .sdn_rows(kind, call)
            .into_iter()
            .find(|row| row[kind.name()] == id);
        row.ok_or_else(|| kind.missing(id).into())
    }

    /// A plain list shows what is staged, as if it were applied.
    fn sdn_rows(&self, kind: Kind, call: &Call) -> Vec<Value> {
        let keys = self.sdn.staged.keys().chain(self.sdn.running.keys());
        let keys: BTreeSet<_> = keys.filter(|key| key.0 == kind).collect();
        let row = |key: &(Kind, String)| {
            let id = &key.1;
            let running = self.sdn.running.get(key);
            let staged = self.sdn.staged.get(key);
            let section = staged.or(running)?;
            let path = match kind {
                Kind::Zone => format!("/sdn/zones/{id}"),
                Kind::Vnet => format!("/sdn/zones/{}/{id}", section["zone"]),
                Kind::Subnet => format!("/sdn/zones/{}/{}", id.split('-').next()?, section["vnet"]),
            };
            if !self.may_any(call.caller, &path, &TO_SEE) {
                return None;
            }
            let mut row = if call.flag("pending") {
                with_pending(running, staged)
            } else if call.flag("running") {
                shown(running?)
            } else {
                merged(shown(staged?), json!({"digest": self.sdn.digest(kind)}))
            };
            row[kind.name()] = json!(id);
            Some(if kind == Kind::Subnet {
                merged(row, subnet_fields(id, section))
            } else {
                row
            })
        };
        keys.into_iter().filter_map(row).collect()
    }
}
