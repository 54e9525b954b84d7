//! `validate --base` beside `plan`: from Git alone, both refuse the same edits in the same words.

use std::collections::BTreeSet;

use kedge::demo::Shape;
use kedge::report::Report;
use kedge_model::FindingKind;
use kedge_sim::Settings;

use crate::scenario::Lab;
use crate::scenario::hosts::SITE;
use crate::scenario::lab::CLUSTER;

const SHARED: &str = "sdn: {zones: {lan: {type: simple}}}
vms:
  dns: {vmid: 301, image: IMAGE, storage: ceph, uefi: true, disk: 8, nics: {net0: {bridge: vmbr0, ip: 192.0.2.1/24}}}
  vault: {image: IMAGE, storage: ceph, protection: true, disks: {scsi1: {size: 4}}}";

type Edit<'a> = &'a dyn Fn(&mut Lab);

fn refusals(report: &Report) -> BTreeSet<String> {
    let refused = report
        .findings
        .iter()
        .filter(|finding| finding.kind == FindingKind::Refused);
    refused
        .map(|finding| kedge::report::text::finding(finding).to_string())
        .collect()
}

fn rename_cluster(lab: &mut Lab) {
    let text = lab.files.remove(CLUSTER).unwrap();
    lab.write("clusters/prod.yaml", &text);
}

fn move_worker(lab: &mut Lab, old: &str, new: &str) {
    let line = lab.files[CLUSTER]
        .lines()
        .find(|line| line.starts_with("  demo-w1:"))
        .unwrap()
        .replace(old, new);
    let line = line.replace("host: pve4, ", "");
    lab.remove_node("demo-w1");
    lab.write(
        "clusters/demo2.yaml",
        &format!("{}{line}\n", lab.files["clusters/demo2.yaml"]),
    );
    lab.change("clusters/demo2.yaml", "127.1.2.0/24", "127.1.0.0/16");
}

fn drop_plain(lab: &mut Lab, name: &str) {
    let line = lab.files[SITE]
        .lines()
        .find(|line| line.trim().starts_with(name))
        .unwrap()
        .to_owned();
    lab.change(SITE, &line, "");
}

