//! Where the manager wants a service, given the rules that it enforces.

use std::collections::BTreeSet;

use super::feasibility::{merge_overlapping, violations};
use super::manager::State;
use super::{members, priorities, text};
use crate::proxmox::{Proxmox, Section, property};

impl Proxmox {
    pub(super) fn enforced_rules(&self) -> Vec<Section> {
        let violations = violations(&self.ha.rules, &self.known_to_manager());
        let sound = self
            .ha
            .rules
            .iter()
            .filter(|(name, _)| !violations.contains_key(name.as_str()));
        sound
            .map(|(_, rule)| rule)
            .filter(|rule| !property::is_on(rule, "disable"))
            .cloned()
            .collect()
    }

    /// The best legal host, which is the present one whenever that will do. `avoid` is where it
    /// failed to start.
    pub(super) fn best_host(
        &self,
        vmid: u32,
        rules: &[Section],
        avoid: &[String],
    ) -> Option<String> {
        let resource = &self.ha.resources[&vmid];
        let here = self.vms[&vmid].host.as_str();
        let mut hosts: Vec<_> = self
            .hosts_up()
            .filter(|host| !avoid.contains(host))
            .map(String::as_str)
            .collect();
        hosts.retain(|host| !self.faults.in_maintenance.contains(*host));
        let pin = rules
            .iter()
            .find(|rule| rule.contains_key("nodes") && members(rule).contains(&vmid));
        let pin = pin.or_else(|| self.ha.groups.get(text(resource, "group")));
        let ranks = pin.map(priorities).unwrap_or_default();
        let is_set = |key| pin.is_some_and(|pin| property::is_on(pin, key));
        if is_set("strict") || is_set("restricted") {
            hosts.retain(|host| ranks.contains_key(host));
        }
        let taken = self.peers(vmid, rules, "negative");
        hosts.retain(|host| !taken.iter().any(|(_, theirs)| theirs == host));
        // Services that belong together gather on the host of the first.
        let leader = self
            .peers(vmid, rules, "positive")
            .into_iter()
            .filter(|(peer, _)| *peer < vmid)
            .min();
        if let Some((_, theirs)) = leader.filter(|(_, theirs)| hosts.contains(theirs)) {
            hosts = vec![theirs];
        }
        if let Some(home) = self
            .ha
            .displaced
            .get(&vmid)
            .filter(|home| hosts.contains(&home.as_str()))
        {
            return Some(home.clone());
        }
        let stays = is_set("nofailback") || text(resource, "failback") == "0";
        let best_rank = hosts.iter().map(|host| ranks.get(host)).max()?;
        if hosts.contains(&here) && (stays || ranks.get(here) == best_rank) {
            return Some(here.to_owned());
        }
        hosts.retain(|host| ranks.get(host) == best_rank);
        let load = |host: &&str| {
            self.ha
                .services
                .keys()
                .filter(|vmid| self.occupied_host(**vmid) == Some(host))
                .count()
        };
        hosts.into_iter().min_by_key(load).map(str::to_owned)
    }

    pub fn separated_peer_on(&self, vmid: u32, host: &str) -> Option<u32> {
        let peers = self.peers(vmid, &self.enforced_rules(), "negative");
        peers
            .into_iter()
            .find(|(_, theirs)| *theirs == host)
            .map(|(peer, _)| peer)
    }

    /// Those that belong together count as one, however many rules chain them.
    fn peers(&self, vmid: u32, rules: &[Section], affinity: &str) -> Vec<(u32, &str)> {
        let sets = |affinity| {
            rules
                .iter()
                .filter(move |rule| text(rule, "affinity") == affinity)
                .map(members)
        };
        let groups = merge_overlapping(sets("positive"));
        let group_of = |vmid| {
            groups
                .iter()
                .find(|group| group.contains(&vmid))
                .cloned()
                .unwrap_or([vmid].into())
        };
        let own = group_of(vmid);
        let mut peers = BTreeSet::new();
        if affinity == "positive" {
            peers.extend(own.iter().filter(|peer| **peer != vmid));
        } else {
            for apart in sets("negative").filter(|apart| !apart.is_disjoint(&own)) {
                peers.extend(apart.difference(&own).flat_map(|peer| group_of(*peer)));
            }
        }
        peers
            .into_iter()
            .filter_map(|peer| Some((peer, self.occupied_host(peer)?)))
            .collect()
    }

    /// A stopped service occupies no host, and one on the move counts at its target.
    fn occupied_host(&self, vmid: u32) -> Option<&str> {
        let service = self.ha.services.get(&vmid)?;
        if matches!(
            service.state,
            State::Stopped | State::Error | State::Recovery
        ) {
            return None;
        }
        Some(
            service
                .target
                .as_deref()
                .unwrap_or(&self.vms.get(&vmid)?.host),
        )
    }
}
