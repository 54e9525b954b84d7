//! The API of HA groups, which version 9 has replaced with rules.

use serde_json::{Value, json};

use super::{check_digest, digest, edit, section_row};
use crate::Pve;
use crate::proxmox::api::{Call, Reply, Rows, merged};
use crate::proxmox::{Proxmox, Section};

const KEYS: [&str; 4] = ["nodes", "restricted", "nofailback", "comment"];

impl Proxmox {
    pub fn list_groups(&self, _: &Call) -> Rows {
        self.check_groups_exist("index groups")?;
        Ok(self
            .ha
            .groups
            .iter()
            .map(|(name, group)| self.group_row(name, group))
            .collect())
    }

    pub fn read_group(&self, call: &Call) -> Reply {
        self.check_groups_exist("read group")?;
        Ok(self.group_row(call.text("group"), self.group(call)?))
    }

    pub fn add_group(&mut self, call: &Call) -> Reply {
        self.check_groups_exist("create group")?;
        if self.group(call).is_ok() {
            return Err(format!(
                "create group failed: ha group ID '{}' already defined",
                call.text("group")
            )
            .into());
        }
        self.store_group(call, Section::new())
    }

    pub fn edit_group(&mut self, call: &Call) -> Reply {
        self.check_groups_exist("update group")?;
        check_digest(call, &self.ha.groups)?;
        self.store_group(call, self.group(call)?.clone())
    }

    pub fn remove_group(&mut self, call: &Call) -> Reply {
        self.check_groups_exist("delete group")?;
        let name = call.text("group");
        if let Some((vmid, _)) = self
            .ha
            .resources
            .iter()
            .find(|(_, resource)| super::text(resource, "group") == name)
        {
            return Err(
                format!("delete group failed: ha group is used by service 'vm:{vmid}'").into(),
            );
        }
        self.ha.groups.remove(name);
        Ok(Value::Null)
    }

    fn check_groups_exist(&self, action: &str) -> Result<(), String> {
        let gone = || format!("cannot {action}: ha groups have been migrated to rules");
        if self.version == Pve::V8 {
            Ok(())
        } else {
            Err(gone())
        }
    }

    fn group(&self, call: &Call) -> Result<&Section, String> {
        self.ha
            .groups
            .get(call.text("group"))
            .ok_or_else(|| format!("no such ha group '{}'", call.text("group")))
    }

    fn store_group(&mut self, call: &Call, mut group: Section) -> Reply {
        edit(&mut group, call, &KEYS, &["nodes"])?;
        self.ha.groups.insert(call.text("group").to_owned(), group);
        Ok(Value::Null)
    }

    fn group_row(&self, name: &str, group: &Section) -> Value {
        merged(
            section_row(group),
            json!({"group": name, "type": "group", "digest": digest(&self.ha.groups)}),
        )
    }
}
