//! The SDN, which everyone on a Proxmox stages into and which one apply commits for all.

use kedge_model::{FindingKind, Impact, RunOptions};
use kedge_sim::{Fault, Pve};

use super::Lab;
use super::hosts::{SITE, bare};
use super::lab::{CLUSTER, MINUTE, assert_finds, assert_waits, id_in, interactive};

pub const UNLOCK: &str = "pvesh delete /cluster/sdn/lock --force 1";
const SDN: &str = "sdn:
  zones:
    lan: {type: simple}
    trunk: {type: vlan, bridge: vmbr0, hosts: [pve2, pve1]}
    wide: {type: vxlan, peers: [192.0.2.2, 192.0.2.1], mtu: 1450}
  vnets:
    dmz: {zone: trunk, tag: 20, alias: Guests (outside)}
    inner: {zone: wide, tag: 70000, vlanAware: false}
    nat: {zone: lan, subnets: {198.51.100.0/24: {gateway: 198.51.100.1, snat: true}}}";

fn declared(pve: Pve) -> Lab {
    let mut lab = Lab::without_cluster(bare(pve));
    lab.share(SDN);
    lab
}

#[tokio::test(start_paused = true)]
async fn each_type_of_zone_is_applied_and_nothing_is_ever_deleted() {
    for pve in [Pve::V8, Pve::V9] {
        let mut lab = declared(pve).build().await;
        let sdn = lab.world().sdn;
        assert_eq!(
            Vec::from_iter(sdn.applied.keys()),
            [
                "dmz",
                "inner",
                "lan",
                "lan-198.51.100.0-24",
                "nat",
                "trunk",
                "wide"
            ]
        );
        assert_eq!(
            (
                &*sdn.applied["trunk"]["nodes"],
                &*sdn.applied["lan-198.51.100.0-24"]["snat"]
            ),
            ("pve1,pve2", "1")
        );
        assert!(!sdn.is_locked && !sdn.has_staged);
        assert_eq!(lab.sent("/sdn/lock"), usize::from(pve == Pve::V9));
        lab.share("");
        lab.converge().await;
        assert_eq!(lab.world().sdn, sdn);
    }
}

#[tokio::test(start_paused = true)]
async fn what_is_there_changes_only_with_approval_and_a_zone_keeps_its_type() {
    let mut lab = declared(Pve::V9).build().await;
    lab.change(SITE, "mtu: 1450", "mtu: 8950");
    lab.change(SITE, "snat: true", "snat: false");
    let (writes, report) = (lab.writes(), lab.apply(interactive()).await);
    assert_waits(&report, "others may rely on");
    assert_eq!(lab.writes(), writes);
    lab.converge_with(RunOptions {
        approved: [id_in(&report)].into(),
        ..interactive()
    })
    .await;
    assert_eq!(lab.world().sdn.applied["wide"]["mtu"], "8950");
    lab.change(
        SITE,
        "lan: {type: simple}",
        "lan: {type: vlan, bridge: vmbr0}",
    );
    lab.change(SITE, "zone: lan,", "zone: lan, tag: 3,");
    assert_finds(
        &lab.plan().await,
        FindingKind::Refused,
        &["zone lan", "type cannot change"],
    );
}

#[tokio::test(start_paused = true)]
async fn someone_elses_staged_edits_hold_everything_up() {
    for pve in [Pve::V8, Pve::V9] {
        let mut lab = declared(pve);
        lab.root(
            "POST",
            "/cluster/sdn/zones",
            &[("zone", "theirs"), ("type", "simple")],
        );
        lab.inject(Fault::HostNetworkEdited {
            host: "pve3".into(),
        });
        assert_waits(
            &lab.apply(interactive()).await,
            "zone theirs, the network of pve3",
        );
        assert_eq!(lab.writes(), 0);
        lab.root("PUT", "/cluster/sdn", &[]);
        tokio::time::sleep(MINUTE).await;
        lab.converge().await;
        assert!(lab.world().sdn.applied.contains_key("theirs"));
    }
}

