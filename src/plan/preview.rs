//! What a merge would do, judged from two commits alone, as if the site were equal to the first.

use super::components::fields;
use super::{identity, settings, versions};
use crate::machineconfig::{Effect, KubeComponent};
use crate::model::*;
use crate::problem::Problem;

pub fn preview(base: &Desired, head: &Desired) -> Vec<(Scope, Plan)> {
    let names: std::collections::BTreeSet<_> = base.clusters.keys().chain(head.clusters.keys()).collect();
    let plan = |name: &String| {
        let mut preview = Preview::default();
        match (base.clusters.get(name), head.clusters.get(name)) {
            (old, Some(new)) => preview.cluster(old, new),
            (_, None) => {
                let problem =
                    Problem::new("its file is deleted, which leaves its VMs running, with nobody to look after them");
                preview.0.find(FindingKind::Notice, Object::Cluster(name.clone()), problem);
            }
        }
        (Scope::Cluster(name.clone()), preview.0)
    };
    names.into_iter().map(plan).collect()
}

#[derive(Default)]
struct Preview(Plan);

impl Preview {
    fn change(&mut self, object: Object, action: Action, impact: Impact, fields: Vec<Field>) {
        if !fields.is_empty() {
            let change = Change::safe(object, action, fields, Blocker::Turn.because("it is not merged"));
            self.0.changes.push(Change { impact, cause: Cause::Commit, ..change });
        }
    }

    fn cluster(&mut self, old: Option<&Cluster>, new: &Cluster) {
        let old_nodes = || old.iter().flat_map(|old| &old.nodes);
        for node in &new.nodes {
            match old.zip(old_nodes().find(|before| before.vmid == node.vmid)) {
                Some(before) => self.node(before, (new, node)),
                None => {
                    let fields = vec![Field::added("role", node.role), Field::added("host", &node.host)];
                    self.change(node.vm_object(), Action::Create, Impact::Safe, fields);
                }
            }
        }
        for gone in old_nodes().filter(|before| !new.nodes.iter().any(|node| node.vmid == before.vmid)) {
            let fields = vec![Field::removed("role", gone.role)];
            self.change(Object::Node(gone.name.clone()), Action::Remove, Impact::Destructive, fields);
        }
        if let Some(old) = old {
            self.whole(old, new);
        }
        for component in &new.components {
            self.component(old.and_then(|old| old.component(&component.name)), component);
        }
        for gone in old.iter().flat_map(|old| &old.components).filter(|it| new.component(&it.name).is_none()) {
            let impact = if gone.manage == Manage::Once { Impact::Safe } else { Impact::Destructive };
            self.change(
                Object::Component(gone.name.clone()),
                Action::Remove,
                impact,
                vec![Field::removed("namespace", &gone.namespace)],
            );
        }
    }

    fn whole(&mut self, old: &Cluster, new: &Cluster) {
        let whole = Object::Cluster(new.name.clone());
        let mut refusals = identity::between(old, new);
        if !new.policy.external_upgrades {
            let (talos, kubernetes) =
                ([&old.talos, &new.talos].map(Version::minor), [&old.kubernetes, &new.kubernetes].map(Version::minor));
            refusals.extend(versions::talos_step(talos).map(|problem| (whole.clone(), problem)));
            let refusal = versions::kubernetes_step(kubernetes).or_else(|| versions::pair_step(talos, kubernetes));
            let refusal = refusal.or_else(|| versions::removed_setting(new).filter(|_| kubernetes[1] > kubernetes[0]));
            refusals.extend(refusal.map(|problem| (Object::Kubernetes, problem)));
            self.change(
                Object::Kubernetes,
                Action::Upgrade,
                Impact::Disruptive,
                changed("version", &old.kubernetes, &new.kubernetes),
            );
        }
        refusals.into_iter().for_each(|(object, problem)| self.0.find(FindingKind::Refused, object, problem));
        self.change(whole.clone(), Action::Update, Impact::Disruptive, changed("contract", old.contract, new.contract));
        self.change(whole, Action::Update, Impact::Safe, changed("ha", old.ha, new.ha));
    }

