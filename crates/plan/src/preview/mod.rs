//! What a merge would do, judged from two commits alone, as if the site were equal to the first.

mod base;
mod components;
mod moves;
mod refusals;

use std::collections::{BTreeMap, BTreeSet};

use base::Built;

use super::diff::{self, ConfigDiff};
use super::guest::{dropped, settings};
use super::shared;
use kedge_base::problem::Problem;
use kedge_machineconfig::Effect;
use kedge_model::{
    Action, Cause, Change, Cluster, Desired, Field, FindingKind, Impact, Manage, NodeSpec, Object,
    Plan, Properties, ProxmoxSpec, Queued, Rule, Scope, Settings, VmSpec,
};

pub fn preview(base: &Desired, head: &Desired) -> Vec<(Scope, Plan)> {
    let built: BTreeMap<_, _> = head
        .proxmox
        .iter()
        .map(|(name, new)| (name, Built::on(base, new)))
        .collect();
    let mut plans = Vec::new();
    for (name, new) in &head.proxmox {
        let mut preview = Preview::default();
        refusals::of_proxmox(head, new, &built[name], &mut preview.0);
        preview.shared(built[name].proxmox, new);
        preview.maintenance(head, built[name].proxmox, new, None);
        plans.push((Scope::Proxmox(name.clone()), preview.0));
    }
    let names: BTreeSet<_> = base.clusters.keys().chain(head.clusters.keys()).collect();
    for name in names {
        let mut preview = Preview::default();
        let old = base.clusters.get(name);
        if let Some(new) = head.clusters.get(name) {
            let built = new.proxmox.as_ref().map(|proxmox| &built[&proxmox.name]);
            refusals::of_cluster(base, head, new, built, &mut preview.0);
            // A renamed cluster is refused, and not made anew.
            if old.is_some() || !preview.0.has_errors() {
                preview.cluster(old, new);
            }
            if let Some((settings, built)) =
                new.proxmox.as_ref().zip(built).filter(|_| old.is_some())
            {
                preview.maintenance(head, built.proxmox, settings, Some(new));
            }
        } else {
            let problem = Problem::new(
                "its file is deleted, which leaves its VMs running, with nobody to look after them",
            );
            preview
                .0
                .find(FindingKind::Notice, Object::Cluster(name.clone()), problem);
        }
        plans.push((Scope::Cluster(name.clone()), preview.0));
    }
    plans
}

#[derive(Default)]
struct Preview(Plan);

impl Preview {
    fn change(&mut self, object: Object, action: Action, impact: Impact, fields: Vec<Field>) {
        if !fields.is_empty() {
            let change = Change::new(
                object,
                action,
                impact,
                fields,
                Err(Queued::NotMerged.into()),
            );
            self.0.changes.push(change.caused_by(Cause::Commit));
        }
    }

    fn shared(&mut self, old: Option<&ProxmoxSpec>, new: &ProxmoxSpec) {
        let fields = shared::sdn_fields(&new.sdn, |id| old?.sdn.0.get(id));
        let is_in_use = old.is_some_and(|old| !old.sdn.0.is_empty());
        self.change(
            Object::Sdn,
            Action::Update,
            if is_in_use {
                Impact::Disruptive
            } else {
                Impact::Safe
            },
            fields,
        );
        for (name, pool) in new
            .ceph_pools
            .iter()
            .filter(|(name, _)| old.is_none_or(|old| !old.ceph_pools.contains_key(*name)))
        {
            self.change(
                Object::CephPool(name.clone()),
                Action::Create,
                Impact::Safe,
                shared::ceph_fields(pool),
            );
        }
        let old_vms = || old.iter().flat_map(|old| &old.vms);
        for guest in &new.vms {
            match old_vms().find(|before| before.vmid == guest.vmid || before.name == guest.name) {
                // A new name or id is refused.
                Some(before) if (before.vmid, &before.name) != (guest.vmid, &guest.name) => {}
                Some(before) => {
                    let cycle = self.guest(before, guest);
                    self.change(guest.object(), Action::Roll, Impact::Disruptive, cycle);
                    let [old, new] = [before, guest]
                        .map(|it| it.user_data.as_ref().map(|data| data.once.clone()));
                    let name = "user data, once someone runs `kedge replace`".into();
                    let fields = Vec::from_iter((old != new).then_some(Field { name, old, new }));
                    self.change(guest.object(), Action::Replace, Impact::Destructive, fields);
                }
                None => self.change(
                    guest.object(),
                    Action::Create,
                    Impact::Safe,
                    vec![host(guest)],
                ),
            }
        }
        for gone in old_vms().filter(|old| {
            !new.vms
                .iter()
                .any(|guest| guest.vmid == old.vmid || guest.name == old.name)
        }) {
            self.change(
                gone.object(),
                Action::Remove,
                Impact::Destructive,
                vec![Field::removed("storage", &gone.storage)],
            );
        }
        self.rules(old.map_or(&[], |old| &old.rules), &new.rules);
    }

