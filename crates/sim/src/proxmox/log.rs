//! The cluster log: who edited which VM, and who started and ended which task.

use std::sync::Arc;

use serde_json::json;

use super::Proxmox;
use super::access::Caller;
use super::api::{Call, Reply};
use super::worker::Task;
use kedge_base::Time;

/// The real log is a ring of 128 KiB.
const KEPT_EDITS: usize = 400;
const INFO: u8 = 6;
const ERROR: u8 = 3;
/// These are taken out of an edit before it is logged.
const UNLOGGED: [&str; 4] = ["node", "vmid", "digest", "background_delay"];

#[derive(Clone)]
pub struct Entry {
    time: Time,
    host: String,
    caller: Caller,
    priority: u8,
    message: String,
}

impl Proxmox {
    pub(super) fn log_edit(&mut self, call: &Call) {
        let logged = call
            .parameters
            .iter()
            .filter(|(key, _)| !UNLOGGED.contains(&key.as_str()));
        let shown = |(key, value): (&String, &String)| match key.as_str() {
            "cipassword" => format!("-{key} <hidden>"),
            _ => format!("-{key} {value}"),
        };
        let message = format!(
            "update VM {}: {}",
            call.vmid(),
            logged.map(shown).collect::<Vec<_>>().join(" ")
        );
        let entry = Entry {
            time: self.now,
            host: call.host().to_owned(),
            caller: call.caller,
            priority: INFO,
            message,
        };
        self.edits.push_back(Arc::new(entry));
        self.edits
            .drain(..self.edits.len().saturating_sub(KEPT_EDITS));
    }

    /// Newest first.
    pub(super) fn read_cluster_log(&self, call: &Call) -> Reply {
        let edits = self.edits.iter().map(|entry| Entry::clone(entry));
        let mut entries: Vec<_> = edits
            .chain(self.tasks.iter().flat_map(|task| entries_of(task)))
            .collect();
        entries.retain(|entry| {
            entry.caller == call.caller || self.may(call.caller, "/", "Sys.Syslog")
        });
        entries.sort_by_key(|entry| entry.time);
        let rows = entries.into_iter().enumerate().rev().map(|(uid, entry)| {
            json!({
                "id": format!("{uid}:{}", entry.host), "uid": uid.to_string(), "time": entry.time.timestamp(), "pri": entry.priority,
                "tag": "pvedaemon", "pid": 1200, "node": entry.host, "user": entry.caller.name(), "msg": entry.message,
            })
        });
        Ok(rows.take(call.number("max").unwrap_or(50)).collect())
    }
}

fn entries_of(task: &Task) -> impl Iterator<Item = Entry> + use<> {
    let entry = |time, priority, message| Entry {
        time,
        host: task.host.clone(),
        caller: task.caller,
        priority,
        message,
    };
    let priority = if task.has_failed() { ERROR } else { INFO };
    let end = task
        .end
        .as_ref()
        .map(|(time, status)| entry(*time, priority, format!("end task {} {status}", task.upid)));
    [entry(
        task.started,
        INFO,
        format!("starting task {}", task.upid),
    )]
    .into_iter()
    .chain(end)
}
