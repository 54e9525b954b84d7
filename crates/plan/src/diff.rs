//! All that differs on one running node: its image, its config and its VM's hardware.

use kedge_machineconfig::{Config, Effect, KubeComponent, Schematic};
use kedge_model::{
    Claim, Cluster, Field, Image, Impact, Minor, NodeSpec, RestartKind, Stage, TalosState,
};

use crate::guest::VmDiff;
use crate::node::ManagedNode;
use crate::view::ClusterView;
use crate::{disk_growth, versions};

pub struct NodeDiff<'a> {
    pub spec: &'a NodeSpec,
    pub node: ManagedNode<'a>,
    /// What it should run, whether or not it does. None if it does not answer.
    pub wanted_image: Option<Image>,
    /// The same, if it runs another.
    pub pending_image: Option<Image>,
    pub config: Option<ConfigDiff>,
    /// Of a config that needs a reboot, the part that does not, if that could cut the node off. It
    /// is tried first.
    pub network_trial: Option<ConfigDiff>,
    /// None for bare metal.
    pub vm_diff: Option<VmDiff<'a>>,
    /// What takes a power cycle.
    pub hardware: Vec<Field>,
    /// A grown disk, which takes any reboot.
    pub disk_growth: Option<Field>,
    /// The cloud-init settings that the guest has booted with.
    pub cloud_init: String,
    /// It has booted since the last attempt to make it.
    pub rebooted: bool,
    /// What a chore has yet to do to it.
    pub chore_restart: Option<RestartKind>,
}

pub struct ConfigDiff {
    pub wanted: Config,
    pub effect: Effect,
    pub fields: Vec<Field>,
    /// Disruptive if it restarts the kubelet or a control-plane pod, or could cut the node off.
    pub impact: Impact,
    /// Only the installer's name changes, which nothing reads before the next install.
    pub is_inert: bool,
}

impl ConfigDiff {
    /// `talos` is the release that the node runs.
    pub fn between(wanted: Config, live: &Config, talos: Minor) -> Self {
        let differences = wanted.diff(live, talos);
        let effect = differences
            .iter()
            .map(|difference| difference.effect)
            .max()
            .unwrap_or(Effect::Immediate);
        let is_disruptive = differences
            .iter()
            .any(|difference| difference.is_disruptive);
        let impact = if is_disruptive {
            Impact::Disruptive
        } else {
            Impact::Safe
        };
        let is_inert = live.installer_image().is_some_and(|installer| {
            differences.is_empty() || wanted.with_installer_image(&installer) == *live
        });
        let fields = differences.into_iter().map(|found| Field {
            name: found.path,
            old: found.live,
            new: found.wanted,
        });
        Self {
            wanted,
            effect,
            fields: fields.collect(),
            impact,
            is_inert,
        }
    }

    fn network_part(&self, talos: &TalosState) -> Option<Self> {
        if self.effect != Effect::Reboot {
            return None;
        }
        let live = &talos.config.parsed;
        let minor = talos.image.version.minor();
        let mut part = Self::between(self.wanted.without_reboot(live, minor), live, minor);
        // Only the whole config knows which of its values are secret.
        let names: Vec<_> = part.fields.iter().map(|field| &field.name).collect();
        part.fields = self
            .fields
            .iter()
            .filter(|field| names.contains(&&field.name))
            .cloned()
            .collect();
        (part.effect == Effect::Network).then_some(part)
    }
}

impl<'a> NodeDiff<'a> {
    pub fn of(view: &ClusterView<'a>, spec: &'a NodeSpec, node: ManagedNode<'a>) -> Self {
        let mut diff = Self {
            chore_restart: None,
            spec,
            node,
            wanted_image: None,
            pending_image: None,
            config: None,
            network_trial: None,
            vm_diff: view.vm_diff(spec, &node),
            hardware: Vec::new(),
            disk_growth: None,
            cloud_init: node.mark.cloud_init.clone(),
            rebooted: false,
        };
        if let Some(talos) = node.talos() {
            diff.note_reboot(talos);
            diff.compare_image(view.cluster, talos);
            if node.mark.contract == view.cluster.contract {
                diff.config = diff.compare_config(view, talos);
                diff.network_trial = diff
                    .config
                    .as_ref()
                    .and_then(|config| config.network_part(talos));
            }
        }
        diff.compare_hardware();
        diff
    }

