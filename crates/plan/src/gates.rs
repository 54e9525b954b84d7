//! What must hold before a node may be taken down, and how a rollout halts.

use std::net::Ipv4Addr;
use std::time::Duration;

use super::view::{ClusterView, ManagedNode, Standing};
use kedge_model::*;

/// The target of a claim or halt on a node that is no longer in Git.
pub const REMOVAL: &str = "remove";
/// A worker's claim reuses a snapshot that is younger than this.
const FRESH_SNAPSHOT: Duration = Duration::from_secs(3600);

impl<'a> ClusterView<'a> {
    /// Why the cluster cannot spare this node now. Asked before every move, since a peer can fail during a long drain.
    pub fn objection_to_losing(&self, member: &ManagedNode) -> Option<String> {
        let peers = || {
            self.members()
                .filter(|peer| !peer.is(member) && peer.has_joined())
                .find_map(|peer| self.unhealthy_reason(&peer))
        };
        let others = || {
            let mut nodes = self.kubernetes()?.nodes.iter();
            let is_ours =
                |node: &KubeNode| member.kube.is_some_and(|own| own.name == node.name) || self.is_former_name(node);
            let down = nodes.find(|node| !node.ready && !is_ours(node))?;
            Some(format!("{} is not Ready", down.name))
        };
        // HA takes some rounds to carry out a person's stop.
        let stopping = || {
            let mut running = self.members().filter(|peer| peer.is_powered() && peer.has_joined());
            let peer = running.find(|peer| peer.ha.is_some_and(|ha| ha.state == HaState::Stopped))?;
            Some(format!("HA is about to stop {}", peer.name()))
        };
        let unknown = self.unknown().map(|node| format!("the VM of {} cannot be read", node.name));
        unknown
            .or_else(|| self.unverified(Some(member)).map(|peer| not_yet_verified(&peer)))
            .or_else(|| self.voters_objection(member))
            .or_else(|| self.etcd_objection(member))
            .or_else(peers)
            .or_else(others)
            .or_else(stopping)
    }

    /// Every other control plane must be a healthy voter. One that is about to join would move the quorum.
    pub fn voters_objection(&self, member: &ManagedNode) -> Option<String> {
        let unread = self
            .nodes
            .iter()
            .find(|(node, standing)| node.role == Role::ControlPlane && matches!(standing, Standing::Unknown(_)));
        let mut peers =
            self.control_planes().filter(|peer| !peer.is(member) && (peer.has_joined() || peer.talos().is_some()));
        let ailing = peers
            .find(|peer| peer.etcd_voter_id().is_none() && !peer.mark.leaving)
            .and_then(|peer| self.talos_ailment(&peer));
        unread.map(|(node, _)| format!("the VM of {} cannot be read", node.name)).or(ailing)
    }

    pub fn etcd_objection(&self, member: &ManagedNode) -> Option<String> {
        let etcd = match &self.observed.etcd {
            Seen::Known(etcd) => etcd,
            _ => return Some("etcd does not answer".into()),
        };
        let is_sound = |peer: &&EtcdMember| {
            peer.addresses.contains(&member.address())
                || self.control_planes().any(|node| node.etcd_voter_id() == Some(peer.id))
        };
        let unsound = etcd.members.iter().find(|peer| !is_sound(peer));
        let alarm = etcd.alarms.first().map(|alarm| format!("etcd has the alarm {alarm}"));
        alarm.or(unsound.map(|peer| format!("the etcd member {} is not a healthy voter", peer.name)))
    }

    /// A list that lags may not show yet the mark of a node that took a config a moment ago.
    pub fn settling(&self) -> Option<Next> {
        let is_recent =
            self.context.reconfigured.is_some_and(|time| self.context.since(time) < self.cluster.policy.settle);
        is_recent.then(|| Blocker::Progress.because("the last node is settling"))
    }

    /// Waits for the user's checks, and halts when one has failed for too long.
    pub fn failing_check(&self, member: &ManagedNode, key: &ChangeKey, target: &str) -> Option<Next> {
        let (position, found) = self.kubernetes()?.failing_checks.first()?;
        let check = &self.cluster.policy.checks[*position];
        let reason = format!("the check of {check} fails: {found}");
        let countdown = Countdown::Check(*position);
        let overdue = self.context.counted(key, countdown) > check.timeout;
        Some(if overdue { self.halt(member, target, reason) } else { countdown.because(reason) })
    }

    /// Waits for something that should end by itself, and halts if it does not.
    pub fn wait_or_halt(&self, member: &ManagedNode, key: &ChangeKey, target: &str, reason: String) -> Next {
        let timeout = self.cluster.policy.health_timeout;
        if self.context.waited(key, Blocker::Progress) <= timeout {
            return Blocker::Progress.because(reason);
        }
        self.halt(member, target, format!("after {}, {reason}", humantime::format_duration(timeout)))
    }

