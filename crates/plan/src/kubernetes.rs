//! Kubernetes upgrades, in talosctl's order: each program on each node in turn, and then the
//! bootstrap manifests.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use kedge_machineconfig::{Config, KubeComponent, compatibility};
use kedge_model::{
    Action, Approval, Change, ChangeKey, Countdown, Field, Health, Mark, MarkStep, Next, NodeStep,
    Object, Plan, Progress, Pull, Queued, Step, TalosState, Version, Wait,
};

use crate::bootstrap::EtcdState;
use crate::manifests;
use crate::node::ManagedNode;
use crate::versions::{self, Program, UpgradeOrder};
use crate::view::ClusterView;

const KEY: ChangeKey = (Object::Kubernetes, Action::Upgrade);

struct Upgrade<'a> {
    view: &'a ClusterView<'a>,
    wanted: &'a Version,
    /// Those that run another version, in the order in which they are switched.
    due: Vec<Program<'a>>,
    /// The nodes whose marks are yet to say that the cluster has reached the version.
    unrecorded: Vec<ManagedNode<'a>>,
    is_under_way: bool,
}

/// `earlier` has the nodes' rollouts.
pub fn plan(view: &ClusterView, earlier: &[Change]) -> Plan {
    let mut plan = Plan::default();
    plan.targets
        .insert(Object::Kubernetes, view.cluster.kubernetes.to_string());
    if view.cluster.policy.external_upgrades {
        return plan;
    }
    let upgrade = Upgrade::of(view);
    if !upgrade.due.is_empty() || !upgrade.unrecorded.is_empty() {
        plan.changes.push(upgrade.change(earlier));
    }
    plan
}

impl<'a> Upgrade<'a> {
    fn of(view: &'a ClusterView<'a>) -> Self {
        let wanted = &view.cluster.kubernetes;
        let mut due = versions::programs(view);
        due.retain(|program| program.version != *wanted);
        // Going back, the kubelets must never be left ahead of an API server.
        if due.iter().any(|program| program.version > *wanted) {
            due.reverse();
        }
        let is_unrecorded = |node: &ManagedNode| {
            node.mark.kubernetes != *wanted || node.mark.upgrading_to.is_some()
        };
        let unrecorded = view.managed_nodes().filter(is_unrecorded).collect();
        Self {
            view,
            wanted,
            due,
            unrecorded,
            is_under_way: versions::is_upgrade_under_way(view),
        }
    }

    fn change(&self, earlier: &[Change]) -> Change {
        let mut approval = Approval::new([
            &self.view.cluster.name,
            "kubernetes",
            &self.wanted.to_string(),
        ]);
        let next = match (self.check_is_next(earlier), self.broken_program()) {
            (Err(wait), _) => Err(wait),
            (Ok(()), Some(broken)) => {
                approval = approval.skipping_window();
                broken.node.check_not_held().map(|()| self.switch(broken))
            }
            (Ok(()), None) => self.next_step(),
        };
        // Once every program has been switched, the rest is finished without asking again.
        let needs_approval = !self.due.is_empty() || !self.is_under_way;
        Change::disruptive(
            Object::Kubernetes,
            Action::Upgrade,
            self.fields(),
            next,
            needs_approval.then_some(approval),
        )
    }

    fn fields(&self) -> Vec<Field> {
        let mut fields = Vec::new();
        for program in &self.due {
            let field = Field::new(
                program.component.to_string(),
                Some(&program.version),
                self.wanted,
            );
            if !fields.contains(&field) {
                fields.push(field);
            }
        }
        fields.push(Field::new(
            "bootstrap manifests",
            Some(versions::last_reached(self.view)),
            self.wanted,
        ));
        fields
    }

    fn check_is_next(&self, earlier: &[Change]) -> Result<(), Wait> {
        self.view.check_versions_are_supported()?;
        self.view.check_queue_is_open(None)?;
        if self.view.upgrade_order == Some(UpgradeOrder::TalosFirst)
            && !self.is_under_way
            && let Some(roll) = earlier
                .iter()
                .find(|change| change.action == Action::Roll && !self.may_overtake(change))
        {
            return Err(Queued::Behind(roll.object.to_string()).into());
        }
        Ok(())
    }

    /// A reboot that waits for another cluster holds up no version that the running Talos supports.
    fn may_overtake(&self, roll: &Change) -> bool {
        let view = self.view;
        let supports = |talos: &TalosState| {
            compatibility::supports(talos.image.version.minor(), self.wanted.minor()) == Some(true)
        };
        view.staging.holds_for_long(&roll.object, Action::Roll)
            && view
                .declared()
                .all(|(_, node)| node.talos().is_some_and(supports))
    }

