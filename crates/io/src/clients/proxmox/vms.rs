//! Reading and changing VMs.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use http::Method;
use tokio::sync::OwnedMutexGuard;

use super::{Error, ProxmoxClient, is_set, text};
use kedge_model::{
    LiveVm, Mark, NewVm, Notes, PlainMark, Properties, Settings, VmAt, VmId, is_drive,
};

#[derive(Debug, Clone, Copy)]
pub enum Power {
    Start,
    Stop,
    /// Asks the guest, and stops it if it does not obey.
    Shutdown,
    /// Shuts the guest down and starts it cold, which applies pending values.
    Reboot,
    /// Halts its CPUs.
    Pause,
    Resume,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RunState {
    Stopped,
    Running,
    /// With QEMU's word for it.
    Paused(String),
}

impl ProxmoxClient {
    /// None if the VM is not on that host. It counts as stopped until `is_running` is asked.
    pub async fn vm(&self, host: &str, vmid: VmId) -> Result<Option<LiveVm>, Error> {
        let _permit = self.vm_reads.acquire().await;
        let rows = match self
            .rows(&format!("nodes/{host}/qemu/{vmid}/pending"), &[])
            .await
        {
            Err(error) if error.says("does not exist") => return Ok(None),
            rows => rows?,
        };
        let mut active = Settings::new();
        let mut pending = BTreeMap::new();
        for row in rows {
            let key = text(&row["key"]);
            let read = |field| {
                row.get(field)
                    .map(|value| Properties::parse(&key, &text(value)))
            };
            if let Some(value) = read("value") {
                active.insert(key.clone(), value);
            }
            if row.get("pending").is_some() || is_set(&row["delete"]) {
                pending.insert(key.clone(), read("pending"));
            }
        }
        let mut take = |key| {
            active
                .remove(key)
                .map(|value| value.to_string())
                .unwrap_or_default()
        };
        let digest = take("digest");
        let notes = Notes(take("description"));
        let mark = notes.mark::<Mark>().filter(|mark| mark.vmid == Some(vmid));
        let plain_mark = match mark {
            Some(_) => None,
            None => notes.mark::<PlainMark>().filter(|mark| mark.vmid == vmid),
        };
        Ok(Some(LiveVm {
            vmid,
            host: host.to_owned(),
            digest,
            notes,
            mark,
            plain_mark,
            uptime: None,
            active,
            pending,
            running: false,
            paused: None,
            task: None,
            start_failure: None,
        }))
    }

    pub async fn is_running(&self, host: &str, vmid: VmId) -> Result<bool, Error> {
        Ok(self.run_state(host, vmid).await? != RunState::Stopped)
    }

    pub async fn run_state(&self, host: &str, vmid: VmId) -> Result<RunState, Error> {
        let current = self
            .get(&format!("nodes/{host}/qemu/{vmid}/status/current"), &[])
            .await?;
        Ok(match current["qmpstatus"].as_str() {
            _ if current["status"] != "running" => RunState::Stopped,
            None | Some("running" | "stopped" | "shutdown") => RunState::Running,
            Some(other) => RunState::Paused(other.to_owned()),
        })
    }

    /// For asking of many VMs at once. A step must not wait like this between its recheck and its
    /// write.
    pub async fn is_running_queued(&self, host: &str, vmid: VmId) -> Result<bool, Error> {
        let _permit = self.vm_reads.acquire().await;
        self.is_running(host, vmid).await
    }

    /// Of each VM on a host, from the host itself. None for one that is stopped.
    pub async fn uptimes(&self, host: &str) -> Result<BTreeMap<VmId, Option<Duration>>, Error> {
        let vm = |row: &serde_json::Value| {
            let uptime = Duration::from_secs(text(&row["uptime"]).parse().unwrap_or(0));
            Some((
                text(&row["vmid"]).parse().ok()?,
                (row["status"] == "running").then_some(uptime),
            ))
        };
        Ok(self
            .rows(&format!("nodes/{host}/qemu"), &[])
            .await?
            .iter()
            .filter_map(vm)
            .collect())
    }

