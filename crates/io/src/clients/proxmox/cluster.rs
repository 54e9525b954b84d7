//! What a Proxmox cluster says of itself.

use kedge_model::HaStatus;
use std::collections::{BTreeMap, BTreeSet};

use super::{Error, ProxmoxClient, is_set, text};
use kedge_base::problem::Problem;
use kedge_model::{Storage, VmId, VmSummary};

impl ProxmoxClient {
    /// Whether each host is online. None without quorum, when every answer may be stale.
    pub async fn hosts(&self) -> Result<Option<BTreeMap<String, bool>>, Error> {
        for _ in &self.settings.endpoints {
            let rows = self.rows("cluster/status", &[]).await?;
            // A standalone host has no cluster row.
            if rows
                .iter()
                .all(|row| row["type"] != "cluster" || is_set(&row["quorate"]))
            {
                let hosts = rows.iter().filter(|row| row["type"] == "node");
                return Ok(Some(
                    hosts
                        .map(|row| (text(&row["name"]), is_set(&row["online"])))
                        .collect(),
                ));
            }
            self.prefer_next();
        }
        Ok(None)
    }

    /// Only the guests that the token may see.
    pub async fn guests(&self) -> Result<BTreeMap<VmId, VmSummary>, Error> {
        let rows = self
            .rows("cluster/resources", &[("type", "vm".into())])
            .await?;
        let guest = |row: &serde_json::Value| {
            let listed = VmSummary {
                host: text(&row["node"]),
                name: row["name"].as_str().map(String::from),
                running: row["status"] == "running",
                container: row["type"] != "qemu",
                is_template: is_set(&row["template"]),
                memory_mib: mib(&row["maxmem"]),
                pool: row["pool"].as_str().map(String::from),
                is_half_made: row["lock"] == "clone" || row["lock"] == "create",
                ha_status: row["hastate"].as_str().map(HaStatus::from),
                unread: false,
            };
            Some((text(&row["vmid"]).parse().ok()?, listed))
        };
        Ok(rows.iter().filter_map(guest).collect())
    }

    /// Each host's memory in MiB, and the storages that the token may see.
    pub async fn capacities(
        &self,
    ) -> Result<(BTreeMap<String, u64>, BTreeMap<String, Storage>), Error> {
        let of_type = async |kind: &str| {
            self.rows("cluster/resources", &[("type", kind.into())])
                .await
        };
        let (hosts, rows) = futures::try_join!(of_type("node"), of_type("storage"))?;
        let mut storages = BTreeMap::<_, Storage>::new();
        for row in rows {
            let storage = storages.entry(text(&row["storage"])).or_default();
            storage.is_shared = is_set(&row["shared"]);
            storage
                .content
                .extend(text(&row["content"]).split(',').map(String::from));
            storage.hosts.insert(text(&row["node"]));
        }
        Ok((
            hosts
                .iter()
                .map(|row| (text(&row["node"]), mib(&row["maxmem"])))
                .collect(),
            storages,
        ))
    }

    /// What the token may do on a path.
    pub async fn privileges(&self, path: &str) -> Result<BTreeSet<String>, Error> {
        let held = self
            .get("access/permissions", &[("path", path.to_owned())])
            .await?;
        Ok(held[path]
            .as_object()
            .into_iter()
            .flat_map(|held| held.keys().cloned())
            .collect())
    }

    /// To be asked before something that a list lacks is taken for absent.
    pub async fn require(&self, path: &str, privilege: &str) -> Result<(), Problem> {
        if !self.privileges(path).await?.contains(privilege) {
            return Err(
                Problem::new(format!("the token lacks {privilege} on {path}"))
                    .hint(super::GRANT_IT),
            );
        }
        Ok(())
    }

    /// The bridges and VNets that the token may use on a host.
    pub async fn bridges(&self, host: &str) -> Result<BTreeSet<String>, Error> {
        let rows = self
            .rows(
                &format!("nodes/{host}/network"),
                &[("type", "any_bridge".into())],
            )
            .await?;
        Ok(rows.iter().map(|row| text(&row["iface"])).collect())
    }

    /// Unlike the lists, this also counts guests that the token may not see.
    pub async fn is_free(&self, vmid: VmId) -> Result<bool, Error> {
        match self
            .get("cluster/nextid", &[("vmid", vmid.to_string())])
            .await
        {
            Ok(_) => Ok(true),
            Err(error) if error.status() == Some(400) => Ok(false),
            Err(error) => Err(error),
        }
    }
}

fn mib(bytes: &serde_json::Value) -> u64 {
    text(bytes).parse::<u64>().unwrap_or_default() >> 20
}
