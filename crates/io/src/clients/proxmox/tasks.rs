//! Waiting for tasks, and finding out why one failed.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use http::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tokio::time::Instant;

use super::{Error, Params, ProxmoxClient, text};
use kedge_base::Backoff;
use kedge_model::{VmId, VmTask};

/// How long a task's host may be unreachable before the task's result counts as unknown.
const LONGEST_OUTAGE: Duration = Duration::from_secs(60);
/// A task has no deadline, since a clone or a download may rightly take hours. After this long, a
/// person is told of it.
const SLOW: Duration = Duration::from_secs(600);
/// Exit statuses with these words leave the cause to the task's log.
const VAGUE: [&str; 4] = [
    "exited with code",
    "exit code",
    "migration aborted",
    "migration problems",
];
const LOG_PAGE: u64 = 50;
const QUOTED_LINES: usize = 3;

/// Since when each is waited for. An entry dies with its wait.
#[derive(Default)]
pub struct AwaitedTasks(Mutex<BTreeMap<String, Weak<Instant>>>);

impl AwaitedTasks {
    fn add(&self, upid: &str) -> Arc<Instant> {
        let mut all = self.0.lock().expect("no holder panics");
        all.retain(|_, since| since.strong_count() > 0);
        let since = all
            .get(upid)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| Arc::new(Instant::now()));
        all.insert(upid.to_owned(), Arc::downgrade(&since));
        since
    }
}

impl ProxmoxClient {
    /// Those that a step has been waiting on for long.
    pub fn slow_tasks(&self) -> Vec<String> {
        let all = self.awaited_tasks.0.lock().expect("no holder panics");
        let is_slow =
            |since: &Weak<Instant>| since.upgrade().is_some_and(|since| since.elapsed() > SLOW);
        all.iter()
            .filter(|(_, since)| is_slow(since))
            .map(|(upid, _)| upid.clone())
            .collect()
    }

    /// Makes a call and, if it starts a task, waits for that to succeed.
    pub(super) async fn perform(
        &self,
        method: Method,
        path: &str,
        params: Params<'_>,
    ) -> Result<(), Error> {
        match self
            .call(method, path, params)
            .await?
            .as_str()
            .filter(|reply| reply.starts_with("UPID:"))
        {
            Some(upid) => self.wait_for_task(upid).await,
            None => Ok(()),
        }
    }

    pub(super) async fn wait_for_task(&self, upid: &str) -> Result<(), Error> {
        let _awaited = self.awaited_tasks.add(upid);
        let path = task_path(upid, "status");
        // The next clone waits for this one, so the time by which a poll is late adds up.
        let factor = if upid.split(':').nth(5) == Some("qmclone") {
            1.2
        } else {
            1.5
        };
        let backoff = Backoff {
            first: Duration::from_millis(50),
            factor,
            longest: Duration::from_secs(3),
        };
        let mut polls = 0;
        let mut last_reply = Instant::now();
        loop {
            tokio::time::sleep(backoff.delay(polls, upid)).await;
            polls += 1;
            match self.get(&path, &[]).await {
                Ok(task) if task["status"] == "stopped" => {
                    let status = text(&task["exitstatus"]);
                    return if is_success(&status) {
                        Ok(())
                    } else {
                        Err(Error::Task {
                            upid: upid.to_owned(),
                            status: self.explain(upid, status).await,
                        })
                    };
                }
                Ok(_) => last_reply = Instant::now(),
                Err(error) if last_reply.elapsed() > LONGEST_OUTAGE => return Err(error),
                Err(_) => {}
            }
        }
    }

    /// A failed task's exit status, with the end of its log where the status alone says nothing.
    async fn explain(&self, upid: &str, status: String) -> String {
        if !VAGUE.iter().any(|words| status.contains(words)) {
            return status;
        }
        let log = self.end_of_log(upid).await.unwrap_or_default();
        let lines = log.iter().map(|line| line.trim());
        let lines: Vec<_> = lines
            .filter(|line| !line.is_empty() && !line.starts_with("TASK ERROR"))
            .collect();
        match &lines[lines.len().saturating_sub(QUOTED_LINES)..] {
            [] => status,
            last => format!("{status}; its log ends: {}", last.join("; ")),
        }
    }

