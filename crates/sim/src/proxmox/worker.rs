//! Runs tasks: a job is a series of timed steps, any of which may fail long after the API said 200.

use std::sync::Arc;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::access::Caller;
use super::storage::Storage;
use super::{Event, Proxmox};
use kedge_base::Time;

const LOCK_WAIT: u32 = 10;

/// On the command line, each goes by Proxmox's name for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
pub enum TaskKind {
    #[value(name = "qmclone")]
    Clone,
    #[value(name = "qmcreate")]
    Create,
    #[value(name = "qmconfig")]
    Config,
    Resize,
    #[value(name = "qmtemplate")]
    Template,
    #[value(name = "qmdestroy")]
    Destroy,
    #[value(name = "qmstart")]
    Start,
    #[value(name = "qmstop")]
    Stop,
    #[value(name = "qmshutdown")]
    Shutdown,
    #[value(name = "qmreboot")]
    Reboot,
    #[value(name = "qmigrate")]
    Migrate,
    #[value(name = "hastart")]
    HaStart,
    #[value(name = "hastop")]
    HaStop,
    #[value(name = "hamigrate")]
    HaMigrate,
    Download,
    #[value(name = "cephcreatepool")]
    CephPool,
    #[value(name = "reloadnetworkall")]
    ReloadAll,
}

/// How an injected fault makes a task end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum InjectedOutcome {
    Killed,
    Fails,
    Warns,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TaskId(pub usize);

#[derive(Clone)]
pub struct Task {
    pub upid: String,
    pub host: String,
    pub kind: TaskKind,
    pub vmid: u32,
    pub caller: Caller,
    pub pid: usize,
    pub process_start: i64,
    pub started: Time,
    /// When it ended, and its exit status.
    pub end: Option<(Time, String)>,
    pub log: Vec<String>,
    /// How many steps have succeeded.
    done: usize,
    injected: Option<InjectedOutcome>,
}

type Action = Box<dyn Fn(&mut Proxmox) -> Result<(), String> + Send + Sync>;

struct Step {
    seconds: u32,
    /// Held for as long as the step takes.
    lock: Option<Arc<Storage>>,
    action: Action,
}

pub struct Job {
    kind: TaskKind,
    vmid: u32,
    steps: Vec<Step>,
    undo: Option<Event>,
}

impl TaskKind {
    pub fn name(self) -> String {
        self.to_possible_value()
            .map(|value| value.get_name().to_owned())
            .unwrap_or_default()
    }
}

impl Task {
    pub fn has_failed(&self) -> bool {
        self.end
            .as_ref()
            .is_some_and(|(_, status)| status != "OK" && !status.starts_with("WARNINGS: "))
    }
}

impl Job {
    /// `vmid` is 0 for a job on no VM.
    pub fn new(kind: TaskKind, vmid: u32) -> Self {
        Self {
            kind,
            vmid,
            steps: Vec::new(),
            undo: None,
        }
    }

    /// `action` happens once `seconds` have passed.
    pub fn then(
        self,
        seconds: u32,
        action: impl Fn(&mut Proxmox) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        self.then_locking(None, seconds, action)
    }

    pub fn then_locking(
        mut self,
        lock: Option<Arc<Storage>>,
        seconds: u32,
        action: impl Fn(&mut Proxmox) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        self.steps.push(Step {
            seconds,
            lock,
            action: Box::new(action),
        });
        self
    }

    /// Cleans up after an ordinary failure in any step but the first. A killed worker never gets to it.
    pub fn or_undo(self, undo: impl Fn(&mut Proxmox) + Send + Sync + 'static) -> Self {
        Self {
            undo: Some(Arc::new(undo)),
            ..self
        }
    }
}

impl Proxmox {
    pub(super) fn spawn(&mut self, host: &str, caller: Caller, job: Job) -> TaskId {
        let id = TaskId(self.tasks.len());
        let Job { kind, vmid, .. } = &job;
        let pid = 0x1000 + id.0;
        let process_start = (self.now - self.hosts[host].booted).num_milliseconds() / 10 + 0x2000;
        let time = self.now.timestamp();
        let name = kind.name();
        let user = caller.name();
        self.tasks.push(Arc::new(Task {
            upid: format!(
                "UPID:{host}:{pid:08X}:{process_start:08X}:{time:08X}:{name}:{vmid}:{user}:"
            ),
            host: host.to_owned(),
            kind: *kind,
            vmid: *vmid,
            caller,
            pid,
            process_start,
            started: self.now,
            end: None,
            log: Vec::new(),
            done: 0,
            injected: self.faults.next_injected_outcome(*kind),
        }));
        self.schedule_step(id, Arc::new(job));
        id
    }