    fn node(&mut self, (old, before): (&Cluster, &Node), (new, node): (&Cluster, &Node)) {
        let object = Object::Node(node.name.clone());
        let mut roll = Vec::new();
        if !new.policy.external_upgrades {
            roll.extend(changed("talos", &old.talos, &new.talos));
            let short = |node: &Node| node.schematic.as_ref().map(|schematic| format!("{:.12}", schematic.id));
            roll.extend(
                short(node)
                    .filter(|id| Some(id) != short(before).as_ref())
                    .map(|id| Field::new("schematic", short(before), id)),
            );
        }
        roll.extend(settings_changed(settings::hardware(old, before), settings::hardware(new, node)));
        roll.extend(changed(
            "cloud-init",
            settings::cloud_init_text(old, before),
            settings::cloud_init_text(new, node),
        ));

        // The versions and the installer image are their own upgrades' to change.
        let mut config = node.config.clone();
        for component in KubeComponent::ALL {
            if let Some(version) = before.config.component_version(component) {
                config = config.with_component_version(component, &version);
            }
        }
        let config =
            before.config.installer_image().iter().fold(config, |config, image| config.with_installer_image(image));
        let differences = config.diff(&before.config, old.talos.minor());
        let needs_reboot = differences.iter().any(|difference| difference.effect == Effect::Reboot);
        let fields =
            differences.into_iter().map(|found| Field { name: found.path, old: found.live, new: found.wanted });
        match needs_reboot {
            true => roll.extend(fields),
            false => self.change(object.clone(), Action::Update, Impact::Safe, fields.collect()),
        }
        let mut immediate = settings_changed(settings::immediate(old, before), settings::immediate(new, node));
        immediate.extend(
            node.vm
                .disk_gib
                .filter(|gib| Some(*gib) > before.vm.disk_gib)
                .map(|gib| Field::new("disk", before.vm.disk_gib, gib)),
        );
        self.change(node.vm_object(), Action::Update, Impact::Safe, immediate);
        self.change(object, Action::Roll, Impact::Disruptive, roll);
    }

    fn component(&mut self, old: Option<&Component>, new: &Component) {
        let object = Object::Component(new.name.clone());
        let Some(old) = old else { return self.change(object, Action::Create, Impact::Safe, fields::first(new)) };
        let mut notice = |words: String| self.0.find(FindingKind::Notice, object.clone(), Problem::new(words));
        if new.manage == Manage::Once {
            if old.target != new.target {
                notice("with `manage: once`, this change reaches only a cluster that has yet to install it".into());
            }
            let fields = changed("manage", old.manage, new.manage);
            return self.change(object, Action::Update, Impact::Safe, fields);
        }
        let address = |component: &Component| component.release.as_ref()?.chart.origin.address().map(String::from);
        if let Some((before, after)) = address(old).zip(address(new)).filter(|(before, after)| before != after) {
            notice(format!("from its next upgrade on, its chart comes from {after} and not {before}"));
        }
        let fields = changed("manage", old.manage, new.manage);
        self.change(object.clone(), Action::Update, Impact::Disruptive, fields);
        if old.release.is_some() && old.namespace != new.namespace {
            return self.0.find(FindingKind::Refused, object, super::components::cannot_move(&old.namespace));
        }
        let (mut action, mut impact, mut shown) = (Action::Update, Impact::Safe, Vec::new());
        match (&old.release, &new.release) {
            (Some(before), Some(release)) if before.inputs != release.inputs => {
                (action, impact) = (Action::Upgrade, Impact::Disruptive);
                shown =
                    fields::chart((&before.chart.name, &before.version.to_string(), before.chart.content()), release);
                shown.extend(fields::values(&before.values, release, |path, _| {
                    !before.hidden.iter().any(|it| it.overlaps(path))
                }));
            }
            (None, Some(release)) => {
                shown.push(Field::added("chart", format!("{} {}", release.chart.name, release.version)))
            }
            _ => {}
        }
        for manifest in new.manifests() {
            let Some(before) = old.manifests().find(|before| before.id.is(&manifest.id, true)) else {
                shown.push(Field::added(manifest.id.to_string(), "present"));
                continue;
            };
            let mismatches = Mismatch::between(&before.body, &manifest.body);
            if manifest.id.is_workload() && !mismatches.is_empty() {
                impact = Impact::Disruptive;
            }
            shown.extend(fields::differences(&manifest.id, &mismatches, before.is_secret || manifest.is_secret));
        }
        self.change(object.clone(), action, impact, shown);

        let is_gone = |id: &&ObjectId| !id.is_namespace() && !new.manifests().any(|manifest| manifest.id.is(id, true));
        let release = old
            .release
            .iter()
            .filter(|_| new.release.is_none())
            .map(|release| Field::removed("release", &release.chart.name));
        let objects = old
            .manifests()
            .map(|manifest| &manifest.id)
            .filter(is_gone)
            .map(|id| Field::removed(id.to_string(), "present"));
        self.change(object, Action::Remove, Impact::Destructive, release.chain(objects).collect());
    }
}

fn changed<T: PartialEq + ToString>(name: &str, old: T, new: T) -> Vec<Field> {
    Vec::from_iter((old != new).then(|| Field::new(name, Some(old), new)))
}

/// A key that Git stops declaring stays as it is.
fn settings_changed(old: Settings, new: Settings) -> Vec<Field> {
    let differing = new.iter().filter(|(key, value)| old.get(*key) != Some(value));
    differing.map(|(key, value)| Field::new(key, old.get(key), value)).collect()
}
