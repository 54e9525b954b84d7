//! Faults in Proxmox, and what follows from a host's or the quorum's loss.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::worker::{InjectedOutcome, TaskKind};
use super::{Proxmox, property, statistics};
use crate::hardware::Cause;
use crate::{Fault, Refusal};
use kedge_base::problem::Problem;

const WATCHDOG: u32 = 60;
const HOST_BOOT: u32 = 60;

#[derive(Clone, Default)]
pub struct Faults {
    pub partitioned: bool,
    pub revoked: BTreeSet<String>,
    pub hidden: BTreeSet<u32>,
    pub failing_reloads: BTreeSet<String>,
    pub in_maintenance: BTreeSet<String>,
    lost_replies: u32,
    injected_outcomes: BTreeMap<(TaskKind, InjectedOutcome), u32>,
    stale_reads: u32,
    stale_state: Option<Arc<Proxmox>>,
    unreachable: BTreeSet<String>,
}

fn consume_one(left: &mut u32) -> bool {
    left.checked_sub(1).map(|fewer| *left = fewer).is_some()
}

impl Faults {
    pub fn loses_reply(&mut self) -> bool {
        consume_one(&mut self.lost_replies)
    }

    pub fn next_injected_outcome(&mut self, kind: TaskKind) -> Option<InjectedOutcome> {
        self.injected_outcomes
            .iter_mut()
            .find_map(|((of, injected), left)| {
                (*of == kind && consume_one(left)).then_some(*injected)
            })
    }

    pub fn stale_view(&mut self) -> Option<Arc<Proxmox>> {
        if self.stale_state.is_some() && consume_one(&mut self.stale_reads) {
            self.stale_state.clone()
        } else {
            None
        }
    }
}

impl Proxmox {
    /// Takes Proxmox's share of a fault.
    pub fn inject(&mut self, fault: &Fault) -> Result<(), Problem> {
        let was_quorate = self.is_quorate();
        match fault {
            Fault::HostDown { host } => self.cut_power(self.known_host(host)?),
            Fault::HostUp { host } => self.boot_host(self.known_host(host)?),
            Fault::HostMaintenance { host } => {
                self.faults
                    .in_maintenance
                    .insert(self.known_host(host)?.into());
            }
            Fault::HostNetworkEdited { host } => {
                self.sdn.edited_hosts.insert(self.known_host(host)?.into());
            }
            Fault::NetworkReloadFails { host } => {
                self.faults
                    .failing_reloads
                    .insert(self.known_host(host)?.into());
            }
            Fault::LeasesLost => self.leases.clear(),
            Fault::QuorumLost => self.faults.partitioned = true,
            Fault::QuorumBack => self.faults.partitioned = false,
            Fault::LoseReplies { count } => self.faults.lost_replies = *count,
            Fault::FailTasks { kind, count } => {
                _ = self
                    .faults
                    .injected_outcomes
                    .insert((*kind, InjectedOutcome::Fails), *count)
            }
            Fault::WarnTasks { kind, count } => {
                _ = self
                    .faults
                    .injected_outcomes
                    .insert((*kind, InjectedOutcome::Warns), *count)
            }
            Fault::KillClone => {
                *self
                    .faults
                    .injected_outcomes
                    .entry((TaskKind::Clone, InjectedOutcome::Killed))
                    .or_default() += 1
            }
            Fault::StaleReads { count } => {
                self.faults.stale_state = None;
                self.faults.stale_state = Some(Arc::new(self.clone()));
                self.faults.stale_reads = *count;
            }
            Fault::RevokePrivilege { privilege } => {
                if !self.privileges().any(|known| known == privilege) {
                    let problem = Problem::new(format!("the token has no privilege {privilege:?}"));
                    return Err(problem.suggest(privilege, self.privileges()));
                }
                self.faults.revoked.insert(privilege.clone());
            }
            Fault::HideVm { vmid } => {
                self.faults.hidden.insert(*vmid);
            }
            Fault::ApiUnreachable { host: only } => {
                let only = only
                    .as_deref()
                    .map(|host| self.known_host(host))
                    .transpose()?;
                for (name, host) in self
                    .hosts
                    .iter_mut()
                    .filter(|(name, _)| only.is_none_or(|only| only == *name))
                {
                    host.epoch += 1;
                    self.faults.unreachable.insert(name.clone());
                }
            }
            Fault::FabricStaged => self.sdn.has_staged_fabric = true,
            Fault::ApiReachable => self.faults.unreachable.clear(),
            Fault::Clear => {
                let unloaded = std::mem::take(&mut self.faults).failing_reloads;
                for host in unloaded.iter() {
                    self.reload_network(host);
                }
                self.sdn.edited_hosts.clear();
                self.sdn.has_staged_fabric = false;
                for host in self.hosts.clone().keys() {
                    self.boot_host(host);
                }
            }
            Fault::FactoryUnreachable | Fault::Guest(_) => {}
        }
        self.follow_quorum(was_quorate);
        Ok(())
    }

