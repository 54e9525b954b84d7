//! What each host reports about its VMs every round. `/cluster/resources` shows this, not the
//! truth.

use serde_json::{Value, json};

use super::Proxmox;
use super::vm::Vm;
use kedge_base::Time;

/// How long a dead host's last report is still shown.
pub const LIFETIME: u32 = 300;

#[derive(Clone)]
pub struct Sample {
    host: String,
    name: String,
    template: bool,
    cpus: u32,
    memory: u64,
    disk: u64,
    running_since: Option<Time>,
    /// As QEMU tells it, so also `paused` or `io-error`.
    status: &'static str,
}

impl Sample {
    pub fn fields(&self, now: Time) -> Value {
        let running = self.running_since.is_some();
        json!({
            "name": self.name,
            "status": self.status,
            "template": u8::from(self.template),
            "maxcpu": self.cpus,
            "maxmem": self.memory,
            "maxdisk": self.disk,
            "mem": if running { self.memory / 4 } else { 0 },
            "uptime": self.running_since.map_or(0, |since| (now - since).num_seconds()),
            "cpu": if running { json!(0.03125) } else { json!(0) },
            "disk": 0, "diskread": 0, "diskwrite": 0, "netin": 0, "netout": 0,
        })
    }
}

impl Proxmox {
    pub(super) fn sample(&self, vmid: u32, vm: &Vm) -> Sample {
        Sample {
            host: vm.host.clone(),
            name: vm
                .config
                .get("name")
                .cloned()
                .unwrap_or_else(|| format!("VM {vmid}")),
            template: vm.is_template(),
            status: vm.qmp_status(),
            cpus: vm.cpus(),
            memory: vm.memory_mib().saturating_mul(1 << 20),
            disk: vm
                .boot_volumes()
                .iter()
                .find_map(|id| self.volumes.get(id))
                .map_or(0, |volume| volume.size),
            running_since: vm.running.as_ref().map(|run| run.since),
        }
    }

    pub(super) fn send_statistics(&mut self) {
        let mut samples = std::mem::take(&mut self.statistics);
        samples.retain(|_, sample| {
            !self.is_up(&sample.host) && !self.is_down_for(&sample.host, LIFETIME)
        });
        let reported = self.vms.iter().filter(|(_, vm)| self.is_up(&vm.host));
        samples.extend(reported.map(|(vmid, vm)| (*vmid, self.sample(*vmid, vm))));
        self.statistics = samples;
    }
}
