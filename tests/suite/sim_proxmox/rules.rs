//! HA rules: the checks on them, and what the manager does about them.

use std::collections::BTreeSet;

use kedge_sim::Settings;
use serde_json::json;

use super::rig::{Answer, Rig, pass};

const APART: &str = "/cluster/ha/rules/apart";
const TYPE: (&str, &str) = ("type", "resource-affinity");

async fn pin(rig: &Rig, name: &str, nodes: &str, resources: &str) -> Answer {
    let form = [
        ("rule", name),
        ("type", "node-affinity"),
        ("nodes", nodes),
        ("resources", resources),
    ];
    rig.call("POST", "/cluster/ha/rules", &form).await
}

fn hosts_in_use(rig: &Rig) -> usize {
    BTreeSet::from_iter(
        rig.sim
            .inspect()
            .vms
            .into_values()
            .filter(|vm| vm.running)
            .map(|vm| vm.host),
    )
    .len()
}

#[tokio::test(start_paused = true)]
async fn a_first_rule_fails_until_the_manager_has_run() {
    let rig = Rig::new();
    rig.build(101, "pve1").await;
    rig.build(102, "pve2").await;
    rig.add_rule("apart", "negative", "vm:101,vm:102")
        .await
        .fails(500, "unmanaged resource(s) vm:101, vm:102");
    for sid in ["vm:101", "vm:102"] {
        rig.call("POST", "/cluster/ha/resources", &[("sid", sid)])
            .await
            .data();
    }
    assert_eq!(
        rig.get("/cluster/ha/status/current").await[2]["state"],
        "queued"
    );
    assert_eq!(
        rig.get("/cluster/ha/status/manager_status").await["manager_status"],
        json!({"node_status": {}})
    );
    rig.add_rule("apart", "negative", "vm:101,vm:102")
        .await
        .fails(500, "more resources than available nodes");
    pass(10).await;
    rig.add_rule("apart", "negative", "vm:102,vm:101")
        .await
        .data();
    assert_eq!(rig.get(APART).await["resources"], "vm:101,vm:102");
    rig.add_rule("apart", "negative", "vm:101,vm:102")
        .await
        .fails(500, "already defined");
}

#[tokio::test(start_paused = true)]
async fn each_of_the_seven_checks_refuses_a_rule() {
    let rig = Rig::with(Settings {
        hosts: 3,
        ..Settings::default()
    });
    rig.manage(&["pve1"; 6]).await;
    rig.add_rule("r1", "negative", "vm:101")
        .await
        .fails(500, "less than two");
    rig.add_rule("r2", "negative", "vm:101,vm:102,vm:103,vm:104")
        .await
        .fails(500, "more resources than");
    rig.add_rule("apart", "negative", "vm:101,vm:102,vm:103")
        .await
        .data();
    rig.add_rule("r3", "positive", "vm:101,vm:102")
        .await
        .fails(500, "shares two or more");
    pin(&rig, "four", "pve1", "vm:104").await.data();
    pin(&rig, "r4", "pve2", "vm:104")
        .await
        .fails(500, "already used");
    pin(&rig, "r5", "pve1:2,pve2:1", "vm:101")
        .await
        .fails(500, "multiple priorities");
    pin(&rig, "five", "pve2", "vm:105").await.data();
    rig.add_rule("r6", "positive", "vm:104,vm:105")
        .await
        .fails(500, "multiple node affinity rules");
    pin(&rig, "r7", "pve1", "vm:101,vm:102")
        .await
        .fails(500, "less nodes");
    pin(&rig, "r8", "pve9", "vm:106")
        .await
        .fails(500, "non-existent node");
    assert_eq!(rig.sim.inspect().ha_rules.len(), 3);
}

