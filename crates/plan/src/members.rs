//! Which of etcd's members is a node's.
//!
//! A member advertises its node's lowest address, which with a second NIC is often not the one in
//! Git. So the id that the node reports counts first, then its host name, and its address last.

use std::net::Ipv4Addr;

use kedge_model::{EtcdMember, LocalEtcd, NodeSpec};

use crate::node::ManagedNode;
use crate::view::ClusterView;

impl<'a> ClusterView<'a> {
    pub fn etcd_members(&self) -> &'a [EtcdMember] {
        self.observed.etcd.known().map_or(&[], |etcd| &etcd.members)
    }

    pub fn etcd_member(&self, node: &ManagedNode) -> Option<&'a EtcdMember> {
        if !node.is_control_plane() {
            return None;
        }
        match reported_id(node) {
            Some(id) => self.etcd_members().iter().find(|member| member.id == id),
            None => self.find_member(node.name(), &host_names(node), node.mark.ip),
        }
    }

    /// Also for a node whose VM is gone.
    pub fn etcd_member_of(&self, spec: &NodeSpec) -> Option<&'a EtcdMember> {
        let mut names = declared_names(spec);
        if let Some((_, node)) = self.declared().find(|(own, _)| own.name == spec.name) {
            if reported_id(&node).is_some() {
                return self.etcd_member(&node);
            }
            names.extend(host_names(&node));
        }
        // Not by a lease, since a new VM gets another.
        self.find_member(&spec.name, &names, spec.ip)
    }

    fn find_member(
        &self,
        node: &str,
        names: &[String],
        address: Option<Ipv4Addr>,
    ) -> Option<&'a EtcdMember> {
        let others = self.control_planes().filter(|other| other.name() != node);
        let mut unclaimed = self.etcd_members().iter().filter(|member| {
            !others
                .clone()
                .any(|other| reported_id(&other) == Some(member.id))
        });
        let by_name = unclaimed
            .clone()
            .find(|member| is_one_of(&member.name, names));
        by_name.or_else(|| {
            // A lease may have passed to another control plane.
            unclaimed.find(|member| {
                address.is_some_and(|address| member.addresses.contains(&address))
                    && !others
                        .clone()
                        .any(|other| is_one_of(&member.name, &host_names(&other)))
            })
        })
    }
}

pub fn is_host_name_of(spec: &NodeSpec, name: &str) -> bool {
    is_one_of(name, &declared_names(spec))
}

fn declared_names(spec: &NodeSpec) -> Vec<String> {
    let of_vm = spec
        .vm
        .as_ref()
        .and_then(|guest| guest.settings.get("name"));
    let names = [
        Some(spec.name.clone()),
        of_vm.map(ToString::to_string),
        spec.config.static_hostname(),
    ];
    names.into_iter().flatten().collect()
}

fn reported_id(node: &ManagedNode) -> Option<u64> {
    match node.local_etcd()? {
        LocalEtcd::Healthy { id, .. } => Some(*id),
        LocalEtcd::Unhealthy(_) => None,
    }
}

/// All that it may have run under.
fn host_names(node: &ManagedNode) -> Vec<String> {
    let names = [
        Some(node.name().to_owned()),
        node.vm.and_then(|vm| vm.value("name")).map(String::from),
        node.kube.map(|kube| kube.name.clone()),
        node.talos()
            .and_then(|talos| talos.config.parsed.static_hostname()),
    ];
    names.into_iter().flatten().collect()
}

/// A member's name has no domain, and a Node's no capitals.
fn is_one_of(name: &str, names: &[String]) -> bool {
    let host = |name: &str| name.split('.').next().map(str::to_ascii_lowercase);
    names.iter().any(|own| host(own) == host(name))
}
