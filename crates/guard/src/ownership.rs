//! Is this ours?

use kedge_model::{Action, HaState, LiveVm, Machine, Owner, SdnUpdate, Seed, Seen, VmId};

use crate::write::Effect;
use crate::{Observation, Refusal, StepCheck};

impl<'a> StepCheck<'a> {
    pub(crate) fn check_is_ours(&self) -> Result<(), Refusal> {
        let not_ours = |what: String| Err(Refusal::NotOurs(what));
        for vmid in &self.write.vms {
            if !self.vm(*vmid).is_some_and(|vm| self.has_our_mark(vm)) {
                return not_ours(format!("VM {vmid}"));
            }
        }
        let node = self.node();
        if self.write.node_ref().is_some() && node.is_none() {
            return not_ours("the node".into());
        }
        if let Some(vm) = node.and_then(|node| node.vm) {
            self.check_not_held(vm)?;
        }
        match self.write.effect {
            Effect::CreatesVm(vmid) if !matches!(self.seen(vmid), Some(Seen::Absent)) => {
                not_ours(format!("the id {vmid}"))
            }
            Effect::StartsVm
            | Effect::RemovesVm(_)
            | Effect::PowerCyclesPlainVm
            | Effect::Migrates(..)
            | Effect::MovesDisk(..)
            | Effect::RemovesTemplate(..) => self
                .write
                .vms
                .iter()
                .filter_map(|vmid| self.vm(*vmid))
                .try_for_each(|vm| self.check_not_held(vm)),
            Effect::DeletesSeed(volume) => {
                let Some(vmid) = Seed::owner(volume, &self.input.desired.site) else {
                    return not_ours(volume.to_owned());
                };
                let is_going = matches!(self.change.action, Action::Remove | Action::Replace);
                let needs_it =
                    |vm: &LiveVm| vm.attached_seed() == Some(volume) && (vm.running || !is_going);
                if self.vm(vmid).is_some_and(needs_it) {
                    return Err(Refusal::NotBeingRemoved(volume.to_owned()));
                }
                Ok(())
            }
            Effect::SetsHaState(vmid, state) => {
                let is_ours = |vm: &LiveVm| {
                    if *state == HaState::Started {
                        return vm.bypasses_ha();
                    }
                    !vm.running
                        && (vm.is_stopped_for_maintenance()
                            || vm.power_cycle().is_some_and(|own| own.resets_ha))
                };
                if self.vm(vmid).is_some_and(is_ours) {
                    return Ok(());
                }
                not_ours(format!("the HA state of VM {vmid}"))
            }
            Effect::ChangesHaRule(name) if !self.is_our_rule(name) => {
                not_ours(format!("the HA rule {name}"))
            }
            Effect::AppliesSdn(update) => match self.staged_by_others(update) {
                Some(what) => not_ours(format!("what is staged for {what}")),
                None => Ok(()),
            },
            // The cluster would be left half marked.
            Effect::Unmarks if self.unreadable_node().is_some() => Err(Refusal::NotObserved),
            Effect::Adopts(vms) => match vms
                .iter()
                .find(|(at, _)| self.vm(at.vmid).is_none_or(is_marked))
            {
                Some((at, _)) => not_ours(format!("VM {}", at.vmid)),
                None => Ok(()),
            },
            // A first config holds the cluster's keys.
            Effect::GivesFirstConfig { uuid, .. } => {
                let own = node.and_then(|node| match node.vm {
                    Some(vm) => Some(vm.uuid().unwrap_or_default()),
                    None => self.declared_uuid(&node.mark.node),
                });
                let is_waiting = matches!(
                    node.and_then(|node| node.machine),
                    Some(Machine::Maintenance { .. })
                );
                if !is_waiting || own.is_some_and(|own| !own.eq_ignore_ascii_case(uuid)) {
                    return not_ours(format!("the machine {uuid}"));
                }
                Ok(())
            }
            Effect::Uncordons(name) => {
                let is_ours = self
                    .nodes
                    .kube_nodes()
                    .iter()
                    .any(|kube| kube.name == name && kube.cordon_annotation.is_some());
                if is_ours {
                    Ok(())
                } else {
                    not_ours(format!("the cordon of {name}"))
                }
            }
            Effect::Harmless
            | Effect::UnlocksSdn
            | Effect::CreatesVm(_)
            | Effect::ChangesHaRule(_)
            | Effect::Unmarks
            | Effect::Reconfigures { .. }
            | Effect::Claims { .. }
            | Effect::Drains(..)
            | Effect::Restarts(_)
            | Effect::RetriesJoin(_)
            | Effect::Erases(_)
            | Effect::Bootstraps { .. }
            | Effect::Defragments(_)
            | Effect::LeavesEtcd(_)
            | Effect::RemovesEtcdMember(_)
            | Effect::DeletesKubeNode(_)
            | Effect::LabelsKubeNode(_)
            | Effect::PullsImage(_)
            | Effect::AppliesManifests(_)
            | Effect::PrunesManifests(_)
            | Effect::ChangesComponent(_) => Ok(()),
        }
    }

