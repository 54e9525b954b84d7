//! A node's way from maintenance mode to membership.

use std::net::Ipv4Addr;

use kedge_base::problem::Problem;
use kedge_machineconfig::{KubeComponent, compatibility};
use kedge_model::{
    Action, Approval, Cause, Change, ChangeKey, Cluster, Field, FindingKind, Health, LiveVm,
    Machine, Next, NodeSpec, NodeStep, Object, Operator, Plan, Progress, Properties, Queued, Role,
    Seen, ServiceState, Stage, Step, TalosState, Version, VmSource, Wait,
};

use crate::bootstrap::{self, EtcdState};
use crate::guest::VmStatus;
use crate::node::ManagedNode;
use crate::view::{ClusterView, NodeStatus};
use crate::{health, node_vms, versions};

struct Join<'a> {
    view: &'a ClusterView<'a>,
    spec: &'a NodeSpec,
    node: &'a ManagedNode<'a>,
    key: ChangeKey,
    /// etcd runs, and every mark says so.
    is_bootstrap_recorded: bool,
}

pub fn plan(view: &ClusterView) -> Plan {
    let mut plan = Plan::default();
    let is_bootstrap_recorded =
        view.etcd_state == EtcdState::Available && bootstrap::unrecorded(view).next().is_none();
    for (spec, status) in &view.nodes {
        let (next, was_there) = match status {
            VmStatus::Unreadable | VmStatus::Foreign(_) => continue,
            VmStatus::Missing => (
                Err(Queued::VmCreation.into()),
                node_vms::was_lost(view, spec),
            ),
            VmStatus::Cloning => (Err(Queued::VmCreation.into()), false),
            VmStatus::BeingRemoved => (Err(Queued::OwnRemoval.into()), false),
            VmStatus::Ours(node) if node.mark.joined && !node.is_in_maintenance_mode() => {
                refresh_mark(view, node, &mut plan);
                continue;
            }
            VmStatus::Ours(node) => {
                let key = (node.object(), Action::Configure);
                let next = Join {
                    view,
                    spec,
                    node,
                    key,
                    is_bootstrap_recorded,
                }
                .next_step();
                plan.note_refusal(&node.object(), &next);
                (node.check_not_held().and(next), node.mark.joined)
            }
        };
        let cause = if was_there {
            Cause::Drift
        } else {
            Cause::Commit
        };
        plan.changes
            .push(change(view, spec, status, next).caused_by(cause));
    }
    plan
}

fn change(view: &ClusterView, spec: &NodeSpec, status: &NodeStatus, next: Next) -> Change {
    let object = Object::Node(spec.name.clone());
    let fields = vec![
        Field::added("role", spec.role),
        Field::added("talos", &view.cluster.talos),
    ];
    // A new member moves etcd's quorum, so it joins through the queue.
    let moves_quorum = spec.role == Role::ControlPlane
        && view.etcd_state == EtcdState::Available
        && matches!(next, Ok(Step::Node(NodeStep::FirstConfig { .. })));
    let mut change = match status {
        // Nothing but its address says that this bare metal is the node.
        VmStatus::Ours(ManagedNode {
            vm: None,
            machine: Some(Machine::Maintenance { uuid, .. }),
            ..
        }) if spec.uuid.is_none() => {
            let why = format!(
                "this erases the install disk of the machine {uuid}, and hands it the cluster's secrets"
            );
            let approval = Approval::new([&view.cluster.name, "configure", &spec.name, uuid]);
            let approval = approval.required_because(why).skipping_window();
            Change::destructive(object, Action::Configure, fields, next, Some(approval))
        }
        _ => Change::safe(object, Action::Configure, fields, next),
    };
    change.uses_queue = moves_quorum;
    change
}

/// The address that DHCP has given it, if its mark has another.
fn new_lease(view: &ClusterView, node: &ManagedNode) -> Option<Ipv4Addr> {
    view.observed.leases.get(&node.mark.vmid?).copied()
}

fn record_lease(node: &ManagedNode, lease: Ipv4Addr) -> Step {
    node.update_mark("record its address", |mark| mark.ip = Some(lease))
}