    /// Spawns a task, and gives its UPID as the API's reply.
    pub(super) fn reply_with_task(
        &mut self,
        call: &super::api::Call,
        job: Job,
    ) -> super::api::Reply {
        let id = self.spawn(call.host(), call.caller, job);
        Ok(self.tasks[id.0].upid.as_str().into())
    }

    pub(super) fn kill_tasks_on(&mut self, host: &str) {
        for index in 0..self.tasks.len() {
            if self.tasks[index].host == host && self.tasks[index].end.is_none() {
                self.end_task(TaskId(index), "unexpected status".to_owned(), None);
            }
        }
    }

    fn schedule_step(&mut self, id: TaskId, job: Arc<Job>) {
        let task = &self.tasks[id.0];
        let step = &job.steps[task.done];
        let mut due = self.now + self.pace.scale(step.seconds);
        if let Some(storage) = &step.lock {
            let name = &storage.name;
            let key = if storage.shared {
                name.to_owned()
            } else {
                format!("{}/{name}", task.host)
            };
            let free = self.storage_locks.entry(key).or_insert(self.now);
            let wait = (*free).max(self.now) - self.now;
            if wait > self.pace.scale(LOCK_WAIT) {
                let reason = if storage.shared {
                    format!("cfs-lock 'storage-{name}' error: got lock request timeout")
                } else {
                    format!(
                        "can't lock file '/var/lock/pve-manager/pve-storage-{name}' - got timeout"
                    )
                };
                return self.after(LOCK_WAIT, move |proxmox| {
                    proxmox.fail_task(id, &job, &reason)
                });
            }
            due += wait;
            *free = due;
        }
        self.at(due, move |proxmox| proxmox.run_step(id, &job));
    }

    fn run_step(&mut self, id: TaskId, job: &Arc<Job>) {
        let task = &self.tasks[id.0];
        if task.end.is_some() {
            return;
        }
        let step = &job.steps[task.done];
        let is_last = task.done + 1 == job.steps.len();
        // A clone is killed between its first allocation and the config that would name it.
        let injected = task
            .injected
            .filter(|injected| is_last || (*injected == InjectedOutcome::Killed && task.done == 2));
        let needs_quorum = !matches!(
            job.kind,
            TaskKind::Stop | TaskKind::Shutdown | TaskKind::Reboot
        );
        let outcome = match injected {
            Some(InjectedOutcome::Killed) => {
                return self.end_task(id, "unexpected status".to_owned(), None);
            }
            Some(InjectedOutcome::Fails) => Err("command failed: Input/output error".to_owned()),
            _ if needs_quorum && !self.is_quorate() => {
                Err("cluster not ready - no quorum?".to_owned())
            }
            _ => (step.action)(self),
        };
        self.schedule_rounds();
        match outcome {
            Err(reason) => self.fail_task(id, job, &reason),
            Ok(()) if injected == Some(InjectedOutcome::Warns) => {
                Arc::make_mut(&mut self.tasks[id.0])
                    .log
                    .push("WARN: the storage answered slowly".to_owned());
                self.end_task(
                    id,
                    "WARNINGS: 1".to_owned(),
                    Some("TASK WARNINGS: 1".to_owned()),
                );
            }
            Ok(()) if is_last => self.end_task(id, "OK".to_owned(), Some("TASK OK".to_owned())),
            Ok(()) => {
                Arc::make_mut(&mut self.tasks[id.0]).done += 1;
                self.schedule_step(id, job.clone());
            }
        }
    }

    fn fail_task(&mut self, id: TaskId, job: &Job, reason: &str) {
        let task = &self.tasks[id.0];
        if task.end.is_some() {
            return;
        }
        // Without quorum the config cannot be written, so a lock stays.
        if let Some(undo) = job.undo.as_ref()
            && task.done > 0
            && self.is_quorate()
        {
            undo(self);
        }
        let status = if job.kind == TaskKind::Clone {
            format!("clone failed: {reason}")
        } else {
            reason.to_owned()
        };
        let last_line = format!("TASK ERROR: {status}");
        self.end_task(id, status, Some(last_line));
    }

    fn end_task(&mut self, id: TaskId, status: String, last_line: Option<String>) {
        let task = Arc::make_mut(&mut self.tasks[id.0]);
        task.log.extend(last_line);
        task.end = Some((self.now, status));
        self.schedule_rounds();
    }
}