    /// With nothing of what Git wants.
    pub fn for_chore(&self, restart: Option<RestartKind>) -> Self {
        Self {
            wanted_image: None,
            pending_image: None,
            config: None,
            network_trial: None,
            hardware: Vec::new(),
            disk_growth: None,
            cloud_init: self.cloud_init.clone(),
            chore_restart: restart,
            ..*self
        }
    }

    fn note_reboot(&mut self, talos: &TalosState) {
        let Some(Claim {
            attempt: Some(attempt),
            ..
        }) = &self.node.mark.claim
        else {
            return;
        };
        self.rebooted = attempt.kind != RestartKind::Install
            && attempt.boot_id.as_ref() != Some(&talos.boot_id);
        if let Some(brought_in) = &attempt.cloud_init
            && self.rebooted
        {
            self.cloud_init = brought_in.clone();
        }
    }

    fn compare_image(&mut self, cluster: &Cluster, talos: &TalosState) {
        let wanted = match versions::check_talos_upgrade(cluster, self.spec, &self.node) {
            Ok(()) => versions::wanted_image(cluster, self.spec, &talos.image),
            Err(_) => talos.image.clone(),
        };
        let runs_it = match talos.image.schematic {
            // A node lists its schematic only some way into its boot.
            None if talos.stage != Stage::Running => talos.image.version == wanted.version,
            _ => talos.image.satisfies(&wanted),
        };
        if !runs_it {
            self.pending_image = Some(wanted.clone());
        }
        self.wanted_image = Some(wanted);
    }

    fn compare_hardware(&mut self) {
        let Some(vm_diff) = self.vm_diff.filter(|vm_diff| vm_diff.vm.running) else {
            return;
        };
        self.hardware = vm_diff.hardware(&self.cloud_init).fields;
        self.disk_growth = disk_growth::reboot_reason(&vm_diff, &self.node);
        if let Some(kube) = self.node.kube
            && self.node.is_misnamed
            && self.spec.config.static_hostname().is_none()
        {
            self.hardware
                .push(Field::new("host name", Some(&kube.name), &self.spec.name));
        }
    }

    fn compare_config(&self, view: &ClusterView, talos: &TalosState) -> Option<ConfigDiff> {
        if talos.config.digest == self.spec.config_digest && talos.staged.is_none() {
            return None;
        }
        let live = &talos.config.parsed;
        let minor = talos.image.version.minor();
        let installer = self
            .running_installer(view, talos)
            .or_else(|| live.installer_image());
        let between = |wanted: &Config, live: &Config| {
            ConfigDiff::between(at_versions_of(wanted, live, installer.clone()), live, minor)
        };
        let mut config = between(&self.spec.config, live);
        if config.effect == Effect::Reboot {
            config = as_formerly_read(&self.spec.config, live, minor, between).unwrap_or(config);
        }
        if let Some(staged) = &talos.staged
            && config.fields.is_empty()
        {
            let paths: Vec<_> = config
                .wanted
                .diff(&staged.parsed, minor)
                .into_iter()
                .map(|found| found.path)
                .collect();
            config.fields.push(Field::removed(
                "config staged for the next boot",
                paths.join(", "),
            ));
        }
        (!config.fields.is_empty()).then_some(config)
    }

