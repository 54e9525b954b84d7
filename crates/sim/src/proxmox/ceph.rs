//! Ceph's daemons, and whether one may stop. Each host has one OSD, and the first three a monitor.

use serde_json::{Value, json};

use super::Proxmox;
use super::api::{Call, Reply, Rows};

const MONITORS: usize = 3;

impl Proxmox {
    fn ceph_hosts(&self) -> Vec<&String> {
        let has_ceph = |host: &&String| self.check_ceph_installed(host).is_ok();
        self.hosts.keys().filter(has_ceph).collect()
    }

    pub(super) fn read_osd_tree(&self, call: &Call) -> Reply {
        self.check_ceph_installed(call.host())?;
        let bucket = |(host, id): (&String, i32)| {
            let status = if self.is_up(host) { "up" } else { "down" };
            let osd = json!({"id": id, "name": format!("osd.{id}"), "type": "osd", "host": host, "status": status, "in": 1, "leaf": 1});
            json!({"id": -2 - id, "name": host, "type": "host", "leaf": 0, "children": [osd]})
        };
        let hosts: Value = self.ceph_hosts().into_iter().zip(0..).map(bucket).collect();
        let root =
            json!({"id": -1, "name": "default", "type": "root", "leaf": 0, "children": hosts});
        Ok(json!({"root": {"leaf": 0, "children": [root]}}))
    }

    pub(super) fn list_monitors(&self, call: &Call) -> Rows {
        self.check_ceph_installed(call.host())?;
        let row = |host: &String| {
            let state = if self.is_up(host) {
                "running"
            } else {
                "unknown"
            };
            json!({"name": host, "host": host, "state": state})
        };
        Ok(self
            .ceph_hosts()
            .into_iter()
            .take(MONITORS)
            .map(row)
            .collect())
    }

    pub(super) fn list_metadata_servers(&self, call: &Call) -> Rows {
        self.check_ceph_installed(call.host())?;
        Ok(Vec::new())
    }

    pub(super) fn read_ceph_safety(&self, call: &Call) -> Reply {
        self.check_ceph_installed(call.host())?;
        let id = call.text("id");
        let mut hosts = self.ceph_hosts();
        let (is_safe, status) = match (call.text("service"), call.text("action")) {
            ("osd", "stop") => {
                let own = id.parse().ok().and_then(|id: usize| hosts.get(id));
                let is_lost = |host: &&&String| !self.is_up(host) || Some(*host) == own;
                let lost = hosts.iter().filter(is_lost).count();
                // Some placement group has a copy on each of the lost.
                let is_safe = self.ceph_pools.values().all(|(size, least)| {
                    usize::from(*size).min(hosts.len()) >= usize::from(*least) + lost
                });
                (is_safe, "unsafe to stop osd(s) at this time")
            }
            ("mon", "stop") => {
                hosts.truncate(MONITORS);
                let left = hosts.iter().filter(|host| self.is_up(host) && **host != id);
                (
                    left.count() * 2 > hosts.len(),
                    "not enough monitors would be available",
                )
            }
            _ => {
                return Err("the simulator only tells whether an OSD or a monitor may stop".into());
            }
        };
        Ok(if is_safe {
            json!({"safe": true})
        } else {
            json!({"safe": false, "status": status})
        })
    }
}
