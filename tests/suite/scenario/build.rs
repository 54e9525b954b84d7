//! From empty hosts to a cluster, and what must stop that.

use kedge::demo::Shape;
use kedge_model::{Action, FindingKind, Role};
use kedge_sim::guests::Mode;
use kedge_sim::{Fault, Foreign, GuestFault, Pve, Settings, TaskKind};

use super::Lab;
use super::lab::{CLUSTER, MINUTE, NODES, assert_finds, destructive, interactive, on_talos, vmid};

#[tokio::test(start_paused = true)]
async fn the_sample_site_becomes_what_it_declares() {
    let mut lab = Lab::empty();
    insta::assert_snapshot!(kedge::report::text::plan(&lab.plan().await));
    let lab = lab.build().await;
    let world = lab.world();
    assert_eq!(
        (lab.members(), world.guests.clusters["demo"].bootstraps),
        (NODES[..3].iter().map(|name| name.to_string()).collect(), 1)
    );
    for (node, (host, memory)) in NODES.into_iter().zip([
        ("pve1", 4096),
        ("pve2", 4096),
        ("pve3", 4096),
        ("pve4", 8192),
        ("pve1", 4096),
    ]) {
        let (vm, guest) = (lab.vm(node), lab.node(node));
        assert_eq!(
            (
                &*vm.host,
                guest.hardware.memory_mib,
                guest.hardware.cores,
                guest.ready
            ),
            (host, memory, 2, true),
            "{node}"
        );
        assert!(
            vm.config["scsi0"].contains("size=20G") && vm.config["cpu"] == "x86-64-v3",
            "{vm:?}"
        );
        assert_eq!(world.ha_resources[&vmid(node)]["state"], "started");
    }
    let rules: Vec<_> = world
        .ha_rules
        .values()
        .map(|rule| (&*rule["affinity"], &*rule["resources"]))
        .collect();
    assert_eq!(
        rules,
        [
            ("negative", "vm:5001011,vm:5001012,vm:5001013"),
            ("negative", "vm:5001021,vm:5001022")
        ]
    );
    assert_eq!(lab.reboots(), [0; 5]);
}

#[tokio::test(start_paused = true)]
async fn every_contract_builds() {
    for talos in ["1.9.6", "1.10.9", "1.11.6", "1.12.6", "1.13.4"] {
        let lab = Lab::built_on(talos).await;
        assert!(NODES.iter().all(|node| lab.node(node).ready), "{talos}");
    }
}

#[tokio::test(start_paused = true)]
async fn several_clusters_of_any_size_build_side_by_side() {
    for (hosts, nodes) in [(1, 1), (3, 2), (3, 10)] {
        let lab = Lab::empty_with(
            Settings {
                hosts,
                ..Settings::default()
            },
            Shape { clusters: 2, nodes },
        )
        .build()
        .await;
        let guests = lab.world().guests;
        assert_eq!(
            guests.nodes.values().filter(|node| node.ready).count(),
            usize::from(nodes) * 2
        );
        assert!(
            guests
                .clusters
                .values()
                .map(|cluster| cluster.bootstraps)
                .eq([1, 1])
        );
    }
}

