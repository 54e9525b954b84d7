//! Emptying a host, and filling it again.

mod obstacles;
mod troubles;

use kedge::demo::Shape;
use kedge::report::{Report, hosts};
use kedge_model::{Action, EventKind, FindingKind, HostMaintenance};
use kedge_sim::{Fault, Pve, Settings};

use super::Lab;
use super::crashes::survives_every_kill;
use super::hosts::SITE;
use super::lab::{CLUSTER, MINUTE, assert_waits, interactive};

/// Each version of Proxmox, with and without HA.
pub const KINDS: [(Pve, bool); 4] = [
    (Pve::V9, true),
    (Pve::V9, false),
    (Pve::V8, true),
    (Pve::V8, false),
];

impl Lab {
    /// The nodes take the hosts in turn, the control planes first, and start with their hosts.
    pub fn on_hosts(hosts: usize, nodes: u8, (pve, has_ha): (Pve, bool)) -> Self {
        let settings = Settings {
            hosts,
            pve,
            ..Settings::default()
        };
        let mut lab = Self::empty_with(settings, Shape { clusters: 1, nodes });
        lab.change(CLUSTER, "ha: true", &format!("ha: {has_ha}"));
        lab.change(CLUSTER, "  cores: 2\n", "  cores: 2\n  onboot: true\n");
        lab
    }

    /// Makes these, apart by commas, the hosts in maintenance.
    pub fn maintain(&mut self, hosts: &str) {
        let lines = self.files[SITE].split_inclusive('\n');
        let rest: String = lines.filter(|it| !it.contains("maintenance:")).collect();
        let line = format!("    maintenance: [{hosts}]\n    token:");
        self.write(SITE, &rest.replace("    token:", &line));
    }

    /// For where one move decides the next.
    async fn apply_unforeseen_now(&mut self) -> Report {
        let input = self.input(interactive());
        self.apply_unforeseen(input).await
    }

    fn hosts_of_vms(&self) -> Vec<String> {
        self.world().vms.into_values().map(|vm| vm.host).collect()
    }

    fn assert_no_vm_has_a_record(&self) {
        for vm in self.world().vms.values() {
            let notes = vm.config.get("description").map_or("", |it| it);
            assert!(
                !notes.contains("evacuation") && !notes.contains("claim"),
                "{notes}"
            );
        }
    }

    async fn until_safe(&self, host: &str) {
        let is_safe =
            |report: &Report| maintenance_of(report, host).is_some_and(|it| it.safe_to_reboot);
        self.until(|lab| is_safe(&lab.status()) && is_at_rest(&lab.status()))
            .await;
    }

    /// Drift, failed steps, and any alert but a notice.
    fn alarms(&self) -> Vec<String> {
        let is_alarm = |what: &EventKind| match what {
            EventKind::Alert { kind, .. } => *kind != FindingKind::Notice,
            other => matches!(other, EventKind::Drift { .. } | EventKind::Failed { .. }),
        };
        let alarms = self
            .events()
            .into_iter()
            .filter(|event| is_alarm(&event.what));
        alarms
            .map(|event| kedge::report::text::event(&event))
            .collect()
    }
}

/// It is in sync, or would be but for the VMs that are to stay off.
pub fn is_at_rest(report: &Report) -> bool {
    let mut waits = report.changes.iter().map(|change| change.waits.as_ref());
    let is_all_stopped =
        waits.all(|wait| wait.is_some_and(|it| it.reason.contains("is listed under")));
    report.in_sync || (is_all_stopped && !report.changes.is_empty() && !report.has_errors())
}

fn maintenance_of(report: &Report, host: &str) -> Option<HostMaintenance> {
    let mut hosts = report.proxmox.iter().flat_map(|layout| &layout.hosts);
    hosts.find(|it| it.name == host)?.maintenance.clone()
}

/// Each change as its action, its object and its fields' new values.
fn listed(report: &Report) -> Vec<String> {
    let line = |change: &kedge::report::ChangeReport| {
        let values = change.fields.iter().filter_map(|field| field.new.clone());
        format!(
            "{} {}: {}",
            change.action,
            change.object,
            Vec::from_iter(values).join(", ")
        )
    };
    report.changes.iter().map(line).collect()
}