    /// The installer of the image that the node runs, if its config is to be made to name that.
    fn running_installer(&self, view: &ClusterView, talos: &TalosState) -> Option<String> {
        let named = talos.config.parsed.installer_image();
        let is_upgraded = self.pending_image.is_none() && view.upgrade_order.is_some();
        let is_as_adopted = self.node.mark.adopted.as_ref().is_some_and(|adopted| {
            adopted.image.version == talos.image.version
                && talos
                    .image
                    .schematic
                    .as_ref()
                    .is_none_or(|id| adopted.image.schematic.as_ref() == Some(id))
                && named.as_ref() == Some(&adopted.installer)
        });
        if !is_upgraded
            || is_as_adopted
            || view.cluster.policy.external_upgrades
            || named == self.spec.config.installer_image()
        {
            return None;
        }
        let schematic = match &talos.image.schematic {
            Some(id) => id.clone(),
            None if talos.stage == Stage::Running => Schematic::default().id(),
            None => return None,
        };
        Some(
            view.cluster
                .factory
                .installer(self.spec.build, &schematic, &talos.image.version),
        )
    }

    pub fn needs_power_cycle(&self) -> bool {
        !self.hardware.is_empty() || self.chore_restart == Some(RestartKind::PowerCycle)
    }

    pub fn config_for_reboot(&self) -> Option<&Config> {
        self.config
            .as_ref()
            .filter(|config| config.effect == Effect::Reboot)
            .map(|config| &config.wanted)
    }

    /// What can be applied to the node while it runs.
    pub fn config_without_reboot(&self) -> Option<&ConfigDiff> {
        self.config
            .as_ref()
            .filter(|config| config.effect != Effect::Reboot)
            .or(self.network_trial.as_ref())
    }

    pub fn needs_reboot(&self) -> bool {
        self.pending_image.is_some()
            || self.needs_power_cycle()
            || self.disk_growth.is_some()
            || self.config_for_reboot().is_some()
    }

    /// What the node's turn in the rollout changes.
    pub fn roll_fields(&self) -> Vec<Field> {
        let mut fields = Vec::new();
        if let (Some(TalosState { image: running, .. }), Some(wanted)) =
            (self.node.talos(), &self.pending_image)
        {
            if running.version != wanted.version {
                fields.push(Field::new("talos", Some(&running.version), &wanted.version));
            }
            if let Some(id) = &wanted.schematic
                && running.schematic != wanted.schematic
            {
                let short = |id: &String| format!("{id:.12}");
                fields.push(Field::new(
                    "schematic",
                    running.schematic.as_ref().map(short),
                    short(id),
                ));
            }
        }
        fields.extend(self.hardware.iter().cloned());
        fields.extend(self.disk_growth.clone());
        if let Some(config) = &self.config
            && (config.effect == Effect::Reboot || self.node.mark.claim.is_some())
        {
            fields.extend(config.fields.iter().cloned());
        }
        fields
    }
}

/// The difference without the reboot, if only kedge's corrected reading of a file asks for one.
fn as_formerly_read(
    wanted: &Config,
    live: &Config,
    talos: Minor,
    between: impl Fn(&Config, &Config) -> ConfigDiff,
) -> Option<ConfigDiff> {
    if let Some(former) = live.former() {
        // No config can be written without changing what the node's own was misread as.
        let unchanged = between(wanted.former().unwrap_or(wanted), former);
        return unchanged.fields.is_empty().then_some(unchanged);
    }
    let config = between(&wanted.with_former_boot_settings(talos)?, live);
    (config.effect != Effect::Reboot).then_some(config)
}

/// Git's config with the Kubernetes versions of the live one, and this installer. Those are their
/// own upgrades' to change, so that a new config neither undoes nor outruns an upgrade.
pub fn at_versions_of(wanted: &Config, live: &Config, installer: Option<String>) -> Config {
    let mut wanted = wanted.clone();
    for component in KubeComponent::ALL {
        if let (Some(running), Some(own)) = (
            live.component_version(component),
            wanted.component_version(component),
        ) && running != own
        {
            wanted = wanted.with_component_version(component, &running);
        }
    }
    match installer {
        Some(installer) if wanted.installer_image().as_ref() != Some(&installer) => {
            wanted.with_installer_image(&installer)
        }
        _ => wanted,
    }
}