/// Keeps a joined node's mark true: a worker's lease, and bare metal's copy on its Node.
fn refresh_mark(view: &ClusterView, node: &ManagedNode, plan: &mut Plan) {
    let is_uncopied = node.vm.is_none()
        && node
            .kube
            .is_some_and(|kube| kube.mark.as_deref() != Some(node.mark));
    let (field, step) = match new_lease(view, node) {
        Some(lease) if node.is_control_plane() => {
            let known = node.address();
            let mac = node.vm.and_then(LiveVm::mac).unwrap_or_default();
            let problem = Problem::new(format!(
                "DHCP has given it {lease}, but etcd and its peers know it as {known}"
            ));
            let hint = format!("reserve {known} for {mac} on the DHCP server, and restart the VM");
            return plan.find(FindingKind::Refused, node.object(), problem.hint(hint));
        }
        Some(lease) => (
            Field::new("address", node.mark.ip, lease),
            record_lease(node, lease),
        ),
        None if is_uncopied => (
            Field::added("mark on its Node", "current"),
            node.update_mark("copy its mark to its Node", |_| ()),
        ),
        None => return,
    };
    let next = node.check_not_held().and(Ok(step));
    plan.changes.push(
        Change::safe(node.object(), Action::Configure, vec![field], next).caused_by(Cause::Drift),
    );
}

