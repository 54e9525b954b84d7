//! Does one step: rechecks its precondition, then acts. It chooses nothing.

mod component;
mod etcd;
mod node;
mod proxmox;
mod setback;

use std::sync::Arc;

use futures::future::try_join_all;
use setback::not_yet;

use crate::clients::kubernetes::Eviction;
use crate::clients::proxmox::{Power, Proxmox};
use crate::clients::{ClusterClients, Connector};
use crate::clock::Clock;
use crate::journal::Snapshots;
use crate::model::{Cluster, Pod, Setback, SetbackKind, Step};

type Done = Result<(), Setback>;

/// Writes to Proxmox alone, which needs no cluster in Git.
pub struct OnProxmox<'a>(pub &'a Proxmox);

pub struct OnCluster<'a> {
    pub proxmox: OnProxmox<'a>,
    pub cluster: &'a Cluster,
    pub clients: &'a ClusterClients,
    pub connector: &'a dyn Connector,
    pub snapshots: &'a Arc<dyn Snapshots>,
    /// What a person chose to restore from.
    pub recovery: Option<&'a [u8]>,
    pub clock: Clock,
}

impl OnProxmox<'_> {
    pub async fn run(&self, step: &Step) -> Done {
        let proxmox = self.0;
        match step {
            Step::CloneVm { template, template_host, host, mark } => {
                let cloned = proxmox.clone_vm(*template, template_host, host, mark).await?;
                cloned.then_some(()).ok_or_else(|| not_yet("the id has been taken meanwhile"))
            }
            Step::EditVm { edit, .. } => self.edit(edit).await,
            Step::ResizeDisk { vm, disk, gib } => Ok(proxmox.resize(vm, disk, *gib).await?),
            Step::StartVm(vm) => self.power(vm, Power::Start).await,
            Step::StopVm(vm) => self.power(vm, Power::Stop).await,
            Step::DestroyVm(vm) => self.destroy(vm).await,
            Step::AddHaResource { vm, notes } => self.add_ha_resource(vm, notes).await,
            Step::RemoveHaResource(vmid) => Ok(proxmox.remove_ha_resource(*vmid).await?),
            Step::CreateHaRule(rule) => self.create_ha_rule(rule).await,
            Step::UpdateHaRule(rule) => Ok(proxmox.update_ha_rule(rule).await?),
            Step::DeleteHaRule(name) => Ok(proxmox.delete_ha_rule(name).await?),
            other => unreachable!("`{other}` is planned only for a cluster"),
        }
    }
}

impl OnCluster<'_> {
    pub async fn run(&self, step: &Step) -> Done {
        let kubernetes = &self.clients.kubernetes;
        match step {
            Step::Record { edits, snapshot_from, .. } => {
                self.snapshot(*snapshot_from).await?;
                self.proxmox.edit_all(edits).await
            }
            Step::FirstConfig { node, uuid, config } => self.first_config(*node, uuid, config).await,
            Step::Reconfigure { node, replaces, config, on_trial, pull } => {
                self.reconfigure(*node, replaces, config, *on_trial, pull.as_ref()).await
            }
            Step::Bootstrap { edit, node, others, recover } => self.bootstrap(edit, *node, others, *recover).await,
            Step::Snapshot { from } => self.snapshot(Some(*from)).await,
            Step::Claim { edit, node, installer, config, snapshot_from } => {
                self.prepare(*node, installer.as_ref(), config.as_ref()).await?;
                self.snapshot(*snapshot_from).await?;
                self.proxmox.edit(edit).await
            }
            Step::Cordon { node, hold } => {
                Ok(kubernetes.at(node.server).set_hold(&node.name, &node.resource_version, Some(hold), true).await?)
            }
            Step::Uncordon { node, keep_cordon } => {
                Ok(kubernetes.at(node.server).set_hold(&node.name, &node.resource_version, None, *keep_cordon).await?)
            }
            Step::Evict { server, pods } => self.evict(*server, pods).await,
            Step::Disrupt { edit, act, clearance, stage, installer, done } => {
                self.disrupt(edit, *act, clearance, stage.as_ref(), installer.as_ref(), done.as_deref()).await
            }
            Step::LeaveEtcd(clearance) => self.leave_etcd(clearance).await,
            Step::RemoveEtcdMember { through, id, voters } => self.remove_etcd_member(*through, *id, voters).await,
            Step::DeleteNode(node) => Ok(kubernetes.at(node.server).delete_node(&node.name).await?),
            Step::SyncManifests { from, prune, edits } => {
                let objects = self.clients.talos.node(*from).manifests().await?;
                if objects.is_empty() {
                    return Err(not_yet("the control plane has not rendered its manifests"));
                }
                kubernetes.at(*from).sync_manifests(objects, *prune).await?;
                self.proxmox.edit_all(edits).await
            }
            Step::Component(work) => self.work(work).await,
            on_proxmox => self.proxmox.run(on_proxmox).await,
        }
    }

    async fn evict(&self, server: std::net::Ipv4Addr, pods: &[Pod]) -> Done {
        let server = self.clients.kubernetes.at(server);
        let evictions = try_join_all(pods.iter().map(|pod| server.evict(pod))).await?;
        let refusal = pods.iter().zip(evictions).find_map(|(pod, eviction)| match eviction {
            Eviction::Refused(why) => Some(format!("pod {}/{} cannot be evicted: {why}", pod.namespace, pod.name)),
            Eviction::Accepted => None,
        });
        refusal.map_or(Ok(()), |reason| Err(Setback { kind: SetbackKind::Budget, reason }))
    }
}