    pub fn halt(&self, member: &ManagedNode, target: &str, reason: String) -> Next {
        member.update_mark("halt the rollout", |mark| mark.halt = Some(self.halting(target, reason)))
    }

    pub fn halting(&self, target: &str, reason: String) -> Halt {
        Halt { target: target.to_owned(), reason, at: self.context.now }
    }

    /// The halt in a mark, unless Git wants something else of the node by now, or a person has resumed.
    pub fn halt_of(&self, member: &ManagedNode<'a>) -> Option<&'a Halt> {
        let halt = member.mark.halt.as_ref()?;
        let node = self.declared().find(|(_, declared)| declared.is(member));
        let target = node.map_or_else(|| REMOVAL.to_owned(), |(node, _)| self.target(node));
        (halt.target == target && !self.context.options.lifted.contains(&halt.at)).then_some(halt)
    }

    /// The wait while a halt stands anywhere in the cluster.
    pub fn halted(&self) -> Option<Next> {
        let halted = self.members().find(|member| self.halt_of(member).is_some()).map(|member| member.name());
        let node = halted.or(self.broken_node.map(|broken_node| broken_node.node.as_str()))?;
        Some(Blocker::Operator.because(format!("the rollout is halted at {node}")))
    }

    /// A node that is held or has left Git counts like any other.
    fn unverified(&self, except: Option<&ManagedNode>) -> Option<ManagedNode<'a>> {
        self.members().find(|peer| peer.mark.unverified.is_some() && except.is_none_or(|own| !own.is(peer)))
    }

    pub fn unverified_peer(&self, member: &ManagedNode) -> Option<Next> {
        self.unverified(Some(member)).map(|peer| wait_for(&peer))
    }

    /// Why no new disruption may begin, whatever the cluster's health.
    pub fn queue_closed(&self) -> Option<Next> {
        self.halted().or_else(|| self.busy()).or_else(|| self.unverified(None).map(|peer| wait_for(&peer)))
    }

    /// The same for a node, whose own unverified config does not stand in its way.
    pub fn queue_closed_to(&self, member: &ManagedNode) -> Option<Next> {
        self.halted().or_else(|| self.busy()).or_else(|| self.unverified_peer(member))
    }

    pub fn busy(&self) -> Option<Next> {
        let node = self.members().find(|member| member.mark.claim.is_some() || member.mark.halt.is_some());
        let first =
            node.map(|member| member.name().to_owned()).or_else(|| self.upgrading().next().map(|it| it.to_string()))?;
        Some(Blocker::Queued.because(format!("{first} goes first")))
    }

    /// The components whose disruptive change is under way.
    pub fn upgrading(&self) -> impl Iterator<Item = Object> {
        let marks = self.kubernetes().into_iter().flat_map(|kubernetes| &kubernetes.marks);
        let busy = marks.filter(|(_, mark)| mark.as_ref().is_ok_and(|mark| mark.closes_queue(self.context.now)));
        busy.map(|(name, _)| Object::Component(name.clone()))
    }

    /// What the executor checks once more. A node that is down already asks nothing of its peers but etcd's quorum.
    pub fn preconditions(&self, member: &ManagedNode) -> Preconditions {
        let peers = self.members().filter(|peer| !peer.is(member) && peer.has_joined() && !self.is_down(member));
        let voters = self.other_voters(member.address());
        Preconditions {
            node: member.address(),
            boot_id: member.talos().map(|talos| talos.boot_id.clone()),
            peers: peers.filter_map(|peer| Some((peer.address(), peer.talos()?.boot_id.clone()))).collect(),
            forfeit_leadership: !voters.is_empty()
                && matches!(member.local_etcd(), Some(LocalEtcd::Healthy { leader: true, .. })),
            voters,
        }
    }

    pub fn other_voters(&self, address: Ipv4Addr) -> Vec<Ipv4Addr> {
        self.control_planes()
            .filter(|peer| peer.etcd_voter_id().is_some() && peer.address() != address)
            .map(|peer| peer.address())
            .collect()
    }

    /// Where to take the snapshot that comes before disrupting a node.
    pub fn snapshot_before(&self, member: &ManagedNode) -> Option<Ipv4Addr> {
        let fresh = self.context.snapshots.newest.is_some_and(|time| self.context.elapsed(time) < FRESH_SNAPSHOT);
        self.any_voter().filter(|_| member.is_control_plane() || !fresh)
    }

    pub fn any_voter(&self) -> Option<Ipv4Addr> {
        self.control_planes().find(|peer| peer.etcd_voter_id().is_some()).map(|peer| peer.address())
    }
}

fn not_yet_verified(peer: &ManagedNode) -> String {
    format!("{} has a new config, and has not been seen healthy on it", peer.name())
}

/// Nothing moves by itself while that node is held.
fn wait_for(peer: &ManagedNode) -> Next {
    peer.operator_hold().map_or(Blocker::Queued, |_| Blocker::Operator).because(not_yet_verified(peer))
}
