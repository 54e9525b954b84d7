//! Reads live state. It writes nothing, and never takes a failure to read for absence.

mod components;
mod estate;
mod kubernetes;
mod machines;

use std::collections::BTreeMap;

pub use estate::Strangers;
use futures::StreamExt;
pub use machines::Remembered;

use crate::clients::proxmox::Proxmox;
use crate::clients::{ClusterClients, helm};
use crate::clock::Time;
use crate::model::{Cluster, Desired, Estate, Kubernetes, LiveVm, Machine, Observed, Seen, VmId};
use crate::problem::Problem;

const NODES_AT_ONCE: usize = 64;

/// What is worth keeping from one pass to the next.
#[derive(Default)]
pub struct Observer {
    strangers: Strangers,
    remembered: BTreeMap<VmId, Remembered>,
    components: BTreeMap<String, components::Remembered>,
}

impl Observer {
    pub async fn estate(
        &mut self,
        proxmox: &Proxmox,
        desired: &Desired,
        name: &str,
        now: Time,
    ) -> Result<Estate, Problem> {
        estate::read(proxmox, desired, name, &mut self.strangers, now).await
    }

    pub async fn cluster(
        &mut self,
        proxmox: &Proxmox,
        clients: &ClusterClients,
        desired: &Desired,
        cluster: &Cluster,
        now: Time,
    ) -> Result<Observed, Problem> {
        let estate = self.estate(proxmox, desired, &cluster.proxmox.name, now).await?;
        let declared = cluster.nodes.iter().map(|node| (node.vmid, Some(node)));
        let strays = estate.strays.iter().filter(|vm| is_ours(vm, cluster)).map(|vm| (vm.vmid, None));
        let mut remembered = std::mem::take(&mut self.remembered);
        let reads: Vec<_> = (declared.chain(strays))
            .map(|(vmid, node)| {
                let (estate, mut memory) = (&estate, remembered.remove(&vmid).unwrap_or_default());
                async move {
                    let mut vm = estate::vm(proxmox, estate, vmid, node.map(|node| node.vm.template)).await;
                    let mut machine = None;
                    if let Seen::Known(live) = &mut vm
                        && let Some(mark) = live.mark.as_ref().filter(|_| live.running && is_ours(live, cluster))
                    {
                        machine = Some(machines::read(&clients.talos, mark, node, &mut memory).await);
                        // The list's status lags, so silence may mean that the VM has just stopped.
                        if matches!(machine, Some(Machine::Silent(_))) {
                            live.running = proxmox.is_running(&live.host, vmid).await.unwrap_or(true);
                        }
                    }
                    (vmid, vm, machine, memory)
                }
            })
            .collect();
        let (mut vms, mut machines) = (BTreeMap::new(), BTreeMap::new());
        let mut reads = futures::stream::iter(reads).buffer_unordered(NODES_AT_ONCE);
        while let Some((vmid, vm, machine, memory)) = reads.next().await {
            machines.extend(machine.filter(|_| vm.known().is_some_and(|vm| vm.running)).map(|machine| (vmid, machine)));
            vms.insert(vmid, vm);
            self.remembered.insert(vmid, memory);
        }
        drop(reads);
        let servers = machines::voters(&vms, &machines);
        let (etcd, kubernetes) = futures::join!(
            machines::etcd(&clients.talos, &servers),
            kubernetes::read(&clients.kubernetes, &servers, cluster)
        );
        let mut components = BTreeMap::new();
        if let Some(Kubernetes { server, marks, .. }) = kubernetes.known() {
            components = components::read(&clients.kubernetes.at(*server), cluster, marks, &mut self.components).await;
        }
        let has_helm = !(components.is_empty() && cluster.components.is_empty()) && helm::is_installed();
        Ok(Observed { estate, vms, machines, etcd, kubernetes, components, has_helm })
    }
}

fn is_ours(vm: &LiveVm, cluster: &Cluster) -> bool {
    vm.mark.as_ref().is_some_and(|mark| mark.site == cluster.site && mark.cluster == cluster.name)
}
