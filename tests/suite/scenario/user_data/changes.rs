use kedge_model::{Action, Chore, FindingKind};
use kedge_sim::Pve;

use super::{DATA, PUBLIC, SECRET, with_data};
use crate::scenario::Lab;
use crate::scenario::chores::{after_every_kill, request};
use crate::scenario::crashes::survives_every_kill;
use crate::scenario::hosts::SITE;
use crate::scenario::lab::{HOUR, assert_waits, destructive};

fn uuid(lab: &Lab, name: &str) -> String {
    lab.named(name).1.config["smbios1"].clone()
}

fn replace(lab: &Lab, names: &[&str]) {
    lab.ask(&request(Chore::Replace, names)).unwrap();
    for name in names {
        lab.witness().consent_to_replace(lab.named(name).0);
    }
}

#[tokio::test(start_paused = true)]
async fn what_runs_only_once_waits_for_a_person_whatever_the_flags() {
    let frozen = with_data(Pve::V9, SECRET, "agent: true")
        .build()
        .await
        .freezer()();
    let edits: [fn(&mut Lab); 5] = [
        |lab| lab.change(DATA, "/etc/token", "/etc/other"),
        |lab| lab.set_token("marker-second-token-of-the-app"),
        |lab| lab.change(SITE, "agent: true", "agent: true, user: ops"),
        |lab| {
            lab.change(
                SITE,
                "agent: true",
                "agent: true, sshKeys: ssh-ed25519 AAAA",
            )
        },
        |lab| lab.change(SITE, "userData: vms/data.yaml", "user: ops"),
    ];
    for edit in edits {
        let mut lab = frozen.thaw();
        let (writes, files) = (lab.writes(), lab.files.clone());
        edit(&mut lab);
        let report = lab.apply(destructive()).await;
        assert_waits(&report, "run `kedge replace app`");
        assert_eq!((report.exit_code(), lab.writes()), (2, writes));
        lab.files = files;
        assert!(lab.plan().await.in_sync);
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_was_made_without_user_data_is_kept_running_until_it_is_replaced() {
    let mut lab = with_data(Pve::V9, PUBLIC, "user: ops");
    lab.change(SITE, "userData: vms/data.yaml", "onboot: true");
    let mut lab = lab.build().await.watched().await;
    let config = lab.named("app").1.config;
    lab.change(SITE, "onboot: true", "userData: vms/data.yaml");
    lab.root_on_vm("app", "POST", "/status/stop", &[]);
    assert_waits(&lab.wait(HOUR).await, "kedge replace app");
    let (_, app) = lab.named("app");
    assert_eq!((app.running, app.config), (true, config));
    replace(&lab, &["app"]);
    lab.finish_orders().await;
    assert!(lab.drive("app").contains("kedge-seed"));
}

#[tokio::test(start_paused = true)]
async fn comments_quotes_order_and_line_ends_change_nothing() {
    let mut lab = with_data(Pve::V9, SECRET, "agent: true").build().await;
    let same = "\u{feff}\r\n#cloud-config\r\nwrite_files:\r\n  # The app's.\r\n  - path: \"/etc/token\"\r\n    content: ${kedge:secret:token}\r\npackages:\r\n- 'qemu-guest-agent'";
    lab.write(DATA, same);
    lab.set_token("marker-first-token-of-the-app");
    assert!(lab.plan().await.in_sync);
}

#[tokio::test(start_paused = true)]
async fn a_restart_applies_addresses_and_boot_commands_to_one_vm_after_another() {
    let mut lab = with_data(Pve::V9, SECRET, "agent: true, replicas: 2")
        .build()
        .await;
    let (isos, before) = (lab.collect_isos(), lab.events().len());
    lab.change(
        SITE,
        "192.0.2.11/24, gateway: 192.0.2.1}",
        "192.0.2.21/24}, net1: {bridge: vmbr0, ip: dhcp}",
    );
    lab.write(DATA, &format!("{SECRET}bootcmd: [sync]\n"));
    lab.converge().await;
    let transcript = Vec::from_iter(
        lab.events()[before..]
            .iter()
            .map(kedge::report::text::event),
    )
    .join("\n");
    let place = |step: &str| transcript.find(step).expect(&transcript);
    assert!(place("app-1 (300): eject") < place("app-2 (301): power-cycle"));
    assert_eq!((lab.power_cycles(), lab.seeds()), (2, vec![]));
    let iso = isos.lock().unwrap().pop_last().unwrap().1;
    let mac = lab.named("app-2").1.config["net1"]
        .split(['=', ','])
        .nth(1)
        .unwrap()
        .to_lowercase();
    for text in ["192.0.2.22/24", "\"sync\"", "\"kedge-home-app-2\"", &mac] {
        assert!(String::from_utf8_lossy(&iso).contains(text), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_secret_lies_on_a_host_while_a_restart_waits_for_the_window() {
    let mut lab = with_data(Pve::V9, SECRET, "agent: true").build().await;
    let window = "    policy: {window: {start: '0 2 * * 6', duration: 1h}}\n    vms:";
    lab.change(SITE, "    vms:", window);
    lab.change(SITE, "192.0.2.53", "192.0.2.54");
    lab.start();
    assert_waits(&lab.wait(HOUR).await, "the window opens");
    assert_eq!(lab.seeds(), []);
}

#[tokio::test(start_paused = true)]
async fn a_restart_survives_every_kill() {
    for (data, more) in [(SECRET, "agent: true"), (PUBLIC, "")] {
        let mut lab = with_data(Pve::V9, data, more).build().await;
        lab.change(SITE, "192.0.2.53", "192.0.2.54");
        survives_every_kill(lab).await;
    }
}

#[tokio::test(start_paused = true)]
async fn replicas_are_replaced_in_turn_and_keep_their_kept_disks() {
    let more = "agent: true, ha: true, replicas: 2, disks: {scsi1: {size: 4, keep: true}}";
    let mut lab = with_data(Pve::V9, SECRET, more);
    lab.write(
        SITE,
        &(lab.files[SITE].clone() + "    ha: {rules: {apps: {apart: [app]}}}\n"),
    );
    let mut lab = lab.build().await.watched().await;
    let names = ["app-1", "app-2"];
    let old = names.map(|it| (uuid(&lab, it), lab.named(it).1.config["scsi1"].clone()));
    lab.change(DATA, "/etc/token", "/etc/other");
    replace(&lab, &names);
    lab.finish_orders().await;
    for (name, (old, disk)) in names.into_iter().zip(old) {
        assert!(uuid(&lab, name) != old && lab.named(name).1.config["scsi1"] == disk);
    }
    let transcript = lab.transcript();
    assert!(transcript.rfind("app-1 (300): eject") < transcript.find("app-2 (301): stop the VM"));
    assert!(!transcript.contains("drift"), "{transcript}");
    assert_eq!(
        (
            lab.order_of(Action::Replace).len(),
            lab.alerts(FindingKind::Failed)
        ),
        (2, vec![])
    );
}

#[tokio::test(start_paused = true)]
async fn a_replacement_that_does_not_come_up_stops_the_next() {
    let lab = with_data(Pve::V9, SECRET, "agent: true, replicas: 2");
    let mut lab = lab.build().await.watched().await;
    let second = uuid(&lab, "app-2");
    lab.change(DATA, "qemu-guest-agent", "qemu-gest-agent");
    replace(&lab, &["app-1", "app-2"]);
    assert_waits(&lab.wait(HOUR).await, "app-1 goes first");
    assert_eq!(uuid(&lab, "app-2"), second);
}

#[tokio::test(start_paused = true)]
async fn a_replacement_survives_every_kill() {
    let lab = with_data(Pve::V9, PUBLIC, "").build().await;
    let old = uuid(&lab, "app");
    let check = |lab: &Lab, keeps_state: bool| {
        assert!(uuid(lab, "app") != old || !keeps_state);
        assert!(lab.named("app").1.running && lab.seeds().len() == 1);
    };
    after_every_kill(lab, |lab| replace(lab, &["app"]), check).await;
}
