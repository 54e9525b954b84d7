//! Faults in Proxmox.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Proxmox;
use super::job::TaskKind;
use super::sdn::Unlisted;
use super::worker::InjectedOutcome;
use crate::Fault;
use kedge_base::Time;
use kedge_base::problem::Problem;

/// How long a fault lasts, unless it is cleared first.
#[derive(Debug, Clone, Copy)]
pub enum Lasting {
    Until(Time),
    Indefinitely,
}

/// A fault that changes nothing but how Proxmox answers while it lasts.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    EndpointFails(String),
    HostHangs(String),
    CephMissing(String),
    StorageInactive { host: String, storage: String },
    TasksHang(TaskKind),
    EjectsIgnored(u32),
}

#[derive(Clone, Default)]
pub struct Faults {
    pub partitioned: bool,
    revoked: BTreeSet<String>,
    conditions: BTreeMap<Condition, Lasting>,
    /// What each condition that fails calls answers with.
    statuses: BTreeMap<Condition, u16>,
    /// The CPUs and bytes of memory of each host that is smaller than the rest.
    pub small_hosts: BTreeMap<String, (u32, u64)>,
    /// What ends each fault that has changed the state, by a number of its own.
    endings: BTreeMap<u64, super::Event>,
    pub hidden: BTreeSet<u32>,
    pub failing_reloads: BTreeSet<String>,
    pub in_maintenance: BTreeSet<String>,
    lost_replies: u32,
    injected_outcomes: BTreeMap<(TaskKind, InjectedOutcome), u32>,
    stale_reads: u32,
    stale_state: Option<Arc<Proxmox>>,
    pub unreachable: BTreeSet<String>,
}

fn consume_one(left: &mut u32) -> bool {
    left.checked_sub(1).map(|fewer| *left = fewer).is_some()
}

impl Lasting {
    pub fn is_on(self, now: Time) -> bool {
        match self {
            Self::Until(end) => now < end,
            Self::Indefinitely => true,
        }
    }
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
                self.revoke(privilege);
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
            Fault::FabricStaged => _ = self.sdn.unlisted.insert(Unlisted::Fabric),
            Fault::PrefixListStaged => _ = self.sdn.unlisted.insert(Unlisted::PrefixList),
            Fault::RouteMapStaged => _ = self.sdn.unlisted.insert(Unlisted::RouteMap),
            Fault::EndpointFails {
                host,
                status,
                seconds,
            } => {
                let condition = Condition::EndpointFails(self.known_host(host)?.into());
                self.faults.statuses.insert(condition.clone(), *status);
                self.impose(condition, *seconds);
            }
            Fault::HostHangs {
                host,
                status,
                seconds,
            } => {
                let condition = Condition::HostHangs(self.known_host(host)?.into());
                self.faults.statuses.insert(condition.clone(), *status);
                self.impose(condition, *seconds);
            }
            Fault::SmallHost {
                host,
                cpus,
                memory_gib,
            } => {
                let size = (*cpus, u64::from(*memory_gib) << 30);
                self.faults
                    .small_hosts
                    .insert(self.known_host(host)?.into(), size);
            }
            Fault::CephMissing { host, seconds } => self.impose(
                Condition::CephMissing(self.known_host(host)?.into()),
                *seconds,
            ),
            Fault::StorageInactive {
                host,
                storage,
                seconds,
            } => {
                let host = self.known_host(host)?.into();
                let storage = self.storage(storage).map_err(Problem::new)?.name.clone();
                self.impose(Condition::StorageInactive { host, storage }, *seconds);
            }
            Fault::TasksHang { kind, seconds } => {
                self.impose(Condition::TasksHang(*kind), *seconds)
            }
            Fault::EjectsIgnored { vmid, seconds } => {
                self.impose(Condition::EjectsIgnored(*vmid), *seconds)
            }
            Fault::BackupRuns { vmid, seconds } => {
                self.run_backup(*vmid, *seconds).map_err(Problem::new)?
            }
            Fault::SnapshotRuns { vmid, seconds } => {
                self.run_snapshot(*vmid, *seconds).map_err(Problem::new)?
            }
            Fault::RestoreRuns {
                vmid,
                locked,
                seconds,
            } => self
                .run_restore(*vmid, *locked, *seconds)
                .map_err(Problem::new)?,
            Fault::MigrationRuns {
                vmid,
                target,
                seconds,
            } => self
                .run_migration(*vmid, self.known_host(target)?, *seconds)
                .map_err(Problem::new)?,
            Fault::BulkMigration { host, target } => self
                .migrate_stopped(self.known_host(host)?, self.known_host(target)?)
                .map_err(Problem::new)?,
            Fault::HaDisarmed { mode, seconds } => {
                self.disarm_at_once(*mode).map_err(Problem::new)?;
                self.end_later(*seconds, Self::arm_at_once);
            }
            Fault::VmPaused {
                vmid,
                io_error,
                seconds,
            } => {
                let vmid = *vmid;
                self.pause(vmid, *io_error).map_err(Problem::new)?;
                self.end_later(*seconds, move |proxmox| proxmox.resume(vmid));
            }
            Fault::ApiReachable => self.faults.unreachable.clear(),
            Fault::Clear => {
                let ended = std::mem::take(&mut self.faults);
                for privilege in &ended.revoked {
                    self.grant_again(privilege);
                }
                for ending in ended.endings.values() {
                    ending(self);
                }
                self.release_tasks();
                self.repeat_silences();
                for host in &ended.failing_reloads {
                    self.reload_network(host);
                }
                self.sdn.edited_hosts.clear();
                self.sdn.unlisted.clear();
                for host in self.hosts.clone().keys() {
                    self.boot_host(host);
                }
            }
            Fault::FactoryUnreachable
            | Fault::S3Down
            | Fault::S3ForbidsDeleting
            | Fault::Guest(_) => {}
        }
        self.follow_quorum(was_quorate);
        Ok(())
    }

    pub(super) fn lasting(&self, seconds: Option<u32>) -> Lasting {
        match seconds {
            Some(seconds) => Lasting::Until(self.now + self.pace.scale(seconds)),
            None => Lasting::Indefinitely,
        }
    }

    /// None unless the condition holds now.
    pub(super) fn condition(&self, condition: &Condition) -> Option<Lasting> {
        let lasting = *self.faults.conditions.get(condition)?;
        lasting.is_on(self.now).then_some(lasting)
    }

    /// None unless the condition holds now.
    pub(super) fn failing_status(&self, condition: &Condition) -> Option<u16> {
        self.condition(condition)?;
        self.faults.statuses.get(condition).copied()
    }

    fn impose(&mut self, condition: Condition, seconds: Option<u32>) {
        self.faults
            .conditions
            .insert(condition, self.lasting(seconds));
    }

    /// `ending` happens once: after so long, or when the faults are cleared.
    fn end_later(
        &mut self,
        seconds: Option<u32>,
        ending: impl Fn(&mut Self) + Send + Sync + 'static,
    ) {
        self.scheduled += 1;
        let number = self.scheduled;
        self.faults.endings.insert(number, Arc::new(ending));
        if let Some(seconds) = seconds {
            self.after(seconds, move |proxmox| {
                if let Some(ending) = proxmox.faults.endings.remove(&number) {
                    ending(proxmox);
                    proxmox.schedule_rounds();
                }
            });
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
}
