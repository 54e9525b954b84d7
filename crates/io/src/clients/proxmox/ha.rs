//! HA resources and rules.

use kedge_model::HaState;
use std::collections::BTreeMap;

use http::Method;
use serde_json::Value;

use super::{Error, ProxmoxClient, is_set, text};
use kedge_model::{Affinity, Disarmed, HaManager, HaResource, HaRule, Notes, VmId};

impl ProxmoxClient {
    pub async fn ha_resources(&self) -> Result<BTreeMap<VmId, HaResource>, Error> {
        let resource = |row: &Value| {
            let vmid = row["sid"].as_str()?.strip_prefix("vm:")?.parse().ok()?;
            let state = match row["state"].as_str() {
                None | Some("enabled") => HaState::Started,
                Some(state) => state.into(),
            };
            Some((
                vmid,
                HaResource {
                    state,
                    notes: Notes(text(&row["comment"])),
                    group: row["group"].as_str().map(String::from),
                    fails_back: row.get("failback").is_none_or(is_set),
                },
            ))
        };
        Ok(self
            .rows("cluster/ha/resources", &[])
            .await?
            .iter()
            .filter_map(resource)
            .collect())
    }

    /// None on Proxmox VE 8.
    pub async fn ha_rules(&self) -> Result<Option<Vec<HaRule>>, Error> {
        let rule = |row: &Value| HaRule {
            name: text(&row["rule"]),
            affinity: affinity(row),
            resources: text(&row["resources"])
                .split(',')
                .filter(|sid| !sid.is_empty())
                .map(String::from)
                .collect(),
            disabled: is_set(&row["disable"]),
            notes: Notes(text(&row["comment"])),
            errors: row["errors"].as_object().map(|errors| {
                errors
                    .values()
                    .map(text)
                    .collect::<String>()
                    .trim()
                    .to_owned()
            }),
            digest: row["digest"].as_str().map(String::from),
        };
        match self.rows("cluster/ha/rules", &[]).await {
            Ok(rows) => Ok(Some(rows.iter().map(rule).collect())),
            Err(error) if error.status() == Some(501) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// It knows no host until it first runs.
    pub async fn ha_manager(&self) -> Result<HaManager, Error> {
        let status = &self.get("cluster/ha/status/manager_status", &[]).await?["manager_status"];
        let entries = |key: &str| status[key].as_object().into_iter().flatten();
        let is_moving = |service: &Value| {
            ["migrate", "relocate"].contains(&&*text(&service["state"]))
                || service["maintenance_node"]
                    .as_str()
                    .is_some_and(|home| status["node_status"][home] == "online")
        };
        let in_maintenance = entries("node_status").filter(|(_, state)| *state == "maintenance");
        let moving = entries("service_status").filter(|(_, service)| is_moving(service));
        let is_stopped_or_frozen =
            |service: &Value| ["stopped", "freeze"].contains(&&*text(&service["state"]));
        let stopped_or_frozen =
            entries("service_status").filter(|(_, service)| is_stopped_or_frozen(service));
        let vmid = |(sid, _): (&String, _)| sid.strip_prefix("vm:")?.parse().ok();
        Ok(HaManager {
            hosts: entries("node_status").count(),
            in_maintenance: in_maintenance.map(|(host, _)| host.clone()).collect(),
            services: entries("service_status").filter_map(vmid).collect(),
            stopped_or_frozen: stopped_or_frozen.filter_map(vmid).collect(),
            moving: moving.filter_map(vmid).collect(),
            disarmed: status["disarm"]["mode"].as_str().map(Disarmed::from),
        })
    }

    pub(crate) async fn set_ha_state(&self, vmid: VmId, state: &HaState) -> Result<(), Error> {
        let path = format!("cluster/ha/resources/vm:{vmid}");
        self.perform(Method::PUT, &path, &[("state", state.to_string())])
            .await
    }

    pub(crate) async fn set_ha_failback(&self, vmid: VmId, is_on: bool) -> Result<(), Error> {
        let path = format!("cluster/ha/resources/vm:{vmid}");
        self.perform(
            Method::PUT,
            &path,
            &[("failback", u8::from(is_on).to_string())],
        )
        .await
    }

    pub(crate) async fn add_ha_resource(&self, vmid: VmId, notes: &Notes) -> Result<(), Error> {
        let params = [
            ("sid", format!("vm:{vmid}")),
            ("state", "started".into()),
            ("comment", notes.0.clone()),
        ];
        self.perform(Method::POST, "cluster/ha/resources", &params)
            .await
    }

    pub(crate) async fn comment_on_ha_resource(
        &self,
        vmid: VmId,
        notes: &Notes,
    ) -> Result<(), Error> {
        self.perform(
            Method::PUT,
            &format!("cluster/ha/resources/vm:{vmid}"),
            &[comment(notes)],
        )
        .await
    }

    pub(crate) async fn comment_on_ha_rule(
        &self,
        rule: &HaRule,
        notes: &Notes,
    ) -> Result<(), Error> {
        let mut params = [fields(rule), vec![comment(notes)]].concat();
        params.retain(|(key, value)| (*key, value.as_str()) != ("strict", "0"));
        if let Some(digest) = &rule.digest {
            params.push(("digest", digest.clone()));
        }
        self.perform(
            Method::PUT,
            &format!("cluster/ha/rules/{}", rule.name),
            &params,
        )
        .await
    }

    pub(crate) async fn remove_ha_resource(&self, vmid: VmId) -> Result<(), Error> {
        self.perform(
            Method::DELETE,
            &format!("cluster/ha/resources/vm:{vmid}"),
            &[],
        )
        .await
    }

    pub(crate) async fn create_ha_rule(&self, rule: &HaRule) -> Result<(), Error> {
        let params = [
            fields(rule),
            vec![
                ("rule", rule.name.clone()),
                ("comment", rule.notes.0.clone()),
            ],
        ]
        .concat();
        self.perform(Method::POST, "cluster/ha/rules", &params)
            .await
    }

    pub(crate) async fn update_ha_rule(&self, rule: &HaRule) -> Result<(), Error> {
        // `disable=0` is ignored.
        let mut params = [fields(rule), vec![("delete", "disable".into())]].concat();
        if let Some(digest) = &rule.digest {
            params.push(("digest", digest.clone()));
        }
        self.perform(
            Method::PUT,
            &format!("cluster/ha/rules/{}", rule.name),
            &params,
        )
        .await
    }

    pub(crate) async fn delete_ha_rule(&self, name: &str) -> Result<(), Error> {
        self.perform(Method::DELETE, &format!("cluster/ha/rules/{name}"), &[])
            .await
    }
}

fn comment(notes: &Notes) -> (&'static str, String) {
    if notes.0.is_empty() {
        ("delete", "comment".into())
    } else {
        ("comment", notes.0.clone())
    }
}

fn fields(rule: &HaRule) -> Vec<(&'static str, String)> {
    let resources = rule.resources.iter().cloned().collect::<Vec<_>>().join(",");
    let own = match &rule.affinity {
        Affinity::Hosts { is_strict, .. } => vec![
            ("type", "node-affinity".into()),
            ("nodes", rule.affinity.host_list()),
            ("strict", u8::from(*is_strict).to_string()),
        ],
        other => vec![
            ("type", "resource-affinity".into()),
            ("affinity", other.to_string()),
        ],
    };
    [own, vec![("resources", resources)]].concat()
}

fn affinity(row: &Value) -> Affinity {
    let ranked = |entry: &str| {
        let (host, rank) = entry.split_once(':').unwrap_or((entry, "0"));
        (host.to_owned(), rank.parse().unwrap_or_default())
    };
    match (row["type"].as_str(), row["affinity"].as_str()) {
        (Some("resource-affinity"), Some("negative")) => Affinity::Apart,
        (Some("resource-affinity"), Some("positive")) => Affinity::Together,
        (Some("node-affinity"), None | Some("positive")) => {
            let ranks = text(&row["nodes"])
                .split(',')
                .filter(|entry| !entry.is_empty())
                .map(ranked)
                .collect();
            Affinity::Hosts {
                ranks,
                is_strict: is_set(&row["strict"]),
            }
        }
        _ => Affinity::Other(text(&row["type"])),
    }
}
