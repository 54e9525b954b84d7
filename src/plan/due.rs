//! All that differs on one running node: its image, its config and its VM's hardware.

use super::facts::{Facts, Member};
use super::guest::Fit;
use super::versions;
use crate::machineconfig::{Config, Effect, KubeComponent, Schematic};
use crate::model::*;

pub struct Due<'a> {
    pub node: &'a Node,
    pub member: Member<'a>,
    /// What it should run, whether or not it does. None if it does not answer.
    pub wanted_image: Option<Image>,
    pub image: Option<Image>,
    pub config: Option<DueConfig>,
    /// None for bare metal.
    pub fit: Option<Fit<'a>>,
    /// What takes a power cycle.
    pub hardware: Vec<Field>,
    /// The cloud-init settings that the guest has booted with.
    pub cloud_init: String,
    /// It has booted since the last attempt to make it.
    pub rebooted: bool,
}

pub struct DueConfig {
    pub wanted: Config,
    pub effect: Effect,
    pub fields: Vec<Field>,
}

impl<'a> Due<'a> {
    pub fn of(facts: &Facts<'a>, node: &'a Node, member: Member<'a>) -> Self {
        let (cluster, talos) = (facts.cluster, member.talos());
        let attempt = member
            .mark
            .claim
            .as_ref()
            .and_then(|claim| claim.attempt.as_ref())
            .filter(|attempt| attempt.act != Act::Install);
        let rebooted =
            attempt.zip(talos).is_some_and(|(attempt, talos)| attempt.boot_id.as_ref() != Some(&talos.boot_id));
        let brought_in = attempt.filter(|_| rebooted).and_then(|attempt| attempt.cloud_init.as_ref());
        let cloud_init = brought_in.unwrap_or(&member.mark.cloud_init).clone();
        let (fit, mut hardware) = (facts.fit(node, &member), Vec::new());
        if let Some(fit) = fit.filter(|fit| fit.vm.running) {
            hardware = fit.hardware(&cloud_init).fields;
            let misnamed = member.kube.filter(|_| member.is_misnamed && node.config.static_hostname().is_none());
            hardware.extend(misnamed.map(|kube| Field::new("host name", Some(&kube.name), &node.name)));
        }
        let reachable = talos.map(|talos| match versions::talos_refusal(cluster, &member) {
            Some(_) => talos.image.clone(),
            None => versions::wanted_image(cluster, node, &talos.image),
        });
        // A node lists its schematic only some way into its boot.
        let lacks = |talos: &Talos, wanted: &Image| match talos.image.schematic {
            None if talos.stage != "running" => talos.image.version != wanted.version,
            _ => !talos.image.satisfies(wanted),
        };
        let image = reachable.clone().filter(|wanted| talos.is_some_and(|talos| lacks(talos, wanted)));
        let is_on_course = image.is_none() && facts.course != versions::Course::Refused;
        let config = talos
            .filter(|_| member.mark.contract == cluster.contract)
            .and_then(|talos| config(facts, node, (talos, member.mark), is_on_course));
        Self { node, member, wanted_image: reachable, image, config, fit, hardware, cloud_init, rebooted }
    }

    pub fn needs_power_cycle(&self) -> bool {
        !self.hardware.is_empty()
    }

    pub fn config_for_reboot(&self) -> Option<&Config> {
        self.config.as_ref().filter(|config| config.effect == Effect::Reboot).map(|config| &config.wanted)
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
fn config(facts: &Facts, node: &Node, (talos, mark): (&Talos, &Mark), is_on_course: bool) -> Option<DueConfig> {
    let (cluster, live) = (facts.cluster, &talos.config.parsed);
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
        talos.image.schematic.clone().or_else(|| (talos.stage == "running").then(|| Schematic::default().id()));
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
    let differences = wanted.diff(live, talos.image.version.minor());
    let has = |effect| differences.iter().any(|difference| difference.effect == effect);
    let effect = [Effect::Reboot, Effect::Network].into_iter().find(|effect| has(*effect)).unwrap_or(Effect::Immediate);
    let mut fields: Vec<_> =
        differences.into_iter().map(|found| Field { name: found.path, old: found.live, new: found.wanted }).collect();
    if let Some(staged) = talos.staged.as_ref().filter(|_| fields.is_empty()) {
        let paths: Vec<_> =
            wanted.diff(&staged.parsed, talos.image.version.minor()).into_iter().map(|found| found.path).collect();
        fields.push(Field::removed("config staged for the next boot", paths.join(", ")));
    }
    (!fields.is_empty()).then_some(DueConfig { wanted, effect, fields })
}
