//! Cordoning, draining and uncordoning a claimed node, for a reboot or for its removal.

use std::time::Duration;

use kedge_model::{
    ChangeKey, CordonAnnotation, Countdown, Health, KubeNode, KubernetesStep, Next, Pod, PodOwner,
    Progress, REMOVAL_TARGET, Step, StepError, StepErrorKind, Wait,
};

use crate::node::ManagedNode;
use crate::view::ClusterView;

/// A reboot loses no volume, and what would detach it may have been evicted with nowhere to go.
const LONGEST_DETACH_BEFORE_REBOOT: Duration = Duration::from_secs(120);

pub struct Drain<'a> {
    pub view: &'a ClusterView<'a>,
    pub node: ManagedNode<'a>,
    /// The change that it is a part of.
    pub key: &'a ChangeKey,
    pub target: &'a str,
}

impl Drain<'_> {
    fn is_for_removal(&self) -> bool {
        self.target == REMOVAL_TARGET
    }

    /// Asked before each step of the drain, and before the node goes down.
    pub fn check_peers_allow_it(&self) -> Result<(), Wait> {
        let Self { view, node, .. } = self;
        if !view.is_down(node) {
            view.confirmed_health(node)?;
            return view.check_can_spare(node);
        }
        // A control plane that does not answer may still be a voter. Its removal goes on all the
        // same, because no new member can join until it is gone. The removal checks the quorum
        // itself.
        let may_vote = node.is_etcd_voter() || (node.talos().is_none() && !self.is_for_removal());
        if node.is_control_plane() && may_vote {
            view.check_other_control_planes_are_voters(node)?;
            if !self.is_for_removal() {
                if node.is_etcd_voter() && view.observed.etcd.known().is_none() {
                    return Err(Health::EtcdUnavailable.into());
                }
                view.check_other_etcd_members_are_voters(node)?;
            }
        }
        Ok(())
    }

    /// No kubelet would act on an eviction from a node that is not Ready, so that needs no drain.
    pub fn is_done(&self) -> bool {
        let Some(kube) = self.node.kube.filter(|kube| kube.ready) else {
            return true;
        };
        self.is_cordoned(kube)
            && kube
                .pods
                .as_ref()
                .is_some_and(|pods| !pods.iter().any(|pod| self.evicts(pod)))
            && (self.attached_volume(kube).is_none() || self.has_waited_enough_for_reboot())
    }

    /// One that no pod on the node uses any more. Its pod cannot start elsewhere until it has gone.
    fn attached_volume(&self, kube: &KubeNode) -> Option<String> {
        let pods = kube.pods.iter().flatten().filter(|pod| !pod.is_finished);
        let claims = Vec::from_iter(pods.flat_map(|pod| &pod.claims));
        let mut volumes = kube.volumes.iter();
        if let Some(left) =
            volumes.find(|it| it.claim.as_ref().is_none_or(|it| !claims.contains(&it)))
        {
            return Some(left.name.clone());
        }
        // Kubernetes may have forgotten one that the VM still holds.
        let vm = self
            .node
            .vm
            .filter(|_| self.is_for_removal() && kube.volumes.is_empty())?;
        let (slot, disk) = vm.pod_volumes().next()?;
        Some(format!("{} ({slot})", disk.get("").unwrap_or_default()))
    }

    fn detaching_for(&self) -> Duration {
        self.view
            .context
            .countdown_elapsed(self.key, Countdown::Detach)
    }

    fn has_waited_enough_for_reboot(&self) -> bool {
        let claim = self.node.mark.claim.as_ref();
        let has_gone_on = claim.is_some_and(|it| it.attempt.is_some() || it.installed.is_some());
        !self.is_for_removal()
            && (has_gone_on || self.detaching_for() > LONGEST_DETACH_BEFORE_REBOOT)
    }

    fn wait_for_volume(&self, volume: String) -> Next {
        let timeout = self.view.cluster.policy.drain_timeout;
        if self.is_for_removal() && self.detaching_for() > timeout {
            return Ok(self.halt(&format!("the volume {volume} stays attached")));
        }
        Err(Progress::Detaching(volume).into())
    }

    fn halt(&self, why: &str) -> Step {
        let timeout = humantime::format_duration(self.view.cluster.policy.drain_timeout);
        let name = self.node.name();
        let reason = format!("{name} was not drained in {timeout}, and was not taken down: {why}");
        self.view.halt(&self.node, self.target, reason)
    }

    /// For a drain that is not done.
    pub fn cordon_or_evict(&self) -> Next {
        let Self {
            view, node, key, ..
        } = self;
        let (kube, at) = node
            .kube
            .zip(node.node_at())
            .ok_or(Health::KubernetesUnavailable)?;
        if !self.is_cordoned(kube) {
            if !view.is_down(node) && kube.cordon_annotation.is_none() && !node.mark.leaving {
                view.check_policy_checks_pass()?;
            }
            return Ok(KubernetesStep::Cordon {
                node: at,
                annotation: self.annotation(kube),
                // See `soft_taint.rs`.
                to_taint: Vec::new(),
            }
            .into());
        }
        let left: Vec<_> = kube
            .pods
            .iter()
            .flatten()
            .filter(|pod| self.evicts(pod))
            .collect();
        let Some(Pod {
            namespace, name, ..
        }) = left.first()
        else {
            return match self.attached_volume(kube).filter(|_| kube.pods.is_some()) {
                Some(volume) => self.wait_for_volume(volume),
                None => Err(Health::PodsUnreadable.into()),
            };
        };
        let timeout = view.cluster.policy.drain_timeout;
        let started = view
            .context
            .progress
            .get(*key)
            .and_then(|progress| progress.draining_since);
        if started.is_some_and(|time| view.context.since(time) > timeout) {
            let why = match view.context.step_error(key) {
                Some(StepError {
                    kind: StepErrorKind::Budget,
                    reason,
                }) => reason.clone(),
                _ => format!("pod {namespace}/{name} does not end"),
            };
            return Ok(self.halt(&why));
        }
        let pods: Vec<Pod> = left
            .iter()
            .copied()
            .filter(|pod| !pod.terminating)
            .cloned()
            .collect();
        if pods.is_empty() && started.is_some() {
            return Err(Progress::PodEnding {
                namespace: namespace.clone(),
                name: name.clone(),
            }
            .into());
        }
        Ok(KubernetesStep::Evict {
            server: at.server,
            pods,
        }
        .into())
    }

    fn annotation(&self, kube: &KubeNode) -> CordonAnnotation {
        let keep_cordon = kube
            .cordon_annotation
            .as_ref()
            .map_or(kube.cordoned, |earlier| earlier.keep_cordon);
        CordonAnnotation {
            target: self.target.to_owned(),
            boot_id: kube.boot_id.clone(),
            keep_cordon,
            // The executor lists them, just before it cordons.
            pods: Vec::new(),
        }
    }

    fn is_cordoned(&self, kube: &KubeNode) -> bool {
        kube.cordoned
            && kube.cordon_annotation.as_ref().is_some_and(|cordon| {
                cordon.target == self.target && cordon.boot_id == kube.boot_id
            })
    }

    fn evicts(&self, pod: &Pod) -> bool {
        if pod.is_finished {
            return false;
        }
        match pod.owner {
            PodOwner::DaemonSet | PodOwner::Kubelet => false,
            // One that has come in spite of the cordon would only come back again.
            PodOwner::Controller => {
                !pod.ignores_cordon
                    || self
                        .node
                        .cordon_annotation()
                        .is_none_or(|cordon| cordon.pods.contains(&pod.uid))
            }
            // Nothing would make it again, so only a removal evicts it, whose plan has named it.
            PodOwner::Nothing => self.is_for_removal(),
        }
    }
}

/// The step that lifts kedge's own cordon, if there is one.
pub fn uncordon(node: &ManagedNode) -> Option<Step> {
    let keep_cordon = node.cordon_annotation()?.keep_cordon && node.kube?.cordoned;
    Some(
        KubernetesStep::Uncordon {
            node: node.node_at()?,
            keep_cordon,
        }
        .into(),
    )
}

/// The running pods that nothing would make again, as `namespace/name`. None if they have not been
/// read.
pub fn bare_pods(kube: &KubeNode) -> Option<Vec<String>> {
    let is_bare =
        |pod: &&Pod| pod.owner == PodOwner::Nothing && !pod.is_finished && !pod.terminating;
    let bare = kube.pods.as_ref()?.iter().filter(is_bare);
    Some(
        bare.map(|pod| format!("{}/{}", pod.namespace, pod.name))
            .collect(),
    )
}