    fn rules(&mut self, old: &[Rule], new: &[Rule]) {
        let shown = |rule: &Rule| format!("{}: {:?}", rule.affinity, Vec::from_iter(&rule.members));
        let named =
            |rules: &[Rule], name: &str| rules.iter().find(|rule| rule.name == name).map(shown);
        for name in old
            .iter()
            .chain(new)
            .map(|rule| &rule.name)
            .collect::<BTreeSet<_>>()
        {
            let field = Field {
                name: "rule".into(),
                old: named(old, name),
                new: named(new, name),
            };
            let action = match (&field.old, &field.new) {
                (None, _) => Action::Create,
                (_, None) => Action::Remove,
                _ => Action::Update,
            };
            if field.old != field.new {
                self.change(
                    Object::HaRule(name.clone()),
                    action,
                    Impact::Safe,
                    vec![field],
                );
            }
        }
    }

    /// Lists what applies at once, and gives what takes a power cycle.
    fn guest(&mut self, old: &VmSpec, new: &VmSpec) -> Vec<Field> {
        // A storage is no setting that takes a power cycle.
        let old = &self.disk_moves(old, new);
        let is_secret = old.is_secret || new.is_secret;
        let shown = |fields: Vec<Field>| {
            fields
                .into_iter()
                .map(|it| settings::redacted_if(is_secret, it))
                .collect()
        };
        let mut immediate = settings_changed(settings::immediate(old), settings::immediate(new));
        immediate.extend(settings_changed(
            settings::volumes(old, true),
            settings::volumes(new, true),
        ));
        let grown = new
            .boot_disk
            .gib
            .filter(|gib| Some(*gib) > old.boot_disk.gib);
        immediate.extend(grown.map(|gib| Field::new("disk", old.boot_disk.gib, gib)));
        if new.pool != old.pool {
            immediate.push(Field {
                name: "pool".into(),
                old: old.pool.clone(),
                new: new.pool.clone(),
            });
        }
        immediate.extend(dropped::foreseen(old, new, true));
        self.change(new.object(), Action::Update, Impact::Safe, shown(immediate));
        let mut cycle = settings_changed(settings::hardware(old), settings::hardware(new));
        cycle.extend(settings_changed(
            settings::volumes(old, false),
            settings::volumes(new, false),
        ));
        cycle.extend(dropped::foreseen(old, new, false));
        cycle.extend(changed(
            "cloud-init",
            settings::cloud_init_text(old),
            settings::cloud_init_text(new),
        ));
        shown(cycle)
    }