#[tokio::test(start_paused = true)]
async fn each_of_three_hosts_is_emptied_rebooted_and_filled_while_etcd_keeps_its_quorum() {
    for kind in KINDS {
        let mut lab = Lab::on_hosts(3, 5, kind).build().await.watched().await;
        let (homes, alarms) = (lab.hosts_of_vms(), lab.alarms());
        let has_quorum = |lab: &Lab| lab.world().guests.clusters["demo"].quorum;
        for (host, stopped) in [
            ("pve1", "demo-cp1"),
            ("pve2", "demo-cp2"),
            ("pve3", "demo-cp3"),
        ] {
            lab.maintain(host);
            lab.until_safe(host).await;
            assert!(
                lab.world()
                    .vms
                    .values()
                    .all(|vm| vm.host != host || !vm.running)
            );

            lab.inject(Fault::HostDown { host: host.into() });
            assert!(!lab.within(MINUTE * 6, |lab| !has_quorum(lab)).await);
            assert!(is_at_rest(&lab.status()), "{:#?}", lab.status());
            lab.inject(Fault::HostUp { host: host.into() });
            // Past the grace period, after which a stopped VM is otherwise started.
            assert!(
                !lab.within(MINUTE * 11, |lab| lab.vm(stopped).running
                    || !has_quorum(lab))
                    .await
            );
            assert_eq!(lab.vm(stopped).host, host);

            lab.maintain("");
            lab.until(|lab| lab.status().in_sync || !has_quorum(lab))
                .await;
            assert!(has_quorum(&lab) && !lab.node(stopped).cordoned);
            assert_eq!(lab.vm(stopped).config["onboot"], "1");
            assert_eq!(lab.hosts_of_vms(), homes);
        }
        assert_eq!(lab.reboots(), [1, 1, 1, 0, 0], "{kind:?}");
        assert_eq!(lab.alarms(), alarms, "{}", lab.transcript());
        lab.assert_no_vm_has_a_record();
    }
}

