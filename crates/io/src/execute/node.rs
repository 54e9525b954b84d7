//! Configuring a node, and taking it down.

use kedge_model::NodeStep;

use std::net::Ipv4Addr;
use std::time::Duration;

use futures::future::try_join_all;
use tokio::time::{Instant, sleep};

use super::step_error::of_apply;
use super::{OnCluster, StepResult, misplanned, retry};
use crate::clients::factory;
use crate::clients::proxmox::Power;
use crate::clients::talos::Apply;
use kedge_machineconfig::Config;
use kedge_model::{
    Edit, HaState, Installer, Mark, NodeAt, Preconditions, Pull, RestartKind, SchematicChoice,
    StepError, StepErrorKind, VmAt,
};

/// How much longer than the settle time a config stays on trial.
const TRIAL_MARGIN: Duration = Duration::from_secs(50);
/// For how long the preconditions count as just checked.
const FRESH: Duration = Duration::from_millis(500);
/// A kubelet reports every 10 s, and backs off for up to 7 s after a failure.
const TIME_TO_REPORT: Duration = Duration::from_secs(20);
/// After how long the planner must look at the peers again before a config goes out.
const STALE: Duration = Duration::from_secs(5);

impl OnCluster<'_> {
    pub(super) async fn run_on_node(&self, step: &NodeStep) -> StepResult {
        match step {
            NodeStep::FirstConfig {
                node,
                uuid,
                config,
                schematic,
            } => {
                self.register(schematic.as_ref()).await?;
                self.first_config(*node, uuid, config).await
            }
            NodeStep::Reconfigure {
                record,
                node,
                replaces,
                config,
                on_trial,
                is_inert: _,
                pull,
            } => {
                self.reconfigure(
                    record.as_deref(),
                    *node,
                    replaces,
                    config,
                    *on_trial,
                    pull.as_ref(),
                )
                .await
            }
            NodeStep::PullInstaller { node, installer } => {
                self.fetch_installer(*node, installer).await.map(drop)
            }
            NodeStep::Claim {
                edit,
                node,
                installer,
                config,
                snapshot_from,
            } => {
                self.prepare(*node, installer.as_ref(), config.as_ref())
                    .await?;
                self.snapshot_before(*snapshot_from, &[&node.to_string(), edit.claim_target()])
                    .await?;
                self.edit(edit).await
            }
            NodeStep::Restart {
                edit,
                kind,
                preconditions,
                stage,
                installer,
                mark_after,
            } => {
                self.restart(
                    edit,
                    *kind,
                    preconditions,
                    stage.as_ref(),
                    installer.as_ref(),
                    mark_after.as_deref(),
                )
                .await
            }
            NodeStep::ShutDown {
                edit,
                bypasses_ha,
                preconditions,
            } => self.shut_down(edit, *bypasses_ha, preconditions).await,
            NodeStep::RetryJoin { node, boot_id } => {
                self.is_on_boot(*node, boot_id, false).await?;
                Ok(self.clients.talos.node(*node).reboot().await?)
            }
            NodeStep::Reset { node, boot_id } => self.reset(*node, boot_id).await,
        }
    }

    /// This hands the CA's keys to an unauthenticated peer, so the peer must first prove to be the
    /// VM.
    pub(super) async fn first_config(
        &self,
        address: Ipv4Addr,
        uuid: &str,
        config: &Config,
    ) -> StepResult {
        let node = self.clients.talos.in_maintenance(address)?;
        if node.uuid().await? != uuid {
            return Err(retry("another machine answers at this address"));
        }
        node.apply(config, Apply::First, false)
            .await
            .map_err(of_apply)
    }

    pub(super) async fn reconfigure(
        &self,
        record: Option<&Edit>,
        address: Ipv4Addr,
        replaces: &str,
        config: &Config,
        on_trial: bool,
        pull: Option<&Pull>,
    ) -> StepResult {
        let node = self.clients.talos.node(address);
        if let Some(pull) = pull {
            self.pull(address, pull).await?;
        }
        if Config::parse(&node.configs().await?.0.bytes)?.digest() != replaces {
            return Err(retry("the node's config has changed"));
        }
        node.apply(config, Apply::NoReboot, true)
            .await
            .map_err(of_apply)?;
        if let Some(record) = record {
            let began = Instant::now();
            self.edit(record).await?;
            if began.elapsed() > STALE {
                return Err(retry(
                    "Proxmox was slow, and a peer may have failed meanwhile",
                ));
            }
        }
        if on_trial {
            self.try_config(address, config).await?;
        }
        node.apply(config, Apply::NoReboot, false)
            .await
            .map_err(of_apply)
    }

    async fn try_config(&self, address: Ipv4Addr, config: &Config) -> StepResult {
        let node = self.clients.talos.node(address);
        let settle = self.cluster.policy.settle;
        // The change itself may cut the reply off.
        if let Err(refusal) = node
            .apply(config, Apply::Try(settle + TRIAL_MARGIN), false)
            .await
            && refusal.code().is_some()
        {
            return Err(of_apply(refusal));
        }
        tokio::time::sleep(settle).await;
        self.clients.talos.disconnect(address);
        match node.configs().await {
            Ok((active, _)) if Config::parse(&active.bytes)?.digest() == config.digest() => Ok(()),
            Ok(_) => Err(retry("the config on trial did not arrive")),
            Err(error) => Err(StepError {
                kind: StepErrorKind::LostContact,
                reason: format!(
                    "{address} stopped answering under the new config, which Talos takes back by itself ({error})"
                ),
            }),
        }
    }

    /// Whatever can fail while the node is still in service: the image must exist, and the config
    /// be accepted.
    pub(super) async fn prepare(
        &self,
        address: Ipv4Addr,
        installer: Option<&Installer>,
        config: Option<&Config>,
    ) -> StepResult {
        let node = self.clients.talos.node(address);
        if let Some(installer) = installer {
            self.fetch_installer(address, installer).await?;
        }
        match config {
            Some(config) => node
                .apply(config, Apply::Staged, true)
                .await
                .map_err(of_apply),
            None => Ok(()),
        }
    }

    pub(super) async fn register(&self, schematic: Option<&SchematicChoice>) -> StepResult {
        let Some(schematic) = schematic else {
            return Ok(());
        };
        Ok(factory::register(self.connector, &self.cluster.factory, schematic).await?)
    }

    pub(super) async fn reset(&self, address: Ipv4Addr, boot_id: &str) -> StepResult {
        self.is_on_boot(address, boot_id, false).await?;
        Ok(self.clients.talos.node(address).reset().await?)
    }

    /// Gives the name by which the node knows the image.
    async fn fetch_installer(
        &self,
        address: Ipv4Addr,
        installer: &Installer,
    ) -> Result<String, StepError> {
        self.register(installer.schematic.as_ref()).await?;
        let node = self.clients.talos.node(address);
        if installer.lifecycle {
            return Ok(node.pull_installer(&installer.reference).await?);
        }
        node.pull(&installer.reference, true).await?;
        Ok(installer.reference.clone())
    }

    pub(super) async fn restart(
        &self,
        edit: &Edit,
        kind: RestartKind,
        preconditions: &Preconditions,
        stage: Option<&Config>,
        installer: Option<&Installer>,
        mark_after: Option<&Mark>,
    ) -> StepResult {
        let node = self.clients.talos.node(preconditions.node);
        // A second install would overwrite the image that the node runs, and could fall back to.
        // Where the node cannot tell, the reboot shows what is on its disk.
        if let Some((version, mark_after)) = installer
            .and_then(|installer| installer.may_have_installed.as_ref())
            .zip(mark_after)
            && node.has_installed(version).await? != Some(false)
        {
            return self
                .edit(&Edit {
                    mark: Some(mark_after.clone().into()),
                    ..edit.clone()
                })
                .await;
        }
        let image = match installer {
            Some(installer) => self.fetch_installer(preconditions.node, installer).await?,
            None => String::new(),
        };
        if let Some(config) = stage {
            node.apply(config, Apply::Staged, false)
                .await
                .map_err(of_apply)?;
        }
        if kind != RestartKind::Install {
            let_kubelet_report(preconditions).await;
            if preconditions.forfeit_leadership {
                node.forfeit_leadership().await?;
            }
        }
        // It is about to lose its power without a drain, on the word of an earlier pass.
        if preconditions.boot_id.is_none() && node.is_up().await.unwrap_or(false) {
            return Err(retry(format!("{} answers again", preconditions.node)));
        }
        self.recheck(preconditions).await?;
        let checked = Instant::now();
        let mut still_asked = preconditions.clone();
        if kind == RestartKind::PowerCycle && edit.vm().is_some() {
            let cuts_power = preconditions.boot_id.is_none();
            self.proxmox()?
                .edit_for_power_cycle(edit, cuts_power)
                .await?;
            // Proxmox may have unplugged its NIC, which only the power cycle brings back.
            still_asked.boot_id.take_if(|_| edit.changes_a_nic());
        } else {
            self.edit(edit).await?;
        }
        if checked.elapsed() > FRESH {
            self.recheck(&still_asked).await?;
        }
        match (kind, edit.vm()) {
            (RestartKind::Install, _) => node.install(image).await?,
            (RestartKind::Upgrade, _) => {
                node.upgrade(&image, installer.is_some_and(|installer| installer.force))
                    .await?
            }
            (RestartKind::Reboot, _) | (RestartKind::PowerCycle, None) => node.reboot().await?,
            // A guest that does not answer would not shut down either. The planner starts it again.
            (RestartKind::PowerCycle, Some(vm)) if preconditions.boot_id.is_none() => {
                self.cut_power(vm, preconditions).await?
            }
            (RestartKind::PowerCycle, Some(vm)) => {
                self.proxmox()?.client.power(vm, Power::Reboot).await?
            }
        }
        let Some(mark_after) = mark_after else {
            return Ok(());
        };
        self.edit(&edit.then(mark_after.clone())).await
    }

    /// The guest stands still from before the last check, so that it cannot wake and take pods.
    /// HA carries a stop out only some rounds later.
    async fn cut_power(&self, vm: &VmAt, preconditions: &Preconditions) -> StepResult {
        let proxmox = self.proxmox()?.client;
        // It has lost its power already. HA may be starting it, and would stop it again later.
        if !proxmox.is_running(&vm.host, vm.vmid).await? {
            return Ok(());
        }
        // A QEMU that hangs refuses, and is stopped all the same.
        let _ = proxmox.power(vm, Power::Pause).await;
        let error = match self.recheck_needs_no_drain(preconditions).await {
            Ok(()) => match proxmox.power(vm, Power::Stop).await {
                Err(error) if !error.is_uncertain() => error.into(),
                stopped => return Ok(stopped?),
            },
            Err(error) => error,
        };
        proxmox.power(vm, Power::Resume).await?;
        Err(error)
    }

    async fn shut_down(
        &self,
        edit: &Edit,
        bypasses_ha: bool,
        preconditions: &Preconditions,
    ) -> StepResult {
        let (proxmox, node) = (self.proxmox()?, self.clients.talos.node(preconditions.node));
        let vm = edit.vm().ok_or_else(|| misplanned("VM"))?;
        let_kubelet_report(preconditions).await;
        self.edit(edit).await?;
        let prepared = async {
            if bypasses_ha {
                proxmox.bypass_ha(vm).await?;
            }
            if preconditions.forfeit_leadership {
                node.forfeit_leadership().await?;
            }
            self.recheck(preconditions).await
        };
        if let Err(error) = prepared.await {
            if bypasses_ha {
                // It may have to wait long for its turn now.
                let _ = proxmox
                    .client
                    .set_ha_state(vm.vmid, &HaState::Started)
                    .await;
            }
            return Err(error);
        }
        if preconditions.boot_id.is_some() {
            // At the power button, Talos would first evict the pods that the drain has spared.
            node.shut_down().await?;
        }
        proxmox.shut_down(edit).await
    }

    /// The health checks once more, from the nodes themselves.
    pub(super) async fn recheck(&self, preconditions: &Preconditions) -> StepResult {
        self.recheck_needs_no_drain(preconditions).await?;
        let own = preconditions
            .boot_id
            .iter()
            .map(|boot_id| self.is_on_boot(preconditions.node, boot_id, false));
        let peers = preconditions
            .peers
            .iter()
            .map(|(address, boot_id)| self.is_on_boot(*address, boot_id, true));
        futures::try_join!(
            try_join_all(own.chain(peers)),
            self.recheck_voters(&preconditions.voters)
        )
        .map(drop)
    }

    async fn recheck_needs_no_drain(&self, preconditions: &Preconditions) -> StepResult {
        // Where Kubernetes does not answer, no drain is to be had either.
        if let Some(NodeAt { server, name, .. }) = &preconditions.undrained
            && let Ok(true) = self.clients.kubernetes.at(*server).is_ready(name).await
        {
            return Err(retry(format!("{name} is Ready again, and needs a drain")));
        }
        Ok(())
    }

    async fn is_on_boot(&self, address: Ipv4Addr, boot_id: &str, running: bool) -> StepResult {
        let node = self.clients.talos.node(address);
        let holds = node.boot_id().await? == boot_id && (!running || node.is_up().await?);
        holds
            .then_some(())
            .ok_or_else(|| retry(format!("{address} is rebooting, or has rebooted")))
    }
}

/// A node that answers and is not Ready may have come back only just now, and then needs a drain.
async fn let_kubelet_report(preconditions: &Preconditions) {
    if preconditions.undrained.is_some() && preconditions.boot_id.is_some() {
        sleep(TIME_TO_REPORT).await;
    }
}