#[tokio::test(start_paused = true)]
async fn the_manager_parts_violators_by_itself_without_a_reboot() {
    let rig = Rig::new();
    rig.manage(&["pve1"; 3]).await;
    rig.add_rule("apart", "negative", "vm:101,vm:102,vm:103")
        .await
        .data();
    assert_eq!(hosts_in_use(&rig), 1);
    pass(60).await;
    assert_eq!(hosts_in_use(&rig), 3);
    assert_eq!(rig.sim.stats().reboots.values().sum::<u64>(), 0);
    rig.call("PUT", APART, &[TYPE, ("affinity", "positive")])
        .await
        .data();
    pass(60).await;
    assert_eq!(hosts_in_use(&rig), 1);
}

#[tokio::test(start_paused = true)]
async fn a_disabled_rule_is_enabled_only_by_deleting_the_flag() {
    let rig = Rig::new();
    rig.manage(&["pve1"; 2]).await;
    rig.add_rule("apart", "negative", "vm:101,vm:102")
        .await
        .data();
    rig.call("PUT", APART, &[("disable", "1")])
        .await
        .fails(400, "type");
    rig.call("PUT", APART, &[TYPE, ("disable", "1")])
        .await
        .data();
    rig.call("PUT", APART, &[TYPE, ("disable", "0")])
        .await
        .data();
    pass(60).await;
    assert_eq!(
        (rig.get(APART).await["disable"].as_u64(), hosts_in_use(&rig)),
        (Some(1), 1)
    );
    rig.call("PUT", APART, &[TYPE, ("delete", "disable")])
        .await
        .data();
    pass(60).await;
    assert_eq!(
        (rig.get(APART).await["disable"].as_u64(), hosts_in_use(&rig)),
        (None, 2)
    );
}

#[tokio::test(start_paused = true)]
async fn one_digest_covers_all_rules() {
    let rig = Rig::new();
    rig.manage(&["pve1", "pve2", "pve3"]).await;
    rig.add_rule("apart", "negative", "vm:101,vm:102")
        .await
        .data();
    let digest = rig.get(APART).await["digest"].take();
    pin(&rig, "other", "pve3", "vm:103").await.data();
    let form = [
        TYPE,
        ("comment", "mine"),
        ("digest", digest.as_str().unwrap()),
    ];
    rig.call("PUT", APART, &form)
        .await
        .fails(500, "modified configuration");
}

#[tokio::test(start_paused = true)]
async fn removing_resources_leaves_a_rule_with_errors_and_then_none() {
    let rig = Rig::new();
    rig.manage(&["pve1", "pve2"]).await;
    rig.add_rule("apart", "negative", "vm:101,vm:102")
        .await
        .data();
    assert!(rig.get(APART).await["errors"].is_null());
    rig.call("DELETE", "/cluster/ha/resources/vm:101", &[])
        .await
        .data();
    let rule = rig.get(APART).await;
    assert!(
        rule["resources"] == "vm:102" && rule["errors"]["resources"].is_array(),
        "{rule}"
    );
    rig.call("DELETE", "/cluster/ha/resources/vm:102", &[])
        .await
        .data();
    assert_eq!(rig.get("/cluster/ha/rules").await, json!([]));
}

#[tokio::test(start_paused = true)]
async fn rules_that_chain_vms_together_count_as_one() {
    let rig = Rig::new();
    rig.manage(&["pve1", "pve2", "pve3"]).await;
    rig.add_rule("first", "positive", "vm:101,vm:103")
        .await
        .data();
    rig.add_rule("second", "positive", "vm:103,vm:102")
        .await
        .data();
    rig.add_rule("apart", "negative", "vm:101,vm:102")
        .await
        .fails(500, "shares two or more resources with a positive");
    pin(&rig, "one", "pve1", "vm:101").await.data();
    pin(&rig, "two", "pve2", "vm:102")
        .await
        .fails(500, "one other node affinity rule already");
    pass(120).await;
    assert_eq!([101, 102, 103].map(|vmid| rig.vm(vmid).host), ["pve1"; 3]);
}