#[tokio::test(start_paused = true)]
async fn an_edit_that_is_staged_while_kedge_stages_is_not_applied() {
    for pve in [Pve::V8, Pve::V9] {
        let mut lab = declared(pve);
        let sim = lab.sim.clone();
        let edit = move |write: String| {
            if write.ends_with("/subnets") {
                sim.inject(Fault::HostNetworkEdited {
                    host: "pve2".into(),
                })
                .unwrap();
            }
        };
        lab.tap = Some(std::sync::Arc::new(edit));
        assert_waits(&lab.apply(interactive()).await, "the network of pve2");
        let sdn = lab.world().sdn;
        assert!(
            sdn.applied.is_empty() && !sdn.is_locked && sdn.has_staged == (pve == Pve::V8),
            "{sdn:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn someone_elses_lock_is_alerted_on_once_and_never_forced() {
    let mut lab = declared(Pve::V9);
    lab.root("POST", "/cluster/sdn/lock", &[]);
    lab.start();
    assert_finds(
        &lab.wait(MINUTE * 30).await,
        FindingKind::Failed,
        &["locked", UNLOCK],
    );
    assert!(lab.alerts(FindingKind::Failed).len() == 1 && lab.world().sdn.is_locked);
    lab.root("DELETE", "/cluster/sdn/lock", &[("force", "1")]);
    lab.settle().await;
}

#[tokio::test(start_paused = true)]
async fn with_its_token_kedge_goes_on_after_a_kill_or_gives_the_lock_up() {
    let mut lab = declared(Pve::V9);
    let (freeze, killed) = (
        lab.freezer(),
        std::sync::Arc::new(std::sync::Mutex::new(None)),
    );
    let seen = killed.clone();
    let kill = move |write: String| {
        drop(
            write
                .ends_with("/subnets")
                .then(|| seen.lock().unwrap().replace(freeze())),
        )
    };
    lab.tap = Some(std::sync::Arc::new(kill));
    lab.converge().await;
    let killed = killed.lock().unwrap().take().unwrap();
    for (git, applied) in [
        (SDN, 7),
        ("", 0),
        ("sdn: {zones: {other: {type: simple}}}", 1),
    ] {
        let mut lab = killed.thaw();
        assert!(lab.world().sdn.is_locked);
        lab.share(git);
        lab.converge().await;
        let sdn = lab.world().sdn;
        assert!(
            sdn.applied.len() == applied && !sdn.is_locked && !sdn.has_staged,
            "{git}: {sdn:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_value_that_proxmox_refuses_leaves_nothing_staged_or_locked() {
    let mut lab = declared(Pve::V9);
    lab.root(
        "POST",
        "/cluster/sdn/zones",
        &[("zone", "old"), ("type", "vxlan"), ("peers", "192.0.2.1")],
    );
    lab.root(
        "POST",
        "/cluster/sdn/vnets",
        &[("vnet", "taken"), ("zone", "old"), ("tag", "70000")],
    );
    lab.root("PUT", "/cluster/sdn", &[]);
    assert_finds(
        &lab.apply(interactive()).await,
        FindingKind::Failed,
        &["tag 70000 already exist in vnet taken"],
    );
    let sdn = lab.world().sdn;
    assert!(sdn.applied.len() == 2 && !sdn.is_locked && !sdn.has_staged);
}

#[tokio::test(start_paused = true)]
async fn a_host_that_fails_to_reload_is_found_out_and_gets_no_vm() {
    let mut lab = Lab::with_nodes(bare(Pve::V9), 1);
    lab.inject(Fault::NetworkReloadFails {
        host: "pve1".into(),
    });
    let report = lab.apply(interactive()).await;
    assert_finds(
        &report,
        FindingKind::Refused,
        &["k8s5001 is not up on pve1", "ifreload"],
    );
    assert!(lab.world().guests.nodes.is_empty());
    lab.inject(Fault::Clear);
    lab.converge().await;
}

#[tokio::test(start_paused = true)]
async fn on_a_network_in_use_an_apply_waits_for_the_window_and_the_nodes_for_it() {
    let mut lab = Lab::with_nodes(bare(Pve::V9), 1).build().await;
    lab.policy("allowDowntime: true");
    let more = "        next: {zone: k8s, tag: 5002}\n    policy: {window: {start: '0 2 * * *', duration: 1h}}\n";
    lab.write(SITE, &(lab.files[SITE].clone() + more));
    lab.change(CLUSTER, "bridge: k8s5001", "bridge: next");
    lab.start();
    let report = lab.wait(MINUTE * 30).await;
    assert_eq!(
        (report.changes[0].object.as_str(), report.changes[0].impact),
        ("sdn", Impact::Disruptive)
    );
    assert_waits(&report, "the window opens");
    assert_waits(&report, "the VNet next comes to pve1 first");
    assert_eq!(lab.reboots(), [0]);
    lab.kill();
    lab.converge_with(RunOptions {
        ignore_window: true,
        ..interactive()
    })
    .await;
    assert_eq!(lab.reboots(), [1]);
}

#[tokio::test(start_paused = true)]
async fn so_does_a_staged_fabric_which_the_lock_overlooks() {
    let mut lab = declared(Pve::V9);
    lab.inject(Fault::FabricStaged);
    assert_waits(&lab.apply(interactive()).await, "a fabric");
    assert_eq!(lab.writes(), 0);
    lab.inject(Fault::Clear);
    lab.converge().await;
}
