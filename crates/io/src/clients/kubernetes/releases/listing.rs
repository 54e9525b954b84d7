//! Every release of a cluster, whoever made it.

use std::collections::BTreeMap;

use kube::api::{GetParams, ListParams};
use kube::core::Request;
use serde_json::{Value, json};

use super::{Error, Server, decode, secret_name, secrets, text};
use kedge_model::{Private, ReleaseStatus};

/// A release's deployed revision or, without one, its latest.
pub struct ReleaseSummary {
    pub namespace: String,
    pub name: String,
    pub chart: String,
    pub version: String,
    pub status: ReleaseStatus,
    pub values: Private<Value>,
}

impl Server {
    /// By namespace and name, without those that are uninstalled.
    pub async fn all_releases(&self) -> Result<Vec<ReleaseSummary>, Error> {
        let selector = ListParams::default().labels("owner=helm");
        let request = Request::new("/api/v1/secrets").list_metadata(&selector)?;
        let mut best = BTreeMap::new();
        for secret in self.items(request).await? {
            let (metadata, labels) = (&secret["metadata"], &secret["metadata"]["labels"]);
            let Ok(revision) = text(&labels["version"]).parse::<u32>() else {
                continue;
            };
            let rank = (labels["status"] == "deployed", revision);
            let key = (text(&metadata["namespace"]), text(&labels["name"]));
            let best = best.entry(key).or_insert(rank);
            *best = rank.max(*best);
        }
        let mut releases = Vec::new();
        for ((namespace, name), (_, revision)) in best {
            let request =
                secrets(&namespace).get(&secret_name(&name, revision), &GetParams::default())?;
            let mut release = decode(&self.send(request).await?)?;
            let values = Some(release["config"].take()).filter(Value::is_object);
            releases.push(ReleaseSummary {
                namespace,
                name,
                chart: text(&release["chart"]["metadata"]["name"]),
                version: text(&release["chart"]["metadata"]["version"]),
                status: text(&release["info"]["status"]).as_str().into(),
                values: values.unwrap_or(json!({})).into(),
            });
        }
        releases.retain(|release| release.status != ReleaseStatus::Uninstalled);
        Ok(releases)
    }
}