    /// Whether a host's API answers. Connections made under another epoch are broken.
    pub fn api_epoch(&self, host: &str) -> Result<u64, Refusal> {
        if !self.is_up(host) {
            Err(Refusal::NoRoute)
        } else if self.faults.unreachable.contains(host) {
            Err(Refusal::Closed)
        } else {
            Ok(self.hosts[host].epoch)
        }
    }

    fn known_host<'a>(&self, host: &'a str) -> Result<&'a str, Problem> {
        self.hosts
            .contains_key(host)
            .then_some(host)
            .ok_or_else(|| {
                Problem::new(format!("there is no host {host:?}"))
                    .hint(format!("use pve1 to pve{}", self.hosts.len()))
            })
    }

    fn cut_power(&mut self, name: &str) {
        let Some(host) = self
            .hosts
            .get_mut(name)
            .filter(|host| host.down_since.is_none())
        else {
            return;
        };
        host.down_since = Some(self.now);
        host.epoch += 1;
        self.kill_tasks_on(name);
        for vmid in self.vmids_on(name) {
            self.power_off(vmid, Cause::Fault);
        }
        self.after(statistics::LIFETIME, Self::schedule_rounds);
    }

    fn boot_host(&mut self, name: &str) {
        self.faults.in_maintenance.remove(name);
        let Some(host) = self
            .hosts
            .get_mut(name)
            .filter(|host| host.down_since.is_some())
        else {
            return;
        };
        host.down_since = None;
        host.booted = self.now;
        self.reload_network(name);
        self.start_on_boot(name.to_owned());
    }

    /// A host starts its `onboot` VMs once it has quorum, and leaves those of HA to the manager.
    fn start_on_boot(&mut self, host: String) {
        if !self.is_up(&host) {
            return;
        }
        if !self.is_quorate() {
            self.ha.awaiting_quorum.insert(host);
            return;
        }
        for vmid in self.vmids_on(&host) {
            if property::is_on(&self.vms[&vmid].config, "onboot") && !self.ha.manages(vmid) {
                self.start_as_root(vmid);
            }
        }
    }

    fn follow_quorum(&mut self, was_quorate: bool) {
        self.schedule_rounds();
        if self.is_quorate() {
            self.ha.quorum_lost_at = None;
            for host in std::mem::take(&mut self.ha.awaiting_quorum) {
                self.start_on_boot(host);
            }
        } else if was_quorate {
            let lost = Some(self.now);
            self.ha.quorum_lost_at = lost;
            self.after(WATCHDOG, move |proxmox| {
                if proxmox.ha.quorum_lost_at == lost {
                    for host in proxmox.ha_hosts() {
                        proxmox.reset_host(host);
                    }
                }
            });
        }
    }

    fn reset_host(&mut self, host: String) {
        self.cut_power(&host);
        self.after(HOST_BOOT, move |proxmox| {
            // Unless it has since been booted and cut off again.
            if proxmox.is_down_for(&host, HOST_BOOT) {
                let was_quorate = proxmox.is_quorate();
                proxmox.boot_host(&host);
                proxmox.follow_quorum(was_quorate);
            }
        });
    }
}
