//! A follow-up is a pass that reads only the nodes at work, and the lists. It takes the others as
//! they last were, so nothing but the rest of such a node's own turn may be decided on it.

use std::collections::BTreeSet;
use std::time::Duration;

use kedge_io::observe::Bystanders;
use kedge_model::{
    AnyMark, KubernetesStep, Mark, MarkStep, NodeStep, Object, Observed, RestartKind, Step,
};

/// After how long every node is read again, whatever the interval.
const LONGEST: Duration = Duration::from_secs(60);
/// A drain begins only this soon after every node was seen.
const LONGEST_BEFORE_CORDON: Duration = Duration::from_secs(10);

fn is_at_work(mark: &Mark) -> bool {
    (mark.claim.is_some() || mark.unverified.is_some()) && mark.halt.is_none()
}

pub fn has_node_at_work(observed: &Observed) -> bool {
    let in_vms = observed
        .vms
        .values()
        .filter_map(|vm| vm.known()?.mark.as_ref());
    in_vms.chain(observed.metal.values()).any(is_at_work)
}

/// None if no follow-up is called for. `busy` are the objects on which steps run.
pub fn bystanders<'a>(
    observed: Observed,
    busy: impl Iterator<Item = &'a Object>,
) -> Option<Bystanders> {
    let node = |object: &'a Object| match object {
        Object::Node(name) => Some(name.as_str()),
        _ => None,
    };
    let busy: BTreeSet<_> = busy.map(node).collect::<Option<_>>()?;
    (!busy.is_empty() || has_node_at_work(&observed)).then(|| Bystanders::of(observed, &busy))
}

/// `age` is how long ago every node was read.
pub fn is_recent_enough(age: Duration) -> bool {
    age < LONGEST
}

pub fn permits(step: &Step, age: Duration) -> bool {
    match step {
        Step::Kubernetes(KubernetesStep::Cordon { .. }) => age < LONGEST_BEFORE_CORDON,
        Step::Kubernetes(KubernetesStep::Evict { .. } | KubernetesStep::Uncordon { .. }) => true,
        Step::Node(NodeStep::Restart { kind, .. }) => *kind == RestartKind::Install,
        Step::Node(NodeStep::Reconfigure { is_inert, .. }) => *is_inert,
        // One that ends a node's turn.
        Step::Mark(MarkStep::Edit { edit, .. }) => {
            let is_done = |mark: &Mark| !is_at_work(mark) && mark.halt.is_none() && !mark.leaving;
            edit.set.is_empty() && matches!(&edit.mark, Some(AnyMark::Node(mark)) if is_done(mark))
        }
        _ => false,
    }
}
