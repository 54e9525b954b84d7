//! Rules on where VMs run, and the combinations of them that Proxmox does not enforce.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use super::VmId;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Affinity {
    Apart,
    Together,
    /// A higher rank wins. Unless it is strict, any other host is the last resort.
    Hosts {
        ranks: BTreeMap<String, u32>,
        is_strict: bool,
    },
    /// A type that a later Proxmox brings.
    Other(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rule {
    pub name: String,
    pub members: BTreeSet<VmId>,
    pub affinity: Affinity,
}

impl Affinity {
    pub fn ranks(&self) -> Option<&BTreeMap<String, u32>> {
        match self {
            Self::Hosts { ranks, .. } => Some(ranks),
            _ => None,
        }
    }

    /// The hosts that it confines its members to.
    pub fn only_hosts(&self) -> Option<impl Iterator<Item = &String>> {
        match self {
            Self::Hosts {
                is_strict: true, ..
            } => self.ranks().map(BTreeMap::keys),
            _ => None,
        }
    }

    pub fn admits(&self, host: &str) -> bool {
        self.only_hosts()
            .is_none_or(|mut only| only.any(|own| own == host))
    }

    /// The hosts as Proxmox lists them.
    pub fn host_list(&self) -> String {
        let entry = |(host, rank): (&String, &u32)| {
            if *rank == 0 {
                host.clone()
            } else {
                format!("{host}:{rank}")
            }
        };
        self.ranks()
            .into_iter()
            .flatten()
            .map(entry)
            .collect::<Vec<_>>()
            .join(",")
    }

    pub fn fewest_members(&self) -> usize {
        if self.ranks().is_some() { 1 } else { 2 }
    }
}

impl fmt::Display for Affinity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Apart => f.write_str("negative"),
            Self::Together => f.write_str("positive"),
            Self::Hosts {
                is_strict: true, ..
            } => write!(f, "only {}", self.host_list()),
            Self::Hosts { .. } => write!(f, "preferably {}", self.host_list()),
            Self::Other(kind) => f.write_str(kind),
        }
    }
}

impl Rule {
    fn shared(&self, other: &Self) -> usize {
        self.members.intersection(&other.members).count()
    }

    /// Proxmox merges the rules that keep VMs together wherever they share one.
    pub fn merged_with<'a>(&self, others: impl Iterator<Item = &'a Self> + Clone) -> Self {
        let mut merged = self.clone();
        let mut has_grown = self.affinity == Affinity::Together;
        while has_grown {
            let before = merged.members.len();
            for other in others.clone() {
                if other.affinity == Affinity::Together && other.shared(&merged) > 0 {
                    merged.members.extend(&other.members);
                }
            }
            has_grown = merged.members.len() > before;
        }
        merged
    }

    /// A rule that this one cannot stand beside, and why.
    pub fn clash<'a>(
        &self,
        others: impl Iterator<Item = &'a Self> + Clone,
    ) -> Option<(&'a Self, &'static str)> {
        let others = others.filter(|other| other.name != self.name);
        let own = self.merged_with(others.clone());
        let pins_of = |rule: &Self| -> Vec<&Self> {
            let all = others.clone().map(|other| -> &Self { other }).chain([self]);
            all.filter(|pin| pin.affinity.ranks().is_some() && pin.shared(rule) > 0)
                .collect()
        };
        others
            .clone()
            .filter(|other| own.shared(other) > 0)
            .find_map(|other| {
                let theirs = other.merged_with(others.clone());
                let why = match (&own.affinity, &theirs.affinity) {
                    (Affinity::Apart, Affinity::Together)
                    | (Affinity::Together, Affinity::Apart) => (own.shared(&theirs) > 1)
                        .then_some("two VMs are to be both together and apart"),
                    (Affinity::Hosts { .. }, Affinity::Hosts { .. }) => {
                        Some("a VM is in two rules that name hosts")
                    }
                    (Affinity::Hosts { .. }, _) => theirs.conflict_with_pins(&pins_of(&theirs)),
                    (_, Affinity::Hosts { .. }) => own.conflict_with_pins(&pins_of(&own)),
                    _ => None,
                };
                why.map(|why| (other, why))
            })
    }

    /// `pins` are the rules that name hosts for some of this one's members.
    fn conflict_with_pins(&self, pins: &[&Self]) -> Option<&'static str> {
        let ranks = || pins.iter().filter_map(|pin| pin.affinity.ranks());
        let capacity = ranks()
            .flat_map(BTreeMap::keys)
            .collect::<BTreeSet<_>>()
            .len();
        match self.affinity {
            Affinity::Other(_) => None,
            _ if ranks().any(|ranks| ranks.values().min() != ranks.values().max()) => Some(
                "a VM that is kept apart or together cannot have hosts of different priorities",
            ),
            Affinity::Together if pins.len() > 1 => {
                Some("VMs that are kept together have different lists of hosts")
            }
            Affinity::Apart
                if pins.iter().map(|pin| pin.shared(self)).sum::<usize>() > capacity =>
            {
                Some("VMs that are kept apart have too few hosts between them")
            }
            _ => None,
        }
    }
}
