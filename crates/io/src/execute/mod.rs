//! Does one step: rechecks its precondition, then acts. It chooses nothing.

mod component;
mod etcd;
mod handover;
mod marks;
mod node;
mod proxmox;
mod sdn;
mod snapshots;
mod step_error;

use futures::future::try_join_all;
use step_error::retry;

use crate::clients::kubernetes::Eviction;
use crate::clients::proxmox::{Power, ProxmoxClient};
use crate::clients::{ClusterClients, Connector, factory};
use crate::journal::{Journal, SnapshotFolder};
use kedge_model::{Cluster, Pod, Step, StepError, StepErrorKind};
use kedge_sys::clock::Clock;

type StepResult = Result<(), StepError>;

/// Writes to Proxmox alone, which needs no cluster in Git.
pub struct OnProxmox<'a> {
    pub client: &'a ProxmoxClient,
    pub settings: &'a kedge_model::ProxmoxSpec,
    pub connector: &'a dyn Connector,
    pub journal: &'a (dyn Journal + 'static),
}

pub struct OnCluster<'a> {
    /// None for a cluster of bare metal alone.
    pub proxmox: Option<OnProxmox<'a>>,
    pub journal: &'a (dyn Journal + 'static),
    pub cluster: &'a Cluster,
    pub clients: &'a ClusterClients,
    pub connector: &'a dyn Connector,
    pub snapshots: &'a SnapshotFolder,
    /// What a person chose to restore from.
    pub recovery: Option<&'a [u8]>,
    pub clock: Clock,
}

impl OnProxmox<'_> {
    pub async fn run(&self, step: &Step) -> StepResult {
        let proxmox = self.client;
        let made = |is_made: bool| is_made.then_some(()).ok_or_else(|| retry("the id has been taken meanwhile"));
        match step {
            Step::CloneVm { vm, template, template_host } => {
                made(proxmox.clone_vm(vm, *template, template_host).await?)
            }
            Step::CreateVm { vm, settings, .. } => made(proxmox.create_vm(vm, settings).await?),
            Step::MakeTemplate(vm) => self.make_template(vm).await,
            Step::Download { host, storage, download } => {
                if let Some(schematic) = &download.schematic {
                    factory::register(self.connector, &self.settings.factory, schematic).await?;
                }
                proxmox.download(host, storage, download).await.map_err(step_error::of_download)
            }
            Step::CreatePool(pool) => Ok(proxmox.create_pool(pool).await?),
            Step::JoinPool { vm, pool } => self.join_pool(vm, pool).await,
            Step::CreateCephPool { host, name, pool } => Ok(proxmox.create_ceph_pool(host, name, *pool).await?),
            Step::ApplySdn(work) => self.apply_sdn(work).await,
            Step::UnlockSdn => self.abandon_sdn().await,
            Step::Migrate { vm, target } => self.migrate(vm, target).await,
            Step::PowerCyclePlainVm(edit) => self.restart(edit).await,
            Step::Edit { edit, .. } => self.edit(edit).await,
            Step::ResizeDisk { vm, disk, gib } => self.resize(vm, disk, *gib).await,
            Step::StartVm(vm) => self.power(vm, Power::Start).await,
            Step::StopVm(vm) => self.power(vm, Power::Stop).await,
            Step::DestroyVm(vm) => self.destroy(vm).await,
            Step::AddHaResource { vm, notes } => self.add_ha_resource(vm, notes).await,
            Step::RemoveHaResource(vmid) => Ok(proxmox.remove_ha_resource(*vmid).await?),
            Step::CreateHaRule(rule) => self.create_ha_rule(rule).await,
            Step::UpdateHaRule(rule) => Ok(proxmox.update_ha_rule(rule).await?),
            Step::ReplaceHaRule(rule) => {
                proxmox.delete_ha_rule(&rule.name).await?;
                self.create_ha_rule(rule).await
            }
            Step::DeleteHaRule(name) => Ok(proxmox.delete_ha_rule(name).await?),
            Step::Unmark { vms, entries } => {
                self.describe(vms).await?;
                self.comment(entries).await
            }
            other => unreachable!("`{other}` is planned only for a cluster"),
        }
    }
}

