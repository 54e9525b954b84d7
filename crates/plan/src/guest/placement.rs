//! Choosing hosts for the VMs that Git gives none. All of a Proxmox's are placed at once, so that
//! clusters which plan side by side do not give the same memory out twice.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use kedge_base::problem::Problem;
use kedge_model::{
    Affinity, Desired, Health, ProxmoxSpec, ProxmoxState, Rule, VmId, VmSource, VmSpec, Wait,
};

/// What kedge's own templates have.
pub const USUAL_MEMORY_MIB: u64 = 2048;

#[derive(Default)]
pub struct Placement {
    pub chosen: BTreeMap<VmId, Result<String, Wait>>,
    /// By host, once the chosen are there.
    pub free_mib: BTreeMap<String, i64>,
}

struct Placer<'a> {
    settings: &'a ProxmoxSpec,
    proxmox_state: &'a ProxmoxState,
    rules: Vec<&'a Rule>,
    hosts: BTreeMap<VmId, &'a String>,
    /// By group and host.
    peers: BTreeMap<(&'a str, &'a String), usize>,
    free_mib: BTreeMap<String, i64>,
}

pub fn place(desired: &Desired, settings: &ProxmoxSpec, proxmox_state: &ProxmoxState) -> Placement {
    if proxmox_state.inventory.capacities.is_empty() {
        return Placement::default();
    }
    let rules = desired
        .clusters_on(&settings.name)
        .flat_map(|cluster| &cluster.rules)
        .chain(&settings.rules)
        .collect();
    let free_mib = proxmox_state
        .inventory
        .capacities
        .iter()
        .map(|(host, has)| {
            (
                host.clone(),
                (has.memory_mib as f64 * settings.overcommit) as i64,
            )
        });
    let mut placer = Placer {
        settings,
        proxmox_state,
        rules,
        hosts: BTreeMap::new(),
        peers: BTreeMap::new(),
        free_mib: free_mib.collect(),
    };
    let mut unplaced = Vec::new();
    for (guest, _) in desired.guests_on(settings) {
        let live = proxmox_state
            .listed
            .get(&guest.vmid)
            .filter(|listed| !listed.is_half_made)
            .map(|listed| &listed.host);
        match live.or(guest.host.as_ref()) {
            Some(host) => placer.assign(guest, host),
            None => unplaced.push(guest),
        }
    }
    let others = proxmox_state
        .listed
        .iter()
        .filter(|(vmid, listed)| listed.running && !placer.hosts.contains_key(vmid));
    for (_, listed) in others.collect::<Vec<_>>() {
        placer
            .free_mib
            .entry(listed.host.clone())
            .and_modify(|free| *free -= listed.memory_mib as i64);
    }
    let mut chosen = BTreeMap::new();
    for guest in unplaced {
        let host = placer.choose(guest);
        if let Ok(host) = host {
            placer.assign(guest, host);
        }
        chosen.insert(guest.vmid, host.cloned());
    }
    Placement {
        chosen,
        free_mib: placer.free_mib,
    }
}

impl<'a> Placer<'a> {
    fn needs_mib(&self, guest: &VmSpec) -> i64 {
        let source = if let VmSource::Template(template) = guest.source {
            template
        } else {
            guest.vmid
        };
        let live = [guest.vmid, source].into_iter().find_map(|vmid| {
            self.proxmox_state
                .listed
                .get(&vmid)
                .filter(|it| it.memory_mib > 0)
        });
        guest
            .memory_mib()
            .or(live.map(|listed| listed.memory_mib))
            .unwrap_or(USUAL_MEMORY_MIB) as i64
    }

    fn assign(&mut self, guest: &'a VmSpec, host: &'a String) {
        let needs = self.needs_mib(guest);
        self.hosts.insert(guest.vmid, host);
        if !guest.group.is_empty() {
            *self.peers.entry((&guest.group, host)).or_default() += 1;
        }
        self.free_mib
            .entry(host.clone())
            .and_modify(|free| *free -= needs);
    }

