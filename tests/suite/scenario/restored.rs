//! A VM that comes back from a backup brings an old mark. That may stop kedge, but permits nothing.

use std::sync::{Arc, Mutex};

use kedge_model::{Action, FindingKind};
use kedge_sim::{Backup, GuestFault};

use super::Lab;
use super::lab::{CLUSTER, HOUR, MINUTE, assert_finds, destructive, id_in, vmid};

/// Collects a backup of a VM for each version of its notes.
fn back_up_each_mark(lab: &mut Lab, node: &str) -> Arc<Mutex<Vec<(String, Backup)>>> {
    let (backups, sim, vmid) = (
        Arc::new(Mutex::new(Vec::<(String, Backup)>::new())),
        lab.sim.clone(),
        vmid(node),
    );
    let kept = backups.clone();
    lab.tap = Some(Arc::new(move |_| {
        let (mut kept, notes) = (
            kept.lock().unwrap(),
            sim.inspect()
                .vms
                .get(&vmid)
                .map(|vm| vm.config["description"].clone()),
        );
        let is_new = |notes: &String| {
            notes.contains("\"claim\"") && kept.last().is_none_or(|(last, _)| last != notes)
        };
        let backup = notes.filter(is_new).zip(sim.back_up(vmid));
        kept.extend(backup);
    }));
    backups
}

/// A mark that does not record the VM's `vmgenid`.
fn without_generation(notes: &str) -> String {
    regex::Regex::new(r#","generation":"[^"]*""#)
        .unwrap()
        .replace(notes, "")
        .into_owned()
}

#[tokio::test(start_paused = true)]
async fn an_old_claim_needs_the_window_and_consent_again() {
    let mut upgraded = Lab::built().await;
    let backups = back_up_each_mark(&mut upgraded, "demo-w1");
    upgraded.write("talos/version", "v1.14.4");
    let mut upgraded = upgraded.build().await;
    let (frozen, backups) = (upgraded.freezer()(), backups.lock().unwrap().clone());
    assert!(backups.len() >= 4, "{}", backups.len());
    let policies = [
        ("window: {start: '0 2 * * 6', duration: 1h}", true),
        ("approve: disruptive", false),
    ];
    for ((notes, backup), (policy, has_generation)) in backups
        .iter()
        .flat_map(|it| policies.map(|policy| (it, policy)))
    {
        let mut lab = frozen.thaw();
        lab.policy(policy);
        lab.sim.restore(backup.clone()).unwrap();
        if !has_generation {
            lab.sim
                .edit_config_file(vmid("demo-w1"), "description", &without_generation(notes));
        }
        lab.start();
        lab.wait(HOUR).await;
        assert_eq!(
            (lab.reboots(), lab.node("demo-w1").cordoned),
            (vec![1, 1, 1, 2, 1], false),
            "{}",
            lab.transcript()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_old_removal_is_no_consent_whether_or_not_git_declares_the_node() {
    let mut removed = Lab::built().await;
    let (declared, vm) = (removed.files[CLUSTER].clone(), removed.vm("demo-w2"));
    let backups = back_up_each_mark(&mut removed, "demo-w2");
    removed.remove_node("demo-w2");
    removed.converge_with(destructive()).await;
    let frozen = removed.freezer()();
    let marks: Vec<_> = backups
        .lock()
        .unwrap()
        .iter()
        .flat_map(|(notes, _)| [notes.clone(), without_generation(notes)])
        .collect();
    assert!(marks.iter().any(|notes| notes.contains("\"leaving\"")) && marks.len() == 4);
    for (notes, is_declared) in marks
        .iter()
        .flat_map(|notes| [(notes, false), (notes, true)])
    {
        let (mut lab, id) = (frozen.thaw(), vmid("demo-w2").to_string());
        let same = ["name", "smbios1", "net0"].map(|key| (key, vm.config[key].as_str()));
        let own = [
            ("vmid", id.as_str()),
            ("scsi0", "ceph:20"),
            ("description", notes),
            ("tags", "restored"),
        ];
        lab.root("POST", "/nodes/pve1/qemu", &[&same[..], &own].concat());
        tokio::time::sleep(MINUTE).await;
        if is_declared {
            lab.write(CLUSTER, &declared);
        }
        lab.start();
        let report = lab.wait(HOUR).await;
        assert!(lab.vm("demo-w2").config["tags"].contains("restored"));
        if !is_declared {
            lab.approve(&id_in(&report));
            lab.settle().await;
            assert!(!lab.world().vms.contains_key(&vmid("demo-w2")));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_old_halt_still_stops_kedge() {
    let mut lab = Lab::built().await.watched().await;
    lab.inject(GuestFault::UpgradeReverts {
        node: "demo-cp1".into(),
    });
    lab.write("talos/version", "v1.14.4");
    lab.until_halted().await;
    let backup = lab.sim.back_up(vmid("demo-cp1")).unwrap();
    lab.resume();
    lab.settle().await;
    lab.lose_state();
    lab.sim.restore(backup).unwrap();
    lab.start();
    assert_finds(&lab.wait(HOUR).await, FindingKind::Halted, &["demo-cp1"]);
    lab.resume();
    lab.settle().await;
    assert_eq!(lab.order_of(Action::Roll), ["node demo-cp1"]);
}

#[tokio::test(start_paused = true)]
async fn a_rollout_whose_claim_records_no_generation_carries_on_with_no_extra_reboot() {
    let mut lab = Lab::with_nodes(Default::default(), 2);
    lab.policy("allowDowntime: true");
    let mut lab = lab.build().await;
    lab.write("talos/version", "v1.14.4");
    let (stops, freeze) = (Arc::new(Mutex::new(Vec::new())), lab.freezer());
    let seen = stops.clone();
    lab.tap = Some(Arc::new(move |write| {
        seen.lock()
            .unwrap()
            .extend(write.starts_with("after").then(&freeze))
    }));
    lab.converge().await;
    let stops = std::mem::take(&mut *stops.lock().unwrap());
    for frozen in stops {
        let lab = frozen.thaw();
        for (vmid, vm) in lab
            .world()
            .vms
            .iter()
            .filter(|(_, vm)| vm.config.contains_key("description"))
        {
            lab.sim.edit_config_file(
                *vmid,
                "description",
                &without_generation(&vm.config["description"]),
            );
        }
        assert_eq!(lab.watched().await.reboots(), [1, 1]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_cluster_that_runs_where_kedge_cannot_see_its_vms_gets_no_twins() {
    let mut lab = Lab::with_nodes(Default::default(), 1).build().await;
    lab.lose_state();
    // As on another Proxmox: Git's id is free, and no mark says that the address is taken.
    lab.root(
        "DELETE",
        &format!("/cluster/ha/resources/vm:{}", vmid("demo-cp1")),
        &[],
    );
    lab.root_on("demo-cp1", "PUT", "/config", &[("delete", "description")]);
    lab.change(CLUSTER, "vmid: 5001011", "vmid: 5002011");
    let writes = lab.writes();
    assert_finds(
        &lab.apply(destructive()).await,
        FindingKind::Refused,
        &["it runs at", "none of its VMs"],
    );
    assert_eq!(lab.writes(), writes);
}
