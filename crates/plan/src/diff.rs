//! All that differs on one running node: its image, its config and its VM's hardware.

use super::guest::VmDiff;
use super::versions;
use super::view::{ClusterView, ManagedNode};
use kedge_machineconfig::{Config, Effect, KubeComponent, Schematic};
use kedge_model::*;

pub struct NodeDiff<'a> {
    pub node: &'a NodeSpec,
    pub member: ManagedNode<'a>,
    /// What it should run, whether or not it does. None if it does not answer.
    pub wanted_image: Option<Image>,
    pub image: Option<Image>,
    pub config: Option<ConfigDiff>,
    /// Of a config that needs a reboot, the part that does not, if that could cut the node off. It is tried first.
    pub before_reboot: Option<ConfigDiff>,
    /// None for bare metal.
    pub vm_diff: Option<VmDiff<'a>>,
    /// What takes a power cycle.
    pub hardware: Vec<Field>,
    /// The cloud-init settings that the guest has booted with.
    pub cloud_init: String,
    /// It has booted since the last attempt to make it.
    pub rebooted: bool,
}

pub struct ConfigDiff {
    pub wanted: Config,
    pub effect: Effect,
    pub fields: Vec<Field>,
    /// It restarts the kubelet or a control-plane pod, or could cut the node off.
    pub is_disruptive: bool,
    /// Only the installer's name changes, which nothing reads before the next install.
    pub is_inert: bool,
}

impl ConfigDiff {
    fn between(wanted: Config, talos: &TalosState) -> Self {
        let live = &talos.config.parsed;
        let differences = wanted.diff(live, talos.image.version.minor());
        let effect = differences.iter().map(|difference| difference.effect).max().unwrap_or(Effect::Immediate);
        let is_disruptive = differences.iter().any(|difference| difference.is_disruptive);
        let is_inert = live.installer_image().is_some_and(|installer| wanted.with_installer_image(&installer) == *live);
        let fields = differences
            .into_iter()
            .map(|found| Field { name: found.path, old: found.live, new: found.wanted })
            .collect();
        Self { wanted, effect, fields, is_disruptive, is_inert }
    }

    fn network_part(&self, talos: &TalosState) -> Option<Self> {
        if self.effect != Effect::Reboot {
            return None;
        }
        let mut part =
            Self::between(self.wanted.without_reboot(&talos.config.parsed, talos.image.version.minor()), talos);
        // Only the whole config knows which of its values are secret.
        let names: Vec<_> = part.fields.iter().map(|field| &field.name).collect();
        part.fields = self.fields.iter().filter(|field| names.contains(&&field.name)).cloned().collect();
        (part.effect == Effect::Network).then_some(part)
    }
}

impl<'a> NodeDiff<'a> {
    pub fn of(view: &ClusterView<'a>, node: &'a NodeSpec, member: ManagedNode<'a>) -> Self {
        let (cluster, talos) = (view.cluster, member.talos());
        let attempt = member
            .mark
            .claim
            .as_ref()
            .and_then(|claim| claim.attempt.as_ref())
            .filter(|attempt| attempt.kind != RestartKind::Install);
        let rebooted =
            attempt.zip(talos).is_some_and(|(attempt, talos)| attempt.boot_id.as_ref() != Some(&talos.boot_id));
        let brought_in = attempt.filter(|_| rebooted).and_then(|attempt| attempt.cloud_init.as_ref());
        let cloud_init = brought_in.unwrap_or(&member.mark.cloud_init).clone();
        let (vm_diff, mut hardware) = (view.vm_diff(node, &member), Vec::new());
        if let Some(vm_diff) = vm_diff.filter(|vm_diff| vm_diff.vm.running) {
            hardware = vm_diff.hardware(&cloud_init).fields;
            let misnamed = member.kube.filter(|_| member.is_misnamed && node.config.static_hostname().is_none());
            hardware.extend(misnamed.map(|kube| Field::new("host name", Some(&kube.name), &node.name)));
        }
        let reachable = talos.map(|talos| match versions::talos_refusal(cluster, &member) {
            Some(_) => talos.image.clone(),
            None => versions::wanted_image(cluster, node, &talos.image),
        });
        // A node lists its schematic only some way into its boot.
        let lacks = |talos: &TalosState, wanted: &Image| match talos.image.schematic {
            None if talos.stage != Stage::Running => talos.image.version != wanted.version,
            _ => !talos.image.satisfies(wanted),
        };
        let image = reachable.clone().filter(|wanted| talos.is_some_and(|talos| lacks(talos, wanted)));
        let is_on_course = image.is_none() && view.upgrade_order != versions::UpgradeOrder::Refused;
        let config = talos
            .filter(|_| member.mark.contract == cluster.contract)
            .and_then(|talos| config(view, node, (talos, member.mark), is_on_course));
        let before_reboot = config.as_ref().zip(talos).and_then(|(config, talos)| config.network_part(talos));
        Self {
            node,
            member,
            wanted_image: reachable,
            image,
            config,
            before_reboot,
            vm_diff,
            hardware,
            cloud_init,
            rebooted,
        }
    }

