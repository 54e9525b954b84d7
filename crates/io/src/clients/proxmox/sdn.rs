//! The SDN: what is applied and staged, its lock, and its state on each host.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use http::Method;
use serde_json::Value;

use super::{Error, ProxmoxClient, text};
use kedge_model::{LiveSdn, SdnFields, SdnId, SdnObject, sorted_list};

const LOCK: &str = "cluster/sdn/lock";

impl Error {
    pub fn is_sdn_locked(&self) -> bool {
        self.says("invalid lock token")
    }

    /// Said only where nobody holds the lock.
    pub fn has_sdn_staged(&self) -> bool {
        self.says("has pending changes")
    }
}

impl ProxmoxClient {
    /// Lists leave out what the token may not see.
    pub async fn sdn(&self, hosts: &[String]) -> Result<LiveSdn, Error> {
        let mut objects = BTreeMap::new();
        let kinds = [
            ("controller", SdnId::Controller as fn(_) -> _),
            ("zone", SdnId::Zone),
            ("vnet", SdnId::Vnet),
        ];
        for (kind, id) in kinds {
            let rows = self
                .rows(&format!("cluster/sdn/{kind}s"), &[("pending", "1".into())])
                .await?;
            objects.extend(rows.iter().map(|row| (id(text(&row[kind])), object(row))));
        }
        // Proxmox lists no subnets of a VNet that is being deleted.
        let vnets = objects.iter().filter_map(|(id, object)| match id {
            SdnId::Vnet(vnet) if object.staged.is_some() => Some(self.subnets(vnet.clone())),
            _ => None,
        });
        let subnets = try_join_all(vnets).await?;
        objects.extend(subnets.into_iter().flatten());
        let edits = try_join_all(hosts.iter().map(|host| self.has_staged_interfaces(host))).await?;
        let edited_hosts = hosts
            .iter()
            .zip(edits)
            .filter(|(_, is_edited)| *is_edited)
            .map(|(host, _)| host.clone());
        Ok(LiveSdn {
            objects,
            staged_routing: self.staged_routing().await?,
            edited_hosts: edited_hosts.collect(),
            has_token: false,
        })
    }

