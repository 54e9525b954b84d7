//! Runs jobs as tasks.

use std::sync::Arc;

use serde_json::Value;

use super::Proxmox;
use super::access::Caller;
use super::api::{Call, Reply};
use super::faults::{Condition, Lasting};
use super::job::{Job, TaskKind};
use kedge_base::Time;

pub const LOCK_WAIT: u32 = 10;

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
    /// What it works on: mostly a vmid, or a file's name, or nothing.
    pub id: String,
    pub caller: Caller,
    pub pid: usize,
    pub process_start: i64,
    pub started: Time,
    /// When it ended, and its exit status.
    pub end: Option<(Time, String)>,
    pub log: Vec<String>,
    /// How many steps have succeeded.
    done: usize,
    warnings: u32,
    injected: Option<InjectedOutcome>,
    /// For how long a fault keeps it from its last step.
    stall: Option<Lasting>,
    /// Its last step is due, and waits for that.
    is_stalled: bool,
    /// None once it has ended.
    job: Option<Arc<Job>>,
}

impl Task {
    pub fn has_failed(&self) -> bool {
        self.end
            .as_ref()
            .is_some_and(|(_, status)| status != "OK" && !status.starts_with("WARNINGS: "))
    }
}

impl Proxmox {
    pub(super) fn spawn(&mut self, host: &str, caller: Caller, job: Job) -> TaskId {
        let id = TaskId(self.tasks.len());
        let job = Arc::new(job);
        let Job {
            kind, id: object, ..
        } = &*job;
        let pid = 0x1000 + id.0;
        let process_start = (self.now - self.hosts[host].booted).num_milliseconds() / 10 + 0x2000;
        let time = self.now.timestamp();
        let name = kind.name();
        let user = caller.name();
        self.tasks.push(Arc::new(Task {
            upid: format!(
                "UPID:{host}:{pid:08X}:{process_start:08X}:{time:08X}:{name}:{object}:{user}:"
            ),
            host: host.to_owned(),
            kind: *kind,
            id: object.clone(),
            caller,
            pid,
            process_start,
            started: self.now,
            end: None,
            log: Vec::new(),
            done: 0,
            warnings: 0,
            injected: self.faults.next_injected_outcome(*kind),
            stall: self.condition(&Condition::TasksHang(*kind)),
            is_stalled: false,
            job: Some(job.clone()),
        }));
        self.schedule_step(id, job);
        id
    }

    /// Root's job, which waits before its last step until so long has passed or faults are cleared.
    pub(super) fn spawn_stalled(&mut self, host: &str, job: Job, seconds: Option<u32>) {
        let id = self.spawn(host, Caller::Root, job);
        Arc::make_mut(&mut self.tasks[id.0]).stall = Some(self.lasting(seconds));
    }

    pub(super) fn release_tasks(&mut self) {
        for index in 0..self.tasks.len() {
            if self.tasks[index].stall.is_some() {
                self.release_task(TaskId(index));
            }
        }
    }

    fn release_task(&mut self, id: TaskId) {
        let task = Arc::make_mut(&mut self.tasks[id.0]);
        task.stall = None;
        if std::mem::take(&mut task.is_stalled)
            && let Some(job) = task.job.clone()
        {
            self.run_step(id, &job, 0);
        }
    }

    /// Adds a line to the log of the task whose step is running, if there is one.
    pub(super) fn log(&mut self, line: impl Into<String>) {
        if let Some(id) = self.current_task {
            Arc::make_mut(&mut self.tasks[id.0]).log.push(line.into());
        }
    }

    /// The task will end with `WARNINGS`, unless it fails.
    pub(super) fn warn(&mut self, line: &str) {
        self.log(format!("WARN: {line}"));
        if let Some(id) = self.current_task {
            Arc::make_mut(&mut self.tasks[id.0]).warnings += 1;
        }
    }

    /// A signal, after which the worker still cleans up.
    pub(super) fn interrupt_task(&mut self, id: TaskId) {
        let Some(job) = self.tasks[id.0].job.clone() else {
            return;
        };
        if job.kind == TaskKind::Backup {
            self.undo(id, &job);
            self.end_task(id, "unexpected status".to_owned(), None);
        } else {
            self.fail_task(id, &job, "received interrupt");
        }
    }

