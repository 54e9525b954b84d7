//! What the referee is told of the writes to Proxmox.

use std::fmt;

use super::Request;
use super::call::Call;
use super::routes::Route;
use crate::proxmox::access::Caller;
use crate::proxmox::{Notice, Proxmox, ha, property};

const VM: &str = "/nodes/{node}/qemu/{vmid}";

/// Something that is someone else's.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Foreign {
    Vm(u32),
    Rule(String),
}

impl fmt::Display for Foreign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Vm(vmid) => write!(f, "VM {vmid}"),
            Self::Rule(name) => write!(f, "rule {name}"),
        }
    }
}

impl Proxmox {
    /// The attempt counts, whether or not it succeeds. A clone only reads its source.
    pub(super) fn judge_write(&mut self, request: &Request, route: &Route, call: &Call) {
        let vmid = call.number("newid").or(call.number("vmid"));
        let members = ["sid", "resources", "vms"]
            .into_iter()
            .flat_map(|key| property::list(call.text(key)));
        let vms = vmid
            .into_iter()
            .chain(members.filter_map(ha::vmid_of))
            .map(Foreign::Vm);
        let aims: Vec<_> = vms
            .chain(call.get("rule").map(|rule| Foreign::Rule(rule.to_owned())))
            .collect();
        let detail = |object| {
            format!(
                "{} {} aims at {object}, which is someone else's",
                request.method, request.path
            )
        };
        if let Some(object) = aims.iter().find(|object| self.foreign.contains(object)) {
            self.notices.push(Notice::ForeignWrite(detail(object)));
        } else if let Some(object) = aims
            .iter()
            .find(|object| self.made_by_root.contains(object))
        {
            self.notices
                .push(Notice::WriteToPersonsObject(detail(object)));
        }
        let deleted = if (route.method, route.path) == ("DELETE", VM) {
            vmid
        } else {
            None
        };
        // A template can be made again.
        if let Some((vmid, vm)) = deleted.and_then(|vmid| self.vms.get_key_value(&vmid))
            && !vm.config.contains_key("template")
        {
            let generation = vm
                .config
                .get("vmgenid")
                .cloned()
                .unwrap_or_else(|| vmid.to_string());
            self.notices.push(Notice::Destroying {
                vmid: *vmid,
                generation,
            });
        }
    }

    /// Before a disk is deleted by itself, which loses its data as destroying its VM would.
    pub fn judge_volume_loss(&mut self, call: &Call, id: &str) {
        let Some(volume) = self
            .volumes
            .get(id)
            .filter(|_| call.caller == Caller::Token)
        else {
            return;
        };
        let vmid = volume.owner;
        if self.foreign.contains(&Foreign::Vm(vmid)) {
            self.notices.push(Notice::ForeignWrite(format!(
                "the token deletes {id}, which is someone else's"
            )));
        }
        if !id.ends_with("cloudinit") && !id.contains(":base-") {
            let generation = self.vms.get(&vmid).and_then(|vm| vm.config.get("vmgenid"));
            let generation = generation.cloned().unwrap_or_else(|| vmid.to_string());
            self.notices.push(Notice::Destroying { vmid, generation });
        }
    }

    /// After a write that was accepted.
    pub(super) fn note_write(&mut self, route: &Route, call: &Call) {
        let vm = call.number("newid").or(call.number("vmid"));
        if call.caller == Caller::Token {
            let described = vm.zip(call.get("description"));
            return self
                .notices
                .extend(described.map(|(vmid, notes)| Notice::Described {
                    vmid,
                    notes: notes.to_owned(),
                }));
        }
        let Some(object) = call
            .get("rule")
            .map(|rule| Foreign::Rule(rule.to_owned()))
            .or(vm.map(Foreign::Vm))
        else {
            return;
        };
        // What comes back from a backup with kedge's mark is kedge's again.
        let is_marked = ["description", "comment"]
            .iter()
            .any(|key| call.text(key).contains("kedge {"));
        match (route.method, route.path) {
            _ if is_marked => drop(self.made_by_root.remove(&object)),
            (
                "POST",
                "/nodes/{node}/qemu" | "/nodes/{node}/qemu/{vmid}/clone" | "/cluster/ha/rules",
            ) => {
                self.made_by_root.insert(object);
            }
            ("DELETE", VM | "/cluster/ha/rules/{rule}") => drop(self.made_by_root.remove(&object)),
            _ => {}
        }
    }
}
