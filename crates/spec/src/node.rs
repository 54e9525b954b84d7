//! One Talos node: its config, and the VM under it.

use std::sync::Arc;

use ipnet::Ipv4Net;

use super::format::{self, Addressing, PLAIN_ONLY, Platform};
use super::guest::{self, Layers, VmInputs};
use super::node_list::Entry;
use super::site::Site;
use super::talos::Talos;
use super::{Diagnostics, Source};
use kedge_base::problem::Problem;
use kedge_machineconfig::{Feature, Schematic};
use kedge_model::{
    AGENT_EXTENSION, Build, Download, Network, NodeSpec, Properties, SchematicChoice, Sdn,
    Settings, Version, VmId, VmSource, VmSpec,
};

/// What a cluster's nodes have in common.
pub struct ClusterContext<'a> {
    pub site: &'a Site,
    pub cluster: &'a str,
    pub file: &'a format::Cluster,
    pub source: &'a Source<'a>,
    pub network: &'a Network,
    pub sdn: &'a Sdn,
    pub ha: bool,
    pub workloads_on_control_planes: bool,
}

pub fn read(
    entry: &Entry,
    context: &ClusterContext,
    talos: &mut Talos,
    diagnostics: &mut Diagnostics,
) -> Option<NodeSpec> {
    let layers = Layers::new(context.source, vec![vec!["vm"], entry.key("vm").to_vec()]);
    let vm = diagnostics.take(entry.vmid.map(|_| layers.merged()).transpose())?;
    let has_secure_boot = vm.as_ref().is_some_and(|vm| vm.secure_boot == Some(true));
    let is_metal = vm
        .as_ref()
        .is_none_or(|vm| vm.platform == Some(Platform::Metal));
    let build = Build {
        is_metal,
        has_secure_boot,
    };
    let has_cloud_init = !is_metal && vm.as_ref().is_some_and(|vm| vm.cloud_init != Some(false));
    let (config, schematic) = talos.render(entry, build, has_cloud_init, context, diagnostics)?;
    let node_vm = |(vmid, vm): (VmId, format::Vm)| {
        let node_vm = NodeVm {
            entry,
            context,
            vm: &vm,
            layers: &layers,
            schematic: schematic.as_ref(),
        };
        node_vm.guest(vmid, &talos.version, build)
    };
    Some(NodeSpec {
        name: entry.name.clone(),
        role: entry.role,
        ip: entry.ip,
        vm: diagnostics.take(entry.vmid.zip(vm).map(node_vm).transpose())?,
        uuid: entry
            .own
            .and_then(|own| own.uuid.clone())
            .map(|uuid| uuid.0),
        build,
        schematic,
        config_digest: config.digest(),
        config,
    })
}

struct NodeVm<'a> {
    entry: &'a Entry<'a>,
    context: &'a ClusterContext<'a>,
    vm: &'a format::Vm,
    layers: &'a Layers<'a>,
    schematic: Option<&'a SchematicChoice>,
}

