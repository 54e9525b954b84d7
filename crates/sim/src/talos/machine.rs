//! One node: what is on its disk, and what it holds in memory until the next boot.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::cluster::ClusterId;
use super::config::{Component, Config, without_domain};
use super::pki::{Authority, Tls};
use super::sequence::Sequence;
use crate::guests::timeline::mix;
use crate::guests::{Faults, Service};
use crate::hardware::{Hardware, Image};
use kedge_base::Time;
use kedge_base::{Minor, Role, Version};

#[derive(Clone)]
pub struct Machine {
    pub hardware: Hardware,
    pub disk: Disk,
    /// Nothing while the power is off.
    pub boot: Option<Boot>,
    pub has_booted: bool,
    pub down_since: Option<Time>,
    /// A caller is the reason that it does not serve.
    pub taken_down: bool,
    /// From when a caller asked Proxmox for it, until the power is due to go.
    pub shutdown: Option<std::ops::RangeInclusive<Time>>,
}

#[derive(Clone)]
pub struct Disk {
    /// What boots next.
    pub image: Image,
    /// What ran before an install that has not been booted yet.
    pub fallback: Option<Image>,
    /// The other boot slot, to which a rollback switches.
    pub previous: Option<Image>,
    /// It runs from an ISO.
    pub is_uninstalled: bool,
    /// A reset wiped the whole disk.
    pub blank: bool,
    /// The firmware whose boot loader is the only one on it, once that is so.
    pub is_for_uefi: Option<bool>,
    pub config: Option<Arc<Config>>,
    pub etcd: Option<EtcdData>,
    pub uploaded_snapshot: Option<Bytes>,
    pub has_served: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct EtcdData {
    pub etcd_cluster: u64,
    pub member: u64,
}

#[derive(Clone)]
pub struct Boot {
    /// Names this boot's waits.
    pub serial: u64,
    pub id: String,
    pub started: Time,
    pub image: Image,
    /// Without its domain.
    pub hostname: Arc<str>,
    /// Of its Node in Kubernetes.
    pub node_name: Arc<str>,
    /// The guest agent's service waits for a port that the VM lacks. All else runs, but the boot
    /// never ends.
    pub lacks_agent_port: bool,
    pub phase: Phase,
    pub config: Option<Arc<Config>>,
    pub config_version: u64,
    /// When the active config arrived, and when one last changed the kubelet's settings.
    pub configured: Time,
    pub kubelet_configured: Time,
    /// machined's log.
    pub log: String,
    pub first_config: Option<Arc<Config>>,
    pub trial: Option<Trial>,
    /// A config was applied with a reboot, and no other is taken before it.
    pub sealed: bool,
    /// Who signed apid's certificate. A worker must ask a control plane.
    pub signer: Option<Arc<Authority>>,
    pub failures: InjectedFailures,
    /// Counts the times that the network went away, each of which breaks connections.
    pub outages: u64,
    pub etcd: EtcdService,
    pub kubelet: Option<Process>,
    pub static_pods: [StaticPod; 3],
    /// The fingerprint of the config whose manifests were last created.
    pub manifests_created: Option<u64>,
    /// By containerd's driver and namespace, and the reference. An installer comes with what it
    /// installs.
    pub pulled: BTreeMap<((i32, i32), String), Option<Image>>,
    /// When the first pull of each ends.
    pub pull_ends: BTreeMap<((i32, i32), String), kedge_base::Time>,
    /// The lifecycle service's install under way, and what it leaves on the disk if it succeeds.
    pub installing: Option<Option<Image>>,
    pub sequence: Option<Sequence>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Kernel,
    Maintenance,
    /// The gap between the first config and apid's return.
    Configuring,
    /// apid answers, but /var is not mounted.
    Mounting,
    Services,
    Running,
    /// Every service is stopped, apid too.
    Stopped,
}

#[derive(Clone)]
pub struct Trial {
    pub serial: u64,
    pub timeout: Duration,
    pub previous: Arc<Config>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct InjectedFailures {
    pub cut_off: bool,
    pub etcd: bool,
    pub kubelet: bool,
    pub api_server: bool,
    pub etcd_alarm: bool,
    pub slow_etcd_pull: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EtcdService {
    Waiting,
    Bootstrapping {
        recover: bool,
        check_hash: bool,
        /// New with each call, which starts the service afresh.
        serial: u64,
    },
    Running {
        healthy: bool,
    },
    /// Its member was removed, its snapshot was bad, or its data is from a newer etcd.
    Failed,
    /// It has found no cluster to join, and does not try again in this boot.
    JoinTimedOut,
    Left,
}

#[derive(Clone)]
pub struct Process {
    /// New at each start.
    pub serial: u64,
    pub component: Component,
    pub config_version: u64,
    pub started: Time,
    /// Its settings keep it from ever being ready.
    pub crashes: bool,
    pub crashing_since: Option<Time>,
    pub ready: bool,
}

#[derive(Clone, Default)]
pub struct StaticPod {
    /// Of the resource that holds its settings.
    pub config_version: u64,
    pub running: Option<Process>,
}

impl InjectedFailures {
    pub fn mark_unhealthy(&mut self, service: Service) {
        match service {
            Service::Etcd => self.etcd = true,
            Service::Kubelet => self.kubelet = true,
            Service::ApiServer => self.api_server = true,
        }
    }
}

impl Boot {
    pub fn minor(&self) -> Minor {
        self.image.version.minor()
    }

    pub fn since(&self, minor: u64) -> bool {
        self.minor() >= Minor::v1(minor)
    }

    pub fn etcd_version(&self) -> Version {
        let pinned = self
            .first_config
            .as_ref()
            .and_then(|config| config.etcd_version.clone());
        pinned.unwrap_or(match self.minor().minor {
            ..=10 => Version::new(3, 5, 21),
            11..=13 => Version::new(3, 6, 12),
            14.. => Version::new(3, 7, 1),
        })
    }

    pub fn runs_services(&self) -> bool {
        matches!(self.phase, Phase::Services | Phase::Running)
    }

    pub fn is_control_plane(&self) -> bool {
        self.config
            .as_ref()
            .is_some_and(|config| matches!(config.role, Role::ControlPlane))
    }

    pub fn kubelet_is_healthy(&self) -> bool {
        self.kubelet.as_ref().is_some_and(|kubelet| kubelet.ready) && !self.failures.kubelet
    }

    pub fn etcd_is_healthy(&self) -> bool {
        matches!(self.etcd, EtcdService::Running { healthy: true })
    }

    pub fn services_are_healthy(&self) -> bool {
        self.kubelet_is_healthy() && (self.etcd_is_healthy() || !self.is_control_plane())
    }

    pub fn needs_reboot(&self) -> bool {
        self.config
            .as_ref()
            .zip(self.first_config.as_ref())
            .is_some_and(|(a, b)| a.read_at_boot != b.read_at_boot)
    }

    /// Whether `text` is in the settings that are in effect, some of which date from the boot.
    pub fn acts_on(&self, text: &str) -> bool {
        self.config
            .as_ref()
            .is_some_and(|config| config.text.contains(text) && !config.read_at_boot.contains(text))
            || self
                .first_config
                .as_ref()
                .is_some_and(|config| config.read_at_boot.contains(text))
    }

    pub fn activate(&mut self, config: Arc<Config>, hardware: &Hardware, now: Time) {
        self.configured = now;
        if self
            .config
            .as_ref()
            .is_none_or(|old| old.kubelet != config.kubelet)
        {
            self.kubelet_configured = now;
        }
        for (index, pod) in self.static_pods.iter_mut().enumerate() {
            if self.config.as_ref().map(|old| &old.control_plane[index])
                != Some(&config.control_plane[index])
            {
                pod.config_version += 1;
            }
        }
        if self
            .signer
            .as_ref()
            .is_none_or(|signer| signer.pem != config.os_ca.pem)
        {
            self.signer = config.os_ca.can_sign().then(|| config.os_ca.clone());
        }
        let full_name = config.hostname.as_deref().unwrap_or(&hardware.hostname);
        self.hostname = without_domain(full_name).into();
        self.node_name = config.node_name(&hardware.hostname).into();
        self.first_config.get_or_insert_with(|| config.clone());
        self.config = Some(config);
        self.config_version += 1;
    }
}

impl Machine {
    pub fn new(hardware: Hardware) -> Self {
        let disk = Disk {
            image: hardware.image.clone(),
            fallback: None,
            previous: None,
            is_uninstalled: !hardware.is_installed,
            blank: false,
            is_for_uefi: None,
            config: None,
            etcd: None,
            uploaded_snapshot: None,
            has_served: false,
        };
        Self {
            hardware,
            disk,
            boot: None,
            has_booted: false,
            down_since: None,
            taken_down: false,
            shutdown: None,
        }
    }

    /// The active config, or while there is none, the one on the disk.
    pub fn config(&self) -> Option<&Arc<Config>> {
        match &self.boot {
            Some(Boot {
                config: Some(config),
                ..
            }) => Some(config),
            _ => self.disk.config.as_ref(),
        }
    }

    pub fn cluster(&self) -> Option<ClusterId> {
        self.config().map(|config| config.cluster)
    }

    pub fn node_name(&self) -> String {
        let given = &self.hardware.hostname;
        self.config()
            .map_or_else(|| given.clone(), |config| config.node_name(given))
    }

    /// Where its etcd member tells its peers to find it.
    pub fn etcd_address(&self) -> Option<Ipv4Addr> {
        let subnets = &self.online()?.first_config.as_ref()?.etcd_subnets;
        let is_advertised = |address: &Ipv4Addr| {
            subnets.is_empty() || subnets.iter().any(|subnet| subnet.contains(address))
        };
        self.hardware
            .sorted_addresses()
            .into_iter()
            .find(is_advertised)
    }

    pub fn member_id(&self) -> Option<u64> {
        self.disk.etcd.map(|data| data.member)
    }

    /// The boot, while it is on the network.
    pub fn online(&self) -> Option<&Boot> {
        match (&self.boot, self.hardware.address) {
            (Some(boot), Some(ip)) if ip.is_loopback() && !boot.failures.cut_off => {
                if matches!(boot.phase, Phase::Kernel) {
                    None
                } else {
                    Some(boot)
                }
            }
            _ => None,
        }
    }

    pub fn address(&self) -> Option<Ipv4Addr> {
        self.online().and(self.hardware.address)
    }

    pub fn is_leaving(&self) -> bool {
        self.boot
            .as_ref()
            .is_some_and(|boot| boot.sequence.is_some())
    }

    /// A kubelet that restarts for new settings leaves its pods running, so that is no outage.
    pub fn is_serving(&self) -> bool {
        self.online().is_some_and(|boot| {
            matches!(boot.phase, Phase::Running)
                && boot.sequence.is_none()
                && !boot.failures.kubelet
                && (boot.etcd_is_healthy() || !boot.is_control_plane())
        })
    }

    /// It serves, and so does each of its static pods, as its config has it.
    pub fn is_settled(&self) -> bool {
        let is_current = |pod: &StaticPod| {
            pod.running
                .as_ref()
                .is_none_or(|it| it.ready && it.config_version == pod.config_version)
        };
        self.is_serving()
            && self
                .boot
                .iter()
                .all(|boot| boot.kubelet_is_healthy() && boot.static_pods.iter().all(is_current))
    }

    /// The epoch and handshake of the Talos API, while it answers.
    pub fn apid(&self) -> Option<(u64, Tls)> {
        let boot = self.online()?;
        let epoch = boot.serial ^ mix(boot.outages);
        match boot.phase {
            Phase::Maintenance => Some((epoch, Tls::Maintenance)),
            Phase::Mounting | Phase::Services | Phase::Running => Some((
                epoch ^ boot.config.as_ref()?.cluster.0,
                Tls::Talos(boot.signer.clone()?, boot.hostname.clone()),
            )),
            Phase::Kernel | Phase::Configuring | Phase::Stopped => None,
        }
    }

    /// The same for kube-apiserver.
    pub fn api_server(&self) -> Option<(u64, Tls)> {
        let boot = self.online()?;
        let server = boot.static_pods[0]
            .running
            .as_ref()
            .filter(|server| server.ready)?;
        let tls = Tls::Kubernetes(
            boot.config.as_ref()?.kubernetes_ca.clone(),
            boot.hostname.clone(),
        );
        Some((server.serial ^ mix(boot.outages), tls))
    }

    /// Needed whenever the faults, the config or the version change.
    pub fn apply_faults(&mut self, faults: &Faults) {
        if let Some(boot) = &mut self.boot {
            let failures = faults.failures(&self.hardware, boot);
            boot.outages += u64::from(failures.cut_off && !boot.failures.cut_off);
            boot.failures = failures;
            // A pod that was started with other settings goes on as it was, until the kubelet
            // replaces it.
            let StaticPod {
                config_version,
                running,
            } = &mut boot.static_pods[0];
            if let Some(server) = running
                .as_mut()
                .filter(|server| server.config_version == *config_version)
            {
                server.crashes = failures.api_server;
                server.ready &= !server.crashes;
            }
        }
    }
}