    pub fn needs_power_cycle(&self) -> bool {
        !self.hardware.is_empty()
    }

    pub fn config_for_reboot(&self) -> Option<&Config> {
        self.config.as_ref().filter(|config| config.effect == Effect::Reboot).map(|config| &config.wanted)
    }

    /// What can be applied to the node while it runs.
    pub fn config_without_reboot(&self) -> Option<&ConfigDiff> {
        self.config.as_ref().filter(|config| config.effect != Effect::Reboot).or(self.before_reboot.as_ref())
    }

    pub fn needs_reboot(&self) -> bool {
        self.image.is_some() || self.needs_power_cycle() || self.config_for_reboot().is_some()
    }

    /// What the node's turn in the rollout changes.
    pub fn roll_fields(&self) -> Vec<Field> {
        let mut fields = Vec::new();
        if let Some((running, wanted)) = self.member.talos().map(|talos| &talos.image).zip(self.image.as_ref()) {
            let short = |id: &String| format!("{id:.12}");
            fields.extend(
                (running.version != wanted.version)
                    .then(|| Field::new("talos", Some(&running.version), &wanted.version)),
            );
            let schematic = wanted.schematic.as_ref().filter(|_| running.schematic != wanted.schematic);
            fields
                .extend(schematic.map(|id| Field::new("schematic", running.schematic.as_ref().map(short), short(id))));
        }
        fields.extend(self.hardware.iter().cloned());
        let config =
            self.config.iter().filter(|config| config.effect == Effect::Reboot || self.member.mark.claim.is_some());
        fields.extend(config.flat_map(|config| config.fields.iter().cloned()));
        fields
    }
}

/// Git's config at the rollouts' present step, so that correcting drift neither undoes nor outruns an upgrade.
fn config(
    view: &ClusterView,
    node: &NodeSpec,
    (talos, mark): (&TalosState, &Mark),
    is_on_course: bool,
) -> Option<ConfigDiff> {
    let (cluster, live) = (view.cluster, &talos.config.parsed);
    if talos.config.digest == node.config_digest && talos.staged.is_none() {
        return None;
    }
    let mut wanted = node.config.clone();
    for component in KubeComponent::ALL {
        if let Some(version) = live
            .component_version(component)
            .filter(|live| wanted.component_version(component).is_some_and(|own| own != *live))
        {
            wanted = wanted.with_component_version(component, &version);
        }
    }
    let schematic =
        talos.image.schematic.clone().or_else(|| (talos.stage == Stage::Running).then(|| Schematic::default().id()));
    let running = schematic.filter(|_| is_on_course && !cluster.policy.external_upgrades);
    let is_as_adopted = |adopted: &Adopted| {
        adopted.image.version == talos.image.version
            && talos.image.schematic.as_ref().is_none_or(|id| adopted.image.schematic.as_ref() == Some(id))
            && live.installer_image().as_ref() == Some(&adopted.installer)
    };
    let running = running.filter(|_| live.installer_image() != node.config.installer_image());
    let running = running.filter(|_| !mark.adopted.as_ref().is_some_and(is_as_adopted));
    let installer = running
        .map(|id| cluster.factory.installer(node.build, &id, &talos.image.version))
        .or_else(|| live.installer_image());
    if let Some(installer) = installer.filter(|installer| wanted.installer_image().as_ref() != Some(installer)) {
        wanted = wanted.with_installer_image(&installer);
    }
    let mut config = ConfigDiff::between(wanted, talos);
    if let Some(staged) = talos.staged.as_ref().filter(|_| config.fields.is_empty()) {
        let differences = config.wanted.diff(&staged.parsed, talos.image.version.minor());
        let paths: Vec<_> = differences.into_iter().map(|found| found.path).collect();
        config.fields.push(Field::removed("config staged for the next boot", paths.join(", ")));
    }
    (!config.fields.is_empty()).then_some(config)
}