#[tokio::test(start_paused = true)]
async fn emptying_and_filling_a_host_survive_every_kill() {
    for kind in KINDS {
        let mut lab = Lab::on_hosts(3, 4, kind).build().await;
        lab.maintain("pve1");
        survives_every_kill(lab.freezer()().thaw()).await;
        lab.apply_unforeseen_now().await;
        lab.maintain("");
        survives_every_kill(lab).await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_plan_and_a_pull_request_say_what_will_move_and_what_will_stop() {
    let mut lab = Lab::on_hosts(3, 5, KINDS[0]).build().await;
    let base = lab.load().unwrap();
    lab.maintain("pve1");
    let plan = lab.plan().await;
    assert_eq!(
        listed(&plan),
        [
            "migrate vm demo-w1 (5001021): pve3",
            "stop node demo-cp1: stopped, pve2 has demo-cp2; pve3 has demo-cp3"
        ]
    );
    assert!(hosts::text(&plan).contains("not empty yet\n  demo-cp1 (5001011) still runs there"));

    let preview = Report::of_all(&kedge_plan::preview(&base, &lab.load().unwrap()));
    let actions: Vec<_> = preview
        .changes
        .iter()
        .map(|it| (it.action, it.node.as_deref().unwrap()))
        .collect();
    assert_eq!(
        actions,
        [(Action::Stop, "demo-cp1"), (Action::Migrate, "demo-w1")]
    );

    let left = lab.apply(interactive()).await;
    assert_waits(&left, "pve1 is listed under `maintenance`");
    assert_eq!(
        (left.exit_code(), &*left.clusters[0].nodes[0].state),
        (2, "stopped")
    );
}

#[tokio::test(start_paused = true)]
async fn with_a_spare_host_no_node_stops_even_as_one_host_follows_another() {
    for kind in [KINDS[0], KINDS[3]] {
        let mut lab = Lab::on_hosts(4, 5, kind).build().await;
        let homes = lab.hosts_of_vms();
        for host in ["pve1", "pve2", "pve4", ""] {
            lab.maintain(host);
            assert!(
                lab.apply_unforeseen_now().await.in_sync,
                "{}",
                lab.transcript()
            );
            assert!(
                lab.world()
                    .vms
                    .values()
                    .all(|vm| vm.host != host || !vm.running)
            );
        }
        assert_eq!(lab.hosts_of_vms(), homes, "{}", lab.transcript());
        assert_eq!(lab.reboots(), [0; 5]);
        lab.assert_no_vm_has_a_record();
    }
}

#[tokio::test(start_paused = true)]
async fn a_stop_waits_for_the_window_and_for_approval_and_a_migration_does_not() {
    let mut lab = Lab::on_hosts(3, 4, KINDS[0]).build().await.watched().await;
    lab.policy("approve: disruptive");
    lab.policy("window: {start: '0 13 * * *', duration: 1h}");
    lab.maintain("pve1");
    let report = lab.wait(MINUTE * 5).await;
    assert_ne!(lab.vm("demo-w1").host, "pve1");
    lab.approve(&super::lab::id_in(&report));
    assert_waits(&lab.wait(MINUTE * 5).await, "the window opens");
    assert!(!lab.node("demo-cp1").cordoned);
    lab.until_safe("pve1").await;
}

#[tokio::test(start_paused = true)]
async fn a_host_is_safe_only_without_others_guests_and_if_ceph_and_the_quorum_allow() {
    let mut lab = Lab::on_hosts(4, 1, KINDS[0]).build().await;
    let theirs = [("vmid", "700"), ("name", "theirs"), ("start", "1")];
    lab.root("POST", "/nodes/pve1/qemu", &theirs);
    lab.maintain("pve1");
    lab.converge().await;
    let state = async |lab: &mut Lab| {
        tokio::time::sleep(MINUTE).await;
        maintenance_of(&lab.plan().await, "pve1").unwrap()
    };
    let found = state(&mut lab).await;
    assert!(found.empty && !found.safe_to_reboot);
    assert_eq!(found.others, ["theirs (700)"]);
    assert_eq!(
        found.ha_command.unwrap(),
        "ha-manager crm-command node-maintenance enable pve1"
    );

    lab.root_on_vm("theirs", "POST", "/status/stop", &[]);
    lab.inject(Fault::HostMaintenance {
        host: "pve1".into(),
    });
    let found = state(&mut lab).await;
    assert!(found.safe_to_reboot && found.ha_command.is_none());
    assert_eq!(found.ceph.unwrap(), "osd.0, mon.pve1 may stop");

    lab.inject(Fault::HostDown {
        host: "pve4".into(),
    });
    let found = state(&mut lab).await;
    assert!(!found.safe_to_reboot && found.ceph.unwrap().starts_with("osd.0 may not stop"));
    assert!(
        found.reasons[0].contains("lose its quorum, since pve4"),
        "{:?}",
        found.reasons
    );

    lab.inject(Fault::HostUp {
        host: "pve4".into(),
    });
    lab.inject(Fault::CephMissing {
        host: "pve1".into(),
        seconds: None,
    });
    let found = state(&mut lab).await;
    assert!(found.safe_to_reboot && found.ceph.is_none());

    lab.maintain("");
    assert_waits(
        &lab.apply(interactive()).await,
        "node-maintenance disable pve1",
    );
}

#[tokio::test(start_paused = true)]
async fn nothing_is_placed_on_a_listed_host_and_what_comes_there_is_moved_off() {
    let mut lab = Lab::on_hosts(4, 3, KINDS[0]).build().await.watched().await;
    lab.maintain("pve4");
    lab.add_node(kedge_model::Role::Worker, 3);
    lab.settle().await;
    assert_ne!(lab.vm("demo-w3").host, "pve4");

    lab.root_on(
        "demo-cp2",
        "POST",
        "/migrate",
        &[("target", "pve4"), ("online", "1")],
    );
    lab.until(|lab| lab.vm("demo-cp2").host == "pve4").await;
    lab.until(|lab| lab.vm("demo-cp2").host == "pve2").await;
    assert!(
        lab.alarms()
            .last()
            .unwrap()
            .contains("host should be pve2, found pve4"),
        "{}",
        lab.transcript()
    );
    // It was never at home there.
    lab.maintain("");
    lab.settle().await;
    assert_eq!(lab.vm("demo-cp2").host, "pve2");

    lab.maintain("pve4");
    lab.share("vms: {dns: {image: IMAGE, storage: ceph, host: pve4}}");
    assert_waits(&lab.wait(MINUTE * 5).await, "pve4 is listed");
    assert!(lab.hosts_of_vms().iter().all(|host| host != "pve4"));
}
