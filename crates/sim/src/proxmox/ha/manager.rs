//! The HA manager. In each round the hosts act on what it decided in the round before, and it
//! decides anew.

use std::collections::BTreeSet;

use super::text;
use crate::hardware::Cause;
use crate::proxmox::access::Caller;
use crate::proxmox::job::{Job, TaskKind};
use crate::proxmox::worker::TaskId;
use crate::proxmox::{Proxmox, Section};

/// After so long down a host is to be fenced, and after `FENCED` its lock has run out.
pub const FENCE: u32 = 60;
const FENCED: u32 = 120;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Started,
    RequestStop,
    Stopped,
    Migrate,
    Fence,
    Recovery,
    Error,
    Freeze,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Service {
    pub state: State,
    pub target: Option<String>,
    task: Option<TaskId>,
    failed_starts: u32,
    /// The hosts that have used up their tries since it last started.
    failed_on: Vec<String>,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Started => "started",
            Self::RequestStop => "request_stop",
            Self::Stopped => "stopped",
            Self::Migrate => "migrate",
            Self::Fence => "fence",
            Self::Recovery => "recovery",
            Self::Error => "error",
            Self::Freeze => "freeze",
        }
    }
}

impl Service {
    pub fn new(state: State) -> Self {
        Self {
            state,
            target: None,
            task: None,
            failed_starts: 0,
            failed_on: Vec::new(),
        }
    }
}

impl Proxmox {
    /// The hosts whose watchdog is armed.
    pub fn ha_hosts(&self) -> BTreeSet<String> {
        if self.ha.disarm.is_some() {
            return BTreeSet::new();
        }
        let active = self
            .ha
            .services
            .iter()
            .filter(|(_, service)| service.state != State::Stopped);
        let hosts = active.filter_map(|(vmid, _)| Some(self.vms.get(vmid)?.host.clone()));
        hosts
            .chain(self.ha.master.clone())
            .filter(|host| self.is_up(host))
            .collect()
    }

    pub fn run_ha_round(&mut self) {
        if !self.is_quorate() || (self.ha.master.is_none() && self.ha.resources.is_empty()) {
            return;
        }
        if !self
            .ha
            .master
            .as_ref()
            .is_some_and(|master| self.is_up(master))
        {
            let first = self.hosts_up().next().cloned();
            self.ha.master = first;
        }
        if self.follow_arming() {
            return;
        }
        let managed = self
            .vms
            .keys()
            .copied()
            .filter(|vmid| {
                self.ha
                    .requested(*vmid)
                    .is_some_and(|state| state != "ignored")
            })
            .collect::<BTreeSet<_>>();
        self.ha.services.retain(|vmid, _| managed.contains(vmid));
        let before = self.ha.services.clone();
        let rules = self.enforced_rules();
        for vmid in managed {
            let service = match self.ha.services.get(&vmid).cloned() {
                Some(service) => self.work(vmid, service),
                None if self.ha.requested(vmid) == Some("started")
                    && self.vms[&vmid].running.is_none() =>
                {
                    Service::new(State::Stopped)
                }
                None => Service::new(State::Started),
            };
            let service = if service.task.is_some() {
                service
            } else {
                self.decide(vmid, service, &rules)
            };
            self.ha.services.insert(vmid, service);
        }
        let awaits_fence = self
            .hosts
            .keys()
            .any(|host| !self.is_up(host) && !self.is_down_for(host, FENCED));
        if awaits_fence || self.ha.services != before {
            self.schedule_rounds();
        }
    }