impl OnCluster<'_> {
    pub async fn run(&self, step: &Step) -> StepResult {
        let kubernetes = &self.clients.kubernetes;
        match step {
            Step::Record { edits, purpose, snapshot_from } => {
                let versions = format!("{} {}", self.cluster.kubernetes, self.cluster.contract);
                self.snapshot_before(*snapshot_from, &[purpose, &versions]).await?;
                self.edit_all(edits).await
            }
            Step::Edit { edit, .. } => self.edit(edit).await,
            Step::FirstConfig { node, uuid, config, schematic } => {
                self.register(schematic.as_ref()).await?;
                self.first_config(*node, uuid, config).await
            }
            Step::Reset { node, boot_id } => self.reset(*node, boot_id).await,
            Step::Forget { name, node } => self.forget(name, node.as_ref()).await,
            Step::Reconfigure { record, node, replaces, config, on_trial, pull } => {
                self.reconfigure(record.as_deref(), *node, replaces, config, *on_trial, pull.as_ref()).await
            }
            Step::Bootstrap { edit, node, others, recover } => self.bootstrap(edit, *node, others, *recover).await,
            Step::Snapshot { from } => self.scheduled_snapshot(from).await,
            Step::Claim { edit, node, installer, config, snapshot_from } => {
                self.prepare(*node, installer.as_ref(), config.as_ref()).await?;
                self.snapshot_before(*snapshot_from, &[&node.to_string(), edit.claim_target()]).await?;
                self.edit(edit).await
            }
            Step::Cordon { node, hold } => {
                Ok(kubernetes.at(node.server).set_cordon(&node.name, &node.resource_version, Some(hold), true).await?)
            }
            Step::Uncordon { node, keep_cordon } => Ok(kubernetes
                .at(node.server)
                .set_cordon(&node.name, &node.resource_version, None, *keep_cordon)
                .await?),
            Step::Evict { server, pods } => self.evict(*server, pods).await,
            Step::Restart { edit, act, preconditions, stage, installer, done } => {
                self.disrupt(edit, *act, preconditions, stage.as_ref(), installer.as_ref(), done.as_deref()).await
            }
            Step::LeaveEtcd(preconditions) => self.leave_etcd(preconditions).await,
            Step::RemoveEtcdMember { through, id, voters } => self.remove_etcd_member(*through, *id, voters).await,
            Step::DeleteNode(node) => Ok(kubernetes.at(node.server).delete_node(&node.name).await?),
            Step::ApplyManifests { server, objects, has_inventory } => {
                Ok(kubernetes.at(*server).apply_manifests(objects, *has_inventory).await?)
            }
            Step::PruneManifests { server, keys } => Ok(kubernetes.at(*server).prune_manifests(keys).await?),
            Step::Adopt { snapshot_from, entries, metal, vms } => {
                self.snapshot_before(Some(*snapshot_from), &["adoption"]).await?;
                self.adopt(entries, metal, vms).await
            }
            Step::UnmarkInKubernetes { server, components, metal } => self.release(*server, components, metal).await,
            Step::Component(work) => self.step(work).await,
            on_proxmox => self.proxmox().run(on_proxmox).await,
        }
    }

    fn proxmox(&self) -> &OnProxmox<'_> {
        self.proxmox.as_ref().expect("a step on a VM is planned only for a cluster that has a Proxmox")
    }

    async fn evict(&self, server: std::net::Ipv4Addr, pods: &[Pod]) -> StepResult {
        let server = self.clients.kubernetes.at(server);
        let evictions = try_join_all(pods.iter().map(|pod| server.evict(pod))).await?;
        let refusal = pods.iter().zip(evictions).find_map(|(pod, eviction)| match eviction {
            Eviction::Refused(why) => Some(format!("pod {}/{} cannot be evicted: {why}", pod.namespace, pod.name)),
            Eviction::Accepted => None,
        });
        refusal.map_or(Ok(()), |reason| Err(StepError { kind: StepErrorKind::Budget, reason }))
    }
}
