//! Is there consent for what would be lost?

use kedge_model::{
    BootstrapObject, Chore, ComponentAction, ComponentStep, ManifestDifference, NodeSpec,
    PlainKind, PlainMark, PodOwner, REMOVAL_TARGET, VmId,
};

use crate::nodes::{Node, names_host};
use crate::write::{Effect, NodeRef};
use crate::{Refusal, StepCheck};

/// The least that a person must have given. An approval of the change's id is enough for each.
enum Consent {
    Nothing,
    /// `--yes`, where the policy asks for it.
    Disruption,
    /// `--allow-destroy`.
    Destruction,
    /// It touches what is someone else's, so no flag will do.
    ById,
    /// A person must have run the command that does this, such as `kedge restore`.
    ExplicitCommand {
        is_given: bool,
    },
}

impl StepCheck<'_> {
    pub(crate) fn check_consent(&self) -> Result<(), Refusal> {
        let options = self.input.options;
        let has_consent = match self.needed_consent()? {
            Consent::Nothing => true,
            Consent::Disruption => !self.policy.approve_disruptive || options.allow_disruptive,
            Consent::Destruction => options.allow_destructive,
            Consent::ById => false,
            Consent::ExplicitCommand { is_given } => is_given,
        };
        if has_consent || self.is_among(&options.approved) {
            Ok(())
        } else {
            Err(Refusal::NoConsent)
        }
    }

    /// Whether the change goes by one of these approvals' ids.
    pub(crate) fn is_among(&self, ids: &std::collections::BTreeSet<String>) -> bool {
        let asked = self.change.approval.iter().map(|approval| &approval.id);
        asked
            .chain(&self.change.covered_by)
            .any(|id| ids.contains(id))
    }

    fn needed_consent(&self) -> Result<Consent, Refusal> {
        let options = self.input.options;
        let node = self.node();
        let is_removal = node
            .and_then(|node| node.mark.claim.as_ref())
            .is_some_and(|claim| claim.target == REMOVAL_TARGET);
        Ok(match (self.write.effect, node) {
            _ if self.is_allowed_repair() || self.is_agreed_discard() => Consent::Nothing,
            (Effect::Adopts(_), _) => Consent::ExplicitCommand {
                is_given: options.adopt,
            },
            (Effect::Unmarks, _) => Consent::ExplicitCommand {
                is_given: options.release.is_some(),
            },
            (Effect::Bootstraps { recovers: true }, _) => Consent::ExplicitCommand {
                is_given: options.restore,
            },
            // Without a VM, no mark could have told of an earlier bootstrap.
            (Effect::Bootstraps { .. }, _)
                if self.nodes.all.iter().all(|node| node.vm.is_none()) && self.vms.is_empty() =>
            {
                Consent::ById
            }
            (Effect::Bootstraps { .. }, _) if self.is_s3_unread() => Consent::ById,
            (Effect::AppliesSdn(update), _) if !update.existing.is_empty() => Consent::ById,
            // It erases a machine that Git identifies only by its address.
            (Effect::GivesFirstConfig { .. }, Some(node))
                if node.vm.is_none() && self.declared_uuid(&node.mark.node).is_none() =>
            {
                Consent::ById
            }

            (
                Effect::Claims {
                    for_removal: true, ..
                },
                _,
            ) => Consent::Destruction,
            (Effect::Drains(..), Some(node)) if is_removal || node.mark.leaving => {
                consent_to_removal(&node)
            }
            (Effect::Drains(_, pods), _) => {
                match pods.iter().find(|pod| pod.owner == PodOwner::Nothing) {
                    Some(pod) => {
                        return Err(Refusal::UndeclaredData(format!(
                            "the pod {}/{}",
                            pod.namespace, pod.name
                        )));
                    }
                    None => self.consent_to_disruption(),
                }
            }
            (Effect::LeavesEtcd(_) | Effect::Erases(_), Some(node)) => consent_to_teardown(&node)?,
            (Effect::RemovesVm(vmid), _) => self.consent_to_remove_vm(vmid)?,
            (Effect::RemovesEtcdMember(id), _) => self.consent_to_remove_member(id),
            (Effect::DeletesKubeNode(name), _) => {
                match self
                    .nodes
                    .find(NodeRef::KubeNode(name), self.change.object.node())
                {
                    Some(node) if node.mark.leaving => consent_to_removal(&node),
                    _ => Consent::ById,
                }
            }

            (Effect::AppliesManifests(objects), _)
                if objects.iter().any(|object| self.is_contested(object)) =>
            {
                Consent::ById
            }
            (Effect::PrunesManifests(keys), _) => {
                let kinds = [
                    "Namespace",
                    "CustomResourceDefinition",
                    "PersistentVolume",
                    "PersistentVolumeClaim",
                ];
                match keys.iter().find(|key| kinds.contains(&key.kind.as_str())) {
                    Some(key) => return Err(Refusal::UndeclaredData(key.to_string())),
                    None => Consent::Destruction,
                }
            }
            (Effect::ChangesComponent(step), _) => consent_to_component(step),
            (
                Effect::Harmless
                | Effect::UnlocksSdn
                | Effect::AppliesSdn(_)
                | Effect::CreatesVm(_)
                | Effect::StartsVm
                | Effect::SetsHaState(..)
                | Effect::Migrates(..)
                | Effect::MovesDisk(..)
                | Effect::RemovesTemplate(..)
                | Effect::DeletesSeed(_)
                | Effect::PowerCyclesPlainVm
                | Effect::ChangesHaRule(_)
                | Effect::GivesFirstConfig { .. }
                | Effect::Reconfigures { .. }
                | Effect::Claims { .. }
                | Effect::Restarts(_)
                | Effect::RetriesJoin(_)
                | Effect::Defragments(_)
                | Effect::Uncordons(_)
                | Effect::LabelsKubeNode(_)
                | Effect::PullsImage(_)
                | Effect::Bootstraps { .. }
                | Effect::AppliesManifests(_),
                _,
            ) => self.consent_to_disruption(),
            (Effect::LeavesEtcd(_) | Effect::Erases(_), None) => return Err(Refusal::NotObserved),
        })
    }

    fn consent_to_disruption(&self) -> Consent {
        if self.begins_a_disruption() {
            Consent::Disruption
        } else {
            Consent::Nothing
        }
    }

    fn consent_to_remove_vm(&self, vmid: VmId) -> Result<Consent, Refusal> {
        let vm = self.vm(vmid).ok_or(Refusal::NotObserved)?;
        let declared_disks = vm
            .mark
            .as_ref()
            .map(|mark| &mark.disks)
            .or(vm.plain_mark.as_ref().map(|mark| &mark.disks));
        let is_declared =
            |slot: &str| declared_disks.is_some_and(|disks| disks.iter().any(|own| own == slot));
        let boot = vm.boot_disk().map(|(slot, _)| slot);
        // A running VM is only stopped.
        if let Some((slot, _)) = vm
            .disks()
            .find(|(slot, _)| Some(*slot) != boot && !is_declared(slot))
            && !vm.running
        {
            return Err(Refusal::UndeclaredData(format!(
                "the disk {slot} of VM {vmid}"
            )));
        }
        if let Some(node) = self.nodes.in_vm(vmid) {
            return consent_to_teardown(&node);
        }
        let is_undeclared = self
            .proxmox_state
            .undeclared_vms
            .iter()
            .any(|vm| vm.vmid == vmid);
        match (&vm.mark, &vm.plain_mark) {
            (Some(mark), _) if is_undeclared => Ok(Consent::ExplicitCommand {
                is_given: self.input.options.destroy.as_ref() == Some(&mark.cluster),
            }),
            (None, Some(mark))
                if is_undeclared && mark.kind == PlainKind::Vm && !self.is_still_in_git(mark) =>
            {
                Ok(Consent::Destruction)
            }
            (None, Some(mark))
                if self
                    .input
                    .options
                    .orders
                    .instance(&mark.name, Chore::Replace)
                    == Some(&vm.fingerprint()) =>
            {
                Ok(Consent::Destruction)
            }
            _ => Err(Refusal::NotBeingRemoved(format!("VM {vmid}"))),
        }
    }

    /// Under any Proxmox, since two entries of kedge.yaml may be the same Proxmox cluster.
    fn is_still_in_git(&self, mark: &PlainMark) -> bool {
        let mut declared = self
            .input
            .desired
            .proxmox
            .values()
            .flat_map(|proxmox| &proxmox.vms);
        declared.any(|guest| guest.name == mark.name && guest.vmid == mark.vmid)
    }

    fn consent_to_remove_member(&self, id: u64) -> Consent {
        let member = self
            .nodes
            .etcd()
            .and_then(|etcd| etcd.members.iter().find(|member| member.id == id));
        let is_its = |spec: &NodeSpec| {
            let of_vm = spec
                .vm
                .as_ref()
                .and_then(|guest| guest.settings.get("name"));
            let names = [
                Some(spec.name.clone()),
                of_vm.map(ToString::to_string),
                spec.config.static_hostname(),
            ];
            member.is_some_and(|member| {
                names
                    .iter()
                    .flatten()
                    .any(|name| names_host(name, &member.name))
                    || spec.ip.is_some_and(|ip| member.addresses.contains(&ip))
                    || self.nodes.all.iter().any(|node| {
                        node.mark.node == spec.name && self.nodes.is_member_of(member, node)
                    })
            })
        };
        if let Some(node) = self.nodes.all.iter().find(|node| {
            node.mark.leaving && member.is_some_and(|member| self.nodes.is_member_of(member, node))
        }) {
            return consent_to_removal(node);
        }
        let is_declared = self
            .nodes
            .cluster
            .iter()
            .flat_map(|cluster| &cluster.nodes)
            .any(is_its);
        if is_declared {
            Consent::Destruction
        } else {
            Consent::ById
        }
    }

    /// Someone else has edited or deleted it.
    fn is_contested(&self, object: &BootstrapObject) -> bool {
        let manifests = self
            .nodes
            .observed
            .and_then(|observed| observed.manifests.known());
        manifests
            .iter()
            .flat_map(|manifests| &manifests.differences)
            .any(|(found, difference)| {
                found.key == object.key
                    && matches!(
                        difference,
                        ManifestDifference::Contested(_) | ManifestDifference::Deleted
                    )
            })
    }
}

/// A claim for the removal is the record that a person agreed to it.
fn consent_to_removal(node: &Node) -> Consent {
    let is_agreed = node
        .current_claim()
        .is_some_and(|claim| claim.target == REMOVAL_TARGET);
    if is_agreed {
        Consent::Nothing
    } else {
        Consent::Destruction
    }
}

/// Only a node that has been drained, and is recorded as leaving, is taken apart.
fn consent_to_teardown(node: &Node) -> Result<Consent, Refusal> {
    if node.mark.leaving {
        Ok(consent_to_removal(node))
    } else {
        Err(Refusal::NotBeingRemoved(node.name()))
    }
}

fn consent_to_component(step: &ComponentStep) -> Consent {
    let deletes = matches!(
        step.action,
        ComponentAction::Delete(_) | ComponentAction::Uninstall
    );
    if !step.named.foreign.is_empty() {
        Consent::ById
    } else if deletes || !step.named.lost.is_empty() {
        Consent::Destruction
    } else {
        Consent::Nothing
    }
}
