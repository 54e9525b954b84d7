//! `kedge doctor` on a site that is well, and on each thing that can ail one.

use kedge::onboard::Talosconfig;
use kedge::onboard::doctor::{Checks, Verdict};
use kedge_machineconfig::{Bundle, ServiceAccountKey};
use kedge_sim::{Fault, Pve, Settings};

use super::Lab;
use super::hosts::{SITE, bare};
use super::lab::CLUSTER;
use crate::support::configs::parsed;
use crate::support::secrets::sealed;

async fn complaints(lab: &Lab, talosconfig: Option<&Talosconfig>) -> String {
    let (mut checks, writes) = (Checks::default(), lab.writes());
    if let Some(desired) = checks.site(&lab.tree(), Ok((*lab.keys).clone())) {
        checks
            .live(&desired, talosconfig, &lab.connector(), lab.clock)
            .await;
    }
    assert_eq!(lab.writes(), writes);
    let ill = checks.0.iter().filter(|check| check.verdict != Verdict::Ok);
    ill.map(|check| {
        format!(
            "    {:?} {}: {}\n",
            check.verdict, check.subject, check.finding
        )
    })
    .collect()
}

fn with_agent(mut lab: Lab) -> Lab {
    lab.write(
        "talos/schematic.yaml",
        include_str!("../../../examples/site/talos/schematic.yaml"),
    );
    lab
}

#[tokio::test(start_paused = true)]
async fn a_sound_site_has_no_complaint_before_or_after_it_is_built() {
    for settings in [Settings::default(), bare(Pve::V8)] {
        let mut lab = with_agent(Lab::with_nodes(settings, 4));
        assert_eq!(complaints(&lab, None).await, "");
        let input = lab.input(super::lab::interactive());
        assert!(lab.apply_unforeseen(input).await.in_sync);
        tokio::time::sleep(super::lab::MINUTE * 2).await;
        assert_eq!(complaints(&lab, None).await, "");
    }
}

#[tokio::test(start_paused = true)]
async fn a_bucket_that_cannot_be_listed_is_an_error() {
    let mut lab = with_agent(Lab::with_nodes(Settings::default(), 2));
    lab.back_up_to_s3("keep: 3");
    assert_eq!(complaints(&lab, None).await, "");
    lab.inject(Fault::S3Down);
    let said = complaints(&lab, None).await;
    assert!(said.starts_with("    Error S3 of cluster demo: "), "{said}");
    assert_eq!(said.matches("Error").count(), 1, "{said}");
}

#[tokio::test(start_paused = true)]
async fn following_the_hint_for_a_privilege_takes_no_other_away() {
    let lab = with_agent(Lab::with_nodes(Settings::default(), 2));
    lab.inject(Fault::RevokePrivilege {
        privilege: "VM.Config.HWType".into(),
    });
    let said = complaints(&lab, None).await;
    let command: Vec<_> = said.split('`').nth(1).unwrap().split(' ').collect();
    let [
        "pveum",
        "role",
        "modify",
        role,
        "--append",
        append,
        "--privs",
        privileges,
    ] = command[..]
    else {
        panic!("{said}");
    };
    lab.root(
        "PUT",
        &format!("/access/roles/{role}"),
        &[("append", append), ("privs", privileges)],
    );
    assert_eq!(complaints(&lab, None).await, "");
}