    fn rules_of(&self, guest: &VmSpec) -> impl Iterator<Item = &&'a Rule> {
        self.rules
            .iter()
            .filter(|rule| rule.members.contains(&guest.vmid))
    }

    /// What is on storage that hosts do not share ties a VM to that host.
    fn can_reach_its_volumes(&self, guest: &VmSpec, host: &String) -> bool {
        let template = match &guest.source {
            VmSource::Template(template) if self.proxmox_state.is_local(&guest.storage) => {
                self.proxmox_state.listed.get(template)
            }
            _ => None,
        };
        let mut ties = template
            .map(|listed| &listed.host)
            .into_iter()
            .chain(self.proxmox_state.host_of_kept_disks(guest));
        let zones = guest
            .bridges()
            .filter_map(|(_, bridge)| self.settings.sdn.zone_field(bridge, "nodes"));
        ties.all(|tie| tie == host)
            && zones
                .into_iter()
                .all(|hosts| hosts.split(',').any(|own| own == host))
    }

    fn keeps_the_rules(&self, guest: &VmSpec, host: &String) -> bool {
        self.rules_of(guest).all(|rule| {
            let mut theirs = rule
                .members
                .iter()
                .filter_map(|member| self.hosts.get(member));
            match &rule.affinity {
                Affinity::Apart => theirs.all(|theirs| *theirs != host),
                Affinity::Together => theirs.next().is_none_or(|theirs| *theirs == host),
                affinity => affinity.admits(host),
            }
        })
    }

    fn choose(&self, guest: &'a VmSpec) -> Result<&'a String, Wait> {
        let proxmox_state = self.proxmox_state;
        let needs = self.needs_mib(guest);
        guest
            .allowed_hosts
            .iter()
            .try_for_each(|host| proxmox_state.check_host(host))?;
        let is_in_maintenance = |host: &String| {
            self.settings.maintenance.contains(host)
                || proxmox_state
                    .inventory
                    .manager
                    .in_maintenance
                    .contains(host)
        };
        let open = proxmox_state
            .hosts_for(guest)
            .filter(|host| !is_in_maintenance(host));
        let open: Vec<_> = open
            .filter(|host| {
                let has = proxmox_state.inventory.capacities.get(*host);
                !has.is_some_and(|has| has.has_too_few_cpus(guest.vcpus(None)))
                    && self.can_reach_its_volumes(guest, host)
                    && self.keeps_the_rules(guest, host)
            })
            .collect();
        let free = |host: &String| self.free_mib.get(host).copied().unwrap_or_default();
        let rank = |host: &String| {
            self.rules_of(guest)
                .find_map(|rule| rule.affinity.ranks()?.get(host))
        };
        let peers = |host: &'a String| self.peers.get(&(guest.group.as_str(), host));
        let roomy = open.iter().copied().filter(|host| free(host) >= needs);
        if let Some(best) =
            roomy.min_by_key(|host| (Reverse(rank(host)), peers(host), Reverse(free(host)), *host))
        {
            return Ok(best);
        }
        let problem = match open.iter().map(|host| free(host)).max() {
            Some(most) => Problem::new(format!(
                "no host has {needs} MiB free for it; the most is {}",
                most.max(0)
            ))
            .hint("give it less, raise `overcommit` in kedge.yaml, or name its `host`"),
            None => Problem::new("no host has its CPUs, storages and networks, and fits its rules"),
        };
        let is_away = |host: &&String| !proxmox_state.is_online(host) || is_in_maintenance(host);
        match proxmox_state.hosts.keys().find(is_away) {
            Some(host) => Err(Health::NoHostWhileOneIsAway {
                why: problem.message,
                away: host.clone(),
            }
            .into()),
            None => Err(problem.into()),
        }
    }
}
