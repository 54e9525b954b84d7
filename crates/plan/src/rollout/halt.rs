//! When a rollout halts, and for how long that holds.

use kedge_model::{
    Blocker, ChangeKey, Countdown, Halt, Health, MAINTENANCE_TARGET, Next, Operator, Progress,
    REMOVAL_TARGET, Step, Wait,
};

use crate::node::ManagedNode;
use crate::view::ClusterView;

impl<'a> ClusterView<'a> {
    /// The halt in a mark, unless Git wants something else of the node by now, or a person has
    /// resumed.
    pub fn standing_halt(&self, node: &ManagedNode<'a>) -> Option<&'a Halt> {
        let halt = node.mark.halt.as_ref()?;
        let is_unchanged = match self.declared().find(|(_, declared)| declared.is(node)) {
            Some(_) if halt.target == MAINTENANCE_TARGET => self.is_on_listed_host(node),
            Some((spec, _)) => self.is_target(spec, &halt.target),
            None => halt.target == REMOVAL_TARGET,
        };
        (is_unchanged && !self.context.options.lifted.contains(&halt.at)).then_some(halt)
    }

    pub fn new_halt(&self, target: &str, reason: String) -> Halt {
        Halt {
            target: target.to_owned(),
            reason,
            at: self.context.now,
        }
    }

    pub fn halt(&self, node: &ManagedNode, target: &str, reason: String) -> Step {
        node.update_mark("halt the rollout", |mark| {
            mark.halt = Some(self.new_halt(target, reason))
        })
    }

    /// Two waits have a timeout: that for a node to recover, and that for one of `policy.checks`.
    pub fn halt_if_overdue(
        &self,
        node: &ManagedNode,
        key: &ChangeKey,
        target: &str,
        wait: Wait,
    ) -> Next {
        let policy = &self.cluster.policy;
        match wait {
            Wait::Progress(Progress::Recovering(why))
                if self.context.waited(key, Blocker::Progress) > policy.health_timeout =>
            {
                let timeout = humantime::format_duration(policy.health_timeout);
                Ok(self.halt(node, target, format!("after {timeout}, {why}")))
            }
            Wait::Health(Health::CheckFails { position, .. })
                if self
                    .context
                    .countdown_elapsed(key, Countdown::Check(position))
                    > policy.checks[position].timeout =>
            {
                Ok(self.halt(node, target, wait.to_string()))
            }
            wait => Err(wait),
        }
    }

    /// A halted node goes back into service if it is healthy.
    pub fn while_halted(&self, node: &ManagedNode) -> Next {
        match super::drain::uncordon(node) {
            Some(step) if self.confirmed_health(node).is_ok() => Ok(step),
            _ => Err(Operator::HaltedHere.into()),
        }
    }
}