    /// Spawns a task, and gives its UPID as the API's reply.
    pub(super) fn reply_with_task(&mut self, call: &Call, job: Job) -> Reply {
        let id = self.spawn(call.host(), call.caller, job);
        Ok(self.tasks[id.0].upid.as_str().into())
    }

    /// For a caller that waits: nothing if the job is done at once, and otherwise its UPID.
    pub(super) fn reply_with_outcome(&mut self, call: &Call, job: Job) -> Result<Value, String> {
        let id = self.spawn(call.host(), call.caller, job);
        self.advance(self.now);
        let task = &self.tasks[id.0];
        match &task.end {
            Some((_, status)) if task.has_failed() => Err(status.clone()),
            Some(_) => Ok(Value::Null),
            None => Ok(task.upid.as_str().into()),
        }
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
        self.at(due, move |proxmox| proxmox.run_step(id, &job, 0));
    }

    /// `waited` counts the seconds spent on the lock of the VM's config file.
    fn run_step(&mut self, id: TaskId, job: &Arc<Job>, waited: u32) {
        let task = &self.tasks[id.0];
        if task.end.is_some() {
            return;
        }
        let step = &job.steps[task.done];
        let is_last = task.done + 1 == job.steps.len();
        if is_last && let Some(stall) = task.stall.filter(|stall| stall.is_on(self.now)) {
            Arc::make_mut(&mut self.tasks[id.0]).is_stalled = true;
            if let Lasting::Until(end) = stall {
                self.at(end, move |proxmox| proxmox.release_task(id));
            }
            return;
        }
        if task.done == 0
            && job.kind.takes_config_lock()
            && let Err(timeout) = self.check_config_free(job.vmid)
        {
            if waited == LOCK_WAIT {
                return self.fail_task(id, job, &timeout);
            }
            let job = job.clone();
            return self.after(1, move |proxmox| proxmox.run_step(id, &job, waited + 1));
        }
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
            _ => {
                self.current_task = Some(id);
                let outcome = (step.action)(self);
                if injected == Some(InjectedOutcome::Warns) {
                    self.warn("the storage answered slowly");
                }
                self.current_task = None;
                outcome
            }
        };
        self.schedule_rounds();
        match outcome {
            Err(reason) => self.fail_task(id, job, &reason),
            Ok(()) if is_last => {
                let status = match self.tasks[id.0].warnings {
                    0 => "OK".to_owned(),
                    count => format!("WARNINGS: {count}"),
                };
                self.end_task(id, status.clone(), Some(format!("TASK {status}")));
            }
            Ok(()) => {
                Arc::make_mut(&mut self.tasks[id.0]).done += 1;
                self.schedule_step(id, job.clone());
            }
        }
    }

    fn fail_task(&mut self, id: TaskId, job: &Job, reason: &str) {
        if self.tasks[id.0].end.is_some() {
            return;
        }
        self.undo(id, job);
        let status = match job.kind {
            TaskKind::Clone => format!("clone failed: {reason}"),
            TaskKind::Create => format!("unable to create VM {} - {reason}", job.vmid),
            _ => reason.to_owned(),
        };
        let last_line = format!("TASK ERROR: {status}");
        self.end_task(id, status, Some(last_line));
    }

    /// Without quorum the config cannot be written, so a lock stays.
    fn undo(&mut self, id: TaskId, job: &Job) {
        if let Some(undo) = &job.undo
            && self.tasks[id.0].done > 0
            && self.is_quorate()
        {
            self.current_task = Some(id);
            undo(self);
            self.current_task = None;
        }
    }

    fn end_task(&mut self, id: TaskId, status: String, last_line: Option<String>) {
        let task = Arc::make_mut(&mut self.tasks[id.0]);
        task.log.extend(last_line);
        task.job = None;
        task.end = Some((self.now, status));
        self.schedule_rounds();
    }
}
