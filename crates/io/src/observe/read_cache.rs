//! Reads that every worker of a Proxmox needs, made once for all whose passes start together.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::sync::OnceCell;

use super::proxmox_state::{self, UnmanagedVmCache};
use crate::clients::proxmox::ProxmoxClient;
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_model::{Capacity, Desired, HaManager, ProxmoxState, Storage};

/// Only for passes over one commit, none of which follows a step that ended after the cache was
/// made.
#[derive(Default)]
pub struct ReadCache(Mutex<BTreeMap<String, Arc<CachedReads>>>);

#[derive(Default)]
struct CachedReads {
    proxmox_state: OnceCell<Result<ProxmoxState, Problem>>,
    capacity: OnceCell<Result<Resources, Problem>>,
}

/// What each host has, the storages, and the HA manager's status.
type Resources = (
    (BTreeMap<String, Capacity>, BTreeMap<String, Storage>),
    HaManager,
);

/// One Proxmox, as it is read through one `ReadCache`.
pub struct CachedProxmox {
    pub(super) client: Arc<ProxmoxClient>,
    unmanaged_vms: Arc<UnmanagedVmCache>,
    reads: Arc<CachedReads>,
}

impl ReadCache {
    pub fn for_proxmox(
        &self,
        name: &str,
        client: Arc<ProxmoxClient>,
        unmanaged_vms: Arc<UnmanagedVmCache>,
    ) -> CachedProxmox {
        let reads = self
            .0
            .lock()
            .expect("no holder panics")
            .entry(name.to_owned())
            .or_default()
            .clone();
        CachedProxmox {
            client,
            unmanaged_vms,
            reads,
        }
    }
}

impl CachedProxmox {
    pub(super) async fn proxmox_state(
        &self,
        desired: &Desired,
        settings: &kedge_model::ProxmoxSpec,
        now: Time,
    ) -> Result<ProxmoxState, Problem> {
        let read =
            || proxmox_state::read(&self.client, desired, settings, &self.unmanaged_vms, now);
        self.reads.proxmox_state.get_or_init(read).await.clone()
    }

    pub(super) async fn capacity(&self) -> Result<Resources, Problem> {
        let read = async || {
            Ok(futures::try_join!(
                self.client.capacities(),
                self.client.ha_manager()
            )?)
        };
        self.reads.capacity.get_or_init(read).await.clone()
    }
}