impl Join<'_> {
    fn next_step(&self) -> Next {
        if let Some(lease) = new_lease(self.view, self.node) {
            return Ok(record_lease(self.node, lease));
        }
        match self.node.machine {
            Some(Machine::Maintenance { uuid, version }) => {
                self.first_config(uuid, version.as_ref())
            }
            Some(Machine::Configured(talos)) if self.has_given_up_joining(talos) => {
                self.retry_join(talos)
            }
            _ => self.record_once_joined(),
        }
    }

    /// As after a late bootstrap. Talos itself would try again only at the end of the boot's 70
    /// minutes.
    fn has_given_up_joining(&self, talos: &TalosState) -> bool {
        let Self { view, node, .. } = self;
        self.is_bootstrap_recorded
            && !node.mark.joined
            && matches!(talos.etcd, Seen::Absent)
            && talos
                .pending_services
                .iter()
                .any(|service| service.state == ServiceState::JoinTimedOut)
            && view.etcd_member(node).is_none()
            && view.check_other_etcd_members_are_voters(node).is_ok()
    }

    fn retry_join(&self, talos: &TalosState) -> Next {
        if self
            .view
            .context
            .stepped_within(&self.key, self.view.ack_timeout())
        {
            return Err(Progress::LastCallTakingEffect.into());
        }
        Ok(NodeStep::RetryJoin {
            node: self.node.address(),
            boot_id: talos.boot_id.clone(),
        }
        .into())
    }

    fn first_config(&self, uuid: &str, runs: Option<&Version>) -> Next {
        let Self {
            view, spec, node, ..
        } = self;
        let kubernetes = versions::for_new_node(view);
        self.check_is_the_right_machine(uuid)?;
        check_image_fits(view.cluster, spec, runs, &kubernetes)?;
        self.check_may_configure()?;
        let mut config = spec.config.clone();
        if kubernetes != view.cluster.kubernetes {
            for component in KubeComponent::ALL {
                config = config.with_component_version(component, &kubernetes);
            }
        }
        let schematic = if installs_itself(spec) {
            spec.schematic.clone()
        } else {
            None
        };
        Ok(NodeStep::FirstConfig {
            node: node.address(),
            uuid: uuid.to_owned(),
            config,
            schematic,
        }
        .into())
    }

    fn check_is_the_right_machine(&self, uuid: &str) -> Result<(), Wait> {
        let (own, whose) = match self.node.vm {
            Some(vm) => (
                Some(vm.uuid().unwrap_or_default()),
                format!("VM {}", vm.vmid),
            ),
            None => (
                self.spec.uuid.as_deref(),
                format!("the one that `uuid` names, but {uuid}"),
            ),
        };
        if own.is_some_and(|own| !own.eq_ignore_ascii_case(uuid)) {
            let message = format!(
                "the machine in maintenance mode at {} is not {whose}",
                self.node.address()
            );
            return Err(Problem::new(message)
                .hint("look for another machine with this address")
                .into());
        }
        Ok(())
    }

    fn check_may_configure(&self) -> Result<(), Wait> {
        let Self {
            view,
            spec,
            node,
            key,
            ..
        } = self;
        if let Some(reason) = view.context.rejection(key) {
            return Err(Problem::new(reason).hint("fix the patches").into());
        }
        view.check_versions_are_supported()?;
        if node.mark.contract != view.cluster.contract {
            return Err(Queued::Contract.into());
        }
        if spec.role == Role::ControlPlane {
            bootstrap::check_control_plane_may_join(view, spec)?;
        } else if !self.is_bootstrap_recorded {
            return Err(Queued::Bootstrap.into());
        }
        if view.etcd_state == EtcdState::Available {
            if spec.role == Role::ControlPlane {
                self.check_quorum_is_steady()?;
            }
            self.check_config_has_broken_no_peer()?;
        }
        if node.mark.joined {
            view.context
                .check_grace_is_over(key, &view.cluster.policy)?;
        }
        if view.context.stepped_within(key, view.cluster.policy.settle) {
            return Err(Progress::TakingConfig.into());
        }
        Ok(())
    }

    /// Control planes join one at a time, and not while a healthy node is being taken down.
    fn check_quorum_is_steady(&self) -> Result<(), Wait> {
        let Self { view, node, .. } = self;
        let joining = || {
            view.declared()
                .map(|(_, peer)| peer)
                .filter(|peer| peer.is_control_plane() && !peer.mark.joined)
        };
        let earlier = joining()
            .take_while(|peer| !peer.is(node))
            .find(|peer| !peer.is_held());
        let configured = joining().find(|peer| peer.talos().is_some());
        let may_go_down = |peer: &ManagedNode| {
            // Unless its reboot has just been sent, it waits for a replaced peer to join.
            peer.attempt().is_some_and(|it| view.is_pending(it))
                || view.check_no_peer_is_being_replaced(peer).is_ok()
        };
        let claimed = view
            .claimed_node()
            .filter(|claimed| claimed.mark.halt.is_none() && !view.is_down(claimed))
            .filter(may_go_down);
        match earlier.or(configured).or(claimed) {
            Some(first) => Err(Queued::Behind(first.name().to_owned()).into()),
            None => Ok(()),
        }
    }

    /// A new node is not given what may have broken a running one.
    fn check_config_has_broken_no_peer(&self) -> Result<(), Wait> {
        let Self { view, node, .. } = self;
        if view
            .broken_node
            .as_ref()
            .is_some_and(|broken| broken.node != node.name())
        {
            return view.check_not_halted();
        }
        for peer in view.managed_nodes().filter(|peer| !peer.is(node)) {
            if view.standing_halt(&peer).is_some() && view.is_known_unhealthy(&peer) {
                return view.check_not_halted();
            }
            if peer
                .mark
                .unverified
                .as_ref()
                .is_some_and(|unverified| !unverified.was_unhealthy)
            {
                return view.check_no_config_is_unverified(Some(node));
            }
        }
        Ok(())
    }

    fn record_once_joined(&self) -> Next {
        let Self {
            view,
            spec,
            node,
            key,
            ..
        } = self;
        match self.check_has_joined() {
            Err(Wait::Progress(progress))
                if view
                    .context
                    .is_overdue(key, view.cluster.policy.health_timeout) =>
            {
                return Err(self.overdue(&progress).into());
            }
            outcome => outcome?,
        }
        let mut edit = node.edit(|mark| mark.joined = true);
        // An ISO on a host's own storage would block every migration.
        if node.vm.is_some() && installs_itself(spec) {
            edit.set.insert(
                "ide0".into(),
                Properties::plain("none").with("media", "cdrom"),
            );
        }
        Ok(edit.step("record that it has joined"))
    }

    /// Readiness is not awaited, since without a CNI it never comes.
    fn check_has_joined(&self) -> Result<(), Wait> {
        let Self {
            view, node, key, ..
        } = self;
        let is_untouched = view
            .context
            .progress
            .get(key)
            .is_none_or(|progress| progress.stepped.is_none());
        let talos = match node.machine {
            None => return Err(Queued::VmStart.into()),
            Some(Machine::Foreign) if view.is_changing_certificate(node) => {
                return Err(Progress::TakingConfig.into());
            }
            Some(Machine::Foreign) => return Err(Operator::AddressTaken.into()),
            Some(Machine::Configured(talos)) if !matches!(talos.etcd, Seen::Unknown(_)) => talos,
            Some(Machine::Unreachable(_)) if node.vm.is_none() && is_untouched => {
                return Err(Health::MetalUnreachable(node.address()).into());
            }
            Some(Machine::Unreachable(why)) if node.mark.ip.is_none() => {
                return Err(Progress::AddressUnknown(why.message.clone()).into());
            }
            Some(_) => return Err(Progress::InStage(Stage::Booting).into()),
        };
        if !self.is_bootstrap_recorded {
            return Err(Queued::Bootstrap.into());
        }
        if node.is_control_plane() && !node.is_etcd_voter() {
            return Err(Progress::JoiningEtcd.into());
        }
        if let Some(services) = health::pending_services(talos) {
            return Err(Progress::StartingServices(services).into());
        }
        if talos.stage != Stage::Running {
            return Err(Progress::InStage(talos.stage.clone()).into());
        }
        if node.kube.is_none_or(|kube| kube.boot_id != talos.boot_id) {
            return Err(Progress::Registering.into());
        }
        Ok(())
    }

    fn overdue(&self, progress: &Progress) -> Problem {
        let timeout = humantime::format_duration(self.view.cluster.policy.health_timeout);
        let mut message = format!("it has not joined in {timeout}: {progress}");
        if *progress == Progress::JoiningEtcd
            && let Err(Wait::Health(Health::EtcdMemberUnhealthy(member))) =
                self.view.check_other_etcd_members_are_voters(self.node)
            && !self
                .view
                .etcd_members()
                .iter()
                .any(|listed| listed.learner && listed.name == member)
        {
            let problem = Problem::new(format!(
                "it has not joined in {timeout}: etcd takes no new member while its member {member} is down"
            ));
            return problem.hint(format!(
                "bring {member} back; or take it out of Git, and approve its removal"
            ));
        }
        if let Some(Machine::Unreachable(why)) = self.node.machine
            && self.node.mark.ip.is_some()
        {
            message += &format!("; {}", why.message);
        }
        let Some(talos) = self.node.talos() else {
            let hint = "look at its console; the template must be a nocloud image, and the bastion needs a route to it";
            return Problem::new(message).hint(hint);
        };
        for condition in talos
            .unmet
            .iter()
            .filter(|condition| !condition.is_node_ready())
        {
            message += &format!("; {}: {}", condition.name, condition.reason);
        }
        Problem::new(message)
            .hint("it has its config: read its services' logs with `talosctl logs`, and check its patches")
    }
}

