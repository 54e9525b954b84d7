//! What no refactoring may move: the ids that approvals are stored under, and the order of each
//! kind of change's steps.

use kedge::report::Report;
use kedge_model::{EventKind, Role};
use kedge_sim::{Pve, Settings};
use kedge_sops::Keys;

use super::Lab;
use super::adoption::Foreign;
use super::hosts::{SITE, bare};
use super::lab::{CLUSTER, MINUTE, destructive, interactive, on_talos};
use crate::support::secrets::case;

/// Many ids cover a node's config, and so its secrets.
fn fixed_bundle() -> Vec<kedge_base::yaml::Node> {
    let keys = Keys::parse(&std::fs::read_to_string(case("test-key.txt")).unwrap()).unwrap();
    let path = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/data/pinned/bundle.sops.yaml"
    );
    kedge_sops::documents(path, &std::fs::read(path).unwrap(), &keys).unwrap()
}

fn with_fixed_secrets(mut lab: Lab) -> Lab {
    lab.seal(
        "secrets/demo.sops.yaml",
        &kedge_base::yaml::to_text(&fixed_bundle()),
    );
    lab
}

fn ids(report: &Report) -> String {
    let mut lines = String::new();
    for change in &report.changes {
        if let Some(id) = &change.id {
            lines += &format!("{id} {} {}\n", change.action, change.object);
        }
    }
    assert!(!lines.is_empty(), "{report:#?}");
    lines
}

#[tokio::test(start_paused = true)]
async fn approval_ids_of_a_cluster() {
    let mut lab = with_fixed_secrets(Lab::empty());
    lab.change(CLUSTER, "contract: v1.14", "contract: v1.13");
    super::components::declare(&mut lab);
    let frozen = lab.build().await.freezer()();
    let commits: [fn(&mut Lab); 7] = [
        |lab| lab.write("talos/version", "v1.14.4"),
        |lab| lab.change(CLUSTER, "memory: 8192", "memory: 6144"),
        |lab| lab.change(CLUSTER, "1.36.5", "1.36.6"),
        |lab| lab.change(CLUSTER, "contract: v1.13", "contract: v1.14"),
        |lab| lab.remove_node("demo-w2"),
        |lab| lab.change("k8s/store/store.yaml", "store:1", "store:2"),
        |lab| lab.change(CLUSTER, "[shop, store]", "[store]"),
    ];
    let mut all = String::new();
    for commit in commits {
        let mut lab = frozen.thaw();
        commit(&mut lab);
        all += &ids(&lab.plan().await);
    }
    let mut lab = frozen.thaw();
    lab.delete_vm("demo-cp3").await;
    all += &ids(&lab.plan().await);
    insta::assert_snapshot!(all);
}

#[tokio::test(start_paused = true)]
async fn approval_ids_of_what_a_proxmox_shares() {
    let mut lab = Lab::without_cluster(bare(Pve::V9));
    let vm = "{image: IMAGE, storage: ceph, memory: 1024}";
    let sdn = "sdn: {zones: {wide: {type: vxlan, peers: [192.0.2.1], mtu: 1450}}}";
    lab.share(&format!("{sdn}\nvms:\n  dns: {vm}\n  old: {vm}"));
    let mut lab = lab.build().await;
    lab.share(&format!("{sdn}\nvms:\n  dns: {vm}"));
    lab.change(SITE, "1450", "8950");
    lab.change(SITE, "memory: 1024", "memory: 2048");
    insta::assert_snapshot!(ids(&lab.plan().await));
}

#[tokio::test(start_paused = true)]
async fn approval_ids_of_an_adoption_and_of_bare_metal() {
    let mut foreign = Foreign::unconfigured("1.14.3").await;
    foreign.bundle = kedge_machineconfig::Bundle::parse(&fixed_bundle()[0]).unwrap();
    let mut foreign = foreign.configured(14, |_| Vec::new()).await;
    foreign.draft().await;
    let adoption = ids(&foreign.lab.plan().await);

    let mut lab = with_fixed_secrets(Lab::with_nodes(
        Settings {
            metal: 1,
            ..Settings::default()
        },
        1,
    ));
    lab.write(
        CLUSTER,
        &(lab.files[CLUSTER].clone() + "  box: {role: worker, ip: 127.1.0.201, vm: false}\n"),
    );
    insta::assert_snapshot!(adoption + &ids(&lab.apply(interactive()).await));
}

#[tokio::test(start_paused = true)]
async fn the_steps_of_each_kind_of_change() {
    type Commit = fn(&mut Lab);
    let commits: [(&str, Commit); 6] = [
        ("Talos", |lab| {
            lab.write(
                "talos/version",
                &lab.sim.settings().talos.next_patch().to_string(),
            )
        }),
        ("hardware", |lab| {
            lab.change(CLUSTER, "memory: 8192", "memory: 6144")
        }),
        ("config", |lab| lab.patch_all(super::configs::SWAPPINESS)),
        ("a new worker", |lab| lab.add_node(Role::Worker, 2)),
        ("a worker less", |lab| lab.remove_node("demo-w1")),
        ("a control plane less", |lab| lab.remove_node("demo-cp3")),
    ];
    let mut all = String::new();
    for talos in ["1.12.6", "1.14.3"] {
        let frozen = Lab::with_nodes(on_talos(talos), 4).build().await.freezer()();
        for (name, commit) in commits {
            let mut lab = frozen.thaw();
            let earlier = lab.events().len();
            commit(&mut lab);
            lab.converge_with(destructive()).await;
            tokio::time::sleep(MINUTE).await;
            all += &format!("{name}, on {talos}\n");
            for event in &lab.events()[earlier..] {
                if let (EventKind::Step { step, .. }, Some(object)) = (&event.what, &event.object) {
                    all += &format!("  {object}: {step}\n");
                }
            }
        }
    }
    insta::assert_snapshot!(all);
}
