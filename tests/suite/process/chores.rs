//! `reboot` and `replace`, on their own and through the daemon.

use super::site::{Site, eventually};
use crate::support::programs::Run;

fn uuid(site: &Site, node: &str) -> Option<String> {
    let node = site.sim().inspect().guests.nodes.remove(node)?;
    Some(node.hardware.uuid)
}

#[test]
fn on_their_own_they_need_consent_and_apply_no_edit_of_the_working_tree() {
    let site = Site::of(2).built();
    let (old, writes) = (uuid(&site, "demo-w1"), site.writes());
    for line in [
        "reboot demo-w1",
        "replace demo-w1 --yes",
        "replace demo-w1 --allow-destroy",
    ] {
        assert_eq!(site.kedge(line).run().code, Some(2), "{line}");
    }
    let said = site.kedge("replace demo-w1 --yes").run().stdout;
    assert!(
        said.contains("`kedge replace demo-w1 --allow-destroy`"),
        "{said}"
    );
    assert_eq!(site.writes(), writes);

    site.change("clusters/demo.yaml", "memory: 4096", "memory: 6144");
    site.change(
        "clusters/demo.yaml",
        "policy:\n",
        "policy:\n  allowDowntime: true\n",
    );
    for reboots in [[0, 1], [0, 2]] {
        let said = site.kedge("reboot demo-w1 --yes").succeed();
        assert!(
            said.contains("reboot node demo-w1") && said.contains("Done."),
            "{said}"
        );
        assert_eq!(site.reboots(), reboots);
    }
    site.kedge("replace demo-w1 --yes --allow-destroy")
        .succeed();
    assert_ne!(uuid(&site, "demo-w1"), old);
    eventually("the fresh node", || site.node("demo-w1").ready);
    assert_eq!(site.node("demo-cp1").hardware.memory_mib, 4096);
}

#[test]
fn the_same_command_carries_on_with_one_that_did_not_end() {
    let site = Site::of(2).built();
    let first = site.kedge("reboot --cluster demo --yes").run();
    assert!(
        first.code == Some(2) && first.stdout.contains("allowDowntime"),
        "{}",
        first.stdout
    );
    assert_eq!(site.reboots(), [0, 1]);
    site.change(
        "clusters/demo.yaml",
        "policy:\n",
        "policy:\n  allowDowntime: true\n",
    );
    let second = site.kedge("reboot --cluster demo --yes").run();
    assert!(
        second.code == Some(0) && second.stderr.contains("carries on"),
        "{}",
        second.stderr
    );
    assert_eq!(site.reboots(), [1, 1]);
}

#[test]
fn the_daemon_takes_orders_and_a_command_beside_it_says_so() {
    let site = Site::of(2);
    let _daemon = site.daemon_in_sync();
    let beside = site.kedge("reboot demo-w1 --yes").run();
    assert!(
        beside.code == Some(1) && beside.stderr.contains("--config"),
        "{}",
        beside.stderr
    );

    assert!(
        site.control("reboot demo-w1")
            .succeed()
            .contains("reboot node demo-w1")
    );
    eventually("the reboot", || {
        site.reboots() == [0, 1] && site.status()["inSync"] == true
    });

    let old = uuid(&site, "demo-w1");
    assert!(
        site.control("replace demo-w1")
            .succeed()
            .contains("kedge approve")
    );
    assert_eq!(site.status()["orders"]["demo-w1"], "replace");
    assert!(
        site.control("replace demo-w1 --cancel")
            .succeed()
            .contains("in sync")
    );
    site.control("replace demo-w1 --allow-destroy").succeed();
    eventually("a fresh VM", || {
        uuid(&site, "demo-w1") != old && site.status()["inSync"] == true
    });
}

#[test]
fn a_replacement_that_apply_has_finished_does_not_stand_in_the_way_of_the_next() {
    let site = Site::of(1);
    std::fs::remove_file(site.path("clusters/demo.yaml")).unwrap();
    let (url, sum) = site.sim().cloud_image("debian.qcow2");
    let wrong = sum.replace(|it: char| it.is_ascii_digit() && !"256".contains(it), "a");
    let vm = format!(
        "    vms:\n      app: {{vmid: 300, image: {{url: '{url}', checksum: {wrong}}}, storage: ceph, userData: app.yaml}}\n"
    );
    site.write("kedge.yaml", &(site.read("kedge.yaml") + &vm));
    site.write("app.yaml", "#cloud-config\nruncmd: [first]\n");
    let replace = || site.kedge("replace app --yes --allow-destroy").run();
    assert_eq!(replace().code, Some(1));
    site.change("kedge.yaml", &wrong, &sum);
    site.kedge("apply --yes").succeed();

    site.change("app.yaml", "first", "second");
    let uuid = || site.sim().inspect().vms[&300].config["smbios1"].clone();
    let old = uuid();
    // This may be a retry of the first, so it destroys nothing.
    assert_eq!((replace().code, uuid()), (Some(2), old.clone()));
    assert_eq!(replace().code, Some(0));
    assert_ne!(uuid(), old);
}
