//! Cordoning, draining and uncordoning a claimed node.

use super::gates::REMOVAL;
use super::view::{ClusterView, ManagedNode};
use kedge_model::{Blocker, ChangeKey, CordonAnnotation, Next, Step, StepErrorKind};
use kedge_model::{KubeNode, Pod, PodOwner};

impl ClusterView<'_> {
    /// The next move until the cluster can spare the node and nothing runs on it. None once it may go down.
    pub fn vacate(&self, member: &ManagedNode, key: &ChangeKey, target: &str) -> Option<Next> {
        let down = self.is_down(member);
        // A removal has its own check of the quorum, and a silent member keeps any newcomer from joining.
        let is_unreachable = member.talos().is_none() && target != REMOVAL;
        let may_vote = member.is_control_plane() && (member.etcd_voter_id().is_some() || is_unreachable);
        let objection = match down {
            false => self.unhealthy_reason(member).or_else(|| self.objection_to_losing(member)),
            true if may_vote => self.voters_objection(member),
            true => None,
        };
        if let Some(objection) = objection {
            return Some(Blocker::Health.because(objection));
        }
        self.drain(member, key, target)
    }

    /// The next move until the node is cordoned, and its pods are gone.
    pub fn drain(&self, member: &ManagedNode, key: &ChangeKey, target: &str) -> Option<Next> {
        let down = self.is_down(member);
        // No kubelet would act on an eviction from a node that is not Ready.
        let (node, at) = member.kube.filter(|node| node.ready).zip(member.node_at())?;
        let keep_cordon = node.cordon_annotation.as_ref().map_or(node.cordoned, |hold| hold.keep_cordon);
        let hold = CordonAnnotation { target: target.to_owned(), boot_id: node.boot_id.clone(), keep_cordon };
        if !node.cordoned || node.cordon_annotation.as_ref() != Some(&hold) {
            let check = self
                .failing_check(member, key, target)
                .filter(|_| !down && node.cordon_annotation.is_none() && !member.mark.leaving);
            return check.or(Some(Step::Cordon { node: at, hold }.into()));
        }
        let Some(pods) = &node.pods else { return Some(Blocker::Health.because("its pods cannot be read")) };
        let pods: Vec<_> = pods.iter().filter(|pod| is_evicted(pod, target == REMOVAL)).collect();
        let first = *pods.first()?;
        let timeout = self.cluster.policy.drain_timeout;
        let started = self.context.progress.get(key).and_then(|progress| progress.draining_since);
        let pods: Vec<_> = pods.into_iter().filter(|pod| !pod.terminating).cloned().collect();
        Some(if started.is_some_and(|time| self.context.since(time) > timeout) {
            let budget = self.context.step_error(key).filter(|step_error| step_error.kind == StepErrorKind::Budget);
            let why = budget.map_or_else(
                || format!("pod {}/{} does not end", first.namespace, first.name),
                |budget| budget.reason.clone(),
            );
            let reason = format!(
                "{} was not drained in {}, and was not taken down: {why}",
                member.name(),
                humantime::format_duration(timeout)
            );
            self.halt(member, target, reason)
        } else if pods.is_empty() && started.is_some() {
            Blocker::Progress.because(format!("pod {}/{} is ending", first.namespace, first.name))
        } else {
            Step::Evict { server: at.server, pods }.into()
        })
    }

    /// Lifts kedge's own cordon, if there is one.
    pub fn uncordon(&self, member: &ManagedNode) -> Option<Next> {
        let node = member.kube?;
        let keep_cordon = node.cordon_annotation.as_ref()?.keep_cordon && node.cordoned;
        Some(Step::Uncordon { node: member.node_at()?, keep_cordon }.into())
    }

    /// A halted node goes back into service if it is fit to.
    pub fn while_halted(&self, member: &ManagedNode) -> Next {
        let uncordon = self.uncordon(member).filter(|_| self.unhealthy_reason(member).is_none());
        uncordon.unwrap_or_else(|| Blocker::Operator.because("the rollout is halted here"))
    }
}

/// Whether a drain evicts a pod. Nothing would make one without a controller again, so only a removal does, whose plan
/// has named it.
fn is_evicted(pod: &Pod, is_removal: bool) -> bool {
    match pod.owner {
        _ if pod.is_finished => false,
        PodOwner::DaemonSet | PodOwner::Kubelet => false,
        PodOwner::Controller => true,
        PodOwner::Nothing => is_removal,
    }
}

/// The running pods that nothing would make again, as `namespace/name`. None if they have not been read.
pub fn bare_pods(node: &KubeNode) -> Option<Vec<String>> {
    let is_bare = |pod: &&Pod| pod.owner == PodOwner::Nothing && !pod.is_finished && !pod.terminating;
    let bare = node.pods.as_ref()?.iter().filter(is_bare);
    Some(bare.map(|pod| format!("{}/{}", pod.namespace, pod.name)).collect())
}
