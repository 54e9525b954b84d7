//! Reading and changing VMs.

use http::Method;

use super::{Error, Proxmox, is_set, text};
use crate::model::{LiveVm, Mark, Notes, Properties, Settings, VmAt, VmId};

#[derive(Debug, Clone, Copy)]
pub enum Power {
    Start,
    Stop,
    /// Shuts the guest down and starts it cold, which applies pending values.
    Reboot,
}

impl Proxmox {
    /// None if the VM is not on that host. It counts as stopped until `is_running` is asked.
    pub async fn vm(&self, host: &str, vmid: VmId) -> Result<Option<LiveVm>, Error> {
        let rows = match self.rows(&format!("nodes/{host}/qemu/{vmid}/pending"), &[]).await {
            Err(error) if error.says("does not exist") => return Ok(None),
            rows => rows?,
        };
        let (mut active, mut pending) = (Settings::new(), std::collections::BTreeMap::new());
        for row in rows {
            let key = text(&row["key"]);
            let read = |field| row.get(field).map(|value| Properties::parse(&key, &text(value)));
            active.extend(read("value").map(|value| (key.clone(), value)));
            if row.get("pending").is_some() || is_set(&row["delete"]) {
                pending.insert(key.clone(), read("pending"));
            }
        }
        let mut take = |key| active.remove(key).map(|value| value.to_string()).unwrap_or_default();
        let (digest, notes) = (take("digest"), Notes(take("description")));
        let mark = notes.mark::<Mark>().filter(|mark| mark.vmid == vmid);
        Ok(Some(LiveVm {
            vmid,
            host: host.to_owned(),
            digest,
            notes,
            mark,
            active,
            pending,
            running: false,
            cloning: false,
        }))
    }

    pub async fn is_running(&self, host: &str, vmid: VmId) -> Result<bool, Error> {
        Ok(self.get(&format!("nodes/{host}/qemu/{vmid}/status/current"), &[]).await?["status"] == "running")
    }

    /// A full clone, marked from the start. False if the id is taken by the time its turn comes.
    pub async fn clone_vm(&self, template: VmId, template_host: &str, host: &str, mark: &Mark) -> Result<bool, Error> {
        let turn = self.allocating.lock().expect("no holder panics").entry(mark.storage.clone()).or_default().clone();
        let _turn = turn.lock().await;
        // One of these may be an earlier process's clone of this very VM, whose stub is not written yet.
        for upid in self.active_clones(template_host).await? {
            let _ = self.follow(&upid).await;
        }
        if !self.is_free(mark.vmid).await? {
            return Ok(false);
        }
        let mut params = vec![
            ("newid", mark.vmid.to_string()),
            ("name", mark.node.clone()),
            ("description", Notes::default().with_mark(mark).0),
            ("full", "1".into()),
            ("storage", mark.storage.clone()),
        ];
        params.extend((host != template_host).then(|| ("target", host.to_owned())));
        self.perform(Method::POST, &format!("nodes/{template_host}/qemu/{template}/clone"), &params).await?;
        Ok(true)
    }

    /// Fails if the config no longer has `vm`'s digest.
    pub async fn edit(&self, vm: &VmAt, notes: Option<Notes>, set: &Settings, revert: &[String]) -> Result<(), Error> {
        let mut params: Vec<_> = set.iter().map(|(key, value)| (key.as_str(), value.to_string())).collect();
        params.extend(notes.map(|notes| ("description", notes.0)));
        params.extend((!revert.is_empty()).then(|| ("revert", revert.join(","))));
        params.push(("digest", vm.digest.clone()));
        self.perform(Method::PUT, &path(vm, "/config"), &params).await
    }

    pub async fn resize(&self, vm: &VmAt, disk: &str, gib: u64) -> Result<(), Error> {
        let params = [("disk", disk.to_owned()), ("size", format!("{gib}G")), ("digest", vm.digest.clone())];
        self.perform(Method::PUT, &path(vm, "/resize"), &params).await
    }

    /// Under HA, success means only that the request is queued.
    pub async fn power(&self, vm: &VmAt, power: Power) -> Result<(), Error> {
        let (verb, params) = match power {
            Power::Start => ("/status/start", None),
            Power::Stop => ("/status/stop", None),
            Power::Reboot => ("/status/reboot", Some(("timeout", "300".to_owned()))),
        };
        self.perform(Method::POST, &path(vm, verb), params.as_slice()).await
    }

    pub async fn destroy(&self, vm: &VmAt) -> Result<(), Error> {
        self.perform(Method::DELETE, &path(vm, ""), &[("purge", "1".into())]).await
    }
}

fn path(vm: &VmAt, rest: &str) -> String {
    format!("nodes/{}/qemu/{}{rest}", vm.host, vm.vmid)
}
