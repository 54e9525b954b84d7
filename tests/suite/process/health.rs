//! A degraded cluster, wherever people and programs look.

use kedge_sim::guests::Service;
use kedge_sim::{Fault, GuestFault};
use serde_json::Value;

use super::site::{Site, eventually};
use crate::support::programs::Run;

#[test]
fn a_degraded_cluster_shows_in_status_plan_log_metrics_and_page() {
    let site = Site::of(2);
    let daemon = site.daemon_in_sync();
    let node = Some("demo-w1".into());
    site.sim()
        .inject(GuestFault::UnhealthyWithConfig {
            service: Service::Kubelet,
            text: "nameservers".into(),
            node,
        })
        .unwrap();
    eventually("the alert", || {
        daemon.lines("kind", "degraded").len() == 1
            && site.status()["clusters"][0]["degraded"] == true
    });
    assert_eq!(daemon.lines("kind", "degraded")[0]["level"], "ERROR");
    assert!(
        site.control("status")
            .succeed()
            .contains("cluster demo: degraded")
    );
    assert!(
        daemon
            .get("/metrics")
            .1
            .contains("kedge_cluster_degraded{cluster=\"demo\"} 1")
    );
    assert!(
        daemon
            .get("/")
            .1
            .contains("it is degraded: demo-w1 is not ready")
    );

    let (text, json) = (site.kedge("plan").run(), site.kedge("plan --json").run());
    assert!(
        text.code == Some(1)
            && text.stderr.contains("degraded")
            && !text.stdout.contains("In sync"),
        "{text:?}"
    );
    let report: Value = serde_json::from_str(&json.stdout).unwrap();
    assert!(
        report["inSync"] == false && report["clusters"][0]["state"] == "degraded",
        "{report}"
    );

    site.sim().inject(Fault::Clear).unwrap();
    eventually("the recovery", || site.status()["inSync"] == true);
    let ends = daemon
        .lines("event", "resolved")
        .into_iter()
        .filter(|line| line["object"] == "cluster demo");
    assert_eq!(
        (daemon.lines("kind", "degraded").len(), ends.count()),
        (1, 1)
    );
}