#[tokio::test(start_paused = true)]
async fn proxmox_8_gets_everything_but_the_rules() {
    let mut lab = Lab::empty_with(
        Settings {
            pve: Pve::V8,
            ..Settings::default()
        },
        Shape::default(),
    )
    .build()
    .await;
    assert!(lab.plan().await.findings.is_empty() && lab.world().ha_rules.is_empty());
    assert_eq!(lab.world().ha_resources.len(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_cluster_without_a_cni_still_converges() {
    let mut lab = Lab::empty_with(on_talos("1.12.6"), Shape::default());
    lab.patch_all("cluster: {network: {cni: {name: none}}}");
    let lab = lab.build().await;
    assert_eq!(lab.world().guests.clusters["demo"].nodes.len(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_vm_without_the_mark_is_never_written_to() {
    let mut lab = Lab::built().await;
    let (squatter, copy) = (vmid("demo-w3"), vmid("demo-w4"));
    lab.root(
        "POST",
        "/nodes/pve1/qemu/9100/clone",
        &[("newid", &squatter.to_string()), ("name", "demo-w3")],
    );
    tokio::time::sleep(MINUTE).await;
    lab.root_on("demo-w2", "POST", "/clone", &[("newid", &copy.to_string())]);
    tokio::time::sleep(MINUTE * 5).await;
    for vmid in [squatter, copy] {
        lab.sim.declare_foreign(Foreign::Vm(vmid));
    }
    let before = (lab.vm("demo-w3"), lab.vm("demo-w4"));
    assert!(before.1.config["description"].contains("kedge {"));
    lab.add_node(Role::Worker, 3);
    lab.add_node(Role::Worker, 4);
    let report = lab.apply(destructive()).await;
    assert_finds(
        &report,
        FindingKind::Refused,
        &["5001023", "lacks this node's mark"],
    );
    assert_finds(
        &report,
        FindingKind::Refused,
        &["5001024", "lacks this node's mark"],
    );
    lab.remove_node("demo-w3");
    lab.remove_node("demo-w4");
    lab.converge_with(destructive()).await;
    assert_eq!((lab.vm("demo-w3"), lab.vm("demo-w4")), before);
}

#[tokio::test(start_paused = true)]
async fn a_failed_task_fails_its_step_and_nothing_builds_on_it() {
    for (kind, words) in [
        (TaskKind::Clone, "qmclone"),
        (TaskKind::Resize, "resize"),
        (TaskKind::Start, "qmstart"),
    ] {
        let mut lab = Lab::empty();
        lab.inject(Fault::FailTasks { kind, count: 1000 });
        assert_finds(
            &lab.apply(interactive()).await,
            FindingKind::Failed,
            &["the task failed", words],
        );
        assert_eq!(
            (lab.sim.stats().talos.writes, lab.world().ha_resources.len()),
            (0, 0),
            "{kind:?}"
        );
        assert!(lab.world().vms.values().all(|vm| !vm.running));
        lab.inject(Fault::Clear);
        lab.inject(Fault::WarnTasks { kind, count: 1000 });
        lab.converge().await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_interrupted_clone_is_named_and_left_to_a_person() {
    let mut lab = Lab::empty();
    lab.inject(Fault::KillClone);
    let input = lab.input(interactive());
    assert_finds(
        &lab.apply_unforeseen(input).await,
        FindingKind::Refused,
        &["interrupted", "qm destroy"],
    );
}

#[tokio::test(start_paused = true)]
async fn a_running_cluster_is_never_bootstrapped_again() {
    let mut lab = Lab::built().await;
    let writes = lab.writes();
    lab.lose_state();
    lab.converge().await;
    // Not even when no control plane has its data any more.
    NODES[..3].iter().for_each(|node| {
        lab.inject(GuestFault::EtcdDataLost {
            node: node.to_string(),
        })
    });
    lab.lose_state();
    assert_finds(
        &lab.apply(destructive()).await,
        FindingKind::Halted,
        &["kedge restore demo"],
    );
    assert_eq!(lab.writes(), writes);
}

#[tokio::test(start_paused = true)]
async fn the_journal_alone_forbids_a_second_bootstrap() {
    let mut lab = Lab::built().await;
    for node in NODES {
        lab.delete_vm(node).await;
    }
    assert_finds(
        &lab.apply(destructive()).await,
        FindingKind::Halted,
        &["bootstrapped before"],
    );
    assert_eq!(lab.world().guests.clusters["demo"].bootstraps, 1);
}

#[tokio::test(start_paused = true)]
async fn a_template_older_than_the_contract_is_not_configured() {
    let mut lab = Lab::empty();
    lab.sim
        .add_template(9101, "1.13.4".parse().unwrap())
        .unwrap();
    lab.change(CLUSTER, "template: 9100", "template: 9101");
    assert_finds(
        &lab.apply(interactive()).await,
        FindingKind::Refused,
        &["older than the contract v1.14"],
    );
    assert_eq!(lab.sim.stats().talos.writes, 0);
}

#[tokio::test(start_paused = true)]
async fn a_clone_of_an_older_patch_release_is_upgraded_once_it_has_joined() {
    let mut lab = Lab::empty();
    lab.write("talos/version", "v1.14.5");
    let input = lab.input(interactive());
    assert!(
        lab.apply_unforeseen(input).await.in_sync,
        "{}",
        lab.transcript()
    );
    assert!(
        NODES
            .iter()
            .all(|node| lab.node(node).version.to_string() == "v1.14.5")
    );
    assert_eq!(
        (lab.reboots(), lab.order_of(Action::Roll).len()),
        (vec![1; 5], 5)
    );
}

#[tokio::test(start_paused = true)]
async fn another_machine_at_a_nodes_address_gets_no_config() {
    let mut lab = Lab::built().await;
    lab.root(
        "POST",
        "/nodes/pve1/qemu/9100/clone",
        &[("newid", "101"), ("name", "stranger")],
    );
    tokio::time::sleep(MINUTE).await;
    lab.root(
        "PUT",
        "/nodes/pve1/qemu/101/config",
        &[("ipconfig0", "ip=127.1.1.23/24"), ("cpu", "host")],
    );
    lab.root("POST", "/nodes/pve1/qemu/101/status/start", &[]);
    tokio::time::sleep(MINUTE * 2).await;
    lab.add_node(Role::Worker, 3);
    assert_finds(
        &lab.apply(interactive()).await,
        FindingKind::Refused,
        &["is not VM 5001023"],
    );
    assert_eq!(lab.node("stranger").mode, Mode::Maintenance);
}

#[tokio::test(start_paused = true)]
async fn what_cannot_be_seen_is_not_taken_for_absent() {
    let mut built = Lab::built().await;
    let frozen = built.freezer()();
    let faults = [
        Fault::HideVm {
            vmid: vmid("demo-w1"),
        },
        Fault::RevokePrivilege {
            privilege: "VM.Audit".into(),
        },
        Fault::RevokePrivilege {
            privilege: "Sys.Audit".into(),
        },
        Fault::ApiUnreachable { host: None },
        Fault::QuorumLost,
        GuestFault::NodeUnreachable {
            node: "demo-cp1".into(),
        }
        .into(),
    ];
    for fault in faults {
        let mut lab = frozen.thaw();
        lab.inject(fault.clone());
        assert_finds(
            &lab.apply(destructive()).await,
            FindingKind::Unreadable,
            &[],
        );
        assert_eq!(lab.writes(), built.writes(), "{fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_of_identity_is_refused_before_any_write() {
    let mut built = Lab::built().await;
    let (frozen, stranger) = (built.freezer()(), Lab::empty());
    let other_bundle = kedge_sops::documents(
        "b.yaml",
        stranger.files["secrets/demo.sops.yaml"].as_bytes(),
        &stranger.keys,
    )
    .unwrap();
    let other_bundle =
        kedge_sops::encrypt_yaml(&other_bundle, &built.keys.recipients(), built.clock.now())
            .unwrap();
    let subnets = "apiVersion: v1alpha1\nkind: KubeNetworkConfig\npodSubnets: [10.200.0.0/16]";
    type Commit<'a> = &'a dyn Fn(&mut Lab);
    let edits: [(&str, Commit); 8] = [
        ("name (demo-w1)", &|lab| {
            lab.change(CLUSTER, "demo-w1:", "demo-w9:")
        }),
        ("vmid (5001021)", &|lab| {
            lab.change(CLUSTER, "5001021", "5001029")
        }),
        ("address (127.1.1.21)", &|lab| {
            lab.change(CLUSTER, "127.1.1.21", "127.1.1.29")
        }),
        ("role (worker)", &|lab| {
            lab.change(
                CLUSTER,
                "demo-w1: {role: worker",
                "demo-w1: {role: controlplane",
            )
        }),
        ("VIP", &|lab| lab.change(CLUSTER, "127.1.1.10", "127.1.1.9")),
        ("secrets bundle", &|lab| {
            lab.write("secrets/demo.sops.yaml", &other_bundle)
        }),
        ("subnets", &|lab| lab.patch_all(subnets)),
        ("live cluster `demo`", &|lab| {
            let text = lab.files.remove(CLUSTER).unwrap();
            lab.write("clusters/other.yaml", &text);
        }),
    ];
    for (words, edit) in edits {
        let mut lab = frozen.thaw();
        lab.change(CLUSTER, "cores: 2", "cores: 4");
        edit(&mut lab);
        assert_finds(
            &lab.apply(destructive()).await,
            FindingKind::Refused,
            &[words, "cannot change"],
        );
        assert_eq!(lab.writes(), built.writes(), "{words}");
    }
}
