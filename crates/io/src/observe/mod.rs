//! Reads live state. It writes nothing, and never takes a failure to read for absence.

mod bystanders;
mod components;
mod inventory;
mod kubernetes;
mod machines;
mod manifests;
mod moves;
mod nodes;
mod pods;
mod proxmox_state;
mod read_cache;
mod s3;
mod seeds;
mod shared;
mod templates;
mod uptimes;

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::Arc;

pub use bystanders::Bystanders;
use futures::StreamExt;
use machines::{Cache, ParsedConfigs};
pub use proxmox_state::UnmanagedVmCache;
pub use read_cache::{CachedProxmox, ReadCache};
pub use shared::read as shared;
pub use uptimes::add_uptimes;

use crate::clients::proxmox::ProxmoxClient;
use crate::clients::talos::TalosClient;
use crate::clients::{ClusterClients, helm};
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_model::{
    self, Cluster, ConfigRollout, Desired, KubernetesState, LiveVm, Machine, MachineId, Mark,
    Observed, ProxmoxState, Seen, VmId,
};

pub const NODES_AT_ONCE: usize = 64;
/// Fewer are read at once if their configs would together be larger than this.
const CONFIG_BYTES_AT_ONCE: usize = 4 << 20;

/// What is worth keeping from one pass to the next. A commit or a command cuts a pass short at any
/// await, so each part is changed where it is and never taken out for the pass.
#[derive(Default)]
pub struct Observer {
    caches: BTreeMap<MachineId, Cache>,
    components: BTreeMap<String, components::Cache>,
    manifests: Option<manifests::Cache>,
    pods: pods::Cache,
    s3: Option<s3::Answer>,
}

/// What the journal holds of a cluster's marks, by node.
pub struct Stored {
    pub metal: BTreeMap<String, Mark>,
    pub rollouts: BTreeMap<String, ConfigRollout>,
}

#[derive(Default)]
struct NodeObservation {
    vm: Option<Seen<LiveVm>>,
    machine: Option<Machine>,
    lease: Option<Ipv4Addr>,
    unmarked: Option<Mark>,
}

