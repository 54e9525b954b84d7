//! Labs whose `kedge.yaml` has more than the way to Proxmox.

use kedge::demo::Shape;
use kedge_sim::{Inspection, Pve, Settings, VmState};

use super::Lab;
use super::lab::CLUSTER;

pub const SITE: &str = "kedge.yaml";

pub fn bare(pve: Pve) -> Settings {
    Settings {
        bare: true,
        pve,
        ..Settings::default()
    }
}

impl Lab {
    pub fn with_nodes(settings: Settings, nodes: u8) -> Self {
        Self::empty_with(settings, Shape { clusters: 1, nodes })
    }

    /// No cluster, and nothing shared.
    pub fn without_cluster(settings: Settings) -> Self {
        let mut lab = Self::with_nodes(settings, 1);
        lab.files.remove(CLUSTER);
        lab.share("");
        lab
    }

    /// Sets all that the Proxmox has after `ca`. `IMAGE` stands for a cloud image that the hosts
    /// can download.
    pub fn share(&mut self, text: &str) {
        let (access, _) = self.files[SITE].split_once("proxmox-ca.pem\n").unwrap();
        let (url, sum) = self.sim.cloud_image("debian-13-genericcloud-amd64.qcow2");
        let text = text.replace("IMAGE", &format!("{{url: '{url}', checksum: {sum}}}"));
        let indented: String = text.lines().map(|line| format!("    {line}\n")).collect();
        self.write(SITE, &format!("{access}proxmox-ca.pem\n{indented}"));
    }

    /// Puts these in place of the cluster's `nodes`, which end its file.
    pub fn set_nodes(&mut self, text: &str) {
        let file = &self.files[CLUSTER];
        let end = ["\nnodes:", "\npools:"]
            .iter()
            .filter_map(|key| file.find(key))
            .min()
            .unwrap();
        self.write(CLUSTER, &format!("{}\n{text}\n", &file[..end]));
    }

    pub fn named(&self, name: &str) -> (u32, VmState) {
        named(&self.world(), name)
    }

    /// A person's call below a VM, wherever that is.
    #[track_caller]
    pub fn root_on_vm(&self, name: &str, method: &str, path: &str, parameters: &[(&str, &str)]) {
        let (vmid, vm) = self.named(name);
        self.root(
            method,
            &format!("/nodes/{}/qemu/{vmid}{path}", vm.host),
            parameters,
        );
    }

    /// Those that kedge has asked for.
    pub fn power_cycles(&self) -> usize {
        self.transcript()
            .matches("power-cycle through Proxmox")
            .count()
    }

    /// The distinct writes that kedge has sent to paths that end so.
    pub fn sent(&self, end: &str) -> usize {
        self.sim
            .proxmox_requests()
            .iter()
            .filter(|request| request.method != "GET" && request.path.ends_with(end))
            .count()
    }
}

#[track_caller]
pub fn named(world: &Inspection, name: &str) -> (u32, VmState) {
    let found = world
        .vms
        .iter()
        .find(|(_, vm)| vm.config.get("name").is_some_and(|own| own == name));
    found
        .map(|(vmid, vm)| (*vmid, vm.clone()))
        .unwrap_or_else(|| panic!("no VM is called {name}: {:#?}", world.vms))
}

pub fn templates(world: &Inspection) -> Vec<&VmState> {
    world
        .vms
        .values()
        .filter(|vm| vm.config.contains_key("template"))
        .collect()
}

/// Asserts that a VM's key has each of these fields.
#[track_caller]
pub fn assert_has(vm: &VmState, key: &str, fields: &str) {
    let found = vm.config.get(key).map_or("", String::as_str);
    assert!(
        fields
            .split(',')
            .all(|field| found.split(',').any(|own| own == field)),
        "{key} is {found:?}, not {fields:?}"
    );
}
