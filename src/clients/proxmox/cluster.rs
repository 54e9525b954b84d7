//! What a Proxmox cluster says of itself.

use std::collections::BTreeMap;

use super::{Error, Proxmox, is_set, text};
use crate::model::{Listed, VmId};

impl Proxmox {
    /// Whether each host is online. None without quorum, when every answer may be stale.
    pub async fn hosts(&self) -> Result<Option<BTreeMap<String, bool>>, Error> {
        for _ in &self.settings.endpoints {
            let rows = self.rows("cluster/status", &[]).await?;
            // A host that stands alone has no cluster row.
            if rows.iter().all(|row| row["type"] != "cluster" || is_set(&row["quorate"])) {
                let hosts = rows.iter().filter(|row| row["type"] == "node");
                return Ok(Some(hosts.map(|row| (text(&row["name"]), is_set(&row["online"]))).collect()));
            }
            self.prefer_next();
        }
        Ok(None)
    }

    /// Only the guests that the token may see.
    pub async fn guests(&self) -> Result<BTreeMap<VmId, Listed>, Error> {
        let rows = self.rows("cluster/resources", &[("type", "vm".into())]).await?;
        let guest = |row: &serde_json::Value| {
            let listed = Listed {
                host: text(&row["node"]),
                name: row["name"].as_str().map(String::from),
                running: row["status"] == "running",
                container: row["type"] != "qemu",
                ha_failed: row["hastate"] == "error",
                unread: false,
            };
            Some((text(&row["vmid"]).parse().ok()?, listed))
        };
        Ok(rows.iter().filter_map(guest).collect())
    }

    /// Unlike the lists, this also counts guests that the token may not see.
    pub async fn is_free(&self, vmid: VmId) -> Result<bool, Error> {
        match self.get("cluster/nextid", &[("vmid", vmid.to_string())]).await {
            Ok(_) => Ok(true),
            Err(error) if error.status() == Some(400) => Ok(false),
            Err(error) => Err(error),
        }
    }
}
