//! The steps of a node's rollout. Whether one may be taken has been decided before.

use kedge_machineconfig::{Feature, Schematic};
use kedge_model::{
    Approval, Attempt, Change, Chore, Claim, ColdStart, Health, Image, Installed, Installer, Mark,
    Next, NodeStep, Progress, RestartKind, SchematicChoice, Step, Unhealthy,
};

use super::phase::attempts;
use super::{NodeRollout, drain};
use crate::chores::repair;
use crate::guest::cold_start::{LeftOff, Outcome};
use crate::guest::{VmDiff, settings};
use crate::{disk_growth, snapshots};

impl<'a> NodeRollout<'a> {
    pub(super) fn claim(&self) -> Step {
        let Self {
            view, diff, node, ..
        } = self;
        let from = node.talos().map(|talos| talos.image.version.clone());
        let claim = Claim {
            from,
            repairing: view.is_down(node),
            trial: view.staging.mark(node, self.key.1),
            chore: self.chore,
            ..node.new_claim(self.target.clone())
        };
        let is_rejected = view.context.rejection(&self.key).is_some();
        NodeStep::Claim {
            edit: Box::new(node.edit(|mark| {
                mark.claim = Some(claim);
                if self.chore == Some(Chore::Repair) {
                    mark.repair = Some(repair::counted(view, node));
                }
            })),
            node: node.address(),
            installer: diff
                .pending_image
                .as_ref()
                .map(|image| self.installer(image)),
            config: if is_rejected {
                None
            } else {
                diff.config_for_reboot().cloned()
            },
            snapshot_from: snapshots::source_before_claim(view, node),
        }
        .into()
    }

    /// For a node whose turn is near. Before the lifecycle service, an upgrade pulls into a store of
    /// its own, so nothing would be gained.
    pub(super) fn pull_ahead(&self, approval: &Approval) -> Option<Change> {
        let Self { view, node, .. } = self;
        let image = self.diff.pending_image.as_ref()?;
        if !self.has_lifecycle_service()
            || view.is_down(node)
            || view.staging.holds(node, self.key.1)
            || view.context.options.orders_only
        {
            return None;
        }
        let step = NodeStep::PullInstaller {
            node: node.address(),
            installer: self.installer(image),
        };
        let change = Change::safe(node.object(), self.key.1, Vec::new(), Ok(step.into()));
        Some(change.with_approval(Some(approval.clone())))
    }

    /// The attempt is written into the mark before it is made.
    pub(super) fn install_or_reboot(&self, claim: &'a Claim, kind: RestartKind) -> Step {
        let Self {
            view, diff, node, ..
        } = self;
        let mut attempt = Attempt {
            kind,
            count: attempts(claim, kind) + 1,
            at: view.context.now,
            boot_id: node.talos().map(|talos| talos.boot_id.clone()),
            image: diff.pending_image.clone(),
            cloud_init: None,
            was_off: false,
            cold_start: ColdStart::default(),
        };
        let power_cycled = diff.vm_diff.filter(|_| kind == RestartKind::PowerCycle);
        if let Some(vm_diff) = power_cycled {
            attempt.cloud_init = Some(settings::cloud_init_text(vm_diff.guest));
            attempt.cold_start = vm_diff.cold_start();
        }
        let mark_with = |installed, attempt| Mark {
            claim: Some(Claim {
                installed,
                attempt,
                ..claim.clone()
            }),
            cloud_init: diff.cloud_init.clone(),
            ..node.mark.clone()
        };

        let mut installed = self.installed(claim).cloned();
        let mut installer = None;
        let mut mark_after = None;
        if let (RestartKind::Install | RestartKind::Upgrade, Some(image)) =
            (kind, &diff.wanted_image)
        {
            let may_have_installed =
                (installed == Some(Installed::Uncertain)).then(|| image.version.clone());
            installer = Some(Installer {
                may_have_installed,
                ..self.installer(image)
            });
            if kind == RestartKind::Install {
                installed = Some(Installed::Uncertain);
                mark_after = Some(Box::new(mark_with(
                    Some(Installed::Image(image.clone())),
                    None,
                )));
            }
        }
        let stages_config = kind != RestartKind::Install && !self.has_config_failed();
        let mark = mark_with(installed, Some(attempt));
        let edit = match power_cycled {
            Some(vm_diff) => vm_diff.edit(Some(mark.into()), vm_diff.everything()),
            None => node.edit(|own| *own = mark),
        };
        let mut preconditions = view.preconditions(node);
        // An install takes nothing down, so it asks only etcd's members.
        if kind == RestartKind::Install {
            preconditions
                .peers
                .retain(|(peer, _)| preconditions.voters.contains(peer));
        }
        NodeStep::Restart {
            edit: Box::new(edit),
            kind,
            preconditions,
            stage: if stages_config {
                diff.config_for_reboot().cloned()
            } else {
                None
            },
            installer,
            mark_after,
        }
        .into()
    }

