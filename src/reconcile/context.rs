//! What all the reconcilers of a process share.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use kedge_base::problem::Problem;
use kedge_io::clients::proxmox::ProxmoxClient;
use kedge_io::clients::{Connector, Sockets};
use kedge_io::journal::{Bounds, DiskJournal, Journal};
use kedge_io::observe::{CachedProxmox, ReadCache, UnmanagedVmCache};
use kedge_io::snapshots::SnapshotFolder;
use kedge_model::{Event, EventKind, Plan, Scope};
use kedge_sys::clock::Clock;

/// Hears of everything as it happens.
pub trait Listener: Send + Sync {
    fn happened(&self, _event: &Event) {}
    fn planned(&self, _scope: &Scope, _plan: &Plan) {}
}

impl Listener for () {}

pub struct Context {
    pub connector: Arc<dyn Connector>,
    pub clock: Clock,
    pub journal: Arc<dyn Journal>,
    pub snapshots: SnapshotFolder,
    pub listener: Arc<dyn Listener>,
    pub(super) board: super::fleet::Board,
    proxmox: Mutex<BTreeMap<String, ProxmoxHandles>>,
}

/// One for each Proxmox, so that its limits hold across clusters and an undeclared VM is read only
/// once.
#[derive(Clone)]
struct ProxmoxHandles {
    client: Arc<ProxmoxClient>,
    unmanaged_vms: Arc<UnmanagedVmCache>,
}

impl Context {
    pub fn new(
        connector: Arc<dyn Connector>,
        clock: Clock,
        journal: Arc<dyn Journal>,
        snapshots: SnapshotFolder,
        listener: Arc<dyn Listener>,
    ) -> Arc<Self> {
        Arc::new(Self {
            connector,
            clock,
            journal,
            snapshots,
            listener,
            board: Default::default(),
            proxmox: Mutex::default(),
        })
    }

    /// On real sockets and the system's clock, with the journal and snapshots in a state directory.
    pub fn on_disk(
        state_dir: &Path,
        bounds: Bounds,
        listener: Arc<dyn Listener>,
    ) -> Result<Arc<Self>, Problem> {
        let journal = DiskJournal::open(state_dir, bounds)?;
        let snapshots = SnapshotFolder::new(state_dir);
        let context = Self::new(
            Arc::new(Sockets),
            Clock::System,
            Arc::new(journal),
            snapshots,
            listener,
        );
        context.maintain_journal();
        Ok(context)
    }

    /// Lets the journal look after itself, and passes on what it has to say.
    pub fn maintain_journal(&self) {
        for what in self.journal.maintain(self.clock.now()) {
            self.announce(Some("journal"), None, what);
        }
    }

    /// Something that concerns no single cluster.
    pub fn announce(&self, object: Option<&str>, commit: Option<&str>, what: EventKind) {
        let object = object.map(String::from);
        let commit = commit.map(String::from);
        self.emit(&Event {
            time: self.clock.now(),
            scope: None,
            commit,
            object,
            what,
        });
    }

    pub fn emit(&self, event: &Event) {
        self.journal.append(event);
        self.listener.happened(event);
    }

    pub(crate) fn proxmox(&self, settings: &kedge_model::ProxmoxSpec) -> Arc<ProxmoxClient> {
        self.handles(settings).client
    }

    pub(super) fn cached_proxmox(
        &self,
        settings: &kedge_model::ProxmoxSpec,
        read_cache: &ReadCache,
    ) -> CachedProxmox {
        let ProxmoxHandles {
            client,
            unmanaged_vms,
        } = self.handles(settings);
        read_cache.for_proxmox(&settings.name, client, unmanaged_vms)
    }

    fn handles(&self, settings: &kedge_model::ProxmoxSpec) -> ProxmoxHandles {
        let mut all = self.proxmox.lock().expect("no holder panics");
        let kept = all
            .get(&settings.name)
            .filter(|shared| shared.client.serves(&settings.access))
            .cloned();
        let shared = kept.unwrap_or_else(|| ProxmoxHandles {
            client: Arc::new(ProxmoxClient::new(&*self.connector, &settings.access)),
            unmanaged_vms: Arc::default(),
        });
        all.insert(settings.name.clone(), shared.clone());
        shared
    }
}