    /// One that an unfinished upgrade has broken, and that Git's version may fix. It waits for no
    /// other node's health.
    fn broken_program(&self) -> Option<&Program<'a>> {
        let Self { view, wanted, .. } = self;
        if !self.is_under_way || view.context.stepped_within(&KEY, view.ack_timeout()) {
            return None;
        }
        let runs = |program: &Program| view.runs(&program.node, program.component);
        let reached = versions::last_reached(view);
        // A node that is down for a moment must not be given a version that has broken another.
        let has_failed = versions::programs(view)
            .iter()
            .any(|program| program.version == **wanted && !runs(program));
        if has_failed && **wanted != reached {
            return None;
        }
        self.due.iter().find(|program| {
            program.version != reached
                && wanted.minor() <= program.version.minor()
                && !runs(program)
        })
    }

    fn next_step(&self) -> Next {
        let view = self.view;
        self.check_nodes_are_at_rest()?;
        // A halt that concerns no single node is recorded on the first.
        let (spec, first) = view.declared().next().ok_or(Health::NoVmReadable)?;
        for (spec, node) in view.declared().filter(|(_, node)| node.has_joined()) {
            match view.confirmed_health(&node) {
                Ok(()) => {}
                Err(unhealthy) if self.is_under_way && is_switched(&node) => {
                    return view.halt_if_overdue(
                        &node,
                        &KEY,
                        &view.target(spec),
                        Progress::Recovering(unhealthy).into(),
                    );
                }
                Err(unhealthy) => return Err(unhealthy.into()),
            }
        }
        if let Some(reason) = view.context.rejection(&KEY) {
            return Ok(view.halt(&first, &view.target(spec), reason.to_owned()));
        }
        view.check_can_spare(&first)?;
        if let Err(wait) = view.check_policy_checks_pass() {
            return view.halt_if_overdue(&first, &KEY, &view.target(spec), wait);
        }
        self.check_last_pod_has_settled()?;
        let voter = view.any_voter().ok_or(Health::EtcdUnavailable)?;
        let Some(program) = self.due.first() else {
            return self.finish();
        };
        // A revert keeps the record of the upgrade that it undoes.
        let unrecorded = view
            .control_planes()
            .filter(|node| node.mark.upgrading_to.as_ref() < Some(self.wanted));
        let edits: Vec<_> = unrecorded
            .map(|node| node.edit(|mark| mark.upgrading_to = Some(self.wanted.clone())))
            .collect();
        if !edits.is_empty() {
            let purpose = "snapshot etcd and record the upgrade";
            return Ok(MarkStep::Record {
                edits,
                purpose,
                pulls: self.pulls(),
                snapshot_from: Some(voter),
            }
            .into());
        }
        Ok(self.switch(program))
    }

    fn check_nodes_are_at_rest(&self) -> Result<(), Wait> {
        let view = self.view;
        let is_one_joining = view
            .declared()
            .any(|(_, node)| !node.mark.joined && node.talos().is_some());
        if view.etcd_state == EtcdState::NotBootstrapped || is_one_joining {
            return Err(Queued::NewNodes.into());
        }
        view.managed_nodes()
            .try_for_each(|node| node.check_not_held())
    }

    /// A control-plane pod without a readiness probe is Ready as soon as it starts, so it must also
    /// stay up.
    fn check_last_pod_has_settled(&self) -> Result<(), Wait> {
        let view = self.view;
        let is_pod_next = self
            .due
            .first()
            .is_some_and(|next| next.component != KubeComponent::Kubelet);
        let is_one_switched = versions::programs(view)
            .iter()
            .any(|program| program.version == *self.wanted);
        if is_pod_next
            && is_one_switched
            && view.context.countdown_elapsed(&KEY, Countdown::Settle) < view.cluster.policy.settle
        {
            return Err(Progress::LastPodSettling.into());
        }
        Ok(())
    }

    /// Every image, by node. One that is missing must show before the first program is switched, or
    /// the cluster is left between two versions.
    fn pulls(&self) -> Vec<(Ipv4Addr, Vec<Pull>)> {
        let mut pulls = BTreeMap::<_, Vec<_>>::new();
        for program in &self.due {
            pulls
                .entry(program.node.address())
                .or_default()
                .extend(self.switched(program).1);
        }
        pulls.into_iter().collect()
    }

    /// Changes the live config rather than Git's, so that nothing else rides along.
    fn switched(&self, program: &Program) -> (Config, Option<Pull>) {
        let component = program.component;
        let config = program
            .config
            .parsed
            .with_component_version(component, self.wanted);
        let pull = config.component_image(component).map(|reference| Pull {
            component,
            version: self.wanted.clone(),
            reference,
        });
        (config, pull)
    }

    fn switch(&self, program: &Program) -> Step {
        let (config, pull) = self.switched(program);
        let replaces = program.config.digest.clone();
        NodeStep::Reconfigure {
            record: None,
            node: program.node.address(),
            replaces,
            config,
            on_trial: false,
            is_inert: false,
            pull,
        }
        .into()
    }

    fn finish(&self) -> Next {
        let (Some(manifests), Some(kubernetes)) =
            (self.view.observed.manifests.known(), self.view.kubernetes())
        else {
            return Err(Health::ManifestsUnreadable.into());
        };
        if let Some(step) = manifests::apply_own(self.view, manifests, kubernetes.server) {
            return Ok(step);
        }
        let record = |mark: &mut Mark| {
            mark.kubernetes = self.wanted.clone();
            mark.upgrading_to = None;
        };
        let edits = self
            .unrecorded
            .iter()
            .map(|node| node.edit(record))
            .collect();
        Ok(MarkStep::Record {
            edits,
            purpose: "record the upgrade as done",
            pulls: Vec::new(),
            snapshot_from: None,
        }
        .into())
    }
}

/// Some program on it has another version than the cluster last reached.
fn is_switched(node: &ManagedNode) -> bool {
    let Some(talos) = node.talos() else {
        return false;
    };
    let mut versions = KubeComponent::ALL
        .into_iter()
        .filter_map(|component| talos.config.parsed.component_version(component));
    versions.any(|version| version != node.mark.kubernetes)
}