    /// What the guest agent says of the NIC with `net0`'s MAC. The guest's other links belong to
    /// its pods.
    pub async fn guest_addresses(&self, vm: &LiveVm) -> Result<Vec<Ipv4Addr>, Error> {
        let reply = self
            .get(&path(&vm.into(), "/agent/network-get-interfaces"), &[])
            .await?;
        let is_first = |link: &&serde_json::Value| {
            vm.mac()
                .is_some_and(|mac| mac.eq_ignore_ascii_case(&text(&link["hardware-address"])))
        };
        let links = reply["result"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(is_first);
        let addresses = links
            .flat_map(|link| link["ip-addresses"].as_array())
            .flatten();
        let addresses =
            addresses.filter_map(|entry| entry["ip-address"].as_str()?.parse::<Ipv4Addr>().ok());
        Ok(addresses
            .filter(|address| !address.is_link_local())
            .collect())
    }

    async fn lock_storage(&self, storage: &str) -> OwnedMutexGuard<()> {
        let lock = self
            .allocating
            .lock()
            .expect("no holder panics")
            .entry(storage.to_owned())
            .or_default()
            .clone();
        lock.lock_owned().await
    }

    /// A full clone, marked from the start. False if the id is taken by the time the storage is
    /// free.
    pub(crate) async fn clone_vm(
        &self,
        vm: &NewVm,
        template: VmId,
        template_host: &str,
    ) -> Result<bool, Error> {
        let _permit = self.lock_storage(&vm.storage).await;
        // One of these may be an earlier process's clone of this very VM, whose stub is not written
        // yet.
        self.wait_for_tasks(template_host, "qmclone").await?;
        if !self.is_free(vm.vmid).await? {
            return Ok(false);
        }
        let mut params = vec![
            ("newid", vm.vmid.to_string()),
            ("name", vm.name.clone()),
            ("description", vm.notes.0.clone()),
            ("full", "1".into()),
            ("storage", vm.storage.clone()),
        ];
        if vm.host != template_host {
            params.push(("target", vm.host.clone()));
        }
        self.perform(
            Method::POST,
            &format!("nodes/{template_host}/qemu/{template}/clone"),
            &params,
        )
        .await?;
        Ok(true)
    }

    /// False if the id is taken by the time the storage is free.
    pub(crate) async fn create_vm(&self, vm: &NewVm, settings: &Settings) -> Result<bool, Error> {
        let _permit = self.lock_storage(&vm.storage).await;
        if !self.is_free(vm.vmid).await? {
            return Ok(false);
        }
        let mut params = to_params(settings);
        params.extend([
            ("vmid", vm.vmid.to_string()),
            ("name", vm.name.clone()),
            ("description", vm.notes.0.clone()),
        ]);
        let mut created = self
            .perform(Method::POST, &format!("nodes/{}/qemu", vm.host), &params)
            .await;
        // Here alone, Proxmox does not say which privilege it missed.
        if let Err(Error::Api {
            status: 403,
            message,
            ..
        }) = &mut created
            && !message.contains('(')
        {
            *message += &format!(" (/vms/{}, VM.Allocate)", vm.vmid);
        }
        created.map(|()| true)
    }

    pub(crate) async fn make_template(&self, vm: &VmAt) -> Result<(), Error> {
        self.perform(Method::POST, &path(vm, "/template"), &[])
            .await
    }

    /// Under HA, success means only that the request is queued.
    pub(crate) async fn migrate(&self, vm: &VmAt, target: &str) -> Result<(), Error> {
        self.perform(
            Method::POST,
            &path(vm, "/migrate"),
            &[("target", target.to_owned()), ("online", "1".into())],
        )
        .await
    }

    /// Fails if the config no longer has `vm`'s digest.
    pub(crate) async fn edit(
        &self,
        vm: &VmAt,
        notes: Option<Notes>,
        set: &Settings,
        revert: &[String],
        delete: &[String],
    ) -> Result<(), Error> {
        let mut params = to_params(set);
        let mut delete = delete.to_vec();
        match notes {
            Some(notes) if notes.0.is_empty() => delete.push("description".into()),
            Some(notes) => params.push(("description", notes.0)),
            None => {}
        }
        if !delete.is_empty() {
            params.push(("delete", delete.join(",")));
        }
        if !revert.is_empty() {
            params.push(("revert", revert.join(",")));
        }
        // An earlier try has written it all, and Proxmox refuses an empty edit.
        if params.is_empty() {
            return Ok(());
        }
        params.push(("digest", vm.digest.clone()));
        let mut new_volumes = set
            .iter()
            .filter(|(key, value)| is_drive(key) && value.allocates());
        let Some(storage) = new_volumes.find_map(|(_, volume)| volume.storage()) else {
            return self
                .perform(Method::PUT, &path(vm, "/config"), &params)
                .await;
        };
        // POST makes it a task, which no timeout of the proxy cuts off.
        let _permit = self.lock_storage(storage).await;
        self.wait_for_tasks(&vm.host, "qmconfig").await?;
        self.perform(Method::POST, &path(vm, "/config"), &params)
            .await
    }

    pub(crate) async fn resize(&self, vm: &VmAt, disk: &str, gib: u64) -> Result<(), Error> {
        let params = [
            ("disk", disk.to_owned()),
            ("size", format!("{gib}G")),
            ("digest", vm.digest.clone()),
        ];
        self.perform(Method::PUT, &path(vm, "/resize"), &params)
            .await
    }

    /// Under HA, success means only that the request is queued.
    pub(crate) async fn power(&self, vm: &VmAt, power: Power) -> Result<(), Error> {
        let timeout = ("timeout", "300".to_owned());
        let (verb, params) = match power {
            Power::Start => ("/status/start", vec![]),
            Power::Stop => ("/status/stop", vec![]),
            Power::Shutdown => ("/status/shutdown", vec![timeout, ("forceStop", "1".into())]),
            Power::Reboot => ("/status/reboot", vec![timeout]),
            Power::Pause => ("/status/suspend", vec![]),
            Power::Resume => ("/status/resume", vec![]),
        };
        self.perform(Method::POST, &path(vm, verb), &params).await
    }

    /// Proxmox frees the source only after the copy has taken over, and the copy if that fails.
    pub(crate) async fn move_disk(
        &self,
        vm: &VmAt,
        slot: &str,
        storage: &str,
    ) -> Result<(), Error> {
        let params = [
            ("disk", slot.to_owned()),
            ("storage", storage.to_owned()),
            ("delete", "1".into()),
            ("digest", vm.digest.clone()),
        ];
        self.perform(Method::POST, &path(vm, "/move_disk"), &params)
            .await
    }

    pub(crate) async fn destroy(&self, vm: &VmAt) -> Result<(), Error> {
        self.perform(Method::DELETE, &path(vm, ""), &[("purge", "1".into())])
            .await
    }
}

fn path(vm: &VmAt, rest: &str) -> String {
    format!("nodes/{}/qemu/{}{rest}", vm.host, vm.vmid)
}

fn to_params(settings: &Settings) -> Vec<(&str, String)> {
    let mut params = Vec::new();
    for (key, value) in settings {
        // Perl takes a bare `0` for no value at all.
        let name = if key == "startup" && value.get("").is_some() {
            "order="
        } else {
            ""
        };
        params.push((key.as_str(), format!("{name}{value}")));
    }
    params
}