    /// The kinds of routing object that have staged edits. The lock may overlook them, but an apply
    /// or a rollback takes them along. Fabrics came with Proxmox VE 9, and the others with 9.2.
    pub async fn staged_routing(&self) -> Result<Vec<&'static str>, Error> {
        let kinds = [
            ("a fabric", "cluster/sdn/fabrics/all"),
            ("a prefix list", "cluster/sdn/prefix-lists"),
            ("a route map", "cluster/sdn/route-maps/entries"),
        ];
        let mut staged = Vec::new();
        for (kind, path) in kinds {
            let all = match self.get(path, &[("pending", "1".into())]).await {
                Err(error) if error.status() == Some(501) => break,
                all => all?,
            };
            let lists = [&all, &all["fabrics"], &all["nodes"]];
            let mut rows = lists.into_iter().filter_map(Value::as_array).flatten();
            if rows.any(|row| row["state"].is_string()) {
                staged.push(kind);
            }
        }
        Ok(staged)
    }

    /// Of the zones that have been applied with one.
    pub async fn zone_mtus(&self) -> Result<BTreeMap<String, u32>, Error> {
        let rows = self
            .rows("cluster/sdn/zones", &[("pending", "1".into())])
            .await?;
        let mtu = |row: &Value| {
            Some((
                text(&row["zone"]),
                object(row).applied?.get("mtu")?.parse().ok()?,
            ))
        };
        Ok(rows.iter().filter_map(mtu).collect())
    }

    pub async fn zones_of_vnets(&self) -> Result<BTreeMap<String, String>, Error> {
        Ok(self
            .rows("cluster/sdn/vnets", &[])
            .await?
            .iter()
            .map(|row| (text(&row["vnet"]), text(&row["zone"])))
            .collect())
    }

    async fn subnets(&self, vnet: String) -> Result<Vec<(SdnId, SdnObject)>, Error> {
        let rows = self
            .rows(
                &format!("cluster/sdn/vnets/{vnet}/subnets"),
                &[("pending", "1".into())],
            )
            .await?;
        let id = |row: &Value| {
            Some(SdnId::Subnet {
                vnet: vnet.clone(),
                cidr: text(&row["cidr"]).parse().ok()?,
            })
        };
        Ok(rows
            .iter()
            .filter_map(|row| Some((id(row)?, object(row))))
            .collect())
    }

    async fn has_staged_interfaces(&self, host: &str) -> Result<bool, Error> {
        let reply = self
            .envelope(
                Method::GET,
                &format!("nodes/{host}/network"),
                super::Payload::Form(&[]),
            )
            .await?;
        Ok(!text(&reply["changes"]).is_empty())
    }

    /// Why each of a zone's VNets is not up on a host, or None if it is.
    pub async fn vnet_states(
        &self,
        host: &str,
        zone: &str,
    ) -> Result<BTreeMap<String, Option<String>>, Error> {
        let state = |row: &Value| {
            let why = row["statusmsg"]
                .as_str()
                .or(row["status"].as_str())
                .unwrap_or("it has no status");
            (
                text(&row["vnet"]),
                (row["status"] != "available").then(|| why.to_owned()),
            )
        };
        Ok(self
            .rows(&format!("nodes/{host}/sdn/zones/{zone}/content"), &[])
            .await?
            .iter()
            .map(state)
            .collect())
    }

    /// Gives the lock's token.
    pub(crate) async fn lock_sdn(&self, despite_staged: bool) -> Result<String, Error> {
        Ok(text(
            &self
                .call(
                    Method::POST,
                    LOCK,
                    &[("allow-pending", u8::from(despite_staged).to_string())],
                )
                .await?,
        ))
    }

    pub(crate) async fn unlock_sdn(&self, token: &str) -> Result<(), Error> {
        self.perform(Method::DELETE, LOCK, &[("lock-token", token.to_owned())])
            .await
    }

    /// Drops everything that is staged, and the lock.
    pub(crate) async fn roll_back_sdn(&self, token: &str) -> Result<(), Error> {
        self.perform(
            Method::POST,
            "cluster/sdn/rollback",
            &release_lock_params(Some(token)),
        )
        .await
    }

    /// Its task ends before the hosts have reloaded, and whether or not they can.
    pub(crate) async fn apply_sdn(&self, token: Option<&str>) -> Result<(), Error> {
        self.perform(Method::PUT, "cluster/sdn", &release_lock_params(token))
            .await
    }

    /// `staged` is what is staged under this id now.
    pub(crate) async fn stage_sdn(
        &self,
        id: &SdnId,
        fields: &SdnFields,
        staged: Option<&SdnFields>,
        token: Option<&str>,
    ) -> Result<(), Error> {
        let (folder, key, name) = match id {
            SdnId::Controller(name) => ("controllers".to_owned(), "controller", name.clone()),
            SdnId::Zone(name) => ("zones".to_owned(), "zone", name.clone()),
            SdnId::Vnet(name) => ("vnets".to_owned(), "vnet", name.clone()),
            SdnId::Subnet { vnet, cidr } => {
                (format!("vnets/{vnet}/subnets"), "subnet", cidr.to_string())
            }
        };
        let mut params: Vec<_> = fields
            .iter()
            .map(|(key, value)| (key.as_str(), value.clone()))
            .collect();
        if let Some(token) = token {
            params.push(("lock-token", token.to_owned()));
        }
        let Some(staged) = staged else {
            params.push((key, name));
            if key == "subnet" {
                params.push(("type", "subnet".into()));
            }
            return self
                .perform(Method::POST, &format!("cluster/sdn/{folder}"), &params)
                .await;
        };
        params.retain(|(key, _)| *key != "type");
        // A subnet is made by its CIDR, and then goes by an id with its zone in it.
        let name = staged.get("subnet").unwrap_or(&name);
        self.perform(
            Method::PUT,
            &format!("cluster/sdn/{folder}/{name}"),
            &params,
        )
        .await
    }
}

/// The handlers ignore the default that is documented for `release-lock`.
fn release_lock_params(token: Option<&str>) -> Vec<(&'static str, String)> {
    match token {
        Some(token) => vec![
            ("lock-token", token.to_owned()),
            ("release-lock", "1".into()),
        ],
        None => Vec::new(),
    }
}

/// A row has the applied values, and under `pending` those that differ.
fn object(row: &Value) -> SdnObject {
    let fields = |map: &Value| -> SdnFields {
        let entries = map.as_object().into_iter().flatten();
        let entries = entries.filter(|(key, value)| {
            !["state", "pending", "digest"].contains(&key.as_str()) && !value.is_null()
        });
        let normalized = |key: &str, value| {
            if ["peers", "nodes"].contains(&key) {
                sorted_list(&text(value))
            } else {
                text(value)
            }
        };
        entries
            .map(|(key, value)| (key.clone(), normalized(key, value)))
            .collect()
    };
    let state = row["state"].as_str();
    let applied = fields(row);
    let pending = fields(&row["pending"]);
    let mut staged = applied.clone();
    staged.extend(pending.clone());
    staged.retain(|key, _| pending.get(key).is_none_or(|value| value != "deleted"));
    SdnObject {
        applied: (state != Some("new")).then_some(applied),
        staged: (state != Some("deleted")).then_some(staged),
        is_pending: state.is_some(),
    }
}
