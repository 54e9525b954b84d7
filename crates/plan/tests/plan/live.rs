//! The live state of a site that is healthy, and equal to Git.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kedge_machineconfig::KubeComponent;
use kedge_model::{
    Bootstrap, Cluster, Desired, Etcd, EtcdMember, Image, KubeNode, KubernetesState, LiveConfig,
    LiveVm, LocalEtcd, Machine, Manifests, Mark, MarkedVm, NodeSpec, Notes, Observed, PlainKind,
    PlainMark, Pod, PodOwner, Properties, ProxmoxState, Role, Seen, Stage, StaticPod, TakesEffect,
    TalosState, VmKey, VmSpec, VmSummary,
};

use crate::world::{CLUSTER, PROXMOX};

pub fn equal_to(desired: &Desired) -> Observed {
    let cluster = &desired.clusters[CLUSTER];
    let mut observed = Observed {
        proxmox_state: proxmox_state(),
        vms: BTreeMap::new(),
        metal: BTreeMap::new(),
        journaled: BTreeSet::new(),
        unmarked: BTreeMap::new(),
        machines: cluster
            .nodes
            .iter()
            .map(|spec| (spec.machine_id(), machine(cluster, spec)))
            .collect(),
        leases: BTreeMap::new(),
        runs_elsewhere: None,
        snapshot_in_s3: Seen::Absent,
        etcd: Seen::Known(Etcd {
            members: cluster.control_planes().map(etcd_member).collect(),
            alarms: Vec::new(),
        }),
        kubernetes: Seen::Known(kubernetes(cluster)),
        manifests: Seen::Known(Manifests {
            has_inventory: false,
            digests: BTreeMap::new(),
            differences: Vec::new(),
            unrendered: Vec::new(),
            taken_over: Vec::new(),
        }),
        components: BTreeMap::new(),
        has_helm: true,
    };
    for spec in &cluster.nodes {
        let guest = spec.vm.as_ref().unwrap();
        let mark = Mark {
            cloud_init: cloud_init(guest),
            declared: guest.setting_names(),
            bootstrap: Some(Bootstrap::Bootstrapped),
            joined: true,
            ..Mark::new(cluster, spec)
        };
        observed.vms.insert(
            guest.vmid,
            Seen::Known(LiveVm {
                mark: Some(mark),
                ..vm(guest)
            }),
        );
    }
    for guest in &desired.proxmox[PROXMOX].vms {
        let mark = PlainMark::new(
            &desired.site,
            PlainKind::Vm,
            &guest.name,
            guest.vmid,
            &guest.storage,
        );
        let mark = PlainMark {
            has_run: true,
            declared: guest.setting_names(),
            cloud_init: cloud_init(guest),
            ..mark
        };
        observed.vms.insert(
            guest.vmid,
            Seen::Known(LiveVm {
                plain_mark: Some(mark),
                ..vm(guest)
            }),
        );
    }
    match_with(&mut observed, desired);
    observed
}

/// Renews what the observer derives from the VMs and from Git.
pub fn match_with(observed: &mut Observed, desired: &Desired) {
    let guests = desired.guests_on(&desired.proxmox[PROXMOX]);
    let declared: BTreeSet<_> = guests.map(|(guest, _)| guest.vmid).collect();
    for vmid in &declared {
        observed.vms.entry(*vmid).or_insert(Seen::Absent);
    }
    let vms = || observed.vms.values().filter_map(Seen::known);
    let state = &mut observed.proxmox_state;
    let is_of_the_site =
        |vm: &LiveVm| MarkedVm::of(vm).is_some_and(|marked| marked.site == desired.site);
    state.undeclared_vms = vms()
        .filter(|vm| !declared.contains(&vm.vmid) && is_of_the_site(vm))
        .cloned()
        .collect();
    state.marked_vms = Arc::new(vms().filter_map(MarkedVm::of).map(Arc::new).collect());
    Arc::make_mut(&mut state.listed).extend(vms().map(|vm| (vm.vmid, summary(&vm.host))));
}

fn proxmox_state() -> ProxmoxState {
    ProxmoxState {
        hosts: ["pve1", "pve2", "pve3"]
            .map(|host| (host.to_owned(), true))
            .into(),
        listed: Arc::new(
            [(
                9000,
                VmSummary {
                    is_template: true,
                    running: false,
                    ..summary("pve1")
                },
            )]
            .into(),
        ),
        ..ProxmoxState::default()
    }
}

