//! Hardware mappings: the one of PCI that every host has, and those of USB, which can be edited.

use serde_json::{Value, json};

use super::api::{Call, Reply, Rows, merged};
use super::ha::{check_digest, digest, edit};
use super::{MAPPING, Proxmox, Section};

const TO_SEE: [&str; 3] = ["Mapping.Audit", "Mapping.Use", "Mapping.Modify"];

impl Proxmox {
    pub(super) fn list_pci_mappings(&self, call: &Call) -> Rows {
        if !self.may_any(call.caller, &format!("/mapping/pci/{MAPPING}"), &TO_SEE) {
            return Ok(Vec::new());
        }
        let place = |host| format!("id=10de:2236,iommugroup=12,node={host},path=0000:41:00.0");
        let map: Vec<_> = self.hosts.keys().map(place).collect();
        Ok(vec![
            json!({"id": MAPPING, "type": "pci", "digest": digest(&map), "map": map}),
        ])
    }

    pub(super) fn list_usb_mappings(&self, call: &Call) -> Rows {
        let visible = self
            .usb_mappings
            .iter()
            .filter(|(id, _)| self.may_any(call.caller, &format!("/mapping/usb/{id}"), &TO_SEE));
        Ok(visible
            .map(|(id, mapping)| merged(self.usb_row(mapping), json!({"id": id})))
            .collect())
    }

    pub(super) fn read_usb_mapping(&self, call: &Call) -> Reply {
        let id = call.text("id");
        self.require_any(call.caller, &format!("/mapping/usb/{id}"), &TO_SEE)?;
        let mapping = self.usb_mappings.get(id);
        Ok(self.usb_row(mapping.ok_or_else(|| format!("mapping '{id}' not found"))?))
    }

    pub(super) fn add_usb_mapping(&mut self, call: &Call) -> Reply {
        let id = call.text("id");
        if self.usb_mappings.contains_key(id) {
            return Err(
                format!("create hardware mapping failed: usb ID '{id}' already defined").into(),
            );
        }
        Ok(self.store_usb_mapping(call, Section::new())?)
    }

    pub(super) fn edit_usb_mapping(&mut self, call: &Call) -> Reply {
        let id = call.text("id");
        let failed = |why| format!("update hardware mapping failed: {why}");
        check_digest(call, &self.usb_mappings).map_err(failed)?;
        let mapping = self.usb_mappings.get(id).cloned();
        let mapping = mapping.ok_or_else(|| failed(format!("usb ID '{id}' does not exist")))?;
        Ok(self.store_usb_mapping(call, mapping).map_err(failed)?)
    }

    pub(super) fn remove_usb_mapping(&mut self, call: &Call) -> Reply {
        self.usb_mappings.remove(call.text("id"));
        Ok(Value::Null)
    }

    fn store_usb_mapping(&mut self, call: &Call, mut mapping: Section) -> Result<Value, String> {
        edit(&mut mapping, call, &["description", "map"], &["map"])?;
        self.usb_mappings
            .insert(call.text("id").to_owned(), mapping);
        Ok(Value::Null)
    }

    fn usb_row(&self, mapping: &Section) -> Value {
        json!({
            "type": "usb", "description": mapping.get("description"), "digest": digest(&self.usb_mappings),
            "map": Vec::from_iter(mapping["map"].split('\0')),
        })
    }
}
