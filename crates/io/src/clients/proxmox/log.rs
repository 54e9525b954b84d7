//! The cluster log, which names who edited a VM or started a task on it. Without `Sys.Syslog` it
//! shows only kedge's own.

use std::collections::BTreeSet;

use secrecy::ExposeSecret;
use serde_json::Value;

use super::{Error, ProxmoxClient, text};
use kedge_model::{AuditAction, AuditEntry, AuditLog, VmId};

const ENTRIES: u32 = 500;

impl ProxmoxClient {
    pub async fn audit_log(&self) -> Result<AuditLog, Error> {
        let mut rows = self
            .rows("cluster/log", &[("max", ENTRIES.to_string())])
            .await?;
        rows.sort_by_key(|row| std::cmp::Reverse(text(&row["time"]).parse::<i64>().ok()));
        let own = self.settings.token.expose_secret().split('=').next();
        let entry = |row: &Value| {
            let message = row["msg"].as_str()?;
            let (vmid, kind) = edit(message).or_else(|| task(message))?;
            Some(AuditEntry {
                vmid,
                kind,
                user: row["user"]
                    .as_str()
                    .filter(|user| Some(*user) != own)
                    .map(String::from),
            })
        };
        Ok(AuditLog(rows.iter().filter_map(entry).collect()))
    }
}

/// As in `update VM 100: -delete net1,tags -name web`.
fn edit(message: &str) -> Option<(VmId, AuditAction)> {
    let (vmid, arguments) = message.strip_prefix("update VM ")?.split_once(':')?;
    let mut options = BTreeSet::new();
    for (key, value) in arguments
        .split(" -")
        .filter_map(|argument| argument.split_once(' '))
    {
        let named = if ["delete", "revert"].contains(&key) {
            value
        } else {
            key
        };
        options.extend(named.split([',', ';', ' ']).map(String::from));
    }
    Some((vmid.parse().ok()?, AuditAction::Edit(options)))
}

fn task(message: &str) -> Option<(VmId, AuditAction)> {
    let mut parts = message
        .strip_prefix("starting task UPID:")?
        .split(':')
        .skip(4);
    let kind = match parts.next()? {
        "qmcreate" | "qmrestore" => AuditAction::Create,
        "qmstart" | "hastart" => AuditAction::Start,
        "qmstop" | "qmshutdown" | "hastop" => AuditAction::Stop,
        "qmdestroy" => AuditAction::Destroy,
        _ => return None,
    };
    Some((parts.next()?.parse().ok()?, kind))
}