impl Observer {
    pub async fn cluster(
        &mut self,
        cached_proxmox: Option<&CachedProxmox>,
        clients: &ClusterClients,
        (desired, cluster): (&Desired, &Cluster),
        stored: Stored,
        bystanders: &mut Bystanders,
        now: Time,
    ) -> Result<Observed, Problem> {
        let talos = &clients.talos;
        let hypervisor = cached_proxmox.zip(cluster.proxmox.as_deref());
        let proxmox = cached_proxmox.map(|cached_proxmox| &*cached_proxmox.client);
        let mut proxmox_state = match hypervisor {
            Some((cached_proxmox, settings)) => {
                cached_proxmox.proxmox_state(desired, settings, now).await?
            }
            None => ProxmoxState::default(),
        };
        let mut metal = nodes::metal(cluster, stored.metal);
        let rollouts = &stored.rollouts;
        let undeclared_vms = proxmox_state
            .undeclared_vms
            .iter()
            .filter(|vm| vm.mark.as_ref().is_some_and(|mark| mark.is_of(cluster)));
        let vmids = cluster
            .guests()
            .map(|guest| guest.vmid)
            .chain(undeclared_vms.map(|vm| vm.vmid));
        let machine_ids: BTreeSet<_> = vmids
            .map(MachineId::Vm)
            .chain(metal.values().map(Mark::machine_id))
            .collect();
        self.caches.retain(|id, _| machine_ids.contains(id));
        for machine_id in machine_ids {
            self.caches.entry(machine_id).or_default();
        }
        let mut reads = Vec::new();
        let parsed = Arc::<ParsedConfigs>::default();
        for (machine_id, cache) in &mut self.caches {
            let machine_id = machine_id.clone();
            cache.parsed = Arc::downgrade(&parsed);
            let known = bystanders.take(&machine_id, &proxmox_state);
            let proxmox_state = &proxmox_state;
            let metal = &metal;
            // Each is boxed once it starts, so that a thousand which wait take no room.
            reads.push(async move {
                if let Some((vm, machine)) = known {
                    let observation = NodeObservation {
                        vm,
                        machine: Some(machine),
                        ..NodeObservation::default()
                    };
                    return (machine_id, observation);
                }
                let observation = match (&machine_id, proxmox) {
                    (MachineId::Vm(vmid), Some(proxmox)) => {
                        Box::pin(in_vm(
                            proxmox,
                            talos,
                            proxmox_state,
                            cluster,
                            rollouts,
                            *vmid,
                            cache,
                        ))
                        .await
                    }
                    (MachineId::Metal(name), _) => {
                        Box::pin(on_metal(talos, cluster, &metal[name], cache)).await
                    }
                    (MachineId::Vm(_), None) => unreachable!("a cluster with VMs has a Proxmox"),
                };
                (machine_id, observation)
            });
        }
        let mut vms = BTreeMap::new();
        let mut machines = BTreeMap::new();
        let mut leases = BTreeMap::new();
        let mut unmarked = BTreeMap::new();
        let mut reads = futures::stream::iter(reads).buffer_unordered(nodes_at_once(cluster));
        while let Some((
            machine_id,
            NodeObservation {
                vm,
                machine,
                lease,
                unmarked: mark,
            },
        )) = reads.next().await
        {
            if let MachineId::Vm(vmid) = machine_id {
                if let Some(vm) = vm {
                    vms.insert(vmid, vm);
                }
                if let Some(mark) = mark {
                    unmarked.insert(vmid, mark);
                }
                if let Some(lease) = lease {
                    leases.insert(vmid, lease);
                }
            }
            if let Some(machine) = machine {
                machines.insert(machine_id, machine);
            }
        }
        drop((reads, parsed));
        let has_no_vm = !vms.is_empty() && vms.values().all(|vm| matches!(vm, Seen::Absent));
        let runs_elsewhere = if has_no_vm {
            nodes::answering_control_plane(talos, cluster).await
        } else {
            None
        };
        if let Some((cached_proxmox, settings)) = hypervisor {
            proxmox_state::add_start_failures(&cached_proxmox.client, &mut vms).await;
            let guests = cluster.guests().collect();
            let has_rules = !cluster.rules.is_empty();
            let request = inventory::Request {
                site: &cluster.site,
                settings,
                guests,
                vms: &vms,
                has_rules,
            };
            inventory::read(cached_proxmox, &request, &mut proxmox_state).await?;
        }
        let marks = vms
            .values()
            .filter_map(|vm| vm.known()?.mark.as_ref())
            .chain(metal.values());
        let servers = machines::voters(marks.chain(unmarked.values()), &machines);
        let (etcd, mut kubernetes) = futures::join!(
            machines::etcd(talos, &servers),
            kubernetes::read(&clients.kubernetes, &servers, cluster)
        );
        if let Seen::Known(kubernetes) = &mut kubernetes {
            self.pods.fill(kubernetes);
        }
        let mut components = BTreeMap::new();
        let mut manifests = Seen::Absent;
        if let Some(KubernetesState {
            server,
            marks,
            nodes,
            ..
        }) = kubernetes.known()
        {
            nodes::update_metal(&mut metal, cluster, nodes);
            components = components::read(
                &clients.kubernetes.at(*server),
                cluster,
                marks,
                &mut self.components,
            )
            .await;
            let marks = vms
                .values()
                .filter_map(|vm| vm.known()?.mark.as_ref())
                .filter(|mark| mark.is_of(cluster));
            if let Some(sources) = manifests::sources(marks.chain(metal.values()), &machines) {
                manifests = manifests::read(
                    clients,
                    cluster,
                    *server,
                    &sources,
                    &mut self.manifests,
                    now,
                )
                .await;
            }
        }
        // Bare metal that has left both Git and the journal.
        for mark in metal.values() {
            if let std::collections::btree_map::Entry::Vacant(unread) =
                machines.entry(mark.machine_id())
            {
                unread.insert(
                    nodes::at_its_address(talos, cluster, mark, &mut Cache::default()).await,
                );
            }
        }
        let has_helm =
            !(components.is_empty() && cluster.components.is_empty()) && helm::is_installed();
        let journaled = stored.rollouts.into_keys().collect();
        Ok(Observed {
            proxmox_state,
            vms,
            metal,
            journaled,
            unmarked,
            machines,
            leases,
            runs_elsewhere,
            snapshot_in_s3: Seen::Absent,
            etcd,
            kubernetes,
            manifests,
            components,
            has_helm,
        })
    }