impl NodeVm<'_> {
    fn guest(&self, vmid: VmId, version: &Version, build: Build) -> Result<VmSpec, Problem> {
        let Self {
            entry,
            context,
            vm,
            layers,
            ..
        } = *self;
        self.check()?;
        let inputs = VmInputs {
            site: &context.site.name,
            name: &entry.name,
            vmid,
            host: entry.own.and_then(|own| own.host.as_ref()),
            allowed_hosts: entry.allowed_hosts,
            group: format!("{} {}", context.cluster, entry.role),
            base: self.base(version, build)?,
            settings: self.network(build)?,
            ha: vm.ha.map_or(context.ha, |ha| ha.0),
            is_talos: true,
            may_need_agent: self.has_agent() != Some(false),
        };
        guest::read(inputs, vm, layers, context.sdn)
    }

    /// None if Git does not tell.
    fn has_agent(&self) -> Option<bool> {
        match self.schematic {
            Some(schematic) => schematic.has_agent(),
            None => (self.vm.template.is_none() && !self.names_an_iso()).then_some(false),
        }
    }

    fn names_an_iso(&self) -> bool {
        self.vm.iso.as_ref().is_some_and(|iso| iso.contains(':'))
    }

    fn check(&self) -> Result<(), Problem> {
        let Self { vm, layers, .. } = *self;
        if let Some(key) = PLAIN_ONLY.into_iter().find(|key| layers.has(key)) {
            return Err(layers.problem(
                &[key],
                "only a plain VM, under `vms` in kedge.yaml, has this key here",
            ));
        }
        if vm.cloud_init == Some(true) && vm.platform == Some(Platform::Metal) {
            return Err(layers.problem(
                &["cloudInit"],
                "Talos's metal image does not read cloud-init",
            ));
        }
        let cpu = vm.cpu.as_ref().map(|cpu| Properties::parse("cpu", cpu));
        if let Some(model @ ("kvm64" | "qemu64")) = cpu.as_ref().and_then(|cpu| cpu.get("")) {
            let problem = layers.problem(&["cpu"], format!("Talos cannot boot on {model}"));
            return Err(problem.hint("use x86-64-v2-AES or newer, or host"));
        }
        if vm.agent == Some(false) && self.has_agent() == Some(true) {
            let message =
                format!("a node with {AGENT_EXTENSION} never finishes booting without the agent");
            let problem = layers.problem(&["agent"], message);
            return Err(problem.hint("take this out, or the extension"));
        }
        if self.entry.ip.is_none() && (self.has_agent() == Some(false) || vm.agent == Some(false)) {
            let problem = self.context.source.problem(
                &self.entry.key,
                "without an address, only its guest agent can tell where it is",
            );
            return Err(problem.hint(format!(
                "put {AGENT_EXTENSION} into its schematic and leave `agent` on, or give it an address"
            )));
        }
        Ok(())
    }

    fn base(&self, version: &Version, build: Build) -> Result<VmSource, Problem> {
        let download = |extension| {
            let plain = Schematic::default();
            let schematic = self.schematic.cloned();
            let schematic = schematic.unwrap_or_else(|| SchematicChoice {
                id: plain.id(),
                text: Some(plain.canonical()),
            });
            Arc::new(Download {
                url: self
                    .context
                    .site
                    .factory
                    .image(build, &schematic.id, version, extension),
                checksum: None,
                title: format!("talos-{version}"),
                extension,
                may_be_raw: false,
                schematic: Some(schematic),
                has_agent: self.has_agent() == Some(true),
            })
        };
        match (
            self.vm.template,
            self.vm
                .iso
                .as_ref()
                .map(|iso| iso.to_lowercase())
                .as_deref(),
        ) {
            (Some(template), None | Some("false")) => Ok(VmSource::Template(template)),
            (None, None | Some("false"))
                if build.has_secure_boot
                    && !Feature::DiskImageEnrolsKeys.is_in(version.minor()) =>
            {
                let since = Feature::DiskImageEnrolsKeys.since();
                let message = format!(
                    "Talos's disk image enrols its keys only from {since}, so this would stay off"
                );
                Err(self
                    .layers
                    .problem(&["secureBoot"], message)
                    .hint("add `iso: true`"))
            }
            (None, None | Some("false")) => Ok(VmSource::Image(download("qcow2"))),
            (None, Some("true")) => Ok(VmSource::Iso(download("iso"))),
            (None, Some(_)) => {
                guest::iso_volume(self.vm.iso.as_deref().unwrap_or_default(), self.layers)
            }
            (Some(_), Some(_)) => Err(self
                .layers
                .problem(&["iso"], "give `template` or `iso`, not both")),
        }
    }

    fn network(&self, build: Build) -> Result<Settings, Problem> {
        let network = &self.context.file.network;
        let own = self.entry.own;
        let needed = |key, whose| {
            self.context
                .source
                .problem(&["network", key], format!("this is needed for {whose}"))
        };
        let nic = Properties::default()
            .with(
                "bridge",
                &network
                    .bridge
                    .as_ref()
                    .ok_or_else(|| needed("bridge", "the VMs"))?
                    .0,
            )
            .with_any("tag", network.vlan.map(|vlan| vlan.0))
            .with_any("mtu", network.mtu.map(|mtu| mtu.0))
            .with_any(
                "macaddr",
                own.and_then(|own| own.mac.as_ref()).map(|mac| &mac.0),
            );
        let mut settings = Settings::from([("net0".into(), nic)]);
        if self.entry.ip.is_none() {
            settings.insert("agent".into(), Properties::plain(1));
        }
        if !self.vm.cloud_init.unwrap_or(!build.is_metal) {
            return Ok(settings);
        }
        settings.extend(guest::resolver(&network.dns, network.domain.as_ref()));
        let ip = match self.entry.ip {
            Some(ip) => {
                let whose = "VMs with a fixed address";
                let prefix = network
                    .subnet
                    .ok_or_else(|| needed("subnet", whose))?
                    .prefix_len();
                if network.gateway.is_none() {
                    return Err(needed("gateway", whose));
                }
                Addressing::Fixed(Ipv4Net::new_assert(ip, prefix))
            }
            None => Addressing::Dhcp,
        };
        let addresses = guest::addresses(
            (Some(ip), network.gateway),
            (own.and_then(|own| own.ip6), network.gateway6),
        );
        settings.insert("ipconfig0".into(), addresses);
        Ok(settings)
    }
}
