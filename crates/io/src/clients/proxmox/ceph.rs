//! Asking Ceph whether it can do without a host.

use kedge_model::CephAnswer;
use serde_json::Value;

use super::{Error, ProxmoxClient, is_set, text};

impl ProxmoxClient {
    /// One for each OSD, monitor and metadata server on the host. Empty if it has no Ceph.
    pub async fn ceph_answers(&self, host: &str) -> Result<Vec<CephAnswer>, Error> {
        let path = |rest: &str| format!("nodes/{host}/ceph/{rest}");
        let tree = match self.get(&path("osd"), &[]).await {
            Err(error) if error.says("not installed") || error.says("not initialized") => {
                return Ok(Vec::new());
            }
            tree => tree?,
        };
        let mut daemons = Vec::new();
        add_osds(&tree["root"], host, &mut daemons);
        for service in ["mon", "mds"] {
            let rows = self.rows(&path(service), &[]).await?;
            let own = rows.iter().filter(|row| row["host"] == host);
            daemons.extend(own.map(|row| (service, text(&row["name"]))));
        }
        let mut answers = Vec::new();
        for (service, id) in daemons {
            let daemon = format!("{service}.{id}");
            let question = [
                ("service", service.into()),
                ("id", id),
                ("action", "stop".into()),
            ];
            let answer = self.get(&path("cmd-safety"), &question).await?;
            answers.push(CephAnswer {
                daemon,
                is_safe: answer["safe"] == true || is_set(&answer["safe"]),
                reason: text(&answer["status"]).trim().to_owned(),
            });
        }
        Ok(answers)
    }
}

/// The CRUSH tree may have racks and rooms above its hosts.
fn add_osds(bucket: &Value, host: &str, daemons: &mut Vec<(&'static str, String)>) {
    if bucket["type"] == "osd" && bucket["host"] == host {
        daemons.push(("osd", text(&bucket["id"])));
    }
    for child in bucket["children"].as_array().into_iter().flatten() {
        add_osds(child, host, daemons);
    }
}