    /// Adds the pods of these Nodes to what was observed.
    pub async fn pods(
        &mut self,
        clients: &ClusterClients,
        observed: &mut Observed,
        nodes: &BTreeSet<String>,
    ) {
        if let Seen::Known(kubernetes) = &mut observed.kubernetes {
            self.pods.read(&clients.kubernetes, kubernetes, nodes).await;
        }
    }
}

fn nodes_at_once(cluster: &Cluster) -> usize {
    let largest = cluster.nodes.iter().map(|node| node.config.size()).max();
    (CONFIG_BYTES_AT_ONCE / largest.unwrap_or(1).max(1)).clamp(2, NODES_AT_ONCE)
}

async fn on_metal(
    talos: &TalosClient,
    cluster: &Cluster,
    mark: &Mark,
    cache: &mut Cache,
) -> NodeObservation {
    let machine = Some(nodes::at_its_address(talos, cluster, mark, cache).await);
    NodeObservation {
        machine,
        ..NodeObservation::default()
    }
}

async fn in_vm(
    proxmox: &ProxmoxClient,
    talos: &TalosClient,
    proxmox_state: &ProxmoxState,
    cluster: &Cluster,
    rollouts: &BTreeMap<String, ConfigRollout>,
    vmid: VmId,
    cache: &mut Cache,
) -> NodeObservation {
    let mut vm = proxmox_state::vm(proxmox, proxmox_state, vmid).await;
    let mut machine = None;
    let mut lease = None;
    if let Seen::Known(live) = &mut vm {
        let generation = live.generation().map(String::from);
        if let Some(mark) = live.mark.as_mut().filter(|mark| mark.is_of(cluster)) {
            mark.forget_restored_work(generation.as_deref());
            if let Some(ConfigRollout { unverified, halt }) = rollouts.get(&mark.node).cloned() {
                mark.unverified = unverified.or(mark.unverified.take());
                mark.halt = halt.or(mark.halt.take());
            }
        }
    }
    if let Seen::Known(live) = &mut vm
        && let Some(mark) = live
            .mark
            .as_ref()
            .filter(|mark| live.running && mark.is_of(cluster))
    {
        let mut found = nodes::at_its_address(talos, cluster, mark, cache).await;
        if mark.dhcp {
            (found, lease) = nodes::confirm_lease(proxmox, talos, cluster, live, mark, found).await;
        }
        nodes::note_missing_agent_port(cluster, live, &mut found);
        // The list's status lags, so no answer may mean that the VM has just stopped.
        if matches!(found, Machine::Unreachable(_)) {
            live.running = proxmox
                .is_running_queued(&live.host, vmid)
                .await
                .unwrap_or(true);
        }
        machine = live.running.then_some(found);
    }
    let mut unmarked = None;
    if let Some(live) = vm
        .known()
        .filter(|live| live.running && !live.notes.has_any_mark())
    {
        (unmarked, machine) = nodes::in_unmarked(proxmox, talos, cluster, live, cache)
            .await
            .unzip();
    }
    NodeObservation {
        vm: Some(vm),
        machine,
        lease,
        unmarked,
    }
}

/// A name is not worth holding an alert up for, so a log that is slow or unreadable counts as
/// empty.
pub async fn audit_log(proxmox: &ProxmoxClient) -> kedge_model::AuditLog {
    let audit_log =
        tokio::time::timeout(std::time::Duration::from_secs(3), proxmox.audit_log()).await;
    audit_log.ok().and_then(Result::ok).unwrap_or_default()
}
