//! A person at the keyboard. Nothing here is counted as a call, or blamed by the referee.
//!
//! Nodes are named by their VM's host name, and clusters by the name in their config.

use serde_json::{Value, json};

use super::Guests;
use crate::hardware::{Cause, DiskId};
use crate::kubernetes::store::{NODES, Store};
use crate::talos::cluster::ClusterId;
use kedge_base::Time;
use kedge_sys::wire::machine::ApplyConfigurationRequest;
use kedge_sys::wire::machine::apply_configuration_request::Mode;

impl Guests {
    pub fn person_applies(
        &mut self,
        node: &str,
        config: &[u8],
        mode: Mode,
        now: Time,
    ) -> Result<(), String> {
        self.catch_up(now);
        let request = ApplyConfigurationRequest {
            data: config.to_vec(),
            mode: mode.into(),
            ..Default::default()
        };
        let outcome = self.apply_configuration(self.answering_node(node)?, &request, Cause::Fault);
        self.settle();
        outcome
            .map(drop)
            .map_err(|status| status.message().to_owned())
    }

    pub fn person_reboots(&mut self, node: &str, now: Time) -> Result<(), String> {
        self.catch_up(now);
        self.reboot(self.answering_node(node)?, Cause::Fault);
        self.settle();
        Ok(())
    }

    /// Cordons a node, or with `false` uncordons it.
    pub fn person_cordons(&mut self, node: &str, cordon: bool, now: Time) -> Result<(), String> {
        self.catch_up(now);
        let machine = self
            .machines
            .values()
            .find(|machine| machine.hardware.hostname == node);
        let found = machine.and_then(|machine| Some((machine.cluster()?, machine.node_name())));
        let (cluster, name) = found.ok_or_else(|| format!("{node} is in no cluster"))?;
        let store = self.store_mut(cluster)?;
        let was_cordoned = store
            .node(&name)
            .ok_or_else(|| format!("{node} has no Node object"))?
            .parsed
            .unschedulable;
        store.amend(
            NODES,
            "",
            &name,
            &json!({"spec": {"unschedulable": cordon.then_some(true)}}),
        );
        // Cordoning a cordoned node leaves no trace that anybody could respect.
        if cordon != was_cordoned {
            self.referee.note_persons_cordon(cluster, &name, cordon);
        }
        self.settle();
        Ok(())
    }

    /// Creates or replaces any object, with its status. An unknown kind becomes known, as if its
    /// CRD were there.
    pub fn person_puts(&mut self, cluster: &str, object: Value, now: Time) -> Result<(), String> {
        self.catch_up(now);
        let store = self.store_mut(self.cluster_named(cluster)?)?;
        let kind = store
            .learn_type_of(&object)
            .ok_or("an object needs apiVersion, kind and metadata.name")?;
        let (namespace, name) = kind.place_of(&object);
        let is_new = store.get(&kind.resource(), namespace, name).is_none();
        let made = [&*kind.plural, namespace, name].map(String::from);
        store.put(&kind, object, now);
        if is_new {
            self.referee
                .note_persons_object(made.each_ref().map(String::as_str), true);
        }
        self.settle();
        Ok(())
    }

    /// Deletes an object at once. `namespace` is empty for a kind that has none.
    pub fn person_deletes(
        &mut self,
        cluster: &str,
        kind: &str,
        namespace: &str,
        name: &str,
        now: Time,
    ) -> Result<(), String> {
        self.catch_up(now);
        let store = self.store_mut(self.cluster_named(cluster)?)?;
        let known = store.types().find(|known| known.kind == kind).cloned();
        let removed = known
            .as_ref()
            .and_then(|known| store.remove(&known.resource(), namespace, name));
        if let Some(known) = &known {
            self.referee
                .note_persons_object([&known.plural, namespace, name], false);
        }
        self.settle();
        removed
            .map(drop)
            .ok_or_else(|| format!("there is no {kind} {name}"))
    }

    /// Every object of a kind in a cluster.
    pub fn objects(&self, cluster: &str, kind: &str) -> Vec<Value> {
        let etcd_cluster = self
            .cluster_named(cluster)
            .ok()
            .and_then(|id| self.clusters[&id].etcd_cluster());
        let Some(store) = etcd_cluster.map(|etcd_cluster| &etcd_cluster.store) else {
            return Vec::new();
        };
        let kinds = store.types().filter(|known| known.kind == kind);
        kinds
            .flat_map(|kind| store.all(&kind.resource()))
            .map(|object| object.json.clone())
            .collect()
    }

    fn answering_node(&self, node: &str) -> Result<DiskId, String> {
        let found = self
            .machines
            .values()
            .find(|machine| machine.hardware.hostname == node && machine.apid().is_some());
        found
            .map(|machine| machine.hardware.disk)
            .ok_or_else(|| format!("{node} does not answer"))
    }

    fn cluster_named(&self, name: &str) -> Result<ClusterId, String> {
        let found = self
            .clusters
            .iter()
            .find(|(_, cluster)| cluster.name == name);
        found
            .map(|(id, _)| *id)
            .ok_or_else(|| format!("there is no cluster {name}"))
    }

    fn store_mut(&mut self, cluster: ClusterId) -> Result<&mut Store, String> {
        let etcd_cluster = self
            .clusters
            .get_mut(&cluster)
            .and_then(|cluster| cluster.etcd_cluster_mut());
        etcd_cluster
            .map(|etcd_cluster| &mut etcd_cluster.store)
            .ok_or_else(|| "the cluster has no etcd".to_owned())
    }
}
