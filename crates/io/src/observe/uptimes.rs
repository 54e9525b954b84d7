//! For how long a cluster's VMs have run, which measures a soak between two runs of `apply`.

use std::collections::BTreeSet;

use super::CachedProxmox;
use kedge_model::{Observed, Seen};

/// A host that does not tell is left out.
pub async fn add_uptimes(proxmox: &CachedProxmox, observed: &mut Observed) {
    let vms = observed.vms.values().filter_map(Seen::known);
    let hosts: BTreeSet<_> = vms.map(|vm| vm.host.clone()).collect();
    for host in hosts {
        let uptimes = proxmox.client.uptimes(&host).await.unwrap_or_default();
        for (vmid, uptime) in uptimes {
            if let Some(Seen::Known(vm)) = observed.vms.get_mut(&vmid) {
                vm.uptime = uptime;
            }
        }
    }
}
