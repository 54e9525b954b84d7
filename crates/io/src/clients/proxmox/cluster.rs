//! What a Proxmox cluster says of itself.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kedge_base::problem::Problem;
use kedge_model::{Capacity, HaStatus, Storage, VmId, VmSummary};

use super::{Error, ProxmoxClient, TIMEOUT, is_set, text};

/// How long an endpoint gets for the cluster's status while there is another to ask.
const PATIENCE: Duration = Duration::from_secs(10);

impl ProxmoxClient {
    /// Whether each host is online. None without quorum, when every answer may be stale.
    ///
    /// Every pass begins with this, so it also picks the endpoint. A host's web server still
    /// answers when what is behind it is down, and then even with 401.
    pub async fn hosts(&self) -> Result<Option<BTreeMap<String, bool>>, Error> {
        const PATH: &str = "cluster/status";
        let mut outcome = None;
        let mut endpoints = self.endpoints();
        while let Some(endpoint) = endpoints.next() {
            let timeout = if endpoints.len() > 0 {
                PATIENCE
            } else {
                TIMEOUT
            };
            let rows = match self.rows_from(endpoint, PATH, timeout).await {
                Ok(rows) => rows,
                Err(error) => {
                    outcome.get_or_insert(Err(error));
                    continue;
                }
            };
            // A standalone host has no cluster row.
            if rows
                .iter()
                .any(|row| row["type"] == "cluster" && !is_set(&row["quorate"]))
            {
                outcome = Some(Ok(None));
                continue;
            }
            self.prefer(endpoint);
            let hosts = rows.iter().filter(|row| row["type"] == "node");
            return Ok(Some(
                hosts
                    .map(|row| (text(&row["name"]), is_set(&row["online"])))
                    .collect(),
            ));
        }
        outcome.expect("there is at least one endpoint")
    }

    /// Only the guests that the token may see.
    pub async fn guests(&self) -> Result<BTreeMap<VmId, VmSummary>, Error> {
        let rows = self
            .rows("cluster/resources", &[("type", "vm".into())])
            .await?;
        let guest = |row: &serde_json::Value| {
            // Unlike its host, this list gives QEMU's own word for the state of a running VM.
            let status = text(&row["status"]);
            let running = !["stopped", "unknown", ""].contains(&status.as_str());
            let listed = VmSummary {
                host: text(&row["node"]),
                name: row["name"].as_str().map(String::from),
                running,
                paused: running && status != "running",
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

    /// What each host has, and the storages that the token may see.
    pub async fn capacities(
        &self,
    ) -> Result<(BTreeMap<String, Capacity>, BTreeMap<String, Storage>), Error> {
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
            if row["status"] == "available" {
                storage.hosts.insert(text(&row["node"]));
                let bytes = |field| text(&row[field]).parse::<u64>().ok();
                if let Some((all, used)) = bytes("maxdisk").zip(bytes("disk")) {
                    storage
                        .free_bytes
                        .insert(text(&row["node"]), all.saturating_sub(used));
                }
            } else {
                storage.inactive_on.insert(text(&row["node"]));
            }
        }
        let capacity = |row: &serde_json::Value| {
            let capacity = Capacity {
                memory_mib: mib(&row["maxmem"]),
                cpus: text(&row["maxcpu"]).parse().unwrap_or_default(),
            };
            (text(&row["node"]), capacity)
        };
        Ok((hosts.iter().map(capacity).collect(), storages))
    }

    /// The hosts on which each has a device. Only those that the token may use.
    pub async fn pci_mappings(&self) -> Result<BTreeMap<String, BTreeSet<String>>, Error> {
        let mut mappings = BTreeMap::new();
        for row in self.rows("cluster/mapping/pci", &[]).await? {
            let devices = row["map"].as_array().into_iter().flatten();
            let fields = devices
                .filter_map(|device| device.as_str())
                .flat_map(|device| device.split(','));
            let hosts = fields.filter_map(|field| field.strip_prefix("node="));
            mappings.insert(text(&row["id"]), hosts.map(String::from).collect());
        }
        Ok(mappings)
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

    /// The bridges and VNets that the token may use on a host, each with its MTU if that is known.
    pub async fn bridges(&self, host: &str) -> Result<BTreeMap<String, Option<u32>>, Error> {
        let rows = self
            .rows(
                &format!("nodes/{host}/network"),
                &[("type", "any_bridge".into())],
            )
            .await?;
        let bridge = |row: &serde_json::Value| {
            // ifupdown2 gives a Linux bridge 1500 unless it is told otherwise, whatever its ports
            // have. Open vSwitch goes by the ports.
            let usual = (row["type"] == "bridge").then_some(1500);
            (
                text(&row["iface"]),
                text(&row["mtu"]).parse().ok().or(usual),
            )
        };
        Ok(rows.iter().map(bridge).collect())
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