    fn cluster(&mut self, old: Option<&Cluster>, new: &Cluster) {
        let old_nodes = || old.iter().flat_map(|old| &old.nodes);
        for node in &new.nodes {
            let role = Field::added("role", node.role);
            match (
                old.zip(old_nodes().find(|before| before.machine_id() == node.machine_id())),
                &node.vm,
            ) {
                (Some(before), _) => self.node(before, (new, node)),
                (None, Some(guest)) => self.change(
                    guest.object(),
                    Action::Create,
                    Impact::Safe,
                    vec![role, host(guest)],
                ),
                (None, None) => {
                    let impact = if node.uuid.is_some() {
                        Impact::Safe
                    } else {
                        Impact::Destructive
                    };
                    self.change(
                        Object::Node(node.name.clone()),
                        Action::Configure,
                        impact,
                        vec![role],
                    );
                }
            }
        }
        self.rules(old.map_or(&[], |old| &old.rules), &new.rules);
        for gone in old_nodes().filter(|before| {
            !new.nodes
                .iter()
                .any(|node| node.machine_id() == before.machine_id())
        }) {
            let fields = vec![Field::removed("role", gone.role)];
            self.change(
                Object::Node(gone.name.clone()),
                Action::Remove,
                Impact::Destructive,
                fields,
            );
        }
        if let Some(old) = old {
            self.cluster_wide(old, new);
        }
        for component in &new.components {
            self.component(
                old.and_then(|old| old.component(&component.name)),
                component,
            );
        }
        for gone in old
            .iter()
            .flat_map(|old| &old.components)
            .filter(|it| new.component(&it.name).is_none())
        {
            let impact = if gone.manage == Manage::Once {
                Impact::Safe
            } else {
                Impact::Destructive
            };
            self.change(
                Object::Component(gone.name.clone()),
                Action::Remove,
                impact,
                vec![Field::removed("namespace", &gone.namespace)],
            );
        }
    }

    fn cluster_wide(&mut self, old: &Cluster, new: &Cluster) {
        let object = Object::Cluster(new.name.clone());
        let has_ha = |cluster: &Cluster| cluster.guests().any(|guest| guest.ha);
        if !new.policy.external_upgrades {
            self.change(
                Object::Kubernetes,
                Action::Upgrade,
                Impact::Disruptive,
                changed("version", &old.kubernetes, &new.kubernetes),
            );
        }
        self.change(
            object.clone(),
            Action::Update,
            Impact::Disruptive,
            changed("contract", old.contract, new.contract),
        );
        self.change(
            object,
            Action::Update,
            Impact::Safe,
            changed("ha", has_ha(old), has_ha(new)),
        );
    }

    fn node(&mut self, (old, before): (&Cluster, &NodeSpec), (new, node): (&Cluster, &NodeSpec)) {
        let object = Object::Node(node.name.clone());
        let mut roll = Vec::new();
        if !new.policy.external_upgrades {
            roll.extend(changed("talos", &old.talos, &new.talos));
            let short = |node: &NodeSpec| {
                node.schematic
                    .as_ref()
                    .map(|schematic| format!("{:.12}", schematic.id))
            };
            if let Some(id) = short(node)
                && short(node) != short(before)
            {
                roll.push(Field::new("schematic", short(before), id));
            }
        }
        if let Some((before, guest)) = before.vm.as_ref().zip(node.vm.as_ref()) {
            roll.extend(self.guest(before, guest));
        }

        let wanted = diff::at_versions_of(
            &node.config,
            &before.config,
            before.config.installer_image(),
        );
        let config = ConfigDiff::between(wanted, &before.config, old.talos.minor());
        if config.effect == Effect::Reboot {
            roll.extend(config.fields);
        } else {
            self.change(object.clone(), Action::Update, config.impact, config.fields);
        }
        self.change(object, Action::Roll, Impact::Disruptive, roll);
    }
}

fn host(guest: &VmSpec) -> Field {
    Field::added("host", guest.host.as_deref().unwrap_or("chosen by kedge"))
}

fn changed<T: PartialEq + ToString>(name: &str, old: T, new: T) -> Vec<Field> {
    Vec::from_iter((old != new).then(|| Field::new(name, Some(old), new)))
}

/// The keys that `new` declares otherwise.
fn settings_changed(old: Settings, new: Settings) -> Vec<Field> {
    let shown = |key, value: &Properties| settings::shown(key, &value.to_string());
    let differing = new
        .iter()
        .filter(|(key, value)| old.get(*key) != Some(value));
    differing
        .map(|(key, value)| {
            Field::new(
                key,
                old.get(key).map(|old| shown(key, old)),
                shown(key, value),
            )
        })
        .collect()
}
