//! The API of tasks.

use serde_json::{Value, json};

use super::api::{Call, Error, Reply, Rows, merged};
use super::worker::{Task, TaskId};
use super::{Proxmox, property};

const RECENT: usize = 25;

impl Task {
    fn fields(&self) -> Value {
        let (user, token) = self.caller.name().split_once('!').unzip();
        json!({
            "upid": self.upid, "node": self.host, "type": self.kind.name(), "id": self.id,
            "user": user.unwrap_or(self.caller.name()), "tokenid": token, "starttime": self.started.timestamp(),
            "pid": self.pid, "pstart": self.process_start,
        })
    }

    /// In a list, `status` is the exit status. A host lists a running task under the token's name.
    fn row(&self, running: Option<&str>) -> Value {
        let state = match &self.end {
            Some((time, status)) => json!({"endtime": time.timestamp(), "status": status}),
            None if running.is_none() => json!({"saved": 0}),
            None => {
                json!({"status": running, "saved": 0, "user": self.caller.name(), "tokenid": null})
            }
        };
        merged(self.fields(), state)
    }

    fn class(&self) -> &'static str {
        match self.end.as_ref().map(|(_, status)| status.as_str()) {
            Some("OK") => "ok",
            None | Some("unexpected status") => "unknown",
            Some(_) if self.has_failed() => "error",
            Some(_) => "warning",
        }
    }
}

impl Proxmox {
    pub(super) fn list_cluster_tasks(&self, call: &Call) -> Rows {
        let tasks = self
            .visible_tasks(call)
            .enumerate()
            .filter(|(age, task)| *age < RECENT || task.end.is_none());
        Ok(tasks.map(|(_, task)| task.row(None)).collect())
    }

    pub(super) fn list_host_tasks(&self, call: &Call) -> Rows {
        let tasks = self.visible_tasks(call).filter(|task| {
            let in_source = match call.get("source") {
                Some("all") => true,
                Some("active") => task.end.is_none(),
                _ => task.end.is_some(),
            };
            in_source
                && task.host == call.host()
                && call.get("vmid").is_none_or(|vmid| vmid == task.id)
                && call
                    .get("typefilter")
                    .is_none_or(|kind| kind == task.kind.name())
                && call
                    .get("userfilter")
                    .is_none_or(|user| task.caller.name().contains(user))
                && call.get("statusfilter").is_none_or(|list| {
                    property::list(list).any(|class| class.eq_ignore_ascii_case(task.class()))
                })
                && call
                    .number("since")
                    .is_none_or(|since: i64| task.started.timestamp() >= since)
                && call
                    .number("until")
                    .is_none_or(|until: i64| task.started.timestamp() <= until)
                && !(call.flag("errors") && task.class() == "ok")
        });
        Ok(tasks.map(|task| task.row(Some("RUNNING"))).collect())
    }

    pub(super) fn read_task_status(&self, call: &Call) -> Reply {
        let task = &self.tasks[self.task(call, "Sys.Audit")?.0];
        let end = task
            .end
            .as_ref()
            .map(|(_, status)| json!({"status": "stopped", "exitstatus": status}));
        Ok(merged(
            task.fields(),
            end.unwrap_or_else(|| json!({"status": "running"})),
        ))
    }

    pub(super) fn list_task_log(&self, call: &Call) -> Rows {
        let log = &self.tasks[self.task(call, "Sys.Audit")?.0].log;
        let lines = log
            .iter()
            .map(String::as_str)
            .chain(log.is_empty().then_some("no content"));
        Ok(lines
            .zip(1..)
            .map(|(text, number)| json!({"n": number, "t": text}))
            .collect())
    }

    /// Newest first.
    fn visible_tasks(&self, call: &Call) -> impl Iterator<Item = &Task> {
        let caller = call.caller;
        let sees_all = self.may(call.caller, "/", "Sys.Audit");
        self.tasks
            .iter()
            .rev()
            .map(|task| &**task)
            .filter(move |task| sees_all || task.caller == caller)
    }

    pub(super) fn stop_task(&mut self, call: &Call) -> Reply {
        self.interrupt_task(self.task(call, "Sys.Modify")?);
        Ok(Value::Null)
    }

    /// `privilege` is needed for someone else's.
    fn task(&self, call: &Call, privilege: &str) -> Result<TaskId, Error> {
        let upid = call.text("upid");
        if !upid.starts_with("UPID:") || upid.split(':').count() != 9 {
            return Err(Error::field("upid", "unable to parse worker upid"));
        }
        let index = self
            .tasks
            .iter()
            .rposition(|task| task.upid == upid && task.host == call.host());
        let index = index.ok_or_else(|| Error::field("upid", "no such task"))?;
        if self.tasks[index].caller != call.caller {
            self.require(call.caller, &format!("/nodes/{}", call.host()), privilege)?;
        }
        Ok(TaskId(index))
    }
}