    /// Applying the SDN brings in all that is staged.
    fn staged_by_others(&self, update: &SdnUpdate) -> Option<String> {
        let Observation::Shared(shared) = self.input.observation else {
            return None;
        };
        let live = shared.sdn.as_ref()?.as_ref().ok()?;
        if let Some(host) = live.edited_hosts.first() {
            return Some(format!("the network of {host}"));
        }
        if let Some(kind) = live.staged_routing.first() {
            return Some((*kind).to_owned());
        }
        let (id, _) = live
            .objects
            .iter()
            .find(|(id, object)| object.is_pending && !update.wanted.0.contains_key(id))?;
        Some(id.to_string())
    }

    pub(crate) fn declared_uuid(&self, name: &str) -> Option<&'a str> {
        self.nodes
            .cluster?
            .nodes
            .iter()
            .find(|spec| spec.name == name)?
            .uuid
            .as_deref()
    }

    fn seen(&self, vmid: VmId) -> Option<&'a Seen<LiveVm>> {
        self.vms
            .get(&vmid)
            .or(self.proxmox_state.inventory.support_vms.get(&vmid))
    }

    pub(crate) fn vm(&self, vmid: VmId) -> Option<&'a LiveVm> {
        self.seen(vmid).and_then(Seen::known).or_else(|| {
            self.proxmox_state
                .undeclared_vms
                .iter()
                .find(|vm| vm.vmid == vmid)
        })
    }

    /// A node's VM must be of the cluster that is being reconciled, destroyed or released.
    fn has_our_mark(&self, vm: &LiveVm) -> bool {
        let site = &self.input.desired.site;
        match (&vm.mark, &vm.plain_mark) {
            (Some(mark), _) => mark.site == *site && self.current_cluster() == Some(&mark.cluster),
            (None, Some(mark)) => mark.site == *site,
            (None, None) => false,
        }
    }

    fn current_cluster(&self) -> Option<&'a String> {
        let options = self.input.options;
        self.nodes
            .cluster
            .map(|cluster| &cluster.name)
            .or(options.destroy.as_ref())
            .or(options.release.as_ref())
    }

    fn is_our_rule(&self, name: &str) -> bool {
        let rule = self
            .proxmox_state
            .ha_rules
            .iter()
            .flatten()
            .find(|rule| rule.name == name);
        let owner = rule.and_then(|rule| rule.notes.mark::<Owner>());
        owner.is_some_and(|owner| {
            owner.site == self.input.desired.site
                && owner.cluster.as_ref() == self.current_cluster()
        })
    }

    fn check_not_held(&self, vm: &LiveVm) -> Result<(), Refusal> {
        let is_tagged = vm.value("tags").is_some_and(|tags| {
            tags.split([';', ',', ' '])
                .any(|tag| tag.eq_ignore_ascii_case("kedge-hold"))
        });
        let ha = self.proxmox_state.ha_resources.get(&vm.vmid);
        let is_set_aside = ha.is_some_and(|ha| match ha.state {
            HaState::Disabled => vm.running || !vm.is_stopped_for_maintenance(),
            _ => ha.state == HaState::Ignored && !vm.bypasses_ha(),
        });
        if is_tagged || is_set_aside || vm.value("lock").is_some() {
            return Err(Refusal::Held(
                vm.value("name")
                    .map_or_else(|| vm.vmid.to_string(), String::from),
            ));
        }
        Ok(())
    }
}

fn is_marked(vm: &LiveVm) -> bool {
    vm.mark.is_some() || vm.plain_mark.is_some()
}
