//! Templates, ISOs and Ceph pools.

use kedge_model::{FindingKind, Role};
use kedge_sim::{Fault, Pve, Settings, TaskKind};

use super::Lab;
use super::hosts::{SITE, assert_has, bare, templates};
use super::lab::{CLUSTER, MINUTE, assert_finds, interactive};

#[tokio::test(start_paused = true)]
async fn a_new_image_replaces_no_vm_and_is_built_only_for_a_new_node() {
    let mut lab = Lab::with_nodes(bare(Pve::V9), 2);
    lab.policy("allowDowntime: true");
    let mut lab = lab.build().await;
    let volumes = lab.world().volumes;
    lab.write("talos/version", "v1.14.4");
    lab.write(
        "talos/schematic.yaml",
        "customization: {extraKernelArgs: [quiet]}",
    );
    lab.converge().await;
    assert_eq!((lab.world().volumes, lab.reboots()), (volumes, vec![1, 1]));
    lab.add_node(Role::Worker, 2);
    lab.converge().await;
    assert_eq!(
        (templates(&lab.world()).len(), lab.reboots()),
        (2, vec![1, 1, 0])
    );
    assert_eq!(lab.node("demo-w2").schematic, lab.node("demo-w1").schematic);
}

#[tokio::test(start_paused = true)]
async fn local_storage_gets_a_template_on_each_host_that_needs_one() {
    let mut lab = Lab::with_nodes(bare(Pve::V8), 2);
    lab.change(CLUSTER, "storage: ceph", "storage: local-lvm");
    lab.converge().await;
    let mut hosts: Vec<_> = templates(&lab.world())
        .iter()
        .map(|template| template.host.clone())
        .collect();
    hosts.sort();
    assert_eq!(hosts, ["pve1", "pve4"]);
}

#[tokio::test(start_paused = true)]
async fn a_node_installs_from_an_iso_with_secure_boot_and_can_then_migrate_and_upgrade() {
    let mut lab = Lab::with_nodes(bare(Pve::V9), 1);
    lab.policy("allowDowntime: true");
    lab.change(
        CLUSTER,
        "  storage:",
        "  iso: true\n  secureBoot: true\n  tpm: true\n  machine: q35\n  storage:",
    );
    let mut lab = lab.build().await;
    assert_has(&lab.vm("demo-cp1"), "ide0", "none");
    assert!(templates(&lab.world()).is_empty());
    lab.root_on(
        "demo-cp1",
        "POST",
        "/migrate",
        &[("target", "pve2"), ("online", "1")],
    );
    assert!(
        lab.within(MINUTE * 2, |lab| lab.vm("demo-cp1").host == "pve2")
            .await
    );
    lab.write("talos/version", "v1.14.4");
    lab.change(CLUSTER, "cores: 2", "cores: 4");
    lab.converge().await;
    assert_eq!(
        (lab.node("demo-cp1").version.to_string(), lab.reboots()),
        ("v1.14.4".into(), vec![1])
    );
    lab.change(CLUSTER, "secureBoot: true", "uefi: true");
    assert_finds(
        &lab.plan().await,
        FindingKind::Refused,
        &["Secure Boot (on)", "cannot change"],
    );
}

#[tokio::test(start_paused = true)]
async fn what_keeps_a_template_from_being_built_is_named() {
    let start = Lab::with_nodes(bare(Pve::V9), 1).freezer()();
    type Mishap<'a> = &'a dyn Fn(&mut Lab);
    let cases: [(Mishap, _, _); 4] = [
        (
            &|lab| lab.inject(Fault::FactoryUnreachable),
            FindingKind::Failed,
            "cannot register the schematic",
        ),
        (
            &|lab| {
                lab.inject(Fault::FailTasks {
                    kind: TaskKind::Download,
                    count: 9,
                })
            },
            FindingKind::Failed,
            "Input/output",
        ),
        (
            &|lab| lab.change(SITE, "    ca:", "    imageStorage: ceph\n    ca:"),
            FindingKind::Refused,
            "no `import` content",
        ),
        (
            &|lab| lab.change(CLUSTER, "storage: ceph", "storage: cehp"),
            FindingKind::Refused,
            "did you mean `ceph`",
        ),
    ];
    for (spoil, kind, words) in cases {
        let mut lab = start.thaw();
        spoil(&mut lab);
        assert_finds(&lab.apply(interactive()).await, kind, &[words]);
        assert!(lab.world().vms.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn an_import_that_died_with_its_host_is_left_to_a_person() {
    let mut lab = Lab::with_nodes(bare(Pve::V9), 1);
    lab.start();
    while lab.world().vms.is_empty() {
        tokio::time::sleep(MINUTE / 600).await;
    }
    lab.inject(Fault::HostDown {
        host: "pve1".into(),
    });
    lab.inject(Fault::HostUp {
        host: "pve1".into(),
    });
    let vmid = *lab.world().vms.keys().next().unwrap();
    assert_finds(
        &lab.wait(MINUTE * 5).await,
        FindingKind::Refused,
        &["interrupted", &format!("qm unlock {vmid}")],
    );
}

#[tokio::test(start_paused = true)]
async fn a_cloud_image_with_another_checksum_is_not_used() {
    let mut lab = Lab::without_cluster(bare(Pve::V9));
    lab.share("vms: {box: {image: IMAGE, storage: ceph}}");
    lab.change(SITE, "debian-13", "debian-12");
    assert_finds(
        &lab.apply(interactive()).await,
        FindingKind::Refused,
        &["checksum mismatch"],
    );
    assert!(lab.world().vms.is_empty());
}

#[tokio::test(start_paused = true)]
async fn nothing_is_built_for_a_cluster_that_is_only_observed() {
    let mut lab = Lab::with_nodes(Settings::default(), 1);
    lab.change(CLUSTER, "template: 9100", "pool: k8s");
    lab.change(CLUSTER, "mode: enforce", "mode: observe");
    assert!(!lab.apply(interactive()).await.in_sync);
    assert_eq!(lab.writes(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_ceph_pool_is_made_once_and_never_changed_or_deleted() {
    let mut lab = Lab::without_cluster(bare(Pve::V9));
    lab.share("cephPools: {fast: {size: 2, storage: false}}");
    lab.converge().await;
    lab.share("cephPools: {fast: {size: 4, storage: false}}");
    assert_finds(
        &lab.apply(interactive()).await,
        FindingKind::Notice,
        &["ceph-pool fast", "size is 2"],
    );
    lab.share("");
    lab.converge().await;
    assert_eq!((lab.world().ceph_pools["fast"], lab.writes()), ((2, 2), 1));
}

#[tokio::test]
async fn secure_boot_from_a_disk_image_that_enrols_no_keys_is_refused() {
    let mut lab = Lab::with_nodes(super::lab::on_talos("1.13.9"), 1);
    lab.change(CLUSTER, "template: 9100", "secureBoot: true");
    assert!(
        lab.load()
            .unwrap_err()
            .to_string()
            .contains("add `iso: true`")
    );
}