fn installs_itself(spec: &NodeSpec) -> bool {
    spec.vm.as_ref().is_none_or(|guest| guest.source.is_iso())
}

/// A clone runs its template's Talos. One that does not tell its version is the oldest that kedge
/// knows, or older.
fn check_image_fits(
    cluster: &Cluster,
    spec: &NodeSpec,
    runs: Option<&Version>,
    kubernetes: &Version,
) -> Result<(), Problem> {
    let runs = runs.map_or(compatibility::OLDEST_KNOWN, Version::minor);
    let wanted = cluster.talos.minor();
    let why = if runs < cluster.contract {
        format!("is older than the contract {}", cluster.contract)
    } else if !cluster.policy.external_upgrades && (runs > wanted || runs.next() < wanted) {
        format!("cannot be brought to {} in one upgrade", cluster.talos)
    } else if compatibility::supports(runs, kubernetes.minor()) == Some(false) {
        format!("does not support Kubernetes {kubernetes}")
    } else {
        return Ok(());
    };
    let (origin, hint) = match spec.vm.as_ref().map(|guest| (&guest.source, guest.vmid)) {
        Some((VmSource::Template(_), vmid)) => (
            "was cloned from a template",
            format!(
                "point `vm.template` at a template of Talos {wanted}, then delete VM {vmid}, which holds nothing yet"
            ),
        ),
        Some((_, vmid)) => (
            "has booted an image",
            format!(
                "delete VM {vmid}, which holds nothing yet, and have it made from Talos {wanted}"
            ),
        ),
        None => (
            "has booted an image",
            format!("boot it from an image of Talos {wanted}"),
        ),
    };
    Err(Problem::new(format!("it {origin} of Talos {runs}, which {why}")).hint(hint))
}