#[tokio::test(start_paused = true)]
async fn a_pull_request_is_refused_just_where_plan_would_refuse_it() {
    let mut built = Lab::empty_with(
        Settings::default(),
        Shape {
            clusters: 2,
            nodes: 2,
        },
    );
    built.share(SHARED);
    built.change(
        CLUSTER,
        "memory: 8192",
        "memory: 8192, disks: {scsi1: {size: 4}}",
    );
    let mut built = built.build().await;
    let (base, frozen) = (built.load().unwrap(), built.freezer()());
    let bundle = kedge_machineconfig::Bundle::generate(
        built.clock.now(),
        kedge_machineconfig::ServiceAccountKey::P256,
    );
    let bundle = kedge_base::yaml::to_text(&[bundle.to_node()]);
    let patch = |kind: &str, body: &str| format!("{{apiVersion: v1alpha1, kind: {kind}, {body}}}");

    let refused: &[Edit] = &[
        &|lab| lab.change(SITE, "site: home", "site: lab"),
        &rename_cluster,
        &|lab| lab.change(CLUSTER, "demo-w1:", "demo-w9:"),
        &|lab| lab.change(CLUSTER, "5001021", "5001029"),
        &|lab| lab.change(CLUSTER, "127.1.1.21", "127.1.1.29"),
        &|lab| lab.change(CLUSTER, "role: worker", "role: controlplane"),
        &|lab| lab.change(CLUSTER, "memory: 8192", "secureBoot: true"),
        &|lab| lab.change(CLUSTER, "vip: 127.1.1.10", "vip: 127.1.1.9"),
        &|lab| lab.seal("secrets/demo.sops.yaml", &bundle),
        &|lab| lab.patch_all(&patch("KubeNetworkConfig", "podSubnets: [10.200.0.0/16]")),
        &|lab| {
            lab.patch_all(&patch(
                "HostnameConfig",
                "auto: 'off', hostname: 'x-${kedge:node.name}'",
            ))
        },
        &|lab| lab.change(CLUSTER, "disk: 20", "disk: 19"),
        &|lab| lab.change(CLUSTER, "size: 4", "size: 3"),
        &|lab| lab.change(CLUSTER, "size: 4", "size: 4, keep: true"),
        &|lab| lab.change(CLUSTER, "1.36.5", "1.34.1"),
        &|lab| move_worker(lab, "demo-w1", "demo2-w9"),
        &|lab| move_worker(lab, "5001021", "5002029"),
        &|lab| lab.change(SITE, "vmid: 301", "vmid: 309"),
        &|lab| lab.change(SITE, " dns:", " resolver:"),
        &|lab| lab.change(SITE, "uefi: true", "secureBoot: true"),
        &|lab| lab.change(SITE, "disk: 8", "disk: 6"),
        &|lab| lab.change(SITE, "type: simple", "type: vlan, bridge: vmbr0"),
        &|lab| drop_plain(lab, "vault:"),
    ];
    let allowed: &[Edit] = &[
        &|lab| lab.change(CLUSTER, "cores: 2", "cores: 4"),
        &|lab| lab.change(CLUSTER, "size: 4", "size: 5"),
        &|lab| lab.change(CLUSTER, "storage: ceph", "storage: local-lvm"),
        &|lab| lab.change(CLUSTER, "size: 4", "size: 4, storage: local-lvm"),
        &|lab| lab.change(SITE, "storage: ceph, uefi", "storage: local-lvm, uefi"),
        &|lab| lab.remove_node("demo-w1"),
        &|lab| lab.add_node(kedge_model::Role::Worker, 3),
        &|lab| {
            lab.patch_all(&patch(
                "HostnameConfig",
                "auto: 'off', hostname: '${kedge:node.name}.example'",
            ))
        },
        &|lab| drop(lab.files.remove(CLUSTER)),
        &|lab| drop_plain(lab, "dns:"),
        &|lab| lab.change(SITE, " dns: {vmid: 301", " resolver: {vmid: 309"),
        &|lab| {
            lab.change(SITE, "  lab:", "  rack:");
            for path in [CLUSTER, "clusters/demo2.yaml"] {
                lab.change(path, "proxmox: lab", "proxmox: rack");
            }
        },
    ];
    for (is_refused, edits) in [(true, refused), (false, allowed)] {
        for (number, edit) in edits.iter().enumerate() {
            let mut lab = frozen.thaw();
            edit(&mut lab);
            let previewed = refusals(&Report::of_all(&kedge_plan::preview(
                &base,
                &lab.load().unwrap(),
            )));
            let planned = refusals(&lab.plan().await);
            assert_eq!(
                !previewed.is_empty(),
                is_refused,
                "edit {number}: {previewed:#?} {planned:#?}"
            );
            // `plan` also lists each VM of a refused cluster that stands in the way.
            assert!(
                previewed.is_subset(&planned),
                "edit {number}: {previewed:#?} {planned:#?}"
            );
            assert_eq!(
                planned.is_empty(),
                previewed.is_empty(),
                "edit {number}: {planned:#?}"
            );
        }
    }
}

#[tokio::test]
async fn a_pull_request_cannot_move_a_cluster_to_another_proxmox() {
    let mut lab = Lab::empty();
    let base = lab.load().unwrap();
    let other =
        "  other: {endpoints: ['https://127.9.0.1:8006'], token: {secret: proxmox.token}}\n";
    lab.write(SITE, &(lab.files[SITE].clone() + other));
    lab.change(CLUSTER, "proxmox: lab", "proxmox: other");
    let refusals = refusals(&Report::of_all(&kedge_plan::preview(
        &base,
        &lab.load().unwrap(),
    )));
    assert!(
        refusals
            .iter()
            .any(|said| said.contains("the Proxmox (lab) of a live cluster")),
        "{refusals:?}"
    );
}
