//! Edits of a world that also work on bare metal, and on a node whose VM is gone.

use kedge_model::{
    AnyMark, Condition, Edit, KubeNode, LiveConfig, LocalEtcd, Machine, Mark, Seen, TalosState,
};
use serde_json::json;

use crate::world::{CLUSTER, World};

use super::NODES;

/// None once its VM is gone.
pub fn mark<'a>(world: &'a mut World, name: &str) -> Option<&'a mut Mark> {
    let in_vms = world.observed.vms.values_mut().filter_map(|vm| match vm {
        Seen::Known(vm) => vm.mark.as_mut(),
        _ => None,
    });
    in_vms
        .chain(world.observed.metal.values_mut())
        .find(|mark| mark.node == name)
}

pub fn talos<'a>(world: &'a mut World, name: &str) -> Option<&'a mut TalosState> {
    let id = mark(world, name)?.machine_id();
    match world.observed.machines.get_mut(&id)? {
        Machine::Configured(talos) => Some(talos),
        _ => None,
    }
}

pub fn kube<'a>(world: &'a mut World, name: &str) -> Option<&'a mut KubeNode> {
    let mut nodes = world.kubernetes().nodes.iter_mut();
    nodes.find(|kube| kube.name == name)
}

pub fn in_maintenance(name: &str) -> Machine {
    Machine::Maintenance {
        uuid: format!("uuid-{name}"),
        version: "v1.12.5".parse().ok(),
    }
}

/// In Kubernetes and in Talos's own conditions.
pub fn set_ready(world: &mut World, name: &str, ready: bool) {
    if let Some(kube) = kube(world, name) {
        kube.ready = ready;
    }
    if let Some(talos) = talos(world, name) {
        talos.unmet = Vec::from_iter((!ready).then(|| Condition {
            name: "nodeReady".into(),
            reason: "the node is not ready".into(),
        }));
    }
}

pub fn set_learner(world: &mut World, mark: &Mark, learner: bool) {
    let mut members = world.etcd().members.iter_mut();
    let Some(member) = members.find(|member| member.name == mark.node) else {
        return;
    };
    member.learner = learner;
    let etcd = LocalEtcd::Healthy {
        size: Default::default(),
        id: member.id,
        leader: false,
        learner,
        version: None,
    };
    talos(world, &mark.node).unwrap().etcd = Seen::Known(etcd);
}

pub fn write(world: &mut World, edit: Edit) {
    let Some(AnyMark::Node(new)) = edit.mark else {
        return;
    };
    let name = new.node.clone();
    if new.vmid.is_some() {
        world.vm(&name).active.extend(edit.set);
    } else if let Some(kube) = kube(world, &name) {
        kube.mark = Some(new.clone());
    }
    *mark(world, &name).unwrap() = *new;
}

/// Every node runs the config that Git has for it.
pub fn renew_configs(world: &mut World) {
    for spec in world.desired.clusters[CLUSTER].nodes.clone() {
        talos(world, &spec.name).unwrap().config = LiveConfig {
            parsed: spec.config,
            digest: spec.config_digest,
        };
    }
}

/// As if these nodes had always been bare metal.
pub fn move_to_metal(world: &mut World, names: &[&str]) {
    let mut nodes = json!({});
    for name in names {
        nodes[name] = json!({"vm": false, "vmid": null, "host": null});
    }
    let mut patch = json!({"nodes": nodes});
    if names.iter().any(|name| name.starts_with("cp")) {
        patch["network"] = json!({"vip": null, "endpoint": "https://kube.example:6443"});
    }
    world.commit(patch);
    let endpoint = world.desired.clusters[CLUSTER].network.endpoint.clone();
    for name in NODES {
        world.mark(name).endpoint = endpoint.clone();
    }
    for name in names {
        let vmid = world.vmid(name);
        let mark = Mark {
            vmid: None,
            storage: String::new(),
            cloud_init: String::new(),
            serial: Some(1),
            ..world.mark(name).clone()
        };
        let machine = world.machine(name).clone();
        world.delete_vm(name);
        world.observed.vms.remove(&vmid);
        world.observed.machines.insert(mark.machine_id(), machine);
        world.kube(name).mark = Some(Box::new(mark.clone()));
        world.observed.metal.insert(mark.node.clone(), mark);
    }
    renew_configs(world);
}

/// As if DHCP had given these nodes their addresses.
pub fn move_to_dhcp(world: &mut World, names: &[&str]) {
    let mut nodes = json!({});
    for name in names {
        nodes[name] = json!({"ip": null});
    }
    world.commit(json!({"nodes": nodes}));
    for name in names {
        let cluster = &world.desired.clusters[CLUSTER];
        let spec = cluster.nodes.iter().find(|spec| spec.name == *name);
        let settings = spec.unwrap().vm.as_ref().unwrap().settings.clone();
        world.mark(name).dhcp = true;
        world.mark(name).cloud_init = settings["ipconfig0"].to_string();
        world.vm(name).active.extend(settings);
    }
    renew_configs(world);
}