pub fn summary(host: &str) -> VmSummary {
    VmSummary {
        host: host.to_owned(),
        name: None,
        running: true,
        paused: false,
        container: false,
        is_template: false,
        memory_mib: 4096,
        pool: None,
        is_half_made: false,
        ha_status: None,
        unread: false,
    }
}

fn vm(guest: &VmSpec) -> LiveVm {
    let vmid = guest.vmid;
    let mut active = guest.settings.clone();
    for (key, value) in [
        ("scsi0", format!("ceph:vm-{vmid}-disk-0,size=40G")),
        ("ide2", format!("ceph:vm-{vmid}-cloudinit,media=cdrom")),
        ("smbios1", format!("uuid=uuid-{}", guest.name)),
        ("vmgenid", format!("generation-{vmid}")),
    ] {
        active.insert(key.into(), Properties::parse(key, &value));
    }
    LiveVm {
        vmid,
        host: guest.host.clone().unwrap(),
        digest: String::new(),
        notes: Notes::default(),
        mark: None,
        plain_mark: None,
        active,
        pending: BTreeMap::new(),
        running: true,
        uptime: Some(Duration::from_secs(86_400)),
        paused: None,
        task: None,
        start_failure: None,
    }
}

fn cloud_init(guest: &VmSpec) -> String {
    let settings = guest
        .settings
        .iter()
        .filter(|(key, _)| VmKey::of(key).takes_effect == TakesEffect::ThroughCloudInit);
    settings
        .map(|(_, value)| value.to_string())
        .collect::<Vec<_>>()
        .join(" ")
}

fn machine(cluster: &Cluster, spec: &NodeSpec) -> Machine {
    let etcd = match spec.role {
        Role::ControlPlane => Seen::Known(LocalEtcd::Healthy {
            size: Default::default(),
            id: etcd_member(spec).id,
            leader: false,
            learner: false,
            version: None,
        }),
        Role::Worker => Seen::Absent,
    };
    Machine::Configured(Box::new(TalosState {
        boot_id: format!("boot-{}", spec.name),
        image: Image {
            version: cluster.talos.clone(),
            schematic: None,
        },
        stage: Stage::Running,
        unmet: Vec::new(),
        pending_services: Vec::new(),
        lacks_agent_port: false,
        config: LiveConfig {
            parsed: spec.config.clone(),
            digest: spec.config_digest.clone(),
        },
        staged: None,
        restarts: Seen::Absent,
        etcd,
    }))
}

fn etcd_member(spec: &NodeSpec) -> EtcdMember {
    let address = spec.ip.unwrap();
    EtcdMember {
        id: address.octets()[3].into(),
        name: spec.name.clone(),
        addresses: vec![address],
        learner: false,
    }
}

fn kubernetes(cluster: &Cluster) -> KubernetesState {
    let mut static_pods = Vec::new();
    for spec in cluster.control_planes() {
        for component in [
            KubeComponent::ApiServer,
            KubeComponent::ControllerManager,
            KubeComponent::Scheduler,
        ] {
            let version = Some(cluster.kubernetes.clone());
            static_pods.push(StaticPod {
                node: spec.name.clone(),
                component,
                version,
                versions: BTreeMap::new(),
                ready: true,
            });
        }
    }
    KubernetesState {
        server: cluster.nodes[0].ip.unwrap(),
        nodes: cluster
            .nodes
            .iter()
            .map(|spec| kube_node(cluster, spec))
            .collect(),
        static_pods,
        failing_checks: Vec::new(),
        empty_checks: Vec::new(),
        removed_apis_in_use: Vec::new(),
        marks: BTreeMap::new(),
    }
}

fn kube_node(cluster: &Cluster, spec: &NodeSpec) -> KubeNode {
    let pod = Pod {
        namespace: "default".into(),
        name: format!("web-{}", spec.name),
        uid: format!("uid-{}", spec.name),
        ignores_cordon: false,
        terminating: false,
        is_finished: false,
        owner: PodOwner::Controller,
        claims: Vec::new(),
    };
    KubeNode {
        has_soft_taint: false,
        name: spec.name.clone(),
        resource_version: "1".into(),
        addresses: Vec::from_iter(spec.ip),
        ready: true,
        is_unreachable: false,
        ready_since: None,
        heartbeat: None,
        registered: None,
        has_had_cni: true,
        boot_id: format!("boot-{}", spec.name),
        system_uuid: format!("uuid-{}", spec.name),
        kubelet: Some(cluster.kubernetes.clone()),
        cordoned: false,
        cordon_annotation: None,
        mark: None,
        pods: Some(vec![pod]),
        volumes: Vec::new(),
        topology: Default::default(),
    }
}
