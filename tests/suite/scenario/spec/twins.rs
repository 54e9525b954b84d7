//! No rename makes a second VM beside one that runs.

use kedge_machineconfig::{Bundle, ServiceAccountKey};
use kedge_model::FindingKind;
use kedge_sim::{Fault, Pve, Settings};

use crate::scenario::Lab;
use crate::scenario::hosts::{SITE, bare};
use crate::scenario::lab::{CLUSTER, HOUR, MINUTE, assert_finds, assert_waits, destructive};

type Edit = fn(&mut Lab);

/// A cluster of two with derived ids, on a template that kedge builds.
async fn derived() -> Lab {
    let mut lab = Lab::with_nodes(bare(Pve::V9), 2);
    lab.change(CLUSTER, ", vmid: 5001011", "");
    lab.change(CLUSTER, ", vmid: 5001021", "");
    lab.build().await
}

fn rename_site(lab: &mut Lab) {
    lab.change(SITE, "site: home", "site: lab");
}

fn rename_cluster(lab: &mut Lab) {
    let text = lab.files.remove(CLUSTER).unwrap();
    lab.write("clusters/prod.yaml", &text.replace("demo-", "prod-"));
}

fn new_bundle(lab: &mut Lab) {
    let bundle = Bundle::generate(lab.clock.now(), ServiceAccountKey::P256);
    lab.seal(
        "secrets/demo.sops.yaml",
        &kedge_base::yaml::to_text(&[bundle.to_node()]),
    );
}

fn new_vip(lab: &mut Lab) {
    lab.change(CLUSTER, "127.1.1.10", "127.1.1.9");
}

fn new_addresses(lab: &mut Lab) {
    lab.change(CLUSTER, "127.1.1.11", "127.1.1.31");
    lab.change(CLUSTER, "127.1.1.21", "127.1.1.41");
}

#[tokio::test(start_paused = true)]
async fn no_node_is_made_whose_cluster_or_address_a_mark_holds() {
    let frozen = derived().await.freezer()();
    let cases: [(&[Edit], &str); 7] = [
        (
            &[rename_site],
            "the name of the live site `home` cannot change",
        ),
        (
            &[rename_site, new_vip, new_addresses],
            "the name of the live site `home` cannot change",
        ),
        (
            &[rename_site, rename_cluster],
            "the name of the live site `home` cannot change",
        ),
        (
            &[rename_cluster],
            "the name of the live cluster `demo` cannot change",
        ),
        (
            &[new_bundle, new_addresses, rename_cluster],
            "has this endpoint",
        ),
        (
            &[rename_site, new_bundle, new_vip],
            "address 127.1.1.11 is held by VM",
        ),
        (
            &[new_bundle, new_vip, rename_cluster],
            "address 127.1.1.21 is held by VM",
        ),
    ];
    for (edits, words) in cases {
        let mut lab = frozen.thaw();
        let vms = lab.world().vms.len();
        for edit in edits.iter() {
            edit(&mut lab);
        }
        let input = lab.input(destructive());
        assert_finds(
            &lab.apply_unforeseen(input).await,
            FindingKind::Refused,
            &[words],
        );
        assert_eq!(lab.world().vms.len(), vms, "{words}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_daemon_waits_out_a_renamed_site_and_carries_on_after_the_revert() {
    let mut lab = derived().await;
    lab.start();
    lab.settle().await;
    let writes = lab.writes();
    rename_site(&mut lab);
    assert_finds(
        &lab.wait(HOUR).await,
        FindingKind::Refused,
        &["site `home`"],
    );
    lab.change(SITE, "site: lab", "site: home");
    assert!(lab.wait(MINUTE * 2).await.in_sync);
    assert_eq!(lab.writes(), writes);
}

#[tokio::test(start_paused = true)]
async fn a_second_site_with_its_own_bundle_and_addresses_is_built_beside_the_first() {
    let mut lab = derived().await;
    for edit in [
        rename_site,
        new_bundle,
        new_vip,
        new_addresses,
        rename_cluster,
    ] {
        edit(&mut lab);
    }
    let report = lab.plan().await;
    assert!(
        !report.has_errors()
            && report
                .changes
                .iter()
                .any(|change| change.object.contains("prod-cp1")),
        "{report:#?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_first_vm_waits_for_one_that_cannot_be_read() {
    let mut lab = Lab::with_nodes(Settings::default(), 1);
    lab.change(CLUSTER, ", vmid: 5001011", "");
    lab.change(CLUSTER, "host: pve1", "host: pve2");
    lab.change(CLUSTER, "ha: true", "ha: false");
    let mut lab = lab.build().await;
    lab.inject(Fault::HostDown {
        host: "pve2".into(),
    });
    tokio::time::sleep(MINUTE).await;
    lab.change(CLUSTER, "host: pve2", "host: pve3");
    rename_site(&mut lab);
    rename_cluster(&mut lab);
    assert_waits(
        &lab.plan().await,
        "cannot be read, and may hold its address",
    );
}

#[tokio::test(start_paused = true)]
async fn no_plain_vm_is_made_again_under_a_renamed_site() {
    for nic in [
        "ip: 192.0.2.1/24",
        "ip: dhcp",
        "mac: 'BC:24:11:00:00:09'",
        "ip6: '2001:db8::1/64'",
    ] {
        let mut lab = Lab::without_cluster(bare(Pve::V9));
        lab.share(&format!("vms: {{box: {{image: IMAGE, storage: ceph, nics: {{net0: {{bridge: vmbr0, {nic}}}}}}}}}"));
        let mut lab = lab.build().await;
        let writes = lab.writes();
        rename_site(&mut lab);
        if nic != "ip: dhcp" {
            lab.change(SITE, "box:", "crate:");
        }
        assert_finds(
            &lab.apply(destructive()).await,
            FindingKind::Refused,
            &["marked as `box` of site `home`"],
        );
        assert_eq!(lab.writes(), writes, "{nic}");
        lab.change(SITE, "bridge: vmbr0", "bridge: vmbr0, vlan: 7");
        assert!(
            !lab.plan().await.has_errors(),
            "{nic} is free on another network"
        );
    }
}
