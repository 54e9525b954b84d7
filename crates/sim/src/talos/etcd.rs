//! One etcd cluster. A second bootstrap gives a Talos cluster two of them.

use std::net::Ipv4Addr;
use std::sync::Arc;

use crate::kubernetes::store::Store;
use kedge_base::Minor;

#[derive(Clone)]
pub struct EtcdCluster {
    pub id: u64,
    pub marker: u64,
    pub members: Vec<Member>,
    pub leader: Option<u64>,
    pub term: u64,
    /// That of its oldest member. It never falls, and an older etcd refuses the data.
    pub version: Minor,
    pub store: Store,
    /// The snapshot of a real etcd, from which the real programs are to start.
    pub recovered_from: Option<Arc<[u8]>>,
}

/// Of a member's database, in bytes.
#[derive(Clone, Copy)]
pub struct Size {
    pub file: u64,
    pub in_use: u64,
}

#[derive(Clone)]
pub struct Member {
    pub id: u64,
    pub name: String,
    pub address: Ipv4Addr,
    pub learner: bool,
    /// Running, with its data, and on the network.
    pub active: bool,
    /// It stays until it is disarmed, or its fault ends.
    pub alarm: bool,
    /// A fault keeps its database full.
    pub is_full: bool,
    /// None while it holds only the store's objects.
    pub size: Option<Size>,
    /// It has reached its quota since the alarm was last disarmed.
    pub has_overrun: bool,
    pub version: Minor,
}

pub enum Unremovable {
    NotFound,
    WouldLoseQuorum,
}

impl EtcdCluster {
    pub fn member(&self, id: u64) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    pub fn voters(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| !member.learner)
    }

    pub fn has_quorum(&self) -> bool {
        self.leader.is_some()
    }

    pub fn has_alarm(&self) -> bool {
        self.members.iter().any(|member| member.alarm)
    }

    fn has_majority_without(&self, removed: Option<u64>) -> bool {
        let voters = || self.voters().filter(|voter| Some(voter.id) != removed);
        voters().filter(|voter| voter.active).count() * 2 > voters().count()
    }

    pub fn raise_version(&mut self) {
        if self.members.iter().all(|member| member.active)
            && let Some(oldest) = self.members.iter().map(|member| member.version).min()
        {
            self.version = self.version.max(oldest);
        }
    }

    pub fn elect(&mut self) {
        if !self.has_majority_without(None) {
            self.leader = None;
        } else if !self
            .leader
            .and_then(|leader| self.member(leader))
            .is_some_and(|leader| leader.active)
        {
            self.forfeit_leadership();
        }
    }

    /// Makes another active voter the leader, if there is one.
    pub fn forfeit_leadership(&mut self) -> Option<&Member> {
        let next = self
            .voters()
            .find(|voter| voter.active && Some(voter.id) != self.leader)?
            .id;
        self.leader = Some(next);
        self.term += 1;
        self.member(next)
    }

    /// etcd takes one learner at a time, only while every member is connected, and never at a stale
    /// member's place.
    pub fn admits(&self, name: &str, address: Ipv4Addr) -> bool {
        let fits = |member: &Member| {
            member.active && !member.learner && member.name != name && member.address != address
        };
        self.has_quorum() && self.members.iter().all(fits)
    }

    pub fn can_remove(&self, id: u64) -> Result<(), Unremovable> {
        let member = self.member(id).ok_or(Unremovable::NotFound)?;
        if member.learner || self.has_majority_without(Some(id)) {
            Ok(())
        } else {
            Err(Unremovable::WouldLoseQuorum)
        }
    }

    pub fn remove(&mut self, id: u64) -> Result<(), Unremovable> {
        self.can_remove(id)?;
        self.members.retain(|member| member.id != id);
        self.elect();
        Ok(())
    }
}
