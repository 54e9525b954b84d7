//! The migrations that this process has under way. No list of Proxmox's shows where they lead.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, Weak};

use kedge_model::VmId;

/// By target. An entry dies with its step.
#[derive(Default)]
pub struct Arrivals(Mutex<Vec<(String, Weak<VmId>)>>);

impl Arrivals {
    /// Gives what keeps the entry alive, and the VMs that were on their way to the host before.
    pub fn add(&self, host: &str, vmid: VmId) -> (Arc<VmId>, BTreeSet<VmId>) {
        let mut all = self.0.lock().expect("no holder panics");
        all.retain(|(_, vmid)| vmid.strong_count() > 0);
        let earlier = all
            .iter()
            .filter(|(target, _)| target == host)
            .filter_map(|(_, vmid)| Some(*vmid.upgrade()?))
            .collect();
        let entry = Arc::new(vmid);
        all.push((host.to_owned(), Arc::downgrade(&entry)));
        (entry, earlier)
    }
}
