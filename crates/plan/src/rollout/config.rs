//! Machine config changes that need no reboot. They are a rollout like any other: a node's mark
//! records that it has the new config, and no other node gets anything until that one has been seen
//! healthy on it.

use std::time::Duration;

use kedge_base::problem::Problem;
use kedge_machineconfig::Effect;
use kedge_model::{
    Action, Approval, Blocker, Change, ChangeKey, Countdown, Edit, Halt, Health, Impact, Layer,
    Mark, MarkLocation, Next, NodeStep, Operator, Plan, Progress, Queued, Step, StepError,
    StepErrorKind, Unhealthy, Unverified, Wait,
};

use crate::diff::{ConfigDiff, NodeDiff};
use crate::node::ManagedNode;
use crate::view::ClusterView;

/// Talos takes a moment to act on a config, whatever `policy.settle` says.
const SHORTEST_SETTLE: Duration = Duration::from_secs(1);

enum Phase<'a> {
    /// Behind this node.
    Queued(&'a str),
    Configuring(&'a ConfigDiff),
    Verifying,

    Held(Wait),
    /// The node has refused the config in a dry run, for this reason.
    Rejected(&'a str),
    /// The rollout is to halt, for this reason.
    Failed(&'a str),
    Halted,
    /// A commit or a person has lifted this halt.
    Resuming(&'a Halt),
}

/// One unclaimed node's part in it.
struct NodeConfigRollout<'a> {
    view: &'a ClusterView<'a>,
    diff: &'a NodeDiff<'a>,
    node: ManagedNode<'a>,
    key: ChangeKey,
    /// None once it has been applied.
    config: Option<&'a ConfigDiff>,
}

pub fn plan(view: &ClusterView, diffs: &[NodeDiff]) -> Plan {
    let mut plan = Plan::default();
    let mut due: Vec<_> = diffs
        .iter()
        .filter(|diff| diff.node.mark.claim.is_none())
        .collect();
    due.retain(|diff| pending(view, diff).is_some() || diff.node.mark.unverified.is_some());
    // An unhealthy node goes early, since the config may be what fixes it.
    due.sort_by_key(|diff| {
        (
            diff.node.mark.unverified.is_none(),
            view.staging.holds(&diff.node, Action::Update),
            !view.is_known_unhealthy(&diff.node),
        )
    });
    if !due.is_empty() {
        let approval = Approval {
            required_because: None,
            ..super::approval(view)
        };
        let first = due
            .iter()
            .map(|diff| diff.node)
            .find(|node| !node.is_held());
        for diff in due {
            let key = (diff.node.object(), Action::Update);
            let rollout = NodeConfigRollout {
                view,
                diff,
                node: diff.node,
                key,
                config: pending(view, diff),
            };
            let change = rollout.change(first, &approval);
            plan.note_refusal(&change.object, &change.next);
            plan.changes.push(change);
        }
    }
    for node in &view.removed_nodes {
        let is_verifying = node.mark.claim.is_none() && node.mark.unverified.is_some();
        if is_verifying && !node.is_held() && view.health_on_new_config(node).is_ok() {
            let next = record_once_settled(view, node, &(node.object(), Action::Update));
            plan.changes
                .push(Change::safe(node.object(), Action::Update, Vec::new(), next).queued());
        }
    }
    for diff in diffs {
        if awaits_upgrade(view, diff) && diff.node.mark.unverified.is_none() {
            let fields = diff
                .config
                .iter()
                .flat_map(|config| config.fields.clone())
                .collect();
            plan.changes.push(Change::safe(
                diff.node.object(),
                Action::Update,
                fields,
                Err(Queued::TalosUpgrade.into()),
            ));
        }
    }
    plan
}

impl<'a> NodeConfigRollout<'a> {
    fn next_step(&self, phase: &Phase) -> Next {
        let Self {
            view, node, key, ..
        } = self;
        match phase {
            Phase::Queued(first) => Err(Queued::Behind((*first).to_owned()).into()),
            Phase::Configuring(config) => {
                self.check_may_configure()?;
                Ok(reconfigure(view, node, config))
            }
            Phase::Verifying => verify(view, node, key, &self.target()),

            Phase::Held(wait) => Err(wait.clone()),
            Phase::Rejected(reason) => Err(Problem::new(*reason).hint("fix the patches").into()),
            Phase::Failed(reason) => Ok(halt(view, node, &self.target(), (*reason).to_owned())),
            Phase::Halted => Err(Operator::HaltedHere.into()),
            Phase::Resuming(halt) => Ok(self.lift(halt)),
        }
    }

    /// `first` is the node at the head of the queue.
    fn phase(&self, first: Option<ManagedNode<'a>>) -> Phase<'a> {
        let Self { view, node, .. } = self;
        if let Err(hold) = node.check_not_held() {
            return Phase::Held(hold);
        }
        if let Some(first) = first
            && !first.is(node)
            && node.mark.unverified.is_none()
            && !self.reverts_drift()
        {
            return Phase::Queued(first.name());
        }
        if let Some(halt) = &node.mark.halt {
            // Without an unverified config, the halt is the reboot rollout's to lift.
            if view.standing_halt(node).is_some() || node.mark.unverified.is_none() {
                return Phase::Halted;
            }
            return Phase::Resuming(halt);
        }
        match (view.context.step_error(&self.key), self.config) {
            (
                Some(StepError {
                    kind: StepErrorKind::Rejected,
                    reason,
                }),
                Some(_),
            ) => Phase::Rejected(reason),
            (
                Some(StepError {
                    kind: StepErrorKind::LostContact,
                    reason,
                }),
                _,
            ) => Phase::Failed(reason),
            (_, Some(config)) => Phase::Configuring(config),
            (_, None) => Phase::Verifying,
        }
    }

    fn change(&self, first: Option<ManagedNode<'a>>, approval: &Approval) -> Change {
        let Self { view, node, .. } = self;
        let phase = self.phase(first);
        let next = self.next_step(&phase);
        let name = match phase {
            Phase::Configuring(_) if next.is_ok() => "configuring",
            Phase::Queued(_) | Phase::Configuring(_) | Phase::Rejected(_) => super::QUEUED,
            Phase::Verifying => "verifying",
            Phase::Held(_) => "held",
            Phase::Failed(_) => "failed",
            Phase::Halted => "halted",
            Phase::Resuming(_) => "resuming",
        };
        let fields = self
            .config
            .map(|config| config.fields.clone())
            .unwrap_or_default();
        if !node.has_joined()
            || self
                .config
                .is_none_or(|config| config.impact == Impact::Safe)
        {
            return Change::safe(node.object(), Action::Update, fields, next)
                .queued()
                .in_phase(name);
        }
        let writes_only_the_mark = matches!(next, Ok(Step::Mark(_)));
        let is_broken = node.mark.unverified.is_some() && view.is_known_unhealthy(node);
        let approval = Approval {
            skips_window: is_broken || self.reverts_drift(),
            ..approval.clone()
        };
        let approval = (!writes_only_the_mark).then_some(approval);
        Change::disruptive(node.object(), Action::Update, fields, next, approval).in_phase(name)
    }

    fn check_may_configure(&self) -> Result<(), Wait> {
        let Self { view, node, .. } = self;
        view.check_versions_are_supported()?;
        if !node.has_joined() {
            return Ok(());
        }
        match view.known_health(node, view.has_cni) {
            Ok(()) => self.check_may_configure_healthy_node(),
            Err(unhealthy) => self.check_may_configure_unhealthy_node(unhealthy),
        }
    }

    /// The cluster must be able to spare it, should the config break it.
    fn check_may_configure_healthy_node(&self) -> Result<(), Wait> {
        let Self { view, node, .. } = self;
        view.check_queue_is_open(Some(node))?;
        view.check_vms_are_readable()?;
        for peer in view.peers_of(node) {
            view.known_health(&peer, view.has_cni)?;
        }
        if view.has_cni {
            view.check_other_kube_nodes_are_ready(node)?;
        }
        view.check_etcd_has_no_alarm()?;
        if node.is_control_plane() && view.observed.etcd.known().is_some() {
            view.check_etcd_is_healthy(node)?;
        }
        view.check_last_config_has_settled()
    }

    /// The config may be what fixes it, so its peers' health is not asked.
    fn check_may_configure_unhealthy_node(&self, unhealthy: Unhealthy) -> Result<(), Wait> {
        let Self { view, node, .. } = self;
        let reverts_drift = self.reverts_drift();
        if !reverts_drift {
            view.check_not_halted()?;
        }
        // Its last config may have broken it, and this one may be the fix, so it does not wait.
        if node.mark.unverified.is_some() {
            return Ok(());
        }
        if !reverts_drift {
            view.check_no_config_is_unverified(Some(node))?;
            // The VM that cannot be read may be the one that this config has broken.
            view.check_vms_are_readable()?;
        }
        // A node also seems unhealthy while it boots, or while its peers are down for a moment.
        let has_lasted =
            view.context.countdown_elapsed(&self.key, Countdown::Repair) >= view.repair_delay();
        if !has_lasted || view.check_last_config_has_settled().is_err() {
            return Err(Health::MayRecover(unhealthy).into());
        }
        Ok(())
    }

    /// It takes an unhealthy node back to what Git wanted of it when it was last in sync, which
    /// spreads no bad commit.
    fn reverts_drift(&self) -> bool {
        let last_synced = self
            .view
            .context
            .record
            .last_synced
            .get(&self.node.object().to_string());
        self.view.is_known_unhealthy(&self.node) && last_synced == Some(&self.target())
    }

    fn target(&self) -> String {
        self.view.target(self.diff.spec)
    }

    fn lift(&self, halt: &Halt) -> Step {
        let is_resumed = halt.target == self.target();
        let lift = |mark: &mut Mark| {
            mark.halt = None;
            // A node that the config has not broken need not be fixed before the others get it.
            mark.unverified
                .take_if(|unverified| is_resumed && unverified.was_unhealthy);
        };
        edit(self.view, &self.node, lift).step("lift the halt")
    }
}

/// What the node is to be given now.
pub fn pending<'d>(view: &ClusterView, diff: &'d NodeDiff) -> Option<&'d ConfigDiff> {
    // The config that it has is judged first, if the next one waits for another cluster.
    let is_deferred = diff.node.mark.unverified.is_some()
        && view
            .staging
            .holds_for_long(&diff.node.object(), Action::Update);
    if is_deferred || awaits_upgrade(view, diff) {
        None
    } else {
        diff.config_without_reboot()
    }
}

/// The running Talos refused a config that may be meant for the next one.
fn awaits_upgrade(view: &ClusterView, diff: &NodeDiff) -> bool {
    diff.pending_image.is_some()
        && view
            .context
            .rejection(&(diff.node.object(), Action::Update))
            .is_some()
}

pub fn reconfigure(view: &ClusterView, node: &ManagedNode, config: &ConfigDiff) -> Step {
    let commit = view.context.commit.map(String::from);
    let trial = view.staging.mark(node, Action::Update);
    let unverified = match &node.mark.unverified {
        Some(earlier) => Unverified {
            commit,
            trial,
            ..earlier.clone()
        },
        None => Unverified {
            commit,
            trial,
            needs_ready: view.has_cni,
            was_unhealthy: view.is_known_unhealthy(node),
            generation: node.generation().map(String::from),
        },
    };
    // A node that has yet to join has nothing that a config could break.
    let needs_record =
        node.has_joined() && !config.is_inert && node.mark.unverified.as_ref() != Some(&unverified);
    NodeStep::Reconfigure {
        record: needs_record
            .then(|| Box::new(edit(view, node, |mark| mark.unverified = Some(unverified)))),
        node: node.address(),
        replaces: node
            .talos()
            .map(|talos| talos.config.digest.clone())
            .unwrap_or_default(),
        config: config.wanted.clone(),
        on_trial: config.effect == Effect::Network,
        is_inert: config.is_inert,
        pull: None,
    }
    .into()
}

/// For a node that has its new config.
pub fn verify(view: &ClusterView, node: &ManagedNode, key: &ChangeKey, target: &str) -> Next {
    let Err(unhealthy) = view.health_on_new_config(node) else {
        return record_once_settled(view, node, key);
    };
    let timeout = view.cluster.policy.health_timeout;
    if view.context.waited(key, Blocker::Progress) <= timeout {
        return Err(Progress::Recovering(unhealthy).into());
    }
    let config = match node
        .mark
        .unverified
        .as_ref()
        .and_then(|unverified| unverified.commit.as_ref())
    {
        Some(commit) => format!("the config of commit {commit:.8}"),
        None => "the new config".into(),
    };
    Ok(halt(
        view,
        node,
        target,
        format!(
            "after {} on {config}, {unhealthy}",
            humantime::format_duration(timeout)
        ),
    ))
}

fn record_once_settled(view: &ClusterView, node: &ManagedNode, key: &ChangeKey) -> Next {
    if view.context.countdown_elapsed(key, Countdown::Settle)
        < view.cluster.policy.settle.max(SHORTEST_SETTLE)
    {
        return Err(Progress::Settling(node.name().to_owned()).into());
    }
    Ok(edit(view, node, |mark| mark.unverified = None)
        .step("record that it is healthy on the new config"))
}

fn halt(view: &ClusterView, node: &ManagedNode, target: &str, reason: String) -> Step {
    edit(view, node, |mark| {
        mark.halt = Some(view.new_halt(target, reason))
    })
    .step("halt the rollout")
}

/// Writes to the journal in place of a VM that kedge may only observe.
fn edit(view: &ClusterView, node: &ManagedNode, change: impl FnOnce(&mut Mark)) -> Edit {
    let is_observe_only = node.vm.is_some()
        && view
            .cluster
            .policy
            .observe_only_layers
            .contains(&Layer::Proxmox);
    let begins = node.mark.unverified.is_none() && node.mark.halt.is_none();
    let edit = node.edit(change);
    if view.observed.journaled.contains(node.name()) || (is_observe_only && begins) {
        return Edit {
            location: MarkLocation::Journal,
            ..edit
        };
    }
    edit
}