#[tokio::test(start_paused = true)]
async fn each_ailment_is_named_with_its_cure() {
    let frozen = with_agent(Lab::with_nodes(Settings::default(), 1)).freezer()();
    let revoke = |lab: &mut Lab, privilege: &str| {
        lab.inject(Fault::RevokePrivilege {
            privilege: privilege.into(),
        })
    };
    let template = "/nodes/pve1/qemu/9100/config";
    type Harm<'a> = &'a dyn Fn(&mut Lab);
    let cases: [(&str, Harm); 14] = [
        ("another key", &|lab| lab.keys = Lab::empty().keys.clone()),
        ("a host down", &|lab| {
            lab.inject(Fault::ApiUnreachable {
                host: Some("pve2".into()),
            })
        }),
        ("another CA", &|lab| {
            lab.write(
                "proxmox-ca.pem",
                &lab.load().unwrap().clusters["demo"]
                    .bundle
                    .talos_admin(lab.clock.now(), super::lab::HOUR)
                    .unwrap()
                    .ca,
            )
        }),
        ("privileges", &|lab| {
            for privilege in ["VM.Clone", "VM.PowerMgmt", "Sys.Console"] {
                revoke(lab, privilege);
            }
        }),
        ("a host", &|lab| {
            lab.change(CLUSTER, "host: pve1", "host: pve11")
        }),
        ("a storage", &|lab| {
            lab.change(CLUSTER, "storage: ceph", "storage: cehp")
        }),
        ("HA on a local storage", &|lab| {
            lab.change(CLUSTER, "storage: ceph", "storage: local-lvm")
        }),
        ("another VM's id", &|lab| {
            lab.sim
                .add_template(5001011, Settings::default().talos)
                .unwrap()
        }),
        ("a bridge", &|lab| lab.change(CLUSTER, "k8s5001", "vmbr7")),
        ("a template", &|lab| {
            lab.change(CLUSTER, "template: 9100", "template: 9101")
        }),
        ("the metal image", &|lab| {
            lab.root("PUT", template, &[("name", "talos-metal-amd64")])
        }),
        ("the install disk", &|lab| {
            lab.change(
                CLUSTER,
                "  contract:",
                "  installDisk: /dev/vda\n  contract:",
            )
        }),
        ("no agent", &|lab| {
            lab.write("talos/schematic.yaml", "customization: {}")
        }),
        ("an invalid site", &|lab| {
            lab.change(SITE, "site: home", "sight: home")
        }),
    ];
    let (mut said, age) = (String::new(), regex::Regex::new("age1[a-z0-9]+").unwrap());
    for (name, harm) in cases {
        let mut lab = frozen.thaw();
        harm(&mut lab);
        said += &format!(
            "{name}\n{}",
            age.replace_all(&complaints(&lab, None).await, "age1…")
        );
    }
    let talosconfig =
        Talosconfig(parsed("contexts: {mine: {endpoints: ['127.1.1.10:50000']}}").remove(0));
    said += &format!(
        "the VIP as an endpoint\n{}",
        complaints(&frozen.thaw(), Some(&talosconfig)).await
    );
    insta::assert_snapshot!(said);
}

#[tokio::test(start_paused = true)]
async fn a_running_node_that_does_not_answer_is_named() {
    let mut lab = with_agent(Lab::with_nodes(Settings::default(), 1));
    let input = lab.input(super::lab::interactive());
    lab.apply_unforeseen(input).await;
    lab.change(CLUSTER, "ip: 127.1.1.11", "ip: 127.1.1.99");
    assert!(
        complaints(&lab, None)
            .await
            .contains("demo-cp1 does not answer at 127.1.1.99")
    );
}

#[tokio::test(start_paused = true)]
async fn the_id_and_the_address_of_another_clusters_node_are_named() {
    let mut lab = Lab::with_nodes(Settings::default(), 1).build().await;
    lab.change(SITE, "site: home", "site: other");
    assert!(
        complaints(&lab, None)
            .await
            .contains("VM 5001011, at the id of demo-cp1, has another's mark")
    );
    lab.change(CLUSTER, "vmid: 5001011", "vmid: 5001099");
    let other = Bundle::generate(lab.clock.now(), ServiceAccountKey::P256).to_node();
    lab.write(
        "secrets/demo.sops.yaml",
        &sealed(&kedge_base::yaml::to_text(&[other]), &lab.keys),
    );
    assert!(
        complaints(&lab, None)
            .await
            .contains("another machine answers at 127.1.1.11")
    );
}