    /// The claim keeps its target, so a node that a new commit has brought up queues afresh.
    pub(super) fn bring_up(&self, vm_diff: VmDiff, record: &ColdStart) -> Next {
        let Self { view, node, .. } = self;
        let mark_with = |cold_start| {
            let mut mark = Mark {
                halt: None,
                ..node.mark.clone()
            };
            if let Some(attempt) = mark.claim.as_mut().and_then(|claim| claim.attempt.as_mut()) {
                attempt.at = view.context.now;
                attempt.cloud_init = Some(settings::cloud_init_text(vm_diff.guest));
                attempt.cold_start = cold_start;
            }
            mark.into()
        };
        let left_off = LeftOff {
            record,
            is_resumed: node.mark.halt.is_some(),
            last_error: view.context.step_error(&self.key),
            mark_with: &mark_with,
        };
        let name = node.name().to_owned();
        match vm_diff.bring_up(&left_off) {
            Outcome::Next(next) => next,
            Outcome::LeftToHa => Err(Progress::Recovering(Unhealthy::NotBack(name)).into()),
            Outcome::Failed(why) => Ok(view.halt(
                node,
                &self.target,
                format!("the VM of {name} does not start: {why}"),
            )),
        }
    }

    /// The claim goes last, since it is the record that the cordon is kedge's to lift.
    pub(super) fn uncordon_or_unclaim(&self) -> Step {
        if let Some(step) = drain::uncordon(&self.node) {
            return step;
        }
        self.node.update_mark("remove the claim", |mark| {
            mark.claim = None;
            mark.grown_in
                .take_if(|_| !disk_growth::is_recorded(&self.node));
            mark.halt = None;
            mark.cloud_init = self.diff.cloud_init.clone();
            // A chore has undone none of the settings that Git has dropped.
            if let (Some(vm_diff), None) = (self.diff.vm_diff, self.chore) {
                mark.declared = vm_diff.declared();
            }
        })
    }

    pub(super) fn halt(&self, claim: &'a Claim, reason: String) -> Step {
        self.node.update_mark("halt the rollout", |mark| {
            mark.halt = Some(self.view.new_halt(&claim.target, reason));
            mark.claim = Some(Claim {
                installed: self.installed(claim).cloned(),
                ..claim.clone()
            });
        })
    }

    /// Replaces the claim with one for what Git wants now, with fresh attempts.
    pub(super) fn retarget(&self, old: &'a Claim) -> Step {
        let node = &self.node;
        let never_came_back = node.talos().is_none() && old.attempt.is_some();
        let claim = Claim {
            from: old.from.clone(),
            trial: self.view.staging.mark(node, self.key.1),
            chore: self.chore,
            repairing: old.repairing
                || self.diff.rebooted
                || node.mark.halt.is_some()
                || never_came_back,
            installed: self.installed(old).cloned(),
            ..node.new_claim(self.target.clone())
        };
        node.update_mark("retry with the new target", |mark| {
            mark.claim = Some(claim);
            mark.halt = None;
            mark.cloud_init = self.diff.cloud_init.clone();
        })
    }

    pub(super) fn clear_halt_or_cordon(&self) -> Next {
        if self.node.mark.halt.is_some() {
            return Ok(self
                .node
                .update_mark("lift the halt", |mark| mark.halt = None));
        }
        self.view.confirmed_health(&self.node)?;
        drain::uncordon(&self.node).ok_or(Health::KubernetesUnavailable.into())
    }

    /// With it, the install and the reboot are two calls.
    pub(super) fn has_lifecycle_service(&self) -> bool {
        self.node
            .talos()
            .is_some_and(|talos| Feature::LifecycleService.is_in(talos.image.version.minor()))
    }

    fn installer(&self, image: &Image) -> Installer {
        let Self {
            view, diff, node, ..
        } = self;
        let mut schematic = diff.spec.schematic.clone();
        let id = match (&image.schematic, &schematic) {
            (Some(id), _) | (None, Some(SchematicChoice { id, .. })) => id.clone(),
            (None, None) => {
                let plain = Schematic::default();
                schematic = Some(SchematicChoice {
                    id: plain.id(),
                    text: Some(plain.canonical()),
                });
                plain.id()
            }
        };
        Installer {
            reference: view
                .cluster
                .factory
                .installer(diff.spec.build, &id, &image.version),
            schematic,
            lifecycle: self.has_lifecycle_service(),
            force: node.is_control_plane()
                && (!node.is_etcd_voter() || view.other_voters(node.address()).len() == 1),
            may_have_installed: None,
        }
    }
}