    async fn end_of_log(&self, upid: &str) -> Result<Vec<String>, Error> {
        let path = task_path(upid, "log");
        let mut page = self
            .envelope(Method::GET, &path, super::Payload::Form(&[]))
            .await?;
        let total: u64 = text(&page["total"]).parse().unwrap_or_default();
        if total > LOG_PAGE {
            let start = [("start", (total - LOG_PAGE).to_string())];
            page = self
                .envelope(Method::GET, &path, super::Payload::Form(&start))
                .await?;
        }
        let rows = page["data"].as_array().into_iter().flatten();
        Ok(rows.map(|row| text(&row["t"])).collect())
    }

    /// Why a VM did not start, if that was the last attempt to start or stop it on this host.
    pub async fn start_failure(&self, host: &str, vmid: VmId) -> Result<Option<String>, Error> {
        let tasks = self
            .rows(
                &format!("nodes/{host}/tasks"),
                &[("vmid", vmid.to_string())],
            )
            .await?;
        let is_power = |task: &&Value| {
            ["qmstart", "qmreboot", "qmstop", "qmshutdown"].contains(&&*text(&task["type"]))
        };
        let began = |task: &&Value| {
            let number = |field| text(&task[field]).parse::<u64>().ok();
            (
                number("starttime"),
                number("pstart"),
                task["type"] == "qmstart",
            )
        };
        let Some(last) = tasks.iter().filter(is_power).max_by_key(began) else {
            return Ok(None);
        };
        let status = text(&last["status"]);
        if last["type"] != "qmstart" || is_success(&status) {
            return Ok(None);
        }
        Ok(Some(self.explain(&text(&last["upid"]), status).await))
    }

    /// The create or restore that is writing a VM now.
    pub async fn writing_task(&self, host: &str, vmid: VmId) -> Result<Option<VmTask>, Error> {
        let filter = [("source", "active".into()), ("vmid", vmid.to_string())];
        let tasks = self.rows(&format!("nodes/{host}/tasks"), &filter).await?;
        let mut running = tasks.iter().filter(|task| task["endtime"].is_null());
        Ok(running.find_map(|task| match task["type"].as_str()? {
            "qmcreate" => Some(VmTask::Make),
            "qmrestore" => Some(VmTask::Restore),
            _ => None,
        }))
    }

    /// Whether a task is shutting a VM down, migrating it or moving a disk of it. Only a migration
    /// locks its config, and not from the start.
    pub async fn is_being_stopped_or_moved(&self, host: &str, vmid: VmId) -> Result<bool, Error> {
        const KINDS: [&str; 5] = ["qmshutdown", "hastop", "qmigrate", "hamigrate", "qmmove"];
        let filter = [("source", "active".into()), ("vmid", vmid.to_string())];
        let tasks = self.rows(&format!("nodes/{host}/tasks"), &filter).await?;
        Ok(tasks
            .iter()
            .any(|task| task["endtime"].is_null() && KINDS.contains(&&*text(&task["type"]))))
    }

    /// The tasks of a type that run on a host. A clone runs on its source's.
    pub async fn active_tasks(&self, host: &str, kind: &str) -> Result<Vec<String>, Error> {
        let filter = [("source", "active".into()), ("typefilter", kind.into())];
        let tasks = self.rows(&format!("nodes/{host}/tasks"), &filter).await?;
        Ok(tasks
            .iter()
            .filter(|task| task["endtime"].is_null())
            .map(|task| text(&task["upid"]))
            .collect())
    }

    /// Waits for those tasks to end, however they do.
    pub async fn wait_for_tasks(&self, host: &str, kind: &str) -> Result<(), Error> {
        for upid in self.active_tasks(host, kind).await? {
            let _ = self.wait_for_task(&upid).await;
        }
        Ok(())
    }
}

fn task_path(upid: &str, part: &str) -> String {
    let host = upid.split(':').nth(1).unwrap_or_default();
    format!(
        "nodes/{host}/tasks/{}/{part}",
        utf8_percent_encode(upid, NON_ALPHANUMERIC)
    )
}

fn is_success(status: &str) -> bool {
    status == "OK" || status.starts_with("WARNINGS:")
}