    /// The part of the service's host: it notes how its last task ended, or starts the next.
    fn work(&mut self, vmid: u32, mut service: Service) -> Service {
        let host = self.vms[&vmid].host.clone();
        let running = self.vms[&vmid].running.is_some();
        if let Some(task) = service.task.map(|id| &self.tasks[id.0]) {
            match (task.kind, task.has_failed()) {
                _ if task.end.is_none() => return service,
                (TaskKind::Start, true) if !running => service.failed_starts += 1,
                (TaskKind::Start, _) => {
                    service.failed_starts = 0;
                    service.failed_on.clear();
                }
                (TaskKind::Migrate, _) if !service.failed_on.is_empty() => {
                    service.state = State::Started;
                    service.target = None;
                }
                (TaskKind::Migrate, _) if running => service = Service::new(State::Started),
                (TaskKind::Migrate, _) => service = Service::new(State::Stopped),
                (_, true) if running => service.state = State::Error,
                _ => {}
            }
            return Service {
                task: None,
                ..service
            };
        }
        let cause = self
            .ha
            .stop_asked_by
            .get(&vmid)
            .copied()
            .unwrap_or(Cause::Fault);
        let job = match (service.state, &service.target) {
            _ if !self.is_up(&host) => return service,
            (State::Started, _) if !running => Job::start(&host, vmid, false),
            (State::RequestStop, _) if running => {
                Job::stop(TaskKind::Shutdown, &host, vmid, cause, false, true)
            }
            (State::Migrate, Some(target)) => Job::migrate(&host, vmid, target, true),
            _ => return service,
        };
        Service {
            task: Some(self.spawn(&host, Caller::Root, job)),
            ..service
        }
    }

    fn decide(&mut self, vmid: u32, service: Service, rules: &[Section]) -> Service {
        let host = self.vms[&vmid].host.clone();
        let running = self.vms[&vmid].running.is_some();
        let resource = &self.ha.resources[&vmid];
        let wanted = text(resource, "state") == "started";
        let disabled = text(resource, "state") == "disabled";
        let limit = |key| text(resource, key).parse().unwrap_or(1);
        let max_restart: u32 = limit("max_restart");
        let max_relocate = limit("max_relocate") as usize;
        let queued = self.ha.queued.remove(&vmid);
        let queued = queued.filter(|to| {
            *to != host && self.is_up(to) && self.separated_peer_on(vmid, to).is_none()
        });
        if self.faults.in_maintenance.contains(&host) {
            self.ha
                .displaced
                .entry(vmid)
                .or_insert_with(|| host.clone());
        } else if queued.is_some() || self.ha.displaced.get(&vmid) == Some(&host) {
            self.ha.displaced.remove(&vmid);
        }
        let migrate = |target| Service {
            target,
            ..Service::new(State::Migrate)
        };
        match service.state {
            State::Error | State::Recovery if disabled => Service::new(State::Stopped),
            State::Error => service,
            State::Freeze if wanted => Service::new(State::Started),
            State::Stopped if disabled && !running && queued.is_none() => service,
            _ if self.is_down_for(&host, FENCED) => Service::new(self.recover(vmid, rules, wanted)),
            _ if self.is_down_for(&host, FENCE) => Service::new(State::Fence),
            _ if !self.is_up(&host) => service,
            State::Migrate => service,
            State::Started | State::Stopped if queued.is_some() => migrate(queued),
            _ if !wanted => Service::new(if running {
                State::RequestStop
            } else {
                State::Stopped
            }),
            State::Started if running => match self.best_host(vmid, rules, &[]) {
                Some(best) if best != host => migrate(Some(best)),
                _ => service,
            },
            State::Started if service.failed_starts <= max_restart => service,
            State::Started if service.failed_on.len() < max_relocate => {
                let mut failed_on = service.failed_on;
                failed_on.push(host);
                // With no host left to try, it tries again where it is.
                let next = match self.best_host(vmid, rules, &failed_on) {
                    Some(other) => migrate(Some(other)),
                    None => Service::new(State::Started),
                };
                Service { failed_on, ..next }
            }
            State::Started => Service::new(State::Error),
            _ => {
                if !running {
                    self.move_config(vmid, rules);
                }
                Service::new(State::Started)
            }
        }
    }

    /// Takes a service from a fenced host, with any lock that a task left on it there.
    fn recover(&mut self, vmid: u32, rules: &[Section], wanted: bool) -> State {
        if !self.move_config(vmid, rules) {
            return State::Recovery;
        }
        self.vms
            .entry(vmid)
            .and_modify(|vm| _ = vm.config.remove("lock"));
        if wanted {
            State::Started
        } else {
            State::Stopped
        }
    }

    /// Puts a stopped VM on its best host, if it has a legal one. Local disks stay behind.
    fn move_config(&mut self, vmid: u32, rules: &[Section]) -> bool {
        let best = self.best_host(vmid, rules, &[]);
        best.zip(self.vms.get_mut(&vmid))
            .map(|(best, vm)| vm.host = best)
            .is_some()
    }
}
