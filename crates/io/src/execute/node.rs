//! Configuring a node, and taking it down.

use kedge_model::NodeStep;

use std::net::Ipv4Addr;
use std::time::Duration;

use futures::future::try_join_all;
use tokio::time::Instant;

use super::step_error::of_apply;
use super::{OnCluster, StepResult, retry};
use crate::clients::factory;
use crate::clients::proxmox::Power;
use crate::clients::talos::Apply;
use kedge_machineconfig::Config;
use kedge_model::{
    Edit, Installer, Mark, Preconditions, Pull, RestartKind, SchematicChoice, StepError,
    StepErrorKind, family,
};

/// How much longer than the settle time a config stays on trial.
const TRIAL_MARGIN: Duration = Duration::from_secs(50);
/// For how long the preconditions count as just checked.
const FRESH: Duration = Duration::from_millis(500);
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
        if preconditions.forfeit_leadership && kind != RestartKind::Install {
            node.forfeit_leadership().await?;
        }
        self.recheck(preconditions).await?;
        let checked = Instant::now();
        let mut still_asked = preconditions.clone();
        if kind == RestartKind::PowerCycle && edit.vm().is_some() {
            self.proxmox()?.edit_for_power_cycle(edit).await?;
            // Proxmox may have unplugged its NIC, which only the power cycle brings back.
            still_asked
                .boot_id
                .take_if(|_| edit.set.keys().any(|key| family(key) == "net"));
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
            (RestartKind::PowerCycle, Some(vm)) => {
                // A guest that does not answer would not shut down either. The planner starts it
                // again.
                let power = if preconditions.boot_id.is_some() {
                    Power::Reboot
                } else {
                    Power::Stop
                };
                self.proxmox()?.client.power(vm, power).await?;
            }
        }
        let Some(mark_after) = mark_after else {
            return Ok(());
        };
        self.edit(&edit.then(mark_after.clone())).await
    }

    /// The health checks once more, from the nodes themselves.
    pub(super) async fn recheck(&self, preconditions: &Preconditions) -> StepResult {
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

    async fn is_on_boot(&self, address: Ipv4Addr, boot_id: &str, running: bool) -> StepResult {
        let node = self.clients.talos.node(address);
        let holds = node.boot_id().await? == boot_id && (!running || node.is_up().await?);
        holds
            .then_some(())
            .ok_or_else(|| retry(format!("{address} is rebooting, or has rebooted")))
    }
}
